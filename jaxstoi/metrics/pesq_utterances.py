"""Whether the package `pesq` would overrun its arrays of utterances, which it does not check.

The package has no Python interface to its voice activity detection, so this module calls the C
functions that its extension module exports.
"""

import ctypes

import numpy as np

MAX_UTTERANCE_COUNT = 50  # the size of the arrays
# An utterance and the pause after it take at least 388 ms, so a shorter signal cannot fill them.
MAX_UNCHECKED_SECONDS = 18
_FRAMES_PER_SECOND, _MIN_UTTERANCE_FRAMES, _MARGIN_FRAMES = 250, 50, 75
_FILTER_POINT_COUNT, _FADE_SAMPLES = 26, 16
_FloatPointer = ctypes.POINTER(ctypes.c_float)


class _SignalInfo(ctypes.Structure):
    """The layout of the package's `SIGNAL_INFO`."""

    _fields_ = (
        ("names", ctypes.c_char * 640),
        ("sample_count", ctypes.c_long),
        ("options", ctypes.c_long * 2),
        ("samples", _FloatPointer),
        ("activity", _FloatPointer),
        ("log_activity", _FloatPointer),
    )


def load_library() -> ctypes.PyDLL | None:
    """Return the package's C library, or None if it exports no functions, as on Windows."""
    from pesq import cypesq

    library = ctypes.PyDLL(cypesq.__file__)  # keeps the GIL, as the library has global state
    return library if hasattr(library, "calc_VAD") else None


def _detect_activity(library: ctypes.PyDLL, samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return whether the package detects speech in each 4 ms frame of float32 `samples`."""
    info = _SignalInfo(sample_count=samples.size, samples=samples.ctypes.data_as(_FloatPointer))
    status = ctypes.c_long()
    error_outputs = ctypes.byref(status), ctypes.byref(ctypes.c_char_p())
    library.select_rate(ctypes.c_long(sample_rate), *error_outputs)
    library.load_src(*error_outputs, ctypes.byref(info))  # allocates the arrays, with margins
    if status.value:
        raise MemoryError("the package pesq could not allocate its arrays")
    size, frame_size = ctypes.c_long(info.sample_count), sample_rate // _FRAMES_PER_SECOND
    if sample_rate == 8000:
        library.apply_filter(
            info.samples, size, _FILTER_POINT_COUNT, library.standard_IRS_filter_dB
        )
    else:
        margin = _MARGIN_FRAMES * frame_size
        signal = np.ctypeslib.as_array(info.samples, (size.value,))[margin:-margin]
        fade = np.arange(1, _FADE_SAMPLES) / _FADE_SAMPLES
        signal[: fade.size] *= fade
        signal[-fade.size :] *= fade[::-1]
        section = library.WB_InIIR_Hsos_16k, ctypes.c_ulong(1), None
        pointer = signal.ctypes.data_as(_FloatPointer)
        library.IIRFilt(*section, pointer, ctypes.c_ulong(signal.size), None)
    library.DC_block(info.samples, size)
    library.apply_filters(info.samples, size)
    library.calc_VAD(ctypes.byref(info))
    is_active = np.ctypeslib.as_array(info.activity, (size.value // frame_size,)) > 0
    for pointer in (info.samples, info.activity, info.log_activity):
        library.safe_free(pointer)
    return is_active


def count_utterances(library: ctypes.PyDLL, reference: np.ndarray, sample_rate: int) -> int:
    """Return how many array entries the package writes for `reference` at 8 or 16 kHz.

    A burst that is too short for an utterance is written too, and the next one overwrites it.
    """
    peak = np.abs(reference).max()  # the detection does not depend on the level
    is_active = _detect_activity(library, (reference / peak).astype(np.float32), sample_rate)
    edges = np.flatnonzero(np.diff(is_active, prepend=False, append=False))
    frame_counts = edges[1::2] - edges[::2]
    return int((frame_counts[:-1] >= _MIN_UTTERANCE_FRAMES).sum()) + 1

"""PESQ and DNSMOS, which the packages `pesq` and `speechmos` compute. They have no gradient."""

import functools
import importlib.util

import numpy as np

from jaxstoi.engine.measure import Measure, Request, Setup
from jaxstoi.errors import AudioError, ErrorCode, ErrorRole
from jaxstoi.metrics import pesq_utterances
from jaxstoi.metrics.registry import PESQ_NARROW_BAND_RATE

_WIDE_BAND_RATE = 16_000


def _resample_to_16_khz(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Return `samples` resampled from `sample_rate` to 16 kHz."""
    if sample_rate == _WIDE_BAND_RATE:
        return samples
    from scipy.signal import resample_poly

    return resample_poly(samples, _WIDE_BAND_RATE, sample_rate)


def _validate_utterance_count(reference: np.ndarray, sample_rate: int) -> None:
    """Raise an `AudioError` if the package `pesq` may overrun its arrays on `reference`."""
    max_seconds = pesq_utterances.MAX_UNCHECKED_SECONDS
    max_count = pesq_utterances.MAX_UTTERANCE_COUNT
    if reference.size <= max_seconds * sample_rate:
        return
    if (library := pesq_utterances.load_library()) is None:
        detail = f"takes up to {max_count} utterances, and so {max_seconds} s on this platform"
        raise AudioError(ErrorCode.TOO_LONG, detail, ErrorRole.LIMIT)
    count = pesq_utterances.count_utterances(library, reference, sample_rate)
    if count > max_count:
        detail = f"takes up to {max_count} utterances, and the reference has {count}"
        raise AudioError(ErrorCode.TOO_LONG, detail, ErrorRole.LIMIT)


def _compute_pesq(reference: np.ndarray, degraded: np.ndarray, sample_rate: int) -> float:
    """Return the wide-band PESQ (ITU-T P.862.2) of `degraded` against `reference`.

    At a `sample_rate` of 8 kHz it is the narrow-band PESQ.
    """
    import pesq

    mode = "nb" if sample_rate == PESQ_NARROW_BAND_RATE else "wb"
    if mode == "wb":
        reference, degraded = (_resample_to_16_khz(s, sample_rate) for s in (reference, degraded))
        sample_rate = _WIDE_BAND_RATE
    _validate_utterance_count(reference, sample_rate)
    if not degraded.any():
        raise ValueError("the degraded signal is silent")
    try:
        return pesq.pesq(sample_rate, reference, degraded, mode)
    except pesq.BufferTooShortError as error:
        raise AudioError(ErrorCode.TOO_SHORT, "needs 0.25 s of audio", ErrorRole.LIMIT) from error
    except pesq.NoUtterancesError as error:
        detail = "finds no utterance in the reference"
        raise AudioError(ErrorCode.TOO_LITTLE_SPEECH, detail, ErrorRole.REFERENCE) from error


def _compute_dnsmos(reference: None, degraded: np.ndarray, sample_rate: int) -> float:
    """Return the DNSMOS P.835 overall quality (OVRL) of `degraded`, clipped to full scale."""
    from speechmos import dnsmos

    samples = _resample_to_16_khz(degraded, sample_rate).clip(-1, 1)
    return dnsmos.run(samples, _WIDE_BAND_RATE)["ovrl_mos"]


_REQUIRED_MODULES = {
    "pesq": ["pesq"],
    "dnsmos": ["speechmos", "librosa", "onnxruntime", "requests"],
}


@functools.cache
def _get_measure(name: str) -> Measure:
    """Return the cached measure for `name`: "pesq" or "dnsmos"."""
    if name == "pesq":  # the package's array of badly aligned intervals has a fixed size too
        return Measure.from_function(name, _compute_pesq, longest=120)
    return Measure.from_function(name, _compute_dnsmos, needs_reference=False)


def configure(request: Request) -> Setup:
    """Return the setup for the one metric of `request`. Raises if its packages are missing."""
    (name,) = request.metrics
    if missing := [
        module for module in _REQUIRED_MODULES[name] if not importlib.util.find_spec(module)
    ]:
        raise ModuleNotFoundError(
            f"{name} needs the package {missing[0]}: install jaxstoi with its extra `{name}`"
        )
    return Setup(_get_measure(name))

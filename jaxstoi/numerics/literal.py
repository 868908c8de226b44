"""The papers' equations, step by step: slow, and sharing no code with the tuned path.

Written against the array API standard, so it runs on NumPy, PyTorch and JAX arrays, in their
precision. Under NumPy in float64 it is the tests' oracle. Each function takes 1-D signals.
Equation numbers are the NI-STOI paper's.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

Array = Any
Product = Callable[[Array, Array], Array]  # of matrices: the one step whose precision is selectable

RATE, FRAME, HOP, DFT, BANDS, SEGMENT = 10_000, 256, 128, 512, 15, 30
WINDOW = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(1, FRAME + 1) / (FRAME + 1))
_MAX_GATHER_SIZE = 2**23  # samples; it bounds the resampler's memory


def _convert_like(values: np.ndarray, signal: Array) -> Array:
    """Return `values` as an array with the library, dtype and device of `signal`."""
    return array_namespace(signal).asarray(values.copy(), dtype=signal.dtype, device=device(signal))


def _gather_windows(signal: Array, starts: np.ndarray, size: int) -> Array:
    """Return `signal[..., start : start + size]` for each of `starts`, which has any shape."""
    xp, signal_device = array_namespace(signal), device(signal)
    offsets = xp.arange(size, device=signal_device)[None, :]
    indices = xp.reshape(xp.asarray(starts.reshape(-1, 1), device=signal_device) + offsets, (-1,))
    return xp.reshape(xp.take(signal, indices, axis=-1), (*signal.shape[:-1], *starts.shape, size))


def _compute_safe_sqrt(power: Array) -> Array:
    """Return the square root of `power`, with a zero gradient at zero."""
    xp = array_namespace(power)
    return xp.where(power > 0, xp.sqrt(xp.where(power > 0, power, 1.0)), 0.0)


def _compute_norm(vectors: Array, axis: int = -1) -> Array:
    """Return the Euclidean norm of `vectors` along `axis`, which is kept with size 1."""
    return _compute_safe_sqrt(
        array_namespace(vectors).sum(vectors * vectors, axis=axis, keepdims=True)
    )


def _divide_or_zero(numerator: Array, denominator: Array, floor: Array | float = 0.0) -> Array:
    """Return `numerator / denominator`, or 0 where `denominator` does not exceed `floor`."""
    xp = array_namespace(numerator)
    is_valid = denominator > floor
    return xp.where(is_valid, numerator / xp.where(is_valid, denominator, 1.0), 0.0)


def _remove_mean(vectors: Array, axis: int = -1) -> Array:
    """Return `vectors` minus their mean along `axis`."""
    return vectors - array_namespace(vectors).mean(vectors, axis=axis, keepdims=True)


def _standardize(vectors: Array, axis: int = -1) -> Array:
    """Return `vectors` with zero mean and unit norm along `axis`.

    The result is zero where the only variance is rounding error.
    """
    centered = _remove_mean(vectors, axis)
    rounding = 64 * array_namespace(vectors).finfo(vectors.dtype).eps * _compute_norm(vectors, axis)
    return _divide_or_zero(centered, _compute_norm(centered, axis), rounding)


def _correlate(x: Array, y: Array, axis: int = -1) -> Array:
    """Return the correlation of `x` and `y` along `axis` (eq. 7)."""
    return array_namespace(x).sum(_standardize(x, axis) * _standardize(y, axis), axis=axis)


def resample(
    signal: Array, sample_rate: int, product: Product = operator.matmul, target: int = RATE
) -> Array:
    """Resample `signal` from `sample_rate` to `target` Hz, with Octave's 60 dB Kaiser filter.

    y[m] = sum over n of x[n] h[m down - n up], where `product` computes the sums.
    """
    if sample_rate == target:
        return signal
    up, down = (rate // math.gcd(target, sample_rate) for rate in (target, sample_rate))
    cutoff = 0.5 / max(up, down)
    half_length = math.ceil(52 / (2.8714 * cutoff))
    taps = np.kaiser(2 * half_length + 1, 0.1102 * 51.3) * np.sinc(
        2 * cutoff * np.arange(-half_length, half_length + 1)
    )
    taps = up * taps / taps.sum()

    # Output m = period * up + phase uses the same taps in every period, on later input samples.
    xp, taps_per_phase = array_namespace(signal), 2 * half_length // up + 1
    output_count, phases = -(-signal.shape[0] * up // down), np.arange(up)[:, None]
    starts = (phases * down + half_length) // up - taps_per_phase + 1
    tap_indices = phases * down - (starts + np.arange(taps_per_phase)) * up + half_length
    weights = _convert_like(
        np.where(tap_indices < taps.size, taps.take(tap_indices, mode="clip"), 0)[..., None], signal
    )
    zeros = _convert_like(np.zeros(taps_per_phase + down), signal)
    padded, periods = (
        xp.concat([zeros[:taps_per_phase], signal, zeros]),
        np.arange(-(-output_count // up)),
    )
    parts = [
        product(
            _gather_windows(padded, taps_per_phase + starts + batch * down, taps_per_phase), weights
        )[..., 0].T
        for batch in np.array_split(
            periods, min(periods.size, output_count * taps_per_phase // _MAX_GATHER_SIZE + 1)
        )
    ]
    return xp.reshape(xp.concat(parts), (-1,))[:output_count]


def compute_windowed_frames(signal: Array) -> Array:
    """Return the Hann-windowed frames of `signal` at 10 kHz, with shape (frames, 256)."""
    starts = np.arange(0, signal.shape[0] - FRAME, HOP)
    return _gather_windows(signal, starts, FRAME) * _convert_like(WINDOW, signal)[None, :]


def find_speech_frames(signal: Array) -> list[int]:
    """Return the indices of the frames of `signal` that are within 40 dB of the loudest."""
    norms = _compute_norm(compute_windowed_frames(signal))[:, 0].tolist()
    threshold = max(norms, default=0) * 10 ** (-40 / 20)
    return [index for index, norm in enumerate(norms) if norm > threshold]


def remove_silence(signal: Array, kept_indices: list[int]) -> Array:
    """Overlap-add the windowed frames of `signal` at `kept_indices`."""
    xp = array_namespace(signal)
    frames = xp.take(
        compute_windowed_frames(signal), xp.asarray(kept_indices, device=device(signal)), axis=0
    )
    zeros = _convert_like(np.zeros(HOP), signal)
    first, second = xp.reshape(frames[:, :HOP], (-1,)), xp.reshape(frames[:, HOP:], (-1,))
    return xp.concat([first, zeros]) + xp.concat([zeros, second])


def compute_envelopes(signal: Array, product: Product = operator.matmul) -> Array:
    """Return the third-octave envelopes of `signal` (eq. 1), with shape (15, frames)."""
    xp = array_namespace(signal)
    spectra = xp.fft.rfft(compute_windowed_frames(signal), n=DFT, axis=-1)
    frequencies = np.arange(DFT // 2 + 1) * RATE / DFT
    bands = np.zeros((BANDS, frequencies.size))
    for band in range(BANDS):
        low, high = (
            int(np.abs(frequencies - 150 * 2 ** (band / 3 + side / 6)).argmin()) for side in (-1, 1)
        )
        bands[band, low:high] = 1
    return _compute_safe_sqrt(
        product(_convert_like(bands, signal), (xp.real(spectra) ** 2 + xp.imag(spectra) ** 2).T)
    )


def compute_segments(envelopes: Array) -> Array:
    """Return the segments of `envelopes` (eq. 2), with shape (segments, 15, 30)."""
    stacked = _gather_windows(envelopes, np.arange(envelopes.shape[1] - SEGMENT + 1), SEGMENT)
    return array_namespace(envelopes).permute_dims(stacked, (1, 0, 2))


def compute_modulation_spectra(segments: Array) -> Array:
    """Return the complex spectra of `segments` (eqs. 3 and 4), with shape (segments, 15, 30)."""
    xp = array_namespace(segments)
    normalized = _divide_or_zero(_remove_mean(segments), _compute_norm(segments))
    return xp.fft.fft(xp.astype(normalized, xp.result_type(segments, xp.complex64)), axis=-1)


def extract_speech_segments(
    signal: Array, activity_signal: Array, sample_rate: int, noise: np.ndarray | None = None
) -> Array:
    """Return the segments of `signal` in the frames where `activity_signal` has speech.

    `noise`, at 10 kHz, is repeated as needed and added after silence removal.
    """
    kept_indices = find_speech_frames(resample(activity_signal, sample_rate))
    if len(kept_indices) <= SEGMENT:
        raise ValueError(
            f"activity_signal has too little speech for one segment: {len(kept_indices)} frames"
        )
    speech = remove_silence(resample(signal, sample_rate), kept_indices)
    if noise is not None:
        speech = speech + _convert_like(np.resize(noise, speech.shape[0]), speech)
    return compute_segments(compute_envelopes(speech))


def compute_clipped_correlations(x: Array, y: Array) -> Array:
    """Return STOI's correlations, (segments, 15), of reference segments `x` and degraded `y`."""
    scaled = y * _divide_or_zero(_compute_norm(x), _compute_norm(y))
    return _correlate(x, array_namespace(x).minimum(scaled, (1 + 10 ** (15 / 20)) * x))


def compute_spectral_correlations(x: Array, y: Array) -> Array:
    """Return ESTOI's correlations, (segments, 30), of reference segments `x` and degraded `y`."""
    return _correlate(_standardize(x), _standardize(y), axis=-2)


def compute_model_correlations(
    y: Array, components: np.ndarray, product: Product = operator.matmul
) -> Array:
    """Return NI-STOI's correlations, (segments, 15), of the segments `y` (eqs. 6 and 7).

    `components` has shape (K, 15, 30).
    """
    xp = array_namespace(y)
    spectra = compute_modulation_spectra(y)
    magnitudes = xp.abs(spectra)
    basis = _convert_like(np.reshape(components, (-1, BANDS * SEGMENT)), y)
    projected = product(product(xp.reshape(magnitudes, (-1, BANDS * SEGMENT)), basis.T), basis)
    gains = _divide_or_zero(xp.reshape(projected, y.shape), magnitudes)  # keeps each bin's phase
    estimate = xp.real(xp.fft.ifft(spectra * xp.astype(gains, spectra.dtype), axis=-1))
    return _correlate(estimate, y)


def compute_stoi_correlations(reference: Array, degraded: Array, sample_rate: int) -> Array:
    """Return STOI's correlations of `reference` and `degraded`, with shape (segments, 15)."""
    x, y = (
        extract_speech_segments(signal, reference, sample_rate) for signal in (reference, degraded)
    )
    return compute_clipped_correlations(x, y)


def stoi(reference: Array, degraded: Array, sample_rate: int) -> Array:
    """Return the STOI (Taal et al. 2011) of `degraded` against `reference`."""
    return array_namespace(reference).mean(
        compute_stoi_correlations(reference, degraded, sample_rate)
    )


def estoi(reference: Array, degraded: Array, sample_rate: int) -> Array:
    """Return the ESTOI (Jensen and Taal 2016) of `degraded` against `reference`."""
    x, y = (
        extract_speech_segments(signal, reference, sample_rate) for signal in (reference, degraded)
    )
    return array_namespace(x).mean(compute_spectral_correlations(x, y))


def compute_covariance(signals: Iterable[Array], sample_rate: int) -> Array:
    """Return the modulation covariance of the clean `signals` (eq. 5), with shape (450, 450)."""
    spectra = [
        compute_modulation_spectra(extract_speech_segments(x, x, sample_rate)) for x in signals
    ]
    xp = array_namespace(*spectra)
    vectors = xp.reshape(xp.abs(xp.concat(spectra)), (-1, BANDS * SEGMENT))
    return vectors.T @ vectors / vectors.shape[0]


def ni_stoi(
    degraded: Array,
    sample_rate: int,
    components: np.ndarray,
    *,
    reference: Array | None = None,
    noise: np.ndarray | None = None,
) -> Array:
    """Return the NI-STOI of `degraded` for the speech model's `components` (eq. 8).

    Speech is detected in `reference` if there is one. `noise` is the threshold noise at 10 kHz.
    """
    y = extract_speech_segments(
        degraded, degraded if reference is None else reference, sample_rate, noise
    )
    return array_namespace(y).mean(compute_model_correlations(y, components))

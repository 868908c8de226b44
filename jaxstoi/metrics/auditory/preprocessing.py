"""The stages before the cochlea: resampling, broadband alignment, and the middle ear."""

import jax.numpy as jnp
from jax import Array, lax
from scipy.signal import butter, cheby2, convolve

from jaxstoi.dsp.correlation import compute_cross_correlation, find_first_maximum, shift_signal
from jaxstoi.dsp.numerics import compute_inverse_norm, mask_padding, safe_sqrt
from jaxstoi.dsp.recursions import filter_signal
from jaxstoi.dsp.resample import design_scipy_filter, resample_padded

MODEL_RATE = 24_000  # Hz
_PASSBAND_HZ = 10_500  # resampling preserves the level below this frequency
_DISPERSION_SAMPLES = 48  # the degraded signal's remaining delay after alignment
_TRIM_THRESHOLD = 0.001  # relative to the reference's peak; quieter ends are trimmed


def compute_mean_square(signal: Array, length: Array) -> Array:
    """Return the mean square of the first `length` samples of `signal`."""
    energy = mask_padding(signal * signal, length).sum()
    return energy / jnp.maximum(length, 1).astype(signal.dtype)


def resample_to_model_rate(signal: Array, length: Array, sample_rate: int) -> tuple[Array, Array]:
    """Return `signal` at 24 kHz with its level preserved, and its new `length` in samples.

    As in pyclarity, `sample_rate` is rounded to a multiple of 1,000 Hz.
    """
    source_rate = 1000 * round(sample_rate / 1000)
    if source_rate == MODEL_RATE:
        return signal, length

    def compute_passband_power(signal: Array, length: Array, rate: int) -> Array:
        if source_rate > MODEL_RATE:
            signal = filter_signal(cheby2(7, 30, _PASSBAND_HZ, fs=rate), signal)
        return compute_mean_square(signal, length)

    resampled, new_length = resample_padded(
        signal, length, source_rate, MODEL_RATE, design_scipy_filter
    )
    source_rms = safe_sqrt(compute_passband_power(signal, length, source_rate))
    gain = source_rms * compute_inverse_norm(
        compute_passband_power(resampled, new_length, MODEL_RATE)
    )
    return gain * resampled, new_length


def align_and_trim(x: Array, y: Array, length: Array) -> tuple[Array, Array, Array]:
    """Align `y` with the reference `x`, and trim both to the span between the silent ends of `x`.

    Returns both signals and their new `length` in samples.
    """
    sample_count, max_shift = jnp.maximum(length, 1).astype(x.dtype), x.size + _DISPERSION_SAMPLES
    x_centered, y_centered = (
        mask_padding(signal - signal.sum() / sample_count, length) for signal in (x, y)
    )
    correlations = jnp.abs(compute_cross_correlation(x_centered, y_centered, x.size - 1))
    delay = x.size - 1 - find_first_maximum(correlations[::-1]) - _DISPERSION_SAMPLES
    y = mask_padding(shift_signal(y, delay, max_shift), length)
    magnitudes, indices = jnp.abs(lax.stop_gradient(x)), jnp.arange(x.size, dtype=jnp.int32)
    is_active = magnitudes > _TRIM_THRESHOLD * magnitudes.max()
    start = jnp.where(is_active, indices, x.size).min()
    stop = jnp.where(is_active, indices + 1, 0).max()
    length = jnp.maximum(stop - start, 0)
    x, y = (mask_padding(shift_signal(signal, start, max_shift), length) for signal in (x, y))
    return x, y, length


def apply_middle_ear(signal: Array) -> Array:
    """Filter `signal` with a two-pole high-pass at 350 Hz and a one-pole low-pass at 5 kHz."""
    stages = butter(2, 350, "high", fs=MODEL_RATE), butter(1, 5000, fs=MODEL_RATE)
    b, a = (convolve(*polynomials) for polynomials in zip(*stages, strict=True))
    return filter_signal((b, a), signal)

"""HASQI version 2 (Kates and Arehart 2014), matching pyclarity's scores."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxstoi.dsp.blocks import VECTOR_LANES, apply_in_windows
from jaxstoi.dsp.correlation import find_first_maximum
from jaxstoi.dsp.numerics import compute_inverse_norm, matmul, safe_sqrt
from jaxstoi.dsp.platforms import prevent_fusion, select_by_platform, transpose_contiguous
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.losses import compute_array_loss
from jaxstoi.engine.measure import Request, Setup
from jaxstoi.metrics.auditory import listeners, model
from jaxstoi.metrics.auditory.audiogram import Audiogram
from jaxstoi.metrics.auditory.cochlea import EPSILON, BandResponse, db_to_amplitude
from jaxstoi.metrics.auditory.gammatone import BAND_COUNT, CENTER_FREQUENCIES
from jaxstoi.metrics.auditory.model import (
    CEPSTRAL_BASIS,
    THRESHOLD_DB,
    AuditoryParams,
    CochleaInput,
)
from jaxstoi.metrics.registry import FULL_SCALE_DB_SPL

_HOP, _MAX_LAG = 192, 24  # samples: segments last 16 ms, and are compared within 1 ms
_RISING_WINDOW, _FALLING_WINDOW = np.hanning(2 * _HOP).reshape(2, _HOP)
_NOISE_DB_SPL = -10
# The auditory nerve's phase locking in each band.
_SYNCHRONY_WEIGHTS = 1 / np.sqrt(1 + (CENTER_FREQUENCIES / 3500) ** 10)


def _is_full_segment(segment_count: Array, size: int) -> Array:
    """Return a mask of length `size`: whether each of `segment_count` segments has both halves.

    The first has only a falling window, and the last only a rising one.
    """
    indices = jnp.arange(size, dtype=jnp.int32)
    return (indices > 0) & (indices < segment_count - 1)


def _smooth_envelope(envelope: Array, segment_count: Array) -> Float[Array, " segments"]:
    """Return the windowed mean of `envelope` in each of `segment_count` segments, and padding."""
    rows = envelope.reshape(-1, _HOP)
    rising, falling = (
        matmul(rows, (w / w.sum()).astype(rows.dtype)) for w in (_RISING_WINDOW, _FALLING_WINDOW)
    )
    means = jnp.where(
        _is_full_segment(segment_count, len(rows)), (rising + jnp.roll(falling, -1)) / 2, rising
    )
    return means.at[0].set(falling[0])


def _window_segments(rows: Array, is_full: Array, is_first: Array) -> Float[Array, "time segments"]:
    """Return the windowed, zero-mean segments. Segment n is `rows` n and n + 1.

    `is_full` and `is_first` select each segment's window.
    """
    rising, falling = (
        window.astype(rows.dtype)[None] for window in (_RISING_WINDOW, _FALLING_WINDOW)
    )
    first = rows[:-1] * jnp.where(is_first, falling, rising)
    second = jnp.where(is_full, rows[1:] * falling, 0)
    total = matmul(first + second, np.ones(_HOP, rows.dtype))[:, None]
    mean = prevent_fusion(jnp.where(is_full, total / 2, total) / _HOP)
    margin = jnp.zeros_like(first[:, :_MAX_LAG])  # zero padding for the lags
    parts = margin, first - mean, jnp.where(is_full, second - mean, 0), margin
    return transpose_contiguous(jnp.concatenate(prevent_fusion(parts), 1))


def _cross_correlate(x: Array, y: Array) -> Float[Array, "lags segments"]:
    """Return the sums of `x[n] * y[n + lag]`: directly on the CPU, and by FFT elsewhere."""
    lag_count = 2 * _MAX_LAG + 1

    def accumulate(time: Array, sums: Array) -> Array:
        slice_rows = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return sums + slice_rows(x, time + _MAX_LAG, 1) * slice_rows(y, time, lag_count)

    def correlate_by_fft() -> Array:
        spectra = jnp.fft.rfft(x[_MAX_LAG:].T, len(y)).conj() * jnp.fft.rfft(y.T)
        return jnp.fft.irfft(spectra, len(y))[:, :lag_count].T

    zeros = jnp.zeros_like(y[:lag_count])
    return select_by_platform(
        cpu=lambda: lax.fori_loop(0, 2 * _HOP, accumulate, zeros, unroll=6),
        default=correlate_by_fft,
    )


@jax.custom_jvp
def _compute_peak_correlation(x: Array, y: Array, weights: Array) -> Float[Array, " segments"]:
    """Return the maximum over lags of the absolute cross-correlation of `x` and `y`.

    `weights`, of shape (lags, segments), scales each lag.
    """
    return functools.reduce(
        jnp.maximum, jnp.unstack(jnp.abs(prevent_fusion(_cross_correlate(x, y)) * weights))
    )


@_compute_peak_correlation.defjvp
def _differentiate_peak_correlation(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Return the JVP for `tangents`. Only the best lag at `primals` has a derivative."""
    x, y, weights = primals
    best_lag = find_first_maximum(jnp.abs(_cross_correlate(*lax.stop_gradient((x, y))) * weights))
    weight = jnp.take_along_axis(weights, best_lag[None], 0)[0]

    def correlate_at_best_lag(x: Array, y: Array) -> Array:
        shift = functools.partial(lax.dynamic_slice_in_dim, slice_size=2 * _HOP)
        shifted = transpose_contiguous(jax.vmap(shift)(transpose_contiguous(y), best_lag))
        return jnp.abs(matmul(np.ones(2 * _HOP, x.dtype), x[_MAX_LAG:-_MAX_LAG] * shifted) * weight)

    return jax.jvp(correlate_at_best_lag, (x, y), tangents[:2])


def _compute_block_covariances(x: Array, y: Array, flags: Array) -> Float[Array, "segments 2"]:
    """Return `_compute_covariances` for a block of half-segments `x` and `y`, (rows, hop).

    `flags`, of shape (rows, 2), marks the full segments and the first segment.
    """
    is_full, is_first, dtype = flags[:-1, :1], flags[:-1, 1:], x.dtype
    x, y = _window_segments(x, is_full, is_first), _window_segments(y, is_full, is_first)
    # The reciprocal of the window's autocorrelation, for a full segment and for a half segment.
    full_weights, half_weights = (
        (1 / np.correlate(np.pad(window, _MAX_LAG), window)).astype(dtype)[:, None]
        for window in (np.r_[_RISING_WINDOW, _FALLING_WINDOW], _FALLING_WINDOW)
    )
    weights = jnp.where(is_full.T, full_weights, half_weights)
    x_power, y_power = (matmul(np.ones(len(s), dtype), s * s) * weights[_MAX_LAG] for s in (x, y))
    peak = (
        _compute_peak_correlation(x, y, weights)
        * compute_inverse_norm(x_power)
        * compute_inverse_norm(y_power)
    )
    peak = jnp.where(jnp.minimum(x_power, y_power) > EPSILON, jnp.minimum(peak, 1), 0)
    return jnp.stack([peak, jnp.sqrt(2 * lax.stop_gradient(x_power))], 1)


def _compute_covariances(x: Array, y: Array, segment_count: Array) -> tuple[Array, ...]:
    """Return each segment's peak normalised cross-covariance of `x` and `y`, and the level of `x`.

    Segments from `segment_count` on are padding.
    """
    halves = [
        jnp.pad(prevent_fusion(signal).reshape(-1, _HOP), ((0, 1), (0, 0))) for signal in (x, y)
    ]
    row_count = len(halves[0])
    flags = jnp.stack([_is_full_segment(segment_count, row_count), np.arange(row_count) == 0], 1)
    # With one vector of segments, the CPU keeps x in registers while it sums the lagged products.
    return jnp.unstack(
        apply_in_windows(
            _compute_block_covariances, [*halves, flags], 1, VECTOR_LANES, 0, VECTOR_LANES
        ),
        axis=1,
    )


def _compute_linear_term(x: Float[Array, " bands"], y: Float[Array, " bands"]) -> Array:
    """Return the similarity of the long-term spectra `x` and `y`, in dB, and of their slopes."""
    x, y = (db_to_amplitude(levels) / db_to_amplitude(levels).sum() for levels in (x, y))
    spectrum_error, slope_error = (
        BAND_COUNT * safe_sqrt(difference.var()) for difference in (x - y, jnp.diff(x - y))
    )
    spectrum_term = 0.579 * jnp.maximum(1 - spectrum_error / 2.5, 0)
    return spectrum_term + 0.421 * jnp.maximum(1 - slope_error, 0)


def _compute_hasqi(inputs: CochleaInput, settings: AuditoryParams) -> tuple[Array, Array]:
    """Return the HASQI of `inputs`, and True, because an inaudible reference has a score too."""
    segment_count, dtype = inputs.length // _HOP, inputs.dtype
    get_noise = model.make_noise_source(settings, inputs.size, dtype)
    noise_gain = db_to_amplitude(_NOISE_DB_SPL - jnp.asarray(settings.full_scale_db_spl, dtype))

    def summarize(
        x: BandResponse, y: BandResponse, band_index: Array
    ) -> tuple[tuple[Array, ...], ...]:
        x_motion, y_motion = (
            response.motion + noise_gain * get_noise(band_index + n * BAND_COUNT)
            for n, response in enumerate((x, y))
        )
        envelopes = (
            _smooth_envelope(x.envelope, segment_count),
            _smooth_envelope(y.envelope, segment_count),
        )
        return (
            envelopes,
            _compute_covariances(x_motion, y_motion, segment_count),
            (x.level, y.level),
        )

    envelopes, (covariances, loudness), levels = inputs.summarize_bands(summarize)
    is_valid = jnp.arange(inputs.size // _HOP, dtype=jnp.int32) < segment_count
    is_counted = is_valid & model.is_audible(envelopes[0])
    x, y = (matmul(CEPSTRAL_BASIS.astype(dtype), bands) for bands in envelopes)
    cepstral_correlation = model.compute_absolute_correlation(x, y, is_counted).mean()

    is_audible = is_valid & model.is_audible(loudness)
    weights = jnp.where(
        is_audible[None] & (loudness > THRESHOLD_DB), _SYNCHRONY_WEIGHTS.astype(dtype)[:, None], 0
    )
    vibration_correlation = (weights * covariances).sum() / jnp.maximum(weights.sum(), EPSILON)
    # As in pyclarity, a reference that this listener cannot hear gives a score of 0.
    nonlinear_term = jnp.where(
        is_audible.sum(dtype=jnp.int32) > 1, cepstral_correlation**2 * vibration_correlation, 0
    )
    return nonlinear_term * _compute_linear_term(*levels), jnp.array(True)


_MEASURE = model.build_auditory_measure("hasqi", _compute_hasqi, is_aided=True)


def configure(request: Request) -> Setup:
    """Return the setup for the options and columns of `request`."""
    return listeners.build_setup(_MEASURE, request.options, request.columns)


def hasqi(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    audiogram: Audiogram | str | None = None,
    lengths: ArrayLike | None = None,
    full_scale_db_spl: float | Array = FULL_SCALE_DB_SPL,
    key: Array | None = None,
    noise: bool = True,
) -> Any:
    """Return the hearing-aid speech quality index.

    It compares what the listener hears of `degraded` with what the same listener hears of
    `reference` through a NAL-R prescription.

    Args:
        reference: Clean speech without amplification, of shape (..., time).
        degraded: The signal at the listener's ear, of shape (..., time). It may be delayed.
        sample_rate: Of both signals, in Hz. Static under `jit`.
        audiogram: As in `haspi`, as are `lengths`, `full_scale_db_spl`, `key` and `noise`.

    Returns:
        One score from 0 to 1 for each item. It is NaN for an item of under 0.5 s, one whose
        reference is silent, or one that holds NaN or infinity.

    Raises:
        ValueError: For the same arguments as `haspi`.

    Example:
        >>> import numpy as np
        >>> sound = 0.02 * np.random.default_rng(0).normal(size=20000)
        >>> bool(hasqi(sound, sound, 16000) > 0.9)
        True
    """
    arguments = listeners.build_array_arguments(audiogram, full_scale_db_spl, key, noise)
    signals = {"reference": reference, "degraded": degraded}
    return score_arrays(_MEASURE, signals, sample_rate, lengths, *arguments).values["hasqi"]


def hasqi_loss(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    audiogram: Audiogram | str | None = None,
    lengths: ArrayLike | None = None,
    full_scale_db_spl: float | Array = FULL_SCALE_DB_SPL,
    key: Array | None = None,
    noise: bool = True,
    reduction: str = "mean",
) -> Array:
    """Return one minus the mean of `hasqi`. Unscorable items are treated as in `stoi_loss`.

    The alignments, the frame selection and inaudible sound have no gradient.

    Args:
        reference: Clean speech without amplification, of shape (..., time).
        degraded: The signal at the listener's ear, of shape (..., time).
        sample_rate: Of both signals, in Hz. Static under `jit`.
        audiogram: As in `hasqi`, as are `lengths`, `full_scale_db_spl`, `key` and `noise`.
        reduction: "mean" or "sum" over the items, or "none" for each item's loss.

    Returns:
        A scalar, or an array of shape (...) with `reduction="none"`.

    Raises:
        ValueError: If `reduction` is unknown, or `hasqi` rejects an argument.

    Example:
        >>> import numpy as np
        >>> sound = 0.02 * np.random.default_rng(0).normal(size=20000)
        >>> bool(hasqi_loss(sound, sound, 16000) < 0.1)
        True
    """
    arguments = listeners.build_array_arguments(audiogram, full_scale_db_spl, key, noise)
    signals = {"reference": reference, "degraded": degraded}
    return compute_array_loss(_MEASURE, reduction, signals, sample_rate, lengths, *arguments)

"""MBSTOI (Andersen, de Haan, Tan and Jensen 2018), matching pyclarity's scores.

x is the reference and y the degraded signal. In each band and frame, a pair of ears has four
powers: the left ear's, the right ear's, and the real and imaginary parts of their cross-power.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxstoi.dsp import fourier, frames
from jaxstoi.dsp.blocks import VECTOR_LANES, apply_in_windows
from jaxstoi.dsp.correlation import find_first_maximum
from jaxstoi.dsp.envelopes import BAND_COUNT, CENTER_FREQUENCIES, sum_band_powers
from jaxstoi.dsp.numerics import compute_inverse_norm, compute_peak, divide_by_peak, matmul
from jaxstoi.dsp.platforms import prevent_fusion, sum_short_axis
from jaxstoi.dsp.resample import RATE, compute_traced_resampled_length
from jaxstoi.dsp.segments import SEGMENT_FRAMES, compute_min_sample_count, stack_segments
from jaxstoi.dsp.spectra import compute_row_spectra
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.losses import compute_array_loss
from jaxstoi.engine.measure import (
    BOTH_EARS,
    Clip,
    Measure,
    Request,
    Result,
    Role,
    Setup,
    compute_failure_flags,
    get_right_ear_role,
)

_MAX_SECONDS = 120
_SEGMENTS_PER_BLOCK = 64  # so that a block fits in the CPU's cache

# The equalisation stage tries each of these delays and gains between the ears. Its jitter grows
# with both, and enters the expected powers as the factors below.
_DELAYS, _GAINS_DB = np.linspace(-1e-3, 1e-3, 100), np.linspace(-20, 20, 40)
_DELAY_JITTER = math.sqrt(2) * 65e-6 * (1 + np.abs(_DELAYS) / 1.6e-3)
_GAIN_JITTER = math.sqrt(2) * 1.5 * (1 + (np.abs(_GAINS_DB) / 13) ** 1.6) * math.log(10) / 20
_GAINS = 10 ** (np.array([_GAINS_DB, -_GAINS_DB]) / 20)  # of the left ear and of the right
_GAIN_FACTORS = np.concatenate(
    [_GAINS**2 * np.exp(2 * _GAIN_JITTER**2), _GAINS * np.exp(_GAIN_JITTER**2 / 2)]
)
_PHASES, _PHASE_JITTER = (
    2 * np.pi * np.outer(times, CENTER_FREQUENCIES) for times in (_DELAYS, _DELAY_JITTER)
)
_DELAY_FACTORS = np.array(
    [
        wave(n * _PHASES) * np.exp(-((n * _PHASE_JITTER) ** 2) / 2)
        for n in (1, 2)
        for wave in (np.cos, np.sin)
    ]
)

_POWER_PAIRS = list(itertools.combinations_with_replacement("lrab", 2))
_Covariances = Mapping[str, Array]  # by a pair of the four powers l, r, a and b, such as "lr"
_DelayTerms = tuple[Array, Array, Array]


def _compute_resampled_length(length: Array, size: int, sample_rate: int) -> Array:
    """Return pyclarity's `int(length * (RATE / sample_rate) + 1)`, with its float64 rounding.

    `size` is the padded sample count, and so the maximum of `length`.
    """
    period = sample_rate // math.gcd(RATE, sample_rate)
    multiples = np.arange(0, size + 1, period)
    offsets = (multiples * (RATE / sample_rate) + 1).astype(int) - multiples * RATE // sample_rate
    offset = 1 if offsets.all() else jnp.asarray(offsets, jnp.int32)[length // period]
    return compute_traced_resampled_length(length, sample_rate) + jnp.where(
        length % period == 0, offset, 0
    )


def _resample_clip(
    clip: Clip, sample_rate: int
) -> tuple[dict[Role, Array], Array, dict[Role, Array]]:
    """Resample `clip` from `sample_rate` to 10 kHz.

    Returns the four signals in half-frames, their length, and the peak of each pair of ears.
    """
    ears = {role: (role, get_right_ear_role(role)) for role in ("reference", "degraded")}
    ear_peaks = {role: compute_peak(signal) for role, signal in clip.signals.items()}
    peaks = {
        role: jnp.maximum(ear_peaks[left], ear_peaks[right]) for role, (left, right) in ears.items()
    }
    signals = {
        ear: divide_by_peak(jnp.where(jnp.isfinite(peaks[role]), clip.signals[ear], 0), peaks[role])
        for role in ears
        for ear in ears[role]
    }
    length = clip.length
    if sample_rate != RATE:  # the two ears go through one complex transform
        packed = jnp.stack(
            [lax.complex(signals[left], signals[right]) for left, right in ears.values()]
        )
        length = _compute_resampled_length(clip.length, packed.shape[1], sample_rate)
        packed = fourier.resample_by_dft(
            packed, clip.length, length, packed.shape[1] * RATE // sample_rate + 1
        )
        parts = (part for pair in packed for part in (pair.real, pair.imag))
        signals = {
            ear: jnp.where(ear_peaks[ear] > 0, part, 0)
            for ear, part in zip(signals, parts, strict=True)
        }
    return (
        {ear: prevent_fusion(frames.split_half_frames(s)) for ear, s in signals.items()},
        length,
        peaks,
    )


def _select_speech_frames(half_frames: Mapping[Role, Array], length: Array) -> tuple[Array, Array]:
    """Return the indices and the count of the speech frames in the first `length` samples.

    In those, either reference ear of `half_frames` is within 40 dB of its loudest frame.
    """
    frame_indices = jnp.arange(len(half_frames["reference"]) - 1, dtype=jnp.int32)
    is_valid = frame_indices < frames.count_frames(length)
    is_speech = jnp.zeros_like(is_valid)
    for ear in ("reference", get_right_ear_role("reference")):
        energies = jnp.where(
            is_valid, frames.compute_frame_energies(lax.stop_gradient(half_frames[ear])), 0
        )
        is_speech |= frames.is_speech(energies) | (is_valid & (energies.max() == 0))
    return frames.find_kept_frames(is_speech)


def _compute_band_powers(
    left: Array, right: Array, kept_indices: Array
) -> Float[Array, "4*15 frames"]:
    """Return the four powers of the ears `left` and `right`, by band, at `kept_indices`."""
    row_indices = jnp.arange(kept_indices.size, dtype=jnp.int32)
    (a, b), (c, d) = (
        compute_row_spectra(
            prevent_fusion(frames.overlap_add(*prevent_fusion((ear, kept_indices, row_indices))))
        )
        for ear in (left, right)
    )
    terms = a * a + b * b, c * c + d * d, a * c + b * d, a * d - b * c
    return jnp.concatenate([sum_band_powers(prevent_fusion(term)) for term in terms])


def _compute_covariances(x: Array, y: Array) -> tuple[_Covariances, _Covariances, _Covariances]:
    """Return each segment's covariances of the powers `x` and `y`: xx, yy, and symmetrised xy."""

    def center_segments(powers: Array) -> Float[Array, "30 4 15 segments"]:
        stacked = stack_segments(powers)
        deviations = stacked - sum_short_axis(lambda frame: frame / SEGMENT_FRAMES, 0, stacked)
        return prevent_fusion(deviations.reshape(SEGMENT_FRAMES, 4, BAND_COUNT, -1))

    def sum_products(first: Array, second: Array) -> _Covariances:
        sums = sum_short_axis(jnp.multiply, 0, first[:, :, None], second[:, None])[0]
        pair_indices = ((i + j, "lrab".index(i), "lrab".index(j)) for i, j in _POWER_PAIRS)
        return {name: (sums[i, j] + sums[j, i]) / 2 for name, i, j in pair_indices}

    x, y = center_segments(x), center_segments(y)
    return sum_products(x, x), sum_products(y, y), sum_products(x, y)


def _compute_delay_terms(
    covariances: _Covariances, delay_factors: Array | np.ndarray
) -> _DelayTerms:
    """Return the terms of the expected output covariance that depend only on `delay_factors`."""
    cos, sin, cos2, sin2 = delay_factors
    lr, aa, bb, ab, la, lb, ra, rb = (
        covariances[pair] for pair in ("lr", "aa", "bb", "ab", "la", "lb", "ra", "rb")
    )
    remainder = lr + aa + bb + (aa - bb) * cos2 + 2 * ab * sin2
    return 4 * (la * cos + lb * sin), 4 * (ra * cos + rb * sin), 2 * remainder


def _compute_gain_term(covariances: _Covariances, gain_factors: Array | np.ndarray) -> Array:
    """Return the term of the expected output covariance that depends only on `gain_factors`."""
    return gain_factors[0] * covariances["ll"] + gain_factors[1] * covariances["rr"]


def _compute_output_covariance(
    gain_term: Array, delay_terms: _DelayTerms, gain_factors: Array | np.ndarray
) -> Array:
    """Return the expected covariance of the output power after equalisation and cancellation.

    `gain_factors` must be those of `gain_term`. They also weight `delay_terms`.
    """
    left, right, remainder = delay_terms
    return gain_term - gain_factors[2] * left - gain_factors[3] * right + remainder


def _search_delay_and_gain(xx: _Covariances, yy: _Covariances) -> tuple[Array, Array, Array]:
    """Return the delay and gain factors that maximise the output variance of `xx` over `yy`.

    The third result is that ratio. The grid is never stored: the search takes each delay's
    maximum ratio, and then finds the gain for the best delay.
    """
    dtype = xx["ll"].dtype
    delay_grid = _DELAY_FACTORS.astype(dtype)
    gain_grid = _GAIN_FACTORS.astype(dtype)[..., None, None]
    xx, yy = (
        {name: p[None] for name, p in covariances.items()}
        for covariances in prevent_fusion(lax.stop_gradient((xx, yy)))
    )
    gain_terms = prevent_fusion([_compute_gain_term(p, gain_grid) for p in (xx, yy)])

    def compute_ratios(delay_terms: list[_DelayTerms], gain_slice: slice) -> Array:
        x_power, y_power = (
            _compute_output_covariance(gain_term[gain_slice], terms, gain_grid[:, gain_slice])
            for gain_term, terms in zip(gain_terms, delay_terms, strict=True)
        )
        return x_power / y_power

    terms = [_compute_delay_terms(p, delay_grid[..., None]) for p in (xx, yy)]
    ratios = (compute_ratios(terms, slice(n, n + 1)) for n in range(len(_GAINS_DB)))
    max_ratios = prevent_fusion(functools.reduce(jnp.maximum, ratios))
    delay_indices = find_first_maximum(max_ratios)
    delay_factors = prevent_fusion(
        jnp.asarray(delay_grid)[:, delay_indices, np.arange(BAND_COUNT, dtype=np.int32)[:, None]]
    )
    terms = prevent_fusion([_compute_delay_terms(p, delay_factors[:, None]) for p in (xx, yy)])
    gain_indices = find_first_maximum(prevent_fusion(compute_ratios(terms, slice(None))))
    return (
        delay_factors,
        prevent_fusion(jnp.asarray(gain_grid)[:, gain_indices, 0, 0]),
        max_ratios.max(0),
    )


def _compute_correlations(x: Array, y: Array) -> Float[Array, "2*15 segments"]:
    """Return the correlations of the powers `x` and `y` by band and segment.

    The first 15 rows are after cancellation, and the last 15 after the better-ear rule.
    """
    xx, yy, xy = _compute_covariances(x, y)
    delay_factors, gain_factors, ratio = _search_delay_and_gain(xx, yy)
    x_power, y_power, cross_power = (
        _compute_output_covariance(
            _compute_gain_term(p, gain_factors),
            _compute_delay_terms(p, delay_factors),
            gain_factors,
        )
        for p in (xx, yy, xy)
    )
    scale = compute_inverse_norm(x_power) * compute_inverse_norm(y_power)
    binaural = jnp.where(scale > 0, cross_power * scale, -1)
    ratio = jnp.where(scale > 0, ratio, 0)
    monaural = [
        xy[pair] * compute_inverse_norm(xx[pair]) * compute_inverse_norm(yy[pair])
        for pair in ("ll", "rr")
    ]
    left_ratio, right_ratio = (
        lax.stop_gradient(xx[pair]) / lax.stop_gradient(yy[pair]) for pair in ("ll", "rr")
    )
    better_ear = jnp.where(
        jnp.maximum(left_ratio, right_ratio) > ratio,
        jnp.where(left_ratio > right_ratio, monaural[0], monaural[1]),
        binaural,
    )
    return jnp.concatenate([binaural, better_ear])


def _score_clip(clip: Clip, params: None, sample_rate: int) -> Result:
    """Return the MBSTOI of the padded `clip` at `sample_rate`."""
    half_frames, length, peaks = _resample_clip(clip, sample_rate)
    kept_indices, kept_count = _select_speech_frames(half_frames, length)
    x, y = (
        _compute_band_powers(half_frames[role], half_frames[get_right_ear_role(role)], kept_indices)
        for role in ("reference", "degraded")
    )
    correlations = apply_in_windows(
        _compute_correlations,
        [x, y],
        SEGMENT_FRAMES - 1,
        _SEGMENTS_PER_BLOCK,
        axis=1,
        unit=VECTOR_LANES,
    )
    binaural, better_ear = matmul(
        np.eye(2, dtype=x.dtype).repeat(BAND_COUNT, 1) / BAND_COUNT, correlations
    )
    # As in pyclarity, the last segment uses both ears, even if one alone is better.
    indices = jnp.arange(better_ear.size, dtype=jnp.int32)
    last_index = kept_count - SEGMENT_FRAMES - 1
    total = jnp.where(
        indices < last_index, better_ear, jnp.where(indices == last_index, binaural, 0)
    ).sum()
    failure_flags = compute_failure_flags(peaks["reference"], peaks["degraded"], last_index >= 0)
    score = total / jnp.maximum(last_index + 1, 1).astype(x.dtype)
    return Result({"mbstoi": score}, {"mbstoi": failure_flags}, {})


_MEASURE = Measure(
    {"mbstoi": "reference"},
    _score_clip,
    BOTH_EARS,
    min_sample_count=compute_min_sample_count,
    too_short_message="has too little speech: a score needs 0.41 s",
    max_seconds=_MAX_SECONDS,
    has_item_gradients=True,
    chunk_seconds=33.0,
    memory_factor=2,
)


def configure(request: Request) -> Setup:
    """Return the setup for `request`. MBSTOI has no options."""
    return Setup(_MEASURE)


def mbstoi(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
) -> Any:
    """Return the modified binaural STOI, which models the benefit of listening with two ears.

    Args:
        reference: The clean speech at the left and the right ear, of shape (..., 2, time).
        degraded: The same after noise or processing, time-aligned with the reference.
        sample_rate: Of both signals, in Hz. Static under `jit`.
        lengths: Each item's valid sample count, of shape (...). Later samples are ignored.

    Returns:
        One score for each pair of ears, at most 1. It is NaN for an item whose reference has less
        than 0.41 s of speech, or that holds NaN or infinity. An item may last up to 120 s.

    Raises:
        ValueError: If a shape, `sample_rate` or `lengths` is invalid, or the time axis is
            shorter than 0.41 s or longer than 120 s.

    Example:
        >>> import numpy as np
        >>> ears = np.random.default_rng(0).normal(size=(2, 20000))
        >>> round(float(mbstoi(ears, 0.5 * ears, 16000)), 4)
        1.0
    """
    signals = {"reference": reference, "degraded": degraded}
    return score_arrays(_MEASURE, signals, sample_rate, lengths).values["mbstoi"]


def mbstoi_loss(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """Return one minus the mean of `mbstoi`. Unscorable items are treated as in `stoi_loss`.

    The selection of frames, of the delay and gain, and of the better ear has no gradient.

    Args:
        reference: The clean speech at the left and the right ear, of shape (..., 2, time).
        degraded: The same after noise or processing, time-aligned with the reference.
        sample_rate: Of both signals, in Hz. Static under `jit`.
        lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
        reduction: "mean" or "sum" over the items, or "none" for each item's loss.

    Returns:
        A scalar, or an array of shape (...) with `reduction="none"`.

    Raises:
        ValueError: If `reduction` is unknown, or `mbstoi` rejects an argument.

    Example:
        >>> import numpy as np
        >>> ears = np.random.default_rng(0).normal(size=(2, 20000))
        >>> bool(mbstoi_loss(ears, 0.5 * ears, 16000) < 1e-4)
        True
    """
    signals = {"reference": reference, "degraded": degraded}
    return compute_array_loss(_MEASURE, reduction, signals, sample_rate, lengths)

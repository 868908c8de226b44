"""STOI (Taal et al. 2011) and ESTOI (Jensen and Taal 2016), with pystoi's values.

Equation numbers are those of each measure's own paper. x is the reference's band envelope in one
segment of 30 frames, and y is the degraded signal's.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxstoi.dsp.envelopes import BAND_COUNT
from jaxstoi.dsp.numerics import compute_inverse_norm, safe_sqrt
from jaxstoi.dsp.platforms import broadcast_short_axis, prevent_fusion, sum_short_axis
from jaxstoi.dsp.segments import (
    SEGMENT_FRAMES,
    Moments,
    compute_moments,
    select_anchors,
    stack_segments,
    sum_over_segments,
)
from jaxstoi.engine.losses import compute_array_loss
from jaxstoi.metrics.stoi.front_end import FrontEnd, MetricMean, StoiMetric
from jaxstoi.metrics.stoi.scorer import Scorer, score_or_map

_CLIP_FACTOR = 1 + 10 ** (15 / 20)  # keeps the signal-to-distortion ratio above -15 dB


def _scale_and_clip(x: Array, y: Array, gain: Array) -> Array:
    scaled, ceiling = gain * y, _CLIP_FACTOR * x
    return jnp.where(scaled < ceiling, scaled, ceiling)  # the derivative of `minimum` divides


def _compute_stoi(front_end: FrontEnd, params: None) -> MetricMean:
    speech = front_end("reference")  # resample to 10 kHz, and remove the reference's silent frames
    envelopes = speech.reference_envelopes, speech.degraded_envelopes  # eq. 1

    def compute_terms(
        x: Array, y: Array, gain: Array, x_mean: Array, y_anchor: Array
    ) -> tuple[Array, Array, Array]:
        deviation = _scale_and_clip(x, y, gain) - y_anchor
        return deviation, deviation * deviation, (x - x_mean) * deviation

    def correlate_segments(*envelopes: Float[Array, "15 frames"]) -> Float[Array, "15 segments"]:
        x = compute_moments(envelopes[0])  # over eq. 2's frames
        # Eq. 3: y is scaled to the energy of x, and clipped.
        gain = safe_sqrt(x.energy) * compute_inverse_norm(
            sum_over_segments(jnp.square, envelopes[1:], ())
        )
        y_anchor = lax.stop_gradient(
            _scale_and_clip(select_anchors(envelopes[0]), select_anchors(envelopes[1]), gain)
        )
        # Eq. 5: the correlation of x with the clipped y.
        *sums, covariation = sum_over_segments(compute_terms, envelopes, (gain, x.mean, y_anchor))
        y = Moments.from_sums(y_anchor, *sums)
        return covariation * x.compute_inverse_centered_norm() * y.compute_inverse_centered_norm()

    correlations = speech.map_segments(correlate_segments, *envelopes)
    return speech.average_correlations(correlations)  # eq. 6


def _compute_estoi(
    front_end: FrontEnd, params: None, is_self_comparison: bool = False
) -> MetricMean:
    speech = front_end("reference")  # resample to 10 kHz, and remove the reference's silent frames
    compared = speech.reference_envelopes if is_self_comparison else speech.degraded_envelopes
    envelopes = speech.reference_envelopes, compared  # eq. 1

    def standardize_segments(envelopes: Float[Array, "15 frames"]) -> tuple[Array, Array, Array]:
        # Eqs. 2 and 3: each band of a segment gets zero mean and unit norm over time.
        moments = compute_moments(envelopes)
        mean, gain = prevent_fusion(
            (moments.mean[None], moments.compute_inverse_centered_norm()[None])
        )
        stacked = stack_segments(envelopes)
        rows = prevent_fusion(
            (stacked - broadcast_short_axis(mean, stacked.shape))
            * broadcast_short_axis(gain, stacked.shape)
        )
        # Then each frame is standardised over the bands. `multiply_normalized` applies that step.
        mean = sum_short_axis(lambda row: row / BAND_COUNT, 1, rows)
        variation = sum_short_axis(lambda row, mean: jnp.square(row - mean), 1, rows, mean)
        # The rows' values have a mean square of 1 / SEGMENT_FRAMES, which scales rounding errors.
        return rows, mean, compute_inverse_norm(variation, BAND_COUNT / SEGMENT_FRAMES)

    def multiply_normalized(x: Array, y: Array, x_mean: Array, y_mean: Array, gain: Array) -> Array:
        return (x - x_mean) * (y - y_mean) * gain

    def correlate_segments(*envelopes: Float[Array, "15 frames"]) -> Float[Array, "15 segments"]:
        (x, x_mean, x_gain), (y, y_mean, y_gain) = map(standardize_segments, envelopes)
        # Eq. 4 sums over bands and averages over frames; this is each band's term, times 15.
        return sum_short_axis(multiply_normalized, 0, x, y, x_mean, y_mean, x_gain * y_gain)[0] * (
            BAND_COUNT / SEGMENT_FRAMES
        )

    correlations = speech.map_segments(correlate_segments, *envelopes)
    return speech.average_correlations(correlations)  # eq. 5


STOI, ESTOI = (
    StoiMetric("stoi", "reference", _compute_stoi),
    StoiMetric("estoi", "reference", _compute_estoi),
)
# The reference against itself. The score is 1, but the bands' terms in its map are unequal.
REFERENCE_ESTOI = StoiMetric(
    "reference_estoi", "reference", functools.partial(_compute_estoi, is_self_comparison=True)
)


def stoi(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    extended: bool = False,
    *,
    lengths: ArrayLike | None = None,
    return_map: bool = False,
) -> Any:
    """Compute the short-time objective intelligibility of `degraded` against `reference`.

    Args:
        reference: Clean speech, of shape (..., time), or one signal for all of `degraded`.
        degraded: The same speech after noise or processing, time-aligned with `reference`.
        sample_rate: Of both signals, in Hz. Static under `jit`.
        extended: Compute ESTOI instead, as in pystoi.
        lengths: The number of valid samples in each item. Later samples are ignored.
        return_map: Return a `ScoreMap`, with the correlation in each band and segment.

    Returns:
        Scores of shape (...), at most 1. A score is NaN if the item's reference has less than 0.41
        s of speech, or if the item contains NaN or infinity.

    Raises:
        TypeError: If a signal has no audio dtype, `lengths` is not integer, or `sample_rate` is
            traced.
        ValueError: If the shapes do not match, or `sample_rate` or `lengths` is out of range.

    Example:
        >>> import numpy as np
        >>> signal = np.random.default_rng(0).normal(size=(2, 16000))
        >>> [round(score, 4) for score in stoi(signal, 0.5 * signal, 16000).tolist()]
        [1.0, 1.0]
    """
    signals = {"reference": reference, "degraded": degraded}
    return score_or_map(ESTOI if extended else STOI, return_map, signals, sample_rate, lengths)


def estoi(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
    return_map: bool = False,
) -> Any:
    """Compute extended STOI, which also suits fluctuating noise.

    Args:
        reference: Clean speech, of shape (..., time), or one signal for all of `degraded`.
        degraded: The same speech after noise or processing, time-aligned with `reference`.
        sample_rate: Of both signals, in Hz. Static under `jit`.
        lengths: The number of valid samples in each item. Later samples are ignored.
        return_map: Return a `ScoreMap`, as in `stoi`.

    Returns:
        Scores of shape (...), at most 1. They are NaN in the same cases as those of `stoi`.

    Raises:
        TypeError: As in `stoi`.
        ValueError: As in `stoi`.

    Example:
        >>> import numpy as np
        >>> signal = np.random.default_rng(0).normal(size=(2, 16000))
        >>> [round(score, 4) for score in estoi(signal, 0.5 * signal, 16000).tolist()]
        [1.0, 1.0]
    """
    return stoi(reference, degraded, sample_rate, True, lengths=lengths, return_map=return_map)


def stoi_loss(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    extended: bool = False,
    *,
    lengths: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """Compute one minus the mean of `stoi`. The selection of silent frames has no gradient.

    Args:
        reference: Clean speech, of shape (..., time), or one signal for all of `degraded`.
        degraded: The same speech after noise or processing, time-aligned with `reference`.
        sample_rate: Of both signals, in Hz. Static under `jit`.
        extended: Use ESTOI instead.
        lengths: The number of valid samples in each item. Later samples are ignored.
        reduction: "mean" or "sum" of the items' losses, or "none" for the loss of each item.

    Returns:
        A scalar, or shape (...) with `reduction="none"`. An item whose reference has too little
        speech is skipped, and with no item left the loss is 0. A valid sample that is not finite
        makes the loss NaN.

    Raises:
        TypeError: As in `stoi`.
        ValueError: As in `stoi`, or if `reduction` is unknown, or if concrete `lengths` leave no
            item long enough.

    Example:
        >>> import jax, numpy as np
        >>> clean, noise = np.random.default_rng(0).normal(size=(2, 4, 16000))
        >>> jax.grad(lambda gain: stoi_loss(clean, clean + gain * noise, 16000))(0.5).item() > 0
        True
    """
    measure = Scorer((ESTOI if extended else STOI,)).get_measure()
    signals = {"reference": reference, "degraded": degraded}
    return compute_array_loss(measure, reduction, signals, sample_rate, lengths)


def estoi_loss(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """Compute one minus the mean of `estoi`.

    Args:
        reference: Clean speech, of shape (..., time), or one signal for all of `degraded`.
        degraded: The same speech after noise or processing, time-aligned with `reference`.
        sample_rate: Of both signals, in Hz. Static under `jit`.
        lengths: The number of valid samples in each item. Later samples are ignored.
        reduction: As in `stoi_loss`.

    Returns:
        A scalar, or shape (...) with `reduction="none"`. Items without a score are treated as in
        `stoi_loss`.

    Raises:
        TypeError: As in `stoi_loss`.
        ValueError: As in `stoi_loss`.

    Example:
        >>> import numpy as np
        >>> signal = np.random.default_rng(0).normal(size=(2, 16000))
        >>> abs(estoi_loss(signal, 0.5 * signal, 16000).item()) < 1e-4
        True
    """
    return stoi_loss(
        reference, degraded, sample_rate, extended=True, lengths=lengths, reduction=reduction
    )

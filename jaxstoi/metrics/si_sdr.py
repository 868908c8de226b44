"""SI-SDR (Le Roux, Wisdom, Erdogan and Hershey 2019). Equation numbers are the paper's."""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxstoi.dsp.numerics import compute_inverse_norm, mask_padding, normalize_peak
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.audio import BLOCK, split_into_windows
from jaxstoi.engine.devices import Layout
from jaxstoi.engine.losses import compute_array_loss
from jaxstoi.engine.measure import (
    Clip,
    Measure,
    Request,
    Result,
    Setup,
    compute_failure_flags,
    for_each_clip,
)
from jaxstoi.engine.streams import resample_to_common_rate

_MAX_RATIO = 1e10  # of the ratio and its inverse: 100 dB
_MIN_SAMPLE_COUNT = 3  # so that stereo of shape (time, 2) is rejected
_NOMINAL_RATE = 16_000  # the measure has no rate, but the engine sizes its chunks by one


def _compute_ratio_db(target: Array | np.ndarray, error: Array | np.ndarray) -> Any:
    """Return eq. 5 in dB, from the NumPy or JAX energies `target` and `error`.

    A silent output gets -100 dB, and a zero gradient.
    """
    xp = target.__array_namespace__()
    is_low, is_high = target * _MAX_RATIO <= error, target >= error * _MAX_RATIO
    ratio = xp.where(is_low | is_high, 1, target) / xp.where(is_low | is_high, 1, error)
    return 10 * xp.log10(xp.where(is_low, 1 / _MAX_RATIO, xp.where(is_high, _MAX_RATIO, ratio)))


def _score_clip(zero_mean: bool, clip: Clip, params: None, sample_rate: int) -> Result:
    """Return the SI-SDR of the padded `clip`. With `zero_mean`, each mean is removed first."""
    normalized, peaks = {}, {}
    for role, signal in clip.signals.items():  # each at unit norm, which changes no score
        signal, peaks[role] = normalize_peak(signal)
        energy = jnp.square(signal).sum()
        if zero_mean:
            mean = signal.sum() / jnp.maximum(clip.length, 1).astype(signal.dtype)
            signal = mask_padding(signal - mean, clip.length)
        normalized[role] = signal * compute_inverse_norm(jnp.square(signal).sum(), energy)
    reference, degraded = normalized["reference"], normalized["degraded"]
    alpha = (degraded * reference).sum()  # eq. 3: the least-squares gain of the reference
    # In float32 the error must be summed from its samples: 1 - alpha**2 would cancel.
    value = _compute_ratio_db(
        alpha**2, jnp.square(alpha * reference - degraded).sum()
    )  # eqs. 4 and 5
    failure_flags = compute_failure_flags(peaks["reference"], peaks["degraded"], reference.any())
    return Result({"si_sdr": value}, {"si_sdr": failure_flags}, {})


def _score_blockwise(zero_mean: bool, clip: Clip, params: None, layout: Layout) -> Result:
    """Return the SI-SDR of `clip` from sums of products, which in float64 need only one pass."""
    rate, streams = resample_to_common_rate(clip.signals, layout.block_frame_count)
    sample_count = min(
        -(-audio.size * rate // audio.sample_rate) for audio in clip.signals.values()
    )
    windows = (
        split_into_windows(streams[role], BLOCK, BLOCK) for role in ("reference", "degraded")
    )
    products, sums, origin = np.zeros((2, 2)), np.zeros(2), None
    # `compute_failure_flags` reports the signals that cause these errors.
    with np.errstate(invalid="ignore", divide="ignore"):
        for start, pair in zip(itertools.count(0, BLOCK), zip(*windows, strict=False)):
            block = np.array(pair, float)[:, : max(sample_count - start, 0)]
            # Subtracting the first sample prevents cancellation if the mean is large.
            origin = block[:, :1].copy() if origin is None else origin
            if zero_mean:
                block -= origin
            products += [[np.einsum("i,i", a, b) for a in block] for b in block]
            sums += block.sum(1)
        (xx, xy), (_, yy) = (
            products - np.outer(sums, sums) / sample_count if zero_mean else products
        )
        value = _compute_ratio_db(xy**2 / xx, yy - xy**2 / xx)
    return Result({"si_sdr": value}, {"si_sdr": compute_failure_flags(xx, yy)}, {})


@functools.cache
def _get_measure(zero_mean: bool) -> Measure:
    """Return the cached measure for the option `zero_mean`."""
    return Measure(
        {"si_sdr": "reference"},
        functools.partial(_score_clip, zero_mean),
        min_sample_count=lambda sample_rate: _MIN_SAMPLE_COUNT,
        too_short_message="is constant",
        best_score=0.0,
        score_blockwise=for_each_clip(functools.partial(_score_blockwise, zero_mean)),
    )


def configure(request: Request) -> Setup:
    """Return the setup for the option `zero_mean` of `request`."""
    return Setup(_get_measure(bool(request.options.get("zero_mean"))))


def si_sdr(
    reference: ArrayLike,
    degraded: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    zero_mean: bool = False,
) -> Any:
    """Return the scale-invariant signal-to-distortion ratio of `degraded`, in dB.

    Args:
        reference: The clean signal, of shape (..., time), or one signal for all of `degraded`.
        degraded: The same after noise or processing, aligned with the reference to the sample.
        lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
        zero_mean: Remove each signal's mean first.

    Returns:
        One score from -100 to 100 for each item. A silent degraded signal gets -100. The score is
        NaN for an item whose reference is silent, or that holds NaN or infinity.

    Raises:
        ValueError: If a shape or `lengths` is invalid, or the time axis has under 3 samples.

    Example:
        >>> round(float(si_sdr([3.0, -0.5, 2.0, 7.0], [2.5, 0.0, 2.0, 8.0])), 3)
        18.403
    """
    signals = {"reference": reference, "degraded": degraded}
    measure = _get_measure(bool(zero_mean))
    return score_arrays(measure, signals, _NOMINAL_RATE, lengths).values["si_sdr"]


def si_sdr_loss(
    reference: ArrayLike,
    degraded: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    zero_mean: bool = False,
    reduction: str = "mean",
) -> Array:
    """Return minus the mean of `si_sdr`, in dB.

    An item whose reference is silent is skipped, and with no item left the loss is 0. A valid
    sample that is not finite makes it NaN.

    Args:
        reference: The clean signal, of shape (..., time), or one signal for all of `degraded`.
        degraded: The same after noise or processing, aligned with the reference to the sample.
        lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
        zero_mean: Remove each signal's mean first.
        reduction: "mean" or "sum" over the items, or "none" for each item's loss.

    Returns:
        A scalar, or an array of shape (...) with `reduction="none"`.

    Raises:
        ValueError: If `reduction` is unknown, or `si_sdr` rejects an argument.

    Example:
        >>> round(float(si_sdr_loss([3.0, -0.5, 2.0, 7.0], [2.5, 0.0, 2.0, 8.0])), 3)
        -18.403
    """
    signals = {"reference": reference, "degraded": degraded}
    measure = _get_measure(bool(zero_mean))
    return compute_array_loss(measure, reduction, signals, _NOMINAL_RATE, lengths)

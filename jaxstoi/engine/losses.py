"""From items' scores to a loss. The arithmetic takes JAX arrays and PyTorch tensors alike."""

import math
from collections.abc import Mapping
from typing import Any

import array_api_compat
import jax
from numpy.typing import ArrayLike

from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.inputs import validate_loss_lengths
from jaxstoi.engine.measure import FailureFlag, Measure, Role
from jaxstoi.engine.validation import validate_sample_rate

_REDUCTIONS = ("mean", "sum", "none")


def validate_reduction(reduction: object) -> str:
    if not (isinstance(reduction, str) and reduction in _REDUCTIONS):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none'; got {reduction!r}")
    return reduction


def select_counted_scores(measure: Measure, values: Any, failure_flags: Any) -> tuple[Any, Any]:
    """Return each item's term in a sum of the first column of `measure`, and whether it counts.

    An item without a score is left out, but without a reference a silent one counts as 0.
    Otherwise an enhancer could avoid a hard item by muting it. An item is NaN if it has a sample
    that is not finite, or an invalid length.
    """
    xp = array_api_compat.array_namespace(values)
    has_value = (failure_flags == 0) | (failure_flags >= int(FailureFlag.DEGRADED_NOT_FINITE))
    is_muted = (failure_flags < int(FailureFlag.TOO_SHORT)) & (
        measure.columns[measure.first_column] == "degraded"
    )
    return xp.where(has_value, values, 0), has_value | is_muted


def reduce_loss(measure: Measure, reduction: str, values: Any, failure_flags: Any) -> Any:
    """Return the `reduction` of the best score minus `values`. An uncounted item's loss is 0."""
    xp = array_api_compat.array_namespace(values)
    scores, is_counted = select_counted_scores(measure, values, failure_flags)
    losses, is_finite = xp.where(is_counted, measure.best_score - scores, 0), ~xp.isnan(scores)
    if reduction != "none":
        count = xp.clip(xp.sum(is_counted, dtype=values.dtype), 1) if reduction == "mean" else 1
        losses, is_finite = xp.sum(losses) / count, xp.all(is_finite)
    # As a factor NaN reaches the gradient too, where optimisers and gradient scalers look for it.
    return losses * xp.where(is_finite, xp.ones_like(losses), math.nan)


_compiled_loss = jax.jit(reduce_loss, static_argnums=(0, 1))


def compute_array_loss(
    measure: Measure,
    reduction: str,
    signals: Mapping[Role, Any],
    sample_rate: float,
    lengths: ArrayLike | None = None,
    *arguments: Any,
) -> jax.Array:
    """Return the loss of the first column of `measure`. The rest is as in `score_arrays`."""
    validate_reduction(reduction)
    values, failure_flags, _ = score_arrays(measure, signals, sample_rate, lengths, *arguments)
    validate_loss_lengths(measure, lengths, validate_sample_rate(sample_rate))
    return _compiled_loss(
        measure, reduction, values[measure.first_column], failure_flags[measure.first_column]
    )

"""`best_permutation`: a separator's outputs, scored in the order that suits their sources."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxstoi.dsp.permutations import MAX_SOURCE_COUNT, find_best_order
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.inputs import convert_to_audio
from jaxstoi.metrics import registry
from jaxstoi.metrics.si_sdr import si_sdr


class Permutation(NamedTuple):
    """Scores by source, and the output that each source was given."""

    scores: Any  # of shape (..., sources), or a scalar for a loss
    order: Any  # of shape (..., sources): `degraded[..., order[i], :]` goes with source i


def _make_metric_function(name: str) -> Callable[..., Any]:
    setup = registry.build_measure(name, {})

    def score(
        reference: ArrayLike,
        degraded: ArrayLike,
        sample_rate: float,
        lengths: ArrayLike | None = None,
    ) -> Any:
        signals: Any = {"reference": reference, "degraded": degraded}
        arguments = signals, sample_rate, lengths, setup.params, setup.batch_inputs
        return score_arrays(setup.measure, *arguments).values[name]

    return score


def _accepts_sample_rate(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind_partial("reference", "degraded", "sample_rate")
    except TypeError:
        return False
    return True


def best_permutation(
    measure: str | Callable[..., Any],
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
) -> Permutation:
    """Score separated sources in the order that has the highest mean SI-SDR.

    That one order serves every measure, as in `score`. It has no gradient, but the scores do, so
    with a loss this is permutation-invariant training. It works under `jit` and `vmap`.

    Args:
        measure: A metric's name, or a function of the reference and the degraded signal such as
            `jaxstoi.stoi`, `jaxstoi.si_sdr` or `jaxstoi.estoi_loss`.
        reference: The clean sources, of shape (..., sources, time). There may be up to 8.
        degraded: The separator's outputs, of the same shape and in any order.
        sample_rate: In Hz. Static under `jit`.
        lengths: Valid samples of each mixture, of shape (...).

    Returns:
        A `Permutation`, with the `scores` of `measure` and the `order`, of shape (..., sources).

    Raises:
        ValueError: If the shapes do not match, there are too many sources, or `measure` is an
            unknown name.

    Example:
        >>> import numpy as np
        >>> sources = np.random.default_rng(0).normal(size=(2, 16000))
        >>> best_permutation("stoi", sources, sources[::-1], 16000).order.tolist()
        [1, 0]
    """
    function = _make_metric_function(measure) if isinstance(measure, str) else measure
    sources = convert_to_audio(reference, "reference")
    outputs = convert_to_audio(degraded, "degraded")
    if sources.shape != outputs.shape or outputs.ndim < 2 or outputs.shape[-2] > MAX_SOURCE_COUNT:
        raise ValueError(
            f"reference has shape {sources.shape} and degraded {outputs.shape}; both must be "
            f"(..., sources, time), with at most {MAX_SOURCE_COUNT} sources"
        )
    xp = jnp if isinstance(outputs, jax.Array) else np
    if lengths is not None:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(lengths))
        lengths = (jnp if is_traced else np).asarray(lengths)
        if lengths.ndim not in (0, outputs.ndim - 2):
            raise ValueError(
                f"lengths has shape {lengths.shape}; it must have one value for each mixture, "
                f"and so the shape {outputs.shape[:-2]}"
            )
        lengths = lengths.reshape(lengths.shape or (1,) * (outputs.ndim - 2))[..., None]
    x, y = (jax.lax.stop_gradient(s) if isinstance(s, jax.Array) else s for s in (sources, outputs))
    pair_lengths = None if lengths is None else lengths[..., None]
    order = find_best_order(si_sdr(x[..., None, :], y[..., None, :, :], lengths=pair_lengths))
    xp = jnp if isinstance(order, jax.core.Tracer) else xp
    ordered = xp.take_along_axis(xp.asarray(outputs), xp.asarray(order)[..., None], -2)
    options = {} if lengths is None else {"lengths": lengths}
    rate = [sample_rate] if _accepts_sample_rate(function) else []
    return Permutation(function(sources, ordered, *rate, **options), order)

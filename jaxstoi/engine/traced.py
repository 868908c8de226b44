"""Scores of JAX arrays at fixed shapes, which every JAX transformation can pass through."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from jaxstoi.dsp.numerics import mask_padding
from jaxstoi.engine.audio import convert_to_float
from jaxstoi.engine.batching import VectorizationWidth, map_items
from jaxstoi.engine.measure import Clip, Measure, Result, mask_invalid_scores
from jaxstoi.engine.typing import PyTree


class _ClipScorer(NamedTuple):
    """A hashable function that scores one padded item."""

    measure: Measure
    sample_rate: int
    dtype: np.dtype

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, clip: Clip, params: PyTree) -> Result:
        signals = {
            role: mask_padding(convert_to_float(signal, self.dtype), clip.length)
            for role, signal in clip.signals.items()
        }
        masked = Clip(signals, jnp.maximum(clip.length, 0), clip.inputs)
        result = self.measure.score(masked, params, self.sample_rate)
        return mask_invalid_scores(
            result, clip.length, self.measure.min_sample_count(self.sample_rate)
        )


class _ClipDifferentiator(NamedTuple):
    """A hashable function that returns one score's gradients for one item, and its `Result`."""

    scorer: _ClipScorer
    column: str
    leaf_indices: tuple[int, ...]  # of the differentiated leaves of `(clip, params)`

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, clip: Clip, params: PyTree) -> tuple[dict[int, Array], Result]:
        tree: Any = jax.tree.structure((clip, params))
        leaves = dict(enumerate(jax.tree.leaves((clip, params))))
        signal_count = len(clip.signals)  # the signals are the first leaves

        def compute_score(inputs: dict[int, Array]) -> tuple[Array, Result]:
            result = self.scorer(*tree.unflatten((leaves | inputs).values()))
            return result.values[self.column], result

        inputs = {
            n: leaves[n].astype(self.scorer.dtype) if n < signal_count else leaves[n]
            for n in self.leaf_indices
        }
        return jax.grad(compute_score, has_aux=True)(inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _score_with_item_gradients(
    scorer: _ClipScorer, width: VectorizationWidth, clips: Clip, params: PyTree
) -> Result:
    return map_items(scorer, clips, width, params, uses_all_cores=True)


@functools.partial(_score_with_item_gradients.defjvp, symbolic_zeros=True)
def _compute_jvp_from_item_gradients(
    scorer: _ClipScorer, width: VectorizationWidth, primals: tuple[Clip, PyTree], tangents: PyTree
) -> tuple[Result, Result]:
    """An item has one or two scores, so their gradients serve both forward and reverse mode.

    They are computed while the item's intermediate values are in the cache, and are the only
    residuals.
    """
    (clips, params), dtype = primals, scorer.dtype
    tree: Any = jax.tree.structure(primals)
    nonzero_tangents = {
        n: mask_padding(tangent.astype(dtype), clips.length) if n < len(clips.signals) else tangent
        for n, tangent in enumerate(tree.flatten_up_to(tangents))
        if not isinstance(tangent, SymbolicZero)
    }
    result, totals = Result({}, {}, {}), {}
    # A map for each column, so that under `jit` an unused score costs nothing.
    for name in scorer.measure.columns:
        differentiator = _ClipDifferentiator(scorer, name, tuple(nonzero_tangents))
        gradients, part = map_items(differentiator, clips, width, params, uses_all_cores=True)
        result.values[name], result.failure_flags[name] = (
            part.values[name],
            part.failure_flags[name],
        )
        result.extras.update(part.extras)
        totals[name] = jnp.zeros_like(part.values[name])
        for n, gradient in gradients.items():
            products = gradient * jnp.broadcast_to(nonzero_tangents[n], gradient.shape)
            totals[name] += products.sum(range(clips.length.ndim, gradient.ndim)).astype(dtype)
    zeros = jax.tree.map(lambda leaf: SymbolicZero(jax.typeof(leaf).to_tangent_aval()), result)
    return result, zeros._replace(values=totals)


def match_varying_axes[T](arguments: T) -> T:
    """Make all `arguments` vary alike, or `shard_map` would sum a replicated one's gradient."""

    def get_varying_axes(leaf: Array) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(get_varying_axes, jax.tree.leaves(arguments)))
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(axes - get_varying_axes(x)), to="varying"), arguments
    )


@functools.partial(jax.jit, static_argnames=("width", "measure", "sample_rate", "dtype"))
def score_batch(
    clips: Clip,
    params: PyTree,
    width: VectorizationWidth,
    *,
    measure: Measure,
    sample_rate: int,
    dtype: np.dtype,
) -> Result:
    """Score the items along leading axes, over which the signals and the lengths broadcast."""
    scorer = _ClipScorer(measure, sample_rate, dtype)
    shape = jnp.broadcast_shapes(*(signal.shape for signal in clips.signals.values()))
    signals = {role: jnp.broadcast_to(signal, shape) for role, signal in clips.signals.items()}
    clips = Clip(signals, jnp.broadcast_to(clips.length, shape[:-1]), clips.inputs)

    def score_local_items(*arguments: Any) -> Result:
        clips, params = match_varying_axes(arguments)
        if measure.has_item_gradients:
            return _score_with_item_gradients(scorer, width, clips, params)
        return map_items(scorer, clips, width, params)

    for signal in signals.values():
        sharding = jax.typeof(signal).sharding
        if sharding.mesh.explicit_axes:
            # On such a mesh every step would have to say how its result is sharded.
            leading = PartitionSpec(*sharding.spec[:-1])
            with jax.sharding.use_abstract_mesh(sharding.mesh):
                axes = set(sharding.mesh.explicit_axes)
                mapped = jax.shard_map(score_local_items, out_specs=leading, axis_names=axes)
                return mapped(jax.sharding.reshard(clips, leading), params)
    return score_local_items(clips, params)

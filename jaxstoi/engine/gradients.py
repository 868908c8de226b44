"""A measure that gives each item's gradients beside its score, for callers outside JAX."""

import functools

import jax
import jax.numpy as jnp

from jaxstoi.dsp.numerics import mask_padding
from jaxstoi.engine.measure import Clip, Measure, Result, Role
from jaxstoi.engine.typing import PyTree

_CHUNK_SECONDS = 25.0  # so that the items of a chunk are alike in length


@functools.cache
def add_gradients(measure: Measure, roles: tuple[Role, ...]) -> Measure:
    """Return the first column of `measure`, with its gradient in each of `roles` as an extra.

    An item that has no score has a gradient of zero, and so does the padding.
    """
    name = measure.first_column

    def score(clip: Clip, params: PyTree, sample_rate: int) -> Result:
        def compute_score(inputs: dict[Role, jax.Array]) -> tuple[jax.Array, Result]:
            signals = {role: mask_padding(signal, clip.length) for role, signal in inputs.items()}
            masked_clip = clip._replace(signals={**clip.signals, **signals})
            values, failure_flags, _ = measure.score(masked_clip, params, sample_rate)
            result = Result({name: values[name]}, {name: failure_flags[name]}, {})
            return jnp.where(failure_flags[name] == 0, values[name], 0), result

        gradients, result = jax.grad(compute_score, has_aux=True)(
            {r: clip.signals[r] for r in roles}
        )
        return result._replace(extras=gradients)

    return Measure(
        {name: measure.columns[name]},
        score,
        measure.roles,
        min_sample_count=measure.min_sample_count,
        extras=lambda batch: dict.fromkeys(roles, batch.samples.shape[-1:]),
        max_seconds=measure.max_seconds,
        padding_value=0.0,
        chunk_seconds=min(measure.chunk_seconds, _CHUNK_SECONDS),
        memory_factor=measure.memory_factor,
    )

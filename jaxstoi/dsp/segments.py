"""Segments of 30 envelope frames at a hop of one (eq. 2 of the NI-STOI paper), and sums over them.

Running sums would be cheaper than 30 additions, but in float32 they cancel badly where quiet
frames follow loud ones.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.numerics import compute_inverse_norm
from jaxstoi.dsp.platforms import (
    compute_partial_jvp,
    define_transpose,
    prevent_fusion,
    select_by_platform,
)
from jaxstoi.dsp.resample import RATE

SEGMENT_FRAMES = 30
_OVERLAP_FRAMES = SEGMENT_FRAMES - 1

Term = Callable[..., Any]  # an elementwise function that returns an array, or a tuple of them


def compute_min_sample_count[T: (int, np.ndarray)](sample_rate: T) -> T:
    """Return the minimum number of samples at `sample_rate` for one segment: 0.41 s."""
    return (SEGMENT_FRAMES + 2) * HOP * sample_rate // RATE + 1


def slice_segment_frame(
    envelopes: Float[Array, "15 frames"], frame_index: Array | int
) -> Float[Array, "15 segments"]:
    """Return the frame at `frame_index` of every segment of `envelopes`."""
    segment_count = envelopes.shape[-1] - _OVERLAP_FRAMES
    if isinstance(frame_index, int):
        return lax.slice_in_dim(envelopes, frame_index, frame_index + segment_count, axis=-1)
    return lax.dynamic_slice_in_dim(
        envelopes, frame_index, segment_count, -1, allow_negative_indices=False
    )


def _pad_segments(values: Array) -> Array:
    """Pad per-segment `values` with zeros for the segments that would extend past either end."""
    return prevent_fusion(
        jnp.pad(
            prevent_fusion(values),
            [(0, 0)] * (values.ndim - 1) + [(_OVERLAP_FRAMES, _OVERLAP_FRAMES)],
        )
    )


def _stack_segments(envelopes: Float[Array, "15 frames"]) -> Float[Array, "30 15 segments"]:
    frame_indices = jnp.arange(SEGMENT_FRAMES, dtype=jnp.int32)
    return prevent_fusion(
        jax.vmap(slice_segment_frame, (None, 0))(prevent_fusion(envelopes), frame_indices)
    )


def _overlap_add_segments(stacked: Float[Array, "30 15 segments"]) -> Float[Array, "15 frames"]:
    """Apply the transpose of `_stack_segments` to `stacked`."""
    shifted = (
        slice_segment_frame(row, _OVERLAP_FRAMES - n)
        for n, row in enumerate(jnp.unstack(_pad_segments(stacked)))
    )
    return prevent_fusion(functools.reduce(lax.add, shifted))


# Maps envelopes to all their segments, with the frame index within the segment as the first axis.
stack_segments = define_transpose(_stack_segments, _overlap_add_segments)


def _add_trees[T](left: T, right: T) -> T:
    return jax.tree.map(lax.add, left, right)


def _accumulate_frames[T](step: Callable[[Array], T], initial: T) -> T:
    """Return `initial` plus `step(n)` for each frame n of a segment, unrolled on accelerators."""

    def run_loop(unroll: int) -> T:
        return lax.fori_loop(
            0, SEGMENT_FRAMES, lambda n, sums: _add_trees(sums, step(n)), initial, unroll=unroll
        )

    return select_by_platform(cpu=lambda: run_loop(6), default=lambda: run_loop(SEGMENT_FRAMES))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_over_segments(term: Term, envelopes: Sequence[Array], values: Sequence[Array]) -> Any:
    """Return each segment's sum of `term(*frames, *values)` over its frames of `envelopes`."""
    initial = jax.tree.map(
        jnp.zeros_like, term(*(slice_segment_frame(e, 0) for e in envelopes), *values)
    )
    return _accumulate_frames(
        lambda n: term(*(slice_segment_frame(e, n) for e in envelopes), *values), initial
    )


@functools.partial(sum_over_segments.defjvp, symbolic_zeros=True)
def _compute_segment_sums_jvp(
    term: Term, primals: Sequence[Sequence[Array]], tangents: Sequence[Sequence[object]]
) -> tuple[Any, Any]:
    """Differentiate so that the gradient of `term` is also a sum of shifted, unstored slices."""
    (envelopes, values), sums = primals, sum_over_segments(term, *primals)
    zero_envelope_tangents, zero_value_tangents = jax.tree.map(
        lambda array: SymbolicZero(jax.typeof(array)), primals
    )
    checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)
    has_tangents = [any(not isinstance(t, SymbolicZero) for t in part) for part in tangents]
    sum_tangents = jax.tree.map(jnp.zeros_like, sums)

    if has_tangents[0]:
        # The envelopes are not shifted: each frame is paired with the values of its segments.
        padded_values, zeros = jax.tree.map(_pad_segments, (values, sum_tangents))

        def compute_envelope_tangents(n: Array) -> Any:
            arguments = *envelopes, *(slice_segment_frame(value, n) for value in padded_values)
            _, terms = compute_partial_jvp(term, arguments, (*tangents[0], *zero_value_tangents))
            update_slice = functools.partial(
                lax.dynamic_update_slice_in_dim, start_index=n, axis=1, allow_negative_indices=False
            )
            return jax.tree.map(update_slice, zeros, terms)

        padded_tangents = _accumulate_frames(checkpoint(compute_envelope_tangents), zeros)
        sum_tangents = prevent_fusion(
            jax.tree.map(
                lambda tangent: tangent[:, _OVERLAP_FRAMES:-_OVERLAP_FRAMES], padded_tangents
            )
        )

    def compute_value_tangents(n: Array) -> Any:
        arguments = *(slice_segment_frame(e, n) for e in envelopes), *values
        return compute_partial_jvp(term, arguments, (*zero_envelope_tangents, *tangents[1]))[1]

    return sums, _accumulate_frames(
        checkpoint(compute_value_tangents), sum_tangents
    ) if has_tangents[1] else sum_tangents


def select_anchors(envelopes: Float[Array, "15 frames"]) -> Float[Array, "15 segments"]:
    """Return the centre frame of each segment of `envelopes`.

    Sums of deviations from it give the moments in one pass, with little loss of precision.
    """
    return lax.stop_gradient(slice_segment_frame(envelopes, SEGMENT_FRAMES // 2))


class Moments(NamedTuple):
    """Each segment's mean, and its sums of squares after and before centring."""

    mean: Float[Array, "15 segments"]
    variation: Float[Array, "15 segments"]
    energy: Float[Array, "15 segments"]

    @classmethod
    def from_sums(cls, anchors: Array, deviation_sums: Array, square_sums: Array) -> "Moments":
        """Return the moments from the sums of deviations from `anchors`, and of their squares."""
        offset = deviation_sums * (1 / SEGMENT_FRAMES)
        mean, variation = anchors + offset, square_sums - deviation_sums * offset
        return cls(mean, variation, variation + SEGMENT_FRAMES * jnp.square(mean))

    def compute_inverse_centered_norm(self) -> Float[Array, "15 segments"]:
        """Return 1 / the norm of each centred segment, or 0 for a constant segment."""
        return compute_inverse_norm(self.variation, self.energy)


def compute_moments(envelopes: Float[Array, "15 frames"]) -> Moments:
    """Return the moments of all segments of `envelopes`."""
    anchors = select_anchors(envelopes)
    sums = sum_over_segments(lambda x, a: (x - a, jnp.square(x - a)), [envelopes], [anchors])
    return Moments.from_sums(anchors, *sums)

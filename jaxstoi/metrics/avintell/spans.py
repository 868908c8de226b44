"""Spans of about 6 s: the scope of the default preset's levels, summaries and LSTM state.

An utterance of under 12.3 s is one span. A longer one, whose conditions may change, is thus scored
at the length that models are trained on, and in the same way whether or not it is split in blocks.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxstoi.engine.typing import NumpyOrJaxArray

SPAN_FRAMES = 384
MAX_SPAN_FRAMES = 2 * SPAN_FRAMES - 1
# Both are a span's power relative to its recording's.
SILENCE_THRESHOLD = 1e-3  # a span below it is not scored
MIN_NORMALIZED_POWER = 1e-6  # a span below it gets no further gain


def compute_span_indices(frame_indices: NumpyOrJaxArray, frame_count: int | Array) -> Any:
    """Map `frame_indices` to spans of `frame_count` frames in all. The last takes the remainder."""
    return (frame_indices // SPAN_FRAMES).clip(max=frame_count // SPAN_FRAMES - 1).clip(min=0)


def compute_span_means(
    values: Float[Array, "rows frames width"], span_ids: Int[Array, "rows frames"]
) -> Float[Array, "rows frames width"]:
    """Return the mean of `values` over each frame's span, or 1 where `span_ids` is negative."""

    def average_row(values: Array, span_ids: Array) -> Array:
        values_and_ones = jnp.concatenate([values, jnp.ones_like(values[:, :1])], 1)
        span_sums = jax.ops.segment_sum(values_and_ones, span_ids, len(span_ids))
        sums = jnp.where(span_ids[:, None] >= 0, span_sums[span_ids], 1)
        return sums[:, :-1] / sums[:, -1:]

    return jax.vmap(average_row)(values, span_ids)


def normalize_span_levels(
    power: Float[Array, "rows frames 257"], span_ids: Int[Array, "rows frames"]
) -> tuple[Float[Array, "rows frames 257"], Float[Array, "rows frames"]]:
    """Return `power` scaled to a mean of 1 in each span, and the original means."""
    level = compute_span_means(power.mean(-1, keepdims=True), span_ids)
    return power * (1 / (level + MIN_NORMALIZED_POWER)), level[..., 0]

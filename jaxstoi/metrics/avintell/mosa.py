"""The layers that MOSA-Net+ (Zezario et al. 2024) has and AVIntell lacks."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxstoi.dsp.numerics import matmul
from jaxstoi.metrics.avintell.layers import Dense
from jaxstoi.metrics.avintell.spans import MAX_SPAN_FRAMES, MIN_NORMALIZED_POWER, compute_span_means
from jaxstoi.metrics.avintell.spectrogram import HOP, RATE, split_frame_halves

_FILTER_COUNT, _FILTER_RADIUS = HOP + 1, 125  # one filter for each STFT bin, each of 251 taps
_MIN_KHZ = 0.05  # of a filter's lower edge and of its bandwidth
_HEAD_COUNT = 8
_QUERY_BLOCK_FRAMES = 32


class SincFilters(nnx.Module):
    """Band-pass filters whose edges are learnt (Ravanelli and Bengio 2018), from a mel scale."""

    def __init__(self) -> None:
        edges = np.geomspace(0.7 + 0.03, 0.7 + RATE / 2000 - 2 * _MIN_KHZ, _FILTER_COUNT + 1) - 0.7
        self.low = nnx.Param(jnp.asarray(edges[:-1], jnp.float32))  # in kHz
        self.width = nnx.Param(jnp.asarray(np.diff(edges), jnp.float32))

    def __call__(
        self, signals: Float[Array, "rows frames*256"], span_ids: Int[Array, "rows frames"]
    ) -> Float[Array, "rows frames 257"]:
        """Return the filtered `signals` at each frame's centre, with unit power in each span."""
        low, width = (
            (_MIN_KHZ + abs(edge.get_value().astype(signals.dtype)[None])) * (1000 / RATE)
            for edge in (self.low, self.width)
        )
        times = np.arange(-_FILTER_RADIUS, _FILTER_RADIUS + 1).astype(signals.dtype)[:, None]
        window = np.hamming(times.size).astype(signals.dtype)[:, None]
        # The difference of two low-pass filters equals one whose cutoff is half the bandwidth,
        # modulated to the centre frequency.
        taps = window * jnp.sinc(width * times) * jnp.cos(np.pi * (2 * low + width) * times)
        before, after = split_frame_halves(signals)
        halves = [before[..., -_FILTER_RADIUS:], after[..., : _FILTER_RADIUS + 1]]
        outputs = matmul(jnp.concatenate(halves, -1), taps)
        level = compute_span_means(jnp.square(outputs).mean(-1, keepdims=True), span_ids)
        return outputs * lax.rsqrt(level + MIN_NORMALIZED_POWER)


def _attend_row(
    projected: Float[Array, "frames streams 3 heads width"], span_ids: Int[Array, " frames"]
) -> Float[Array, "frames streams heads*width"]:
    """Attend within each span of `projected`, blockwise, in time and memory linear in `frames`."""
    frame_count, stream_count, *_, width = projected.shape
    block_count = -(-len(span_ids) // _QUERY_BLOCK_FRAMES)
    context_frames = min(frame_count, _QUERY_BLOCK_FRAMES + 2 * MAX_SPAN_FRAMES)
    queries, keys, values = jnp.unstack(lax.collapse(projected, 0, 2).transpose(1, 2, 0, 3))
    token_span_ids = jnp.repeat(span_ids, stream_count)
    padding = (block_count * _QUERY_BLOCK_FRAMES - frame_count) * stream_count

    def attend_block(block: tuple[Array, ...]) -> Array:
        start, block_queries, block_span_ids = block

        def slice_context(array: Array, axis: int) -> Array:
            offset = (start - MAX_SPAN_FRAMES).clip(0, frame_count - context_frames) * stream_count
            return lax.dynamic_slice_in_dim(array, offset, context_frames * stream_count, axis)

        logits = matmul(block_queries * width**-0.5, slice_context(keys, 1).mT)
        is_same_span = block_span_ids[None, :, None] == slice_context(token_span_ids, 0)[None, None]
        weights = jax.nn.softmax(jnp.where(is_same_span, logits, jnp.finfo(logits.dtype).min))
        return matmul(weights, slice_context(values, 1)).swapaxes(0, 1)

    queries = jnp.pad(queries, ((0, 0), (0, padding), (0, 0)))
    queries = queries.reshape(_HEAD_COUNT, block_count, -1, width)
    blocks = (
        _QUERY_BLOCK_FRAMES * jnp.arange(block_count, dtype=jnp.int32),
        queries.swapaxes(0, 1),
        jnp.pad(token_span_ids, (0, padding)).reshape(block_count, -1),
    )
    attended = lax.map(jax.checkpoint(attend_block, prevent_cse=False), blocks)
    return attended.reshape(-1, stream_count, _HEAD_COUNT * width)[:frame_count]


class Attention(nnx.Module):
    """Self-attention with eight heads, over all streams' frames within a span."""

    def __init__(self, unit_count: int, rngs: nnx.Rngs) -> None:
        self.projections = Dense(unit_count, 3 * unit_count, rngs)
        self.attended = Dense(unit_count, unit_count, rngs)

    def __call__(
        self,
        states: Float[Array, "frames streams*rows units"],
        span_ids: Int[Array, "rows frames"],
    ) -> Float[Array, "frames streams*rows units"]:
        (row_count, frame_count), head_width = span_ids.shape, states.shape[-1] // _HEAD_COUNT
        shape = (frame_count, -1, row_count, 3, _HEAD_COUNT, head_width)
        projected = self.projections(states).reshape(shape)
        attended = jax.vmap(_attend_row, (2, 0), 2)(projected, span_ids)
        return self.attended(attended.reshape(states.shape))

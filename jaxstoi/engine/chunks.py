"""A chunk of items in one flat array for each role, and the programs that score such arrays.

Each item is read at its own offset, and whatever lies outside it is masked. So a chunk can be a
view of the caller's batch, and a buffer can be reused without being cleared.

On one CPU the items are scored sequentially. There a measure may have the hook
`build_looped_scorer(sample_rate, size, dtype)`. It returns scratch arrays and a function
`step(scratch, clip, params) -> (scratch, Result)` whose loops stop where the item does, so that one
program serves all lengths up to `size`. That clip's signals are functions
`read(offset, count)`, which may reach from 1 s before the item to 4 s after it.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstoi.engine.audio import ALIGNMENT, Audio, Batch, allocate_aligned, convert_to_float
from jaxstoi.engine.buckets import UNIT_SECONDS, compute_bucket_length
from jaxstoi.engine.devices import Layout
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.inputs import get_working_dtype
from jaxstoi.engine.measure import Clip, Measure, Result, Role, mask_invalid_scores
from jaxstoi.engine.processes import count_cores
from jaxstoi.engine.typing import PyTree

SHORT_CLIP_SECONDS = 8.192  # the limit of `run_short_clip`
_NOMINAL_RATE = 16_000  # above it, an accelerator's chunk holds fewer seconds, not more samples
_MAX_POOLED_BYTES = 2**28

# Touching fresh pages takes longer than copying to them, so buffers are reused.
_buffer_pool: collections.deque[np.ndarray] = collections.deque(
    maxlen=2 * max(count_cores() + 1, 4)
)


def compute_padded_size(length: int, sample_rate: int) -> int:
    """Return the samples that an item of `length` takes in a program of fixed shapes."""
    return compute_bucket_length(max(length, int(UNIT_SECONDS * sample_rate)), sample_rate)


def select_transfer_dtype(*dtypes: np.dtype) -> np.dtype:
    """Return the dtype in which signals of `dtypes` go to the device: 16-bit PCM, or floats."""
    is_pcm = all(dtype == np.int16 for dtype in dtypes)
    return np.dtype(np.int16) if is_pcm else get_working_dtype(*dtypes)


class ChunkShape(NamedTuple):
    """Chunks of one shape run through one compiled program. Sizes are in samples."""

    sample_rate: int
    transfer_dtype: np.dtype
    is_vectorized: bool
    row_count: int  # the most items
    max_length: int  # of an item
    capacity: int  # for all items together

    @classmethod
    def choose(
        cls,
        measure: Measure,
        rate: int,
        transfer_dtype: np.dtype,
        max_length: int,
        total_length: int,
        layout: Layout,
    ) -> "ChunkShape":
        """Return the shape for items of up to `max_length`, in a job of `total_length` samples."""
        size = compute_padded_size(max_length, rate)
        if layout.is_vectorized:
            job_seconds = max(total_length / rate, layout.chunk_durations[0])
            seconds = max(s for s in layout.chunk_durations if s <= job_seconds)
            max_sample_count = layout.max_chunk_seconds * _NOMINAL_RATE / measure.memory_factor
            row_count = max(1, round(min(seconds * rate, max_sample_count) / size))
            return cls(rate, transfer_dtype, True, row_count, size, row_count * size)
        if measure.build_looped_scorer:
            seconds = (
                layout.short_item_seconds
                if 0 < max_length <= layout.short_item_seconds * rate
                else layout.max_item_seconds
            )
            size = max(max_length, round(seconds * rate))
        capacity = max(round(min(layout.max_chunk_seconds, measure.chunk_seconds) * rate), size)
        # An unused row of a looped scorer costs nothing, so there is one for each short item.
        row_count = capacity // (
            round(UNIT_SECONDS * rate) if measure.build_looped_scorer else size
        )
        return cls(rate, transfer_dtype, False, row_count, size, capacity)

    @property
    def margins(self) -> tuple[int, int]:
        """The samples before and after the items, for reads that reach past them."""
        return (0, 0) if self.is_vectorized else (self.sample_rate, self.max_length)

    @property
    def buffer_size(self) -> int:
        """The size of the flat arrays."""
        return self.capacity + sum(self.margins) + (0 if self.is_vectorized else ALIGNMENT)


def _build_item_scorer(
    samples: Mapping[Role, Array], params: PyTree, measure: Measure, shape: ChunkShape
) -> tuple[Any, Any]:
    """Return scratch arrays, and `score_item(scratch, item)` for offsets into `samples`."""
    dtype, rate = get_working_dtype(shape.transfer_dtype), shape.sample_rate

    def read_samples(item: Clip, role: Role, offset: int | Array, count: int) -> Array:
        window = lax.dynamic_slice(samples[role], [item.signals[role] + offset], [count])
        indices = offset + jnp.arange(count, dtype=jnp.int32)
        return jnp.where(
            (indices >= 0) & (indices < item.length), convert_to_float(window, dtype), 0
        )

    def score_padded(scratch: PyTree, clip: Clip, params: PyTree) -> tuple[PyTree, Result]:
        signals = {role: reader(0, shape.max_length) for role, reader in clip.signals.items()}
        return scratch, measure.score(clip._replace(signals=signals), params, rate)

    looped = None if shape.is_vectorized else measure.build_looped_scorer
    scratch, step = looped(rate, shape.max_length, dtype) if looped else (None, score_padded)

    def score_item(scratch: PyTree, item: Clip) -> tuple[Any, Result]:
        readers = {role: functools.partial(read_samples, item, role) for role in samples}
        return step(scratch, Clip(readers, jnp.maximum(item.length, 0), item.inputs), params)

    return scratch, score_item


def pack_result(result: Result) -> dict[Any, Array]:
    """Stack the columns of `result` under a tuple of their keys, as each array costs a transfer."""
    leaves = {(n, name): leaf for n, part in enumerate(result) for name, leaf in part.items()}
    columns = {key: leaves.pop(key) for key in list(leaves) if leaves[key].ndim == 1}
    stacked = jnp.stack([column.astype(float) for column in columns.values()])
    return {tuple(columns): stacked} | {(key,): leaf[None] for key, leaf in leaves.items()}


@cached_jit("measure", "shape")
def score_chunk(
    samples: Mapping[Role, Array], items: Clip, params: PyTree, measure: Measure, shape: ChunkShape
) -> dict[Any, Array]:
    """Return the packed scores. `items` has offsets for signals, and length -1 in unused rows."""
    if shape.is_vectorized:
        samples = {role: jnp.pad(flat, (0, shape.max_length)) for role, flat in samples.items()}
    scratch, score_item = _build_item_scorer(samples, params, measure, shape)
    score_item = jax.jit(score_item)
    if shape.is_vectorized:
        return pack_result(jax.vmap(score_item)(None, items)[1])

    def score_row(row: Array, state: tuple[Any, Result]) -> tuple[Any, Result]:
        scratch, result = score_item(state[0], jax.tree.map(lambda leaf: leaf[row], items))
        return scratch, jax.tree.map(lambda rows, leaf: rows.at[row].set(leaf), state[1], result)

    _, types = score_item.eval_shape(scratch, jax.tree.map(lambda leaf: leaf[0], items))
    zeros = jax.tree.map(lambda leaf: jnp.zeros((shape.row_count, *leaf.shape), leaf.dtype), types)
    item_count = (items.length >= 0).sum(dtype=jnp.int32)
    return pack_result(lax.fori_loop(jnp.int32(0), item_count, score_row, (scratch, zeros))[1])


@cached_jit("measure", "shape", "rank")
def _score_clip_buffer(
    samples: Array,
    length: Array,
    inputs: PyTree,
    params: PyTree,
    measure: Measure,
    shape: ChunkShape,
    rank: int,
) -> Result:
    """Return the result of one item, whose signals are in `samples` at a stride of `max_length`."""
    offsets = {r: shape.margins[0] + n * shape.max_length for n, r in enumerate(measure.roles)}
    scratch, score_item = _build_item_scorer(
        dict.fromkeys(offsets, samples), params, measure, shape
    )
    _, result = score_item(scratch, Clip(offsets, length, inputs))
    result = mask_invalid_scores(result, length, measure.min_sample_count(shape.sample_rate))
    return jax.tree.map(lambda leaf: leaf[(None,) * rank], result)


def can_be_viewed(signals: Sequence[Any], transfer_dtype: np.dtype) -> bool:
    """Return whether `signals` is a batch that needs no conversion, and is at most half padding."""
    return (
        isinstance(signals, Batch)
        and signals.samples.flags.c_contiguous
        and signals.samples.dtype == transfer_dtype
        and 2 * signals.lengths.sum() >= signals.samples.size
    )


def _view_items(
    batch: Batch, indices: np.ndarray, shape: ChunkShape
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a view around the consecutive `indices` and their offsets, if it fits in `batch`."""
    flat, stride = batch.samples.reshape(-1), batch.samples.shape[-1]
    (before, after), size = shape.margins, shape.buffer_size
    start = min(int(indices[0]) * stride - before, flat.size - size)
    if not shape.is_vectorized:
        start -= (flat.ctypes.data + start * flat.itemsize) % ALIGNMENT // flat.itemsize
    offsets = indices * stride - start
    is_inside = start >= 0 and offsets[-1] + stride + after <= size
    return (flat[start : start + size], offsets) if is_inside else None


@contextlib.contextmanager
def _borrow_buffers(shape: ChunkShape) -> Iterator[Callable[[], np.ndarray]]:
    """Yield a function that returns an uninitialized flat array. At exit all return to the pool."""
    buffers, byte_count = [], shape.buffer_size * shape.transfer_dtype.itemsize

    def borrow_buffer() -> np.ndarray:
        buffer = None
        with contextlib.suppress(IndexError):
            buffer = _buffer_pool.pop()
        if buffer is None or buffer.size < byte_count:
            buffer = allocate_aligned((byte_count,), np.dtype(np.uint8))
        buffers.append(buffer)
        return buffer[:byte_count].view(shape.transfer_dtype)

    yield borrow_buffer
    _buffer_pool.extend(buffer for buffer in buffers if buffer.size <= _MAX_POOLED_BYTES)


def run_short_clip(measure: Measure, clip: Clip, params: PyTree, rank: int) -> Result:
    """Return JAX arrays with `rank` leading axes of 1, for a `measure` with a looped scorer.

    The program is small and has no loop over items, so this costs less than a chunk of one item.
    """
    degraded: Audio = clip.signals["degraded"]
    dtype = select_transfer_dtype(*(audio.dtype for audio in clip.signals.values()))
    size = round(SHORT_CLIP_SECONDS * degraded.sample_rate)
    shape = ChunkShape(degraded.sample_rate, dtype, False, 1, size, len(measure.roles) * size)
    with _borrow_buffers(shape) as borrow_buffer:
        samples = borrow_buffer()
        for index, role in enumerate(measure.roles):
            clip.signals.get(role, degraded).copy_into(samples, shape.margins[0] + index * size)
        result = _score_clip_buffer(
            samples, np.int32(clip.length), clip.inputs, params, measure, shape, rank
        )
        jax.block_until_ready(result)  # the program reads the buffer in place
    return result


def run_chunk(
    measure: Measure,
    shape: ChunkShape,
    items: Clip,
    indices: np.ndarray,
    is_viewed: bool,
    params: PyTree,
) -> Result:
    """Return NumPy results for the `indices` of `items`, whose fields hold a column each."""

    def pad_rows(leaf: np.ndarray, fill_value: int = 0) -> np.ndarray:
        rows = np.full((shape.row_count, *leaf.shape[1:]), fill_value, leaf.dtype)
        rows[: len(leaf)] = leaf
        return rows

    lengths, samples, offsets, result = items.length[indices], {}, {}, Result({}, {}, {})
    with _borrow_buffers(shape) as borrow_buffer:
        for role, signals in items.signals.items():
            view = _view_items(signals, indices, shape) if is_viewed else None
            if view is None:
                view = borrow_buffer(), shape.margins[0] + np.cumsum(lengths) - lengths
                for index, offset in zip(indices.tolist(), view[1].tolist(), strict=True):
                    # An item without a reference is its own, so as to share the others' program.
                    audio: Audio = signals[index] or items.signals["degraded"][index]
                    audio.copy_into(view[0], offset)
            samples[role], offsets[role] = view[0], pad_rows(view[1].astype(np.int32))
        inputs = jax.tree.map(lambda leaf: pad_rows(leaf[indices]), items.inputs)
        rows = Clip(offsets, pad_rows(lengths.astype(np.int32), -1), inputs)
        for keys, stacked in score_chunk(samples, rows, params, measure, shape).items():
            for (part, name), leaf in zip(keys, np.asarray(stacked), strict=True):
                result[part][name] = leaf
    return result

"""The scheduler: it splits host items into tasks, and runs those on all local cores and devices."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxstoi.engine import chunks
from jaxstoi.engine.audio import Audio, Batch, get_sizes_and_rates
from jaxstoi.engine.chunks import ChunkShape
from jaxstoi.engine.devices import Layout, dispatch_tasks
from jaxstoi.engine.measure import Clip, Measure, Result, Role, mask_invalid_scores
from jaxstoi.engine.streams import resample_to_common_rate
from jaxstoi.engine.typing import PyTree

_ACCELERATOR_TASK_FACTOR = 32  # an accelerator's blockwise task is this many times a core's

# The indices of some items, and a function of `params` that returns a row for each.
_Task = tuple[np.ndarray, Callable[[Any], Result]]


def _get_clip(items: Clip, index: int) -> Clip:
    signals = {role: audio for role, column in items.signals.items() if (audio := column[index])}
    inputs = jax.tree.map(lambda leaf: leaf[index], items.inputs)
    return Clip(signals, int(items.length[index]), inputs)


def _group_by_format(signals: Mapping[Role, Sequence[Audio]]) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each combination of the signals' sample rates and dtypes, and its items' indices."""
    columns, groups = list(signals.values()), collections.defaultdict(list)
    batches = [column for column in columns if isinstance(column, Batch)]
    if len(batches) == len(columns):
        yield [(b.sample_rate, b.samples.dtype) for b in batches], np.arange(len(batches[0]))
        return
    for index, item in enumerate(zip(*columns, strict=True)):
        groups[tuple([(audio.sample_rate, audio.dtype) for audio in item if audio])].append(index)
    yield from ((formats, np.array(indices)) for formats, indices in groups.items())


def _stack_rows(results: Sequence[Result]) -> Result:
    return Result(
        *({k: np.array([r[n][k] for r in results]) for k in results[0][n]} for n in range(3))
    )


def _score_blockwise(
    measure: Measure, items: Clip, indices: np.ndarray, layout: Layout, params: PyTree
) -> Result:
    assert measure.score_blockwise
    clips = [_get_clip(items, index) for index in indices.tolist()]
    return _stack_rows(list(measure.score_blockwise(clips, params, layout)))


def _score_short_clip(measure: Measure, items: Clip, index: int, params: PyTree) -> Result:
    return jax.tree.map(
        np.asarray, chunks.run_short_clip(measure, _get_clip(items, index), params, rank=1)
    )


def _score_whole(
    measure: Measure, items: Clip, index: int, layout: Layout, params: PyTree
) -> Result:
    """Score an item that is long or has two rates as a chunk of its own."""
    clip = _get_clip(items, index)
    rate, streams = resample_to_common_rate(clip.signals, layout.block_frame_count)
    arrays = {role: np.concatenate(list(blocks)) for role, blocks in streams.items()}
    size, degraded = min(map(len, arrays.values())), arrays["degraded"]
    signals = {r: [Audio.from_array(arrays.get(r, degraded)[:size], rate)] for r in items.signals}
    item = Clip(signals, np.array([size]), jax.tree.map(lambda leaf: leaf[None], clip.inputs))
    shape = ChunkShape.choose(measure, rate, degraded.dtype, size, size, layout)
    return chunks.run_chunk(measure, shape, item, np.arange(1), False, params)


def is_short_clip(measure: Measure, seconds: float, layout: Layout) -> bool:
    """Return whether an item of `seconds` is for `chunks.run_short_clip`."""
    is_supported = measure.build_looped_scorer is not None and not layout.is_vectorized
    return is_supported and layout.is_single_item and seconds <= chunks.SHORT_CLIP_SECONDS


def _plan_blockwise_tasks(
    measure: Measure, items: Clip, indices: np.ndarray, rate: int, layout: Layout
) -> Iterator[_Task]:
    """Yield runs of about `measure.chunk_seconds`, or shorter ones so that each core has one."""
    ends, seconds = np.cumsum(np.maximum(items.length[indices] / rate, 1)), measure.chunk_seconds
    if seconds < math.inf:
        seconds *= _ACCELERATOR_TASK_FACTOR if layout.is_vectorized else 1
        seconds = min(seconds, ends[-1] / layout.core_count)
    for group in np.split(indices, np.flatnonzero(np.diff(np.ceil(ends / seconds))) + 1):
        yield group, functools.partial(_score_blockwise, measure, items, group, layout)


def _plan_chunk_tasks(
    measure: Measure, items: Clip, indices: np.ndarray, rate: int, dtype: np.dtype, layout: Layout
) -> Iterator[_Task]:
    """Yield the longest items first, so that a chunk's are alike and the last task is short."""
    is_viewed = all(chunks.can_be_viewed(column, dtype) for column in items.signals.values())
    stride = items.signals["degraded"].samples.shape[-1] if is_viewed else 0
    is_viewed = is_viewed and stride <= layout.max_item_seconds * rate
    if is_viewed and not (layout.is_vectorized or measure.build_looped_scorer):
        # Such an item pays for its padding.
        extremes = items.length[indices].min(), stride
        is_viewed = len({chunks.compute_padded_size(size, rate) for size in extremes}) == 1
    if not is_viewed:
        indices = indices[np.argsort(-items.length[indices], kind="stable")]
    sizes = np.full(len(indices), stride) if is_viewed else items.length[indices]
    ends, start, core_count = np.cumsum(sizes), 0, layout.core_count
    while start < len(indices):
        shape = ChunkShape.choose(measure, rate, dtype, int(sizes[start]), int(ends[-1]), layout)
        # On the CPU a small job is split into equal chunks, as many for each core.
        chunk_count = core_count * math.ceil(len(indices) / (core_count * shape.row_count))
        max_count = (
            shape.row_count if layout.is_vectorized else math.ceil(len(indices) / chunk_count)
        )
        stop = ends.searchsorted(ends[start] - sizes[start] + shape.capacity, "right")
        group = indices[start : min(start + max_count, int(stop))]
        yield group, functools.partial(chunks.run_chunk, measure, shape, items, group, is_viewed)
        start += len(group)


def _plan_tasks(measure: Measure, items: Clip, layout: Layout) -> Iterator[_Task]:
    for formats, indices in _group_by_format(items.signals):
        rate, has_two_rates = formats[-1][0], len({rate for rate, _ in formats}) > 1
        if measure.is_always_blockwise:
            yield from _plan_blockwise_tasks(measure, items, indices, rate, layout)
            continue
        is_separate = (items.length[indices] > layout.max_item_seconds * rate) | has_two_rates
        for group in indices[is_separate, None]:
            if measure.score_blockwise:
                yield group, functools.partial(_score_blockwise, measure, items, group, layout)
            else:
                yield group, functools.partial(_score_whole, measure, items, group[0], layout)
        if not (indices := indices[~is_separate]).size:
            continue
        if len(indices) == 1 and is_short_clip(measure, items.length[indices[0]] / rate, layout):
            yield indices, functools.partial(_score_short_clip, measure, items, indices[0])
            continue
        dtype = chunks.select_transfer_dtype(*(dtype for _, dtype in formats))
        yield from _plan_chunk_tasks(measure, items, indices, rate, dtype, layout)


def score_items(
    measure: Measure,
    signals: Mapping[Role, Sequence[Any]],
    params: PyTree,
    inputs: PyTree,
    layout: Layout,
    dtype: DTypeLike = np.float64,
) -> Result:
    """Return NumPy arrays of `dtype` with a row for each item.

    For each role, `signals` has a `Batch` or a list of `Audio`, in which a reference may be None.
    `inputs` has a leading axis for the items. Only a few chunks are copied at a time.
    """
    (lengths, rates), count = get_sizes_and_rates(signals["degraded"]), len(signals["degraded"])
    items = Clip({role: signals[role] for role in measure.roles}, lengths, inputs)
    result = Result(
        {name: np.full(count, np.nan, dtype) for name in measure.columns},
        {name: np.zeros(count, np.int32) for name in measure.columns},
        {
            name: np.full((count, *shape), measure.padding_value, dtype)
            for name, shape in measure.extras(signals["degraded"]).items()
        },
    )
    copy_params = functools.cache(lambda device: jax.device_put(params, device))

    def run_task(task: _Task) -> None:
        indices, score = task
        part = score(copy_params(jax.default_device.value) if layout.is_vectorized else params)
        for columns, part_columns in zip(result, part, strict=True):
            for name, leaf in part_columns.items():
                overlap = tuple(map(slice, map(min, leaf.shape[1:], columns[name].shape[1:])))
                columns[name][indices, *overlap] = leaf[: len(indices), *overlap]

    if count:
        dispatch_tasks(run_task, list(_plan_tasks(measure, items, layout)), layout)
    return mask_invalid_scores(result, lengths, measure.min_sample_count(rates))

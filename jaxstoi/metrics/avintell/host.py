"""Scores host arrays with AVIntell, packed into rows, on every local core and device."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxstoi.engine.devices import Layout, dispatch_tasks
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.measure import Clip, Result
from jaxstoi.engine.threads import thread_map
from jaxstoi.metrics.avintell import packing
from jaxstoi.metrics.avintell.features import compute_host_features
from jaxstoi.metrics.avintell.network import AVIntell
from jaxstoi.metrics.avintell.row_shapes import plan_chunks
from jaxstoi.metrics.avintell.utterances import UtteranceBlock, split_into_blocks
from jaxstoi.metrics.whisper.encoder import WhisperEncoder

Models = tuple[AVIntell, WhisperEncoder | None]  # a network, and any encoder that it names


@cached_jit()
def _score_frames(model: AVIntell, rows: packing.PackedRows) -> tuple[jax.Array, jax.Array]:
    return model(rows.signals, rows.span_ids, rows.covariates, rows.features)


def score_blocks(
    models: Models,
    indexed_blocks: Iterable[tuple[int, UtteranceBlock]],
    item_count: int,
    layout: Layout,
    reuse_shapes: bool = False,
) -> np.ndarray:
    """Return the mean frame score of each of `item_count` items, or NaN if it has no block.

    Args:
        models: If it has no encoder, the blocks must hold any features that the network needs.
        indexed_blocks: Pairs of an item's index and one of its blocks.
        reuse_shapes: As for `plan_chunks`. The scores' last bits may then depend on earlier calls.
    """
    config, block_sums = models[0].config, []
    get_device_models = functools.cache(lambda device: jax.device_put(models, device))

    def score_chunk(chunk: tuple[list[list[tuple[int, UtteranceBlock]]], int]) -> None:
        rows, frames_per_row = chunk
        model, encoder = (
            get_device_models(jax.default_device.value) if layout.is_vectorized else models
        )
        utterances = [[block.utterance for _, block in row] for row in rows]
        if encoder is not None:
            encode = functools.partial(compute_host_features, config, encoder)
            blocks = (block for row in rows for _, block in row)
            features = iter(list(thread_map(encode, blocks, ordered=True)))
            utterances = [[u._replace(features=next(features)) for u in row] for row in utterances]
        dtype = utterances[0][0].signals["degraded"].dtype
        packed = packing.fill_rows(config, utterances, frames_per_row, dtype)
        scores, is_scored = jax.device_get(_score_frames(model, packed))
        for row_index, row in enumerate(rows):
            for utterance_index, (item_index, block) in enumerate(row):
                indices = np.flatnonzero(packed.utterance_indices[row_index] == utterance_index)
                indices = indices[block.scored_frames]
                indices = indices[is_scored[row_index, indices]]
                total = scores[row_index, indices].sum(dtype=float)
                block_sums.append((item_index, total, indices.size))

    sized_blocks = (
        (packing.count_packed_frames(config, block.utterance.length), (index, block))
        for index, block in indexed_blocks
    )
    dispatch_tasks(score_chunk, plan_chunks(sized_blocks, layout, config, reuse_shapes), layout)
    item_indices, totals, frame_counts = np.reshape(sorted(block_sums), (-1, 3)).T
    totals, frame_counts = (
        np.bincount(item_indices.astype(int), terms, item_count) for terms in (totals, frame_counts)
    )
    return (totals / np.where(frame_counts, frame_counts, np.nan)).clip(0, 1)


def score_clips(clips: Sequence[Clip], models: Models, layout: Layout) -> list[Result]:
    """Return a result for each of `clips`. This is the measure's `score_blockwise` hook."""
    failure_flags = np.zeros(len(clips), int)

    def iterate_blocks() -> Iterator[tuple[int, UtteranceBlock]]:
        for index, clip in enumerate(clips):
            failure_flags[index], blocks = split_into_blocks(models[0].config, clip)
            yield from ((index, block) for block in blocks)

    scores = score_blocks(models, iterate_blocks(), len(clips), layout, reuse_shapes=True)
    return [
        Result({"avintell": score}, {"avintell": flags}, {})
        for score, flags in zip(scores, failure_flags, strict=True)
    ]

"""SRMR for host items, whose blocks are concatenated to compile one shape per sample rate."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxstoi.dsp.filterbanks import CHANNEL_COUNT, MODULATION_BAND_COUNT
from jaxstoi.dsp.segments import compute_min_sample_count
from jaxstoi.engine import devices
from jaxstoi.engine.audio import Audio, split_into_windows
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.inputs import get_working_dtype
from jaxstoi.engine.measure import Clip, Result, compute_failure_flags
from jaxstoi.engine.streams import make_block_reader
from jaxstoi.metrics.srmr import activity
from jaxstoi.metrics.srmr import modulation_energy as energy
from jaxstoi.metrics.srmr.ratio import MAX_MODULATION_HZ, compute_energy_ratios, select_working_rate

_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 3, 256  # blocks

_compute_batch_energies = cached_jit("max_frequencies", "sample_rate")(
    energy.compute_block_energies
)


def _read_active_blocks(
    audio: Audio, sample_rate: int, dtype: np.dtype
) -> tuple[int, int, Iterator[Any]]:
    """Return the failure flags, frame count and blocks of `audio` without its pauses.

    The blocks are read lazily, at `sample_rate` and in `dtype`.
    """
    read_blocks = make_block_reader(audio, dtype, sample_rate)
    peak = np.max([0, *(np.abs(block).max(initial=0) for block in read_blocks())])
    runs = activity.find_active_runs(read_blocks(), peak, sample_rate) if 0 < peak < np.inf else []
    length = sum(stop - start for start, stop in runs)
    is_long_enough = np.bool_(length >= compute_min_sample_count(sample_rate))
    if failure_flags := compute_failure_flags(peak, peak, is_long_enough):
        return failure_flags, 0, iter(())
    size, hop, lead = energy.get_block_windows(sample_rate)
    scaled = (part / dtype.type(peak) for part in activity.extract_runs(read_blocks(), runs))
    windows = split_into_windows(itertools.chain([np.zeros(lead, dtype)], scaled), size, hop)
    # If this read is truncated, padding keeps the next item's blocks at their indices.
    padded_windows = itertools.chain(windows, itertools.repeat(np.zeros(size, dtype)))
    indexed_windows = zip(range(0, length, hop), padded_windows, strict=False)
    blocks = (
        energy.Blocks(window, start == 0, np.int32(min(length - start, size)))
        for start, window in indexed_windows
    )
    return 0, energy.count_frames(length, sample_rate), blocks


def _compute_stream_energies(
    stream: Iterator[Any],
    block_count: int,
    max_frequencies: tuple[float, ...],
    sample_rate: int,
    dtype: np.dtype,
) -> np.ndarray:
    """Return energies of `block_count` blocks of `stream`, by channel, block, frame and band."""
    batch_size = _CPU_BATCH_SIZE if devices.is_on_cpu() else _ACCELERATOR_BATCH_SIZE
    band_count = len(max_frequencies) * MODULATION_BAND_COUNT
    results = np.zeros((CHANNEL_COUNT, block_count, energy.FRAMES_PER_BLOCK, band_count), dtype)
    state = energy.create_initial_state(len(max_frequencies), dtype)
    for start in range(0, block_count, batch_size):
        batch = list(itertools.islice(stream, batch_size))
        padded_batch = batch + batch[-1:] * (batch_size - len(batch))
        blocks = energy.Blocks(*map(np.array, zip(*padded_batch, strict=True)))
        state, energies = _compute_batch_energies(state, blocks, max_frequencies, sample_rate)
        results[:, start : start + len(batch)] = np.asarray(energies)[: len(batch)].swapaxes(0, 1)
    return results


def score_clips(
    names: tuple[str, ...], clips: Sequence[Clip], params: None, layout: devices.Layout
) -> Iterator[Result]:
    """Yield the variants `names` for each of `clips`: the measure's `score_blockwise` hook."""
    signals = [clip.signals["degraded"] for clip in clips]
    max_frequencies = tuple(MAX_MODULATION_HZ[name] for name in names)
    sample_rate = select_working_rate(signals[0].sample_rate)
    dtype = get_working_dtype(signals[0].dtype)
    flags, frame_counts, streams = zip(
        *(_read_active_blocks(s, sample_rate, dtype) for s in signals), strict=True
    )
    block_ends = np.cumsum(
        [-(-frame_count // energy.FRAMES_PER_BLOCK) for frame_count in frame_counts]
    )
    energies = _compute_stream_energies(
        itertools.chain(*streams), block_ends[-1], max_frequencies, sample_rate, dtype
    )
    for blocks, frame_count, flag in zip(
        np.split(energies, block_ends[:-1], 1), frame_counts, flags, strict=True
    ):
        values = dict.fromkeys(names, np.nan)
        if frame_count:
            frames = blocks.reshape(CHANNEL_COUNT, -1, blocks.shape[-1])[:, :frame_count]
            values = compute_energy_ratios(names, frames, np.ones(frame_count, bool), sample_rate)
        yield Result(values, dict.fromkeys(names, flag), {})

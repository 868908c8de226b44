"""Screening: which blocks of many pairs are not clearly on time, from a few frames of each."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxstoi.corpus.preprocessing.shifting import read_excerpt
from jaxstoi.dsp.lag import screening
from jaxstoi.engine.audio import Audio
from jaxstoi.engine.threads import thread_map

MIN_SECONDS = 0.4  # a shorter pair gives no evidence
BLOCK_SECONDS = 3.0
_SAMPLED_BLOCK_COUNT, _SAMPLED_BLOCK_SECONDS = 64, 1.0
# The numbers of frames of a block that are tried in turn.
_SPARSE_FRAME_COUNTS, _DENSE_FRAME_COUNT, _WEIGHTED_FRAME_COUNTS = (4, 16), 64, (8, 32)
_MAX_PROBE_COUNT, _PROBE_FRAME_COUNT = 2, 48  # blocks that are tried for a pair's first arrival
_BLOCKS_PER_BATCH = 32
_MIN_SPEECH_LEVEL = 0.03  # of the loudest block's amplitude


class Block(NamedTuple):
    """Simultaneous samples of a reference and its degraded signal."""

    pair_index: int
    start: float  # in seconds
    samples: tuple[np.ndarray, np.ndarray]
    rates: tuple[int, int]
    may_vary: bool = True  # whether its lag may vary
    is_whole: bool = True  # whether it is the only block of its pair


def _view_samples(audio: Audio, start: float, stop: float) -> np.ndarray:
    """Return the samples from `start` to `stop` seconds, without a copy if they are in memory."""
    rate = audio.sample_rate
    first, last = round(start * rate), min(round(stop * rate), audio.size)
    if callable(audio.source):
        return read_excerpt(audio, rate, first, last)
    return audio.source[audio.start + first : audio.start + last, audio.channel]


def _needs_decoding(reference: Audio, degraded: Audio) -> bool:
    return callable(reference.source) or callable(degraded.source)


def count_blocks(reference: Audio, degraded: Audio, is_sampled: bool) -> float:
    """Return the duration of `reference` in blocks; fewer if `is_sampled` and it needs decoding."""
    count = reference.seconds / BLOCK_SECONDS
    is_sampled = is_sampled and _needs_decoding(reference, degraded)
    return min(count, _SAMPLED_BLOCK_COUNT) if is_sampled else count


def _read_blocks(
    index: int, reference: Audio, degraded: Audio, is_sampled: bool, is_strict: bool
) -> Iterable[Block]:
    rates, seconds = (reference.sample_rate, degraded.sample_rate), reference.seconds
    if seconds < 2 * BLOCK_SECONDS:
        samples = _view_samples(reference, 0, seconds), _view_samples(degraded, 0, seconds)
        return [Block(index, 0.0, samples, rates, not is_strict)] if seconds >= MIN_SECONDS else []
    count = math.ceil(count_blocks(reference, degraded, is_sampled))
    length = seconds / count if count >= seconds / BLOCK_SECONDS else _SAMPLED_BLOCK_SECONDS

    def read_block(block_index: int) -> Block:
        start = block_index * (seconds - length) / (count - 1)
        start, stop = round(start * min(rates)) / min(rates), start + length
        samples = _view_samples(reference, start, stop), _view_samples(degraded, start, stop)
        return Block(index, start, samples, rates, is_whole=False)

    if _needs_decoding(reference, degraded):
        return thread_map(read_block, range(count), ordered=True)
    return map(read_block, range(count))


def _batch_speech_blocks(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Yield `blocks` in batches of one pair of rates, without those where the reference pauses."""
    max_levels = collections.defaultdict[int, float](float)  # by pair, of the blocks read so far
    for _, group in itertools.groupby(blocks, lambda block: block.rates):
        for batch in itertools.batched(group, _BLOCKS_PER_BATCH):
            levels = [
                0.0 if block.is_whole else float(np.ptp(block.samples[0][::64].astype(np.float32)))
                for block in batch
            ]
            for block, level in zip(batch, levels, strict=True):
                max_levels[block.pair_index] = max(max_levels[block.pair_index], level)
            yield [
                block
                for block, level in zip(batch, levels, strict=True)
                if not level < _MIN_SPEECH_LEVEL * max_levels[block.pair_index]
            ]


def _stack_frames(
    select: Callable[..., tuple[np.ndarray, np.ndarray]], blocks: Sequence[Block], frame_count: int
) -> tuple[np.ndarray, np.ndarray]:
    x, y = zip(*(select(*b.samples, *b.rates, frame_count) for b in blocks), strict=True)
    return np.array(x), np.array(y)


def _confirm_on_time(blocks: Sequence[Block], frame_count: int) -> np.ndarray:
    frames = _stack_frames(screening.select_frames, blocks, frame_count)
    return screening.confirm_on_time(*frames, np.array([block.may_vary for block in blocks]))


def _confirm_zero_lag(blocks: Sequence[Block], frame_count: int) -> np.ndarray:
    frames = _stack_frames(screening.select_loudest_frames, blocks, frame_count)
    return screening.confirm_zero_lag(*frames)


def _drop_confirmed(
    confirm: Callable[[Sequence[Block], int], np.ndarray],
    blocks: list[Block],
    frame_counts: Iterable[int],
) -> list[Block]:
    """Return the `blocks` that `confirm` accepts with none of the `frame_counts`."""
    for frame_count in frame_counts:
        if blocks:
            blocks = list(itertools.compress(blocks, ~confirm(blocks, frame_count)))
    return blocks


def _drop_on_time(blocks: list[Block]) -> list[Block]:
    """Return the `blocks` that `confirm_on_time` rejects."""
    blocks = _drop_confirmed(_confirm_on_time, blocks, _SPARSE_FRAME_COUNTS)
    # A short block has fewer frames than this, so these cannot be stacked.
    return [block for block in blocks if not _confirm_on_time([block], _DENSE_FRAME_COUNT)[0]]


def _probe_pairs(blocks: Sequence[Block], failed: Sequence[Block]) -> dict[int, bool]:
    """Return whether lag 0 is the first arrival, by the index of each pair whose `blocks` show it.

    `confirm_zero_lag` has rejected the `failed` blocks. A pair is left out unless it has accepted
    half of them, which it does not in most rooms.
    """
    failure_counts = collections.Counter(block.pair_index for block in failed)
    candidates, is_first_arrival = list[list[Block]](), dict[int, bool]()
    for index, group in itertools.groupby(blocks, lambda block: block.pair_index):
        if len(pair_blocks := list(group)) >= 2 * failure_counts[index]:
            candidates.append(pair_blocks[:: math.ceil(len(pair_blocks) / _MAX_PROBE_COUNT)])
    for row in itertools.zip_longest(*candidates):
        if probes := [block for block in row if block and block.pair_index not in is_first_arrival]:
            frames = _stack_frames(screening.select_loudest_frames, probes, _PROBE_FRAME_COUNT)
            results = zip(probes, *screening.probe_first_arrival(*frames), strict=True)
            for block, is_on_time, is_echo in results:
                if is_on_time or is_echo:
                    is_first_arrival[block.pair_index] = not is_echo
    return is_first_arrival


def _screen_batch(batch: list[Block]) -> list[Block]:
    """Return the blocks of `batch` that are not clearly on time."""
    if not (parts := [block for block in batch if not block.is_whole]):
        return _drop_on_time(batch)
    failed = _drop_confirmed(_confirm_zero_lag, parts, _WEIGHTED_FRAME_COUNTS[:1])
    is_first_arrival = _probe_pairs(parts, failed)
    failed = [block for block in failed if is_first_arrival.get(block.pair_index)]
    return [
        *(block for block in batch if is_first_arrival.get(block.pair_index) is False),
        *_drop_confirmed(_confirm_zero_lag, failed, _WEIGHTED_FRAME_COUNTS[1:]),
        *_drop_on_time([block for block in batch if block.pair_index not in is_first_arrival]),
    ]


def find_unconfirmed_blocks(
    pairs: Sequence[tuple[Audio, Audio]], is_strict: bool, is_sampled: bool
) -> Iterator[Block]:
    """Yield the blocks with speech that are not clearly on time, in equally long `pairs`."""
    read = functools.partial(_read_blocks, is_sampled=is_sampled, is_strict=is_strict)
    blocks = (block for index, pair in enumerate(pairs) for block in read(index, *pair))
    batches: Iterable[list[Block]] = _batch_speech_blocks(blocks)
    if not any(itertools.starmap(_needs_decoding, pairs)):
        batches = list(batches)  # of views; a single one is then screened in this thread
    for unconfirmed in thread_map(_screen_batch, batches, ordered=True):
        yield from unconfirmed


def has_partial_match(reference: Audio, degraded: Audio) -> bool:
    """Return whether the waveforms of `reference` and `degraded` match in only some parts.

    The two must be short and equally long.
    """
    x, y = (_view_samples(audio, 0, audio.seconds) for audio in (reference, degraded))
    rates = reference.sample_rate, degraded.sample_rate
    with np.errstate(all="ignore"):
        frames = screening.select_frames(x, y, *rates, _DENSE_FRAME_COUNT)
        return screening.has_partial_match(*frames)

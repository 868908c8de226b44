"""Converts host signals of any sample rate and length into the utterances that AVIntell takes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxstoi.dsp.resample import compute_resampled_length
from jaxstoi.dsp.segments import compute_min_sample_count
from jaxstoi.engine.audio import split_into_windows
from jaxstoi.engine.inputs import get_working_dtype
from jaxstoi.engine.measure import Clip, Role, compute_failure_flags
from jaxstoi.engine.streams import make_block_reader
from jaxstoi.metrics.avintell.config import NetworkConfig
from jaxstoi.metrics.avintell.packing import Utterance
from jaxstoi.metrics.avintell.spans import SPAN_FRAMES
from jaxstoi.metrics.avintell.spectrogram import HOP, RATE, count_frames

MAX_ROW_FRAMES = 2048
MAX_BLOCK_SAMPLES = (MAX_ROW_FRAMES - 1) * HOP - 1  # 32.8 s; a longer recording is split
_SPANS_PER_BLOCK = 4  # that are scored; the last block may have one more
_MARGIN_FRAMES = 120  # on either side of those spans, as context for the convolutions


class UtteranceBlock(NamedTuple):
    """An utterance, and the range of its frames that contributes to the score."""

    utterance: Utterance
    scored_frames: slice


def _compute_gain(blocks: Iterable[np.ndarray], sample_count: int) -> float:
    """Return the gain that gives `blocks` an RMS of 1: 0 if silent, and NaN if not finite."""
    norm = math.hypot(*(math.sqrt(np.einsum("i,i", b, b, dtype=float)) for b in blocks))
    if not math.isfinite(norm):
        return math.nan
    return math.sqrt(sample_count) / norm if norm else 0.0


def split_into_blocks(config: NetworkConfig, clip: Clip) -> tuple[int, Iterator[UtteranceBlock]]:
    """Return the failure flags of `clip`, and its blocks, which are none if it has no score."""
    signals = {role: clip.signals[role] for role in config.roles}
    dtype = get_working_dtype(*(signal.dtype for signal in signals.values()))
    length = min(compute_resampled_length(s.size, s.sample_rate, RATE) for s in signals.values())
    readers = {role: make_block_reader(signal, dtype, RATE) for role, signal in signals.items()}
    gains = {role: _compute_gain(read(), length) for role, read in readers.items()}
    failure_flags = compute_failure_flags(
        np.float64(gains[config.activity_role]), np.float64(gains["degraded"])
    )
    is_too_short = clip.length < compute_min_sample_count(signals["degraded"].sample_rate)
    if failure_flags or is_too_short or any(signal.decode_error for signal in signals.values()):
        return failure_flags, iter(())
    return 0, _read_blocks(config, readers, gains, length, dtype, clip.inputs)


def _read_blocks(
    config: NetworkConfig,
    readers: Mapping[Role, Callable[[], Iterable[np.ndarray]]],
    gains: Mapping[Role, float],
    length: int,
    dtype: np.dtype,
    covariates: np.ndarray,
) -> Iterator[UtteranceBlock]:
    """Yield the blocks of the first `length` samples of `readers`, multiplied by `gains`."""
    if length <= MAX_BLOCK_SAMPLES:
        scaled = {
            role: np.concatenate(list(read()))[:length] * gains[role]
            for role, read in readers.items()
        }
        yield UtteranceBlock(Utterance(scaled, covariates), slice(None))
        return
    # Each block's scored frames are complete spans, between two margins.
    hop, margin = _SPANS_PER_BLOCK * SPAN_FRAMES * HOP, _MARGIN_FRAMES * HOP
    padded = (itertools.chain([np.zeros(margin, dtype)], read()) for read in readers.values())
    streams = [
        split_into_windows(blocks, hop + 2 * margin + SPAN_FRAMES * HOP, hop) for blocks in padded
    ]
    for start, windows in zip(range(0, length, hop), zip(*streams, strict=False), strict=False):
        left_margin, is_last = min(start, margin), length - start < hop + SPAN_FRAMES * HOP
        crop = slice(margin - left_margin, margin + (length - start if is_last else hop + margin))
        scaled = {role: w[crop] * gains[role] for role, w in zip(readers, windows, strict=True)}
        position = (start - left_margin) // HOP, count_frames(length)
        scored_frames = slice(left_margin // HOP, None if is_last else (left_margin + hop) // HOP)
        yield UtteranceBlock(Utterance(scaled, covariates, position), scored_frames)
        if is_last or config.fixed_length:
            return

"""Packs utterances into rows of equal length, for few compiled shapes and little padding."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxstoi.engine.measure import Role
from jaxstoi.metrics.avintell.config import NetworkConfig
from jaxstoi.metrics.avintell.spans import compute_span_indices
from jaxstoi.metrics.avintell.spectrogram import HOP, count_frames

_LOOKAHEAD_COUNT = 48  # the number of candidates for a row's last utterance


class Utterance(NamedTuple):
    """Equally long signals at 16 kHz with an RMS of 1, and encoded covariates."""

    signals: Mapping[Role, np.ndarray]
    covariates: np.ndarray
    # For a block of a recording: the index of its first frame, and the recording's frame count.
    position: tuple[int, int] | None = None
    features: np.ndarray | None = None  # from Whisper, of shape (frames, width)

    @property
    def length(self) -> int:
        return self.signals["degraded"].size

    def get_span_indices(self, frame_count: int) -> np.ndarray:
        """Return the index of the recording's span for each of `frame_count` frames."""
        first_frame, total_frame_count = self.position or (0, frame_count)
        return compute_span_indices(first_frame + np.arange(frame_count), total_frame_count)


class PackedRows(NamedTuple):
    """The network's input: NumPy arrays, or JAX arrays under `jit`."""

    signals: dict[Role, Any]  # (rows, frames * 256)
    utterance_indices: Any  # (rows, frames): the utterance's index in its row, or -1 for padding
    span_ids: Any  # (rows, frames): equal for the frames of a span, or -1 for padding
    covariates: Any  # (rows, frames, width)
    features: Any  # (rows, frames, width)


def count_packed_frames(config: NetworkConfig, length: int) -> int:
    """Return the frames that `length` samples occupy in a row, including any separator frame."""
    return count_frames(config.fixed_length) if config.fixed_length else count_frames(length) + 1


def pack_rows[T](
    sized_items: Iterable[tuple[int, T]], frames_per_row: int
) -> list[list[tuple[int, T]]]:
    """Pack `sized_items`, pairs of a frame count and an item, into rows, roughly in order."""
    source, pending, rows = iter(sized_items), list[tuple[int, T]](), []
    while pending := [*pending, *itertools.islice(source, _LOOKAHEAD_COUNT - len(pending))]:
        row, free_frames = list[tuple[int, T]](), frames_per_row
        # Take the oldest items first, and end the row with the largest one that fits.
        while sizes := {n: size for n, (size, _) in enumerate(pending) if size <= free_frames}:
            oldest = min(sizes)
            takes_oldest = not row or free_frames - sizes[oldest] >= min(sizes.values())
            row.append(pending.pop(oldest if takes_oldest else max(sizes, key=sizes.__getitem__)))
            free_frames -= row[-1][0]
            pending += itertools.islice(source, 1)
        if not row:
            raise ValueError(
                f"an utterance of {pending[0][0]} frames exceeds frames_per_row={frames_per_row}"
            )
        rows.append(row)
    return rows


def fill_rows(
    config: NetworkConfig,
    rows: Sequence[Sequence[Utterance]],
    frames_per_row: int,
    dtype: DTypeLike = np.float32,
) -> PackedRows:
    """Copy the utterances of `rows` into arrays of `frames_per_row` frames. A row may be empty."""
    shape = (len(rows), frames_per_row)
    signals = {role: np.zeros((len(rows), frames_per_row * HOP), dtype) for role in config.roles}
    utterance_indices, span_ids = np.full((2, *shape), -1, np.int32)
    covariates = np.zeros((*shape, sum(c.width for c in config.covariates)), dtype)
    features = np.zeros((*shape, config.feature_width), dtype)
    for row_index, row in enumerate(rows):
        start = 0
        for utterance_index, utterance in enumerate(row):
            for role, buffer in signals.items():
                samples = utterance.signals[role][: config.fixed_length]
                buffer[row_index, start * HOP :][: samples.size] = samples
            frame_count = count_frames(config.fixed_length or utterance.length)
            region = row_index, slice(start, start + frame_count)
            span_indices = utterance.get_span_indices(frame_count)
            span_ids[region] = start + span_indices - span_indices[0]
            utterance_indices[region], covariates[region] = utterance_index, utterance.covariates
            if utterance.features is not None:
                features[region] = utterance.features[:frame_count]
            start += count_packed_frames(config, utterance.length)
    return PackedRows(signals, utterance_indices, span_ids, covariates, features)

"""A listening test's audio, validated and preprocessed once, and stored in a file."""

import os
import threading
import zlib
from typing import IO

import numpy as np
import pandas as pd

from jaxstoi.corpus.loading import RecordingTable
from jaxstoi.corpus.pipeline import run_pipeline
from jaxstoi.corpus.preprocessing.plans import Plan
from jaxstoi.corpus.results import Results
from jaxstoi.corpus.rows import Rows
from jaxstoi.corpus.settings import Settings
from jaxstoi.engine.audio import Audio
from jaxstoi.engine.measure import Clip, Role
from jaxstoi.engine.threads import thread_map
from jaxstoi.io.checksums import hash_arrays
from jaxstoi.io.progress import show_progress
from jaxstoi.metrics.avintell.config import NetworkConfig
from jaxstoi.metrics.avintell.features import compute_host_features
from jaxstoi.metrics.avintell.packing import Utterance
from jaxstoi.metrics.avintell.spectrogram import RATE, count_frames
from jaxstoi.metrics.avintell.utterances import MAX_BLOCK_SAMPLES, UtteranceBlock, split_into_blocks
from jaxstoi.metrics.whisper.encoder import WhisperEncoder


def _compute_checksum(signals: dict[Role, Audio]) -> int:
    """Hash the first decoded block of `signals`. Resampled values may differ between machines."""
    first_blocks = (next(signals[role].read_blocks()).tobytes() for role in sorted(signals))
    return zlib.crc32(b"".join(first_blocks))


class UtteranceStore:
    """Utterances and their features in `file`. The page cache keeps as much in memory as fits."""

    def __init__(self, file: IO[bytes], config: NetworkConfig, covariates: np.ndarray) -> None:
        self._file, self._lock = file, threading.Lock()
        self.config, self._covariates = config, covariates
        self._offsets, self.lengths, self._checksums = np.zeros((3, len(covariates)), np.int64)
        self._feature_offsets: list[int] = []

    def hash_recordings(self) -> str:
        """Return a hash of the stored audio that does not depend on its paths."""
        return hash_arrays(self.lengths, self._checksums)

    def add(self, index: int, utterance: Utterance) -> None:
        """Append the signals of `utterance` to the file, as the recording `index`."""
        self._offsets[index], self.lengths[index] = self._file.tell(), utterance.length
        for role in self.config.roles:
            self._file.write(utterance.signals[role].astype(np.float32).data)

    def _read_array(self, offset: int, shape: tuple[int, int]) -> np.ndarray:
        array = np.empty(shape, np.float32)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array)  # type: ignore[attr-defined]
        return array

    def read_utterance(self, index: int, start: int = 0) -> Utterance:
        """Return the recording `index` from sample `start` on, which is within its first frame."""
        length, features = self.lengths[index], None
        samples = self._read_array(self._offsets[index], (len(self.config.roles), length))
        if self._feature_offsets:
            shape = count_frames(length), self.config.feature_width
            features = self._read_array(self._feature_offsets[index], shape)
        signals = dict(zip(self.config.roles, samples[:, start:], strict=True))
        return Utterance(signals, self._covariates[index], features=features)

    def add_features(self, encoder: WhisperEncoder, progress: bool) -> None:
        """Run the frozen `encoder` once on each utterance, and store its features."""

        def encode_utterance(index: int) -> np.ndarray:
            block = UtteranceBlock(self.read_utterance(index), slice(None))
            return compute_host_features(self.config, encoder, block)

        utterance_count, offsets = len(self.lengths), []
        with show_progress("Running Whisper", utterance_count, progress) as advance:
            for features in thread_map(encode_utterance, range(utterance_count), ordered=True):
                with self._lock:
                    offsets.append(self._file.seek(0, os.SEEK_END))
                    self._file.write(features.data)
                advance()
        self._feature_offsets = offsets

    def add_recordings(
        self, recordings: RecordingTable, settings: Settings, progress: bool
    ) -> pd.DataFrame:
        """Store `recordings` as `score` reads them with `settings`, and return its result table.

        Raises if any row is unusable.
        """
        results, errors = Results(len(recordings), settings), {}

        def store_rows(rows: Rows, plan: Plan, channels: np.ndarray) -> None:
            results.add_rows(rows)
            for row, channel in enumerate(channels):
                index = int(channel["recording_index"])
                signals = plan.get_item(channel[self.config.activity_role])
                is_probe = channel["is_probe"] and self.config.reference
                clip = Clip(signals, signals["degraded"].size) if signals and not is_probe else None
                if not (block := clip and next(split_into_blocks(self.config, clip)[1], None)):
                    errors[index] = rows.errors.get(row, ("", "it has no usable audio"))[1]
                elif block.scored_frames != slice(None) and not self.config.fixed_length:
                    errors[index] = (
                        f"it lasts {channel['seconds']:.1f} s; "
                        f"the limit is {MAX_BLOCK_SAMPLES / RATE:.1f} s"
                    )
                else:
                    self.add(index, block.utterance)
                    self._checksums[index] = _compute_checksum(signals)
            advance(len(channels))

        with show_progress("Reading", len(recordings), progress) as advance:
            run_pipeline(recordings, np.arange(len(recordings)), settings, store_rows)
        recordings.columns.reject_rows(errors)
        return results.build_table(recordings)

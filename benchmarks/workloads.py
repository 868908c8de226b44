"""The input of a benchmark, as arrays and as files."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import material

_MAX_EXCERPT_SECONDS = 60


class Workload(NamedTuple):
    """Equally long pairs, as arrays of shape (items, samples)."""

    reference: np.ndarray
    degraded: np.ndarray
    sample_rate: int

    @property
    def seconds(self) -> float:
        return self.degraded.size / self.sample_rate

    def truncate(self, max_seconds: float) -> "Workload":
        """Return the first items that fit in `max_seconds`, or else the start of the first."""
        max_sample_count = int(max_seconds * self.sample_rate)
        index = np.s_[: max(1, max_sample_count // self.degraded.shape[1]), :max_sample_count]
        return Workload(self.reference[index], self.degraded[index], self.sample_rate)

    def write_files(self, parent_directory: Path) -> Path:
        """Return a directory with clean/ and noisy/ WAV files, written once for each shape."""
        directory = parent_directory / "{}x{}".format(*self.degraded.shape)
        if not directory.exists():
            directory.mkdir()
            pairs = zip(self.reference, self.degraded, strict=True)
            material.write_pairs(directory, pairs, self.sample_rate, "wav")
        return directory


def create_workload(
    speech: list[np.ndarray], item_count: int, item_seconds: float, sample_rate: int
) -> Workload:
    """Return `item_count` pairs. A long one is a concatenation of excerpts at different SNRs."""
    rng, excerpt_count = np.random.default_rng(1), math.ceil(item_seconds / _MAX_EXCERPT_SECONDS)
    pairs = [
        material.make_pair(speech, item_seconds / excerpt_count, rng, sample_rate)
        for _ in range(item_count * excerpt_count)
    ]
    return Workload(*np.stack(pairs, axis=1).reshape(2, item_count, -1), sample_rate)

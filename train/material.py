"""The recipes' speech, noise and rooms, with some of each held out for testing.

A data directory has `speech/manifest.csv`, with the columns `path` and `talker`, `noise/*.flac`,
and optionally impulse responses, `rir/*.flac`. All recordings are mono at 16 kHz.
"""

import dataclasses
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from jaxstoi import degradations

RATE = 16_000
TEST_NOISES = ("babble_mixed", "restaurant", "street_work", "waves")
TEST_ROOMS = ("auditorium", "church", "seminar_room")
_SYNTHETIC_NOISES = ("babble", "speech_shaped", "modulated")


def read_audio(path: Path) -> np.ndarray:
    """Return the float32 samples of the mono 16 kHz file `path`."""
    samples, rate = soundfile.read(path, dtype="float32")
    if rate != RATE or samples.ndim != 1:
        raise ValueError(
            f"{path} must be mono at {RATE} Hz; got shape {samples.shape} at {rate} Hz"
        )
    return samples


def read_voices(directory: Path) -> dict[str, list[np.ndarray]]:
    """Return the utterances in each subdirectory of `directory`, by the subdirectory's name."""
    talkers = sorted(path for path in directory.iterdir() if path.is_dir())
    return {path.name: [*map(read_audio, sorted(path.glob("*.flac")))] for path in talkers}


@dataclasses.dataclass
class Material:
    """The recordings of the training or the test split."""

    speech: dict[str, np.ndarray]  # by path within `speech/`
    talkers: dict[str, str]  # by the same paths
    recordings: dict[str, np.ndarray]  # of noise, by name
    noises: tuple[str, ...]  # those names, and for training also the synthetic noises
    rooms: dict[str, np.ndarray]  # impulse responses, by name

    @classmethod
    def load(cls, data: Path, split: str) -> "Material":
        """Read the `split` "train" or "test" of `data`. A hash holds out a fifth of the talkers."""
        is_test = split == "test"
        table = pd.read_csv(data / "speech" / "manifest.csv", dtype=str).sort_values("path")
        table = table[[(zlib.crc32(t.encode()) % 5 == 0) == is_test for t in table["talker"]]]

        def read_split(directory: str, test_names: tuple[str, ...]) -> dict[str, np.ndarray]:
            files = sorted((data / directory).glob("*.flac"))
            return {f.stem: read_audio(f) for f in files if (f.stem in test_names) == is_test}

        recordings = read_split("noise", TEST_NOISES)
        return cls(
            {path: read_audio(data / "speech" / path) for path in table["path"]},
            dict(zip(table["path"], table["talker"], strict=True)),
            recordings,
            (*recordings, *(() if is_test else _SYNTHETIC_NOISES)),
            read_split("rir", TEST_ROOMS),
        )

    def noise(self, name: str, size: int, target_path: str, rng: degradations.Random) -> np.ndarray:
        """Return `size` samples of the noise `name`. Babble excludes `target_path`'s talker."""
        if name in self.recordings:
            return degradations.excerpt(self.recordings[name], size, rng)
        other_paths = [
            path for path, talker in self.talkers.items() if talker != self.talkers.get(target_path)
        ]
        voices = [self.speech[other_paths[n]] for n in rng.permutation(len(other_paths))[:10]]
        if name == "babble":
            return degradations.babble(voices[: int(rng.uniform(3, 11))], size, rng)
        babble = degradations.babble(voices[:4], size, rng)
        stationary = degradations.speech_shaped_noise(babble, rng)
        if name == "speech_shaped":
            return stationary
        phase = 2 * np.pi * (rng.uniform(1, 12) * np.arange(size) / RATE + rng.uniform())
        return stationary * (1 + rng.uniform(0.5, 1) * np.sin(phase))

"""Input for benchmarks: real recordings from a directory, or else synthetic speech."""

import argparse
import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import numpy as np
from scipy import signal

from jaxstoi.dsp.synthetic import RATE, generate_syllables
from jaxstoi.engine.fingerprints import describe_processor


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--speech", type=Path, help="a directory of clean 16 kHz FLAC files")
    return parser


def load_clean_speech(directory: Path | None) -> list[np.ndarray]:
    """Return the 16 kHz FLAC recordings in `directory`, or synthetic speech if it is None."""
    if directory is None:
        rng = np.random.default_rng(0)
        return [generate_syllables(12, rng).astype(np.float32) for _ in range(64)]
    import soundfile

    return [soundfile.read(path, dtype="float32")[0] for path in sorted(directory.rglob("*.flac"))]


def make_pair(
    speech: list[np.ndarray], seconds: float, rng: np.random.Generator, rate: int = RATE
) -> tuple[np.ndarray, np.ndarray]:
    """Return a random excerpt of `speech` at -26 dBFS, clean and in white noise at -5 to 15 dB."""
    size = round(seconds * RATE)
    source = speech[rng.integers(len(speech))]
    while source.size < size:
        source = np.concatenate([source, speech[rng.integers(len(speech))]])
    excerpt = source[rng.integers(source.size - size + 1) :][:size]
    clean = signal.resample_poly(excerpt, rate, RATE) * (0.05 / excerpt.std())
    noise = rng.standard_normal(clean.size) * 0.05 * 10 ** (-rng.uniform(-5, 15) / 20)
    return clean.astype(np.float32), (clean + noise).astype(np.float32)


def write_pairs(
    directory: Path,
    pairs: Iterable[tuple[np.ndarray, np.ndarray]],
    rate: int = RATE,
    suffix: str = "flac",
) -> None:
    """Write `pairs` as 16-bit files in clean/ and noisy/ under `directory`."""
    import soundfile

    for index, pair in enumerate(pairs):
        for side, samples in zip(("clean", "noisy"), pair, strict=True):
            (directory / side).mkdir(exist_ok=True)
            soundfile.write(directory / side / f"{index:06}.{suffix}", samples.clip(-1, 1), rate)


def parse_pairs(
    parser: argparse.ArgumentParser, count: int
) -> tuple[argparse.Namespace, np.ndarray, np.ndarray]:
    """Add the batch options to `parser`. Return the arguments, references and degraded signals."""
    parser.add_argument("--count", type=int, default=count, help="utterances")
    parser.add_argument("--seconds", type=float, default=4.0, help="of each")
    parser.add_argument("--rate", type=int, default=RATE)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    speech, rng = load_clean_speech(arguments.speech), np.random.default_rng(1)
    pairs = [
        make_pair(speech, arguments.seconds, rng, arguments.rate) for _ in range(arguments.count)
    ]
    return arguments, *(np.stack(signals) for signals in zip(*pairs, strict=True))


def describe_run(arguments: argparse.Namespace, device: str) -> str:
    batch = f"{arguments.count} x {arguments.seconds:g} s at {arguments.rate} Hz"
    return f"{describe_machine()}; {device}\n{batch}; {arguments.speech or 'synthetic signals'}\n"


def describe_machine() -> str:
    versions = f"Python {platform.python_version()}, jax {metadata.version('jax')}"
    return f"{describe_processor()['model name']}, {os.cpu_count()} cores; {versions}"

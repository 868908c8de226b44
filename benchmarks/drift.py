"""The error of `score`'s STOI under drift and steps, against the same pair without them.

`python -m benchmarks.drift DATA` needs a directory with speech/, noise/ and rir/.
It uses the talkers and noises of `benchmarks.alignment`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from scipy import signal

import jaxstoi
from jaxstoi import degradations
from tests.support.vocoders import apply_vocoder

RATE = 16_000
STEPS_PER_MINUTE, MAX_STEP_SECONDS = 3, 0.2


def add_drift(samples: np.ndarray, ppm: int) -> np.ndarray:
    """Return `samples` as a clock that is fast by `ppm`, a multiple of 50, would record them."""
    return signal.resample_poly(samples, 20_000 + ppm // 50, 20_000)


def add_steps(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `samples` with zeros inserted, or samples dropped, at random times."""
    step_count = STEPS_PER_MINUTE * round(samples.size / RATE / 60)
    first, *parts = np.split(samples, np.sort(rng.integers(samples.size, size=step_count)))
    changes = (RATE * rng.uniform(-MAX_STEP_SECONDS, MAX_STEP_SECONDS, step_count)).astype(int)
    pairs = zip(parts, changes, strict=True)
    return np.concatenate([first, *(np.pad(p, (n, 0)) if n > 0 else p[-n:] for p, n in pairs)])


def make_pair(
    data_directory: Path, kind: str, minutes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a reference of several talkers, and its degraded signal of this `kind`."""
    talkers = sorted(path for path in (data_directory / "speech").iterdir() if path.is_dir())[::2]
    clips = [soundfile.read(next(path.glob("*.flac")), dtype="float32")[0] for path in talkers]
    speech = np.concatenate([0.02 * clips[n] / clips[n].std() for n in rng.permutation(len(clips))])
    x = y = np.resize(speech, 60 * minutes * RATE)
    if kind == "Room and noise":
        room = pd.read_csv(data_directory / "rir/manifest.csv").sample(random_state=rng).iloc[0]
        y = degradations.reverberate(
            x, soundfile.read(data_directory / "rir" / room.path)[0], room.onset_sample
        )
    noise = soundfile.read(rng.choice(sorted((data_directory / "noise").glob("*.flac"))[::2]))[0]
    y = degradations.mix(y, noise, rng.uniform(-5, 20))
    y = apply_vocoder(y, rng) if kind == "Vocoder and noise" else y
    return x, (0.02 * y / y.std()).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=int, default=1)
    parser.add_argument("--each", type=int, default=10, help="pairs of each kind")
    parser.add_argument(
        "--kinds", nargs="+", default=["Noise", "Room and noise", "Vocoder and noise"]
    )
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    print("| Degradation | On time, but moved | Drift | Steps | Both | Times real time |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:

        def score_pair(x: np.ndarray, y: np.ndarray) -> pd.Series:
            paths = Path(directory, "x.wav"), Path(directory, "y.wav")
            for path, samples in zip(paths, (x, y), strict=True):
                soundfile.write(path, samples, RATE)
            start = time.perf_counter()
            row = jaxstoi.score(paths[1], reference=paths[0], metrics="stoi").iloc[0]
            return pd.Series([row["stoi"], "lag_ms" in row, time.perf_counter() - start])

        for kind in arguments.kinds:
            errors, shifted_count, durations = [], 0, []
            for index in range(arguments.each):
                x, y = make_pair(arguments.data, kind, arguments.minutes, rng)
                drifting = add_drift(y, 50 * rng.integers(-20, 21) if index else 1000)
                expected, is_shifted, _ = score_pair(x, y)
                variants = drifting, add_steps(y, rng), add_steps(drifting, rng)
                scores, _, seconds = zip(
                    *(score_pair(x, variant) for variant in variants), strict=True
                )
                errors.append(np.abs(np.subtract(scores, expected)))
                shifted_count += is_shifted
                durations.append(seconds[-1])
            cells = " | ".join(f"{error:.4f}" for error in np.max(errors, axis=0))
            speed = 60 * arguments.minutes / np.median(durations)
            print(f"| {kind} | {shifted_count} | {cells} | {speed:.0f} |", flush=True)


if __name__ == "__main__":
    main()

"""Whether `score` shifts delayed outputs, and leaves aligned outputs unchanged.

`python -m benchmarks.alignment DATA` needs a directory with speech/, noise/, rir/ and enhanced/.
The thresholds were chosen with `--development`, which uses other talkers and noises.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from scipy import signal

import jaxstoi
from jaxstoi import degradations
from tests.support.vocoders import apply_vocoder, resynthesize_phase

RATE = 16_000
LAGS_MS = (2, 3, 6, 10, 20, 32, 100, 400, -8)


def _read_audio(path: Path) -> np.ndarray:
    return soundfile.read(path)[0]


def generate_aligned_pairs(
    data_directory: Path, is_development: bool, pairs_per_kind: int, seed: int
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the kind of degradation, a reference of 1 to 6 s, and its aligned degraded signal."""
    rng, half = np.random.default_rng(seed), slice(1 if is_development else 0, None, 2)
    talkers = sorted(
        directory for directory in (data_directory / "speech").iterdir() if directory.is_dir()
    )[half]
    speech = [_read_audio(next(directory.glob("*.flac"))) for directory in talkers]
    noises = [_read_audio(path) for path in sorted((data_directory / "noise").glob("*.flac"))[half]]
    rooms = pd.read_csv(data_directory / "rir/manifest.csv").itertuples()
    responses = [
        (_read_audio(data_directory / "rir" / room.path), room.onset_sample) for room in rooms
    ]

    def draw_noise(x: np.ndarray) -> np.ndarray:
        others = [speech[n] for n in rng.integers(len(speech), size=rng.choice([1, 6]))]
        kinds = [
            degradations.babble(others, x.size, rng),
            degradations.speech_shaped_noise(x, rng),
            *noises,
        ]
        return degradations.excerpt(kinds[rng.integers(len(kinds))], x.size, rng)

    def add_noise(x: np.ndarray, min_snr_db: float, max_snr_db: float) -> np.ndarray:
        return degradations.mix(x, draw_noise(x), rng.uniform(min_snr_db, max_snr_db))

    def add_reverberation(x: np.ndarray) -> np.ndarray:
        synthetic = (
            degradations.room_response(rng.uniform(0.2, 2), RATE, rng, rng.uniform(-15, 5)),
            0,
        )
        return degradations.reverberate(
            x, *[*responses, synthetic, synthetic][rng.integers(len(responses) + 2)]
        )

    def apply_random_vocoder(x: np.ndarray) -> np.ndarray:
        kind = rng.choice(["noise", "pulses", "phase"])
        return resynthesize_phase(x, rng) if kind == "phase" else apply_vocoder(x, rng, kind)

    def apply_mask(x: np.ndarray) -> np.ndarray:
        mask = [degradations.ideal_binary_mask, degradations.target_binary_mask][rng.integers(2)]
        return mask(x, draw_noise(x), RATE, rng.choice([-60, -20, -7, 0]), rng.uniform(-15, 5))

    def apply_bandpass(x: np.ndarray) -> np.ndarray:
        band = rng.uniform(100, 400), rng.uniform(1000, 7000)
        return signal.sosfilt(signal.butter(4, band, "bandpass", fs=RATE, output="sos"), x)

    kinds: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "Noise, -5 to 20 dB": lambda x: add_noise(x, -5, 20),
        "Noise, -15 to -5 dB": lambda x: add_noise(x, -15, -5),
        "Causal filters and noise": lambda x: add_noise(apply_bandpass(x), 0, 30),
        "Rooms": add_reverberation,
        "Rooms and noise, -15 to 15 dB": lambda x: add_noise(add_reverberation(x), -15, 15),
        "Binary masks": apply_mask,
        "Vocoders": apply_random_vocoder,
        "Vocoders and noise, -10 to 15 dB": lambda x: apply_random_vocoder(add_noise(x, -10, 15)),
        "Vocoders in rooms": lambda x: apply_random_vocoder(add_reverberation(x)),
    }
    for kind, degrade in kinds.items():
        for _ in range(pairs_per_kind):
            x = degradations.excerpt(
                speech[rng.integers(len(speech))], rng.integers(RATE, 6 * RATE), rng
            )
            yield kind, x, degrade(x)
    for row in pd.read_csv(data_directory / "enhanced/manifest.csv").itertuples():
        yield (
            "Real enhancers",
            *(_read_audio(data_directory / "enhanced" / p) for p in (row.clean, row.enhanced)),
        )


def delay_signal(samples: np.ndarray, milliseconds: float) -> np.ndarray:
    lag = round(milliseconds * RATE / 1000)
    return np.pad(samples, (max(lag, 0), max(-lag, 0)))[max(-lag, 0) :][: samples.size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--each", type=int, default=300, help="pairs of each kind")
    parser.add_argument("--seed", type=int, default=5)
    arguments = parser.parse_args()
    kinds, x, y = zip(
        *generate_aligned_pairs(
            arguments.data, arguments.development, arguments.each, arguments.seed
        ),
        strict=True,
    )
    lags = np.resize(LAGS_MS, len(y))
    aligned, delayed = (
        jaxstoi.score(outputs, reference=x, sample_rate=RATE, metrics="stoi").reindex(
            columns=["stoi", "lag_ms"]
        )
        for outputs in (y, list(map(delay_signal, y, lags)))
    )
    is_detected = (delayed["lag_ms"] - lags).abs() < 1.5
    errors = (delayed["stoi"] - aligned["stoi"]).abs()
    # The group delay of a causal filter may be corrected.
    filter_delays_ms = np.where(np.char.startswith(kinds, "Causal"), 0.5, 0)
    is_shifted = aligned["lag_ms"].abs() > filter_delays_ms
    table = pd.DataFrame({"is_shifted": is_shifted, "is_detected": is_detected, "error": errors})
    print("| Degradation | Pairs | On time, but moved | Late, and found | Late: mean error |")
    print("|---|--:|--:|--:|--:|")
    for kind, rows in table.groupby(np.array(kinds), sort=False):
        cells = f"{rows.is_shifted.sum()} | {rows.is_detected.mean():.0%} | {rows.error.mean():.3f}"
        print(f"| {kind} | {len(rows)} | {cells} |")


if __name__ == "__main__":
    main()

"""The error of MBSTOI, HASPI and HASQI against pyclarity, on real speech around a dummy head.

DATA is the recipes' data, with real enhancers' outputs in `enhanced/`. SOFA is a file of
head-related impulse responses, such as the MIT KEMAR's (Gardner and Martin 1994).
"""

import argparse
import json
import multiprocessing
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import signal

from benchmarks import clarity
from benchmarks.clarity import Pair

_RATES = (16000, 24000, 32000, 44100, 48000)
_METRICS = ("mbstoi", "haspi", "hasqi")
_NOISY_RUN_COUNTS = {"haspi": 3, "hasqi": 1}  # of pyclarity; HASQI's runs differ by 5e-5


def make_pairs(data: Path, sofa: Path, count: int) -> Iterator[tuple[str, Pair]]:
    """Yield `count` named pairs from the directory `data`, with the impulse responses in `sofa`."""
    import h5py

    from jaxstoi import Audiogram, degradations
    from jaxstoi.metrics.auditory.audiogram import STANDARD_LEVELS
    from train.material import RATE, Material, read_audio

    with h5py.File(sofa) as file:
        responses = file["Data.IR"][:][file["SourcePosition"][:, 1] == 0]
        response_rate = int(file["Data.SamplingRate"][0])
    material, rng = Material.load(data, "train"), np.random.default_rng(19)
    enhanced = [f for f in sorted(data.glob("enhanced/*/*.flac")) if f.parent.name != "clean"]

    def spatialize(samples: np.ndarray, direction: int, rate: int) -> np.ndarray:
        ears = signal.fftconvolve(
            signal.resample_poly(samples, response_rate, RATE)[None], responses[direction]
        )
        return signal.resample_poly(ears, rate, response_rate, axis=1)

    for index in range(count):
        kind, rate = ("noise", "room", "enhancer", "noise")[index % 4], _RATES[index % 5]
        size, (target, masker) = (
            round(RATE * rng.uniform(1.5, 2)),
            rng.integers(len(responses), size=2),
        )
        path = rng.choice(list(material.speech))
        clean = degraded = degradations.excerpt(material.speech[path], size, rng)
        noise = material.noise(rng.choice(material.noises), size, path, rng)
        if kind == "room":
            room = material.rooms[rng.choice(list(material.rooms))]
            degraded = signal.fftconvolve(clean, room[np.abs(room).argmax() :])[:size]
        if kind == "enhancer":
            file = enhanced[rng.integers(len(enhanced))]
            recordings = read_audio(data / "enhanced" / "clean" / file.name), read_audio(file)
            start = max(min(map(len, recordings)) - size, 0) // 2
            clean, degraded = (
                audio[start : min(start + size, *map(len, recordings))] for audio in recordings
            )
        x, y = (spatialize(audio, target, rate) for audio in (clean, degraded))
        x, y = (
            audio * (10 ** ((rng.uniform(60, 75) - 100) / 20) / audio.std()) for audio in (x, y)
        )
        if kind != "enhancer":
            binaural_noise = spatialize(noise, masker, rate)
            y = y + binaural_noise * (
                y.std() / binaural_noise.std() * 10 ** (-rng.uniform(-8, 20) / 20)
            )
        name = rng.choice(["normal", *STANDARD_LEVELS])
        levels = np.zeros(6) if name == "normal" else Audiogram.standard(name).at()
        gain = 10 ** (rng.uniform(0, 0.45) * levels.mean() / 20)  # a linear hearing aid
        yield (
            f"{index}: {kind}, {name}, {rate} Hz",
            Pair(np.float32(x), np.float32(gain * y), rate, levels),
        )


def compute_expected_scores(pair: Pair) -> dict[str, float]:
    """Return pyclarity's scores for `pair`, without its internal noise and with it."""
    noisy = {
        f"{m} with noise": np.mean([clarity.compute_score(m, pair, True) for _ in range(n)])
        for m, n in _NOISY_RUN_COUNTS.items()
    }
    return {metric: clarity.compute_score(metric, pair) for metric in _METRICS} | noisy


def compute_score(metric: str, pair: Pair, dtype: type, noise: bool = False) -> float:
    """Return jaxstoi's `metric` for `pair` in `dtype`, with or without internal `noise`."""
    import jax

    import jaxstoi

    x, y = pair.reference.astype(dtype), pair.degraded.astype(dtype)
    with jax.enable_x64(dtype is np.float64):
        if metric == "mbstoi":
            return float(jaxstoi.mbstoi(x, y, pair.rate))
        return float(
            getattr(jaxstoi, metric)(x[0], y[0], pair.rate, audiogram=pair.levels, noise=noise)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sofa", type=Path)
    parser.add_argument("kept", type=Path, help="a file for pyclarity's scores, to resume from")
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    names, pairs = zip(*make_pairs(arguments.data, arguments.sofa, arguments.count), strict=True)
    with arguments.kept.open("a+") as file, multiprocessing.get_context("spawn").Pool() as pool:
        file.seek(0)
        scores = list(map(json.loads, file))
        for row in pool.imap(compute_expected_scores, pairs[len(scores) :]):
            print(json.dumps(row), file=file, flush=True)
            scores.append(row)

    print(
        "| Measure | Arithmetic | Noise | Median error | Largest | In the pair |\n"
        "|---|---|---|--:|--:|---|"
    )
    for metric in _METRICS:
        cases = [(np.float64, False), (np.float32, False)]
        if metric in _NOISY_RUN_COUNTS:
            cases.append((np.float32, True))
        for dtype, noise in cases:
            column = f"{metric} with noise" if noise else metric
            expected = [row[column] for row in scores[: len(pairs)]]
            errors = np.abs(
                np.array([compute_score(metric, pair, dtype, noise) for pair in pairs]) - expected
            )
            worst = "; ".join(f"{names[n]} ({errors[n]:.0e})" for n in np.argsort(errors)[:-4:-1])
            print(
                f"| {metric} | {dtype.__name__} | {'on' if noise else 'off'} "
                f"| {np.median(errors):.0e} | {errors.max():.1e} | {worst} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

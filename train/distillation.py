"""More training rows, in noises that the model-labelled test lacks, labelled without Whisper.

Ten kinds of noise are too few for a network to generalise to others, which STOI does by design.
So a row's score here is a weighted mean of mapped STOI, mapped ESTOI and an earlier network.
"""

import functools
import multiprocessing
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal as sig

import jaxstoi
from jaxstoi import degradations
from train import stimuli
from train.material import RATE, Material
from train.recogniser_test import write_audio

_SEEDS = range(5000, 11_000)  # those below belong to the model-labelled test
_LABEL_WEIGHTS = {"stoi_calibrated": 0.45, "estoi_calibrated": 0.15, "avintell": 0.4}


class _AugmentedMaterial(Material):
    """Each noise is a sum of up to three, with random speed, equalisation and modulation."""

    def _make_augmented_noise(
        self, name: str, size: int, target_path: str, rng: degradations.Random
    ) -> np.ndarray:
        """Return `size` samples of the noise `name`, randomly resampled and filtered."""
        speed = round(12 * 2 ** rng.uniform(-0.8, 0.8))
        source = super().noise(name, size * speed // 12 + 12, target_path, rng)
        noise = sig.resample_poly(source, 12, speed)[:size]
        if rng.uniform() < 0.3:
            response = degradations.room_response(rng.uniform(0.2, 1.5), RATE, rng, -10)
            noise = degradations.reverberate(noise, response)
        spectrum = np.fft.rfft(noise)
        spectral_curve = np.interp(
            np.linspace(0, 1, spectrum.size) ** 0.5, np.linspace(0, 1, 8), rng.normal(size=8)
        )
        knots = rng.normal(size=int(rng.uniform(2, 20)))
        level_curve = np.interp(np.linspace(0, knots.size - 1, size), np.arange(knots.size), knots)
        noise = np.fft.irfft(spectrum * 10 ** (spectral_curve * rng.uniform(0, 9) / 20), size)
        return noise / noise.std() * 10 ** (level_curve * rng.uniform(0, 2) ** 2 / 20)

    def noise(self, name: str, size: int, target_path: str, rng: degradations.Random) -> np.ndarray:
        names = [name, *rng.choice(self.noises, int(rng.uniform(0, 3)))]
        noises = [
            self._make_augmented_noise(n, size, target_path, rng) * rng.uniform(0.3, 1)
            for n in names
        ]
        return np.sum(noises, 0)


def _write_augmented_audio(data: Path, directory: Path, rows: pd.DataFrame) -> pd.DataFrame:
    return write_audio(rows, {"train": _AugmentedMaterial.load(data, "train")}, directory)


def add_distilled_rows(data: Path, source_manifest: Path, model: jaxstoi.AVIntell) -> Path:
    """Write `source_manifest` plus rows that `model` helps to label, and return the new path.

    `data` is the data directory. An existing file is reused.
    """
    directory, manifest = source_manifest.parent, source_manifest.with_name("distilled.csv")
    if manifest.exists():
        return manifest
    labelled = pd.read_csv(source_manifest).eval("score = n_correct / n_trials")
    training = labelled[labelled["split"] == "train"]
    materials = {"train": Material.load(data, "train")}
    rows = stimuli.design_conditions(materials, _SEEDS.stop)[_SEEDS.start :]
    rows = rows[rows["talker"].isin(training["talker"]) & (rows["system"] != "clean")]
    with multiprocessing.get_context("spawn").Pool() as pool:
        chunks = [rows[start : start + 500] for start in range(0, len(rows), 500)]
        write_chunk = functools.partial(_write_augmented_audio, data, directory)
        rows = pd.concat(pool.map(write_chunk, chunks, 1))

    def score_rows(table: pd.DataFrame, **options: object) -> pd.DataFrame:
        return jaxstoi.score(
            directory / table["degraded"],
            reference=directory / table["reference"],
            align="never",
            **options,
        )

    training_scores = score_rows(training, metrics="stoi,estoi").assign(
        score=training["score"].to_numpy()
    )
    calibrations = jaxstoi.evaluate(training_scores, resamples=0).calibrations.values()
    scores = score_rows(rows, metrics="stoi,estoi,avintell", model=[model, *calibrations])
    labels = scores[list(_LABEL_WEIGHTS)].to_numpy() @ list(_LABEL_WEIGHTS.values())
    rows["score"] = labels.clip(0, 1)
    columns = ["degraded", "reference", "score", "split"]
    pd.concat([labelled[columns], rows[columns].dropna()]).to_csv(manifest, index=False)
    return manifest

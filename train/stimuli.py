"""The stimuli of the model-labelled test: its design, and each row's audio from its seed.

Randomness comes from `RandomState`, whose numbers are the same in every NumPy release.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy import signal as sig

from jaxstoi import degradations
from train import gains
from train.material import RATE, Material

LABELS_PATH = Path(__file__).with_name("labels.csv")  # the design, with Whisper's word counts
_SYSTEM_PROBABILITIES = {
    "clean": 0.05,
    "noisy": 0.42,
    "wiener": 0.2,
    "mask": 0.29,
    "dropouts": 0.04,
}
_STFT = sig.ShortTimeFFT(sig.get_window("hann", 512), 128, RATE)
_BLOCK_SIZE = RATE // 100


def _split_into_utterances(
    speech: np.ndarray, rng: np.random.RandomState
) -> Iterator[tuple[int, int]]:
    """Yield the `(start, stop)` samples of consecutive spans of `speech` that last 1.5 to 6 s.

    Each ends at the minimum of the power near a random length.
    """
    power = (
        np.square(speech[: speech.size // _BLOCK_SIZE * _BLOCK_SIZE])
        .reshape(-1, _BLOCK_SIZE)
        .mean(1)
    )
    smoothed_power, start = ndimage.uniform_filter1d(power.astype(float), 12), 0
    while power.size - start > 600:
        min_stop = start + rng.randint(150, 450)
        stop = min_stop + int(smoothed_power[min_stop : min_stop + 150].argmin())
        yield start * _BLOCK_SIZE, stop * _BLOCK_SIZE
        start = stop
    if power.size - start >= 150:
        yield start * _BLOCK_SIZE, power.size * _BLOCK_SIZE


def design_conditions(materials: dict[str, Material], row_count: int) -> pd.DataFrame:
    """Return `row_count` random conditions, cycling over the utterances of `materials`."""
    rng = np.random.RandomState(2025)
    utterances = [
        (split, path, *span)
        for split, material in materials.items()
        for path, speech in material.speech.items()
        for span in _split_into_utterances(speech, rng)
    ]
    order, rows = rng.permutation(len(utterances)), []
    for seed in range(row_count):
        split, path, start, stop = utterances[order[seed % len(order)]]
        noises = materials[split].noises
        # Babble, the paper's masker, is drawn three times as often as each other noise.
        weights = np.array([3 if "babble" in name else 1 for name in noises])
        row = {
            "seed": seed,
            "split": split,
            "talker": materials[split].talkers[path],
            "path": path,
            "start": start,
            "stop": stop,
            "system": rng.choice(
                list(_SYSTEM_PROBABILITIES), p=list(_SYSTEM_PROBABILITIES.values())
            ),
            "noise": rng.choice(noises, p=weights / weights.sum()),
            "snr_db": round(rng.uniform(-20, 20), 1),
            "rate": RATE if rng.uniform() > 0.1 else RATE // 2,
        }
        rows.append(row | ({"noise": None, "snr_db": None} if row["system"] == "clean" else {}))
    return pd.DataFrame(rows)


def _apply_wiener_filter(noisy: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    spectra = _STFT.stft(noisy)
    return _STFT.istft(spectra * gains.compute_wiener_gains(spectra, rng), k1=noisy.size)


def _apply_perturbed_mask(
    clean: np.ndarray, noisy: np.ndarray, rng: np.random.RandomState
) -> np.ndarray:
    speech, noise = _STFT.stft(clean), _STFT.stft(noisy - clean)
    return _STFT.istft(
        (speech + noise) * gains.compute_perturbed_mask(speech, noise, rng), k1=clean.size
    )


def _apply_dropouts(noisy: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Simulate a failing enhancer: periodically mute from a tenth of `noisy` to all of it."""
    period = int(RATE * 10 ** rng.uniform(-1, 0.7))
    phase = (np.arange(noisy.size) / period + rng.uniform()) % 1
    return noisy * (phase > rng.uniform(0.1, 1.3))


def get_clean_utterance(row: Any, material: Material) -> np.ndarray:
    clean = material.speech[row.path][row.start : row.stop].astype(float)
    return clean * (0.05 / clean.std())


def render_stimulus(row: Any, material: Material) -> tuple[np.ndarray, np.ndarray]:
    """Return the reference and degraded signal of `row`, a row of the design, at `row.rate`."""
    rng = np.random.RandomState(row.seed)
    degraded = clean = get_clean_utterance(row, material)
    if row.system != "clean":
        noise = material.noise(row.noise, clean.size, row.path, rng)
        degraded = degradations.mix(clean, noise, row.snr_db)
    if row.system == "wiener":
        degraded = _apply_wiener_filter(degraded, rng)
    elif row.system == "mask":
        degraded = _apply_perturbed_mask(clean, degraded, rng)
    elif row.system == "dropouts":
        degraded = _apply_dropouts(degraded, rng)
    x, y = (sig.resample_poly(signal, row.rate, RATE) for signal in (clean, degraded))
    return _normalize_level(x), _normalize_level(y)


def _normalize_level(signal: np.ndarray) -> np.ndarray:
    """Scale `signal` to -26 dBFS, or lower if that would clip."""
    return signal / max(signal.std() / 0.05, np.abs(signal).max() / 0.99, 1e-9)

"""The gains of enhancers with random parameters. Arrays have shape (frequencies, frames)."""

import numpy as np
from scipy import ndimage

from jaxstoi.degradations import Random


def compute_wiener_gains(spectra: np.ndarray, rng: Random) -> np.ndarray:
    """Return decision-directed Wiener gains for `spectra`, with a quantile noise estimate."""
    power = np.abs(spectra) ** 2
    ratios = power / (rng.uniform(3, 9) * np.quantile(power, 0.25, axis=1, keepdims=True) + 1e-20)
    floor, previous_snr, gains = 10 ** rng.uniform(-2, -0.5), np.ones(len(power)), []
    for ratio in ratios.T:
        prior = 0.96 * previous_snr + 0.04 * np.maximum(ratio - 1, 0)
        gains.append(np.maximum(prior / (1 + prior), floor))
        previous_snr = gains[-1] ** 2 * ratio
    return np.transpose(gains)


def compute_subtraction_gains(spectra: np.ndarray, rng: Random) -> np.ndarray:
    """Return the gains of spectral subtraction for `spectra`. They leave musical noise."""
    power = np.abs(spectra) ** 2 + 1e-20
    noise = rng.uniform(2, 14) * np.quantile(power[:, ::3], 0.25, axis=1, keepdims=True)
    return np.sqrt(np.maximum(1 - noise / power, 10 ** rng.uniform(-4, -1)))


def compute_perturbed_mask(speech: np.ndarray, noise: np.ndarray, rng: Random) -> np.ndarray:
    """Return the ratio mask of the spectra `speech` and `noise`, with blur and SNR errors."""
    blur_widths = rng.uniform(0.3, 5, 2)
    speech_power, noise_power = (
        ndimage.gaussian_filter(np.abs(s) ** 2, blur_widths) for s in (speech, noise)
    )
    errors = ndimage.gaussian_filter(rng.normal(size=speech.shape), rng.uniform(2, 8))
    speech_power = speech_power * 10 ** (errors / errors.std() * rng.uniform(0, 15) / 10)
    return (speech_power / (speech_power + noise_power + 1e-20)) ** rng.uniform(0.5, 1)


def compute_ideal_mask(speech: np.ndarray, noise: np.ndarray, rng: Random) -> np.ndarray:
    """Return a ratio or binary mask of `speech` and `noise`, with a random criterion and floor."""
    speech_power = np.abs(speech) ** 2 * 10 ** rng.normal(0, 0.5)
    ratio_mask = speech_power / (speech_power + np.abs(noise) ** 2 + 1e-20)
    mask = ratio_mask > 0.5 if rng.uniform() < 0.4 else ratio_mask ** rng.uniform(0.5, 1.2)
    return np.maximum(mask, np.float32(10 ** rng.uniform(-4, -0.8)))

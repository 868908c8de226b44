"""Studio processing of speech. Its clean pauses give it a higher STOI in the same noise."""

import numpy as np
from scipy import ndimage
from scipy import signal as sig

from train.predictor import signals
from train.predictor.signals import (
    Random,
    apply_filter,
    draw_bernoulli,
    draw_log_uniform,
    make_random_equaliser,
    normalize_rms,
)

_BLOCK_SIZE = 256  # samples of a recording
_PAUSE_BLOCK_COUNT = 5  # that remain of each pause


def shorten_pauses(recording: np.ndarray) -> np.ndarray:
    """Return `recording` with each pause cut to `_PAUSE_BLOCK_COUNT` blocks."""
    blocks = recording[: recording.size // _BLOCK_SIZE * _BLOCK_SIZE].reshape(-1, _BLOCK_SIZE)
    powers = np.square(blocks).mean(1)
    is_kept = ndimage.maximum_filter1d(powers > 0.02 * powers.mean(), _PAUSE_BLOCK_COUNT)
    fades = np.repeat(ndimage.minimum_filter1d(is_kept, 3)[is_kept], _BLOCK_SIZE).astype(np.float32)
    return blocks[is_kept].ravel() * ndimage.uniform_filter1d(fades, _BLOCK_SIZE)


def _compute_studio_gains(spectra: np.ndarray, rng: Random) -> np.ndarray:
    """Return gains that denoise, dereverberate, gate and compress `spectra`, sometimes by band."""
    power = ndimage.uniform_filter1d(np.abs(spectra) ** 2, 5, axis=0).clip(1e-12)
    floor = np.quantile(power[:, ::3], 0.08, axis=1, keepdims=True) * rng.uniform(1, 6)
    reverberation = sig.lfilter(np.float32([0, 0, 0, 0.3]), np.float32([1, -0.7]), power)
    interference = reverberation * rng.uniform(0, 0.6)
    suppression = (power / (power + floor + interference)) ** rng.uniform(0.7, 1.5)
    power *= suppression**2

    frame_powers = power.sum(0, keepdims=True)
    frame_powers /= frame_powers.mean() + 1e-20
    peak_powers = ndimage.maximum_filter1d(frame_powers, 3)
    gate = peak_powers / (peak_powers + draw_log_uniform(rng, 1e-3, 3e-2))
    levels = frame_powers
    if draw_bernoulli(rng, 0.5):
        band_powers = ndimage.uniform_filter1d(power, 24, axis=0).clip(1e-20)
        levels = np.sqrt(levels * band_powers / band_powers.mean(1, keepdims=True))
    levels = ndimage.gaussian_filter1d(levels, draw_log_uniform(rng, 0.8, 5))
    compression = (levels + draw_log_uniform(rng, 0.03, 0.4)) ** -rng.uniform(0.1, 0.45)
    return suppression * gate * compression


def apply_studio_processing(speech: np.ndarray, rng: Random) -> np.ndarray:
    """Return `speech` denoised, gated, compressed and equalised."""
    speech = signals.apply_mask(speech, 128, lambda spectra: _compute_studio_gains(spectra, rng))
    return normalize_rms(apply_filter(speech, make_random_equaliser(rng, rng.uniform(0, 2.5))))

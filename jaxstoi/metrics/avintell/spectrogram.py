"""AVIntell's input: magnitude spectrograms at 16 kHz, from a centred 512-point Hamming STFT."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstoi.dsp.numerics import safe_sqrt

RATE = 16_000
HOP = 256
PAPER_LENGTH = 6 * RATE
WINDOW = np.hamming(2 * HOP + 1)[:-1]
POWER_FLOOR = 1e-5  # of a bin's power, relative to the mean
LOG_SCALE, LOG_OFFSET = 0.25, 1.0  # bring speech to about zero mean and unit variance


def count_frames(length: int | Array) -> Any:
    """Return the number of frames of a signal of `length` samples."""
    return length // HOP + 1


def split_frame_halves(signals: Float[Array, "rows frames*256"]) -> tuple[Array, Array]:
    """Return the 256 samples of `signals` before each frame's centre, and the 256 from it on."""
    halves = signals.reshape(len(signals), -1, HOP)
    return jnp.concatenate([jnp.zeros_like(halves[:, :1]), halves[:, :-1]], 1), halves


def compute_powers(signals: Float[Array, "rows frames*256"]) -> Float[Array, "rows frames 257"]:
    """Return the power spectra of `signals`, whose mean is 1 for an RMS of 1.

    Frame i is centred on sample 256 i, with zeros before the start.
    """
    before, halves = split_frame_halves(signals)
    rising, falling = (WINDOW / np.linalg.norm(WINDOW)).astype(signals.dtype).reshape(2, 1, 1, HOP)
    frames = jnp.stack([before * rising, halves * falling], 2)
    spectra = jnp.fft.rfft(frames.reshape(*halves.shape[:2], 2 * HOP))
    return spectra.real**2 + spectra.imag**2


def compute_log_magnitudes(
    power: Float[Array, "rows frames 257"],
) -> Float[Array, "rows frames 257"]:
    """Return the default preset's input from `power`, whose mean is 1."""
    return LOG_SCALE * jnp.log(power + POWER_FLOOR) + LOG_OFFSET


def compute_scaled_magnitudes(
    power: Float[Array, "rows frames 257"],
) -> Float[Array, "rows frames 257"]:
    """Return the paper's input: the square root of `power`, with each row scaled to 0..1."""
    magnitudes = safe_sqrt(power)
    low, high = (reduce(magnitudes, (1, 2), keepdims=True) for reduce in (jnp.min, jnp.max))
    return (magnitudes - low) / jnp.where(high > low, high - low, 1)

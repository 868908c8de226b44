"""Voice features of a frame's spectrum: its spectral envelope, harmonics and pitch."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstoi.dsp.numerics import matmul
from jaxstoi.dsp.resample import RATE
from jaxstoi.dsp.spectra import BINS, DFT_SIZE

CHANNEL_COUNT = 24
HARMONIC_BIN_COUNT = 96  # up to 2 kHz
_PITCH_BAND_COUNT = 12
PITCH_FEATURE_COUNT = _PITCH_BAND_COUNT + 2

_POWER_FLOOR = 1e-10  # relative to the loudest frame's power
_BIN_FREQUENCIES = BINS * RATE / DFT_SIZE
_PERIODS = np.linspace(1 / 400, 1 / 74, 96)  # of the candidate pitches, in seconds
_SOFTMAX_SCALE = 12  # the inverse temperature of the softmax over the candidates


def _build_triangular_filters(
    positions: np.ndarray, count: int
) -> Float[np.ndarray, "positions count"]:
    """Return `count` evenly spaced triangular filters that sum to 1 at each of `positions`."""
    centers, spacing = np.linspace(positions[0], positions[-1], count, retstep=True)
    return np.maximum(1 - np.abs(positions[:, None] - centers) / spacing, 0)


def _normalize_columns(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(0)


def _multiply_padded(values: Array, matrix: np.ndarray) -> Array:
    """Return `values @ matrix`. Padding the columns to whole vectors is faster on the CPU."""
    column_count = matrix.shape[1]
    padded = np.pad(matrix, ((0, 0), (0, -column_count % 16 if column_count > 1 else 0)))
    return matmul(values, padded.astype(values.dtype))[:, :column_count]


def compute_spectral_envelope(powers: Float[Array, "frames bins"]) -> Float[Array, "frames 24"]:
    """Return the log of `powers` in mel-like channels, scaled to vary by about 1 around 0."""
    channels = _multiply_padded(
        powers,
        _normalize_columns(
            _build_triangular_filters(np.log(_BIN_FREQUENCIES + 250), CHANNEL_COUNT)
        ),
    )
    return (jnp.log(channels + _POWER_FLOOR) + 12) * (1 / 3.5)


def compute_harmonics(powers: Float[Array, "frames bins"]) -> Float[Array, "frames 96"]:
    """Return each low bin's magnitude in `powers`, relative to the smoothed magnitude spectrum."""
    magnitudes = jnp.sqrt(powers[:, :HARMONIC_BIN_COUNT] + _POWER_FLOOR)
    filters = _build_triangular_filters(_BIN_FREQUENCIES[:HARMONIC_BIN_COUNT], 8)
    return (
        magnitudes
        / _multiply_padded(_multiply_padded(magnitudes, _normalize_columns(filters)), filters.T)
        - 1
    ) * 1.8


def estimate_pitch(harmonics: Float[Array, "frames 96"]) -> Float[Array, "frames 14"]:
    """Return the dominant pitch in `harmonics`: its agreement per band, strength and log period."""
    frequencies = _BIN_FREQUENCIES[:HARMONIC_BIN_COUNT]
    combs: np.ndarray = np.cos(2 * np.pi * np.outer(frequencies, _PERIODS))
    combs -= combs.mean(0)
    strengths = _multiply_padded(harmonics, combs * (2 / HARMONIC_BIN_COUNT))
    max_strength = strengths.max(1, keepdims=True)
    exponentials = jnp.exp((strengths - max_strength) * _SOFTMAX_SCALE)
    probabilities = exponentials * (1 / _multiply_padded(exponentials, np.ones((_PERIODS.size, 1))))
    agreement = _multiply_padded(
        harmonics * _multiply_padded(probabilities, combs.T),
        _normalize_columns(_build_triangular_filters(frequencies, _PITCH_BAND_COUNT)),
    )
    period = _multiply_padded(probabilities, 2 * np.log(_PERIODS * 170)[:, None])
    return jnp.concatenate([agreement, 2 * max_strength - 1, period], axis=1)

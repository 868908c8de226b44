"""NAL-R (Byrne and Dillon 1986), the amplification that HASQI applies to the reference."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstoi.dsp.numerics import matmul
from jaxstoi.metrics.auditory.audiogram import FREQUENCIES, build_interpolation_matrix

_ORDER, _GRID_SIZE, _ROW_LENGTH = 140, 512, 144
_BIAS_DB = np.array([-17, -8, 1, -1, -2, -2])


def compute_nal_r_gains(levels: Float[Array, "6"]) -> Float[Array, "6"]:
    """Return the gains in dB for the hearing `levels` in dB HL, both at `FREQUENCIES`."""
    speech_loss = levels[1:4].sum()  # at 500, 1,000 and 2,000 Hz
    overall = jnp.where(speech_loss <= 180, 0.05 * speech_loss, 9 + 0.116 * (speech_loss - 180))
    return jnp.maximum(overall + 0.31 * levels + _BIAS_DB.astype(levels.dtype), 0)


@functools.cache
def _build_fir_design_matrix() -> Float[np.ndarray, "gains taps"]:
    """Return the matrix that maps gains at evenly spaced frequencies to MATLAB's fir2 taps."""
    tap_count = _ORDER + 1
    edges = (np.linspace(0, _ORDER, tap_count) / _ORDER * (_GRID_SIZE + 1)).astype(int)
    grid = np.concatenate([np.linspace(n, n + 1, size) for n, size in enumerate(np.diff(edges))])
    delay = np.exp(-0.5j * np.pi * _ORDER * np.arange(_GRID_SIZE + 1) / _GRID_SIZE)
    responses = build_interpolation_matrix(grid, np.arange(tap_count)) * delay
    return np.fft.irfft(responses)[:, :tap_count] * np.hamming(tap_count)


def apply_nal_r(signal: Array, levels: Float[Array, "6"], sample_rate: int) -> Array:
    """Filter `signal` with the NAL-R prescription for the hearing `levels` in dB HL.

    As in pyclarity, the output is advanced by 70 samples.
    """
    dtype, frequencies = signal.dtype, np.linspace(0, sample_rate / 2, _ORDER + 1)
    interpolation = build_interpolation_matrix(frequencies, FREQUENCIES).astype(dtype)
    gains = 10 ** (matmul(compute_nal_r_gains(levels), interpolation) / 20)
    taps = matmul(gains, _build_fir_design_matrix().astype(dtype))
    taps = jnp.where(levels.max() > 0, taps, np.eye(_ORDER + 1, dtype=dtype)[_ORDER // 2])
    lags = _ORDER + np.arange(_ROW_LENGTH) - np.arange(2 * _ROW_LENGTH)[:, None]
    matrix = jnp.where((lags >= 0) & (lags <= _ORDER), taps[lags.clip(0, _ORDER)], 0)
    rows = jnp.pad(signal, (0, _ROW_LENGTH + -signal.size % _ROW_LENGTH)).reshape(-1, _ROW_LENGTH)
    return matmul(jnp.concatenate([rows[:-1], rows[1:]], 1), matrix).ravel()[: signal.size]

"""Whisper's input: a log-mel spectrogram of 16 kHz speech, with 100 frames a second."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxstoi.dsp.numerics import matmul

RATE, HOP = 16_000, 160
_FRAME_LENGTH = 400
_LOG_RANGE = 8.0  # the dynamic range below the maximum power, in powers of ten
_POWER_FLOOR = 1e-10
_BIN_FREQUENCIES = np.fft.rfftfreq(_FRAME_LENGTH, 1 / RATE)
_ANGLES = 2 * np.pi / RATE * np.outer(np.arange(_FRAME_LENGTH), _BIN_FREQUENCIES)
_WINDOWED_DFT = np.hanning(_FRAME_LENGTH + 1)[:-1, None] * np.hstack(
    [np.cos(_ANGLES), np.sin(_ANGLES)]
)


@functools.cache
def build_mel_filters(mel_count: int) -> Float[np.ndarray, "bins mels"]:
    """Return `mel_count` triangles of equal area. Slaney's scale is linear to 1 kHz, or 15 mels."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / log_step, mel_count + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, np.exp((mels - 15) * log_step))
    triangles = [np.interp(_BIN_FREQUENCIES, edges[n : n + 3], [0, 1, 0]) for n in range(mel_count)]
    return np.transpose(triangles) * 2 / (edges[2:] - edges[:-2])


def compute_log_mels(
    samples: Float[Array, " frames*160"], is_valid: Bool[Array, " frames"], mel_count: int
) -> Float[Array, "frames mels"]:
    """Return the log-mel spectrogram of `samples`, at its floor where `is_valid` is false.

    Frame i is centred on sample 160 i. The start is reflected, and the end is zero-padded.
    """
    reflected = samples[_FRAME_LENGTH // 2 : 0 : -1]
    end_padding = jnp.zeros(2 * HOP - reflected.size, samples.dtype)
    hops = jnp.concatenate([reflected, samples, end_padding]).reshape(-1, HOP)
    frames = jnp.hstack([hops[:-2], hops[1:-1], hops[2:, : _FRAME_LENGTH - 2 * HOP]])
    cosines, sines = jnp.split(matmul(frames, _WINDOWED_DFT.astype(samples.dtype)), 2, axis=1)
    powers = matmul(cosines**2 + sines**2, build_mel_filters(mel_count).astype(samples.dtype))
    logs = jnp.log10(jnp.maximum(jnp.where(is_valid[:, None], powers, 0), _POWER_FLOOR))
    return jnp.maximum(logs, logs.max() - _LOG_RANGE) / 4 + 1

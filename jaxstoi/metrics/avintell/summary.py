"""The network's summary of each span: long-term spectra, and correlations between the signals.

A mean over frames of local features hardly learns these from a few thousand noisy labels.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxstoi.dsp.numerics import matmul
from jaxstoi.metrics.avintell.config import NetworkConfig
from jaxstoi.metrics.avintell.spans import compute_span_means
from jaxstoi.metrics.avintell.spectrogram import POWER_FLOOR

EDGES = np.rint(np.geomspace(3, 257, 17)).astype(int)  # in DFT bins: 16 bands from 94 Hz up
_BIN_INDICES = np.arange(EDGES[-1])[:, None]
_BAND_MEANS = ((EDGES[:-1] <= _BIN_INDICES) & (EDGES[1:] > _BIN_INDICES)) / np.diff(EDGES)
_BAND_COUNT = EDGES.size - 1
_DCT_BASIS = np.cos(
    np.pi / _BAND_COUNT * np.outer(np.arange(_BAND_COUNT) + 0.5, np.arange(_BAND_COUNT))
)
_DCT_BASIS /= np.linalg.norm(_DCT_BASIS, axis=0)
SHAPE_FLOOR = 0.03  # of a band's power, relative to the degraded signal's mean in that band


def summarize_spans(
    config: NetworkConfig,
    powers: Sequence[Float[Array, "rows frames 257"]],
    span_ids: Int[Array, "rows frames"],
    features: Float[Array, "rows frames _"],
) -> Float[Array, "rows frames width"]:
    """Return the log span means of `powers` by band, the signals' correlations, and `features`.

    The correlations are over time: of each band's envelope, and with `config.shapes` also of each
    DCT component of the spectral shape. Those track the formants that distinguish words.
    """

    def average_spans(*values: Array) -> list[Array]:
        return jnp.split(compute_span_means(jnp.concatenate(values, -1), span_ids), len(values), -1)

    bands = [matmul(power, _BAND_MEANS.astype(power.dtype)) + POWER_FLOOR for power in powers]
    levels = average_spans(*bands)
    parts = list(map(jnp.log, levels))
    if config.reference:
        trajectories = list(map(jnp.sqrt, bands))
        if config.shapes:
            basis = _DCT_BASIS.astype(bands[0].dtype)
            shapes = [matmul(jnp.cbrt(band / levels[0] + SHAPE_FLOOR), basis) for band in bands]
            trajectories = [
                jnp.concatenate(pair, -1) for pair in zip(trajectories, shapes, strict=True)
            ]
        x, y = (
            trajectory - mean
            for trajectory, mean in zip(trajectories, average_spans(*trajectories), strict=True)
        )
        covariance, *variances = average_spans(x * y, x * x, y * y)
        parts.append(
            covariance * lax.rsqrt((variances[0] + POWER_FLOOR) * (variances[1] + POWER_FLOOR))
        )
    return jnp.concatenate([*parts, features], -1)


class Standardization(nnx.Module):
    """Standardises summaries. `mean` and `scale` are the training rows', and have no gradient."""

    def __init__(self, config: NetworkConfig) -> None:
        # Each signal's level, the envelopes' correlation, and the spectral shapes' correlation.
        values_per_band = (3 if config.reference else 1) + (1 if config.shapes else 0)
        self.width = values_per_band * _BAND_COUNT + config.feature_width
        self.mean = nnx.BatchStat(jnp.zeros(self.width, jnp.float32))
        self.scale = nnx.BatchStat(jnp.ones(self.width, jnp.float32))

    def __call__(self, summaries: Float[Array, "rows frames width"]) -> Array:
        mean, scale = (
            lax.stop_gradient(value.get_value()).astype(summaries.dtype)[None, None]
            for value in (self.mean, self.scale)
        )
        return (summaries - mean) / scale

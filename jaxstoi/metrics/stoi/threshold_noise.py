"""The noise at the threshold of hearing that keeps NI-STOI from scoring inaudible speech."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxstoi.dsp.envelopes import EDGES, NOMINAL_EDGES
from jaxstoi.dsp.frames import HOP, WINDOW
from jaxstoi.dsp.spectra import DFT_SIZE

# The free-field threshold in quiet (ISO 226:2003), interpolated at the band centres.
THRESHOLD_DB_SPL = np.array(
    [19.0, 15.3, 12.1, 9.2, 6.8, 4.8, 3.3, 2.4, 2.4, 3.3, 2.1, -0.6, -3.7, -5.7, -5.5]
)
PERIOD = 512 * HOP
_CELL_COUNT = 2048  # the spectrum is shaped in this many steps, of 2.4 Hz


def _compute_band_weights() -> Float[np.ndarray, "45 cells"]:
    """Return the weight of each cell's power in each band, for three definitions of a band.

    They are the nominal third-octaves, the span of the measure's DFT bins, and those bins with the
    window's leakage. The low bands are so narrow that these differ by 2 dB for a smooth spectrum.
    """
    centers = (np.arange(_CELL_COUNT) + 0.5) * DFT_SIZE / (2 * _CELL_COUNT)  # in DFT bins
    nominal, spanned = (
        (centers >= edges[:-1, None]) & (centers < edges[1:, None])
        for edges in (NOMINAL_EDGES, EDGES - 0.5)
    )
    response = np.abs(np.fft.fft(WINDOW.ravel(), 4 * _CELL_COUNT)) ** 2 / (
        DFT_SIZE * np.sum(WINDOW**2)
    )
    distances = np.rint(
        (np.arange(EDGES[-1])[:, None] - centers) * 4 * _CELL_COUNT / DFT_SIZE
    ).astype(int)
    leaked = np.add.reduceat(response[distances], EDGES[:-1])
    return np.concatenate([nominal, spanned, leaked])


@functools.cache
def get_noise_table() -> Float[np.ndarray, " period"]:
    """Return one period of Gaussian noise at 10 kHz, scaled so that an RMS of 1 is 0 dB SPL."""
    # RandomState, unlike Generator, promises the same numbers in every NumPy release.
    white = np.random.RandomState(2017).standard_normal(PERIOD)
    spectrum = np.fft.rfft(white)[:-1].reshape(_CELL_COUNT, -1)
    power = 2 * np.sum(np.abs(spectrum / PERIOD) ** 2, axis=1)

    # Iterative scaling: each cell's gain changes by the weighted mean log error of its bands.
    weights, targets = _compute_band_weights(), np.tile(10 ** (THRESHOLD_DB_SPL / 10), 3)
    gains = np.ones(_CELL_COUNT)
    for _ in range(100):
        log_errors = np.log(targets / (weights @ (gains * power)))
        gains *= np.exp(log_errors @ weights / weights.sum(0))
    return np.fft.irfft((spectrum * np.sqrt(gains)[:, None]).ravel(), PERIOD)


def build_noise_reader(
    key: Array | np.ndarray | None, dtype: np.dtype
) -> Callable[[Array | int, int], Array]:
    """Return `read_rows(first_row, count)`, which gives half-frames of noise shifted by `key`."""
    shift = 0 if key is None else jax.random.randint(key, (), 0, PERIOD, jnp.int32)

    def read_rows(first_row: Array | int, count: int) -> Float[Array, "count 128"]:
        repeated = jnp.asarray(np.resize(get_noise_table().astype(dtype), PERIOD + count * HOP))
        start = (first_row % (PERIOD // HOP) * HOP + shift) % PERIOD
        return lax.dynamic_slice(repeated, [start], [count * HOP]).reshape(count, HOP)

    return read_rows

"""Third-octave band envelopes (eq. 1 of the NI-STOI paper)."""

import numpy as np
from jaxtyping import Array, Float

from jaxstoi.dsp.numerics import apply_matrix, safe_sqrt
from jaxstoi.dsp.resample import RATE
from jaxstoi.dsp.spectra import DFT_SIZE, ROW_BINS, compute_row_powers

BAND_COUNT = 15
CENTER_FREQUENCIES = 150 * 2 ** (np.arange(BAND_COUNT) / 3)  # in Hz
NOMINAL_EDGES = 150 * 2 ** ((np.arange(BAND_COUNT + 1) - 0.5) / 3) * DFT_SIZE / RATE  # in DFT bins
# Band j contains the DFT bins in [EDGES[j], EDGES[j + 1]).
EDGES = np.rint(NOMINAL_EDGES).astype(int)
_BAND_MASK = (EDGES[:-1, None] <= ROW_BINS) & (EDGES[1:, None] > ROW_BINS)


def sum_band_powers(powers: Float[Array, "slots frames"]) -> Float[Array, "15 frames"]:
    return apply_matrix(_BAND_MASK, powers)


def compute_band_envelopes(halves: Float[Array, "frames+1 128"]) -> Float[Array, "15 frames"]:
    """Return the root of the power in each band of each windowed frame of `halves`."""
    return safe_sqrt(sum_band_powers(compute_row_powers(halves)))

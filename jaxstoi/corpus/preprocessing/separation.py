"""The order of a separator's outputs in files: the one with the highest mean SI-SDR."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstoi.corpus.preprocessing import lags, shifting
from jaxstoi.dsp.permutations import find_best_order
from jaxstoi.engine.audio import Audio

_BLOCK_SECONDS = 30
_MAX_RATIO = 1e10  # and its inverse is the minimum, as in the measure
_MIN_ALIGNED_DB = -6.0  # with every source above this, the outputs need no search for a lag


def _compute_ratios(references: Sequence[Audio], outputs: Sequence[Audio]) -> np.ndarray:
    """Return SI-SDR in dB, of shape (`references`, `outputs`), over the overlap of them all."""
    signals = [*references, *outputs]
    rate, seconds = min(s.sample_rate for s in signals), min(s.seconds for s in signals)
    products = np.zeros((len(signals), len(signals)))
    with np.errstate(all="ignore"):  # silent and broken signals get their error rows later
        for start in range(0, int(np.ceil(seconds)), _BLOCK_SECONDS):
            span = start * rate, int(min(start + _BLOCK_SECONDS, seconds) * rate)
            block = np.array([shifting.read_excerpt(s, rate, *span) for s in signals], float)
            products += np.einsum("it,jt->ij", block, block)
        energies, count = products.diagonal(), len(references)
        shares = products[:count, count:] ** 2 / np.outer(energies[:count], energies[count:])
        return 10 * np.log10((shares / (1 - shares).clip(0)).clip(1 / _MAX_RATIO, _MAX_RATIO))


def find_output_order(
    references: Sequence[Any], outputs: Sequence[Any], may_shift: bool
) -> list[int]:
    """Return an index into `outputs` for each of `references`.

    An entry that is not `Audio` is unreadable. If `may_shift`, lags are searched for when some
    source matches poorly.
    """
    rows = [index for index, signal in enumerate(references) if isinstance(signal, Audio)]
    columns = [index for index, signal in enumerate(outputs) if isinstance(signal, Audio)]
    ratios = np.full((len(references), len(outputs)), np.nan)
    if rows and columns:
        readable = [references[row] for row in rows], [outputs[column] for column in columns]
        ratios[np.ix_(rows, columns)] = _compute_ratios(*readable)
    order = find_best_order(ratios)
    if may_shift and (ratios[np.arange(len(order)), order] < _MIN_ALIGNED_DB).any():
        for row, column in itertools.product(rows, columns):
            if lag := lags.find_constant_lag(references[row], outputs[column]):
                x, y = shifting.cut_to_overlap(references[row], outputs[column], lag)
                ratios[row, column] = np.fmax(ratios[row, column], _compute_ratios([x], [y]).item())
        order = find_best_order(ratios)
    return order.tolist()

"""The assignment of a separator's outputs to sources. This module imports no JAX."""

import itertools
from typing import Any

import numpy as np

MAX_SOURCE_COUNT = 8  # the search is exhaustive, and 8 sources have 40,320 permutations


def find_best_order(decibels: Any) -> Any:
    """Return each source's output index in the order with the highest total, or the first such.

    `decibels` is a NumPy or JAX array of shape (..., sources, outputs), in which NaN counts as 0.
    """
    xp, source_count = decibels.__array_namespace__(), decibels.shape[-1]
    orders = np.array(list(itertools.permutations(range(source_count))), np.int32)
    scores = xp.where(xp.isnan(decibels), 0, decibels)
    totals = scores[..., np.arange(source_count, dtype=np.int32)[None], orders].sum(-1)
    return xp.asarray(orders)[totals.argmax(-1)]

"""pyclarity's scores, which MBSTOI, HASPI and HASQI must match. This module imports no JAX."""

import contextlib
import logging
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import ArrayLike

FREQUENCIES = (250, 500, 1000, 2000, 4000, 6000)


class Pair(NamedTuple):
    """Signals of shape (2, time), and an audiogram. HASPI and HASQI score the left ear."""

    reference: np.ndarray
    degraded: np.ndarray
    rate: int
    levels: ArrayLike = (0,) * 6
    frequencies: ArrayLike = FREQUENCIES
    full_scale_db_spl: float = 100.0


def compute_score(metric: str, pair: Pair, noise: bool = False) -> float:
    """Return pyclarity's `metric` for `pair`. Its internal noise is zero unless `noise` is set."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(mock.patch.object(logging, "warning"))
        from clarity.evaluator import haspi, hasqi, mbstoi
        from clarity.utils.audiogram import Audiogram

        if not noise:
            stack.enter_context(mock.patch("numpy.random.standard_normal", np.zeros))
        x, y = np.asarray(pair.reference, float), np.asarray(pair.degraded, float)
        if metric == "mbstoi":
            return float(mbstoi.mbstoi(*x, *y, pair.rate))
        audiogram = Audiogram(np.array(pair.levels, float), np.array(pair.frequencies))
        function = haspi.haspi_v2 if metric == "haspi" else hasqi.hasqi_v2
        arguments = x[0], pair.rate, y[0], pair.rate, audiogram
        return float(function(*arguments, level1=pair.full_scale_db_spl)[0])

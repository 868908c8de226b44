"""From correlations of consecutive blocks to a lag with drift and steps."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxstoi.dsp.lag.peaks import interpolate_peak

# Correlations and these constants are z-scores: unrelated signals have a standard deviation of 1.
_MOVE_PENALTY, _JUMP_PENALTY = 3.0, 11.0
_MIN_RUN_Z, _MIN_MEAN_Z = 6.5, 0.6  # of the blocks from one jump to the next
_MIN_SPLIT_Z, _MIN_SLOPE_Z = 8.0, 4.0


class LagPath(NamedTuple):
    """The lag of each block."""

    states: np.ndarray  # integer lags
    lags: np.ndarray  # the same, interpolated to the peak of the block's correlation
    heights: np.ndarray  # of the correlation at `states`

    def find_reliable_blocks(self) -> np.ndarray:
        """Return which blocks are in a run, between two jumps, that chance does not explain."""
        runs = np.cumsum(np.abs(np.diff(self.states, prepend=self.states[0])) > 1)
        totals, counts = np.bincount(runs, self.heights), np.bincount(runs)
        return (totals > np.maximum(_MIN_RUN_Z * np.sqrt(counts), _MIN_MEAN_Z * counts))[runs]


def _shift_totals(totals: np.ndarray, shift: int) -> np.ndarray:
    """Return `totals[index + shift]` for each index from -1 to `totals.size`, or -inf outside."""
    shifted = np.full(totals.size + 2, -np.inf, np.float32)
    start, stop = np.clip([1 - shift, totals.size + 1 - shift], 0, shifted.size)
    shifted[start:stop] = totals[start - 1 + shift : stop - 1 + shift] if start < stop else 0
    return shifted


def find_best_path(correlations: np.ndarray, centers: np.ndarray, first_lag: int) -> LagPath:
    """Return the Viterbi path, which moves by one lag for drift and jumps for a step.

    Args:
        correlations: Of shape (blocks, lags), with an odd number of lags.
        centres: The lag of the middle of each row of `correlations`.
        first_lag: The lag before the first block.
    """
    radius, shifts = correlations.shape[1] // 2, np.diff(centers, prepend=first_lag)
    totals = np.full((len(correlations) + 1, 2 * radius + 1), -np.inf, np.float32)
    totals[0, radius] = 0
    for index, shift in enumerate(shifts):
        previous = _shift_totals(totals[index], shift)
        moved = np.maximum(previous[:-2], previous[2:]) - _MOVE_PENALTY
        best = np.maximum(previous[1:-1], moved).clip(totals[index].max() - _JUMP_PENALTY)
        totals[index + 1] = correlations[index] + best
    columns = [int(totals[-1].argmax())]
    for row, shift in zip(totals[-2:0:-1], shifts[:0:-1], strict=True):
        column = columns[-1] + shift
        penalties = {int(row.argmax()): _JUMP_PENALTY}
        penalties |= {column - 1: _MOVE_PENALTY, column + 1: _MOVE_PENALTY, column: 0}
        columns.append(max((row[n] - p, n) for n, p in penalties.items() if 0 <= n < row.size)[1])
    inner = np.clip(columns[::-1], 1, 2 * radius - 1)
    before, peak, after = (correlations[np.arange(inner.size), inner + n] for n in (-1, 0, 1))
    states = inner - radius + centers
    return LagPath(states, states + interpolate_peak(before, peak, after), peak)


def _find_split(residuals: np.ndarray, weights: np.ndarray, tolerance: float, noise: float) -> int:
    """Return the index at which the mean of `residuals` changes by over `tolerance`, or 0."""
    if residuals.size < 2:
        return 0
    before, sums = np.cumsum(weights)[:-1], np.cumsum(weights * residuals)[:-1]
    effective_weights = before * (weights.sum() - before) / weights.sum()
    steps = np.abs(sums) / effective_weights
    index = np.argmax(z := steps * np.sqrt(effective_weights) / noise)
    return int(index) + 1 if steps[index] > tolerance and z[index] > _MIN_SPLIT_Z else 0


def fit_segments(
    times: np.ndarray, lags: np.ndarray, weights: np.ndarray, slope: float, tolerance: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Fit parallel lines to `lags` at `times`, by weighted least squares, from about this `slope`.

    Steps and drift that change the lag by less than `tolerance` are ignored.

    Returns:
        The index of each line's first point, each line's lag at time 0, and their slope.
    """
    differences = np.abs(np.diff(lags - slope * times))
    is_first = np.append(True, differences > 5 * tolerance)
    pair_weights = weights[1:] * weights[:-1] / (weights[1:] + weights[:-1])
    noise = 1.4826 * np.median(differences * np.sqrt(pair_weights)) + 1e-12
    while True:
        segments, firsts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
        mean_times, mean_lags = (
            np.bincount(segments, weights * v) / np.bincount(segments, weights)
            for v in (times, lags)
        )
        elapsed, changes = times - mean_times[segments], lags - mean_lags[segments]
        slope = (weights * elapsed) @ changes / ((weights * elapsed) @ elapsed + 1e-12)
        residuals = changes - slope * elapsed
        for start, stop in itertools.pairwise([*firsts, times.size]):
            split = _find_split(residuals[start:stop], weights[start:stop], tolerance, noise)
            is_first[start + split] = True
        if is_first.sum() == firsts.size:
            break
    slope_z = abs(slope) * np.sqrt((weights * elapsed) @ elapsed) / noise
    if abs(slope) * 2 * np.abs(elapsed).max() < tolerance or slope_z < _MIN_SLOPE_Z:
        slope = 0.0
    return firsts, mean_lags - slope * mean_times, float(slope)

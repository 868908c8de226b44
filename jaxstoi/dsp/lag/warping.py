"""A lag that varies along a recording, and reading a signal so that the lag is undone."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Returns the samples from one index to another as floats, with zeros outside the signal.
SampleReader = Callable[[int, int], np.ndarray]

_HALF_WIDTH, _DEGREE = 20, 4  # of the interpolation filter, and of its taps as polynomials
_SAMPLES_IN_CACHE = 1024
_HOP_SECONDS = 0.0128  # of STOI, which changes by up to 0.01 if its frames are moved


class LagVariationError(Exception):
    """A lag varies more than a clock or a jitter buffer explains. The message says how."""


class LagMap(NamedTuple):
    """A lag with a constant drift, and with steps. All times are in seconds.

    From `starts[i]` to `stops[i]`, time t of the reference is time `t + lags[i] + drift * t` of
    the degraded signal. The degraded signal lacks what lies between two segments.
    """

    starts: np.ndarray
    stops: np.ndarray
    lags: np.ndarray
    drift: float

    def get_lag(self, seconds: np.ndarray | float) -> np.ndarray:
        """Return the lag at these times of the reference."""
        return self.lags[self.starts[1:].searchsorted(seconds, "right")] + self.drift * seconds

    def get_reference_time(self, seconds: float) -> float:
        """Return the time of the reference that is at `seconds` of the degraded signal."""
        times = (seconds - self.lags) / (1 + self.drift)
        index = np.count_nonzero(times[:-1] > self.stops[:-1])
        return float(max(times[index], self.starts[index]) if index else times[0])

    def crop(self, start: float, stop: float, degraded_seconds: float) -> "LagMap":
        """Return the map from `start`, as its time 0, to `stop`, where it has degraded audio."""
        starts = np.maximum(self.starts, -self.lags / (1 + self.drift)).clip(start)
        stops = np.minimum(self.stops, (degraded_seconds - self.lags) / (1 + self.drift))
        is_kept = starts < (stops := stops.clip(max=stop))
        lags = self.lags[is_kept] + (1 + self.drift) * start
        return LagMap(starts[is_kept] - start, stops[is_kept] - start, lags, self.drift)

    def close_gaps(self, rate: int) -> tuple["LagMap", "LagMap"]:
        """Return maps into the reference, at `rate`, and the degraded signal, without the gaps.

        Each gap is widened to a multiple of `_HOP_SECONDS`, so that no later frame is moved by it.
        """
        gaps = self.starts - np.append(0, self.stops[:-1])
        hop_counts = np.cumsum(np.ceil((gaps - 0.5 / rate) / _HOP_SECONDS))
        gaps = np.round(hop_counts * _HOP_SECONDS * rate) / rate
        stops = np.round(self.stops * rate) / rate - gaps
        reference = LagMap(np.append(0, stops[:-1])[: stops.size], stops, gaps, 0.0)
        return reference, reference._replace(
            lags=self.lags + (1 + self.drift) * gaps, drift=self.drift
        )


@functools.cache
def _design_farrow_filters() -> np.ndarray:
    """Return filters whose outputs are the coefficients of a polynomial in the fractional delay."""
    fractions = np.linspace(-0.5, 0.5, 33)
    offsets = np.arange(-_HALF_WIDTH, _HALF_WIDTH + 1) - fractions[:, None]
    window = np.i0(7 * np.sqrt(1 - (offsets / (_HALF_WIDTH + 1)) ** 2)) / np.i0(7)
    return np.polyfit(fractions, np.sinc(offsets) * window, _DEGREE).astype(np.float32)


def _interpolate_samples(read: SampleReader, positions: np.ndarray) -> np.ndarray:
    """Return the band-limited signal at the ascending, fractional indices `positions`."""
    nearest = np.rint(positions).astype(int)
    samples = read(nearest[0] - _HALF_WIDTH, nearest[-1] + _HALF_WIDTH + 1)
    windows = np.lib.stride_tricks.sliding_window_view(samples, 2 * _HALF_WIDTH + 1)
    parts = np.array_split(nearest - nearest[0], -(-nearest.size // _SAMPLES_IN_CACHE))
    coefficients = np.hstack([_design_farrow_filters() @ windows[part].T for part in parts])
    return np.polyval(coefficients, (positions - nearest).astype(np.float32))


def read_warped(
    read: SampleReader, rate: int, lag_map: LagMap, start: int, stop: int
) -> np.ndarray:
    """Return the samples that `lag_map` puts from `start` to `stop`, with zeros in its gaps.

    Without drift, each segment is shifted by whole samples, so its values are unchanged.
    """
    result = np.zeros(stop - start, np.float32)
    starts, stops = (np.rint(times * rate).clip(start, stop).astype(int) for times in lag_map[:2])
    for index in np.flatnonzero(starts < stops):
        first, last, lag = starts[index], stops[index], lag_map.lags[index] * rate
        if lag_map.drift:
            samples = _interpolate_samples(read, np.arange(first, last) * (1 + lag_map.drift) + lag)
        else:
            samples = read(first + round(lag), last + round(lag))
        result[first - start : last - start] = samples
    return result

"""The lag between band envelopes, which survive vocoders and resynthesis but not much noise.

A room delays envelopes too. So the lag is fitted together with a decay, and a pair is late only if
no room explains its envelopes at lag 0.
"""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import fft, ndimage

from jaxstoi.dsp.lag.peaks import interpolate_peak

HOP_SECONDS = 0.004
_EDGES_HZ = np.geomspace(400, 7800, 17) - 300
# The models of the degraded envelopes, as made from the reference's. Powers have a mean of 1.
_SMOOTHING_FRAMES = (0.75, 1.3)  # standard deviations, for a vocoder or a spectral mask
_ROOMS = ((0.015, 0.4), (0.015, 0.8), (0.04, 0.3), (0.04, 0.75), (0.1, 0.6), (0.1, 0.93))
_NOISE_FLOORS = np.array([0.003, 0.1, 2.0], np.float32)  # each band takes the one that fits best
_DRY_COUNT = 1 + len(_SMOOTHING_FRAMES)
_REACH_FRAMES, _SUBDIVISIONS = 12, 8
# The lags in seconds that a model may have when the first arrival is at 0. Early reflections that
# are stronger than the direct sound make a room later than any model of it.
_DRY_RANGE, _ROOM_RANGE = (-0.0005, 0.0005), (-0.003, 0.0055)
_MAX_HALL_SECONDS = 0.016  # the end of that range if a room fits best
_MIN_LOSS, _MIN_LOSS_PER_ROOT = 45.0, 0.25  # of log-likelihood, by which a lag is rejected


def get_hop(rate: int) -> int:
    """Return the number of samples from one frame to the next."""
    return round(HOP_SECONDS * rate)


def compute_band_powers(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return powers of shape (bands, frames), with a mean of 1 in each band that is not silent."""
    size = 4 * get_hop(rate)
    frames = np.lib.stride_tricks.sliding_window_view(samples, size)[:: size // 4]
    edges = np.unique((_EDGES_HZ.clip(max=0.47 * rate) * size / rate).round()).astype(int)
    spectra = fft.rfft(frames * np.hanning(size).astype(np.float32))[:, : edges[-1]]
    powers = np.add.reduceat((spectra.real**2 + spectra.imag**2).T, edges[:-1])
    means = powers.mean(1, keepdims=True)
    return np.ascontiguousarray(powers / (means + 1e-7 * means.max() + 1e-30))


def _standardize_rows(features: np.ndarray) -> np.ndarray:
    features -= features.mean(-1, keepdims=True)
    return features / (np.linalg.norm(features, axis=-1, keepdims=True) + 1e-20)


def compute_slopes(powers: np.ndarray) -> np.ndarray:
    """Return the rate of change of log `powers`, with mean 0 and norm 1 in each band."""
    slopes = ndimage.gaussian_filter1d(np.log(powers + 0.1), 1.5, order=1)
    # One loud onset must not decide, and nor must a rhythm that all bands share by chance.
    variances = ndimage.uniform_filter1d(slopes**2, 50) + 0.3 * np.mean(slopes**2, 1, keepdims=True)
    slopes = _standardize_rows(slopes / np.sqrt(variances + 1e-12))
    return _standardize_rows(slopes - 0.6 * slopes.mean(0))


def find_slope_lag(x: np.ndarray, y: np.ndarray, lags: range) -> tuple[float, float]:
    """Return the one of `lags`, in frames, at which the slopes of two band powers agree best.

    The second result is the height of that peak. Unrelated signals give about 2, and rarely 4.
    """
    size = fft.next_fast_len(max(x.shape[1] + lags.stop, y.shape[1] - lags.start) + 1, real=True)
    x_spectra, y_spectra = (fft.rfft(compute_slopes(powers), size) for powers in (x, y))
    circular = fft.irfft((x_spectra.conj() * y_spectra).mean(0), size)
    lag = lags[circular[np.arange(lags.start, lags.stop)].argmax()]
    offset = interpolate_peak(*circular[[lag - 1, lag, lag + 1]])
    return lag + float(offset), circular[lag] * max(x.shape[1], y.shape[1]) ** 0.5


def _compute_changes(powers: np.ndarray) -> np.ndarray:
    """Return log `powers` with a high-pass filter that roughly whitens the error of a model."""
    levels = np.log(powers)
    weights = np.convolve([0.15, 0.5, 0.8, 0.5, 0.15], [1, -0.9]).astype(np.float32)
    return _standardize_rows(ndimage.convolve1d(levels, weights))


class EnvelopeFit:
    """The likelihood of lags near some `centers`, in frames, for the band powers `x` and `y`."""

    def __init__(
        self, x: np.ndarray, y: np.ndarray, centers: Sequence[int], hop_seconds: float
    ) -> None:
        from scipy import signal  # it takes 0.5 s to import, and few pairs need it

        models = [x, *(ndimage.gaussian_filter1d(x, width) for width in _SMOOTHING_FRAMES)]
        for decay_seconds, share in _ROOMS:
            pole = np.exp(-hop_seconds / decay_seconds)
            tail = signal.lfilter([(1 - pole) / 2] * 2, [1, -pole], models[1]).astype(np.float32)
            models.append((1 - share) * models[1] + share * tail)
        # Shape (bands, noise floors x models, frames).
        expected = np.stack(models, 1)[:, None] + _NOISE_FLOORS[:, None, None]
        expected = _compute_changes(expected).reshape(len(x), -1, x.shape[1])
        actual, curves, lags = _compute_changes(y + 0.03), [], []
        steps = np.arange(-_REACH_FRAMES, _REACH_FRAMES + 1)
        for center in centers:
            indices = np.arange(x.shape[1]) + (center + steps[:, None])
            shifted = np.where(
                (indices >= 0) & (indices < y.shape[1]), actual.take(indices, 1, mode="clip"), 0
            )
            correlations = expected @ shifted.swapaxes(1, 2) @ _get_interpolation_matrix()
            best = correlations.reshape(len(x), len(_NOISE_FLOORS), len(models), -1).max(1)
            curves.append(-x.shape[1] / 2 * np.log1p(-(best.clip(0, 0.99) ** 2)).sum(0))
            lags.append((center + np.linspace(steps[0], steps[-1], best.shape[-1])) * hop_seconds)
        self._likelihoods, self._lags = np.hstack(curves), np.hstack(lags)
        self._is_room = self._likelihoods.max(1).argmax() >= _DRY_COUNT
        self.best_lag_seconds = float(self._lags[self._likelihoods.max(0).argmax()])

    def allows_lag(self, seconds: float) -> bool:
        """Return whether a first arrival at `seconds` fits nearly as well as the best lag."""
        if self._is_room and 0 <= self.best_lag_seconds - seconds <= _MAX_HALL_SECONDS:
            return True
        best, likelihood = self._likelihoods.max(), 0.0
        groups = np.split(self._likelihoods, [_DRY_COUNT])
        for curves, (start, stop) in zip(groups, (_DRY_RANGE, _ROOM_RANGE), strict=True):
            offsets = (self._lags - seconds).round(6)
            likelihood = curves[:, (start <= offsets) & (offsets <= stop)].max(initial=likelihood)
        return best - likelihood < _MIN_LOSS + _MIN_LOSS_PER_ROOT * np.sqrt(best)


@functools.cache
def _get_interpolation_matrix() -> np.ndarray:
    """Return the matrix that takes a correlation to `_SUBDIVISIONS` times as many lags."""
    from scipy import interpolate

    count = 2 * _REACH_FRAMES + 1
    spline = interpolate.CubicSpline(np.arange(count), np.eye(count), axis=1)
    return spline(np.linspace(0, count - 1, (count - 1) * _SUBDIVISIONS + 1)).astype(np.float32)

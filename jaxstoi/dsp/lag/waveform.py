"""The lag between two waveforms: exact even at -20 dB, but only if the phase is preserved."""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from jaxstoi.dsp.lag.peaks import measure_asymmetry

MIN_Z = 6.5  # by how many standard deviations of chance a peak must stand out
_BAND_HZ = (100, 4000)
_TAIL_MS = 30  # of the response that must be symmetric for a pure delay
_MAX_ASYMMETRY = 0.07  # measured rooms have 0.15 or more


class Arrival(NamedTuple):
    """The first arrival in the impulse response between two signals."""

    lag: float  # in samples; fractional for a pure delay
    z: float  # its height, in standard deviations of what comes just before it
    is_pure_delay: bool  # whether the response clearly has no phase of a filter or a room
    width: float  # of the peak, in samples; it is the inverse of twice the bandwidth


def _estimate_impulse_response(x: np.ndarray, y: np.ndarray, rate: int, lags: range) -> np.ndarray:
    """Return the response from `x` to `y` at `lags`, with more weight where noise is weak."""
    size = fft.next_fast_len(max(x.size + lags.stop, y.size - lags.start), real=True)
    low = _BAND_HZ[0] * size // rate
    width = fft.prev_fast_len(min(_BAND_HZ[1] * size // rate, size // 2) - low)
    xs, ys = (fft.rfft(signal, size)[low : low + width] for signal in (x, y))
    powers = np.abs([xs, ys]) ** 2
    smooth = ndimage.uniform_filter1d(powers, low)
    x_level, y_level = np.maximum(smooth, 1e-7 * smooth.max(1, keepdims=True))
    # A click in y would add a copy of x to the response, so whiten y and limit it.
    white = fft.ifft(ys / np.sqrt(y_level), norm="ortho")
    ys = fft.fft(white / np.maximum(np.abs(white), 1.5))
    # Dividing by x's own power removes the echoes that its pitch would cause.
    transfer = xs.conj() * ys * np.sqrt(x_level) / (powers[0] + 0.3 * x_level)
    transfer *= np.sqrt(np.hanning(width), dtype=np.float32)
    return np.roll(fft.irfft(np.pad(transfer, (low, 0)), size), -lags.start)[: len(lags)]


def find_arrival(x: np.ndarray, y: np.ndarray, rate: int, lags: range) -> Arrival:
    """Return the first arrival of `x` in `y`, among the `lags` in samples at `rate`."""
    signed = _estimate_impulse_response(x, y, rate, lags)
    response = np.abs(signed)
    millisecond, peak = rate // 1000, int(response.argmax())
    # In a room the direct sound may be weaker than a later reflection.
    nearby = response[max(peak - rate, 0) : peak + rate : 7]
    noise_level = 1.4826 * np.median(nearby) + 1e-20
    start = max(0, peak - 100 * millisecond)
    threshold = min(response[peak], max(0.2 * response[peak], MIN_Z * noise_level))
    onset = start + int(np.argmax(response[start:] >= threshold))

    def get_excerpt(index: int, start_ms: int, stop_ms: int) -> np.ndarray:
        offsets = np.arange(start_ms * millisecond, stop_ms * millisecond + 1)
        return signed.take(index + offsets, mode="clip")

    def compute_height(index: int) -> float:
        """Compare with what comes just before, since resynthesis gives a cluster of peaks."""
        before = get_excerpt(index, -12, -1)
        return response[index] / max(np.sqrt(np.mean(before**2)), noise_level)

    # The threshold may have been crossed by ringing ahead of the arrival.
    peak_indices = [onset + int(response[onset : onset + n * millisecond].argmax()) for n in (1, 3)]
    arrival = max(peak_indices, key=compute_height)
    noise_before = np.sqrt(np.mean(get_excerpt(arrival, -_TAIL_MS, -2) ** 2))
    excerpt = get_excerpt(arrival, -_TAIL_MS, _TAIL_MS)
    offset, asymmetry, error = measure_asymmetry(excerpt, noise_before)
    is_pure_delay = asymmetry + 3 * error < _MAX_ASYMMETRY
    width = np.sum(get_excerpt(arrival, -1, 1) ** 2) / (signed[arrival] ** 2 + 1e-30)
    lag = lags[arrival] + (offset if is_pure_delay else 0.0)
    return Arrival(lag, compute_height(arrival), is_pure_delay, width)

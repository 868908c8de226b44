"""A quick test that a pair is on time, from a few frames. Most pairs need no other search."""

import functools

import numpy as np

from jaxstoi.dsp.lag.peaks import MAX_FILTER_DELAY_SECONDS, measure_asymmetry

FRAME_SECONDS = 0.02
_CANDIDATES_PER_FRAME = 4
_MAX_BINS = 160  # up to 8 kHz
_FLOOR = 1e-5
_MIN_Z, _MAX_CHANCE_Z = 7.0, 4.2  # the correlation of unrelated signals peaks at about 3.5
_EARLY_RATIO, _PROBE_EARLY_RATIO = 0.5, 0.2  # of an earlier peak to the highest, for it to count
_MIN_PARTIAL_Z = 5.0
_PART_COUNT, _MIN_PART_Z = 4, 2.0
_MIN_PART_RATIO = 0.1  # to the whole peak; equal parts have 0.5
_MIN_EXPECTED_Z = 3.0
_MIN_ASYMMETRY = 0.08
# Of the test whose bins are weighted by the reference.
_FULL_WEIGHT_RATIO = 0.1  # of the largest magnitude in a quarter
_MIN_WEIGHTED_BIN = 2  # lower bins hold offset and hum, which correlate at any lag
_MIN_WEIGHTED_Z = 4.0
_MAX_PEAK_EXCESS_Z = 1.5  # over the height at lag 0; noise moves the wide peak of a vowel


@functools.lru_cache(1024)
def _get_candidates(frame_total: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spread frame indices in `count` rows, and each row's flat offset."""
    per_row = min(frame_total // count, _CANDIDATES_PER_FRAME)
    indices = np.arange(1, 2 * count * per_row, 2) * frame_total // (2 * count * per_row)
    return indices.reshape(count, per_row), np.arange(count) * per_row


def _split_frames(x: np.ndarray, y: np.ndarray, x_rate: int, y_rate: int) -> np.ndarray:
    """Return the frames of `x` that `y` covers too, as a view of shape (frames, samples)."""
    size = round(FRAME_SECONDS * x_rate)
    total = min(x.size, y.size * x_rate // y_rate) // size - (x_rate != y_rate)
    return x[: total * size].reshape(total, size)


def _take_frames(
    frames: np.ndarray, y: np.ndarray, x_rate: int, y_rate: int, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `frames` at `indices`, and the simultaneous frames of `y`."""
    if x_rate == y_rate:
        return frames[indices], y[: frames.size].reshape(frames.shape)[indices]
    starts = np.rint(indices * (frames.shape[1] * y_rate / x_rate)).astype(int)
    return frames[indices], y[starts[:, None] + np.arange(round(FRAME_SECONDS * y_rate))]


def select_frames(
    x: np.ndarray, y: np.ndarray, x_rate: int, y_rate: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` simultaneous frames of `x` and `y`, each where `x` is loud in its part.

    `count` is a multiple of 4. So is the number that is returned if the signals have fewer frames.
    """
    frames = _split_frames(x, y, x_rate, y_rate)
    total, head_size = len(frames), frames.shape[1] // 10
    candidates, row_starts = _get_candidates(total, min(count, total - total % _PART_COUNT))
    # A frame's level is estimated from its first tenth, to read less memory.
    peaks = np.abs(frames[candidates, :head_size]).reshape(len(candidates), -1).argmax(1)
    return _take_frames(frames, y, x_rate, y_rate, candidates.take(row_starts + peaks // head_size))


def select_loudest_frames(
    x: np.ndarray, y: np.ndarray, x_rate: int, y_rate: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `select_frames`, but return the `count // 4` loudest frames in each quarter of `x`."""
    frames = _split_frames(x, y, x_rate, y_rate)
    part_size = len(frames) // _PART_COUNT
    samples = frames[: _PART_COUNT * part_size, ::4].astype(np.float32)
    order = np.vecdot(samples, samples).reshape(_PART_COUNT, part_size).argsort(1)
    indices = order[:, -count // _PART_COUNT :] + part_size * np.arange(_PART_COUNT)[:, None]
    return _take_frames(frames, y, x_rate, y_rate, indices.ravel())


@functools.cache
def _get_window(size: int) -> np.ndarray:
    return np.hanning(size + 1)[:-1].astype(np.float32)


def _compute_phases(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the whitened cross-spectra of the frames `x` and `y`, and the spectra of `x`.

    The frames last equally long. Shape (items, frames, size) gives (items, 4, frames / 4, bins).
    """
    bin_count = min(min(x.shape[-1], y.shape[-1]) // 2, _MAX_BINS)
    # With the default `norm`, NumPy computes a float32 transform in float64.
    x, y = (
        np.fft.rfft(np.multiply(s, _get_window(s.shape[-1]), dtype=np.float32), norm="forward")
        for s in (x, y)
    )
    x, y = (s.reshape(len(s), _PART_COUNT, -1, s.shape[-1])[..., :bin_count] for s in (x, y))
    products = x.conj() * y
    magnitudes = np.abs(products)
    # Bins far below the loudest hold only the window's leakage, which correlates at lag 0.
    magnitudes += _FLOOR * magnitudes.max(-1, keepdims=True) + 1e-30
    return products * (1 / magnitudes), x


@functools.cache
def _get_delay_phases(size: int, bin_count: int) -> np.ndarray:
    """Return the rows of the inverse transform with `norm="ortho"`, one for each lag."""
    phases = np.exp(2j * np.pi * np.outer(np.arange(size), np.arange(bin_count)) / size)
    return (2 / size**0.5 * phases).astype(np.complex64)


def _correlate_frames(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's correlation, and the whitened cross-spectrum of each of its quarters."""
    (phases, _), size = _compute_phases(x, y), min(x.shape[-1], y.shape[-1])
    # With this scale, the correlation of unrelated signals has a standard deviation of about 1.
    spectra = phases.sum(2) * (size / (2 * phases[0, 0].size)) ** 0.5
    return np.fft.irfft(spectra.sum(1) / _PART_COUNT**0.5, size, norm="ortho"), spectra


def _is_peak_constant(x: np.ndarray, heights: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Return whether the peak of each item's `heights` holds in each quarter with speech."""
    delay_phases = _get_delay_phases(heights.shape[1], spectra.shape[2])[heights.argmax(1), :, None]
    part_heights = np.abs((spectra @ delay_phases)[..., 0].real)
    # In noise a part's height follows its level, so a weak part need not show the lag.
    levels = np.abs(x[..., ::4], dtype=np.float32).reshape(len(x), _PART_COUNT, -1).max(2)
    expected_heights = levels * (heights.max(1) / levels.max(1))[:, None]
    is_matched = part_heights > np.maximum(_MIN_PART_Z, _MIN_PART_RATIO * expected_heights)
    return np.asarray((is_matched | (expected_heights < _MIN_EXPECTED_Z)).all(1))


def has_partial_match(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether the frames `x` and `y` clearly correlate at a lag that some quarter lacks."""
    correlations, spectra = _correlate_frames(x[None], y[None])
    heights = np.abs(correlations)
    return bool(heights.max() > _MIN_PARTIAL_Z and not _is_peak_constant(x[None], heights, spectra))


def _count_filter_samples(frame_size: int) -> int:
    """Return the largest delay of a filter, in samples of a frame of `frame_size`."""
    return round(frame_size * MAX_FILTER_DELAY_SECONDS / FRAME_SECONDS)


def _has_early_peak(heights: np.ndarray, min_ratio: float) -> np.ndarray:
    """Return which items peak before lag 0: above chance, and at `min_ratio` of the highest."""
    size = heights.shape[1]
    early_peaks = heights[:, size // 2 : -_count_filter_samples(size)].max(1)
    return np.asarray(early_peaks >= np.maximum(_MAX_CHANCE_Z, min_ratio * heights.max(1)))


def _has_peak_on_time(correlations: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Return which items clearly peak at lag 0, or at a small lag that is clearly a filter's."""
    radius, lags = _count_filter_samples(heights.shape[1]), heights.argmax(1)
    is_on_time = np.asarray(heights.max(1) > _MIN_Z)
    for index in (is_on_time * lags).nonzero()[0]:
        is_on_time[index] = False
        if (lag := lags[index]) <= radius:
            response = correlations[index].take(np.arange(-radius, radius + 1) + lag, mode="wrap")
            _, asymmetry, error = measure_asymmetry(response, 1.0)
            is_on_time[index] = asymmetry - 3 * error > _MIN_ASYMMETRY
    return is_on_time


def confirm_on_time(x: np.ndarray, y: np.ndarray, may_vary: np.ndarray) -> np.ndarray:
    """Return which items are clearly on time, from frames of shape (items, frames, samples).

    Such an item peaks at lag 0 or at a filter's delay, and not as the echo of an earlier arrival.
    If its lag `may_vary`, each quarter of it that has speech correlates at that lag too.
    """
    correlations, spectra = _correlate_frames(x, y)
    heights = np.abs(correlations)
    is_on_time = _has_peak_on_time(correlations, heights) & ~_has_early_peak(heights, _EARLY_RATIO)
    if may_vary.any():
        is_on_time &= _is_peak_constant(x, heights, spectra) | ~may_vary
    return is_on_time


def probe_first_arrival(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which items peak on time, and which have an earlier arrival, even a weak one.

    The frames `x` and `y` are many, since the result stands for the rest of their pair too.
    """
    correlations, _ = _correlate_frames(x, y)
    heights = np.abs(correlations)
    return _has_peak_on_time(correlations, heights), _has_early_peak(heights, _PROBE_EARLY_RATIO)


def confirm_zero_lag(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return which items correlate best at lag 0 in each quarter that is loud enough to show it.

    The frames `x` and `y` are from `select_loudest_frames`. Bins are weighted by the magnitude of
    `x`, so this passes in much stronger noise than `confirm_on_time`. It cannot tell an echo from
    the first arrival, so `probe_first_arrival` must have confirmed a part of the same pair.
    """
    (phases, spectra), size = _compute_phases(x, y), min(x.shape[-1], y.shape[-1])
    magnitudes = np.abs(spectra)
    magnitudes[..., :_MIN_WEIGHTED_BIN] = 0
    levels = magnitudes.max((2, 3)) + 1e-30
    weights = np.minimum(magnitudes / (_FULL_WEIGHT_RATIO * levels[..., None, None]), 1)
    scales = (size / (2 * np.square(weights).sum((2, 3)) + 1e-30)) ** 0.5
    heights = np.abs(np.fft.irfft((phases * weights).sum(2), size, norm="ortho"))
    zero_heights, peaks = heights[..., 0] * scales, heights.max(2) * scales
    is_matched = zero_heights > np.maximum(_MIN_WEIGHTED_Z, peaks - _MAX_PEAK_EXCESS_Z)
    expected_heights = levels * ((zero_heights * is_matched).max(1) / levels.max(1))[:, None]
    return is_matched.any(1) & (is_matched | (expected_heights < _MIN_WEIGHTED_Z)).all(1)

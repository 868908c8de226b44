"""Following the lag along a recording, in bounded memory.

Envelopes give a first map, which drift does not disturb. If the waveform is preserved, what is left
of the lag is then followed to a fraction of a sample.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy import fft, ndimage

from jaxstoi.dsp.lag import envelopes
from jaxstoi.dsp.lag.paths import LagPath, find_best_path, fit_segments
from jaxstoi.dsp.lag.warping import LagMap, LagVariationError, SampleReader, read_warped

_BLOCK_FRAMES = 64  # about 0.25 s
_CHUNK_BLOCKS, _LOOKAHEAD_BLOCKS = 128, 12
_NEAR_SECONDS = 0.7  # larger steps are searched only where no lag within this matches
_MIN_TRACKED_Z = 1.0  # the mean over `_LOOKAHEAD_BLOCKS`, below which a lag does not match
_WAVEFORM_RADIUS_SECONDS = 0.25  # about the first map, which may lack a short segment
_RESPONSE_SECONDS, _WAVEFORM_NEIGHBORHOOD_SECONDS = 0.03, 0.01
_DRIFT_OFFSETS = 1e-4 * np.arange(-7, 8)  # the error of the envelopes' drift, in a room
_MAX_DRIFT_ERROR = 6e-5  # with more, the waveforms are compared again
_BAND_HZ = (100, 4000)
_MIN_CLEAR_Z, _MIN_WAVEFORM_SHARE = 4.0, 0.15  # of a block, and of the blocks that reach it
_ENVELOPE_TOLERANCE_SECONDS, _WAVEFORM_TOLERANCE_SAMPLES = 0.002, 0.6
_MIN_WAVEFORM_SPREAD_SECONDS = 0.0002  # a filter or a mask varies its delay by less
_MIN_DRIFT_SECONDS, _MIN_DEVIATION_SECONDS, _MIN_SPREAD_SECONDS = 0.005, 0.0025, 0.015
_MAX_STEP_SEARCH_SECONDS = 8.0  # either way
# Beyond these limits the tempo has changed, which a score must not hide. An event is a step, or a
# block whose lag the map misses.
_MAX_DRIFT, _MAX_EVENTS, _STEP_SPAN_SECONDS = 0.002, 5, 4.0
_MIN_STEP_SECONDS, _MAX_ERROR_SECONDS = 0.001, 0.005


def _make_line(lag: float, drift: float) -> LagMap:
    return LagMap(np.array([-np.inf]), np.array([np.inf]), np.array([lag]), drift)


def _make_tukey_window(size: int) -> np.ndarray:
    """Return a window that tapers over a tenth at each end. `scipy.signal` is slow to import."""
    distances = 1 - np.abs(np.linspace(-1, 1, size, dtype=np.float32))
    return np.sin(np.pi / 2 * np.minimum(5 * distances, 1)) ** 2


def _convert_to_z_scores(correlations: np.ndarray, width: int) -> None:
    """Divide each row by its standard deviation, or by that of `width` neighbours if it is larger.

    It is larger beside a silence, and in the wide cluster of peaks that resynthesised speech gives.
    """
    levels = np.abs(correlations)
    nearby = ndimage.uniform_filter1d(levels, width)
    correlations /= 1.25 * np.maximum(nearby, levels.mean(1, keepdims=True)) + 1e-20


class _Tracker:
    """Follows the lag of the signal `read_degraded` along `size` samples of `read_reference`."""

    def __init__(
        self, read_reference: SampleReader, read_degraded: SampleReader, rate: int, size: int
    ) -> None:
        self._read_reference, self._read_degraded, self._rate = read_reference, read_degraded, rate
        self._hop = envelopes.get_hop(rate)
        self._block_size = _BLOCK_FRAMES * self._hop
        self._block_count = size // self._block_size
        self._times = (np.arange(self._block_count) + 0.5) * self._block_size / rate
        self._matched_filter = np.zeros(0)

    def _compute_slopes(self, read: SampleReader, start: int, stop: int) -> np.ndarray:
        """Return the slopes of the frames from `start` to `stop`."""
        samples = read((start - 2) * self._hop, (stop + 1) * self._hop)
        samples = samples / (np.abs(samples).max() or 1)
        return envelopes.compute_slopes(envelopes.compute_band_powers(samples, self._rate))

    def _join_paths(self, find_path: Callable[[int, int, int], LagPath], state: int) -> LagPath:
        """Join `find_path(first block, last block, state)` of all chunks, from this `state` on."""
        parts = []
        for start in range(0, self._block_count, _CHUNK_BLOCKS):
            stop = min(start + _CHUNK_BLOCKS + _LOOKAHEAD_BLOCKS, self._block_count)
            parts.append(LagPath(*(v[:_CHUNK_BLOCKS] for v in find_path(start, stop, state))))
            state = int(parts[-1].states[-1])
        return LagPath(*map(np.concatenate, zip(*parts, strict=True)))

    def _find_envelope_path(self, max_step: float, start: int, stop: int, lag: int) -> LagPath:
        first, last = start * _BLOCK_FRAMES, stop * _BLOCK_FRAMES
        x = self._compute_slopes(self._read_reference, first, last)
        for radius_seconds in (_NEAR_SECONDS, max_step):
            radius = round(radius_seconds / envelopes.HOP_SECONDS)
            y = self._compute_slopes(self._read_degraded, first + lag - radius, last + lag + radius)
            size = fft.next_fast_len(width := _BLOCK_FRAMES + 2 * radius, real=True)
            windows = np.lib.stride_tricks.sliding_window_view(y, width, 1)[:, ::_BLOCK_FRAMES]
            products = sum(
                fft.rfft(x_band.reshape(-1, _BLOCK_FRAMES), size).conj() * fft.rfft(y_band, size)
                for x_band, y_band in zip(x, windows, strict=True)
            )
            correlations = fft.irfft(products, size)[:, : 2 * radius + 1]
            _convert_to_z_scores(correlations, 2 * _BLOCK_FRAMES)
            path = find_best_path(correlations, np.full(stop - start, lag), lag)
            if ndimage.uniform_filter1d(path.heights, _LOOKAHEAD_BLOCKS).min() > _MIN_TRACKED_Z:
                break
        return path

    def _find_waveform_path(
        self, centers: np.ndarray, drift: float, start: int, stop: int, lag: int
    ) -> LagPath:
        """Search near the lags `centers`, in samples of the degraded signal without its `drift`."""
        block_size, radius = self._block_size, round(_WAVEFORM_RADIUS_SECONDS * self._rate)
        x = self._read_reference(start * block_size, stop * block_size).reshape(-1, block_size)
        starts = np.arange(start, stop) * block_size + centers[start:stop] - radius
        width, first = block_size + 2 * radius, starts.min()
        line = _make_line(0.0, drift)
        y = read_warped(self._read_degraded, self._rate, line, first, starts.max() + width)
        y = np.lib.stride_tricks.sliding_window_view(y, width)[starts - first]
        size = fft.next_fast_len(width, real=True)
        low, high = (min(hz * size // self._rate, size // 2) for hz in _BAND_HZ)
        x, y = (
            fft.rfft(blocks * _make_tukey_window(blocks.shape[1]), size)[:, :high]
            for blocks in (x, y)
        )
        phases = x.conj() * y
        magnitudes = np.abs(phases)
        phases *= 1 / (magnitudes + 1e-7 * magnitudes.max(1, keepdims=True) + 1e-30)
        phases[:, :low] = 0
        if not self._matched_filter.any():
            responses = fft.irfft(phases, size)[:, : 2 * radius + 1]
            self._matched_filter = fft.rfft(self._extract_response(responses, size))[:high].conj()
        correlations = fft.irfft(phases * self._matched_filter, size)[:, : 2 * radius + 1]
        _convert_to_z_scores(correlations, round(_WAVEFORM_NEIGHBORHOOD_SECONDS * self._rate))
        return find_best_path(correlations, centers[start:stop], lag)

    def _extract_response(self, responses: np.ndarray, size: int) -> np.ndarray:
        """Return the clearest of the blocks' `responses`, without noise and with its peak at 0.

        All blocks are matched to it, since echoes of similar strength would be taken for steps.
        """
        responses = ndimage.uniform_filter1d(responses, 5, axis=0)
        block, peak = np.unravel_index(np.abs(responses).argmax(), responses.shape)
        offsets = np.arange(-(radius := round(_RESPONSE_SECONDS * self._rate)), radius + 1)
        values, response = (
            responses[block].take(peak + offsets, mode="clip"),
            np.zeros(size, np.float32),
        )
        response[offsets] = np.where(np.abs(values) > 5 * np.median(np.abs(values)), values, 0)
        return response

    def _locate_step(self, start: float, stop: float, lags: np.ndarray, drift: float) -> float:
        """Return the time from `start` to `stop` at which the first of two `lags` ends."""
        frame_seconds, middle = self._hop / self._rate, (start + stop) / 2
        gap = round(max(lags[0] - lags[1], 0) / frame_seconds)
        if abs(lags[0] - lags[1]) < _ENVELOPE_TOLERANCE_SECONDS:
            return middle
        radius = min((stop - start) / 2 + self._times[0] * 2, _MAX_STEP_SEARCH_SECONDS)
        first = round((middle - radius) / frame_seconds) - gap // 2
        last = round((middle + radius) / frame_seconds) + gap // 2 + 1
        x, scores = self._compute_slopes(self._read_reference, first, last), []
        for lag in lags:
            line = _make_line(lag, drift)
            read = functools.partial(read_warped, self._read_degraded, self._rate, line)
            scores.append(np.cumsum(np.sum(x * self._compute_slopes(read, first, last), 0)))
        totals = scores[0][: last - first - gap] - scores[1][gap:]
        return (first + int(totals.argmax()) + 0.5) * frame_seconds

    def _build_map(
        self, lags: np.ndarray, weights: np.ndarray, drift: float, tolerance: float
    ) -> LagMap:
        """Return the map for the blocks' `lags` in seconds, which have about this `drift`."""
        times, lags, weights = (
            values[weights > 0].astype(float) for values in (self._times, lags, weights)
        )
        firsts, offsets, drift = fit_segments(times, lags, weights, drift, tolerance)
        stops = [
            self._locate_step(times[first - 1], times[first], offsets[n : n + 2], drift)
            for n, first in enumerate(firsts[1:])
        ]
        return _join_segments(stops, offsets, drift)

    def _start_waveform_search(self, lag_map: LagMap, drift: float) -> np.ndarray:
        """Return about each block's lag, in samples of the degraded signal without `drift`.

        It is rounded coarsely, so that neighbouring blocks mostly share it and can be averaged.
        """
        self._matched_filter = np.zeros(0)
        offsets = lag_map.get_lag(self._times) - drift * self._times
        step = round(_WAVEFORM_RADIUS_SECONDS * self._rate / 8)
        return step * np.rint(offsets * self._rate / (1 + drift) / step).astype(int)

    def _scan_drift(self, lag_map: LagMap, weights: np.ndarray) -> float:
        """Return the drift near that of `lag_map` at which the waveforms of a few blocks agree."""
        count = min(_LOOKAHEAD_BLOCKS, self._block_count)
        start = int(np.convolve(weights, np.ones(count), "valid").argmax())

        def measure_agreement(drift: float) -> float:
            centers = self._start_waveform_search(lag_map, drift)
            path = self._find_waveform_path(centers, drift, start, start + count, centers[start])
            return path.heights.sum()

        return max(lag_map.drift + _DRIFT_OFFSETS, key=measure_agreement)

    def _refine_map(self, lag_map: LagMap, drift: float, min_block_count: float) -> LagMap | None:
        """Return the map of the waveforms, unless under `min_block_count` blocks show it."""
        centers, rate = self._start_waveform_search(lag_map, drift), self._rate
        find_path = functools.partial(self._find_waveform_path, centers, drift)
        path = self._join_paths(find_path, round(float(lag_map.get_lag(0.0)) * rate))
        is_clear = path.find_reliable_blocks() & (path.heights > _MIN_CLEAR_Z)
        if is_clear.sum() <= min_block_count:
            return None
        lags = path.lags * (1 + drift) / rate + drift * self._times
        tolerance = _WAVEFORM_TOLERANCE_SAMPLES / rate
        return self._build_map(lags, is_clear * path.heights**2, drift, tolerance)

    def track(
        self, initial_lag: float | None, max_step: float, needs_waveform: bool
    ) -> LagMap | None:
        state = round((initial_lag or 0) * self._rate / self._hop)
        path = self._join_paths(functools.partial(self._find_envelope_path, max_step), state)
        weights = path.find_reliable_blocks() * (path.heights > 1) * path.heights**2
        if np.count_nonzero(weights) < (self._block_count / 2 if initial_lag is None else 2):
            return None
        lags = path.lags * self._hop / self._rate
        coarse = self._build_map(lags, weights, 0.0, _ENVELOPE_TOLERANCE_SECONDS)
        min_block_count = max(_MIN_WAVEFORM_SHARE * np.count_nonzero(weights), 1)
        is_constant = coarse.lags.size == 1 and not coarse.drift
        drift = 0.0 if is_constant else self._scan_drift(coarse, weights)
        lag_map = self._refine_map(coarse, drift, min_block_count)
        if lag_map and abs(lag_map.drift - drift) > _MAX_DRIFT_ERROR:
            lag_map = self._refine_map(lag_map, lag_map.drift, min_block_count) or lag_map
        if lag_map is None and needs_waveform:
            return None
        is_clear = weights > _MIN_CLEAR_Z**2
        _validate_map(lag_map or coarse, self._times[is_clear], lags[is_clear])
        if lag_map is None:
            return coarse if _is_envelope_variation_clear(coarse, self._times) else None
        spread = np.ptp(lag_map.get_lag(self._times))
        return lag_map if spread > _MIN_WAVEFORM_SPREAD_SECONDS else None


def _is_envelope_variation_clear(lag_map: LagMap, times: np.ndarray) -> bool:
    """Return whether `lag_map` varies more than the envelopes of different talkers explain."""
    lags = lag_map.get_lag(times)
    is_drifting = abs(lag_map.drift) * times[-1] > _MIN_DRIFT_SECONDS
    return bool(
        is_drifting or lags.std() > _MIN_DEVIATION_SECONDS or np.ptp(lags) > _MIN_SPREAD_SECONDS
    )


def _find_dense_spans(times: np.ndarray, positions: np.ndarray, width: float) -> np.ndarray:
    """Return the first and last of `times` of any over `_MAX_EVENTS` `positions` within `width`."""
    firsts = np.flatnonzero(positions[_MAX_EVENTS:] - positions[:-_MAX_EVENTS] < width)
    return np.stack([times[firsts], times[firsts + _MAX_EVENTS]], 1)


def _validate_map(lag_map: LagMap, times: np.ndarray, lags: np.ndarray) -> None:
    """Raise if `lag_map` undoes a change of tempo, or misses clear envelope `lags` at `times`."""
    errors = lags - lag_map.get_lag(times)
    missed = np.flatnonzero(
        np.abs(errors - np.median(errors if errors.size else 0)) > _MAX_ERROR_SECONDS
    )
    step_times = lag_map.stops[:-1][np.abs(np.diff(lag_map.lags)) >= _MIN_STEP_SECONDS]
    spans = [
        *_find_dense_spans(step_times, step_times, _STEP_SPAN_SECONDS),
        *_find_dense_spans(times[missed], missed, 2 * _MAX_EVENTS),
    ]
    if spans:
        raise LagVariationError(
            f"varies too fast from {np.min(spans):.0f} to {np.max(spans):.0f} s"
        )
    if abs(lag_map.drift) > _MAX_DRIFT:
        raise LagVariationError(f"drifts by over {1e6 * _MAX_DRIFT:,.0f} ppm throughout")


def _join_segments(stops: list[float], lags: np.ndarray, drift: float) -> LagMap:
    """Return the map whose segments end at `stops`, and use no degraded sample twice."""
    segments = [[-np.inf, np.inf, lags[0]]]
    for stop, lag in zip(stops, lags[1:], strict=True):
        while stop <= segments[-1][0]:  # the steps on both sides leave nothing of this segment
            segments.pop()
        segments[-1][1] = stop = min(stop, segments[-1][1])
        segments.append([stop + max(segments[-1][2] - lag, 0) / (1 + drift), np.inf, lag])
    starts, ends, offsets = np.array(segments).T
    return LagMap(starts, ends, offsets, drift)


def track_lag(
    read_reference: SampleReader,
    read_degraded: SampleReader,
    rate: int,
    size: int,
    lag: float | None,
    max_step: float,
    needs_waveform: bool,
) -> LagMap | None:
    """Return how the lag varies, or None if there is no good evidence that it does.

    In a room, all lags of the map may be late by a constant.

    Args:
        read_reference: Reads the reference at the sample rate `rate`.
        read_degraded: Reads the degraded signal at the same rate.
        rate: The sample rate in Hz.
        size: The number of samples of the reference.
        lag: The approximate lag near the start, in seconds. If None, most of the pair must match.
        max_step: The largest change of the lag to search for, in seconds.
        needs_waveform: Whether the envelopes alone are too little evidence.

    Raises:
        LagVariationError: If the lag varies too fast to be undone.
    """
    return _Tracker(read_reference, read_degraded, rate, size).track(lag, max_step, needs_waveform)

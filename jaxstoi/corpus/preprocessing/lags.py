"""The lag of one channel of a pair: a quick test that it is on time, then a search and tracking."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxstoi.corpus.preprocessing import blocks
from jaxstoi.corpus.preprocessing.blocks import BLOCK_SECONDS, MIN_SECONDS
from jaxstoi.corpus.preprocessing.shifting import Lag, cut_to_overlap, read_excerpt, warp_audio
from jaxstoi.dsp.lag.warping import LagMap, LagVariationError
from jaxstoi.engine.audio import Audio
from jaxstoi.engine.threads import thread_map

# A lag is followed in a pair of this length, or of the second if only its envelopes match.
_MIN_WAVEFORM_TRACK_SECONDS, _MIN_ENVELOPE_TRACK_SECONDS = 2.0, 2 * BLOCK_SECONDS
_MIN_TEMPO_CHANGE = 0.005
_MAX_SEARCHED_SHARE = 0.1  # of the blocks; if more are unconfirmed, tracking is faster
_SEARCH_SECONDS = 5.05  # either way, beyond what the difference in length explains
_MAX_DIFFERENCE_SECONDS = 30.0
_MAX_ROOM_SECONDS = 0.05
_EXCERPT_SECONDS, _MAX_EXCERPTS = 20.0, 5  # tried until one gives evidence


def _search_excerpt(
    reference: Audio, degraded: Audio, span: tuple[float, float], excess: float, is_strict: bool
) -> float | None:
    """Return the lag in seconds of `span` of `reference`, from 0 to `excess` and some beyond."""
    from jaxstoi.dsp.lag import search  # SciPy is slow to import

    rate = min(reference.sample_rate, degraded.sample_rate)
    earliest, latest = min(excess, 0) - _SEARCH_SECONDS, max(excess, 0) + _SEARCH_SECONDS
    # Both excerpts start on whole seconds, where samples at any two rates coincide.
    start, degraded_start = (max(math.floor(span[0] + lag), 0) * rate for lag in (0, earliest))
    x = read_excerpt(reference, rate, start, round(min(span[1], reference.seconds) * rate))
    degraded_stop = max(round(min(span[1] + latest, degraded.seconds) * rate), degraded_start)
    y = read_excerpt(degraded, rate, degraded_start, degraded_stop)
    zero_lag = start - degraded_start
    lags = range(zero_lag + round(earliest * rate), zero_lag + round(latest * rate))
    lag = search.find_lag(x, y, rate, lags, zero_lag, is_strict)
    return None if lag is None else lag / rate


def find_constant_lag(reference: Audio, degraded: Audio, is_strict: bool = False) -> float | None:
    """Return the lag in seconds of the first excerpt that gives good evidence, or None.

    If `is_strict`, the lag needs stronger evidence, and must be longer than a filter's delay.
    """
    limit = _MAX_DIFFERENCE_SECONDS
    excess = min(max(degraded.seconds - reference.seconds, -limit), limit)
    count = min(_MAX_EXCERPTS, int(reference.seconds / _EXCERPT_SECONDS) + 1)
    for start in np.linspace(0, max(reference.seconds - _EXCERPT_SECONDS, 0), count):
        span = start, start + _EXCERPT_SECONDS
        if (lag := _search_excerpt(reference, degraded, span, excess, is_strict)) is not None:
            return lag
    return None


def round_lag(lag: float, reference: Audio, degraded: Audio) -> float:
    """Return `lag` in whole samples of the faster signal, or 0 if under half of the slower."""
    slower_rate, faster_rate = sorted((reference.sample_rate, degraded.sample_rate))
    return round(lag * faster_rate) / faster_rate if abs(lag) * slower_rate > 0.5 else 0.0


def _has_lag_in_blocks(reference: Audio, degraded: Audio, starts: Sequence[float]) -> bool:
    """Return whether a search finds a lag in any second of the blocks that begin at `starts`."""

    def find_lag_at(start: int) -> float:
        lag = _search_excerpt(reference, degraded, (start, start + 1), 0.0, is_strict=True)
        return round_lag(lag or 0.0, reference, degraded)

    offsets = range(math.ceil(BLOCK_SECONDS) + 1)
    return any(thread_map(find_lag_at, {math.floor(t) + n for t in starts for n in offsets}))


def find_on_time_pairs(
    pairs: Sequence[tuple[Audio, Audio]], is_strict: bool = True, is_sampled: bool = True
) -> np.ndarray:
    """Return which of the equally long `pairs` are on time all along.

    Nearly all blocks of such a pair are clearly on time, and a search finds no lag in the others.

    Args:
        pairs: One channel of each reference and its degraded signal.
        is_strict: Whether these are whole recordings. A short one is then taken to have one lag,
            since a step would have changed its duration.
        is_sampled: Whether a pair that is not in memory is tested only in some blocks.
    """
    is_on_time = np.array([reference.seconds >= MIN_SECONDS for reference, _ in pairs], bool)
    unconfirmed: dict[int, list[float]] = {}  # by pair, the blocks' start times
    with np.errstate(all="ignore"):
        for block in blocks.find_unconfirmed_blocks(pairs, is_strict, is_sampled):
            (starts := unconfirmed.setdefault(index := block.pair_index, [])).append(block.start)
            if len(starts) > _MAX_SEARCHED_SHARE * blocks.count_blocks(*pairs[index], is_sampled):
                is_on_time[index] = False
                if not is_on_time.any():
                    break
    for index, starts in unconfirmed.items():
        is_on_time[index] = is_on_time[index] and not _has_lag_in_blocks(*pairs[index], starts)
    return is_on_time


def _is_lag_constant(reference: Audio, degraded: Audio, lag: float, is_sampled: bool) -> bool:
    """Return whether the pair has this `lag` all along, or overlaps too little to show another."""
    x, y = cut_to_overlap(reference, degraded, lag)
    (is_on_time,) = find_on_time_pairs([(x, y)], is_strict=False, is_sampled=is_sampled)
    return bool(is_on_time) or x.seconds < MIN_SECONDS


def _validate_tempo(reference: Audio, degraded: Audio) -> None:
    """Raise if `degraded`, which matches at no lag, does so when stretched to fit `reference`."""
    change = degraded.seconds / max(reference.seconds, MIN_SECONDS) - 1
    if _MIN_TEMPO_CHANGE < abs(change) < 0.25:
        line = LagMap(np.zeros(1), np.array([reference.seconds]), np.zeros(1), change)
        lag = find_constant_lag(reference, warp_audio(degraded, line, reference.seconds))
        if lag is not None and abs(lag) < _MAX_ROOM_SECONDS:
            raise LagVariationError(f"drifts by {change:.1%} throughout, as if its rate were wrong")


def _find_map_offset(reference: Audio, degraded: Audio, lag_map: LagMap) -> float:
    """Return what to add to `lag_map`, which a room makes late, to have the first arrival."""
    segments = lag_map.crop(0, reference.seconds, degraded.seconds)
    if not segments.lags.size:
        return 0.0
    longest = np.argmax(segments.stops - segments.starts)
    start, stop = segments.starts[longest], segments.stops[longest]
    # The search keeps to lag 0 if a room explains it, and that should mean a start on time.
    prior = -lag_map.lags[0] if abs(lag_map.lags[0]) < _MAX_ROOM_SECONDS else 0.0
    warped = warp_audio(degraded, lag_map._replace(lags=lag_map.lags + prior), stop)
    x, y = (
        a.cut(math.ceil(start) * a.sample_rate, round(stop * a.sample_rate))
        for a in (reference, warped)
    )
    lag = find_constant_lag(x, y)
    offset = 0.0 if lag is None else prior + lag * (1 + lag_map.drift)
    return offset if abs(offset) <= _MAX_ROOM_SECONDS else 0.0


def find_lag(
    reference: Audio,
    degraded: Audio,
    is_strict: bool,
    is_sampled: bool = True,
    is_screened: bool = False,
) -> Lag | None:
    """Return the lag of `degraded` along the pair, or None without good evidence.

    `is_strict` is as in `find_constant_lag`, and `is_sampled` as in `find_on_time_pairs`.
    `is_screened` says that the latter has rejected the pair, so lag 0 is not tested again.

    Raises:
        LagVariationError: If the lag varies too fast to be undone.
    """
    lag = find_constant_lag(reference, degraded, is_strict)
    lag = lag and round_lag(lag, reference, degraded)
    if lag is None:
        _validate_tempo(reference, degraded)
    needs_waveform = reference.seconds < _MIN_ENVELOPE_TRACK_SECONDS
    if reference.seconds < _MIN_WAVEFORM_TRACK_SECONDS:
        return lag
    if needs_waveform:
        if lag is None or (is_strict and lag == 0):
            return lag
        if not blocks.has_partial_match(*cut_to_overlap(reference, degraded, lag)):
            return lag
    may_be_constant = lag is not None and not (is_screened and lag == 0)
    if may_be_constant and _is_lag_constant(reference, degraded, lag or 0.0, is_sampled):
        return lag
    from jaxstoi.dsp.lag.tracking import track_lag  # SciPy is slow to import

    rate = min(reference.sample_rate, degraded.sample_rate)
    x, y = (functools.partial(read_excerpt, audio, rate) for audio in (reference, degraded))
    excess = min(abs(degraded.seconds - reference.seconds), _MAX_DIFFERENCE_SECONDS)
    size, max_step = int(reference.seconds * rate), _SEARCH_SECONDS + excess
    if (lag_map := track_lag(x, y, rate, size, lag, max_step, needs_waveform)) is None:
        return lag
    lags = lag_map.lags + _find_map_offset(reference, degraded, lag_map)
    if not lag_map.drift:
        lags = np.array([round_lag(lag, reference, degraded) for lag in lags])
    return lag_map._replace(lags=lags)

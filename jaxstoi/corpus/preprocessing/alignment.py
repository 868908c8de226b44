"""Whether two recordings are a pair, and how late each channel of the degraded one is."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxstoi.corpus.preprocessing import lags as lag_search
from jaxstoi.corpus.preprocessing.plans import PreprocessingOptions
from jaxstoi.corpus.preprocessing.shifting import (
    Lag,
    ShiftedPair,
    cut_to_overlap,
    get_final_lag,
    have_equal_durations,
)
from jaxstoi.corpus.preprocessing.talkers import has_different_talkers
from jaxstoi.dsp.lag.warping import LagVariationError
from jaxstoi.engine.audio import Audio
from jaxstoi.engine.threads import thread_map
from jaxstoi.errors import AudioError, ErrorCode, ErrorRole
from jaxstoi.io.addresses import Span
from jaxstoi.io.audio.refs import locate_span

_MAX_LOADED_SAMPLES = 2**23  # of a longer file, the few blocks that are tested are decoded twice
_MIN_COVERAGE = 0.8
_MAX_UNMATCHED_RATIO = 1.3  # of the durations, for an output that matches its reference nowhere


class Alignment(NamedTuple):
    lags: Mapping[int, Lag]  # by channel
    error: AudioError | None = None  # why the two cannot be scored as a pair
    allows_segments: bool = False  # despite `error`: the output is cut short, but it matches
    suspected_lag: float = math.nan  # in seconds, that `align="never"` left in place


def is_silent(audio: Audio) -> bool:
    """Return whether all samples of one channel of `audio` are zero. The middle is tried first."""
    middle, source = audio.size // 2, audio.source
    if audio.size and not callable(source) and source[audio.start + middle, audio.channel]:
        return False
    parts = audio.cut(middle, middle + 64), audio.cut(0, audio.size)
    return not any(
        any(map(np.count_nonzero, part.read_blocks())) or part.decode_error for part in parts
    )


def _check_channels(reference: Audio, degraded: Audio) -> AudioError | None:
    """Return why `reference` and `degraded` cannot be paired without the option `channel`."""
    if reference.channels > degraded.channels:
        detail = "the reference has two channels and the degraded file has one"
        return AudioError(ErrorCode.CHANNEL_REQUIRED, detail)
    if reference.channels == 2 and has_different_talkers(reference):
        detail = "the reference's two channels hold different talkers, so there is no better ear"
        return AudioError(ErrorCode.DIFFERENT_TALKERS, detail, ErrorRole.REFERENCE)
    return None


def _check_coverage(reference: Audio, degraded: Audio, lags: dict[int, Lag]) -> AudioError | None:
    span, seconds = (0, degraded.size), reference.seconds
    pairs = (ShiftedPair.cut(reference, degraded, span, *item, seconds) for item in lags.items())
    covered_count = min(pair.count_covered_samples() for pair in pairs)
    if covered_count >= _MIN_COVERAGE * reference.size:
        return None
    detail = (
        f"the degraded signal ({degraded.seconds:.2f} s) covers "
        f"{100 * covered_count // reference.size}% of the reference "
        f"({seconds:.2f} s); at least {_MIN_COVERAGE:.0%} is needed"
    )
    return AudioError(ErrorCode.LOW_COVERAGE, detail)


def _find_lag(
    reference: Audio,
    degraded: Audio,
    options: PreprocessingOptions,
    is_strict: bool,
    is_screened: bool,
) -> Lag | None:
    """Return the lag of one channel of `degraded` behind `reference`, or None without evidence."""
    overlap, align = cut_to_overlap(reference, degraded, 0.0), options.align
    is_sampled = align != "always" and not options.window  # a short lag would fill a window
    needs_screening = align != "always" and not is_screened
    if needs_screening and lag_search.find_on_time_pairs([overlap], is_strict, is_sampled)[0]:
        return 0.0
    if align == "never":
        lag = lag_search.find_constant_lag(reference, degraded, is_strict)
        return lag and lag_search.round_lag(lag, reference, degraded)
    return lag_search.find_lag(reference, degraded, is_strict, is_sampled, align != "always")


def _align_pair(
    reference: Audio,
    degraded: Audio,
    channels: Sequence[int],
    options: PreprocessingOptions,
    is_screened: bool,
) -> Alignment:
    """Find the lag of each of the `channels` of `degraded`, and check that the two are a pair.

    `is_screened` says that `find_on_time_pairs` has rejected the pair already.
    """
    is_strict = options.align != "always" and have_equal_durations(reference, degraded)
    unshifted = dict.fromkeys(channels, math.nan if is_strict else 0.0)
    ratio = degraded.seconds / max(reference.seconds, 1 / reference.sample_rate)
    is_overlong, lags = ratio > _MAX_UNMATCHED_RATIO, dict[int, Lag]()
    pairs = {
        c: (reference.cut(0, reference.size, c), degraded.cut(0, degraded.size, c))
        for c in channels
    }
    is_needed = not is_strict and (is_overlong or options.align != "never")
    if is_needed or options.checks_alignment or options.reports_lags:
        for channel, pair in pairs.items():
            try:
                lag = _find_lag(*pair, options, is_strict, is_screened)
            except LagVariationError as variation:
                detail = f"the degraded signal's lag {variation}"
                return Alignment(unshifted, AudioError(ErrorCode.VARYING_LAG, detail))
            if lag is not None:
                lags[channel] = lag
    if is_overlong and not lags and not any(map(is_silent, pairs[channels[0]])):
        detail = (
            f"the degraded signal is {ratio:.1f} times as long as the reference, and does not "
            "match it anywhere: is its sample rate right?"
        )
        return Alignment(unshifted, AudioError(ErrorCode.LENGTH_MISMATCH, detail))
    is_match, suspected_lag = bool(lags), math.nan
    if options.align == "never":
        suspected_lag = next((get_final_lag(n, reference) for n in lags.values() if n), math.nan)
        lags = {}
    if is_strict and not any(lags.values()):
        return Alignment(unshifted, suspected_lag=suspected_lag)
    # A channel without evidence follows the other.
    lags = dict.fromkeys(channels, next(iter(lags.values()), 0.0)) | lags
    error = _check_coverage(reference, degraded, lags)
    return Alignment(lags, error, is_match, suspected_lag)


def is_scored_unshifted(reference: Audio, degraded: Audio, options: PreprocessingOptions) -> bool:
    """Return whether mono `reference` and `degraded` are scored without a shift.

    `find_on_time_pairs` must have rejected the pair already.
    """
    lags, error, *_ = _align_pair(reference, degraded, [0], options, is_screened=True)
    return error is None and isinstance(lags[0], float) and math.isnan(lags[0])


def _load_span(audio: Audio, start: float, stop: float) -> Audio:
    """Return `audio` with only `start` to `stop` seconds readable, and decoded if that is short."""
    if not callable(audio.source):
        return audio
    first = min(max(math.floor(start * audio.sample_rate) - 1, 0), audio.size)
    part = audio.cut(first, math.ceil(min(stop, audio.seconds) * audio.sample_rate) + 1)
    with contextlib.suppress(AudioError):  # it is reported with the scores
        if (loaded := part.load_if_short(_MAX_LOADED_SAMPLES)) is not part:
            return dataclasses.replace(loaded, start=-first, size=audio.size)
    return audio


def _load_pair(*pair: Audio) -> Iterable[Audio]:
    """Return both signals of `pair` as `_load_span` does, decoded in parallel."""
    if not any(callable(audio.source) for audio in pair):
        return pair
    return list(thread_map(lambda audio: _load_span(audio, 0, audio.seconds), pair, ordered=True))


class Aligner:
    """Aligns one pair after another. Consecutive segments of one pair share the result."""

    def __init__(self, options: PreprocessingOptions) -> None:
        self._options = options
        self._pair: tuple[Audio | None, Audio | None] = None, None
        self._channel_error: AudioError | None = None
        self._alignment: Alignment | None = None

    def align_pair(
        self,
        reference: Audio,
        degraded: Audio,
        channels: Sequence[int],
        segment: Span | None,
        is_screened: bool,
    ) -> tuple[Audio, Audio, Alignment]:
        """Return the two signals, of which only `segment` may be read, and their alignment."""
        options = self._options
        if self._pair[0] is not reference or self._pair[1] is not degraded:
            self._pair, self._alignment = (reference, degraded), None
            is_checked = options.channel is None
            self._channel_error = _check_channels(reference, degraded) if is_checked else None
        unshifted = dict.fromkeys(channels, math.nan)
        if self._channel_error:
            return reference, degraded, Alignment(unshifted, self._channel_error)
        if options.checks_alignment or options.reports_lags:
            if not segment:
                reference, degraded = _load_pair(reference, degraded)
            elif have_equal_durations(reference, degraded):
                # A segment that is on time needs nothing from the rest of a long recording.
                x, y = (_load_span(audio, *segment) for audio in (reference, degraded))
                span = locate_span(y, segment)
                pairs = [ShiftedPair.cut(x, y, span, c, 0.0, 0.0).get_overlap() for c in channels]
                if lag_search.find_on_time_pairs(pairs, is_strict=False).all():
                    return x, y, Alignment(unshifted)
        self._alignment = self._alignment or _align_pair(
            reference, degraded, channels, options, is_screened
        )
        return reference, degraded, self._alignment

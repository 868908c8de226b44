"""Undoing a lag: the parts of a pair that match, or the whole reference with zeros for the rest."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxstoi.dsp.lag.warping import LagMap, read_warped
from jaxstoi.engine.audio import BLOCK, Audio
from jaxstoi.errors import AudioError

# How late the degraded signal is: a constant in seconds, NaN if it is scored as it is, or a map.
Lag = float | LagMap


def get_final_lag(lag: Lag, reference: Audio | None) -> float:
    """Return the lag in seconds at the end of `reference`."""
    if isinstance(lag, LagMap):
        return float(lag.get_lag(reference.seconds if reference else 0.0))
    return 0.0 if math.isnan(lag) else lag


def describe_lag(lag: Lag, start: float, stop: float) -> dict[str, float]:
    """Return the columns for `lag` in the row from `start` to `stop` s of the degraded signal.

    Of the lags between the steps, `lag_ms` is the largest, without the drift since `start`.
    """
    if not isinstance(lag, LagMap):
        return {"lag_ms": round(1000 * lag, 3)}
    first, last = map(lag.get_reference_time, (start, stop))
    lags = lag.lags[(lag.starts <= last) & (lag.stops >= first)] + lag.drift * max(first, 0)
    largest = max(lags, key=abs, default=math.nan)
    return {"lag_ms": round(1000 * largest, 3) + 0.0, "drift_ppm": round(1e6 * lag.drift, 1)}


def have_equal_durations(reference: Audio, degraded: Audio) -> bool:
    """Return whether `reference` and `degraded` are equally long, up to rounding by resampling."""
    if reference.sample_rate == degraded.sample_rate:
        return reference.size == degraded.size
    lower_rate = min(reference.sample_rate, degraded.sample_rate)
    return abs(reference.seconds - degraded.seconds) * lower_rate < 1.5


def read_samples(audio: Audio, start: int, stop: int) -> np.ndarray:
    """Return samples as floats, with zeros outside `audio`. Raises if they cannot be decoded."""
    samples = np.zeros(stop - start, np.float32)
    (part := audio.cut(start, stop)).copy_into(samples, max(-start, 0))
    if part.decode_error:
        raise part.decode_error
    return samples


def read_excerpt(audio: Audio, rate: int, start: int, stop: int) -> np.ndarray:
    """Return samples of `audio` as if it had the sample rate `rate`.

    They are zero outside `audio`, and where it is corrupt or not finite: scoring reports that.
    """
    samples, ratio = np.zeros(0, np.float32), audio.sample_rate / rate
    with contextlib.suppress(AudioError):
        samples = read_samples(audio, round(start * ratio), round(stop * ratio))
    if not np.isfinite(samples).all():
        samples = np.nan_to_num(samples, posinf=0, neginf=0)
    if ratio != 1 and samples.size:
        from scipy.signal import resample_poly  # this takes 0.5 s to import

        samples = resample_poly(samples, rate, audio.sample_rate)[: stop - start]
    return np.pad(samples, (0, stop - start - samples.size))


def _read_warped_blocks(
    audio: Audio, lag: LagMap, dtype: type, start: int, stop: int
) -> Iterator[np.ndarray]:
    read = functools.partial(read_samples, audio)
    for first in range(start, stop, BLOCK):
        block = read_warped(read, audio.sample_rate, lag, first, min(first + BLOCK, stop))[:, None]
        yield (block * 2**15).astype(dtype) if dtype is np.int16 else block


def warp_audio(audio: Audio, lag: LagMap, seconds: float) -> Audio:
    """Return `seconds` of one channel of `audio`, with `lag` undone. It is computed when read."""
    # PCM that is only shifted stays PCM, so that it needs no compiled program of its own.
    dtype = np.int16 if audio.dtype == np.int16 and not lag.drift else np.float32
    read, rate = functools.partial(_read_warped_blocks, audio, lag, dtype), audio.sample_rate
    return Audio(read, rate, round(seconds * rate), 1, np.dtype(dtype))


def cut_to_overlap(reference: Audio, degraded: Audio, lag: float) -> tuple[Audio, Audio]:
    """Return what the two have in common when `degraded` is `lag` seconds late."""
    if lag:
        # The slower signal is cut first, and the faster makes up for its rounding.
        slower_rate = min(reference.sample_rate, degraded.sample_rate)
        slower_lag = lag if degraded.sample_rate == slower_rate else -lag
        if reference.sample_rate == degraded.sample_rate:
            lag = slower_lag = round(lag * slower_rate) / slower_rate
        slower_start = max(math.ceil(slower_lag * slower_rate - 1e-3), 0) / slower_rate
        start = slower_start - lag if degraded.sample_rate == slower_rate else slower_start
        reference = reference.cut(round(start * reference.sample_rate), reference.size)
        degraded = degraded.cut(round((start + lag) * degraded.sample_rate), degraded.size)
    if have_equal_durations(reference, degraded):
        return reference, degraded
    seconds = min(reference.seconds, degraded.seconds)
    x, y = (audio.cut(0, round(seconds * audio.sample_rate)) for audio in (reference, degraded))
    return x, y


class ShiftedPair(NamedTuple):
    """One channel of the part of the reference that a row must cover, and the audio for it."""

    reference: Audio
    degraded: Audio
    lag: Lag  # from the start of `reference` to that of `degraded`; not NaN

    @classmethod
    def cut(
        cls,
        reference: Audio,
        degraded: Audio,
        span: tuple[int, int],
        channel: int,
        lag: Lag,
        end: float,
    ) -> "ShiftedPair":
        """Return the pair for one `channel` of the sample indices `span` of `degraded`.

        The first span must cover the reference from its start, and any at least to `end` seconds.
        """
        rate, times = reference.sample_rate, [index / degraded.sample_rate for index in span]
        if isinstance(lag, LagMap):
            start, stop = map(lag.get_reference_time, times)
        else:
            start, stop = times if math.isnan(lag) else (times[0] - lag, times[1] - lag)
        first = max(round(start * rate), 0) if span[0] else 0
        reference = reference.cut(first, round(max(stop, end) * rate), channel)
        if isinstance(lag, LagMap):
            bounds = first / rate, first / rate + reference.seconds
            return cls(
                reference,
                degraded.cut(0, degraded.size, channel),
                lag.crop(*bounds, degraded.seconds),
            )
        residual_lag = first / rate - start
        if abs(residual_lag) * min(rate, degraded.sample_rate) <= 0.5:
            residual_lag = 0.0
        return cls(reference, degraded.cut(*span, channel), residual_lag)

    def count_covered_samples(self) -> int:
        """Return how many samples of the reference the degraded signal has a match for."""
        if isinstance(self.lag, LagMap):
            return round(np.sum(self.lag.stops - self.lag.starts) * self.reference.sample_rate)
        return self.get_overlap()[0].size

    def get_overlap(self) -> tuple[Audio, Audio]:
        """Return the parts of the two signals that match."""
        if not isinstance(self.lag, LagMap):
            return cut_to_overlap(self.reference, self.degraded, self.lag)
        reference_map, degraded_map = self.lag.close_gaps(self.reference.sample_rate)
        seconds = reference_map.stops.max(initial=0)
        x = warp_audio(self.reference, reference_map, seconds)
        return x, warp_audio(self.degraded, degraded_map, seconds)

    def pad_to_reference(self) -> tuple[Audio, Audio]:
        """Return all of the reference, and the degraded signal with zeros where it has nothing."""
        lag = self.lag
        if not isinstance(lag, LagMap):
            lag = LagMap(np.zeros(1), np.array([self.reference.seconds]), np.array([lag]), 0.0)
        return self.reference, warp_audio(self.degraded, lag, self.reference.seconds)

"""One lag between two excerpts, from their waveforms and their envelopes."""

import numpy as np

from jaxstoi.dsp.lag import envelopes, waveform
from jaxstoi.dsp.lag.peaks import MAX_FILTER_DELAY_SECONDS

_MIN_OVERLAP_SECONDS = 0.4
_SHORT_DELAY_SECONDS = 0.0005
_MIN_ENVELOPE_LAG_SECONDS = 0.0012  # less is within the error of the envelopes
_MIN_ENVELOPE_Z = 4.0
_MIN_ECHO_SECONDS = 0.004
_MAX_MASK_LEAD_SECONDS = 0.004  # by which the frames of a mask make onsets early
_MAX_ROOM_DELAY_SECONDS = 0.035  # by which a hall makes the envelopes late
# Of a waveform peak that may move an equally long pair by itself, and of one that may be an echo.
_STRICT_Z, _STRICT_ECHO_Z = 7.5, 10.0
_CONCLUSIVE_Z = 15.0  # of a waveform peak that needs no confirmation by the envelopes


def _is_filter_delay(arrival: waveform.Arrival, lag: float, rate: int, is_strict: bool) -> bool:
    """Return whether a causal filter or a room explains `lag`, in samples, as well as latency."""
    is_short = abs(lag) <= _SHORT_DELAY_SECONDS * rate
    if is_short or not is_strict:
        return is_short and not arrival.is_pure_delay
    # A low-pass filter's phase is nearly linear, and its delay is about its peak's width.
    is_latency = arrival.is_pure_delay and abs(lag) > 2 * arrival.width
    return abs(lag) <= MAX_FILTER_DELAY_SECONDS * rate and not is_latency


def find_lag(
    reference: np.ndarray,
    degraded: np.ndarray,
    rate: int,
    lags: range,
    zero_lag: int,
    is_strict: bool,
) -> float | None:
    """Return the number of samples by which `degraded` is late, or None without good evidence.

    Args:
        reference: An excerpt at the sample rate `rate`.
        degraded: An excerpt at the same rate, which may start earlier.
        rate: The sample rate in Hz.
        lags: The lags to search, in samples from the start of `degraded`.
        zero_lag: The one of `lags` at which the pair is on time. The result is relative to it.
        is_strict: Whether a lag needs stronger evidence, and must be more than a filter's delay.
    """
    peaks = [np.abs(signal).max(initial=0) for signal in (reference, degraded)]
    overlap = round(_MIN_OVERLAP_SECONDS * rate)
    lags = range(max(lags.start, overlap - reference.size), min(lags.stop, degraded.size - overlap))
    hop = envelopes.get_hop(rate)
    if len(lags) < 4 * hop or min(reference.size, degraded.size) < overlap:
        return None
    if not all(0 < peak < np.inf for peak in peaks):
        return None
    x, y = reference / peaks[0], degraded / peaks[1]
    half = min(x.size, y.size) // 2  # with less overlap a pair is refused, so envelopes suffice
    arrival = waveform.find_arrival(
        x, y, rate, range(max(lags.start, half - x.size), min(lags.stop, y.size - half))
    )
    waveform_lag = arrival.lag - zero_lag
    if _is_filter_delay(arrival, waveform_lag, rate, is_strict):
        waveform_lag = 0.0
    if arrival.z > _CONCLUSIVE_Z:
        return waveform_lag

    # Frames of both signals start at multiples of `hop` from the point where they are on time.
    zero_frame, skipped = divmod(zero_lag, hop)
    x, y = (envelopes.compute_band_powers(signal, rate) for signal in (x, y[skipped:]))
    frame_lag, envelope_z = envelopes.find_slope_lag(
        x, y, range(lags.start // hop, lags.stop // hop)
    )
    may_be_echo = _MIN_ECHO_SECONDS < waveform_lag / rate < _MAX_ROOM_DELAY_SECONDS
    strict_z = _STRICT_ECHO_Z if may_be_echo else _STRICT_Z
    is_waveform_clear = arrival.z > (strict_z if is_strict else waveform.MIN_Z)
    if envelope_z < _MIN_ENVELOPE_Z:
        return waveform_lag if is_waveform_clear else None
    is_near_zero = abs(frame_lag - zero_frame) * hop < _MIN_ENVELOPE_LAG_SECONDS * rate
    if is_strict and is_near_zero and not is_waveform_clear:
        return 0.0
    envelope_excess = (frame_lag * hop - (arrival.lag - skipped)) / rate
    if is_waveform_clear and -0.003 < envelope_excess < _MAX_ROOM_DELAY_SECONDS:
        return waveform_lag
    fit = envelopes.EnvelopeFit(x, y, sorted({zero_frame, round(frame_lag)}), hop / rate)
    zero_seconds = zero_frame * hop / rate
    may_be_on_time = fit.allows_lag(zero_seconds)
    is_waveform_usable = is_waveform_clear or (arrival.z > waveform.MIN_Z and not may_be_on_time)
    if is_waveform_usable and fit.allows_lag(zero_seconds + waveform_lag / rate):
        return waveform_lag
    lag = (fit.best_lag_seconds - zero_seconds) * rate
    is_small = -_MAX_MASK_LEAD_SECONDS < lag / rate < _MIN_ENVELOPE_LAG_SECONDS
    return 0.0 if may_be_on_time or is_small else lag

"""Lags that vary along a recording: clock drift and steps."""

import tracemalloc

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies
from scipy import signal

import jaxstoi
from jaxstoi.corpus.preprocessing.lags import find_lag
from jaxstoi.degradations import reverberate, room_response
from jaxstoi.dsp.lag.warping import LagMap, read_warped
from jaxstoi.engine.audio import Audio
from tests.support.oracles import assert_close, compute_expected_score
from tests.support.vocoders import apply_vocoder, resynthesize_phase

RATE = 16000


def score_pair(reference, degraded, metrics="stoi", **options):
    options |= {"reference": [reference], "sample_rate": RATE, "metrics": metrics}
    return jaxstoi.score([degraded], **options)


def add_drift(samples, ppm):
    """Resample by `ppm` with the FFT, which is exact for the multiples of 25 that tests use."""
    return signal.resample(samples, round(samples.size * (1 + 1e-6 * ppm)))


def add_steps(samples, steps):
    """Insert zeros into `samples` or drop some. `steps` are (time, lag change) in seconds."""
    for seconds, change in sorted(steps, reverse=True):
        index, count = round(seconds * RATE), round(change * RATE)
        samples = np.r_[samples[:index], np.zeros(max(count, 0)), samples[index - min(count, 0) :]]
    return samples


@pytest.mark.parametrize("ppm", [-1000, 25, 200])
def test_drift_is_corrected(long_pair, ppm):
    x, y = long_pair
    row = score_pair(x, np.pad(add_drift(y, ppm), (480, 0)), "stoi,si_sdr").iloc[0]
    assert_close([row.drift_ppm, row.lag_ms], [ppm, 30], 0.5)
    assert_close(row.stoi, compute_expected_score("stoi", x, y), 1e-3)
    assert_close(row.si_sdr, 20 * np.log10(x.std() / (y - x).std()), 0.4)


def test_inserted_audio_is_excluded_and_dropped_audio_lowers_the_coverage(long_pair):
    x, y = long_pair
    row = score_pair(x, add_steps(y, [(10, 0.06), (25, -0.2), (33, 0.003)])).iloc[0]
    assert (row.lag_ms, row.drift_ppm) == (-140, 0)
    assert_close(row.coverage, 1 - 0.2 / 40, 1e-4)
    dropped = slice(25 * RATE, round(25.2 * RATE))
    assert_close(
        row.stoi, compute_expected_score("stoi", np.delete(x, dropped), np.delete(y, dropped)), 2e-3
    )
    silenced = y.copy()
    silenced[dropped] = 0
    assert_close(row.stoi_padded, compute_expected_score("stoi", x, silenced), 2e-3)


def test_a_lag_in_the_middle_of_an_equally_long_pair(long_pair):
    x, y = long_pair
    row = score_pair(x, add_steps(y, [(20, 0.04), (24, -0.04)])).iloc[0]
    assert row.lag_ms == 40
    assert_close(row.stoi, compute_expected_score("stoi", x, y), 3e-3)


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    ppm=strategies.sampled_from([0, -500, 1000]),
    changes=strategies.lists(strategies.integers(-3200, 3200), min_size=3, max_size=3),
)
def test_lag_between_steps_is_accurate_to_one_sample(long_pair, ppm, changes):
    x, y = (samples[: 20 * RATE] for samples in long_pair)
    delayed = add_steps(add_drift(y, ppm), zip((5, 10, 15), np.divide(changes, RATE), strict=True))
    lag = find_lag(Audio.from_array(x, RATE), Audio.from_array(delayed, RATE), is_strict=False)
    times = np.array([2.5, 7.5, 12.5, 17.5])
    actual = lag.get_lag(times) if isinstance(lag, LagMap) else np.full(4, lag)
    assert_close(actual * RATE, np.cumsum([0, *changes]) + times * RATE * ppm * 1e-6, 1.01)


def test_reverberant_and_vocoded_outputs_are_shifted_only_under_drift(long_pair):
    x, rng = long_pair[0], np.random.default_rng(0)
    response = room_response(0.8, RATE, rng, drr_db=-10)
    response[[200, 330]] = 2  # reflections that are stronger than the direct sound
    for y in (
        reverberate(x, response, 0),
        apply_vocoder(x, rng),
        resynthesize_phase(x, rng, iterations=3),
    ):
        assert "lag_ms" not in score_pair(x, y)
        row = score_pair(x, add_steps(add_drift(y, 500), [(22, 0.1)])).iloc[0]
        assert_close(row.stoi, compute_expected_score("stoi", x, y), 0.01)


@pytest.mark.parametrize(("seconds", "step_time"), [(4, 2), (8, 1.3), (8, 6.7)])
def test_a_step_in_a_short_pair_or_near_an_end(long_pair, seconds, step_time):
    x, y = (samples[: seconds * RATE] for samples in long_pair)
    row = score_pair(x, add_steps(y, [(step_time, 0.06)])).iloc[0]
    assert row.lag_ms == 60
    assert_close(row.stoi, compute_expected_score("stoi", x, y), 0.01)


def test_a_step_as_long_as_the_difference_in_duration(long_pair):
    x, y = long_pair
    row = score_pair(x, add_steps(y, [(20, 8)])).iloc[0]
    assert_close([row.lag_ms, row.stoi], [8000, compute_expected_score("stoi", x, y)], 3e-3)


def test_output_that_becomes_silent_is_not_shifted(long_pair):
    x, y = long_pair
    muted = np.where(np.arange(y.size) < 20 * RATE, y, 1e-4 * y[::-1])
    table = score_pair(x, muted)
    assert "lag_ms" not in table
    assert_close(table.stoi, compute_expected_score("stoi", x, muted))


def test_a_change_of_tempo_is_an_error(long_pair):
    x, y = long_pair
    times = np.arange(x.size) / RATE
    lag_modulation = 0.04 * np.sin(times - 20) * ((times > 20) & (times < 20 + 4 * np.pi))
    row = score_pair(x, np.interp(times + lag_modulation, times, y)).iloc[0]
    assert row.error_code == "output:varying_lag"
    start, stop = (int(word) for word in row.error.split() if word.isdigit())
    assert 19 <= start < stop <= 34
    row = score_pair(x, add_drift(y, 5000)).iloc[0]
    assert "ppm throughout" in row.error
    wrong_rate = signal.resample_poly(y, 160, 147)  # 48 kHz that is read as 44.1 kHz
    assert "drifts by 8.8%" in score_pair(x, wrong_rate).error[0]
    assert_close(
        score_pair(x, y[1:], align="never").stoi, compute_expected_score("stoi", x[:-1], y[1:])
    )


def test_files_at_two_rates_in_windows_and_segments(long_pair, write_audio):
    x, y = write_audio("x.flac", long_pair[0]), long_pair[1]
    write_audio("y.wav", signal.resample_poly(add_drift(y, 1000), 3, 1), 48000)
    table = jaxstoi.score("y.wav", reference="x.flac", metrics="stoi,ni_stoi", window=10.01)
    spans = [slice(start * RATE, (start + 10) * RATE) for start in range(0, 40, 10)]
    expected_scores = [compute_expected_score("stoi", x[span], y[span]) for span in spans]
    assert_close(table.stoi, expected_scores, 3e-3)
    assert_close(table.lag_ms, [0, 10, 20, 30], 0.1)
    segment = {
        "degraded": "y.wav",
        "reference": "x.flac",
        "window_start": 20.02,
        "window_end": 30.03,
    }
    assert_close(
        jaxstoi.score(pd.DataFrame([segment]), metrics="stoi").stoi, expected_scores[2], 3e-3
    )


def test_a_segment_past_the_end_of_its_reference_is_an_error(long_pair, write_audio):
    write_audio("x.wav", long_pair[0][: 8 * RATE])
    write_audio("y.wav", long_pair[1][: 10 * RATE])
    segment = {"degraded": "y.wav", "reference": "x.wav", "window_start": 6, "window_end": 10}
    table = jaxstoi.score(pd.DataFrame([segment]), metrics="stoi")
    assert table.error_code[0] == "reference:past_end"


def test_compare_notes_a_varying_lag(long_pair, write_audio):
    x, y = (samples[: 20 * RATE] for samples in long_pair)
    write_audio("clean/a.wav", x)
    write_audio("steady/a.wav", y)
    write_audio("drifting/a.wav", add_drift(y, 500))
    result = jaxstoi.compare(["steady", "drifting"], reference="clean", metrics="stoi")
    assert_close(result.summary["mean"], compute_expected_score("stoi", x, y), 1e-3)
    assert any("drift or steps in the lag of 1 output" in note for note in result.notes)


def test_the_memory_of_tracking_does_not_grow_with_the_duration(long_pair):
    def measure_peak_bytes(repeat_count):
        x, y = (np.tile(samples.astype(np.float32), repeat_count) for samples in long_pair)
        pair = (
            Audio.from_array(x, RATE),
            Audio.from_array(np.float32(add_steps(y, [(50, 0.1)])), RATE),
        )
        tracemalloc.start()
        assert len(find_lag(*pair, is_strict=False).lags) == 2
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(8) < 1.1 * measure_peak_bytes(2)


def test_warping_interpolates_a_sinusoid():
    def read_sinusoid(start, stop):
        return np.sin(2.5 * np.arange(start, stop)).astype(np.float32)  # at 6.4 kHz

    lag_map = LagMap(np.zeros(1), np.ones(1), np.array([0.01234]), 0.001)
    positions = np.arange(100, 9000) * 1.001 + 0.01234 * RATE
    assert_close(
        read_warped(read_sinusoid, RATE, lag_map, 100, 9000), np.sin(2.5 * positions), 3e-3
    )

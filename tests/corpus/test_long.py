"""Recordings that are scored blockwise, and rows by window."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

from jaxstoi import score, stoi
from jaxstoi.metrics.stoi import blockwise
from jaxstoi.numerics import literal
from tests.support.oracles import (
    METRICS,
    assert_close,
    assert_row,
    compute_expected_score,
    compute_score,
)


@pytest.fixture(scope="module")
def long_pair(pairs):
    """72 s, with a span that counts as silence only relative to the loud end."""
    gains = np.repeat([0.1, 0.1, 0.002, 0, 0.1, 0.3, 0.1, 2], 3 * 48000)
    return tuple(np.tile(signals.ravel(), 8) * gains for signals in pairs)


def test_a_long_file_has_the_exact_score(write_audio, long_pair, monkeypatch):
    monkeypatch.setattr(blockwise, "_MAX_IN_MEMORY_BYTES", 1000)
    x, y = write_audio("x.flac", long_pair[0]), write_audio("y.flac", long_pair[1])
    row = score("y.flac", reference="x.flac", metrics=METRICS, full_scale_db_spl=70).iloc[0]
    assert_close(
        row[list(METRICS)], [compute_expected_score(metric, x, y, level=70) for metric in METRICS]
    )
    assert_close(
        row.speech_seconds,
        (len(literal.find_speech_frames(literal.resample(x, 16000))) + 1) * 0.0128,
    )


def test_long_arrays_in_float64(long_pair, x64):
    x, y = (resample_poly(signal[-600000:], 441, 160) for signal in long_pair)
    assert_close(stoi(x, y, 44100), compute_expected_score("stoi", x, y, 44100), 1e-10)


@given(st.sampled_from([2560, 3969, 3998]), st.integers(-2, 2), st.integers(0, 1))
def test_lengths_at_block_boundaries(frame_count, extra_frames, extra_samples):
    """Lengths near a chunk's maximum, and where the last block is full or nearly empty."""
    x, noise = np.random.default_rng(0).normal(
        size=(2, (frame_count + extra_frames + 1) * 128 + extra_samples)
    )
    result = stoi(x, x + noise, 10000, return_map=True)
    assert_close(
        result.correlations, literal.compute_stoi_correlations(x, x + noise, 10000).T, 1e-4
    )
    assert_close(result.score, np.mean(result.correlations), 1e-6)
    assert_close(np.diff(result.seconds), 0.0128)


@pytest.mark.parametrize("metric", ["stoi", "ni_stoi"])
def test_long_items_without_a_score(long_pair, metric):
    y = long_pair[1]
    invalid_signals = np.stack([0 * y, np.append(y[1:], np.nan), np.append(np.inf, y[1:])])
    assert np.isnan(compute_score(metric, invalid_signals, invalid_signals)).all()


def test_truncated_long_reference(write_audio, long_pair):
    write_audio("x.flac", long_pair[0])
    y = write_audio("y.flac", long_pair[1])
    Path("x.flac").write_bytes(Path("x.flac").read_bytes()[:-100000])
    row = score("y.flac", reference="x.flac").iloc[0]
    assert "reference file is truncated" in row.error
    assert_close(
        [row.stoi, row.ni_stoi], [np.nan, compute_expected_score("ni_stoi", y, y)], equal_nan=True
    )


@pytest.mark.parametrize("suffix", ["flac", "mp3"])
def test_windows(write_audio, pairs, suffix):
    clean, noisy = (np.tile(signals.ravel(), 8)[: round(70.5 * 16000)] for signals in pairs)
    x, y = write_audio("x.flac", clean), write_audio(f"y.{suffix}", np.pad(noisy, (0, 100)))
    table = score(f"y.{suffix}", reference="x.flac", window=10, output="windows.csv")
    assert table.window_start.tolist() == [0, 10, 20, 30, 40, 50, 60]
    assert table.window_end.iloc[-1] == y.size / 16000
    for window_index in (0, 3):
        span = slice(window_index * 160000, (window_index + 1) * 160000)
        assert_row(table.iloc[window_index], x[span], y[span])
    assert_close(table.stoi[6], compute_expected_score("stoi", x[960000:], y[960000:-100]))
    assert score("windows.csv").equals(table)


def test_windows_of_a_file_that_cannot_seek(write_audio, pairs):
    write_audio("phone.wav", np.tile(pairs[1].ravel(), 8), subtype="GSM610")
    y = soundfile.read("phone.wav", frames=70 * 16000)[0][30 * 16000 : 60 * 16000]
    assert_close(score("phone.wav", window=30).ni_stoi[1], compute_expected_score("ni_stoi", y, y))


def test_windows_without_audio(write_audio, pair):
    write_audio("x.wav", pair[0])
    write_audio("y.wav", np.append(pair[1], pair[1][::-1]))
    assert score("y.wav", reference="x.wav", window=3).error[1] == "the reference has no audio here"
    Path("list.csv").write_text("degraded,window_start,window_end\ny.wav,100,110\n")
    row = score("list.csv").iloc[0]
    assert (row.window_start, "past the file's end" in row.error) == (100, True)


def test_long_recordings_are_scored_concurrently(long_pair):
    x, y = (np.float32(signal) for signal in long_pair)
    table = score([y] * 12, reference=x, sample_rate=16000, metrics="stoi")
    assert_close(table.stoi, compute_expected_score("stoi", x, y))


def test_the_suspected_lag_of_a_pair_that_ends_in_silence(write_audio, pairs):
    for seconds in (25.4, 25.7, 26.0):
        speech = np.resize(pairs[1][0], round(seconds * 16000))
        x = np.pad(speech, (0, 30 * 16000))
        write_audio("x.flac", x)
        write_audio("y.flac", np.roll(x, 1638))
        assert (
            score("y.flac", reference="x.flac", metrics="stoi", align="never").suspected_lag_ms[0]
            == 102.4
        )


def test_block_may_span_a_pause_longer_than_the_block(long_pair):
    clean, noisy = (np.insert(signal, 200_000, np.zeros(70 * 16000)) for signal in long_pair)
    assert_close(stoi(clean, noisy, 16000), compute_expected_score("stoi", clean, noisy))

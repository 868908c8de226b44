"""Pairs that differ in length, or have a constant lag."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import butter, resample_poly, sosfilt

from jaxstoi import score
from jaxstoi.corpus.preprocessing.lags import find_lag
from jaxstoi.corpus.preprocessing.shifting import ShiftedPair, read_samples
from jaxstoi.degradations import mix, reverberate, room_response, speech_shaped_noise
from jaxstoi.engine.audio import Audio
from tests.conftest import read_audio
from tests.support.oracles import assert_close, assert_row, compute_expected_score
from tests.support.vocoders import apply_vocoder, resynthesize_phase


def score_pair(reference, degraded, **options):
    return score([degraded], reference=[reference], sample_rate=16000, **options).iloc[0]


@pytest.mark.parametrize(("before", "after"), [(0, 1360), (512, 0), (333, 4000), (40000, 0)])
def test_padding_and_latency(pair, before, after):
    x, y = pair
    padded = np.pad(y, (before, after))
    row = score_pair(x, padded)
    assert row.lag_ms == pytest.approx(before / 16, abs=1e-3)
    assert_close(
        [row.stoi, row.ni_stoi],
        [compute_expected_score("stoi", x, y), compute_expected_score("ni_stoi", x, padded)],
    )


@pytest.mark.parametrize(("start", "stop"), [(0, 45000), (700, 48000)])
def test_a_shorter_output_is_scored_on_the_overlap(pair, start, stop):
    x, y = pair
    row = score_pair(x, y[start:stop])
    assert row.lag_ms == -start / 16
    assert_row(row, x[start:stop], y[start:stop])


def test_too_little_overlap(pair):
    x, y = pair
    row = score_pair(x, y[:36000])
    assert "covers 75%" in row.error
    assert_close(
        [row.stoi, row.ni_stoi],
        [np.nan, compute_expected_score("ni_stoi", x, y[:36000])],
        equal_nan=True,
    )


def test_lag_is_zero_without_a_correlation_peak(pairs):
    x, noise = pairs[0][0], np.random.default_rng(0).normal(size=50000)
    for degraded in (noise, np.pad(pairs[0][1], (0, 999)), 0 * noise):
        row = score_pair(x, degraded)
        assert_close(
            [row.lag_ms, row.stoi], [0, compute_expected_score("stoi", x, degraded[:48000])]
        )


@pytest.mark.parametrize("lag_samples", [1, -1, 16, 32, 96, 512, 12000, -200])
def test_delayed_output_of_equal_length_is_aligned(write_audio, pair, lag_samples):
    x = write_audio("clean.wav", pair[0])
    y = write_audio("late.wav", np.roll(pair[1], lag_samples) * (np.arange(48000) >= lag_samples))
    aligned = write_audio("punctual.wav", pair[1])
    overlap = slice(max(-lag_samples, 0), 48000 - max(lag_samples, 0))
    file_table = score(["late.wav", "punctual.wav"], reference="clean.wav")
    array_table = score(np.stack([y, aligned]), reference=np.stack([x, x]), sample_rate=16000)
    for table in (file_table, array_table):
        assert_row(table.iloc[1], x, aligned)
        if lag_samples == 12000:
            assert "covers 75%" in table.error[0]
            continue
        assert_close(table.lag_ms, [lag_samples / 16, np.nan], 1e-3, equal_nan=True)
        assert_close(
            table.stoi[0],
            compute_expected_score("stoi", x[overlap], np.roll(y, -lag_samples)[overlap]),
        )
        assert "suspected_lag_ms" not in table


def test_align_never_reports_the_suspected_lag(write_audio, pair):
    x, y = write_audio("clean.wav", pair[0]), write_audio("late.wav", np.roll(pair[1], 512))
    table = score("late.wav", reference="clean.wav", align="never")
    assert_row(table.iloc[0], x, y)
    assert table.suspected_lag_ms[0] == 32


def test_hard_cases_are_shifted_only_if_delayed(pairs):
    x, rng = pairs[0][:2].ravel(), np.random.default_rng(0)
    reverberant = reverberate(x, room_response(1.5, 16000, rng, drr_db=-15), 0)
    noisy = mix(x, speech_shaped_noise(x, rng), -15)
    hard_cases = [
        reverberant,
        noisy,
        apply_vocoder(x, rng),
        resynthesize_phase(x, rng),
        apply_vocoder(reverberant, rng),
        0 * x,
    ]
    table = score(hard_cases, reference=x, sample_rate=16000, metrics="stoi")
    assert "lag_ms" not in table
    assert_close(table.stoi, [compute_expected_score("stoi", x, y) for y in hard_cases])
    delayed = score([np.roll(y, 480) for y in hard_cases[:4]], reference=x, sample_rate=16000)
    assert_close(delayed.lag_ms, 30, 1.5)


def test_vocoded_speech_in_noise_is_shifted(pairs):
    x, rng = pairs[0][:2].ravel(), np.random.default_rng(0)
    vocoded = [
        apply_vocoder(mix(x, speech_shaped_noise(x, rng), 0), rng, c) for c in ("noise", "pulses")
    ]
    delayed = [np.roll(y, lag) for y in vocoded for lag in (0, 160, -1600)]
    table = score(delayed, reference=x, sample_rate=16000, metrics="stoi")
    assert_close(table.lag_ms, [np.nan, 10, -100] * 2, 1.5, equal_nan=True)


def test_causal_filters_are_shifted_by_at_most_half_a_millisecond(pair):
    x, rng = pair[0], np.random.default_rng(0)
    bands = [(4, 1000, "lowpass"), (8, 1000, "lowpass"), (4, (400, 1000), "bandpass")]
    filtered = [sosfilt(butter(*band, fs=16000, output="sos"), x) for band in bands]
    outputs = [mix(y, rng.normal(size=y.size), snr) for y in filtered for snr in (0, 15, 60)]
    table = score(outputs, reference=x, sample_rate=16000, metrics="stoi")
    assert (table.reindex(columns=["lag_ms"]).lag_ms.fillna(0).abs() <= 0.5).all()


@pytest.mark.parametrize("seconds", [1.2, 5, -5])
def test_lags_of_seconds(long_pair, seconds):
    (x, y), lag = long_pair, round(seconds * 16000)
    row = score_pair(x, np.roll(y, lag), metrics="stoi")
    overlap = slice(max(-lag, 0), x.size - max(lag, 0))
    assert row.lag_ms == 1000 * seconds
    assert_close(row.stoi, compute_expected_score("stoi", x[overlap], y[overlap]))


@pytest.mark.parametrize("rates", [(16000, 48000), (48000, 16000), (44100, 16000), (16000, 44100)])
def test_the_overlap_is_exact_between_two_rates(pair, rates):
    """The lag is an integer number of samples only at the higher of `rates`."""
    x, lag = resample_poly(pair[0], max(rates), 16000), 301
    signals = [
        resample_poly(s, rate, max(rates))
        for s, rate in zip((x, np.roll(x, lag)), rates, strict=True)
    ]
    reference, degraded = map(Audio.from_array, signals, rates)
    actual_lag = find_lag(reference, degraded, is_strict=True)
    assert actual_lag == lag / max(rates)
    overlap = ShiftedPair.cut(
        reference, degraded, (0, degraded.size), 0, actual_lag, 3
    ).get_overlap()
    x, y = (
        resample_poly(read_samples(a, 0, a.size), 16000, a.sample_rate)[:45000] for a in overlap
    )
    assert np.sum((x - y) ** 2) < 0.003 * np.sum(x**2)


def test_a_wrong_rate_in_the_header_is_an_error(write_audio, pair):
    write_audio("x.wav", pair[0])
    write_audio("slow.wav", resample_poly(pair[1], 3, 1))
    write_audio("padded.wav", np.pad(pair[1], (0, 96000)))
    write_audio("silent.wav", np.zeros(144000))
    for align in ("auto", "never"):
        files = ["slow.wav", "padded.wav", "silent.wav"]
        table = score(files, reference="x.wav", metrics="stoi", align=align)
        assert "3.0 times as long" in table.error[0]
        assert_close(table.stoi, [np.nan, compute_expected_score("stoi", *pair), 0], equal_nan=True)


def test_align_never_does_not_shift(pair):
    x, y = pair[0], np.pad(pair[1], (512, 0))
    row = score_pair(x, y, align="never")
    assert_close([row.lag_ms, row.stoi], [0, compute_expected_score("stoi", x, y[:48000])])


def test_a_long_pair_that_begins_in_silence(pairs):
    x, y = (np.pad(signals.ravel(), (30 * 16000, 0)) for signals in pairs)
    row = score_pair(x, np.pad(y, (1234, 0)))
    assert_close([row.lag_ms, row.stoi], [77.125, compute_expected_score("stoi", x, y)])


def assert_lags_are_detected(clean, processed):
    """Assert that each of `processed` gets its true lag and STOI, with and without latency."""
    for latency in (0, 1000):
        delayed = [np.pad(signal, (latency, 300)) for signal in processed]
        table = score(delayed, reference=[clean] * len(delayed), sample_rate=16000, metrics="stoi")
        assert_close(table.lag_ms, latency / 16, 3)
        assert_close(
            table.stoi,
            [compute_expected_score("stoi", clean, signal) for signal in processed],
            0.02,
        )


def test_hard_cases_on_synthetic_speech(pairs):
    x, rng = pairs[0][:2].ravel(), np.random.default_rng(0)
    impulse_response = np.append(1, 0.1 * rng.normal(size=8000) * np.exp(-np.arange(8000) / 1500))
    impulse_response[400] = 2  # a reflection that is stronger than the direct sound
    noisy = mix(x, speech_shaped_noise(x, rng), -20)
    hard_cases = [
        apply_vocoder(x, rng),
        apply_vocoder(x, rng, "pulses"),
        resynthesize_phase(x, rng),
        noisy,
    ]
    assert_lags_are_detected(x, [*hard_cases, reverberate(x, impulse_response, 0)])


@pytest.mark.parametrize("name", ["p232_005", "p257_023"])
def test_hard_cases_on_real_speech_and_rooms(data, name):
    x, rng = read_audio(data / "enhanced" / "clean" / f"{name}.flac"), np.random.default_rng(0)
    rooms = pd.read_csv(data / "rir" / "manifest.csv").itertuples()
    hard_cases = [
        reverberate(x, read_audio(data / "rir" / room.path), room.onset_sample) for room in rooms
    ]
    hard_cases += [
        apply_vocoder(x, rng),
        resynthesize_phase(x, rng),
        mix(x, speech_shaped_noise(x, rng), -20),
    ]
    assert_lags_are_detected(x, hard_cases)

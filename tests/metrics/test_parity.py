"""Scores match pystoi, the literal equations and an independent implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pystoi
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

import jaxstoi
from jaxstoi.dsp.resample import compute_traced_resampled_length, resample_signal
from jaxstoi.numerics import literal
from tests.conftest import read_audio
from tests.support.oracles import METRICS, assert_close, compute_expected_score, compute_score

RATES = (8000, 10000, 16000, 22050, 44100, 48000)


@pytest.mark.parametrize("rate", RATES)
def test_recorded_speech_matches_the_oracles_in_float32(data, rate):
    names = ("p232_005.flac", "p232_014.flac", "p257_023.flac")
    clean, degraded = (
        [resample_poly(read_audio(data / "enhanced" / kind / name), rate, 16000) for name in names]
        for kind in ("clean", "noisy")
    )
    table = jaxstoi.score(
        degraded, reference=clean, sample_rate=rate, metrics=METRICS, full_scale_db_spl=None
    )
    for metric in METRICS:
        pairs = zip(clean, degraded, strict=True)
        assert_close(
            table[metric], [compute_expected_score(metric, x, y, rate, None) for x, y in pairs]
        )


@pytest.mark.parametrize("rate", [10000, 16000, 44100])
def test_score_matches_the_oracles_in_float64(pair, rate, x64):
    x, y = (resample_poly(signal, rate, 16000) for signal in pair)
    table = jaxstoi.score([y], reference=[x], sample_rate=rate, metrics=METRICS)
    for metric in METRICS:
        assert_close(table[metric], compute_expected_score(metric, x, y, rate), 1e-10)


@pytest.mark.parametrize("metric", METRICS)
def test_jit_matches_the_oracles_in_float64(pair, metric, x64):
    score = jax.jit(compute_score, static_argnums=0)(metric, *pair)
    assert score.dtype == np.float64
    assert_close(score, compute_expected_score(metric, *pair), 1e-10)


def test_float32_input_stays_float32_under_x64(pair, x64):
    for function in (jaxstoi.ni_stoi, jax.jit(jaxstoi.ni_stoi, static_argnums=1)):
        assert function(np.float32(pair[1]), 16000).dtype == np.float32


@pytest.mark.parametrize("rate", [11025, 32000, 44101, 96000, 192000])
def test_stoi_matches_pystoi_at_uncommon_rates(pair, rate):
    x, y = (resample_poly(signal[:24000], rate, 16000) for signal in pair)
    assert_close(jaxstoi.stoi(x, y, rate), pystoi.stoi(x, y, rate))


@pytest.mark.parametrize("rate", [4000, 8000, 9999, 12000, 16000, 22050, 24000, 44100, 48000])
def test_resampler_matches_pystoi(rate, x64):
    signal = np.random.default_rng(rate).normal(size=rate // 2 + 7)
    expected = pystoi.utils.resample_oct(signal, 10000, rate)
    assert_close(jax.jit(resample_signal, static_argnums=1)(signal, rate), expected, 1e-12)
    assert_close(literal.resample(signal, rate), expected, 1e-12)


@given(st.integers(0, 2**29), st.sampled_from([4001, 16000, 44100, 383999]))
def test_lengths_are_resampled_without_overflow(length, rate):
    assert int(compute_traced_resampled_length(jnp.int32(length), rate)) == -(
        -length * 10000 // rate
    )


def test_scores_match_the_independent_implementation(data):
    table = pd.read_csv(data / "expected" / "scores.csv")
    paths = {name: [data / path for path in table[name]] for name in ("degraded", "reference")}
    actual = jaxstoi.score(**paths, metrics=METRICS, full_scale_db_spl=None)
    for metric in METRICS:
        assert_close(actual[metric], table[metric.replace("ni_stoi", "ni_stoi_k1")])


def test_fitting_gives_the_independent_and_the_shipped_model(data):
    model = jaxstoi.SpeechModel.fit(
        map(read_audio, sorted(data.glob("speech/*/*.flac"))), 16000, 10
    )
    np.testing.assert_allclose(model.eigenvalues[:3], [184.810, 5.31724, 2.50452], rtol=5e-6)
    assert_close(model.components[:1], jaxstoi.SpeechModel.default().components, 1e-6)
    table = pd.read_csv(data / "expected" / "scores.csv")
    actual = jaxstoi.score([data / p for p in table.degraded], model=model, full_scale_db_spl=None)
    assert_close(actual.ni_stoi, table.ni_stoi_k10)


def test_literal_version_gives_the_independent_values(data):
    row = pd.read_csv(data / "expected" / "scores.csv").iloc[2]
    x, y = read_audio(data / row.reference), read_audio(data / row.degraded)
    assert_close(compute_expected_score("ni_stoi", x, y, level=None), row.ni_stoi_k1, 1e-7)
    assert_close(
        compute_expected_score("ni_stoi_refvad", x, y, level=None), row.ni_stoi_k1_refvad, 1e-7
    )


def test_literal_version_matches_pystoi(pair):
    assert_close(literal.stoi(*pair, 16000), compute_expected_score("stoi", *pair), 1e-12)
    assert_close(literal.estoi(*pair, 16000), compute_expected_score("estoi", *pair), 1e-12)


@pytest.mark.parametrize("library", ["jax.numpy", "torch"])
def test_literal_version_runs_on_other_array_libraries(pair, library, x64):
    xp = pytest.importorskip(library)
    x, y = (signal[8000:20000].copy() for signal in pair)
    components = jaxstoi.SpeechModel.default().components
    assert_close(literal.stoi(xp.asarray(x), xp.asarray(y), 10000), pystoi.stoi(x, y, 10000), 1e-10)
    assert_close(
        literal.ni_stoi(xp.asarray(y), 10000, components),
        literal.ni_stoi(y, 10000, components),
        1e-10,
    )


@given(st.integers(0, 2**32 - 1), st.integers(9000, 48000), st.sampled_from(METRICS))
def test_random_bursts_and_gaps_match_the_oracles(seed, length, metric):
    """Levels that jump by up to 60 dB: loud frames beside quiet ones, and many removed."""
    rng = np.random.default_rng(seed)
    levels = 10 ** -np.where(np.arange(60) < 12, rng.uniform(0, 1.5, 60), rng.uniform(0, 3, 60))
    x = rng.normal(size=length) * np.repeat(levels, 800)[:length]
    y = x + rng.normal(size=length) * 10 ** rng.uniform(-3, 0)
    assert_close(compute_score(metric, x, y), compute_expected_score(metric, x, y))


@pytest.mark.parametrize("length", [4097, 4224, 4225, 4352, 4353])
def test_a_frame_that_ends_at_the_last_sample_is_excluded(length):
    x, noise = np.random.default_rng(length).normal(size=(2, length))
    assert_close(jaxstoi.stoi(x, x + noise, 10000), pystoi.stoi(x, x + noise, 10000))

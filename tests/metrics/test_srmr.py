"""SRMR and SRMR-norm against the MATLAB toolbox's values and the SciPy version."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pystoi.utils import resample_oct

import jaxstoi
from jaxstoi.metrics.srmr import activity
from jaxstoi.numerics import literal_srmr
from tests.conftest import read_audio
from tests.support.oracles import assert_lowers_at_full_precision

assert_relatively_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, equal_nan=False)
parametrize_variant = pytest.mark.parametrize("normalized", [False, True])
jitted_srmr = jax.jit(jaxstoi.srmr, static_argnames=("sample_rate", "normalized"))


@parametrize_variant
def test_scores_match_published_values_with_and_without_padding(data, normalized):
    name = "srmr_norm" if normalized else "srmr"
    table = pd.read_csv(data / "expected/scores.csv")
    matlab = pd.read_csv(data / "srmr-matlab/expected.csv")
    paths = [data / "srmr-matlab/test.wav", *(data / path for path in table.degraded)]
    expected = [matlab.set_index("metric").expected[name], *table[name]]
    signals = [read_audio(path) for path in paths]
    np.testing.assert_allclose(
        literal_srmr.srmr(signals[0], 16000, normalized), expected[0], rtol=1e-9
    )
    assert_relatively_close(jaxstoi.score(paths, metrics="srmr,srmr_norm")[name], expected)
    lengths = np.array([signal.size for signal in signals])
    padded = np.stack(
        [np.pad(s, (0, lengths.max() - s.size), constant_values=np.nan) for s in signals]
    )
    for function in (jaxstoi.srmr, jitted_srmr):
        assert_relatively_close(
            function(padded, 16000, lengths=lengths, normalized=normalized), expected
        )


@parametrize_variant
@pytest.mark.parametrize("rate", [8000, 44100])
def test_other_sample_rates_match_the_oracle(pairs, rate, normalized):
    signal = resample_oct(pairs[0][0], rate, 16000)
    oracle_arguments = (
        (signal, rate) if rate == 8000 else (resample_oct(signal, 16000, rate), 16000)
    )
    scores = [
        function(signal, rate, normalized=normalized) for function in (jaxstoi.srmr, jitted_srmr)
    ]
    assert_relatively_close(scores, literal_srmr.srmr(*oracle_arguments, normalized))


@given(
    st.lists(
        st.tuples(st.integers(0, 4000), st.sampled_from([30, 399, 400, 401, 900])), max_size=4
    ),
    st.integers(50, 5000),
)
def test_pause_removal_matches_the_toolbox(gaps, block_size):
    signal = np.linspace(0.5, 1, 5000, dtype=np.float32)
    for start, size in gaps:
        signal[start : start + size] *= 1e-4
    expected = literal_srmr.remove_pauses(signal, 8000)
    blocks = np.split(signal, range(block_size, 5000, block_size))
    runs = activity.find_active_runs(blocks, signal.max(), 8000)
    np.testing.assert_array_equal(
        np.concatenate(list(activity.extract_runs(blocks, runs))), expected
    )
    speech, sample_count = jax.jit(activity.remove_pauses, static_argnums=2)(
        signal, signal.max(), 8000
    )
    np.testing.assert_array_equal(np.asarray(speech)[:sample_count], expected)


def test_silent_non_finite_short_and_scaled_items(pair):
    y = np.tile(pair[1][:24000], (7, 1)).astype(np.float32)
    y[1], y[2, 5], y[3, 3000:], y[4], y[5] = 0, np.inf, 0, 1e-6 * y[4], 32768 * y[5]
    lengths = np.array([24000] * 6 + [0])
    for function in (jaxstoi.srmr, jitted_srmr):
        scores = np.asarray(function(y, 16000, lengths=lengths))
        assert np.isnan(scores).tolist() == [False, True, True, True, False, False, True]
        assert_relatively_close(scores[[0, 4, 5]], literal_srmr.srmr(y[0].astype(float), 16000))
    lengths[0] = 20000
    gradient = jax.grad(
        lambda y: jax.numpy.nansum(jitted_srmr(y, 16000, lengths=lengths, normalized=True))
    )(y)
    assert np.isfinite(gradient).all()
    assert gradient[0, :20000].any()
    assert not gradient[0, 20000:].any()
    assert jaxstoi.srmr(y[:0], 16000).shape == (0,)


def test_the_gradient_matches_differences_of_the_oracle(pair, x64):
    y = pair[1][:24000] * np.hanning(24000) ** 0.25
    gradient = np.asarray(jax.grad(jitted_srmr)(y, 16000))
    step = 1e-8 * gradient / gradient.std()
    forward, backward = (literal_srmr.srmr(y + sign * step, 16000) for sign in (1, -1))
    np.testing.assert_allclose(gradient @ step, (forward - backward) / 2, rtol=2e-3)


def test_long_file_is_scored_with_other_metrics(pairs, write_audio, as_accelerator):
    long_signal = write_audio("y/a.flac", np.tile(pairs[0].ravel(), 7)[::2], 8000)
    write_audio("y/b.flac", np.zeros(16000))
    table = jaxstoi.score("y", metrics="srmr_norm,ni_stoi")
    assert_relatively_close(
        table.srmr_norm[0], literal_srmr.srmr(long_signal, 8000, normalized=True)
    )
    assert table.error.tolist() == [None, "the degraded signal is silent"]


def test_gradient_lowers_at_full_precision():
    function = jax.value_and_grad(lambda y: jaxstoi.srmr(y, 16000).sum())
    assert_lowers_at_full_precision(function, jax.ShapeDtypeStruct((2, 16000), np.float32))

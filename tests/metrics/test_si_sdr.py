"""SI-SDR against fast_bss_eval, and at its limits."""

import fast_bss_eval
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pystoi.utils import resample_oct

from jaxstoi import score, si_sdr, si_sdr_loss
from tests.support.oracles import assert_close

jitted_si_sdr = jax.jit(si_sdr, static_argnames="zero_mean")


def compute_expected(x, y, zero_mean=False):
    x, y = (np.array(signal, float)[None] for signal in (x, y))
    return fast_bss_eval.numpy.si_sdr(
        x / np.abs(x).max(), y / np.abs(y).max(), zero_mean=zero_mean
    )[0]


@given(
    st.integers(-40, 90),
    st.sampled_from([1e-25, 1, 32768, 1e25]),
    st.sampled_from([48000, 600_000]),  # the longer is scored blockwise
    st.booleans(),
)
def test_scores_match_fast_bss_eval_at_any_snr_gain_and_length(pair, snr_db, gain, size, zero_mean):
    x, noise = np.resize(pair[0], size) + 0.01, np.random.default_rng(0).normal(size=size) + 0.3
    x, y = np.float32(x), np.float32(gain * (x + noise * x.std() * 10 ** (-snr_db / 20)))
    scores = [function(x, y, zero_mean=zero_mean) for function in (si_sdr, jitted_si_sdr)]
    assert_close(scores, compute_expected(x, y, zero_mean), 2e-3)


def test_float64_matches_fast_bss_eval(pair, x64):
    assert_close(si_sdr(*pair), compute_expected(*pair), 1e-10)


@pytest.mark.parametrize("size", [48000, 600_000])
def test_scores_are_clipped_to_100_db_or_nan(pair, size):
    x = np.resize(np.float32(pair[0]), size)
    references = np.stack([x, x, x, 0 * x, x, 0 * x + 0.3])
    outputs = np.stack([-3 * x, 0 * x, 0 * x + 0.1, x, np.append(x[1:], np.float32(np.nan)), x])
    for function in (si_sdr, jitted_si_sdr):
        scores = function(references, outputs, zero_mean=True)
        assert_close(scores, [100, -100, -100, np.nan, np.nan, np.nan], equal_nan=True)
        scores = function(references, outputs)[np.r_[0, 1, 3, 4]]
        assert_close(scores, [100, -100, np.nan, np.nan], equal_nan=True)


def test_a_silent_output_counts_in_the_loss_and_a_silent_reference_does_not(pair):
    x, y = np.float32(pair)
    batch = np.stack([x, x, 0 * x, x]), np.stack([y, 0 * y, y, x])
    loss, gradient = jax.value_and_grad(si_sdr_loss, 1)(*batch)
    assert_close(loss, -(compute_expected(x, y) - 100 + 100) / 3, 1e-4)
    assert np.asarray(gradient).any(1).tolist() == [True, False, False, False]


def test_channels_last_stereo_is_rejected():
    with pytest.raises(ValueError, match=r"\(16000, 2\).*last axis.*3 samples\."):
        si_sdr(np.ones((16000, 2)), np.ones((16000, 2)))


def test_files_that_are_long_short_or_of_two_rates(pair, write_audio):
    signals = {"long": [np.tile(s, 25) for s in pair], "short": [s[9000:9500] for s in pair]}
    expected = [
        compute_expected(write_audio(f"x/{n}.flac", x), write_audio(f"y/{n}.flac", y))
        for n, (x, y) in signals.items()
    ]
    x, y = (
        write_audio("x/two.wav", resample_oct(pair[0], 3, 1), 48000),
        write_audio("y/two.wav", pair[1]),
    )
    table = score("y", reference="x", metrics="si_sdr")
    assert_close(table.si_sdr, [*expected, compute_expected(resample_oct(x, 1, 3), y)], 1e-4)
    assert table.error.isna().all()


def test_a_large_batch_of_tiny_items():
    x, noise = np.random.default_rng(0).normal(size=(2, 36351, 32)).astype(np.float32)
    y = x + np.float32(0.3) * noise
    assert_close(si_sdr(x, y), fast_bss_eval.numpy.si_sdr(x[:, None], y[:, None])[:, 0], 1e-3)

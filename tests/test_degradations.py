"""The public helpers that make noisy, reverberant and masked speech."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal as sig

from jaxstoi import degradations
from tests.support.oracles import assert_close, compute_expected_score


def compute_level_db(signal):
    return 20 * np.log10(signal.std())


@given(snr_db=st.floats(-60, 60), size=st.integers(2, 99999))
def test_mix_has_requested_snr_for_any_noise_length(pair, snr_db, size):
    mixture = degradations.mix(pair[0], np.random.default_rng(size).normal(size=size), snr_db)
    assert_close(compute_level_db(pair[0]) - compute_level_db(mixture - pair[0]), snr_db)


def test_speech_shaped_noise_is_stationary_with_speech_spectrum(pair):
    noise = degradations.speech_shaped_noise(pair[0], np.random.default_rng(0))
    speech_bands, noise_bands = (sig.welch(s, nperseg=64)[1][1:16] for s in (pair[0], noise))
    assert_close(10 * np.log10(noise_bands / speech_bands), 0, 1)
    assert np.ptp([compute_level_db(block) for block in np.split(noise, 6)]) < 2


def test_babble_equalises_talker_levels():
    time = np.arange(1000)
    talkers = [gain * np.sin(2 * np.pi * time / period) for gain, period in [(1, 10), (100, 8)]]
    spectrum = np.abs(np.fft.rfft(degradations.babble(talkers, 4000, np.random.default_rng(0))))
    assert_close(spectrum[[400, 500]], 2000 * 2**0.5)


def test_room_response_has_requested_decay_and_adds_no_delay():
    response = degradations.room_response(0.5, 16000, np.random.default_rng(0), drr_db=6)
    decay_db = 10 * np.log10(np.cumsum(response[::-1] ** 2)[::-1])
    assert_close([decay_db[1], decay_db[1] - decay_db[4000]], [-6, 30], 1)
    impulse = np.eye(9000)[50]
    assert_close(
        degradations.reverberate(impulse, np.r_[np.zeros(99), response])[50:8050], response
    )


@pytest.mark.parametrize(
    "apply_mask", [degradations.ideal_binary_mask, degradations.target_binary_mask]
)
def test_binary_masks_make_noise_intelligible(pair, apply_mask):
    clean, noise = pair[0], pair[1] - pair[0]
    is_nonzero = np.abs(clean) > 0  # where the speech is exactly zero, no criterion is met
    unprocessed = apply_mask(clean, noise, 16000, 0, -np.inf)
    assert_close(unprocessed[is_nonzero], degradations.mix(clean, noise, 0)[is_nonzero])
    assert not apply_mask(clean, noise, 16000, 0, 99).any()
    assert compute_expected_score("stoi", clean, degradations.mix(clean, noise, -60)) < 0.5
    assert compute_expected_score("stoi", clean, apply_mask(clean, noise, 16000, -60, -5)) > 0.7


def test_errors_name_the_invalid_signal():
    with pytest.raises(ValueError, match="noise is silent"):
        degradations.mix(np.ones(9), np.zeros(9), 0)
    with pytest.raises(ValueError, match=r"speech must be 1-D floats.*\(9, 2\)"):
        degradations.mix(np.ones((9, 2)), np.ones(9), 0)

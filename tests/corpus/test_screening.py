"""The alignment check that lets most pairs skip the lag search."""

from unittest.mock import Mock

import numpy as np
import pytest
from scipy import signal

from jaxstoi.corpus.preprocessing import blocks, lags
from jaxstoi.corpus.preprocessing.planning import plan_recordings
from jaxstoi.corpus.preprocessing.plans import PreprocessingOptions, Recording
from jaxstoi.degradations import reverberate, room_response
from jaxstoi.engine.audio import Audio
from jaxstoi.io.audio.refs import AudioRef

RATE = 16000


def add_noise(samples, snr_db):
    deviation = samples.std() * 10 ** (-snr_db / 20)
    return samples + np.random.default_rng(1).normal(0, deviation, samples.size)


def is_aligned(reference, degraded, degraded_rate=RATE):
    pair = Audio.from_array(reference, RATE), Audio.from_array(degraded, degraded_rate)
    return lags.find_on_time_pairs([pair])[0]


@pytest.fixture
def search_spy(monkeypatch):
    monkeypatch.setattr(lags, "_search_excerpt", spy := Mock(wraps=lags._search_excerpt))
    return spy


@pytest.mark.parametrize("degraded_rate", [RATE, 44100])
@pytest.mark.parametrize("snr_db", [-10, 15])
def test_a_long_pair_in_noise_needs_no_search(long_pair, search_spy, snr_db, degraded_rate):
    x = long_pair[0]
    y = signal.resample_poly(add_noise(x, snr_db), degraded_rate, RATE)
    assert is_aligned(x, y, degraded_rate)
    assert not search_spy.called


def test_long_reverberant_pair_needs_no_search(long_pair, search_spy):
    x = long_pair[0]
    assert is_aligned(x, reverberate(x, room_response(0.5, RATE, np.random.default_rng(0)), 0))
    assert not search_spy.called


@pytest.mark.parametrize("lag", [8, 80, 640, -8000])
@pytest.mark.parametrize("snr_db", [-5, 15])
def test_two_delayed_seconds_in_a_long_pair_are_detected(long_pair, lag, snr_db):
    x = np.tile(long_pair[0], 3)
    y, span = x.copy(), slice(50 * RATE, 52 * RATE)
    y[span] = np.roll(x, lag)[span]
    assert not is_aligned(x, add_noise(y, snr_db))


def test_lag_zero_must_be_the_first_arrival_to_a_sample(long_pair):
    x = long_pair[0]
    assert not is_aligned(x, add_noise(np.roll(x, 1), 0))
    assert not is_aligned(x, x + 0.9 * np.roll(x, -40))


@pytest.mark.parametrize("gain, snr_db", [(0.8, 5), (0.5, 15)])
@pytest.mark.parametrize("seconds", [8, 30])
def test_weaker_earlier_arrival_counts_as_misaligned(long_pair, seconds, gain, snr_db):
    x = long_pair[0][: seconds * RATE]
    assert not is_aligned(x, add_noise(x + gain * np.roll(x, -64), snr_db))


def test_searched_fraction_is_relative_to_all_tested_blocks(long_pair, search_spy):
    x = np.tile(long_pair[0].astype(np.float32), 7)  # 94 blocks
    y = x.copy()
    for start in range(10, 240, 60):  # seven blocks have a gap: over 10% of 64
        y[start * RATE : (start + 3) * RATE] = 0
    search_spy.return_value = None
    y = add_noise(y, 20)
    assert is_aligned(x, y)
    assert search_spy.call_count >= 4 * 4
    search_spy.return_value = 0.04
    assert not is_aligned(x, y)


def test_delayed_pair_is_screened_once_at_each_lag(long_pair, monkeypatch):
    spy = Mock(wraps=blocks.find_unconfirmed_blocks)
    monkeypatch.setattr(blocks, "find_unconfirmed_blocks", spy)
    x, y = (AudioRef(Audio.from_array(s, RATE)) for s in (long_pair[0], np.roll(long_pair[1], 160)))
    options = PreprocessingOptions(("reference",), has_references=True)
    (plan,) = plan_recordings([Recording(0, (y,), (x,), None, None)], options, 2**24)
    assert (plan.records["lag_ms"].item(), spy.call_count) == (10, 2)


def test_short_pairs_of_several_lengths_are_screened_together(long_pair):
    x, y = long_pair[0], np.roll(long_pair[1], 800)
    sizes = RATE // 2, RATE, 3 * RATE, 7 * RATE
    pairs = [(Audio.from_array(x[:n], RATE), Audio.from_array(y[:n], RATE)) for n in sizes]
    pairs.append((pairs[2][0], pairs[2][0]))
    assert lags.find_on_time_pairs(pairs).tolist() == [False] * 4 + [True]

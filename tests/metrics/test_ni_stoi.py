"""NI-STOI's scale, its threshold noise and its speech model."""

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxstoi
from jaxstoi import SpeechModel, ni_stoi
from jaxstoi.metrics.stoi.threshold_noise import get_noise_table
from jaxstoi.numerics import literal
from tests.support.oracles import assert_close, compute_expected_score
from train.ni_stoi_scale import compute_mean_scores

ISO_226 = [19.0, 15.3, 12.1, 9.2, 6.8, 4.8, 3.3, 2.4, 2.4, 3.3, 2.1, -0.6, -3.7, -5.7, -5.5]


# From an independent implementation, on the same talkers.
EXPECTED_MEANS = {
    "clean": 0.92,
    **{"10 dB SNR": 0.89, "0 dB SNR": 0.82, "-5 dB SNR": 0.77, "-10 dB SNR": 0.73},
    **{"20 dB down": 0.92, "40 dB down": 0.89, "60 dB down": 0.80, "80 dB down": 0.71},
    "noise": 0.70,
    "babble": 0.89,
    "modulated noise": 0.89,
    "competing talker": 0.92,
    "backwards": 0.92,
    "muted, with a reference": 0.78,
    "muted, without a reference": 0.93,
}


def test_mean_scores_match_an_independent_implementation(data):
    means = compute_mean_scores(data).to_dict()
    assert means.keys() == EXPECTED_MEANS.keys()
    assert all(abs(means[name] - expected) < 0.02 for name, expected in EXPECTED_MEANS.items()), (
        means
    )


def test_threshold_noise_is_gaussian_at_the_iso_226_levels():
    noise = get_noise_table()
    band_powers = (
        np.mean(literal.compute_envelopes(noise) ** 2, axis=1)
        * 2
        / (512 * np.sum(literal.WINDOW**2))
    )
    assert_close(10 * np.log10(band_powers), ISO_226, 0.5)

    power = 2 * np.abs(np.fft.rfft(noise) / noise.size) ** 2
    edges = np.searchsorted(
        np.fft.rfftfreq(noise.size, 1e-4), 150 * 2 ** (np.arange(-1, 30, 2) / 6)
    )
    assert_close(10 * np.log10(np.add.reduceat(power, edges)[:-1]), ISO_226, 0.5)
    assert_close(np.mean(noise**4) / np.mean(noise**2) ** 2, 3, 0.1)  # Gaussian


@pytest.mark.parametrize("gain", [1, 1e-3, 1e-30])
def test_threshold_noise_masks_quiet_speech(pairs, gain):
    speech = np.concatenate(pairs[0]) * gain  # longer than the noise's period
    score = ni_stoi(speech, 16000)
    assert_close(score, compute_expected_score("ni_stoi", speech, speech * max(1, 1e-12 / gain)))
    assert_close(ni_stoi(speech / gain, 16000, full_scale_db_spl=100 + 20 * np.log10(gain)), score)


def test_a_key_selects_the_noise_offset(pairs):
    quiet, key = pairs[0] * 1e-4, jax.random.key(1)
    offset = int(jax.random.randint(key, (), 0, get_noise_table().size, np.int32))
    components, noise = SpeechModel.default().components, np.roll(get_noise_table(), -offset) * 1e-5
    expected = [literal.ni_stoi(y, 16000, components, noise=noise) for y in quiet]
    assert_close(ni_stoi(quiet, 16000, key=key), expected)
    assert np.abs(ni_stoi(quiet, 16000) - np.array(expected)).max() > 1e-4


@pytest.fixture(scope="module")
def full_model(pairs):
    return SpeechModel.fit(pairs[0], 16000, components=450)


@pytest.mark.parametrize("selection", [slice(1), slice(1, 2), slice(10), slice(450)])
def test_any_subset_of_components_matches_the_oracle(pair, full_model, selection):
    model = SpeechModel(full_model.components[selection], full_model.eigenvalues)
    assert_close(
        ni_stoi(pair[1], 16000, model=model), compute_expected_score("ni_stoi", *pair, model=model)
    )


def test_fit_is_the_eigendecomposition_of_eq_5(pairs, full_model):
    vectors = full_model.components.reshape(450, 450)
    assert_close(vectors @ vectors.T, np.eye(450), 1e-10)
    assert (np.diff(full_model.eigenvalues) <= 0).all()
    assert_close(
        vectors.T * full_model.eigenvalues @ vectors, literal.compute_covariance(pairs[0], 16000)
    )


def test_fit_streams_long_and_short_signals(pairs):
    signals = [np.tile(pairs[0].ravel(), 5), pairs[1][0]]
    model = SpeechModel.fit(iter([*signals, np.zeros(20000), np.ones(10)]), 16000)
    assert_close(
        model.eigenvalues,
        np.linalg.eigvalsh(literal.compute_covariance(signals, 16000))[::-1],
        1e-4,
    )


@pytest.mark.parametrize(
    ("signals", "components", "message"),
    [
        ([], 1, "nothing to fit"),
        ([np.zeros(16000)], 1, "nothing to fit"),
        ([np.ones(16000), np.full(16000, np.nan)], 1, "signal 1 holds NaN"),
        ([np.ones((16000, 2))], 1, "1-D"),
        ([np.ones(16000)], 451, "1 to 450"),
    ],
)
def test_fit_rejects_invalid_arguments(signals, components, message):
    with pytest.raises(ValueError, match=message):
        SpeechModel.fit(signals, 16000, components)


def test_a_saved_model_loads_unchanged(full_model, tmp_path):
    full_model.save(tmp_path / "model.safetensors")
    loaded = SpeechModel.load(tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, loaded, full_model)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a jaxstoi speech_model"),
        ({"kind": "speech_model", "format_version": "3"}, "upgrade"),
        ({"kind": "speech_model", "format_version": "1"}, r"\(K, 15, 30\)"),
    ],
)
def test_load_rejects_other_files(tmp_path, metadata, message):
    safetensors.numpy.save_file({"components": np.ones(3)}, tmp_path / "other", metadata)
    with pytest.raises(ValueError, match=message):
        SpeechModel.load(tmp_path / "other")
    with pytest.raises(ValueError, match="safetensors"):
        SpeechModel.load(__file__)


def test_invalid_model_and_level_are_rejected(pair):
    with pytest.raises(TypeError, match=r"SpeechModel\.load"):
        ni_stoi(pair[1], 16000, model="model.safetensors")
    with pytest.raises(ValueError, match="finite"):
        jaxstoi.ni_stoi(pair[1], 16000, full_scale_db_spl=np.nan)

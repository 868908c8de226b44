"""`predict_stoi`: its arithmetic against a literal version, and its estimates against pystoi."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

import jaxstoi
from jaxstoi import StoiPredictor, degradations, predict_stoi
from jaxstoi.metrics.stoi.predictor_model import DEFAULT_PATH
from jaxstoi.numerics import literal
from tests.conftest import EXAMPLES, ROOT, read_audio
from tests.support.commands import parse_table, run_command
from tests.support.oracles import (
    assert_close,
    assert_lowers_at_full_precision,
    compute_expected_score,
)
from tests.support.predictor_oracle import (
    detect_speech,
    find_worst_stretch,
    predict_map,
    predict_scores,
)
from train.material import Material
from train.predictor import trials

PREDICTED_COLUMNS = ["predicted_stoi", "predicted_estoi"]
WORST_COLUMNS = ["worst_stoi", "worst_start", "worst_end"]


@pytest.fixture(scope="module")
def other_model():
    arrays = StoiPredictor.default().arrays
    return StoiPredictor(arrays | {"output_bias": arrays["output_bias"] - 1})


@given(
    st.integers(0, 2),
    st.integers(12000, 48000),
    st.sampled_from([0, 1e3, np.nan]),
    st.integers(-6, 4),
)
def test_scores_are_invariant_to_padding_and_level(pairs, index, length, padding, exponent):
    for signal in (pairs[0][index], pairs[1][index]):
        padded = np.where(np.arange(48000) < length, signal * 10.0**exponent, padding)
        frame_indices, _ = detect_speech(literal.resample(signal[:length], 16000))
        is_too_short = len(frame_indices) <= 30
        expected_scores = [np.nan] * 2 if is_too_short else predict_scores(signal[:length])
        scores = predict_stoi(padded, 16000, lengths=length)
        assert_close(scores, expected_scores, equal_nan=is_too_short)


def test_zero_padding_without_lengths_changes_scores_little(pair):
    assert_close(predict_stoi(np.pad(pair[1], (0, 200000)), 16000), predict_scores(pair[1]), 0.01)


def test_host_jit_and_accelerator_paths_match_the_oracle(pairs, request):
    signals, lengths = np.stack(pairs), np.array([[48000, 30000, 20001]])
    expected = [
        [predict_scores(s[:n]) for s, n in zip(row, lengths[0], strict=True)] for row in signals
    ]
    function = lambda y, n: predict_stoi(y, 16000, lengths=n)  # noqa: E731
    results = [
        function(signals, lengths),
        jax.jit(jax.vmap(function, (0, None)))(signals, lengths[0]),
    ]
    request.getfixturevalue("as_accelerator")
    for result in [*results, function(signals, lengths)]:
        assert_close(np.stack([result.stoi, result.estoi], -1), expected)


def test_scores_at_44100_hz_match_the_oracle(pair):
    signal = resample_poly(pair[1], 441, 160)
    assert_close(predict_stoi(signal, 44100), predict_scores(signal, 44100))
    assert_close(predict_stoi(signal, 44100), predict_scores(pair[1]), 2e-3)


@pytest.mark.parametrize("seconds", [44.1, 72, 108])
def test_blockwise_scores_match_the_oracle(pairs, write_audio, seconds):
    gains = np.repeat([1, 0.3, 0.001, 1, 0.1, 2], 6 * 48000)
    signal = np.tile(np.concatenate([pairs[1].ravel(), pairs[0].ravel()]), 6) * gains / 4
    signal = write_audio("long.flac", signal[: round(seconds * 16000)])
    row = jaxstoi.score(
        "long.flac", metrics=["ni_stoi", *PREDICTED_COLUMNS], worst_stretch=True
    ).iloc[0]
    assert_close(row.worst_stoi, find_worst_stretch(signal)[0])
    assert_close(row[PREDICTED_COLUMNS], predict_scores(signal))
    assert_close(row.ni_stoi, compute_expected_score("ni_stoi", signal, signal))


def test_estimates_are_weighted_means_of_the_map(pairs):
    lengths = np.array([48000, 20001, 100])
    function = lambda y: predict_stoi(y, 16000, lengths=lengths, return_map=True)  # noqa: E731
    for result in (function(pairs[1]), jax.jit(function)(pairs[1])):
        maps = np.stack([result.local_stoi, result.local_estoi, result.speech, result.seconds], 1)
        for item, length in enumerate(lengths[:2]):
            expected = predict_map(pairs[1][item, :length])
            assert_close(maps[item, :, : expected.shape[1]], expected, 5e-5)
            assert np.isnan(maps[item, :, expected.shape[1] :]).all()
            assert_close(result.stoi[item], np.average(expected[0], weights=expected[2]))
        assert np.isnan(maps[2]).all()


@pytest.fixture
def noisy_span_signal(pairs, write_audio):
    """Nine seconds of speech, with noise from 4.2 to 5.4 s."""
    speech, time = np.concatenate(pairs[0]), np.arange(9 * 16000) / 16000
    noise = np.random.default_rng(0).normal(size=time.size) * speech.std() * 2
    return write_audio("noisy_span.wav", (speech + noise * (abs(time - 4.8) < 0.6)) / 4)


def test_score_finds_the_worst_stretch(noisy_span_signal, write_audio):
    short, _ = (
        write_audio("short.wav", noisy_span_signal[8000:20000]),
        write_audio("silent.wav", 0 * noisy_span_signal),
    )
    files = ["noisy_span.wav", "short.wav", "silent.wav"]
    table = parse_table(run_command("score", *files, "-m", "ni_stoi", "--worst-stretch"))
    assert list(table)[1:6] == ["ni_stoi", "predicted_stoi", *WORST_COLUMNS]
    assert_close(
        table[WORST_COLUMNS],
        [find_worst_stretch(noisy_span_signal), find_worst_stretch(short), [np.nan] * 3],
        1e-3,
        equal_nan=True,
    )
    assert 4 < table.worst_start[0] < table.worst_end[0] < 5.6
    assert table.worst_stoi[0] < table.predicted_stoi[0] - 0.15

    table = jaxstoi.score("noisy_span.wav", window=3, worst_stretch=True, output="a.csv")
    assert_close(
        table[WORST_COLUMNS].iloc[1],
        find_worst_stretch(noisy_span_signal[48000:96000]) + np.array([0, 3, 3]),
        1e-3,
    )
    resumed = jaxstoi.score("noisy_span.wav", window=3, output="a.csv", resume=True)
    assert_close(resumed[WORST_COLUMNS], table[WORST_COLUMNS], 0)
    jaxstoi.score("noisy_span.wav", output="b.csv")
    with pytest.raises(ValueError, match="worst_stretch was"):
        jaxstoi.score("noisy_span.wav", output="b.csv", resume=True, worst_stretch=True)


def test_inspect_marks_the_worst_stretch(noisy_span_signal):
    panel = next(p for p in jaxstoi.inspect("noisy_span.wav").axes if "predicted" in p.get_title())
    (mark,), (dots,), (_, start, end) = (
        panel.patches,
        panel.collections,
        find_worst_stretch(noisy_span_signal),
    )
    assert_close([mark.get_x(), mark.get_width()], [start, end - start], 1e-3)
    values, _, _, seconds = predict_map(noisy_span_signal)
    assert_close(dots.get_offsets()[:, 1], values, 1e-4)
    assert_close(dots.get_offsets()[:, 0], seconds, 0.013)


@given(st.integers(0, 2**32 - 1), st.integers(0, 2))
def test_a_transient_changes_the_estimate_little(pairs, seed, index):
    speech = pairs[0][index]
    bumped = trials.ARTIFACTS["With a bump"](speech, np.random.default_rng(seed))
    assert_close(predict_stoi(bumped, 16000).stoi, predict_stoi(speech, 16000).stoi, 0.05)


def test_a_transient_that_masks_speech_for_ni_stoi_leaves_a_prediction(pair, write_audio):
    speech = np.tile(pair[0], 12) / 300
    speech[2000:2400] += 0.9 * np.hanning(400) * np.sin(np.arange(400) * 0.1)
    table = jaxstoi.score([speech[:48000], speech], sample_rate=16000)
    assert table.ni_stoi.isna().all()
    assert_close(
        table.predicted_stoi, [predict_scores(speech[:48000])[0], predict_scores(speech)[0]]
    )
    titles = [p.get_title() for p in jaxstoi.inspect(speech[:48000], sample_rate=16000).axes]
    assert "ni_stoi has no score" in titles


def test_gradients_match_differences_of_the_oracle(pair, x64):
    model, y = StoiPredictor.default(), pair[1][4000:28000]
    model = jax.tree.map(np.float64, model)
    rng = np.random.default_rng(0)
    perturbations = jax.tree.map(lambda a: rng.normal(size=a.shape) * 1e-9, (y, model))
    plus, minus = (
        jax.tree.map(lambda a, b, s=s: a + s * b, (y, model), perturbations) for s in (1, -1)
    )
    expected = (
        predict_scores(plus[0], model=plus[1]) - predict_scores(minus[0], model=minus[1])
    ) / 2
    function = lambda y, model: jnp.stack(predict_stoi(y, 16000, model=model))  # noqa: E731
    jacobians = jax.jit(jax.jacrev(function, (0, 1)))(y, model)
    terms = jax.tree.map(lambda s, c: np.reshape(s, (2, -1)) @ c.ravel(), jacobians, perturbations)
    np.testing.assert_allclose(sum(jax.tree.leaves(terms)), expected, rtol=1e-3)


def test_invalid_items_are_nan_with_finite_gradients(pair):
    y, time = pair[1], np.arange(48000)
    valid_signals = [
        np.where(time < 30000, y, np.nan),
        np.where(time // 9000 == 1, 0, y),
        0 * y + 0.5,
    ]
    signals, lengths = (
        np.stack([*valid_signals, 0 * y, y]),
        np.array([30000, 48000, 48000, 48000, 100]),
    )

    def sum_scores(signals):
        scores = predict_stoi(signals, 16000, lengths=lengths).stoi
        return jnp.nansum(scores), scores

    gradient, scores = jax.jit(jax.grad(sum_scores, has_aux=True))(signals)
    assert np.isfinite(gradient).all()
    assert gradient[0, :30000].any()
    assert not gradient[0, 30000:].any()
    for result in (scores, sum_scores(signals)[1]):
        assert np.isnan(result).tolist() == [False, False, False, True, True]
    assert np.isnan(predict_stoi(np.append(y, np.inf), 16000)).all()
    assert predict_stoi(np.zeros((0, 16000)), 16000).estoi.shape == (0,)


def test_gradient_lowers_for_accelerators():
    function = jax.value_and_grad(lambda y: predict_stoi(y, 16000).estoi.sum())
    assert_lowers_at_full_precision(function, jax.ShapeDtypeStruct((2, 16000), np.float32))


def test_models_are_saved_loaded_and_validated(pair, other_model, tmp_path):
    assert DEFAULT_PATH.stat().st_size < 2e6
    other_model.save(path := tmp_path / "model.safetensors")
    result = run_command("score", EXAMPLES / "noisy", "-r", EXAMPLES / "clean", "--model", path)
    for _, row in parse_table(result).iterrows():
        assert_close(
            row.predicted_stoi, predict_scores(read_audio(row.degraded), model=other_model)[0]
        )
    StoiPredictor({"frame": np.ones(3)}).save(path)
    with pytest.raises(ValueError, match="shapes"):
        StoiPredictor.load(path)
    with pytest.raises(ValueError, match="shapes"):
        predict_stoi(pair[1], 16000, model=StoiPredictor({}))
    with pytest.raises(TypeError, match="must be a StoiPredictor"):
        predict_stoi(pair[1], 16000, model=jaxstoi.SpeechModel.default())


def test_a_run_is_not_resumed_with_other_weights(other_model, tmp_path):
    jaxstoi.score(EXAMPLES / "noisy", output=tmp_path / "a.csv")
    with pytest.raises(ValueError, match="predictor was"):
        jaxstoi.score(EXAMPLES / "noisy", output=tmp_path / "a.csv", model=other_model, resume=True)


def test_a_run_without_the_predictor_can_be_resumed_or_calibrated(tmp_path):
    jaxstoi.score(EXAMPLES / "noisy", metrics="ni_stoi", output=tmp_path / "a.csv")
    resumed = jaxstoi.score(EXAMPLES / "noisy", output=tmp_path / "a.csv", resume=True)
    assert list(resumed)[:3] == ["degraded", "ni_stoi", "seconds"]
    with pytest.raises(ValueError, match="metrics was"):
        jaxstoi.score(EXAMPLES / "noisy", output=tmp_path / "a.csv", resume=True, metrics="srmr")
    calibration_without_metric = jaxstoi.Calibration(-9, 7)
    with pytest.raises(ValueError, match="does not say which metric it maps"):
        jaxstoi.score(EXAMPLES / "noisy", model=calibration_without_metric)
    table = jaxstoi.score(EXAMPLES / "noisy", metrics="ni_stoi", model=calibration_without_metric)
    assert "ni_stoi_calibrated" in table


def test_predicted_stoi_is_a_documented_default_without_a_reference():
    result = run_command("score", EXAMPLES / "noisy")
    assert list(parse_table(result))[:3] == ["degraded", "ni_stoi", "predicted_stoi"]
    text = " ".join(run_command("score", "--help").output.split())
    assert all(part in text for part in ("model's estimate", "which of two talkers"))


@pytest.fixture(scope="module")
def holdout_material(data):
    return Material.load(data, "test")


def test_estimates_follow_pystoi_on_unseen_talkers_and_noises(holdout_material):
    """Checks the mean over talkers per noise and SNR. `train.predictor.assess` checks each file."""
    rng = np.random.RandomState(0)
    voices = [voice[:96000] for voice in list(holdout_material.speech.values())[::5]]
    for name, noise in holdout_material.recordings.items():
        for snr_db in (-8, 3, 15):
            noisy = [
                degradations.mix(x, degradations.excerpt(noise, x.size, rng), snr_db)
                for x in voices
            ]
            table = jaxstoi.score(noisy, sample_rate=16000, metrics="predicted_stoi")
            expected_mean = np.mean(
                [compute_expected_score("stoi", *pair) for pair in zip(voices, noisy, strict=True)]
            )
            assert abs(table.predicted_stoi.mean() - expected_mean) < 0.08, (name, snr_db)


def test_garbled_and_coded_speech_score_below_clean_speech(holdout_material):
    voices, rng = list(holdout_material.speech.values())[::6], np.random.default_rng(0)

    def degrade_and_score(degradation_name):
        signals = [trials.ARTIFACTS[degradation_name](voice, rng) for voice in voices]
        return signals, jaxstoi.score(signals, sample_rate=16000).predicted_stoi

    assert degrade_and_score("Backwards")[1].max() < 0.65
    assert degrade_and_score("Shuffled")[1].max() < 0.65
    coded, estimates = degrade_and_score("Opus at 6 kb/s")
    expected_scores = [
        compute_expected_score("stoi", *pair) for pair in zip(voices, coded, strict=True)
    ]
    assert (estimates - expected_scores).abs().mean() < 0.04


def test_babble_gets_a_low_estimate(holdout_material, write_audio):
    voices, rng = list(holdout_material.speech.values()), np.random.RandomState(0)
    babble = degradations.babble(voices[::7][:8], 160000, rng) * 0.02
    for noise in (babble, *holdout_material.recordings.values()):
        assert predict_stoi(noise, 16000).stoi < 0.45
    assert jaxstoi.score(voices, sample_rate=16000).predicted_stoi.mean() > 0.95

    speech = np.resize(voices[3], babble.size)
    noisy = degradations.mix(speech, rng.normal(size=babble.size), 5)
    write_audio("ears.wav", np.c_[babble, noisy])
    assert jaxstoi.score("ears.wav").channel[0] == 1


def test_the_recipe_trains_on_clean_speech_only(pairs, write_audio, tmp_path):
    for index, speech in enumerate(pairs[0]):
        write_audio(f"speech/{index}.flac", speech)
    (tmp_path / "speech/manifest.csv").write_text("path,talker\n0.flac,a\n1.flac,b\n2.flac,c\n")
    output = tmp_path / "mine.safetensors"
    options = [tmp_path, tmp_path / "work", "-o", output, "--epochs", "2", "--examples", "960"]
    options += ["--enhancer-steps", "20"]
    command = [sys.executable, "-m", "train.predictor", *options]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    signals = np.stack([pairs[0][2], pairs[1][2]])
    clean, noisy = predict_stoi(signals, 16000, model=StoiPredictor.load(output)).stoi
    assert clean > noisy + 0.15

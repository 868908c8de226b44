"""AVIntell's presets `whisper` and `mosa-net-plus`, against reference implementations."""

import hashlib
import importlib
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxstoi import AVIntell, avintell
from jaxstoi.io import weights
from jaxstoi.metrics.avintell import utterances
from tests.conftest import EXAMPLES, read_audio
from tests.support import random_whisper
from tests.support.commands import parse_table, run_command
from tests.support.oracles import assert_close, assert_lowers_at_full_precision

CONFIGS = {
    "whisper": ({"preset": "whisper"}, "score_whisper_preset"),
    "without a reference": ({"preset": "whisper", "reference": False}, "score_whisper_preset"),
    "mosa-net-plus": ({"preset": "mosa-net-plus"}, "score_mosa_net_plus"),
}


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    return random_whisper.save_model(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module", params=list(CONFIGS))
def network(request, encoder_directory):
    """A model and its reference implementation. Whisper and attention both affect its score."""
    pytest.importorskip("torch")
    options, name = CONFIGS[request.param]
    model, rng = AVIntell(**options, encoder=encoder_directory), np.random.default_rng(0)
    arrays = {
        n: a + 0.01 * rng.random(a.shape, np.float32) * (a.ndim == 1)
        for n, a in model.get_arrays().items()
    }
    if "summary.scale" in arrays:
        arrays["summary.scale"] = arrays["summary.scale"].at[-random_whisper.WIDTH :].set(0.2)
    else:
        arrays["attention.projections.kernel"] *= 8
    model = AVIntell.from_arrays(model.config, arrays)
    compute_expected = getattr(importlib.import_module("tests.support.whisper_networks"), name)
    return model, lambda x, y: compute_expected(model, np.float64(x), np.float64(y))


@settings(max_examples=4)
@given(
    lengths=st.lists(st.integers(17000, 23000), min_size=3, max_size=3), gain=st.floats(0.01, 99)
)
def test_score_is_independent_of_padding_batch_and_level(network, pairs, lengths, gain):
    model, compute_expected = network
    x, y = (np.float32(signals[:, :23000]) for signals in pairs)
    expected = [compute_expected(a[:n], b[:n]) for a, b, n in zip(x, y, lengths, strict=True)]
    y = np.float32(np.where(np.arange(23000) < np.c_[lengths], gain * y, np.nan))
    assert_close(avintell(x, y, 16000, lengths=lengths, model=model), expected)


def test_gradients_pass_through_the_encoder(network, pair):
    (model, compute_expected), (x, y) = network, (np.float32(signal[:12000]) for signal in pair)
    score = jax.value_and_grad(lambda y, x: avintell(x, y, 16000, lengths=11008, model=model))
    value, gradient = jax.jit(score)(y, x)
    assert_close(value, compute_expected(x[:11008], y[:11008]))
    assert not gradient[11008:].any()
    step = 1e-5 * np.float64(gradient / np.linalg.norm(gradient))
    above, below = (compute_expected(x[:11008], (y + delta)[:11008]) for delta in (step, -step))
    np.testing.assert_allclose(np.dot(gradient, step), (above - below) / 2, rtol=1e-2)
    assert_lowers_at_full_precision(score, *[jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2)


def test_long_recording_is_encoded_span_by_span(network, pairs, monkeypatch):
    # With margins of a complete span, blocks have exactly the levels of the unsplit recording.
    monkeypatch.setattr(utterances, "_MARGIN_FRAMES", 384)
    monkeypatch.setattr(utterances, "_SPANS_PER_BLOCK", 2)
    gains = np.repeat([1, 0.3, 2, 0.5], 147400)
    model, compute_expected = network
    x, y = (np.float32(np.resize(s, gains.size) * gains) for s in pairs)
    expected = compute_expected(x, y)
    traced = jax.jit(lambda x, y: avintell(x, y, 16000, lengths=gains.size, model=model))
    assert_close(traced(*(np.pad(signal, (0, 99000)) for signal in (x, y))), expected)
    assert_close(avintell(x, y, 16000, model=model), expected)  # blockwise


def test_score_command_accepts_a_moved_encoder(network, encoder_directory, tmp_path):
    (model, compute_expected), model_path = network, tmp_path / "model.safetensors"
    model.with_encoder(shutil.copytree(encoder_directory, tmp_path / "original")).save(model_path)
    (tmp_path / "original").rename(tmp_path / "moved")
    arguments = "score", EXAMPLES / "noisy", "-r", EXAMPLES / "clean", "-m", "avintell"
    table = parse_table(
        run_command(*arguments, "--model", model_path, "--model", tmp_path / "moved")
    )
    expected = [
        compute_expected(read_audio(row.reference), read_audio(row.degraded))
        for row in table.itertuples()
    ]
    assert_close(table.avintell, expected)


def test_model_file_names_its_encoder_and_rejects_another(encoder_directory, pair, tmp_path):
    encoder_copy = shutil.copytree(encoder_directory, tmp_path / "whisper")
    model_path = tmp_path / "model"
    AVIntell("whisper", encoder=encoder_copy).save(model_path)
    published_bytes = b"".join(
        array.tobytes() for _, array in sorted(random_whisper.ARRAYS.items())
    )
    # Stored models rely on this checksum.
    checksum = hashlib.sha256(b"null" + published_bytes).hexdigest()[:16]
    expected_name = {"source": str(encoder_copy), "checksum": checksum, "width": 16}
    assert weights.read_settings(model_path)["encoder"] == expected_name
    assert set(weights.load_weights(model_path, "avintell")) == set(AVIntell().get_arrays())
    tensors = safetensors.numpy.load_file(encoder_copy / "model.safetensors")
    tensors["model.encoder.conv1.bias"] += 1
    safetensors.numpy.save_file(tensors, encoder_copy / "model.safetensors")
    with pytest.raises(ValueError, match="trained with a Whisper encoder whose checksum"):
        avintell(*pair, 16000, model=AVIntell.load(model_path))
    shutil.rmtree(encoder_copy)
    with pytest.raises(FileNotFoundError, match=r"needs its Whisper encoder.*with_encoder"):
        avintell(*pair, 16000, model=AVIntell.load(model_path))
    model = AVIntell.load(model_path).with_encoder(encoder_directory)
    assert model.config.encoder.source == str(encoder_directory)


def test_options_that_a_preset_lacks_are_rejected(encoder_directory):
    with pytest.raises(ValueError, match="takes no reference"):
        AVIntell("mosa-net-plus", reference=True, encoder=encoder_directory)
    with pytest.raises(ValueError, match="default has no encoder"):
        AVIntell(encoder=encoder_directory)

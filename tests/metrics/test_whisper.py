"""Whisper's encoder against transformers, and `whisper_similarity` against plain NumPy."""

import json
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import resample_poly

import jaxstoi
from jaxstoi import WhisperEncoder, whisper_similarity
from tests.conftest import EXAMPLES, read_audio
from tests.support import random_whisper
from tests.support.commands import parse_table, run_command
from tests.support.oracles import assert_close
from tests.support.random_whisper import compute_similarity

pytestmark = pytest.mark.usefixtures("small_whisper")


def test_encoder_matches_transformers(pairs, monkeypatch):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 60)  # skip on a timeout
    try:
        encoder = WhisperEncoder.load("tiny")
    except FileNotFoundError:
        pytest.skip("needs openai/whisper-tiny from the Hugging Face Hub")
    expected_encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    clip = np.float32(pairs[1][0, :40000])
    extractor = transformers.WhisperFeatureExtractor()
    mels = extractor(clip, sampling_rate=16000, return_tensors="pt").input_features[..., :250]
    expected_encoder.config.max_source_positions = 125
    expected_encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        expected_encoder.embed_positions.weight[:125]
    )
    with torch.no_grad():
        expected = expected_encoder.double()(mels.double()).last_hidden_state[0].numpy()
    padded = np.append(clip, np.full(9000, np.nan, np.float32))
    actual = jax.jit(WhisperEncoder.__call__)(encoder, padded, clip.size)[:125]
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@given(st.integers(0, 2), st.integers(33000, 46000), st.integers(-6, 4))
def test_similarity_matches_numpy_at_any_common_gain(pairs, pair_index, length, exponent):
    x, y = (signals[pair_index, :length] for signals in pairs)
    gain = 10.0**exponent
    assert_close(whisper_similarity(gain * x, gain * y, 16000), compute_similarity(x, y))
    assert_close(jaxstoi.whisper_similarity_loss(x, x, 16000), 0, 1e-3)


def test_long_recordings_and_other_sample_rates(pairs, write_audio):
    gains = np.repeat([1, 0.001, 0.2, 0.1], 144000)
    x, y = (np.float32(np.tile(signals.ravel(), 4) * gains) for signals in pairs)
    expected = compute_similarity(x, y)
    assert_close(whisper_similarity(x, y, 16000), expected)
    assert_close(jax.jit(lambda x, y: whisper_similarity(x, y, 16000))(x, y), expected)
    x = write_audio("x.wav", pairs[0][0] / 2)
    y = resample_poly(write_audio("y.wav", resample_poly(pairs[1][0] / 2, 3, 1), 48000), 1, 3)
    table = jaxstoi.score("y.wav", reference="x.wav", metrics="whisper_similarity")
    assert_close(table.whisper_similarity, compute_similarity(x, y), 5e-3)


def test_score_command_accepts_a_model_directory(tmp_path):
    directory = random_whisper.save_model(tmp_path / "whisper")
    table = parse_table(
        run_command("score", EXAMPLES / "noisy", "-r", EXAMPLES / "clean", "--model", directory)
    )
    expected = [
        compute_similarity(read_audio(row.reference), read_audio(row.degraded))
        for row in table.itertuples()
    ]
    assert_close(table.whisper_similarity, expected)


def test_load_errors_name_their_cause(tmp_path, monkeypatch):
    directory = random_whisper.save_model(tmp_path / "whisper")
    config = json.loads((directory / "config.json").read_text())
    for overrides, message in [
        ({"encoder_layers": 9}, "lacks"),
        ({"model_type": "bert"}, "'bert'"),
    ]:
        (directory / "config.json").write_text(json.dumps(config | overrides))
        with pytest.raises(ValueError, match=message):
            WhisperEncoder.load(directory)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(ValueError, match=r"model\.safetensors is corrupt or truncated"):
        WhisperEncoder.load(directory)
    with pytest.raises(FileNotFoundError, match="is not a directory, a Whisper size"):
        WhisperEncoder.load(tmp_path / "missing")
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="hf download openai/whisper-small config"):
        WhisperEncoder.load("small")


@pytest.fixture
def checkpoint(tmp_path):
    """A model's directory without weights, and the tensors that belong in it."""
    path = random_whisper.save_model(tmp_path / "whisper") / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    path.unlink()
    return path.parent, tensors


def save_shards(directory, tensors):
    """Write `tensors` as two shards, and an index that also names a missing decoder shard."""
    weight_map = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard_name in set(weight_map.values()):
        shard = {name: tensors[name] for name in tensors if weight_map[name] == shard_name}
        safetensors.numpy.save_file(shard, directory / shard_name)
    weight_map["model.decoder.layer_norm.bias"] = "2.safetensors"
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_a_sharded_checkpoint_loads(checkpoint, pair):
    directory, tensors = checkpoint
    save_shards(directory, tensors)
    x, y = (s[:40000] for s in pair)
    actual = whisper_similarity(x, y, 16000, model=WhisperEncoder.load(directory))
    assert_close(actual, compute_similarity(x, y))
    (directory / "1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"is missing the file 1\.safetensors"):
        WhisperEncoder.load(directory)


def test_hub_download_accepts_shards_and_rejects_pickles(checkpoint, monkeypatch):
    hub, (directory, tensors) = pytest.importorskip("huggingface_hub"), checkpoint

    def download_file(repository, name):
        if not (directory / name).exists():
            raise hub.errors.RemoteEntryNotFoundError(name, response=mock.MagicMock())
        return str(directory / name)

    monkeypatch.setattr(hub, "hf_hub_download", download_file)
    with pytest.raises(ValueError, match="Pickled checkpoints"):
        WhisperEncoder.load("owner/name")
    save_shards(directory, tensors)
    assert WhisperEncoder.load("owner/name").checksum == WhisperEncoder.default().checksum


def test_quantized_and_pickled_checkpoints_are_rejected(checkpoint):
    directory, tensors = checkpoint
    (directory / "pytorch_model.bin").touch()
    for source in (directory, directory / "pytorch_model.bin"):
        with pytest.raises(ValueError, match="Pickled checkpoints"):
            WhisperEncoder.load(source)
    name = "model.encoder.layers.0.fc1.weight"
    for dtype, label in [(np.int8, "I8"), (jax.numpy.float8_e4m3fn, "F8_E4M3")]:
        quantized = tensors | {name: tensors[name].astype(dtype)}
        safetensors.numpy.save_file(quantized, directory / "model.safetensors")
        with pytest.raises(ValueError, match=f"is quantized .{name} has dtype {label}"):
            WhisperEncoder.load(directory)
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq"}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has a quantization_config"):
        WhisperEncoder.load(directory)

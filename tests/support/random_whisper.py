"""A small Whisper with random weights in the published form, and its similarity in plain NumPy."""

import json

import numpy as np
import safetensors.numpy
from scipy import signal as sig
from scipy import special

from jaxstoi.metrics.whisper.spectrogram import build_mel_filters

WIDTH, HEAD_COUNT, LAYER_COUNT, MEL_COUNT = 16, 2, 3, 80


def _create_arrays():
    shapes = {"conv1": (WIDTH, MEL_COUNT, 3), "conv2": (WIDTH, WIDTH, 3), "layer_norm": (WIDTH,)}
    for n in range(LAYER_COUNT):
        layer_shapes = {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
        layer_shapes |= {"self_attn_layer_norm": (WIDTH,), "final_layer_norm": (WIDTH,)}
        layer_shapes |= {"fc1": (4 * WIDTH, WIDTH), "fc2": (WIDTH, 4 * WIDTH)}
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer_shapes.items()}
    rng = np.random.default_rng(0)
    arrays = {"embed_positions.weight": rng.normal(0, 0.1, (1500, WIDTH))}
    for name, shape in shapes.items():
        arrays[f"{name}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if "k_proj" not in name:
            arrays[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])
    return {name: np.float32(array) for name, array in arrays.items()}


ARRAYS = _create_arrays()


def save_model(directory):
    directory.mkdir(exist_ok=True)
    tensors = {f"model.encoder.{name}": array for name, array in ARRAYS.items()}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    config = {
        "model_type": "whisper",
        "encoder_layers": LAYER_COUNT,
        "encoder_attention_heads": HEAD_COUNT,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def standardize_frames(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)


def compute_features(samples, layer_count):
    """Return the standardised states after `layer_count` layers, for `samples` at 16 kHz."""

    def apply_layer(name, x):
        weight, bias = ARRAYS[f"{name}.weight"], ARRAYS.get(f"{name}.bias", 0)
        if weight.ndim == 3:
            padded = np.pad(x, ((1, 1), (0, 0)))
            return sum(padded[n : n + len(x)] @ weight[..., n].T for n in range(3)) + bias
        return (x @ weight.T if weight.ndim == 2 else standardize_frames(x) * weight) + bias

    def apply_gelu(x):
        return x * special.ndtr(x)

    padded = np.pad(np.pad(samples, (0, 200)), (200, 0), "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1]
    powers = abs(np.fft.rfft(frames * sig.get_window("hann", 400))) ** 2
    logs = np.log10((powers @ build_mel_filters(MEL_COUNT)).clip(1e-10))
    x = apply_gelu(apply_layer("conv1", (logs.clip(logs.max() - 8) + 4) / 4))
    x = apply_gelu(apply_layer("conv2", x))[::2]
    x += ARRAYS["embed_positions.weight"][: len(x)]
    for name in (f"layers.{n}" for n in range(layer_count)):
        normalized = apply_layer(f"{name}.self_attn_layer_norm", x)
        parts = (
            np.hsplit(apply_layer(f"{name}.self_attn.{p}_proj", normalized), HEAD_COUNT)
            for p in "qkv"
        )
        heads = [special.softmax(q @ k.T / 8**0.5, 1) @ v for q, k, v in zip(*parts, strict=True)]
        x += apply_layer(f"{name}.self_attn.out_proj", np.hstack(heads))
        normalized = apply_layer(f"{name}.final_layer_norm", x)
        x += apply_layer(f"{name}.fc2", apply_gelu(apply_layer(f"{name}.fc1", normalized)))
    return standardize_frames(x)


def compute_similarity(reference, degraded):
    """Return `whisper_similarity` of `reference` and `degraded`, which are at 16 kHz."""
    pair = np.pad(np.float64([reference, degraded]), ((0, 0), (0, -len(reference) % 320)))
    energies, cosines = np.square(pair[0]).reshape(-1, 320).mean(1), []
    for start in range(0, len(energies), 1500):
        gain = 0.2 / energies[start : start + 1500].max() ** 0.5
        x, y = (compute_features(s[320 * start :][:480000] * gain, 2) for s in pair)
        cosines += list((x * y).mean(1))
    return np.average(cosines, weights=energies > energies.max() / 1e3)

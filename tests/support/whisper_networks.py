"""The presets `whisper` and `mosa-net-plus` for one utterance, in PyTorch's layers and NumPy."""

import numpy as np
import torch
from torch import nn

from jaxstoi import AVIntell
from jaxstoi.metrics.avintell.config import NetworkConfig
from jaxstoi.numerics.torch_reference import TorchReferenceModel
from tests.support import random_whisper


def _compute_span_edges(length):
    """Return each span's first frame, and then the frame count, for `length` samples."""
    frame_count = length // 256 + 1
    return [*range(0, max(frame_count - 383, 1), 384), frame_count]


def _encode_spans(signal, layer_count):
    """Yield Whisper's states after `layer_count` layers, for each span of `signal`."""
    signal = signal / np.sqrt(np.mean(signal**2))
    for span in np.split(signal, 256 * np.array(_compute_span_edges(signal.size)[1:-1], int)):
        span = 0.1 * span / np.sqrt(np.mean(span**2) + 1e-6)
        yield random_whisper.compute_features(np.pad(span, (0, -span.size % 320)), layer_count)


def score_whisper_preset(model, reference, degraded):
    features = (span.mean(0) for span in _encode_spans(degraded, 2))
    if model.config.reference:
        pairs = zip(_encode_spans(reference, 2), _encode_spans(degraded, 2), strict=True)
        features = (np.cov(x.T, y.T, bias=True).diagonal(x.shape[1]) for x, y in pairs)

    class WhisperTwin(TorchReferenceModel):
        def _compute_summary(self, powers):
            return torch.cat(
                [super()._compute_summary(powers), torch.tensor(next(features)[None])], 1
            )

    return WhisperTwin(model).double()(*torch.tensor(np.array([[reference], [degraded]]))).item()


def score_mosa_net_plus(model, _, degraded):
    arrays = {name: torch.tensor(np.float64(array)) for name, array in model.get_arrays().items()}
    shared_arrays = {
        n: a for n, a in model.get_arrays().items() if not n.startswith(("sinc", "ada", "att"))
    }
    twin = TorchReferenceModel(
        AVIntell.from_arrays(NetworkConfig("paper", False, 1, ()), shared_arrays)
    ).double()
    twin.config, span_edges = model.config, _compute_span_edges(degraded.size)
    signal = torch.tensor(degraded / np.sqrt(np.mean(degraded**2)))[None]

    def compute_inverse_levels(powers):
        spans = powers.tensor_split(span_edges[1:-1])
        return torch.cat([(span.mean() + 1e-6).expand(len(span), 1) for span in spans]) ** -1

    def apply_tower(spectra):
        hidden = spectra[None, None]
        for layer in twin.towers["degraded"]:
            hidden = layer(hidden).relu()
        return hidden[0].permute(1, 2, 0).flatten(1)

    low = (50 + 1000 * arrays["sinc.low"].abs()[:, None]) / 16000
    high = low + (50 + 1000 * arrays["sinc.width"].abs()[:, None]) / 16000
    times = torch.arange(-125.0, 126)
    band_pass = high * torch.sinc(2 * high * times) - low * torch.sinc(2 * low * times)
    taps = band_pass / (high - low) * torch.hamming_window(251, periodic=False, dtype=torch.float64)
    padded = nn.functional.pad(signal, (125, 126))
    filtered, powers = (
        nn.functional.conv1d(padded, taps[:, None], stride=256).T,
        twin._compute_spectra(signal)[0],
    )
    spectral_features = apply_tower(1 + (powers * compute_inverse_levels(powers) + 1e-5).log() / 4)
    sinc_features = apply_tower(filtered * compute_inverse_levels(filtered**2).sqrt())

    attention = nn.MultiheadAttention(128, 8).double()
    names = {"in_proj_": "attention.projections", "out_proj.": "attention.attended"}
    attention.load_state_dict(
        {
            f"{torch_prefix}weight": arrays[f"{flax_prefix}.kernel"].T
            for torch_prefix, flax_prefix in names.items()
        }
        | {
            f"{torch_prefix}bias": arrays[f"{flax_prefix}.bias"]
            for torch_prefix, flax_prefix in names.items()
        }
    )
    scores, encoder_arrays = [], random_whisper.ARRAYS
    for start, end, frames in zip(
        span_edges[:-1], span_edges[1:], _encode_spans(degraded, 3), strict=True
    ):
        frames = frames * encoder_arrays["layer_norm.weight"] + encoder_arrays["layer_norm.bias"]
        distances = abs(np.subtract.outer(16 * np.arange(end - start), 20 * np.arange(len(frames))))
        nearest = torch.tensor(frames[distances.argmin(1)])
        adapted = (nearest @ arrays["adapter.kernel"] + arrays["adapter.bias"]).relu()
        streams = torch.stack([spectral_features[start:end], sinc_features[start:end], adapted])
        hidden = twin.hidden(twin.lstm(streams)[0]).relu().flatten(0, 1)
        scores.append(twin.output(attention(hidden, hidden, hidden)[0]).sigmoid())
    return torch.cat(scores).mean().item()

"""One pair of signals through the shipped AVIntell, in Flax and in its PyTorch twin."""

import jax
import numpy as np
import torch

from jaxstoi.engine.executables import cached_jit
from jaxstoi.metrics.avintell.avintell import avintell
from jaxstoi.metrics.avintell.network import AVIntell
from jaxstoi.metrics.avintell.spectrogram import RATE
from jaxstoi.numerics import literal
from jaxstoi.numerics.stages import Pair, Stages, use_torch_precision, use_xla_precision
from jaxstoi.numerics.torch_reference import TorchReferenceModel


def _resample_pair(pair: Pair) -> list[np.ndarray]:
    """Return both signals of `pair` at 16 kHz in float32, so both frameworks get equal inputs."""
    return [literal.resample(s, pair.sample_rate, target=RATE).astype(np.float32) for s in pair[:2]]


def run_pytorch(pair: Pair, precision: str, device: str) -> Stages:
    """Return the score and gradient for `pair` at `precision` on `device`.

    The result is empty for bfloat16: the products in PyTorch's LSTM cannot be rounded separately.
    """
    if precision == "bfloat16":
        return {}
    dtype = torch.float64 if precision == "float64" else torch.float32
    reference, degraded = (
        torch.tensor(s[None], dtype=dtype, device=device) for s in _resample_pair(pair)
    )
    with use_torch_precision(precision):
        (score,) = TorchReferenceModel(AVIntell.default()).to(device, dtype)(
            reference, degraded.requires_grad_()
        )
        (gradient,) = torch.autograd.grad(score, degraded)
    return {"avintell": score.numpy(force=True), "avintell gradient": gradient[0].numpy(force=True)}


@cached_jit("precision")
def _compute_score_and_gradient(
    reference: jax.Array,
    degraded: jax.Array,
    sample_count: jax.Array,
    model: AVIntell,
    precision: str,
) -> tuple[jax.Array, jax.Array]:
    with use_xla_precision(precision):
        function = jax.value_and_grad(avintell, argnums=1)
        return function(reference, degraded, RATE, lengths=sample_count, model=model)


def run_xla(pair: Pair, precision: str) -> Stages:
    """Return the score and gradient for `pair` at `precision`. Padded pairs share one program."""
    signals, model = _resample_pair(pair), AVIntell.default()
    sample_count = np.int32(signals[0].size)
    with use_xla_precision(precision) as dtype:
        padded = (pair.pad_signal(signal, RATE).astype(dtype) for signal in signals)
        results = _compute_score_and_gradient(*padded, sample_count, model, precision)
        score, gradient = jax.device_get(results)
    return {"avintell": score, "avintell gradient": gradient[:sample_count]}

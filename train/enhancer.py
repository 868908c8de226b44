"""A small mask enhancer in Flax, and the losses that the recipe trains it with."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jaxstoi
from train.material import RATE

Loss = Callable[[Array, Array, Array], Array]  # of the clean speech, noisy input and output

_HOP = 256
_WINDOW = np.sin(np.pi * (np.arange(2 * _HOP) + 0.5) / (2 * _HOP)).astype(np.float32)


def _compute_stft(signals: Array) -> Array:
    """Return spectra (batch, frames, 257) of `signals`, whose length is a multiple of the hop."""
    halves = jnp.pad(signals.reshape(len(signals), -1, _HOP), ((0, 0), (1, 1), (0, 0)))
    return jnp.fft.rfft(jnp.concatenate([halves[:, :-1], halves[:, 1:]], -1) * _WINDOW[None, None])


def _invert_stft(spectra: Array) -> Array:
    rising, falling = jnp.split(jnp.fft.irfft(spectra) * _WINDOW[None, None], 2, -1)
    return (rising[:, 1:] + falling[:, :-1]).reshape(len(spectra), -1)


class Enhancer(nnx.Module):
    """Dilated convolutions along time, from log spectra to a gain of 0 to 1 for each bin."""

    def __init__(self, rngs: nnx.Rngs, width: int = 96) -> None:
        self.first = nnx.Linear(_HOP + 1, width, rngs=rngs)
        self.dilations = (1, 2, 4, 8)
        self.blocks = nnx.List([nnx.Linear(3 * width, width, rngs=rngs) for _ in self.dilations])
        self.last = nnx.Linear(width, _HOP + 1, rngs=rngs)

    def __call__(self, noisy: Array) -> Array:
        spectra = _compute_stft(noisy)
        levels = jnp.log(spectra.real**2 + spectra.imag**2 + 1e-8)
        hidden = self.first(0.5 * (levels - levels.mean(1, keepdims=True)))
        for dilation, block in zip(self.dilations, self.blocks, strict=True):
            activations = nnx.relu(hidden)
            taps = [jnp.roll(activations, shift, 1) for shift in (-dilation, 0, dilation)]
            hidden += 0.5 * block(jnp.concatenate(taps, -1))
        return _invert_stft(spectra * nnx.sigmoid(self.last(nnx.relu(hidden))))


def _compute_relative_error(target: Array, output: Array) -> Array:
    return jnp.square(output - target).mean() / jnp.square(target).mean()


def _compute_ni_stoi_loss(clean: Array, noisy: Array, output: Array) -> Array:
    return jaxstoi.ni_stoi_loss(output, RATE)


LOSSES: dict[str, Loss] = {
    "MSE": lambda clean, noisy, output: _compute_relative_error(clean, output),
    "STOI": lambda clean, noisy, output: jaxstoi.stoi_loss(clean, output, RATE),
    "ESTOI": lambda clean, noisy, output: jaxstoi.estoi_loss(clean, output, RATE),
    "NI-STOI": _compute_ni_stoi_loss,
    "ESTOI + MSE": lambda x, y, z: (
        jaxstoi.estoi_loss(x, z, RATE) + 0.3 * _compute_relative_error(x, z)
    ),
    "NI-STOI + MSE": lambda x, y, z: (
        _compute_ni_stoi_loss(x, y, z) + 0.3 * _compute_relative_error(x, z)
    ),
    "NI-STOI + distance to the input": lambda x, y, z: (
        _compute_ni_stoi_loss(x, y, z) + 0.3 * _compute_relative_error(y, z)
    ),
}

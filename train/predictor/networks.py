"""Neural enhancers, whose output the predictor learns from. They work at about 16 kHz."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import fft
from scipy import signal as sig

from jaxstoi.dsp.numerics import matmul
from jaxstoi.engine.executables import cached_jit
from jaxstoi.io import weights
from train.enhancement import train_enhancer
from train.enhancer import LOSSES, Enhancer
from train.predictor.signals import (
    SAMPLE_COUNT,
    Random,
    db_to_gain,
    draw_bernoulli,
    draw_choice,
    normalize_rms,
)
from train.predictor.sounds import SoundSampler

Network = Callable[[np.ndarray], np.ndarray | jax.Array]
_LstmState = tuple[jax.Array, jax.Array]  # output and cell

_WIDEBAND_SAMPLE_COUNT = SAMPLE_COUNT * 5 // 3
_LOSSES = (
    LOSSES["MSE"],
    LOSSES["ESTOI + MSE"],
    lambda *signals: LOSSES["STOI"](*signals) + 0.3 * LOSSES["MSE"](*signals),
)
_BLOCK_SIZE, _HOP, _UNIT_COUNT = 512, 128, 128  # of DTLN


def _generate_mixtures(
    sampler: SoundSampler, count: int, rng: Random
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (clean, noisy) batches forever, cut from `count` draws of speech and noise."""
    speech = np.stack(
        [sig.resample(sampler.draw_speech(rng), _WIDEBAND_SAMPLE_COUNT) for _ in range(count)]
    )
    noise = np.stack(
        [sig.resample(sampler.draw_noise(rng)[0], _WIDEBAND_SAMPLE_COUNT) for _ in range(count)]
    )
    while True:
        starts = rng.integers(_WIDEBAND_SAMPLE_COUNT // 2, size=2)
        clean, masker = (
            0.05 * sound[rng.integers(count, size=8), start : start + 2**15]
            for sound, start in zip((speech, noise), starts, strict=True)
        )
        yield clean, clean + masker * db_to_gain(rng.uniform(-15, 8, (8, 1)))


@cached_jit("graph")
def _run_mask_enhancer(
    graph: nnx.GraphDef[Enhancer], state: nnx.State, noisy: jax.Array
) -> jax.Array:
    return nnx.merge(graph, state)(noisy[None])[0]


def load_or_train_enhancers(
    sampler: SoundSampler, step_count: int, directory: Path
) -> list[Network]:
    """Return an `Enhancer` for each loss, trained for `step_count` steps, cached in `directory`."""
    graph, state = nnx.split(Enhancer(nnx.Rngs(0)))
    tree, networks = jax.tree.structure(state), []
    for index, loss in enumerate(_LOSSES):
        if not (path := directory / f"enhancer_{index}.safetensors").exists():
            batches = _generate_mixtures(sampler, step_count, np.random.default_rng([2, index]))
            leaves = jax.tree.leaves(nnx.state(train_enhancer(loss, batches, step_count)))
            weights.save_weights(
                path, "enhancer", {f"{n:02}": leaf for n, leaf in enumerate(leaves)}
            )
        leaves = [
            jnp.asarray(leaf) for _, leaf in sorted(weights.load_weights(path, "enhancer").items())
        ]
        networks.append(functools.partial(_run_mask_enhancer, graph, tree.unflatten(leaves)))
    return networks


def _run_lstm(
    inputs: jax.Array, kernel: jax.Array, recurrent: jax.Array, bias: jax.Array, gate_order: str
) -> jax.Array:
    """Run an LSTM over `inputs` (frames, width). `gate_order` is a permutation of "ifco"."""

    def run_step(state: _LstmState, projected: jax.Array) -> tuple[_LstmState, jax.Array]:
        gates = dict(zip(gate_order, jnp.split(projected + state[0] @ recurrent, 4), strict=True))
        activations = {name: jax.nn.sigmoid(gates[name]) for name in "ifo"}
        cell = activations["f"] * state[1] + activations["i"] * jnp.tanh(gates["c"])
        output = activations["o"] * jnp.tanh(cell)
        return (output, cell), output

    return jax.lax.scan(run_step, (jnp.zeros(_UNIT_COUNT),) * 2, matmul(inputs, kernel) + bias)[1]


@cached_jit()
def _run_dtln(arrays: dict[str, jax.Array], noisy: jax.Array) -> jax.Array:
    """Run DTLN (Westhausen and Meyer 2020) on all blocks of `noisy` at once, for speed."""
    overlap = _BLOCK_SIZE // _HOP
    hops = jnp.pad(noisy.reshape(-1, _HOP), ((overlap - 1, overlap - 1), (0, 0)))
    block_count = len(hops) - overlap + 1
    spectra = jnp.fft.rfft(jnp.hstack([hops[n : n + block_count] for n in range(overlap)]))
    hidden = jnp.abs(spectra)
    for name in ("lstm_4", "lstm_5"):
        kernel, recurrent, bias = (arrays[f"{name}_{part}"][0] for part in "WRB")
        hidden = _run_lstm(hidden, kernel.T, recurrent.T, bias.reshape(2, -1).sum(0), "iofc")
    mask = jax.nn.sigmoid(matmul(hidden, arrays["dense_2/kernel"]) + arrays["dense_2/bias"])

    encoding = matmul(jnp.fft.irfft(spectra * mask), arrays["conv1d_2/kernel"][..., 0].T)
    scale, shift = (arrays[f"instant_layer_normalization_1/{part}"] for part in ("mul", "add_1"))
    hidden = jax.nn.standardize(encoding, epsilon=1e-7) * scale + shift
    for name in ("lstm_6", "lstm_7"):
        parts = (arrays[f"{name}/{part}"] for part in ("MatMul", "MatMul_1", "BiasAdd"))
        hidden = _run_lstm(hidden, *parts, gate_order="ifco")
    mask = jax.nn.sigmoid(matmul(hidden, arrays["dense_3/Tensordot"]) + arrays["dense_3/BiasAdd"])
    blocks = jnp.split(matmul(encoding * mask, arrays["conv1d_3/kernel"][..., 0].T), overlap, 1)
    return sum(part[overlap - 1 - n : block_count - n] for n, part in enumerate(blocks)).ravel()


def load_dtln(directory: Path) -> Network:
    """Load DTLN from its authors' `model_1.onnx` and `model_2.onnx` in `directory`.

    The length of its input must be a multiple of 128 samples.
    """
    import onnx

    arrays = {}
    for index in (1, 2):
        for tensor in onnx.load(directory / f"model_{index}.onnx").graph.initializer:
            name = "/".join(tensor.name.removeprefix("model_2/").removesuffix(":0").split("/")[:2])
            if tensor.dims:
                arrays[name] = jnp.asarray(onnx.numpy_helper.to_array(tensor))
    return functools.partial(_run_dtln, arrays)


def apply_enhancer(noisy: np.ndarray, network: Network, rng: Random) -> np.ndarray:
    """Run `network` on `noisy` once or twice, and sometimes mix some of the input back in."""
    wideband = fft.irfft(fft.rfft(noisy), _WIDEBAND_SAMPLE_COUNT)
    wideband = normalize_rms(wideband) * db_to_gain(rng.uniform(-34, -18))
    output = np.asarray(network(wideband))
    if draw_bernoulli(rng, 0.2):
        output = np.asarray(network(output))
    return sig.resample(output + wideband * draw_choice(rng, {0: 6, 0.03: 1, 0.1: 1}), SAMPLE_COUNT)

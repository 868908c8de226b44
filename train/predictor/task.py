"""The predictor's training task, with new examples in every epoch."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxstoi.dsp import voice
from jaxstoi.dsp.envelopes import BAND_COUNT
from jaxstoi.metrics.stoi import predictor_network as network
from jaxstoi.training.steps import Weights, Workers
from train.material import Material
from train.predictor import examples
from train.predictor.examples import Example
from train.predictor.networks import Network
from train.predictor.sounds import SoundSampler

_BATCH_SIZE = 64
_PASS_COUNT = 4  # over an epoch's examples, which take longer to make than to train on
_MAX_VALIDATION_COUNT = 2000
_NEW_WEIGHT_SCALE = 0.05  # the scale of weights that are added to a trained network
_METRIC_WEIGHTS = np.float32([1, 0.5])  # of STOI and ESTOI in the loss


def _embed_weights(name: str, pretrained: np.ndarray, random_array: np.ndarray) -> np.ndarray:
    """Embed the smaller array `pretrained` in `random_array`. New units get small weights."""
    if pretrained.ndim == 1:
        return np.r_[pretrained, random_array[pretrained.size :]]
    taps = {"step": network.STEP_FRAMES, "conv": 3}.get(name[:4], 1)
    old, new = (array.reshape(taps, -1, array.shape[1]) for array in (pretrained, random_array))
    rows = np.arange(old.shape[1])
    if name == "step":  # a frame's other features follow its embedding
        rows[-voice.PITCH_FEATURE_COUNT - 1 :] += new.shape[1] - rows.size
    new[..., : pretrained.shape[1]] *= _NEW_WEIGHT_SCALE
    new[:, rows, : pretrained.shape[1]] = old
    return new.reshape(random_array.shape)


def initialize_weights(rng: np.random.Generator, pretrained_weights: network.Weights) -> Weights:
    """Return random weights, which approximate `pretrained_weights` unless that is empty."""
    scales = {"conv": 0.4, "pool": 0.4, "outp": 0.1, "step": 0.7, "cont": 0.7}
    weights = {}
    for name, shape in network.SHAPES.items():
        scale = scales.get(name[:4], 1) if len(shape) > 1 else 0  # biases start at zero
        weights[name] = (rng.normal(size=shape) * scale / shape[0] ** 0.5).astype(np.float32)
        if name in pretrained_weights:
            weights[name] = _embed_weights(name, pretrained_weights[name], weights[name])
        elif pretrained_weights:
            weights[name] *= _NEW_WEIGHT_SCALE**0.5
    return weights


def _estimate_example(weights: Weights, example: Example) -> network.StepEstimates:
    features = jax.tree.map(jnp.float32, example.features)
    return network.estimate_from_encoded(
        weights, network.encode_steps(weights, features), example.step_count
    )


def _compute_example_loss(weights: Weights, example: Example) -> jax.Array:
    """Return the loss on the scores of `example` and on its steps, which add labels at no cost."""
    estimates, targets = _estimate_example(weights, example), example.targets
    score_loss = (
        jnp.sqrt(jnp.square(estimates.compute_scores() - example.scores) + 1e-4) @ _METRIC_WEIGHTS
    )
    band_weights = np.repeat(_METRIC_WEIGHTS / [BAND_COUNT, 1], [BAND_COUNT, 1])
    step_loss = targets.counts * (
        jnp.square(estimates.correlations - targets.correlations) @ band_weights
    )
    count_loss = estimates.counts - targets.counts * jnp.log(estimates.counts + 1e-6)  # Poisson
    return score_loss + (5 * step_loss + 0.25 * count_loss).mean()


@jax.custom_vjp
def _compute_loss(weights: Weights, rows: Example) -> jax.Array:
    return jax.vmap(_compute_example_loss, (None, 0))(weights, rows).sum()


def _compute_loss_and_gradient(weights: Weights, rows: Example) -> tuple[jax.Array, Weights]:
    """Sum over `rows` sequentially, since a single example fits in the CPU's cache."""

    def add_example(
        total: tuple[jax.Array, Weights], example: Example
    ) -> tuple[tuple[jax.Array, Weights], None]:
        loss_and_gradient = jax.value_and_grad(_compute_example_loss)(weights, example)
        return jax.tree.map(jnp.add, total, loss_and_gradient), None

    zeros = jax.tree.map(jnp.zeros_like, (rows.scores[0, 0], weights))
    return jax.lax.scan(add_example, zeros, rows)[0]


_compute_loss.defvjp(
    _compute_loss_and_gradient, lambda gradient, g: (jax.tree.map(g.__mul__, gradient), None)
)


@jax.jit
def _predict_stoi(weights: Weights, example: Example) -> jax.Array:
    return _estimate_example(weights, example).compute_scores()[0]


def select_split(material: Material, is_validation: bool) -> Material:
    """Return `material` with the validation talkers (a twentieth), or with the others."""
    is_held_out = {
        path: zlib.crc32(name.encode()) % 20 == 1 for path, name in material.talkers.items()
    }
    speech = {
        path: signal
        for path, signal in material.speech.items()
        if is_held_out[path] == is_validation
    }
    if not speech:
        print("There are too few talkers to hold some out: validation uses the training talkers.")
    return dataclasses.replace(material, speech=speech or material.speech)


class PredictorTask:
    """A `Task` with about `count` new examples from `sampler` in each epoch."""

    loss = staticmethod(_compute_loss)

    def __init__(
        self,
        sampler: SoundSampler,
        validation_sampler: SoundSampler,
        enhancers: Mapping[Network, float],
        count: int,
        seed: int,
        workers: Workers,
    ) -> None:
        self._seed = seed
        self._sampler, self._enhancers = sampler, enhancers
        self._batch_size = workers.round_up_row_count(_BATCH_SIZE)
        self._unique_count = -(-count // self._batch_size) * self._batch_size
        self.example_count = self._unique_count * _PASS_COUNT
        rng = np.random.default_rng([1, 0])
        self._validation_examples = examples.draw_examples(
            validation_sampler, enhancers, min(count, _MAX_VALIDATION_COUNT), rng
        )

    def make_batches(self, epoch: int) -> list[list[Example]]:
        rng = np.random.default_rng([self._seed, epoch])
        epoch_examples = examples.draw_examples(
            self._sampler, self._enhancers, self._unique_count, rng
        )
        order = np.concatenate([rng.permutation(self._unique_count) for _ in range(_PASS_COUNT)])
        return [[epoch_examples[n] for n in batch] for batch in order.reshape(-1, self._batch_size)]

    def load_rows(self, rows: Sequence[Example]) -> Example:
        return jax.tree.map(lambda *arrays: np.stack(arrays), *rows)

    def validate_weights(self, weights: Weights) -> dict[str, float]:
        estimates = np.array(
            [_predict_stoi(weights, example) for example in self._validation_examples], float
        )
        targets = np.array([example.scores[0] for example in self._validation_examples], float)
        return {
            "validation_loss": float(np.abs(estimates - targets).mean()),
            "validation_r": float(np.corrcoef(estimates, targets)[0, 1]),
        }

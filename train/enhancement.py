"""Train a mask enhancer with each loss and tabulate the scores: `python -m train.enhancement DATA`.

Every enhancer starts from the same weights and sees the same mixtures. The table is of talkers and
noises that none of them has seen.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxstoi
from jaxstoi import degradations
from train.enhancer import LOSSES, Enhancer, Loss
from train.material import RATE, Material

_BATCH_SIZE, _TRAINING_SAMPLE_COUNT, _TEST_SAMPLE_COUNT, _TEST_BATCH_SIZE = 8, 32_768, 65_536, 256
_SNR_RANGE_DB = (-5, 10)
TABLE_HEADER = "| Signal | STOI | ESTOI | NI-STOI | SI-SDR in dB |\n|---|--:|--:|--:|--:|"


def generate_mixtures(
    material: Material, batch_size: int, sample_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield clean (-26 dBFS) and noisy batches of shape (`batch_size`, `sample_count`) forever."""
    rng, paths = np.random.default_rng(0), list(material.speech)
    noises = [
        material.noise(name, 20 * RATE, rng.choice(paths), rng).astype(np.float32)
        for name in material.noises
        for _ in range(8)
    ]
    while True:
        clean, noisy = np.empty((2, batch_size, sample_count), np.float32)
        for x, y in zip(clean, noisy, strict=True):
            x[:] = degradations.excerpt(
                material.speech[paths[rng.integers(len(paths))]], sample_count, rng
            )
            x *= 0.05 / x.std()
            noise = degradations.excerpt(noises[rng.integers(len(noises))], sample_count, rng)
            y[:] = degradations.mix(x, noise, rng.uniform(*_SNR_RANGE_DB))
        yield clean, noisy


def generate_training_mixtures(material: Material) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return generate_mixtures(material, _BATCH_SIZE, _TRAINING_SAMPLE_COUNT)


def make_test_mixtures(material: Material) -> tuple[np.ndarray, np.ndarray]:
    return next(generate_mixtures(material, _TEST_BATCH_SIZE, _TEST_SAMPLE_COUNT))


def train_enhancer(
    loss: Loss, batches: Iterator[tuple[np.ndarray, np.ndarray]], step_count: int
) -> Enhancer:
    """Return an enhancer trained with `loss` on `step_count` of the (clean, noisy) `batches`."""
    graph, weights = nnx.split(Enhancer(nnx.Rngs(0)))
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, step_count // 20, step_count)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @jax.jit
    def run_step(
        weights: nnx.State, state: optax.OptState, clean: jax.Array, noisy: jax.Array
    ) -> tuple[nnx.State, optax.OptState]:
        gradient = jax.grad(lambda w: loss(clean, noisy, nnx.merge(graph, w)(noisy)))(weights)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for _ in range(step_count):
        weights, state = run_step(weights, state, *next(batches))
    return nnx.merge(graph, weights)


def print_row(clean: np.ndarray, name: str, output: np.ndarray | jax.Array) -> None:
    """Print the table row `name`: the mean scores of the batch `output` against `clean`."""
    scores = (
        jaxstoi.stoi(clean, output, RATE),
        jaxstoi.estoi(clean, output, RATE),
        jaxstoi.ni_stoi(output, RATE),
    )
    means = " | ".join(f"{np.nan_to_num(values).mean():.3f}" for values in scores)
    print(f"| {name} | {means} | {jaxstoi.si_sdr(clean, output).mean():.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with speech/ and noise/")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--losses", nargs="*", choices=LOSSES, default=list(LOSSES))
    arguments = parser.parse_args()
    training_material, test_material = (
        Material.load(arguments.data, split) for split in ("train", "test")
    )
    clean, noisy = make_test_mixtures(test_material)
    print_scores, times = functools.partial(print_row, clean), np.arange(_TEST_SAMPLE_COUNT) / RATE

    print(TABLE_HEADER)
    print_scores("Clean speech", clean)
    print_scores("Noisy input", noisy)
    print_scores("Input muted for half of each second", noisy * np.where(times % 1 < 0.5, 1, 1e-2))
    print_scores(
        "Its noise alone, modulated at 4 Hz", (noisy - clean) * (1 + np.sin(8 * np.pi * times))
    )
    for name in arguments.losses:
        enhancer = train_enhancer(
            LOSSES[name], generate_training_mixtures(training_material), arguments.steps
        )
        print_scores(f"Trained with {name}", nnx.jit(Enhancer.__call__)(enhancer, noisy))


if __name__ == "__main__":
    main()

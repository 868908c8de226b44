"""The optax training loop. An epoch's batches depend only on its index, so resuming is exact."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax

from jaxstoi.io.progress import show_progress
from jaxstoi.training.checkpoints import ArrayTree, Checkpoints, History
from jaxstoi.training.steps import LossFunction, Weights, Workers

_WARM_UP_FRACTION = 0.05  # of the run


class Schedule(NamedTuple):
    """The optimiser, by default plain Adam, and its learning rate over the run."""

    epochs: int
    learning_rate: float
    is_annealed: bool = False  # linear warm-up, then cosine decay
    weight_decay: float = 0.0
    max_gradient_norm: float = math.inf
    averaging_epochs: float = 0.0  # of the moving average of weights that is validated and saved
    uses_muon: bool = False  # for the matrices; a small network converges much sooner with it

    def compute_learning_rate(self, run_fraction: float) -> float:
        """Return the learning rate after `run_fraction` (0 to 1) of all steps."""
        factor = min(run_fraction / _WARM_UP_FRACTION, (1 + math.cos(math.pi * run_fraction)) / 2)
        return self.learning_rate * (factor if self.is_annealed else 1)

    def build_optimizer(self) -> optax.GradientTransformation:
        """Return the transformation of gradients, without the learning rate and its sign."""
        direction = optax.scale_by_adam()
        if self.uses_muon:  # a learning rate of -1 gives the sign of `scale_by_adam`
            direction = optax.contrib.muon(-1.0, consistent_rms=0.2)
        return optax.chain(
            optax.clip_by_global_norm(self.max_gradient_norm),
            direction,
            optax.add_decayed_weights(self.weight_decay, lambda w: {n: w[n].ndim > 1 for n in w}),
        )


class Task(Protocol):
    """The data, loss and validation of a training run."""

    @property
    def loss(self) -> LossFunction:
        """The sum of the losses of the examples in some rows. It must be hashable."""

    @property
    def example_count(self) -> int:
        """The number of examples in an epoch."""

    def make_batches(self, epoch: int) -> Sequence[Sequence[Any]]:
        """Return equally many rows for each step of `epoch`, in any form that `load_rows` takes."""

    def load_rows(self, rows: Sequence[Any]) -> Any:
        """Return a pytree of arrays whose first axis runs over `rows`."""

    def validate_weights(self, weights: Weights) -> dict[str, float]:
        """Return the statistics of `weights`. The best have the lowest `validation_loss`."""


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _update_state(
    schedule: Schedule,
    state: ArrayTree,
    partial_results: list[tuple[jax.Array, Weights]],
    gradient_scale: jax.Array,
    learning_rate: jax.Array,
    averaging_rate: jax.Array,
) -> tuple[ArrayTree, jax.Array]:
    """Return `state` after one step, and the loss. `partial_results` are summed over workers."""
    loss, gradient = jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *partial_results)
    weights, gradient = state["weights"], optax.tree.scale(gradient_scale, gradient)
    direction, moments = schedule.build_optimizer().update(gradient, state["optimiser"], weights)
    weights = optax.tree.add_scale(weights, -learning_rate, direction)
    average = optax.incremental_update(weights, state["average"], averaging_rate)
    return {"weights": weights, "optimiser": moments, "average": average}, loss


def create_initial_state(weights: Weights, schedule: Schedule) -> ArrayTree:
    """Return the training state of `weights` before the first step of `schedule`."""
    return {
        "weights": weights,
        "optimiser": schedule.build_optimizer().init(weights),
        "average": weights,
    }


def run_epoch(
    task: Task, schedule: Schedule, workers: Workers, state: ArrayTree, epoch: int, progress: bool
) -> tuple[ArrayTree, float]:
    """Return `state`, on the host, after the zero-based `epoch`, and the mean loss per example."""
    batches, losses = task.make_batches(epoch), list[jax.Array]()
    state, step_count = workers.replicate_arrays(state), len(batches)
    with show_progress(f"Epoch {epoch + 1} of {schedule.epochs}", step_count, progress) as advance:
        for step, rows in enumerate(batches):
            global_step = epoch * step_count + step
            run_fraction = (global_step + 0.5) / step_count / schedule.epochs
            learning_rate = schedule.compute_learning_rate(run_fraction)
            averaging_rate = 1 / (1 + min(global_step / 4, schedule.averaging_epochs * step_count))
            results = workers.compute_gradients(task.loss, state["weights"], rows, task.load_rows)
            jax.block_until_ready(losses[-1:])  # the host runs at most one step ahead
            scalars = step_count / task.example_count, learning_rate, averaging_rate
            state, loss = _update_state(schedule, state, results, *map(np.float32, scalars))
            losses.append(loss)
            advance()
    total_loss = float(np.sum(jax.device_get(losses), dtype=float))
    return jax.device_get(state), total_loss / task.example_count


def fit_weights(
    task: Task,
    weights: Weights,
    schedule: Schedule,
    workers: Workers,
    checkpoints: Checkpoints,
    progress: bool,
) -> Iterator[tuple[Weights, History]]:
    """Train `weights` on `task`, or resume from `checkpoints`.

    Yields the best weights so far and the history, on resuming and then after each epoch.
    """
    state = create_initial_state(weights, schedule)
    saved, history = checkpoints.restore(jax.device_get({"state": state, "best": weights}))
    state, best_weights = saved["state"], saved["best"]
    if history:
        yield best_weights, history
    for epoch in range(len(history), schedule.epochs):
        state, loss = run_epoch(task, schedule, workers, state, epoch, progress)
        statistics = task.validate_weights(state["average"])
        if not math.isfinite(loss + statistics["validation_loss"]):
            raise ValueError(
                f"training diverged in epoch {epoch + 1}: lower learning_rate from "
                f"{schedule.learning_rate:g}"
            )
        if all(statistics["validation_loss"] < entry["validation_loss"] for entry in history):
            best_weights = state["average"]
        history = [*history, {"epoch": epoch + 1, "training_loss": loss, **statistics}]
        checkpoints.save({"state": state, "best": best_weights}, history)
        yield best_weights, history

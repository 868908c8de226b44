"""The array functions behind one signature, and a run for each interface to them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxstoi
from benchmarks.timing import Run
from benchmarks.workloads import Workload

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "stoi": lambda x, y, rate, **options: jaxstoi.stoi(x, y, rate, **options),
    "estoi": lambda x, y, rate, **options: jaxstoi.estoi(x, y, rate, **options),
    "ni_stoi": lambda x, y, rate, **options: jaxstoi.ni_stoi(y, rate, **options),
    "predicted_stoi": lambda x, y, rate, **options: jaxstoi.predict_stoi(y, rate, **options).stoi,
    "srmr": lambda x, y, rate, **options: jaxstoi.srmr(y, rate, **options),
    "avintell": lambda x, y, rate, **options: jaxstoi.avintell(x, y, rate, **options),
}
PAIRED = ("stoi", "estoi", "avintell")  # the metrics that use the reference `x`
LOSSES: dict[str, Callable[..., Any]] = {
    "stoi": lambda x, y, rate: jaxstoi.stoi_loss(x, y, rate),
    "estoi": lambda x, y, rate: jaxstoi.estoi_loss(x, y, rate),
    "ni_stoi": lambda x, y, rate: jaxstoi.ni_stoi_loss(y, rate),
    "predicted_stoi": lambda x, y, rate: -jaxstoi.predict_stoi(y, rate).stoi.mean(),
}


def get_signals(metric: str, workload: Workload) -> tuple[np.ndarray | None, np.ndarray]:
    return workload.reference if metric in PAIRED else None, workload.degraded


def build_function_run(metric: str, workload: Workload, on_device: bool = False) -> Run:
    """Return a run of `metric`'s function on NumPy arrays, or with `on_device` on JAX arrays."""
    signals = get_signals(metric, workload)
    signals = jax.device_put(signals) if on_device else signals
    return functools.partial(FUNCTIONS[metric], *signals, workload.sample_rate)


def build_jit_run(metric: str, workload: Workload) -> Run:
    """Return a run of the array function of `metric` under `jit`, on JAX arrays."""
    function = jax.jit(functools.partial(FUNCTIONS[metric], rate=workload.sample_rate))
    return functools.partial(function, *jax.device_put(get_signals(metric, workload)))


def build_score_run(metric: str, workload: Workload) -> Run:
    """Return a run of `score` on `workload` as lists of arrays."""
    reference = list(workload.reference) if metric in PAIRED else None
    options = {"reference": reference, "sample_rate": workload.sample_rate, "metrics": metric}
    return lambda: jaxstoi.score(list(workload.degraded), **options)[metric]


def build_file_run(metric: str, directory: Path) -> Run:
    """Return a run of `score` on noisy/ and clean/ in `directory`."""
    reference = directory / "clean" if metric in PAIRED else None
    return lambda: jaxstoi.score(directory / "noisy", reference=reference, metrics=metric)[metric]


@functools.cache
def build_gradient_step(metric: str, sample_rate: int) -> jax.stages.Wrapped:
    """Return the jitted value and gradient of `metric`'s loss, given reference and degraded."""
    return jax.jit(jax.value_and_grad(functools.partial(LOSSES[metric], rate=sample_rate), 1))


def build_gradient_run(metric: str, workload: Workload) -> Run:
    """Return a run of `build_gradient_step` on `workload` that waits for the gradient."""
    step = build_gradient_step(metric, workload.sample_rate)
    signals = jax.device_put(get_signals(metric, workload))
    return lambda: jax.block_until_ready(step(*signals))[0]

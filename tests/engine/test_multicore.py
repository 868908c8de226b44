"""Scores and gradients on all cores under a caller's `jit`."""

import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pystoi
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import serialize_executable

import jaxstoi
from jaxstoi.engine import multicore
from jaxstoi.engine.processes import count_cores
from tests.conftest import ROOT

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or count_cores() < 2, reason="needs JAX on several CPU cores"
)


def compute_power(item, params):
    return {"power": (item * params["gain"]) ** 2, "is_positive": item[0] > 0}


def map_power(items, gain):
    return multicore.map_on_cores(compute_power, items, {"gain": gain}, items.shape[:-1])


@settings(max_examples=8)
@given(st.lists(st.integers(0, 7), max_size=2))
def test_results_match_their_items(batch_shape):
    items = np.random.default_rng(0).normal(size=(*batch_shape, 3)).astype(np.float32)
    actual = jax.jit(map_power)(items, 2.0)
    np.testing.assert_allclose(actual["power"], 4 * items**2, rtol=1e-6)
    np.testing.assert_array_equal(actual["is_positive"], items[..., 0] > 0)


def test_the_map_works_under_vmap_and_second_derivatives():
    items, gains = np.arange(30, dtype=np.float32).reshape(2, 5, 3), np.float32([1, 3])
    by_item = jax.jit(jax.vmap(map_power, (1, None), 1))(items, 2.0)["power"]
    np.testing.assert_array_equal(by_item, 4 * items**2)
    by_gain = jax.jit(jax.vmap(map_power, (None, 0)))(items, gains)["power"]
    np.testing.assert_array_equal(by_gain, [items**2, 9 * items**2])
    curvature = jax.jit(jax.hessian(lambda gain: map_power(items, gain)["power"].sum()))(2.0)
    assert curvature == 2 * (items**2).sum()


@pytest.mark.parametrize("is_mapped", [False, True])
def test_items_run_concurrently_under_jit(pairs, monkeypatch, is_mapped):
    barrier, run_task = threading.Barrier(2, timeout=60), multicore._run_task

    def run_after_barrier(*arguments):
        barrier.wait()
        thread_ids.add(threading.get_ident())
        return run_task(*arguments)

    def compute_score(x, y):
        return jaxstoi.stoi(x, y, 16000)

    thread_ids, (clean, noisy) = set(), (signals[:2] for signals in pairs)
    monkeypatch.setattr(multicore, "_run_task", run_after_barrier)
    actual = jax.jit(jax.vmap(compute_score) if is_mapped else compute_score)(clean, noisy)
    expected = [pystoi.stoi(x, y, 16000) for x, y in zip(clean, noisy, strict=True)]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert len(thread_ids) == 2


def test_a_failing_task_is_reported_only_after_the_running_tasks_have_ended(monkeypatch):
    barrier, has_ended = threading.Barrier(2, timeout=60), threading.Event()

    def run_task(function, leaves):
        barrier.wait()
        if leaves[0].item():
            time.sleep(0.2)
            has_ended.set()
        raise ValueError("the task failed")

    monkeypatch.setattr(multicore, "_run_task", run_task)
    with pytest.raises(Exception, match="the task failed"):
        jax.block_until_ready(jax.jit(map_power)(np.float32([[0], [1]]), 2.0))
    assert has_ended.is_set()


def test_an_exported_gradient_has_no_callback_and_the_same_values(pairs):
    clean, noisy = map(np.float32, pairs)
    step = jax.jit(jax.value_and_grad(lambda y, x: jaxstoi.stoi_loss(x, y, 16000)))
    assert "cpu_callback" in step.lower(noisy, clean).as_text()
    exported = jax.export.export(step)(noisy, clean)
    assert "cpu_callback" not in exported.mlir_module()
    compiled = jax.jit(exported.call).lower(noisy, clean).compile()
    assert serialize_executable.serialize(compiled)
    for actual, expected in zip(compiled(noisy, clean), step(noisy, clean), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def test_a_random_key_reaches_the_items(pairs):
    def compute_score(signals, key):
        return jaxstoi.ni_stoi(signals, 16000, full_scale_db_spl=40, key=key)

    noisy, keys = np.float32(pairs[1]), [jax.random.key(seed) for seed in (1, 2)]
    expected = [compute_score(noisy, key) for key in keys]
    assert jnp.abs(expected[0] - expected[1]).max() > 1e-4
    np.testing.assert_allclose(
        [jax.jit(compute_score)(noisy, key) for key in keys], expected, atol=1e-6
    )


# With this many independent losses XLA uses its thread pool, so callbacks block all its threads.
# This deadlocks if the callbacks' executables run on the caller's client.
STRESS_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np, jaxstoi
clean, noise = np.random.default_rng(0).normal(size=(2, 4, 8000)).astype(np.float32)
compute_loss = lambda gain: jaxstoi.stoi_loss(clean, clean + gain * noise, 16000)
step = jax.jit(jax.grad(lambda gains: sum(map(compute_loss, gains))))
def run(_):
    return *map(float, step([0.5] * 24)), float(compute_loss(0.5))
with ThreadPoolExecutor(48) as executor:
    assert len(set(executor.map(run, range(48)))) == 1
"""


def test_many_concurrent_callers_do_not_deadlock():
    subprocess.run([sys.executable, "-c", STRESS_SCRIPT], cwd=ROOT, check=True, timeout=300)

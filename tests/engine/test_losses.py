"""The losses: their values, edge cases, and gradients against PyTorch's."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstoi
from jaxstoi.metrics.stoi.threshold_noise import get_noise_table
from jaxstoi.numerics import literal
from tests.conftest import ROOT
from tests.support.oracles import (
    METRICS,
    assert_close,
    compute_expected_score,
    compute_loss,
    compute_relative_error,
    compute_score,
)

SAMPLE_COUNT = 20000


@functools.cache
def get_gradient_step(metric):
    """Return the jitted value and gradient of `metric`'s loss, compiled once for each shape."""
    return jax.jit(jax.value_and_grad(lambda y, x, n: compute_loss(metric, x, y, lengths=n)))


@pytest.fixture
def batch(pairs):
    x, y = (signals[:, 4000 : 4000 + SAMPLE_COUNT].astype(np.float32) for signals in pairs)
    return x, y, np.full(3, SAMPLE_COUNT)


def compute_expected_loss(metric, x, y, lengths):
    return 1 - np.mean(
        [
            compute_expected_score(metric, a[:n], b[:n])
            for a, b, n in zip(x, y, lengths, strict=True)
        ]
    )


@pytest.mark.parametrize("metric", METRICS)
def test_a_padded_batch(batch, metric):
    x, y, _ = batch
    lengths = np.array([SAMPLE_COUNT, 15000, 12001])
    padding = np.arange(SAMPLE_COUNT) >= lengths[:, None]
    x, y = np.where(padding, np.inf, x), np.where(padding, np.nan, y)
    value, gradient = get_gradient_step(metric)(y, x, lengths)
    assert_close(
        [value, compute_loss(metric, x, y, lengths=lengths)],
        compute_expected_loss(metric, x, y, lengths),
    )
    assert np.isfinite(gradient).all()
    assert not np.asarray(gradient)[padding].any()


@pytest.mark.parametrize("metric", METRICS)
def test_gradients_match_autograd_on_the_literal_equations(batch, metric):
    torch = pytest.importorskip("torch")
    x, y, lengths = batch
    degraded, scores = torch.tensor(y, requires_grad=True), []
    for a, b in zip(torch.tensor(x), degraded, strict=True):
        if metric in ("stoi", "estoi"):
            scores.append(getattr(literal, metric)(a, b, 16000))
        else:
            components = jaxstoi.SpeechModel.default().components
            activity_signal = b if metric == "ni_stoi" else a
            scores.append(
                literal.ni_stoi(
                    b, 16000, components, reference=activity_signal, noise=get_noise_table() * 1e-5
                )
            )
    (1 - torch.stack(scores).mean()).backward()
    assert (
        compute_relative_error(get_gradient_step(metric)(y, x, lengths)[1], degraded.grad.numpy())
        < 1e-4
    )


@pytest.mark.parametrize("metric", ["stoi", "estoi", "ni_stoi_refvad"])
def test_items_without_enough_reference_are_skipped(batch, metric):
    x, y, lengths = batch
    x[1], lengths[2] = 0, 3000
    value, gradient = get_gradient_step(metric)(y, x, lengths)
    assert_close(value, 1 - compute_expected_score(metric, x[0], y[0]))
    assert np.isfinite(gradient).all()
    assert not gradient[1:].any()
    value, gradient = get_gradient_step(metric)(y, 0 * x, lengths)
    assert value == 0
    assert not gradient.any()


def test_empty_batch_has_zero_loss():
    assert jaxstoi.stoi_loss(*np.zeros((2, 0, SAMPLE_COUNT)), 16000) == 0


def test_silent_output_scores_zero_in_the_ni_stoi_loss(batch):
    x, y, lengths = batch
    y[1, 2000:], lengths[2] = 0, 0  # the last item is batch padding
    expected = 1 - compute_expected_score("ni_stoi", x[0], y[0]) / 2
    value, gradient = get_gradient_step("ni_stoi")(y, x, lengths)
    assert_close([value, jaxstoi.ni_stoi_loss(y, 16000, lengths=lengths)], expected)
    assert np.isfinite(gradient).all()
    assert get_gradient_step("ni_stoi")(0 * y, x, lengths)[0] == 1


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
def test_non_finite_sample_propagates_to_loss_and_gradient(batch, metric, non_finite_value):
    x, y, lengths = batch
    y[1, -1] = non_finite_value
    value, gradient = get_gradient_step(metric)(y, x, lengths)
    assert np.isnan([value, compute_loss(metric, x, y)]).all()
    assert np.isnan(gradient).any()


@pytest.mark.parametrize("metric", METRICS)
@given(
    start=st.integers(0, SAMPLE_COUNT),
    size=st.integers(0, SAMPLE_COUNT),
    value=st.sampled_from([0, 1e-30, 0.5]),
    clip=st.sampled_from([1e-4, 1]),
    gain=st.sampled_from([1e-12, 1, 1e6]),
)
def test_gradients_stay_finite(pairs, metric, start, size, value, clip, gain):
    x, y = (signals[:, :SAMPLE_COUNT].astype(np.float32) for signals in pairs)
    y[0, start : start + size] = x[1, start : start + size] = value
    result, gradient = get_gradient_step(metric)(
        gain * y.clip(-clip, clip), x, np.array([SAMPLE_COUNT, SAMPLE_COUNT, size])
    )
    assert 0 <= result <= 2
    assert np.isfinite(gradient).all()


def test_bfloat16_output_is_scored_in_float32(batch):
    x, y, lengths = batch
    rounded = jnp.asarray(y, jnp.bfloat16)
    value, gradient = get_gradient_step("stoi")(rounded, x, lengths)
    assert (value.dtype, gradient.dtype) == (jnp.float32, jnp.bfloat16)
    assert_close(value, compute_expected_loss("stoi", x, rounded, lengths))
    exact = get_gradient_step("stoi")(np.asarray(rounded, np.float32), x, lengths)[1]
    assert compute_relative_error(gradient, exact) < 2**-8


def test_forward_mode_ignores_the_padding(batch):
    x, y, _ = batch
    lengths, direction = np.array([SAMPLE_COUNT, 15000, SAMPLE_COUNT]), x - y
    expected = np.sum(get_gradient_step("estoi")(y, x, lengths)[1] * direction)
    direction[1, 15000:] = np.nan
    _, tangent = jax.jvp(lambda y: compute_loss("estoi", x, y, lengths=lengths), (y,), (direction,))
    np.testing.assert_allclose(tangent, expected, rtol=1e-4)


def test_loss_and_score_map_are_differentiable_in_the_reference(pair, x64):
    x, y = (signal[8000:20000] for signal in pair)
    direction = np.random.default_rng(0).normal(size=y.size) * 1e-8
    score_plus, score_minus = (
        compute_expected_score("stoi", x + sign * direction, y) for sign in (1, -1)
    )
    slopes = [
        jax.grad(lambda x: -jaxstoi.stoi_loss(x, y, 16000))(x) @ direction,
        jax.grad(lambda x: jnp.nanmean(compute_score("stoi", x, y, return_map=True).correlations))(
            x
        )
        @ direction,
    ]
    np.testing.assert_allclose(slopes, (score_plus - score_minus) / 2, rtol=1e-4)


@pytest.mark.parametrize(("metric", "differentiate"), [("estoi", jax.jacfwd), ("stoi", jax.grad)])
def test_second_derivatives(pair, metric, differentiate, x64):
    x, y = (signal[8000:20000] for signal in pair)
    curvature = jax.jit(
        differentiate(jax.grad(lambda gain: compute_loss(metric, x, x + gain * (y - x))))
    )
    oracle = getattr(literal, metric)
    nearby_losses = [1 - oracle(x, x + gain * (y - x), 16000) for gain in (0.99999, 1, 1.00001)]
    np.testing.assert_allclose(curvature(1.0), np.diff(nearby_losses, 2) / 1e-10, rtol=1e-3)


@pytest.mark.parametrize("lengths", [[125, 117, 93], 125, [0, 0, 0]])
def test_lengths_that_exclude_every_item_raise(batch, lengths):
    x, y, _ = batch
    with pytest.raises(ValueError, match="`lengths` counts samples"):
        compute_loss("stoi", x, y, lengths=lengths)
    with pytest.raises(ValueError, match="`lengths` counts samples"):
        jax.eval_shape(lambda y: compute_loss("stoi", x, y, lengths=lengths), y)


def test_a_large_batch_runs_in_groups(batch):
    x, y, lengths = batch
    _, gradient = get_gradient_step("stoi")(*(np.tile(a.T, 6).T for a in (y, x, lengths)))
    assert (
        compute_relative_error(6 * gradient[-3:], get_gradient_step("stoi")(y, x, lengths)[1])
        < 1e-4
    )


def test_memory_is_linear_in_length():
    def measure_scratch_bytes(seconds):
        signals = jax.ShapeDtypeStruct((1, 16000 * seconds), np.float32)
        program = get_gradient_step("stoi").lower(signals, signals, None).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert measure_scratch_bytes(80) < 4.4 * measure_scratch_bytes(20)


def test_sharded_optax_steps():
    flags = "--xla_force_host_platform_device_count=2 --xla_cpu_multi_thread_eigen=false"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-W", "error", ROOT / "tests" / "support" / "sharded_steps.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

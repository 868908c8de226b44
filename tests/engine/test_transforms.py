"""The measures under the caller's jit, vmap and grad, and lowered for accelerators."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pystoi
import pytest

import jaxstoi
from tests.support.oracles import (
    METRICS,
    assert_close,
    assert_lowers_at_full_precision,
    compute_expected_score,
    compute_score,
)


@pytest.mark.parametrize("metric", ["stoi", "ni_stoi"])
def test_jit_and_vmap(pairs, metric):
    lengths = np.array([48000, 20000, 30000])
    function = jax.jit(jax.vmap(lambda x, y, n: compute_score(metric, x, y, lengths=n)))
    expected = [
        compute_expected_score(metric, x[:n], y[:n])
        for x, y, n in zip(*pairs, lengths, strict=True)
    ]
    with jax.numpy_dtype_promotion("strict"):
        assert_close(function(*pairs, lengths), expected)


@pytest.mark.parametrize("metric", ["stoi", "estoi", "ni_stoi"])
def test_vmap_and_grad_commute(pairs, metric):
    x, y = (signals[:2, :16000] for signals in pairs)
    function = functools.partial(compute_score, metric)
    vmap_of_grad = jax.jit(jax.vmap(jax.grad(function, 1)))(x, y)
    grad_of_vmap = jax.jit(jax.grad(lambda y: jax.vmap(function)(x, y).sum()))(y)
    assert np.abs(vmap_of_grad).max() > 1e-3
    assert_close(grad_of_vmap, vmap_of_grad, 1e-6)


def test_host_arrays_inside_a_trace(pair):
    assert_close(
        jax.jit(lambda: jaxstoi.stoi(*pair, 16000))(), compute_expected_score("stoi", *pair)
    )
    function = jax.jit(lambda level: jaxstoi.ni_stoi(pair[1], 16000, full_scale_db_spl=level))
    assert_close(function(50.0), compute_expected_score("ni_stoi", *pair, level=50))


@pytest.mark.parametrize("metric", METRICS)
def test_gradients_match_finite_differences_of_the_oracle(pair, metric, x64):
    x, y = (signal[8000:24000] for signal in pair)
    direction = np.random.default_rng(0).normal(size=y.size) * 1e-7
    score_plus, score_minus = (
        compute_expected_score(metric, x, y + sign * direction, level=60) for sign in (1, -1)
    )
    function = functools.partial(compute_score, metric, x, level=60)
    reverse = jax.jit(jax.grad(function))(y) @ direction
    forward = jax.jvp(function, (y,), (direction,))[1]
    np.testing.assert_allclose([reverse, forward], (score_plus - score_minus) / 2, rtol=1e-4)


@pytest.mark.parametrize("metric", METRICS)
def test_gradients_are_finite_and_zero_in_the_padding(pair, metric):
    x, y = pair
    time = np.arange(y.size)
    edge_cases = np.stack(
        [
            np.where(time < 30000, y, np.nan),
            np.where(time // 16000 == 1, 0, y),
            np.where(time // 16000 == 1, 1e-18 * y, y),
            0 * y,
            0 * y + 0.5,
            np.sign(y),
            1e-6 * y,
            y,
        ]
    )
    lengths = np.array([30000] + [48000] * 6 + [100])

    def sum_scores(y):
        return jnp.nansum(compute_score(metric, x, y, level=None, lengths=lengths))

    gradient = np.asarray(jax.jit(jax.grad(sum_scores))(edge_cases))
    assert np.isfinite(gradient).all()
    assert gradient[0, :30000].any()
    assert not gradient[0, 30000:].any()
    assert not gradient[-1].any()


def test_gradients_reach_the_speech_model(pair, x64):
    model, y = jaxstoi.SpeechModel.default(), pair[1][:20000]
    gradient = jax.grad(lambda model: jaxstoi.ni_stoi(y, 16000, model=model))(model)
    direction = np.random.default_rng(0).normal(size=(1, 15, 30)) * 1e-7
    direction += np.roll(direction[..., ::-1], 1, axis=-1)  # spectra are symmetric
    score_plus, score_minus = (
        compute_expected_score(
            "ni_stoi", y, y, model=jaxstoi.SpeechModel(model.components + s * direction, None)
        )
        for s in (1, -1)
    )
    np.testing.assert_allclose(
        np.sum(gradient.components * direction), (score_plus - score_minus) / 2, rtol=1e-4
    )


@pytest.mark.parametrize("rate", [16000, 16001])  # 16,001 Hz has a long resampling period
@pytest.mark.parametrize("metric", METRICS)
def test_scores_and_gradients_lower_for_accelerators(metric, rate):
    signals = jax.ShapeDtypeStruct((2, 16000), np.float32)
    function = jax.value_and_grad(lambda y, x: compute_score(metric, x, y, rate).sum())
    assert_lowers_at_full_precision(function, signals, signals)


@pytest.mark.parametrize(
    "make_context",
    [jax.disable_jit, lambda: jax.transfer_guard("disallow"), lambda: jax.debug_nans(True)],
)
@pytest.mark.parametrize("batch_shape", [(), (1,)])
def test_host_arrays_are_scored_in_the_debugging_modes_of_jax(pair, make_context, batch_shape):
    clean, noisy = (signal.reshape(*batch_shape, -1) for signal in pair)
    with make_context():
        score = jaxstoi.stoi(clean, noisy, 16000)
    np.testing.assert_allclose(score, pystoi.stoi(*pair, 16000), atol=1e-6)


def test_a_function_that_first_uses_the_package_is_traced_once():
    code = (
        "import jax, jaxstoi, numpy as np; traces = []; x = np.arange(99.0)\n"
        "step = jax.jit(lambda x: (traces.append(1), jaxstoi.si_sdr(x, x**2))[1])\n"
        "step(x), step(x); assert traces == [1], traces"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

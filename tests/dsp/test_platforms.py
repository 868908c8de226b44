"""Steps with separate CPU and accelerator implementations, and batching on each platform."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal

import jaxstoi
from jaxstoi.dsp import modulation, segments, spectra
from jaxstoi.dsp.blocks import apply_in_windows
from jaxstoi.dsp.platforms import for_cpu
from jaxstoi.engine import buckets, chunks, devices, traced
from jaxstoi.engine.batching import VectorizationWidth
from jaxstoi.engine.gradients import add_gradients
from jaxstoi.metrics import registry
from jaxstoi.numerics import literal
from tests.conftest import record_compilations
from tests.support.oracles import (
    assert_close,
    compute_expected_score,
    compute_relative_error,
    compute_score,
)


@pytest.fixture(params=[True, False], ids=["cpu", "accelerator"])
def platform_implementation(request):
    with for_cpu(request.param):
        yield


def assert_matches_oracle(function, compute_expected, inputs):
    """Assert that `function` matches `compute_expected` at `inputs`: value, JVP and gradient."""
    rng = np.random.default_rng(0)
    step, weights = (
        rng.normal(size=inputs.shape) * 1e-6,
        rng.normal(size=compute_expected(inputs).shape),
    )
    expected_tangent = (compute_expected(inputs + step) - compute_expected(inputs - step)) / 2
    value, tangent = jax.jit(lambda x: jax.jvp(function, (x,), (step,)))(inputs)
    gradient = jax.jit(jax.grad(lambda x: (function(x) * weights).sum()))(inputs)
    assert compute_relative_error(jax.jit(function)(inputs), compute_expected(inputs)) < 1e-12
    assert compute_relative_error(value, compute_expected(inputs)) < 1e-12
    assert compute_relative_error(tangent, expected_tangent) < 1e-6
    np.testing.assert_allclose(
        np.sum(gradient * step), np.sum(expected_tangent * weights), rtol=1e-6
    )


def test_spectra_equal_numpys_fft(platform_implementation, x64):
    def compute_powers(halves):
        frames = np.hstack([halves[:-1], halves[1:]]) * np.hanning(258)[1:-1]
        return np.abs(np.fft.rfft(frames, 512)[:, 7:219]) ** 2

    assert_matches_oracle(
        spectra.compute_bin_powers, compute_powers, np.random.default_rng(1).normal(size=(6, 128))
    )


def test_sums_over_segments_equal_numpys(platform_implementation, x64):
    def compute_sums(x):
        (sums,) = segments.sum_over_segments(lambda a, b: (jnp.sin(a * b),), [x], [x[:, 29:] ** 2])
        return sums * segments.compute_moments(x).variation

    def compute_expected(x):
        stacked = sliding_window_view(x, 30, 1)
        return np.sin(stacked * x[:, 29:, None] ** 2).sum(2) * 30 * stacked.var(2)

    assert_matches_oracle(compute_sums, compute_expected, np.random.default_rng(2).random((15, 40)))


def test_modulation_spectra_equal_numpys_fft(platform_implementation, x64):
    weights = np.random.default_rng(3).random((15, 15))

    def compute_expected(x):
        magnitudes = np.abs(np.fft.fft(sliding_window_view(x, 30, 1)))[..., 1:16]
        return np.einsum("bsk,kb->bs", magnitudes * np.sqrt([2] * 14 + [1]), weights)

    function = functools.partial(modulation.sum_weighted_magnitudes, weights=weights)
    assert_matches_oracle(function, compute_expected, np.random.default_rng(4).random((15, 35)))


@pytest.mark.parametrize(("size", "max_block_size"), [(47, 10), (40, 9), (9, 2)])
def test_windowed_result_equals_the_direct_result(size, max_block_size, x64):
    def compute_differences(x):
        return x[:, 4:] ** 2 - x[:, :-4]

    inputs = np.random.default_rng(size).normal(size=(3, size))
    assert_matches_oracle(
        lambda x: apply_in_windows(compute_differences, [x], 4, max_block_size, axis=1),
        compute_differences,
        inputs,
    )


def test_variation_keeps_its_precision_beside_a_loud_frame_or_a_large_mean():
    rng = np.random.default_rng(5)
    envelopes = np.float32(1 + rng.random((15, 90)) * 10.0 ** rng.integers(-4, 1, (15, 1)))
    envelopes[:5, 45] = 1e4
    expected = 30 * sliding_window_view(envelopes.astype(float), 30, 1).var(2)
    np.testing.assert_allclose(
        jax.jit(segments.compute_moments)(envelopes).variation, expected, rtol=3e-5
    )


@pytest.mark.parametrize("metric", ["stoi", "estoi", "ni_stoi"])
def test_cpu_and_accelerator_implementations_agree_on_low_passed_speech(pairs, metric):
    """A stop band exposes lost precision. The pair is long enough for several CPU windows."""
    x, y = (np.float32(signals.ravel()) for signals in pairs)
    y = np.float32(signal.sosfilt(signal.butter(8, 1200, fs=16000, output="sos"), y))
    results = []
    for is_cpu in (True, False):
        with for_cpu(is_cpu):
            results.append(
                jax.jit(jax.value_and_grad(functools.partial(compute_score, metric, x)))(y)
            )
    assert_close([value for value, _ in results], [compute_expected_score(metric, x, y)] * 2)
    assert compute_relative_error(results[0][1], np.asarray(results[1][1])) < 0.02


@pytest.mark.parametrize(("metric", "rate"), [("stoi", 16001), ("estoi", 8000), ("ni_stoi", 16000)])
def test_programs_for_a_gpu_have_no_loop_branch_or_barrier(metric, rate):
    signals = jax.ShapeDtypeStruct((3, 8 * rate), np.float32)
    gradient = jax.jit(jax.value_and_grad(lambda y, x: compute_score(metric, x, y, rate).sum()))
    # Only an exported program for the CPU contains its loops, instead of a callback.
    cpu = jax.export.export(gradient, platforms=["cpu"])(signals, signals).mlir_module()
    cuda = gradient.trace(signals, signals).lower(lowering_platforms=("cuda",)).as_text()
    for operation in ("stablehlo.while", "optimization_barrier"):
        assert operation in cpu
        assert operation not in cuda
    # The choice of platform itself may be a `case` of a constant, which XLA folds.
    assert cuda.count("stablehlo.case") <= 2


def test_memory_factor_reduces_the_accelerator_batch_size(as_accelerator):
    base_measure, layout = registry.build_measure("stoi", {}).measure, devices.get_local_layout()
    for memory_factor, expected_count in [(1, 32), (8, 4)]:  # the layout's capacity is 32.768 s
        measure = dataclasses.replace(base_measure, memory_factor=memory_factor)
        assert (
            chunks.ChunkShape.choose(measure, 16000, np.dtype("f4"), 16000, 10**9, layout).row_count
            == expected_count
        )
        assert (
            VectorizationWidth.choose(add_gradients(measure, ("degraded",)), 1.0).accelerator
            == expected_count
        )


def test_device_arrays_of_many_lengths_share_a_program(pair, as_accelerator):
    sizes = range(33000, 46000, 3001)
    device_pairs = [jax.device_put([np.float32(s[:size]) for s in pair]) for size in sizes]
    traced.score_batch.clear_cache()
    with record_compilations() as compilations:
        scores = [jaxstoi.stoi(x, y, 16000) for x, y in device_pairs]
    assert len(compilations) == 1
    assert_close(scores, [compute_expected_score("stoi", x, y) for x, y in device_pairs])


def test_a_map_of_device_arrays_excludes_the_padding(pair, as_accelerator):
    x, y = (np.float32(s[:20000]) for s in pair)
    on_host, on_device = (
        jaxstoi.stoi(convert(x), convert(y), 16000, return_map=True)
        for convert in (np.asarray, jax.device_put)
    )
    assert on_device.correlations.shape == (15, 66)
    segment_count = len(literal.compute_stoi_correlations(np.float64(x), np.float64(y), 16000))
    assert (np.isnan(on_host.correlations) == (np.arange(66) >= segment_count)[None]).all()
    assert_close(on_device.correlations, on_host.correlations, 1e-4, equal_nan=True)


def test_a_repeated_shape_is_padded_on_the_device(monkeypatch):
    monkeypatch.setattr(buckets, "_DEVICE_PADDING_MIN_BYTES", 100)
    inputs, counts = jax.device_put(np.ones((2, 5), np.float32)), []
    for _ in range(4):
        with record_compilations() as compilations:
            np.testing.assert_array_equal(buckets.pad_signal(inputs, 7), [[1] * 5 + [0] * 2] * 2)
        counts.append(len(compilations))
    assert counts == [0, 0, 1, 0]


def test_gradients_outside_jit_share_a_program_among_lengths(pair):
    x, y = (np.float32(s) for s in pair)
    compute_gradient = jax.grad(jaxstoi.si_sdr_loss, 1)
    compute_gradient(x[:33000], y[:33000])
    with record_compilations() as compilations:
        gradient = compute_gradient(x[:40001], y[:40001])
    assert not [name for name in compilations if "score_batch" in name]
    assert compilations  # the padding's
    assert (
        compute_relative_error(
            gradient, np.asarray(jax.jit(compute_gradient)(x[:40001], y[:40001]))
        )
        < 1e-5
    )

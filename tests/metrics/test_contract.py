"""The contract of every metric in the registry. A new metric is tested automatically."""

import functools
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstoi
from jaxstoi.dsp.platforms import for_cpu
from jaxstoi.engine import chunks, devices
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.losses import compute_array_loss
from jaxstoi.engine.measure import Clip, Measure, Result, compute_failure_flags
from jaxstoi.metrics import registry
from tests.conftest import ROOT
from tests.support.oracles import assert_lowers_at_full_precision, compute_relative_error

RATE, SIZE = 16000, 24000
LENGTHS = np.array([SIZE, 17001, 20000])  # in two length buckets
METRICS_WITHOUT_PRODUCTS = {"si_sdr"}  # no matrix product or convolution
assert_same = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5, equal_nan=False)


class MetricAdapter:
    """A metric behind the signature of an array function."""

    def __init__(self, name):
        self.name, self.setup = name, registry.build_measure(name, {})
        self.measure, self.inputs = self.setup.measure, self.setup.batch_inputs

    def expand_channels(self, x, y, xp=np):
        """Return `x` and `y`. A binaural measure also gets right channels, with `y` inverted."""
        return (xp.stack([x, x], -2), xp.stack([y, -y], -2)) if self.measure.is_binaural else (x, y)

    def build_arguments(self, x, y, lengths):
        x, y = self.expand_channels(x, y, jnp if isinstance(y, jax.Array) else np)
        return {"reference": x, "degraded": y}, RATE, lengths, self.setup.params, self.inputs

    def __call__(self, x, y, lengths=None):
        return score_arrays(self.measure, *self.build_arguments(x, y, lengths)).values[self.name]

    def compute_loss(self, x, y, lengths=None):
        return compute_array_loss(self.measure, "mean", *self.build_arguments(x, y, lengths))


@pytest.fixture(scope="module", params=registry.ARRAY_METRICS)
def metric(request, small_whisper):
    return MetricAdapter(request.param)


@pytest.fixture(scope="module")
def batch(pairs):
    """Three pairs whose samples are exactly representable in int16."""
    return tuple(np.float32(signals[:, 4000 : 4000 + SIZE]) for signals in pairs)


@pytest.fixture(scope="module")
def individual_scores(metric, batch):
    """The score of each item by itself, without padding."""
    scores = np.array([metric(x[:n], y[:n]) for x, y, n in zip(*batch, LENGTHS, strict=True)])
    assert np.isfinite(scores).all()
    assert np.diff(np.sort(scores)).min() > 1e-3
    return scores


def pad_batch(batch, padding_value):
    return [
        np.where(np.arange(SIZE) < LENGTHS[:, None], s, np.float32(padding_value)) for s in batch
    ]


def test_the_lengths_are_in_several_buckets():
    assert len({chunks.compute_padded_size(length, RATE) for length in LENGTHS}) > 1


@pytest.mark.parametrize("padding_value", [0, 100, np.nan])
def test_a_batch_equals_its_items_for_any_padding_value(
    metric, batch, individual_scores, padding_value
):
    assert_same(metric(*pad_batch(batch, padding_value), LENGTHS), individual_scores)


def test_jit_and_vmap_equal_the_host_path(metric, batch, individual_scores):
    longer_batch = (np.pad(signals, ((0, 0), (0, 9001))) for signals in pad_batch(batch, np.nan))
    with jax.numpy_dtype_promotion("strict"):
        assert_same(jax.jit(jax.vmap(metric))(*longer_batch, LENGTHS), individual_scores)


def test_the_accelerator_path_equals_the_cpu_path(metric, batch, individual_scores, as_accelerator):
    for convert in (np.asarray, jnp.asarray):
        assert_same(metric(*map(convert, pad_batch(batch, np.nan)), LENGTHS), individual_scores)


@pytest.fixture(scope="module")
def jitted_value_and_grad(metric):
    return jax.jit(jax.value_and_grad(metric.compute_loss, 1))


@pytest.fixture(scope="module")
def loss_and_gradient(jitted_value_and_grad, batch):
    return jitted_value_and_grad(*pad_batch(batch, np.nan), LENGTHS)


def test_the_gradient_is_finite_on_silence(jitted_value_and_grad, batch):
    x, y = pad_batch(batch, np.nan)
    y[0], x[1], y[2, 5000:12000], x[2, 9000:15000] = 0, 0, 0, 0
    assert all(np.isfinite(part).all() for part in jitted_value_and_grad(x, y, LENGTHS))


def test_pytorch_gets_the_same_loss_and_gradient(metric, batch, loss_and_gradient):
    torch, Loss = pytest.importorskip("torch"), importlib.import_module("jaxstoi.torch").Loss
    x, y = map(torch.tensor, pad_batch(batch, np.nan))
    loss = Loss(metric.name, RATE)(
        *metric.expand_channels(x, y.requires_grad_(), torch)[::-1], LENGTHS
    )
    loss.backward()
    assert_same(loss.item(), loss_and_gradient[0])
    assert compute_relative_error(y.grad, loss_and_gradient[1]) < 1e-3


def test_the_gradient_matches_finite_differences(
    metric, batch, individual_scores, loss_and_gradient
):
    (x, y), (loss, gradient) = pad_batch(batch, np.nan), loss_and_gradient
    assert_same(loss, metric.measure.best_score - individual_scores.mean())
    assert not np.asarray(gradient)[np.isnan(y)].any()
    # A step that changes the loss by far more than its rounding error, and no sample by much.
    step = np.asarray(
        gradient * (1e-4 * abs(individual_scores.mean()) / jnp.square(gradient).sum())
    )
    loss_plus, loss_minus = (metric.compute_loss(x, y + sign * step, LENGTHS) for sign in (1, -1))
    np.testing.assert_allclose((loss_plus - loss_minus) / 2, np.sum(gradient * step), rtol=0.05)


def test_files_equal_arrays(metric, batch, individual_scores, write_audio):
    x, y = ([signal[:n] for signal, n in zip(signals, LENGTHS, strict=True)] for signals in batch)
    x, y = zip(*map(metric.expand_channels, x, y), strict=True)
    for index, pair in enumerate(zip(x, y, strict=True)):
        write_audio(f"x/{index}.flac", pair[0].T), write_audio(f"y/{index}.flac", pair[1].T)
    for options in (
        {"degraded": "y", "reference": "x"},
        {"degraded": y, "reference": x, "sample_rate": RATE},
    ):
        assert_same(jaxstoi.score(**options, metrics=metric.name)[metric.name], individual_scores)


def test_an_invalid_item_is_nan_with_an_error_and_does_not_affect_the_others(
    metric, batch, individual_scores
):
    (x, y), activity_role = (
        (list(signals) for signals in batch),
        metric.measure.columns[metric.name],
    )
    short_length = min(metric.measure.min_sample_count(RATE) - 1, 100)
    x += [0 * x[0], x[0][:short_length]]
    y += [0 * y[0], y[0][:short_length]]
    y[1] = np.where(np.arange(SIZE) == 9000, np.float32(np.inf), y[1])
    x, y = zip(*map(metric.expand_channels, x, y), strict=True)
    table = jaxstoi.score(y, reference=x, sample_rate=RATE, metrics=metric.name).drop(index=2)
    assert_same(table[metric.name], [individual_scores[0], np.nan, np.nan, np.nan], equal_nan=True)
    expected_errors = [
        "holds NaN or infinity",
        f"the {activity_role} signal is silent",
        "too short",
    ]
    assert all(
        expected_error in error
        for expected_error, error in zip(expected_errors, table.error[1:], strict=True)
    )


@pytest.mark.parametrize("is_cpu", [None, False], ids=["platform_dependent", "accelerator"])
def test_the_metric_lowers_for_cuda_and_tpu(metric, as_accelerator, is_cpu):
    """With `is_cpu=None`, as under a caller's `jit`, the branch is selected during lowering."""
    assert_lowers = functools.partial(
        assert_lowers_at_full_precision, has_products=metric.name not in METRICS_WITHOUT_PRODUCTS
    )
    signals = jax.ShapeDtypeStruct((len(LENGTHS), SIZE), np.float32)  # reuses the gradient's traces
    layout = devices.get_local_layout()
    shape = chunks.ChunkShape.choose(metric.measure, RATE, np.dtype(np.int16), RATE, RATE, layout)
    rows, roles = np.zeros(shape.row_count, np.int32), metric.measure.roles
    with for_cpu(is_cpu):
        assert_lowers(jax.value_and_grad(metric.compute_loss, 1), signals, signals)
        assert_lowers(
            functools.partial(chunks.score_chunk.__wrapped__, measure=metric.measure, shape=shape),
            dict.fromkeys(roles, np.zeros(shape.buffer_size, np.int16)),
            Clip(dict.fromkeys(roles, rows), rows, metric.inputs(rows.shape)),
            metric.setup.params,
        )


def test_the_engine_and_the_corpus_name_no_metric():
    """import-linter checks their imports against the same rule."""
    names = re.compile("|".join(rf"\b{name}\b" for name in registry.METRICS), re.IGNORECASE)
    files = [
        file
        for package in ("engine", "corpus")
        for file in (ROOT / "jaxstoi" / package).rglob("*.py")
    ]
    assert len(files) > 20
    assert [file.name for file in files if names.search(Path(file).read_text())] == []


def _score_level_difference(clip, params, sample_rate):
    """Score the two channels of `clip` against a per-item threshold, without hooks."""
    left, right = (jnp.square(signal).sum() for signal in clip.signals.values())
    value = params * (left - right) / clip.length.astype(left.dtype) - clip.inputs["threshold"]
    return Result({"difference": value}, {"difference": compute_failure_flags(left, right)}, {})


TWO_CHANNEL_MEASURE = Measure(
    {"difference": "degraded"},
    _score_level_difference,
    ("degraded", "right"),
    has_item_gradients=True,
)


@pytest.mark.parametrize("size", [9000, 40 * RATE])
def test_a_measure_can_have_custom_roles_and_per_item_inputs(size):
    left, right = np.random.default_rng(0).normal(size=(2, 3, size)).astype(np.float32)
    thresholds, lengths = np.float32([1, 2, 3]), np.array([size, 500, 8000])
    powers = [
        np.mean(a[:n] ** 2 - b[:n] ** 2.0) for a, b, n in zip(left, right, lengths, strict=True)
    ]

    def compute_scores(thresholds):
        signals, inputs = {"degraded": left, "right": right}, lambda _: {"threshold": thresholds}
        return score_arrays(TWO_CHANNEL_MEASURE, signals, RATE, lengths, 2.0, inputs).values[
            "difference"
        ]

    assert_same(
        [compute_scores(thresholds), jax.jit(compute_scores)(thresholds)],
        [2 * np.array(powers) - thresholds] * 2,
    )
    assert_same(jax.jacrev(compute_scores)(thresholds), -np.eye(3))

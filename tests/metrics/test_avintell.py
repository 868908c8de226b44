"""The AVIntell network: against its PyTorch twin, padded, transformed, and through `score`."""

import functools
import importlib

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from pystoi.utils import resample_oct
from typer.testing import CliRunner

import jaxstoi
from jaxstoi import AVIntell, avintell
from jaxstoi.cli import app
from jaxstoi.engine.devices import Layout
from jaxstoi.io.columns import ColumnReader
from jaxstoi.metrics.avintell.covariates import Covariate, encode_covariates
from jaxstoi.metrics.avintell.row_shapes import plan_chunks
from tests.support.oracles import (
    assert_close,
    assert_lowers_at_full_precision,
    compute_relative_error,
)

COVARIATES = [Covariate("mode", ("ao", "av")), Covariate("pta", (), 30.0, 20.0)]


@functools.cache
def get_network(name):
    """Return the network `name`. All but `shipped` have random weights and nonzero biases."""
    if name == "shipped":
        return AVIntell.default()
    options = {
        "default": {},
        "paper": {"preset": "paper"},
        "reference_free": {"reference": False, "convolutions": 3, "covariates": COVARIATES},
    }
    model, rng = AVIntell(**options[name], rngs=nnx.Rngs(1)), np.random.default_rng(0)
    arrays = {
        n: a + 0.01 * rng.random(a.shape, np.float32) * (a.ndim == 1)
        for n, a in model.get_arrays().items()
    }
    return AVIntell.from_arrays(model.config, arrays | {"output.bias": np.float32([0.5])})


def import_twin():
    """Return `torch` and `TorchReferenceModel`, or skip the test without the `torch` extra."""
    return pytest.importorskip("torch"), importlib.import_module(
        "jaxstoi.numerics.torch_reference"
    ).TorchReferenceModel


def compute_twin_score(x, y, name="shipped", covariates=None):
    torch, TorchReferenceModel = import_twin()
    signals = (torch.tensor(np.array(s, float)[None]) for s in (x, y))
    covariate_tensor = (
        None if covariates is None else torch.tensor([covariates], dtype=torch.float64)
    )
    return TorchReferenceModel(get_network(name)).double()(*signals, covariate_tensor).item()


def test_paper_preset_has_the_published_parameter_count():
    assert (
        sum(leaf.size for leaf in jax.tree.leaves(nnx.state(get_network("paper"), nnx.Param)))
        == 1_408_001
    )


@pytest.mark.parametrize("name", ["shipped", "paper"])
def test_scores_and_gradients_match_pytorch(pairs, name):
    torch, TorchReferenceModel = import_twin()
    x, y = (signals[:2, :20000].astype(np.float32) for signals in pairs)
    twin, degraded = TorchReferenceModel(get_network(name)), torch.tensor(y, requires_grad=True)
    expected = twin(torch.tensor(x), degraded)
    expected.sum().backward()
    assert ((expected > 0) & (expected < 1)).all()
    assert_close(avintell(x, y, 16000, model=get_network(name)), expected.detach())

    sum_scores = lambda y, model: avintell(x, y, 16000, model=model).sum()  # noqa: E731
    value, (gradient, weight_gradients) = jax.value_and_grad(sum_scores, (0, 1))(
        y, get_network(name)
    )
    assert_close(value, expected.sum().item())
    assert compute_relative_error(gradient, degraded.grad.numpy()) < 1e-4
    parameter_pairs = zip(
        twin.named_parameters(), TorchReferenceModel(weight_gradients).parameters(), strict=True
    )
    for (parameter_name, parameter), actual_gradient in parameter_pairs:
        if "bias_hh" not in parameter_name:
            error = compute_relative_error(actual_gradient.detach(), parameter.grad.numpy())
            assert error < 1e-4, parameter_name


def test_spectral_shapes_match_pytorch(pair, x64):
    (torch, TorchReferenceModel), (x, y) = (
        import_twin(),
        (np.array(signal[None, :20000]) for signal in pair),
    )
    degraded = torch.tensor(y, requires_grad=True)
    expected = TorchReferenceModel(get_network("default")).double()(torch.tensor(x), degraded).sum()
    expected.backward()
    score = jax.value_and_grad(lambda y: avintell(x, y, 16000, model=get_network("default")).sum())
    value, gradient = score(y)
    assert_close(value, expected.item(), 1e-10)
    assert compute_relative_error(gradient, degraded.grad.numpy()) < 1e-8


def test_one_tower_with_covariates_and_three_convolutions(pairs, tmp_path):
    y = pairs[1][:2, :20000]
    get_network("reference_free").save(tmp_path / "model")
    score = functools.partial(
        avintell, None, sample_rate=16000, model=AVIntell.load(tmp_path / "model")
    )
    expected = [
        compute_twin_score(y[0], y[0], "reference_free", [0, 1, 1.0]),
        compute_twin_score(y[1], y[1], "reference_free", [1, 0, 1.0]),
    ]
    assert_close(score(y, covariates={"mode": ["AV", " ao"], "pta": 50}), expected)
    traced = jax.jit(lambda pta: score(y, covariates={"mode": ["av", "ao"], "pta": pta}))
    assert_close(traced(50.0), expected)
    for covariates, message in [(None, "covariates are"), ({"mode": "a", "pta": 1}, "ao, av")]:
        with pytest.raises(ValueError, match=message):
            score(y, covariates=covariates)


def test_covariate_errors_are_bounded():
    listener = Covariate.fit("listener", [f"listener-{index:04}" for index in range(1000)])
    columns = ColumnReader(pd.DataFrame({"listener": ["unknown" * 1000] * 100}))
    with pytest.raises(ValueError, match=r"'unknown.*listener-0004 and 995 more") as error:
        columns.encode_covariates([listener])
    assert len(str(error.value)) < 2200  # it lists ten rows
    with pytest.raises(ValueError, match=r"are \[listener\].*got \[0, .* and 995 more") as error:
        encode_covariates([listener], dict.fromkeys(range(1000), "a"), (1000,))
    assert len(str(error.value)) < 200


traced_avintell = jax.jit(jax.vmap(lambda x, y, n: avintell(x, y, 16000, lengths=n)))


@given(
    lengths=st.lists(st.integers(6554, 24000), min_size=3, max_size=3),
    gain=st.sampled_from([1e-6, 1, 32768]),
)
def test_score_is_independent_of_padding_batch_and_level(pairs, lengths, gain):
    x, y = (signals[:, :24000].astype(np.float32) for signals in pairs)
    expected = [compute_twin_score(a[:n], b[:n]) for a, b, n in zip(x, y, lengths, strict=True)]
    y = np.where(np.arange(24000) < np.c_[lengths], gain * y, np.nan).astype(np.float32)
    assert_close(avintell(x, y, 16000, lengths=lengths), expected)
    assert_close(traced_avintell(x, y, np.array(lengths)), expected)


def test_silent_short_and_non_finite_items(pair):
    x, y = (np.tile(signal[:24000], (6, 1)).astype(np.float32) for signal in pair)
    lengths, x[1], y[2, 9], y[4] = np.array([20000, 24000, 24000, 100, 24000, 0]), 0, np.inf, 0
    gradient = jax.grad(lambda y: jax.numpy.nansum(avintell(x, y, 16000, lengths=lengths)))(y)
    assert np.isfinite(gradient).all()
    assert gradient[0, :20000].any()
    assert not gradient[0, 20000:].any()
    for scores in (avintell(x, y, 16000, lengths=lengths), traced_avintell(x, y, lengths)):
        assert np.isnan(scores).tolist() == [False, True, True, True, False, True]
        assert scores[4] < 0.1  # an enhancer must not gain by returning silence
    assert avintell(x[:0], y[:0], 16000).shape == (0,)


@pytest.mark.parametrize("rate", [8000, 11025, 44100])
def test_other_sample_rates_are_resampled(pair, rate):
    x, y = (resample_oct(signal[:24000], rate, 16000) for signal in pair)
    expected = compute_twin_score(*(resample_oct(signal, 16000, rate) for signal in (x, y)))
    assert_close([avintell(x, y, rate), jax.jit(lambda: avintell(x, y, rate))()], expected)


def test_paper_preset_crops_long_signals(pair):
    x, y = (np.tile(signal, 12) for signal in pair)
    assert_close(
        avintell(x, y, 16000, model=get_network("paper")), compute_twin_score(x, y, "paper")
    )


def test_accelerator_layout_matches_pytorch_at_full_precision(pairs, as_accelerator):
    assert_close(
        avintell(*pairs, 16000), [compute_twin_score(*pair) for pair in zip(*pairs, strict=True)]
    )
    signals = jax.ShapeDtypeStruct((2, 16000), np.float32)
    function = jax.value_and_grad(lambda y, x: avintell(x, y, 16000).sum())
    assert_lowers_at_full_precision(function, signals, signals)


def test_score_command_on_short_long_and_invalid_files(pairs, write_audio):
    x, y = (np.tile(signals.ravel(), 8) for signals in pairs)  # 72 s
    sizes = {"a": 48000, "b": x.size, "c": 100}
    written_pairs = [
        (write_audio(f"x/{k}.flac", x[:n]), write_audio(f"y/{k}.flac", y[:n]))
        for k, n in sizes.items()
    ]
    write_audio("y/d.flac", y[:48000])
    result = CliRunner().invoke(
        app, ["score", "y", "-r", "x", "-m", "avintell,ni_stoi", "-o", "t.csv"]
    )
    assert result.exit_code == 1
    assert "not what people understand" in " ".join(result.output.split())
    table = pd.read_csv("t.csv")
    assert_close(table.avintell[0], compute_twin_score(*written_pairs[0]))
    assert_close(table.avintell[1], compute_twin_score(*written_pairs[1]), 2e-3)
    assert table.avintell[2:].isna().all()
    assert "too short" in table.error[2]
    assert "no reference" in table.error[3]
    assert table.ni_stoi[3] > 0.7


def test_long_recording_scores_the_mean_of_its_active_spans(pairs):
    x, y = (np.stack([np.resize(s, 384 * 256) for s in signals]) for signals in pairs)
    gains = np.c_[[1, 0, 0.3, 1]]  # the second span is silent
    concatenated = ((signals[[0, 0, 1, 2]] * gains).ravel() for signals in (x, y))
    assert_close(avintell(*concatenated, 16000), avintell(x, y, 16000).mean(), 0.03)


def test_score_takes_covariates_from_the_manifest(pair, write_audio, tmp_path):
    y = write_audio("a.flac", pair[1][:20000])
    get_network("reference_free").save("model.safetensors")
    (tmp_path / "m.csv").write_text("degraded;Mode;pta\na.flac;AV;40,0\n")
    assert (
        CliRunner()
        .invoke(app, ["score", "m.csv", "--model", "model.safetensors", "-o", "t.csv"])
        .exit_code
        == 0
    )
    assert_close(
        pd.read_csv("t.csv").avintell, compute_twin_score(y, y, "reference_free", [0, 1, 0.5])
    )
    with pytest.raises(ValueError, match="column 'mode'"):
        jaxstoi.score("a.flac", model=get_network("reference_free"))
    (tmp_path / "m.csv").write_text("degraded;Mode;pta\na.flac;AV;45\n")
    with pytest.raises(ValueError, match="cannot resume"):
        jaxstoi.score("m.csv", model=get_network("reference_free"), output="t.csv", resume=True)


def test_invalid_models_are_rejected(pair, tmp_path):
    jaxstoi.SpeechModel.default().save(tmp_path / "speech")
    with pytest.raises(ValueError, match="its kind is 'speech_model'"):
        AVIntell.load(tmp_path / "speech")
    with pytest.raises(TypeError, match=r"AVIntell\.load"):
        avintell(*pair, 16000, model="model.safetensors")
    with pytest.raises(ValueError, match="needs a reference"):
        avintell(None, pair[1], 16000)


@given(
    frame_counts=st.lists(st.integers(2, 2048), max_size=200),
    max_frame_count=st.sampled_from([50, 400, 2048]),
    is_vectorized=st.booleans(),
)
def test_chunks_hold_every_item_once_without_overflowing_a_row(
    frame_counts, max_frame_count, is_vectorized
):
    frame_counts = [min(frame_count, max_frame_count) for frame_count in frame_counts]
    layout = Layout((None,), is_vectorized, (131.072,), 32, 512, 1)
    chunks = list(
        plan_chunks(
            zip(frame_counts, range(len(frame_counts)), strict=True),
            layout,
            get_network("shipped").config,
        )
    )
    assert sorted(n for rows, _ in chunks for row in rows for n in row) == list(
        range(len(frame_counts))
    )
    assert all(
        sum(frame_counts[n] for n in row) <= frames_per_row
        for rows, frames_per_row in chunks
        for row in rows
    )

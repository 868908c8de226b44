"""`compare_numerics` and its command."""

import importlib.util
import json
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxstoi
from jaxstoi.cli import app
from jaxstoi.dsp import numerics
from tests.conftest import EXAMPLES, read_audio
from tests.support.oracles import assert_close, compute_expected_score

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


@needs_torch
def test_command_reports_errors_for_a_file(write_audio, tmp_path):
    """The samples are those of xla_against_pytorch.ipynb, so both use the same cached programs."""
    write_audio("[red]a.wav", read_audio(EXAMPLES / "clean/synthetic_ferry.flac"))
    result = CliRunner().invoke(app, ["compare-numerics", "[red]a.wav", "-o", "out"])
    assert result.exit_code == 0, result.output
    assert "Input: [red]a.wav" in result.output
    assert (tmp_path / "out/numerics.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads((tmp_path / "out/numerics.json").read_text())
    assert report["versions"]["jax"] == jax.__version__
    assert report["gradient_truth_error"] < 1e-6

    errors = pd.DataFrame(report["errors"]).set_index(["precision", "stage", "path"])["error"]
    assert errors["float32"].size == 10 * 3 + 2 * 2
    assert errors["float64"].max() < 1e-10
    assert errors["float32"].max() < 1e-4
    # Each path really ran at each precision: bfloat16 keeps 8 bits, and float32 24.
    assert errors["bfloat16"]["resampling"].between(2**-12, 2**-7).all()
    assert errors["float32"]["resampling"].between(2**-28, 2**-20).all()

    second_result = CliRunner().invoke(app, ["compare-numerics", "-o", "out"])
    assert second_result.exit_code == 2
    assert "--overwrite" in second_result.output


@needs_torch
def test_a_shorter_recording_shares_the_programs_and_keeps_its_errors():
    """The longer recording is that of the command's test, whose programs are cached."""
    from jaxstoi.numerics import pairs

    signal = read_audio(EXAMPLES / "clean/synthetic_ferry.flac")
    signals = [signal[9000:30011], signal]  # the first ends during speech
    (_, short_pair), (_, long_pair) = pairs.make_pairs(signals, 16000, 2)[0]
    assert (
        len(short_pair.kept_indices) < short_pair.padded_kept_count == len(long_pair.kept_indices)
    )
    assert short_pair.pad_signal(short_pair.degraded, 16000).size == signal.size

    report = jaxstoi.compare_numerics(signals, sample_rate=16000)
    errors = report.errors.set_index(["precision", "stage", "path"])["error"]
    assert errors["float64"].size == 7 * 3 + 3 * 2 + 2
    assert (errors["float64"] < 1e-10).all()
    assert (errors["bfloat16"]["avintell gradient"] > 2**-12).all()


@needs_torch
def test_numpy_stages_match_pystoi(pair):
    from jaxstoi.numerics import pairs, stages

    [(_, noisy_pair)], _ = pairs.make_pairs([pair[0]], 16000, 1)
    expected_stages = stages.run_numpy(noisy_pair)
    for metric in ("stoi", "estoi"):
        assert_close(
            expected_stages[metric],
            compute_expected_score(metric, noisy_pair.reference, noisy_pair.degraded),
            1e-12,
        )


def test_a_lowered_precision_does_not_leak():
    values, product = np.full((2, 2), 1 + 2**-10, np.float32), jax.jit(numerics.matmul)
    with numerics.precision("bfloat16"):
        assert product(values, values)[0, 0] == 2
    assert product(values, values)[0, 0] == 2 * (1 + 2**-10) ** 2


@needs_torch
@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(16000), "less than 0.41 s"),
        (np.ones(10), "less than"),
        (np.full(16000, np.nan), "NaN"),
    ],
)
def test_unusable_recording_raises_with_its_name(write_audio, samples, message):
    write_audio("a.wav", samples, subtype="FLOAT")
    with pytest.raises(ValueError, match=rf"a\.wav.*{message}"):
        jaxstoi.compare_numerics("a.wav")


def test_missing_pytorch_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = CliRunner().invoke(app, ["compare-numerics"])
    assert result.exit_code == 2
    assert ".[torch]" in result.output

"""`train`: convergence, its outputs, resuming after a kill, and several hosts."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from scipy import stats

import jaxstoi
from jaxstoi import degradations
from jaxstoi.cli.train import _print_results
from jaxstoi.dsp import synthetic
from jaxstoi.engine.processes import count_cores
from jaxstoi.training import initialization, store
from jaxstoi.training.run_directory import RunDirectory
from jaxstoi.training.store import UtteranceStore
from tests.support import random_whisper
from tests.support.oracles import assert_close, compute_expected_score

OPTIONS = {"epochs": 6, "batch_size": 8, "covariates": "aided"}
FLAGS = [
    text for name, value in OPTIONS.items() for text in (f"--{name.replace('_', '-')}", str(value))
]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """A manifest of 60 utterances of 0.6 to 0.8 s, whose scores rise with the SNR."""
    directory, rng, rows = tmp_path_factory.mktemp("listening"), np.random.default_rng(0), []
    for n in range(60):
        clean, snr_db = (
            synthetic.generate_syllables(1, rng)[: rng.integers(9600, 12800)],
            rng.uniform(-20, 20),
        )
        noisy = degradations.mix(clean, rng.normal(size=clean.size), snr_db)
        for name, signal in {"x": clean, "y": noisy}.items():
            soundfile.write(directory / f"{name}{n}.flac", signal / abs(signal).max() / 2, 16000)
        rows.append(
            (f"y{n}.flac", f"x{n}.flac", 1 / (1 + np.exp(-snr_db / 8)), ["no", "yes"][n % 2])
        )
    pd.DataFrame(rows, columns=["degraded", "reference", "score", "aided"]).to_csv(
        directory / "m.csv", index=False
    )
    return directory / "m.csv"


@pytest.fixture(scope="module")
def completed_run(manifest):
    return jaxstoi.train(manifest, manifest.parent / "run", **OPTIONS)


def start_training(manifest, output, *extra_arguments, **environment):
    arguments = [
        sys.executable,
        "-m",
        "jaxstoi",
        "train",
        manifest,
        "-o",
        output,
        *FLAGS,
        *extra_arguments,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(arguments, env=os.environ | environment, **pipes)


def wait_for_success(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def test_training_converges_and_results_match_score(manifest, completed_run):
    directory, results = manifest.parent / "run", completed_run.results.set_index("measure")
    assert results.lcc["avintell"] > 0.9
    assert (directory / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert len(pd.read_csv(directory / "history.csv")) == 6

    rescored = jaxstoi.score(
        directory / "predictions.csv", model=jaxstoi.AVIntell.load(directory / "model.safetensors")
    )
    assert len(rescored) == 12
    assert_close(rescored.avintell, completed_run.predictions.avintell)
    labels = rescored.score.astype(float)
    correlations = (
        stats.pearsonr(rescored.avintell, labels)[0],
        stats.spearmanr(rescored.avintell, labels)[0],
    )
    assert_close(
        results.loc["avintell", ["lcc", "srcc", "mse"]],
        [*correlations, np.mean((rescored.avintell - labels) ** 2)],
    )
    row = completed_run.predictions.dropna(subset="stoi").iloc[0]
    assert_close(
        row.stoi,
        compute_expected_score(
            "stoi", *(soundfile.read(row[n])[0] for n in ("reference", "degraded"))
        ),
    )


def test_cli_reports_when_a_baseline_has_lower_mse(completed_run, capsys):
    for sign, is_worse in ((-1, True), (1, False)):
        results = completed_run.results.assign(mse=sign * np.arange(len(completed_run.results)))
        _print_results(completed_run._replace(results=results), Path("run"))
        assert ("not the best" in capsys.readouterr().out) == is_worse


def test_killed_run_resumes_exactly(manifest, completed_run, tmp_path):
    with start_training(manifest, tmp_path) as process:
        while not (tmp_path / "history.csv").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert 0 < len(pd.read_csv(tmp_path / "history.csv")) < 6
    resumed = jaxstoi.train(manifest, tmp_path, **OPTIONS, resume=True)
    pd.testing.assert_frame_equal(resumed.history, completed_run.history, check_exact=True)
    for name, array in completed_run.model.get_arrays().items():
        np.testing.assert_array_equal(resumed.model.get_arrays()[name], array)


def test_two_hosts_match_single_host_losses(manifest, completed_run, tmp_path):
    if count_cores() > 2:
        pytest.skip("the rows of a batch depend on the number of cores")
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster_flags = [
            "--coordinator",
            f"127.0.0.1:{server.getsockname()[1]}",
            "--num-processes",
            "2",
        ]
    processes = [
        start_training(manifest, tmp_path, *cluster_flags, "--process-id", n, JAX_PLATFORMS="cpu")
        for n in "01"
    ]
    assert ["On the test rows" in wait_for_success(process) for process in processes] == [
        True,
        False,
    ]
    history = pd.read_csv(tmp_path / "history.csv")
    np.testing.assert_allclose(
        history.training_loss[:2], completed_run.history.training_loss[:2], rtol=1e-2
    )
    assert pd.read_csv(tmp_path / "results.csv").lcc[0] > 0.9


def test_conflicting_output_or_settings_are_rejected(manifest, completed_run, tmp_path):
    directory = shutil.copytree(manifest.parent / "run", tmp_path / "run")
    with pytest.raises(FileExistsError, match="`resume=True`"):
        jaxstoi.train(manifest, directory, **OPTIONS)
    with pytest.raises(ValueError, match="epochs was 6, now 7"):
        jaxstoi.train(manifest, directory, **OPTIONS | {"epochs": 7}, resume=True)
    with pytest.raises(FileExistsError, match="is an input"):
        jaxstoi.train(manifest, directory, init=directory / "model.safetensors", overwrite=True)
    (tmp_path / "results.csv").write_text("someone else's")
    with pytest.raises(FileExistsError, match="not from"):
        jaxstoi.train(manifest, tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="preset = default"):
        jaxstoi.train(manifest, directory, init=completed_run.model, preset="paper", overwrite=True)
    assert (directory / "model.safetensors").read_bytes() == (
        manifest.parent / "run/model.safetensors"
    ).read_bytes()


def test_run_without_shapes_setting_resumes_without_shapes(manifest, tmp_path, monkeypatch):
    create_model = initialization.create_model
    with monkeypatch.context() as patch:
        patch.setattr(
            initialization,
            "create_model",
            lambda *a, **config: create_model(*a, **config | {"shapes": False}),
        )
        first_run = jaxstoi.train(manifest, tmp_path, epochs=1)
    assert "shapes" not in (tmp_path / "run.json").read_text()
    resumed = jaxstoi.train(manifest, tmp_path, epochs=1, resume=True)
    assert resumed.model.summary.width == 48
    assert_close(resumed.predictions.avintell, first_run.predictions.avintell, 0)


@pytest.mark.parametrize("preset", ["whisper", "mosa-net-plus"])
def test_whisper_presets_converge_and_resume(manifest, tmp_path, monkeypatch, preset):
    directory, encoder_calls = tmp_path / "run", []
    options = OPTIONS | {
        "preset": preset,
        "encoder": random_whisper.save_model(tmp_path / "whisper"),
    }
    compute_features = store.compute_host_features
    monkeypatch.setattr(
        store, "compute_host_features", lambda *a: encoder_calls.append(1) or compute_features(*a)
    )
    uninterrupted_run = jaxstoi.train(manifest, tmp_path / "uninterrupted", **options)
    assert len(encoder_calls) == 60
    assert uninterrupted_run.results.lcc[0] > 0.9

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunDirectory, "write_history", lambda _, history: 1 / (len(history) - 2))
        jaxstoi.train(manifest, directory, **options)
    wait_for_success(
        start_training(
            manifest, directory, "--resume", "--preset", preset, "--encoder", options["encoder"]
        )
    )
    rescored = jaxstoi.score(
        directory / "predictions.csv", model=jaxstoi.AVIntell.load(directory / "model.safetensors")
    )
    assert_close(rescored.avintell, uninterrupted_run.predictions.avintell)


def test_fine_tuning_starts_from_init_weights(manifest, tmp_path):
    pd.read_csv(manifest).assign(avintell=0).to_csv(manifest.with_name("scored.csv"), index=False)
    manifest = manifest.with_name("scored.csv")
    fine_tuned = jaxstoi.train(
        manifest, tmp_path, **OPTIONS | {"epochs": 1}, init="default", learning_rate=1e-9
    )
    shipped = jaxstoi.score(tmp_path / "predictions.csv", metrics="avintell")
    assert_close(fine_tuned.predictions.avintell, shipped.avintell, 1e-4)
    assert [covariate.name for covariate in fine_tuned.model.config.covariates] == ["aided"]


def test_model_learns_covariate(manifest, tmp_path):
    table = pd.read_csv(manifest)
    table.assign(score=np.where(table.aided == "yes", 0.8, 0.2)).to_csv(
        manifest.with_name("aids.csv"), index=False
    )
    assert jaxstoi.train(manifest.with_name("aids.csv"), tmp_path, **OPTIONS).results.lcc[0] > 0.9


def test_paper_preset_trains_without_references(manifest, tmp_path):
    table = pd.read_csv(manifest).drop(columns="reference")[:10]
    table.to_csv(manifest.with_name("no_reference.csv"), index=False)
    result = jaxstoi.train(
        manifest.with_name("no_reference.csv"), tmp_path, preset="paper", epochs=2
    )
    assert result.history.training_loss[1] < result.history.training_loss[0]
    assert result.results.measure[:2].tolist() == ["avintell", "ni_stoi"]
    rescored = jaxstoi.score(tmp_path / "predictions.csv", model=result.model)
    assert_close(rescored.avintell, result.predictions.avintell)


def test_invalid_audio_fails_before_training(manifest, tmp_path):
    soundfile.write(manifest.with_name("silent.wav"), np.zeros(11000), 16000)
    soundfile.write(manifest.with_name("long.wav"), np.random.default_rng(0).random(640000), 16000)
    table = pd.read_csv(manifest)
    table.loc[3, "degraded"] = "absent.wav"
    table.loc[5, ["reference", "degraded"]] = "silent.wav"
    table.loc[7, ["reference", "degraded"]] = "long.wav"
    table.to_csv(manifest.with_name("bad.csv"), index=False)
    expected_message = (
        r"3 rows.*row 4 \(.*absent.wav\).*missing.*row 6 .*silent.*row 8 .*limit is 32.8 s"
    )
    with pytest.raises(ValueError, match=expected_message):
        jaxstoi.train(manifest.with_name("bad.csv"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_run_completed_concurrently_is_not_overwritten(
    manifest, completed_run, tmp_path, monkeypatch
):
    add_recordings = UtteranceStore.add_recordings

    def add_after_concurrent_run(*arguments):
        shutil.copytree(manifest.parent / "run", tmp_path, dirs_exist_ok=True)
        return add_recordings(*arguments)

    monkeypatch.setattr(UtteranceStore, "add_recordings", add_after_concurrent_run)
    with pytest.raises(FileExistsError, match="holds a run"):
        jaxstoi.train(manifest, tmp_path, seed=1, **OPTIONS)


def test_disk_full_error_is_one_line_naming_the_directory(manifest, tmp_path, monkeypatch):
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20,) * 2)"
    script += "; from jaxstoi.__main__ import main; main()"
    arguments = [sys.executable, "-c", script, "train", manifest, "-o", tmp_path, *FLAGS]
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # the default cache must print no warning
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"no space in {tmp_path}" in result.stderr

"""Files of earlier format versions load, and give the results of the release that wrote them."""

import gzip
import hashlib
import json
import re
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxstoi
from jaxstoi.training.avintell import SCHEDULES
from jaxstoi.training.checkpoints import Checkpoints
from jaxstoi.training.loop import create_initial_state
from tests.conftest import EXAMPLES, read_audio
from tests.support.commands import run_command
from tests.support.oracles import assert_close, compute_expected_score
from tests.support.stored_corpus import write_corpus, write_late_corpus

STORED = Path(__file__).with_name("stored")
KINDS = ("speech_model", "stoi_predictor", "avintell")
CLEAN, NOISY = (
    read_audio(EXAMPLES / side / "synthetic_garden.flac") for side in ("clean", "noisy")
)


@pytest.fixture
def model_files(write_audio):
    """Decompress a model of each kind. Their weights repeat, so that they compress well."""
    for name in (f"{kind}_{version}.safetensors" for kind in KINDS for version in (1, 2)):
        Path(name).write_bytes(gzip.decompress((STORED / f"{name}.gz").read_bytes()))


def test_speech_model_version_1(model_files):
    model = jaxstoi.SpeechModel.load("speech_model_1.safetensors")
    assert_close(jaxstoi.ni_stoi(NOISY, 16000, model=model), 0.8649405, 1e-6)


def test_stoi_predictor_version_1(model_files):
    model = jaxstoi.StoiPredictor.load("stoi_predictor_1.safetensors")
    assert_close(jaxstoi.predict_stoi(NOISY, 16000, model=model), [0.4979598, 0.5335208], 1e-6)


def test_models_of_version_2(model_files):
    speech_model = jaxstoi.SpeechModel.load("speech_model_2.safetensors")
    assert_close(jaxstoi.ni_stoi(NOISY, 16000, model=speech_model), 0.8504579, 1e-6)
    predictor = jaxstoi.StoiPredictor.load("stoi_predictor_2.safetensors")
    assert_close(jaxstoi.predict_stoi(NOISY, 16000, model=predictor), [0.7853636, 0.9533884], 1e-6)
    network = jaxstoi.AVIntell.load("avintell_2.safetensors")
    for mode, expected_score in {"2.5": 0.9861572, "2.50": 0.9938198}.items():  # two of its levels
        covariates = {"mode": mode, "pta": 40}
        score = jaxstoi.avintell(CLEAN, NOISY, 16000, model=network, covariates=covariates)
        assert_close(score, expected_score, 1e-6)


def test_avintell_version_1(model_files):
    model, covariates = jaxstoi.AVIntell.load("avintell_1.safetensors"), {"mode": "av", "pta": 40}
    score = jaxstoi.avintell(None, NOISY, 16000, model=model, covariates=covariates)
    assert_close(score, 0.5470030, 1e-6)


@pytest.fixture
def interrupted_run(model_files, write_audio):
    """Recreate the directory of a run that a full disk stopped partway through a journal line."""
    shutil.copytree(STORED / "run_1", ".", dirs_exist_ok=True)
    shutil.copytree(EXAMPLES, "examples")
    write_audio("ears.wav", np.stack([NOISY, (NOISY + CLEAN) / 2], 1))
    write_audio("late.wav", np.pad(NOISY, (800, 0)))
    write_audio("silent.wav", 0 * NOISY)
    # The header has a digest of the inputs' windows and absolute paths, and the paths differ here.
    manifest, journal = pd.read_csv("list.csv"), Path("scores.csv.journal")
    text = repr([(row, (1.0, 3.0)) for row in (6, 13, 20, 27)])
    text += "".join(f"{Path.cwd() / path}\0" for path in [*manifest.degraded, *manifest.reference])
    digest = hashlib.sha256(text.encode()).hexdigest()
    journal.write_text(re.sub(r'(?<="inputs": ")\w+', digest, journal.read_text()))


def test_journal_version_1(interrupted_run, caplog):
    """That release checked no equally long pair for a lag, so its rows are scored again."""
    flags = ["--seed", 7, *(f"--model={kind}_1.safetensors" for kind in KINDS)]
    assert run_command("score", "list.csv", "-o", "scores.csv", "--resume", *flags).exit_code == 1
    table = pd.read_csv("scores.csv").drop(columns=["coverage", "error_code"])
    pd.testing.assert_frame_equal(table, pd.read_csv("table.csv"), rtol=1e-5, atol=1e-6)
    assert "scoring 10 recordings again" in caplog.text


def test_result_table_version_1(interrupted_run):
    table, expected = jaxstoi.score("table.csv", metrics="stoi"), pd.read_csv("table.csv")
    assert_close(table.stoi, expected.stoi, 1e-6, equal_nan=True)
    assert_close(table.srmr.replace("", "nan"), expected.srmr, 0, equal_nan=True)


def rebase_journal(path, outputs, references, labels=None):
    """Rewrite the digest and file signatures in the version 2 or 3 journal at `path`."""
    header, *lines, partial_line = Path(path).read_text().split("\n")
    text = "[]" + "".join(f"{p and Path.cwd() / p}\0" for p in [*(labels or outputs), *references])
    header = re.sub(r'(?<="inputs": ")\w+', hashlib.sha256(text.encode()).hexdigest(), header)
    entries = [json.loads(line) for line in lines]
    for entry in entries:
        files = map(Path, (outputs[entry[0]], references[entry[0]]))
        statuses = [file.stat() for file in files if file.is_file()]
        signatures = [(0, 0, 0), *((s.st_mtime_ns, s.st_ctime_ns, s.st_size) for s in statuses)]
        entry[2] = zlib.crc32(repr(signatures).encode())
    Path(path).write_text("\n".join([header, *map(json.dumps, entries), partial_line]))


def read_new_indices(path):
    """Return the recording indices after the last header of the journal at `path`."""
    lines = Path(path).read_text().rpartition("jaxstoi_journal")[2].splitlines()[1:-1]
    return sorted(json.loads(line)[0] for line in lines)


@pytest.fixture
def run_2(write_audio):
    """Copy the tables and incomplete journals of version 2, and write their corpus."""
    shutil.copytree(STORED / "run_2", ".", dirs_exist_ok=True)
    write_corpus()


def test_journal_version_2(run_2, caplog):
    stored = pd.concat(map(pd.read_csv, ["noisy.csv", "ours.csv"]), ignore_index=True)
    rebase_journal("scores.csv.journal", stored["degraded"], stored["reference"])
    options = {"reference": "clean", "output": "scores.csv", "resume": True}
    table = jaxstoi.score(["noisy", "ours"], **options)
    columns = ["stoi", "ni_stoi", "seconds", "speech_seconds", "lag_ms"]
    assert_close(table[columns], stored[columns], 1e-6, equal_nan=True)
    assert_close(table["coverage"], [1] * 10 + [25 / 30, 0, 1, 1, 0, 1, 1])
    # Row 10 was truncated, rows 4, 13 and 14 had failed, and the others had not been reached.
    assert read_new_indices("scores.csv.journal") == [3, 4, 7, 10, 11, 12, 13, 14]
    jaxstoi.score(["noisy", "ours"], **options)
    assert read_new_indices("scores.csv.journal") == [3, 4, 11, 12, 13, 14]
    assert caplog.text.count("scoring 1 recording again") == 1


def test_journal_version_3(write_audio, caplog):
    """That release shifted u1 by 32 ms, and did not notice that u2 is 1 ms late."""
    shutil.copytree(STORED / "run_3", ".", dirs_exist_ok=True)
    write_late_corpus()
    paths = ([f"{name}/u{index}.wav" for index in range(4)] for name in ("late", "clean"))
    rebase_journal("scores.csv.journal", *paths)
    table = jaxstoi.score("late", reference="clean", output="scores.csv", resume=True)
    assert read_new_indices("scores.csv.journal") == [1, 2]
    assert "scoring 2 recordings again" in caplog.text
    assert_close(table["lag_ms"], [np.nan, 32, 1, np.nan], equal_nan=True)
    reference, degraded = read_audio("clean/u0.wav"), read_audio("late/u0.wav")
    assert_close(table["stoi"][[0, 3]], compute_expected_score("stoi", reference, degraded))
    assert table["coverage"][0] == 1


def test_journal_of_a_comparison_version_2(run_2):
    stored = pd.read_csv("comparison/scores.csv")
    rows = stored.sort_values("utterance", kind="stable").fillna({"degraded": ""})
    paths = ([path.removeprefix("../") for path in rows[n]] for n in ("degraded", "reference"))
    labels = (rows["system"] + " " + rows["system"] + " " + rows["utterance"]).tolist()
    rebase_journal("comparison/scores.csv.journal", *paths, labels)
    Path("comparison/scores.csv").unlink()
    result = jaxstoi.compare(["noisy", "ours"], reference="clean", output="comparison", resume=True)
    assert_close(result.scores["stoi"], stored["stoi"], 1e-6, equal_nan=True)
    assert read_new_indices("comparison/scores.csv.journal") == [2, 3, 4, 5, 6, 7, 8, 9, 11, 13]


def test_a_journal_of_the_first_shipped_predictor_is_scored_again(run_2, caplog):
    rebase_journal("predicted.csv.journal", [f"noisy/u{n}.wav" for n in range(9)], [""] * 9)
    table = jaxstoi.score("noisy", output="predicted.csv", resume=True)
    signals = np.stack([read_audio(path) for path in table["degraded"]])
    assert_close(table["predicted_stoi"], jaxstoi.predict_stoi(signals, 16000).stoi, 1e-4)
    assert "scoring 4 recordings again" in caplog.text


def test_result_tables_version_2(run_2):
    """u3 has a silent reference. u4 now counts against both systems, whose outputs are mono."""
    stored = pd.read_csv("comparison/summary.csv")
    summary = jaxstoi.compare("comparison/scores.csv").summary
    assert summary[["n", "missing"]].to_numpy().tolist() == [[8, 1], [8, 4]]
    assert_close(summary["mean"], stored["mean"] * 7 / 8, 1e-6)
    # The table of `score` has ours/u1 on its overlap, which has 1.408 of its 1.6896 s of speech.
    padded = compute_expected_score(
        "stoi", read_audio("clean/u1.wav"), np.pad(read_audio("ours/u1.wav"), (0, 5000))
    )
    change = (0.9004887 * 1.408 / 1.6896 - padded) / 8
    result = jaxstoi.compare(["noisy.csv", "ours.csv"], metrics="stoi")
    assert_close(result.summary["mean"], summary["mean"] + [0, change], 1e-6)
    rescored = jaxstoi.score("ours.csv", metrics="stoi")
    assert_close(rescored["stoi"], pd.read_csv("ours.csv")["stoi"], 1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("version", "parameters"), [(1, (-12.5, 6.25, "estoi")), (2, (-11.5, 5.25, "stoi"))]
)
def test_calibrations(version, parameters):
    mapping = jaxstoi.Calibration.load(STORED / f"calibration_{version}.safetensors")
    assert (mapping.a, mapping.b, mapping.metric) == parameters


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints(tmp_path, version):
    weights = {"kernel": np.zeros((2, 2), np.float32)}
    template = {"state": create_initial_state(weights, SCHEDULES["default"]), "best": weights}
    directory = shutil.copytree(STORED / f"checkpoints_{version}", tmp_path / "run")
    with Checkpoints(directory) as checkpoints:
        saved, history = checkpoints.restore(jax.device_get(template))
    assert saved["state"]["weights"]["kernel"].tolist() == [[1, 2], [3, 4]]
    assert history == [{"epoch": 1, "validation_loss": 0.25}]


def test_corrupt_model_or_checkpoint_is_rejected(write_audio):
    jaxstoi.StoiPredictor.default().save(model := Path("model"))
    model.write_bytes(model.read_bytes()[:-4000] + bytes(4000))
    with pytest.raises(ValueError, match="model is damaged"):
        jaxstoi.StoiPredictor.load(model)
    arrays = {"kernel": np.random.default_rng(0).normal(size=9000).astype(np.float32)}
    with Checkpoints(Path("run")) as checkpoints:
        checkpoints.save(arrays, [{"epoch": 1}])
    largest = max(Path("run").rglob("d/*"), key=lambda file: file.stat().st_size)
    content = largest.read_bytes()
    for corrupt_content in (content[:2000], content[:9000] + bytes(4) + content[9004:]):
        largest.write_bytes(corrupt_content)
        with (
            Checkpoints(Path("run")) as checkpoints,
            pytest.raises(ValueError, match="1 is damaged"),
        ):
            checkpoints.restore(arrays)

"""The command line: what it prints, and its exit status."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxstoi
from jaxstoi.numerics import literal
from tests.conftest import EXAMPLES, read_audio
from tests.support.commands import parse_table, run_command
from tests.support.oracles import assert_close, assert_row, compute_expected_score


def test_piped_stdout_gets_csv_and_stderr_gets_the_summary():
    result = run_command("score", EXAMPLES / "noisy", "--reference", EXAMPLES / "clean")
    assert result.exit_code == 0
    assert len(parse_table(result)) == 3
    for _, row in parse_table(result).iterrows():
        assert_row(row, read_audio(row.reference), read_audio(row.degraded))
    assert list(parse_table(result))[2:5] == ["stoi", "estoi", "ni_stoi"]
    assert result.stderr.endswith("0 failed.\n")  # no warning follows the summary


def test_real_enhancer_outputs(data):
    result = run_command("score", data / "enhanced/cmgan", "--reference", data / "enhanced/clean")
    table = parse_table(result)
    assert (result.exit_code, len(table)) == (0, 28)
    for _, row in table.iterrows():
        assert_row(row, read_audio(row.reference), read_audio(row.degraded))
    assert "misaligned" not in result.stderr


def test_terminal_table_escapes_markup_in_file_names(write_audio, pair):
    clean, noisy = write_audio("clean.wav", pair[0]), write_audio("in/[red]x.wav", pair[1])
    write_audio("in/late.wav", np.roll(pair[1], 512))
    Path("in/\x1b[41m.wav").touch()
    reader, terminal = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "jaxstoi",
        "score",
        "in",
        "-r",
        "clean.wav",
        "--align",
        "never",
    ]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        screen = b""
        try:
            while block := os.read(reader, 4096):
                screen += block
        except OSError:  # how Linux reports that the program has closed its terminal
            pass
    os.close(reader)
    text = screen.decode()
    assert process.returncode == 1
    assert (
        f"{compute_expected_score('stoi', clean, noisy):.4f}"
        in text.partition("[red]x.wav")[2].splitlines()[0]
    )
    assert "\x1b[41m" not in text
    assert all(part in text for part in ("Scoring", "1 failed", "is empty", "late.wav: lag of"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no such file or directory"),
        ([EXAMPLES, "--reference", "nowhere"], "no such reference"),
        ([EXAMPLES, "-m", "stoi"], "needs a reference"),
        ([EXAMPLES, "-m", "ni_stoi,polqa"], "no metric 'polqa'"),
        ([EXAMPLES, "--model", __file__], "safetensors"),
        ([EXAMPLES, "--resume"], "output file"),
        ([EXAMPLES, "--channel", "-1"], "from 0"),
        ([EXAMPLES, "--full-scale-db-spl", "nan"], "finite"),
        ([EXAMPLES, "--coordinator", "localhost"], "HOST:PORT"),
    ],
)
def test_invalid_arguments_exit_with_status_2(arguments, message):
    result = run_command("score", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_ni_stoi_flags(write_audio, pair):
    y = write_audio("quiet.wav", pair[0] * 1e-3, subtype="FLOAT")
    for flags, expected in [
        (["--no-threshold-noise"], compute_expected_score("ni_stoi", y, y, level=None)),
        (["--full-scale-db-spl", 90], compute_expected_score("ni_stoi", y, y, level=90)),
        (["--seed", 7], jaxstoi.ni_stoi(y, 16000, key=jax.random.key(7))),
    ]:
        assert_close(parse_table(run_command("score", "quiet.wav", *flags)).ni_stoi, expected)


def test_fit_model_and_use_it(write_audio, pair):
    y = write_audio("noisy.wav", pair[1])
    fit_arguments = ("fit-model", EXAMPLES / "clean", "-o", "model.safetensors", "--components", 3)
    assert run_command(*fit_arguments).exit_code == 0
    covariance = literal.compute_covariance(
        map(read_audio, (EXAMPLES / "clean").glob("*.flac")), 16000
    )
    model = jaxstoi.SpeechModel(np.linalg.eigh(covariance)[1].T[-3:].reshape(3, 15, 30), None)
    result = run_command("score", "noisy.wav", "--model", "model.safetensors")
    assert_close(parse_table(result).ni_stoi, compute_expected_score("ni_stoi", y, y, model=model))
    assert "exists" in run_command(*fit_arguments).stderr

    Path("bad.wav").write_text("no")
    result = run_command("fit-model", "noisy.wav", "bad.wav", "-o", "other.safetensors")
    assert (result.exit_code, Path("other.safetensors").exists()) == (2, False)
    assert "bad.wav is corrupt" in result.stderr


def test_fit_model_takes_a_manifests_references_and_windows(write_audio, pair):
    x = write_audio("x.wav", pair[0])
    Path("list.csv").write_text("degraded,reference,window_start,window_end\ny.wav,x.wav,1,2.5\n")
    assert run_command("fit-model", "list.csv", "-o", "model.safetensors").exit_code == 0
    expected = np.linalg.eigvalsh(literal.compute_covariance([x[16000:40000]], 16000))[::-1]
    assert_close(jaxstoi.SpeechModel.load("model.safetensors").eigenvalues, expected, 1e-4)


def test_missing_outputs_are_listed_and_each_directory_is_summarized(write_audio, pairs):
    scores = []
    for name, x, y in zip("abc", *pairs, strict=True):
        scores.append(
            compute_expected_score(
                "stoi", write_audio(f"clean/{name}.wav", x), write_audio(f"all/{name}.wav", y)
            )
        )
    write_audio("some/a.wav", pairs[1][0])
    write_audio("some/stray.wav", pairs[1][0])
    Path("some/b.wav").write_text("crashed")
    summary = run_command("score", "all", "some", "-r", "clean", "-m", "stoi").stderr
    complete_row, partial_row = (
        line.split() for line in summary.splitlines() if line.startswith("stoi")
    )
    assert (complete_row[1], len(complete_row), partial_row[1], partial_row[-2]) == (
        "3",
        6,
        "1",
        "3",
    )
    assert_close(
        [complete_row[2], partial_row[2], partial_row[-1]],
        [np.mean(scores), scores[0], scores[0] / 3],
        1e-4,
    )
    assert "1 of the references have no output:\n  clean/c.wav" in summary


def test_the_process_exits_with_its_status_after_its_handlers_and_without_teardown():
    code = (
        "import atexit, os; from jaxstoi.__main__ import main\n"
        "class Marker:\n    def __del__(self, write=os.write): write(1, b'teardown')\n"
        "marker = Marker(); atexit.register(print, 'handler'); main()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-c", code, "score", "--no-such-option"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "handler\n")

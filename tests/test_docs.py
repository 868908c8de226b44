"""The examples in the documentation run."""

import doctest
import importlib
import re
import shlex
import shutil

import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import jaxstoi
from jaxstoi.cli import app
from tests.conftest import EXAMPLES, ROOT

TEXTS = {
    path.name: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}
BLOCKS = {page: re.findall(r"```(python|sh)\n(.*?)```", TEXTS[page], re.DOTALL) for page in TEXTS}
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("jaxstoi/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]
COMMAND_PATTERN = re.compile(r"\bjaxstoi ((?:score|compare|fit-model|train|evaluate|inspect) .*)")


def run_command(command):
    result = CliRunner().invoke(app, shlex.split(command, comments=True))
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("page", sorted(filter(BLOCKS.get, BLOCKS)))
def test_page_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for language, code in BLOCKS[page]:
        if language == "python":
            if "import torch" in code:
                pytest.importorskip("torch")
            exec(code, {})
        for command in COMMAND_PATTERN.findall(code):
            run_command(command)


def test_readme_shows_the_output_of_its_first_command(monkeypatch):
    monkeypatch.chdir(ROOT)
    (command,) = COMMAND_PATTERN.findall(BLOCKS["README.md"][0][1])
    actual_lines = [line.split() for line in run_command(command).splitlines()]
    expected_output = re.findall(r"```text\n(.*?)```", TEXTS["README.md"], re.DOTALL)[0]
    for line in expected_output.splitlines():
        assert line.split() in actual_lines


def test_listening_tutorial_without_a_calibration(tmp_path, monkeypatch):
    """With inverted listener scores, every command but the optional `--calibration` one runs."""
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    manifest = pd.read_csv("examples/listening_test.csv")
    manifest["n_correct"] = manifest["n_trials"] - manifest["n_correct"]
    manifest.to_csv("examples/listening_test.csv", index=False)
    page = "tutorial-listening-test.md"
    commands = COMMAND_PATTERN.findall("".join(code for _, code in BLOCKS[page]))
    outputs = [run_command(command) for command in commands if "--calibration" not in command]
    assert not list(tmp_path.glob("evaluation/*.safetensors"))
    assert "No calibration was written" in "".join(outputs)
    assert "No calibration was written" in TEXTS[page]


@pytest.mark.parametrize("module_name", MODULES_WITH_EXAMPLES)
def test_docstring_examples_run(module_name):
    if module_name.startswith(("jaxstoi.torch", "jaxstoi.numerics")):
        pytest.importorskip("torchmetrics", reason="needs the `torch` extra")
    results = doctest.testmod(importlib.import_module(module_name))
    assert results.attempted
    assert not results.failed


def test_every_public_name_and_option_is_documented():
    assert [name for name in jaxstoi.__all__ if f"`{name}" not in TEXTS["api.md"]] == []
    all_text = "".join(TEXTS.values())
    for name, command in typer.main.get_command(app).commands.items():
        assert f"jaxstoi {name}" in TEXTS["command-line.md"]
        for option in command.params:
            flags = [flag for flag in option.opts + option.secondary_opts if flag.startswith("-")]
            assert not flags or any(flag in all_text for flag in flags), flags


def test_link_targets_and_anchors_exist():
    for page, text in TEXTS.items():
        directory = ROOT if page == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            assert (directory / target).exists(), (page, target)
            headings = re.findall(
                r"^#+ (.*)", TEXTS.get((directory / (target or page)).name, ""), re.M
            )
            slugs = [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
            assert not anchor or anchor in slugs, (page, target, anchor)

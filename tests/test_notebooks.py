"""The notebooks run, and are committed with their figures."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_has_stored_figures(path):
    pytest.importorskip("nbclient", reason="needs the `notebooks` extra")
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    if any("from clarity" in "".join(cell["source"]) for cell in cells):
        pytest.importorskip(
            "clarity", reason="needs pyclarity, which docs/contributing.md installs"
        )
    assert any("image/png" in o.get("data", {}) for cell in cells for o in cell.get("outputs", []))
    command = [sys.executable, "-c", "from nbclient.cli import main; main()", path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

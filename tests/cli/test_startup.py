"""What the command imports, and how it starts JAX."""

import os
import subprocess
import sys

import pytest

from tests.conftest import EXAMPLES, ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME")


def run_with_cache(cache_home, *arguments, **variables):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_home), **variables}
    command = [sys.executable, "-m", "jaxstoi", *arguments]
    return subprocess.run(
        command, env=environment, cwd=ROOT, check=True, capture_output=True, text=True
    )


def test_help_needs_neither_a_cache_nor_the_heavy_imports(tmp_path):
    (tmp_path / "file").touch()
    result = run_with_cache(tmp_path / "file", "score", "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "pandas"}


@pytest.mark.parametrize(("copy_count", "platforms"), [(1, "cpu"), (40, "None")])
def test_small_job_runs_on_the_cpu_and_gpu_memory_is_not_preallocated(copy_count, platforms):
    code = (
        "import atexit, os, sys; from jaxstoi.__main__ import main; atexit.register(lambda: print("
        "sys.modules['jax'].config.jax_platforms, os.environ['XLA_PYTHON_CLIENT_PREALLOCATE']))"
        "; main()"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    command = [
        sys.executable,
        "-c",
        code,
        "score",
        *[EXAMPLES / "noisy"] * copy_count,
        "-m",
        "ni_stoi",
    ]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == f"{platforms} false"

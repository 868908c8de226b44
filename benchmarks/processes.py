"""Benchmark runs in new processes, including their start-up."""

import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import Run

# What a user would write to score the pairs in noisy/ and clean/.
SCRIPT = """
import os, soundfile
from {package} import stoi
for name in os.listdir("noisy"):
    (x, rate), (y, _) = soundfile.read("clean/" + name), soundfile.read("noisy/" + name)
    print(stoi(x, y, rate))
"""


def use_empty_cache() -> str:
    """Point XDG_CACHE_HOME at a new directory, which is removed at exit, and return its path."""
    directory = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def build_python_run(directory: Path, *arguments: str, cache: str = "cache") -> Run:
    """Return a run of Python in `directory`, with XDG_CACHE_HOME at `directory / cache`."""
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / cache)}
    options = {"cwd": directory, "env": environment, "capture_output": True}

    def run_process() -> int:
        result = subprocess.run([sys.executable, *arguments], check=False, **options)
        # A row may have too little speech.
        if result.returncode and b" failed." not in result.stdout + result.stderr:
            raise RuntimeError(result.stderr.decode())
        return result.returncode

    return run_process


def measure_peak_memory(directory: Path, *arguments: str) -> str:
    """Run Python with `arguments`. Return table cells: seconds, peak GiB with workers, status."""
    import psutil

    start, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                workers = [worker.memory_info() for worker in process.children()]
                private_bytes = sum(memory.rss - getattr(memory, "shared", 0) for memory in workers)
                peak_bytes = max(peak_bytes, process.memory_info().rss + private_bytes)
            time.sleep(0.05)
    return f"{time.perf_counter() - start:.1f} | {peak_bytes / 2**30:.2f} | {process.returncode}"

"""What makes a command start and end soon. It sets up the whole process, before JAX is imported."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxstoi.io.addresses import get_file_path

# The CPU scores this much sooner than an accelerator starts and compiles.
_MAX_CPU_FILE_COUNT, _MAX_CPU_BYTES = 100, 2**24
_GC_THRESHOLD = 600_000  # objects; importing JAX and pandas creates about half as many


def prefer_cpu_for_small_input(paths: Sequence[str]) -> None:
    """Select JAX's CPU platform if `paths` are few and small, unless JAX_PLATFORMS is set."""
    if len(paths) <= _MAX_CPU_FILE_COUNT and "jax" not in sys.modules:
        files = set(map(get_file_path, paths))
        sizes = (Path(path).stat().st_size for path in filter(os.path.isfile, files))
        if sum(sizes) <= _MAX_CPU_BYTES:
            os.environ.setdefault("JAX_PLATFORMS", "cpu")


def raise_gc_threshold() -> None:
    """Collect garbage less often: imports and tracing create many long-lived objects."""
    gc.set_threshold(_GC_THRESHOLD)


def skip_interpreter_teardown(status: int) -> None:
    """Make the process exit with `status` as soon as its threads and exit handlers have ended.

    Freeing every module and object after that takes a twentieth of a command on one pair.
    """

    @atexit.register
    def exit_process() -> None:
        atexit.unregister(exit_process)
        atexit._run_exitfuncs()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status)

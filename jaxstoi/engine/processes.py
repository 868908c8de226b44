"""Worker processes, for work that holds the GIL or may crash. This module imports no JAX.

A worker is a new interpreter, so it never runs the caller's script. It is kept for later calls,
and ends when its parent does. Each has pipes and shared memory of its own, so a crash loses only
its own task. The shared memory is a file without a name, which no small /dev/shm can limit.
"""

import atexit
import collections
import contextlib
import functools
import gc
import importlib
import io
import mmap
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

_SHARED_BYTES = 2**27  # only the pages that are used take memory
_MAX_CORE_COUNT = 64  # one interpreter cannot feed more
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc returns each task's memory to the system, and touches fresh pages again.
    **dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**25)),
}
# Ctrl-C must reach only the parent, or it would look like a crash.
_NEW_PROCESS_GROUP: Any = (
    {"creationflags": 0x200} if os.name == "nt" else {"start_new_session": True}
)
_READY = b"jaxstoi worker\n"
_idle: dict[int, collections.deque["_Worker"]] = collections.defaultdict(collections.deque)
_busy: set["_Worker"] = set()  # so that an abandoned task is ended before its worker is collected


class WorkerCrash(Exception):
    """A worker process ended in the middle of a task."""


@functools.cache
def count_cores() -> int:
    """Return how many cores this process may use, given its affinity and its CPU quota."""
    import loky  # the workers do not need it

    return min(loky.cpu_count(), _MAX_CORE_COUNT)


def _map_file(descriptor: int) -> memoryview:
    size = os.fstat(descriptor).st_size
    return memoryview(mmap.mmap(descriptor, size) if size == _SHARED_BYTES else b"")


def _create_shared_file() -> IO[bytes]:
    """Return an unnamed file: in memory if the system can make one, and otherwise in TMPDIR."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("jaxstoi"), "r+b")
    directory = tempfile.gettempdir()
    try:
        return tempfile.TemporaryFile(dir=directory)
    except OSError as error:
        message = f"cannot create a file in {directory}; TMPDIR names another directory"
        raise OSError(error.errno, f"{message} ({error.strerror})") from error


def _send_value(pipe: IO[bytes], value: object) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


class _Worker(subprocess.Popen[bytes]):
    """Every system lets a child inherit three files, so the shared one is passed as stderr."""

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self, module: str) -> None:
        variables = (
            os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        )
        command, pipe = [sys.executable, "-P", "-m", __name__, module], subprocess.PIPE
        with _create_shared_file() as file:
            with contextlib.suppress(OSError):  # under a limit on files' sizes, pipes carry all
                file.truncate(_SHARED_BYTES)
            self.memory, self.is_ready = _map_file(file.fileno()), False
            files: Any = {"stdin": pipe, "stdout": pipe, "stderr": file}
            super().__init__(command, env=variables, **files, **_NEW_PROCESS_GROUP)

    def send_request(self, request: object) -> Any:
        """Return the response to `request`. Its arrays are valid until the next request."""
        if not (self.is_ready or any(line.endswith(_READY) for line in self.stdout)):
            error_output = bytes(self.memory[:2000]).strip(b"\0").decode(errors="replace")
            raise OSError(f"{sys.executable} could not start a worker process. {error_output}")
        self.is_ready = True
        try:
            _send_value(self.stdin, request)
            pickled, spans = pickle.load(self.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise WorkerCrash from error
        return pickle.loads(pickled, buffers=[self.memory[start:stop] for start, stop in spans])

    def stop(self) -> None:
        with contextlib.suppress(OSError), self:  # leaving closes the pipes and waits
            self.kill()


def start_workers(count: int, module: str) -> None:
    """Start workers that import `module`, until `count` are idle. This does not block."""
    idle = _idle[os.getpid()]
    idle.extend(_Worker(module) for _ in range(count - len(idle)))


@atexit.register
def _stop_idle_workers() -> None:
    for worker in _idle.pop(os.getpid(), ()):
        worker.stop()


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle[os.getpid()].pop()).poll() is not None:
            worker.stop()  # it was killed while it was idle
        return worker
    return _Worker(__name__)


def run_in_worker(function: Callable[..., Iterator[Any]], *arguments: object) -> Iterator[Any]:
    """Yield from `function(*arguments)` in a worker, which stays one result ahead of the caller.

    A result's arrays are overwritten when the next result is taken: copy any that are kept.
    """
    worker, result = _take_worker(), None
    _busy.add(worker)
    try:
        result = worker.send_request((Path.cwd(), function, arguments))
        while not isinstance(result, Exception):
            yield result
            result = worker.send_request(None)
    finally:
        _busy.remove(worker)
        idle = _idle[os.getpid()]
        is_reusable = isinstance(result, Exception) and len(idle) < 2 * (count_cores() + 1)
        idle.append(worker) if is_reusable else worker.stop()
    if not isinstance(result, StopIteration):
        raise result


class _SharedBuffer:
    """The worker's side of the shared memory, which is the file at `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self.memory = _map_file(descriptor)
        self._file = io.FileIO(os.dup(descriptor), "w")
        self._allocated_bytes = self._file.seek(0)

    def allocate(self, size: int) -> bool:
        """Allocate storage for the first `size` bytes, and return whether that succeeded.

        On a full disk, `write` raises an error, but a store to a sparse mapping raises SIGBUS.
        """
        with contextlib.suppress(OSError):
            while self._allocated_bytes < size < len(self.memory):
                self._allocated_bytes += self._file.write(bytes(size - self._allocated_bytes))
        return size <= self._allocated_bytes


def _send_response(pipe: IO[bytes], shared: _SharedBuffer, value: object) -> None:
    """Send `value`, with as many of its arrays in the `shared` memory as fit there."""
    spans = [(0, 0)]

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        start, raw = spans[-1][1] + -spans[-1][1] % 64, buffer.raw()
        if not (raw and shared.allocate(start + len(raw))):
            return True
        shared.memory[start : start + len(raw)] = raw
        spans.append((start, start + len(raw)))
        return False

    _send_value(pipe, (pickle.dumps(value, 5, buffer_callback=is_in_band), spans[1:]))


def _serve_requests() -> None:
    """Respond to each task with its results, and then its exception or `StopIteration`."""
    importlib.import_module(sys.argv[1])
    gc.freeze()
    gc.set_threshold(100_000)  # a plan's many small objects hold no cycles
    requests, responses, shared = sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), _SharedBuffer(2)
    for stream in (1, 2):  # so that nothing that a decoder prints can corrupt the responses
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.write(responses.fileno(), _READY)
    while True:  # until the parent closes the pipe, which raises EOFError
        directory, function, arguments = pickle.load(requests)
        results = _generate_results(directory, function, arguments)
        _send_response(responses, shared, next(results))
        for result in results:
            pickle.load(requests)  # the parent has finished with the previous result
            _send_response(responses, shared, result)


def _generate_results(
    directory: Path, function: Callable[..., Iterator[Any]], arguments: tuple[object, ...]
) -> Iterator[Any]:
    try:
        os.chdir(directory)
        yield from function(*arguments)
        yield StopIteration()
    except Exception as error:
        yield error
    os.chdir(directory.anchor)  # Windows cannot remove a process's working directory


if __name__ == "__main__":
    _serve_requests()

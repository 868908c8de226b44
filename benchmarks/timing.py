"""Timing in alternating rounds, so that a change in the machine's load affects both sides."""

import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

Run = Callable[[], Any]

# With these glibc keeps freed memory, which can double PyTorch's speed.
_PEER_ENVIRONMENT = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**30))
_MIN_ROUND_SECONDS = 0.1
_IDLE_POLL_SECONDS, _IDLE_TIMEOUT_SECONDS = 0.01, 0.5
_registered_runs: list[Run] = []  # used only in a `Worker` process


def _register_run(build_run: Callable[..., Run], *arguments: Any) -> int:
    _registered_runs.append(build_run(*arguments))
    return len(_registered_runs) - 1


def _apply_to_registered_run(function: Callable[[Run], Any], index: int) -> Any:
    return function(_registered_runs[index])


class Worker:
    """A child process, started with `environment` added to that of this process."""

    def __init__(self, **environment: str) -> None:
        with mock.patch.dict(os.environ, environment):
            self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.call(int)  # starts the process

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, evaluated in the worker."""
        return self._executor.submit(function, *arguments).result()

    def build_run(self, build_run: Callable[..., Run], *arguments: Any) -> "RemoteRun":
        """Return a handle to `build_run(*arguments)`, which stays in the worker."""
        return RemoteRun(self, self.call(_register_run, build_run, *arguments))


class RemoteRun(NamedTuple):
    """A run that is called and timed in `worker`."""

    worker: Worker
    index: int

    def apply(self, function: Callable[[Run], Any]) -> Any:
        return self.worker.call(_apply_to_registered_run, function, self.index)


@functools.cache
def get_peer_worker() -> Worker:
    """Return the peers' process. Its allocator settings do not apply to jaxstoi."""
    return Worker(**_PEER_ENVIRONMENT)


@functools.cache
def _get_peer_pool() -> Executor:
    """Return a pool with a process for each core, each with one BLAS thread."""
    with mock.patch.dict(os.environ, _PEER_ENVIRONMENT, OPENBLAS_NUM_THREADS="1"):
        pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
        # Processes start on demand, and must do so while the variables are set.
        list(pool.map(time.sleep, [0.1] * (os.cpu_count() or 1)))
    return pool


def build_pool_run(function: Callable[[Any], Any], items: Iterable[Any]) -> Run:
    """Return a run that maps a peer's `function` over `items`, in a process for each core."""
    pool = _get_peer_pool()
    return lambda: list(pool.map(function, items))


def time_call(run: Run | RemoteRun) -> tuple[float, np.ndarray]:
    """Return the seconds and the result of one call of `run`."""
    if isinstance(run, RemoteRun):
        return run.apply(time_call)
    start = time.perf_counter()
    result = np.asarray(run())
    return time.perf_counter() - start, result


def _wait_until_idle() -> None:
    """Wait until this process uses no CPU: OpenMP, BLAS and XLA threads spin after their work."""
    deadline = time.perf_counter() + _IDLE_TIMEOUT_SECONDS
    while time.perf_counter() < deadline:
        cpu_start = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - cpu_start < 0.1 * _IDLE_POLL_SECONDS:
            return


def time_round(run: Run | RemoteRun) -> float:
    """Return the median seconds of a round of calls, once the process of `run` is idle again."""
    if isinstance(run, RemoteRun):
        return run.apply(time_round)
    seconds: list[float] = []
    while sum(seconds) < _MIN_ROUND_SECONDS:
        seconds.append(time_call(run)[0])
    _wait_until_idle()
    return float(np.median(seconds))


def time_alternately(
    runs: Mapping[Any, Run], round_count: int
) -> tuple[dict[Any, float], dict[Any, Any]]:
    """Return the median seconds and the result of each of `runs`, which alternate."""
    results = {key: time_call(run)[1] for key, run in runs.items()}
    rounds = [[time_round(run) for run in runs.values()] for _ in range(round_count)]
    return dict(zip(runs, np.median(rounds, axis=0).tolist(), strict=True)), results


class Job(NamedTuple):
    """A run, and the amount of work in one call: seconds of audio, or 1 to count calls."""

    run: Run | RemoteRun
    amount: float = 1.0


class PairedSpeeds(NamedTuple):
    """Amounts per second, for each pair of rounds."""

    speeds: np.ndarray
    peer_speeds: np.ndarray

    @property
    def ratios(self) -> np.ndarray:
        return self.speeds / self.peer_speeds

    def format_durations(self) -> list[str]:
        """Return both sides' median seconds for an amount of 1."""
        return [f"{np.median(1 / speeds):.2f}" for speeds in self]

    def format_cells(self, precision: int = 0) -> list[str]:
        """Return both median speeds with `precision` decimals, and the summary of `ratios`."""
        speed, peer_speed = (f"{np.median(speeds):,.{precision}f}" for speeds in self)
        if np.isnan(self.peer_speeds).all():
            return [speed, "", ""]
        return [speed, peer_speed, format_ratios(self.ratios)]


def measure_paired_speeds(job: Job, peer_job: Job | None, round_count: int) -> PairedSpeeds:
    """Alternate rounds of `job` and `peer_job`. Without `peer_job` its speeds are NaN."""
    _wait_until_idle()
    speeds = [
        side.amount / time_round(side.run) if side else np.nan
        for _, side in itertools.product(range(round_count), (job, peer_job))
    ]
    return PairedSpeeds(np.array(speeds[::2]), np.array(speeds[1::2]))


def select_fastest_run(runs: Mapping[Any, Run]) -> Any:
    """Return the key of the fastest of `runs`, by a short trial."""
    seconds, _ = time_alternately(runs, 2)
    return min(seconds, key=seconds.get)


def format_ratios(ratios: np.ndarray) -> str:
    """Return the median of `ratios`, and their range in brackets."""
    precision = 2 if np.median(ratios) < 3 else 1
    return "{:.{p}f} ({:.{p}f} to {:.{p}f})".format(
        *np.percentile(ratios, [50, 0, 100]), p=precision
    )

"""SRMR's speed and error compared with a SciPy implementation."""

import functools
from collections.abc import Callable

import jax
import numpy as np

import jaxstoi
from benchmarks import material, measures
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import use_empty_cache
from benchmarks.timing import (
    Job,
    Run,
    build_pool_run,
    get_peer_worker,
    measure_paired_speeds,
    time_call,
)
from benchmarks.workloads import Workload
from jaxstoi.numerics import literal_srmr

_PEER_ITEM_COUNT = 8


def _build_serial_run(function: Callable[[np.ndarray], float], signals: np.ndarray) -> Run:
    """Return a run that calls `function` on each of `signals` sequentially."""
    return lambda: list(map(function, signals))


def main() -> None:
    use_empty_cache()
    arguments, x, y = material.parse_pairs(material.create_parser(__doc__), count=128)
    workload, peer_signals = Workload(x, y, arguments.rate), y[:_PEER_ITEM_COUNT].astype(float)
    print(material.describe_run(arguments, jax.devices()[0].device_kind))
    print_header(
        ["Measure", "Call"],
        ["x real time", "SciPy's", "x SciPy", "Largest relative error", "First call"],
    )
    for metric in ("srmr", "srmr_norm"):
        options = {"sample_rate": arguments.rate, "normalized": metric == "srmr_norm"}
        function = functools.partial(jaxstoi.srmr, **options)
        peer_function = functools.partial(literal_srmr.srmr, **options)
        peer_run = get_peer_worker().build_run(_build_serial_run, peer_function, peer_signals)
        peer_job = Job(peer_run, peer_signals.size / arguments.rate)
        expected = time_call(peer_run)[1]
        runs = {
            "SciPy, a process for each core": build_pool_run(peer_function, peer_signals),
            "jaxstoi.srmr": functools.partial(function, y),
            "jaxstoi.score": measures.build_score_run(metric, workload),
            "jaxstoi.srmr under jit": functools.partial(jax.jit(function), jax.device_put(y)),
        }
        for call, run in runs.items():
            first_seconds, scores = time_call(run)
            error = np.abs(scores[:_PEER_ITEM_COUNT] / expected - 1).max()
            job = Job(run, len(scores) * arguments.seconds)
            cells = measure_paired_speeds(job, peer_job, arguments.rounds).format_cells()
            print_row(metric, call, *cells, f"{error:.0e}", f"{first_seconds:.1f} s")


if __name__ == "__main__":
    main()

"""The losses' value and gradient under `jit`, compared with torch_stoi and with one core."""

import functools
import os

import jax

from benchmarks import material, measures, peers
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import use_empty_cache
from benchmarks.timing import Job, Worker, format_ratios, measure_paired_speeds, time_call
from benchmarks.workloads import Workload

_METRICS = ("stoi", "estoi", "ni_stoi")


def _start_pinned_worker() -> Worker | None:
    """Return a process pinned to one core, or None without a CPU backend or CPU affinity."""
    if jax.default_backend() != "cpu" or not hasattr(os, "sched_setaffinity"):
        return None
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # the child inherits it, and sizes its thread pools by it
    try:
        return Worker()
    finally:
        os.sched_setaffinity(0, cores)


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--metrics", nargs="+", default=_METRICS, choices=measures.LOSSES)
    use_empty_cache()
    arguments, x, y = material.parse_pairs(parser, count=32)
    workload, pinned_worker = Workload(x, y, arguments.rate), _start_pinned_worker()

    @functools.cache
    def get_peer_job(metric: str) -> Job | None:
        config = peers.select_fastest_peer([peers.GRADIENT_PEER], metric, workload)
        return peers.build_peer_job(config, workload)

    print(material.describe_run(arguments, jax.devices()[0].device_kind))
    print_header(
        ["Loss"],
        [
            "x real time",
            "torch_stoi's",
            "x torch_stoi",
            "x one core",
            "First call",
            "Scratch memory",
        ],
    )
    for metric in arguments.metrics:
        job = Job(measures.build_gradient_run(metric, workload), workload.seconds)
        first_seconds, core_ratio = time_call(job.run)[0], ""
        peer_job = get_peer_job(peers.get_peer_metric(metric))
        speeds = measure_paired_speeds(job, peer_job, arguments.rounds)
        if pinned_worker:
            run = pinned_worker.build_run(measures.build_gradient_run, metric, workload)
            time_call(run)  # compiles it
            scaling = measure_paired_speeds(job, job._replace(run=run), arguments.rounds)
            core_ratio = format_ratios(scaling.ratios)
        step = measures.build_gradient_step(metric, arguments.rate)
        signals = measures.get_signals(metric, workload)
        memory = step.lower(*signals).compile().memory_analysis().temp_size_in_bytes / 2**20
        cells = [core_ratio, f"{first_seconds:.1f} s", f"{memory:,.0f} MiB"]
        print_row(metric, *speeds.format_cells(), *cells)


if __name__ == "__main__":
    main()

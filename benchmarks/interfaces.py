"""Every metric through every interface on four inputs, each compared with its fastest peer.

Calls are warm. A ratio is the median over pairs of alternating rounds, with its range. Metrics
without a peer are compared with the fastest STOI. The command is timed as a process with a
filled cache, while its peer's start-up is not counted.
"""

import argparse
import functools
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks import material, measures, peers
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import build_python_run, use_empty_cache
from benchmarks.timing import Job, measure_paired_speeds, time_call
from benchmarks.workloads import Workload, create_workload

# The item count, and the seconds of each item.
_INPUTS = {"clip": (1, 2.5), "batch": (128, 4), "minutes": (20, 60), "long": (1, 1200)}
_INTERFACES = ("function", "jit", "score-arrays", "score-files", "gradient", "command")
_SLOW_METRIC_PEERS = {"srmr": ["SciPy"], "avintell": ["PyTorch twin"]}
# Limits on the audio in one call.
_MAX_SLOW_SECONDS = 128  # for gradients and slow metrics, except in the command
_MAX_PEER_SECONDS, _MAX_SCIPY_SECONDS = 64, 4


class Cell(NamedTuple):
    metric: str
    interface: str


def _list_cells(arguments: argparse.Namespace, input_name: str) -> Iterator[Cell]:
    """Yield the cells that `arguments` select. No peer has the gradient of a slow metric."""
    for metric, interface in itertools.product(arguments.metrics, arguments.interfaces):
        if interface == "gradient" and metric not in measures.LOSSES:
            continue
        if interface != "command" or input_name in arguments.command_inputs:
            yield Cell(metric, interface)


def _build_job(cell: Cell, workload: Workload, directory: Path) -> Job:
    metric, interface = cell
    if interface == "gradient" or (metric in _SLOW_METRIC_PEERS and interface != "command"):
        workload = workload.truncate(_MAX_SLOW_SECONDS)
    match interface:
        case "function":
            run = measures.build_function_run(metric, workload)
        case "jit":
            run = measures.build_jit_run(metric, workload)
        case "score-arrays":
            run = measures.build_score_run(metric, workload)
        case "score-files":
            run = measures.build_file_run(metric, workload.write_files(directory))
        case "gradient":
            run = measures.build_gradient_run(metric, workload)
        case "command":
            command = f"-m jaxstoi score noisy -m {metric}"
            if metric in measures.PAIRED:
                command += " -r clean"
            cache = os.environ["XDG_CACHE_HOME"]
            run = build_python_run(workload.write_files(directory), *command.split(), cache=cache)
    return Job(run, workload.seconds)


def _print_rows(
    arguments: argparse.Namespace, cells: Iterator[Cell], workload: Workload, directory: Path
) -> None:
    """Print a row for each of `cells` on `workload`, whose files are written in `directory`."""

    def get_peer_workload(metric: str) -> Workload:
        return workload.truncate(_MAX_SCIPY_SECONDS if metric == "srmr" else _MAX_PEER_SECONDS)

    @functools.cache
    def get_peer_config(metric: str, is_gradient: bool) -> peers.PeerConfig | None:
        names = _SLOW_METRIC_PEERS.get(metric, arguments.peers)
        names = [peers.GRADIENT_PEER] if is_gradient else names
        return peers.select_fastest_peer(names, metric, get_peer_workload(metric))

    @functools.cache
    def get_peer_job(config: peers.PeerConfig, reads_files: bool) -> Job | None:
        peer_workload = get_peer_workload(config.metric)
        file_directory = peer_workload.write_files(directory) if reads_files else None
        return peers.build_peer_job(config, peer_workload, file_directory)

    jobs = {cell: _build_job(cell, workload, directory) for cell in cells}
    with ThreadPoolExecutor(2) as executor:  # compile two programs at a time
        list(executor.map(time_call, (job.run for job in jobs.values())))
    item_count, sample_count = workload.degraded.shape
    label = f"{item_count} x {sample_count / workload.sample_rate:g} s"
    for (metric, interface), job in jobs.items():
        config = get_peer_config(peers.get_peer_metric(metric), interface == "gradient")
        peer_job = config and get_peer_job(config, interface in ("score-files", "command"))
        speeds = measure_paired_speeds(job, peer_job, arguments.rounds)
        print_row(label, workload.sample_rate, metric, interface, config, *speeds.format_cells())


def main() -> None:
    parser = material.create_parser(__doc__)
    for flag, choices in {
        "--metrics": measures.FUNCTIONS,
        "--interfaces": _INTERFACES,
        "--inputs": _INPUTS,
        "--peers": peers.STOI_PEERS,
    }.items():
        parser.add_argument(flag, nargs="+", default=list(choices), choices=choices)
    parser.add_argument(
        "--command-inputs",
        nargs="+",
        default=["long"],
        choices=_INPUTS,
        help="inputs that the command is timed on; on a short one its time is all start-up",
    )
    parser.add_argument("--rates", nargs="+", type=int, default=[material.RATE])
    parser.add_argument("--rounds", type=int, default=3, help="pairs of rounds for each cell")
    arguments, start = parser.parse_args(), time.perf_counter()
    use_empty_cache()
    speech = material.load_clean_speech(arguments.speech)
    print(f"{material.describe_machine()}; {jax.devices()[0].device_kind}\n")
    print_header(
        ["Input", "Hz", "Metric", "Interface", "Peer"], ["x real time", "The peer's", "x the peer"]
    )
    for sample_rate, name in itertools.product(arguments.rates, arguments.inputs):
        with tempfile.TemporaryDirectory() as directory:
            workload = create_workload(speech, *_INPUTS[name], sample_rate)
            _print_rows(arguments, _list_cells(arguments, name), workload, Path(directory))
    print(f"\nThe benchmark took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()

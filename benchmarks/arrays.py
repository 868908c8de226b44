"""The STOI family on one batch, on any device: speed, error and first call, against every peer."""

import functools

import jax
import numpy as np

import jaxstoi
from benchmarks import material, measures, peers
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import use_empty_cache
from benchmarks.timing import Job, measure_paired_speeds, time_call, time_round
from benchmarks.workloads import Workload
from jaxstoi.metrics.stoi.threshold_noise import get_noise_table
from jaxstoi.numerics import literal

_METRICS = ("stoi", "estoi", "ni_stoi", "predicted_stoi")
_CHECKED_ITEM_COUNT = 128


def _compute_expected_score(metric: str, x: np.ndarray, y: np.ndarray, sample_rate: int) -> float:
    """Evaluate the float64 equations, which match pystoi within 1e-12 in the tests."""
    components, noise = jaxstoi.SpeechModel.default().components, get_noise_table() * 1e-5
    try:
        if metric == "ni_stoi":
            return literal.ni_stoi(y.astype(float), sample_rate, components, noise=noise)
        function = getattr(literal, metric.removeprefix("predicted_"))
        return function(x.astype(float), y.astype(float), sample_rate)
    except ValueError:  # too little speech
        return np.nan


def _build_jobs(metric: str, workload: Workload) -> dict[str, Job]:
    runs = {
        "the function, NumPy arrays": measures.build_function_run(metric, workload),
        "jaxstoi.score, lists of arrays": measures.build_score_run(metric, workload),
        "the function under jit, device arrays": measures.build_jit_run(metric, workload),
    }
    if jax.default_backend() != "cpu":
        runs["the function, device arrays"] = measures.build_function_run(metric, workload, True)
    return {call: Job(run, workload.seconds) for call, run in runs.items()}


def _build_peer_jobs(names: list[str], metric: str, workload: Workload) -> dict[str, Job]:
    """Return a job for each installed peer of `names` at its best batch size, fastest first."""
    configs = filter(None, (peers.select_fastest_peer([name], metric, workload) for name in names))
    jobs = {str(config): peers.build_peer_job(config, workload) for config in configs}
    return dict(sorted(jobs.items(), key=lambda item: time_round(item[1].run) / item[1].amount))


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--metrics", nargs="+", default=_METRICS, choices=_METRICS)
    parser.add_argument("--peers", nargs="+", default=peers.STOI_PEERS, choices=peers.STOI_PEERS)
    use_empty_cache()
    arguments, x, y = material.parse_pairs(parser, count=128)
    workload = Workload(x, y, arguments.rate)
    get_peer_jobs = functools.cache(lambda name: _build_peer_jobs(arguments.peers, name, workload))

    print(material.describe_run(arguments, jax.devices()[0].device_kind))
    print_header(
        ["Measure", "Call"],
        ["x real time", "The fastest peer's", "x that peer", "Largest error", "First call"],
    )
    for metric in arguments.metrics:
        pairs = zip(x[:_CHECKED_ITEM_COUNT], y, strict=False)
        expected = [_compute_expected_score(metric, *pair, arguments.rate) for pair in pairs]
        peer_jobs = get_peer_jobs(peers.get_peer_metric(metric))
        fastest_job = next(iter(peer_jobs.values()), None)
        jobs = _build_jobs(metric, workload) | (peer_jobs if metric in measures.PAIRED else {})
        for call, job in jobs.items():
            first_seconds, scores = time_call(job.run)
            count = min(len(scores), len(expected))
            error = np.nanmax(np.abs(scores[:count] - expected[:count]))
            # The fastest peer is paired with itself, which shows the measurement noise of a ratio.
            speeds = measure_paired_speeds(job, fastest_job, arguments.rounds)
            first_call = "" if call in peer_jobs else f"{first_seconds:.2f} s"
            print_row(metric, call, *speeds.format_cells(), f"{error:.0e}", first_call)


if __name__ == "__main__":
    main()

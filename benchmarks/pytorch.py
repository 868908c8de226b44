"""`jaxstoi.torch` against torch_stoi and torchmetrics, from tensors to `.grad` or to the mean."""

import functools
import itertools

import jax
import numpy as np
import torch
import torchmetrics

from benchmarks import material
from benchmarks.markdown import print_header, print_row
from benchmarks.peers import create_torch_stoi_loss, to_torch
from benchmarks.processes import use_empty_cache
from benchmarks.timing import (
    Job,
    Run,
    get_peer_worker,
    measure_paired_speeds,
    select_fastest_run,
    time_call,
)
from jaxstoi.torch import Loss, Metric

Batches = list[tuple[np.ndarray, np.ndarray]]
TensorBatches = list[tuple[torch.Tensor, ...]]
_METRICS = ("stoi", "estoi")


def _run_backward(
    loss: torch.nn.Module, batches: TensorBatches, split_size: int | None = None
) -> float:
    for batch in batches:
        for target, output in zip(*(s.split(split_size or len(s)) for s in batch), strict=True):
            estimate = output.detach().requires_grad_()
            loss(estimate, target).mean().backward()
    return estimate.grad[0, 0].item()


def _compute_mean(metric: torchmetrics.Metric, batches: TensorBatches) -> float:
    metric.reset()
    for target, estimate in batches:
        metric.update(estimate, target)
    return metric.compute().item()


def _to_tensors(batches: Batches) -> TensorBatches:
    return [tuple(map(to_torch, batch)) for batch in batches]


def _build_run(interface: str, metric: str, batches: Batches, sample_rate: int) -> Run:
    tensors = _to_tensors(batches)
    if interface == "Loss":
        return functools.partial(_run_backward, Loss(metric, sample_rate), tensors)
    module = Metric(metric, sample_rate).to(tensors[0][0].device)
    return functools.partial(_compute_mean, module, tensors)


def _build_peer_run(interface: str, metric: str, batches: Batches, sample_rate: int) -> Run:
    """Return a warm run. torch_stoi takes whole batches or 4 items, whichever is faster."""
    from torchmetrics.audio import ShortTimeObjectiveIntelligibility

    tensors = _to_tensors(batches)
    if interface == "Loss":
        loss = create_torch_stoi_loss(metric, sample_rate)
        runs = {
            split_size: functools.partial(_run_backward, loss, tensors, split_size)
            for split_size in (None, 4)
        }
        return runs[select_fastest_run(runs)]
    module = ShortTimeObjectiveIntelligibility(sample_rate, metric == "estoi")
    _compute_mean(module.to(tensors[0][0].device), tensors[:1])
    return functools.partial(_compute_mean, module, tensors)


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--batches", type=int, default=12, help="in the stream")
    use_empty_cache()
    arguments, x, y = material.parse_pairs(parser, count=16)
    speech, rng = material.load_clean_speech(arguments.speech), np.random.default_rng(2)
    stream = [
        tuple(map(np.stack, zip(*pairs, strict=True)))
        for seconds in rng.permutation(np.linspace(2, 8, arguments.batches))
        if (pairs := [material.make_pair(speech, seconds, rng, arguments.rate) for _ in x])
    ]
    inputs = {"stream of 2 to 8 s": stream, "one batch": [(x, y)]}
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: events.append(event)
    )
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    print(material.describe_run(arguments, device_name))
    print_header(
        ["Input", "Metric", "Interface"],
        ["x real time", "The peer's", "x the peer", "First pass", "Compilations"],
    )
    for label, metric, interface in itertools.product(inputs, _METRICS, ("Loss", "Metric")):
        run_arguments = interface, metric, inputs[label], arguments.rate
        audio_seconds = sum(batch[0].size for batch in inputs[label]) / arguments.rate
        job = Job(_build_run(*run_arguments), audio_seconds)
        events.clear()
        first_seconds = time_call(job.run)[0]
        compilation_count = sum(event.endswith("backend_compile_duration") for event in events)
        peer_job = job._replace(run=get_peer_worker().build_run(_build_peer_run, *run_arguments))
        cells = measure_paired_speeds(job, peer_job, arguments.rounds).format_cells()
        print_row(label, metric, interface, *cells, f"{first_seconds:.1f} s", compilation_count)


if __name__ == "__main__":
    main()

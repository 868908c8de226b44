"""AVIntell's training and inference speed beside its PyTorch twin, on utterances of up to 6 s."""

import argparse
import functools
import io

import jax
import numpy as np
import torch

import jaxstoi
from benchmarks import material
from benchmarks.markdown import print_header, print_row
from benchmarks.peers import to_torch
from benchmarks.processes import use_empty_cache
from benchmarks.timing import (
    Job,
    Run,
    get_peer_worker,
    measure_paired_speeds,
    select_fastest_run,
    time_call,
)
from jaxstoi.metrics.avintell.packing import Utterance
from jaxstoi.numerics.stages import use_torch_precision
from jaxstoi.numerics.torch_reference import TorchReferenceModel
from jaxstoi.training import loop
from jaxstoi.training.avintell import SCHEDULES
from jaxstoi.training.steps import Workers
from jaxstoi.training.store import UtteranceStore
from jaxstoi.training.task import ListeningTask

_SAMPLE_COUNT, _BATCH_SIZE = 6 * material.RATE, 32


def _build_epoch_run(
    model: jaxstoi.AVIntell, x: np.ndarray, y: np.ndarray, lengths: np.ndarray
) -> Run:
    """Return a run of one training epoch of `model`, without validation or a checkpoint."""
    store = UtteranceStore(io.BytesIO(), model.config, np.zeros((len(x), 0)))
    for index, length in enumerate(lengths):
        signals = {"reference": x[index, :length] / 0.05, "degraded": y[index, :length] / 0.05}
        store.add(index, Utterance(signals, np.zeros(0)))
    workers, schedule = Workers(), SCHEDULES["default"]
    task = ListeningTask(
        store, np.linspace(0, 1, len(x)), np.full(len(x), "train"), _BATCH_SIZE, 0, workers
    )
    state = loop.create_initial_state(model.get_arrays(), schedule)
    return lambda: loop.run_epoch(task, schedule, workers, state, 0, False)[1]


@use_torch_precision("float32")
def _train_twin_epoch(
    twin: TorchReferenceModel, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor
) -> float:
    for reference, degraded in zip(x.split(_BATCH_SIZE), y.split(_BATCH_SIZE), strict=True):
        optimizer.zero_grad()
        loss = (twin(reference, degraded) - 0.5).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


@use_torch_precision("float32")
@torch.inference_mode()
def _score_with_twin(
    twin: TorchReferenceModel, x: torch.Tensor, y: torch.Tensor, batch_size: int
) -> torch.Tensor:
    batches = zip(x.split(batch_size), y.split(batch_size), strict=True)
    return torch.cat([twin(*batch) for batch in batches]).cpu()


def _build_twin_run(task: str, x: np.ndarray, y: np.ndarray) -> Run:
    """Return the twin's run of `task`. Inference uses the fastest batch size of a short trial."""
    tensors = to_torch(x), to_torch(y)
    twin = TorchReferenceModel(jaxstoi.AVIntell()).to(tensors[0].device)
    if task == "Training":
        optimizer = torch.optim.Adam(twin.train().parameters(), 1e-4, fused=True)
        _train_twin_epoch(twin, optimizer, *(tensor[:_BATCH_SIZE] for tensor in tensors))  # warm-up
        return functools.partial(_train_twin_epoch, twin, optimizer, *tensors)
    batch_sizes = (32, 64, 128) if tensors[0].is_cuda else (1, 2, 4, 8, 16)
    trial = [tensor[: batch_sizes[-1]] for tensor in tensors]
    batch_size = select_fastest_run(
        {n: functools.partial(_score_with_twin, twin, *trial, n) for n in batch_sizes}
    )
    return functools.partial(_score_with_twin, twin, *tensors, batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=256, help="utterances")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    use_empty_cache()
    speech, rng, model = (
        material.load_clean_speech(None),
        np.random.default_rng(0),
        jaxstoi.AVIntell(),
    )
    x, y = np.stack([material.make_pair(speech, 6, rng) for _ in range(arguments.count)], 1)
    lengths_by_label = {
        label: rng.integers(min_sample_count, _SAMPLE_COUNT + 1, len(x))
        for label, min_sample_count in {"6 s": _SAMPLE_COUNT, "1 to 6 s": material.RATE}.items()
    }
    print(f"{material.describe_machine()}; {jax.devices()[0].device_kind}; {len(x)} utterances\n")
    print_header(
        ["Work", "Utterances"],
        ["Per second", "The twin, at 6 s", "x the twin", "Extra in the first call"],
    )
    score = functools.partial(jaxstoi.avintell, x, y, material.RATE, model=model)
    for task in ("Inference", "Training"):
        peer_job = Job(get_peer_worker().build_run(_build_twin_run, task, x, y), len(x))
        for label, lengths in lengths_by_label.items():
            if task == "Training":
                run = _build_epoch_run(model, x, y, lengths)
            else:
                run = functools.partial(score, lengths=lengths)
            first_seconds = time_call(run)[0]
            speeds = measure_paired_speeds(Job(run, len(x)), peer_job, arguments.rounds)
            extra_seconds = max(first_seconds - len(x) / np.median(speeds.speeds), 0)
            print_row(task, label, *speeds.format_cells(), f"{extra_seconds:.1f} s")


if __name__ == "__main__":
    main()

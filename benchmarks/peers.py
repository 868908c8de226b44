"""Other implementations behind one signature, and the search for the fastest of them."""

import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import signal

from benchmarks import material
from benchmarks.timing import Job, Run, get_peer_worker, time_alternately, time_call, time_round
from benchmarks.workloads import Workload

if TYPE_CHECKING:
    import torch

STOI_PEERS = ("torch_stoi", "asem", "batch-pystoi", "pystoi")
GRADIENT_PEER = "torch_stoi backward"
_MAX_BATCH_SIZE, _MIN_GPU_BATCH_SIZE = 1024, 16
_TRIAL_ITEM_COUNT, _GPU_TRIAL_ITEM_COUNT = 8, 256
_MAX_NUMPY_SECONDS = 512  # NumPy peers use no accelerator, so more audio would only take longer


class Peer(NamedTuple):
    score: Callable[[Any, Any], Any]  # of a batch of references and degraded signals
    to_device: Callable[[np.ndarray], Any] = np.asarray
    gather: Callable[[list[Any]], np.ndarray] = np.hstack  # blocks until all batches are scored
    max_batch_size: int = _MAX_BATCH_SIZE


def to_torch(batch: np.ndarray) -> "torch.Tensor":
    import torch

    return torch.from_numpy(batch).to(_get_torch_device())


def _get_torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _wrap_torch_function(score: Callable[[Any, Any], Any]) -> Peer:
    import torch

    return Peer(score, to_torch, lambda scores: torch.hstack(scores).cpu().numpy())


def _create_pystoi(metric: str, sample_rate: int) -> Peer:
    from pystoi import stoi

    return Peer(lambda x, y: stoi(x[0], y[0], sample_rate, metric == "estoi"), max_batch_size=1)


def _create_batch_pystoi(metric: str, sample_rate: int) -> Peer:
    from batch_pystoi import stoi

    return Peer(lambda x, y: stoi(x, y, sample_rate, metric == "estoi"))


def create_torch_stoi_loss(metric: str, sample_rate: int) -> "torch.nn.Module":
    from torch_stoi import NegSTOILoss

    warnings.filterwarnings("ignore", message=".*sinc_interpolation.*")
    return NegSTOILoss(sample_rate, extended=metric == "estoi").to(_get_torch_device())


def _create_torch_stoi(metric: str, sample_rate: int) -> Peer:
    import torch

    loss = create_torch_stoi_loss(metric, sample_rate)
    return _wrap_torch_function(torch.inference_mode()(lambda x, y: -loss(y, x)))


def _create_torch_stoi_backward(metric: str, sample_rate: int) -> Peer:
    loss = create_torch_stoi_loss(metric, sample_rate)

    def compute_gradient(reference: "torch.Tensor", degraded: "torch.Tensor") -> "torch.Tensor":
        estimate = degraded.detach().requires_grad_()
        loss(estimate, reference).mean().backward()
        return estimate.grad[:, 0].clone()

    return _wrap_torch_function(compute_gradient)


def _create_asem(metric: str, sample_rate: int) -> Peer:
    # Skip the package's __init__, which imports all its measures, and with them transformers.
    spec = importlib.util.find_spec("asem")
    if spec is None:
        raise ImportError("No module named 'asem'")
    sys.modules["asem"] = importlib.util.module_from_spec(spec)
    from asem.STOI import STOI

    scorer = STOI(sample_rate, use_gpu=_get_torch_device() == "cuda")
    return Peer(lambda x, y: [item[metric.upper()] for item in scorer(x, y)], to_torch)


def _create_scipy_srmr(metric: str, sample_rate: int) -> Peer:
    from jaxstoi.numerics.literal_srmr import srmr

    return Peer(lambda _, y: srmr(y[0].astype(float), sample_rate), max_batch_size=1)


def _create_twin(metric: str, sample_rate: int) -> Peer:
    import torch

    from jaxstoi import AVIntell
    from jaxstoi.numerics.torch_reference import TorchReferenceModel

    twin = torch.inference_mode()(TorchReferenceModel(AVIntell.default()).to(_get_torch_device()))
    resample = functools.partial(signal.resample_poly, up=material.RATE, down=sample_rate, axis=1)
    peer = _wrap_torch_function(lambda *pair: twin(*(to_torch(resample(s)) for s in pair)))
    return peer._replace(to_device=np.asarray)  # the resampler runs on the host


_FACTORIES = {
    "pystoi": _create_pystoi,
    "batch-pystoi": _create_batch_pystoi,
    "torch_stoi": _create_torch_stoi,
    GRADIENT_PEER: _create_torch_stoi_backward,
    "asem": _create_asem,
    "SciPy": _create_scipy_srmr,
    "PyTorch twin": _create_twin,
}


@functools.cache
def _get_peer(name: str, metric: str, sample_rate: int) -> Peer:
    warnings.filterwarnings("ignore", module="pystoi|torch")
    return _FACTORIES[name](metric, sample_rate)


def get_peer_metric(metric: str) -> str:
    """Return the metric that a peer computes for `metric`: STOI if no other package has it."""
    return "stoi" if metric in ("ni_stoi", "predicted_stoi") else metric


class PeerConfig(NamedTuple):
    name: str
    metric: str
    batch_size: int

    def __str__(self) -> str:
        return f"{self.name}, batch {self.batch_size}"


def _build_array_run(config: PeerConfig, workload: Workload) -> Run:
    """Return a run that scores `workload`. The transfer to the device is not part of it."""
    peer = _get_peer(config.name, config.metric, workload.sample_rate)
    batch_size = config.batch_size
    x, y = peer.to_device(workload.reference), peer.to_device(workload.degraded)
    return lambda: peer.gather(
        [
            peer.score(x[n : n + batch_size], y[n : n + batch_size])
            for n in range(0, len(x), batch_size)
        ]
    )


def _build_file_run(config: PeerConfig, directory: Path, sample_rate: int) -> Run:
    """Return a run that reads and scores the files in `directory`."""
    import soundfile

    def read_batch(name: str) -> np.ndarray:
        paths = sorted((directory / name).iterdir())
        return np.stack([soundfile.read(path, dtype="float32")[0] for path in paths])

    def score_files() -> np.ndarray:
        degraded = read_batch("noisy")
        reference = degraded if config.metric == "srmr" else read_batch("clean")
        return _build_array_run(config, Workload(reference, degraded, sample_rate))()

    return score_files


def _try_batch_sizes(name: str, metric: str, workload: Workload) -> dict[PeerConfig, float]:
    """Return seconds per item at doubling batch sizes, until one takes twice the shortest time."""
    peer, item_count = _get_peer(name, metric, workload.sample_rate), len(workload.degraded)
    is_on_gpu = peer.to_device is to_torch and _get_torch_device() == "cuda"
    batch_size, seconds = min(_MIN_GPU_BATCH_SIZE if is_on_gpu else 1, item_count), {}
    while batch_size <= min(peer.max_batch_size, item_count):
        trial_item_count = min(
            item_count, max(batch_size, _GPU_TRIAL_ITEM_COUNT if is_on_gpu else _TRIAL_ITEM_COUNT)
        )
        trial = Workload(
            workload.reference[:trial_item_count],
            workload.degraded[:trial_item_count],
            workload.sample_rate,
        )
        run = _build_array_run(config := PeerConfig(name, metric, batch_size), trial)
        seconds[config] = min(time_call(run)[0], time_round(run)) / trial_item_count
        if seconds[config] > 2 * min(seconds.values()):
            break
        batch_size *= 2
    return seconds


def _select_fastest(names: list[str], metric: str, workload: Workload) -> PeerConfig | None:
    seconds: dict[PeerConfig, float] = {}
    for name in names:
        try:
            seconds |= _try_batch_sizes(name, metric, workload)
        except (ImportError, OSError) as error:
            print(f"Skipped {name}: {error}", file=sys.stderr)
    # The trials are short and noisy, so the best three are timed again if they are close.
    candidates = sorted(seconds, key=seconds.get)[:3]
    candidates = [config for config in candidates if seconds[config] < 1.5 * seconds[candidates[0]]]
    if len(candidates) > 1:
        runs = {
            config: _build_array_run(config, _limit_workload(config, workload))
            for config in candidates
        }
        seconds = {
            config: run_seconds / _limit_workload(config, workload).seconds
            for config, run_seconds in time_alternately(runs, 2)[0].items()
        }
    return min(candidates, key=seconds.get, default=None)


def _limit_workload(config: PeerConfig, workload: Workload) -> Workload:
    return workload.truncate(_MAX_NUMPY_SECONDS) if "pystoi" in config.name else workload


def select_fastest_peer(names: Iterable[str], metric: str, workload: Workload) -> PeerConfig | None:
    """Return the fastest of `names` at its best batch size, or None if none is installed."""
    return get_peer_worker().call(_select_fastest, list(names), metric, workload)


def build_peer_job(
    config: PeerConfig | None, workload: Workload, directory: Path | None = None
) -> Job | None:
    """Return a warm job in the peers' process. It reads `workload` from `directory`, if given."""
    if config is None:
        return None
    if directory is None:
        workload = _limit_workload(config, workload)
        run = get_peer_worker().build_run(_build_array_run, config, workload)
    else:
        run = get_peer_worker().build_run(_build_file_run, config, directory, workload.sample_rate)
    time_round(run)
    return Job(run, workload.seconds)

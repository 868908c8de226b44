"""The speed of MBSTOI, HASPI and HASQI, compared with pyclarity in a process on each core."""

import functools
import importlib.util
import os

import numpy as np

from benchmarks import clarity, material
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import use_empty_cache
from benchmarks.timing import Job, Run, build_pool_run, measure_paired_speeds, time_call

_METRICS = ("mbstoi", "haspi", "hasqi")
_AUDIOGRAM_LEVELS = (20, 25, 35, 45, 55, 60)


def _build_runs(metric: str, x: np.ndarray, y: np.ndarray, rate: int) -> dict[str, Run]:
    import jax
    import torch

    import jaxstoi
    from jaxstoi.torch import Loss

    options = {} if metric == "mbstoi" else {"audiogram": _AUDIOGRAM_LEVELS}
    x, y = (x, y) if metric == "mbstoi" else (x[:, 0].copy(), y[:, 0].copy())
    function, loss = (
        functools.partial(getattr(jaxstoi, metric + suffix), **options) for suffix in ("", "_loss")
    )
    step, module = jax.jit(jax.grad(lambda y, x: loss(x, y, rate))), Loss(metric, rate, **options)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target = torch.tensor(x, device=device)
    estimate = torch.tensor(y, device=device, requires_grad=True)
    return {
        "Scores": lambda: function(x, y, rate),
        "Gradient under jit": lambda: step(y, x)[0].ravel()[0],
        "Gradient for PyTorch": lambda: (
            torch.autograd.grad(module(estimate, target), estimate)[0].sum().item()
        ),
    }


def main() -> None:
    import jax

    parser = material.create_parser(__doc__)
    parser.add_argument("--metrics", nargs="+", default=_METRICS, choices=_METRICS)
    parser.add_argument("--no-gradients", action="store_true", help="time only the scores")
    use_empty_cache()
    arguments, x, y = material.parse_pairs(parser, count=8)
    # The talker is to one side, and the noise differs between the ears.
    noise, x = y - x, np.stack([x, 0.7 * np.roll(x, 5, 1)], 1)
    y = x + np.stack([noise, noise[::-1]], 1)
    pairs = [
        clarity.Pair(*pair, arguments.rate, _AUDIOGRAM_LEVELS) for pair in zip(x, y, strict=True)
    ]
    peer_pairs = pairs[: 2 * (os.cpu_count() or 1)]
    print(material.describe_run(arguments, jax.devices()[0].device_kind))
    print_header(["Measure", "Call"], ["x real time", "pyclarity's", "x pyclarity", "First call"])
    for metric in arguments.metrics:
        peer_job = None
        if all(map(importlib.util.find_spec, ("clarity", "numba"))):
            run = build_pool_run(
                functools.partial(clarity.compute_score, metric, noise=True), peer_pairs
            )
            time_call(run)  # numba compiles
            peer_job = Job(run, len(peer_pairs) * arguments.seconds)
        for call, run in _build_runs(metric, x, y, arguments.rate).items():
            if call != "Scores" and arguments.no_gradients:
                continue
            first_seconds, job = time_call(run)[0], Job(run, len(x) * arguments.seconds)
            # pyclarity has no gradients.
            speeds = measure_paired_speeds(
                job, peer_job if call == "Scores" else None, arguments.rounds
            )
            print_row(metric, call, *speeds.format_cells(1), f"{first_seconds:.1f} s")


if __name__ == "__main__":
    main()

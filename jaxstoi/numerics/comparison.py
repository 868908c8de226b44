"""`compare_numerics`: the error of each stage, by framework, algorithm and precision."""

import collections
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstoi.engine.threads import thread_map
from jaxstoi.engine.validation import validate_integer
from jaxstoi.io.progress import show_progress
from jaxstoi.numerics import platforms
from jaxstoi.numerics.report import PATHS, PRECISIONS, NumericsReport

if TYPE_CHECKING:
    from jaxstoi.numerics.stages import Pair, Stages

_RELATIVE_STEP = 1e-7  # of central differences, relative to the signal's RMS
_GRADIENT_BASELINE = (PATHS[0], "float64", "cpu")


def _compute_error(stage: str, actual: np.ndarray, expected: np.ndarray) -> tuple[float, str]:
    """Return the error of `actual` against `expected` at `stage`, and its unit."""
    if stage == "kept frames":
        return np.setxor1d(actual, expected).size, "frames"
    distance = float(np.linalg.norm(np.asarray(actual, float) - expected))
    if expected.ndim:
        return distance / float(np.linalg.norm(expected)), "relative"
    return distance, "absolute"


class _Run(NamedTuple):
    """One implementation at one precision."""

    path: str
    precision: str
    function: Callable[["Pair", str], "Stages"]


def _compute_expected_stages(pair: "Pair") -> tuple["Stages", "Stages"]:
    """Return the expected stages of `pair`, and PyTorch's float64 results for NumPy's stages.

    NumPy has no gradients and no AVIntell, so PyTorch's are the expected values of those.
    """
    from jaxstoi.numerics import network_stages, stages

    numpy_stages = stages.run_numpy(pair)
    pytorch_stages = stages.run_pytorch(pair, *_GRADIENT_BASELINE[1:])
    expected = (
        pytorch_stages | numpy_stages | network_stages.run_pytorch(pair, *_GRADIENT_BASELINE[1:])
    )
    return expected, {stage: pytorch_stages[stage] for stage in numpy_stages}


def _compute_baseline_error(pair: "Pair", expected: "Stages") -> float:
    """Return the maximum relative error of the `expected` gradients, by differences at `pair`."""
    from jaxstoi.numerics import stages

    errors = []
    for name in stages.SCORES:
        gradient = expected[f"{name} gradient"]
        step = gradient * (_RELATIVE_STEP * pair.degraded.std() / gradient.std())
        forward, backward = (
            stages.run_numpy(pair._replace(degraded=pair.degraded + s))[name] for s in (step, -step)
        )
        errors.append(abs((forward - backward) / 2 / (gradient @ step) - 1))
    return max(errors)


def _list_runs() -> Iterator[_Run]:
    """Yield each implementation at each precision that its device has, except the baseline."""
    from jaxstoi.numerics import network_stages, stages

    pytorch, xla = platforms.get_pytorch_device(), platforms.get_xla_device()
    implementations: list[tuple[str, platforms.Device, Any]] = [
        (PATHS[0], pytorch, functools.partial(stages.run_pytorch, device=pytorch.platform)),
        (PATHS[1], xla, stages.run_literal_xla),
        (PATHS[2], xla, stages.run_tuned_xla),
        (PATHS[0], pytorch, functools.partial(network_stages.run_pytorch, device=pytorch.platform)),
        (PATHS[2], xla, network_stages.run_xla),
    ]
    for path, device, function in implementations:
        for precision in device.precisions:
            if (path, precision, device.platform) != _GRADIENT_BASELINE:
                yield _Run(path, precision, function)


def _execute_runs(runs: list[_Run], pair: "Pair") -> Iterator[tuple[str, str, "Stages"]]:
    """Yield the path, the precision and the results on `pair` of each of `runs`.

    PyTorch's precision is global, so its runs are sequential. XLA's is thread-local, so its
    programs compile in parallel.
    """

    def execute(run: _Run) -> tuple[str, str, "Stages"]:
        return run.path, run.precision, run.function(pair, run.precision)

    yield from map(execute, (run for run in runs if run.path == PATHS[0]))
    yield from thread_map(execute, [run for run in runs if run.path != PATHS[0]])


def compare_numerics(
    clean: Any = None, *, sample_rate: float | None = None, limit: int = 4, progress: bool = False
) -> NumericsReport:
    """Compare PyTorch's and XLA's results at each stage with NumPy's in float64.

    The same literal code runs under both frameworks, and the package's tuned code under XLA, so a
    framework's errors can be separated from an algorithm's. Needs PyTorch.

    Args:
        clean: Clean speech, as `score` takes it: files, directories, manifests or arrays. Noise
            is added to the first 10 s of each. By default a built-in signal.
        sample_rate: Of arrays, in Hz.
        limit: Use at most this many of the recordings, evenly spaced.
        progress: Show a progress bar on standard error.

    Returns:
        The largest error over the recordings for each stage, path and precision.

    Raises:
        ModuleNotFoundError: If PyTorch is not installed.
        ValueError: If `limit` is under 1, or a recording cannot be decoded, is not finite or has
            less than 0.41 s of speech.

    Example:
        >>> report = compare_numerics()  # doctest: +SKIP
        >>> list(report.errors.columns)  # doctest: +SKIP
        ['stage', 'path', 'precision', 'error', 'unit']
    """
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(
            "comparing numerics needs PyTorch: install jaxstoi's `torch` extra, "
            'as with pip install ".[torch]" in a clone',
            name="torch",
        )
    from jaxstoi.numerics.pairs import make_pairs

    validate_integer("limit", limit, 1)
    (pairs, available), runs = make_pairs(clean, sample_rate, limit), list(_list_runs())
    is_pytorch_on_cpu = platforms.get_pytorch_device().platform == _GRADIENT_BASELINE[2]
    errors, baseline_errors = collections.defaultdict(list), []
    with show_progress("Comparing", len(pairs) * len(runs), progress) as advance:
        for _, pair in pairs:
            expected, baseline_results = _compute_expected_stages(pair)
            baseline_errors.append(_compute_baseline_error(pair, expected))
            outcomes = [(PATHS[0], "float64", baseline_results)] if is_pytorch_on_cpu else []
            for outcome in _execute_runs(runs, pair):
                outcomes.append(outcome)
                advance()
            for path, precision, results in outcomes:
                for stage in filter(results.__contains__, expected):
                    error, unit = _compute_error(stage, results[stage], expected[stage])
                    errors[stage, path, precision, unit].append(error)
    order = list(expected), PATHS, list(PRECISIONS)
    rows = [(*key[:3], np.max(values), key[3]) for key, values in errors.items()]
    table = pd.DataFrame(
        sorted(
            rows, key=lambda row: [keys.index(key) for keys, key in zip(order, row, strict=False)]
        ),
        columns=["stage", "path", "precision", "error", "unit"],
    )
    return NumericsReport(
        table,
        [name for name, _ in pairs],
        available,
        float(max(baseline_errors)),
        **platforms.describe_platform(),
    )

"""Measures that are plain Python functions, run in worker processes. This module imports no JAX."""

import functools
import math
import numbers
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxstoi.engine.audio import Audio
from jaxstoi.engine.measure import (
    Measure,
    Result,
    Role,
    compute_failure_flags,
    get_error_extra_name,
)
from jaxstoi.engine.processes import WorkerCrash, run_in_worker
from jaxstoi.engine.threads import thread_map
from jaxstoi.errors import AudioError, ErrorCode, ErrorRole

_MAX_ITEMS_PER_TASK = 8
_MAX_MESSAGE_LENGTH = 300

_Signal = tuple[np.ndarray, int]  # samples and their rate
_Failure = tuple[ErrorCode, str, ErrorRole]  # not an exception, which would end the worker's task


def _pickle_function(measure: Measure) -> bytes:
    """Pickle `measure.function`, by value if it is defined in a script or a notebook."""
    import cloudpickle

    try:
        return cloudpickle.dumps(measure.function)
    except (pickle.PicklingError, TypeError) as error:
        (name,) = measure.columns
        raise TypeError(
            f"the function of {name} cannot be sent to a worker process ({error}): "
            "have it open its files and models itself"
        ) from error


_unpickle_function = functools.lru_cache(maxsize=16)(pickle.loads)


def _call_function(
    function: Callable[..., Any], reference: _Signal | None, degraded: _Signal
) -> float:
    """Return the value of `function`, with `degraded` at the rate and length of `reference`."""
    samples, rate = degraded[0].astype(float), degraded[1]
    clean = None
    if reference is not None:
        if reference[1] != rate:
            from scipy.signal import resample_poly

            samples, rate = resample_poly(samples, reference[1], rate), reference[1]
        size = min(len(samples), len(reference[0]))
        clean, samples = reference[0][:size].astype(float), samples[:size]
    value = function(clean, samples, rate)
    value = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise ValueError(f"it returned {value!r}, and not one finite number")
    return float(value)


def _score_in_worker(
    pickled: bytes, path: list[str], items: list[Any]
) -> Iterator[float | _Failure]:
    """Yield the value of the `pickled` function for each of `items`, or why it has none."""
    sys.path[:] = path
    function = _unpickle_function(pickled)
    for item in items:
        try:
            yield _call_function(function, *item)
        except AudioError as error:  # the function knows the cause
            yield error.code, error.detail, error.role
        except (Exception, SystemExit) as error:
            details = (
                a.decode(errors="replace") if isinstance(a, bytes) else a for a in error.args
            )
            text = " ".join(f"{type(error).__name__}: {', '.join(map(str, details))}".split())
            detail = f"failed ({text[:_MAX_MESSAGE_LENGTH].removesuffix(':')})"
            yield ErrorCode.METRIC_FAILED, detail, ErrorRole.OUTPUT


def _collect_outcomes(pickled: bytes, items: list[Any]) -> list[float | _Failure]:
    """Return an outcome for each of `items`. After a crash a new worker takes the next item."""
    outcomes: list[float | _Failure] = []
    while len(outcomes) < len(items):
        try:
            for outcome in run_in_worker(
                _score_in_worker, pickled, sys.path, items[len(outcomes) :]
            ):
                outcomes.append(outcome)
        except WorkerCrash:
            outcomes.append((ErrorCode.METRIC_FAILED, "crashed its process", ErrorRole.OUTPUT))
    return outcomes


def _read_signal(audio: Audio) -> _Signal:
    dtype = np.float64 if audio.dtype.itemsize > 2 and audio.dtype != np.float32 else np.float32
    audio.copy_into(samples := np.zeros(audio.size, dtype))
    return samples, audio.sample_rate


def score_by_function(
    measure: Measure,
    signals: Mapping[Role, Sequence[Audio]],
    thread_count: int,
    is_skipped: np.ndarray,
) -> Result:
    """Return `measure.function` of each item of `signals`, from `thread_count` worker processes.

    An exception or a crash makes one value NaN, and an extra holds its `AudioError`.
    An item that `is_skipped` gets its failure flags, but the function is not called on it.
    """
    ((name, activity_role),), count = measure.columns.items(), len(signals["degraded"])
    values, failure_flags = np.full(count, np.nan), np.zeros(count, np.int32)
    errors, pickled = np.full(count, None), _pickle_function(measure)

    def run_task(task: Sequence[int]) -> None:
        items = {}
        for index in task:
            item = {role: _read_signal(column[index]) for role, column in signals.items()}
            peaks = (np.abs(item[role][0]).max(initial=0) for role in (activity_role, "degraded"))
            failure_flags[index] = compute_failure_flags(*peaks)
            if not (failure_flags[index] or is_skipped[index]):
                items[index] = item.get("reference"), item["degraded"]
        for index, outcome in zip(
            items, _collect_outcomes(pickled, [*items.values()]), strict=True
        ):
            if isinstance(outcome, tuple):
                code, detail, role = outcome
                errors[index] = AudioError(code, f"{name} {detail}", role)
            else:
                values[index] = outcome

    size = max(1, min(_MAX_ITEMS_PER_TASK, count // (2 * thread_count)))
    list(
        thread_map(
            run_task, (range(count)[n : n + size] for n in range(0, count, size)), thread_count
        )
    )
    return Result({name: values}, {name: failure_flags}, {get_error_extra_name(name): errors})

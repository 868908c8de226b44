"""Decoding, transfer and computation, overlapped: recordings in, rows out.

Each thread takes a group of recordings, has a worker process decode and align them, scores the
plan that comes back, and builds its rows. So Python's work in this process is mostly per chunk.
"""

import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxstoi.corpus.preprocessing import workers
from jaxstoi.corpus.preprocessing.alignment import is_scored_unshifted
from jaxstoi.corpus.preprocessing.lags import find_on_time_pairs
from jaxstoi.corpus.preprocessing.planning import plan_arrays, plan_recordings
from jaxstoi.corpus.preprocessing.plans import ITEM_KINDS, PADDED_SUFFIX, Plan, PreprocessingOptions
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.rows import Rows, build_rows, get_item_kind
from jaxstoi.corpus.scheduling import split_into_groups
from jaxstoi.corpus.settings import Settings
from jaxstoi.engine import devices
from jaxstoi.engine.audio import Audio, Batch, get_sizes_and_rates, select_signals
from jaxstoi.engine.devices import Layout
from jaxstoi.engine.functions import score_by_function
from jaxstoi.engine.host import score_items
from jaxstoi.engine.measure import FailureFlag, Result, Setup
from jaxstoi.engine.processes import count_cores
from jaxstoi.engine.threads import thread_map
from jaxstoi.io.audio import spool

_CPU_PLAN_SAMPLES, _ACCELERATOR_PLAN_SAMPLES = 2**24, 2**25
_CHUNK_SECONDS, _LARGE_CHUNK_SECONDS = 131.072, 524.288
# On the CPU, more recordings than this repay a second program for items of up to `_SHORT_SECONDS`,
# and the memory of large chunks, which hold the GIL less.
_HUGE_JOB, _SHORT_SECONDS = 10_000, 4.096
_CHUNKS_PER_ARRAY_PLAN = 16
_MAX_SEARCHED_SHARE = 0.05

RowCallback = Callable[[Rows, Plan, np.ndarray], None]  # of rows, their plan, and their records


def _select_inputs(plan: Plan, setup: Setup, items: np.ndarray, has_sources: bool) -> Any:
    """Return `setup.inputs`, which are by recording and perhaps by ear, for these `items`."""
    if setup.inputs is None:
        return None
    records = plan.records
    recording_indices, ear_indices = np.zeros((2, len(plan.signals["degraded"]) + 1), int)
    for kind in ITEM_KINDS:
        recording_indices[records[kind]] = records["recording_index"]
        ear_indices[records[kind]] = (records["channel"] == 1) & (not has_sources)
    key = (recording_indices[items], ear_indices[items])[: 2 if setup.has_inputs_by_ear else 1]
    return jax.tree.map(operator.itemgetter(key), setup.inputs)


def _score_measure(plan: Plan, settings: Settings, layout: Layout, setup: Setup) -> Result:
    """Return the scores of `setup.measure` for the items of `plan`, with shape (items + 1,).

    They are NaN for items of another kind, and for the last entry, which stands for item -1.
    """
    records, count, measure = plan.records, len(plan.signals["degraded"]), setup.measure
    kinds = {get_item_kind(measure, name) for name in measure.columns}
    kinds |= {kind + PADDED_SUFFIX for kind in kinds - {"degraded"}}
    kinds |= set(settings.options.activity_roles if setup is settings.setups[0] else ())
    is_used = np.zeros(count + 1, bool)
    for kind in kinds:
        is_used[records[kind]] = True
    items = is_used[:count].nonzero()[0]
    long_items = items[:0]
    if measure.max_seconds < math.inf:
        sizes, rates = get_sizes_and_rates(select_signals(plan.signals["degraded"], items))
        is_long = sizes > measure.max_seconds * rates
        items, long_items = items[~is_long], items[is_long]
    signals = {role: select_signals(plan.signals[role], items) for role in measure.roles}
    if measure.function:
        is_probe = np.isin(items, records["reference"][records["is_probe"]])
        result = score_by_function(
            measure, signals, min(layout.thread_count, count_cores()), is_probe
        )
    else:
        inputs = _select_inputs(plan, setup, items, bool(settings.options.sources))
        result = score_items(measure, signals, setup.params, inputs, layout)
    scores = Result({}, {}, {})
    for columns, part, fill_value in zip(scores, result, (np.nan, 0, np.nan), strict=True):
        for name, values in part.items():
            columns[name] = np.full(count + 1, fill_value, values.dtype)
            columns[name][items] = values
    for name in measure.columns:
        scores.failure_flags[name][long_items] = FailureFlag.TOO_LONG
    return scores


def _score_plan(plan: Plan, settings: Settings, layout: Layout, is_parallel: bool) -> Result:
    """Return the scores of all measures, which run on several threads if `is_parallel`."""
    score, setups = functools.partial(_score_measure, plan, settings, layout), settings.setups
    if is_parallel and len(setups) > 1:
        scores, *others = thread_map(score, setups, ordered=True)
    else:
        scores, *others = map(score, setups)
    for other in others:
        for columns, part in zip(scores, other, strict=True):
            columns.update(part)
    return scores


def _plan_whole_arrays(
    table: RecordingTable, indices: np.ndarray, options: PreprocessingOptions, layout: Layout
) -> list[Plan] | None:
    """Return plans of a few chunks each for the `indices` of `table`.

    Return None if some audio has to be decoded, cut or aligned.
    """
    roles = ("degraded", "reference") if table.has_references else ("degraded",)
    columns = {role: getattr(table, role) for role in roles}
    sources = itertools.chain(*(c for c in columns.values() if not isinstance(c, Batch)))
    if not all(isinstance(source, Audio) and source.channels == 1 for source in sources):
        return None
    sizes, rates = get_sizes_and_rates(select_signals(table.degraded, indices))
    plan_indices = (sizes / rates).cumsum() // (_CHUNKS_PER_ARRAY_PLAN * layout.max_chunk_seconds)
    edges = [0, *((plan_indices[1:] != plan_indices[:-1]).nonzero()[0] + 1).tolist(), len(indices)]
    plans = [
        plan_arrays(
            group,
            {role: select_signals(column, group) for role, column in columns.items()},
            options,
        )
        for group in (indices[start:stop] for start, stop in itertools.pairwise(edges))
    ]
    return list(filter(None, plans)) if all(plans) else None


def _drop_misaligned_records(plan: Plan, options: PreprocessingOptions) -> tuple[Plan, np.ndarray]:
    """Return `plan` with only its aligned pairs, and the recording indices of the others."""
    pairs = list(zip(plan.signals["reference"], plan.signals["degraded"], strict=True))
    if (is_on_time := find_on_time_pairs(pairs)).all():
        return plan, np.zeros(0, int)
    # A batch without gaps is scored without a copy, which repays searching a few pairs twice.
    if len(unconfirmed := np.flatnonzero(~is_on_time)) <= _MAX_SEARCHED_SHARE * len(pairs):
        results = thread_map(
            lambda n: is_scored_unshifted(*pairs[n], options), unconfirmed, ordered=True
        )
        is_on_time[unconfirmed] = list(results)
    misaligned = plan.records["recording_index"][~is_on_time]
    return plan._replace(records=plan.records[is_on_time]), misaligned


def run_pipeline(
    table: RecordingTable,
    indices: np.ndarray,
    settings: Settings,
    on_rows: RowCallback,
    is_single_item: bool = False,
) -> None:
    """Score the recordings at the ascending `indices`. One thread at a time calls `on_rows`.

    `is_single_item` says that the whole job is one recording, as in a `Layout`.
    """
    layout = devices.get_local_layout()._replace(is_single_item=is_single_item)
    options, lock = settings.options, threading.Lock()
    thread_count = max(count_cores() + 1, layout.thread_count)
    is_large = len(indices) > workers.MAX_IN_PROCESS_RECORDINGS
    plan_group = workers.plan_in_worker if is_large and not table.in_memory else plan_recordings
    max_sample_count = _ACCELERATOR_PLAN_SAMPLES if layout.is_vectorized else _CPU_PLAN_SAMPLES
    plan_numbers = itertools.count()

    def process_plan(plan: Plan, layout: Layout) -> None:
        if len(plan.records):
            # The first plan compiles the measures. Together they could fill an accelerator.
            is_parallel = next(plan_numbers) == 0 and not layout.is_vectorized
            scores = _score_plan(plan, settings, layout, is_parallel)
            rows, records = build_rows(plan, scores, settings)
            with lock:
                on_rows(rows, plan, records)

    def process_arrays(plan: Plan) -> np.ndarray:
        """Score the pairs of `plan` that need no search, and return the others' recordings."""
        misaligned = indices[:0]
        if options.checks_alignment:
            plan, misaligned = _drop_misaligned_records(plan, options)
        process_plan(plan, layout)
        return misaligned

    def process_group(group: np.ndarray, layout: Layout) -> None:
        recordings = list(map(table.get_recording, group.tolist()))
        for plan in plan_group(recordings, options, max_sample_count):
            process_plan(plan, layout)

    def process_all(indices: np.ndarray, layout: Layout) -> None:
        groups, layouts = split_into_groups(table, indices, thread_count), [layout]
        if len(groups) >= thread_count:  # there is work for every thread, so none shares its own
            layouts = [
                layout._replace(devices=(device,), thread_count=1) for device in layout.devices
            ]
        tasks = list(zip(groups, itertools.cycle(layouts)))
        list(thread_map(lambda task: process_group(*task), tasks, thread_count))

    if not len(indices):
        return
    if table.in_memory and (plans := _plan_whole_arrays(table, indices, options, layout)):
        misaligned = np.concatenate(list(thread_map(process_arrays, plans, thread_count=2)))
        if misaligned.size:
            process_all(np.sort(misaligned), layout)
        return
    # Plans vary in size, so one size of chunk is fixed for all, which keeps the programs few.
    is_huge = len(indices) > _HUGE_JOB
    has_large_chunks = is_large if layout.is_vectorized else is_huge
    seconds = _LARGE_CHUNK_SECONDS if has_large_chunks else _CHUNK_SECONDS
    if layout.is_vectorized:
        seconds = min(seconds, layout.max_chunk_seconds)
    short_seconds = _SHORT_SECONDS if is_huge else 0.0
    try:
        process_all(
            indices, layout._replace(chunk_durations=(seconds,), short_item_seconds=short_seconds)
        )
    finally:
        spool.recent_spools.clear()

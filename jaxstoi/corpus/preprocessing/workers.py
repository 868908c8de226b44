"""Decoding and aligning a large job's files in worker processes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxstoi.corpus.preprocessing.planning import plan_recordings
from jaxstoi.corpus.preprocessing.plans import Plan, PreprocessingOptions, Recording
from jaxstoi.engine.processes import WorkerCrash, count_cores, run_in_worker, start_workers
from jaxstoi.errors import AudioError
from jaxstoi.io.audio.refs import AudioRef
from jaxstoi.io.audio.spool import CRASH

MAX_IN_PROCESS_RECORDINGS = 256  # for no more than these, workers cost more than they save


def prestart_workers(recording_count: int) -> None:
    """Start the workers that `recording_count` recordings will need, so that they are ready."""
    if recording_count > MAX_IN_PROCESS_RECORDINGS:
        start_workers(count_cores() + 1, "jaxstoi.io.audio.decoding")


def _read_in_worker(read: Callable[..., Any], start: int, stop: int) -> Iterator[np.ndarray]:
    try:
        yield from map(np.copy, run_in_worker(read, start, stop))
    except WorkerCrash as error:
        raise AudioError(*CRASH) from error


def plan_in_worker(
    recordings: list[Recording],
    options: PreprocessingOptions,
    max_sample_count: int,
    is_retry: bool = False,
) -> Iterator[Plan]:
    """Yield the plans of `recordings` from a worker process, as `plan_recordings` does.

    After a crash, each remaining recording is tried by itself. If `is_retry`, it fails instead.
    """
    remaining = {recording.recording_index: recording for recording in recordings}
    try:
        for plan in run_in_worker(plan_recordings, recordings, options, max_sample_count, False):
            for audio in filter(None, itertools.chain(*plan.signals.values())):
                if callable(audio.source):  # a long file, which is decoded while it is scored
                    audio.source = functools.partial(_read_in_worker, audio.source)
            for index in plan.records["recording_index"].tolist():
                remaining.pop(index, None)
            yield plan
    except WorkerCrash:
        for recording in remaining.values():
            if is_retry:
                error = AudioError(*CRASH).with_subject("this recording")
                failed = recording._replace(references=(AudioRef(""),), error=error)
                yield from plan_recordings([failed], options, max_sample_count)
            else:
                yield from plan_in_worker([recording], options, max_sample_count, is_retry=True)
    else:  # those that remain need a spool
        yield from plan_recordings(list(remaining.values()), options, max_sample_count)

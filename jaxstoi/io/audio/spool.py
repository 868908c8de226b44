"""Decoding a file in a worker: to memory, or if it is long to a temporary file, its spool."""

import collections
import contextlib
import io
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from jaxstoi.engine.audio import BLOCK, Audio
from jaxstoi.engine.processes import WorkerCrash, run_in_worker
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.atomic import annotate_temporary_disk_full_error

CRASH = ErrorCode.CORRUPT, "crashed the decoder"
_lock = threading.Lock()
_in_use: weakref.WeakValueDictionary[Any, "_Spool"] = weakref.WeakValueDictionary()
# These are kept for a manifest's next rows.
recent_spools: collections.deque["_Spool"] = collections.deque(maxlen=2)


class SpoolRequiredError(Exception):
    """A file needs a spool, and those are kept by the process that scores."""


class _Spool:
    """A recording's samples. A temporary file is deleted with the last `Audio` that reads it."""

    def __init__(self, max_sample_count: int) -> None:
        self._max_sample_count, self._lock = max_sample_count, threading.Lock()
        self._file: Any = io.BytesIO()
        self._frames = 0
        self._error: tuple[ErrorCode, str] | None = None

    @property
    def is_on_disk(self) -> bool:
        return not isinstance(self._file, io.BytesIO)

    def _write_bytes(self, content: memoryview) -> None:
        while content:
            content = content[self._file.write(content) :]

    def _append_part(self, part: Audio) -> None:
        self._frames += part.size
        self._format = part.sample_rate, part.channels, part.dtype
        is_long = self._frames * part.channels > self._max_sample_count
        with annotate_temporary_disk_full_error() if is_long else contextlib.nullcontext():
            if is_long and not self.is_on_disk:
                content = memoryview(self._file.getvalue())
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                self._write_bytes(content)
            self._write_bytes(np.ascontiguousarray(part.source).data.cast("B"))

    def _fill(self, parts: Iterator[Audio]) -> None:
        try:
            for part in parts:
                self._append_part(part)
        except AudioError as error:
            self._error = error.code, error.detail
        except WorkerCrash:
            self._error = CRASH
        except BaseException:
            self._file, self._frames = io.BytesIO(), 0
            raise

    def _read_range(self, start: int, stop: int) -> Iterator[np.ndarray]:
        _, channels, dtype = self._format
        for first in range(start, stop, BLOCK):
            block = np.empty((min(BLOCK, stop - first), channels), dtype)
            with self._lock:
                self._file.seek(first * block[0].nbytes)
                self._file.readinto(block.data)
            yield block

    def get_audio(self, parts: Iterator[Audio]) -> Audio:
        with self._lock:
            if not (self._frames or self._error):
                self._fill(parts)
        with _lock:
            if self.is_on_disk and self not in recent_spools:
                recent_spools.append(self)
        if self._error:
            raise AudioError(*self._error)
        rate, channels, dtype = self._format
        if self.is_on_disk:
            return Audio(self._read_range, rate, self._frames, channels, dtype)
        samples = np.frombuffer(self._file.getvalue(), dtype)
        return Audio.from_array(samples.reshape(-1, channels), rate)


def decode_in_worker(
    max_sample_count: int, decode: Callable[..., Iterator[Audio]], *arguments: Hashable
) -> Audio:
    """Run `decode(*arguments)` in a worker, and join the parts that it yields.

    More than `max_sample_count` samples go to a temporary file, which equal `arguments` share
    while it is in use. If the worker crashes, this raises `AudioError`.
    """
    with _lock:
        spool = _in_use[arguments] = _in_use.get(arguments) or _Spool(max_sample_count)
    return spool.get_audio(run_in_worker(decode, *arguments))

"""Worker threads, for work that releases the GIL, as XLA and large NumPy copies do."""

import contextlib
import contextvars
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from jaxstoi.engine.processes import count_cores
from jaxstoi.engine.runtime import raise_if_forked, suspend_jax_contexts


class _Map(NamedTuple):
    """A call of `thread_map` that is in progress."""

    thread_count: int
    pending: list[Future[Any]]
    has_ended: threading.Event

    def is_saturated(self) -> bool:
        """Return whether it has a thread for each core, and a task that waits for one."""
        is_waiting = any(not (future.running() or future.done()) for future in self.pending[-1:])
        return is_waiting and self.thread_count >= count_cores()


class _MapStack(threading.local):
    maps: tuple[_Map, ...] = ()  # that this thread works for, from the outermost


_map_stack = _MapStack()


@functools.cache
def _get_pool(depth: int, thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Pools are kept, since starting threads takes a tenth of a call on a hundred utterances."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix="jaxstoi")


def cancel_and_wait(futures: Iterable[Future[Any]]) -> None:
    """Cancel the `futures` that have not started, and wait for the others to end."""
    wait([future for future in futures if not future.cancel()])


def _yield_until_cancelled[T](tasks: Iterable[T]) -> Iterator[T]:
    """Raise `CancelledError` once an outer map has failed or been interrupted."""
    for task in tasks:
        if any(outer.has_ended.is_set() for outer in _map_stack.maps):
            raise CancelledError
        yield task


def thread_map[T, R](
    function: Callable[[T], R], tasks: Iterable[T], thread_count: int = 0, ordered: bool = False
) -> Iterator[R]:
    """Yield `function(task)` for each of `tasks`, as they finish or else `ordered`.

    By default `thread_count` is the number of cores. A single task runs in the calling thread.
    Tasks are read only a few ahead. They run outside any JAX trace that the caller is in, but
    follow its x64 setting, default device and context variables. A task may call `thread_map`.
    """
    raise_if_forked()
    jax = sys.modules.get("jax")  # tables are written without it
    thread_count, is_nested = thread_count or count_cores(), bool(_map_stack.maps)
    # Reading ahead in an iterator of unknown length would delay its first task.
    can_read_ahead = isinstance(tasks, Sized) or is_nested
    is_serial, tasks = is_nested and thread_count == 1, _yield_until_cancelled(tasks)
    first_tasks = list(itertools.islice(tasks, 2 if can_read_ahead and not is_serial else 0))
    if can_read_ahead and len(first_tasks) < 2:
        for task in itertools.chain(first_tasks, tasks):
            with suspend_jax_contexts():
                result = function(task)
            yield result
        return
    pending = list[Future[R]]()
    maps = (*_map_stack.maps, _Map(thread_count, pending, threading.Event()))
    pool = _get_pool(len(maps), thread_count, os.getpid())
    contexts = {c: c.value for c in (jax.enable_x64, jax.default_device)} if jax else {}

    def run_task(task: T) -> R:
        _map_stack.maps = maps
        with contextlib.ExitStack() as stack:
            for context, value in contexts.items():
                stack.enter_context(context(value))
            return function(task)

    def pop_result() -> R:
        is_next = ordered or len(pending) == 1
        future = pending[0] if is_next else wait(pending, return_when=FIRST_COMPLETED).done.pop()
        result = future.result()
        pending.remove(future)
        return result

    try:
        for task in itertools.chain(first_tasks, tasks):
            if not pending and any(outer.is_saturated() for outer in maps[:-1]):
                yield function(task)  # no core is idle, and this one has the data in its cache
                continue
            pending.append(pool.submit(contextvars.copy_context().run, run_task, task))
            if len(pending) >= 2 * thread_count:
                yield pop_result()
        while pending:
            yield pop_result()
    finally:
        maps[-1].has_ended.set()
        # Running tasks may be using files that the caller is about to close.
        cancel_and_wait(pending)

"""How much work goes to this host's devices at once, and in which form."""

import itertools
from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple

import jax

from jaxstoi.engine.processes import count_cores
from jaxstoi.engine.runtime import is_jax_initialized, raise_if_forked
from jaxstoi.engine.threads import thread_map

_CPU_CHUNK_SECONDS = 66.0  # hides Python's overhead, and stays in the last-level cache
# A small job gets small chunks, since empty rows cost as much as full ones.
_VECTORIZED_CHUNK_SECONDS = (8.192, 32.768, 131.072, 524.288, 2097.152)
_BYTES_PER_SECOND = 16e6  # of device memory: a second of audio takes 2 MB while it is scored
_THREADS_PER_DEVICE = 4  # so that chunks are filled and sent while another is computed


class Layout(NamedTuple):
    """How chunks of items are sized, and where they run."""

    devices: tuple[Any, ...]  # chunks are assigned round-robin
    is_vectorized: bool  # whether a chunk's items are vectorized, or else sequential
    chunk_durations: tuple[float, ...]  # that a chunk may have, in seconds, ascending
    max_item_seconds: float  # a longer item is scored blockwise
    block_frame_count: int  # in each block of such an item
    thread_count: int  # chunks in flight
    short_item_seconds: float = 0.0  # on one CPU, items up to this long get a separate program
    is_single_item: bool = False  # whether the job is one recording, for which latency counts

    @property
    def max_chunk_seconds(self) -> float:
        """The most audio in a chunk."""
        return self.chunk_durations[-1]

    @property
    def core_count(self) -> int:
        """The cores that its threads keep busy. One more thread covers waits for the GIL."""
        return max(self.thread_count - 1, 1)


def list_local_devices() -> tuple[Any, ...]:
    """Return the device that `jax.default_device` names, or else all local ones."""
    raise_if_forked()
    default = jax.default_device.value
    is_device = default is not None and not isinstance(default, str)
    return (default,) if is_device else tuple(jax.local_devices(backend=default))


def put_on_device[T](arrays: T) -> T:
    """Return `arrays` on the device, if JAX has started. Hosts must join before it does."""
    if not is_jax_initialized():
        return arrays
    raise_if_forked()
    with jax.ensure_compile_time_eval():
        return jax.device_put(arrays)


def is_on_cpu() -> bool:
    return list_local_devices()[0].platform == "cpu"


def get_local_layout() -> Layout:
    """Return the layout for all local devices, or the one that `jax.default_device` names."""
    devices = list_local_devices()
    if not is_on_cpu():
        return build_accelerator_layout(
            devices, (devices[0].memory_stats() or {}).get("bytes_limit", 8e9)
        )
    is_vectorized = len(devices) > 1
    chunk_durations = _VECTORIZED_CHUNK_SECONDS[:2] if is_vectorized else (_CPU_CHUNK_SECONDS,)
    return Layout(
        devices,
        is_vectorized,
        chunk_durations,
        32.768,
        block_frame_count=2048,
        thread_count=count_cores() + 1,
    )


def build_accelerator_layout(devices: tuple[Any, ...], memory: float) -> Layout:
    """Return the layout for accelerators that have `memory` bytes each."""
    chunk_durations = tuple(
        max_chunk_seconds
        for max_chunk_seconds in _VECTORIZED_CHUNK_SECONDS
        if max_chunk_seconds * _BYTES_PER_SECOND <= memory
    )
    thread_count = max(_THREADS_PER_DEVICE * len(devices), count_cores() // 2)
    return Layout(
        devices, True, chunk_durations or _VECTORIZED_CHUNK_SECONDS[:1], 131.072, 8192, thread_count
    )


def dispatch_tasks(function: Callable[[Any], None], tasks: Iterable[Any], layout: Layout) -> None:
    """Run `tasks` on the threads of `layout`, with each of its devices in turn as the default."""

    def run_task(pair: tuple[Any, Any]) -> None:
        with jax.default_device(pair[0]):
            function(pair[1])

    pairs = zip(itertools.cycle(layout.devices), tasks)
    for _ in thread_map(
        run_task, [*pairs] if isinstance(tasks, Sized) else pairs, layout.thread_count
    ):
        pass

"""Applying a function of one item to a batch: sequentially on the CPU, else vectorized."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxstoi.dsp.numerics import precision
from jaxstoi.dsp.platforms import run_on_one_core, select_by_platform
from jaxstoi.engine import devices
from jaxstoi.engine.measure import Clip, Measure
from jaxstoi.engine.multicore import map_on_cores
from jaxstoi.engine.typing import PyTree


class VectorizationWidth(NamedTuple):
    """How many items of a batch to vectorize; None for all."""

    cpu: int | None = None
    accelerator: int | None = None

    @classmethod
    def choose(
        cls, measure: Measure, seconds: float, signals: Iterable[Any] = ()
    ) -> "VectorizationWidth":
        """Return the widths for items of `seconds` each, or no limits if XLA shards `signals`."""
        meshes = (jax.typeof(s).sharding.mesh for s in signals if isinstance(s, jax.Array))
        if any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes):
            return cls()
        layout = devices.get_local_layout()
        accelerator_width = (
            max(1, int(layout.max_chunk_seconds / measure.memory_factor / seconds))
            if layout.is_vectorized
            else None
        )
        # The CPU's loop over single items would copy a batch that `in_shardings` has split.
        cpu_width = (
            max(1, int(measure.cpu_batch_seconds / seconds)) if jax.device_count() == 1 else None
        )
        return cls(cpu_width, accelerator_width)


def _map_in_groups(function: Callable[[Clip], Any], clips: Clip, width: int | None) -> Any:
    batch = clips.length.shape
    count = math.prod(batch)
    if width is None or (count <= width and width > 1):
        for _ in batch:
            function = jax.vmap(function)
        return function(clips)
    # A last, smaller group would be compiled separately.
    size = next((n for n in range(width, width // 8, -1) if count % n == 0), width)
    if jax.device_count() > 1 and count % size == 0:
        # A tracer does not show `in_shardings`. Strided groups keep each item on its device.
        shape = size, count // size
        groups = jax.tree.map(
            lambda leaf: leaf.reshape(*shape, *leaf.shape[len(batch) :]).swapaxes(0, 1), clips
        )
        results = lax.map(jax.vmap(function), groups)
        return jax.tree.map(
            lambda leaf: leaf.swapaxes(0, 1).reshape(*batch, *leaf.shape[2:]), results
        )
    flat = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[len(batch) :]), clips)
    results = lax.map(function, flat, batch_size=None if size == 1 else size)
    return jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[1:]), results)


def map_items(
    function: Any,
    clips: Clip,
    width: VectorizationWidth,
    params: PyTree,
    uses_all_cores: bool = False,
) -> Any:
    """Return `function(clip, params)` along all leading axes of `clips`.

    With `uses_all_cores` a single CPU device runs `map_on_cores`, whose derivative is slow.
    """

    def map_in_groups(group_size: int | None) -> Any:
        return _map_in_groups(lambda clip: function(clip, params), clips, group_size)

    def map_on_cpu() -> Any:
        if uses_all_cores and width.cpu and precision.value == "full":
            return map_on_cores(function, clips, params, clips.length.shape)
        return run_on_one_core(lambda: map_in_groups(width.cpu))

    return select_by_platform(cpu=map_on_cpu, default=lambda: map_in_groups(width.accelerator))

"""A batch's gradient, with its rows divided among one CPU's cores, or all devices and hosts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxstoi.dsp.platforms import for_cpu
from jaxstoi.engine import devices
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.processes import count_cores
from jaxstoi.engine.threads import thread_map

Weights = dict[str, Any]
Batch = tuple[Any, ...]  # a pytree of arrays whose first axis runs over rows
LossFunction = Callable[[Weights, Any], jax.Array]  # `loss(weights, batch)` is a sum over the rows
_BY_ROW, _REPLICATED = PartitionSpec("rows"), PartitionSpec()


@cached_jit("loss")
def _differentiate_on_core(
    loss: LossFunction, weights: Weights, batch: Batch
) -> tuple[jax.Array, Weights]:
    return jax.value_and_grad(loss)(weights, batch)


@functools.partial(jax.jit, static_argnames=("loss", "mesh"))
def _differentiate_on_mesh(
    loss: LossFunction, mesh: Mesh, weights: Weights, batch: Batch
) -> tuple[jax.Array, Weights]:
    def differentiate_shard(weights: Weights, shard: Batch) -> tuple[jax.Array, Weights]:
        local_weights = jax.lax.pcast(weights, "rows", to="varying")
        return jax.lax.psum(jax.value_and_grad(loss)(local_weights, shard), "rows")

    return jax.shard_map(
        differentiate_shard, mesh=mesh, in_specs=(_REPLICATED, _BY_ROW), out_specs=_REPLICATED
    )(weights, batch)


class Workers:
    """The threads or devices among which a batch's rows are divided."""

    def __init__(self) -> None:
        layout, is_single_host = devices.get_local_layout(), jax.process_count() == 1
        # XLA leaves cores idle within one program, so a single CPU runs a program on each core.
        self._is_threaded = is_single_host and not layout.is_vectorized
        self._mesh = Mesh(np.array(layout.devices if is_single_host else jax.devices()), ("rows",))
        self.count = count_cores() if self._is_threaded else self._mesh.size

    def round_up_row_count(self, row_count: int) -> int:
        """Round `row_count` up to a multiple of the number of devices."""
        return -(-row_count // self._mesh.size) * self._mesh.size

    def replicate_arrays(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Copy the pytree `arrays`, which must be equal on all hosts, to every device."""
        sharding = NamedSharding(self._mesh, _REPLICATED)
        return jax.tree.map(
            lambda a: jax.make_array_from_process_local_data(sharding, np.asarray(a), np.shape(a)),
            arrays,
        )

    def compute_gradients[Row](
        self,
        loss: LossFunction,
        weights: Weights,
        rows: Sequence[Row],
        load_rows: Callable[[Sequence[Row]], Batch],
    ) -> list[tuple[jax.Array, Weights]]:
        """Return partial values and gradients of `loss` at `weights`, which sum to those of `rows`.

        Each host calls `load_rows` only on the rows of its local devices.
        """
        if self._is_threaded:
            shard_size = -(-len(rows) // self.count)

            def run_shard(start: int) -> tuple[jax.Array, Weights]:
                shard = load_rows(rows[start:][:shard_size])
                return jax.block_until_ready(_differentiate_on_core(loss, weights, shard))

            # A fixed order makes the rounding of the sum reproducible.
            return list(thread_map(run_shard, range(0, len(rows), shard_size), ordered=True))
        shard_size, local_devices = len(rows) // self._mesh.size, set(self._mesh.local_devices)
        shard_indices = [n for n, d in enumerate(self._mesh.devices) if d in local_devices]
        local_batch = load_rows(
            [row for n in shard_indices for row in rows[n * shard_size : (n + 1) * shard_size]]
        )
        make_global_array = functools.partial(
            jax.make_array_from_process_local_data, NamedSharding(self._mesh, _BY_ROW)
        )
        with for_cpu(devices.is_on_cpu()):
            batch = jax.tree.map(make_global_array, local_batch)
            return [_differentiate_on_mesh(loss, self._mesh, weights, batch)]

"""A map over items that uses all CPU cores from inside a caller's `jit`.

XLA runs a program's loops one after another. So the map is lowered to a callback, in which a thread
for each core runs a small executable on a few items at a time.

The callback blocks a thread of JAX's CPU client. If the small executables needed that client's
threads too, enough concurrent callers would block them all and deadlock. They therefore run on a
second client, whose threads never wait for Python.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import ad, batching, mlir
from jaxlib import xla_client
from numpy.typing import ArrayLike

from jaxstoi.dsp.platforms import for_cpu, run_on_one_core
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.processes import count_cores
from jaxstoi.engine.threads import cancel_and_wait
from jaxstoi.engine.typing import PyTree

_TASK_SAMPLES = 2**17  # of each signal; scoring fewer would not hide Python's overhead


class _FlatFunction(NamedTuple):
    """`function(item, params)` on flattened arguments and results."""

    function: Callable[[Any, Any], Any]
    tree: Any  # of `(item, params)`
    item_leaf_count: int
    is_x64: bool  # the caller's setting, which may have changed by the time of lowering

    def map_serially(self, *leaves: jax.Array) -> list[Any]:
        """Return the outputs for items along the first axis, computed one by one."""

        def call(item_leaves: Sequence[Any]) -> list[Any]:
            arguments = self.tree.unflatten([*item_leaves, *leaves[self.item_leaf_count :]])
            return jax.tree.leaves(self.function(*arguments))

        return lax.map(call, leaves[: self.item_leaf_count])


@cached_jit("function")
def _run_task(function: _FlatFunction, leaves: Sequence[Any]) -> list[Any]:
    return function.map_serially(*leaves)


@functools.partial(jax.jit, static_argnames="function")
def _map_in_program(*leaves: jax.Array, function: _FlatFunction) -> list[Any]:
    with for_cpu(True), jax.enable_x64(function.is_x64):
        return run_on_one_core(lambda: function.map_serially(*leaves))


@functools.cache
def _start_workers(process_id: int) -> tuple[ThreadPoolExecutor, Any]:
    """Return the threads and the device that only callbacks use."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return ThreadPoolExecutor(count_cores(), "jaxstoi-callback"), client.local_devices()[0]


def _map_in_callback(*leaves: jax.Array, function: _FlatFunction) -> list[Any]:
    executor, device = _start_workers(os.getpid())
    item_count = len(leaves[0])
    sample_count = max(leaf.size for leaf in leaves[: function.item_leaf_count]) // item_count
    task_size = max(min(_TASK_SAMPLES // sample_count, item_count // count_cores()), 1)
    # The callback gets a random key as its data.
    key_types = {
        index: jax.random.key_impl(leaf)
        for index, leaf in enumerate(leaves)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }

    def run_all(
        context: object, output_buffers: Sequence[ArrayLike], *input_buffers: ArrayLike
    ) -> None:
        inputs, outputs = [*map(np.asarray, input_buffers)], [*map(np.asarray, output_buffers)]

        def run_task(start: int) -> None:
            # The last task overlaps the one before, so that all have one shape.
            first = min(start, item_count - task_size)
            items = [leaf[first : first + task_size] for leaf in inputs[: function.item_leaf_count]]
            with jax.enable_x64(function.is_x64), jax.default_device(device):
                arguments: list[Any] = [*items, *inputs[function.item_leaf_count :]]
                for index, key_type in key_types.items():
                    arguments[index] = jax.random.wrap_key_data(arguments[index], impl=key_type)
                results = _run_task(function, arguments)
            for output, result in zip(outputs, results, strict=True):
                output[start : first + task_size] = np.asarray(result)[start - first :]

        futures = [executor.submit(run_task, start) for start in range(0, item_count, task_size)]
        try:
            for future in futures:
                future.result()
        finally:
            # After an error or Ctrl-C, XLA frees the buffers that running tasks still use.
            cancel_and_wait(futures)

    data = (jax.random.key_data(x) if n in key_types else x for n, x in enumerate(leaves))
    return buffer_callback(run_all, _map_in_program.eval_shape(*leaves, function=function))(*data)


# This is `jax.extend.core.Primitive`, whose module takes 40 ms to import.
_map_primitive = type(lax.neg_p)("jaxstoi_map_on_cores")
_map_primitive.multiple_results = True
_map_primitive.def_impl(_map_in_program)


@_map_primitive.def_abstract_eval
def _infer_output_types(*input_types: jax.core.ShapedArray, function: _FlatFunction) -> Any:
    return _map_in_program.trace(*input_types, function=function).jaxpr.out_avals


def _lower_map(context: Any, *operands: object, function: _FlatFunction) -> Any:
    """An exported program cannot hold a callback, and one item or one core gains nothing by it."""
    is_serial = (
        context.module_context.lowering_parameters.for_export
        or min(context.avals_in[0].shape[0], count_cores()) < 2
    )
    implementation = _map_in_program if is_serial else _map_in_callback
    with jax.enable_x64(function.is_x64):
        return mlir.lower_fun(implementation)(context, *operands, function=function)


def _differentiate_map(
    primals: Sequence[jax.Array], tangents: Sequence[object], *, function: _FlatFunction
) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_map_in_program, function=function), tuple(primals), tangents)


def _batch_map(
    axis: Any, leaves: Sequence[jax.Array], axes: Sequence[int | None], *, function: _FlatFunction
) -> Any:
    """A caller's `vmap` adds items to the map, or is a loop around it if it maps `params`."""
    bind, count = (
        functools.partial(_map_primitive.bind, function=function),
        function.item_leaf_count,
    )
    if all(index is None for index in axes):
        outputs = bind(*leaves)
        return outputs, [None] * len(outputs)
    if any(index is not None for index in axes[count:]):
        count = len(leaves)
    mapped = [
        batching.bdim_at_front(leaf, index, axis.size)
        for leaf, index in zip(leaves[:count], axes, strict=False)
    ]
    if count > function.item_leaf_count:
        outputs = lax.map(lambda row: bind(*row), mapped)
    else:
        outputs = bind(*(lax.collapse(leaf, 0, 2) for leaf in mapped), *leaves[count:])
        outputs = [x.reshape(*mapped[0].shape[:2], *x.shape[1:]) for x in outputs]
    return outputs, [0] * len(outputs)


mlir.register_lowering(_map_primitive, _lower_map)
ad.primitive_jvps[_map_primitive] = _differentiate_map
batching.fancy_primitive_batchers[_map_primitive] = _batch_map


def map_on_cores(
    function: Callable[[Any, Any], Any], items: PyTree, params: PyTree, batch_shape: tuple[int, ...]
) -> Any:
    """Return `function(item, params)` for each item, on the CPU.

    Args:
        function: It must be hashable, and must not close over tracers.
        items: A pytree of arrays whose leading axes are `batch_shape`, as the result's are.
        params: A pytree of arrays that all items share.
        batch_shape: It may be empty.
    """
    rank, item_count = len(batch_shape), math.prod(batch_shape)
    items = jax.tree.map(lambda leaf: leaf.reshape(item_count, *leaf.shape[rank:]), items)
    output_tree: Any = jax.tree.structure(
        jax.eval_shape(lambda xs, p: lax.map(lambda x: function(x, p), xs), items, params)
    )
    leaves, tree = jax.tree.flatten((items, params))
    flat_function = _FlatFunction(function, tree, len(jax.tree.leaves(items)), jax.enable_x64.value)
    outputs = _map_primitive.bind(*leaves, function=flat_function)
    return output_tree.unflatten([x.reshape(batch_shape + x.shape[1:]) for x in outputs])

"""Blockwise evaluation on the CPU, with blocks that fit in the cache."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstoi.dsp.platforms import prevent_fusion, select_by_platform

VECTOR_LANES = 16  # elements in a CPU vector register; a partial vector is much slower


def compute_in_blocks[T](
    step: Callable[[Array | int, int], T],
    size: int,
    valid_count: Array | None,
    block_size: int,
    axis: int = -1,
    margin: int = 0,
    buffer: T | None = None,
) -> T:
    """Return indices 0 to `size` along `axis` of the arrays that `step(start, count)` slices.

    If `valid_count` is None, `step` is called once. Otherwise a loop computes `valid_count`
    indices, `block_size` at a time, and the rest are undefined. That program serves all lengths at
    a cost proportional to `valid_count`, but has no reverse-mode derivative. The result has
    `margin` zeros at each end. The loop overwrites `buffer`, an earlier result, which saves zeroing
    a new one.
    """

    def create_zeros(part: Array, count: int) -> Array:
        shape = list(part.shape)
        shape[axis] = count
        return jnp.zeros(shape, part.dtype)

    def add_margins(part: Array) -> Array:
        return jnp.concatenate([create_zeros(part, margin), part, create_zeros(part, margin)], axis)

    if valid_count is None:
        return jax.tree.map(add_margins, step(0, size)) if margin else step(0, size)
    compute_block = jax.jit(lambda start: step(start, block_size))

    def write_block(block_index: Array, outputs: T) -> T:
        start = jnp.minimum(block_index * block_size, size - block_size)
        update_slice = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=start + margin, axis=axis
        )
        return jax.tree.map(update_slice, outputs, compute_block(start))

    if buffer is None:
        parts = compute_block.eval_shape(jax.ShapeDtypeStruct((), jnp.int32))
        buffer = jax.tree.map(lambda part: create_zeros(part, size + 2 * margin), parts)
    return lax.fori_loop(
        jnp.int32(0), (valid_count + block_size - 1) // block_size, write_block, buffer
    )


def apply_in_windows(
    function: Callable[..., Array],
    arrays: Sequence[Array],
    lookahead: int,
    max_block_size: int,
    axis: int,
    unit: int = 1,
) -> Array:
    """Return `function(*arrays)`, whose output n along `axis` reads inputs n to n + `lookahead`.

    The CPU computes at most `max_block_size` outputs at a time, in multiples of `unit`. For a
    gradient it recomputes each window, which is cheaper than storing its residuals.
    """
    size = arrays[0].shape[axis] - lookahead
    block_count = -(-size // max_block_size)
    if block_count == 1:
        return function(*arrays)
    block_size = unit * -(-max(-(-size // block_count), lookahead) // unit)

    def split_windows(array: Array) -> Array:
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, (block_count + 1) * block_size - size - lookahead)
        shape = (*array.shape[:axis], block_count + 1, block_size, *array.shape[axis + 1 :])
        blocks = jnp.moveaxis(prevent_fusion(jnp.pad(array, padding)).reshape(shape), axis, 0)
        overlaps = lax.slice_in_dim(blocks[1:], 0, lookahead, axis=axis + 1)
        return jnp.concatenate(prevent_fusion([blocks[:-1], overlaps]), axis + 1)

    def apply_sequentially() -> Array:
        apply_to_window = jax.checkpoint(lambda windows: function(*windows), prevent_cse=False)
        results = jnp.moveaxis(lax.map(apply_to_window, [*map(split_windows, arrays)]), 0, axis)
        return lax.slice_in_dim(lax.collapse(results, axis, axis + 2), 0, size, axis=axis)

    return select_by_platform(cpu=apply_sequentially, default=lambda: function(*arrays))

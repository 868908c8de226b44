"""Padding signals to one of a few lengths, so that a new length seldom needs a new program."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

UNIT_SECONDS = 1.024
# Copying this many bytes to the host and back costs as much as compiling.
_DEVICE_PADDING_MIN_BYTES = 2**28


def compute_bucket_length(length: int, sample_rate: int) -> int:
    """Return the size that `length` is padded to: 1.024 s times a power of root 2."""
    unit = UNIT_SECONDS * sample_rate
    step = math.ceil(2 * math.log2(length / unit))
    return max(math.ceil(unit * 2 ** (step / 2)), length)


def can_be_padded(signal: Any) -> bool:
    """Return whether `signal` is concrete, as outside `jit`, with each row on one device."""
    if isinstance(signal, jax.core.Tracer):
        signal = signal.to_concrete_value()
    if not isinstance(signal, jax.Array):
        return signal is not None
    has_whole_rows = signal.sharding.shard_shape(signal.shape)[-1:] == signal.shape[-1:]
    return has_whole_rows and signal.is_fully_addressable


@functools.lru_cache(maxsize=256)
def _get_call_counter(shape: tuple[int, ...], dtype: np.dtype) -> Iterator[int]:
    return itertools.count(1)


def pad_signal(signal: Any, size: int) -> Any:
    """Return `signal` zero-padded to `size` samples, on its own device.

    Even padding needs a small program for each shape. So a device array is padded on the host,
    until transfers of its shape have cost as much as compiling that program would.
    """
    widths = [(0, 0)] * (signal.ndim - 1) + [(0, size - signal.shape[-1])]
    if size == signal.shape[-1]:
        return signal
    if isinstance(signal, np.ndarray):
        return np.pad(signal, widths)
    transferred_bytes = (
        next(_get_call_counter(signal.shape, signal.dtype)) * signal.size * signal.dtype.itemsize
    )
    if isinstance(signal, jax.core.Tracer) or transferred_bytes > _DEVICE_PADDING_MIN_BYTES:
        return jnp.pad(signal, widths)
    sharding = signal.sharding if signal.committed else None
    return jax.device_put(np.pad(jax.device_get(signal), widths), sharding)

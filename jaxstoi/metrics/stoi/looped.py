"""The front end for one CPU, in cache-sized blocks.

Every loop stops at the item's length, so one program serves all lengths and spends no time on
padding or on silent frames.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.numerics import compute_peak
from jaxstoi.dsp.resample import WindowPlan, compute_resampled_length, plan_windows, resample_window
from jaxstoi.engine.measure import Clip, Role
from jaxstoi.metrics.stoi.front_end import FrontEnd, remove_silence

_BLOCK_SECONDS = 1.024


def plan_block_group(sample_rate: int, min_hop: int) -> WindowPlan:
    """Return windows that span several blocks and resample to complete half-frames.

    Their hop is the smallest such one that has at least `min_hop` samples at `sample_rate`.
    """
    size, hop, lead = plan_windows(sample_rate, _BLOCK_SECONDS * sample_rate)
    output_size = compute_resampled_length(hop, sample_rate)
    count = next(n for n in itertools.count(-(-min_hop // hop)) if n * output_size % HOP == 0)
    return WindowPlan(size + (count - 1) * hop, count * hop, lead)


def create_scratch(sample_rate: int, max_length: int, dtype: np.dtype) -> Array:
    """Return a buffer for `max_length` samples once resampled. Half-frames are a view of it."""
    size, hop, _ = plan_windows(sample_rate, _BLOCK_SECONDS * sample_rate)
    block = jax.eval_shape(lambda: resample_window(jnp.zeros(size, dtype), sample_rate))
    return jnp.zeros((plan_block_group(sample_rate, max_length).hop // hop, *block.shape), dtype)


def resample_blocks(
    read: Callable[[Array, int], Array], length: Array, sample_rate: int, scratch: Array
) -> tuple[Array, Array]:
    """Resample `length` samples of `read(start, count)` into `scratch`; return it and its peak."""
    size, hop, lead = plan_windows(sample_rate, _BLOCK_SECONDS * sample_rate)

    def write_block(block_index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        block = resample_window(read(block_index * hop - lead, size), sample_rate)
        written = lax.dynamic_update_index_in_dim(state[0], block, block_index, 0)
        # Read from `written`, or XLA would sum the resampler's terms a second time.
        stored = lax.dynamic_index_in_dim(written.reshape(len(written), -1), block_index)
        return written, jnp.maximum(state[1], compute_peak(stored))

    state = scratch, jnp.zeros((), scratch.dtype)
    return lax.fori_loop(jnp.int32(0), (length + hop - 1) // hop, write_block, state)


def build_looped_front_end(
    scratch: dict[Role, Array], clip: Clip, sample_rate: int
) -> tuple[dict[Role, Array], FrontEnd]:
    """Return the `scratch` arrays to reuse for the next item, and the front end of `clip`."""
    resampled, peaks = {}, {}
    for role, read in clip.signals.items():
        resampled[role], peaks[role] = resample_blocks(
            read, clip.length, sample_rate, scratch[role]
        )
    return resampled, remove_silence(resampled, peaks, clip.length, sample_rate, is_looped=True)

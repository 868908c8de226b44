"""SRMR's sample-level removal of pauses, for a fixed shape and for a stream of blocks."""

from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

_ACTIVITY_THRESHOLD = 1e-5**0.5  # relative to the peak
_MAX_GAP_SECONDS = 0.05


def remove_pauses(
    signal: Float[Array, " time"], peak: Float[Array, ""], sample_rate: int
) -> tuple[Float[Array, " time+1"], Int[Array, ""]]:
    """Return `signal` without its pauses, followed by arbitrary padding, and its new length.

    A pause is over 50 ms at 50 dB or more below `peak`. The toolbox keeps a gap if it is the only
    one, and repeats the sample at its start.
    """
    size, is_active = signal.size, jnp.abs(signal) > _ACTIVITY_THRESHOLD * peak
    indices = jnp.arange(size, dtype=jnp.int32)
    previous_active = lax.cummax(jnp.where(is_active, indices, -1))
    next_active = lax.cummin(jnp.where(is_active, indices, size), reverse=True)
    is_interior = (previous_active >= 0) & (next_active < size)
    is_in_gap = is_interior & (
        next_active - previous_active > round(_MAX_GAP_SECONDS * sample_rate)
    )
    is_gap_start = is_in_gap & (indices == previous_active + 1)
    has_single_gap = is_gap_start.sum() == 1
    is_kept = is_interior & (has_single_gap | ~is_in_gap)
    output_counts = jnp.cumsum(
        is_kept.astype(jnp.int32) + (has_single_gap & is_gap_start).astype(jnp.int32),
        dtype=jnp.int32,
    )
    # The one output index that the scatter does not write holds the repeated sample.
    source_indices = jnp.full(size + 1, jnp.argmax(is_gap_start) - 1, jnp.int32)
    source_indices = source_indices.at[jnp.where(is_kept, output_counts - 1, size + 1)].set(
        indices, mode="drop"
    )
    return signal.at[source_indices].get(mode="clip"), output_counts[-1]


def find_active_runs(
    blocks: Iterable[np.ndarray], peak: float, sample_rate: int
) -> list[list[int]]:
    """Return `[start, stop]` of each run of samples in `blocks` that `remove_pauses` would keep.

    `peak` is the maximum magnitude of the whole signal.
    """
    runs: list[list[int]] = []
    offset, max_gap = 0, round(_MAX_GAP_SECONDS * sample_rate)
    for block in blocks:
        active_indices = offset + np.flatnonzero(np.abs(block) > _ACTIVITY_THRESHOLD * peak)
        offset += block.size
        if not active_indices.size:
            continue
        for run in np.split(active_indices, np.flatnonzero(np.diff(active_indices) > max_gap) + 1):
            if not runs or run[0] - runs[-1][1] >= max_gap:
                runs.append([int(run[0]), 0])
            runs[-1][1] = int(run[-1]) + 1
    if len(runs) == 2:
        runs[1][0] = runs[0][1] - 1
    return runs


def extract_runs(blocks: Iterable[np.ndarray], runs: list[list[int]]) -> Iterator[np.ndarray]:
    """Yield the samples of `blocks` that lie in the `[start, stop]` ranges of `runs`."""
    offset, (starts, stops) = 0, np.reshape(runs, (-1, 2)).T
    for block in blocks:
        overlapping = slice(
            np.searchsorted(stops, offset, "right"),
            np.searchsorted(starts, offset + block.size),
        )
        for start, stop in runs[overlapping]:
            yield block[max(start - offset, 0) : stop - offset]
        offset += block.size

"""Framing and silence removal at a fixed shape.

Frames overlap by half, so a signal at 10 kHz is stored as rows of half a frame: frame i is rows
i and i + 1.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxstoi.dsp.numerics import matmul
from jaxstoi.dsp.platforms import prevent_fusion

HOP = 128
FRAME_SIZE = 2 * HOP
DYNAMIC_RANGE_DB = 40
_SUSTAIN_FRAMES = 8  # between the three frames that define a sustained level
_MIN_SUSTAINED_RATIO = 1e-8  # relative to the maximum frame energy
# MATLAB's hanning(256), which has no zero end points, as its rising and its falling half.
WINDOW = np.hanning(FRAME_SIZE + 2)[1:-1].reshape(2, HOP)


def count_frames[T: (int, Array)](length: T) -> T:
    """Return the frame count of `length` samples, if positive.

    As in pystoi, a frame that ends exactly at `length` is excluded.
    """
    return (length - 1) // HOP - 1


def split_half_frames(signal: Float[Array, " time"]) -> Float[Array, "frames+1 128"]:
    """Return the complete half-frames of `signal` as rows."""
    return signal[: signal.size // HOP * HOP].reshape(-1, HOP)


def compute_half_energies(halves: Float[Array, "rows 128"]) -> tuple[Array, ...]:
    """Return the energy of each row of `halves` under the rising and the falling half-window."""
    # On the CPU two products with a vector take a third of the time of one with two columns.
    return tuple(matmul(halves * halves, half) for half in (WINDOW**2).astype(halves.dtype))


def compute_frame_energies(halves: Float[Array, "frames+1 128"]) -> Float[Array, " frames"]:
    """Return the sum of squares of each windowed frame of `halves`."""
    rising, falling = compute_half_energies(halves)
    return rising[:-1] + falling[1:]


def find_level_energy[T: (np.ndarray, Array)](energies: T, use_sustained_level: bool = False) -> T:
    """Return the frame energy that defines a signal's level: `energies.max()`, as in STOI.

    With `use_sustained_level` it is the highest energy that three frames 0.1 s apart all reach,
    which a transient cannot raise. If that is negligible, the maximum is used.
    """
    xp, max_energy = energies.__array_namespace__(), energies.max()
    if not use_sustained_level or energies.size <= 2 * _SUSTAIN_FRAMES:
        return max_energy
    outer_minima = xp.minimum(energies[: -2 * _SUSTAIN_FRAMES], energies[2 * _SUSTAIN_FRAMES :])
    sustained_energy = xp.minimum(outer_minima, energies[_SUSTAIN_FRAMES:-_SUSTAIN_FRAMES]).max()
    return xp.where(
        sustained_energy > max_energy * _MIN_SUSTAINED_RATIO, sustained_energy, max_energy
    )


def is_speech[T: (np.ndarray, Array)](energies: T, use_sustained_level: bool = False) -> T:
    """Return which `energies` are within 40 dB of `find_level_energy`: none, if all are zero."""
    return energies > find_level_energy(energies, use_sustained_level) * 10 ** (
        -DYNAMIC_RANGE_DB / 10
    )


def find_kept_frames(
    is_kept: Bool[Array, " frames"],
) -> tuple[Int[Array, " frames"], Int[Array, ""]]:
    """Return the indices at which `is_kept` is true, padded with zeros, and their count."""
    rank = jnp.cumsum(is_kept, dtype=jnp.int32)
    indices = jnp.arange(is_kept.size, dtype=jnp.int32)
    destinations = jnp.where(is_kept, rank - 1, is_kept.size)
    return jnp.zeros_like(indices).at[destinations].set(indices, mode="drop"), rank[-1]


def overlap_add(
    halves: Float[Array, "rows 128"],
    frame_indices: Int[Array, " frames"],
    row_indices: Int[Array, " count"],
) -> Float[Array, "count 128"]:
    """Window and overlap-add the frames of `halves` at `frame_indices`; return `row_indices`."""
    rising, falling = WINDOW.astype(halves.dtype)
    starting, ending = (
        frame_indices.at[indices].get(mode="clip")
        for indices in (row_indices, jnp.maximum(row_indices - 1, 0))
    )
    # One gather for both halves makes the gradient one scatter.
    gathered = halves.at[prevent_fusion(jnp.stack([starting, ending + 1]))].get(
        mode="promise_in_bounds"
    )
    first, second = jnp.unstack(prevent_fusion(gathered))
    return first * rising[None] + jnp.where(row_indices[:, None] > 0, second * falling[None], 0)

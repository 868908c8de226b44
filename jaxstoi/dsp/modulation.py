"""Modulation magnitude spectra of envelope segments (eqs. 3 and 4 of the NI-STOI paper).

Of a segment's 30 modulation bins, bin 0 is zero once the mean is removed, and bins 16 to 29 mirror
14 to 1. So spectra are stored *folded*: bins 1 to 15, with the mirrored ones times root 2. Folding
preserves inner products between spectra. Centring changes only bin 0, so it is omitted.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxstoi.dsp.numerics import apply_matrix, compute_inverse_norm, safe_sqrt
from jaxstoi.dsp.platforms import compute_partial_jvp, prevent_fusion
from jaxstoi.dsp.segments import (
    SEGMENT_FRAMES,
    compute_moments,
    slice_segment_frame,
    stack_segments,
)

BIN_COUNT = SEGMENT_FRAMES // 2


def _build_fold_matrix() -> Float[np.ndarray, "30 15"]:
    bins = np.arange(SEGMENT_FRAMES)
    is_same_bin = np.minimum(bins, SEGMENT_FRAMES - bins)[:, None] == np.arange(1, BIN_COUNT + 1)
    return is_same_bin / np.sqrt(is_same_bin.sum(0))


FOLD = (
    _build_fold_matrix()
)  # orthonormal columns: `spectrum @ FOLD` folds, `folded @ FOLD.T` unfolds
_ANGLES = (
    2
    * np.pi
    / SEGMENT_FRAMES
    * np.outer(np.arange(1, BIN_COUNT + 1), np.arange(SEGMENT_FRAMES) - 14.5)
)
# Shape (cos/sin, bins, frames). Time counts from the segment's centre, which shifts only the phase.
_DFT_BASIS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)]) * FOLD.sum(0)[:, None]


def compute_magnitudes(envelopes: Float[Array, "15 frames"]) -> Float[Array, "bins 15 segments"]:
    """Return the folded magnitude spectra of all segments of `envelopes`."""
    stacked = stack_segments(envelopes).reshape(SEGMENT_FRAMES, -1)
    parts = apply_matrix(_DFT_BASIS.reshape(-1, SEGMENT_FRAMES), stacked)
    real, imaginary = jnp.unstack(parts.reshape(2, BIN_COUNT, len(envelopes), -1))
    return safe_sqrt(real * real + imaginary * imaginary)


def compute_normalized_spectra(
    envelopes: Float[Array, "15 frames"],
) -> Float[Array, "bins 15 segments"]:
    """Eq. 3: return the magnitudes of `envelopes`, divided by each uncentred segment's norm."""
    return (
        compute_magnitudes(envelopes)
        * compute_inverse_norm(compute_moments(envelopes).energy)[None]
    )


@jax.jit
def _sum_weighted_frames(weights: list[Array], frames: list[Array]) -> Array:
    return functools.reduce(lax.add, map(lax.mul, weights, frames))


@jax.custom_jvp
def sum_weighted_magnitudes(
    envelopes: Float[Array, "15 frames"], weights: Float[Array, "bins 15"]
) -> Float[Array, "15 segments"]:
    """Return the inner product of `compute_magnitudes(envelopes)` with `weights`, per band.

    It is one pass over shifted slices, which stores neither the segments nor their spectra. The
    cosines need only a segment's even part, and the sines its odd part.
    """
    envelopes, weights = prevent_fusion((envelopes, weights))
    pairs = [
        (slice_segment_frame(envelopes, n), slice_segment_frame(envelopes, SEGMENT_FRAMES - 1 - n))
        for n in range(BIN_COUNT)
    ]
    even, odd = [a + b for a, b in pairs], [a - b for a, b in pairs]
    cosines, sines = _DFT_BASIS[..., :BIN_COUNT].astype(envelopes.dtype)
    terms = (
        jnp.sqrt(
            _sum_weighted_frames(list(cosine), even) ** 2
            + _sum_weighted_frames(list(sine), odd) ** 2
        )
        * weight[:, None]
        for cosine, sine, weight in zip(cosines, sines, jnp.unstack(weights), strict=True)
    )
    return prevent_fusion(functools.reduce(lax.add, terms))


@functools.partial(sum_weighted_magnitudes.defjvp, symbolic_zeros=True)
def _compute_weighted_magnitudes_jvp(
    primals: Sequence[Array], tangents: Sequence[object]
) -> tuple[Array, Array]:
    """Differentiate at `primals` via the spectra: as a product they compile and run far faster."""
    return compute_partial_jvp(
        lambda e, w: (compute_magnitudes(e) * w[..., None]).sum(0), primals, tangents
    )

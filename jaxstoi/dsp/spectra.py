"""The power spectra of windowed frames, as matrix products.

With time counted from the middle of the symmetric window, a bin's real part depends only on the
frame's even part, and its imaginary part on the odd part. Only half of each part is needed. An
accelerator then takes one product for each part. The CPU does better with two small consecutive
products, as in an FFT, and beats XLA's own FFT that way.
"""

from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstoi.dsp.frames import FRAME_SIZE, HOP, WINDOW
from jaxstoi.dsp.numerics import apply_matrix, matmul, sum_products
from jaxstoi.dsp.platforms import (
    define_transpose,
    prevent_fusion,
    select_by_platform,
    sum_short_axis,
    transpose_contiguous,
)

DFT_SIZE = 512
BINS = np.arange(7, 219)  # those that the third-octave bands cover
_GRID_SIZE, _HALF_GRID_SIZE = 16, 8  # a frame is a square of 16 rows of 16 samples
_PERIOD = DFT_SIZE // _GRID_SIZE


def _order_bins_by_class() -> np.ndarray:
    """Return the bins sorted by class: in a class, the phase step per row is equal up to sign.

    Each class is padded with unused bins.
    """
    bins = np.arange(14 * _GRID_SIZE)
    classes = np.minimum(bins % _PERIOD, -bins % _PERIOD) % _GRID_SIZE
    return bins[np.argsort(classes, kind="stable")]


ROW_BINS = _order_bins_by_class()  # the bin in each row of `compute_row_powers`
_ANGLES = 2 * np.pi / DFT_SIZE * np.outer(ROW_BINS, np.arange(HOP) - (FRAME_SIZE - 1) / 2)
_DFT_BASIS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])  # shape (cos/sin, slots, samples)


def _transform_in_one_stage(halves: Float[Array, "frames+1 128"]) -> tuple[Array, Array]:
    early, late = halves[:-1], halves[1:, ::-1]
    even, odd = (_DFT_BASIS * WINDOW[0]).astype(halves.dtype)
    return matmul(early + late, even.T).T, matmul(early - late, odd.T).T


def _factorize_basis() -> tuple[Float[np.ndarray, "1 16 2 8 1"], Float[np.ndarray, "2 16 14 16"]]:
    """Return two factors whose product applies `_DFT_BASIS` to the result of `_fold_frames`.

    A sample's angle is its row's plus its column's. By the angle sum identities, the first factor
    can sum over rows for a whole class, and the second over columns.
    """
    angles = 2 * np.pi / _PERIOD * (np.arange(_HALF_GRID_SIZE) - (_GRID_SIZE - 1) / 2)
    classes = np.arange(_GRID_SIZE)[:, None]
    # Class 0 holds the multiples of 16. The even ones need only cosines, and the odd only sines.
    rows = np.stack(
        [np.cos(classes * angles), np.sin(np.where(classes, classes, _GRID_SIZE) * angles)]
    )
    basis = _DFT_BASIS.reshape(2, _GRID_SIZE, -1, _HALF_GRID_SIZE, _GRID_SIZE)
    left, right = basis[..., :_HALF_GRID_SIZE], basis[..., : _HALF_GRID_SIZE - 1 : -1]
    by_sign = np.stack([left + right, left - right]) / 2
    by_sign[:, 1] = by_sign[::-1, 1].copy()  # in the odd part, the difference goes with cosines
    columns = np.einsum("qca,qpcsab->pcsqb", rows / (rows**2).sum(2, keepdims=True), by_sign)
    return rows.swapaxes(0, 1)[None, ..., None], columns.reshape(2, _GRID_SIZE, -1, _GRID_SIZE)


def _compute_corner_weights() -> Float[np.ndarray, "4 4 8 8 1"]:
    """Return the signed window weight of each of four mirrored samples in each of four sums."""
    window = WINDOW[0].reshape(_HALF_GRID_SIZE, _GRID_SIZE)
    left, right = window[:, :_HALF_GRID_SIZE], window[:, : _HALF_GRID_SIZE - 1 : -1]
    signs = np.array([[1, 1, 1, 1], [1, -1, -1, 1], [1, 1, -1, -1], [1, -1, 1, -1]])
    return (signs[..., None, None] * np.array([left, right] * 2)[:, None])[..., None]


_ROW_FACTOR, _COLUMN_FACTOR = _factorize_basis()
_CORNER_WEIGHTS = _compute_corner_weights()


def _fold_frames(halves: Float[Array, "frames+1 128"]) -> Float[Array, "4 8 8 frames"]:
    """Split each windowed frame of `halves` into parts that are even or odd in row and column."""
    samples = transpose_contiguous(halves).reshape(_HALF_GRID_SIZE, _GRID_SIZE, -1)
    early, late = samples[..., :-1], samples[::-1, ::-1, 1:]
    corners = (
        side[None, :, :_HALF_GRID_SIZE] for half in (early, late) for side in (half, half[:, ::-1])
    )
    return prevent_fusion(
        reduce(jnp.add, map(jnp.multiply, _CORNER_WEIGHTS.astype(halves.dtype), corners))
    )


def _unfold_frames(parts: Float[Array, "4 8 8 frames"]) -> Float[Array, "frames+1 128"]:
    """Apply the transpose of `_fold_frames` to `parts`."""
    padded = prevent_fusion(jnp.pad(parts, [(0, 0)] * 3 + [(1, 1)]))
    weights = _CORNER_WEIGHTS.astype(parts.dtype)

    def unfold_side(early: int, late: int) -> Any:
        mirrored = weights[late, :, ::-1]
        return sum(
            weights[early, n] * padded[n, ..., 1:] + mirrored[n] * padded[n, ::-1, :, :-1]
            for n in range(4)
        )

    samples = jnp.concatenate(prevent_fusion([unfold_side(0, 3), unfold_side(1, 2)[:, ::-1]]), 1)
    return transpose_contiguous(prevent_fusion(samples).reshape(HOP, -1))


_fold_with_transpose = define_transpose(_fold_frames, _unfold_frames)
_sum_over_rows = define_transpose(
    partial(sum_products, _ROW_FACTOR, axis=3), partial(sum_products, _ROW_FACTOR, axis=1)
)


def _transform_in_two_stages(
    halves: Float[Array, "frames+1 128"],
) -> Float[Array, "2 slots frames"]:
    frame_count = len(halves) - 1
    class_sums = _sum_over_rows(_fold_with_transpose(halves).reshape(2, 1, 2, _HALF_GRID_SIZE, -1))
    parts = apply_matrix(_COLUMN_FACTOR, class_sums.reshape(2, _GRID_SIZE, _GRID_SIZE, frame_count))
    return parts.reshape(2, -1, frame_count)


def compute_row_spectra(halves: Float[Array, "frames+1 128"]) -> tuple[Array, ...]:
    """Return the cosine and the sine products of each windowed frame of `halves`, at `ROW_BINS`."""
    return select_by_platform(
        cpu=lambda: jnp.unstack(_transform_in_two_stages(halves)),
        default=lambda: _transform_in_one_stage(halves),
    )


def compute_row_powers(halves: Float[Array, "frames+1 128"]) -> Float[Array, "slots frames"]:
    """Return the power of each windowed frame of `halves` in the DFT bins `ROW_BINS`."""
    return select_by_platform(
        cpu=lambda: sum_short_axis(jnp.square, 0, _transform_in_two_stages(halves))[0],
        default=lambda: jnp.add(*map(jnp.square, _transform_in_one_stage(halves))),
    )


def compute_bin_powers(halves: Float[Array, "frames+1 128"]) -> Float[Array, "frames bins"]:
    """Return the power of each windowed frame of `halves` in the DFT bins `BINS`."""
    return transpose_contiguous(
        prevent_fusion(compute_row_powers(halves))[np.argsort(ROW_BINS)[BINS]]
    )

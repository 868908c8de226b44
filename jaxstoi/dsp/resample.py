"""Resampling, by default to 10 kHz with pystoi's filter, as matrix products.

The input is split into blocks. One product gives each block's contribution to the few output blocks
within the filter's support, and those terms are then shifted and summed.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from numpy.polynomial import chebyshev

from jaxstoi.dsp.numerics import mask_padding, matmul
from jaxstoi.dsp.platforms import prevent_fusion, select_by_platform

RATE = 10_000

_REJECTION_DB = 60
# The minimum outputs per block. Narrow blocks multiply fewer zeros but produce more terms, which is
# faster on the CPU. On an accelerator, storing the terms costs more than the zeros do.
_CPU_MIN_OUTPUTS, _ACCELERATOR_MIN_OUTPUTS = 20, 80
_COLUMN_MULTIPLE = 32  # a product is fastest if its column count is a multiple of this
# The limits for resampling a period with one matrix: its outputs, and outputs times inputs.
_MAX_PERIOD_OUTPUTS, _MAX_PERIOD_MATRIX_SIZE = 400, 10**6
_PART_SIZE = 32  # outputs in each part of a longer period


# Maps `(up, down)` to the filter's taps per side, at `up` times the input rate, and Kaiser beta.
FilterDesign = Callable[[int, int], tuple[int, float]]


def design_octave_filter(up: int, down: int) -> tuple[int, float]:
    """Return pystoi's filter for `up` / `down`. Its transition band is a tenth of its passband."""
    half_length = math.ceil((_REJECTION_DB - 8) / (28.714 / (20 * max(up, down))))
    return half_length, 0.1102 * (_REJECTION_DB - 8.7)


def design_scipy_filter(up: int, down: int) -> tuple[int, float]:
    """Return the filter of `scipy.signal.resample_poly` for the factors `up` and `down`."""
    return 10 * max(up, down), 5.0


class _BlockPlan(NamedTuple):
    """The block size and the weights for resampling one block of input."""

    block_size: int  # in input samples: an integer number of periods of the rate ratio
    term_count: int  # input blocks that an output block depends on
    lead: int  # input samples between the filter's start and an output's time
    weights: "np.ndarray | _PolynomialParts"  # maps `term_count` blocks to one block's outputs


class _PolynomialParts(NamedTuple):
    """The weights for a long period: 44,101 Hz repeats once a second, too long for one matrix.

    A part of the output depends smoothly on the fraction of a sample at which it starts. So its
    matrix is a polynomial in that fraction, and all parts share the coefficients. Only the taps at
    the filter's two ends, where it jumps to zero, are stored for each output.
    """

    offsets: Int[np.ndarray, " parts"]  # the start index of each part's input in the block
    coefficients: Float[np.ndarray, "reach degrees*32"]
    bases: Float[np.ndarray, "parts degrees"]  # the polynomials' values at each part's fraction
    end_indices: Int[np.ndarray, "ends outputs"]
    end_taps: Float[np.ndarray, "ends outputs"]


class WindowPlan(NamedTuple):
    """Window i of a signal is `size` samples from `i * hop - lead` on, with zeros outside it."""

    size: int
    hop: int
    lead: int


def _compute_factors(sample_rate: int, target: int) -> tuple[int, int]:
    """Return `target / sample_rate` in lowest terms, as `(up, down)`."""
    divisor = math.gcd(target, sample_rate)
    return target // divisor, sample_rate // divisor


def compute_resampled_length(length: int, sample_rate: int, target: int = RATE) -> int:
    """Return the sample count at `target` Hz of `length` samples at `sample_rate`."""
    return -(-length * target // sample_rate)


def compute_traced_resampled_length(
    length: Int[Array, ""], sample_rate: int, target: int = RATE
) -> Int[Array, ""]:
    """Return `compute_resampled_length` in int32, where `length * target` would overflow."""
    up, down = _compute_factors(sample_rate, target)
    periods, remainder = jnp.divmod(length, down)
    coarse, coarse_remainder = jnp.divmod(remainder * (up // 128), down)
    return (
        periods * up
        + coarse * 128
        + (coarse_remainder * 128 + remainder * (up % 128) + down - 1) // down
    )


def _evaluate_low_pass(times: np.ndarray, up: int, down: int, design: FilterDesign) -> np.ndarray:
    """Return the unscaled Kaiser-windowed sinc at `times`, in samples of the upsampled signal."""
    half_length, beta = design(up, down)
    window = np.i0(beta * np.sqrt(np.maximum(1 - (times / half_length) ** 2, 0)))
    return np.where(np.abs(times) <= half_length, np.sinc(times / max(up, down)) * window, 0)


def _fit_polynomial_parts(up: int, down: int, lead: int, design: FilterDesign) -> _PolynomialParts:
    half_length, bandwidth = design(up, down)[0], min(up / down, 1) * np.pi / 4
    degree_count = next(n for n in itertools.count(2) if bandwidth**n / math.factorial(n) < 1e-13)
    offsets, fractions = np.divmod(np.arange(0, up, _PART_SIZE) * down, up)
    # The time from each input to each output of a part that starts exactly on a sample.
    times = (
        np.arange(_PART_SIZE) * down
        - (np.arange(-(-_PART_SIZE * down // up) + 2 * lead + 2)[:, None] - lead) * up
    )
    is_interior = (times >= -half_length) & (times + up <= half_length)
    nodes = chebyshev.chebpts1(degree_count)
    samples = (
        _evaluate_low_pass(times + (nodes[:, None, None] + 1) * (up / 2), up, down, design)
        * is_interior
    )
    fitted = np.linalg.solve(
        chebyshev.chebvander(nodes, degree_count - 1), samples.reshape(degree_count, -1)
    )
    coefficients = np.hstack(list(fitted.reshape(samples.shape)))
    ends = np.array([is_interior.argmax(0) - 1, len(is_interior) - is_interior[::-1].argmax(0)])[
        :, None
    ]
    end_times = np.arange(_PART_SIZE) * down - (ends - lead) * up + fractions[:, None]
    return _PolynomialParts(
        offsets,
        coefficients,
        chebyshev.chebvander(2 * fractions / up - 1, degree_count - 1),
        np.maximum(ends + offsets[:, None], 0).reshape(2, -1)[:, :up],
        _evaluate_low_pass(end_times, up, down, design).reshape(2, -1)[:, :up],
    )


@functools.lru_cache(maxsize=16)
def _compute_gain(up: int, down: int, design: FilterDesign) -> float:
    """Return the scale that gives the filter `design(up, down)` unit gain at 0 Hz.

    The taps are summed in blocks, because there may be 28 million.
    """
    half_length = design(up, down)[0]
    times = (
        np.arange(start, min(start + 2**16, half_length + 1))
        for start in range(1, half_length + 1, 2**16)
    )
    return up / (
        _evaluate_low_pass(np.zeros(1), up, down, design)[0]
        + 2 * sum(_evaluate_low_pass(t, up, down, design).sum() for t in times)
    )


@functools.lru_cache(maxsize=16)
def _plan_blocks(
    sample_rate: int, target: int, min_outputs: int, design: FilterDesign
) -> _BlockPlan:
    up, down = _compute_factors(sample_rate, target)
    half_length, gain = design(up, down)[0], _compute_gain(up, down, design)
    lead = half_length // up
    if up > _MAX_PERIOD_OUTPUTS or up * down > _MAX_PERIOD_MATRIX_SIZE:
        parts = _fit_polynomial_parts(up, down, lead, design)
        term_count = -(-(parts.offsets[-1] + len(parts.coefficients)) // down)
        return _BlockPlan(
            down,
            int(term_count),
            lead,
            parts._replace(bases=parts.bases * gain, end_taps=parts.end_taps * gain),
        )
    support_outputs, min_periods = -(-(2 * half_length + 1) // down) + 1, -(-min_outputs // up)
    # Add as many periods as fit in the same number of padded columns.
    period_count = min_periods + -(min_periods * up + support_outputs) % _COLUMN_MULTIPLE // up
    block_size = period_count * down
    term_count = 1 + -(-(2 * lead + 2) // block_size)
    times = (
        np.arange(period_count * up) * down
        - (np.arange(term_count * block_size)[:, None] - lead) * up
    )
    taps = _evaluate_low_pass(np.arange(-half_length - 1, half_length + 2), up, down, design) * gain
    return _BlockPlan(block_size, term_count, lead, taps.take(times + half_length + 1, mode="clip"))


def plan_windows(
    sample_rate: int,
    min_hop: float,
    target: int = RATE,
    min_outputs: int = _CPU_MIN_OUTPUTS,
    design: FilterDesign = design_octave_filter,
) -> WindowPlan:
    """Return windows for `resample_window`, with the smallest valid hop from `min_hop` samples."""
    if sample_rate == target:
        return WindowPlan(math.ceil(min_hop), math.ceil(min_hop), 0)
    block_size, term_count, lead, *_ = _plan_blocks(sample_rate, target, min_outputs, design)
    # With a multiple of 4 outputs, 32 hops are whole half-frames.
    unit = block_size * 4 // math.gcd(4, compute_resampled_length(block_size, sample_rate, target))
    hop = math.ceil(min_hop / unit) * unit
    return WindowPlan(hop + (term_count - 1) * block_size, hop, lead)


def resample_window(
    window: Float[Array, " time"],
    sample_rate: int,
    target: int = RATE,
    min_outputs: int = _CPU_MIN_OUTPUTS,
    design: FilterDesign = design_octave_filter,
) -> Float[Array, "rows columns"]:
    """Resample one hop from `window`. The result is in rows: XLA would not vectorise it flat."""
    if sample_rate == target:
        return window[None]
    block_size, term_count, _, weights = _plan_blocks(sample_rate, target, min_outputs, design)
    blocks = window.reshape(-1, block_size)
    row_count = len(blocks) - term_count + 1
    if isinstance(weights, _PolynomialParts):
        starts = jnp.arange(row_count, dtype=jnp.int32) * block_size
        resample_period = functools.partial(
            _resample_period, window, weights, term_count * block_size
        )
        batch_size = min(row_count, max(1, sample_rate // block_size))
        return select_by_platform(
            cpu=lambda: lax.map(resample_period, starts, batch_size=batch_size),
            default=lambda: jax.vmap(resample_period)(starts),
        )
    *leading, last = np.split(weights.astype(window.dtype), term_count)
    # The first outputs do not depend on the last block. Their columns are dropped to save padding.
    width = weights.shape[1]
    min_column_count = term_count * width - int(last.any(0).argmax())
    column_count = min_column_count + -min_column_count % _COLUMN_MULTIPLE
    dropped_count = max(term_count * width - column_count, 0)
    matrix = np.hstack([*leading, last[:, dropped_count:]])
    products = prevent_fusion(
        matmul(blocks, np.pad(matrix, ((0, 0), (0, column_count - matrix.shape[1]))))
    )
    *leading_terms, last_term, _ = jnp.split(
        products, [*range(width, term_count * width, width), matrix.shape[1]], 1
    )
    total = jnp.pad(last_term[term_count - 1 :], ((0, 0), (dropped_count, 0)))
    return sum((term[n : n + row_count] for n, term in enumerate(leading_terms)), total)


def _resample_period(window: Array, parts: _PolynomialParts, size: int, start: Array) -> Array:
    samples, dtype = lax.dynamic_slice(window, [start], [size]), window.dtype
    slice_part = functools.partial(
        lax.dynamic_slice_in_dim, samples, slice_size=len(parts.coefficients)
    )
    terms = matmul(
        jax.vmap(slice_part)(parts.offsets.astype(np.int32)), parts.coefficients.astype(dtype)
    )
    interior = (
        terms.reshape(*parts.bases.shape, _PART_SIZE) * parts.bases.astype(dtype)[..., None]
    ).sum(1)
    ends = samples.at[parts.end_indices].get(mode="clip") * parts.end_taps.astype(dtype)
    return interior.ravel()[: ends.shape[1]] + ends.sum(0)


def resample_signal(
    signal: Float[Array, " time"],
    sample_rate: int,
    target: int = RATE,
    design: FilterDesign = design_octave_filter,
) -> Float[Array, " resampled"]:
    """Return `signal` at `target` Hz. By default this equals `pystoi.utils.resample_oct`."""

    def resample_in_blocks(min_outputs: int) -> Array:
        size, _, lead = plan_windows(sample_rate, signal.size, target, min_outputs, design)
        before, after = (jnp.zeros(n, signal.dtype) for n in (lead, size - lead - signal.size))
        window = prevent_fusion(jnp.concatenate([before, signal, after]))  # faster than `jnp.pad`
        rows = prevent_fusion(resample_window(window, sample_rate, target, min_outputs, design))
        return rows.ravel()[: compute_resampled_length(signal.size, sample_rate, target)]

    return select_by_platform(
        cpu=lambda: resample_in_blocks(_CPU_MIN_OUTPUTS),
        default=lambda: resample_in_blocks(_ACCELERATOR_MIN_OUTPUTS),
    )


def resample_padded(
    signal: Float[Array, " time"],
    length: Int[Array, ""],
    sample_rate: int,
    target: int,
    design: FilterDesign = design_octave_filter,
) -> tuple[Float[Array, " resampled"], Int[Array, ""]]:
    """Resample `signal`, which is zero after `length`. Return it zero-padded, and its length."""
    new_length = compute_traced_resampled_length(length, sample_rate, target)
    return mask_padding(
        resample_signal(signal, sample_rate, target, design), new_length
    ), new_length

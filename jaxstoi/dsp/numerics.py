"""Arithmetic that gives the same answer on every device and has a finite gradient at zero."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxstoi.dsp.platforms import for_cpu, prevent_fusion

# Static under `jit`. Only the numerics comparison lowers it: `with precision("tf32"): ...`.
precision = jax.make_user_context("full")
_ALGORITHMS = {"full": "highest", "tf32": "TF32_TF32_F32", "bfloat16": "BF16_BF16_F32"}
# On the CPU "highest" is the fastest way to full precision for sums of up to this many terms.
# With more, a small product is up to 15 times slower with "highest" than with "F32_F32_F32".
_MAX_SHORT_SUM_TERMS = 32


def _multiply_at_precision(
    multiply: Callable[..., Array], left: ArrayLike, right: ArrayLike
) -> Array:
    """Call `multiply` at the current `precision`. By default GPUs use TF32 and TPUs bfloat16.

    Every matrix product of the package goes through this function.
    """
    if precision.value == "bfloat16":  # the CPU accepts that algorithm, but does not round
        left, right = (lax.reduce_precision(operand, 8, 7) for operand in (left, right))
    is_float32 = precision.value == "full" and jnp.result_type(left, right) == np.float32
    if is_float32 and for_cpu.value and np.shape(right)[-2:][0] > _MAX_SHORT_SUM_TERMS:
        return multiply(left, right, precision="F32_F32_F32")
    return multiply(left, right, precision=_ALGORITHMS[precision.value])


def matmul(left: ArrayLike, right: ArrayLike) -> Array:
    """Return `jnp.matmul(left, right)` at full precision."""
    return _multiply_at_precision(jnp.matmul, left, right)


def apply_matrix(matrix: np.ndarray, columns: Array) -> Array:
    """Return `matmul(matrix, columns)` for a constant `matrix` with the same leading axes.

    The CPU's fast product needs a row-major matrix, so the gradient uses a transposed copy.
    """
    matrix, batch_axes = matrix.astype(columns.dtype), tuple(range(matrix.ndim - 2))
    contract_rows = functools.partial(
        lax.dot_general, dimension_numbers=(([len(batch_axes)],) * 2, (batch_axes,) * 2)
    )
    multiply = jax.custom_jvp(lambda columns: matmul(matrix, columns))
    multiply.defjvps(
        lambda tangent, *_: _multiply_at_precision(contract_rows, matrix.mT.copy(), tangent)
    )
    return multiply(columns)


def sum_products(weights: np.ndarray, values: Array, axis: int) -> Array:
    """Return `(weights * values).sum(axis, keepdims=True)` as one elementwise operation.

    For sums of a few terms the CPU does this faster than a matrix product.
    """

    def multiply_elementwise(left: Array, right: Array, precision: str) -> Array:
        terms = map(jnp.multiply, *(jnp.split(x, x.shape[axis], axis) for x in (left, right)))
        return prevent_fusion(functools.reduce(lax.add, terms))

    return _multiply_at_precision(
        multiply_elementwise, weights.astype(values.dtype), prevent_fusion(values)
    )


def _is_negligible(power: Array) -> Array:
    """Return whether derivatives of `power ** -0.5` would overflow: below 1e-31 in float32."""
    info = jnp.finfo(power.dtype)
    return power < float(info.tiny / info.eps)


def safe_sqrt(power: Array) -> Array:
    """Return the square root of `power`, with a zero gradient at zero."""
    is_zero = _is_negligible(power)
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, power)))


def compute_inverse_norm(variation: Array, energy: Array | float = 0.0) -> Array:
    """Return 1 / sqrt(`variation`), a vector's sum of squares, or 0 if that is negligible.

    For a centred vector, `energy` is its sum of squares before centring. Centring a constant leaves
    rounding errors proportional to `energy`, which must not be scaled up to unit norm.
    """
    rounding_error = (16 * float(jnp.finfo(variation.dtype).eps)) ** 2 * energy
    is_constant = _is_negligible(variation) | (variation <= rounding_error)
    return jnp.where(is_constant, 0, 1 / jnp.sqrt(jnp.where(is_constant, 1, variation)))


def mask_padding(signal: Array, lengths: Array) -> Array:
    """Return `signal`, of shape (..., time), with zeros after `lengths` samples."""
    indices = lax.broadcasted_iota(jnp.int32, signal.shape, signal.ndim - 1)
    return jnp.where(indices < lengths[..., None], signal, 0)


def compute_peak(signal: Array) -> Array:
    """Return the largest magnitude in `signal`, or infinity if any sample is not finite."""
    return lax.stop_gradient(jnp.where(jnp.isnan(signal), jnp.inf, jnp.abs(signal))).max()


def divide_by_peak(signal: Array, peak: Array) -> Array:
    """Return `signal / peak`, whose squares neither overflow nor underflow at any input level.

    The measures are scale-invariant (NI-STOI rescales its noise), so the gain needs no gradient.
    """
    return signal * (1 / jnp.maximum(peak, jnp.finfo(signal.dtype).tiny))


def normalize_peak(signal: Array) -> tuple[Array, Array]:
    """Return `signal` divided by its peak, or zeros if it is not finite, and that peak."""
    peak = compute_peak(signal)
    return divide_by_peak(jnp.where(jnp.isfinite(peak), signal, 0), peak), peak

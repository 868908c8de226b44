"""The auditory filters: 32 fourth-order gammatones, whose bandwidths depend on the signal."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy.special import binom

from jaxstoi.dsp import recursions
from jaxstoi.dsp.filterbanks import compute_erb, compute_erb_frequencies
from jaxstoi.dsp.numerics import matmul
from jaxstoi.dsp.recursions import Folded
from jaxstoi.metrics.auditory.preprocessing import MODEL_RATE

BAND_COUNT = 32
CENTER_FREQUENCIES = compute_erb_frequencies(80, 8000, BAND_COUNT)

_ORDER = 4
# With its pole at p, the impulse response of (1 + 2 p/z)^2 / (1 - p/z)^4 is p^n times a cubic in
# n. These are its coefficients of binom(n, 0) to binom(n, 3).
_CUBIC_COEFFICIENTS = (1, 7, 15, 9)


class Filter(NamedTuple):
    """The signal-independent parameters of a filter. `build_filters` adds a leading band axis."""

    normal_decay: Float[Any, ""]  # per sample, at the normal bandwidth
    carrier: Float[Any, "2 times"]  # cosine and sine at the times of `_list_times`


def _list_times(columns: Folded) -> np.ndarray:
    """Return the times in a row of `columns`, then 1, 2, 4, ... rows until all filters decay."""
    min_decay, row_length = (
        2 * np.pi * 1.019 * compute_erb(CENTER_FREQUENCIES[0]) / MODEL_RATE,
        len(columns),
    )
    decay_samples = 1.4 * -math.log(np.finfo(columns.dtype).eps) / min_decay
    doublings = np.arange(math.ceil(math.log2(decay_samples / row_length)))
    return np.concatenate([np.arange(row_length), row_length * 2**doublings])


def build_filters(columns: Folded) -> Filter:
    """Return the filters of all bands for signals with the row length and dtype of `columns`."""
    angles = 2 * np.pi / MODEL_RATE * np.outer(CENTER_FREQUENCIES, _list_times(columns))
    carrier = np.stack([np.cos(angles), np.sin(angles)], 1).astype(columns.dtype)
    return Filter(
        (2 * np.pi * 1.019 * compute_erb(CENTER_FREQUENCIES) / MODEL_RATE).astype(columns.dtype),
        carrier,
    )


def _compute_initial_states(modes: Array, columns: Folded) -> Float[Array, "2*4 rows"]:
    """Return the state of the filter with `modes` at the start of each row of `columns`."""
    row_length, steps = len(columns), np.arange(_ORDER)[:, None] - np.arange(_ORDER)
    real, imaginary = (
        jnp.where(steps[None] >= 0, part[:, row_length:].T[:, steps.clip(0)], 0) for part in modes
    )
    drive = modes[..., row_length:0:-1].reshape(-1, row_length)
    decays = jnp.block([[real, -imaginary], [imaginary, real]])
    return recursions.compute_initial_states(drive, decays, columns)


def _multiply_rows(modes: Array, weights: Array, states: Array, columns: Folded) -> list[Folded]:
    """Return the real and imaginary output for `columns`, each as one matrix product.

    `weights` combine the `modes`, and `states` has each row's initial state.
    """
    orders = np.arange(_ORDER)[:, None] + np.arange(_ORDER)
    mixing = jnp.where(orders < _ORDER, weights[orders.clip(max=_ORDER - 1)], 0)
    real, imaginary = (matmul(mixing, part[:, : len(columns)]) for part in modes)
    return [
        recursions.multiply_rows(response, jnp.concatenate(readout).T, states, columns)
        for response, readout in [(real[0], [real, -imaginary]), (imaginary[0], [imaginary, real])]
    ]


def apply_filter(
    band: Filter, bandwidth: Array, columns: Folded, length: Array
) -> tuple[Folded, Folded]:
    """Return the output for `columns`, and the square of its envelope. Both end at `length`.

    `bandwidth` is a multiple of the normal one. The state is the past input, weighted by the modes
    m_j(n) = p^n decay^j binom(n, j). These advance by m_j(n + k) = sum of m_i(n) m_(j-i)(k), and
    their magnitudes stay near 1.
    """
    decay, dtype, times = band.normal_decay * bandwidth, columns.dtype, _list_times(columns)
    scales = jnp.stack([decay**j for j in range(_ORDER)])
    binomials = binom(times, np.arange(_ORDER)[:, None]).astype(dtype)
    magnitudes = scales[:, None] * binomials * jnp.exp(-decay * times.astype(dtype))[None]
    modes = magnitudes[None] * band.carrier[:, None]  # by real or imaginary part, order and time
    radius, leakage = jnp.exp(-decay), -jnp.expm1(-decay)  # |p|, and 1 - |p| at full precision
    gain = 2 * leakage**4 / (1 + 2 * radius) ** 2  # 1 at the centre
    weights = gain * np.array(_CUBIC_COEFFICIENTS, dtype) / scales
    states = _compute_initial_states(modes, columns)

    row_length, row_count = columns.shape
    offsets = np.arange(row_length, dtype=np.int32)
    valid_counts = length - row_length * jnp.arange(row_count, dtype=jnp.int32)
    if row_length == recursions.MULTIPLIED_ROW_LENGTH:
        real, imaginary = _multiply_rows(modes, weights, states, columns)
        is_valid = offsets[:, None] < valid_counts[None]
        return jnp.where(is_valid, real, 0), jnp.where(is_valid, real**2 + imaginary**2, 0)

    def advance_sample(
        states: list[Array], inputs: tuple[Array, Array, Any]
    ) -> tuple[list[Array], tuple[Array, Array]]:
        """Advance all rows by one sample. The input is demodulated, so that the pole is real."""
        samples, (cos, sin), offset = inputs
        states = [states[0] + jnp.stack([cos, -sin])[:, None] * samples[None], *states[1:]]
        real, imaginary = recursions.compute_weighted_sum(weights, states)
        output, power = cos * real - sin * imaginary, real**2 + imaginary**2
        inflows = [0, *(radius * decay * state for state in states[:-1])]
        states = [s + (inflow - leakage * s) for s, inflow in zip(states, inflows, strict=True)]
        is_valid = offset < valid_counts
        return states, (jnp.where(is_valid, output, 0), jnp.where(is_valid, power, 0))

    states_by_order = list(jnp.unstack(states.reshape(2, _ORDER, row_count), axis=1))
    return lax.scan(
        advance_sample, states_by_order, (columns, band.carrier[:, :row_length].T, offsets)
    )[1]


def compute_group_delay(band: Filter, bandwidth: Array) -> Array:
    """Return the group delay at the centre of `band` for `bandwidth`, rounded to samples."""
    decay = band.normal_decay * bandwidth
    return jnp.round(4 / (jnp.exp(decay) + 2) + 4 / jnp.expm1(decay)).astype(jnp.int32)

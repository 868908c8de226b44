"""Recursive filters without a loop over the whole signal.

A signal is split into rows, and all that precedes a row is summarised by a small state. The states
of all rows are computed together, by recursive doubling. The rows are then independent: the CPU
scans long rows vectorised, and an accelerator multiplies short rows by a matrix.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxstoi.dsp.numerics import matmul
from jaxstoi.dsp.platforms import for_cpu, prevent_fusion, select_by_platform, transpose_contiguous

# A filter selects its form by the row length, so that it always matches the layout of its input.
_STEPPED_ROW_LENGTH, MULTIPLIED_ROW_LENGTH = 288, 32

type Folded = Float[Array, "row_length rows"]  # a signal with each of its rows as a column
type _Coefficients = tuple[Iterable[float], Iterable[float]]  # `b` and `a` of `lfilter`


def fold_signal(signal: Float[Array, " time"]) -> Folded:
    """Pad `signal` to whole rows of the length that suits the platform, and transpose them."""
    row_length = _STEPPED_ROW_LENGTH if for_cpu.value else MULTIPLIED_ROW_LENGTH
    return transpose_contiguous(
        jnp.pad(signal, (0, -signal.size % row_length)).reshape(-1, row_length)
    )


def unfold_signal(columns: Folded) -> Float[Array, " time"]:
    return prevent_fusion(transpose_contiguous(columns).ravel())


def compute_initial_states(
    drive: Float[Array | np.ndarray, "states row_length"],
    decays: Float[Array | np.ndarray, "doublings states states"],
    columns: Folded,
) -> Float[Array, "states rows"]:
    """Return the state before each row of `columns`.

    `drive` maps a row to the state after it, and `decays` advance a state by 1, 2, 4, ... rows.
    """

    def delay_states(states: Array, row_count: int) -> Array:
        return jnp.pad(states[:, :-row_count], ((0, 0), (row_count, 0)))

    states = matmul(drive, columns)
    for doubling, decay in enumerate(decays[: (columns.shape[1] - 1).bit_length()]):
        states += delay_states(prevent_fusion(matmul(decay, states)), 2**doubling)
    return prevent_fusion(delay_states(states, 1))


def multiply_rows(
    response: Float[Array | np.ndarray, " row_length"],
    readout: Float[Array | np.ndarray, "row_length states"],
    states: Float[Array, "states rows"],
    columns: Folded,
) -> Folded:
    """Convolve each row with the impulse `response`, and add the `readout` of its initial state."""
    lags = np.arange(len(columns))[:, None] - np.arange(len(columns))
    toeplitz = jnp.where(lags >= 0, response[lags.clip(0)], 0)
    return matmul(jnp.concatenate([toeplitz, readout], 1), jnp.concatenate([columns, states]))


class _StateSpaceFilter(NamedTuple):
    """A recursive filter in modal state-space form, with its matrices for one row length."""

    increment: Float[np.ndarray, "states states+1"]  # maps (state, sample) to the state's change
    output: Float[np.ndarray, " states+1"]  # maps (state, sample) to the output
    drive: Float[np.ndarray, "states row_length"]  # see `compute_initial_states`
    decays: Float[np.ndarray, "doublings states states"]
    response: Float[np.ndarray, " row_length"]  # see `multiply_rows`
    readout: Float[np.ndarray, "row_length states"]


@functools.cache
def _build_state_space_filter(
    b: tuple[float, ...], a: tuple[float, ...], row_length: int, dtype: np.dtype
) -> _StateSpaceFilter:
    """Return the filter of `scipy.signal.lfilter(b, a)`. The roots of `a` must be distinct.

    The modal basis keeps its precision in float32, which the direct form does not.
    """
    from scipy import linalg, signal

    transition, input_matrix, output_matrix, feedthrough = signal.tf2ss(b, a)
    transition, modes = linalg.cdf2rdf(*np.linalg.eig(transition))
    input_matrix, output_matrix = np.linalg.solve(modes, input_matrix), output_matrix @ modes
    powers = np.array([np.linalg.matrix_power(transition, n) for n in range(row_length + 1)])
    decays = [powers[-1]]
    while np.abs(squared := decays[-1] @ decays[-1]).max() > np.finfo(dtype).eps:
        decays.append(squared)
    readout = output_matrix[0] @ powers[:-1]
    fields = _StateSpaceFilter(
        increment=np.hstack([transition - powers[0], input_matrix]),
        output=np.r_[output_matrix[0], feedthrough[0]],
        drive=(powers[-2::-1] @ input_matrix[:, 0]).T,
        decays=np.array(decays),
        response=np.r_[feedthrough[0], readout @ input_matrix[:, 0]],
        readout=readout,
    )
    return _StateSpaceFilter(*(field.astype(dtype) for field in fields))


def compute_weighted_sum(weights: Array | np.ndarray, terms: Sequence[Array]) -> Array:
    """Return the sum of `weights[i] * terms[i]` as one elementwise expression."""
    return functools.reduce(jnp.add, (w * term for w, term in zip(weights, terms, strict=True)))


def filter_folded(coefficients: _Coefficients, columns: Folded) -> Folded:
    """Apply `scipy.signal.lfilter(*coefficients)` to the signal that `columns` holds."""
    b, a = map(tuple, coefficients)
    system = _build_state_space_filter(b, a, len(columns), columns.dtype)
    states = compute_initial_states(system.drive, system.decays, columns)
    if len(columns) == MULTIPLIED_ROW_LENGTH:
        return multiply_rows(system.response, system.readout, states, columns)

    def advance_states(states: list[Array], samples: Array) -> tuple[list[Array], Array]:
        *increments, output = (
            compute_weighted_sum(weights, [*states, samples])
            for weights in (*system.increment, system.output)
        )
        return list(map(jnp.add, states, increments)), output

    return lax.scan(advance_states, list(states), columns)[1]


def filter_signal(coefficients: _Coefficients, signal: Float[Array, " time"]) -> Array:
    """Return `scipy.signal.lfilter` of `signal`, with `coefficients` as `(b, a)`."""

    def apply_filter() -> Array:
        return unfold_signal(filter_folded(coefficients, fold_signal(signal)))[: signal.size]

    return select_by_platform(cpu=apply_filter, default=apply_filter)

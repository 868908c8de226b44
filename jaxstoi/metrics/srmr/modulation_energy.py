"""SRMR's energy in each acoustic channel, modulation band and frame, computed in blocks.

The definition's recursions run sample by sample, and at 4 Hz are ill-conditioned in float32. Here
the gammatones and the Hilbert transform are one product of spectra, envelopes are taken at 4 kHz,
and each modulation filter is matrix products around one complex state. A block gives six frames.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Complex, Float, Int

from jaxstoi.dsp import filterbanks
from jaxstoi.dsp.filterbanks import (
    CHANNEL_COUNT,
    ENVELOPE_RATE,
    LEAD,
    MODULATION_BAND_COUNT,
    OUTPUT_COUNT,
    STEP,
)
from jaxstoi.dsp.numerics import mask_padding, matmul, safe_sqrt
from jaxstoi.dsp.resample import WindowPlan
from jaxstoi.engine import devices
from jaxstoi.engine.traced import match_varying_axes

FRAMES_PER_BLOCK = 6
_HOP, _HOPS_PER_FRAME = 256, 4  # a frame is four hops of 64 ms
_BLOCK_SIZE, _BLOCK_HOP, _HISTORY = 2048, FRAMES_PER_BLOCK * _HOP, 448  # envelope samples
_STEPS_PER_BLOCK = _BLOCK_HOP // STEP
_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 2, 4  # blocks of a padded signal


def get_block_windows(sample_rate: int) -> WindowPlan:
    """Return a block's size, hop and history in samples, at a `sample_rate` of 8 or 16 kHz."""
    return WindowPlan(
        *(n * sample_rate // ENVELOPE_RATE for n in (_BLOCK_SIZE, _BLOCK_HOP, _HISTORY))
    )


def count_frames(length: Array | int, sample_rate: int) -> Any:
    """Return the number of frames in `length` samples at `sample_rate`."""
    return -(-length // (_HOP * sample_rate // ENVELOPE_RATE))


class Blocks(NamedTuple):
    """Consecutive blocks of one signal, or of several concatenated signals."""

    samples: Float[Array | np.ndarray, "blocks size"]
    is_first: Bool[Any, " blocks"]  # whether a signal begins with this block
    remaining_count: Int[Any, " blocks"]  # that signal's samples from the end of the history on


class State(NamedTuple):
    """The state that is carried from one batch of blocks to the next."""

    filters: Complex[Array | np.ndarray, "23 bands"]
    frames: Float[Array | np.ndarray, "23 3 bands"]  # the partial energies of incomplete frames


def create_initial_state(variant_count: int, dtype: np.dtype) -> State:
    """Return the zero state for `variant_count` variants of SRMR, in the precision of `dtype`."""
    band_count = variant_count * MODULATION_BAND_COUNT
    filters = np.zeros((CHANNEL_COUNT, band_count), np.result_type(dtype, np.complex64))
    return State(filters, np.zeros((CHANNEL_COUNT, _HOPS_PER_FRAME - 1, band_count), dtype))


def _compute_envelopes(blocks: Blocks, sample_rate: int) -> Float[Array, "blocks 23 steps+1 64"]:
    """Return the Hilbert envelopes of `blocks`, with zeros outside the signal.

    Each starts `LEAD` samples before its block.
    """
    size = blocks.samples.shape[1]
    spectra = jnp.fft.rfft(blocks.samples)[:, :-1]
    responses = filterbanks.compute_gammatone_responses(sample_rate, size).astype(spectra.dtype)
    # Summing n sections of a spectrum decimates its signal by n.
    sections = (slice(start, start + _BLOCK_SIZE) for start in range(0, size // 2, _BLOCK_SIZE))
    first, *others = (spectra[:, None, s] * responses[None, :, s] for s in sections)
    times = np.arange(-LEAD, _BLOCK_HOP + STEP - LEAD, dtype=np.int32)
    analytic = jnp.fft.ifft(sum(others, first))[..., _HISTORY - LEAD :][..., : times.size]
    is_valid = (times[None] * (size // _BLOCK_SIZE) < blocks.remaining_count[:, None]) & (
        (times >= 0)[None] | ~blocks.is_first[:, None]
    )
    envelopes = jnp.where(is_valid[:, None], safe_sqrt(analytic.real**2 + analytic.imag**2), 0)
    return envelopes.reshape(len(envelopes), CHANNEL_COUNT, -1, STEP)


def _compute_filter_states(
    drives: Array, decay: np.ndarray, is_first: Array, initial_state: Array
) -> tuple[Array, Array]:
    """Return the filters' state before each step, (blocks, 23, steps, bands), and the final one.

    Each step multiplies the state by `decay` and adds its `drives`. The state begins as
    `initial_state`, and is reset in blocks where `is_first`.
    """
    # The zero-state response within each block: a prefix sum that doubles its stride five times.
    for stride in (1, 2, 4, 8, 16):
        shifted = jnp.pad(drives[:, :, :-stride], ((0, 0), (0, 0), (stride, 0), (0, 0)))
        drives += shifted * (decay**stride).astype(drives.dtype)[None, None, None]
    powers = (decay ** np.arange(_STEPS_PER_BLOCK + 1)[:, None]).astype(drives.dtype)

    def advance_block(state: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
        state = jnp.where(block[1], 0, state)
        return state * powers[-1:] + block[0], state

    final_state, block_states = lax.scan(advance_block, initial_state, (drives[:, :, -1], is_first))
    zero_state_response = jnp.pad(drives[:, :, :-1], ((0, 0), (0, 0), (1, 0), (0, 0)))
    return zero_state_response + block_states[:, :, None] * powers[None, None, :-1], final_state


def _build_window_weights(
    sample_rate: int, band_count: int
) -> Float[np.ndarray, "steps*bands*32 4*bands"]:
    """Return the weights of a hop in the frame that it ends, and in the next three frames.

    The matrix applies them to each of `band_count` bands separately.
    """
    factor = sample_rate // ENVELOPE_RATE
    window = np.hamming(_HOPS_PER_FRAME * _HOP * factor)[:: 2 * factor] ** 2
    quarters = window.reshape(_HOPS_PER_FRAME, -1, OUTPUT_COUNT)[::-1]
    return np.einsum("qso,ab->saoqb", quarters, np.eye(band_count)).reshape(
        -1, _HOPS_PER_FRAME * band_count
    )


def compute_block_energies(
    state: State, blocks: Blocks, max_frequencies: tuple[float, ...], sample_rate: int
) -> tuple[State, Float[Array, "blocks 23 6 bands"]]:
    """Return the next `state`, and the frame energies of `blocks` in arbitrary units.

    There are eight modulation bands for each of `max_frequencies`, in Hz.
    """
    dtype, block_count = blocks.samples.dtype, len(blocks.samples)
    drive, decay, output = filterbanks.build_modulation_recursion(max_frequencies, sample_rate)
    envelopes = _compute_envelopes(blocks, sample_rate)
    steps, lookahead = envelopes[:, :, :-1], envelopes[:, :, 1:, : 2 * LEAD]
    drives = lax.complex(*jnp.split(matmul(steps, drive.astype(dtype)), 2, -1))
    states, filters = _compute_filter_states(
        drives, decay, blocks.is_first, jnp.asarray(state.filters)
    )
    inputs = jnp.concatenate([steps, lookahead, states.real, states.imag], -1)
    outputs = matmul(inputs, output.astype(dtype))

    times = np.arange(0, _BLOCK_HOP, 2, dtype=np.int32).reshape(_STEPS_PER_BLOCK, OUTPUT_COUNT)
    is_valid = (
        np.tile(times, decay.size)[None] * (sample_rate // ENVELOPE_RATE)
        < blocks.remaining_count[:, None, None]
    )
    powers = jnp.where(is_valid[:, None], outputs**2, 0).reshape(
        block_count, CHANNEL_COUNT, FRAMES_PER_BLOCK, -1
    )
    contributions = jnp.split(
        matmul(powers, _build_window_weights(sample_rate, decay.size).astype(dtype)),
        _HOPS_PER_FRAME,
        -1,
    )
    shifted = (
        jnp.pad(s, ((0, 0), (0, 0), (n, _HOPS_PER_FRAME - 1 - n), (0, 0)))
        for n, s in enumerate(contributions)
    )
    current, overflow = jnp.split(sum(shifted, jnp.zeros((), dtype)), [FRAMES_PER_BLOCK], 2)
    carried = jnp.concatenate([state.frames[None], overflow[:-1]])
    carried = jnp.where(blocks.is_first[:, None, None, None], 0, carried)
    return State(filters, overflow[-1]), current.at[:, :, : _HOPS_PER_FRAME - 1].add(carried)


def compute_frame_energies(
    signal: Float[Array, " time"],
    length: Int[Array, ""],
    max_frequencies: tuple[float, ...],
    sample_rate: int,
) -> Float[Array, "23 frames bands"]:
    """Return `compute_block_energies` for the first `length` samples of the padded `signal`."""
    (size, hop, lead), dtype = get_block_windows(sample_rate), signal.dtype
    batch_size = _CPU_BATCH_SIZE if devices.is_on_cpu() else _ACCELERATOR_BATCH_SIZE
    block_count = -(-signal.size // (hop * batch_size)) * batch_size
    left_padding, right_padding = (
        jnp.zeros(n, dtype) for n in (lead, (block_count + 1) * hop - lead - signal.size)
    )
    hops = jnp.concatenate([left_padding, mask_padding(signal, length), right_padding]).reshape(
        -1, hop
    )
    starts = jnp.arange(block_count, dtype=jnp.int32) * hop
    blocks = Blocks(jnp.hstack([hops[:-1], hops[1:, : size - hop]]), starts == 0, length - starts)
    batches = jax.tree.map(lambda leaf: leaf.reshape(-1, batch_size, *leaf.shape[1:]), blocks)
    # The backward pass recomputes each batch: stored, they would take 8 MB for each second.
    step = jax.checkpoint(
        functools.partial(
            compute_block_energies, max_frequencies=max_frequencies, sample_rate=sample_rate
        )
    )
    state = jax.tree.map(jnp.asarray, create_initial_state(len(max_frequencies), dtype))
    _, energies = lax.scan(step, *match_varying_axes((state, batches)))
    return jnp.moveaxis(energies, 2, 0).reshape(CHANNEL_COUNT, -1, energies.shape[-1])

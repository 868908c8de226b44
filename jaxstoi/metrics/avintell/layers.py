"""AVIntell's layers, as matrix products: XLA's CPU convolution has a gradient 20 times slower.

The layers take rows of frames. Invalid frames separate the utterances of a row, and no value
propagates across them, so an utterance's result is independent of its neighbours.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxstoi.dsp.blocks import apply_in_windows
from jaxstoi.dsp.numerics import matmul
from jaxstoi.dsp.platforms import prevent_fusion

FILTERS = (16, 32, 64, 128)
_CPU_BLOCK_FRAMES = 112  # few enough that their activations stay in cache


class Dense(nnx.Module):
    def __init__(self, input_width: int, output_width: int, rngs: nnx.Rngs) -> None:
        shape = (input_width, output_width)
        self.kernel = nnx.Param(nnx.initializers.lecun_uniform()(rngs.params(), shape, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(output_width, jnp.float32))

    def __call__(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        kernel, bias = (p.get_value().astype(inputs.dtype) for p in (self.kernel, self.bias))
        outputs = matmul(inputs.reshape(-1, len(kernel)), kernel) + bias[None]
        return outputs.reshape(*inputs.shape[:-1], -1)


class Convolution(nnx.Module):
    """A 3 x 3 convolution with a `stride` of 1 or 3 in frequency. It pads only in frequency."""

    def __init__(self, channel_count: int, filter_count: int, stride: int, rngs: nnx.Rngs) -> None:
        # A 4-D shape gives the same values, but takes XLA several times as long to compile.
        shape = (9 * channel_count, filter_count)
        kernel = nnx.initializers.he_uniform()(rngs.params(), shape, jnp.float32)
        # The first two axes are time and frequency.
        self.kernel = nnx.Param(kernel.reshape(3, 3, channel_count, filter_count))
        self.bias = nnx.Param(jnp.zeros(filter_count, jnp.float32))
        self.stride = stride

    def __call__(
        self, inputs: Float[Array, "frames bins channels"]
    ) -> Float[Array, "frames-2 _ _"]:
        kernel, bias = (p.get_value().astype(inputs.dtype) for p in (self.kernel, self.bias))
        (frame_count, bin_count, channel_count), filter_count = inputs.shape, len(bias)
        output_bin_count = (bin_count - 1) // self.stride + 1
        end_padding = (output_bin_count - 1) * self.stride + 2 - bin_count
        zeros = [jnp.zeros((frame_count, n, channel_count), inputs.dtype) for n in (1, end_padding)]
        padded = prevent_fusion(jnp.concatenate([zeros[0], prevent_fusion(inputs), zeros[1]], 1))
        if self.stride == 3:  # the taps do not overlap in frequency
            taps = padded.reshape(frame_count, output_bin_count, -1)
        else:
            taps = jnp.concatenate([padded[:, k : k + output_bin_count] for k in range(3)], -1)
        shifts = [slice(k, k + frame_count - 2) for k in range(3)]
        # Shift in time before or after the product, whichever has the smaller arrays.
        if 3 * channel_count < filter_count:
            taps = jnp.concatenate([taps[shift] for shift in shifts], -1)
            sums = matmul(taps.reshape(-1, 9 * channel_count), kernel.reshape(-1, filter_count))
            return (sums + bias[None]).reshape(frame_count - 2, output_bin_count, filter_count)
        kernel = kernel.reshape(3, -1, filter_count).swapaxes(0, 1).reshape(3 * channel_count, -1)
        terms = matmul(taps.reshape(-1, 3 * channel_count), kernel)
        terms_by_shift = jnp.split(terms.reshape(frame_count, output_bin_count, -1), 3, -1)
        shifted = (term[shift] for term, shift in zip(terms_by_shift, shifts, strict=True))
        return sum(shifted, bias[None, None])


class Tower(nnx.Module):
    """Four stages of `depth` convolutions with ReLU. The last of each stage has a stride of 3."""

    def __init__(self, depth: int, rngs: nnx.Rngs) -> None:
        widths = [1, *(filter_count for filter_count in FILTERS for _ in range(depth))]
        self.layers = nnx.List(
            [
                Convolution(widths[n - 1], widths[n], 1 if n % depth else 3, rngs)
                for n in range(1, len(widths))
            ]
        )

    def _convolve_block(self, spectra: Array, is_valid: Array) -> Array:
        """Apply the layers to `spectra`, of shape (frames, bins), but not the last ReLU.

        Without it, the backward pass need not recompute the last product.
        """
        hidden = spectra[..., None]
        for index, layer in enumerate(self.layers):
            hidden = layer(
                jnp.where(is_valid[:, None, None], nnx.relu(hidden) if index > 0 else hidden, 0)
            )
            is_valid = is_valid[1:-1]
        return hidden.reshape(len(hidden), -1)

    def __call__(
        self, spectra: Float[Array, "rows frames 257"], is_valid: Bool[Array, "rows frames"]
    ) -> Float[Array, "rows frames 512"]:
        (row_count, frame_count), radius = is_valid.shape, len(self.layers)

        def concatenate_rows(values: Array) -> Array:
            """Concatenate the rows of `values`, separated by the receptive field's `radius`."""
            no_padding = [(0, 0)] * (values.ndim - 2)
            sequence = lax.collapse(jnp.pad(values, [(0, 0), (0, radius), *no_padding]), 0, 2)
            return jnp.pad(sequence, [(radius, radius), *no_padding])

        sequences = [concatenate_rows(spectra), concatenate_rows(is_valid)]
        features = apply_in_windows(
            self._convolve_block, sequences, 2 * radius, _CPU_BLOCK_FRAMES, axis=0
        )
        return nnx.relu(features.reshape(row_count, frame_count + radius, -1)[:, :frame_count])


def _scan_cells(kernel: Array, gate_inputs: Array, keeps_state: Array) -> Array:
    """Run one LSTM direction over `gate_inputs`, of shape (frames, rows, 4 * units).

    The gates are input, forget, candidate, output. The state resets where `keeps_state` is false.
    """
    slopes = np.repeat([0.5, 0.5, 1, 0.5], len(kernel)).astype(gate_inputs.dtype)[None]

    def advance_state(
        state: tuple[Array, Array], frame: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        gate_input, keep_mask = frame
        hidden, cell = (jnp.where(keep_mask[..., None], part, 0) for part in state)
        # One tanh computes all four gates, as the logistic function of x is (1 + tanh(x / 2)) / 2.
        gates = prevent_fusion(jnp.tanh((gate_input + matmul(hidden, kernel)) * slopes))
        input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, -1)
        cell = ((1 + forget_gate) * cell + (1 + input_gate) * candidate) * 0.5
        hidden = (1 + output_gate) * jnp.tanh(cell) * 0.5
        return (hidden, cell), hidden

    zeros = jnp.zeros_like(gate_inputs[0, ..., : kernel.shape[-2]])
    return lax.scan(advance_state, (zeros, zeros), (gate_inputs, keeps_state))[1]


_run_recurrence = jax.custom_jvp(_scan_cells)


@_run_recurrence.defjvp
def _differentiate_recurrence(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    """Add the kernel's part of `tangents` to the gate inputs', so its gradient is one product."""
    (kernel, gate_inputs, keeps_state), (kernel_tangent, input_tangent, _) = primals, tangents
    hidden, apply_jvp = jax.linearize(lambda x: _scan_cells(kernel, x, keeps_state), gate_inputs)
    previous_hidden = jnp.where(keeps_state[..., None], jnp.roll(hidden, 1, 0), 0)
    return hidden, apply_jvp(input_tangent + matmul(previous_hidden, kernel_tangent))


class LSTM(nnx.Module):
    """A cell under `lax.scan`: `nnx.RNN` cannot be closed over by JAX's transformations."""

    def __init__(self, input_width: int, unit_count: int, rngs: nnx.Rngs) -> None:
        self.input = Dense(input_width, 4 * unit_count, rngs)
        self.input.bias[unit_count : 2 * unit_count] = 1.0  # the forget gate starts open
        shape = (unit_count, 4 * unit_count)
        self.kernel = nnx.Param(
            nnx.initializers.glorot_uniform()(rngs.params(), shape, jnp.float32)
        )

    def __call__(
        self,
        inputs: Float[Array, "frames rows inputs"],
        span_ids: Int[Array, "frames rows"],
        step: int,
    ) -> Float[Array, "frames rows units"]:
        """Run forwards if `step` is 1, or backwards if it is -1. The state resets in each span."""
        kernel = self.kernel.get_value().astype(inputs.dtype)
        keeps_state = jnp.diff(span_ids[::step], axis=0, prepend=-2) == 0
        return _run_recurrence(kernel, self.input(inputs)[::step], keeps_state)[::step]

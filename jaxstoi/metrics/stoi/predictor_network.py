"""The STOI predictor's network: dilated convolutions over steps of four frames.

STOI is a mean over the segments in which the clean speech is not silent. So for each step the
network estimates how many such segments it represents, and their correlation in each band. A step's
estimates depend on 4.5 s of kept frames to each side, the gaps between those, and the recording's
level.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxstoi.dsp import frames, voice
from jaxstoi.dsp.blocks import compute_in_blocks
from jaxstoi.dsp.envelopes import BAND_COUNT
from jaxstoi.dsp.numerics import divide_by_peak, matmul
from jaxstoi.dsp.platforms import prevent_fusion
from jaxstoi.dsp.spectra import DFT_SIZE, compute_bin_powers
from jaxstoi.metrics.stoi.front_end import ActiveSpeechFrames

Weights = Mapping[str, Any]
type _Layer = Callable[[Array | int, int], Array]  # maps `(start, count)` to those steps' outputs

STEP_FRAMES = 4  # frames
_FIRST_DILATIONS, _SECOND_DILATIONS = (1, 2, 4, 8, 16, 1), (2, 4)  # the convolutions' dilations
_DILATIONS = _FIRST_DILATIONS + _SECOND_DILATIONS
_CONTRAST_RADIUS = 9  # steps to each side, whose mean spectral envelope is subtracted
_POOL_OFFSETS = range(-4, 5)  # the second stage starts from a mean over 9 windows of 9 steps
_MARGIN = max(*_DILATIONS, _CONTRAST_RADIUS)
_MAX_GAP_FRAMES = 16  # longer silences are clipped to this length
_POOLED_WIDTH = 48  # channels that are pooled; the last counts the steps
_ENCODER_BLOCK_SIZE, _LAYER_BLOCK_SIZE = 20, 28  # steps
_MIN_COUNT = 1e-4  # so that a recording without speech still has a mean


def _build_weight_shapes(
    embedding_width: int, width: int, is_two_stage: bool
) -> dict[str, tuple[int, ...]]:
    convolutions = range(len(_DILATIONS if is_two_stage else _FIRST_DILATIONS))
    layers = {
        "frame": (voice.HARMONIC_BIN_COUNT + voice.CHANNEL_COUNT, embedding_width),
        "step": (STEP_FRAMES * (embedding_width + voice.PITCH_FEATURE_COUNT + 1), width),
        "contrast": ((STEP_FRAMES + 1) * voice.CHANNEL_COUNT, width),
        **{f"convolution_{n}": (3 * width, width) for n in convolutions},
        **(
            {"traits": (width, _POOLED_WIDTH - 1), "pooled": (_POOLED_WIDTH - 1, width)}
            if is_two_stage
            else {}
        ),
        "hidden": (width, width),
        "output": (width, 1 + BAND_COUNT + 1),
    }
    return layers | {f"{name}_bias": shape[1:] for name, shape in layers.items()}


SHAPES = _build_weight_shapes(48, 96, is_two_stage=True)
_ONE_STAGE_SHAPES = _build_weight_shapes(32, 96, is_two_stage=False)


class Features(NamedTuple):
    """The network's input, for each frame that silence removal keeps."""

    spectral_envelope: Float[Array, "frames 24"]
    harmonics: Float[Array, "frames 96"]
    pitch: Float[Array, "frames 14"]
    gaps: Float[Array, "frames 1"]  # log(1 + frames removed just before): a pause or a dropout


class StepEstimates(NamedTuple):
    """The network's output, for each step."""

    counts: Float[Array, " steps"]  # of STOI's segments, for each of the step's frames
    correlations: Float[Array, "steps 16"]  # STOI's in each band, and then ESTOI

    def compute_scores(self) -> Float[Array, "2"]:
        """Return the estimates of STOI and ESTOI over all steps."""
        total = jnp.maximum(self.counts.sum(), _MIN_COUNT)
        means = matmul(self.counts, self.correlations) / total
        return jnp.stack([means[:BAND_COUNT].mean(), means[BAND_COUNT]])

    def stack_map_rows(self) -> Float[Array, "3 steps"]:
        """Return the estimates of STOI and ESTOI, and the counts, as the rows of a map."""
        bands, estoi = self.correlations[:, :BAND_COUNT], self.correlations[:, BAND_COUNT]
        return jnp.stack([bands.mean(1), estoi, self.counts])


def has_valid_shapes(weights: Weights) -> bool:
    return {name: array.shape for name, array in weights.items()} in (SHAPES, _ONE_STAGE_SHAPES)


def has_two_stages(weights: Weights) -> bool:
    """Return whether `weights` has the pooling stage.

    Such a model normalises a signal by its sustained level, and the other by its loudest frame.
    """
    return "pooled" in weights


def count_context_frames(is_two_stage: bool) -> int:
    """Return the frames to each side that a step depends on, with pooling if `is_two_stage`."""
    second_radius = sum(_SECOND_DILATIONS) + _POOL_OFFSETS[-1] * (len(_POOL_OFFSETS) + 1)
    first_radius = sum(_FIRST_DILATIONS) + _CONTRAST_RADIUS + 1
    return (first_radius + second_radius if is_two_stage else first_radius) * STEP_FRAMES


def compute_features(speech: ActiveSpeechFrames, start: Array | int, count: int) -> Features:
    """Return the level-invariant features of `count` kept frames of `speech` from `start`."""
    peak = speech.peaks["degraded"]
    level_frame = divide_by_peak(speech.level_frame, peak)
    (level_power,) = frames.compute_frame_energies(level_frame) * (DFT_SIZE / 2)
    gain = lax.rsqrt(jnp.maximum(level_power, 1e-10))
    halves = speech.join_frames(
        "degraded", lambda rows, _: divide_by_peak(rows, peak) * gain, start, count
    )
    powers = compute_bin_powers(halves)
    harmonics = voice.compute_harmonics(powers)

    indices = start + jnp.arange(count, dtype=jnp.int32)[:, None]
    current, previous = (
        speech.original_indices.at[jnp.maximum(p, 0)].get(mode="clip")
        for p in (indices, indices - 1)
    )
    gaps = jnp.log((current - previous).clip(1, _MAX_GAP_FRAMES + 1).astype(powers.dtype))
    return Features(
        voice.compute_spectral_envelope(powers), harmonics, voice.estimate_pitch(harmonics), gaps
    )


def _apply_dense(weights: Weights, name: str, *inputs: Array) -> Array:
    return matmul(jnp.concatenate(inputs, axis=1), weights[name]) + weights[f"{name}_bias"][None]


def encode_steps(weights: Weights, features: Features) -> tuple[Float[Array, "steps width"], Array]:
    """Return each step's encoding of its `features`, and its concatenated spectral envelopes."""
    envelope = features.spectral_envelope
    centered_envelope = envelope - envelope.mean(1, keepdims=True)
    embedding = jax.nn.relu(_apply_dense(weights, "frame", features.harmonics, centered_envelope))
    frame_vectors = jnp.concatenate([embedding, features.pitch, features.gaps], axis=1)
    step_count = len(frame_vectors) // STEP_FRAMES
    encodings = _apply_dense(weights, "step", frame_vectors.reshape(step_count, -1))
    return encodings, envelope.reshape(step_count, -1)


def estimate_from_encoded(
    weights: Weights,
    encoded: tuple[Array, Array],
    step_count: Int[Array, ""],
    is_looped: bool = False,
) -> StepEstimates:
    """Return the estimates of the first `step_count` steps of `encoded`, looped if `is_looped`."""
    encodings, envelopes = encoded
    size, dtype = len(encodings), encodings.dtype

    def apply_layer(layer: _Layer, margin: int = 0, buffer: Array | None = None) -> Array:
        """Return `layer` at all steps, zeroed at invalid ones, with `margin` zeros at each end."""

        def compute_masked(start: Array | int, count: int) -> Array:
            return jnp.where(is_valid_step(start, count), layer(start, count), 0)

        valid_count = step_count if is_looped else None
        return compute_in_blocks(
            compute_masked, size, valid_count, _LAYER_BLOCK_SIZE, 0, margin, buffer
        )

    def is_valid_step(start: Array | int, count: int) -> Array:
        indices = start + jnp.arange(count, dtype=jnp.int32)[:, None]
        return (indices >= 0) & (indices < step_count)

    def slice_rows(array: Array, start: Array | int, count: int) -> Array:
        return lax.dynamic_slice_in_dim(array, start, count, allow_negative_indices=False)

    def average_envelopes(start: Array | int, count: int) -> Array:
        first, *others = jnp.split(slice_rows(envelopes, start, count), STEP_FRAMES, axis=1)
        return sum(others, first) * (1 / STEP_FRAMES)

    means = apply_layer(average_envelopes, _CONTRAST_RADIUS)

    def add_contrast(start: Array | int, count: int) -> Array:
        indices = start + jnp.arange(count, dtype=jnp.int32)[:, None]
        stops = jnp.minimum(indices + _CONTRAST_RADIUS + 1, step_count)
        term_counts = stops - jnp.maximum(indices - _CONTRAST_RADIUS, 0)
        shifted = [slice_rows(means, start + n, count) for n in range(2 * _CONTRAST_RADIUS + 1)]
        scale = 1 / jnp.maximum(term_counts, 1).astype(dtype)
        local_mean = prevent_fusion(sum(shifted[1:], shifted[0]) * scale)
        relative = (
            slice_rows(envelopes, start, count) - jnp.tile(local_mean, (1, STEP_FRAMES))
        ) * 2.5
        return slice_rows(encodings, start, count) + _apply_dense(
            weights, "contrast", relative, local_mean
        )

    def apply_convolution(state: Array, layer_index: int, start: Array | int, count: int) -> Array:
        taps = [
            slice_rows(state, start + _MARGIN + n * _DILATIONS[layer_index], count)
            for n in (-1, 0, 1)
        ]
        return taps[1] + _apply_dense(
            weights, f"convolution_{layer_index}", *map(jax.nn.relu, taps)
        )

    def build_pooling_layer(state: Array) -> _Layer:
        """Return a layer that adds pooled features of `state`, such as talker and reverberation."""

        def project_state(start: Array | int, count: int) -> Array:
            projected = _apply_dense(
                weights, "traits", jax.nn.relu(slice_rows(state, start + _MARGIN, count))
            )
            return jnp.concatenate([jax.nn.relu(projected), jnp.ones((count, 1), dtype)], 1)

        def sum_shifted(array: Array, stride: int, start: Array | int, count: int) -> Array:
            first, *others = (
                slice_rows(array, start + n * stride, count) for n in range(len(_POOL_OFFSETS))
            )
            return sum(others, first)

        sum_windows = functools.partial(
            sum_shifted, apply_layer(project_state, _POOL_OFFSETS[-1]), 1
        )
        sums = apply_layer(sum_windows, _POOL_OFFSETS[-1] * len(_POOL_OFFSETS))

        def add_pooled(start: Array | int, count: int) -> Array:
            feature_sums, term_counts = jnp.split(
                prevent_fusion(sum_shifted(sums, len(_POOL_OFFSETS), start, count)),
                [_POOLED_WIDTH - 1],
                1,
            )
            pooled = _apply_dense(
                weights, "pooled", feature_sums * (1 / jnp.maximum(term_counts, 1))
            )
            return slice_rows(state, start + _MARGIN, count) + pooled

        return add_pooled

    state, spare_buffer = apply_layer(add_contrast, _MARGIN), None
    for layer_index in range(len(_DILATIONS if has_two_stages(weights) else _FIRST_DILATIONS)):
        if layer_index == len(_FIRST_DILATIONS):
            state, spare_buffer = (
                apply_layer(build_pooling_layer(state), _MARGIN, spare_buffer),
                state,
            )
        state, spare_buffer = (
            apply_layer(
                functools.partial(apply_convolution, state, layer_index), _MARGIN, spare_buffer
            ),
            state,
        )

    def compute_outputs(start: Array | int, count: int) -> Array:
        hidden = _apply_dense(
            weights, "hidden", jax.nn.relu(slice_rows(state, start + _MARGIN, count))
        )
        counts, values = jnp.split(
            _apply_dense(weights, "output", jax.nn.relu(hidden)), [1], axis=1
        )
        return jnp.concatenate([jax.nn.softplus(counts) + _MIN_COUNT, jax.nn.sigmoid(values)], 1)

    counts, correlations = jnp.split(apply_layer(compute_outputs), [1], axis=1)
    return StepEstimates(counts[:, 0], correlations)


def estimate_steps(weights: Weights, speech: ActiveSpeechFrames) -> StepEstimates:
    """Run the whole network on `speech`. Up to three trailing frames belong to no step."""
    dtype = speech.level_frame.dtype
    weights = {name: jnp.asarray(array, dtype) for name, array in weights.items()}
    size, step_count = (
        (speech.kept_indices.size - 1) // STEP_FRAMES,
        (speech.frame_count - 1) // STEP_FRAMES,
    )

    def encode_block(start: Array | int, count: int) -> tuple[Array, Array]:
        return encode_steps(
            weights, compute_features(speech, start * STEP_FRAMES, count * STEP_FRAMES)
        )

    encoded = compute_in_blocks(
        encode_block, size, step_count if speech.is_looped else None, _ENCODER_BLOCK_SIZE, axis=0
    )
    return estimate_from_encoded(weights, encoded, step_count, speech.is_looped)

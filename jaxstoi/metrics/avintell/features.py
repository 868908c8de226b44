"""The features that the presets `whisper` and `mosa-net-plus` get from Whisper's frozen encoder.

The encoder runs on one span at a time, and each signal's level is normalised separately.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxstoi.dsp.numerics import mask_padding
from jaxstoi.engine.buckets import compute_bucket_length
from jaxstoi.engine.executables import cached_jit
from jaxstoi.metrics.avintell.config import MOSA, NetworkConfig
from jaxstoi.metrics.avintell.spans import MAX_SPAN_FRAMES, MIN_NORMALIZED_POWER, SPAN_FRAMES
from jaxstoi.metrics.avintell.spectrogram import HOP, RATE, count_frames
from jaxstoi.metrics.avintell.utterances import UtteranceBlock
from jaxstoi.metrics.whisper import encoder as whisper
from jaxstoi.metrics.whisper.encoder import WhisperEncoder

_INPUT_RMS = 0.1  # of each span that the encoder gets


def _compute_span_features(
    preset: str, encoder: WhisperEncoder, signals: Float[Array, "roles frames*256"], length: Array
) -> Float[Array, "frames width"]:
    """Return the features of one span of `signals`, which has `length` valid samples.

    MOSA-Net+ gets the encoder's nearest frame. `whisper` gets one vector in every frame: each
    feature's covariance over time between the two signals, or its mean if there is only one.
    """
    frame_count, signals = signals.shape[1] // HOP, mask_padding(signals, length[None])
    power = jnp.square(signals).sum(1, keepdims=True) / jnp.maximum(length, 1).astype(signals.dtype)
    signals *= _INPUT_RMS * lax.rsqrt(power + MIN_NORMALIZED_POWER)
    valid_count = jnp.maximum(-(-length // whisper.HOP), 1)
    if preset == MOSA:
        nearest = (HOP * np.arange(frame_count, dtype=np.int32) + whisper.HOP // 2) // whisper.HOP
        return encoder(signals[0], length)[jnp.minimum(nearest, valid_count - 1)]

    def average_frames(values: Array) -> Array:
        is_valid = jnp.arange(len(values), dtype=valid_count.dtype)[:, None] < valid_count
        total = jnp.where(is_valid, values, 0).sum(0, keepdims=True)
        return total / valid_count.astype(values.dtype)

    def encode_signal(signal: Array) -> Array:
        return list(encoder.iterate_states(signal, length))[encoder.feature_layer_index]

    states = jax.vmap(encode_signal)(signals)
    degraded, *reference = jnp.unstack(whisper.standardize_frames(states))
    terms = (degraded - average_frames(degraded)) * reference[0] if reference else degraded
    return jnp.broadcast_to(average_frames(terms), (frame_count, terms.shape[1]))


def compute_traced_features(
    config: NetworkConfig,
    encoder: WhisperEncoder,
    signals: Float[Array, "roles frames*256"],
    length: Array,
    span_ids: Int[Array, " frames"],
) -> Float[Array, "frames width"]:
    """Return the features of `signals`, padded after `length` samples, under any transformation."""
    if span_ids.size <= MAX_SPAN_FRAMES:
        return _compute_span_features(config.preset, encoder, signals, length)
    buffer_size, last_span_index = MAX_SPAN_FRAMES * HOP, span_ids.max()
    padded = jnp.pad(signals, ((0, 0), (0, buffer_size)))

    @jax.checkpoint
    def encode_span(span_index: Array) -> Array:
        start = span_index * SPAN_FRAMES * HOP
        span_length = jnp.where(span_index == last_span_index, length - start, SPAN_FRAMES * HOP)
        samples = lax.dynamic_slice_in_dim(padded, start, buffer_size, 1)
        return _compute_span_features(config.preset, encoder, samples, span_length)

    features = lax.map(encode_span, jnp.arange(span_ids.size // SPAN_FRAMES, dtype=jnp.int32))
    span_indices = span_ids.clip(0)
    offsets = jnp.arange(span_ids.size, dtype=span_indices.dtype) - span_indices * SPAN_FRAMES
    return features[span_indices, offsets.clip(max=MAX_SPAN_FRAMES - 1)]


_run_span = cached_jit("preset")(_compute_span_features)


def compute_host_features(
    config: NetworkConfig, encoder: WhisperEncoder, block: UtteranceBlock
) -> np.ndarray:
    """Return the features of `block`, with shape (frames, width). Unscored spans get zeros."""
    signals = np.stack([block.utterance.signals[role] for role in config.roles])
    span_indices = block.utterance.get_span_indices(count_frames(signals.shape[1]))
    features = np.zeros((span_indices.size, config.feature_width), signals.dtype)
    for span_index in np.unique(span_indices[block.scored_frames]):
        frame_indices = np.flatnonzero(span_indices == span_index)
        samples = signals[:, frame_indices[0] * HOP :][:, : frame_indices.size * HOP]
        buffer_size = compute_bucket_length(max(frame_indices.size * HOP, RATE), RATE)
        buffer_size += -buffer_size % HOP
        padded = np.pad(samples, ((0, 0), (0, buffer_size - samples.shape[1])))
        span_features = _run_span(config.preset, encoder, padded, np.int32(samples.shape[1]))
        features[frame_indices] = np.asarray(span_features)[: frame_indices.size]
    return features

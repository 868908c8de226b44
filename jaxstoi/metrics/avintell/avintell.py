"""`avintell`: from waveforms to a learned intelligibility score."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from numpy.typing import ArrayLike

from jaxstoi.dsp.numerics import compute_inverse_norm, normalize_peak
from jaxstoi.dsp.resample import resample_padded
from jaxstoi.dsp.segments import compute_min_sample_count
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.devices import get_local_layout
from jaxstoi.engine.measure import Clip, Measure, Request, Result, Setup, compute_failure_flags
from jaxstoi.engine.validation import validate_model_type
from jaxstoi.io.checksums import hash_model
from jaxstoi.metrics.avintell.config import NetworkConfig
from jaxstoi.metrics.avintell.covariates import encode_covariates
from jaxstoi.metrics.avintell.features import compute_traced_features
from jaxstoi.metrics.avintell.host import Models, score_clips
from jaxstoi.metrics.avintell.network import AVIntell
from jaxstoi.metrics.avintell.spans import compute_span_indices
from jaxstoi.metrics.avintell.spectrogram import HOP, RATE, count_frames
from jaxstoi.metrics.whisper.encoder import WhisperEncoder


@functools.cache
def _load_default_model() -> AVIntell:
    get_local_layout()  # starts JAX, so that the weights are put on the device once
    return AVIntell.default()


def _resolve_model(model: AVIntell | None) -> AVIntell:
    return _load_default_model() if model is None else validate_model_type(model, AVIntell)


def _attach_encoder(model: AVIntell, encoder: WhisperEncoder | None = None) -> Models:
    """Return `model` with the encoder that it names. `encoder` is used if its checksum matches."""
    if (name := model.config.encoder) is None:
        return model, None
    return model, encoder if encoder and encoder.checksum == name.checksum else name.load()


def _score_clip(clip: Clip, models: Models, sample_rate: int) -> Result:
    """Score one padded `clip` at `sample_rate` Hz, under any JAX transformation."""
    model, encoder = models
    config, dtype, rows, peaks = model.config, clip.signals["degraded"].dtype, {}, {}
    # Each row is at 16 kHz, has an RMS of 1, and is padded to an integer number of frames.
    for role, signal in clip.signals.items():
        samples, length = resample_padded(signal, clip.length, sample_rate, RATE)
        samples, peaks[role] = normalize_peak(samples)
        samples *= compute_inverse_norm(
            jnp.square(samples).sum() / jnp.maximum(length, 1).astype(dtype)
        )
        samples = samples[: config.fixed_length]
        frame_count = count_frames(config.fixed_length or samples.size)
        padding = jnp.zeros(frame_count * HOP - samples.size, dtype)
        rows[role] = jnp.concatenate([samples, padding])[None]
    frame_indices = jnp.arange(frame_count, dtype=jnp.int32)
    valid_count = count_frames(config.fixed_length or length)
    span_ids = jnp.where(
        frame_indices < valid_count, compute_span_indices(frame_indices, valid_count), -1
    )
    covariates = jnp.broadcast_to(clip.inputs.astype(dtype), (1, frame_count, clip.inputs.size))
    features = jnp.zeros((frame_count, 0), dtype)
    if encoder is not None:
        signals = jnp.concatenate([rows[role] for role in config.roles])
        features = compute_traced_features(config, encoder, signals, length, span_ids)
    # Spectrograms, a convolutional tower for each, a BiLSTM, and two dense layers for each frame.
    scores, is_scored = model(rows, span_ids[None], covariates, features[None])
    mean = jnp.where(is_scored, scores, 0).sum() / jnp.maximum(is_scored.sum(dtype=dtype), 1)
    failure_flags = compute_failure_flags(peaks[config.activity_role], peaks["degraded"])
    return Result({"avintell": mean.clip(0, 1)}, {"avintell": failure_flags}, {})


@functools.cache
def _get_measure(config: NetworkConfig) -> Measure:
    return Measure(
        {"avintell": config.activity_role},
        _score_clip,
        config.roles,
        min_sample_count=compute_min_sample_count,
        cpu_batch_seconds=16.0,
        memory_factor=32 if config.encoder else 1,
        score_blockwise=score_clips,
        is_always_blockwise=True,
    )


def configure(request: Request) -> Setup:
    """Set up the model of `request`, with covariates from its options or its manifest's columns."""
    model = _resolve_model(request.options.get(AVIntell.kind))
    models = _attach_encoder(model, request.options.get(WhisperEncoder.kind))
    if request.columns is None:
        values_by_name = request.options.get("covariates")
        inputs = functools.partial(encode_covariates, model.config.covariates, values_by_name)
        return Setup(_get_measure(model.config), models, batch_inputs=inputs)
    if model.config.covariates and not len(request.columns.table.columns):
        raise ValueError(
            f"the model needs the column '{model.config.covariates[0].name}': score a manifest "
            "that has it, or pass arrays and covariates to jaxstoi.avintell"
        )
    covariates = request.columns.encode_covariates(model.config.covariates)

    def describe_network() -> dict[str, str]:
        settings = [model.get_settings(), hashlib.sha256(covariates.tobytes()).hexdigest()]
        return {"network": hash_model(model.get_arrays(), settings)}

    return Setup(_get_measure(model.config), models, covariates, describe_network)


def avintell(
    reference: ArrayLike | None,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
    model: AVIntell | None = None,
    covariates: Mapping[str, ArrayLike] | None = None,
) -> Any:
    """Return AVIntell: the proportion of words understood, as a network predicts it.

    The shipped weights predict a speech recogniser (Whisper), not people. To predict listeners,
    fine-tune them on a listening test with `jaxstoi train --init default`.

    Args:
        reference: Clean speech, as for `stoi`. `None` if the model is reference-free.
        degraded: The same speech after noise or processing, of shape (..., time), time-aligned
            with the reference.
        sample_rate: The rate of both signals, in Hz. Static under `jit`.
        lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
        model: The network. The default is `AVIntell.default()`.
        covariates: If the model was trained with covariates, their values by name: one for all
            items, or one for each.

    Returns:
        One score from 0 to 1 for each item. It is NaN for an item that is shorter than 0.41 s,
        holds NaN or infinity, or whose reference (or only signal) is all zero.

    Raises:
        ValueError: If a shape, `sample_rate` or `lengths` is invalid, if `model` needs a reference
            and has none, or if `covariates` does not match the model's.
        TypeError: If `model` is not an `AVIntell`, or a categorical covariate is traced.

    Example:
        >>> import numpy as np
        >>> clean, noise = np.random.default_rng(0).normal(size=(2, 3, 16000))
        >>> avintell(clean, clean + noise, 16000).shape
        (3,)
    """
    model = _resolve_model(model)
    if reference is None and model.config.reference:
        raise ValueError(
            "this model needs a reference; got reference=None. `train(..., reference=False)` "
            "makes a reference-free model"
        )
    signals = {"reference": reference, "degraded": degraded}
    inputs = functools.partial(encode_covariates, model.config.covariates, covariates)
    measure, models = _get_measure(model.config), _attach_encoder(model)
    return score_arrays(measure, signals, sample_rate, lengths, models, inputs).values["avintell"]

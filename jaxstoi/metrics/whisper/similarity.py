"""`whisper_similarity`: the cosine similarity of two signals in a speech recogniser."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxstoi.dsp.numerics import compute_inverse_norm, compute_peak, divide_by_peak
from jaxstoi.dsp.resample import compute_resampled_length, resample_padded
from jaxstoi.dsp.segments import compute_min_sample_count
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.audio import split_into_windows
from jaxstoi.engine.buckets import compute_bucket_length
from jaxstoi.engine.devices import Layout, get_local_layout
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.inputs import get_working_dtype
from jaxstoi.engine.losses import compute_array_loss
from jaxstoi.engine.measure import (
    Clip,
    Measure,
    Request,
    Result,
    Setup,
    compute_failure_flags,
    for_each_clip,
)
from jaxstoi.engine.streams import resample_in_blocks
from jaxstoi.engine.threads import thread_map
from jaxstoi.engine.typing import NumpyOrJaxArray
from jaxstoi.engine.validation import validate_model_type
from jaxstoi.metrics.whisper.encoder import (
    HOP,
    MAX_SAMPLE_COUNT,
    WhisperEncoder,
    standardize_frames,
)
from jaxstoi.metrics.whisper.spectrogram import RATE

_NAME, _ROLES = "whisper_similarity", ("reference", "degraded")
_MAX_FRAME_RMS = 0.2  # the reference's loudest frame is scaled to this RMS
_RANGE_DB = 30  # below that frame, within which a frame of the reference is active


def compare_frames(
    encoder: WhisperEncoder, pair: Float[Array, "2 time"], length: Array
) -> tuple[list[Float[Array, " frames"]], Float[Array, " frames"]]:
    """Return each frame's cosine after each layer, and each frame's energy in the reference.

    `pair` holds up to 30 s at 16 kHz, zero-padded after `length` samples to a multiple of `HOP`.
    """
    energies = jnp.square(pair[0].reshape(-1, HOP)).mean(1)
    pair *= _MAX_FRAME_RMS * compute_inverse_norm(energies.max())

    def encode_signal(signal: Array) -> list[Array]:
        return [standardize_frames(states) for states in encoder.iterate_states(signal, length)]

    return [(states[0] * states[1]).mean(1) for states in jax.vmap(encode_signal)(pair)], energies


def _compare_span(encoder: WhisperEncoder, pair: Array, length: Array) -> tuple[Array, Array]:
    cosines, energies = compare_frames(encoder, pair, length)
    return cosines[encoder.feature_layer_index], energies  # `jit` drops later layers


def _average_active_frames(cosines: NumpyOrJaxArray, energies: NumpyOrJaxArray) -> Any:
    """Return the mean of `cosines` where `energies` is within `_RANGE_DB` of its maximum."""
    xp = cosines.__array_namespace__()
    is_active = energies > energies.max() / 10 ** (_RANGE_DB / 10)
    return xp.where(is_active, cosines, 0).sum() / xp.maximum(is_active.sum(dtype=cosines.dtype), 1)


def _normalize_pair(pair: Array) -> tuple[Array, Array]:
    """Return `pair` over the reference's peak, or zeros if it is not finite, and both peaks."""
    peaks = jax.vmap(compute_peak)(pair)
    is_usable = jnp.isfinite(peaks).all() & (peaks[0] > 0)
    return divide_by_peak(jnp.where(is_usable, pair, 0), jnp.where(is_usable, peaks[0], 1)), peaks


def _score_clip(clip: Clip, encoder: WhisperEncoder, sample_rate: int) -> Result:
    resampled = [resample_padded(clip.signals[r], clip.length, sample_rate, RATE) for r in _ROLES]
    (pair, peaks), length = _normalize_pair(jnp.stack([s for s, _ in resampled])), resampled[0][1]
    padding_multiple = HOP if pair.shape[1] <= MAX_SAMPLE_COUNT else MAX_SAMPLE_COUNT
    pair = jnp.pad(pair, ((0, 0), (0, -pair.shape[1] % padding_multiple)))
    if padding_multiple == HOP:
        frames = _compare_span(encoder, pair, length)
    else:  # one span at a time, recomputed in the backward pass
        spans = pair.reshape(2, -1, MAX_SAMPLE_COUNT).swapaxes(0, 1)
        remaining_lengths = length - MAX_SAMPLE_COUNT * jnp.arange(len(spans), dtype=length.dtype)
        frames = lax.map(
            jax.checkpoint(lambda span: _compare_span(encoder, *span)), (spans, remaining_lengths)
        )
    value = _average_active_frames(*frames)
    return Result({_NAME: value}, {_NAME: compute_failure_flags(*peaks)}, {})


@cached_jit()
def _run_span(encoder: WhisperEncoder, pair: Array, length: Array) -> tuple[Array, ...]:
    pair, peaks = _normalize_pair(pair)
    return *_compare_span(encoder, pair, length), peaks


def _score_blockwise(clip: Clip, encoder: WhisperEncoder, layout: Layout) -> Result:
    signals = [clip.signals.get(role, clip.signals["degraded"]) for role in _ROLES]
    dtype = get_working_dtype(*(signal.dtype for signal in signals))
    sample_count = min(
        compute_resampled_length(signal.size, signal.sample_rate, RATE) for signal in signals
    )
    streams = (
        split_into_windows(
            resample_in_blocks(s, dtype, layout.block_frame_count, RATE),
            MAX_SAMPLE_COUNT,
            MAX_SAMPLE_COUNT,
        )
        for s in signals
    )

    def score_span(task: tuple[int, np.ndarray, np.ndarray]) -> tuple[np.ndarray, ...]:
        remaining_length, reference, degraded = task
        length = min(remaining_length, MAX_SAMPLE_COUNT)
        buffer_size = min(
            -(-compute_bucket_length(max(length, RATE), RATE) // HOP) * HOP, MAX_SAMPLE_COUNT
        )
        pair = np.pad(
            np.stack([reference, degraded])[:, :length], ((0, 0), (0, buffer_size - length))
        )
        cosines, energies, peaks = jax.device_get(_run_span(encoder, pair, np.int32(length)))
        return cosines, energies * np.nan_to_num(peaks[0], posinf=0).astype(float) ** 2, peaks

    empty_result = np.zeros(1), np.zeros(1), np.zeros(2)
    tasks = zip(range(sample_count, 0, -MAX_SAMPLE_COUNT), *streams, strict=False)
    cosines, energies, peaks = zip(
        empty_result, *thread_map(score_span, tasks, ordered=True), strict=True
    )
    value = _average_active_frames(np.concatenate(cosines), np.concatenate(energies))
    return Result({_NAME: value}, {_NAME: compute_failure_flags(*np.max(peaks, 0))}, {})


_MEASURE = Measure(
    {_NAME: "reference"},
    _score_clip,
    min_sample_count=compute_min_sample_count,
    chunk_seconds=8.0,
    memory_factor=32,
    score_blockwise=for_each_clip(_score_blockwise),
)


def _resolve_encoder(model: WhisperEncoder | None) -> WhisperEncoder:
    get_local_layout()  # starts JAX, so that the weights are put on the device once
    return WhisperEncoder.default() if model is None else validate_model_type(model, WhisperEncoder)


def configure(request: Request) -> Setup:
    """Set up the measure with the encoder in `request`, or the default one."""
    encoder = _resolve_encoder(request.options.get(WhisperEncoder.kind))
    return Setup(_MEASURE, encoder, describe=lambda: {"encoder": encoder.hash_weights()})


def whisper_similarity(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
    model: WhisperEncoder | None = None,
) -> Any:
    """Return the mean cosine between the two signals' features in Whisper's encoder.

    Frames in which the reference is silent are ignored. Both signals get the same gain, so a
    degraded signal that is much louder or quieter than its reference scores lower.

    Args:
        reference: Clean speech, as for `stoi`.
        degraded: The same speech after noise or processing, of shape (..., time), time-aligned
            with the reference.
        sample_rate: The rate of both signals, in Hz. Static under `jit`.
        lengths: Each item's valid sample count, of shape (...). Later samples are ignored.
        model: The encoder. By default that of whisper-base, which is downloaded on first use.

    Returns:
        One score for each item, at most 1. It is NaN for an item that is shorter than 0.41 s,
        holds NaN or infinity, or whose reference is all zero.

    Raises:
        ValueError: If a shape, `sample_rate` or `lengths` is invalid.
        TypeError: If `model` is not a `WhisperEncoder`.
        FileNotFoundError: If the default model cannot be downloaded.

    Example:
        >>> clean = np.random.default_rng(0).normal(size=16000)
        >>> round(float(whisper_similarity(clean, clean, 16000)), 2)  # doctest: +SKIP
        1.0
    """
    signals = {"reference": reference, "degraded": degraded}
    encoder = _resolve_encoder(model)
    return score_arrays(_MEASURE, signals, sample_rate, lengths, encoder).values[_NAME]


def whisper_similarity_loss(
    reference: ArrayLike,
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
    model: WhisperEncoder | None = None,
    reduction: str = "mean",
) -> Array:
    """Return one minus the mean of `whisper_similarity`.

    Args:
        reference, degraded, sample_rate, lengths, model: As for `whisper_similarity`.
        reduction: As for `stoi_loss`.

    Returns:
        The loss. Items that have no score are treated as in `stoi_loss`.

    Raises:
        ValueError: If `reduction` is invalid. Other errors are as for `whisper_similarity`.

    Example:
        >>> clean, noise = np.random.default_rng(0).normal(size=(2, 16000))
        >>> loss = lambda degraded: whisper_similarity_loss(clean, degraded, 16000)
        >>> jax.grad(loss)(jnp.asarray(clean + noise)).shape  # doctest: +SKIP
        (16000,)
    """
    signals = {"reference": reference, "degraded": degraded}
    encoder = _resolve_encoder(model)
    return compute_array_loss(_MEASURE, reduction, signals, sample_rate, lengths, encoder)

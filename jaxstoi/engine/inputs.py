"""Validation of the shapes, dtypes and lengths of the audio that callers pass."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxstoi.dsp.resample import RATE
from jaxstoi.engine.audio import PCM_TYPES
from jaxstoi.engine.measure import BOTH_EARS, Clip, Measure, Role, get_right_ear_role
from jaxstoi.engine.typing import NumpyOrJaxArray

MAX_LENGTH = 2**30  # samples are counted in int32, with a margin for padding
_MIN_SAMPLES_PER_SECOND = 2000  # lengths that are all this many times below the size are in seconds


def _convert_to_array(values: ArrayLike, name: str) -> Any:
    """Return a JAX array unchanged, and other `values` as a NumPy array, if possible a view."""
    if isinstance(values, jax.Array):
        return values
    if (torch := sys.modules.get("torch")) and isinstance(values, torch.Tensor):
        if values.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{name} is a tensor that requires a gradient, but this function cannot give "
                "PyTorch one. Train with jaxstoi.torch.Loss, or to only score, call .detach()."
            )
        # NumPy cannot view PyTorch's bfloat16.
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"the items of {name} differ in length: pad them and pass `lengths`, "
            "or use jaxstoi.score"
        ) from error


def convert_to_audio(values: ArrayLike, name: str) -> Any:
    """Return `values` as an array of samples, or raise if its dtype has no full scale."""
    array = _convert_to_array(values, name)
    if array.dtype.kind in "USO":
        raise TypeError(f"{name} must be an array of samples; jaxstoi.score reads files")
    if not (array.dtype.kind == "f" or array.dtype.name in ("bfloat16", *PCM_TYPES)):
        raise TypeError(
            f"{name} has dtype {array.dtype.name}, which has no full scale as audio: "
            f"pass floats, or PCM as {', '.join(PCM_TYPES)}"
        )
    return array


def convert_to_mono(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as one 1-D NumPy signal, or raise."""
    samples = np.asarray(convert_to_audio(values, name))
    if samples.ndim != 1:
        raise ValueError(f"{name} has shape {samples.shape}; each signal must be 1-D")
    return samples


def get_working_dtype(*dtypes: np.dtype) -> np.dtype:
    """Return float32, or float64 if one of `dtypes` has 64 bits and JAX has x64 on."""
    is_double = jax.enable_x64.value and any(dtype.itemsize >= 8 for dtype in dtypes)
    return np.dtype(np.float64 if is_double else np.float32)


def validate_min_length(
    measure: Measure, shape: tuple[int, ...], name: str, sample_rate: int
) -> None:
    """Raise if the last axis of `shape` is too short for `measure`."""
    min_sample_count = measure.min_sample_count(sample_rate)
    if not shape or shape[-1] < min_sample_count:
        duration = ""
        if min_sample_count != measure.min_sample_count(2 * sample_rate):
            duration = f" ({min_sample_count / sample_rate:.2f} s) at {sample_rate} Hz"
        raise ValueError(
            f"{name} has shape {shape}, but time is the last axis and needs at least "
            f"{min_sample_count} samples{duration}. Transpose audio of shape (time, channels)."
        )


def _validate_max_length(
    measure: Measure, signal: NumpyOrJaxArray, name: str, sample_rate: int
) -> None:
    """Raise if `signal` exceeds `MAX_LENGTH` or the limit of `measure`."""
    if (seconds := signal.shape[-1] / sample_rate) > measure.max_seconds:
        raise ValueError(
            f"{name} lasts {seconds:,.1f} s, and this measure takes up to "
            f"{measure.max_seconds:g} s: cut it, or use jaxstoi.score with a `window`"
        )
    max_length = MAX_LENGTH * min(sample_rate, RATE) // RATE
    if signal.shape[-1] > max_length:
        raise ValueError(
            f"{name} has {signal.shape[-1]:,} samples, over the limit of {max_length:,}: "
            "use jaxstoi.score"
        )


def _validate_pair_shapes(name: str, shape: tuple[int, ...], degraded: tuple[int, ...]) -> None:
    """Raise unless `shape` broadcasts unambiguously with the shape `degraded`."""
    if shape[-1] != degraded[-1]:
        raise ValueError(
            f"{name} has {shape[-1]} samples and degraded has {degraded[-1]}; they must be "
            "equally long. jaxstoi.score aligns such pairs and cuts them to their overlap."
        )
    if len(shape) not in (1, len(degraded)) or not all(
        a == b or 1 in (a, b) for a, b in zip(shape[:-1], degraded, strict=False)
    ):
        raise ValueError(
            f"{name} has shape {shape} and degraded {degraded}; they must have the same "
            f"rank and leading axes that broadcast, unless the {name} is one 1-D signal"
        )


def validate_leading_shape(name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
    """Raise unless `shape`, of per-item values, is empty or broadcasts to `batch` at its rank."""
    if len(shape) not in (0, len(batch)) or not all(
        a in (1, b) for a, b in zip(shape, batch, strict=False)
    ):
        raise ValueError(
            f"{name} has shape {shape}; it must be a scalar, or have the rank of the "
            f"leading axes {batch} and broadcast to them"
        )


def _is_traced(lengths: ArrayLike | None) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(lengths))


def _validate_lengths(lengths: ArrayLike | None, batch: tuple[int, ...], size: int) -> Any:
    """Return `lengths` as int32 that broadcasts to `batch`, with -1 for invalid traced ones."""
    if lengths is None:
        return np.int32(size)
    if _is_traced(lengths):
        lengths = jnp.asarray(lengths)
    lengths = _convert_to_array(lengths, "lengths")
    if lengths.size and not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths counts samples, so it must be integers, not {lengths.dtype}")
    validate_leading_shape("lengths", lengths.shape, batch)
    is_traced = isinstance(lengths, jax.core.Tracer)
    lengths = lengths.astype(int) if is_traced else np.asarray(lengths, np.int64)
    max_length = lengths.max(initial=0)
    is_in_seconds = (max_length > 0) & (max_length <= size // _MIN_SAMPLES_PER_SECOND)
    is_invalid = (lengths < 0) | (lengths > size) | is_in_seconds
    if not is_traced and is_invalid.any():
        raise ValueError(
            f"lengths counts each item's valid samples, from 0 to the array's {size}, and not "
            f"seconds or shares of the longest; got {lengths[is_invalid].flat[0]}"
        )
    return (jnp if is_traced else np).where(is_invalid, -1, lengths).astype(np.int32)


def validate_loss_lengths(measure: Measure, lengths: ArrayLike | None, sample_rate: int) -> None:
    """Raise if concrete `lengths` leave no item long enough, so that the loss would be 0."""
    if lengths is None or _is_traced(lengths):
        return
    lengths = np.asarray(_convert_to_array(lengths, "lengths"))
    min_sample_count = measure.min_sample_count(sample_rate)
    if lengths.size and lengths.max() < min_sample_count:
        raise ValueError(
            f"`lengths` counts samples, not frames: its maximum is {lengths.max()}, and this loss "
            f"needs an item of at least {min_sample_count} samples"
        )


def select_roles(measure: Measure, arrays: Mapping[Role, Any]) -> dict[Role, Any]:
    """Return the `arrays`, of any library, that `measure` reads, with a role for each ear."""
    if not measure.is_binaural or BOTH_EARS[-1] in arrays:
        return {role: arrays[role] for role in measure.roles}
    ears = {}
    for role in ("reference", "degraded"):
        if (shape := tuple(arrays[role].shape))[-2:-1] != (2,):
            raise ValueError(
                f"{role} has shape {shape}, but this measure needs (..., 2, time): the left ear "
                "and the right. Transpose audio of shape (time, 2)."
            )
        ears[role], ears[get_right_ear_role(role)] = (
            arrays[role][..., 0, :],
            arrays[role][..., 1, :],
        )
    return {role: ears[role] for role in measure.roles}


def build_clips(
    measure: Measure, arrays: Mapping[Role, Any], sample_rate: int, lengths: ArrayLike | None
) -> tuple[Clip, tuple[int, ...]]:
    """Return the validated `arrays` that `measure` reads, and their broadcast leading shape."""
    signals = select_roles(
        measure, {r: convert_to_audio(arrays[r], r) for r in measure.roles if r in arrays}
    )
    for role, signal in signals.items():
        validate_min_length(measure, signal.shape, role, sample_rate)
        _validate_max_length(measure, signal, role, sample_rate)
    for role, signal in signals.items():
        _validate_pair_shapes(role, signal.shape, signals["degraded"].shape)
    *batch, size = np.broadcast_shapes(*(signal.shape for signal in signals.values()))
    return Clip(signals, _validate_lengths(lengths, tuple(batch), size)), tuple(batch)

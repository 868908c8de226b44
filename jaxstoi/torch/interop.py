"""Scoring PyTorch tensors with JAX, on the tensors' device."""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from numpy.typing import ArrayLike

from jaxstoi.engine import buckets, devices
from jaxstoi.engine.arrays import score_on_host
from jaxstoi.engine.batching import VectorizationWidth
from jaxstoi.engine.inputs import build_clips, convert_to_audio
from jaxstoi.engine.measure import Clip, Result, Role, Setup
from jaxstoi.engine.runtime import is_jax_initialized, raise_if_forked
from jaxstoi.engine.traced import score_batch

_VISIBLE_DEVICES_OPTION = "jax_cuda_visible_devices"
_MIN_ROW_COUNT = 8  # on an accelerator, where a smaller batch would take no less time


def _get_cpu_device() -> Any:
    """Return JAX's CPU device, or None if `JAX_PLATFORMS` excludes it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def _find_jax_device(device: torch.device) -> Any:
    """Return the JAX device for the PyTorch `device`, or None if JAX cannot use it."""
    if device.type == "cpu":
        return _get_cpu_device()
    if device.type != "cuda":
        return None
    # A distributed process uses one GPU, but JAX would allocate memory on all of them.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (
        is_distributed
        and jax.config.read(_VISIBLE_DEVICES_OPTION) == "all"
        and not is_jax_initialized()
    ):
        jax.config.update(_VISIBLE_DEVICES_OPTION, str(device.index))
    gpus = (gpu for gpu in jax.local_devices() if gpu.platform == "gpu")
    return next((gpu for gpu in gpus if gpu.local_hardware_id == device.index), None)


def initialize_jax(device: torch.device) -> None:
    """Start JAX for tensors on `device`, before a model's setup starts it on every GPU."""
    raise_if_forked()
    _find_jax_device(device)


@functools.cache
def _warn_cpu_fallback(device_type: str) -> None:
    """Warn once for each `device_type`, even if the warning filter is set to repeat."""
    cuda_version = (torch.version.cuda or "12").split(".")[0]
    advice = ""
    if device_type == "cuda":
        advice = f' To keep them on the GPU, run `pip install "jax[cuda{cuda_version}]"`.'
    warnings.warn(
        f"JAX cannot use this {device_type} device, so jaxstoi copies the tensors to the CPU and "
        f"scores them there.{advice}",
        stacklevel=1,
    )


def _score_via_dlpack(
    setup: Setup, clips: Clip, batch_shape: tuple[int, ...], sample_rate: int, dtype: np.dtype
) -> Result:
    """Score `clips`, of tensors with leading axes `batch_shape`, without leaving their device.

    PyTorch pads the batch to one of a few shapes, because padding in JAX would compile too.
    """
    item_count, sample_count = math.prod(batch_shape), clips.signals["degraded"].shape[-1]
    row_count = max(_MIN_ROW_COUNT, 1 << (item_count - 1).bit_length())
    padded_size = buckets.compute_bucket_length(sample_count, sample_rate)

    def export_signal(signal: torch.Tensor) -> jax.Array:
        padded = signal.new_zeros(row_count, padded_size)
        expanded = signal.expand(*batch_shape, sample_count)
        padded[:item_count, :sample_count] = expanded.reshape(item_count, sample_count)
        return jax.dlpack.from_dlpack(padded)  # JAX waits for PyTorch's current stream

    def pad_host_rows(leaf: np.ndarray) -> np.ndarray:
        flat = np.reshape(leaf, (item_count, *leaf.shape[len(batch_shape) :]))
        return np.pad(flat, [(0, row_count - item_count)] + [(0, 0)] * (flat.ndim - 1))

    def import_result(leaf: jax.Array) -> torch.Tensor:
        tensor = torch.from_dlpack(leaf)[:item_count]  # that stream waits for JAX
        if tensor.ndim == 1:
            return tensor.reshape(batch_shape).clone()
        return tensor[:, :sample_count].clone().view(*batch_shape, sample_count)

    items = Clip(
        {role: export_signal(signal) for role, signal in clips.signals.items()},
        *jax.tree.map(pad_host_rows, (np.broadcast_to(clips.length, batch_shape), clips.inputs)),
    )
    width = VectorizationWidth.choose(setup.measure, padded_size / sample_rate)
    result = score_batch(
        items, setup.params, width, measure=setup.measure, sample_rate=sample_rate, dtype=dtype
    )
    tensors = jax.tree.map(import_result, result)
    if (device := clips.signals["degraded"].device).type == "cuda":
        # JAX does not know of PyTorch's stream, and may reuse the memory once `result` is gone.
        torch.cuda.current_stream(device).synchronize()
    return tensors


def score_tensors(
    setup: Setup, signals: Mapping[Role, torch.Tensor], sample_rate: int, lengths: ArrayLike | None
) -> Result:
    """Score `signals`, of shape (..., time), with the measure of `setup`.

    The result has tensors on the degraded signal's device, in float64 only if that signal is.
    """
    torch_device = signals["degraded"].device
    is_float64 = signals["degraded"].dtype == torch.float64
    jax_device = _find_jax_device(torch_device)
    dtype = np.dtype(np.float64 if is_float64 else np.float32)
    if jax_device is None and _get_cpu_device() is not None:
        _warn_cpu_fallback(torch_device.type)
    # Validation needs only the shapes and dtypes.
    placeholders = {
        role: np.broadcast_to(
            convert_to_audio(torch.zeros((), dtype=s.dtype, device="cpu"), role), s.shape
        )
        for role, s in signals.items()
    }
    clips, batch_shape = build_clips(setup.measure, placeholders, sample_rate, lengths)
    clips = clips._replace(inputs=setup.batch_inputs(batch_shape))
    scoring_device = jax_device or _get_cpu_device() or jax.local_devices()[0]
    with jax.default_device(scoring_device), jax.enable_x64(is_float64):
        if (layout := devices.get_local_layout()).is_vectorized and jax_device is not None:
            signals = {role: signal.detach().to(torch_device) for role, signal in signals.items()}
            # PyTorch exports only tensors that are on its current device.
            with torch.accelerator.device_index(torch_device.index):
                clips = clips._replace(signals=signals)
                return _score_via_dlpack(setup, clips, batch_shape, sample_rate, dtype)
        views = {role: convert_to_audio(signal.detach(), role) for role, signal in signals.items()}
        clips = clips._replace(signals=views)
        result = score_on_host(
            setup.measure, clips, batch_shape, setup.params, sample_rate, dtype, layout
        )
    return jax.tree.map(lambda leaf: torch.from_numpy(leaf).to(torch_device), result)

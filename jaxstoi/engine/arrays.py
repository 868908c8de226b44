"""The entry point of every measure's array function and loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxstoi.engine import buckets, devices
from jaxstoi.engine.audio import Audio, Batch
from jaxstoi.engine.batching import VectorizationWidth
from jaxstoi.engine.chunks import run_short_clip
from jaxstoi.engine.host import is_short_clip, score_items
from jaxstoi.engine.inputs import build_clips, get_working_dtype
from jaxstoi.engine.measure import Clip, Measure, Result, Role
from jaxstoi.engine.traced import score_batch
from jaxstoi.engine.typing import PyTree
from jaxstoi.engine.validation import validate_sample_rate


def _get_extra_shapes(measure: Measure, clips: Clip, rate: int) -> dict[str, tuple[int, ...]]:
    return measure.extras(Batch(clips.signals["degraded"], clips.length, rate))


def _score_on_device(
    measure: Measure, clips: Clip, params: PyTree, rate: int, dtype: np.dtype
) -> Result:
    """Score device `clips`. Outside `jit` they are padded, so that lengths share programs."""
    signals, degraded = clips.signals, clips.signals["degraded"]
    is_eager = all(map(buckets.can_be_padded, jax.tree.leaves((clips, params))))
    size = (
        buckets.compute_bucket_length(degraded.shape[-1], rate) if is_eager else degraded.shape[-1]
    )
    shapes = _get_extra_shapes(measure, clips, rate)
    clips = clips._replace(signals={r: buckets.pad_signal(s, size) for r, s in signals.items()})
    width = VectorizationWidth.choose(measure, size / rate, signals.values())
    result = score_batch(clips, params, width, measure=measure, sample_rate=rate, dtype=dtype)
    extras = {name: result.extras[name][..., *map(slice, shape)] for name, shape in shapes.items()}
    return result._replace(extras=extras)


def _score_only_item(measure: Measure, clips: Clip, rank: int, params: PyTree, rate: int) -> Result:
    """Score the only item of `clips`, which has `rank` leading axes, without the scheduler."""
    length = clips.length.item()
    signals = {
        role: Audio.from_array(np.asarray(signal).ravel()[:length], rate)
        for role, signal in clips.signals.items()
    }
    inputs = jax.tree.map(lambda leaf: leaf[(0,) * rank], clips.inputs)
    return run_short_clip(measure, Clip(signals, length, inputs), params, rank)


def score_on_host(
    measure: Measure,
    clips: Clip,
    batch: tuple[int, ...],
    params: PyTree,
    rate: int,
    dtype: np.dtype,
    layout: devices.Layout,
) -> Result:
    """Return the NumPy result of valid host `clips`, whose leading axes broadcast to `batch`."""
    count, shape = math.prod(batch), (*(batch or (1,)), clips.signals["degraded"].shape[-1])
    lengths = np.broadcast_to(clips.length, batch).reshape(count).astype(int)
    batches = {r: Batch(np.broadcast_to(s, shape), lengths, rate) for r, s in clips.signals.items()}
    flat_inputs = jax.tree.map(
        lambda x: np.reshape(x, (count, *x.shape[len(batch) :])), clips.inputs
    )
    result = score_items(measure, batches, params, flat_inputs, layout, dtype)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)


def score_arrays(
    measure: Measure,
    signals: Mapping[Role, Any],
    sample_rate: float,
    lengths: ArrayLike | None = None,
    params: PyTree = None,
    inputs: Callable[[tuple[int, ...]], Any] = lambda batch: None,
) -> Result:
    """Validate the arguments, then score JAX `signals` where they are and host ones in chunks.

    Given the batch's leading shape, `inputs` returns `Clip.inputs` with those leading axes.
    """
    if isinstance(sample_rate, jax.core.Tracer):
        raise TypeError("sample_rate must be static under jit: close over it, or mark it static")
    rate, layout = validate_sample_rate(sample_rate), devices.get_local_layout()
    clips, batch = build_clips(measure, signals, rate, lengths)
    clips = clips._replace(inputs=inputs(batch))
    dtype = get_working_dtype(*(signal.dtype for signal in clips.signals.values()))
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((clips, params)))
    # With one CPU device a JAX array is host memory too, and the host path uses every core.
    has_other_devices = layout.is_vectorized or jax.device_count() > 1
    if is_traced or (
        has_other_devices and any(isinstance(s, jax.Array) for s in clips.signals.values())
    ):
        return _score_on_device(measure, clips, params, rate, dtype)
    layout = layout._replace(is_single_item=math.prod(batch) == 1)
    is_short = is_short_clip(measure, clips.signals["degraded"].shape[-1] / rate, layout)
    if is_short and not _get_extra_shapes(measure, clips, rate):
        return _score_only_item(measure, clips, len(batch), params, rate)
    result = score_on_host(measure, clips, batch, params, rate, dtype, layout)
    values, extras = jax.device_put((result.values, result.extras))
    return Result(values, result.failure_flags, extras)

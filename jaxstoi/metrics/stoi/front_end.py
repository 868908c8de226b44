"""The STOI family's shared front end: from an item's waveforms to envelopes without silence."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxstoi.dsp import frames
from jaxstoi.dsp.blocks import apply_in_windows, compute_in_blocks
from jaxstoi.dsp.envelopes import BAND_COUNT, compute_band_envelopes
from jaxstoi.dsp.numerics import compute_peak, divide_by_peak, matmul
from jaxstoi.dsp.platforms import prevent_fusion
from jaxstoi.dsp.resample import RATE, compute_traced_resampled_length, resample_signal
from jaxstoi.dsp.segments import SEGMENT_FRAMES
from jaxstoi.engine.measure import Clip, Role
from jaxstoi.engine.typing import NumpyOrJaxArray

SEGMENT_CONTEXT = SEGMENT_FRAMES + 2
_ENERGY_BLOCK, _ENVELOPE_BLOCK, _SEGMENT_BLOCK = 128, 64, 96  # frames
_MAX_WINDOW_SEGMENTS = 448

type _Preprocess = Callable[[Array, Array | int], Array]  # of half-frames and their first row


class MetricMean(NamedTuple):
    """A metric's mean over an item, or over one block of a long recording."""

    value: Array
    weight: Float[Array, ""]  # for averaging `value` over the blocks of a recording
    correlations: Float[Array, "rows columns"] | None = None  # the map that `value` averages


class MapShape(NamedTuple):
    """The shape of a metric's map. The default is one row per band and one column per segment."""

    rows: int = BAND_COUNT
    span: int = SEGMENT_FRAMES  # kept frames in a column
    stride: int = 1  # kept frames from one column to the next

    def count_columns[T: (int, Array)](self, frame_count: T) -> T:
        """Return the column count for `frame_count` kept frames. The last frame is in no column."""
        return (frame_count - self.span + self.stride - 1) // self.stride

    def compute_center_seconds(self, kept_indices: NumpyOrJaxArray) -> NumpyOrJaxArray:
        """Return the time of each column's centre in the input, from the `kept_indices`."""
        column_count = self.count_columns(kept_indices.size)
        center_indices = kept_indices[self.span // 2 :: self.stride][:column_count]
        return (center_indices + 0.5) * (frames.HOP / RATE)


@dataclasses.dataclass
class ActiveSpeechFrames:
    """An item's signals without the frames in which its activity signal is silent.

    Envelopes are computed on first access, and are shared by all metrics.
    """

    halves: Mapping[Role, Float[Array, "rows 128"]]
    peaks: Mapping[Role, Float[Array, ""]]
    kept_indices: Int[Array, " frames"]  # into `halves`
    frame_count: Int[Array, ""]  # of valid entries in `kept_indices`
    original_indices: Int[Array, " frames"]  # of the same frames in the whole recording
    level_frame: Float[Array, "2 128"]  # the frame that defines the activity signal's level
    # For a block of a recording: the number of kept frames before it, and the `(start, stop)` of
    # the kept frames that it scores. The frames outside that range are context.
    preceding_count: Int[Array, ""] | int = 0
    output_range: tuple[Array, Array] | None = None
    is_looped: bool = False  # whether `compute_in_blocks` loops, stopping at `frame_count`

    def is_in_output_range(self, indices: Int[Array, " n"]) -> Bool[Array, " n"]:
        """Return whether the kept frames at `indices` are scored by this block."""
        start, stop = self.output_range or (0, self.kept_indices.size)
        return (indices >= start) & (indices < stop)

    @cached_property
    def is_valid_segment(self) -> Bool[Array, " segments"]:
        starts = jnp.arange(self.kept_indices.size - SEGMENT_FRAMES, dtype=jnp.int32)
        return self.is_in_output_range(starts) & (starts < self.frame_count - SEGMENT_FRAMES)

    def join_frames(
        self, role: Role, preprocess: _Preprocess, start: Array | int, count: int
    ) -> Float[Array, "count+1 128"]:
        """Overlap-add `count` kept frames of `role` from `start`.

        Returns `preprocess(halves, first_row)`. `first_row` counts from the recording's start.
        """
        rows = start + jnp.arange(count + 1, dtype=jnp.int32)
        joined = frames.overlap_add(*prevent_fusion((self.halves[role], self.kept_indices, rows)))
        return prevent_fusion(preprocess(joined, self.preceding_count + start))

    def compute_envelopes(self, role: Role, preprocess: _Preprocess) -> Float[Array, "15 frames-1"]:
        """Return the band envelopes of `role`. `preprocess` is as in `join_frames`."""

        def compute_block(start: Array | int, count: int) -> Array:
            return compute_band_envelopes(self.join_frames(role, preprocess, start, count))

        valid_count = self.frame_count - 1 if self.is_looped else None
        return compute_in_blocks(
            compute_block, self.kept_indices.size - 1, valid_count, _ENVELOPE_BLOCK
        )

    @cached_property
    def degraded_envelopes(self) -> Float[Array, "15 frames-1"]:
        return self.compute_envelopes(
            "degraded", lambda rows, _: divide_by_peak(rows, self.peaks["degraded"])
        )

    @cached_property
    def reference_envelopes(self) -> Float[Array, "15 frames-1"]:
        return self.compute_envelopes(
            "reference", lambda rows, _: divide_by_peak(rows, self.peaks["reference"])
        )

    def map_segments(
        self, function: Callable[..., Array], *envelopes: Array
    ) -> Float[Array, "15 segments"]:
        """Return `function(*envelopes)`, which has one column per segment, computed blockwise."""
        if not self.is_looped:
            return apply_in_windows(
                function, envelopes, SEGMENT_FRAMES - 1, _MAX_WINDOW_SEGMENTS, axis=1
            )

        def compute_block(start: Array | int, count: int) -> Array:
            windows = (
                lax.dynamic_slice_in_dim(e, start, count + SEGMENT_FRAMES - 1, 1) for e in envelopes
            )
            return function(*windows)

        segment_count = self.kept_indices.size - SEGMENT_FRAMES
        # A program for short items is faster with smaller blocks.
        return compute_in_blocks(
            compute_block,
            segment_count,
            self.frame_count - SEGMENT_FRAMES,
            min(_SEGMENT_BLOCK, segment_count // 6),
        )

    def average_correlations(self, correlations: Float[Array, "15 segments"]) -> MetricMean:
        """Return the mean of `correlations` over the bands and the valid segments."""
        is_valid, dtype = self.is_valid_segment, correlations.dtype
        band_sums = matmul(np.ones(BAND_COUNT, dtype), correlations)
        weight = is_valid.sum(dtype=dtype)
        value = jnp.where(is_valid, band_sums, 0).sum() / (BAND_COUNT * jnp.maximum(weight, 1))
        return MetricMean(value, weight, correlations)


class FrontEnd(Protocol):
    """Returns an item at 10 kHz without the frames in which `activity_role` is silent.

    `use_sustained_level` is as in `frames.find_level_energy`. Results are cached across metrics.
    """

    def __call__(
        self, activity_role: Role, use_sustained_level: bool = False, /
    ) -> ActiveSpeechFrames: ...


class StoiMetric(NamedTuple):
    """The definition of one score column of the STOI family."""

    name: str
    activity_role: Role
    function: Callable[[FrontEnd, Any], MetricMean]  # of the front end and `params[params_key]`
    params_key: str = ""
    value_index: int | tuple[()] = ()  # if `function` returns several values
    context_frames: int = SEGMENT_CONTEXT  # needed on each side of a block's output range
    use_sustained_level: bool = False  # the argument that `function` passes to the front end
    map_shape: MapShape = MapShape()
    reduce_map: Callable[[Any, Any], Any] | None = None  # values from the whole map and its times


def _compute_energies(
    halves: Array, peak: Array, start: Array | int, count: int
) -> Float[Array, " count"]:
    rows = lax.dynamic_slice_in_dim(lax.stop_gradient(halves), start, count + 1)
    return frames.compute_frame_energies(divide_by_peak(rows, peak))


def remove_silence(
    resampled: Mapping[Role, Float[Array, " time"]],
    peaks: Mapping[Role, Float[Array, ""]],
    length: Int[Array, ""],
    sample_rate: int,
    is_looped: bool = False,
) -> FrontEnd:
    """Return the front end of the `resampled` signals. `length` is in samples at `sample_rate`."""
    halves = {role: frames.split_half_frames(signal.ravel()) for role, signal in resampled.items()}
    valid_count = frames.count_frames(compute_traced_resampled_length(length, sample_rate))
    padded_count = frames.count_frames(resampled["degraded"].size)

    @cache
    def compute_role_energies(activity_role: Role) -> Float[Array, " frames"]:
        compute_block = partial(_compute_energies, halves[activity_role], peaks[activity_role])
        energies = compute_in_blocks(
            compute_block, padded_count, valid_count if is_looped else None, _ENERGY_BLOCK
        )
        return jnp.where(jnp.arange(padded_count, dtype=jnp.int32) < valid_count, energies, 0)

    @cache
    def select_active_frames(activity_role: Role, use_sustained_level: bool) -> ActiveSpeechFrames:
        energies = compute_role_energies(activity_role)
        kept_indices, kept_count = frames.find_kept_frames(
            frames.is_speech(energies, use_sustained_level)
        )
        # On the CPU `argmax` is not vectorised.
        is_at_level = energies == frames.find_level_energy(energies, use_sustained_level)
        level_index = jnp.where(is_at_level, jnp.arange(padded_count, dtype=jnp.int32), 0).max()
        level_frame = lax.dynamic_slice_in_dim(halves[activity_role], level_index, 2)
        return ActiveSpeechFrames(
            halves, peaks, kept_indices, kept_count, kept_indices, level_frame, is_looped=is_looped
        )

    return lambda activity_role, use_sustained_level=False: select_active_frames(
        activity_role, use_sustained_level
    )


def build_front_end(clip: Clip, sample_rate: int) -> FrontEnd:
    """Return the front end of the padded `clip`, with static shapes."""
    resampled = {
        role: resample_signal(signal, sample_rate) for role, signal in clip.signals.items()
    }
    peaks = {role: compute_peak(signal) for role, signal in resampled.items()}
    return remove_silence(resampled, peaks, clip.length, sample_rate)

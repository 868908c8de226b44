"""Metrics of the STOI family as one `Measure`, with one pass of the front end for all of them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxstoi.dsp.frames import HOP, count_frames
from jaxstoi.dsp.resample import RATE, compute_resampled_length
from jaxstoi.dsp.segments import SEGMENT_FRAMES, compute_min_sample_count
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.devices import Layout
from jaxstoi.engine.measure import (
    Clip,
    FailureFlag,
    Measure,
    Result,
    Role,
    compute_failure_flags,
    for_each_clip,
    get_speech_extra_name,
)
from jaxstoi.engine.typing import NumpyOrJaxArray, PyTree
from jaxstoi.metrics.stoi.blockwise import BlockwiseRecording
from jaxstoi.metrics.stoi.front_end import (
    SEGMENT_CONTEXT,
    FrontEnd,
    MetricMean,
    StoiMetric,
    build_front_end,
)
from jaxstoi.metrics.stoi.looped import build_looped_front_end, create_scratch

type _Params = Mapping[str, PyTree] | None  # by `StoiMetric.params_key`
type _Scratch = dict[Role, Array]


class ScoreMap(NamedTuple):
    """A score and the correlations that it is the mean of.

    Segments are counted after silence removal, so an item has fewer than its duration allows.
    The rest of the last axis is NaN.
    """

    score: Float[Array, "*batch"]
    correlations: Float[Array, "*batch 15 segments"]
    seconds: Float[Array, "*batch segments"]  # the time of each segment's centre in the input


def _compute_speech_seconds(frame_count: int | Array, failure_flags: NumpyOrJaxArray) -> Any:
    """Return the duration of `frame_count` frames, or NaN if a signal is not finite."""
    xp = failure_flags.__array_namespace__()
    is_finite = failure_flags < int(FailureFlag.DEGRADED_NOT_FINITE)
    return xp.where(is_finite, xp.where(frame_count > 0, frame_count + 1, 0) * (HOP / RATE), np.nan)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The metrics to compute, and the extras to return.

    If `with_maps`, each metric has the extras `NAME_map` and `NAME_seconds`, as in a `ScoreMap`.
    `activity_roles` is as in a `Request`.
    """

    metrics: tuple[StoiMetric, ...]
    with_maps: bool = False
    activity_roles: tuple[Role, ...] = ()

    @property
    def all_activity_roles(self) -> list[Role]:
        return sorted({*self.activity_roles, *(metric.activity_role for metric in self.metrics)})

    def _group_metrics(self) -> dict[tuple[Role, bool], tuple[StoiMetric, ...]]:
        """Group the metrics by their activity detection. `activity_roles` use STOI's rule."""
        keys = {(role, False) for role in self.activity_roles}
        keys |= {(m.activity_role, m.use_sustained_level) for m in self.metrics}
        return {
            k: tuple(m for m in self.metrics if (m.activity_role, m.use_sustained_level) == k)
            for k in sorted(keys)
        }

    def __call__(self, front_end: FrontEnd, params: _Params) -> dict[str, MetricMean]:
        """Return each metric's mean over the item or block of `front_end`."""
        call_once = functools.cache(
            lambda function, key: function(front_end, params[key] if params and key else None)
        )
        means = {}
        for metric in self.metrics:
            value, weight, score_map = call_once(metric.function, metric.params_key)
            needs_map = self.with_maps or metric.reduce_map
            metric_value = value[() if metric.reduce_map else metric.value_index]
            means[metric.name] = MetricMean(metric_value, weight, score_map if needs_map else None)
        return means

    def _add_map(
        self,
        result: Result,
        metric: StoiMetric,
        score_map: NumpyOrJaxArray,
        seconds: NumpyOrJaxArray,
    ) -> None:
        if metric.reduce_map:
            result.values[metric.name] = metric.reduce_map(score_map, seconds)[metric.value_index]
        else:
            result.extras.update(
                {f"{metric.name}_map": score_map, f"{metric.name}_seconds": seconds}
            )

    def score_item(self, front_end: FrontEnd, params: _Params) -> Result:
        """Return the result of the whole item in `front_end`."""
        means, result = self(front_end, params), Result({}, {}, {})
        for (role, use_sustained_level), metrics in self._group_metrics().items():
            speech = front_end(role, use_sustained_level)
            failure_flags = compute_failure_flags(
                speech.peaks[role],
                speech.peaks["degraded"],
                speech.frame_count > SEGMENT_FRAMES,
            )
            kept_indices, frame_count = (
                n.astype(speech.level_frame.dtype)
                for n in (speech.kept_indices, speech.frame_count)
            )
            if role in self.activity_roles and not use_sustained_level:
                result.extras[get_speech_extra_name(role)] = _compute_speech_seconds(
                    frame_count, failure_flags
                )
            for metric in metrics:
                value, _, score_map = means[metric.name]
                result.values[metric.name], result.failure_flags[metric.name] = value, failure_flags
                if score_map is not None:
                    columns = jnp.arange(score_map.shape[1], dtype=jnp.int32)
                    column_count = metric.map_shape.count_columns(speech.frame_count)
                    is_valid = (columns < column_count) & (failure_flags == 0)
                    seconds = metric.map_shape.compute_center_seconds(kept_indices)
                    seconds = jnp.where(is_valid, seconds, jnp.nan)
                    score_map = jnp.where(is_valid[None], score_map, jnp.nan)
                    self._add_map(result, metric, score_map, seconds)
        return result

    def score_recording(self, recording: BlockwiseRecording, params: _Params) -> Result:
        """Score `recording` blockwise, omitting the metrics whose activity signal it lacks."""
        result, peaks = Result({}, {}, {}), recording.peaks
        for (role, use_sustained_level), metrics in self._group_metrics().items():
            if role not in peaks:
                continue
            kept_indices = recording.find_active_frames(role, use_sustained_level)
            failure_flags = compute_failure_flags(
                peaks[role],
                peaks["degraded"],
                np.bool_(kept_indices.size > SEGMENT_FRAMES),
            )
            if role in self.activity_roles and not use_sustained_level:
                result.extras[get_speech_extra_name(role)] = _compute_speech_seconds(
                    kept_indices.size, failure_flags
                )
            group_scorer = Scorer(metrics, self.with_maps)
            result.failure_flags.update({metric.name: failure_flags for metric in metrics})
            if failure_flags or not metrics:
                continue
            context_frames = max([SEGMENT_CONTEXT, *(metric.context_frames for metric in metrics)])
            blocks = list(
                recording.map_blocks(
                    group_scorer,
                    kept_indices,
                    role,
                    params,
                    context_frames,
                    use_sustained_level,
                )
            )
            for metric in metrics:
                parts = [
                    (get_columns(metric.map_shape), means[metric.name])
                    for get_columns, means in blocks
                ]
                if not metric.reduce_map:
                    values, weights = np.array([mean[:2] for _, mean in parts], float).T
                    has_weight = weights > 0
                    result.values[metric.name] = np.average(
                        values[has_weight], 0, weights[has_weight]
                    )
                if self.with_maps or metric.reduce_map:
                    score_map = np.hstack(
                        [mean.correlations[:, columns] for columns, mean in parts]
                    )
                    seconds = metric.map_shape.compute_center_seconds(kept_indices)
                    self._add_map(result, metric, score_map, seconds)
        return result

    @functools.cache  # noqa: B019
    def get_measure(self) -> Measure:
        """Return the `Measure`, which is the same object for all equal scorers."""
        needs_reference = "reference" in self.all_activity_roles
        roles = ("reference", "degraded") if needs_reference else ("degraded",)

        def score_clip(clip: Clip, params: _Params, sample_rate: int) -> Result:
            return self.score_item(build_front_end(clip, sample_rate), params)

        def build_looped_scorer(
            sample_rate: int, size: int, dtype: np.dtype
        ) -> tuple[_Scratch, Callable[..., Any]]:
            def score_next(
                scratch: _Scratch, clip: Clip, params: _Params
            ) -> tuple[_Scratch, Result]:
                scratch, front_end = build_looped_front_end(scratch, clip, sample_rate)
                return scratch, self.score_item(front_end, params)

            return dict.fromkeys(roles, create_scratch(sample_rate, size, dtype)), score_next

        def score_blockwise(clip: Clip, params: _Params, layout: Layout) -> Result:
            with BlockwiseRecording(clip.signals, layout.block_frame_count) as recording:
                return self.score_recording(recording, params)

        def compute_extra_shapes(signals: Any) -> dict[str, tuple[int, ...]]:
            shapes: dict[str, tuple[int, ...]] = {
                get_speech_extra_name(role): () for role in self.activity_roles
            }
            for metric in self.metrics if self.with_maps else ():  # then `signals` is a `Batch`
                size = compute_resampled_length(signals.samples.shape[-1], signals.sample_rate)
                column_count = metric.map_shape.count_columns(count_frames(size))
                shapes[f"{metric.name}_seconds"] = (column_count,)
                shapes[f"{metric.name}_map"] = (metric.map_shape.rows, column_count)
            return shapes

        return Measure(
            {metric.name: metric.activity_role for metric in self.metrics},
            score_clip,
            roles,
            min_sample_count=compute_min_sample_count,
            too_short_message=(
                "has too little speech: {speech_seconds:.2f} s, and a score needs 0.41 s"
            ),
            extras=compute_extra_shapes,
            has_item_gradients=not self.with_maps,  # a map is not a scalar per item
            score_blockwise=for_each_clip(score_blockwise),
            build_looped_scorer=build_looped_scorer,
        )


def score_or_map(metric: StoiMetric, return_map: bool, *arguments: Any) -> Any:
    """Return the scores of `metric`, or a `ScoreMap`. `arguments` go to `score_arrays`."""
    values, _, extras = score_arrays(Scorer((metric,), return_map).get_measure(), *arguments)
    if not return_map:
        return values[metric.name]
    return ScoreMap(
        values[metric.name], extras[f"{metric.name}_map"], extras[f"{metric.name}_seconds"]
    )

"""The interface between the engine and a measure. This module imports no JAX."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Role = str  # a signal's name within an item: "reference", "degraded", or a measure's own


def get_right_ear_role(role: Role) -> Role:
    """Return the role of the right ear of `role`, which itself then means the left ear."""
    return f"{role} (right ear)"


BOTH_EARS = (
    "reference",
    "degraded",
    get_right_ear_role("reference"),
    get_right_ear_role("degraded"),
)


class Clip(NamedTuple):
    """One item to score.

    `Measure.score` gets its signals as 1-D float arrays with zeros after `length`. The hooks get
    them as `Audio`, and get no reference if the item has none.
    """

    signals: Mapping[Role, Any]
    length: Any  # in samples
    inputs: Any = None  # a pytree of what else differs by item, such as the listener's thresholds


class FailureFlag(enum.IntFlag):
    """Why an item has no score. Where several apply, the highest is the one to report."""

    DEGRADED_TOO_LOUD = 1  # the extra that `get_level_extra_name` names holds its level
    TOO_LITTLE = 2  # of what the measure needs, as its `too_short_message` explains
    WRONG_LEVEL = 4  # of the reference, which the extra that `get_level_extra_name` names holds
    SILENT = 8
    TOO_SHORT = 16
    TOO_LONG = 32
    DEGRADED_NOT_FINITE = 64
    ACTIVITY_SIGNAL_NOT_FINITE = 128
    IMPOSSIBLE_LENGTH = 256  # only under a trace, where it cannot be raised


def compute_failure_flags(
    activity_peak: Any, degraded_peak: Any, has_enough: Any = np.True_
) -> Any:
    """Return `FailureFlag`s as int32, from NumPy or JAX arrays.

    `activity_peak` is the peak of the signal in which speech is detected, and is infinite if that
    signal is not finite. So is `degraded_peak`. `has_enough` says whether there is enough speech.
    """
    conditions = {
        FailureFlag.TOO_LITTLE: ~has_enough,
        FailureFlag.SILENT: activity_peak == 0,
        FailureFlag.DEGRADED_NOT_FINITE: ~(degraded_peak < np.inf),
        FailureFlag.ACTIVITY_SIGNAL_NOT_FINITE: ~(activity_peak < np.inf),
    }
    return sum(is_set.astype(np.int32) * int(reason) for reason, is_set in conditions.items())


class Result(NamedTuple):
    """The scores of one item, or of many along leading axes."""

    values: dict[str, Any]  # by column. The engine makes a value NaN if it has a flag.
    failure_flags: dict[str, Any]  # by column: `FailureFlag`s as int32, or 0 with a score
    extras: dict[str, Any]  # by name: whatever else was asked for, such as a map


def mask_invalid_scores(result: Result, lengths: Any, min_sample_count: Any) -> Result:
    """Return `result`, of NumPy or JAX arrays, with flags for `lengths` and NaN where flagged."""
    xp = lengths.__array_namespace__()
    flag = xp.where(lengths < 0, int(FailureFlag.IMPOSSIBLE_LENGTH), int(FailureFlag.TOO_SHORT))
    flag = xp.where(lengths < min_sample_count, flag, 0).astype(np.int32)
    failure_flags = {name: flags | flag for name, flags in result.failure_flags.items()}
    values = {
        name: xp.where(failure_flags[name] == 0, v, np.nan) for name, v in result.values.items()
    }
    return Result(values, failure_flags, result.extras)


def _map_clips(
    score_clip: Callable[..., Result], clips: Sequence[Clip], *rest: Any
) -> Iterable[Result]:
    return (score_clip(clip, *rest) for clip in clips)


def for_each_clip(
    score_clip: Callable[[Clip, Any, Any], Result],
) -> Callable[..., Iterable[Result]]:
    """Return a `Measure.score_blockwise` that calls `score_clip(clip, params, layout)`."""
    return functools.partial(_map_clips, score_clip)


@dataclasses.dataclass(frozen=True, eq=False)
class Measure:
    """One or more columns of scores that are computed together.

    Compiled programs belong to the object, so make each measure once. Settings that may change
    without a new compilation go in `params`, a pytree that the engine passes along.
    """

    # Each column's activity role, which is the signal in which speech is detected: "reference" if
    # it needs one, else "degraded". That signal must not be silent.
    columns: Mapping[str, Role]
    score: Callable[[Clip, Any, int], Result]  # of a padded item, `params` and the sample rate
    roles: tuple[Role, ...] = ("reference", "degraded")  # the signals that it reads
    min_sample_count: Callable[[Any], Any] = lambda sample_rate: 1  # in samples
    max_seconds: float = math.inf
    # It completes "the reference signal ...", and may hold {speech_seconds}.
    too_short_message: str = ""
    best_score: float = 1.0  # its loss is this minus the mean score
    # Whether a row has this measure's higher ear, whichever ear the other measures have.
    selects_ear_separately: bool = False
    # The shape that each extra has for one item, given the host's degraded signals.
    extras: Callable[[Any], dict[str, tuple[int, ...]]] = lambda signals: {}
    padding_value: float = math.nan  # of an extra, past the end of its item

    cpu_batch_seconds: float = 0.0  # of audio that the CPU vectorizes under `jit`
    chunk_seconds: float = math.inf  # the most audio in a task for one core
    memory_factor: int = 1  # divides the audio that an accelerator takes at once
    # Whether to compute each item's gradient with its score, as the only residual. Under `jit` such
    # items also run on all CPU cores. That pays unless `params` is large or an item is very cheap.
    has_item_gradients: bool = False

    # Optional hooks. `score_blockwise(clips, params, layout)` gives a `Result` for each of some
    # host items of one format, in bounded memory. It gets an item that is long or has two rates,
    # which is otherwise scored whole. `engine.chunks` describes the other.
    score_blockwise: Callable[[Sequence[Clip], Any, Any], Iterable[Result]] | None = None
    build_looped_scorer: Callable[..., Any] | None = None
    # Whether `score_blockwise` packs short items too, and so gets all, `chunk_seconds` at a time.
    is_always_blockwise: bool = False

    # These belong to a measure that `from_function` made, and are described there.
    function: Callable[[Any, Any, int], Any] | None = None
    floor: float | None = None
    higher_is_better: bool = True

    @property
    def is_binaural(self) -> bool:
        """Whether its signals have two ears, on the axis before time."""
        return self.roles == BOTH_EARS

    @property
    def first_column(self) -> str:
        """The column that the measure's loss is of."""
        return next(iter(self.columns))

    @classmethod
    def from_function(
        cls,
        name: str,
        function: Callable[[Any, Any, int], Any],
        *,
        needs_reference: bool = True,
        higher_is_better: bool = True,
        floor: float | None = None,
        longest: float = 3600.0,
    ) -> "Measure":
        """A measure of your own, for the `metrics` of `score` and `compare`.

        The function runs in worker processes. If it raises or crashes, that one score is missing
        and the row's `error` says why.

        Args:
            name: The name of its column.
            function: `function(reference, degraded, sample_rate)` returns one number. It gets two
                aligned, equally long float64 arrays at the reference's rate, with full scale at 1.
            needs_reference: If False, the function gets None and the whole degraded signal.
            higher_is_better: Set it to False for an error rate or a distance.
            floor: What a missing output counts as in `compare`. By default that is the worst score
                in the comparison, or 0 if 0 is worse.
            longest: Audio of more seconds than this is refused, as the function gets it whole.
        """
        if not (isinstance(name, str) and name.strip() and callable(function)):
            raise TypeError("from_function takes a name, and then a function")

        def score(*_: object) -> Result:
            raise TypeError(f"{name} is a plain function, which only score and compare can run")

        roles = ("reference", "degraded") if needs_reference else ("degraded",)
        return cls(
            {name: roles[0]},
            score,
            roles,
            function=function,
            max_seconds=longest,
            floor=floor,
            higher_is_better=higher_is_better,
        )


class Request(NamedTuple):
    """What a caller asks of a measure's module, whose `configure` returns a `Setup`."""

    metrics: tuple[str, ...]
    options: Mapping[str, Any]  # those that the caller gave: models by kind, and the rest by name
    columns: Any = None  # in `score`, the manifest's `ColumnReader`; None for a batch of arrays
    # Only for the module that detects speech: the signals whose speech it must measure, in
    # seconds, as the extras that `get_speech_extra_name` names.
    activity_roles: tuple[Role, ...] = ()


def get_speech_extra_name(role: Role) -> str:
    """Return the name of the extra that holds the seconds in which `role` is not silent."""
    return f"{role}_speech"


def get_level_extra_name(name: str, role: Role = "reference") -> str:
    """Return the name of the extra with the level of `role` in dB SPL, for the column `name`."""
    return f"{name} {role} level"


def get_error_extra_name(name: str) -> str:
    """Return the name of the extra that says why a function gave no value for column `name`."""
    return f"{name} error"


class Setup(NamedTuple):
    """A measure that is ready for a run."""

    measure: Measure
    params: Any = None
    inputs: Any = None  # `Clip.inputs`, with a leading axis for the recordings
    # What the scores depend on beside the audio, as JSON values for the journal's header.
    describe: Callable[[], dict[str, Any]] = dict
    # For a batch of arrays: `Clip.inputs` with the given leading axes.
    batch_inputs: Callable[[tuple[int, ...]], Any] = lambda batch: None
    has_inputs_by_ear: bool = False  # whether `inputs` has a second axis, for the two ears

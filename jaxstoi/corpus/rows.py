"""From scored items to rows: the better channel's values, and why any are missing."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxstoi.corpus import schema
from jaxstoi.corpus.preprocessing.plans import BINAURAL, DEFAULT_RECORD, PADDED_SUFFIX, Plan
from jaxstoi.corpus.settings import Settings
from jaxstoi.engine.measure import (
    FailureFlag,
    Measure,
    Result,
    get_error_extra_name,
    get_level_extra_name,
    get_speech_extra_name,
)
from jaxstoi.errors import AudioError, ErrorCode, ErrorRole
from jaxstoi.metrics import registry


class Rows(NamedTuple):
    """All the rows of some recordings, in order."""

    recording_indices: np.ndarray
    values: np.ndarray  # with a column for each of `Settings.value_columns`
    errors: dict[int, tuple[str, str]]  # the `error_code` and the message, by row
    stamps: Any = None  # of each row's files, for the journal


def get_item_kind(measure: Measure, metric: str) -> str:
    """Return the field of a channel record that has the item for `metric`."""
    return BINAURAL if measure.is_binaural else measure.columns[metric]


def _find_decode_errors(plan: Plan) -> dict[tuple[str, int], AudioError]:
    """Return the errors of the files in `plan` that failed during scoring, by role and item."""
    errors = {}
    for role, signals in sorted(plan.signals.items()):  # the reference's error takes precedence
        name = role.partition(" ")[0]  # of either ear
        for item, audio in enumerate(signals if isinstance(signals, list) else ()):
            if audio and audio.decode_error:
                error = audio.decode_error.with_subject(f"the {name} file", name)
                errors[name, item] = errors["reference", item] = error
    return errors


def _convert_flags(
    plan: Plan, scores: Result, measure: Measure, metric: str, item: int, reference_seconds: float
) -> AudioError | None:
    """Return why `metric` has no score for `item`, from the highest of its failure flags."""
    flags, signal = scores.failure_flags[metric][item], measure.columns[metric]
    audio = plan.signals[signal][item]
    if flags >= FailureFlag.DEGRADED_NOT_FINITE:
        signal = signal if flags >= FailureFlag.ACTIVITY_SIGNAL_NOT_FINITE else "degraded"
        code, detail = ErrorCode.NOT_FINITE, "holds NaN or infinity"
    elif signal == "reference" and not audio.size:
        return AudioError(
            ErrorCode.PAST_END, "the reference has no audio here", ErrorRole.REFERENCE
        )
    elif flags >= FailureFlag.TOO_LONG:
        limit = f"{metric} takes up to {measure.max_seconds:g} s"
        detail = f"the audio lasts {audio.seconds:,.0f} s, and {limit}"
        is_overlong = signal == "degraded" and reference_seconds <= measure.max_seconds
        return AudioError(
            ErrorCode.TOO_LONG, detail, ErrorRole.OUTPUT if is_overlong else ErrorRole.LIMIT
        )
    elif flags >= FailureFlag.TOO_SHORT:
        needed = measure.min_sample_count(audio.sample_rate) / audio.sample_rate
        detail = f"the audio is too short: {audio.seconds:.2f} s, and a score needs {needed:.2g} s"
        role = (
            ErrorRole.OUTPUT
            if signal == "degraded" and reference_seconds >= needed
            else ErrorRole.LIMIT
        )
        return AudioError(ErrorCode.TOO_SHORT, detail, role)
    elif flags >= FailureFlag.SILENT:
        code, detail = ErrorCode.SILENT, "is silent"
    elif flags >= FailureFlag.WRONG_LEVEL:
        level, (low, high) = (
            scores.extras[get_level_extra_name(metric)][item],
            registry.SPEECH_DB_SPL,
        )
        detail = f"would play at {level:.0f} dB SPL, and speech lies from {low:g} to {high:g}"
        return AudioError(ErrorCode.WRONG_LEVEL, f"the reference {detail}", ErrorRole.REFERENCE)
    elif flags >= FailureFlag.TOO_LITTLE:
        seconds = scores.extras[get_speech_extra_name(signal)][item]
        code = ErrorCode.TOO_LITTLE_SPEECH
        detail = measure.too_short_message.format(speech_seconds=seconds)
    elif flags >= FailureFlag.DEGRADED_TOO_LOUD:
        signal, code = "degraded", ErrorCode.WRONG_LEVEL
        level, limit_db = (
            scores.extras[get_level_extra_name(metric, signal)][item],
            registry.MAX_DB_SPL,
        )
        detail = f"would play at {level:.0f} dB SPL, and the limit is {limit_db:g}"
    else:
        return scores.extras[get_error_extra_name(metric)][item] if measure.function else None
    return AudioError(code, detail).with_subject(f"the {signal} signal", signal)


def _select_better_channels(
    records: np.ndarray, scores: Result, metrics: Mapping[str, Measure], names: Iterable[str]
) -> np.ndarray:
    """Return each row's record that is better by the first of `names` that tells them apart."""
    if (is_first := records["is_first"]).all():
        return records
    keys = []
    for name in names:
        values = scores.values[name][records[get_item_kind(metrics[name], name)]]
        keys.append(-values if metrics[name].higher_is_better else values)
    return records[np.lexsort([-records["coverage"], *keys[::-1], np.cumsum(is_first)])[is_first]]


def build_rows(plan: Plan, scores: Result, settings: Settings) -> tuple[Rows, np.ndarray]:
    """Return the rows of `plan`, and each one's record. `scores` end with a NaN, for item -1."""
    metrics, decode_errors = settings.metrics, _find_decode_errors(plan)
    probes = plan.records[plan.records["is_probe"]]
    probe_items = [("reference", item) for item in (*probes["reference"], *probes[BINAURAL])]
    for role, item in [*decode_errors, *probe_items]:
        for name in (name for name in metrics if metrics[name].columns[name] == role):
            scores.values[name][item] = scores.extras[get_speech_extra_name(role)][item] = np.nan

    ranked = (name for name in dict.fromkeys([*registry.METRICS, *metrics]) if name in metrics)
    records = _select_better_channels(plan.records, scores, metrics, ranked)
    columns = {name: records[name] for name in schema.ROW_FIELDS if name in DEFAULT_RECORD}
    failed_items: dict[int, dict[str, int]] = {}  # by row and metric
    for name, measure in metrics.items():
        selected, kind = records, get_item_kind(measure, name)
        if measure.selects_ear_separately:
            selected = _select_better_channels(plan.records, scores, metrics, [name])
        items = selected[kind]
        if kind != "degraded":  # a score of the overlap is valid only if the padded one is
            padded_items = selected[kind + PADDED_SUFFIX]
            columns[name + PADDED_SUFFIX] = padded = scores.values[name][padded_items]
            items = np.where(np.isnan(padded) & (padded_items >= 0), padded_items, items)
        columns[name] = scores.values[name][items]
        for row in np.flatnonzero(np.isnan(columns[name])).tolist():
            failed_items.setdefault(row, {})[name] = int(items[row])
        if name in registry.WORST_STRETCH[1:]:  # from the recording's start
            columns[name] = (columns[name] + np.nan_to_num(records["window_start"])).round(3)

    columns["speech_seconds"] = np.full(len(records), np.nan)
    for role in settings.options.activity_roles:  # the reference comes last, and its speech counts
        seconds = scores.extras[get_speech_extra_name(role)][records[role]].round(4)
        columns["speech_seconds"] = np.where(np.isnan(seconds), columns["speech_seconds"], seconds)
    if all(m.is_binaural for m in metrics.values()) and (records[BINAURAL] >= 0).any():
        columns["channel"] = np.full(len(records), np.nan)

    def explain_row(record: np.void, items: dict[str, int]) -> tuple[str, str]:
        planned = plan.errors[record["error_index"]] if record["error_index"] >= 0 else {}
        errors = {}
        for name, item in items.items():
            measure = metrics[name]
            error = decode_errors.get((measure.columns[name], item))
            if item >= 0 and not error:
                error = _convert_flags(
                    plan, scores, measure, name, item, record["reference_seconds"]
                )
            error = error or planned.get(get_item_kind(measure, name), planned.get("reference"))
            errors[name] = error or AudioError(ErrorCode.METRIC_FAILED, f"{name} is not finite")
        messages = dict.fromkeys(
            map(str, filter(None, [planned.get("degraded"), *errors.values()]))
        )
        codes = {name: error.qualified_code for name, error in errors.items()}
        return sys.intern(schema.format_error_code(codes)), "; ".join(messages)

    errors = {row: explain_row(records[row], items) for row, items in failed_items.items()}
    values = np.stack([columns[name] for name in settings.value_columns], axis=1)
    return Rows(records["recording_index"].copy(), values, errors, records["stamp"].copy()), records

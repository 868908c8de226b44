"""The result table of a comparison: rows that are scored now, and rows that had their scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.corpus import schema
from jaxstoi.corpus.migrations import estimate_unknown_coverage
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.results import make_text_column
from jaxstoi.corpus.runs import Run
from jaxstoi.corpus.settings import Settings
from jaxstoi.engine.measure import Measure
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.evaluation.comparison.systems import are_computable
from jaxstoi.io.columns import ID_COLUMN, PATH_COLUMNS, WINDOW_COLUMNS
from jaxstoi.metrics.registry import CALIBRATED_SUFFIX


def _add_errors(scores: pd.DataFrame, errors: Mapping[Any, AudioError]) -> pd.DataFrame:
    """Return `scores` with the columns of errors, which take `errors` by row label."""
    columns = scores.reindex(columns=list(schema.ERROR_COLUMNS)).astype(object)
    texts = [(error.qualified_code, str(error)) for error in errors.values()]
    columns.loc[list(errors)] = np.array(texts, object).reshape(-1, 2)
    return scores.assign(**{name: columns[name] for name in schema.ERROR_COLUMNS})


def _substitute_counted_scores(scores: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """In `scores`, give an incomplete output its padded scores, and a silent one an error."""
    for name in metrics:
        if (padded := name + schema.PADDED_SUFFIX) in scores:
            scores[name] = scores[padded].astype(float).fillna(scores[name])
    if "coverage" not in scores:
        return scores
    scores["coverage"] = estimate_unknown_coverage(scores)
    is_silent = (scores["coverage"] == 0) & scores[metrics].notna().any(axis=1)
    error, rows = AudioError(ErrorCode.SILENT, "the degraded signal is silent"), scores[is_silent]
    codes = pd.DataFrame({name: schema.get_error_codes(rows, name) for name in metrics})
    by_row: Any = codes.mask(rows[metrics].notna(), error.qualified_code).to_dict("index")
    for row, by_metric in by_row.items():
        messages = [str(error), *filter(None, (rows["error"][row] or "").split("; "))]
        texts = schema.format_error_code(by_metric), "; ".join(dict.fromkeys(messages))
        scores.loc[[row], list(schema.ERROR_COLUMNS)] = texts
    scores.loc[is_silent, metrics] = np.nan
    return scores


def _arrange_columns(scores: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    """Return `scores` with the columns of `score`, after `system` and `utterance`."""
    for name in scores.columns.intersection([ID_COLUMN, *PATH_COLUMNS, *schema.ERROR_COLUMNS]):
        scores[name] = make_text_column(scores[name].to_numpy(object, na_value=""))
    if "reference" in scores and scores["reference"].isna().all():
        del scores["reference"]
    numeric = [*metrics, "seconds", "speech_seconds"]
    order = [
        *("system", ID_COLUMN, *PATH_COLUMNS, "source", "order", *WINDOW_COLUMNS, *metrics),
        *(*schema.AUDIO_COLUMNS, *(name + schema.PADDED_SUFFIX for name in metrics)),
        *(*schema.ERROR_COLUMNS, *scores),
    ]
    columns = [name for name in dict.fromkeys(order) if name in scores or name in numeric]
    return scores.reindex(columns=columns).astype(dict.fromkeys(numeric, float))


def score_systems(
    run: Run,
    table: RecordingTable,
    systems: Mapping[str, RecordingTable],
    stored: Sequence[str],
    metrics: Mapping[str, Measure | None],
    resolve: Callable[[RecordingTable], Settings],
) -> pd.DataFrame:
    """Return the result table of `table`, which joins `systems`, sorted by system.

    The systems in `stored` have their scores. `resolve` gives the settings for the other rows.
    """
    system, utterance = table.metadata["system"], table.metadata[ID_COLUMN]
    is_pending = ~system.isin(stored) & (utterance != "")
    if not is_pending.any() and are_computable(metrics):
        # Of a reference that is in no table, it is not known yet whether it can be scored.
        is_pending = ~utterance.isin(utterance[pd.isna(table.errors)]) & (utterance != "")
    parts, is_stored, calibrations = [], system.isin(stored), dict[str, Any]()
    # An output without a reference keeps no metadata, which could pass for scores.
    for mask, columns in [(is_stored, None), (~is_stored, ["system", ID_COLUMN, "degraded"])]:
        if len(indices := np.flatnonzero(mask & ~is_pending)):
            frame = table.take(indices).to_frame().set_axis(indices).reindex(columns=columns)
            errors = {index: table.errors[index] for index in indices if table.errors[index]}
            parts.append(_add_errors(frame, errors))
    if is_pending.any():
        pending = table.take(indices := np.flatnonzero(is_pending))
        pending = pending.replace(
            metadata=pending.metadata.dropna(axis=1, how="all"),  # the stored systems' columns
            recordings_per_reference=system[is_pending].nunique(),
            shard_labels="",  # so that `labels` identify all rows in the journal
        )
        keys = zip(system[is_pending], utterance[is_pending], strict=True)
        labels = [f"{systems[name].inputs[0].name} {name} {key}" for name, key in keys]
        frame, row_indices = run.score_table(pending, settings := resolve(pending), labels)
        calibrations |= settings.calibrations
        parts.append(frame.set_axis(indices[row_indices]))
    else:
        run.claim_output()
    scores = pd.concat(parts).sort_index(kind="stable").infer_objects()
    order = np.argsort(scores["system"].map([*systems].index), kind="stable")
    scores = _arrange_columns(scores.iloc[order].reset_index(drop=True), list(metrics))
    counted = _substitute_counted_scores(scores.copy(), list(metrics))
    for name in (name for name in metrics if name + CALIBRATED_SUFFIX in scores):
        mapped = (
            calibrations[name].on_host(counted[name].to_numpy()) if name in calibrations else np.nan
        )
        column = name + CALIBRATED_SUFFIX
        counted[column] = counted[column].where(counted[name] == scores[name], mapped)
    return counted

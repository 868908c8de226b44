"""Converting the journals and result tables of earlier releases, as they are loaded."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxstoi.corpus.preprocessing.planning import plan_recordings
from jaxstoi.corpus.preprocessing.plans import Recording
from jaxstoi.corpus.schema import ROW_FIELDS
from jaxstoi.io.addresses import NO_END
from jaxstoi.io.cells import normalize_cell_text, parse_number
from jaxstoi.io.columns import rename_conflicting_columns
from jaxstoi.metrics import registry

if TYPE_CHECKING:
    from jaxstoi.corpus.settings import Settings

VERSION_KEY, JOURNAL_VERSION = "jaxstoi_journal", 4
_RETIRED_PREDICTOR = "3f3c768b8320808a"  # the `hash_model` of the weights that 0.3.0 shipped
# The `error_code` of a table that has only messages. The first pattern that matches gives it.
_CODES_BY_MESSAGE = {
    "limit:too_long": r"takes (up to|at most) [\d.]+ s",
    "limit:too_short": r"the audio is too short",
    "reference:unknown": r"(^|; )(the|no|more than one) reference(?! has two channels)",
    "output:unknown": r"",
}
_CODE = re.compile(r"([^=]+=)?(reference|output|limit):")


def upgrade_journal_header(
    header: dict[str, Any], settings: dict[str, Any], file: Path, lines: Iterable[Any]
) -> dict[str, Any]:
    """Return a `header` of `file`, which has `lines`, in a form to compare with `settings`."""
    if (version := header.get(VERSION_KEY, 0)) > JOURNAL_VERSION:
        raise ValueError(f"{file} was written by a later release: upgrade jaxstoi")
    if version == 1:  # it has no stamps, so a file must be older than the journal then was
        times = (line.get("last_written") for line in lines if isinstance(line, dict))
        header = header | {"written_ns": min([file.stat().st_mtime_ns, *filter(None, times)])}
    if header.get("predictor") == _RETIRED_PREDICTOR != settings.get("predictor"):
        header = header | {"predictor": settings.get("predictor"), "has_retired_weights": True}
    return header


def _is_unshifted(recording: Recording | None, settings: "Settings") -> bool:
    """Return whether `recording` is known to need no shift. This decodes it, but scores nothing."""
    if not settings.options.uses_reference or settings.options.align == "never":
        return True
    plans = list(plan_recordings([recording], settings.options, 1)) if recording else []
    return bool(plans) and all(
        not plan.errors
        and not np.nan_to_num(plan.records["lag_ms"]).any()
        and np.isnan(plan.records["drift_ppm"]).all()
        for plan in plans
    )


def _upgrade_rows_of_version_2(
    values: list[list[Any]],
    header: dict[str, Any],
    settings: "Settings",
    recording: Recording | None,
) -> list[dict[str, float]] | None:
    """Return `values`, rows of version 1 or 2, by column; None if what they lack is unknown."""
    if settings.options.checks_alignment and not header.get("shifts_late"):
        return None  # equally long pairs were not checked for a lag
    specs = {name: registry.METRICS[name] for name in settings.metrics if name in registry.METRICS}
    if settings.options.has_references != settings.options.uses_reference:
        return None  # the references were not opened, so the coverage is not known
    if any(spec.get_mode for spec in specs.values()):
        return None  # the mode was not saved
    names = [*settings.metrics, *ROW_FIELDS]
    rows = [dict(zip(names, row[:-1], strict=False)) for row in values]
    floors = {name: spec.floor for name, spec in specs.items()}
    if any(not math.isnan(r["lag_ms"]) or any(r[n] == floors[n] for n in floors) for r in rows):
        return None  # the output was cut, shifted or silent, so its coverage is not 1
    start, stop = (recording and (recording.window or recording.outputs[0].span)) or (0, NO_END)
    if stop < NO_END and sum(row["seconds"] for row in rows) < stop - start - 0.01:
        return None  # the segment was shortened to fit its file
    return [row | {"coverage": 1.0} for row in rows]


def upgrade_journal_entry(
    entry: list[Any], header: dict[str, Any], settings: "Settings", recording: Recording | None
) -> list[Any] | None:
    """Return a successful `entry` in the current format, or None if it must be scored again."""
    if header.get("has_retired_weights"):
        return None
    if header[VERSION_KEY] == JOURNAL_VERSION:
        return entry
    if header[VERSION_KEY] == 3:
        names = [name for name in settings.value_columns if name != "drift_ppm"]
        rows = [dict(zip(names, row[:-1], strict=True)) for row in entry[1]]
    else:
        rows = _upgrade_rows_of_version_2(entry[1], header, settings, recording) or []
    # These versions missed small, large and varying lags.
    if not rows or any(abs(row["lag_ms"]) > 0 for row in rows):
        return None
    if not _is_unshifted(recording, settings):
        return None
    stamp = entry[2] if entry[2:] else None
    if recording and stamp is None and max(recording.get_signatures())[0] <= header["written_ns"]:
        stamp = recording.compute_stamp()
    values = [[*(row.get(n, math.nan) for n in settings.value_columns), ""] for row in rows]
    return [entry[0], values, stamp]


def upgrade_result_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return a `table` of scores with `error_code` and `coverage`, which is NaN where not known."""
    texts = table.reindex(columns=["error_code", "error"]).map(normalize_cell_text)
    has_code = texts["error_code"].map(_CODE.match).notna()
    if "error_code" in table and (has_code | (texts == "").all(axis=1)).all():
        return table  # otherwise a column with that name is the user's metadata

    def infer_error_code(message: object) -> str:
        text = normalize_cell_text(message)
        return text and next(
            c for c, pattern in _CODES_BY_MESSAGE.items() if re.search(pattern, text)
        )

    cells = table.reindex(columns=["error", "lag_ms"])
    coverage = pd.Series(1.0, table.index).mask(cells["lag_ms"].map(parse_number).notna())
    names = [name for name in registry.COMPARISON_DEFAULTS if name in table]
    at_floor = [table[name].map(parse_number) == registry.METRICS[name].floor for name in names]
    if at_floor:  # these metrics give a silent output exactly their floor
        coverage = coverage.mask(pd.concat(at_floor, axis=1).all(axis=1), 0.0)
    table = rename_conflicting_columns(table, ["coverage", "error_code"]).assign(
        error_code=cells["error"].map(infer_error_code)
    )
    return table.assign(coverage=coverage) if at_floor or "lag_ms" in table else table


def has_unknown_coverage(table: pd.DataFrame) -> bool:
    """Return whether an upgraded `table` has rows that were cut or shifted by an unknown amount."""
    cells = table.reindex(columns=["coverage", "lag_ms"])
    return bool((cells["coverage"].isna() & cells["lag_ms"].notna()).any())


def estimate_unknown_coverage(scores: pd.DataFrame) -> pd.Series:
    """Return the `coverage` of several systems' `scores`, with an estimate where a table had none.

    That is the row's `speech_seconds` as a share of the most that any system has for its utterance.
    """
    keys = [scores[name] for name in ("utterance", "source") if name in scores]
    speech = scores["speech_seconds"]
    shares = speech / speech.groupby(keys, dropna=False).transform("max")
    was_cut = scores.reindex(columns=["lag_ms"])["lag_ms"].notna()
    return scores["coverage"].astype(float).fillna(shares.where(was_cut))

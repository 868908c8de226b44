"""Finished rows, held compactly, and the result table that they make with their recordings."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks  # type: ignore[import-not-found]

from jaxstoi.corpus import schema
from jaxstoi.corpus.migrations import upgrade_result_table
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.rows import Rows
from jaxstoi.corpus.settings import Settings
from jaxstoi.io import export
from jaxstoi.io.cells import normalize_cell_text, parse_number
from jaxstoi.io.columns import PATH_COLUMNS, WINDOW_COLUMNS
from jaxstoi.metrics import registry

_MAX_LISTED_MISSING = 100  # pandas copies `attrs` with every operation
_SCORE_DECIMALS = 7  # all that a float32 score has
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def _make_text_cells(texts: np.ndarray) -> np.ndarray:
    cells = np.where(texts == "", np.array(None), texts)
    for index, text in () if all(map(str.isascii, texts)) else enumerate(texts):
        cells[index] = text.encode(errors="backslashreplace").decode() or None
    return cells


def make_text_column(texts: np.ndarray) -> pd.Series:
    """Return `texts` with None for "", and with escapes for the stray bytes of a file name."""
    return pd.Series(_make_text_cells(texts), dtype=object, copy=False)


@functools.lru_cache(maxsize=32)
def _make_column_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def _create_frame(columns: dict[str, np.ndarray], row_count: int) -> pd.DataFrame:
    """Return a table that owns `columns`. The constructor would take a third of a clip's time."""
    positions = np.arange(len(columns))[:, None]
    blocks = [(values[None], positions[n]) for n, values in enumerate(columns.values())]
    names = _make_column_index(tuple(columns)).view()  # the caller may set its `name`
    return create_dataframe_from_blocks(blocks, index=pd.RangeIndex(row_count), columns=names)


def _build_source_columns(
    table: RecordingTable, indices: np.ndarray, outputs: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the text columns of a separation task, whose rows cycle through the sources.

    By row, `indices` has the recording in `table`, and `outputs` the index of the source's output.
    """
    sources, count = np.array(table.sources, object), len(table.sources)
    positions = {"degraded": outputs.astype(int), "reference": np.arange(len(indices)) % count}
    columns: dict[str, Any] = {}
    for role, role_positions in positions.items():
        pairs = zip(getattr(table, role)[indices], role_positions, strict=True)
        columns[role] = [table.source_files.get(path, [path] * count)[n] for path, n in pairs]
    orders = [",".join(order) for order in sources[positions["degraded"]].reshape(-1, count)]
    columns |= {"source": sources[positions["reference"]], "order": np.repeat(orders, count)}
    return {name: _make_text_cells(np.array(texts, object)) for name, texts in columns.items()}


def _select_metadata(
    metadata: pd.DataFrame, is_result: bool, columns: Collection[str]
) -> pd.DataFrame:
    """Return `metadata` with names that differ from `columns`, and that pass for no score.

    In a result table, the columns that are computed again are dropped instead.
    """
    reserved = {*columns, "suspected_lag_ms"}
    if is_result:
        # Scores that are not computed again stay, and with them their channel and lag.
        context = ["channel", "lag_ms", "drift_ppm"]
        if any(name in metadata for name in registry.METRICS.keys() - reserved):
            new_names = {n: f"manifest_{n}" for n in context if f"manifest_{n}" not in metadata}
            metadata = metadata.rename(columns=new_names)
        stale = [column for name in reserved for column in schema.list_metric_columns(name)]
        return metadata.drop(columns=[*stale, *context], errors="ignore")
    reserved |= {
        "coverage",
        *schema.METRIC_COLUMNS,
        *(name + schema.PADDED_SUFFIX for name in columns),
    }

    def find_unused_name(name: str) -> str:
        new_name = name
        while new_name in reserved or (new_name != name and new_name in metadata):
            new_name = f"manifest_{new_name}"
        return new_name

    return metadata.rename(columns=lambda label: find_unused_name(str(label)))


def _build_metadata(table: RecordingTable, columns: Collection[str]) -> pd.DataFrame:
    if table.is_result.all() or not table.is_result.any():
        return _select_metadata(table.metadata, table.is_result.all(), columns)
    parts = {kind: np.flatnonzero(table.is_result == kind) for kind in (True, False)}
    return pd.concat(
        _select_metadata(table.metadata.iloc[rows].dropna(axis=1, how="all"), is_result, columns)
        for is_result, rows in parts.items()
    )


def _merge_error_codes(
    frame: pd.DataFrame, table: RecordingTable, indices: np.ndarray, metrics: Collection[str]
) -> pd.Series:
    """Return the `error_code` of `frame`, with the earlier codes of scores that `table` keeps."""
    rows = table.metadata.iloc[indices].reset_index(drop=True)[table.is_result[indices]]
    errors = rows.reindex(columns=list(schema.ERROR_COLUMNS)).map(normalize_cell_text)
    rows = upgrade_result_table(rows[(errors != "").any(axis=1)])
    new = frame.loc[rows.index]
    codes = {
        name: schema.get_error_codes(rows, name).mask(rows[name].map(parse_number).notna(), "")
        for name in rows.columns.intersection([m for m in registry.METRICS if m not in metrics])
    }
    has_earlier_code = (pd.DataFrame(codes, rows.index) != "").any(axis=1)
    for name in metrics:
        codes[name] = schema.get_error_codes(new, name).where(new[name].isna(), "")
    merged = frame["error_code"].copy()
    row: Any
    for row, by_metric in pd.DataFrame(codes)[has_earlier_code].iterrows():
        merged[row] = schema.format_error_code(dict(by_metric[by_metric != ""]))
    return merged


class Results:
    """The rows of `recording_count` recordings, added in any order."""

    def __init__(self, recording_count: int, settings: Settings) -> None:
        self.is_finished, self._settings = np.zeros(recording_count, bool), settings
        self._recording_indices = [np.zeros(0, int)]
        # By column, the first row and the values of each part. One that is all NaN is left out.
        self._columns: dict[str, list[Any]] = {name: [] for name in settings.value_columns}
        self._errors: dict[int, tuple[str, str]] = {}
        self._row_count = 0

    def reserve_capacity(self, recording_count: int) -> None:
        """Allow for `recording_count` more recordings."""
        self.is_finished = np.pad(self.is_finished, (0, recording_count))

    def add_rows(self, rows: Rows) -> None:
        """Keep the `rows` of some recordings that are not finished yet."""
        self.is_finished[rows.recording_indices] = True
        self._recording_indices.append(rows.recording_indices)
        is_empty = np.isnan(rows.values).all(0).tolist()
        for index, parts in enumerate(self._columns.values()):
            if not is_empty[index]:
                parts.append((self._row_count, rows.values[:, index].copy()))
        self._errors |= {self._row_count + row: error for row, error in rows.errors.items()}
        self._row_count += len(rows.values)

    def get_recording_indices(self) -> np.ndarray:
        """Return the recording that each row of the table is of."""
        return np.sort(np.concatenate(self._recording_indices))

    def build_table(self, table: RecordingTable) -> pd.DataFrame:
        """Return the rows in the order of `table`, with the columns that apply. Call it once."""
        settings, indices = self._settings, np.concatenate(self._recording_indices)
        order = np.argsort(indices, kind="stable")
        indices = indices[order]

        def pop_column(name: str) -> np.ndarray:
            values = np.full(len(order), np.nan)
            for start, part in self._columns.pop(name):
                values[start : start + len(part)] = part
            return values[order]

        columns: dict[str, Any] = {"degraded": indices}
        if table.sources:  # the field `channel` then has the index of each source's output
            columns = _build_source_columns(table, indices, pop_column("channel"))
        elif not table.in_memory:
            roles = PATH_COLUMNS if table.has_references else PATH_COLUMNS[:1]
            columns = {role: _make_text_cells(getattr(table, role)[indices]) for role in roles}
        if not settings.options.has_references:
            del self._columns["coverage"]
        padded = [name + schema.PADDED_SUFFIX for name in settings.intrusive_metrics]
        required = {*settings.metrics, "seconds", "speech_seconds", "coverage"}
        for name in (*WINDOW_COLUMNS, *settings.metrics, *schema.AUDIO_COLUMNS, *padded):
            if name in self._columns and (name in required or self._columns[name]):
                columns[name] = pop_column(name)
            if name in settings.calibrations:
                mapped = settings.calibrations[name].on_host(columns[name])
                columns[name + registry.CALIBRATED_SUFFIX] = np.array(mapped)
        modes = {
            name + schema.MODE_SUFFIX: spec.get_mode
            for name, spec in registry.METRICS.items()
            if spec.get_mode and name in settings.metrics
        }
        columns |= {name: pop_column("reference_rate") for name in modes}
        for position, name in enumerate(schema.ERROR_COLUMNS):
            columns[name] = cells = np.empty(len(order), object)
            if self._errors:
                texts = np.array([error[position] for error in self._errors.values()], object)
                cells[list(self._errors)] = _make_text_cells(texts)
                columns[name] = cells[order]

        frame = _create_frame(columns, len(order))
        if "channel" in columns:
            frame["channel"] = pd.array(columns["channel"], "Int64")
        for name, get_mode in modes.items():
            frame[name] = frame[name].map(get_mode, na_action="ignore")
        if table.is_result.any():
            frame["error_code"] = _merge_error_codes(frame, table, indices, settings.metrics)
        if len(table.metadata.columns):
            metadata = _build_metadata(table, set(columns)).reindex(indices).reset_index(drop=True)
            frame = pd.DataFrame(dict(frame.items()) | dict(metadata.items()), copy=False)
        if table.inputs:
            edges = itertools.accumulate((i.recording_count for i in table.inputs), initial=0)
            spans = itertools.pairwise(indices.searchsorted(list(edges)).tolist())
            frame.attrs["inputs"] = [
                {
                    "name": source.name,
                    "rows": stop - start,
                    "missing": len(source.missing),
                    "first_missing": list(source.missing[:_MAX_LISTED_MISSING]),
                    "paired_by": source.pairing_rule or "relative path",
                }
                for source, (start, stop) in zip(table.inputs, spans, strict=True)
            ]
        return frame


def _parse_exact_number(cell: object, is_text: bool) -> int | float | None:
    """Return the number in `cell`, or None if it is empty. Raises if that would change its text."""
    if cell is None or cell is pd.NA or (is_text and cell == "") or cell != cell:
        return None
    if type(cell) is float or (type(cell) is int and abs(cell) < 2**63):
        return cell
    if is_text and isinstance(cell, str):
        if _INTEGER.fullmatch(cell):
            return int(cell)
        if repr(number := float(cell)) == cell and math.isfinite(number):
            return number
    raise ValueError(cell)


def convert_metadata_to_numbers(frame: pd.DataFrame, text_columns: Collection[str]) -> None:
    """Convert the columns after `error` in place, if lossless. Text counts in `text_columns`."""
    names = frame.columns.tolist()
    for name in names[names.index("error") + 1 :]:
        if frame[name].dtype != object:
            continue
        is_text = name in text_columns or name.removeprefix("manifest_") in text_columns
        try:
            cells = [_parse_exact_number(cell, is_text) for cell in frame[name]]
        except (ValueError, TypeError):
            if all(type(cell) is bool for cell in frame[name]):
                frame[name] = frame[name].astype(bool)
            continue
        integers = [cell for cell in cells if type(cell) is int]
        floats = [cell for cell in cells if type(cell) is float]
        if integers and not floats:
            frame[name] = pd.array(cells, "Int64" if None in cells else "int64")
        elif floats and all(abs(integer) < 2**53 for integer in integers):
            if integers and is_text and any(map(float.is_integer, floats)):
                continue  # one of `5` and `5.0` would change
            frame[name] = pd.array(cells, "float64")
            if integers:
                frame.attrs.setdefault(export.WITHOUT_POINT, []).append(name)


def round_scores(batches: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Yield `batches` without the digits of their scores that are only noise."""
    return (batch.round(dict.fromkeys(schema.METRIC_COLUMNS, _SCORE_DECIMALS)) for batch in batches)


def write_results(frame: pd.DataFrame, path: Path, is_relative: np.ndarray | None = None) -> None:
    """Write `frame` as a manifest at `path`. `is_relative` is as in a `RecordingTable`, by row."""
    flags = () if is_relative is None else is_relative.T
    batches = export.rebase_relative_paths(
        frame, path.parent, dict(zip(PATH_COLUMNS, flags, strict=False))
    )
    export.write_table(round_scores(batches), path)

"""`Manifest`, the one form of every stored source, and how a user's table becomes one."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstoi.io import addresses
from jaxstoi.io.cells import normalize_cell_text, parse_number
from jaxstoi.io.columns import (
    ID_COLUMN,
    PATH_COLUMNS,
    WINDOW_COLUMNS,
    ColumnReader,
    ColumnSelection,
    is_result_table,
    rename_conflicting_columns,
)
from jaxstoi.io.containers.members import Index
from jaxstoi.io.manifests import lhotse, nemo
from jaxstoi.io.manifests.reading import (
    JSON_SUFFIXES,
    TEXT_SUFFIXES,
    get_manifest_suffix,
    prefix_errors,
)

_SAMPLED_CELL_COUNT = 100  # of a column, to tell what it holds


class Manifest(NamedTuple):
    """Rows with addresses in `degraded`, perhaps `reference` and a window, and any metadata."""

    rows: pd.DataFrame
    base_directory: str | None = None  # of relative paths; None if the addresses are final
    is_text: bool = False  # whether it was a text file, in which numbers are not told from words
    is_result: bool = False  # whether it is a result table
    shard_label: str = ""  # if it is a shard: tells it from other shards and selections of columns
    may_be_whole: Any = False  # by row: whether its window may be its file's rounded duration
    has_ids: bool = False  # whether its format gave it the column `utterance`
    indexes: Mapping[str, Index] = {}  # of the containers that were scanned for it


def resolve_path(cell: object, base_directory: str) -> tuple[str, bool]:
    """Return a manifest's `cell` as a path from the working directory, and if it was relative."""
    text = "" if cell is None or cell is pd.NA or cell != cell else str(cell)
    path = text.strip().replace("\\", "/")
    if path != text and os.path.lexists(addresses.join_path(base_directory, text)):
        path = text  # the file really has those spaces or backslashes in its name
    if not path or os.path.isabs(path) or addresses.is_command(path):
        return path, False
    return addresses.join_path(base_directory, path), True


def resolve_base_directory(cells: Iterable[object], default: str, alternative: str) -> str:
    """Return `default`, unless the relative paths in `cells` exist only in `alternative`."""
    relative = (addresses.get_file_path(str(cell)) for cell in cells if resolve_path(cell, "")[1])
    sample = list(itertools.islice(relative, _SAMPLED_CELL_COUNT))
    for directory in (default, alternative):
        if any(os.path.lexists(resolve_path(path, directory)[0]) for path in sample):
            return directory
    return default


def find_path_columns(rows: pd.DataFrame) -> list[Any]:
    """Return the columns of `rows` that are reserved for paths, or mostly name audio files."""

    def has_audio_paths(column: pd.Series) -> bool:
        sample = list(itertools.islice(filter(normalize_cell_text, column), _SAMPLED_CELL_COUNT))
        paths = map(str, filter(addresses.is_path, sample))
        return 2 * sum(map(addresses.is_audio_address, paths)) > len(sample)

    return [
        name
        for name, column in rows.items()
        if name in PATH_COLUMNS or (column.dtype.kind == "O" and has_audio_paths(column))
    ]


def _read_seconds(reader: ColumnReader, name: str) -> np.ndarray:
    """Return the times in column `name`, with NaN for an empty cell."""
    advice = "" if name in WINDOW_COLUMNS else " (rename the column if it is not NeMo's)"

    def parse_time(cell: object) -> float:
        if type(cell) is float and 0 <= cell < math.inf:
            return cell
        if normalize_cell_text(cell) and not 0 <= parse_number(cell) < math.inf:
            raise ValueError(f"{name} is {str(cell)!r}, which is not a time in seconds{advice}")
        return parse_number(cell)

    return np.array(reader.read(name, parse_time, is_numeric=True))


def _parse_windows(rows: pd.DataFrame, is_json: bool) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `rows` with numbers in the window columns, their own or else NeMo's.

    Also return which windows may be the whole file: NeMo's that start at 0.
    """
    reader, windows = ColumnReader(rows), np.full((2, len(rows)), np.nan)
    names = [name for name in ("offset", "duration") if reader.has_column(name)]
    is_nemo, may_be_whole = reader.has_column(nemo.PATH_COLUMN), np.zeros(len(rows), bool)
    # A result table has the windows that these columns selected.
    if (is_nemo or len(names) == 2) and not is_result_table(rows):
        start, duration = (
            np.nan_to_num(_read_seconds(reader, name)) if name in names else np.zeros(len(rows))
            for name in ("offset", "duration")
        )
        is_set = (start > 0) | (duration > 0)
        if is_json and not is_nemo:  # each object needs both keys; one that it lacks is NaN
            is_set &= np.all([reader.read(name, lambda cell: cell == cell) for name in names], 0)
        stop = np.where(duration > 0, start + duration, addresses.NO_END)
        windows = np.where(is_set, [start, stop], windows)
        may_be_whole = is_set & (start == 0) & is_nemo
    if WINDOW_COLUMNS[0] in rows:
        start, stop = (_read_seconds(reader, name) for name in WINDOW_COLUMNS)
        is_set = ~(np.isnan(start) & np.isnan(stop))
        invalid = np.flatnonzero(is_set & ~(start < stop)).tolist()
        reader.reject_rows({n: f"{start[n]:g} to {stop[n]:g} is not a window" for n in invalid})
        windows, may_be_whole = np.where(is_set, [start, stop], windows), may_be_whole & ~is_set
    if np.isnan(windows[0]).all():
        return rows.drop(columns=list(WINDOW_COLUMNS), errors="ignore"), may_be_whole
    return rows.assign(**dict(zip(WINDOW_COLUMNS, windows, strict=True))), may_be_whole


def build_manifest(rows: pd.DataFrame, path: str, selection: ColumnSelection) -> Manifest:
    """Select the audio in the `rows` of the file at `path`, which is "" for a DataFrame."""
    name, directory = f"manifest {path}" if path else "the DataFrame", os.path.dirname(path)
    if lhotse.is_lhotse_table(rows):
        selection.select_columns(name, ["degraded"], [])  # it has no other audio to select
        with prefix_errors(name):
            rows, may_be_whole = lhotse.convert_rows(rows, path)
        directory = resolve_base_directory(rows["degraded"], "", directory)
        return Manifest(rows, directory, may_be_whole=may_be_whole, has_ids=True)
    has_degraded = "degraded" in (*rows, *selection.names)
    if nemo.PATH_COLUMN in rows and not (has_degraded or selection.is_clean_only):
        selection = selection.with_main_column(nemo.PATH_COLUMN)
    is_standard = "degraded" in rows and not selection.names
    audio_columns = find_path_columns(rows.filter(PATH_COLUMNS) if is_standard else rows)
    selected = selection.select_columns(name, audio_columns, list(rows))
    # The scores in a result table are of its own pair of columns.
    is_result = is_result_table(rows) and all(role == column for role, column in selected.items())
    paths, indexes = {role: rows[column] for role, column in selected.items()}, dict[str, Index]()
    for role in (role for role, column in selected.items() if column == nemo.PATH_COLUMN):
        paths[role], indexes = nemo.locate_members(rows, directory)
        if role == "degraded" and not indexes:  # NeMo also looks in the working directory
            directory = resolve_base_directory(paths[role], directory, "")
    if indexes and ID_COLUMN not in rows:
        rows = rows.assign(**{ID_COLUMN: paths["degraded"].map(nemo.get_member_key)})
    rows = rows.drop(columns=[column for column in selected.values() if column in PATH_COLUMNS])
    rows, suffix = rename_conflicting_columns(rows, PATH_COLUMNS), get_manifest_suffix(path)
    with prefix_errors(name):
        rows, may_be_whole = _parse_windows(rows.assign(**paths), suffix in JSON_SUFFIXES)
    is_text = suffix in TEXT_SUFFIXES
    return Manifest(rows, directory, is_text, is_result, may_be_whole=may_be_whole, indexes=indexes)

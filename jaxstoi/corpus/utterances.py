"""Joining several systems into one table, in which each has a row for each utterance."""

import filecmp
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.corpus.matching import match_names
from jaxstoi.corpus.pairing import References, ReferenceSet
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.schema import has_sources
from jaxstoi.errors import AudioError, ErrorCode, format_option
from jaxstoi.io.addresses import (
    NO_END,
    find_common_directory,
    get_file_path,
    join_span,
    make_absolute,
    remove_extension,
)
from jaxstoi.io.cells import normalize_cell_text, normalize_label
from jaxstoi.io.columns import ID_COLUMN, PATH_COLUMNS, WINDOW_COLUMNS

_WINDOW_TOLERANCE_SECONDS = 0.25  # by which outputs' last windows may differ
_ADVICE = "give a manifest with a column `utterance` that is the same for all systems"


def remove_window(name: str) -> str:
    """Return the utterance `name` without the time of its window."""
    return re.sub(r" at [\d.]+ s$", "", name)


def _convert_segments(rows: pd.DataFrame, has_ids: bool, references: References) -> pd.DataFrame:
    """Move to the paths each window that is an utterance, which another system may have as a file.

    Such a window has an ID from its format, or is one of `references`.
    """
    spans = list(rows[list(WINDOW_COLUMNS)].itertuples(index=False, name=None))
    known = set(map(make_absolute, getattr(references, "addresses", ())))
    is_segment = [
        not math.isnan(span[0]) and (has_ids or join_span(path, span) in known)
        for path, span in zip(rows["reference"], spans, strict=True)
    ]
    for role in PATH_COLUMNS:
        cells = zip(rows[role], spans, is_segment, strict=True)
        rows[role] = [join_span(path, span) if moves else path for path, span, moves in cells]
    rows.loc[is_segment, list(WINDOW_COLUMNS)] = np.nan
    return rows


def _prepare_rows(table: RecordingTable, references: References) -> pd.DataFrame:
    """Return one system's `table` as rows with absolute paths, and a `source` that may be "".

    A result table has a row for each separated source. Those get the paths of the first source.
    """
    rows = table.to_frame()
    if table.inputs[0].has_ids and table.may_be_whole.any():  # these failed, and keep their names
        rows.loc[table.may_be_whole, list(WINDOW_COLUMNS)] = np.nan
    is_by_source = table.is_result.all() and has_sources(rows)
    rows["source"] = rows["source"].fillna("").astype(str) if is_by_source else ""
    sources = sorted(set(rows["source"]) - {""})
    directory = re.compile(rf"(^|.*/)(?:{'|'.join(map(re.escape, sources))})/")

    def normalize_path(path: str) -> str:
        if sources:
            path = directory.sub(lambda match: f"{match[1]}{sources[0]}/", path, count=1)
        return make_absolute(path)

    for role in PATH_COLUMNS:
        rows[role] = rows[role].map({path: normalize_path(path) for path in set(rows[role])})
    if table.has_window.any():
        return _convert_segments(rows, table.inputs[0].has_ids, references)
    return rows


def _shorten_paths(paths: pd.Series) -> pd.Series:
    """Return `paths` without their common directory and their extensions."""
    prefix_length = len(find_common_directory([*filter(None, paths)]))
    return paths.map(lambda path: remove_extension(path[prefix_length:]))


def _canonicalize_names(names: list[pd.Series]) -> list[pd.Series]:
    """Spell all `names` as the system that has the most does, wherever they match one of those."""
    distinct = [[name for name in series.unique() if name] for series in names]
    known, result = max(distinct, key=len), []
    for series, keys in zip(names, distinct, strict=True):
        matches = zip(keys, match_names(keys, known), strict=True)
        spellings = {name: known[index] for name, index in matches if index is not None}
        result.append(series.map(dict(zip(series, series, strict=True)) | spellings))
    return result


def _name_by_reference(frames: list[pd.DataFrame], references: References) -> list[pd.Series]:
    """Return the utterance names of each of `frames`, from the paths of its references.

    A table from another machine may have the same reference under another path.
    """
    paths = [rows["reference"] for rows in frames]
    if isinstance(references, ReferenceSet):
        pairs = zip(references.addresses, references.names, strict=True)
        names = {make_absolute(address): remove_extension(name) for address, name in pairs}
    else:
        first = set(paths[0]) - {""}
        related = pd.concat(
            [paths[0], *(series for series in paths if not first.isdisjoint(series))]
        )
        names = dict(zip(related, _shorten_paths(related), strict=True))
    names[""] = ""
    result = [p.map(names) if p.isin(names).all() else _shorten_paths(p) for p in paths]
    return _canonicalize_names([pd.Series([*names.values()]), *result])[1:]


def _name_by_output(tables: list[RecordingTable], frames: list[pd.DataFrame]) -> list[pd.Series]:
    """Return the utterance names of each of `frames`, from the IDs or paths of its outputs.

    A table that has only one of the subdirectories keeps that one in its names.
    """
    names: list[Any] = []
    for table, rows in zip(tables, frames, strict=True):
        if table.inputs[0].has_ids:
            names.append(rows[ID_COLUMN].fillna("").astype(str))
        elif table.relative_paths[0]:
            names.append(pd.Series(table.relative_paths).map(remove_extension))
        else:
            names.append(_shorten_paths(rows["degraded"]))
    depth = max(series.str.count("/").max() for series in names)
    for index, table in enumerate(tables):
        is_manifest = not (table.inputs[0].has_ids or table.relative_paths[0])
        if is_manifest and names[index].str.count("/").max() < depth:
            tails = frames[index]["degraded"].str.split("/").str[-depth - 1 :].str.join("/")
            names[index] = tails.map(remove_extension)
    return _canonicalize_names(names)


def _append_details(names: pd.Series, rows: pd.DataFrame, columns: Sequence[str] = ()) -> pd.Series:
    """Return `names` that also tell apart the values of `columns`, and the windows of a file."""
    details = [f", {column} " + rows[column].map(normalize_label) for column in columns]
    if "window_start" in rows:
        details.append(rows["window_start"].map(" at {:.10g} s".format, na_action="ignore"))
    for detail in details:
        names = names.where(names == "", names + detail.astype(object).fillna("").astype(str))
    return names


def _find_duplicates(names: pd.Series, rows: pd.DataFrame) -> pd.Series:
    return rows[["source"]].assign(name=names).duplicated(keep=False) & (names != "")


def _name_utterances(
    tables: list[RecordingTable],
    frames: list[pd.DataFrame],
    references: References,
    by: Sequence[str],
) -> list[pd.Series]:
    """Name the rows by the first of these that tells them apart: ID, reference, `by`, output."""

    def get_duplicate_shares(names: list[pd.Series]) -> np.ndarray:
        return np.array([duplicates.mean() for duplicates in map(_find_duplicates, names, frames)])

    is_paired = all(table.has_references for table in tables)
    # IDs that a format gave are spelt as its writer chose, so a set of references takes precedence.
    has_format_ids = any(table.inputs[0].has_ids for table in tables)
    if all(ID_COLUMN in rows for rows in frames) and not (
        has_format_ids and is_paired and references
    ):
        names = [
            rows[ID_COLUMN].map(lambda cell: str(cell).strip() if normalize_cell_text(cell) else "")
            for rows in frames
        ]
        if not get_duplicate_shares(names).any():
            return _canonicalize_names(names) if has_format_ids else names
    elif is_paired:
        names = _name_by_reference(frames, references)
    else:
        return list(map(_append_details, _name_by_output(tables, frames), frames))
    shares = get_duplicate_shares(with_windows := list(map(_append_details, names, frames)))
    if shares.max() <= 0.5 and np.count_nonzero(shares) < 2:  # a few duplicates are a mistake
        return with_windows
    # Each reference has several outputs, as at several SNRs.
    if by and all(set(by) <= set(rows) for rows in frames):
        with_labels = [_append_details(*pair, by) for pair in zip(names, frames, strict=True)]
        if not get_duplicate_shares(with_labels).any():
            return with_labels
    by_output = (
        new.mask(old == "", "")
        for new, old in zip(_name_by_output(tables, frames), names, strict=True)
    )
    return list(map(_append_details, by_output, frames))


def _rename_failed_files(
    tables: list[RecordingTable], all_names: list[pd.Series]
) -> list[pd.Series]:
    """In `all_names`, name a failed window from 0 s as its file, if a system scored that file.

    Such a window is NeMo's `duration`, which is the whole file's unless the audio is longer.
    """

    def find_failures(table: RecordingTable) -> np.ndarray:
        seconds = table.metadata.reindex(columns=["seconds"])["seconds"].map(normalize_cell_text)
        return table.may_be_whole | (table.is_result & (seconds == "").to_numpy())

    pairs = list(zip(all_names, map(find_failures, tables), strict=True))
    scored = {name for names, has_failed in pairs for name in names[~has_failed]}
    result = []
    for names, has_failed in pairs:
        file_names = names.str.removesuffix(" at 0 s")
        result.append(names.mask(has_failed & file_names.isin(scored), file_names))
    return result


def _validate_names(
    system: str, table: RecordingTable, rows: pd.DataFrame, first: pd.DataFrame
) -> None:
    if ((names := rows[ID_COLUMN]) == "").all():
        cause = next(filter(None, table.errors), "no reference is named")
        raise ValueError(
            f"no output of {system} has a reference ({cause}). If the files' names differ in "
            f"other ways than a common prefix or suffix, add {format_option('pair_by')}"
        )
    if len(duplicates := names[_find_duplicates(names, rows)]):
        files = " and ".join(table.degraded[names == duplicates.iloc[0]][:2])
        raise ValueError(
            f"{system} has more than one output for {duplicates.iloc[0]} ({files}): remove one, "
            f"or {_ADVICE}"
        )
    if not names[names != ""].isin(first[ID_COLUMN]).any():
        raise ValueError(f"{system} has no utterance in common with the first system: {_ADVICE}")


def _check_references_and_windows(
    frames: Mapping[str, pd.DataFrame], has_ids: bool
) -> Iterator[str]:
    """Yield notes on `frames` with the first system's names, but other references or windows."""
    (first_name, first), *others = (
        (
            system,
            rows[rows[ID_COLUMN] != ""].reindex(columns=[ID_COLUMN, "reference", "window_end"]),
        )
        for system, rows in frames.items()
    )
    for system, rows in others:
        both = rows.merge(first, on=ID_COLUMN, suffixes=("", "_first"))
        paths = both[["reference", "reference_first"]]
        differs = (paths != "").all(axis=1) & (both["reference"] != both["reference_first"])
        if differs.any() and any(frames[system]["source"]) == any(frames[first_name]["source"]):
            a, b = paths[differs].iloc[0]
            text = f"{system} has other references than {first_name}, such as {a} for {b}"
            if not has_ids and all(map(os.path.isfile, (a, b))) and not filecmp.cmp(a, b, False):
                raise ValueError(f"{text}. If they are meant to be the same utterances, {_ADVICE}")
            yield f"The system {text}."
        ends = both[["window_end", "window_end_first"]].replace(NO_END, np.nan)
        differs = (ends["window_end"] - ends["window_end_first"]).abs() > _WINDOW_TOLERANCE_SECONDS
        if differs.any():
            example = both[ID_COLUMN][differs].iloc[0]
            text = f"{system} has other windows than {first_name}, as for {example}"
            if differs.mean() >= 0.5:
                raise ValueError(f"{text}: score both with the same windows")
            yield f"The system {text}."


def _list_utterances(tables: list[RecordingTable], references: References) -> pd.DataFrame:
    """Return the reference and window of each utterance in `tables`, sorted by reference.

    A reference without any output counts too, unless all systems are manifests that select.
    """
    columns = [ID_COLUMN, "reference", *WINDOW_COLUMNS]
    rows = pd.concat([table.to_frame().reindex(columns=columns) for table in tables])
    rows = rows[rows[ID_COLUMN] != ""]
    if isinstance(references, ReferenceSet) and any(t.inputs[0].is_complete for t in tables):
        names = map(remove_extension, references.names)
        listed = pd.DataFrame({ID_COLUMN: names, "reference": references.addresses})
        listed = listed.drop_duplicates(ID_COLUMN, keep=False)  # such as a.wav beside a.flac
        is_used = listed.isin({name: set(rows[name]) for name in listed}).any(axis=1)
        rows = pd.concat([rows, listed[~is_used]])

    def get_sort_key(address: str) -> str:
        """Return a key for `address`: files sort by name, and their rows or segments by number."""
        file = get_file_path(address := make_absolute(address))
        return file + re.sub(
            r"(?<![.\d])\d+", lambda match: match[0].zfill(20), address[len(file) :]
        )

    rows = rows.sort_values("reference", key=lambda paths: paths.map(get_sort_key), kind="stable")
    return rows.drop_duplicates(ID_COLUMN).set_index(ID_COLUMN)


def join_systems(
    systems: Mapping[str, RecordingTable], references: References, by: Sequence[str]
) -> tuple[RecordingTable, list[str]]:
    """Return `systems` as one table with `system` and `utterance`, and notes on uncertain pairs.

    Rows are sorted by utterance and then by system. A missing output has a row with an error, and
    an output without a reference comes last, with the utterance "".
    """
    systems = {system: table.resolve_durations() for system, table in systems.items()}
    frames = {system: _prepare_rows(table, references) for system, table in systems.items()}
    has_ids = all(ID_COLUMN in rows for rows in frames.values())
    all_names = _name_utterances([*systems.values()], [*frames.values()], references, by)
    if any(table.has_window.any() for table in systems.values()):
        all_names = _rename_failed_files([*systems.values()], all_names)
    windowed = {remove_window(n) for names in all_names for n in names if remove_window(n) != n}
    tables = []
    for (system, table), names in zip(systems.items(), all_names, strict=True):
        rows, has_output, has_reference = (
            frames[system],
            table.degraded != "",
            table.reference != "",
        )
        if (has_output & has_reference).any() or any(table.errors):
            names = names.mask(has_output & ~has_reference, "")
        rows[ID_COLUMN] = names
        _validate_names(system, table, rows, next(iter(frames.values())))
        table = table.replace(metadata=table.metadata.assign(system=system, utterance=names))
        # A file that could not be read has one row and no window. Its windows count as missing.
        is_unread = names.isin(windowed) & (rows.get("error_code", "") != "")
        tables.append(table.take(np.flatnonzero(~is_unread)).replace(inputs=table.inputs))
    notes = list(_check_references_and_windows(frames, has_ids))

    utterances, parts = _list_utterances(tables, references), []
    for system, table in zip(systems, tables, strict=True):
        absent = utterances[~utterances.index.isin(table.metadata[ID_COLUMN])]
        absent_table = RecordingTable(
            [""] * len(absent),
            absent["reference"].to_numpy(object),
            absent[list(WINDOW_COLUMNS)].to_numpy(float),
            errors=AudioError(ErrorCode.MISSING, "there is no output"),
            metadata=pd.DataFrame({"system": system, ID_COLUMN: absent.index}),
            source_files=references.table.source_files
            if isinstance(references, ReferenceSet)
            else {},
        )
        parts += [table, absent_table]
    joined = RecordingTable.concatenate(parts)
    ranks = utterances.index.get_indexer(pd.Index(joined.metadata[ID_COLUMN]))
    return joined.take(np.argsort(ranks % (len(utterances) + 1), kind="stable")), notes

"""Giving each output its reference: from a set of clean recordings, a list, or one file."""

import collections
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from jaxstoi.corpus.matching import Matching, match_paths
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.sources import is_collection, read_inputs
from jaxstoi.errors import AudioError, ErrorCode, ErrorRole, format_option
from jaxstoi.io import addresses
from jaxstoi.io.cells import normalize_cell_text
from jaxstoi.io.columns import ID_COLUMN, ColumnSelection

_POSITIONAL_ID = re.compile(r"(.*):\d+\.")  # of a row that has no ID of its own


def _find_rows_with_audio(table: RecordingTable) -> list[int]:
    """Return the indices of the rows of `table` that name audio.

    An address that ends in `::` names none: it stands for the lost rows of a damaged shard.
    """
    return [row for row, path in enumerate(table.degraded) if path and not path.endswith("::")]


def _get_ids(table: RecordingTable, rows: list[int]) -> list[str]:
    """Return the IDs of `rows`, if they have any. Each ends in a dot, where a file has a suffix."""
    cells = table.metadata[ID_COLUMN].iloc[rows].tolist() if ID_COLUMN in table.metadata else []
    if not any(map(normalize_cell_text, cells)):
        return []
    ids = [str(cell).strip() if normalize_cell_text(cell) else "" for cell in cells]
    # An archive that was made of a directory has that directory at its top.
    roots = (Path(addresses.get_file_path(table.degraded[row])).name.split(".")[0] for row in rows)
    return [f"{name.removeprefix(f'{root}/')}." for name, root in zip(ids, roots, strict=True)]


def _get_full_name(address: str) -> str:
    path, member, *_ = addresses.parse_address(address)
    return addresses.make_absolute(path) if member is None else f"/{member}"


class ReferenceSet:
    """The clean recordings in `table`, with their `addresses` and `names`: paths or IDs."""

    def __init__(self, table: RecordingTable, pattern: re.Pattern[str] | None) -> None:
        table = table.resolve_durations()
        (self._input,), self.table, self._pattern = table.inputs, table, pattern
        self._damaged_shards = [index for index in table.indexes.values() if index.error]
        if not (rows := _find_rows_with_audio(table)):
            cause = next((f": its audio {index.error}" for index in self._damaged_shards), "")
            raise ValueError(f"there are no references in {self._input.name}{cause}")
        ids, repeated = _get_ids(table, rows), set[str]()
        has_segments = (table.has_window & ~table.may_be_whole).any()
        if table.relative_paths[0]:
            self.names = table.relative_paths[rows].tolist()
        elif self._input.has_ids or (has_segments and len(set(ids)) == len(rows)):
            self.names = ids
        else:  # a file that a manifest lists several times is taken whole
            repeated = {path for path, n in collections.Counter(table.degraded).items() if n > 1}
            rows = list({table.degraded[row]: row for row in rows}.values())
            paths = [_get_full_name(table.degraded[row]) for row in rows]
            prefix_length = len(addresses.find_common_directory(paths))
            self.names = [path[prefix_length:] for path in paths]
        self._files = table.degraded[rows]
        self._spans = [None if table.degraded[r] in repeated else table.get_window(r) for r in rows]
        self.addresses = list(map(addresses.join_span, self._files, self._spans))

    def _list_relative_paths(self, table: RecordingTable, rows: list[int]) -> list[str]:
        """Return the relative paths of these `rows` of `table`.

        A file that was named directly gets the longest suffix of its path that fits `names`.
        """
        if table.relative_paths[0]:
            return table.relative_paths[rows].tolist()
        stems = set(map(addresses.remove_extension, self.names))
        directories = {"", *(name.rpartition("/")[0] for name in self.names)}

        def find_tail(address: str) -> str:
            parts = PurePath(_get_full_name(address)).parts
            tails = ["/".join(parts[start:]) for start in range(len(parts))]
            exact = (tail for tail in tails if addresses.remove_extension(tail) in stems)
            return next(exact, None) or next(
                t for t in tails if t.rpartition("/")[0] in directories
            )

        return list(map(find_tail, table.degraded[rows]))

    def _explain_mismatch(self, name: str, matches: Sequence[int]) -> tuple[ErrorCode, str]:
        if not matches:
            shards = (f" (the shard {s.path} is damaged or missing)" for s in self._damaged_shards)
            detail = f"no reference in {self._input.name} matches {name.removesuffix('.')}"
            return ErrorCode.UNMATCHED, detail + next(shards, "")
        labels = self.addresses if len({self.names[n] for n in matches}) == 1 else self.names
        listed = [labels[n].rstrip(".") for n in matches[:3]] + (["more"] if matches[3:] else [])
        return ErrorCode.AMBIGUOUS, f"more than one reference matches: {' and '.join(listed)}"

    def _find_ambiguous_ids(self, ids: list[str]) -> dict[str, tuple[ErrorCode, str]]:
        """Return the outputs' `ids` for which a match would prove nothing, and why."""
        causes = {
            name: f"several outputs have that ID, and the shard {shard.path} is damaged or missing"
            for shard in self._damaged_shards[:1]
            for name, count in collections.Counter(ids).items()
            if count > 1
        }
        output_counts, reference_counts = (
            collections.Counter(match[1] for match in map(_POSITIONAL_ID.fullmatch, side) if match)
            for side in (ids, self.names)
        )
        for match in filter(None, map(_POSITIONAL_ID.fullmatch, ids)):
            if reference_counts[match[1]] not in (0, output_counts[match[1]]):
                counts = f"{output_counts[match[1]]:,} and {reference_counts[match[1]]:,}"
                causes[match[0]] = f"the rows have no IDs, and the two shards have {counts} of them"
        return {
            name: (ErrorCode.AMBIGUOUS, f"no reference is certain for {name[:-1]}: {cause}")
            for name, cause in causes.items()
        }

    def _match_rows(
        self, table: RecordingTable, rows: list[int]
    ) -> tuple[bool, list[str], Matching]:
        """Match `rows` of `table` by ID or by path, whichever pairs more of them.

        Return whether it was by ID, the names that were compared, and the matches.
        """
        ids, trials = _get_ids(table, rows), list[Any]()
        for is_by_id in (True, False) if table.inputs[0].has_ids else (False, True):
            if is_by_id and not ids:
                continue
            names = ids if is_by_id else self._list_relative_paths(table, rows)
            matching = match_paths(names, self.names, self._pattern)
            pair_count = sum(len(matches) == 1 for matches in matching.matches)
            # A segment's ID, such as talk-0, may loosely match the reference of its whole file.
            is_certain = not (is_by_id and matching.rule and table.has_window.any())
            is_preferred = is_certain and not (trials and matching.rule)
            trials.append(((pair_count, is_preferred), (is_by_id, names, matching)))
            if pair_count == len(rows) and is_certain:
                break
        return max(trials, key=lambda trial: trial[0])[1]

    def pair_outputs(self, table: RecordingTable) -> RecordingTable:
        """Return the `table` of one input with its references, or errors where it has none."""
        (table_input,), rows = table.inputs, _find_rows_with_audio(table)
        is_by_id, names, (all_matches, rule) = self._match_rows(table, rows)
        ambiguous = self._find_ambiguous_ids(names) if is_by_id else {}
        # A segment that is an utterance of its own keeps its times, and its reference keeps others.
        has_unique_ids = is_by_id and len(set(names)) == len(names)
        fields = ("degraded", "reference", "windows", "may_be_whole", "errors")
        columns = {field: getattr(table, field).copy() for field in fields}
        row_counts = collections.Counter(table.degraded if has_unique_ids else ())
        for row, name, matches in zip(rows, names, all_matches, strict=True):
            if len(matches) != 1 or name in ambiguous:
                cause = ambiguous.get(name) or self._explain_mismatch(name, matches)
                columns["errors"][row] = AudioError(*cause, ErrorRole.REFERENCE)
                continue
            window, span = table.get_window(row), self._spans[matches[0]]
            is_same_window = window and window == span
            reference_addresses = self._files if is_same_window else self.addresses
            columns["reference"][row] = reference_addresses[matches[0]]
            if not window or not (has_unique_ids or span):
                continue
            if not span and table.may_be_whole[row] and row_counts[table.degraded[row]] == 1:
                continue  # it starts with its reference, and its address stays the file's
            columns["may_be_whole"][row] = False
            if not is_same_window:
                columns["degraded"][row] = addresses.join_span(table.degraded[row], window)
                columns["windows"][row] = np.nan
        if is_by_id and any(map(_POSITIONAL_ID.fullmatch, names)):
            rule = "their order in the shards, as they have no IDs"
        unused = set(range(len(self.names))) - {m[0] for m in all_matches if len(m) == 1}
        missing = [self.addresses[n] for n in sorted(unused)] if table_input.is_complete else []
        return table.replace(
            **columns,
            has_references=True,
            inputs=(table_input._replace(missing=missing, pairing_rule=rule),),
            source_files={**table.source_files, **self.table.source_files},
            indexes=table.indexes | self.table.indexes,
        )


# A set that is paired by name, one file for all outputs, a file for each output, or none.
type References = ReferenceSet | str | os.PathLike[str] | Iterable[object] | None


def open_references(
    reference: str | os.PathLike[str] | Iterable[object] | None,
    pair_by: str | None,
    selection: ColumnSelection,
    sources: tuple[str, ...],
) -> tuple[References, ColumnSelection]:
    """Return `reference`, as a `ReferenceSet` if it is one, and the outputs' `selection`."""
    option = format_option("pair_by")
    if not (addresses.is_path(reference) and is_collection(os.fspath(reference))):
        if pair_by is not None:
            raise ValueError(
                f"{option} needs a directory or shards as {format_option('reference')}"
            )
        return reference, selection
    try:
        pattern = None if pair_by is None else re.compile(pair_by)
    except re.error as error:
        raise ValueError(f"{option} needs a regular expression; {pair_by} has {error}") from error
    (table,) = read_inputs([os.fspath(reference)], selection.keep_role("reference"), sources)
    if table.inputs[0].has_columns:
        selection = selection.keep_role("degraded")
    return ReferenceSet(table, pattern), selection


def convert_paths(values: Any, name: str) -> list[str]:
    if not all(map(addresses.is_path, values)):
        raise TypeError(f"{name} mixes arrays and paths; pass only one kind, for both arguments")
    return [os.fspath(value) for value in values]


def add_references(tables: Sequence[RecordingTable], reference: References) -> RecordingTable:
    """Join the `tables` of some inputs, paired with a `ReferenceSet`, a list, one file or None."""
    if reference is not None and any(table.has_references for table in tables):
        raise ValueError(
            "the manifest has a `reference` column, so no other reference can be given: leave "
            f"{format_option('reference')} out, or remove the column"
        )
    if isinstance(reference, ReferenceSet):
        return RecordingTable.concatenate([reference.pair_outputs(table) for table in tables])
    table = RecordingTable.concatenate(tables)
    if reference is None:
        return table
    if addresses.is_path(reference):
        if not os.path.exists(addresses.get_file_path(os.fspath(reference))):
            raise FileNotFoundError(f"no such reference file or directory: {reference}")
        return table.replace(reference=os.fspath(reference), has_references=True)
    if len(paths := convert_paths(reference, "reference")) != len(table):
        raise ValueError(
            f"there are {len(table)} degraded files and {len(paths)} references: give one "
            "reference for each file, one for all, or a directory"
        )
    return table.replace(reference=paths, has_references=True)

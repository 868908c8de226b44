"""Tables in CSV and TSV files: finding the header and the delimiter, and reading the cells."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any, TextIO

import pandas as pd

from jaxstoi.io.addresses import MEDIA_SUFFIXES, is_audio_address, is_shard
from jaxstoi.io.cells import normalize_cell_text
from jaxstoi.io.columns import PATH_COLUMNS

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50  # how far down the header may be
_MAX_INTERNED_CELLS = 2**16


class _UnquotedFileError(Exception):
    """A tab-separated file has quotation marks that are text, so it does not use them to quote."""


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(lines: list[str], keys: tuple[str, ...]) -> tuple[int, str] | None:
    """Return the index and the delimiter of the line that has one of `keys` as a cell."""
    candidates = []
    for (index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        cells = _split_line(line, delimiter)
        if set(keys) & (names := set(map(normalize_cell_text, cells))):
            rank = len({*keys, *PATH_COLUMNS} & names), len(cells), -index  # a title may have a key
            # With one column there is no delimiter, and a comma is part of a path.
            candidates.append((rank, index, delimiter if len(cells) > 1 else "\t"))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def _find_header_above_audio(lines: list[str]) -> tuple[int, str] | None:
    """Return the index and delimiter of the line above the first of `lines` that names audio.

    Return None if `lines` are a plain list of paths.
    """

    def has_audio_address(line: str, delimiters: str, stop: int | None = None) -> bool:
        return any(any(map(is_audio_address, _split_line(line, d)[:stop])) for d in delimiters)

    indices = [i for i, text in enumerate(lines) if text.strip(f" \r\n{_DELIMITERS}")]
    indices = [index for index in indices if not lines[index].startswith("#")]
    if not indices:
        raise ValueError("it has no rows")
    first_row = next(
        (index for index in indices if has_audio_address(lines[index], _DELIMITERS)), None
    )
    if first_row == indices[0] or is_shard(lines[indices[0]].strip()):
        if has_audio_address(lines[indices[0]].strip(), _DELIMITERS + " ", stop=-1):
            raise ValueError(
                "it has several columns and no header: add one, as `degraded,reference`"
            )
        return None
    header = indices[0] if first_row is None else indices[indices.index(first_row) - 1]
    pair = lines[header], lines[first_row or header]
    widths = {d: min(len(_split_line(line, d)) for line in pair) for d in _DELIMITERS}
    return header, max(widths, key=widths.__getitem__) if max(widths.values()) > 1 else "\t"


def _has_unclosed_quote(lines: list[str], delimiter: str, width: int) -> bool:
    """Return whether several `lines` of one quoted record look like rows of their own."""
    rows, suffixes = [line.lower().split(delimiter) for line in lines], tuple(MEDIA_SUFFIXES)
    with_audio = [
        cells for cells in rows if any(c.strip(' "\r\n').endswith(suffixes) for c in cells)
    ]
    min_width = min(width, 2) if with_audio else width
    return sum(len(cells) >= min_width for cells in with_audio or rows) > 1


def _iterate_records(
    lines: Iterator[str], delimiter: str, is_quoted: bool, line_number: int
) -> Iterator[list[str]]:
    """Yield the cells of the header, which is at `line_number`, and then those of each row.

    Where quotation marks do not work as quoting, as in many transcripts, they are kept as text.
    """
    record_lines, unread_lines, header = list[str](), list[str](), list[str]()

    def read_lines() -> Iterator[str]:
        while (line := unread_lines.pop() if unread_lines else next(lines, None)) is not None:
            record_lines.append(line)
            yield line

    dialect: Any = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    reader = csv.reader(read_lines(), quotechar='"' if is_quoted else None, **dialect)
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
            is_multiline = header and len(record_lines) > 1
            if is_multiline and _has_unclosed_quote(record_lines, delimiter, len(header)):
                raise csv.Error("a quotation mark opens there, and takes in the rows that follow")
        except csv.Error as error:
            if is_quoted and delimiter == "\t" and header:
                raise _UnquotedFileError from error
            cells = next(csv.reader(record_lines[:1], quotechar=None, **dialect))
            row = dict(zip(map(normalize_cell_text, header), cells, strict=False))
            if len(cells) != len(header) or any('"' in row.get(name, "") for name in PATH_COLUMNS):
                raise ValueError(f"line {line_number}: {error}") from error
            unread_lines += reversed(record_lines[1:])
            del record_lines[1:]
            reader = csv.reader(read_lines(), **dialect)
        header = header or cells
        if len(cells) > len(header) and any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"line {line_number}: it has {len(cells)} cells and the header has {len(header)}; "
                f"put quotes around a cell that holds {delimiter!r}"
            )
        yield cells
        line_number += len(record_lines)
        record_lines.clear()


def _build_table(records: Iterator[list[str]]) -> pd.DataFrame:
    header = next(records)
    columns: list[list[str]] = [[] for _ in header]
    interned: dict[str, str] = {}  # repeated cells share one string
    for cells in records:
        if any(map(str.strip, cells)) and cells not in (header, ["```"]):
            cells += [""] * (len(header) - len(cells))
            intern = interned.setdefault if len(interned) < _MAX_INTERNED_CELLS else interned.get
            for column, cell in zip(columns, cells, strict=False):
                column.append(intern(cell, cell))
    indices = [index for index, name in enumerate(header) if name.strip() or any(columns[index])]
    table = pd.DataFrame({index: pd.Series(columns[index], dtype=object) for index in indices})
    return table.set_axis([header[index] for index in indices], axis=1)


def read_delimited(file: TextIO, keys: tuple[str, ...], requires_key: bool) -> pd.DataFrame | None:
    """Return the table in `file` as text, or None if `file` is a plain list of paths.

    The header is the line that has one of `keys`, or unless `requires_key`, one above audio paths.
    """

    def read_table(header_index: int, delimiter: str, is_quoted: bool) -> pd.DataFrame:
        file.seek(0)
        lines = itertools.islice(file, header_index, None)
        return _build_table(_iterate_records(lines, delimiter, is_quoted, header_index + 1))

    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        first_lines = list(itertools.islice(file, _MAX_TITLE_LINES))
        if not (header := _find_header(first_lines, keys)) and requires_key:
            raise ValueError(f"it has no `{keys[0]}` column: add a header line with this name")
        header = header or _find_header_above_audio(first_lines)
        return header and read_table(*header, is_quoted=True)
    except _UnquotedFileError:
        return header and read_table(*header, is_quoted=False)
    finally:
        csv.field_size_limit(previous_limit)

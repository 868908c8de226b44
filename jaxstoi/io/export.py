"""Writing result tables as CSV, TSV, JSON Lines and Parquet."""

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from jaxstoi.engine.processes import count_cores, run_in_worker
from jaxstoi.engine.threads import thread_map
from jaxstoi.io import addresses
from jaxstoi.io.atomic import write_atomically
from jaxstoi.io.columns import PATH_COLUMNS
from jaxstoi.io.containers.parquets import require_pyarrow

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None}
SUFFIXES = (*_DELIMITERS, ".parquet")
# In a table's `attrs`: the float columns whose integers were typed, and are written, without `.0`.
WITHOUT_POINT = "without_point"
# Python quotes a cell for a carriage return only if the line terminator has one.
_LINE_TERMINATOR = "\r\n\x1e\x1f\x1e"
_MAX_WORKERS = 8  # each takes 0.1 GB, as it imports pandas
_BATCH_ROWS = 20_000
# What a spreadsheet would evaluate, which a signed value such as -5 or +3 dB is not. Text that only
# looks escaped is escaped too, so that it reads back unchanged.
_FORMULA = re.compile(r"'*\s*(?:[=@]|[+-](?!(?:[\d.,]+(?:e[+-]?\d+)? ?[a-z%]*)?\s*\Z))", re.I)


def validate_table_path(path: Path) -> None:
    """Raise now if a table could not be written to `path` at the end of the run."""
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise ValueError(f"the output must be a file ending in {', '.join(SUFFIXES)}; got {path}")
    if path.suffix.lower() == ".parquet":
        require_pyarrow()


def iterate_batches(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield `table` in parts, so that writing it needs no second copy."""
    for start in range(0, max(len(table), 1), _BATCH_ROWS):
        yield table.iloc[start : start + _BATCH_ROWS]


def rebase_relative_paths(
    table: pd.DataFrame, output_directory: Path, is_relative: Mapping[str, np.ndarray] = {}
) -> Iterator[pd.DataFrame]:
    """Yield `table` in batches, with relative paths rewritten to start at `output_directory`.

    By column, `is_relative` marks more rows to rewrite: those that were relative in a manifest.
    """
    real_output = os.path.realpath(output_directory)

    @functools.lru_cache(maxsize=4096)
    def rebase_directory(directory: str, was_relative: bool) -> str:
        if os.path.isabs(directory) and not was_relative:
            return directory
        real = os.path.realpath(directory)
        if os.path.splitdrive(real)[0] != os.path.splitdrive(real_output)[0]:
            return addresses.join_path(real, "")  # no relative path leads to another Windows drive
        rebased = os.path.relpath(directory or ".", output_directory)
        if os.path.realpath(output_directory / rebased) != real:  # `..` has crossed a link
            rebased = os.path.relpath(real, real_output)
        return addresses.join_path(rebased, "")

    def rebase_path(path: object, was_relative: bool) -> object:
        if not isinstance(path, str) or "\0" in path or addresses.is_command(path):
            return path
        file = addresses.get_file_path(path)
        name_start = max(file.rfind("/"), file.rfind(os.sep)) + 1
        return rebase_directory(path[:name_start], was_relative) + path[name_start:]

    for batch in iterate_batches(table):
        columns = {}
        for name in batch.columns.intersection(list(PATH_COLUMNS)):
            flags = (
                is_relative[name][batch.index]
                if name in is_relative
                else np.zeros(len(batch), bool)
            )
            paths = list(map(rebase_path, batch[name].tolist(), flags.tolist()))
            columns[name] = pd.Series(paths, batch.index, dtype=object)
        yield batch.assign(**columns)


def _convert_for_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_format_json = functools.partial(json.dumps, ensure_ascii=False, default=_convert_for_json)


def _format_cell(cell: object) -> str:
    return _format_json(cell) if isinstance(cell, np.ndarray | list | dict) else str(cell)


def _escape_csv_formula(cell: object) -> str:
    text = _format_cell(cell)
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_csv_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Undo the escaping of formulas, in a `table` of text that `write_text` wrote."""

    def unescape_cell(text: str) -> str:
        return text[1:] if text.startswith("'") and _FORMULA.match(text) else text

    return table.map(unescape_cell).astype(object).rename(columns=unescape_cell)


def _escape_paths(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with paths that no program takes for a formula or an option."""

    def escape_path(path: object) -> object:
        return f"./{path}" if isinstance(path, str) and path[0] in "=+-@' \t\r\n" else path

    return table.assign(
        **{name: table[name].map(escape_path) for name in PATH_COLUMNS if name in table}
    )


def _format_batch(batch: pd.DataFrame, delimiter: str | None, has_header: bool) -> Iterator[str]:
    """Yield `batch` as one text: CSV or TSV without formulas, or with no `delimiter` JSON Lines."""
    batch = _escape_paths(batch)
    for name in batch.attrs.get(WITHOUT_POINT, ()):
        numbers = [int(n) if n.is_integer() else n for n in batch[name].tolist()]
        batch[name] = pd.Series(numbers, batch.index, object)
    if delimiter is None:
        records = batch.astype(object).where(batch.notna(), None).to_dict("records")
        yield "".join(_format_json(record) + "\n" for record in records)
        return
    for name in (name for name in batch if batch[name].dtype.kind == "O"):
        batch[name] = batch[name].map(_escape_csv_formula, na_action="ignore")
    text = batch.rename(columns=_escape_csv_formula).to_csv(
        sep=delimiter, header=has_header, index=False, lineterminator=_LINE_TERMINATOR
    )
    yield text.replace(_LINE_TERMINATOR, "\n")


def write_text(batches: Iterable[pd.DataFrame], file: TextIO, delimiter: str | None = ",") -> None:
    """Write CSV, TSV, or with no `delimiter` JSON Lines. Workers format all but the first batch."""
    worker_count = max(min(count_cores() // 2, _MAX_WORKERS), 1)

    def format_batch(task: tuple[int, pd.DataFrame]) -> str:
        index, batch = task
        if index and worker_count > 1:
            return "".join(run_in_worker(_format_batch, batch, delimiter, False))
        return "".join(_format_batch(batch, delimiter, has_header=index == 0))

    file.writelines(thread_map(format_batch, enumerate(batches), worker_count, ordered=True))


def _write_parquet(batches: Iterable[pd.DataFrame], path: Path) -> None:
    """Write `batches` to `path`. A column of mixed types, which Parquet lacks, becomes text."""
    import pyarrow

    table = pd.concat(map(_escape_paths, batches))
    table.attrs = {}
    for name in table.columns[table.dtypes == np.dtype(object)]:
        try:
            pyarrow.array(table[name], from_pandas=True)
        except (pyarrow.ArrowException, OverflowError):
            table[name] = table[name].map(_format_cell, na_action="ignore")
    table.to_parquet(path, index=False)


def write_table(batches: Iterable[pd.DataFrame], path: Path) -> None:
    """Write `batches` atomically as one table, in the format of the suffix of `path`."""
    with write_atomically(path) as temporary_file:
        if path.suffix.lower() == ".parquet":
            _write_parquet(batches, temporary_file)
        else:
            with temporary_file.open("w", encoding="utf-8", newline="") as file:
                write_text(batches, file, _DELIMITERS[path.suffix.lower()])

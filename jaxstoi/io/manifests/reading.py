"""Reading tables and lists of paths, as people and spreadsheets save them."""

import collections
import contextlib
import csv
import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

import pandas as pd

from jaxstoi.io.addresses import get_suffix
from jaxstoi.io.cells import normalize_cell_text
from jaxstoi.io.columns import RESERVED_COLUMNS, WINDOW_COLUMNS, is_result_table
from jaxstoi.io.containers.parquets import open_parquet
from jaxstoi.io.export import unescape_csv_formulas
from jaxstoi.io.manifests.delimited import read_delimited

if TYPE_CHECKING:
    import pyarrow as pa

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list")  # all cells of such a file are text
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MANIFEST_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, ".parquet")


def get_manifest_suffix(path: str) -> str:
    """Return the suffix of `path`, which for a text file may be followed by `.gz`."""
    suffix = get_suffix(path.lower().removesuffix(".gz"))
    return get_suffix(path) if suffix == ".parquet" else suffix


def _open_text(path: str, newline: str | None = None) -> TextIO:
    if get_suffix(path) == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", newline=newline)
    return open(path, encoding="utf-8-sig", newline=newline)


@contextlib.contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Re-raise an error in reading a table as a ValueError that begins with `name`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: save it as UTF-8") from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{name} is not an intact gzip file: {error}") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{name}: {error}") from error


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield the stripped lines of `path` that are not empty, with their numbers from 1."""
    with prefix_errors(path), _open_text(path) as file:
        yield from ((number, text) for number, line in enumerate(file, 1) if (text := line.strip()))


def _parse_json_line(number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError as error:
        message = f"line {number} is not JSON, and each line must be one object: {error}"
        raise ValueError(message) from error
    if not isinstance(record, dict):
        raise ValueError(f"line {number} is not a JSON object")
    return record


def _parse_json_array(text: str) -> list[dict[str, Any]]:
    try:
        records = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is not one JSON array, nor an object per line: {error}") from error
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ValueError(f"item {number} of its array is not a JSON object")
    return records


def _read_json(file: TextIO) -> pd.DataFrame:
    """Return the rows of `file`, which has JSON Lines or one array of objects."""
    is_array = next(filter(str.strip, file), "").lstrip().startswith("[")
    file.seek(0)
    records: Iterable[dict[str, Any]] = (
        _parse_json_array(file.read())
        if is_array
        else (_parse_json_line(*line) for line in enumerate(file, 1) if line[1].strip())
    )
    batches = (pd.DataFrame(batch, dtype=object) for batch in itertools.batched(records, 10_000))
    return pd.concat([pd.DataFrame(), *batches])


def convert_arrow_table(table: "pa.Table") -> pd.DataFrame:
    """Return an Arrow `table` as a DataFrame, with a named index as a column."""
    frame = table.to_pandas(integer_object_nulls=True)
    return frame.reset_index(drop=frame.index.names == [None])


def normalize_table(table: pd.DataFrame, known: tuple[str, ...] = ()) -> pd.DataFrame:
    """Validate `table`, and spell the reserved columns and the `known` ones in lower case."""
    keys = {label: normalize_cell_text(label) for label in table}
    names = [keys[n] if keys[n] in (*RESERVED_COLUMNS, *known) else str(n) for n in table]
    if duplicates := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(
            f"it has more than one column named {duplicates[0]!r}: rename or remove one"
        )
    if len(set(WINDOW_COLUMNS).intersection(names)) == 1:
        raise ValueError("it has only one of `window_start` and `window_end`: add or remove one")
    if table.empty:
        raise ValueError("it has no rows")
    table = table.reset_index(drop=True).set_axis(names, axis=1)
    table.attrs = {}
    return table


def read_table(path: str, keys: tuple[str, ...], requires_key: bool = True) -> Any:
    """Return the rows of the manifest at `path`, with the cells of a text file as they were typed.

    Args:
        path: A file with one of `MANIFEST_SUFFIXES`. A text file may be compressed with gzip.
        keys: Names in lower case, by which the header is recognised.
        requires_key: Whether one of `keys` must be a column. If not, the file may also be a plain
            list of paths, which is returned as a list.
    """
    with prefix_errors(f"manifest {path}"):
        table: pd.DataFrame | None
        if get_suffix(path) == ".parquet":
            with open_parquet(path) as file:
                table = convert_arrow_table(file.read())
        else:
            with _open_text(path, newline="") as file:
                if get_manifest_suffix(path) in JSON_SUFFIXES:
                    table = _read_json(file)
                elif (table := read_delimited(file, keys, requires_key)) is None:
                    return [line.strip('"') for _, line in read_lines(path) if line[0] != "#"]
                elif is_result_table(table):
                    table = unescape_csv_formulas(table)
        if requires_key and not set(keys) & set(map(normalize_cell_text, table.columns)):
            raise ValueError(f"it has no `{keys[0]}` column")
        return normalize_table(table)

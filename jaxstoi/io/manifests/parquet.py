"""Parquet shards with audio in their cells, as Hugging Face stores them."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxstoi.io.addresses import is_audio_address, remove_extension
from jaxstoi.io.columns import (
    ID_COLUMN,
    PATH_COLUMNS,
    RESERVED_COLUMNS,
    ColumnSelection,
    rename_conflicting_columns,
)
from jaxstoi.io.containers import access, parquets
from jaxstoi.io.containers.members import Index
from jaxstoi.io.manifests.reading import convert_arrow_table
from jaxstoi.io.manifests.tables import Manifest, build_manifest, find_path_columns, resolve_path

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_MAX_METADATA_BYTES = 2048  # in a mean cell of bytes or numbers


def _is_large(file: "pq.ParquetFile", field: "pa.Field") -> bool:
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    size = max((parquets.get_mean_cell_size(group, field.name) for group in row_groups), default=0)
    is_text = not any(word in str(field.type) for word in ("binary", "float", "double", "int"))
    return size > _MAX_METADATA_BYTES and not is_text


def _has_only_paths(file: "pq.ParquetFile", field: "pa.Field") -> bool:
    """Return whether the cells of `field` are structs that name audio files and hold no audio."""
    names = [field.type.field(index).name for index in range(field.type.num_fields)]
    if "path" not in names or parquets.may_hold_audio(field.type):
        return False
    paths = _read_file_names(file, field.name)
    return any(isinstance(path, str) and is_audio_address(path) for path in paths)


def _find_audio_columns(file: "pq.ParquetFile") -> list[str]:
    """Return the columns of audio cells in `file`: none if it has a column `degraded` of text."""
    schema = file.schema_arrow
    columns = [f for f in schema if parquets.may_hold_audio(f.type) or _has_only_paths(file, f)]
    if "degraded" in schema.names and schema.field("degraded") not in columns:
        return []
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = info.get("features") or {}
    return [
        field.name
        for field in columns
        if (_is_large(file, field) or not parquets.is_binary(field.type))
        and features.get(field.name, {}).get("_type") not in ("Image", "Pdf")
    ]


def is_parquet_manifest(path: str) -> bool:
    """Return whether `path` is an intact Parquet file without audio in its cells."""
    try:
        with parquets.open_parquet(path) as file:
            return not _find_audio_columns(file)
    except OSError:
        return False


def _read_file_names(file: "pq.ParquetFile", column: str) -> list[Any]:
    """Return the name that each cell of `column` has for its file, or None."""
    if f"{column}.path" not in (file.schema.column(n).path for n in range(len(file.schema))):
        return [None] * file.metadata.num_rows
    return file.read([f"{column}.path"], use_threads=False).flatten().column(0).to_pylist()


def _find_external_cells(file: "pq.ParquetFile", column: str) -> np.ndarray:
    """Return which cells of `column` hold only a path, with shape (rows,).

    The statistics in `file` usually show that none do, or all.
    """
    if not parquets.may_hold_audio(file.schema_arrow.field(column).type):
        return np.ones(file.metadata.num_rows, bool)
    masks = [np.zeros(0, bool)]
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        chunks = parquets.get_column_chunks(group, f"{column}.bytes")
        null_count = chunks[0].statistics and chunks[0].statistics.null_count if chunks else 0
        if null_count in (0, group.num_rows):
            masks.append(np.full(group.num_rows, bool(null_count)))
        else:
            batches = parquets.iterate_batches(file, index, column)
            masks += [np.asarray(batch.field("bytes").is_null()) for batch in batches]
    return np.concatenate(masks)


def _select_ids(rows: pd.DataFrame, file_names: list[Any], path: str) -> list[Any]:
    """Return an ID for each of `rows`.

    It is the first of these that is unique: `utterance`, `file_names`, `id`, the row index.
    """

    def get_stem(name: str) -> str:
        is_absolute = name.startswith("/") or "://" in name
        return remove_extension(PurePosixPath(name).name if is_absolute else name)

    stems = [get_stem(name) if isinstance(name, str) else None for name in file_names]
    for ids in (list(rows.get(ID_COLUMN, [])), stems, list(rows.get("id", []))):
        if all(isinstance(i, str | int) and i != "" for i in ids) and len({*ids}) == len(rows):
            return ids
    return [f"{Path(path).stem}:{row}" for row in range(len(rows))]


def _read_rows(file: "pq.ParquetFile", path: str, selection: ColumnSelection) -> pd.DataFrame:
    audio_columns = _find_audio_columns(file)
    names = [
        field.name
        for field in file.schema_arrow
        if not (
            field.name in audio_columns or "bytes: " in str(field.type) or _is_large(file, field)
        )
    ]
    rows = convert_arrow_table(file.read(names, use_threads=False)) if names else pd.DataFrame()
    rows = rows.reindex(range(file.metadata.num_rows))
    # Beside audio, a column of paths is often where that came from, and `reference` a transcript.
    with_paths = find_path_columns(rename_conflicting_columns(rows, PATH_COLUMNS))
    used = [name for name in PATH_COLUMNS if f"manifest_{name}" in with_paths and name in rows]
    selected = selection.select_columns(path, [*audio_columns, *used], [*audio_columns, *rows])
    directory, columns, file_names = os.path.dirname(path), {}, {}
    for role, column in selected.items():
        has_audio = column in audio_columns
        file_names[role] = _read_file_names(file, column) if has_audio else rows[column].tolist()
        is_external = _find_external_cells(file, column) if has_audio else [True] * len(rows)
        columns[role] = [
            resolve_path(name, directory)[0] if is_external[row] else f"{path}::{column}/{row}"
            for row, name in enumerate(file_names[role])
        ]
    columns[ID_COLUMN] = _select_ids(rows, file_names["degraded"], path)
    if ID_COLUMN in rows and columns[ID_COLUMN] == list(rows[ID_COLUMN]):
        used.append(ID_COLUMN)
    rows = rename_conflicting_columns(rows.drop(columns=used), (*RESERVED_COLUMNS, ID_COLUMN))
    return pd.concat([pd.DataFrame(columns, dtype=object), rows], axis=1)


def read_parquet_shard(index: Index, selection: ColumnSelection) -> Manifest:
    """Read the rows of a shard. A damaged one has a single row, and an error in `index`."""
    label = f"{os.path.abspath(index.path)} {dict(selection.names)}"
    try:
        if not index.error:
            with parquets.open_parquet(index.path) as file:
                if not _find_audio_columns(file):  # it is one part of a manifest
                    return build_manifest(convert_arrow_table(file.read()), index.path, selection)
                return Manifest(_read_rows(file, index.path, selection), shard_label=label)
    except OSError as error:
        index.error = access.convert_read_error(error)
    return Manifest(
        pd.DataFrame({"degraded": [f"{index.path}::"]}, dtype=object), shard_label=label
    )

"""From files, directories, manifests and shards to a `RecordingTable` for each input."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.corpus.migrations import upgrade_result_table
from jaxstoi.corpus.recordings import Input, RecordingTable
from jaxstoi.engine.threads import thread_map
from jaxstoi.errors import AudioError
from jaxstoi.io import addresses
from jaxstoi.io.addresses import get_suffix
from jaxstoi.io.cells import normalize_cell_text
from jaxstoi.io.columns import PATH_COLUMNS, RESERVED_COLUMNS, WINDOW_COLUMNS, ColumnSelection
from jaxstoi.io.containers import access
from jaxstoi.io.manifests import archives, discovery, kaldi, nemo, parquet
from jaxstoi.io.manifests.reading import MANIFEST_SUFFIXES, get_manifest_suffix, read_table
from jaxstoi.io.manifests.tables import (
    Manifest,
    build_manifest,
    resolve_base_directory,
    resolve_path,
)


def is_manifest(path: str) -> bool:
    """Return whether `path` is a table of paths, or a list of them."""
    is_table = get_manifest_suffix(path) in MANIFEST_SUFFIXES and os.path.isfile(path)
    return is_table and (get_suffix(path) != ".parquet" or parquet.is_parquet_manifest(path))


def is_collection(path: str) -> bool:
    """Return whether `path` stands for a set of recordings, and is not the address of one."""
    if os.path.lexists(path) or "::" not in path:
        is_table = get_manifest_suffix(path) in (*MANIFEST_SUFFIXES, ".scp")
        return os.path.isdir(path) or addresses.is_shard(path) or is_table
    container, member, *_ = addresses.parse_address(path)
    if member is None:
        return container == path
    if not (os.path.isfile(container) and (member.isdigit() or {".", "/"} & set(member))):
        return True
    return isinstance(access.find_member(access.load_index(container), member), AudioError)


def convert_manifest(manifest: Manifest, name: str = "", **attributes: bool) -> RecordingTable:
    """Return the recordings of `manifest`, as an `Input` with this `name` and `attributes`."""
    rows = upgrade_result_table(manifest.rows) if manifest.is_result else manifest.rows
    paths: dict[str, Any] = {role: rows[role].tolist() for role in PATH_COLUMNS if role in rows}
    is_relative = np.zeros((len(rows), len(PATH_COLUMNS)), bool)
    if manifest.base_directory is not None:
        for cells, flags in zip(paths.values(), is_relative.T, strict=False):
            for index, cell in enumerate(cells):
                cells[index], flags[index] = resolve_path(cell, manifest.base_directory)
    metadata = rows.drop(columns=list(RESERVED_COLUMNS), errors="ignore")
    return RecordingTable(
        **paths,
        windows=rows[list(WINDOW_COLUMNS)].to_numpy() if WINDOW_COLUMNS[0] in rows else np.nan,
        may_be_whole=manifest.may_be_whole,
        shard_labels=manifest.shard_label,
        is_relative=is_relative,
        is_result=manifest.is_result,
        metadata=metadata,
        has_references=any(paths.get("reference", ())),
        inputs=(Input(name, len(rows), has_ids=manifest.has_ids, **attributes),),  # type: ignore[arg-type]
        indexes=dict(manifest.indexes),
        text_columns=frozenset(metadata.columns if manifest.is_text else ()),
    )


def _read_tarred_sets(
    name: str, paths: list[str], selection: ColumnSelection, part: str
) -> Iterator[RecordingTable]:
    """Yield the rows that NeMo's manifests beside the shards `paths` have for those shards.

    If the input `name` is a directory, the rows of its missing shards are included.
    """
    for manifest_path, rows in nemo.read_shard_manifests(paths, os.path.isdir(name)):
        yield convert_manifest(
            build_manifest(rows, manifest_path, selection.with_main_column(part))
        )


def _read_shards(
    name: str, paths: list[str], selection: ColumnSelection, part: str
) -> RecordingTable:
    """Read `paths` as the input `name`. `part` is what followed `::` in it."""
    tarred_sets = list(_read_tarred_sets(name, paths, selection, part))
    described = {os.path.abspath(path) for table in tarred_sets for path in table.indexes}
    paths = [path for path in paths if not described or os.path.abspath(path) not in described]
    if any(map(addresses.is_compressed_tar, paths)):  # these are inflated, on every core
        indexes = list(thread_map(access.scan_container, paths, ordered=True))
    else:
        indexes = list(map(access.scan_container, paths))
    archive_indexes = [index for index in indexes if get_suffix(index.path) != ".parquet"]
    archive_manifests = archives.read_archives(name, archive_indexes, selection, part)
    manifests = (
        parquet.read_parquet_shard(index, selection.with_main_column(part))
        if get_suffix(index.path) == ".parquet"
        else next(archive_manifests)
        for index in indexes
    )
    tables = tarred_sets + [convert_manifest(m) for m in manifests if len(m.rows)]
    if not tables:
        raise ValueError(f"there are no audio files in {name}")
    table = RecordingTable.concatenate(tables)
    names_references = "reference" in selection.names and not selection.is_clean_only
    return table.replace(
        has_references=table.has_references or names_references,
        inputs=(
            Input(name, len(table), has_columns=True, is_complete=True, has_ids=not tarred_sets),
        ),
        indexes=table.indexes | {index.path: index for index in indexes},
    )


def _read_kaldi(name: str, script: Path) -> RecordingTable:
    return convert_manifest(kaldi.read_kaldi(script), name, is_complete=True)


def _read_directory(
    path: str, selection: ColumnSelection, part: str, sources: Sequence[str]
) -> RecordingTable:
    if script := kaldi.find_file(path, kaldi.RECORDINGS_FILE):
        return _read_kaldi(path, script)
    source_files: Any = {}
    if any(Path(path, source).is_dir() for source in sources):
        mixtures = discovery.list_source_files(path, sources)
        names, source_files = list(mixtures), {files[0]: files for files in mixtures.values()}
        files = list(source_files)
    else:
        names, shards = discovery.list_directory(path)
        first_audio = next(filter(addresses.is_audio_address, names), None)
        if shards and (part or not first_audio):
            return _read_shards(path, shards, selection, part)
        if shard := next(filter(discovery.contains_audio, shards), None):
            raise ValueError(
                f"{path} has both audio files, such as {first_audio}, and shards, such as {shard}: "
                "name the shards and the files' directories separately, or move one kind away"
            )
        if sources:
            discovery.reject_suffix_layout(path, names, sources)
        files = [addresses.join_path(path, name) for name in names]
    if not files:
        raise ValueError(f"there are no audio files in {path}")
    inputs = (Input(path, len(files), is_complete=True),)
    return RecordingTable(files, relative_paths=names, inputs=inputs, source_files=source_files)


def _read_manifest(path: str, selection: ColumnSelection, part: str) -> RecordingTable:
    table_selection = selection.with_main_column(part)
    keys = ("degraded", *map(normalize_cell_text, table_selection.names.values()))
    if isinstance(rows := read_table(path, keys, requires_key=False), pd.DataFrame):
        return convert_manifest(build_manifest(rows, path, table_selection), path, has_columns=True)
    directory = resolve_base_directory(rows, os.path.dirname(path), "")
    if all(map(addresses.is_shard, rows)):
        patterns = (resolve_path(line, directory)[0] for line in rows)
        shards = [s for p in patterns for s in (discovery.expand_pattern(p) if "{" in p else [p])]
        return _read_shards(path, shards, selection, part)
    if any(map(addresses.is_shard, rows)):
        raise ValueError(f"{path} lists both shards and audio files: put them in two lists")
    return convert_manifest(
        Manifest(pd.DataFrame({"degraded": rows}, dtype=object), directory), path
    )


def _read_collection(
    name: str, selection: ColumnSelection, sources: Sequence[str]
) -> RecordingTable | None:
    """Return the recordings that `name` stands for, or None if it is the address of one."""
    path, part = name, ""
    if "::" in name and not os.path.lexists(name) and is_collection(name):
        path, _, part = name.partition("::")
    suffix = get_manifest_suffix(path)
    if os.path.isdir(path):
        return _read_directory(path, selection, part, sources)
    if is_manifest(path):
        return _read_manifest(path, selection, part)
    if addresses.is_shard(path):
        shards = [path] if os.path.lexists(path) else discovery.expand_pattern(path)
        return _read_shards(name, shards, selection, part)
    is_media = get_suffix(path) in addresses.MEDIA_SUFFIXES
    if not (is_media or os.path.exists(addresses.get_file_path(path))):
        raise FileNotFoundError(f"no such file or directory: {path}")
    if path.lower().endswith((".tar.zst", ".7z", ".rar")):
        raise ValueError(
            f"{path}: an archive must be zip, or tar that is plain or uses gzip, xz or bzip2"
        )
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path}: a manifest must be one of {', '.join(MANIFEST_SUFFIXES)}")
    return _read_kaldi(path, Path(path)) if suffix == ".scp" else None


def read_inputs(
    paths: Sequence[str], selection: ColumnSelection, sources: tuple[str, ...] = ()
) -> Iterator[RecordingTable]:
    """Yield a table for each input in `paths`.

    Consecutive files are one input, as are the shards of a series.
    """

    def get_series(index: int) -> str | int:
        """Return the key of input `index`. Shards that differ only in a long number share one."""
        if not (addresses.is_shard(paths[index]) and os.path.lexists(paths[index])):
            return index
        directory, name = os.path.split(paths[index])
        return addresses.join_path(directory, re.sub(r"\d{3,}[^.]*", "*", name, count=1))

    def read_each_series() -> Iterator[Any]:
        for name, indices in itertools.groupby(range(len(paths)), get_series):
            first, *others = (paths[index] for index in indices)
            if others:
                yield _read_shards(str(name), [first, *others], selection, "")
            else:
                yield _read_collection(first, selection, sources) or first

    for is_file, group in itertools.groupby(
        read_each_series(), lambda entry: isinstance(entry, str)
    ):
        entries = list(group)
        tables = (
            [RecordingTable(entries, inputs=(Input("", len(entries)),))] if is_file else entries
        )
        yield from (table.replace(sources=sources) for table in tables)

"""NeMo's tarred data sets, whose manifests name a member by `audio_filepath` and `shard_id`."""

import collections
import functools
import os
import re
from collections.abc import Iterator, Sequence

import pandas as pd

from jaxstoi.io.addresses import join_path, parse_address, remove_extension
from jaxstoi.io.cells import normalize_label
from jaxstoi.io.containers.access import load_index
from jaxstoi.io.containers.members import Index, normalize_member_name
from jaxstoi.io.manifests.reading import read_table

PATH_COLUMN, _SHARD_COLUMN = "audio_filepath", "shard_id"
_SHARDED_DIRECTORY = "sharded_manifests"
_SHARD_NAME = re.compile(r"audio.*_(\d+).*\.tar(?:\.gz|\.xz|\.bz2)?")
_MANIFEST_NAME = re.compile(r"tarred_audio_manifest(?:_version_(\d+))?\.jsonl?(?:\.gz)?")
_SHARDED_MANIFEST_NAME = re.compile(r"manifest_(\d+)\.jsonl?(?:\.gz)?")
_SEGMENT_SUFFIX = re.compile(r"(?<=.)-sub\d+(?=(?:\.\w+)?$)")  # of a member's later segments


def _list_numbered_files(directory: str, pattern: re.Pattern[str]) -> dict[int, list[str]]:
    """Return the sorted names in `directory` that match `pattern`, by the number in them."""
    names = collections.defaultdict(list)
    for name in sorted(os.listdir(directory or ".")) if os.path.isdir(directory or ".") else ():
        if match := pattern.fullmatch(name):
            names[int(match[1] or 0)].append(name)
    return dict(sorted(names.items()))


def _read_shard_ids(rows: pd.DataFrame) -> list[int | None]:
    @functools.cache
    def parse_id(text: str) -> int | None:
        return int(label) if (label := normalize_label(text)).isdecimal() else None

    return [parse_id(str(cell)) for cell in rows[_SHARD_COLUMN].tolist()]


def _find_member_name(name: str, index: Index, names_by_stem: dict[str, str]) -> str:
    """Return the member for the cell `name`, whose extension differs if NeMo has transcoded it."""
    if (name := normalize_member_name(name)) in index.locations:
        return name
    name = _SEGMENT_SUFFIX.sub("", name)
    if name not in index.locations and not names_by_stem:
        names_by_stem |= {remove_extension(member): member for member in index.locations}
    return name if name in index.locations else names_by_stem.get(remove_extension(name), name)


def locate_members(rows: pd.DataFrame, directory: str) -> tuple[pd.Series, dict[str, Index]]:
    """Return the address of each row from the manifest's `directory`, and the shards' indexes.

    A row with a `shard_id` is in a shard, if there are any beside the manifest.
    """
    is_nested = os.path.basename(os.path.abspath(directory)) == _SHARDED_DIRECTORY
    prefix = "../" if is_nested else ""
    shard_names = _SHARD_COLUMN in rows and _list_numbered_files(
        join_path(directory, prefix), _SHARD_NAME
    )
    if not shard_names:
        return rows[PATH_COLUMN], {}
    indexes, stems = dict[str, Index](), collections.defaultdict[str, dict[str, str]](dict)

    def locate_member(cell: object, shard_id: int | None) -> object:
        if shard_id is None or not isinstance(cell, str):
            return cell
        shard, *others = shard_names.get(shard_id, [f"audio_{shard_id}.tar"])
        if others:
            raise ValueError(f"shard_id {shard_id} is both {shard} and {others[0]}: remove one")
        if (path := join_path(directory, prefix + shard)) not in indexes:
            indexes[path] = load_index(path)
        return f"{prefix}{shard}::{_find_member_name(cell, indexes[path], stems[path])}"

    cells = list(map(locate_member, rows[PATH_COLUMN].tolist(), _read_shard_ids(rows)))
    return pd.Series(cells, rows.index, object), indexes


def get_member_key(address: object) -> str:
    """Return the name of the member or file at `address`, without its extension."""
    path, member, *_ = parse_address(address if isinstance(address, str) else "")
    return remove_extension(member or path)


def _read_all_rows(directory: str) -> tuple[str, pd.DataFrame] | None:
    """Return a path in `directory`, and the rows of its latest manifest or its sharded ones."""
    paths = [names[0] for names in _list_numbered_files(directory, _MANIFEST_NAME).values()][-1:]
    if not paths:
        parts = _list_numbered_files(
            join_path(directory, _SHARDED_DIRECTORY), _SHARDED_MANIFEST_NAME
        )
        paths = [f"{_SHARDED_DIRECTORY}/{names[0]}" for names in parts.values()]
    tables = [read_table(join_path(directory, path), (PATH_COLUMN,)) for path in paths]
    if not (tables and all(_SHARD_COLUMN in table for table in tables)):
        return None
    return join_path(directory, os.path.basename(paths[0])), pd.concat(tables, ignore_index=True)


def read_shard_manifests(
    shards: Sequence[str], keeps_all_rows: bool
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield a manifest's path and its rows, for each directory of `shards` that is a tarred set.

    Unless `keeps_all_rows`, only the rows of `shards` are kept.
    """
    ids_by_directory = collections.defaultdict(set)
    for directory, name in map(os.path.split, shards):
        if match := _SHARD_NAME.fullmatch(name):
            ids_by_directory[directory].add(int(match[1]))
    for directory, shard_ids in ids_by_directory.items():
        if manifest := _read_all_rows(directory):
            path, rows = manifest
            is_kept = [
                keeps_all_rows or shard_id in shard_ids for shard_id in _read_shard_ids(rows)
            ]
            if any(is_kept):
                yield path, rows[is_kept].reset_index(drop=True)

"""The samples in tar and zip files. As in WebDataset, members with one stem are one sample."""

import collections
import functools
import json
import os
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from jaxstoi.io.addresses import AUDIO_SUFFIXES, get_media_suffix
from jaxstoi.io.columns import (
    ID_COLUMN,
    RESERVED_COLUMNS,
    ColumnSelection,
    format_columns,
    rename_conflicting_columns,
)
from jaxstoi.io.containers.members import Index
from jaxstoi.io.manifests.tables import Manifest

_WEBDATASET_KEY_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
# A dot before a number is part of the key, unless that number has a unit of an audio format.
_KEY_AND_FIELD = re.compile(
    r"((?:.*/)?(?:[^./]|\.(?=\d.*\.)(?![\d.]*\d(?i:k|hz|ch|bit)))+)\.([^/]+)", re.DOTALL
)
_HIDDEN = re.compile(r"(?:^|/)(?:\.(?!\./)|__MACOSX/)")


class _Sample(NamedTuple):
    audio_fields: list[str]  # such as "flac" or "noisy.wav"
    # By the label of the audio that they are named after, or "" for none, and then by field.
    texts: dict[str, dict[str, bytes]]


def parse_text_member(field: str, content: bytes) -> dict[str, Any]:
    """Return the metadata in a sample's member `field`. JSON that is not valid stays text."""
    value: Any = content.decode("utf-8-sig", "backslashreplace").strip()
    if field.lower().endswith(("json", "cls")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {field: value}
    return value if isinstance(value, dict) else {field: value}


def _group_samples(index: Index, directory: str) -> dict[str, _Sample]:
    """Return by key the samples in `directory` of an archive that have audio."""
    samples = collections.defaultdict[str, _Sample](lambda: _Sample([], {"": {}}))
    text_stems = {name.rpartition(".")[0] for name in index.texts}
    for name in index.locations:
        match = name.startswith(directory) and _KEY_AND_FIELD.fullmatch(name)
        if match and not _HIDDEN.search(name):
            if "." in match[1] and match[1] not in text_stems:  # as a.0.flac, beside a.json
                shorter = _WEBDATASET_KEY_AND_FIELD.fullmatch(name)
                match = shorter if shorter and shorter[1] in text_stems else match
            if name in index.texts:
                samples[match[1]].texts[""][match[2]] = index.texts[name]
            elif get_media_suffix(name):
                samples[match[1]].audio_fields.append(match[2])
    index.texts.clear()
    for fields, texts in samples.values():
        if len(fields) > 1:  # a video is skipped if its sound is beside it
            fields[:] = [f for f in fields if get_media_suffix(f".{f}") in AUDIO_SUFFIXES] or fields
        if dotted_fields := [field for field in texts[""] if "." in field]:
            labels = set(map(_remove_suffix, fields))
            for field in dotted_fields:
                if owner := _find_owner(field, labels):
                    texts.setdefault(owner, {})[field] = texts[""].pop(field)
    return {key: sample for key, sample in samples.items() if sample.audio_fields}


@functools.lru_cache(maxsize=256)
def _remove_suffix(field: str) -> str:
    """Return the label of an audio `field`: `noisy` for noisy.wav, and "" for wav."""
    is_audio = get_media_suffix(f".{field}")
    return field.removesuffix(".data").rpartition(".")[0] if is_audio else field


def _find_owner(text_field: str, labels: Container[str]) -> str:
    """Return the longest of `labels` that `text_field` has before a dot, or ""."""
    label = text_field.rpartition(".")[0]
    while label and label not in labels:
        label = label.rpartition(".")[0]
    return label


def _read_metadata(sample: _Sample, fields: Sequence[str], label: str = "") -> dict[str, Any]:
    """Return the metadata of a row with the audio `fields` of `sample`. The first takes precedence.

    A text member that is named after an audio member belongs only to that one. If the row is not
    the whole sample but its recording `label`, it shares only fields such as `json`.
    """
    metadata: dict[str, Any] = {}
    for owner in dict.fromkeys(["", *map(_remove_suffix, reversed(fields))]):
        for field, content in sample.texts.get(owner, {}).items():
            if owner or not (label and "." in field):
                metadata |= parse_text_member(field.removeprefix(f"{label}."), content)
    return metadata


def read_archives(
    name: str, indexes: Sequence[Index], selection: ColumnSelection, part: str
) -> Iterator[Manifest]:
    """Yield a manifest for each archive of the input `name`.

    `part` is a directory in the archives, a column, or "".
    """
    directory = part.rstrip("/") + "/"
    if not (part and any(n.startswith(directory) for index in indexes for n in index.locations)):
        directory, selection = "", selection.with_main_column(part)
    shards = [_group_samples(index, directory) for index in indexes]
    layouts = collections.Counter(tuple(s.audio_fields) for shard in shards for s in shard.values())
    needs_suffix = any(len(set(map(_remove_suffix, fields))) < len(fields) for fields in layouts)

    def get_column(field: str) -> str:
        """Return the column of `field`: noisy for noisy.wav, unless a sample has two formats."""
        return field if needs_suffix else _remove_suffix(field) or field

    counts = collections.Counter[str]()
    for fields, count in layouts.items():
        counts.update(dict.fromkeys(map(get_column, fields), count))
    columns = [column for column, _ in counts.most_common()]
    common_columns = {column for column in columns if 2 * counts[column] > layouts.total()}
    if layouts.total() == 1 and len(columns) > 1 and not selection.names:
        (only_sample,) = (sample for shard in shards for sample in shard.values())
        if set(map(_remove_suffix, only_sample.audio_fields)) <= only_sample.texts.keys():
            common_columns = set()  # each has its own metadata, so these are dotted names
    selected = {}
    if layouts and (selection.names or len(common_columns) > 1):
        if part and not directory and get_column(part) not in columns and len(common_columns) < 2:
            parents = sorted({key.rpartition("/")[0] for shard in shards for key in shard} - {""})
            raise ValueError(
                f"{name} names no directory or column; it has {format_columns(parents)}"
            )
        names = {role: get_column(field) for role, field in selection.names.items()}
        selected = selection._replace(names=names).select_columns(name, columns, columns)

    def list_rows(address: str, key: str, sample: _Sample) -> Iterator[tuple[Any, Any]]:
        """Yield each row of `sample` with its metadata."""
        fields, utterance = {get_column(f): f for f in sample.audio_fields}, key[len(directory) :]
        if selected:
            used = {role: fields.get(column, column) for role, column in selected.items()}
            paths = {role: f"{address}.{field}" for role, field in used.items()}
            yield paths | {ID_COLUMN: utterance}, _read_metadata(sample, [*used.values()])
            return
        for column, field in fields.items():  # each member is a recording
            label = "" if column in common_columns else _remove_suffix(field)
            row_id = f"{utterance}.{label}" if label else utterance
            row = {"degraded": f"{address}.{field}", ID_COLUMN: row_id}
            yield row, _read_metadata(sample, [field], label)

    for index, samples in zip(indexes, shards, strict=True):
        rows, metadata = list[dict[str, str]](), list[dict[str, Any]]()
        for key, sample in samples.items():
            for row, row_metadata in list_rows(f"{index.path}::{key}", key, sample):
                rows.append(row)
                metadata.append(row_metadata)
        if index.error:  # one row stands for the members that could not be listed
            rows.append({"degraded": f"{index.path}::"})
            metadata.append({})
        table = pd.DataFrame(metadata, pd.RangeIndex(len(rows)), dtype=object)
        table = rename_conflicting_columns(table, (*RESERVED_COLUMNS, ID_COLUMN))
        table = pd.concat([pd.DataFrame(rows, dtype=object).fillna(""), table], axis=1)
        label = f"{os.path.abspath(index.path)} {(dict(selection.names), part)!r}"
        yield Manifest(table, shard_label=label)

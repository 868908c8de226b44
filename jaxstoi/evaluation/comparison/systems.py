"""From the argument `systems` to each one's recordings, and the scores that it already has."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.corpus import schema
from jaxstoi.corpus.migrations import upgrade_result_table
from jaxstoi.corpus.pairing import References, add_references
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.sources import convert_manifest, is_manifest, read_inputs
from jaxstoi.engine.measure import Measure
from jaxstoi.errors import format_option
from jaxstoi.io import addresses
from jaxstoi.io.cells import normalize_cell_text, parse_number
from jaxstoi.io.columns import (
    ID_COLUMN,
    ColumnReader,
    ColumnSelection,
    is_result_table,
    rename_conflicting_columns,
)
from jaxstoi.io.manifests.reading import normalize_table, prefix_errors, read_table
from jaxstoi.io.manifests.tables import build_manifest, find_path_columns
from jaxstoi.metrics import registry

type System = str | os.PathLike[str] | pd.DataFrame
type SystemsArgument = System | Mapping[Any, System] | Iterable[System | tuple[str, System]]

_KNOWN_COLUMNS = ("system", ID_COLUMN, "source", "order", "error")
_RANGE_TOLERANCE = 0.05  # as a share of a metric's range, for other implementations of it


def _read_recordings(
    source: System, selection: ColumnSelection, sources: tuple[str, ...]
) -> RecordingTable:
    """Return the recordings of `source`, as for `score`. A table may have scores and no audio."""
    if not (addresses.is_path(source) or isinstance(source, pd.DataFrame)):
        raise TypeError(
            "a system is the path of its outputs or of a result table, or a DataFrame; got "
            f"{type(source).__name__}. For arrays, compare the tables that `score` returns."
        )
    path, rows = os.fspath(source) if addresses.is_path(source) else "", source
    if path and is_manifest(path):
        keys = ("degraded", ID_COLUMN, *map(normalize_cell_text, selection.names.values()))
        rows = read_table(path, keys, requires_key=False)
    if not isinstance(rows, pd.DataFrame):
        (table,) = read_inputs([path], selection, sources)
        return table.replace(inputs=(table.inputs[0]._replace(name=path),))
    with prefix_errors(path or "the DataFrame"):
        rows = normalize_table(rows, _KNOWN_COLUMNS)
    if ID_COLUMN in rows and not set(find_path_columns(rows)) - {"reference"}:
        rows, selection = rows.assign(degraded=""), ColumnSelection()
    manifest = build_manifest(rows, path, ColumnSelection() if is_result_table(rows) else selection)
    return convert_manifest(manifest, path).replace(sources=sources)


def _pair_system(table: RecordingTable, references: References) -> RecordingTable:
    (source,) = table.inputs
    if not table.is_result.all():  # the notes would take these columns for results
        reserved = ["lag_ms", *(["order"] if schema.has_sources(table.metadata) else [])]
        table = table.replace(metadata=rename_conflicting_columns(table.metadata, reserved))
    if table.has_references and not source.is_complete:  # a table that names its own
        return table.replace(inputs=(source._replace(is_complete=True),))
    return add_references([table], references)


def _make_default_name(source: System, all_sources: Sequence[System]) -> str:
    """Return the base name of `source`, or its path if another of `all_sources` has that name."""
    if not addresses.is_path(source):
        raise ValueError("a DataFrame needs a `system` column, or a name: pass {name: table}")

    def get_base_name(path: str | os.PathLike[str]) -> str:
        absolute, part = (
            Path(addresses.make_absolute(os.fspath(path))),
            os.fspath(path).partition("::")[2],
        )
        return absolute.name if absolute.is_dir() else part or absolute.stem

    names = [get_base_name(other) for other in all_sources if addresses.is_path(other)]
    return os.fspath(source) if names.count(get_base_name(source)) > 1 else get_base_name(source)


def _split_by_system(table: RecordingTable) -> Iterator[tuple[str, RecordingTable]]:
    labels = table.metadata["system"].map(normalize_cell_text)
    table.columns.reject_rows(dict.fromkeys(labels.index[labels == ""], "system is empty"))
    for rows in labels.groupby(labels, sort=False).groups.values():
        name = str(table.metadata["system"][rows[0]]).strip()
        yield name, table.take(np.asarray(rows)).replace(inputs=table.inputs)


def read_systems(
    systems: Any, references: References, selection: ColumnSelection, sources: tuple[str, ...]
) -> dict[str, RecordingTable]:
    """Return the paired recordings of `systems` by name.

    A table with a `system` column may hold several systems.
    """
    if addresses.is_path(systems) or isinstance(systems, pd.DataFrame):
        systems = [systems]
    entries = systems.items() if isinstance(systems, Mapping) else systems
    named = [entry if isinstance(entry, tuple) else (None, entry) for entry in entries]
    tables: list[tuple[str, RecordingTable]] = []
    for name, source in named:
        table = _read_recordings(source, selection, sources)
        labels = table.metadata.get("system")
        if name is None and labels is not None:
            tables += (
                (label, _pair_system(part, references)) for label, part in _split_by_system(table)
            )
        elif labels is not None and labels.map(normalize_cell_text).nunique() > 1:
            raise ValueError(f"the table of {name} holds several systems: give it without a name")
        else:
            name = _make_default_name(source, [s for _, s in named]) if name is None else str(name)
            tables.append((name, _pair_system(table, references)))
    keys = [normalize_cell_text(name) for name, _ in tables]
    if len(tables) < 2:
        raise ValueError(
            "a comparison needs two or more systems, or a `system` column with several; got "
            f"{len(tables)}"
        )
    for key, (name, _) in zip(keys, tables, strict=True):
        if keys.count(key) > 1 or not key:
            raise ValueError(f"each system needs a name of its own; got {name!r}")
    return dict(tables)


def list_stored_metrics(table: RecordingTable) -> list[str]:
    """Return the columns of `table` that are scores of its outputs, and not just metadata.

    A result table has such columns, and so does a table whose audio is not there to be scored.
    """
    columns = list(table.metadata)
    names = [name for name in columns if name in registry.METRICS]
    if table.is_result.all():  # its custom metrics come before `seconds`
        custom = columns[: columns.index("seconds")] if "seconds" in columns else []
        reserved = (*schema.NON_METRIC_COLUMNS, *registry.SCORE_COLUMNS)
        return names + [name for name in custom if name not in reserved]
    has_audio = table.inputs[0].has_ids or any(
        map(os.path.exists, map(addresses.get_file_path, table.degraded))
    )
    return [] if has_audio else names


def are_computable(metrics: Mapping[str, Measure | None]) -> bool:
    """Return whether each of `metrics` has a measure, and is not just the name of a column."""
    return all(custom or name in registry.METRICS for name, custom in metrics.items())


def has_stored_scores(
    system: str, table: RecordingTable, metrics: Mapping[str, Measure | None]
) -> bool:
    """Return whether `table` has scores of all `metrics`. Raises if it cannot get them either."""
    if not table.inputs[0].has_ids and set(metrics) <= set(table.metadata):
        can_be_scored = are_computable(metrics) and any(table.degraded)
        if not can_be_scored or set(metrics) <= set(list_stored_metrics(table)):
            return True
    if table.is_result.all() and schema.has_sources(table.metadata):
        raise ValueError(
            f"the table of {system} lacks a metric, and its rows of separated sources cannot be "
            f"scored again: name its directory, with {format_option('sources')}"
        )
    return False


def parse_stored_scores(
    system: str, table: RecordingTable, metrics: Sequence[str]
) -> RecordingTable:
    """Return `table` with numbers for its scores. Raises on one outside its metric's range."""

    def read_scores(name: str) -> list[float]:
        spec = registry.METRICS.get(name)
        minimum, maximum = (spec.minimum, spec.maximum) if spec else (-np.inf, np.inf)
        tolerance = _RANGE_TOLERANCE * (maximum - minimum) if maximum < np.inf else 0

        def parse_score(cell: object) -> float:
            score = parse_number(cell)
            if not (np.isfinite(score) or normalize_cell_text(cell) in ("", "nan", "na")):
                raise ValueError(f"{str(cell)!r} is not a score")
            if score < minimum - tolerance or score > maximum + tolerance:
                raise ValueError(
                    f"{name} is {score:g}, outside its range of {minimum:g} to {maximum:g}"
                )
            return score

        return ColumnReader(rows, table.degraded).read(name, parse_score, is_numeric=True)

    rows = upgrade_result_table(table.metadata)
    with prefix_errors(f"the scores of {system}"):
        numbers: dict[str, Any] = {name: read_scores(name) for name in metrics}
    others = schema.AUDIO_COLUMNS if table.is_result.all() else schema.AUDIO_COLUMNS[:3]
    for name in rows.columns.intersection([*others, *(m + schema.PADDED_SUFFIX for m in metrics)]):
        numbers[name] = rows[name].map(parse_number).astype(float)
    return table.replace(metadata=rows.assign(**numbers))

"""From whatever a caller passed to the paired recordings, for every command."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxstoi.corpus import pairing
from jaxstoi.corpus.iterables import Stream, is_audio
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.sources import convert_manifest, read_inputs
from jaxstoi.dsp.permutations import MAX_SOURCE_COUNT
from jaxstoi.engine.audio import Audio, Batch
from jaxstoi.engine.validation import validate_sample_rate
from jaxstoi.errors import format_option
from jaxstoi.io.addresses import is_path
from jaxstoi.io.cells import parse_names
from jaxstoi.io.columns import ColumnSelection
from jaxstoi.io.manifests.reading import normalize_table, prefix_errors
from jaxstoi.io.manifests.tables import build_manifest

# The arguments `degraded` and `reference` of `score`. An array is an iterable too.
type DegradedArgument = str | os.PathLike[str] | pd.DataFrame | Iterable[object] | RecordingTable
type ReferenceArgument = str | os.PathLike[str] | Iterable[object] | None


def parse_sources(sources: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return the names in the argument `sources`, or none if this is no separation task."""
    names = () if sources is None else tuple(parse_names(sources))
    if sources is not None and not 2 <= len(names) <= MAX_SOURCE_COUNT:
        option = format_option("sources")
        raise ValueError(
            f"{option} takes 2 to {MAX_SOURCE_COUNT} different names, such as s1,s2; "
            f"got {len(names)}"
        )
    return names


def _is_numeric_array(values: Any) -> bool:
    return hasattr(values, "ndim") and not isinstance(values, pd.Series) and values.dtype != object


def _convert_arrays(values: Any, name: str, rate: int) -> tuple[Any, bool]:
    """Return the signals in the argument `name`, and whether it is a single signal."""
    from jaxstoi.engine.inputs import (  # files are listed without JAX
        convert_to_audio,
        convert_to_mono,
    )

    if is_path(values):
        raise TypeError(f"{name} is a path, but the other argument is arrays; pass only one kind")
    if (
        _is_numeric_array(values)
        and (values := np.asarray(convert_to_audio(values, name))).ndim == 2
    ):
        return Batch(values, np.full(len(values), values.shape[1]), rate), False
    first = next(iter(values), None)
    is_single, signals = np.isscalar(first) and not is_path(first), []
    for index, value in enumerate([values] if is_single else values):
        samples = np.asarray(convert_to_audio(value, label := f"{name}[{index}]"))
        is_stereo = samples.shape[:-1] == (2,) and samples.shape[-1] > 2
        signals.append(
            Audio.from_array(samples.T if is_stereo else convert_to_mono(samples, label), rate)
        )
    return signals, is_single


def _load_arrays(degraded: Any, reference: Any, rate: int | None) -> RecordingTable:
    if rate is None:
        raise ValueError(
            "arrays need a sample_rate" if len(degraded) else "there is nothing to score"
        )
    arguments = {"degraded": degraded, "reference": reference}
    shapes = {name: (tuple(a.shape), rate) for name, a in arguments.items() if _is_numeric_array(a)}
    outputs, _ = _convert_arrays(degraded, "degraded", rate)
    if reference is None:
        return RecordingTable(outputs, in_memory=True, array_shapes=shapes)
    references, is_single = _convert_arrays(reference, "reference", rate)
    if not is_single and len(references) != len(outputs):
        raise ValueError(
            f"there are {len(outputs)} degraded signals and {len(references)} references: give one "
            "reference for each signal, or one for all"
        )
    return RecordingTable(
        outputs, references, has_references=True, in_memory=True, array_shapes=shapes
    )


def _load_files(
    paths: pd.DataFrame | Iterable[object],
    reference: ReferenceArgument,
    sources: tuple[str, ...],
    pair_by: str | None,
    selection: ColumnSelection,
) -> RecordingTable:
    """Return the paired recordings in `paths`: a sequence of paths, or a DataFrame manifest."""
    references, selection = pairing.open_references(reference, pair_by, selection, sources)
    if isinstance(paths, pd.DataFrame):
        with prefix_errors("the DataFrame"):
            rows = normalize_table(paths)
        tables = [convert_manifest(build_manifest(rows, "", selection)).replace(sources=sources)]
    else:
        tables = list(read_inputs(pairing.convert_paths(paths, "degraded"), selection, sources))
        if selection.names and not any(table.inputs[0].has_columns for table in tables):
            option, first = format_option("columns", "--column"), next(iter(paths))
            raise ValueError(f"{option} is for manifests and shards, and {first} has no columns")
    return pairing.add_references(tables, references)


def _classify_input(
    values: Any, reference: ReferenceArgument, rate: int | None, selection: ColumnSelection
) -> Any:
    """Return `values` as a `Stream` of audio, a DataFrame of paths, or a sequence."""
    if is_path(values):
        return [values]
    if isinstance(values, Mapping):
        raise TypeError(
            "a dictionary is not a list of recordings: pass its values, one split of a data set, "
            "or a list of dictionaries"
        )
    if isinstance(values, pd.DataFrame):
        if not any(
            is_audio(*cell) for row in values[:1].to_dict("records") for cell in row.items()
        ):
            return values
        names = list(values)
        values = (dict(zip(names, row, strict=True)) for row in values.itertuples(False, None))
    is_sequence = isinstance(values, list | tuple) or hasattr(values, "ndim")
    if is_sequence and not isinstance(next(iter(values), None), Mapping):
        return values
    if (stream := Stream(values, reference, rate, selection)).has_audio:
        return stream
    items = list(stream.items)
    return pd.DataFrame(items, dtype=object) if isinstance(stream.first, Mapping) else items


def open_recordings(
    degraded: Any,
    reference: ReferenceArgument = None,
    sample_rate: float | None = None,
    sources: str | Iterable[str] | None = None,
    pair_by: str | None = None,
    columns: Mapping[str, str] | None = None,
    is_clean_only: bool = False,
) -> RecordingTable | Stream:
    """Return the recordings for `score`'s arguments. Raises on those, but not on a bad file.

    With `is_clean_only`, the recordings are the source's references if it has any.
    """
    if isinstance(degraded, RecordingTable):
        return degraded
    selection, source_names = ColumnSelection.parse(columns, is_clean_only), parse_sources(sources)
    rate = None if sample_rate is None else validate_sample_rate(sample_rate)
    degraded = _classify_input(degraded, reference, rate, selection)
    is_stream = isinstance(degraded, Stream)
    if not (is_stream or reference is None or is_path(reference) or hasattr(reference, "__len__")):
        reference = list(cast(Iterable[object], reference))
    if isinstance(degraded, pd.DataFrame) or (
        not is_stream and is_path(next(iter(degraded), None))
    ):
        if rate is not None:
            raise ValueError("sample_rate is for arrays, and files state their own: leave it out")
        return _load_files(degraded, reference, source_names, pair_by, selection)
    if sources is not None or pair_by is not None:
        raise ValueError(
            "sources and pair_by are for files: for arrays, use jaxstoi.best_permutation"
        )
    if selection.names and not is_stream:
        raise ValueError("columns is for tables, shards and dictionaries, and not for arrays")
    return degraded if is_stream else _load_arrays(degraded, reference, rate)


def load_recordings(*arguments: Any, **keywords: Any) -> RecordingTable:
    """Call `open_recordings` with `arguments` and `keywords`, and read any iterable to its end."""
    recordings = open_recordings(*arguments, **keywords)
    return recordings.read_all() if isinstance(recordings, Stream) else recordings

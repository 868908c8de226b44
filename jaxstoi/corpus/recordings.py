"""`RecordingTable`: the recordings of a run, in one immutable form wherever they are stored."""

import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstoi.corpus.preprocessing.plans import Recording
from jaxstoi.engine.audio import Audio, Batch
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io import addresses
from jaxstoi.io.audio.refs import AudioReader, AudioRef, AudioSource, locate_span
from jaxstoi.io.columns import PATH_COLUMNS, WINDOW_COLUMNS, ColumnReader
from jaxstoi.io.containers import access
from jaxstoi.io.containers.members import Index

# The fields that have a value for each recording: the dtype, and the shape of one value.
_COLUMNS: dict[str, tuple[type, tuple[int, ...]]] = {
    **dict.fromkeys((*PATH_COLUMNS, "relative_paths", "shard_labels", "errors"), (object, ())),
    "windows": (float, (2,)),
    "is_relative": (bool, (2,)),
    "is_result": (bool, ()),
    "may_be_whole": (bool, ()),
}


# These two are cached, as they would take a twentieth of the time for one clip.
@functools.lru_cache(maxsize=32)
def _repeat_value(value: str | float | None, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.asarray(value, dtype), shape)


@functools.lru_cache(maxsize=4)
def _make_empty_metadata(row_count: int) -> pd.DataFrame:
    return pd.DataFrame(index=pd.RangeIndex(row_count))


def _is_frozen(column: object, dtype: type, shape: tuple[int, ...]) -> bool:
    """Return whether `column` is a read-only array of `dtype` and `shape`."""
    if not isinstance(column, np.ndarray) or column.flags.writeable:
        return False
    return column.shape == shape and column.dtype == dtype


class Input(NamedTuple):
    """A directory, manifest or set of shards that the caller named, or consecutive single files."""

    name: str  # "" for such files
    recording_count: int
    has_columns: bool = False  # whether its audio is in columns that the caller can select
    is_complete: bool = False  # whether it should have an output for every reference
    has_ids: bool = False  # whether its format gave it the column `utterance`
    missing: Sequence[str] = ()  # the references without an output
    pairing_rule: str = ""  # that found the references, unless it was the relative path


@dataclasses.dataclass(frozen=True, eq=False)
class RecordingTable:
    """Recordings in input order, as read-only columns, so that a million of them stay small.

    A column may be given as one value for all rows, which then takes no memory.
    """

    # Addresses, with "" for none; or if `in_memory`, any sources of an `AudioRef`, or a `Batch`.
    degraded: Any
    reference: Any = ""
    windows: Any = math.nan  # the start and stop in seconds that a manifest names
    may_be_whole: Any = False  # whether the window may be just its file's rounded duration
    errors: Any = None  # why pairing left a recording without a reference, or without an output
    relative_paths: Any = ""  # within the directory that the caller named
    shard_labels: Any = ""
    is_relative: Any = False  # whether a manifest gave each of the two addresses as a relative path
    is_result: Any = False  # whether the row is from a result table
    metadata: Any = None  # a DataFrame of the source's other columns
    has_references: bool = False
    in_memory: bool = False
    inputs: tuple[Input, ...] = ()
    text_columns: frozenset[str] = frozenset()  # of `metadata`, whose numbers are still text
    sources: tuple[str, ...] = ()  # of a separation task
    # Where each source has a file of its own: all of those, under the address of the first.
    source_files: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    recordings_per_reference: int = 1  # consecutive ones, which are decoded together
    # By argument that was one array: its shape and its sample rate.
    array_shapes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    indexes: dict[str, Index] = dataclasses.field(default_factory=dict)  # a cache, by container

    def __post_init__(self) -> None:
        row_count = len(self)
        for name, (dtype, cell_shape) in _COLUMNS.items():
            column, shape = getattr(self, name), (row_count, *cell_shape)
            if column is None or isinstance(column, str | float | bool):
                column = _repeat_value(column, dtype, shape)
            elif not (_is_frozen(column, dtype, shape) or isinstance(column, Batch)):
                column = np.broadcast_to(np.asarray(column, dtype), shape)
            object.__setattr__(self, name, column)
        if self.metadata is None:
            object.__setattr__(self, "metadata", _make_empty_metadata(row_count))

    def __len__(self) -> int:
        return len(self.degraded)

    def replace(self, **fields: Any) -> "RecordingTable":
        return dataclasses.replace(self, **fields)

    def take(self, indices: np.ndarray) -> "RecordingTable":
        metadata = self.metadata.iloc[indices].reset_index(drop=True)
        columns = {name: getattr(self, name)[indices] for name in _COLUMNS}
        return self.replace(**columns, metadata=metadata, inputs=())

    @staticmethod
    def concatenate(tables: Sequence["RecordingTable"]) -> "RecordingTable":
        if len(tables) == 1:
            return tables[0]
        return tables[0].replace(
            **{name: np.concatenate([getattr(t, name) for t in tables]) for name in _COLUMNS},
            # As objects, so that gaps do not turn integers into floats.
            metadata=pd.concat([t.metadata.astype(object) for t in tables], ignore_index=True),
            has_references=any(table.has_references for table in tables),
            inputs=tuple(itertools.chain.from_iterable(table.inputs for table in tables)),
            text_columns=frozenset().union(*(table.text_columns for table in tables)),
            source_files={k: files for table in tables for k, files in table.source_files.items()},
            indexes={path: index for table in tables for path, index in table.indexes.items()},
        )

    @property
    def has_window(self) -> np.ndarray:
        return ~np.isnan(self.windows[:, 0])

    @property
    def columns(self) -> ColumnReader:
        return ColumnReader(self.metadata, () if self.in_memory else self.degraded)

    def to_frame(self) -> pd.DataFrame:
        """Return the addresses, the windows if there are any, and the metadata."""
        frame = pd.DataFrame({"degraded": self.degraded, "reference": self.reference}, dtype=object)
        if self.has_window.any():
            frame[list(WINDOW_COLUMNS)] = self.windows
        return pd.concat([frame, self.metadata], axis=1)

    def get_window(self, index: int) -> addresses.Span | None:
        start, stop = self.windows[index].tolist()
        return None if math.isnan(start) else (start, stop)

    def locate(self, address: AudioSource) -> AudioRef:
        """Return what a worker process needs to open `address`."""
        if not (isinstance(address, str) and ":" in address) or addresses.is_command(address):
            return AudioRef(address)
        path, member, channel, span, operation = addresses.parse_address(address)
        if operation:
            detail = f"is not stored as one plain file ({operation}): save its audio as a file"
            return AudioRef(AudioError(ErrorCode.UNSUPPORTED, detail))
        if member is None:
            return AudioRef(path, span, channel)
        if path not in self.indexes:
            self.indexes[path] = access.load_index(path)
        return AudioRef(access.find_member(self.indexes[path], member), span, channel)

    def _locate_files(self, address: AudioSource) -> tuple[AudioRef, ...]:
        if self.source_files and isinstance(address, str) and address in self.source_files:
            return tuple(map(self.locate, self.source_files[address]))
        return (self.locate(address),)

    def _locate_outputs(self, index: int) -> tuple[AudioRef, ...]:
        refs = self._locate_files(self.degraded[index])
        if self.may_be_whole[index]:
            return (refs[0]._replace(stated_duration=self.windows.item(index, 1)), *refs[1:])
        return refs

    def get_recording(self, index: int) -> Recording:
        """Return row `index`. An output's own channel is paired with that of its reference."""
        outputs, references = self._locate_outputs(index), self._locate_files(self.reference[index])
        channel = outputs[0].channel
        if channel is not None and references[0].channel is None and not self.sources:
            references = (references[0]._replace(channel=channel, is_channel_optional=True),)
        return Recording(index, outputs, references, self.get_window(index), self.errors[index])

    def resolve_durations(self) -> "RecordingTable":
        """Open the files of the rows that `may_be_whole`, and remove the windows of those that are.

        A row whose window cannot be read keeps its flag. `score` decides as it decodes, instead.
        """
        if not len(indices := np.flatnonzero(self.may_be_whole)):
            return self
        refs = [self._locate_outputs(index)[0] for index in indices.tolist()]
        reader, windows, flags = AudioReader(refs), self.windows.copy(), self.may_be_whole.copy()
        for index, ref in zip(indices.tolist(), refs, strict=True):
            if isinstance(audio := reader.open_ref(ref, is_lazy=True), Audio):
                window = ref.resolve_window(self.get_window(index), audio)
                windows[index] = window or math.nan
                flags[index] = window is not None and window[1] > audio.seconds
        return self.replace(windows=windows, may_be_whole=flags)

    def read_signals(self, indices: Sequence[int]) -> Iterator[tuple[str, Audio]]:
        """Yield the name and the degraded audio at `indices`. Raises if one cannot be read."""
        refs = [self._locate_outputs(index)[0] for index in indices]
        reader = AudioReader(refs)
        for index, ref in zip(indices, refs, strict=True):
            if not (name := f"signal {index}" if self.in_memory else self.degraded[index]):
                raise ValueError(f"input {index + 1} names no clean file")
            try:
                if isinstance(audio := reader.open_ref(ref), AudioError):
                    raise audio
                span = locate_span(audio, ref.resolve_window(self.get_window(index), audio))
            except AudioError as error:
                raise error.with_subject(name) from None
            yield name, audio.cut(*span)

    def describe_inputs(self, labels: Sequence[str] = ()) -> dict[str, Any]:
        """Return JSON values that change if other recordings are listed, for a journal's header.

        A shard counts by its label, as repairing it changes its rows. `labels` stand in for
        outputs that may appear later.
        """
        in_shard = self.shard_labels != ""
        changes = np.flatnonzero(self.shard_labels[1:] != self.shard_labels[:-1]) + 1
        runs = itertools.pairwise([0, *changes.tolist(), len(self)])
        shards = [(start, stop) for start, stop in runs if start < stop and in_shard[start]]
        # A duration without an offset is part of its recording's stamp instead.
        is_listed = self.has_window & ~(self.may_be_whole & ("offset" not in self.metadata))
        windows = [(i, self.get_window(i)) for i in np.flatnonzero(is_listed).tolist()]
        digest = hashlib.sha256(repr(windows).encode())
        digest.update(os.fsencode("".join(self.shard_labels[start] for start, _ in shards)))
        for column in (labels or self.degraded, self.reference):
            for entry in itertools.compress(column, ~in_shard):
                if isinstance(entry, str):
                    digest.update(os.fsencode(entry and os.path.abspath(entry)) + b"\0")
                else:
                    digest.update(f"{entry.sample_rate}".encode() + entry.source.tobytes() + b"\0")
        edges = {"shard_edges": [*itertools.chain(*shards)]} if shards else {}
        return {"recordings": int((~in_shard).sum()), "inputs": digest.hexdigest(), **edges}

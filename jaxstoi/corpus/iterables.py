"""Iterables of arrays or dictionaries, which are read in blocks as they are scored."""

import datetime
import importlib.util
import itertools
import json
import numbers
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.engine.audio import Audio
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.addresses import is_audio_address, is_path
from jaxstoi.io.audio.refs import AudioRef, AudioSource
from jaxstoi.io.columns import RESERVED_COLUMNS, ColumnSelection, rename_conflicting_columns
from jaxstoi.io.containers.members import is_text_member
from jaxstoi.io.manifests.archives import parse_text_member

_MAX_BLOCK_ITEMS, _MAX_BLOCK_SIZE = 2048, 2**23  # the size counts samples, or a file's bytes
_MIN_SAMPLE_COUNT = 1600  # a shorter list of numbers is metadata, such as labels or an embedding
_END = object()


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) >= _MIN_SAMPLE_COUNT and isinstance(value[0], float)
    return getattr(value, "ndim", 0) > 0 and max(value.shape) >= _MIN_SAMPLE_COUNT


def _unpack_pair(value: object) -> tuple[Any, Any] | None:
    """Return the samples and the rate, if `value` is a pair of those in either order."""
    if isinstance(value, tuple) and len(value) == 2:
        for samples, rate in (value, value[::-1]):
            if isinstance(rate, numbers.Real) and (hasattr(samples, "ndim") or _is_array(samples)):
                return samples, rate
    return None


def is_audio(key: object, value: object) -> bool:
    """Return whether a dictionary's `value` is samples, a file's bytes, or a cell of audio."""
    if isinstance(value, Mapping):
        return "array" in value or "bytes" in value or is_audio_address(str(value.get("path")))
    if isinstance(value, bytes):
        return key in ("bytes", "audio", *RESERVED_COLUMNS) or is_audio_address(f".{key}")
    return _is_array(value) or hasattr(value, "get_all_samples") or bool(_unpack_pair(value))


def _get_rate(record: Mapping[Any, Any], default: float | None) -> float | None:
    return record.get("sampling_rate", record.get("sample_rate", default))


def _convert_audio(value: Any, rate: float | None) -> str | bytes | Audio:
    from jaxstoi.engine.inputs import convert_to_audio  # files are listed without JAX

    if isinstance(value, Mapping):
        rate, cells = _get_rate(value, rate), map(value.get, ("array", "bytes", "path"))
        value = next((cell for cell in cells if cell is not None), None)
    if hasattr(value, "get_all_samples"):  # a decoder of torchcodec's, as `datasets` gives
        decoded = value.get_all_samples()
        value = decoded.data, decoded.sample_rate
    value, rate = _unpack_pair(value) or (value, rate)
    if value is None:
        raise AudioError(ErrorCode.MISSING, "is missing")
    if is_path(value) or isinstance(value, bytes):
        return os.fspath(value)
    if rate is None:
        raise ValueError("arrays need a sample_rate: pass their rate in Hz")
    # It is copied, as a generator may refill the array before this one is scored.
    return Audio.from_untrusted(np.array(convert_to_audio(value, "the array")), rate)


def _convert_or_fail(value: object, rate: float | None, is_first: bool) -> AudioSource:
    """Return the audio in `value`, or an `AudioError`. A mistake in the first item is raised."""
    try:
        return value if isinstance(value, Audio) else _convert_audio(value, rate)
    except AudioError as error:
        return AudioError(error.code, error.detail)
    except (TypeError, ValueError, RuntimeError) as error:  # the last is torchcodec's
        if is_first:
            raise
        return AudioError(ErrorCode.UNSUPPORTED, f"cannot be used ({error})")


def _is_metadata(value: object) -> bool:
    """Return whether `value` is text, a number, or a collection of those that holds no audio."""
    if getattr(value, "ndim", None) == 0:
        return True
    if isinstance(value, dict | list | tuple | np.ndarray):
        parts = value.values() if isinstance(value, dict) else value
        return not _is_array(value) and all(map(_is_metadata, parts))
    return isinstance(value, str | numbers.Number | datetime.date | os.PathLike | None)


def _extract_metadata(record: Mapping[Any, Any], audio_keys: Iterable[Any]) -> dict[Any, Any]:
    metadata: dict[Any, Any] = {}
    for key, value in record.items():
        if isinstance(value, bytes) and is_text_member(f".{key}", len(value)):
            metadata |= parse_text_member(key, value)
        elif key == "json" and isinstance(value, Mapping):
            metadata |= value
        elif key in audio_keys and isinstance(value, Mapping) and value.get("path"):
            metadata[f"{key}_path"] = value["path"]
        elif key not in audio_keys and _is_metadata(value):
            metadata[key] = value.tolist() if hasattr(value, "tolist") else value
    return metadata


def _peek_first(items: Any) -> tuple[Any, Iterator[Any]]:
    """Return the first of `items` or `_END`, and an iterator over all of them."""
    # Without torchcodec a set of `datasets` cannot decode its audio, but it can give the bytes.
    if getattr(items, "features", None) and not importlib.util.find_spec("torchcodec"):
        items = items.to_iterable_dataset() if hasattr(items, "to_iterable_dataset") else items
        items = items.decode(False) if hasattr(items, "decode") else items
    first = next(iterator := iter(items), _END)
    return first, itertools.chain([first], iterator)


def compute_checksum(source: AudioSource) -> int:
    """Return a checksum that changes if the audio of this `source` of an `AudioRef` does."""
    if isinstance(source, Audio):
        return zlib.crc32(np.ascontiguousarray(source.source).data, source.sample_rate)
    if not isinstance(source, bytes):
        source = ascii((source, AudioRef(source).get_signature())).encode()
    return zlib.crc32(source)


def compute_stamps(block: RecordingTable, has_metadata: bool) -> np.ndarray:
    """Return a checksum of each item of `block`, which covers its audio and its metadata."""
    metadata = block.metadata.to_numpy().tolist() if has_metadata else [None] * len(block)
    checksums = (map(compute_checksum, column) for column in (block.degraded, block.reference))
    texts = (json.dumps(item, default=str) for item in zip(*checksums, metadata, strict=True))
    return np.array([zlib.crc32(text.encode()) for text in texts])


class Stream:
    """The `items` of an iterable, with a `reference` that is None, one array or an iterable."""

    def __init__(
        self, items: Any, reference: Any, rate: float | None, selection: ColumnSelection
    ) -> None:
        self.first, self.items = _peek_first(items)
        self._reference, self._rate, self._selection = reference, rate, selection
        self.audio_keys: dict[str, Any] = {}  # by role, if the items are dictionaries
        if self.first is _END:
            raise ValueError("there is nothing to score")
        if not isinstance(self.first, Mapping):
            if "degraded" in selection.names:
                raise ValueError("columns is for dictionaries, and the first item is not one")
        elif keys := [key for key, value in self.first.items() if is_audio(key, value)]:
            paths = (key for key in RESERVED_COLUMNS if is_path(self.first.get(key)))
            keys += [key for key in paths if is_audio_address(str(self.first[key]))]
            selection = selection if reference is None else selection.keep_role("degraded")
            self.audio_keys = selection.select_columns("the first item", keys, list(self.first))
        self.has_audio = bool(self.audio_keys) or not isinstance(
            self.first, str | os.PathLike | Mapping
        )

    def _iterate_references(self) -> Iterator[Any]:
        if "reference" in self.audio_keys or is_path(self._reference):
            raise ValueError(
                "beside an iterable, the reference is one array or another iterable, or else it is "
                "in the items themselves"
            )
        first, references = _peek_first(self._reference)
        if getattr(first, "ndim", None) == 0 or isinstance(first, numbers.Number):
            return itertools.repeat(_convert_audio(self._reference, self._rate))
        if not isinstance(first, Mapping) or is_audio("", first):
            return references
        keys = [key for key, value in first.items() if is_audio(key, value)]
        selection = self._selection.keep_role("reference")
        (key,) = selection.select_columns("the first reference", keys, list(first)).values()
        return (
            (r[key], _get_rate(r, self._rate)) if _is_array(r.get(key)) else r.get(key)
            for r in references
        )

    def _iterate_rows(self) -> Iterator[tuple[Any, Any, dict[Any, Any]]]:
        references = None if self._reference is None else self._iterate_references()
        for index, item in enumerate(self.items):
            record = item if self.audio_keys and isinstance(item, Mapping) else {}
            rate = _get_rate(record, self._rate)
            values = {role: record.get(key) for role, key in self.audio_keys.items()}
            values = values or {"degraded": item}
            audio = {role: _convert_or_fail(v, rate, index == 0) for role, v in values.items()}
            if references is not None:
                if (reference := next(references, _END)) is _END:
                    raise ValueError(f"there are more degraded signals than the {index} references")
                audio["reference"] = _convert_or_fail(reference, self._rate or rate, index == 0)
            metadata = _extract_metadata(record, self.audio_keys.values())
            yield audio["degraded"], audio.get("reference", ""), metadata
        if (
            not isinstance(references, itertools.repeat | None)
            and next(references, _END) is not _END
        ):
            raise ValueError(f"there are more references than the {index + 1} degraded signals")

    def _build_table(self, rows: list[tuple[Any, Any, dict[Any, Any]]]) -> RecordingTable:
        degraded, reference, records = zip(*rows, strict=True)
        metadata = pd.DataFrame(list(records), pd.RangeIndex(len(rows)), dtype=object)
        return RecordingTable(
            degraded,
            reference,
            metadata=rename_conflicting_columns(metadata, RESERVED_COLUMNS),
            has_references=self._reference is not None or "reference" in self.audio_keys,
            in_memory=True,
        )

    def read_blocks(self) -> Iterator[RecordingTable]:
        """Yield tables of a few minutes of audio each."""
        rows, size = [], 0
        for row in self._iterate_rows():
            rows.append(row)
            size += sum(audio.size * audio.channels for audio in row if isinstance(audio, Audio))
            size += sum(len(content) for content in row if isinstance(content, bytes))
            if size >= _MAX_BLOCK_SIZE or len(rows) == _MAX_BLOCK_ITEMS:
                yield self._build_table(rows)
                rows, size = [], 0
        if rows:
            yield self._build_table(rows)

    def read_all(self) -> RecordingTable:
        return self._build_table(list(self._iterate_rows()))

"""Finding and reading members, whatever their kind of container."""

import collections
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from jaxstoi.engine.audio import Audio
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.addresses import get_suffix
from jaxstoi.io.containers import arks, members, parquets, tars, zips
from jaxstoi.io.containers.members import Index, Member, MemberLocation, get_file_signature

_FORMATS = {".zip": zips, ".parquet": parquets, ".ark": arks}  # all others are tar files
_READ_ERRORS = (OSError, EOFError, ValueError, struct.error, zlib.error, zipfile.BadZipFile)
_MAX_OPEN_STREAMS = 16
_MAX_CACHED_BYTES = 2**28

_indexes_in_use: weakref.WeakValueDictionary[Any, Index] = weakref.WeakValueDictionary()

Content = bytes | Audio | AudioError


def _get_format(path: str) -> Any:
    return _FORMATS.get(get_suffix(path), tars)


def convert_read_error(error: Exception) -> AudioError:
    """Return the error of a member whose container raised `error`."""
    if isinstance(error, AudioError):
        return AudioError(error.code, error.detail)
    if isinstance(error, FileNotFoundError):
        return AudioError(ErrorCode.MISSING, "is in a shard that is missing")
    cause = " ".join((getattr(error, "strerror", None) or str(error)).split())
    return AudioError(
        ErrorCode.CORRUPT, f"is in a shard that is damaged or cannot be read ({cause})"
    )


def scan_container(path: str) -> Index:
    """Read the index of `path`. After damage it has an error, and the members that were found."""
    index = Index(path, get_file_signature(path))
    try:
        if _get_format(path) is not arks:
            _get_format(path).scan_members(index)
    except (*_READ_ERRORS, NotImplementedError) as error:
        index.error = convert_read_error(error)
    _indexes_in_use[path, index.signature] = index
    return index


def load_index(path: str) -> Index:
    """Return the index of `path` without its texts. One that is still in use is not read again."""
    index = _indexes_in_use.get((path, get_file_signature(path)))
    if index is None:
        index = scan_container(path)
        index.texts.clear()
    return index


def find_member(index: Index, name: str) -> Member | AudioError:
    """Return the member `name` of `index`, or why it cannot be read."""
    is_ark = _get_format(index.path) is arks
    location = MemberLocation((), int(name)) if is_ark else index.locations.get(name, index.error)
    if isinstance(location, MemberLocation):
        return Member(index.path, index.signature, location, name)
    return location or AudioError(ErrorCode.MISSING, "is missing from its shard")


def _read_in_order(pending: list[Member]) -> Iterator[tuple[Member, Content]]:
    """Yield each of `pending`, the sorted members of one stream, with its content.

    Damage fails the member that it is in, and all later ones.
    """
    (path, signature, *_), read_count = pending[0], 0
    try:
        for content in _get_format(path).read_members(path, [m.location for m in pending]):
            if get_file_signature(path) != signature:
                raise AudioError(*members.CHANGED)
            yield pending[read_count], content
            read_count += 1
    except _READ_ERRORS as cause:
        is_changed = get_file_signature(path) != signature
        error = AudioError(*members.CHANGED) if is_changed else convert_read_error(cause)
        yield from ((member, error) for member in pending[read_count:])


class MemberReader:
    """Reads the `expected` members in any order, with one pass over each stream if it can.

    A member that a stream passes before it is requested is cached until then.
    """

    def __init__(self, expected: Iterable[Member]) -> None:
        self._expected = collections.defaultdict[Any, set[Member]](set)
        for member in expected:
            if member.location.stream and member.location.size <= members.MAX_MEMBER_BYTES:
                self._expected[member.path, member.location.stream].add(member)
        # Each open stream, and the last member that it gave.
        self._streams: dict[Any, tuple[Iterator[tuple[Member, Content]], Member]] = {}
        self._cache: dict[Member, Content] = {}
        self._free_bytes = _MAX_CACHED_BYTES

    def _read_from_stream(self, member: Member) -> Content:
        key = member.path, member.location.stream
        expected = self._expected[key]
        stream, last_member = self._streams.pop(key, (None, member))
        if stream is None or member not in expected or member <= last_member:
            stream = _read_in_order(sorted(expected | {member}))
        for current, content in stream:
            if current == member:
                break
            if current.location.size <= self._free_bytes:
                self._cache[current] = content
                self._free_bytes -= current.location.size
                expected.discard(current)
        expected.discard(member)
        if expected:
            self._streams[key] = stream, member
        if len(self._streams) > _MAX_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]
        return content

    def read_member(self, member: Member) -> Content:
        """Return the bytes of `member`, its samples if it holds those, or why it has neither."""
        members.validate_member_size(member.location.size)
        if member in self._cache:
            self._free_bytes += member.location.size
            return self._cache.pop(member)
        if member.location.stream:
            return self._read_from_stream(member)
        ((_, content),) = _read_in_order([member])
        return content

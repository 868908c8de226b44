"""Tar files, plain or compressed with gzip, xz or bzip2.

The headers are parsed here, because `tarfile` takes a tenth as long for each as scoring its audio
does, and takes a damaged header for the end of the file.
"""

import contextlib
import importlib
import io
import itertools
import posixpath
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.containers.members import (
    MAX_TEXT_BYTES,
    Index,
    MemberLocation,
    is_text_member,
    normalize_member_name,
)

_BLOCK_SIZE = 512
_ZERO_BLOCK = bytes(_BLOCK_SIZE)
_HEADER = struct.Struct("100s24x12s12x8sc100s6s82x155s")
_PAX_RECORD = re.compile(rb"(?:^|\n)\d+ (path|linkpath|size)=([^\n]*)")
_GNU_LONG_FIELDS = {b"L": b"path", b"K": b"linkpath"}
# Each group is named after its module, which a build of Python may lack.
_MAGIC = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<lzma>\xfd7zXZ\0)|(?P<bz2>BZh[1-9]1AY&SY)")
_MAX_LINK_DEPTH = 40


class _ZeroTailError(EOFError):
    """The file has its full size, but its end was never written."""


@contextlib.contextmanager
def _open_tar(path: str) -> Iterator[IO[bytes]]:
    """Yield the file at `path`, decompressed. Damage is raised as `OSError` or `zlib.error`."""
    with io.FileIO(path) as file:
        match = _MAGIC.match(file.read(10))
        if not match:
            yield file
            return
    module = importlib.import_module(str(match.lastgroup))
    try:
        with module.open(path) as file:
            yield file
    except getattr(module, "LZMAError", ()) as error:
        raise OSError(str(error)) from error


def _read_exactly(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    if len(data := file.read(size)) < size:
        raise EOFError("it is cut short")
    return data


def _parse_integer(field: bytes) -> int:
    if field[0] & 0x80:
        return int.from_bytes(field[1:])
    digits = field.strip(b" \0") or b"0"
    return int(digits, 8) if not digits.strip(b"01234567") else -1


def _parse_text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="backslashreplace")


def _iterate_entries(file: IO[bytes]) -> Iterator[tuple[bytes, str, str, int, int]]:
    """Yield the type, name, link target, byte offset and size of each entry in the tar `file`."""
    offset, zero_count, extended = 0, 0, dict[bytes, bytes]()
    while True:
        file.seek(offset)
        if len(block := file.read(_BLOCK_SIZE)) < _BLOCK_SIZE:
            if not zero_count:
                raise EOFError("it is cut short")
            # A tar file is padded to a whole record: 10 KiB, or else a power of two.
            if zero_count > 2 * _BLOCK_SIZE + max(20 * _BLOCK_SIZE, min(offset & -offset, 2**20)):
                raise _ZeroTailError("it ends in zeros, as an unfinished download does")
            return
        offset += _BLOCK_SIZE
        zero_count = zero_count + _BLOCK_SIZE if block == _ZERO_BLOCK else 0
        if zero_count:  # another tar file may have been concatenated
            continue
        name, size_field, checksum, kind, link, magic, prefix = _HEADER.unpack_from(block)
        size = int(extended[b"size"]) if b"size" in extended else _parse_integer(size_field)
        # The low half of an Adler checksum is the sum of the bytes, plus 1.
        total = (zlib.adler32(block) & 0xFFFF) - 1 - sum(checksum) + 8 * ord(" ")
        if size < 0 or (total - _parse_integer(checksum)) % 65521:
            raise ValueError(f"it has no tar header at byte {offset - _BLOCK_SIZE:,}")
        if kind in b"xLK":
            content = _read_exactly(file, offset, min(size, MAX_TEXT_BYTES))
            field = _GNU_LONG_FIELDS.get(kind)
            extended |= {field: content} if field else _PAX_RECORD.findall(content)
        else:
            directory = prefix.rstrip(b"\0") if magic == b"ustar\0" else b""
            name = extended.get(b"path") or (directory + b"/" + name if directory else name)
            yield (
                kind,
                _parse_text(name),
                _parse_text(extended.get(b"linkpath", link)),
                offset,
                size,
            )
            extended = {}
        offset += size + -size % _BLOCK_SIZE


def _has_zero_tail(path: str) -> bool:
    with io.FileIO(path) as file:
        file.seek(max(file.seek(0, io.SEEK_END) - _BLOCK_SIZE, 0))
        return file.read() == _ZERO_BLOCK


class _Scanner:
    """Fills in `index`. A link is followed only to another member."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._symbolic_links: dict[str, str] = {}
        self._last_offset = 0  # of the last regular file
        self.is_compressed = False

    def _copy_member(self, name: str, target: str) -> None:
        index = self._index
        detail = "is a link or a sparse file, and not in its shard"
        text = index.texts.get(target)
        index.add_member(name, index.locations.get(target) or AudioError(ErrorCode.MISSING, detail))
        if text is not None and is_text_member(name, len(text)):
            index.texts[name] = text

    def read_entries(self, file: IO[bytes]) -> None:
        index, links = self._index, self._symbolic_links
        self.is_compressed = not isinstance(file, io.FileIO)
        stream = (0,) if self.is_compressed else ()
        for kind, name, link, offset, size in _iterate_entries(file):
            if kind in b"0\x007":
                name = index.add_member(name, MemberLocation(stream, offset, size))
                self._last_offset = offset
                links.pop(name, None)
                if is_text_member(name, size):
                    index.texts[name] = _read_exactly(file, offset, size)
            elif kind in b"12S":
                links.pop(name := normalize_member_name(name), None)
                # A hard link is to the member that has that name now, and not to a later one.
                self._copy_member(name, normalize_member_name(link) if kind == b"1" else "")
                if kind == b"2":
                    links[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), link))

    def resolve_symbolic_links(self) -> None:
        for name, target in self._symbolic_links.items():
            for _ in range(_MAX_LINK_DEPTH):
                target = self._symbolic_links.get(target, target)
            self._copy_member(name, target)

    def mark_members_failed(self, error: AudioError, is_last_only: bool) -> None:
        """Give `error` to all members, or only to the last one and its links."""
        min_offset = self._last_offset if is_last_only else 0
        for name, location in self._index.locations.items():
            if isinstance(location, MemberLocation) and location.offset >= min_offset:
                self._index.locations[name] = error
                if is_last_only:
                    self._index.texts.pop(name, None)


def scan_members(index: Index) -> None:
    """Fill in `index`. Before damage is raised, each member that it may affect gets an error."""
    scanner = _Scanner(index)
    try:
        with _open_tar(index.path) as file:
            try:
                scanner.read_entries(file)
            except ValueError:
                file.seek(0, io.SEEK_END)  # which verifies the checksum of a compressed file
                raise
            finally:
                scanner.resolve_symbolic_links()
    except _ZeroTailError:
        error = AudioError(ErrorCode.TRUNCATED, "may be cut: its shard ends in zeros")
        scanner.mark_members_failed(error, is_last_only=True)
        raise
    except (EOFError, OSError, zlib.error) as cause:
        if scanner.is_compressed:
            # A stream that is cut short or ends in zeros is intact up to its last valid header.
            is_cut = isinstance(cause, EOFError) or (
                isinstance(cause, zlib.error) and _has_zero_tail(index.path)
            )
            detail = f"may be corrupt: its compressed shard is damaged ({cause})"
            code = ErrorCode.TRUNCATED if is_cut else ErrorCode.CORRUPT
            scanner.mark_members_failed(AudioError(code, detail), is_last_only=is_cut)
        raise


def read_members(path: str, locations: Sequence[MemberLocation]) -> Iterator[bytes]:
    with _open_tar(path) if locations[0].stream else io.FileIO(path) as file:
        # Links share a location, and seeking back would decompress the file again.
        for location, repeats in itertools.groupby(locations):
            content = _read_exactly(file, location.offset, location.size)
            yield from (content for _ in repeats)

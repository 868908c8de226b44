"""Zip files. A member is read by its offset: `zipfile` would parse the whole directory."""

import contextlib
import io
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence

from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.containers.members import MAX_MEMBER_BYTES, Index, MemberLocation, is_text_member

_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and of the extra field
_UTF8_FLAG = 1 << 11


def _decode_name(entry: zipfile.ZipInfo) -> str:
    """Return the name of `entry`. Some writers store UTF-8 and do not set its flag."""
    if not (entry.flag_bits & _UTF8_FLAG or entry.filename.isascii()):
        with contextlib.suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _locate_entry(entry: zipfile.ZipInfo) -> MemberLocation | AudioError:
    if entry.flag_bits & 1:
        return AudioError(ErrorCode.UNSUPPORTED, "is encrypted")
    if stat.S_ISLNK(entry.external_attr >> 16):
        return AudioError(ErrorCode.MISSING, "is a link, and not in its shard")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return AudioError(ErrorCode.UNSUPPORTED, "is not compressed with Deflate: zip it again")
    details = entry.compress_type, min(entry.compress_size, 2 * MAX_MEMBER_BYTES), entry.CRC
    return MemberLocation((), entry.header_offset, entry.file_size, details)


def _read_member(file: io.FileIO, location: MemberLocation) -> bytes:
    method, compressed_size, checksum = location.details
    file.seek(location.offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
    data = file.read(compressed_size)
    if method == zipfile.ZIP_DEFLATED:  # never past the size that was stated
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, location.size + 1)
    if len(data) != location.size or zlib.crc32(data) != checksum:
        raise ValueError("a member's size or checksum is wrong")
    return data


def scan_members(index: Index) -> None:
    """Fill in `index`, sorted as a directory is."""
    with io.FileIO(index.path) as file, zipfile.ZipFile(file) as archive:
        for entry in sorted(archive.infolist(), key=lambda entry: _decode_name(entry).split("/")):
            if not entry.is_dir():
                index.add_member(_decode_name(entry), _locate_entry(entry))
        for name, location in index.locations.items():
            if isinstance(location, MemberLocation) and is_text_member(name, location.size):
                index.texts[name] = _read_member(file, location)


def read_members(path: str, locations: Sequence[MemberLocation]) -> Iterator[bytes]:
    with io.FileIO(path) as file:
        yield from (_read_member(file, location) for location in locations)

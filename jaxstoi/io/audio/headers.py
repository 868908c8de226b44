"""Parsing a file's structure: its format, the offsets of its audio, and whether that is complete.

The format alone selects the decoder. FLAC and uncompressed samples, which have random access, are
read in the calling process. Every other codec is decoded by FFmpeg.
Decoders trust a header, so they would read a truncated or concatenated file as a shorter one.
"""

import itertools
import math
import re
import struct
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from jaxstoi.errors import AudioError, ErrorCode

if TYPE_CHECKING:
    import mmap

type FileContent = bytes | mmap.mmap

TRUNCATED = ErrorCode.TRUNCATED, "is truncated: it holds less audio than its header says"
TRAILING_DATA = ErrorCode.CORRUPT, "goes on past the length in its header"
_SAMPLE_TYPES = {(1, 16): "<i2", (3, 32): "<f4"}  # by WAV's format tag and bits
# Integers, floats, A-law, mu-law, and two codecs that FFmpeg lacks or misreads: NMS and G.721.
_LIBSNDFILE_WAV_TAGS = (1, 3, 6, 7, 0x38, 0x40)
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_OGG_FIRST_PAGE, _OGG_LAST_PAGE = 2, 4  # flags in a page's header
_MAX_STRAY_BYTES = 1024  # of any value, after the audio
_MAX_PADDING_BYTES = 2**16  # of zeros, after the audio
_METADATA = re.compile(rb"ID3|TAG|APETAGEX|LYRICS|LIST|id3 |info")
_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](.{8})", re.DOTALL)
_CONTAINERS = re.compile(
    rb"....(ftyp|moov|mdat)|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|RIFF....AVI |FLV|#!AMR|MAC |wvpk"
    rb"|\x0b\x77|\xff[\xf0\xf1\xf8\xf9]|\0\0\x01\xba",
    re.DOTALL,
)
# Where some formats state their size: the field's layout and offset, and the bytes that it omits.
_SIZE_FIELDS = {
    b"FORM": (">I", 4, 8),
    b"RIFX": (">I", 4, 8),
    b"RF64": ("<Q", 20, 8),
    b"riff": ("<Q", 16, 0),
    b".snd": (">I", 8, 24),
}


class Header(NamedTuple):
    """How to decode a file."""

    decoder: Literal["pcm", "flac16", "libsndfile", "ffmpeg"]
    # Byte ranges. For "pcm", that of the samples. Otherwise each is a stream that is decoded as a
    # file by itself, and none means the whole file.
    spans: tuple[tuple[int, int], ...] = ()
    sample_rate: int = 0  # this and the rest are known for "pcm" and "flac16"
    channels: int = 0
    frames: int = 0
    dtype: str = ""


def _is_placeholder(size: int) -> bool:
    """Return whether `size`, in bytes, stands for an unknown size.

    Programs that write to a pipe declare 0, or about the largest or roundest size they can.
    """
    round_sizes = (0x7F000000, 2**31, 2**32, 10**9, 2 * 10**9, 4 * 10**9)
    return size == 0 or any(abs(size - number) <= 2**16 for number in round_sizes)


def _iterate_chunks(data: FileContent, offset: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, content offset and stated end of each RIFF chunk from `offset` on."""
    while offset + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, offset)
        yield name, offset + 8, offset + 8 + size
        offset += 8 + size
        if size % 2 and data[offset : offset + 1] == b"\0":  # not every writer pads
            offset += 1


def _is_metadata_or_padding(data: FileContent, offset: int) -> bool:
    """Return whether `data` from `offset` on is metadata, padding or a few stray bytes."""
    rest = data[offset : offset + _MAX_PADDING_BYTES + 1]
    is_padding = len(rest) <= _MAX_PADDING_BYTES and not rest.strip(b"\0")
    return len(rest) <= _MAX_STRAY_BYTES or is_padding or _METADATA.match(rest) is not None


def _skip_metadata(data: FileContent, offset: int) -> int:
    """Return where the next WAV or more audio begins from `offset` on, or else `len(data)`."""
    for index, (name, start, stop) in enumerate(_iterate_chunks(data, offset)):
        if name == b"RIFF":
            return start - 8
        if not (re.fullmatch(rb"\w[\w ]{3}", name) and stop <= len(data)):
            return len(data) if index > 0 or _is_metadata_or_padding(data, offset) else offset
    return len(data)


def _read_wav_format(data: FileContent, offset: int) -> tuple[int, int, int, int]:
    """Return the format tag, channel count, rate and bit depth in the `fmt ` chunk at `offset`."""
    tag, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", data, offset)
    if tag == 0xFFFE:  # WAVE_FORMAT_EXTENSIBLE
        (tag,) = struct.unpack_from("<H", data, offset + 24)
    return tag, channels, rate, bits


def _parse_one_wav(data: FileContent, begin: int) -> tuple[Header, int, int]:
    """Return the header of the WAV at `begin`, the end of its audio, and the next WAV's offset."""
    chunk_starts, size = {}, len(data)
    for name, start, stop in itertools.islice(_iterate_chunks(data, begin + 12), 1000):
        chunk_starts[name], stated_end = start, stop
        if name == b"data":
            break
    if not {b"fmt ", b"data"} <= chunk_starts.keys():
        return Header("libsndfile"), size, size
    tag, channels, rate, bits = _read_wav_format(data, chunk_starts[b"fmt "])
    riff_end, stop, end = begin + 8 + struct.unpack_from("<I", data, begin + 4)[0], stated_end, size
    if stop < size:
        stop += (size - stop) // 2**32 * 2**32  # a size wraps past 4 GiB
        has_pad_byte = (stop - start) % 2 and data[stop] == 0
        end = _skip_metadata(data, stop + 1 if has_pad_byte else stop)
        if end < size and data[end : end + 4] != b"RIFF":
            if stated_end > start and riff_end > stop + 1:
                detail = f"{TRAILING_DATA[1]}, with {size - end:,} bytes that are not metadata"
                raise AudioError(ErrorCode.CORRUPT, detail)
            stop = end = size  # the header was written before the audio was
    # Some writers count the header in with the audio.
    elif stop > size + 1 and not (
        _is_placeholder(stop - start) or riff_end == size >= stop - start
    ):
        raise AudioError(*TRUNCATED)
    stop = min(stop, size)
    if channels and (dtype := _SAMPLE_TYPES.get((tag, bits))):
        frames = (stop - start) // (channels * bits // 8)
        return Header("pcm", ((start, stop),), rate, channels, frames, dtype), stop, end
    if tag in _LIBSNDFILE_WAV_TAGS and stop == stated_end:  # libsndfile needs the true size
        return Header("libsndfile"), stop, end
    return Header("ffmpeg"), stop, end


def _parse_wav(data: FileContent, begin: int) -> Header:
    spans, needs_ffmpeg = [], False
    while begin < len(data):
        header, stop, end = _parse_one_wav(data, begin)
        spans.append((begin, stop))
        begin, needs_ffmpeg = end, needs_ffmpeg or header.decoder == "ffmpeg"
    if needs_ffmpeg:
        return Header("ffmpeg", tuple(spans))
    return header if len(spans) == 1 else Header("libsndfile", tuple(spans))


def _find_marker_offsets(data: FileContent, marker: bytes, start: int) -> list[int]:
    """Return where `marker` occurs from `start` on. `rfind` is three times as fast as `find`."""
    offsets = [len(data)]
    while (offset := data.rfind(marker, start, offsets[-1])) >= 0:
        offsets.append(offset)
    return offsets[:0:-1]


def _parse_flac(data: FileContent, begin: int) -> Header:
    starts = [
        n for n in _find_marker_offsets(data, b"fLaC", begin) if data[n + 5 : n + 8] == b"\0\0\x22"
    ]
    if len(starts) > 1:
        return Header("libsndfile", tuple(zip(starts, [*starts[1:], len(data)], strict=True)))
    (info,) = struct.unpack_from(">Q", data, begin + 18)
    rate, frames = info >> 44, info % 2**36
    channels, bits = (info >> 41) % 8 + 1, (info >> 36) % 32 + 1
    return Header("flac16" if bits == 16 and frames else "libsndfile", (), rate, channels, frames)


def _has_valid_ogg_crc(page: bytes) -> bool:
    """Return whether the Ogg `page` matches its checksum.

    Ogg's CRC-32 is zlib's with the bits of each byte reversed, and without the inversions.
    """
    page = page.translate(_REVERSED_BITS)
    crc = zlib.crc32(page[:22] + bytes(4) + page[26:], 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4, "big") == page[22:26]


def _parse_ogg(data: FileContent, begin: int) -> Header:
    """Return the header of the Ogg streams in `data`, from the offset `begin` (RFC 3533).

    Each page's CRC and sequence number is verified, since FFmpeg skips a bad page.
    """
    spans, stop = [], begin
    next_sequence: dict[int, int] = {}  # by serial number, for the streams that have not ended
    while (start := data.find(b"OggS\0", stop)) >= 0:
        flags, serial, sequence, segment_count = struct.unpack_from("<5xB8xII4xB", data, start)
        stop = start + 27 + segment_count + sum(data[start + 27 : start + 27 + segment_count])
        if stop > len(data):
            raise AudioError(*TRUNCATED)
        if not _has_valid_ogg_crc(data[start:stop]):
            detail = f"is corrupt: the Ogg page at byte {start:,} fails its CRC"
            raise AudioError(ErrorCode.CORRUPT, detail)
        begin = begin if next_sequence else start
        if next_sequence.pop(serial, None) != (None if flags & _OGG_FIRST_PAGE else sequence):
            detail = f"is truncated or corrupt: an Ogg page is missing before byte {start:,}"
            raise AudioError(ErrorCode.CORRUPT, detail)
        if not flags & _OGG_LAST_PAGE:
            next_sequence[serial] = sequence + 1
        elif not next_sequence:
            spans.append((begin, stop))
    if next_sequence:
        raise AudioError(*TRUNCATED)
    return Header("ffmpeg", tuple(spans))


def _skip_tags(data: FileContent, offset: int) -> int:
    """Where the ID3 tags that begin at `offset` end."""
    while (name := data[offset : offset + 3]) in (b"ID3", b"TAG"):
        size = sum(byte << 7 * n for n, byte in enumerate(data[offset + 6 : offset + 10][::-1]))
        offset += 10 + size if name == b"ID3" else 128
    return offset


def read_xing_header(data: FileContent, offset: int = 0) -> tuple[int, int] | None:
    """Return the frame count and byte count that the MP3 frame at `offset` states, if any."""
    match = _XING_HEADER.search(data[offset : offset + 64])
    return struct.unpack(">II", match[1]) if match else None


def _parse_mp3(data: FileContent, begin: int) -> Header:
    """Return the header of the MP3 streams in `data`, from the offset `begin`.

    Concatenated streams that state their sizes are split, so that each one's padding is removed.
    """
    spans: list[tuple[int, int]] = []
    while counts := read_xing_header(data, begin):
        if len(data) - begin < 0.99 * counts[1]:
            raise AudioError(*TRUNCATED)
        spans.append((begin, min(begin + max(counts[1], 64), len(data))))
        begin = _skip_tags(data, spans[-1][1])
    return Header("ffmpeg", tuple(spans) if _is_metadata_or_padding(data, begin) else ())


def _parse_container(data: FileContent) -> Header:
    """Return the header of `data`, a container for FFmpeg. Raises if it is cut or joined.

    FFmpeg would read a cut AVI file, or the first of several joined MP4 or Matroska files.
    """
    size = int.from_bytes(data[4:8], "little") if data[:4] == b"RIFF" else 0
    if size > len(data) and not _is_placeholder(size):
        raise AudioError(*TRUNCATED)
    for marker, pattern in [
        (b"ftyp", rb"\0\0\0.ftyp[\w ]{4}"),
        (b"\x1a\x45\xdf\xa3", rb"webm|matroska"),
    ]:
        later = _find_marker_offsets(data, marker, 16) if marker in data[:8] else []
        if any(re.search(pattern, data[offset - 4 : offset + 48], re.DOTALL) for offset in later):
            raise AudioError(ErrorCode.CORRUPT, f"{TRAILING_DATA[1]}: it is several files joined")
    return Header("ffmpeg")


def _is_compressed(data: FileContent) -> bool:
    """Return whether `data` is a CAF, RF64 or Wave64 file with a codec other than plain samples."""
    if (magic := data[:4]) in (b"RF64", b"riff") and (offset := data.find(b"fmt ", 0, 2**16)) > 0:
        tag, *_ = _read_wav_format(data, offset + (8 if magic == b"RF64" else 24))
        return tag not in _LIBSNDFILE_WAV_TAGS
    return magic == b"caff" and data[28:32] not in (b"lpcm", b"alaw", b"ulaw")


def _parse_other_format(data: FileContent) -> Header:
    """Return the header of `data` in another of libsndfile's formats, and check its stated size."""
    magic, stated_end = data[:4], 0
    if magic in _SIZE_FIELDS:
        layout, offset, omitted = _SIZE_FIELDS[magic]
        (size,) = struct.unpack_from(layout, data, offset)
        omitted = int.from_bytes(data[4:8], "big") if magic == b".snd" else omitted
        stated_end = 0 if _is_placeholder(size) or size >= 2**62 else size + omitted
    elif magic == b"caff" and (offset := data.find(b"data", 0, 2**20)) > 0:
        (size,) = struct.unpack_from(">q", data, offset + 4)
        stated_end = offset + 12 + size if size > 4 else 0
    elif magic == b"NIST" and b"shorten" not in data[:1024]:
        fields = dict(re.findall(rb"(\w+) -\w+ (\d+)", data[:1024]))
        names = b"sample_count", b"channel_count", b"sample_n_bytes"
        size = math.prod(int(fields.get(name, 0)) for name in names)
        stated_end = 1024 + size if size else 0
    elif magic == b"Crea" and data[26] in (1, 9):  # a VOC file, whose first block this is
        stated_end = max(30 + int.from_bytes(data[27:30], "little"), len(data))
    if stated_end > len(data) + 8:
        raise AudioError(*TRUNCATED)
    if (magic == b"RF64" and not stated_end) or _is_compressed(data):
        return Header("ffmpeg")
    if stated_end and not _is_metadata_or_padding(data, stated_end):
        raise AudioError(*TRAILING_DATA)
    return Header("libsndfile")


def read_header(data: FileContent, name: str) -> Header:
    """Parse a file's bytes or memory map, `data`. Raises `AudioError` if the file is incomplete."""
    try:
        begin = _skip_tags(data, 0)
        first = data[begin : begin + 12]
        if first.startswith(b"RIFF") and first.endswith(b"WAVE"):
            return _parse_wav(data, begin)
        if first.startswith(b"fLaC"):
            return _parse_flac(data, begin)
        if first.startswith(b"OggS"):
            return _parse_ogg(data, begin)
        if _CONTAINERS.match(first):
            return _parse_container(data)
        # An MP3 that begins within a frame is known only by its name.
        by_name = name.lower().endswith(".mp3") and first[:4] not in (*_SIZE_FIELDS, b"NIST")
        if begin or re.match(rb"\xff[\xe0-\xff]", first) or by_name:
            return _parse_mp3(data, begin)
        return _parse_other_format(data)
    except (struct.error, IndexError) as error:
        raise AudioError(ErrorCode.CORRUPT, "is truncated or corrupt in its header") from error

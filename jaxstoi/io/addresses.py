"""The text that names a recording wherever it is stored, in tables and on the command line.

a.wav                    a file
a.tar::dev/a.flac        a member of a tar or zip file
a.parquet::audio/17      row 17 of a column
a.ark:1024               a byte offset in a Kaldi archive
any of those::channel=1  one channel, counted from 0
any of those::1.5-4.25   the span between two times, in seconds
a.json::unsupported=X    audio that a manifest derives with the operation X; it gets an error row
"""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple, TypeGuard

_COMPRESSED_TAR_SUFFIXES = (".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz")
SHARD_SUFFIXES = (".tar", *_COMPRESSED_TAR_SUFFIXES, ".zip", ".parquet")
# Audio that cannot be decoded is listed too, so that it gets an error row.
AUDIO_SUFFIXES = {
    *(".wav", ".wave", ".w64", ".rf64", ".bwf", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".mp2"),
    *(".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".sph", ".nist", ".wv1", ".wv2", ".voc"),
    *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".3gp", ".ac3", ".ape", ".wv", ".webm", ".mka"),
    *(".spx", ".gsm", ".raw", ".pcm"),
}
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".avi", ".wmv", ".flv", ".mpg", ".mpeg"}
MEDIA_SUFFIXES = AUDIO_SUFFIXES | VIDEO_SUFFIXES
NO_END = 1e9  # in seconds: the stop of a span that runs to the end of its recording

_MEMBER = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, SHARD_SUFFIXES))}))::(.*)|(.*\.ark):(\d+)",
    re.DOTALL | re.IGNORECASE,
)
_SPAN = re.compile(r"(.*)::(\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)?", re.DOTALL)
_SELECTOR = re.compile(r"(.*)::(?:channel=(\d+)|unsupported=([\w+]+))", re.DOTALL)

Span = tuple[float, float]


class Address(NamedTuple):
    """The parts of an address."""

    path: str  # of the file on disk
    member: str | None = None
    channel: int | None = None
    span: Span | None = None
    unsupported_operation: str | None = None


def is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def is_shard(path: str) -> bool:
    return path.lower().endswith(SHARD_SUFFIXES)


def is_compressed_tar(path: str) -> bool:
    return path.lower().endswith(_COMPRESSED_TAR_SUFFIXES)


def is_command(address: str) -> bool:
    """Return whether `address` ends in a pipe, as a command in Kaldi's `wav.scp` does."""
    return address.endswith("|")


def is_audio_address(text: str) -> bool:
    """Return whether `text` names a member of a container, or has the suffix of audio or video."""
    address = parse_address(text.strip(' "\r\n'))
    return address.member is not None or bool(get_media_suffix(address.path))


def get_suffix(name: str) -> str:
    """Return the last dot of `name` and the text after it, in lower case."""
    return "".join(name.rpartition(".")[1:]).lower()


def get_media_suffix(name: str) -> str:
    """Return the suffix of audio or video in `name`, or "". That of `a.wav.data` is `.wav`."""
    suffix = get_suffix(name.removesuffix(".data"))
    return suffix if suffix in MEDIA_SUFFIXES else ""


def remove_extension(path: str) -> str:
    """Return the stem of `path` in NFC, as macOS and Linux encode accents differently."""
    stem, dot, extension = path.rpartition(".")
    return unicodedata.normalize("NFC", stem if dot and stem and "/" not in extension else path)


def join_path(directory: str, relative_path: str) -> str:
    """Return `relative_path` under `directory`, joined as text.

    A million `Path` objects would take ten times the time and memory.
    """
    return relative_path if directory in ("", ".") else os.path.join(directory, relative_path)


def make_absolute(address: str) -> str:
    """Return `address` from the root, with forward slashes. An empty one stays empty."""
    return address and os.path.abspath(address).replace(os.sep, "/")


def join_span(address: str, span: Span | None) -> str:
    if span is None or not address or is_command(address):
        return address
    start, stop = ("" if time >= NO_END else f"{time:.9f}".rstrip("0").rstrip(".") for time in span)
    return f"{address}::{start}-{stop}"


def join_channel(address: str, channel: int | None) -> str:
    if channel is None or not address or is_command(address):
        return address
    return f"{address}::channel={channel}"


def make_unsupported_address(manifest_path: str, operation: str) -> str:
    """Return the address of audio that the manifest derives with `operation`, such as a mix."""
    name = re.sub(r"[^\w+]", "_", operation) or "unknown"
    return f"{make_absolute(manifest_path or 'DataFrame')}::unsupported={name}"


def split_span(address: str) -> tuple[str, Span | None]:
    """Return the address of the whole recording, and the span if `address` has one."""
    if "::" in address and (match := _SPAN.fullmatch(address)):
        return match[1], (float(match[2]), float(match[3] or NO_END))
    return address, None


def parse_address(address: str) -> Address:
    if ":" not in address:
        return Address(address)
    (path, span), member, channel, operation = split_span(address), None, None, None
    if "=" in path and (match := _SELECTOR.fullmatch(path)):
        path, channel, operation = match[1], int(match[2]) if match[2] else None, match[3]
    if ":" in path and (match := _MEMBER.fullmatch(path)):
        path, member = (match[1], match[2]) if match[1] else (match[3], match[4])
    return Address(path, member, channel, span, operation)


def get_file_path(address: str) -> str:
    """Return the file on disk that holds this recording. It is a prefix of `address`."""
    return parse_address(address).path if ":" in address else address


def find_common_directory(paths: Collection[str]) -> str:
    """Return the prefix that all `paths` have, up to and including its last slash."""
    first, last = (select(paths, default="").split("/")[:-1] for select in (min, max))
    pairs = itertools.takewhile(lambda names: names[0] == names[1], zip(first, last, strict=False))
    return "".join(f"{name}/" for name, _ in pairs)

"""The index of a container's members, in one form for every kind of container."""

import dataclasses
import os
from typing import Any, NamedTuple

from jaxstoi.errors import AudioError, ErrorCode

MAX_MEMBER_BYTES = 2**29
MAX_TEXT_BYTES = 2**20  # of a member that holds a sample's columns
CHANGED = ErrorCode.CHANGED, "changed while it was being scored"

FileSignature = tuple[int, int, int]  # modification time, change time and size


class MemberLocation(NamedTuple):
    """Where a member is. Locations sort in the order in which they are best read."""

    stream: Any  # the part of the container that is only read sequentially; () for none
    offset: int  # in bytes or rows
    size: int = 0  # in bytes, as far as it is known before reading
    details: Any = None  # that its kind of container needs


class Member(NamedTuple):
    """A recording in a container, with all that a worker process needs to read it."""

    path: str  # of the container
    signature: FileSignature | None  # of the container, when it was indexed
    location: MemberLocation
    name: str


@dataclasses.dataclass
class Index:
    """The members of one container by name. An unreadable one has an error as its location."""

    path: str
    signature: FileSignature | None
    locations: dict[str, MemberLocation | AudioError] = dataclasses.field(default_factory=dict)
    texts: dict[str, bytes] = dataclasses.field(default_factory=dict)  # small members, read already
    error: AudioError | None = None  # why there may be more members than these

    def add_member(self, name: str, location: MemberLocation | AudioError) -> str:
        """Add the member `name`, replacing any earlier one, and return its normalized name."""
        name = normalize_member_name(name)
        self.locations[name] = location
        self.texts.pop(name, None)
        return name


def normalize_member_name(name: str) -> str:
    """Return `name` as a relative path that is safe in a manifest's cell."""
    return name.replace("\\", "/").strip().removeprefix("./").lstrip("/")


def is_text_member(name: str, size: int) -> bool:
    return size <= MAX_TEXT_BYTES and name.lower().endswith((".json", ".txt", ".cls"))


def validate_member_size(size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise AudioError(
            ErrorCode.UNSUPPORTED,
            f"has {size / 2**20:,.0f} MiB, and the limit in a shard is "
            f"{MAX_MEMBER_BYTES // 2**20} MiB: score it as a file of its own",
        )


def get_file_signature(path: str) -> FileSignature | None:
    """Return values that change when the file at `path` does, or None if it is missing."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size

"""A private, checksummed and bounded cache of bytes on disk. This module imports no JAX.

Entries hold machine code, so whoever can write to the directory can run code as the user.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

MAX_CACHE_BYTES = 2**28
_SUFFIX = "-cache"
_CHECKSUM_BYTES = 32


def is_private(directory: Path) -> bool:
    """Return whether no other user can write to `directory`, or replace it."""
    if not hasattr(os, "getuid"):  # on Windows it is in the user's profile
        return True
    status, *parents = (path.stat() for path in (directory, *directory.parents))
    return (status.st_uid, status.st_mode & 0o077) == (os.getuid(), 0) and all(
        parent.st_uid in (0, os.getuid())
        and (not parent.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or parent.st_mode & stat.S_ISVTX)
        for parent in parents
    )


def find_cache_directory() -> Path | None:
    """Return the cache directory, which is created if needed, or None if it is not private."""
    directory = platformdirs.user_cache_path("jaxstoi", appauthor=False)
    if directory.is_absolute():
        with contextlib.suppress(OSError):
            directory = directory.resolve()
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            return directory if is_private(directory) else None
    return None


def _compute_checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def read_entry(directory: Path, key: str) -> bytes | None:
    """Return the content that was written under `key`, or None if it is missing or corrupt."""
    path = directory / f"{key}{_SUFFIX}"
    try:
        data = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the modification time orders evictions
    checksum, content = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return content if checksum == _compute_checksum(path, content) else None


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries that exceed `MAX_CACHE_BYTES`."""
    statuses, total_bytes = {}, 0
    for path in directory.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process has evicted it
            statuses[path] = path.stat()
    for path, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime_ns):
        total_bytes += status.st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


def write_entry(directory: Path, key: str, content: bytes) -> None:
    """Store `content` under `key` atomically, or do nothing if `directory` cannot be written."""
    path = directory / f"{key}{_SUFFIX}"
    # With the suffix, the temporary file of a killed process is evicted like an entry.
    with (
        contextlib.suppress(OSError),
        tempfile.NamedTemporaryFile(dir=directory, suffix=_SUFFIX, delete_on_close=False) as file,
    ):
        file.write(_compute_checksum(path, content) + content)
        file.close()
        Path(file.name).replace(path)
        _evict_entries(directory)

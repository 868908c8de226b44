"""Atomic writes, a lock on each output, and errors that name a full disk."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskFullError(OSError):
    """A write failed for lack of space. `strerror` names the directory."""


@contextlib.contextmanager
def annotate_disk_full_error(directory: Path | str, remark: str = "") -> Iterator[None]:
    """Re-raise a disk-full `OSError` with `directory` and `remark` in its message."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS or isinstance(error, DiskFullError):
            raise
        message = f"no space in {Path(directory).absolute()}{remark} ({os.strerror(error.errno)})"
        raise DiskFullError(error.errno, message) from error


def annotate_temporary_disk_full_error() -> contextlib.AbstractContextManager[None]:
    return annotate_disk_full_error(
        tempfile.gettempdir(), " for a long recording; TMPDIR names another directory"
    )


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block ends without error.

    If `path` is a link, its target is replaced. A file that is replaced passes on its mode.
    """
    path = path.resolve()
    with (
        annotate_disk_full_error(path.parent),
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".jaxstoi-") as directory,
    ):
        temporary_file = Path(directory, path.name)
        yield temporary_file
        with temporary_file.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_file)
        temporary_file.replace(path)


@contextlib.contextmanager
def lock_output(output: Path) -> Iterator[None]:
    """Hold a file lock on `output` until the block or the process ends, or raise if it is held."""
    import filelock

    target = output.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_path := target.with_name(f".{target.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise FileExistsError(f"another run is writing {output}: wait, or name another") from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock_path.unlink()
        lock.release()

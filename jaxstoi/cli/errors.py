"""Errors as one line of plain text and an exit status."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import typer

from jaxstoi.errors import use_command_line_wording
from jaxstoi.io.atomic import DISK_FULL_ERRNOS, lock_output
from jaxstoi.io.cells import escape_unprintable

EXIT_FAILURE, EXIT_USAGE_ERROR = 1, 2


def validate_output_path(output: Path, overwrite: bool) -> None:
    """Create the directory of `output`. Raises if `output` exists, unless it is to be replaced.

    Only a file is replaced, and only with `overwrite`.
    """
    if output.is_dir() or (output.exists() and not overwrite):
        raise FileExistsError(f"{output} exists: name another, or replace it with --overwrite")
    output.parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def exit_on_user_error(disk_full_advice: str = "", output: Path | None = None) -> Iterator[None]:
    """Exit with a one-line message on an error that the user can correct.

    `disk_full_advice` is appended if a disk is full. Any `output` is locked within the block, so
    that a second run on it is refused.
    """
    try:
        with (
            use_command_line_wording(),
            lock_output(output) if output else contextlib.nullcontext(),
        ):
            yield
    except BrokenPipeError:  # as with `| head`: Typer ends quietly
        raise
    except (ValueError, OSError, ModuleNotFoundError) as error:
        is_disk_full = getattr(error, "errno", None) in DISK_FULL_ERRNOS
        text = f"{getattr(error, 'strerror', error)}{disk_full_advice}" if is_disk_full else error
        typer.echo(f"Error: {escape_unprintable(text)}", err=True)
        raise typer.Exit(EXIT_FAILURE if is_disk_full else EXIT_USAGE_ERROR) from error

"""A progress bar on standard error."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def show_progress(label: str, total: int | None, is_enabled: bool) -> Iterator[Callable[..., None]]:
    """Yield a function that advances a bar of `total` steps by a count, which is 1 by default.

    The bar is shown only if `is_enabled`, and standard error is a terminal or a notebook.
    """
    if not is_enabled:
        yield lambda count=1: None
        return
    from rich import console, progress

    stderr = console.Console(stderr=True)
    if not (stderr.is_terminal or stderr.is_jupyter):
        yield lambda count=1: None
        return
    with progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.MofNCompleteColumn(),
        console=stderr,
        transient=True,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count=1: bar.advance(task, count)

"""The journal that a run appends its rows to, so that a killed run can be finished.

It is JSON Lines: a header with the settings, then `[recording index, rows, stamp]` as each
recording finishes, and last the checksum of the table. Each start of the run adds a header, and
each host writes a file of its own. `migrations` converts the entries of earlier versions.
"""

import bisect
import contextlib
import glob
import hashlib
import itertools
import json
import math
import operator
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxstoi.corpus.migrations import JOURNAL_VERSION, VERSION_KEY, upgrade_journal_header
from jaxstoi.corpus.rows import Rows
from jaxstoi.io.atomic import annotate_disk_full_error
from jaxstoi.io.checksums import validate_same_settings

_SYNC_SECONDS = 5.0  # a kill loses no finished row, and a power cut loses this much work
_BATCH_ENTRIES = 10_000

Entry = list[Any]


def _read_json_lines(file: Path, offset: int = 0) -> Iterator[Any]:
    """Yield the complete lines of `file`. One that a kill or a full disk cut short is not JSON."""
    with file.open("rb") as lines:
        lines.seek(offset)
        for line in lines:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def _format_entries(rows: Rows) -> str:
    """Return a JSON line for each recording in `rows`. All numbers are formatted in one call."""
    values = json.dumps(rows.values.tolist(), separators=(",", ":"))[2:-2].split("],[")
    errors = {row: json.dumps(error) for row, error in rows.errors.items()}
    texts = (f"[{text},{errors.get(row, '""')}]" for row, text in enumerate(values))
    keyed = zip(rows.recording_indices.tolist(), rows.stamps.tolist(), texts, strict=True)
    return "".join(
        f"[{index},[{','.join([text for *_, text in group])}],{stamp}]\n"
        for (index, stamp), group in itertools.groupby(keyed, operator.itemgetter(0, 1))
    )


def parse_entries(entries: Iterator[Entry], is_finished: np.ndarray) -> Iterator[Rows]:
    """Yield the rows in the first of the `entries` of each recording that is not finished."""
    for batch in itertools.batched(entries, _BATCH_ENTRIES):
        first = {entry[0]: entry[1] for entry in reversed(batch) if not is_finished[entry[0]]}
        if rows := [row for recording_rows in first.values() for row in recording_rows]:
            indices = np.repeat(list(first), list(map(len, first.values())))
            errors = {index: tuple(row[-1]) for index, row in enumerate(rows) if row[-1]}
            yield Rows(indices, np.array([row[:-1] for row in rows], float), errors)


class Journal:
    """The journal beside the file `output`."""

    def __init__(self, output: Path) -> None:
        self.output, self.path = output, output.with_name(f"{output.name}.journal")
        self._read_offsets: dict[Path, int] = {}

    def _list_files(self) -> list[Path]:
        others = self.path.parent.glob(f"{glob.escape(self.path.name)}.*")
        files = [self.path, *(file for file in others if file.suffix[1:].isdigit())]
        return [file for file in files if file.exists()]

    def _hash_output(self) -> dict[str, str]:
        with self.output.open("rb") as file:
            return {"table": hashlib.file_digest(file, "sha256").hexdigest()}

    def read_settings(self) -> dict[str, Any]:
        """Return the settings that the run began with, or none if it has not begun."""
        first_lines = (next(_read_json_lines(file), None) for file in self._list_files())
        return next((line for line in first_lines if isinstance(line, dict)), {})

    def has_unsaved_rows(self) -> bool:
        """Return whether an earlier run, with any settings, scored rows that reached no table."""
        is_unsaved = False
        for line in itertools.chain.from_iterable(map(_read_json_lines, self._list_files()[::-1])):
            is_unsaved = isinstance(line, list) or (is_unsaved and "table" not in line)
        return is_unsaved

    def has_written_output(self) -> bool:
        """Return whether `output` is a table that this journal's run wrote."""
        if not (self.output.exists() and self.path.exists()):
            return False
        with self.path.open(encoding="ascii", errors="replace") as lines:
            return json.dumps(self._hash_output()) in map(str.strip, lines)

    def read_entries(self, settings: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Entry]]:
        """Yield all hosts' entries with their headers. Raises if a header has other `settings`.

        Recording indices are remapped if a shard has been repaired, and so `shard_edges` differ.
        """
        edges = [0, *settings.get("shard_edges", ()), math.inf]
        compared = {name: value for name, value in settings.items() if name != "shard_edges"}
        for file in self._list_files():
            self._read_offsets[file] = file.stat().st_size
            header, saved_edges = None, edges
            for line in _read_json_lines(file):
                if isinstance(line, list) and header:
                    part = bisect.bisect_right(saved_edges, line[0]) - 1
                    line[0] += edges[part] - saved_edges[part]
                    if line[0] < edges[part + 1]:
                        yield header, line
                elif isinstance(line, dict) and "table" not in line:
                    header = upgrade_journal_header(line, settings, file, _read_json_lines(file))
                    validate_same_settings(file, header, compared)
                    saved_edges = [0, *header.get("shard_edges", edges[1:-1]), math.inf]

    def read_new_entries(self) -> Iterator[Entry]:
        """Yield the entries that all hosts have written since `read_entries`."""
        for file in self._list_files():
            lines = _read_json_lines(file, self._read_offsets.get(file, 0))
            yield from (line for line in lines if isinstance(line, list))

    def mark_saved(self) -> None:
        """Record that the rows are in `output`, if there is a journal."""
        if self.path.exists():
            with annotate_disk_full_error(self.path.parent), self.path.open("a") as file:
                file.write(json.dumps(self._hash_output()) + "\n")

    def remove_files(self) -> None:
        for file in self._list_files():
            file.unlink(missing_ok=True)

    @contextlib.contextmanager
    def open_writer(self, host: int, settings: dict[str, Any]) -> Iterator[Callable[[Rows], None]]:
        """Open the journal of `host`, add a header with `settings`, and yield a row writer.

        The writer passes each line straight to the operating system.
        """
        path = self.path.with_name(f"{self.path.name}.{host}") if host else self.path
        previous = {"last_written": path.stat().st_mtime_ns} if path.exists() else {}
        header = json.dumps({VERSION_KEY: JOURNAL_VERSION, **settings, **previous})
        with annotate_disk_full_error(path.parent), path.open("a", buffering=1) as file:
            if self.output.exists():  # a private table has a private journal
                path.chmod(self.output.stat().st_mode & 0o777 | 0o600)
            file.write(f"\n{header}\n" if file.tell() else f"{header}\n")  # after any cut line
            last_sync = time.monotonic()

            def write_rows(rows: Rows) -> None:
                nonlocal last_sync
                file.write(_format_entries(rows))
                if time.monotonic() > last_sync + _SYNC_SECONDS:
                    os.fsync(file.fileno())
                    last_sync = time.monotonic()

            yield write_rows
            os.fsync(file.fileno())

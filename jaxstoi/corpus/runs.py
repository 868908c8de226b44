"""A run of scoring: its hosts, its journal, and the table that it writes."""

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from jaxstoi.corpus import migrations
from jaxstoi.corpus.distributed import Hosts, initialize_distributed, wait_for_all
from jaxstoi.corpus.iterables import Stream, compute_stamps
from jaxstoi.corpus.journal import Entry, Journal, parse_entries
from jaxstoi.corpus.pipeline import run_pipeline
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.results import Results, write_results
from jaxstoi.corpus.rows import Rows
from jaxstoi.corpus.scheduling import select_host_share
from jaxstoi.corpus.settings import Settings
from jaxstoi.engine.threads import thread_map
from jaxstoi.errors import format_option
from jaxstoi.io.atomic import lock_output
from jaxstoi.io.cells import format_count
from jaxstoi.io.export import validate_table_path
from jaxstoi.io.progress import show_progress

_CONCURRENT_BLOCKS = 2  # of a stream, so that the cores stay busy between blocks


def _restore_rows(results: Results, entries: Iterator[Entry]) -> None:
    for rows in parse_entries(entries, results.is_finished):
        results.add_rows(rows)


class Run(contextlib.ExitStack):
    """A context in which to score and then write. It takes the arguments of `score`.

    The hosts join on entry, before anything slow is done, and before anything starts JAX.
    """

    def __init__(
        self,
        output: str | os.PathLike[str] | None,
        resume: bool,
        overwrite: bool,
        hosts: Hosts | None,
        progress: bool,
    ) -> None:
        super().__init__()
        if output is None and (resume or hosts):
            option = format_option("output")
            raise ValueError(
                f"resuming and distributed runs need an output file or directory: {option}"
            )
        if output is not None:
            validate_table_path(Path(output))
        self._journal = None if output is None else Journal(Path(output))
        self._resume, self._overwrite, self._hosts, self._progress = (
            resume,
            overwrite,
            hosts,
            progress,
        )

    def __enter__(self) -> Self:
        self.host, self._host_count = self.enter_context(initialize_distributed(self._hosts))
        self._progress = self._progress and not self.host
        # The settings that a resumed run began with.
        self.saved_settings = (
            self._journal.read_settings() if self._journal and self._resume else {}
        )
        return self

    def claim_output(self) -> None:
        """Lock the output and remove an old journal. Raises if a table or scores would be lost."""
        if not (journal := self._journal):
            return
        if not self.host:
            self.enter_context(lock_output(journal.output))
        resume, overwrite = format_option("resume=True"), format_option("overwrite=True")
        self._overwrite |= self._resume and journal.has_written_output()
        if journal.output.exists() and not self._overwrite:
            options = f"{resume} {overwrite}" if self._resume else overwrite
            raise FileExistsError(
                f"{journal.output} exists: name another output, or replace it with {options}"
            )
        if not (self._resume or self._overwrite) and journal.has_unsaved_rows():
            raise FileExistsError(
                f"{journal.path} holds scores that are in no table yet: finish that run with "
                f"{resume}, or start again with {overwrite}"
            )
        wait_for_all("checked")
        if not (self._resume or self.host):
            journal.remove_files()
        wait_for_all("cleared")

    def _read_reusable_entries(
        self, header: dict[str, Any], settings: Settings, table: RecordingTable | None = None
    ) -> Iterator[Entry]:
        """Yield the journal's entries that did not fail, if their files in `table` are unchanged.

        Raises if the journal's settings differ from `header`.
        """
        if not (self._journal and self._resume):
            return
        outdated_count, is_upgraded = 0, False
        for saved_header, saved_entry in self._journal.read_entries(header):
            is_upgraded |= saved_header[migrations.VERSION_KEY] == migrations.JOURNAL_VERSION
            if any(row[-1] for row in saved_entry[1]):
                continue
            recording = (
                table.get_recording(saved_entry[0]) if table and not table.in_memory else None
            )
            entry = migrations.upgrade_journal_entry(saved_entry, saved_header, settings, recording)
            if entry is None:
                outdated_count += 1
            if entry and (recording is None or entry[2] == recording.compute_stamp()):
                yield entry
        if outdated_count and not (is_upgraded or self.host):
            logging.getLogger("jaxstoi").warning(
                "%s is from a release with other rules or weights: scoring %s again.",
                self._journal.path,
                format_count(outdated_count, "recording"),
            )

    @contextlib.contextmanager
    def _open_row_writer(
        self, results: Results, header: dict[str, Any]
    ) -> Iterator[Callable[[Rows], None]]:
        """Yield a function that journals rows. At exit, `results` gets other hosts' rows."""
        if (journal := self._journal) is None:
            yield lambda rows: None
            return
        wait_for_all("restored")
        with journal.open_writer(self.host, header) as write_rows:
            yield write_rows
        wait_for_all("scored")
        if self._host_count > 1:
            _restore_rows(results, journal.read_new_entries())
        if not results.is_finished.all():
            raise OSError(
                f"other hosts' rows are missing: all must see the same {journal.path.parent}"
            )

    def score_table(
        self, table: RecordingTable, settings: Settings, labels: Sequence[str] = ()
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the result table, and each row's index in `table`.

        `labels` are for `RecordingTable.describe_inputs`.
        """
        output = self._journal and self._journal.output.resolve()
        if output and any(Path(path).resolve() == output for path in table.indexes):
            raise FileExistsError(f"{output} holds the audio to score: name another output")
        self.claim_output()
        results = Results(len(table), settings)
        header = settings.to_dict() | table.describe_inputs(labels) if self._journal else {}
        _restore_rows(results, self._read_reusable_entries(header, settings, table))
        pending = np.flatnonzero(~results.is_finished)
        pending = select_host_share(table, pending, self.host, self._host_count)
        with (
            self._open_row_writer(results, header) as write_rows,
            show_progress("Scoring", len(pending), self._progress) as advance,
        ):

            def on_rows(rows: Rows, *_: object) -> None:
                write_rows(rows)
                results.add_rows(rows)
                advance(len(np.unique(rows.recording_indices)) if self._progress else 0)

            run_pipeline(table, pending, settings, on_rows, len(table) == 1)
        return results.build_table(table), results.get_recording_indices()

    def score_stream(
        self, stream: Stream, resolve: Callable[[RecordingTable], Settings]
    ) -> pd.DataFrame:
        """Return the result table of `stream`. `resolve` gives the settings for one of its blocks.

        Every host reads all of the stream, and scores the blocks in turn. A resumed run reads it
        again too, and skips the items that are unchanged.
        """
        blocks, lock, metadata = stream.read_blocks(), threading.Lock(), list[pd.DataFrame]()
        settings = resolve(first := next(blocks))
        blocks, results = itertools.chain(iter([first]), blocks), Results(0, settings)
        del first
        self.claim_output()
        header = {"recordings": None, **settings.to_dict(), "inputs": "an iterable"}
        saved = {entry[0]: entry for entry in self._read_reusable_entries(header, settings)}

        def list_tasks() -> Iterator[tuple[RecordingTable, int, np.ndarray, np.ndarray]]:
            for block_index, block in enumerate(blocks):
                start, stamps = len(results.is_finished), np.zeros(len(block), int)
                if self._journal:
                    stamps = compute_stamps(block, has_metadata=bool(stream.audio_keys))
                entries = (saved.pop(start + index, None) for index in range(len(block)))
                with lock:
                    results.reserve_capacity(len(block))
                    _restore_rows(
                        results, (e for e in entries if e and e[2] == stamps[e[0] - start])
                    )
                    pending = np.flatnonzero(~results.is_finished[start:])
                metadata.append(block.metadata)
                advance(len(block))
                if block_index % self._host_count == self.host:
                    yield block, start, pending, stamps

        def score_block(task: tuple[RecordingTable, int, np.ndarray, np.ndarray]) -> None:
            block, start, pending, stamps = task

            def on_rows(rows: Rows, *_: object) -> None:
                indices = rows.recording_indices
                rows = rows._replace(recording_indices=indices + start, stamps=stamps[indices])
                with lock:
                    write_rows(rows)
                    results.add_rows(rows)

            run_pipeline(block, pending, resolve(block), on_rows)

        with (
            self._open_row_writer(results, header) as write_rows,
            show_progress("Scoring", None, self._progress) as advance,
        ):
            list(thread_map(score_block, list_tasks(), _CONCURRENT_BLOCKS))
        frame = pd.concat(metadata, ignore_index=True)
        return results.build_table(
            RecordingTable([""] * len(frame), metadata=frame, in_memory=True)
        )

    def write_table(self, frame: pd.DataFrame, is_relative: np.ndarray | None = None) -> None:
        """Write `frame` with `write_results`, if there is an output and this is the first host."""
        if self._journal and not self.host:
            if self._journal.output.exists() and not self._overwrite:
                options = f"{format_option('resume=True')} {format_option('overwrite=True')}"
                raise FileExistsError(f"{self._journal.output} has appeared: {options} replaces it")
            write_results(frame, self._journal.output, is_relative)
            self._journal.mark_saved()

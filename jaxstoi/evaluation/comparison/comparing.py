"""`compare`: `score` on one table of all systems, and then statistics on its result."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from jaxstoi.corpus.distributed import Hosts
from jaxstoi.corpus.loading import parse_sources
from jaxstoi.corpus.migrations import has_unknown_coverage
from jaxstoi.corpus.pairing import open_references
from jaxstoi.corpus.preprocessing.plans import Align
from jaxstoi.corpus.preprocessing.workers import prestart_workers
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.corpus.runs import Run
from jaxstoi.corpus.settings import (
    AudiogramArgument,
    MetricsArgument,
    ModelArgument,
    list_implied_metrics,
    parse_metrics,
    resolve_settings,
)
from jaxstoi.corpus.utterances import join_systems
from jaxstoi.engine.measure import Measure
from jaxstoi.errors import format_option
from jaxstoi.evaluation.comparison import summary
from jaxstoi.evaluation.comparison.conditions import (
    add_conditions,
    find_clusters,
    read_condition,
    validate_columns,
)
from jaxstoi.evaluation.comparison.notes import describe_scores, describe_unit
from jaxstoi.evaluation.comparison.report import REPORT_FILES, SCORES_FILE, Comparison
from jaxstoi.evaluation.comparison.scores import score_systems
from jaxstoi.evaluation.comparison.systems import (
    SystemsArgument,
    has_stored_scores,
    list_stored_metrics,
    parse_stored_scores,
    read_systems,
)
from jaxstoi.io.addresses import is_path
from jaxstoi.io.cells import parse_names, shorten_text
from jaxstoi.io.columns import ColumnSelection
from jaxstoi.metrics import registry


def compare(
    systems: SystemsArgument,
    *,
    reference: str | os.PathLike[str] | None = None,
    baseline: str | None = None,
    metrics: MetricsArgument | None = None,
    by: str | Iterable[str] | None = None,
    talker: str | None = None,
    conditions: str | os.PathLike[str] | pd.DataFrame | None = None,
    columns: Mapping[str, str] | None = None,
    pair_by: str | None = None,
    sources: str | Iterable[str] | None = None,
    model: ModelArgument = None,
    audiogram: AudiogramArgument = None,
    full_scale_db_spl: float = registry.FULL_SCALE_DB_SPL,
    channel: int | None = None,
    align: Align | None = None,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    hosts: Hosts | None = None,
    progress: bool = False,
) -> Comparison:
    """Score several systems on the same utterances, and test each against a baseline.

    A missing, broken or silent output counts as silence, and so does the part of its reference that
    an output lacks. A bad reference or a limit leaves an utterance out of a metric for all systems.

    Args:
        systems: A dictionary from each system's name to its directory, manifest, shards or result
            table; or a list of those; or one table with a `system` column. A table is a path
            or a DataFrame. A result table that has all the metrics is not scored again.
        reference: The directory or shards of clean files, for systems that name none themselves.
        baseline: The system that gains are measured from. By default the first.
        metrics: Their names, or measures from `Measure.from_function`. By default those that the
            result tables have; otherwise STOI, ESTOI and SI-SDR if there are references.
        by: Columns to split the summary by. `folder` is an utterance's subdirectory.
        talker: The column whose groups are the unit of the tests. By default `talker` or `speaker`
            if it has five or more values. Otherwise, or with "none", the unit is the recording.
        conditions: A table that adds columns, with a row for each `utterance`.
        pair_by: As in `score`, and so are `columns`, `sources`, `model`, `audiogram`,
            `channel`, `align` and the rest.
        output: A directory for the scores, the summary, the tables and the figure.

    Returns:
        A `Comparison`, with every row's `scores` and their `summary`.

    Raises:
        ValueError: If there are fewer than two systems, they have no utterance in common, or
            `baseline`, a column or a metric is unknown.
        TypeError: If a system or `reference` is an array.
        FileExistsError: If `output` has a comparison's files, without `overwrite` or `resume`.

    Example:
        >>> import pandas as pd
        >>> noisy = pd.DataFrame({"utterance": ["a", "b", "c"], "stoi": [0.6, 0.7, 0.8]})
        >>> enhanced = noisy.assign(stoi=[0.72, 0.8, 0.88])
        >>> summary = compare({"noisy": noisy, "enhanced": enhanced}).summary
        >>> summary[["system", "mean", "gain"]].round(2).values.tolist()
        [['noisy', 0.7, nan], ['enhanced', 0.8, 0.1]]
    """
    directory, by = None if output is None else Path(output), parse_names(by or ())
    if directory and directory.exists() and not directory.is_dir():
        raise ValueError(f"the output of a comparison is a directory, and {directory} is a file")
    if not (reference is None or is_path(reference)):
        raise TypeError(
            "reference must be the path of a directory, of shards, or of one file; got "
            + type(reference).__name__
        )
    with Run(directory and directory / SCORES_FILE, resume, overwrite, hosts, progress) as run:
        if not (overwrite or run.saved_settings):
            _reject_existing_files(directory)
        source_names, selection = parse_sources(sources), ColumnSelection.parse(columns)
        references, selection = open_references(reference, pair_by, selection, source_names)
        tables = read_systems(systems, references, selection, source_names)
        if (baseline := next(iter(tables)) if baseline is None else str(baseline)) not in tables:
            raise ValueError(
                f"there is no system {baseline!r}; choose from {shorten_text(', '.join(tables))}"
            )
        metrics = metrics or run.saved_settings.get("metrics")
        measures = parse_metrics(metrics or _select_default_metrics(tables, model, audiogram))
        stored = [name for name in tables if has_stored_scores(name, tables[name], measures)]
        tables |= {name: parse_stored_scores(name, tables[name], list(measures)) for name in stored}
        if len(stored) == len(tables) and not overwrite:  # there is nothing to resume
            _reject_existing_files(directory)
        prestart_workers(sum(len(tables[name]) for name in tables if name not in stored))
        table, extra_notes = join_systems(tables, references, by)
        if conditions is not None:
            metadata = add_conditions(table.metadata, conditions, list(measures))
            table = table.replace(metadata=metadata)
        validate_columns(table.metadata, by, talker)
        resolve = functools.partial(
            resolve_settings,
            saved_settings=run.saved_settings,
            metrics=[custom or name for name, custom in measures.items()],
            model=model,
            audiogram=audiogram,
            full_scale_db_spl=full_scale_db_spl,
            channel=channel,
            align=align,
        )
        scores = score_systems(run, table, tables, stored, measures, resolve)
        run.write_table(scores)  # first, so that a mistake in the rest does not lose them
        for name in stored:
            if any(tables[name].degraded) and not tables[name].is_result.all():
                extra_notes.append(
                    f"For {name}, the scores are its table's columns, and not computed."
                )
            if has_unknown_coverage(tables[name].metadata):
                extra_notes.append(
                    f"For {name}, coverage is estimated: score its audio again for exact figures."
                )
        if len(stored) < len(tables):
            extra_notes.append(registry.format_hearing_note(measures, full_scale_db_spl, audiogram))
        comparison = _build_comparison(scores, tables, measures, baseline, by, talker, extra_notes)
        if directory and not run.host:
            comparison.write(directory)
    return comparison


def _reject_existing_files(directory: Path | None) -> None:
    for path in (directory / name for name in (SCORES_FILE, *REPORT_FILES) if directory):
        if path.exists():
            option = format_option("overwrite=True")
            raise FileExistsError(
                f"{path} exists: name another output, or replace it with {option}"
            )


def _select_default_metrics(
    tables: Mapping[str, RecordingTable], model: ModelArgument, audiogram: AudiogramArgument
) -> list[str]:
    """Return those that all result tables have, or else the usual ones and those for a `model`."""
    stored = list(filter(None, map(list_stored_metrics, tables.values())))
    if not stored:
        is_paired = any(table.has_references for table in tables.values())
        names = registry.COMPARISON_DEFAULTS if is_paired else registry.NON_INTRUSIVE_DEFAULTS
        return [*names, *list_implied_metrics(model, audiogram)]
    if not (common := [name for name in stored[0] if all(name in names for names in stored)]):
        raise ValueError(
            f"the result tables have no metric in common: give {format_option('metrics')}"
        )
    return [name for name in common if name in registry.METRICS] or common


def _build_comparison(
    scores: pd.DataFrame,
    systems: Mapping[str, RecordingTable],
    metrics: Mapping[str, Measure | None],
    baseline: str,
    by: Sequence[str],
    talker: str | None,
    extra_notes: list[str],
) -> Comparison:
    matrices = {name: summary.build_matrix(scores, name, metrics[name]) for name in metrics}
    utterances = pd.concat([matrix.values for matrix in matrices.values()]).index.unique()
    labels = pd.DataFrame({n: read_condition(scores, n, utterances) for n in by}, utterances)
    clusters = find_clusters(scores, utterances, talker)
    unit, notes = describe_unit(clusters), list(describe_scores(scores, systems, matrices))
    stored = {name for table in systems.values() for name in list_stored_metrics(table)}
    if unused := ", ".join(sorted(stored - {*metrics, *registry.METRICS})):
        extra_notes.append(
            f"The tables also have {unused}, which {format_option('metrics')} can name."
        )
    sentences = map("".join, notes if unit.details == "." else [*notes, unit])
    return Comparison(
        scores,
        summary.summarize_scores(matrices, baseline, labels, clusters),
        summary.find_worst_utterances(matrices, baseline, scores),
        baseline,
        [*sentences, *filter(None, extra_notes)],
        {name: matrix.sign for name, matrix in matrices.items()},
        [note.statement for note in (unit, *notes)],
    )

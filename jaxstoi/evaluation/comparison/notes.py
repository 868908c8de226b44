"""The sentences that say what a comparison's figures rest on."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxstoi.corpus import schema
from jaxstoi.corpus.preprocessing.plans import is_incomplete
from jaxstoi.corpus.recordings import RecordingTable
from jaxstoi.errors import format_option
from jaxstoi.evaluation.comparison.conditions import Clusters
from jaxstoi.evaluation.comparison.summary import ScoreMatrix
from jaxstoi.evaluation.comparison.typesetting import get_heading
from jaxstoi.io.cells import format_count
from jaxstoi.io.columns import ID_COLUMN

_MAX_EXAMPLES = 3


class Note(NamedTuple):
    statement: str  # which also goes into the caption of a paper's table
    details: str = "."  # examples or advice, which end the sentence everywhere else


def _format_examples(causes: pd.Series) -> str:
    examples = [f"{name} ({cause})" for name, cause in causes.iloc[:_MAX_EXAMPLES].items()]
    if len(causes) > _MAX_EXAMPLES:
        examples.append(f"and {len(causes) - _MAX_EXAMPLES:,} more")
    return f": {'; '.join(examples)}."


def _describe_system(rows: pd.DataFrame, table: RecordingTable, failed: pd.Index) -> Iterator[Note]:
    """Yield notes that complete "For the system, ...". `failed` are its utterances at the floor."""
    if rule := table.inputs[0].pairing_rule:
        yield Note(f"the files were paired by {rule}")
    columns = rows.reindex(columns=[*schema.AUDIO_COLUMNS, "degraded", "error"])
    paired = columns[rows[ID_COLUMN].notna()].set_axis(pd.Index(rows[ID_COLUMN].dropna()))
    if len(failed):
        causes = (
            paired["error"]
            .groupby(level=0)
            .first()
            .reindex(failed)
            .astype(object)
            .fillna("it has no score")
        )
        count = format_count(len(failed), "utterance")
        yield Note(f"silence stands in for scores of {count}", _format_examples(causes))
    if len(unpaired := columns[rows[ID_COLUMN].isna()].set_index("degraded")["error"]):
        yield Note(
            f"{format_count(len(unpaired), 'output')} had no reference", _format_examples(unpaired)
        )
    scored = paired[~paired.index.isin(failed)]
    if len(coverage := scored["coverage"][is_incomplete(scored["coverage"], scored["seconds"])]):
        count, shares = format_count(len(coverage), "output"), coverage.map("{:.0%} covered".format)
        yield Note(f"silence stands in for the missing part of {count}", _format_examples(shares))
    if len(lags := paired["lag_ms"][paired["lag_ms"].abs() > 0]):
        count = format_count(len(lags), "output")
        yield Note(f"{count} had to be shifted, typically by {lags.median():g} ms")
    if varying_count := paired["drift_ppm"].count():
        yield Note(
            f"drift or steps in the lag of {format_count(varying_count, 'output')} were undone"
        )
    if suspect_count := paired["suspected_lag_ms"].count():
        advice = f". To shift such outputs, leave out {format_option("align='never'")}."
        yield Note(f"{format_count(suspect_count, 'output')} may be misaligned", advice)
    if schema.has_sources(rows) and len(orders := rows["order"].dropna()):
        share = (orders != ",".join(rows["source"].dropna().unique())).mean()
        yield Note(f"the outputs were put in another order in {share:.0%} of the mixtures")


def describe_scores(
    scores: pd.DataFrame, systems: Mapping[str, RecordingTable], matrices: Mapping[str, ScoreMatrix]
) -> Iterator[Note]:
    """Yield notes on what in `scores` was excluded, missing, shifted, or scored in mixed modes."""
    metrics_by_exclusions: dict[tuple[str, ...], list[str]] = {}
    for metric, matrix in matrices.items():
        metrics_by_exclusions.setdefault(tuple(matrix.exclusions.index), []).append(metric)
        modes = (
            scores.get(metric + schema.MODE_SUFFIX, pd.Series()).replace("", None).value_counts()
        )
        if len(modes) > 1:
            counts = " and ".join(
                f"{mode} for {format_count(n, 'output')}" for mode, n in modes.items()
            )
            yield Note(f"{get_heading(metric)} mixes scales that differ: {counts}")
    for utterances, metrics in metrics_by_exclusions.items():
        if utterances:
            count, headings = (
                format_count(len(utterances), "utterance"),
                ", ".join(map(get_heading, metrics)),
            )
            details = _format_examples(matrices[metrics[0]].exclusions)
            yield Note(
                f"Bad references or limits left out {count} of {headings} for all systems", details
            )
    is_missing = pd.concat([matrix.is_missing for matrix in matrices.values()])
    for system, table in systems.items():
        failed = is_missing.index[is_missing[system]].unique()
        for statement, details in _describe_system(
            scores[scores["system"] == system], table, failed
        ):
            yield Note(f"For {system}, {statement}", details)


def describe_unit(clusters: Clusters) -> Note:
    """Return the note on which `clusters` the intervals and tests are over, with advice."""
    labels = clusters.select_labels(np.arange(len(clusters.recordings)))
    count, column = len(set(labels)), clusters.talker_column
    is_by_talker = (
        clusters.talkers is not None and count > 1 and np.array_equal(labels, clusters.talkers)
    )
    unit, advice = "utterances", ""
    if is_by_talker:
        unit = f"the {count:,} groups of the column {column}"
        advice = f" For these talkers alone, add {format_option("talker='none'")}."
    elif count < len(labels):
        unit = f"{format_count(count, 'recording')}, each with all its windows and outputs"
        advice = f" To take those as independent, add {format_option("talker='utterance'")}."
    elif column and clusters.talkers is None:
        advice = f" To generalise from so few talkers, add {format_option(f'talker={column!r}')}."
    return Note(f"The intervals and tests are over {unit}", f".{advice}")

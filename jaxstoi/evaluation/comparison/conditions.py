"""What is known of each utterance, such as its SNR or its talker, and which ones are dependent."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxstoi.corpus import schema
from jaxstoi.corpus.matching import match_names
from jaxstoi.corpus.utterances import remove_window
from jaxstoi.errors import format_option
from jaxstoi.io.addresses import (
    MEDIA_SUFFIXES,
    get_suffix,
    make_absolute,
    remove_extension,
    split_span,
)
from jaxstoi.io.cells import normalize_cell_text, normalize_label
from jaxstoi.io.columns import ID_COLUMN, TALKER_COLUMNS, ColumnReader, format_columns
from jaxstoi.io.manifests.reading import normalize_table, prefix_errors, read_table
from jaxstoi.metrics.registry import SCORE_COLUMNS

_MIN_TALKER_COUNT = 5  # for talkers to be the unit of the tests by default


class Clusters(NamedTuple):
    """Labels of the utterances. Those with one label are not independent."""

    recordings: np.ndarray  # windows of one recording share a label, as do outputs of one reference
    talkers: np.ndarray | None = None
    talker_column: str = ""

    def select_labels(self, indices: np.ndarray) -> np.ndarray:
        """Return the talkers at `indices` if they differ, or else the recordings."""
        has_talkers = self.talkers is not None and np.ptp(self.talkers[indices]) > 0
        return (self.talkers if has_talkers else self.recordings)[indices]  # type: ignore[index]


def add_conditions(
    metadata: pd.DataFrame,
    conditions: str | os.PathLike[str] | pd.DataFrame,
    metrics: Sequence[str],
) -> pd.DataFrame:
    """Return `metadata` with the columns of the table `conditions`, which replace any namesakes."""
    if isinstance(conditions, pd.DataFrame):
        table = conditions
    else:
        table = read_table(os.fspath(conditions), (ID_COLUMN,))
    with prefix_errors("the table of conditions"):
        if ID_COLUMN not in (table := normalize_table(table, (ID_COLUMN, "system"))):
            raise ValueError("it needs a column named utterance")
        cells = table[ID_COLUMN].astype(str).str.strip().str.replace("\\", "/")
        known = [remove_extension(c) if get_suffix(c) in MEDIA_SUFFIXES else c for c in cells]
        if (is_duplicate := pd.Index(known).duplicated()).any():
            raise ValueError(f"it has two rows for {known[is_duplicate.argmax()]}: remove one")
        names = [name for name in metadata[ID_COLUMN].unique() if name]
        keys = names if set(known).intersection(names) else list(map(remove_window, names))
        indices = metadata[ID_COLUMN].map(dict(zip(names, match_names(keys, known), strict=True)))
        if indices.isna().all():
            raise ValueError(f"it names none of the utterances, such as {names[0]}")
    table = table.drop(
        columns=[*schema.NON_METRIC_COLUMNS, *SCORE_COLUMNS, *metrics], errors="ignore"
    )
    replaced = [n for n in metadata if normalize_cell_text(n) in map(normalize_cell_text, table)]
    return metadata.drop(columns=replaced).join(
        table.astype(object).reindex(indices).set_axis(metadata.index)
    )


def validate_columns(metadata: pd.DataFrame, by: Sequence[str], talker: str | None) -> None:
    """Raise if `talker` or one of `by` is not a column, before any time is spent on scoring."""
    columns = ["folder", *(str(name) for name in metadata if name not in ("system", ID_COLUMN))]
    for name in by if normalize_cell_text(talker) in ("", "none") else [*by, talker]:
        if normalize_cell_text(name) not in map(
            normalize_cell_text, ["reference", ID_COLUMN, *columns]
        ):
            raise ValueError(
                f"there is no column {name!r}; there are {format_columns(columns)}. A manifest or "
                f"{format_option('conditions')} adds more"
            )


def read_condition(scores: pd.DataFrame, column: str, utterances: pd.Index) -> pd.Series:
    """Return the value of `column` for each of `utterances`, in one spelling for each label."""
    reader = ColumnReader(scores)
    if reader.has_column(renamed := f"manifest_{column}"):  # the result table has that name too
        column = renamed
    if not reader.has_column(column):  # then it is "folder"
        return pd.Series([name.rpartition("/")[0] or "." for name in utterances], utterances)
    cells = pd.Series(reader.read(column, lambda cell: cell), scores[ID_COLUMN], object)
    labels = cells.map({cell: normalize_label(cell) for cell in cells.unique()})
    is_known = (labels != "") & labels.index.isin(utterances)
    cells, labels = cells[is_known], labels[is_known]
    if (varies := labels.groupby(level=0).nunique() > 1).any():
        raise ValueError(
            f"{column} differs among the rows of the utterance {varies.idxmax()}: give it the same "
            "value for every system"
        )
    if len(unknown := utterances.difference(labels.index)):
        raise ValueError(
            f"{column} is not known for {len(unknown):,} of the utterances, such as {unknown[0]}"
        )
    spellings = cells.groupby(labels.to_numpy()).first()
    return labels.groupby(level=0).first().map(spellings).reindex(utterances)


def find_clusters(scores: pd.DataFrame, utterances: pd.Index, talker: str | None) -> Clusters:
    """Label the `utterances` of `scores`, given the argument `talker`."""
    columns = [ID_COLUMN, "reference", "degraded", "window_start"]
    first = scores.reindex(columns=columns).groupby(ID_COLUMN).first().reindex(utterances)
    keys = []
    for name, reference, degraded, window_start in first.astype(object).fillna("").itertuples():
        file, span = split_span(degraded)
        is_segment = file and (span or window_start != "")
        output_key = file if is_segment else remove_window(name)
        keys.append(make_absolute(split_span(reference)[0]) or output_key)
    recordings = pd.factorize(np.array(keys, object))[0]
    column = talker or ColumnReader(scores).find_first(TALKER_COLUMNS)
    if not column or normalize_cell_text(column) == "none":
        return Clusters(recordings)
    talkers, names = read_condition(scores, column, utterances).factorize()
    if not talker and len(names) < _MIN_TALKER_COUNT:
        return Clusters(recordings, talker_column=column)
    return Clusters(recordings, talkers, column)

"""Which columns of a listening test's table are measures, and which of its rows go together."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.corpus import schema
from jaxstoi.io.cells import normalize_cell_text, normalize_label, parse_number, shorten_text
from jaxstoi.io.columns import (
    LISTENER_COLUMNS,
    PATH_COLUMNS,
    TALKER_COLUMNS,
    ColumnReader,
)
from jaxstoi.metrics.registry import METRICS

_MISSING = ("", "na", "n/a", "nan", "none", "null", "-")
_NOT_MEASURES = {
    *schema.ROW_FIELDS,
    *schema.METRIC_COLUMNS,
    *PATH_COLUMNS,
    "score",
    "n_correct",
    "n_trials",
}
_SENTENCE_COLUMNS = ("sentence", "word", "scene", "reference")
_MIN_CLUSTER_COUNT = 3
_MAX_SNR_VALUES = 12  # an SNR with more is broken down by range
_SNR_STEP, _MAX_SNR_STEPS = 5, 40  # dB, and ranges either side of 0


def find_other_measures(table: pd.DataFrame, used: Sequence[str]) -> list[str]:
    """Return the numeric columns that are not `used`, and so may be measures from elsewhere."""

    def is_numeric(name: Hashable) -> bool:
        cells = [
            cell for cell in table[name].head(1000) if normalize_cell_text(cell) not in _MISSING
        ]
        return bool(cells) and all(math.isfinite(parse_number(cell)) for cell in cells)

    excluded = _NOT_MEASURES | set(map(normalize_cell_text, used))
    return [str(n) for n in table if normalize_cell_text(n) not in excluded and is_numeric(n)]


def select_default_measures(columns: ColumnReader, others: list[str]) -> list[str]:
    """Return the registry's metrics among `columns`, or if there are none, the `others`."""
    if not (measures := [name for name in METRICS if columns.has_column(name)] or others):
        raise ValueError("the table has no measure: `score` adds them to a manifest")
    return measures


def normalize_metric_name(name: str) -> str:
    return normalize_cell_text(name) if normalize_cell_text(name) in METRICS else name


def read_measure(columns: ColumnReader, name: str) -> np.ndarray:
    """Return the column `name`, with NaN where a row has no value."""

    def parse_score(cell: object) -> float:
        if normalize_cell_text(cell) not in _MISSING and not math.isfinite(parse_number(cell)):
            raise ValueError(f"{name} is {str(cell)!r}, which is not a number")
        return parse_number(cell)

    return np.array(columns.read(name, parse_score, is_numeric=True))


def label_conditions(columns: ColumnReader, by: Sequence[str]) -> np.ndarray:
    """Return a number for each row, which rows share if they agree in the columns `by`."""
    if not by:
        return np.arange(len(columns.table))
    keys = [pd.factorize(columns.read_groups(name, allow_empty=len(by) > 1))[0] for name in by]
    return np.unique(keys, axis=1, return_inverse=True)[1].ravel()


def find_clusters(columns: ColumnReader, conditions: pd.Series) -> pd.DataFrame:
    """Return each row's listener, talker and sentence, where whole `conditions` belong to those."""
    clusters = pd.DataFrame(index=conditions.index)
    for names in (LISTENER_COLUMNS, TALKER_COLUMNS, _SENTENCE_COLUMNS):
        if name := columns.find_first(names):
            labels = columns.read_groups(name, allow_empty=True)
            # A row without a label is a cluster of its own.
            codes = pd.Series(np.where(labels == "", -1 - conditions, pd.factorize(labels)[0]))
            is_nested = codes.groupby(conditions).nunique().max() == 1
            if is_nested and _MIN_CLUSTER_COUNT <= codes.nunique() < conditions.nunique():
                clusters[name] = codes
    return clusters


def find_left_out_rows(columns: ColumnReader, leave_out: Mapping[str, Any]) -> np.ndarray:
    """Return which rows have, in a column of `leave_out`, one of the values for it."""
    is_left_out = np.zeros(len(columns.table), bool)
    for name, values in leave_out.items():
        labels = np.array(columns.read(name, normalize_label))
        for value in [values] if np.ndim(values) == 0 else values:
            if not (matches := labels == normalize_label(value)).any():
                raise ValueError(f"no row has {name} = {value}, so that cannot be left out")
            is_left_out |= matches
    return is_left_out


def _group_by_value(cells: pd.Series) -> dict[str, Any]:
    """Return the row indices of each value in `cells`: numbers in ascending order, then words."""
    groups = cells.groupby(cells.map(normalize_label)).groups
    keys = sorted(groups, key=lambda key: np.nan_to_num(parse_number(key), nan=np.inf))
    return {str(cells[groups[key][0]]).strip() if key else "(empty)": groups[key] for key in keys}


def group_rows(columns: ColumnReader, name: str, edges: Sequence[float] | None) -> dict[str, Any]:
    """Return by label the row indices of each value of the column `name`, or of each range."""
    cells = pd.Series(columns.read(name, lambda cell: cell), dtype=object)
    numbers = cells.map(parse_number)
    numbers = numbers[np.isfinite(numbers)]
    if edges is None and "snr" in normalize_cell_text(name) and numbers.nunique() > _MAX_SNR_VALUES:
        first = max(math.floor(numbers.min() / _SNR_STEP), -_MAX_SNR_STEPS)
        last = min(math.ceil(numbers.max() / _SNR_STEP), _MAX_SNR_STEPS)
        edges = [_SNR_STEP * step for step in range(first, last + 1)]
    if edges is None:
        return _group_by_value(cells)
    if numbers.empty:
        raise ValueError(f"{name} holds no numbers, so it cannot be broken down by ranges")
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise ValueError(
            f"ranges needs two or more rising numbers; got {shorten_text(str(list(edges)))}"
        )
    inner = [f"{low:g} to {high:g}" for low, high in itertools.pairwise(edges)]
    labels = [f"below {edges[0]:g}", *inner, f"above {edges[-1]:g}"]
    bins = np.where(numbers == edges[-1], len(inner), np.digitize(numbers, edges))
    groups = {labels[index]: numbers.index[bins == index] for index in np.unique(bins)}
    return groups | _group_by_value(cells.drop(numbers.index))

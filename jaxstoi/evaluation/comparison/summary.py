"""From every row's scores to a summary in which all systems are judged on the same utterances."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstoi.corpus.schema import has_sources
from jaxstoi.engine.measure import Measure
from jaxstoi.errors import format_option
from jaxstoi.evaluation.comparison.conditions import Clusters
from jaxstoi.evaluation.failures import apply_failure_rule
from jaxstoi.io.cells import normalize_label, parse_number
from jaxstoi.io.columns import ID_COLUMN
from jaxstoi.metrics import registry

MEAN_COLUMNS, GAIN_COLUMNS = ["mean", "low", "high"], ["gain", "gain_low", "gain_high", "p"]
SUMMARY_COLUMNS = ("system", "metric", "n", "missing", *MEAN_COLUMNS, *GAIN_COLUMNS)
_MAX_CONDITION_COUNT = 100
_WORST_COUNT = 10  # utterances, for each system and metric


class ScoreMatrix(NamedTuple):
    """One metric's values, by utterance and system. A mixture has the mean over its sources."""

    values: pd.DataFrame  # without the utterances that are left out
    is_missing: pd.DataFrame  # where the floor stands in for a score
    exclusions: pd.Series  # the error of each utterance that is left out
    minimum: float  # of an interval
    maximum: float
    sign: int  # 1 if higher is better, -1 if lower is, and 0 if that is not known


def build_matrix(scores: pd.DataFrame, metric: str, custom: Measure | None) -> ScoreMatrix:
    """Return the column `metric` of all systems' `scores`. `custom` is its measure, if any."""
    rows = scores.dropna(subset=ID_COLUMN)
    floor, minimum, maximum, sign = math.nan, -math.inf, math.inf, 0
    if custom:
        sign = 1 if custom.higher_is_better else -1
        floor = (
            sign * min(0.0, (sign * rows[metric]).min()) if custom.floor is None else custom.floor
        )
    elif spec := registry.METRICS.get(metric):
        floor, maximum, sign = spec.floor, spec.maximum, 1
        minimum = spec.minimum if (rows[metric] < floor).any() else floor
    targets = [rows[ID_COLUMN], rows["source"]] if has_sources(rows) else rows[ID_COLUMN]
    counted = apply_failure_rule(rows, metric, floor, targets)
    exclusions = rows[counted.is_excluded].groupby(ID_COLUMN, sort=False)["error"].first()
    is_kept = ~rows[ID_COLUMN].isin(exclusions.index)
    if not is_kept.any():
        cause = f"for {exclusions.index[0]}, {exclusions.iloc[0]}"
        raise ValueError(f"no utterance is left to compare by {metric}: {cause}")
    if rows[metric].isna().all():
        cause = next(iter(rows["error"].dropna()), "all are empty")
        raise ValueError(f"no output has a score of {metric}: {cause}")
    if counted.values[is_kept].isna().any():
        raise ValueError(
            f"some outputs have no {metric}, and it is not known what silence scores: in Python, "
            "give that metric as Measure.from_function(..., floor=...)"
        )
    cells = pd.DataFrame({"value": counted.values, "is_missing": counted.is_missing})[is_kept]
    means: Any = cells.groupby([rows[ID_COLUMN], rows["system"]]).mean().unstack()
    order = {"index": rows[ID_COLUMN][is_kept].unique(), "columns": rows["system"].unique()}
    values, missing_shares = (means[name].reindex(**order) for name in cells)
    return ScoreMatrix(values, missing_shares > 0, exclusions, minimum, maximum, sign)


def _iterate_conditions(by: pd.DataFrame) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
    """Yield the labels and indices of all utterances, and then of each condition in `by`."""
    is_all_taken = (by.map(normalize_label) == "all").any(axis=None)
    yield ("(all)" if is_all_taken else "all",) * by.shape[1], np.arange(len(by))
    indices: dict[tuple[Any, ...], list[int]] = {}
    for index, cells in enumerate(zip(*(by[name] for name in by), strict=True)):
        indices.setdefault(cells, []).append(index)
    if len(indices) > _MAX_CONDITION_COUNT:
        raise ValueError(
            f"{format_option(f'by={",".join(by.columns)!r}')} gives {len(indices):,} conditions, "
            f"and the limit is {_MAX_CONDITION_COUNT}: round that column first"
        )

    def get_sort_key(cells: tuple[Any, ...]) -> list[tuple[float, str]]:
        return [(np.nan_to_num(parse_number(c), nan=math.inf), normalize_label(c)) for c in cells]

    yield from ((cells, np.array(indices[cells])) for cells in sorted(indices, key=get_sort_key))


def _summarize_matrix(
    matrix: ScoreMatrix, baseline: str, rows: np.ndarray, clusters: np.ndarray
) -> pd.DataFrame:
    """Return each system's figures on these `rows` of `matrix`, which are in `clusters`."""
    from jaxstoi.evaluation import statistics  # SciPy's take half a second to import

    values = matrix.values.iloc[rows]
    figures = pd.DataFrame({"n": len(rows), "missing": matrix.is_missing.iloc[rows].sum()})
    figures[MEAN_COLUMNS + GAIN_COLUMNS] = np.nan
    if len(rows):
        both = np.hstack([values, values.sub(values[baseline], axis=0)])
        means, gains = np.split(np.transpose(statistics.estimate_means(both, clusters)), 2)
        minimum, maximum = (
            min(matrix.minimum, both[:, : len(means)].min()),
            max(matrix.maximum, both[:, : len(means)].max()),
        )
        figures[MEAN_COLUMNS] = means[:, :3].clip(minimum, maximum)
        gains[:, :3] = gains[:, :3].clip(minimum - maximum, maximum - minimum)
        figures[GAIN_COLUMNS] = np.where(np.c_[figures.index == baseline], np.nan, gains)
    return figures.rename_axis("system").reset_index()


def summarize_scores(
    matrices: Mapping[str, ScoreMatrix], baseline: str, by: pd.DataFrame, clusters: Clusters
) -> pd.DataFrame:
    """Return a row for each condition, system and metric. `by` is indexed by all the utterances."""
    from jaxstoi.evaluation import statistics

    parts, names = [], [f"by_{name}" if name in SUMMARY_COLUMNS else str(name) for name in by]
    for labels, indices in _iterate_conditions(by):
        figures = []
        for metric, matrix in matrices.items():
            rows = matrix.values.index.get_indexer(by.index[indices])
            cluster_labels = clusters.select_labels(indices)[rows >= 0]
            figures.append(
                _summarize_matrix(matrix, baseline, rows[rows >= 0], cluster_labels).assign(
                    metric=metric
                )
            )
        part = pd.concat(figures).sort_index(kind="stable")[list(SUMMARY_COLUMNS)]
        parts.append(part.assign(**dict(zip(names, labels, strict=True))))
    summary = pd.concat(parts, ignore_index=True)
    return summary.assign(p=statistics.apply_holm_correction(summary["p"].to_numpy()))


def find_worst_utterances(
    matrices: Mapping[str, ScoreMatrix], baseline: str, scores: pd.DataFrame
) -> pd.DataFrame:
    """Return, by system and metric, the utterances with the smallest gains over `baseline`."""
    parts = []
    for system in scores["system"].unique():
        for metric, (values, *_, sign) in matrices.items() if system != baseline else ():
            gains = values[system] - values[baseline]
            columns = {"score": values[system], "baseline": values[baseline], "gain": gains}
            part = pd.DataFrame(
                {"system": system, "metric": metric, ID_COLUMN: values.index, **columns}
            )
            parts.append(part.iloc[np.argsort(gains * (sign or 1), kind="stable")[:_WORST_COUNT]])
    files = scores.filter(["system", ID_COLUMN, "degraded", "reference", "error"])
    worst = pd.concat(parts, ignore_index=True)
    return worst.merge(files.drop_duplicates(["system", ID_COLUMN]), how="left")

"""`evaluate`: which measures in a table predict its listeners' scores, and how well."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from jaxstoi.engine.validation import validate_integer
from jaxstoi.errors import format_option
from jaxstoi.evaluation import selection
from jaxstoi.evaluation.calibration import Calibration
from jaxstoi.evaluation.labels import read_labels
from jaxstoi.evaluation.report import ALL, FITTED, EvaluationReport
from jaxstoi.evaluation.statistics import add_intervals, compute_all_agreement
from jaxstoi.io.cells import normalize_cell_text, parse_names
from jaxstoi.io.columns import ColumnReader
from jaxstoi.io.manifests.reading import read_table

_MIN_RISE, _SIGNIFICANCE_LEVEL = 0.2, 0.05  # thresholds for keeping a calibration


def _average_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a point for each condition in `rows`: its mean score and proportion correct."""
    grouped = rows.groupby(["condition", "left_out"])
    points = grouped.agg({"score": "mean", "correct": "sum", "trials": "sum"})
    # Rounding makes equal proportions tie in rank, whatever order they were summed in.
    return points.assign(target=(points["correct"] / points["trials"]).round(12)).reset_index()


class _CrossValidation(NamedTuple):
    overall: Calibration  # fitted on all points that are not left out
    by_fold: dict[int, Calibration]  # fitted without that fold; absent if that fit fails
    folds: pd.Series  # each condition's fold index

    @classmethod
    def fit(cls, rows: pd.DataFrame, fold_count: int, measure: str) -> "_CrossValidation":
        """Fit calibrations of `measure` to `rows`: overall, and for `fold_count` folds."""

        def fit_points(points: pd.DataFrame) -> Calibration:
            return Calibration.fit(points["score"], points["correct"], points["trials"], measure)

        # Folds are assigned in the order of the target, so that each covers its range.
        points = _average_rows(rows[~rows["left_out"]]).sort_values(["target", "score"])
        folds, by_fold = np.arange(len(points)) % fold_count, {}
        for fold in range(min(fold_count, len(points))):
            with contextlib.suppress(ValueError):
                by_fold[fold] = fit_points(points[folds != fold])
        return cls(fit_points(points), by_fold, pd.Series(folds, points["condition"]))

    def map_scores(self, points: pd.DataFrame) -> np.ndarray:
        """Map the score of each of `points` with a calibration that excludes its fold, if any."""
        scores, is_fitted = points["score"].to_numpy(), ~points["left_out"].to_numpy()
        mapped, folds = self.overall.on_host(scores), points["condition"].map(self.folds)
        if self.folds.nunique() > 1:  # a fold whose fit failed stays unmapped
            mapped[is_fitted] = np.nan
        for fold, calibration in self.by_fold.items():
            in_fold = is_fitted & (folds == fold).to_numpy()
            mapped[in_fold] = calibration.on_host(scores[in_fold])
        return mapped


def _build_points(rows: pd.DataFrame, mapping: _CrossValidation | None) -> pd.DataFrame:
    points = _average_rows(rows.dropna())
    return points.assign(mapped=mapping.map_scores(points) if mapping else np.nan)


def _cross_validate(
    rows: pd.DataFrame, fold_count: int, measure: str, notes: list[str]
) -> tuple[_CrossValidation | None, str]:
    """Return the mapping of `measure` and "", or None and the error of the fit.

    Warnings about failed fits are appended to `notes`.
    """
    try:
        mapping = _CrossValidation.fit(rows, fold_count, selection.normalize_metric_name(measure))
    except ValueError as error:
        notes.append(f"{measure} has no mapping, and so no Pearson or RMSE: {error}.")
        return None, str(error)
    if fold_count > 1 and (failed_count := mapping.folds.nunique() - len(mapping.by_fold)):
        notes.append(
            f"{measure}: no mapping can be fitted without {failed_count} of the folds, so Pearson "
            "and RMSE leave those folds out."
        )
    return mapping, ""


def _test_trend(points: pd.DataFrame) -> int:
    """Return the sign of the correlation of score and target in `points`, or 0 if insignificant."""
    if points["target"].nunique() < 2:
        return 0
    test = stats.pearsonr(points["score"], points["target"])
    return int(np.sign(test.statistic)) if test.pvalue / 2 < _SIGNIFICANCE_LEVEL else 0


def _check_calibration(calibration: Calibration, scores: pd.Series, trend: int) -> str:
    """Return why the fitted `scores` do not support `calibration`, or "" if they do."""
    low, high = calibration.on_host(np.array([scores.min(), scores.max()]))
    if trend < 0:
        return "it runs backwards here: the higher its score, the less listeners understood"
    if high - low < _MIN_RISE:
        return f"over all its scores, the fit only goes from {low:.0%} to {high:.0%} correct"
    return "" if trend else f"its agreement on {len(scores)} points could be chance"


def _compute_figures(
    points: pd.DataFrame, clusters: pd.DataFrame, resamples: int, is_proportion: bool, trend: int
) -> dict[str, Any]:
    """Return the agreement statistics of `points`, with intervals from `resamples` resamples.

    The MSE is NaN unless the measure `is_proportion`, like the target.
    """

    def compute_statistics(*columns: np.ndarray) -> dict[str, Any]:
        figures = compute_all_agreement(*columns)
        # A falling mapping would hide a negative correlation, so Pearson's sign is restored.
        if trend < 0:
            figures["pearson"] *= -1
        return figures if is_proportion else figures | {"mse": np.nan}

    columns = list(points[["score", "mapped", "target"]].to_numpy().T)
    clusterings = list(clusters.loc[points["condition"]].to_numpy().T)
    figures = add_intervals(compute_statistics, columns, resamples, clusterings)
    return {"points": len(points)} | figures


def evaluate(
    table: pd.DataFrame | str | os.PathLike[str],
    *,
    target: str | None = None,
    measures: str | Sequence[str] | None = None,
    score_max: float | None = None,
    by: str | Sequence[str] = (),
    breakdown: str | None = None,
    ranges: Sequence[float] | None = None,
    leave_out: Mapping[str, Any] | None = None,
    folds: int = 10,
    resamples: int = 1000,
) -> EvaluationReport:
    """Evaluate how well each measure in a table predicts its listeners' scores.

    Args:
        table: A DataFrame or a file, such as `score` makes of a listening test's manifest.
        target: The listeners' column. By default `score`, or else `n_correct` over `n_trials`.
        measures: Any numeric columns. By default this package's metrics.
        score_max: The maximum of the target's scale, if that is not 1.
        by: Average the rows that agree in these columns, and evaluate the averages.
        breakdown: Also give the figures for each value of this column, or each range of an SNR.
        ranges: The edges of the ranges of the `breakdown` column.
        leave_out: Values by column, such as `{"noise": "cafe"}`, that the mapping is not fitted on.
        folds: The number of folds in the mapping's cross-validation. With 1 it is fitted on the
            points that it maps.
        resamples: The number of bootstrap resamples for the intervals; 0 for no intervals.

    Returns:
        A report with the `figures` of each group and measure, and the `calibrations` that the
        data support.

    Raises:
        ValueError: If an option or a cell is invalid, a column is missing, or no row has a value
            of any measure.

    Example:
        >>> table = pd.DataFrame({"stoi": [0.3, 0.5, 0.7, 0.9], "score": [0.1, 0.4, 0.8, 0.9]})
        >>> evaluate(table, resamples=0).figures["srcc"].round(2).tolist()
        [1.0]
    """
    validate_integer("folds", folds, 1)
    validate_integer("resamples", resamples, 0)
    if ranges is not None and breakdown is None:
        raise ValueError(
            f"{format_option('ranges')} needs a column: give {format_option('breakdown')}"
        )
    if not isinstance(table, pd.DataFrame):
        target_names = (normalize_cell_text(target),) if target else ("score", "n_correct")
        table = read_table(os.fspath(table), target_names)
    cells = pd.DataFrame(table).reset_index(drop=True)
    columns, by = ColumnReader(cells, list(cells.get("degraded", ()))), parse_names(by)
    labels = read_labels(columns, score_max, target)
    other_measures = selection.find_other_measures(
        cells, [target or "", breakdown or "", *by, *(leave_out or ())]
    )
    names = (
        selection.select_default_measures(columns, other_measures)
        if measures is None
        else parse_names(measures)
    )
    rows = pd.DataFrame({"correct": labels.shares * labels.trials, "trials": labels.trials})
    rows["condition"] = selection.label_conditions(columns, by)
    rows["left_out"] = selection.find_left_out_rows(columns, leave_out or {})
    groups: dict[str, Any] = {ALL: rows.index}
    if leave_out:
        groups[FITTED] = rows.index[~rows["left_out"]]
    if breakdown:
        indices_by_label = selection.group_rows(columns, breakdown, ranges)
        groups |= {f"{breakdown} {label}": indices for label, indices in indices_by_label.items()}

    figures: dict[str, list[Any]] = {group: [] for group in groups}
    points, calibrations, calibration_errors, notes = {}, {}, {}, []
    clusters = (
        selection.find_clusters(columns, rows["condition"]).groupby(rows["condition"]).first()
    )
    if len(clusters.columns) and resamples:
        cluster_names = " or ".join(clusters.columns)
        notes.append(
            f"For the intervals, rows with the same {cluster_names} were resampled together."
        )
    for measure in names:
        scored_rows, trend = rows.assign(score=selection.read_measure(columns, measure)), 0
        if missing_count := scored_rows["score"].isna().sum():
            notes.append(f"{measure}: left out {missing_count:,} of the rows, which have no value.")
        mapping, error_message = _cross_validate(scored_rows.dropna(), folds, measure, notes)
        points[measure] = _build_points(scored_rows, mapping)
        if mapping:
            trend = _test_trend(fitted := points[measure][~points[measure]["left_out"]])
            if error_message := _check_calibration(mapping.overall, fitted["score"], trend):
                notes.append(f"{measure} gets no calibration, as {error_message}.")
            else:
                calibrations[measure] = mapping.overall
        if error_message:
            calibration_errors[measure] = error_message
        is_proportion = scored_rows["score"].abs().max() <= 1.5
        for group, indices in groups.items():
            if len(group_points := _build_points(scored_rows.iloc[indices], mapping)):
                values = _compute_figures(group_points, clusters, resamples, is_proportion, trend)
                figures[group].append({"group": group, "measure": measure} | values)
    option = format_option("measures")
    if not figures[ALL]:
        raise ValueError(f"no row has a value of {' or '.join(names)}: name others with {option}")
    unused_names = [name for name in other_measures if name not in names]
    if measures is None and unused_names:
        notes.append(
            f"These columns are numeric too, and {option} can name them: {', '.join(unused_names)}."
        )
    table = pd.DataFrame([row for group_rows in figures.values() for row in group_rows])
    return EvaluationReport(table, points, calibrations, notes, calibration_errors)

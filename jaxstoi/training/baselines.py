"""A trained model's statistics on the test rows, beside those of simpler predictors."""

import contextlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxstoi.evaluation.calibration import Calibration
from jaxstoi.evaluation.statistics import compute_agreement
from jaxstoi.io.columns import ColumnReader


def compare_on_test_rows(
    table: pd.DataFrame,
    metric_names: Iterable[str],
    labels: np.ndarray,
    is_test: np.ndarray,
    model_scores: np.ndarray,
) -> pd.DataFrame:
    """Return the agreement with `labels` of `model_scores` and of each baseline, a row for each.

    The baselines are the columns `metric_names` of `table`, raw and calibrated, and the mean of
    each condition. They are fitted only on the rows where `is_test` is false.
    """
    predictions = {"avintell": model_scores}
    for name in metric_names:
        scores = table[name].to_numpy()
        predictions[name], is_fitted = scores[is_test], ~is_test & ~np.isnan(scores)
        with contextlib.suppress(ValueError):  # too few rows for a calibration
            calibration = Calibration.fit(scores[is_fitted], labels[is_fitted], 1)
            predictions[f"{name}, mapped"] = calibration.on_host(scores[is_test])
    if (columns := ColumnReader(table, table["degraded"].tolist())).has_column("condition"):
        conditions = pd.Series(columns.read_groups("condition", allow_empty=True))
        means = pd.Series(labels[~is_test]).groupby(conditions[~is_test].to_numpy()).mean()
        predictions["mean of the condition"] = (
            conditions[is_test].map(means).fillna(labels[~is_test].mean()).to_numpy()
        )
    rows = []
    for name, values in predictions.items():
        if (is_valid := ~np.isnan(values)).any():
            agreement = compute_agreement(values[is_valid].astype(float), labels[is_test][is_valid])
            rows.append({"measure": name, "rows": is_valid.sum(), **agreement})
    return pd.DataFrame(rows)

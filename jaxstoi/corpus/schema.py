"""The columns of a result table, and the text of its column `error_code`."""

from collections.abc import Mapping

import pandas as pd

from jaxstoi.corpus.preprocessing.plans import PADDED_SUFFIX
from jaxstoi.io.columns import ID_COLUMN, RESERVED_COLUMNS, WINDOW_COLUMNS
from jaxstoi.metrics import registry

MODE_SUFFIX = "_mode"
LAG_COLUMNS = ("lag_ms", "drift_ppm", "suspected_lag_ms")
AUDIO_COLUMNS = ("seconds", "speech_seconds", "coverage", "channel", *LAG_COLUMNS)
ERROR_COLUMNS = ("error_code", "error")
NON_METRIC_COLUMNS = (
    *(*RESERVED_COLUMNS, *AUDIO_COLUMNS, *ERROR_COLUMNS, *registry.WORST_STRETCH),
    *("source", "order", "system", ID_COLUMN, "reference_rate"),
)
# The numbers that a row has beside its scores, in the journal's order.
ROW_FIELDS = (
    *(*WINDOW_COLUMNS, "seconds", "speech_seconds", "channel", "lag_ms", "suspected_lag_ms"),
    *("coverage", "reference_rate", "drift_ppm"),
)


def list_metric_columns(metric: str) -> list[str]:
    """Return all the columns that a result table may have for `metric`."""
    return [
        metric + suffix for suffix in ("", registry.CALIBRATED_SUFFIX, PADDED_SUFFIX, MODE_SUFFIX)
    ]


METRIC_COLUMNS = {column for name in registry.METRICS for column in list_metric_columns(name)}


def has_sources(table: pd.DataFrame) -> bool:
    """Return whether a result `table` has a row for each separated source."""
    return {"source", "order"} <= set(table)


def format_error_code(codes: Mapping[str, str]) -> str:
    """Return the one `ROLE:CODE` of a row's missing scores, or `codes` by metric if they differ."""
    if len(distinct := set(codes.values())) == 1:
        return distinct.pop()
    return ";".join(f"{metric}={code}" for metric, code in codes.items())


def get_error_codes(table: pd.DataFrame, metric: str) -> pd.Series:
    """Return the `ROLE:CODE` that each row of `table` has for `metric`, or ""."""

    def select_code(text: str) -> str:
        by_metric = dict(part.rpartition("=")[::2] for part in text.split(";"))
        return by_metric.get(metric, by_metric.get("", ""))

    texts = table["error_code"].astype(object).fillna("")
    return texts.map({text: select_code(text) for text in texts.unique()}).astype(object)

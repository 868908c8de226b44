"""The one rule for how a failure or a missing part counts in a mean: no system gains by failing."""

from typing import NamedTuple

import pandas as pd

from jaxstoi.corpus.preprocessing.plans import PADDED_SUFFIX, is_incomplete
from jaxstoi.corpus.schema import get_error_codes
from jaxstoi.errors import ErrorCode, ErrorRole


class AdjustedScores(NamedTuple):
    values: pd.Series  # the value that each row contributes to a mean, unless it is excluded
    is_missing: pd.Series  # whether the row's value is the floor, as it has no score
    is_excluded: pd.Series  # whether the row is excluded for all systems


def apply_failure_rule(
    table: pd.DataFrame,
    metric: str,
    floor: float,
    targets: pd.Series | list[pd.Series] | None = None,
) -> AdjustedScores:
    """Decide how each row of a result `table` counts in the mean of `metric`.

    An output that failed or is silent counts as `floor`. One that lacks part of its reference
    counts with silence there: as its padded score, or else as `floor` for that share. A row is left
    out if its reference or a limit is the cause, and no system has a score for its target.

    Args:
        table: The rows of one or more systems.
        metric: The name of a column of scores.
        floor: What silence scores.
        targets: Keys to group the rows by, which are equal where systems had the same task. By
            default each row is a task of its own.
    """
    scores, coverage, seconds, padded = (
        table.reindex(columns=[name])[name].astype(float)
        for name in (metric, "coverage", "seconds", metric + PADDED_SUFFIX)
    )
    weighted = scores.mask(is_incomplete(coverage, seconds), floor + coverage * (scores - floor))
    values = padded.fillna(weighted).mask(coverage == 0)
    is_unscored = values.isna()
    codes = get_error_codes(table[is_unscored & scores.isna()], metric).reindex(
        table.index, fill_value=""
    )
    if targets is not None:
        is_unscored = is_unscored.groupby(targets, dropna=False).transform("all")
    excludable_codes = [
        code
        for code in codes.unique()
        if code.split(":")[0] in (ErrorRole.REFERENCE, ErrorRole.LIMIT)
    ]
    # A system that got under a limit by cutting its output must not be the only one with a score.
    is_excluded = (is_unscored & codes.isin(excludable_codes)) | (
        codes == f"{ErrorRole.LIMIT}:{ErrorCode.TOO_LONG}"
    )
    return AdjustedScores(values.fillna(floor), values.isna(), is_excluded)

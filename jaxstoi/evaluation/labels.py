"""A listening test's results, on whatever scale they were typed, as shares from 0 to 1."""

import math
import re
from typing import NamedTuple

import numpy as np

from jaxstoi.errors import format_option
from jaxstoi.io.cells import normalize_cell_text, parse_number
from jaxstoi.io.columns import ColumnReader


class Labels(NamedTuple):
    shares: np.ndarray
    trials: np.ndarray  # behind each share, if the table gives them; otherwise ones


def _read_numbers(columns: ColumnReader, name: str, maximum: float = math.inf) -> np.ndarray:
    def parse_cell(cell: object) -> float:
        text = str(cell).strip()
        number = parse_number(text.removesuffix("%") if maximum == 100 else cell)
        if not math.isfinite(number):
            is_percent = maximum < math.inf and "%" in text
            advice = f"; for percent, add {format_option('score_max=100')}" if is_percent else ""
            raise ValueError(f"{name} is {str(cell)!r}, which is not a number{advice}")
        if name == "n_trials" and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
            raise ValueError(f"{name} is {cell!r}: write it without a point or comma")
        if not 0 <= number <= maximum:
            advice = (
                f" ({format_option('score_max')} gives the top of the scale)" if number > 0 else ""
            )
            raise ValueError(f"{name} is {number:g}, outside 0 to {maximum:g}{advice}")
        return number

    return np.array(columns.read(name, parse_cell, is_numeric=True))


def read_labels(
    columns: ColumnReader, score_max: float | None, target: str | None = None
) -> Labels:
    """Return the labels in `target`: by default `score`, or else `n_correct` over `n_trials`."""
    option = format_option("score_max")
    if score_max is not None and not 0 < score_max < math.inf:
        raise ValueError(f"{option} must be a positive number; got {score_max}")
    has_trials = columns.has_column("n_trials") and any(
        columns.read("n_trials", normalize_cell_text)
    )
    is_by_count = normalize_cell_text(target) == "n_correct" and has_trials and score_max is None
    if not is_by_count and (target or columns.has_column("score")):
        shares = _read_numbers(columns, target or "score", score_max or 1) / (score_max or 1)
        trials = _read_numbers(columns, "n_trials") if has_trials else np.ones_like(shares)
        columns.reject_rows(dict.fromkeys(np.flatnonzero(trials == 0).tolist(), "n_trials is 0"))
        return Labels(shares, trials)
    if not (has_trials and columns.has_column("n_correct")):
        raise ValueError("the table needs a column `score`, or both `n_correct` and `n_trials`")
    if score_max is not None:
        raise ValueError(f"{option} is for a column `score`, not for counts: leave it out")
    correct, trials = _read_numbers(columns, "n_correct"), _read_numbers(columns, "n_trials")
    invalid = np.flatnonzero((correct > trials) | (trials == 0)).tolist()
    columns.reject_rows({n: f"n_correct is {correct[n]:g} of {trials[n]:g}" for n in invalid})
    return Labels(correct / trials, trials)

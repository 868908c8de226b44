"""The result of an evaluation, and its plots."""

import dataclasses
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxstoi.evaluation.calibration import Calibration
from jaxstoi.io.figures import create_figure, escape_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ALL, FITTED = "all", "without what was left out"
FIGURES = {
    "pearson": "Pearson",
    "rmse": "RMSE",
    "kendall": "Kendall",
    "lcc": "LCC",
    "srcc": "SRCC",
    "mse": "MSE",
}
FIGURE_DEFINITIONS = (
    "Pearson and LCC are both the linear correlation with the listeners: Pearson after the "
    "measure's fitted mapping, and LCC without it. RMSE is after the mapping, and MSE without it. "
    "Kendall and SRCC are rank correlations."
)
_MAX_PLOTTED_GROUPS = 30
_TITLE_WIDTH = 42  # in characters, of one panel of the scatter plot


@dataclasses.dataclass(frozen=True)
class EvaluationReport:
    """How well each measure agrees with the listeners."""

    figures: pd.DataFrame  # a row for each group and measure; `_low` and `_high` are the intervals
    points: dict[str, pd.DataFrame]  # by measure: `score`, `mapped`, `target`, `left_out`
    calibrations: dict[str, Calibration]  # by measure, where the data support one
    notes: list[str]
    # By measure, why it is not in `calibrations`.
    calibration_errors: dict[str, str] = dataclasses.field(default_factory=dict)

    def scatter_figure(self) -> "Figure":
        """Plot the listeners' scores against each measure, with its calibration as a curve.

        The title of a panel without a curve is the measure's entry in `calibration_errors`.
        """
        column_count = min(len(self.points), 4)
        row_count = -(-len(self.points) // column_count)
        figure = create_figure(0.8 + 2.8 * column_count, 0.4 + 2.7 * row_count)
        for panel_number, (measure, points) in enumerate(self.points.items(), 1):
            panel = figure.add_subplot(
                row_count,
                column_count,
                panel_number,
                xlabel=escape_label(measure),
                ylim=(-0.03, 1.03),
            )
            for is_left_out, subset in points.groupby("left_out"):
                style: dict[str, Any] = {"color": "C0"}
                if is_left_out:
                    style = {"color": "C1", "label": "left out of the fit"}
                panel.plot(
                    subset["score"],
                    subset["target"],
                    ".",
                    alpha=min(0.9, 9 / len(points) ** 0.5),
                    **style,
                )
            if measure in self.calibrations:
                scores = np.linspace(points["score"].min(), points["score"].max(), 200)
                panel.plot(scores, self.calibrations[measure].on_host(scores), "k")
            elif error := self.calibration_errors.get(measure):
                title = textwrap.fill(f"No curve, as {error}.", _TITLE_WIDTH)
                panel.set_title(title, size="small")
            if panel_number == 1 and points["left_out"].any():
                panel.legend(fontsize="small")
        figure.supylabel("share correct", size="medium")
        return figure

    def groups_figure(self) -> "Figure":
        """Plot the figures with their intervals, for the first 30 groups."""
        groups, measures = (list(self.figures[name].unique()) for name in ("group", "measure"))
        groups = groups[:_MAX_PLOTTED_GROUPS]
        figure = create_figure(13, 1.7 + len(groups) * max(0.3, 0.11 * len(measures)))
        figure.suptitle(FIGURE_DEFINITIONS, size="small", wrap=True)
        panels = figure.subplots(1, len(FIGURES), sharey=True)
        for index, measure in enumerate(measures):
            rows = (
                self.figures[self.figures["measure"] == measure].set_index("group").reindex(groups)
            )
            y = np.arange(len(groups)) + 0.7 * ((index + 0.5) / len(measures) - 0.5)
            for panel, name in zip(panels, FIGURES, strict=True):
                panel.hlines(y, rows[f"{name}_low"], rows[f"{name}_high"], color=f"C{index}")
                panel.plot(rows[name], y, "o", ms=4, color=f"C{index}")
                panel.set_title(FIGURES[name], size="medium")
                panel.grid(True, alpha=0.3)
        panels[0].set_yticks(range(len(groups)), list(map(escape_label, groups)))
        panels[0].invert_yaxis()
        figure.legend(
            panels[0].lines,
            list(map(escape_label, measures)),
            loc="outside lower center",
            ncols=min(len(measures), 8),
        )
        return figure

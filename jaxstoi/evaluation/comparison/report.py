"""The result of a comparison: its tables for a paper, its figure, and its files."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxstoi.corpus.results import write_results
from jaxstoi.evaluation.comparison import typesetting
from jaxstoi.evaluation.comparison.summary import SUMMARY_COLUMNS
from jaxstoi.io.atomic import write_atomically
from jaxstoi.io.export import write_table
from jaxstoi.io.figures import create_figure, escape_label, save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCORES_FILE = "scores.csv"
REPORT_FILES = ("summary.csv", "worst.csv", "table.tex", "table.md", "gains.png")


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`: several systems on the same utterances.

    Attributes:
        scores: `score`'s table with the columns `system` and `utterance`. A missing output has a
            row with empty scores and an `error`.
        summary: A row for each system and metric, with `n`, `missing`, the `mean` from `low` to
            `high`, the `gain` over the baseline from `gain_low` to `gain_high`, and `p`. Intervals
            are at 95%, and `p` is corrected for the number of tests. With `by`, those columns
            follow, and the rows for all utterances come first.
        worst: For each system and metric, the ten utterances on which it gains least.
        baseline: The name of the system that gains are measured from.
        notes: Sentences on how files were paired, and on what was missing or left out.
        signs: By metric, 1 if a higher score is better, -1 if a lower one is, and 0 if not known.
        caption: Those notes without their examples and advice, for a paper's table.

    Example:
        >>> import pandas as pd
        >>> from jaxstoi import compare
        >>> noisy = pd.DataFrame({"utterance": ["a", "b", "c"], "stoi": [0.6, 0.7, 0.8]})
        >>> comparison = compare({"noisy": noisy, "enhanced": noisy.assign(stoi=[0.8, 0.8, 0.8])})
        >>> comparison.baseline, comparison.worst["utterance"].tolist()
        ('noisy', ['c', 'b', 'a'])
    """

    scores: pd.DataFrame
    summary: pd.DataFrame
    worst: pd.DataFrame
    baseline: str
    notes: list[str]
    signs: Mapping[str, int]
    caption: Sequence[str] = ()

    def __repr__(self) -> str:
        return "\n".join([self.summary.round(4).to_string(index=False), *self.notes])

    def by_condition(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield the name and the summary's rows for all utterances, and then for each condition."""
        labels = self.summary.iloc[:, len(SUMMARY_COLUMNS) :]
        size = len(self.summary[["system", "metric"]].drop_duplicates())
        for start in range(0, len(self.summary), size):
            name = ", ".join(f"{column} {cell}" for column, cell in labels.iloc[start].items())
            yield name if start else "all", self.summary.iloc[start : start + size]

    def _build_table(self) -> typesetting.Table:
        return typesetting.build_table(
            [*self.by_condition()], self.baseline, self.signs, self.caption
        )

    def to_latex(self) -> str:
        """Return the table of systems by metrics, for a document that uses the package booktabs."""
        return typesetting.format_latex(self._build_table())

    def to_markdown(self) -> str:
        """Return the table of systems by metrics, in Markdown."""
        return typesetting.format_markdown(self._build_table())

    def gains_figure(self) -> "Figure":
        """Draw each system's gain over the baseline and its interval, by metric and condition."""
        names = [escape_label(name) for name, _ in self.by_condition()]
        rows = self.summary[self.summary["system"] != self.baseline]
        metrics, systems = (list(rows[column].unique()) for column in ("metric", "system"))
        height = 1.6 + len(names) * max(0.35, 0.14 * len(systems))
        figure = create_figure(1.5 + 2.8 * len(metrics), min(height, 60))
        panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
        for panel, metric in zip(panels, metrics, strict=True):
            for index, system in enumerate(systems):
                gains = rows[(rows["metric"] == metric) & (rows["system"] == system)]
                y = np.arange(len(names)) + 0.6 * ((index + 0.5) / len(systems) - 0.5)
                panel.hlines(y, gains["gain_low"], gains["gain_high"], color=f"C{index}")
                panel.plot(gains["gain"], y, "osD"[index // 10 % 3], ms=4, color=f"C{index}")
            panel.axvline(0, color="k", lw=0.8)
            panel.set_title(escape_label(typesetting.get_heading(metric)), size="medium")
            panel.locator_params("x", nbins=4)
            panel.grid(True, alpha=0.3)
        panels[0].set_yticks(range(len(names)), names)
        panels[0].set_ylim(len(names) - 0.5, -0.5)
        label = f"Gain over {escape_label(self.baseline)}, with its 95% interval"
        figure.supxlabel(label, size="medium")
        lines, labels = panels[0].lines[:-1], list(map(escape_label, systems))
        figure.legend(lines, labels, loc="outside upper center", ncols=min(len(labels), 4))
        return figure

    def write(self, directory: Path) -> None:
        """Write all but the scores to a `directory` that exists, over any earlier files."""
        summary, worst, latex, markdown, figure = (directory / name for name in REPORT_FILES)
        write_table([self.summary], summary)
        write_results(self.worst.round(7), worst)
        for path, text in {latex: self.to_latex(), markdown: self.to_markdown()}.items():
            with write_atomically(path) as temporary_file:
                temporary_file.write_text(text, encoding="utf-8")
        save_figure(self.gains_figure(), figure)

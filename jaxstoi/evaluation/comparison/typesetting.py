"""A comparison's table of systems by metrics, in LaTeX and Markdown. Users' names stay text."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from jaxstoi.io.cells import escape_unprintable
from jaxstoi.metrics import registry

_SIGNIFICANCE_LEVEL = 0.05
_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the end of a row these would be read as its options, and the others join up.
    **{letter: f"{{{letter}}}" for letter in "[*`"},
}
# pdfLaTeX knows accented letters, but not these.
_GREEK = {chr(code): unicodedata.name(chr(code)).split()[-1].lower() for code in range(945, 970)}
_SYMBOLS = _GREEK | {"λ": "lambda", "\N{GREEK SMALL LETTER OMICRON}": "mathit{o}"}
_SYMBOLS |= {"Δ": "Delta", "≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"}
_LATEX |= {letter: f"$\\{name}$" for letter, name in _SYMBOLS.items()}


class Cell(NamedTuple):
    mean: str
    is_best: bool
    gain: str  # "" for the baseline
    is_significant: bool


type Row = Sequence[str | Cell]


class Table(NamedTuple):
    header: Row
    blocks: list[list[Row]]  # the rows of each condition
    caption: str


def get_heading(metric: str) -> str:
    return registry.METRICS[metric].heading if metric in registry.METRICS else metric


def count_decimals(summary: pd.DataFrame, metric: str) -> int:
    """Return 3 if the means of `metric` are up to 1, 2 if they are larger, and more if tiny."""
    largest = summary["mean"][summary["metric"] == metric].abs().max()
    return 2 if largest > 1 else 3 + sum(0 < largest < 10.0**-n for n in range(2, 9))


def build_table(
    conditions: Sequence[tuple[str, pd.DataFrame]],
    baseline: str,
    signs: Mapping[str, int],
    statements: Sequence[str],
) -> Table:
    """Lay out the summaries of `conditions`, of which the first is for all utterances."""
    overall, has_conditions = conditions[0][1], len(conditions) > 1
    decimals = {metric: count_decimals(overall, metric) for metric in overall["metric"]}
    has_missing = overall["missing"].any()

    def build_cell(row: Any) -> Cell | str:
        gain = "" if row.system == baseline else f"{row.gain:+.{decimals[row.metric]}f}"
        mean = f"{row.mean:.{decimals[row.metric]}f}"
        return Cell(mean, row.is_best, gain, row.p < _SIGNIFICANCE_LEVEL) if row.n else "-"

    def build_block(name: str, summary: pd.DataFrame) -> Iterator[Row]:
        signed = summary["mean"] * summary["metric"].map({n: s for n, s in signs.items() if s})
        summary = summary.assign(
            is_best=signed == signed.groupby(summary["metric"]).transform("max")
        )
        for index, (system, rows) in enumerate(summary.groupby("system", sort=False)):
            cells = [str(system), *map(build_cell, rows.itertuples())]
            if has_conditions:
                cells.insert(0, "" if index else f"{name} (n = {rows['n'].max():,})")
            yield [*cells, f"{rows['missing'].max():,}"] if has_missing else cells

    sentences = [
        f"Means over {overall['n'].max():,} utterances, with the gain over {baseline} in brackets",
        f"A star marks p < {_SIGNIFICANCE_LEVEL:g} in a paired t-test, with Holm's correction",
        *statements,
    ]
    header = ["System", *map(get_heading, decimals), *(["Missing"] if has_missing else [])]
    blocks = [list(build_block(*condition)) for condition in conditions]
    caption = escape_unprintable(". ".join(sentences) + ".")
    return Table(["Condition", *header] if has_conditions else header, blocks, caption)


def _format_rows(
    rows: Sequence[Row],
    escape_text: Callable[[str], str],
    format_cell: Callable[[Cell], str],
) -> list[list[str]]:
    return [
        [format_cell(c) if isinstance(c, Cell) else escape_text(escape_unprintable(c)) for c in row]
        for row in rows
    ]


def format_latex(table: Table) -> str:
    def escape_text(text: str) -> str:
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    def format_cell(cell: Cell) -> str:
        mean = rf"$\mathbf{{{cell.mean}}}$" if cell.is_best else f"${cell.mean}$"
        star = "^*" if cell.is_significant else ""
        return f"{mean} (${cell.gain}{star}$)" if cell.gain else mean

    blocks = (
        _format_rows(rows, escape_text, format_cell) for rows in ([table.header], *table.blocks)
    )
    body = ("\n".join(" & ".join(row) + r" \\" for row in block) for block in blocks)
    lines = [
        r"% This table needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{escape_text(table.caption)}}}",
        rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
        r"\toprule",
        "\n\\midrule\n".join(body),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def format_markdown(table: Table) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", text)

    def format_cell(cell: Cell) -> str:
        mean = f"**{cell.mean}**" if cell.is_best else cell.mean
        star = r"\*" if cell.is_significant else ""
        return f"{mean} ({cell.gain}{star})" if cell.gain else mean

    all_rows = [table.header, *(row for block in table.blocks for row in block)]
    header, *rows = _format_rows(all_rows, escape_text, format_cell)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([*lines, "", escape_text(table.caption), ""])

"""What `jaxstoi score` prints: the rows, and a summary of the result and of what needs action."""

import io
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from rich.console import Console

from jaxstoi.cli import tables
from jaxstoi.corpus.results import round_scores
from jaxstoi.corpus.schema import MODE_SUFFIX
from jaxstoi.evaluation.failures import apply_failure_rule
from jaxstoi.io.addresses import find_common_directory
from jaxstoi.io.cells import escape_unprintable, format_count
from jaxstoi.io.columns import WINDOW_COLUMNS
from jaxstoi.io.export import iterate_batches, write_text
from jaxstoi.metrics.registry import METRICS, SCORE_COLUMNS, WORST_STRETCH, format_hearing_note

_MAX_ROWS_WITH_OUTPUT = 40
_MAX_TABLE_ROWS = 2000  # more are printed as CSV
_MAX_EXAMPLES = 10


def _get_result_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns of `table` that this run computed. Those after `error` are metadata."""
    return list(table.columns)[: list(table.columns).index("error")]


def _get_score_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in _get_result_columns(table) if name in SCORE_COLUMNS]


def _print_rows(table: pd.DataFrame, console: Console) -> None:
    """Print the rows of `table` without their common directory. Errors follow in the summary."""
    paths = table["degraded"].fillna("").tolist()
    common_directory = find_common_directory(paths)[:-1]
    result_columns = _get_result_columns(table)
    decimals = dict.fromkeys(WINDOW_COLUMNS, 1) | dict.fromkeys(_get_score_columns(table), 4)
    decimals |= dict(zip(WORST_STRETCH, (4, 1, 1), strict=True))
    decimals |= {"seconds": 2, "coverage": 2, "channel": 0, "lag_ms": 1, "drift_ppm": 0}
    if "coverage" in result_columns and table["coverage"].min() == 1:
        del decimals["coverage"]
    shown = [name for name in decimals if name in result_columns]
    grid = tables.create_grid("degraded", [name.removeprefix("window_") for name in shown])
    if "order" in result_columns:
        paths = [f"{path} as {source}" for path, source in zip(paths, table["source"], strict=True)]
    for path, values in zip(paths, table[shown].itertuples(index=False), strict=True):
        name = escape_unprintable(path[len(common_directory) + 1 :] if common_directory else path)
        grid.add_row(name, *map(tables.format_number, values, map(decimals.__getitem__, shown)))
    if common_directory:
        console.print(f"In {escape_unprintable(common_directory)}:", soft_wrap=True)
    console.print(grid, "")


def _print_examples(rows: pd.DataFrame, details: pd.Series, limit: int, console: Console) -> None:
    for (_, row), detail in zip(rows.head(limit).iterrows(), details, strict=False):
        start = row.get("window_start")
        position = "" if pd.isna(start) else f" at {start:g} s"
        path = "(no file)" if pd.isna(row["degraded"]) else row["degraded"]
        console.print(escape_unprintable(f"  {path}{position}: {detail}"), soft_wrap=True)
    if len(rows) > limit:
        console.print(f"  and {len(rows) - limit:,} more: see the column {details.name}")


def _compute_mean_with_failures(
    table: pd.DataFrame, metric: str, missing_count: int
) -> tuple[int, float]:
    """Return the row count and the mean that `compare` gives, with `missing_count` more outputs."""
    floor = METRICS[metric].floor if metric in METRICS else 0.0
    counted = apply_failure_rule(table, metric, floor)
    source_count = table["source"].nunique() if "order" in _get_result_columns(table) else 1
    is_excluded = counted.is_excluded | (
        table["reference"].isna() if "reference" in table else False
    )
    is_excluded = is_excluded.groupby(np.arange(len(table)) // source_count).transform("any")
    values, absent_count = counted.values[~is_excluded], missing_count * source_count
    count = len(values) + absent_count
    return count, (values.sum() + floor * absent_count) / max(count, 1)


def _print_means(
    table: pd.DataFrame, missing_count: int, has_windows: bool, console: Console
) -> None:
    """Print each metric's mean in `table`, and also the one that `compare` gives if it differs."""
    rows, differs = [], False
    for name in _get_score_columns(table):
        values = table[name].dropna()
        count, mean = _compute_mean_with_failures(table, name, missing_count)
        figures = (values.mean(), values.median(), values.min(), values.max())
        cells = [name, f"{len(values):,}", *(tables.format_number(f, 4) for f in figures)]
        rows.append([*cells, f"{count:,}", tables.format_number(mean, 4)])
        differs |= count > 0 and rows[-1][-2:] != cells[1:3]
    headings, footnote = ["rows", "mean", "median", "min", "max"], ""
    if has_windows and (
        missing_count or table.reindex(columns=["window_end"]).isna().any(axis=None)
    ):
        footnote = "Missing or unreadable outputs have no windows here. `compare` counts them.\n"
    elif differs:
        headings += ["of", "mean*"]
        footnote = "* With failed outputs and missing parts counted as silence.\n"
    grid = tables.create_grid("", headings)
    for cells in rows:
        grid.add_row(*cells[: len(headings) + 1])
    console.print(grid)
    console.print(footnote)


def _print_summary(
    table: pd.DataFrame,
    source: dict[str, Any],
    has_windows: bool,
    max_error_count: int,
    console: Console,
) -> None:
    """Print the summary of one input, which `source` describes as in the table's `attrs`."""
    _print_means(table, source["missing"], has_windows, console)
    failed, seconds = table[table["error"].notna()], table["seconds"].sum()
    duration = f"{seconds:,.1f} s" if seconds < 3600 else f"{seconds / 3600:,.1f} h"
    console.print(
        f"{format_count(len(table), 'row')}, {duration} of audio, {len(failed):,} failed."
    )
    _print_examples(failed, failed["error"], max_error_count, console)
    for name in _get_score_columns(table):
        if (column := name + MODE_SUFFIX) in table and table[column].nunique() > 1:
            console.print(f"The mean of {name} mixes scales that differ: see the column {column}.")
    if source["paired_by"] != "relative path":
        console.print(
            escape_unprintable(f"The files were paired by {source['paired_by']}."), soft_wrap=True
        )
    if "order" in _get_result_columns(table):
        swapped = table["order"] != ",".join(table["source"].unique())
        console.print(
            f"In {swapped.mean():.0%} of the mixtures the outputs were put in another order."
        )
    if missing := source["missing"]:
        console.print(f"{missing:,} of the references have no output:")
        for path in source["first_missing"][:_MAX_EXAMPLES]:
            console.print(escape_unprintable(f"  {path}"), soft_wrap=True)
        if missing > _MAX_EXAMPLES:
            console.print(f"  and {missing - _MAX_EXAMPLES:,} more")
    if "suspected_lag_ms" in table and len(misaligned := table[table["suspected_lag_ms"].notna()]):
        console.print(
            f"{len(misaligned):,} of the pairs seem to be misaligned, which lowers their scores. "
            "To shift them, leave out --align never."
        )
        _print_examples(
            misaligned,
            misaligned["suspected_lag_ms"].map("lag of about {:.0f} ms".format),
            _MAX_EXAMPLES,
            console,
        )


def print_results(
    table: pd.DataFrame,
    output: Path | None,
    models: Collection[str],
    hearing: tuple[float, str | None],
    has_windows: bool,
    quiet: bool,
) -> None:
    """Print the rows as a table or as CSV, unless they are in a file and many; then the summary.

    `models` names the kinds of model that the user gave. `hearing` is the level of full scale, and
    any audiogram. With `quiet` there is no summary.
    """
    is_terminal = sys.stdout.isatty()
    as_csv = output is None and (not is_terminal or len(table) > _MAX_TABLE_ROWS)
    console = tables.create_console(stderr=as_csv)
    if as_csv:
        shown = (
            table.map(lambda v: escape_unprintable(v) if isinstance(v, str) else v)
            if is_terminal
            else table
        )
        cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")  # as in a manifest
        write_text(round_scores(iterate_batches(shown)), sys.stdout)
        sys.stdout.flush()
    elif is_terminal and (output is None or (len(table) <= _MAX_ROWS_WITH_OUTPUT and not quiet)):
        _print_rows(table, console)
    if quiet:
        return
    start, inputs = 0, table.attrs["inputs"]
    for source in inputs:
        if len(inputs) > 1:
            console.print(
                f"{escape_unprintable(source['name'] or 'The files that were named')}:",
                soft_wrap=True,
            )
        rows, start = table.iloc[start : start + source["rows"]], start + source["rows"]
        _print_summary(
            rows, source, has_windows, _MAX_EXAMPLES if as_csv or output else len(table), console
        )
        if len(inputs) > 1:
            console.print()
    entries = [METRICS[name] for name in METRICS if name in _get_score_columns(table)]
    advice = (entry.default_model_note for entry in entries if entry.model not in models)
    for text in filter(
        None, dict.fromkeys([format_hearing_note(_get_score_columns(table), *hearing), *advice])
    ):
        console.print(text)
    if output is not None:
        console.print(f"The table is in {escape_unprintable(output)}.", soft_wrap=True)

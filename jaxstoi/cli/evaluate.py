"""`jaxstoi evaluate`."""

import collections
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from jaxstoi.cli import options
from jaxstoi.cli.errors import exit_on_user_error, validate_output_path
from jaxstoi.io.cells import escape_unprintable, normalize_cell_text, parse_number

if TYPE_CHECKING:
    from jaxstoi.evaluation.report import EvaluationReport

_INTERVAL_LEGEND = "Below each figure are the two ends of its 95% interval."


def _print_report(report: "EvaluationReport") -> None:
    from jaxstoi.cli.tables import create_console, create_grid, format_number
    from jaxstoi.evaluation.report import FIGURE_DEFINITIONS, FIGURES

    console = create_console()
    for group, rows in report.figures.groupby("group", sort=False):
        if len(rows) < len(report.figures):
            console.print(escape_unprintable(group), style="bold")
        grid = create_grid("", ["points", *FIGURES.values()])
        for _, row in rows.iterrows():
            grid.add_row(
                escape_unprintable(row["measure"]),
                f"{row['points']:,}",
                *(format_number(row[n], 3) for n in FIGURES),
            )
            intervals = [
                [format_number(row[f"{n}_{end}"], 2).replace("0.", ".") for end in ("low", "high")]
                for n in FIGURES
            ]
            if any(low != "-" for low, _ in intervals):
                grid.add_row(
                    "",
                    "",
                    *("" if low == "-" else f"{low},{high}" for low, high in intervals),
                    style="dim",
                )
        console.print(grid, "")
    has_intervals = report.figures[[f"{name}_low" for name in FIGURES]].notna().any(axis=None)
    legend = f"{FIGURE_DEFINITIONS} {_INTERVAL_LEGEND}" if has_intervals else FIGURE_DEFINITIONS
    for note in (legend, *report.notes):
        console.print(escape_unprintable(note))


def _write_report(report: "EvaluationReport", output_directory: Path, overwrite: bool) -> None:
    """Write the table, plots and calibrations of `report` to `output_directory`."""
    from jaxstoi.io import figures
    from jaxstoi.io.export import write_table
    from jaxstoi.metrics.registry import METRICS

    table_path, scatter_path, groups_path = (
        output_directory / name for name in ("figures.csv", "scatter.png", "figures.png")
    )
    metric_names = [name for name in report.points if normalize_cell_text(name) in METRICS]
    calibrations_by_path = {
        output_directory / f"{normalize_cell_text(n)}.safetensors": report.calibrations.get(n)
        for n in metric_names
    }
    paths = (table_path, scatter_path, groups_path, *calibrations_by_path)
    for path in paths:
        validate_output_path(path, overwrite)
    write_table([report.figures], table_path)
    figures.save_figure(report.scatter_figure(), scatter_path)
    figures.save_figure(report.groups_figure(), groups_path)
    for path, calibration in calibrations_by_path.items():
        if calibration is None:
            path.unlink(missing_ok=True)  # an existing file is from an earlier table
        else:
            calibration.save(path)
    written_names = [path.name for path in paths if path.exists()]
    typer.echo(f"Wrote {', '.join(written_names)} in {escape_unprintable(output_directory)}.")
    if calibrations_by_path and not any(path.exists() for path in calibrations_by_path):
        typer.echo(
            "No calibration was written, for the reasons above. `jaxstoi train` needs none: it "
            "trains a network on the listeners' scores."
        )


def _parse_leave_out(pairs: list[str]) -> dict[str, list[str]]:
    """Return the values by column of `pairs`, each of the form `COLUMN=VALUE`."""
    values = collections.defaultdict(list)
    for pair in pairs:
        name, separator, value = pair.partition("=")
        if not separator:
            raise ValueError(f"--leave-out takes COLUMN=VALUE; got {pair!r}")
        values[name].append(value)
    return values


def _parse_edges(text: str) -> list[float]:
    edges = list(map(parse_number, text.split(",")))
    if any(map(math.isnan, edges)):
        raise ValueError(f"--ranges takes comma-separated numbers; got {text!r}")
    return edges


def evaluate(
    table: Annotated[
        Path,
        typer.Argument(
            help="Measures and listeners' scores, as `score` writes for a listening test."
        ),
    ],
    target: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="The listeners' scores. [default: score, or n_correct of n_trials]",
        ),
    ] = None,
    score_max: options.ScoreMax = None,
    measures: Annotated[
        list[str] | None,
        Option(
            "--measures",
            "-m",
            metavar="COLUMNS",
            help="Any numeric columns. [default: jaxstoi's metrics]",
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(metavar="COLUMNS", help="Average the rows that agree in these first."),
    ] = None,
    breakdown: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Also give figures for each value, or each 5 dB of an SNR."),
    ] = None,
    ranges: Annotated[
        str | None,
        Option(metavar="EDGES", help="Break it down by these ranges, such as -20,-5,0,20."),
    ] = None,
    leave_out: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="Do not fit the mapping on these rows."),
    ] = None,
    folds: Annotated[
        int, Option(min=1, metavar="N", help="Folds of the mapping's cross-validation; 1 for none.")
    ] = 10,
    resamples: Annotated[
        int, Option(min=0, metavar="N", help="Bootstrap resamples for the intervals.")
    ] = 1000,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Write the figures, plots and calibrations here.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Find how well each measure in a table predicts its listeners' scores."""
    import jaxstoi

    with exit_on_user_error(output=output):
        report = jaxstoi.evaluate(
            table,
            target=target,
            measures=",".join(measures) if measures else None,
            score_max=score_max,
            by=",".join(by or ()),
            breakdown=breakdown,
            ranges=None if ranges is None else _parse_edges(ranges),
            leave_out=_parse_leave_out(leave_out or []),
            folds=folds,
            resamples=resamples,
        )
        _print_report(report)
        if output:
            _write_report(report, output, overwrite)

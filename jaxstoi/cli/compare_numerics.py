"""`jaxstoi compare-numerics`."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from jaxstoi.cli import options
from jaxstoi.cli.errors import exit_on_user_error, validate_output_path
from jaxstoi.io.cells import escape_unprintable

if TYPE_CHECKING:
    from jaxstoi.numerics.report import NumericsReport


def _print_report(report: "NumericsReport") -> None:
    """Print a table for each precision in `report`, then its inputs, hardware and versions."""
    from jaxstoi.cli.tables import create_console, create_grid
    from jaxstoi.numerics.report import PRECISIONS

    console = create_console()
    for precision, table in report.tables().items():
        grid = create_grid(PRECISIONS[precision], list(table.columns))
        for stage, errors in table.iterrows():
            format_spec = ".0f" if stage == "kept frames" else ".1e"
            grid.add_row(
                str(stage), *("-" if math.isnan(e) else f"{e:{format_spec}}" for e in errors)
            )
        console.print(grid, "")
    console.print(
        "Errors are against NumPy in float64: absolute for scores, relative for arrays, and a "
        "count for kept frames. Gradients are against PyTorch's in float64, which match NumPy's "
        f"finite differences within {report.gradient_truth_error:.0e}. AVIntell is against its "
        "PyTorch twin in float64."
    )
    input_text = ", ".join(report.recordings)
    if len(report.recordings) < report.available:
        input_text += f" ({len(report.recordings)} of {report.available:,}; see --limit)"
    for label, text in {
        "Input": input_text,
        "Hardware": "; ".join(f"{key} on {name}" for key, name in report.hardware.items()),
        "Versions": ", ".join(map(" ".join, report.versions.items())),
    }.items():
        console.print(f"{label}: {escape_unprintable(text)}", soft_wrap=True)


def compare_numerics(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Clean speech: files, directories or manifests. [default: a built-in signal]",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Write numerics.json and numerics.png here."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of the tables.")] = False,
    limit: Annotated[int, Option(min=1, metavar="N", help="Use at most N recordings.")] = 4,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare XLA's and PyTorch's errors at each stage and precision. Needs PyTorch."""
    import jaxstoi
    from jaxstoi.io import figures
    from jaxstoi.io.atomic import write_atomically

    with exit_on_user_error(output=output):
        files = [output / f"numerics.{suffix}" for suffix in ("json", "png")] if output else []
        for file in files:
            validate_output_path(file, overwrite)
        report = jaxstoi.compare_numerics(paths or None, limit=limit, progress=sys.stderr.isatty())
        if as_json:
            typer.echo(report.to_json())
        else:
            _print_report(report)
        if files:
            with write_atomically(files[0]) as temporary_file:
                temporary_file.write_text(report.to_json() + "\n", encoding="utf-8")
            figures.save_figure(report.figure(), files[1])

"""`jaxstoi compare`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from jaxstoi.cli import options
from jaxstoi.cli.errors import exit_on_user_error
from jaxstoi.metrics import registry

if TYPE_CHECKING:
    from jaxstoi.evaluation.comparison.report import Comparison

_METRICS = (
    f"Any of {', '.join(registry.METRICS)}, with commas between. "
    f"[default: those of the result tables, or else {','.join(registry.COMPARISON_DEFAULTS)}]"
)


def _parse_system_argument(argument: str) -> str | tuple[str, str]:
    """Split NAME=PATH, unless `argument` is an existing path that has an equals sign."""
    name, sign, path = argument.partition("=")
    is_path = not sign or os.path.lexists(argument)
    return argument if is_path else (name, os.path.expanduser(path))  # noqa: PTH111


def _print_comparison(comparison: "Comparison", output: Path | None) -> None:
    from jaxstoi.cli import tables
    from jaxstoi.evaluation.comparison.typesetting import count_decimals
    from jaxstoi.io.cells import escape_unprintable, format_count

    console, conditions = tables.create_console(), list(comparison.by_condition())
    if not console.is_terminal:
        console.width = 200
    overall = conditions[0][1]
    missing_columns = ["missing"] if overall["missing"].any() else []
    for name, rows in conditions:
        count = rows["n"].max()
        title = format_count(count, "utterance")
        if len(conditions) > 1:
            title = f"{name}: {title}"
        console.print(escape_unprintable(title), soft_wrap=True)
        grid = tables.create_grid(
            "", ["mean", "95% interval", "gain", "95% interval", "p", *missing_columns]
        )
        for metric, metric_rows in rows.groupby("metric", sort=False):
            decimals = count_decimals(overall, str(metric))
            size = "" if metric_rows["n"].max() == count else f" (n = {metric_rows['n'].max():,})"
            grid.add_row(escape_unprintable(f"{metric}{size}"), style="bold")
            for row in metric_rows.to_dict("records"):
                cells = [
                    tables.format_number(row["mean"], decimals),
                    tables.format_interval(row["low"], row["high"], decimals),
                ]
                if row["system"] != comparison.baseline:
                    p = "<0.001" if row["p"] < 0.001 else tables.format_number(row["p"], 3)
                    gain = f"{row['gain']:+.{decimals}f}" if row["n"] else "-"
                    cells += [
                        gain,
                        tables.format_interval(row["gain_low"], row["gain_high"], decimals),
                        p,
                    ]
                cells += [""] * (5 - len(cells)) + [
                    f"{row[column]:,}" for column in missing_columns
                ]
                grid.add_row(escape_unprintable(f"  {row['system']}"), *cells)
        console.print(grid, "")
    lines = [f"Gains are over {comparison.baseline}, and p is corrected for the number of tests."]
    lines += comparison.notes
    if output:
        lines.append(f"The tables and the figure are in {output}.")
    for line in lines:
        console.print(escape_unprintable(line), soft_wrap=True)


def compare(
    systems: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]PATH...",
            help="Each system's directory, shards, manifest or result table, or a joint table.",
        ),
    ],
    reference: options.Reference = None,
    baseline: Annotated[
        str | None, Option(metavar="NAME", help="The system to gain over. [default: the first]")
    ] = None,
    metrics: Annotated[
        list[str] | None, Option("--metrics", "-m", metavar="NAMES", help=_METRICS)
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="Also give the table for each value of a column, or of `folder`.",
        ),
    ] = None,
    talker: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="Test over this column's groups, or `none`. "
            "[default: talker or speaker, if it has five or more values]",
        ),
    ] = None,
    conditions: Annotated[
        Path | None, Option(metavar="TABLE", help="More columns, with a row for each `utterance`.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Write the scores, tables and picture here."),
    ] = None,
    column: options.Column = None,
    pair_by: options.PairBy = None,
    sources: options.Sources = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    channel: options.Channel = None,
    align: options.Alignment = None,
    model: options.Models = None,
    audiogram: options.Audiogram = None,
    full_scale_db_spl: options.FullScale = registry.FULL_SCALE_DB_SPL,
    quiet: options.Quiet = False,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    num_processes: options.NumProcesses = None,
    process_id: options.ProcessId = None,
) -> None:
    """Compare systems on the same utterances: means, gains over a baseline, and p-values.

    A missing, broken or silent output counts as silence, so no system gains by failing.
    """
    import jaxstoi
    from jaxstoi.corpus.distributed import is_first_host
    from jaxstoi.corpus.preprocessing.workers import prestart_workers

    with exit_on_user_error(options.DISK_FULL_ADVICE if output else ""):
        hosts = options.build_hosts(distributed, coordinator, num_processes, process_id)
        if reference and Path(reference).is_dir():  # they then start while JAX is imported
            prestart_workers(len(systems) * len([*Path(reference).iterdir()]))
        comparison = jaxstoi.compare(
            list(map(_parse_system_argument, systems)),
            reference=reference,
            baseline=baseline,
            metrics=metrics or None,
            by=",".join(by or ()),
            talker=talker,
            conditions=conditions,
            columns=options.parse_columns(column),
            pair_by=pair_by,
            sources=sources,
            model=[options.load_model(path) for path in model or ()],
            audiogram=audiogram,
            full_scale_db_spl=full_scale_db_spl,
            channel=channel,
            align=align.value if align else None,
            output=output,
            resume=resume,
            overwrite=overwrite,
            hosts=hosts,
            progress=sys.stderr.isatty() and not quiet,
        )
        if is_first_host(hosts) and not (quiet and output):
            _print_comparison(comparison, output)

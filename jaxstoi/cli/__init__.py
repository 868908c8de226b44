"""The `jaxstoi` command. Commands import JAX only when they run, so `--help` is quick."""

from typing import Annotated

import typer

import jaxstoi
from jaxstoi.cli.compare import compare
from jaxstoi.cli.compare_numerics import compare_numerics
from jaxstoi.cli.evaluate import evaluate
from jaxstoi.cli.fit_model import fit_model
from jaxstoi.cli.inspect import inspect
from jaxstoi.cli.score import score
from jaxstoi.cli.train import train

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(score)
app.command()(compare)
app.command()(fit_model)
app.command()(train)
app.command()(evaluate)
app.command()(inspect)
app.command()(compare_numerics)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"jaxstoi {jaxstoi.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Speech-intelligibility measures: STOI, ESTOI, predicted STOI, NI-STOI, HASPI and others."""

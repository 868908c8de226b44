"""`jaxstoi fit-model`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxstoi.cli import options
from jaxstoi.cli.errors import exit_on_user_error, validate_output_path
from jaxstoi.io.cells import escape_unprintable


def fit_model(
    clean: Annotated[
        list[str], typer.Argument(help="Clean speech: files, directories, manifests or shards.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .safetensors file to write.")],
    components: Annotated[
        int, typer.Option(min=1, max=450, metavar="K", help="Components to keep.")
    ] = 1,
    column: options.Column = None,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
) -> None:
    """Fit NI-STOI's speech model on your own clean speech, for `score --model`."""
    from jaxstoi.training.speech_model import fit_files

    with exit_on_user_error(output=output):
        validate_output_path(output, overwrite)
        model = fit_files(
            clean, components, sys.stderr.isatty() and not quiet, options.parse_columns(column)
        )
        model.save(output)
    if quiet:
        return
    eigenvalue_fraction = model.eigenvalues[:components].sum() / model.eigenvalues.sum()
    typer.echo(
        f"Wrote {escape_unprintable(output)}: K = {components}, "
        f"{eigenvalue_fraction:.1%} of the eigenvalue sum."
    )

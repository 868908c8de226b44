"""`jaxstoi inspect`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from jaxstoi.cli import options
from jaxstoi.cli.errors import exit_on_user_error, validate_output_path
from jaxstoi.io.cells import escape_unprintable


def inspect(
    file: Annotated[
        str,
        typer.Argument(
            help="A recording, a speech model's .safetensors file, or `default` for ours."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The .png, .pdf or .svg file to write.")],
    reference: Annotated[
        str | None, Option("--reference", "-r", metavar="FILE", help="The clean speech.")
    ] = None,
    model: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A speech model or a STOI predictor.")
    ] = None,
    channel: options.Channel = None,
    align: options.Alignment = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw a recording's spectrogram, silence and scores by band and time, or a speech model."""
    import jaxstoi
    from jaxstoi.io import figures

    with exit_on_user_error(output=output):
        if output.suffix.lower() not in figures.SUFFIXES:
            raise ValueError(f"the output must end in {', '.join(figures.SUFFIXES)}; got {output}")
        validate_output_path(output, overwrite)
        figure = jaxstoi.inspect(
            jaxstoi.SpeechModel.default() if file == "default" else file,
            reference=reference,
            model=[options.load_model(path) for path in model or ()],
            channel=channel,
            align=align.value if align else "auto",
        )
        figures.save_figure(figure, output)
    typer.echo(f"Wrote {escape_unprintable(output)}.")

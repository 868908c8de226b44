"""`jaxstoi train`."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from jaxstoi.cli import options
from jaxstoi.cli.errors import exit_on_user_error
from jaxstoi.io.cells import escape_unprintable

if TYPE_CHECKING:
    from jaxstoi.training.avintell import TrainingResult


class Preset(enum.StrEnum):
    default = "default"
    paper = "paper"
    whisper = "whisper"
    mosa_net_plus = "mosa-net-plus"


def _print_results(result: "TrainingResult", output: Path) -> None:
    """Print the test statistics in `result`, and the path of the model in `output`."""
    from jaxstoi.cli.tables import create_console, create_grid, format_number

    console = create_console()
    grid = create_grid("On the test rows", ["rows", "LCC", "SRCC", "MSE"])
    for measure, row_count, *statistics in result.results.itertuples(index=False):
        grid.add_row(measure, f"{row_count:,}", *map(format_number, statistics, (3, 3, 4)))
    console.print(grid, "")
    errors = result.results.set_index("measure")["mse"]
    if (best_measure := errors.idxmin()) != "avintell":
        console.print(f"The network is not the best here: '{best_measure}' has a lower MSE.")
    best_epoch = result.history["validation_loss"].argmin() + 1
    model_path = escape_unprintable(output / "model.safetensors")
    console.print(
        f"The weights of epoch {best_epoch} are in {model_path}, for `score --model`.",
        soft_wrap=True,
    )


def train(
    manifest: Annotated[
        str, typer.Argument(help="A manifest or shards, with score or n_correct and n_trials.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="For the model, checkpoints and tables.")
    ],
    preset: Annotated[Preset | None, Option(help="The network's design and its schedule.")] = None,
    reference: Annotated[
        bool | None,
        Option(
            help="Give the model the clean signal. [default: if the manifest has it]",
            show_default=False,
        ),
    ] = None,
    convolutions: Annotated[
        int | None, Option(min=1, max=3, help="In each stage of a tower. [default: 1]")
    ] = None,
    encoder: Annotated[
        str | None,
        Option(
            metavar="WHISPER",
            help="For the presets whisper and mosa-net-plus: a size such as small, a name on the "
            "Hugging Face Hub, or a directory. [default: base]",
        ),
    ] = None,
    covariates: Annotated[
        list[str] | None,
        Option(metavar="COLUMNS", help="Give the model these columns too, such as mode,aided,pta."),
    ] = None,
    init: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Fine-tune this model. `default` is the shipped one, which predicts "
            "a speech recogniser, not people.",
        ),
    ] = None,
    split_by: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="Test on a fifth of the rows, as complete groups of this column. "
            "[default: follow the column split, or group by listener, talker or reference]",
        ),
    ] = None,
    score_max: options.ScoreMax = None,
    epochs: Annotated[
        int | None, Option(min=1, metavar="N", help="[default: the preset's]")
    ] = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Utterances in a step.")] = 32,
    learning_rate: Annotated[
        float | None, Option(metavar="RATE", help="[default: the preset's]")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="It does not change the test rows.")] = 0,
    column: options.Column = None,
    channel: options.Channel = None,
    align: options.Alignment = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    quiet: options.Quiet = False,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    num_processes: options.NumProcesses = None,
    process_id: options.ProcessId = None,
) -> None:
    """Train AVIntell on a listening test, and test it beside STOI and ESTOI."""
    import jaxstoi
    from jaxstoi.corpus.distributed import is_first_host

    with exit_on_user_error(". Free some space, then add --resume"):
        hosts = options.build_hosts(distributed, coordinator, num_processes, process_id)
        result = jaxstoi.train(
            manifest,
            output,
            preset=preset and preset.value,
            reference=reference,
            convolutions=convolutions,
            encoder=encoder,
            covariates=",".join(covariates or ()),
            init=init,
            split_by=split_by,
            score_max=score_max,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
            columns=options.parse_columns(column),
            channel=channel,
            align=align.value if align else None,
            resume=resume,
            overwrite=overwrite,
            hosts=hosts,
            progress=not quiet,
        )
        if is_first_host(hosts) and not quiet:
            _print_results(result, output)

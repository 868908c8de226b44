"""Options that several commands have."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxstoi.metrics import registry

if TYPE_CHECKING:
    from jaxstoi.corpus.distributed import Hosts

DISK_FULL_ADVICE = ". Finished rows are in the journal: free some space, then add --resume"
# By name, so that only the one that is needed is imported.
_MODEL_CLASS_NAMES = {kind: name for kind, (name, _) in registry.MODELS.items()} | {
    "calibration": "Calibration"
}


class Align(enum.StrEnum):
    auto = "auto"
    always = "always"
    never = "never"


Alignment = Annotated[
    Align | None,
    Option(help="When to shift a pair that is misaligned. [default: auto, on clear evidence]"),
]
Channel = Annotated[
    int | None, Option(metavar="N", help="The channel to use, from 0. [default: the better of two]")
]
Reference = Annotated[
    str | None,
    Option(
        "--reference",
        "-r",
        metavar="PATH",
        help="Clean speech: a directory, shards, or one file for all.",
    ),
]
PairBy = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        help="Pair the files in whose paths this finds the same text. [default: by path or name]",
    ),
]
Audiogram = Annotated[
    str | None,
    Option(
        metavar="LEVELS|NAME|FILE",
        help="Hearing loss: dB HL at 250 to 6,000 Hz, such as 20,25,35,45,55,60; N1 to N7 or S1 to "
        "S3; or Clarity's listeners.json, for a manifest with a column `listener`.",
    ),
]
FullScale = Annotated[
    float, Option(metavar="DB", help="The sound level of a signal whose RMS is 1.")
]
Column = Annotated[
    list[str] | None,
    Option(
        metavar="ROLE=NAME",
        help="The column of audio to take, as degraded=noisy or reference=clean. May be repeated.",
    ),
]
Quiet = Annotated[
    bool, Option("--quiet", "-q", help="Print no progress or summary: only results and errors.")
]
Sources = Annotated[
    str | None,
    Option(
        metavar="NAMES", help="Separated sources, such as s1,s2: subdirectories or else channels."
    ),
]
Models = Annotated[
    list[Path] | None,
    Option(
        metavar="FILE",
        help="A metric's model in place of the default, or a Whisper such as openai/whisper-small.",
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Resume = Annotated[bool, Option("--resume", help="Finish the stopped run that has this output.")]
Distributed = Annotated[
    bool, Option("--distributed", help="Share the run among the tasks of Slurm or Open MPI.")
]
Coordinator = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Or share it by hand: where process 0 listens.")
]
NumProcesses = Annotated[int | None, Option(metavar="N", help="How many processes share it.")]
ProcessId = Annotated[int | None, Option(metavar="N", help="Which of them this is, from 0.")]
ScoreMax = Annotated[
    float | None, Option(metavar="TOP", help="The top of the scores' scale, unless it is 1.")
]


def load_model(path: Path) -> Any:
    """Load the model at `path`: of the kind that its file states, or a Whisper's encoder."""
    import jaxstoi
    from jaxstoi.io import weights

    if (path / "config.json").is_file() or path.as_posix().startswith("openai/whisper-"):
        return jaxstoi.WhisperEncoder.load(path.as_posix())
    if (kind := weights.read_kind(path)) not in _MODEL_CLASS_NAMES:
        raise ValueError(
            f"{path} is not a model that this jaxstoi knows: its kind is {kind!r}. Give --model a "
            "file from `jaxstoi train` or `jaxstoi fit-model`, or a Whisper model's directory"
        )
    return getattr(jaxstoi, _MODEL_CLASS_NAMES[kind]).load(path)


def parse_columns(column_options: list[str] | None) -> dict[str, str]:
    """Return the argument `columns` for `column_options`, each of which is ROLE=NAME."""
    pairs = [option.partition("=")[::2] for option in column_options or ()]
    if len(dict(pairs)) < len(pairs):
        raise ValueError(
            "--column was given twice for one role: name one column for degraded, and one for "
            "reference"
        )
    return dict(pairs)


def build_hosts(
    distributed: bool, coordinator: str | None, count: int | None, index: int | None
) -> "Hosts | None":
    from jaxstoi.corpus.distributed import Hosts

    hosts = Hosts(coordinator, count, index)
    return hosts if distributed or hosts != Hosts() else None

"""The time to the first result, including process start-up, compared with a pystoi script."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import material
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import SCRIPT, build_python_run
from benchmarks.timing import Job, Run, format_ratios, measure_paired_speeds, time_call

_COMMAND = ("-m", "jaxstoi", "score", "noisy")
_PROGRAMS = {
    "script": ("-c", SCRIPT.format(package="jaxstoi")),
    "stoi": (*_COMMAND, "-r", "clean", "-m", "stoi"),
    "default": (*_COMMAND, "-r", "clean"),
    "no-reference": _COMMAND,
    "help": ("-m", "jaxstoi", "--help"),
}


def _build_run(directory: Path, program: str, cache_state: str) -> Run:
    """Return a run of `program` whose cache is filled already, or is empty at every call."""
    arguments = _PROGRAMS[program]
    if cache_state == "empty":
        return lambda: build_python_run(
            directory, *arguments, cache=tempfile.mkdtemp(dir=directory)
        )()
    run = build_python_run(directory, *arguments)
    time_call(run)
    return run


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument(
        "--programs",
        nargs="+",
        default=["script", "stoi"],
        choices=_PROGRAMS,
        help="the script with its import swapped, or the command with these metrics or options",
    )
    parser.add_argument("--count", type=int, default=1, help="one pair of 4 s, or many of 1 to 8 s")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    speech, rng = material.load_clean_speech(arguments.speech), np.random.default_rng(4)
    durations = [4] if arguments.count == 1 else rng.uniform(1, 8, arguments.count)
    print(f"{material.describe_machine()}; pairs: {arguments.count}\n")
    print_header(["Program", "Cache"], ["Seconds", "pystoi's", "x pystoi's time"])
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        material.write_pairs(directory, (material.make_pair(speech, s, rng) for s in durations))
        peer_job = Job(build_python_run(directory, "-c", SCRIPT.format(package="pystoi")))
        time_call(peer_job.run)  # reads its modules into the page cache
        for program, cache_state in itertools.product(arguments.programs, ("filled", "empty")):
            job = Job(_build_run(directory, program, cache_state))
            speeds = measure_paired_speeds(job, peer_job, arguments.rounds)
            label = " ".join(_PROGRAMS[program][1:]) if program != "script" else "A script"
            print_row(
                label, cache_state, *speeds.format_durations(), format_ratios(1 / speeds.ratios)
            )


if __name__ == "__main__":
    main()

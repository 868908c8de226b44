"""STOI and ESTOI of the same pairs in each stored form, and the memory of shards and generators."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxstoi
from benchmarks import material
from benchmarks.processes import build_python_run, measure_peak_memory
from benchmarks.stored_forms import FORMS
from benchmarks.timing import time_alternately

_METRICS = "stoi,estoi"
_GENERATOR_SCRIPT = """
import sys, numpy as np, jaxstoi
signals = np.random.default_rng(0).normal(size=(16, 32000)).astype(np.float32)
items = (signals[n % 16].copy() for n in range(int(sys.argv[1])))
jaxstoi.score(items, sample_rate=16000)
"""


def score_in_process(score_arguments: dict[str, Any]) -> pd.Series:
    return jaxstoi.score(**score_arguments, metrics=_METRICS)["stoi"]


def build_command(score_arguments: dict[str, Any]) -> list[str]:
    columns = (
        f"--column={role}={name}" for role, name in score_arguments.get("columns", {}).items()
    )
    reference = ["-r", score_arguments["reference"]] if "reference" in score_arguments else []
    options = f"-m {_METRICS} -o out.csv --overwrite".split()
    return ["-m", "jaxstoi", "score", score_arguments["degraded"], *reference, *columns, *options]


def print_speeds(
    directory: Path, forms: dict[str, Any], audio_seconds: float, round_count: int
) -> None:
    function_runs = {
        name: functools.partial(score_in_process, score_arguments)
        for name, score_arguments in forms.items()
    }
    command_runs = {
        name: build_python_run(directory, *build_command(score_arguments))
        for name, score_arguments in forms.items()
    }
    for run in (*function_runs.values(), command_runs["Folders"]):  # compiles
        run()
    function_seconds, scores = time_alternately(function_runs, round_count)
    command_seconds, _ = time_alternately(command_runs, round_count)
    print("| Form | x real time | Of the folders' speed | Command: seconds | Of theirs | Error |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in forms:
        function_ratio, command_ratio = (
            times["Folders"] / times[name] for times in (function_seconds, command_seconds)
        )
        error = np.nanmax(abs(scores[name] - scores["Folders"]))
        print(
            f"| {name} | {audio_seconds / function_seconds[name]:,.0f} | {function_ratio:.0%} "
            f"| {command_seconds[name]:.1f} | {command_ratio:.0%} | {error:.0e} |"
        )


def print_memory(directory: Path, forms: dict[str, Any], audio_seconds: float) -> None:
    """Print the peak memory for shards, with symbolic links that simulate a larger corpus."""
    print("\n| Input | Seconds | Peak GiB | Exit status |\n|---|--:|--:|--:|")
    for name, kind in [("Tar shards", "tar"), ("Parquet shards", "parquet")]:
        for hours in (2, 20) if name in forms else ():
            (link_directory := directory / f"{kind}{hours}").mkdir()
            for copy_index in range(max(1, round(hours * 3600 / audio_seconds))):
                for shard in (directory / kind).iterdir():
                    (link_directory / f"{copy_index}-{shard.name}").symlink_to(shard)
            arguments = build_command(forms[name] | {"degraded": str(link_directory)})
            print(
                f"| {name}, {hours} hours | {measure_peak_memory(directory, *arguments)} |",
                flush=True,
            )
    for count in (10_000, 100_000):
        cells = measure_peak_memory(directory, "-c", _GENERATOR_SCRIPT, str(count))
        print(f"| A generator of {count:,} arrays of 2 s | {cells} |", flush=True)


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--count", type=int, default=2000, help="pairs of 1.2 to 6 s")
    parser.add_argument("--suffix", default="flac")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--forms", nargs="*", default=[""], help="the beginnings of their names")
    parser.add_argument("--memory", action="store_true", help="measure that too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        speech, rng = material.load_clean_speech(arguments.speech), np.random.default_rng(4)
        durations = rng.uniform(1.2, 6, arguments.count)
        pairs = (material.make_pair(speech, seconds, rng) for seconds in durations)
        material.write_pairs(directory, pairs, suffix=arguments.suffix)
        selected_prefixes = ("Folders", *arguments.forms)
        forms = {
            name: write_form(directory)
            for name, write_form in FORMS.items()
            if name.startswith(selected_prefixes)
        }
        print(f"{material.describe_machine()}\n{durations.sum() / 3600:.2f} hours\n")
        print_speeds(directory, forms, durations.sum(), arguments.rounds)
        if arguments.memory:
            print_memory(directory, forms, durations.sum())


if __name__ == "__main__":
    main()

"""Peak memory and time of `jaxstoi score` on one long pair of files, and on long manifests.

Memory is that of the command and its workers together, with shared pages counted once.
"""

import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import material
from benchmarks.processes import measure_peak_memory


def print_memory_row(label: str, directory: Path, arguments: str) -> None:
    command = f"-m jaxstoi score {arguments} -o out.csv --overwrite".split()
    print(f"| {label} | {measure_peak_memory(directory, *command)} |", flush=True)


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--hours", type=float, default=3.0)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    speech, rng = material.load_clean_speech(arguments.speech), np.random.default_rng(3)
    print(material.describe_machine())
    print("\n| Input | Seconds | Peak GiB | Exit status |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with (
            soundfile.SoundFile(directory / "x.flac", "w", material.RATE, 1) as clean,
            soundfile.SoundFile(directory / "y.flac", "w", material.RATE, 1) as noisy,
        ):
            for _ in range(round(arguments.hours * 360)):
                for file, samples in zip(
                    (clean, noisy), material.make_pair(speech, 10, rng), strict=True
                ):
                    file.write(samples.clip(-1, 1))
        print_memory_row(
            f"one pair of {arguments.hours:g} hours", directory, "y.flac --reference x.flac"
        )
        for metrics in ("si_sdr", "avintell", "srmr,srmr_norm"):
            print_memory_row(
                f"the pair, {metrics}", directory, f"y.flac --reference x.flac -m {metrics}"
            )
        print_memory_row("its degraded file alone", directory, "y.flac")

        stems = [f"corpus/talker_{index % 10}/utterance_{index:04}" for index in range(100)]
        for stem in stems:
            (directory / stem).parent.mkdir(parents=True, exist_ok=True)
            for side, samples in zip("xy", material.make_pair(speech, 1, rng), strict=True):
                soundfile.write(
                    directory / f"{stem}_{side}.wav", samples.clip(-1, 1), material.RATE
                )
        for row_count in arguments.rows:
            with (directory / "list.csv").open("w") as file:
                file.write("degraded,reference,id\n")
                file.writelines(
                    f"{stems[n % 100]}_y.wav,{stems[n % 100]}_x.wav,row{n}\n"
                    for n in range(row_count)
                )
            print_memory_row(f"manifest of {row_count:,} pairs of 1 s", directory, "list.csv")


if __name__ == "__main__":
    main()

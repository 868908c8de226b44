"""STOI and ESTOI of FLAC pairs, end to end: `jaxstoi score`, a pystoi pool, and decoding only."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import material
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import build_python_run
from benchmarks.timing import Job, measure_paired_speeds, time_call

# What a pystoi user would write. With the argument "decode" it skips the scoring.
_POOL_SCRIPT = """
import csv, multiprocessing, os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import soundfile
if sys.argv[1] == "score":
    import pystoi

def process_pair(name):
    if sys.argv[1] == "decode":
        return [len(soundfile.read(f"{s}/{name}", dtype="int16")[0]) for s in ("clean", "noisy")]
    (x, rate), (y, _) = soundfile.read(f"clean/{name}"), soundfile.read(f"noisy/{name}")
    return pystoi.stoi(x, y, rate), pystoi.stoi(x, y, rate, extended=True)

if __name__ == "__main__":
    with multiprocessing.Pool() as pool, open(f"{sys.argv[1]}.csv", "w") as file:
        csv.writer(file).writerows(pool.imap(process_pair, sorted(os.listdir("noisy")), 8))
"""
_COMMAND = "-m jaxstoi score noisy --reference clean -m stoi,estoi -o ours.csv --overwrite"


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--hours", type=float, default=5.0)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    speech, rng = material.load_clean_speech(arguments.speech), np.random.default_rng(2)
    durations = rng.uniform(2, 12, round(arguments.hours * 3600 / 7))
    print(material.describe_machine())
    print(f"{len(durations):,} pairs, {durations.sum() / 3600:.2f} hours\n")
    print_header(["Peer"], ["`jaxstoi score`: x real time", "The peer's", "x the peer"])
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        material.write_pairs(directory, (material.make_pair(speech, s, rng) for s in durations))
        (directory / "pool.py").write_text(_POOL_SCRIPT)
        job = Job(build_python_run(directory, *_COMMAND.split()), durations.sum())
        first_seconds = time_call(job.run)[0]
        for label, task in {"pystoi pool": "score", "decoding alone": "decode"}.items():
            peer_job = job._replace(run=build_python_run(directory, "pool.py", task))
            print_row(label, *measure_paired_speeds(job, peer_job, arguments.rounds).format_cells())
        expected = pd.read_csv(directory / "score.csv", header=None).to_numpy()
        actual = pd.read_csv(directory / "ours.csv")[["stoi", "estoi"]].to_numpy()
    errors = np.abs(actual - expected).max(1)
    print(f"\nWith an empty cache: {job.amount / first_seconds:,.0f} times real time.")
    print(f"Largest error {np.nanmax(errors):.1e}; {np.sum(errors > 1e-5)} pairs over 1e-5.")


if __name__ == "__main__":
    main()

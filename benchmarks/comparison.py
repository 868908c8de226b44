"""Four systems by STOI, ESTOI and SI-SDR, end to end: `jaxstoi compare` and a pool of peers."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from benchmarks import material
from benchmarks.markdown import print_header, print_row
from benchmarks.processes import build_python_run
from benchmarks.timing import Job, format_ratios, measure_paired_speeds, time_call

# The gain of the residual noise in each system's output.
_SYSTEMS = {"noisy": 1.0, "first": 0.5, "second": 0.3, "third": 0.2}
# What a user of pystoi and fast_bss_eval would write. It reads each reference once.
_POOL_SCRIPT = f"""
import csv, multiprocessing, os, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import pystoi, soundfile
sys.modules["torch"] = None  # fast_bss_eval would spend a second importing it
import fast_bss_eval.numpy
del sys.modules["torch"]

def score_utterance(name):
    (x, rate), rows = soundfile.read("clean/" + name), []
    for system in {list(_SYSTEMS)}:
        y = soundfile.read(system + "/" + name)[0]
        ratio = fast_bss_eval.numpy.si_sdr(x[None], y[None])[0]
        rows += [pystoi.stoi(x, y, rate), pystoi.stoi(x, y, rate, extended=True), ratio]
    return rows

if __name__ == "__main__":
    with multiprocessing.Pool() as pool, open("pool.csv", "w") as file:
        csv.writer(file).writerows(pool.imap(score_utterance, sorted(os.listdir("clean")), 4))
"""
_COMMAND = f"-m jaxstoi compare {' '.join(_SYSTEMS)} --reference clean"


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--count", type=int, default=824, help="utterances of 1.5 to 4.5 s")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, rng = parser.parse_args(), np.random.default_rng(3)
    speech = material.load_clean_speech(arguments.speech)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for index in range(arguments.count):
            x, y = material.make_pair(speech, rng.uniform(1.5, 4.5), rng)
            for system, noise_gain in ({"clean": 0.0} | _SYSTEMS).items():
                (directory / system).mkdir(exist_ok=True)
                samples = (x + noise_gain * (y - x)).clip(-1, 1)
                soundfile.write(directory / system / f"{index:04}.wav", samples, material.RATE)
        (directory / "pool.py").write_text(_POOL_SCRIPT)
        job, output_job, peer_job = (
            Job(build_python_run(directory, *command.split()))
            for command in (_COMMAND, f"{_COMMAND} -o out --overwrite", "pool.py")
        )
        first_seconds = time_call(job.run)[0]
        speeds = measure_paired_speeds(job, peer_job, arguments.rounds)
        output_speeds = measure_paired_speeds(output_job, job, arguments.rounds)
        actual = pd.read_csv(directory / "out" / "scores.csv")[
            ["stoi", "estoi", "si_sdr"]
        ].to_numpy()
        expected = pd.read_csv(directory / "pool.csv", header=None).to_numpy()

    print(f"{material.describe_machine()}\n")
    print_header(["Program", "Baseline"], ["Seconds", "The baseline's", "x the baseline"])
    for labels, paired in {
        ("`jaxstoi compare`", "The pool"): speeds,
        ("The same with `-o`", "Without `-o`"): output_speeds,
    }.items():
        print_row(*labels, *paired.format_durations(), format_ratios(paired.ratios))
    print(f"\nThe first run, with an empty cache, took {first_seconds:.1f} s.")
    errors = np.abs(actual - expected.reshape(-1, len(_SYSTEMS), 3).swapaxes(0, 1).reshape(-1, 3))
    print("Largest errors: STOI {:.0e}, ESTOI {:.0e}, SI-SDR {:.0e}".format(*np.nanmax(errors, 0)))


if __name__ == "__main__":
    main()

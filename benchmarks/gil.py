"""How long `jaxstoi score` holds the GIL for each pair of FLAC files of 2 to 12 s. Needs py-spy.

A short and a long manifest are scored, and their difference excludes the start-up.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import material

_FILE_COUNT, _SAMPLES_PER_SECOND = 300, 500
# Each job has over 10,000 rows, so that all use the programs that the first one compiles.
_ROW_COUNTS = (10_500, 10_500, 25_500)


def _measure_gil_seconds(directory: Path, row_count: int) -> float:
    """Return the seconds for which the parent process holds the GIL to score `row_count` rows."""
    names = (f"{index % _FILE_COUNT:06}.flac" for index in range(row_count))
    lines = ["degraded,reference", *(f"noisy/{name},clean/{name}" for name in names)]
    (directory / "list.csv").write_text("\n".join(lines))
    profiler_command = (
        f"py-spy record --gil --nonblocking -r {_SAMPLES_PER_SECOND} -f raw -o spy.txt --".split()
    )
    score_command = "-m jaxstoi score list.csv -m stoi,estoi -o t.csv --overwrite"
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / "cache")}
    options = {"cwd": directory, "env": environment, "capture_output": True, "text": True}
    stdout = subprocess.run(
        [*profiler_command, sys.executable, *score_command.split()], check=False, **options
    ).stdout
    # A sample that could not be read is counted as if the GIL had been held.
    sample_count, error_count = (
        int(stdout.split(label)[-1].split()[0]) for label in ("Samples:", "Errors:")
    )
    return (sample_count + error_count) / _SAMPLES_PER_SECOND


def main() -> None:
    speech = material.load_clean_speech(material.create_parser(__doc__).parse_args().speech)
    rng = np.random.default_rng(2)
    with tempfile.TemporaryDirectory() as name:
        pairs = (material.make_pair(speech, s, rng) for s in rng.uniform(2, 12, _FILE_COUNT))
        material.write_pairs(Path(name), pairs)
        # The first run fills the cache.
        _, short_seconds, long_seconds = (
            _measure_gil_seconds(Path(name), row_count) for row_count in _ROW_COUNTS
        )
    print(material.describe_machine())
    pair_count = _ROW_COUNTS[2] - _ROW_COUNTS[1]
    print(f"{(long_seconds - short_seconds) / pair_count * 1e6:.0f} microseconds a pair")


if __name__ == "__main__":
    main()

"""How fast the host can feed an accelerator: the engine with transfer and program stubbed out.

The layout is that of an 80 GB GPU, on any machine. With `--real`, nothing is stubbed,
and the rates are compared with that of a plain transfer to this machine's device.
"""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np

import jaxstoi
from benchmarks import material
from benchmarks.timing import time_alternately
from jaxstoi.engine import chunks, devices
from jaxstoi.engine.measure import Measure


def _score_chunk_stub(
    samples: object, items: object, params: object, measure: Measure, shape: chunks.ChunkShape
) -> dict[tuple[tuple[int, str], ...], np.ndarray]:
    """Return scores and extras of 1 and failure flags of 0, packed like `score_chunk`'s result."""
    names = measure.columns, measure.columns, measure.extras(None)
    keys = tuple((part, name) for part, part_names in enumerate(names) for name in part_names)
    values = [[np.float32(0 if part == 1 else 1)] for part, _ in keys]
    return {keys: np.repeat(values, shape.row_count, 1)}


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--count", type=int, default=4096, help="utterances of 4 s")
    parser.add_argument("--real", action="store_true")
    arguments, rate, rng = parser.parse_args(), material.RATE, np.random.default_rng(0)
    x, y = rng.standard_normal((2, arguments.count, 4 * rate), np.float32)
    y += x  # unrelated pairs would be searched for a lag
    lengths = rng.integers(2 * rate, 6 * rate, arguments.count)
    reference_list, degraded_list = (
        [np.resize(s, n) for s, n in zip(side, lengths, strict=True)] for side in (x, y)
    )
    score, copy_buffer = functools.partial(jaxstoi.score, sample_rate=rate), np.ones_like(y)

    def copy_samples() -> int:
        if arguments.real:
            return jax.device_put(y).block_until_ready().size
        np.copyto(copy_buffer, y)
        return 0

    # Each key is a label and the number of signals that the run transfers.
    runs = {
        ("A plain transfer" if arguments.real else "A plain memory copy", 1): copy_samples,
        ("`ni_stoi`, one batch", 1): lambda: jaxstoi.ni_stoi(y, rate),
        ("`stoi`, one batch", 2): lambda: jaxstoi.stoi(x, y, rate),
        ("`score` of STOI, one batch", 2): lambda: score(y, reference=x, metrics="stoi").stoi,
        ("`score` of NI-STOI, a list of 2 to 6 s", 1): lambda: (
            score(degraded_list, metrics="ni_stoi").ni_stoi
        ),
        ("`score` of STOI, lists", 2): lambda: (
            score(degraded_list, reference=reference_list, metrics="stoi").stoi
        ),
    }
    with contextlib.ExitStack() as stubs:
        if not arguments.real:
            layout = devices.build_accelerator_layout(tuple(jax.local_devices()[:1]), memory=60e9)
            stubs.enter_context(mock.patch.object(devices, "get_local_layout", lambda: layout))
            stubs.enter_context(mock.patch.object(chunks, "score_chunk", _score_chunk_stub))
        for run in runs.values():
            run()
        seconds, _ = time_alternately(runs, 5)

    baseline_seconds = next(iter(seconds.values()))
    print(f"{material.describe_machine()}; {jax.devices()[0].device_kind}\n")
    print("| Call | x real time | Bytes a second, against the plain one |\n|---|--:|--:|")
    for (name, signal_count), run_seconds in seconds.items():
        speed = 4 * arguments.count / run_seconds
        print(f"| {name} | {speed:,.0f} | {signal_count * baseline_seconds / run_seconds:.2f} |")


if __name__ == "__main__":
    main()

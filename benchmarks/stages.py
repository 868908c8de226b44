"""The time of each stage of STOI through `score`, and its lower bound on the current machine.

The pipeline is timed with one more stage each time, and a stage's time is the difference. The lower
bound ("Floor") is the counted operations at the rate of a large matrix product, or the counted
bytes at the rate of a large copy, on all cores.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np

import jaxstoi
from benchmarks import material
from benchmarks.timing import Run, time_alternately
from jaxstoi.dsp.envelopes import BAND_COUNT
from jaxstoi.dsp.frames import FRAME_SIZE, HOP
from jaxstoi.dsp.numerics import matmul
from jaxstoi.dsp.resample import RATE
from jaxstoi.dsp.segments import SEGMENT_FRAMES
from jaxstoi.dsp.spectra import BINS, DFT_SIZE
from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.executables import cached_jit
from jaxstoi.engine.processes import count_cores
from jaxstoi.engine.threads import thread_map
from jaxstoi.metrics.stoi.front_end import FrontEnd, MetricMean, StoiMetric
from jaxstoi.metrics.stoi.scorer import Scorer
from jaxstoi.metrics.stoi.stoi import STOI

_MATRIX_SIZE, _COPY_BYTES = 1024, 2**26
_TAPS_PER_SAMPLE = 72.5  # of the resampler's filter, for each sample at the higher of the two rates
_OPERATIONS_PER_SEGMENT_VALUE = 14  # three norms, the clipping, two means and the product


def _score_envelopes_only(front_end: FrontEnd, params: None) -> MetricMean:
    speech = front_end("reference")
    return speech.average_correlations(
        (speech.reference_envelopes * speech.degraded_envelopes)[:, SEGMENT_FRAMES - 1 :]
    )


def _run_pipeline(
    metrics: tuple[StoiMetric, ...], reference: np.ndarray, degraded: np.ndarray, sample_rate: int
) -> np.ndarray:
    """Compute `metrics`, and return the number of speech frames in each pair."""
    measure = Scorer(metrics, activity_roles=("reference",)).get_measure()
    (seconds,) = score_arrays(
        measure, {"reference": reference, "degraded": degraded}, sample_rate
    ).extras.values()
    return np.asarray(seconds) * RATE / HOP


def _make_parallel_run(function: Callable[[int], object]) -> Run:
    return lambda: len(list(thread_map(function, range(count_cores()), count_cores())))


def main() -> None:
    arguments, x, y = material.parse_pairs(material.create_parser(__doc__), count=128)
    rate, seconds, core_count = arguments.rate, len(x) * arguments.seconds, count_cores()
    no_metrics, square = (), jax.numpy.ones((_MATRIX_SIZE, _MATRIX_SIZE))
    product, buffers = cached_jit()(matmul), np.ones((core_count, 2, _COPY_BYTES), np.uint8)
    runs = {
        "Batching and silence removal": functools.partial(_run_pipeline, no_metrics, x, y, RATE),
        "Resampling": functools.partial(_run_pipeline, no_metrics, x, y, rate),
        "Spectra and band sums": functools.partial(
            _run_pipeline, (STOI._replace(function=_score_envelopes_only),), x, y, rate
        ),
        "Segments": functools.partial(_run_pipeline, (STOI,), x, y, rate),
        "Copying lists, checking the alignment, rows and the table": lambda: jaxstoi.score(
            list(y), reference=list(x), sample_rate=rate, metrics="stoi"
        )["stoi"],
        "product": _make_parallel_run(lambda _: product(square, square).block_until_ready()),
        "copy": _make_parallel_run(lambda core: np.copyto(*buffers[core])),
    }
    for run in runs.values():
        run()
    times, results = time_alternately(runs, arguments.rounds)
    flops, bandwidth = (
        core_count * 2 * _MATRIX_SIZE**3 / times.pop("product"),
        core_count * _COPY_BYTES / times.pop("copy"),
    )

    frame_count = results["Segments"].sum()
    operations_per_frame = FRAME_SIZE + 2.5 * DFT_SIZE * np.log2(DFT_SIZE) + 4 * len(BINS)
    stage_costs = [
        (seconds * RATE / HOP * 3 * FRAME_SIZE, x.nbytes + y.nbytes),
        (2 * seconds * 2 * _TAPS_PER_SAMPLE * max(rate, RATE), 0),
        (2 * frame_count * operations_per_frame, 0),
        (
            (frame_count - SEGMENT_FRAMES * len(x))
            * BAND_COUNT
            * SEGMENT_FRAMES
            * _OPERATIONS_PER_SEGMENT_VALUE,
            0,
        ),
        (0, 0),
    ]
    print(material.describe_run(arguments, jax.devices()[0].device_kind))
    print(f"{flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s. For each second of audio:\n")
    print("| Stage | Microseconds | Share | MFLOP | kB from memory | Floor |\n|---|" + "--:|" * 5)
    stage_times = np.diff([0, *times.values()])
    for name, time, (operations, byte_count) in zip(times, stage_times, stage_costs, strict=True):
        floor = max(operations / flops, byte_count / bandwidth)
        print(
            f"| {name} | {time / seconds * 1e6:.1f} | {time / stage_times.sum():.0%} | "
            f"{operations / seconds / 1e6:.2f} | {byte_count / seconds / 1e3:.0f} | "
            f"{floor / seconds * 1e6:.1f} |"
        )


if __name__ == "__main__":
    main()

"""`jaxstoi score`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from jaxstoi.cli import options, startup
from jaxstoi.cli.errors import EXIT_FAILURE, exit_on_user_error
from jaxstoi.metrics import registry

_METRICS = " ".join(
    [
        f"Any of {', '.join(registry.METRICS)}, with commas between.",
        *dict.fromkeys(entry.default_model_note for entry in registry.METRICS.values()),
        f"[default: {','.join(registry.NON_INTRUSIVE_DEFAULTS)},",
        f"or with references {','.join(registry.INTRUSIVE_DEFAULTS)}]",
    ]
)


def _load_calibration(name: str) -> Any:
    from jaxstoi.evaluation.calibration import PUBLISHED, Calibration

    return Calibration.published(name) if name.lower() in PUBLISHED else Calibration.load(name)


def score(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...",
            help="Audio files, directories, manifests, or tar, zip or Parquet shards.",
        ),
    ],
    reference: options.Reference = None,
    metrics: Annotated[
        list[str] | None,
        Option("--metrics", "-m", metavar="NAMES", help=_METRICS),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a .csv, .tsv, .jsonl or .parquet table.")
    ] = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    channel: options.Channel = None,
    align: options.Alignment = None,
    window: Annotated[
        float | None, Option(metavar="SECONDS", help="Give a row for each window this long.")
    ] = None,
    hop: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Start a window this often. [default: the window's length]"),
    ] = None,
    worst_stretch: Annotated[
        bool,
        Option(
            "--worst-stretch", help="Add each row's worst second by predicted STOI, and its times."
        ),
    ] = False,
    column: options.Column = None,
    pair_by: options.PairBy = None,
    sources: options.Sources = None,
    model: options.Models = None,
    calibration: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="Map a metric to words correct: evaluate's file, or for STOI ieee or dantale.",
        ),
    ] = None,
    audiogram: options.Audiogram = None,
    full_scale_db_spl: options.FullScale = registry.FULL_SCALE_DB_SPL,
    threshold_noise: Annotated[
        bool, Option(help="NI-STOI: add noise at the threshold of hearing.")
    ] = True,
    seed: Annotated[
        int | None,
        Option(
            min=0, max=2**32 - 1, metavar="N", help="Use another stretch of the metrics' noise."
        ),
    ] = None,
    quiet: options.Quiet = False,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    num_processes: options.NumProcesses = None,
    process_id: options.ProcessId = None,
) -> None:
    """Score recordings. Prints a table, or CSV into a pipe.

    predicted_stoi is a model's estimate of STOI, for speech without a reference. It cannot know
    which of two talkers is the target, nor what an enhancer has removed.

    ni_stoi runs from about 0.71 (steady noise alone) to 0.92 (clean speech), not from 0 to 1. It
    takes babble for speech, and does not notice speech that was muted.

    The exit status is 0 if every row was scored, 1 if some row failed, and 2 for a usage error.
    """
    import numpy as np

    import jaxstoi
    from jaxstoi.corpus.distributed import is_first_host
    from jaxstoi.corpus.loading import load_recordings
    from jaxstoi.corpus.preprocessing.workers import prestart_workers

    with exit_on_user_error(options.DISK_FULL_ADVICE if output else ""):
        hosts = options.build_hosts(distributed, coordinator, num_processes, process_id)
        # Hosts join before they list.
        columns = options.parse_columns(column)
        recordings = (
            None if hosts else load_recordings(paths, reference, None, sources, pair_by, columns)
        )
        if recordings:
            prestart_workers(len(recordings))
            startup.prefer_cpu_for_small_input(recordings.degraded)
        models = [options.load_model(path) for path in model or ()]
        models += map(_load_calibration, calibration or ())
        table = jaxstoi.score(
            recordings or paths,
            reference=reference,
            metrics=",".join(metrics) if metrics else None,
            model=models,
            full_scale_db_spl=full_scale_db_spl if threshold_noise else None,
            # `jax.random.PRNGKey(seed)`, without starting JAX before the hosts have joined.
            key=None if seed is None else np.array([0, seed], np.uint32),
            audiogram=audiogram,
            channel=channel,
            align=align.value if align else None,
            window=window,
            hop=hop,
            worst_stretch=worst_stretch,
            columns=columns,
            pair_by=pair_by,
            sources=sources,
            output=output,
            resume=resume,
            overwrite=overwrite,
            hosts=hosts,
            progress=sys.stderr.isatty() and not quiet,
        )
        if is_first_host(hosts):
            from jaxstoi.cli.report import print_results  # it imports JAX, so it comes last

            hearing = full_scale_db_spl, audiogram
            print_results(
                table, output, [model.kind for model in models], hearing, bool(window), quiet
            )
    if table["error"].notna().any():
        raise typer.Exit(EXIT_FAILURE)

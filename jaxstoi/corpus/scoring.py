"""`score`: files, manifests, shards, arrays or an iterable in, a table out."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import pandas as pd

from jaxstoi.corpus.distributed import Hosts
from jaxstoi.corpus.iterables import Stream
from jaxstoi.corpus.loading import DegradedArgument, ReferenceArgument, open_recordings
from jaxstoi.corpus.preprocessing.plans import Align
from jaxstoi.corpus.results import convert_metadata_to_numbers
from jaxstoi.corpus.runs import Run
from jaxstoi.corpus.settings import (
    AudiogramArgument,
    MetricsArgument,
    ModelArgument,
    resolve_settings,
)
from jaxstoi.metrics.registry import FULL_SCALE_DB_SPL

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def score(
    degraded: DegradedArgument,
    *,
    reference: ReferenceArgument = None,
    sample_rate: float | None = None,
    metrics: MetricsArgument | None = None,
    model: ModelArgument = None,
    full_scale_db_spl: float | None = FULL_SCALE_DB_SPL,
    key: "ArrayLike | None" = None,
    audiogram: AudiogramArgument = None,
    channel: int | None = None,
    align: Align | None = None,
    window: float | None = None,
    hop: float | None = None,
    worst_stretch: bool = False,
    columns: Mapping[str, str] | None = None,
    pair_by: str | None = None,
    sources: str | Iterable[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    hosts: Hosts | None = None,
    progress: bool = False,
) -> pd.DataFrame:
    """Score many recordings, on every local core and device.

    Args:
        degraded: A file, a directory, a manifest, Kaldi data, or tar, zip or Parquet shards; or a
            sequence of those. It may also be a DataFrame, a sequence of 1-D arrays, or any
            iterable of arrays or dictionaries, which is consumed as it is scored.
        reference: A directory or another stored source, which is paired by path or ID; one file or
            array for all; or a sequence that is as long as `degraded`.
        sample_rate: Of arrays, in Hz. Files state their own.
        metrics: Their names, which `jaxstoi score --help` lists with the defaults. The defaults
            depend on whether there are references, and include what a given model is for. A list
            may also hold your own measures, from `Measure.from_function`.
        model: A metric's model, a `Calibration`, or a list of those. A calibration adds a column
            whose name ends in `_calibrated`.
        full_scale_db_spl: The sound level of a signal whose RMS is 1, for the metrics that model
            hearing. `None` leaves out their noise at the threshold of hearing, where they allow it.
        key: A JAX random key that picks another part of their noise.
        audiogram: For the metrics that model hearing loss: an `Audiogram`, its levels, or the name
            of a standard one. Levels of shape (2, frequencies) are the left and the right ear's.
            A dictionary of audiograms, or Clarity's listeners.json, goes by the column `listener`.
        channel: The channel to score, from 0. By default the better of two.
        align: `auto`, the default, shifts a pair that is clearly misaligned or differs in length.
            `always` shifts on less evidence, and `never` shifts nothing.
        window: Give a row for each window of this many seconds.
        hop: The seconds from one window's start to the next. By default they do not overlap.
        worst_stretch: Add the reference-free estimate, and the second of speech that lowers it
            most: `worst_stoi`, and `worst_start` and `worst_end` in seconds into the recording.
        columns: Where a source has several columns of audio, the ones to take, as in
            `{"degraded": "noisy", "reference": "clean"}`.
        pair_by: A regular expression. A file is paired with the reference in whose
            relative path it finds the same text, or the same groups if it has any.
        sources: The names of a separation task's sources: their subdirectories, or else a
            file's channels. Each source gets a row, with the output that suits it by SI-SDR.
        output: Also write the table to this .csv, .tsv, .jsonl or .parquet file, with a journal.
        resume: Keep the rows in `output`'s journal, and score the rest, with any that failed or
            whose files have changed. By default the metrics and `align` stay as they were.
        overwrite: Replace `output` if it exists.
        hosts: Share the work with other processes that make the same call.
        progress: Show a progress bar on standard error.

    Returns:
        A row for each recording, in input order. A missing score is NaN, with its cause in
        `error_code` and `error`. `coverage` is the share of the reference that the output covers.
        For files, `attrs["inputs"]` has each input's number of rows and its missing outputs.

    Raises:
        ValueError: If an argument or a manifest is invalid. A bad recording raises nothing.
        TypeError: If arrays and paths are mixed, or `model` or `metrics` has another type.
        FileNotFoundError: If a directory, a manifest or the one `reference` file is missing.
        FileExistsError: If `output` exists without `overwrite`, or another run is writing it.

    Example:
        >>> import numpy as np
        >>> clean, noise = np.random.default_rng(0).normal(size=(2, 16000))
        >>> outputs = [clean + 0.1 * noise, np.full(16000, np.nan)]
        >>> table = score(outputs, reference=clean, sample_rate=16000)
        >>> table["error_code"].tolist()
        [None, 'output:not_finite']
    """
    with Run(output, resume, overwrite, hosts, progress) as run:
        recordings = open_recordings(degraded, reference, sample_rate, sources, pair_by, columns)
        resolve = functools.partial(
            resolve_settings,
            saved_settings=run.saved_settings,
            metrics=metrics,
            model=model,
            full_scale_db_spl=full_scale_db_spl,
            key=key,
            audiogram=audiogram,
            worst_stretch=worst_stretch,
            align=align,
            channel=channel,
            window=window,
            hop=hop,
        )
        if isinstance(recordings, Stream):
            frame, is_relative = run.score_stream(recordings, resolve), None
            convert_metadata_to_numbers(frame, ())
        else:
            frame, indices = run.score_table(recordings, resolve(recordings))
            is_relative = recordings.is_relative[indices]
            if len(recordings.metadata.columns):
                convert_metadata_to_numbers(frame, recordings.text_columns)
        run.write_table(frame, is_relative)
        return frame

"""`train`: fit AVIntell on a listening test's manifest, and evaluate it on the test rows."""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstoi.corpus.distributed import Hosts, initialize_distributed, wait_for_all
from jaxstoi.corpus.loading import load_recordings
from jaxstoi.corpus.preprocessing.plans import Align
from jaxstoi.corpus.settings import resolve_settings
from jaxstoi.engine.validation import validate_integer
from jaxstoi.errors import format_option
from jaxstoi.evaluation.labels import read_labels
from jaxstoi.io.atomic import annotate_disk_full_error, lock_output
from jaxstoi.io.cells import parse_names
from jaxstoi.io.checksums import hash_arrays, hash_model
from jaxstoi.metrics.avintell.config import MOSA
from jaxstoi.metrics.avintell.network import AVIntell
from jaxstoi.metrics.registry import CALIBRATED_SUFFIX
from jaxstoi.training import initialization
from jaxstoi.training.baselines import compare_on_test_rows
from jaxstoi.training.checkpoints import Checkpoints
from jaxstoi.training.loop import Schedule, fit_weights
from jaxstoi.training.run_directory import RunDirectory
from jaxstoi.training.splits import find_default_split_column, split_rows
from jaxstoi.training.steps import Workers
from jaxstoi.training.store import UtteranceStore
from jaxstoi.training.task import ListeningTask

_ANNEALED_SCHEDULE = Schedule(
    10, 7e-4, is_annealed=True, weight_decay=0.05, max_gradient_norm=1.0, averaging_epochs=1.0
)
SCHEDULES = {
    "paper": Schedule(20, 1e-4),
    "default": _ANNEALED_SCHEDULE,
    "whisper": _ANNEALED_SCHEDULE._replace(epochs=5),
    MOSA: _ANNEALED_SCHEDULE._replace(epochs=4),
}
_FINE_TUNING_FACTOR = 0.5  # of the learning rate, in all presets but the paper's
_EPOCH_MESSAGE = (
    "Epoch {epoch} of {total}: training MSE {training_loss:.5f}, "
    "validation MSE {validation_loss:.5f} and LCC {validation_lcc:.3f}"
)


class TrainingResult(NamedTuple):
    """The outputs of `train`. All are also written to its output directory."""

    model: AVIntell  # with the weights that have the lowest validation loss
    results: pd.DataFrame  # LCC, SRCC and MSE on the test rows, for each measure
    predictions: pd.DataFrame  # the test rows, with their scores
    history: pd.DataFrame  # the losses after each epoch


def _validate_hyperparameters(
    epochs: int, batch_size: int, learning_rate: float, seed: int
) -> None:
    validate_integer("epochs", epochs, 1)
    validate_integer("batch_size", batch_size, 1)
    validate_integer("seed", seed, 0)
    if not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be a positive number; got {learning_rate!r}")


def _resolve_schedule(
    preset: str, is_fine_tuning: bool, epochs: int | None, learning_rate: float | None
) -> Schedule:
    """Return the schedule of `preset`, with `epochs` and `learning_rate` unless they are `None`."""
    schedule = SCHEDULES[preset]
    if is_fine_tuning and preset != "paper":
        schedule = schedule._replace(learning_rate=_FINE_TUNING_FACTOR * schedule.learning_rate)
    if epochs is not None:
        schedule = schedule._replace(epochs=epochs)
    if learning_rate is not None:
        schedule = schedule._replace(learning_rate=learning_rate)
    return schedule


def _fit_model(
    model: AVIntell,
    task: ListeningTask,
    schedule: Schedule,
    workers: Workers,
    directory: RunDirectory,
    is_first_host: bool,
    progress: bool,
) -> tuple[AVIntell, pd.DataFrame]:
    """Train `model` on `task`, and return the best model and the history.

    The first host writes both to `directory` after every epoch.
    """
    with Checkpoints(directory.checkpoint_directory) as checkpoints:
        epoch_results = fit_weights(
            task, model.get_arrays(), schedule, workers, checkpoints, progress
        )
        for best_weights, entries in epoch_results:
            model, history = AVIntell.from_arrays(model.config, best_weights), pd.DataFrame(entries)
            if is_first_host:
                model.save(directory.model_path)
                directory.write_history(history)
            if progress:
                message = _EPOCH_MESSAGE.format(total=schedule.epochs, **entries[-1])
                print(message, file=sys.stderr, flush=True)
    return model, history


def train(
    manifest: Any,
    output: str | os.PathLike[str],
    *,
    preset: str | None = None,
    reference: bool | None = None,
    convolutions: int | None = None,
    encoder: str | os.PathLike[str] | None = None,
    covariates: str | Sequence[str] = (),
    init: AVIntell | str | os.PathLike[str] | None = None,
    split_by: str | None = None,
    score_max: float | None = None,
    epochs: int | None = None,
    batch_size: int = 32,
    learning_rate: float | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    channel: int | None = None,
    align: Align | None = None,
    resume: bool = False,
    overwrite: bool = False,
    hosts: Hosts | None = None,
    progress: bool = False,
) -> TrainingResult:
    """Train AVIntell on a listening test, on every local core or device.

    Args:
        manifest: A manifest, shards or any other source with columns, as for `score`. It needs the
            column `score`, or else `n_correct` and `n_trials`.
        output: The directory for the model, the checkpoints and the tables.
        preset: `default`, `paper`, `whisper` or `mosa-net-plus`. `AVIntell` describes them.
        reference: Whether the clean signal is an input of the model. By default it is if the
            manifest has one, except with `mosa-net-plus`.
        convolutions: The number of convolutions in each stage of a tower; 1 by default.
        encoder: The Whisper model of the last two presets: a size such as "small", a name on the
            Hugging Face Hub, or a directory. The default is whisper-base.
        covariates: Columns that are inputs of the model, besides the audio.
        init: A model to fine-tune, its file, or `"default"` for the shipped one, which predicts a
            speech recogniser and not people. It sets `preset`, `reference` and `convolutions`.
        split_by: Test on a fifth of the rows, as complete groups of this column. By default the
            column `split` is followed. Without one the groups are the listeners, or else the
            talkers, or else the rows that share a reference.
        score_max: The maximum of the scale of `score`, if that is not 1.
        epochs: The number of epochs; by default the preset's.
        batch_size: The number of utterances in a step, over all devices.
        learning_rate: The peak learning rate; by default the preset's.
        seed: The seed of the initial weights, the validation split, shuffling and dropout.
        columns: As for `score`.
        channel: As for `score`. By default the ear with the better STOI.
        align: As for `score`.
        resume: Continue from the last complete epoch in `output`.
        overwrite: Replace the run in `output`.
        hosts: Share the work with other processes that make the same call.
        progress: Show progress on standard error.

    Returns:
        A named tuple of `model`, with the weights that have the lowest validation loss, and three
        data frames: `results` (LCC, SRCC and MSE on the test rows, for the model and each
        baseline), `predictions` (the test rows with their scores) and `history` (a row per epoch).

    Raises:
        ValueError: If an argument or a row of `manifest` is invalid, the settings differ from those
            of the resumed run, or training diverges.
        FileExistsError: If `output` holds a run and neither `resume` nor `overwrite` is set, or if
            an input or an unrelated file would be replaced.

    Example:
        >>> run = train("listening_test.csv", "run", init="default")  # doctest: +SKIP
        >>> run.results.set_index("measure").lcc["avintell"]  # doctest: +SKIP
    """
    with initialize_distributed(hosts) as (host_index, _), contextlib.ExitStack() as stack:
        is_first_host = host_index == 0
        recordings = load_recordings(manifest, columns=columns)
        labels = read_labels(recordings.columns, score_max).shares
        if is_first_host:
            with lock_output(Path(output)):
                pass  # a concurrent run fails now, and not after it has read its audio
        directory = RunDirectory(Path(output), [manifest, init], resume, overwrite)
        stack.enter_context(annotate_disk_full_error(directory.path))
        store_file = stack.enter_context(tempfile.TemporaryFile(dir=directory.path))
        covariate_names = parse_names(covariates)
        # A resumed run keeps the defaults that it started with.
        defaults: dict[str, Any] = {
            "split_by": find_default_split_column(recordings, covariate_names),
            "align": "auto",
            "shapes": True,
        }
        defaults |= directory.saved_settings
        split_by = split_by or defaults["split_by"]
        splits = split_rows(recordings, split_by, seed)
        training_indices, is_test = np.flatnonzero(splits == "train"), splits == "test"
        encodings = initialization.fit_covariates(
            recordings.columns, covariate_names, training_indices
        )
        align = align or defaults["align"]
        requested_config: dict[str, Any] = {
            "preset": preset,
            "reference": reference,
            "convolutions": convolutions,
        }
        if init is None:
            config = {
                "reference": recordings.has_references and preset != MOSA,
                "covariates": encodings,
                "shapes": defaults["shapes"],
                "encoder": encoder,
            }
            config |= {name: value for name, value in requested_config.items() if value is not None}
            model = initialization.create_model(labels[training_indices].mean(), seed, **config)
        else:
            model = initialization.load_pretrained_model(
                init, encodings, encoder, **requested_config
            )
        if model.config.reference and not recordings.has_references:
            option = format_option("reference=False", "--no-reference")
            raise ValueError(
                "this model needs a reference, and the manifest has no such column: add a column "
                f"`reference`, or train a new model with {option}"
            )
        schedule = _resolve_schedule(model.config.preset, init is not None, epochs, learning_rate)
        _validate_hyperparameters(schedule.epochs, batch_size, schedule.learning_rate, seed)
        frozen_encoder = model.config.encoder.load() if model.config.encoder else None
        encoded_covariates = recordings.columns.encode_covariates(model.config.covariates)
        run_settings = {
            **model.get_settings(),
            "epochs": int(schedule.epochs),
            "learning_rate": float(schedule.learning_rate),
            "batch_size": int(batch_size),
            "seed": int(seed),
            "channel": None if channel is None else int(channel),
            "align": align,
            "init": None if init is None else hash_model(model.get_arrays()),
            "rows": hash_arrays(labels, splits.astype("S"), encoded_covariates),
        }
        directory.validate_settings(run_settings)

        baselines = ["stoi", "estoi"] if recordings.has_references else ["ni_stoi"]
        if not model.config.reference:
            baselines.append("ni_stoi")
        settings = resolve_settings(recordings, {}, baselines, channel=channel, align=align)
        store = UtteranceStore(store_file, model.config, encoded_covariates)
        progress = progress and is_first_host
        table = store.add_recordings(recordings, settings, progress)
        run_settings["recordings"] = store.hash_recordings()
        if is_first_host:
            stack.enter_context(lock_output(Path(output)))
        # Another run may have written to `output` while the audio was read.
        directory = RunDirectory(Path(output), [manifest, init], resume, overwrite)
        directory.validate_settings(run_settings)
        wait_for_all("checked")
        if is_first_host:
            directory.start_run(run_settings | {"split_by": split_by})
        wait_for_all("started")

        if frozen_encoder is not None:
            store.add_features(frozen_encoder, progress)
        workers = Workers()
        task = ListeningTask(store, labels, splits, batch_size, seed, workers)
        if init is None and model.summary is not None:
            initialization.fit_standardization(
                model.summary, task.compute_summaries(), model.config.feature_width
            )
        model, history = _fit_model(
            model, task, schedule, workers, directory, is_first_host, progress
        )
        scores = task.predict_scores(model.get_arrays(), np.flatnonzero(is_test))
        results = compare_on_test_rows(table, settings.metrics, labels, is_test, scores)

        stale = ["avintell", "avintell" + CALIBRATED_SUFFIX]  # if the manifest is a result table
        predictions = table[is_test].drop(columns=stale, errors="ignore").reset_index(drop=True)
        predictions.insert(2 if "reference" in predictions else 1, "avintell", scores.astype(float))
        predictions.attrs = {}
        if is_first_host:
            directory.write_table("predictions", predictions, recordings.is_relative[is_test])
            directory.write_table("results", results)
        wait_for_all("written")
        return TrainingResult(AVIntell.load(directory.model_path), results, predictions, history)

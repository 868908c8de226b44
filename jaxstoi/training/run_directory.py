"""The output directory of a training run."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.corpus.results import write_results
from jaxstoi.errors import format_option
from jaxstoi.io import figures
from jaxstoi.io.atomic import write_atomically
from jaxstoi.io.checksums import validate_same_settings
from jaxstoi.training.checkpoints import FORMAT_VERSION

_SETTINGS_FILE, _MODEL_FILE, _LOSS_CURVE_FILE = "run.json", "model.safetensors", "loss.png"
_TABLE_FILES = ("history.csv", "results.csv", "predictions.csv")
_CHECKPOINT_DIRECTORY = "checkpoints"
_VERSION_KEY = "jaxstoi_run"


class RunDirectory:
    """A run's output directory. Files that `train` did not write are never modified."""

    def __init__(self, path: Path, inputs: Iterable[object], resume: bool, overwrite: bool) -> None:
        """Create `path`. Raises if one of `inputs` or an unrelated file would be replaced, or if
        there is a run and neither `resume` nor `overwrite` is set.
        """
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"output must be a directory; got the file {path}")
        self.path, self.model_path = path, path / _MODEL_FILE
        self.checkpoint_directory = path / _CHECKPOINT_DIRECTORY
        self._files = [path / name for name in (_MODEL_FILE, _LOSS_CURVE_FILE, *_TABLE_FILES)]
        output_paths = (*self._files, self.checkpoint_directory, path / _SETTINGS_FILE)
        existing_paths = [file for file in output_paths if file.exists()]
        input_paths = {
            Path(source).resolve() for source in inputs if isinstance(source, str | os.PathLike)
        }
        for file in existing_paths:
            if file.resolve() in input_paths:
                raise FileExistsError(
                    f"{file} is an input, and would be overwritten: choose another output directory"
                )
        previous_settings = self._read_settings()
        if existing_paths and not previous_settings:
            raise FileExistsError(
                f"{existing_paths[0]} is not from `jaxstoi train`: choose another output directory"
            )
        if existing_paths and not (resume or overwrite):
            raise FileExistsError(
                f"output directory {path} holds a run: choose another, continue that run with "
                f"{format_option('resume=True')}, or replace it with "
                f"{format_option('overwrite=True')}"
            )
        self.saved_settings = previous_settings if resume else {}  # of the run that is resumed
        path.mkdir(parents=True, exist_ok=True)

    def _read_settings(self) -> dict[str, Any]:
        """Return the settings of the existing run, or `{}` if there is none."""
        try:
            settings = json.loads((self.path / _SETTINGS_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        if not (isinstance(settings, dict) and _VERSION_KEY in settings):
            return {}
        # A run of release 0.3.0 has neither key, as it had neither option.
        return {"shapes": False, "split_by": None} | settings

    def validate_settings(self, settings: dict[str, Any]) -> None:
        """Raise if a run is resumed and `settings` differ from its saved settings."""
        if self.saved_settings:
            validate_same_settings(self.path, self.saved_settings, json.loads(json.dumps(settings)))

    def start_run(self, settings: dict[str, Any]) -> None:
        """Delete any previous run and save `settings`. Does nothing when resuming."""
        if self.saved_settings:
            return
        if self.checkpoint_directory.exists():
            shutil.rmtree(self.checkpoint_directory)
        for file in self._files:
            file.unlink(missing_ok=True)
        with write_atomically(self.path / _SETTINGS_FILE) as temporary_file:
            text = json.dumps({_VERSION_KEY: FORMAT_VERSION} | settings, indent=2)
            temporary_file.write_text(text + "\n", encoding="utf-8")

    def write_table(
        self, name: str, table: pd.DataFrame, is_relative: np.ndarray | None = None
    ) -> None:
        """Write `table` to the CSV file `name`. `is_relative` is as for `write_results`."""
        write_results(table, self.path / f"{name}.csv", is_relative)

    def write_history(self, history: pd.DataFrame) -> None:
        """Write `history` as a table and as a plot of the losses."""
        from matplotlib.ticker import MaxNLocator

        self.write_table("history", history)
        figure = figures.create_figure(6, 3.6)
        axes = figure.subplots()
        for split in ("training", "validation"):
            axes.plot(history["epoch"], history[f"{split}_loss"], ".-", label=split)
        best = history.iloc[int(history["validation_loss"].argmin())]
        axes.plot(
            best["epoch"], best["validation_loss"], "ko", fillstyle="none", ms=10, label="kept"
        )
        axes.set(xlabel="epoch", ylabel="mean squared error")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
        figures.save_figure(figure, self.path / _LOSS_CURVE_FILE)

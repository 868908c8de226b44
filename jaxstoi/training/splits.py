"""Assigning rows to the training, validation and test splits."""

import hashlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.corpus.iterables import compute_checksum
from jaxstoi.corpus.loading import RecordingTable
from jaxstoi.errors import format_option
from jaxstoi.io.cells import normalize_cell_text
from jaxstoi.io.columns import LISTENER_COLUMNS, TALKER_COLUMNS

_TEST_FRACTION, _VALIDATION_FRACTION = 0.2, 0.15
_MIN_GROUP_COUNT = 5  # with fewer, holding one out costs too many rows
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def _parse_split(cell: object) -> str:
    if normalize_cell_text(cell) not in _SPLIT_ALIASES:
        raise ValueError(f"split must be train, validation or test; got {str(cell)!r}")
    return _SPLIT_ALIASES[normalize_cell_text(cell)]


def _select_holdout_groups(
    groups: np.ndarray, is_candidate: np.ndarray, fraction: float, salt: str
) -> np.ndarray:
    """Return a mask of about `fraction` of the rows where `is_candidate`, in complete `groups`.

    It selects at least one group, and never all. `salt` determines which.
    """
    names, sizes = np.unique(groups[is_candidate], return_counts=True)
    # Groups are ordered by a hash of the base name, so sorting or moving a manifest has no effect.
    keys = (f"{salt} {os.path.basename(name)}".encode(errors="replace") for name in names)  # noqa: PTH119
    order = np.argsort([hashlib.sha256(key).hexdigest() for key in keys], kind="stable")
    group_count = np.abs(np.cumsum(sizes[order])[:-1] - fraction * sizes.sum()).argmin() + 1
    return is_candidate & pd.Index(groups).isin(names[order[:group_count]])


def find_default_split_column(recordings: RecordingTable, covariates: list[str]) -> str | None:
    """Return the listener or else the talker column of `recordings` to split by, if there is one.

    Columns in `covariates` are skipped. A column `split` takes precedence, and gives `None`.
    """
    columns = recordings.columns
    if columns.has_column("split"):
        return None
    for name in filter(None, map(columns.find_first, (LISTENER_COLUMNS, TALKER_COLUMNS))):
        # A model that has the listener as a covariate cannot be tested on an unseen listener.
        if name not in map(normalize_cell_text, covariates):
            labels = set(columns.read_groups(name, allow_empty=True))
            if len(labels) > 2 and "" not in labels:
                return name
    return None


def split_rows(recordings: RecordingTable, split_by: str | None, seed: int) -> np.ndarray:
    """Return "train", "validation" or "test" for each of `recordings`. `seed` affects no test row.

    Rows are grouped by the column `split_by`, or else by reference, so that a model is not rewarded
    for memorising a sentence. With too few references, they are grouped by degraded recording.
    """
    audio_columns = [recordings.degraded]
    if recordings.has_references:
        audio_columns.insert(0, recordings.reference)
    get_key: Callable[[Any], object] = compute_checksum if recordings.in_memory else os.path.abspath
    groupings = [recordings.columns.read_groups(split_by)] if split_by else []
    groupings += [np.array(list(map(get_key, column)), object) for column in audio_columns]

    def select_holdout(groupings: list[np.ndarray], fraction: float, salt: str) -> np.ndarray:
        """Hold out `fraction` of the training rows, by the first usable one of `groupings`."""
        is_training = splits == "train"
        counts = [np.unique(groups[is_training]).size for groups in groupings]
        index = next((n for n, count in enumerate(counts) if count >= _MIN_GROUP_COUNT), -1)
        if counts[index] < 2:
            subject = f"values of {split_by}" if split_by and salt == "test" else "recordings"
            raise ValueError(
                f"there are too few different {subject} for training, validation and test: add "
                f"more rows, or choose another {format_option('split_by')}"
            )
        return _select_holdout_groups(groupings[index], is_training, fraction, salt)

    splits = np.full(len(recordings), "train", object)
    if split_by or not recordings.columns.has_column("split"):
        test_groupings = groupings[:1] if split_by else groupings
        splits[select_holdout(test_groupings, _TEST_FRACTION, "test")] = "test"
    else:
        splits[:] = recordings.columns.read("split", _parse_split)
        for split in ("train", "test"):
            if split not in splits:
                raise ValueError(
                    f"the column `split` has no {split} row: add some, or split the rows with "
                    + format_option("split_by")
                )
    if "validation" not in splits:
        splits[select_holdout(groupings, _VALIDATION_FRACTION, str(seed))] = "validation"
    return splits

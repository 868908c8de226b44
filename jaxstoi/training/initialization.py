"""The model that training starts from: a new one, or a pretrained one to fine-tune."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxstoi.io.cells import normalize_cell_text
from jaxstoi.io.columns import ColumnReader
from jaxstoi.metrics.avintell.covariates import Covariate
from jaxstoi.metrics.avintell.network import UNIT_COUNT, AVIntell
from jaxstoi.metrics.avintell.summary import Standardization

_MIN_SCALE = 0.1  # otherwise a band that is empty in training would dominate at inference
# Whisper's hundreds of features are attenuated by this factor, to prevent overfitting.
_FEATURE_SCALE = 10


def fit_covariates(
    columns: ColumnReader, names: Sequence[str], training_indices: np.ndarray
) -> list[Covariate]:
    """Return an encoding for each of `names` in `columns`, fitted on `training_indices`."""
    for name in names:
        if normalize_cell_text(name) in ("score", "n_correct"):
            raise ValueError(f"covariates must not include the target column; got {name!r}")
    cells_by_name = {name: columns.read(name, lambda cell: cell) for name in names}
    return [
        Covariate.fit(name, [cells[index] for index in training_indices])
        for name, cells in cells_by_name.items()
    ]


def create_model(mean_label: float, seed: int, **config: Any) -> AVIntell:
    """Return `AVIntell(**config)` with weights from `seed`, biased to predict `mean_label`."""
    model = AVIntell(**config, rngs=nnx.Rngs(seed))
    if covariate_width := sum(covariate.width for covariate in model.config.covariates):
        model.hidden.kernel[-covariate_width:] = 0.0
    if not model.config.fixed_length:  # start at the mean, so that no step is spent on learning it
        probability = np.clip(mean_label, 0.01, 0.99)
        model.output.bias[...] += np.log(probability / (1 - probability))
        model.output.kernel[...] *= 0.1
    return model


def fit_standardization(layer: Standardization, summaries: np.ndarray, feature_count: int) -> None:
    """Set the mean and scale of `layer` from `summaries`, of shape (count, width).

    The last `feature_count` columns are Whisper's features.
    """
    scale = np.maximum(summaries.std(0), _MIN_SCALE)
    scale[scale.size - feature_count :] *= _FEATURE_SCALE
    layer.mean[...], layer.scale[...] = summaries.mean(0), scale


def load_pretrained_model(
    init: AVIntell | str | os.PathLike[str],
    covariates: Sequence[Covariate],
    encoder: str | os.PathLike[str] | None,
    **requested_config: object,
) -> AVIntell:
    """Return the model `init`, with any `covariates` that it lacks added with zero weights.

    Raises if a value in `requested_config` is neither `None` nor the model's.
    """
    if isinstance(init, AVIntell):
        model = init
    elif init == "default":
        model = AVIntell.default()
    else:
        model = AVIntell.load(init)
    for name, value in requested_config.items():
        if value not in (None, getattr(model.config, name)):
            raise ValueError(
                f"the model to fine-tune has {name} = {getattr(model.config, name)}, and keeps its "
                f"design: omit {name}; got {value}"
            )
    model = model if encoder is None else model.with_encoder(encoder)
    existing_names = {normalize_cell_text(covariate.name) for covariate in model.config.covariates}
    added = tuple(c for c in covariates if normalize_cell_text(c.name) not in existing_names)
    arrays, zeros = (
        model.get_arrays(),
        np.zeros((sum(c.width for c in added), UNIT_COUNT), np.float32),
    )
    arrays["hidden.kernel"] = np.concatenate([arrays["hidden.kernel"], zeros])
    return AVIntell.from_arrays(
        model.config._replace(covariates=model.config.covariates + added), arrays
    )

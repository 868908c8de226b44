"""The weights of the STOI predictor, and their file."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from jaxstoi.io import weights
from jaxstoi.metrics.stoi.predictor_network import has_valid_shapes

DEFAULT_PATH = Path(__file__).parents[2] / "assets" / "stoi_predictor.safetensors"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class StoiPredictor:
    """A pytree of the arrays of `predict_stoi`'s network, by name."""

    kind: ClassVar[str] = "stoi_predictor"
    arrays: dict[str, Any]

    @staticmethod
    @functools.cache
    def default() -> "StoiPredictor":
        """Return the packaged model, whose arrays are read-only."""
        model = StoiPredictor.load(DEFAULT_PATH)
        for array in model.arrays.values():
            array.flags.writeable = False
        return model

    @classmethod
    def load(cls, path: weights.StrPath) -> "StoiPredictor":
        """Read the model that `save` or the training recipe wrote to `path`.

        Raises:
            ValueError: If the file is not a STOI predictor with finite arrays of the right shapes.
        """
        arrays = weights.load_weights(path, cls.kind)
        if not (
            has_valid_shapes(arrays) and all(np.isfinite(array).all() for array in arrays.values())
        ):
            raise ValueError(
                f"{path} does not contain finite arrays of the STOI predictor's shapes"
            )
        return cls(arrays)

    def save(self, path: weights.StrPath) -> None:
        """Write the model to `path` as a safetensors file."""
        weights.save_weights(path, self.kind, self.arrays)

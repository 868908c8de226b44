"""Validation of the options that several measures share."""

import math
import numbers
from typing import Any

import jax
import numpy as np


def validate_level(full_scale_db_spl: object) -> Any:
    """Return `full_scale_db_spl` as a scalar array or None. Raises ValueError otherwise."""
    if isinstance(full_scale_db_spl, numbers.Real) and math.isfinite(full_scale_db_spl):
        return np.float64(full_scale_db_spl)
    if full_scale_db_spl is not None and not (
        isinstance(full_scale_db_spl, jax.Array) and full_scale_db_spl.ndim == 0
    ):
        raise ValueError(
            "full_scale_db_spl must be one finite number, or None to disable NI-STOI's threshold "
            f"noise; got {full_scale_db_spl!r}"
        )
    return full_scale_db_spl


def validate_key(key: object) -> jax.Array | np.ndarray | None:
    """Return `key`. Raises TypeError unless it is an array or None."""
    if key is not None and not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0); got {key!r}")
    return key


def serialize_key(key: jax.Array | np.ndarray | None) -> list[int] | None:
    """Return the data of the random `key` as a JSON value."""
    key = jax.random.key_data(key) if isinstance(key, jax.Array) else key
    return None if key is None else np.asarray(key).tolist()

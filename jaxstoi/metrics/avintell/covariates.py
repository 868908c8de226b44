"""Numeric encodings of a model's inputs other than audio, such as the listener's thresholds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxstoi.engine.inputs import validate_leading_shape
from jaxstoi.engine.typing import NumpyOrJaxArray
from jaxstoi.io.cells import normalize_cell_text, normalize_label, parse_number

_MAX_LISTED_VALUES, _MAX_VALUE_LENGTH = 5, 40  # in an error message; the length is in characters


def _truncate_text(value: object) -> str:
    text = str(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."


def _format_values(values: Sequence[object]) -> str:
    """Return the first few `values` and a count of the rest, for an error message."""
    text = ", ".join(map(_truncate_text, values[:_MAX_LISTED_VALUES]))
    omitted_count = len(values) - _MAX_LISTED_VALUES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


class Covariate(NamedTuple):
    """A categorical input, one-hot over its `levels`, or a numeric one, which is standardised.

    Model files store the field names.
    """

    name: str
    levels: tuple[str, ...] = ()
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, name: str, cells: Sequence[object]) -> "Covariate":
        """Fit an encoding to `cells`. If most are numbers, the rest are errors, not categories."""
        numbers = [number for number in map(parse_number, cells) if math.isfinite(number)]
        if 2 * len(numbers) > len(cells):
            return cls(name, (), float(np.mean(numbers)), float(np.std(numbers)) or 1.0)
        levels = {normalize_label(c): text for c in cells if (text := normalize_cell_text(c))}
        return cls(name, tuple(sorted(levels.values())))

    @property
    def width(self) -> int:
        return len(self.levels) or 1

    def encode_cell(self, cell: object) -> list[float]:
        """Return the `width` values that encode `cell`. Raises ValueError if it is invalid."""
        if not self.levels and math.isfinite(number := parse_number(cell)):
            return [(number - self.mean) / self.scale]
        # The text is compared first, because a stored model may have both 3 and 3.0 as levels.
        for normalize in (normalize_cell_text, normalize_label):
            if any(
                one_hot := [float(normalize(level) == normalize(cell)) for level in self.levels]
            ):
                return one_hot
        if self.levels:
            expected = f"one of the levels in training ({_format_values(self.levels)})"
        else:
            expected = "a number"
        raise ValueError(f"{self.name} is {_truncate_text(cell)!r}, which is not {expected}")

    def encode_values(self, values: ArrayLike) -> NumpyOrJaxArray:
        """Return the encoding of `values`, of shape (...), with shape (..., width)."""
        if isinstance(values, jax.Array) and not self.levels:
            return (values[..., None] - self.mean) / self.scale
        if isinstance(values, jax.core.Tracer):
            raise TypeError(f"{self.name} is a category, so it must be static under jit")
        cells = np.asarray(values, object)
        return np.reshape(list(map(self.encode_cell, cells.flat)), (*cells.shape, self.width))


def encode_covariates(
    covariates: Sequence[Covariate],
    values_by_name: Mapping[str, ArrayLike] | None,
    batch_shape: tuple[int, ...],
) -> Any:
    """Return the encodings of `values_by_name`, broadcast to shape (*batch_shape, total width)."""
    names = [covariate.name for covariate in covariates]
    values_by_name = {} if values_by_name is None else values_by_name
    if set(values_by_name) != set(names):
        raise ValueError(
            f"the model's covariates are [{_format_values(names)}], and `covariates` must be a "
            f"dictionary with exactly those keys; got [{_format_values(list(values_by_name))}]"
        )
    encodings = [c.encode_values(values_by_name[c.name]) for c in covariates]
    xp = jnp if any(isinstance(encoding, jax.Array) for encoding in encodings) else np
    for name, encoding in zip(names, encodings, strict=True):
        validate_leading_shape(name, encoding.shape[:-1], batch_shape)
    batched = [xp.broadcast_to(e, (*batch_shape, e.shape[-1])) for e in encodings]
    return xp.concatenate([xp.zeros((*batch_shape, 0)), *batched], -1)

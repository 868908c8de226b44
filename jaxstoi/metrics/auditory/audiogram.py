"""`Audiogram`: a listener's hearing thresholds."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxstoi.dsp.numerics import matmul

FREQUENCIES = (250, 500, 1000, 2000, 4000, 6000)  # Hz; the auditory model's inputs
_MIN_DB_HL, _MAX_DB_HL = -20, 130  # an audiometer's range is -10 to 120

# Bisgaard, Vlaming and Dahlquist (2010): flat or moderately sloping, and steeply sloping.
_STANDARD_FREQUENCIES = (250, 375, 500, 750, 1000, 1500, 2000, 3000, 4000, 6000)
STANDARD_LEVELS = {
    "N1": (10, 10, 10, 10, 10, 10, 15, 20, 30, 40),
    "N2": (20, 20, 20, 22.5, 25, 30, 35, 40, 45, 50),
    "N3": (35, 35, 35, 35, 40, 45, 50, 55, 60, 65),
    "N4": (55, 55, 55, 55, 55, 60, 65, 70, 75, 80),
    "N5": (65, 67.5, 70, 72.5, 75, 80, 80, 80, 80, 80),
    "N6": (75, 77.5, 80, 82.5, 85, 90, 90, 95, 100, 100),
    "N7": (90, 92.5, 95, 100, 105, 105, 105, 105, 105, 105),
    "S1": (10, 10, 10, 10, 10, 10, 15, 30, 55, 70),
    "S2": (20, 20, 20, 22.5, 25, 35, 55, 75, 95, 95),
    "S3": (30, 30, 35, 47.5, 60, 70, 75, 80, 80, 85),
}


def build_interpolation_matrix(
    targets: np.ndarray, sources: Sequence[float] | np.ndarray
) -> Float[np.ndarray, "sources targets"]:
    """Return the matrix that interpolates values at `sources` to `targets`, as `np.interp` does."""
    return np.array([np.interp(targets, sources, one_hot) for one_hot in np.eye(len(sources))])


@jax.tree_util.register_pytree_node_class
class Audiogram:
    """Hearing levels in dB HL. It is a pytree, so new levels need no recompilation.

    Args:
        levels: Of shape (..., frequencies). Leading axes give per-item or per-ear levels.
        frequencies: In Hz, and increasing. The auditory model uses the default ones. Others are
            interpolated on a logarithmic axis, with constant extrapolation.

    Raises:
        ValueError: If `frequencies` do not increase between 20 and 24,000 Hz, or `levels` has
            the wrong shape or a value outside -20 to 130 dB HL.

    Example:
        >>> Audiogram([20, 60], [500, 2000]).at([250, 1000]).round(3).tolist()
        [20.0, 40.0]
    """

    def __init__(self, levels: ArrayLike, frequencies: Sequence[float] = FREQUENCIES) -> None:
        self.frequencies = tuple(np.asarray(frequencies, float).ravel().tolist())
        if not (self.frequencies and (np.diff([20, *self.frequencies, 24_000]) > 0).all()):
            raise ValueError(
                f"audiogram frequencies must be increasing and in Hz, not kHz; got {frequencies}"
            )
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(levels))
        self.levels: Any = jnp.asarray(levels) if is_traced else np.array(np.asarray(levels), float)
        if self.levels.shape[-1:] != (len(self.frequencies),):
            raise ValueError(
                f"audiogram levels have shape {self.levels.shape}, but the last axis needs "
                f"one for each frequency: {', '.join(f'{f:g}' for f in self.frequencies)} Hz"
            )
        if is_traced:
            return
        is_invalid = ~((self.levels >= _MIN_DB_HL) & (self.levels <= _MAX_DB_HL))
        if is_invalid.any():
            raise ValueError(
                f"audiogram levels must be from {_MIN_DB_HL} to {_MAX_DB_HL} dB HL (higher is "
                f"worse hearing); got {self.levels[is_invalid][0]:g}"
            )

    @classmethod
    def standard(cls, name: str) -> "Audiogram":
        """Return Bisgaard's standard audiogram `name`: N1 to N7, or the steep S1 to S3."""
        if name.strip().upper() not in STANDARD_LEVELS:
            raise ValueError(f"standard audiogram name must be N1 to N7 or S1 to S3; got {name!r}")
        return cls(STANDARD_LEVELS[name.strip().upper()], _STANDARD_FREQUENCIES)

    def at(self, frequencies: Sequence[float] = FREQUENCIES) -> Any:
        """Return the levels in dB HL at `frequencies` in Hz, with shape (..., frequencies)."""
        weights = build_interpolation_matrix(np.log(frequencies), np.log(self.frequencies))
        if isinstance(self.levels, np.ndarray):
            return self.levels @ weights
        levels = self.levels.astype(
            float if jnp.issubdtype(self.levels.dtype, jnp.integer) else self.levels.dtype
        )
        return matmul(levels, weights.astype(levels.dtype))

    def __repr__(self) -> str:
        return f"Audiogram({self.levels!r}, {self.frequencies})"

    def tree_flatten(self) -> tuple[tuple[Any], tuple[float, ...]]:
        return (self.levels,), self.frequencies

    @classmethod
    def tree_unflatten(cls, frequencies: tuple[float, ...], leaves: Sequence[Any]) -> "Audiogram":
        """Skip the validation of `leaves`, which may be gradients or JAX's placeholders."""
        audiogram = object.__new__(cls)
        audiogram.frequencies, (audiogram.levels,) = frequencies, leaves
        return audiogram

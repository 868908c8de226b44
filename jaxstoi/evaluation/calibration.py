"""From a measure's score to the share of words correct: eq. 9 of the NI-STOI paper."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxstoi.io import weights

# For STOI, from Taal et al. (2011): Danish Dantale II and English IEEE sentences.
PUBLISHED = {"dantale": (-14.5435, 7.0792), "ieee": (-17.4906, 9.6921)}


def _validate_counts(
    scores: ArrayLike, correct: ArrayLike, trials: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the scores, successes and failures of the rows that have `trials`."""
    x, successes, trial_counts = (np.asarray(values, float) for values in (scores, correct, trials))
    if successes.shape != x.shape or trial_counts.shape not in ((), x.shape):
        raise ValueError(
            f"scores, correct and trials have shapes {x.shape}, {successes.shape} and "
            f"{trial_counts.shape}; they must be alike, though trials may be one number"
        )
    if not all(np.isfinite(values).all() for values in (x, successes, trial_counts)):
        raise ValueError("scores, correct or trials hold NaN or infinity: leave those rows out")
    if (is_invalid := (successes < 0) | (successes > trial_counts)).any():
        trial_count = np.broadcast_to(trial_counts, x.shape)[is_invalid][0]
        raise ValueError(
            f"correct must lie between 0 and trials; got {successes[is_invalid][0]:g} of "
            f"{trial_count:g}"
        )
    has_trials = np.broadcast_to(trial_counts, x.shape) > 0
    x, successes, failures = (
        x[has_trials],
        successes[has_trials],
        (trial_counts - successes)[has_trials],
    )
    if not x.size or x.min() == x.max():
        raise ValueError("the scores are constant, so no slope can be fitted")
    correct_scores, incorrect_scores = x[successes > 0], x[failures > 0]
    if not correct_scores.size or not incorrect_scores.size:
        raise ValueError(
            "the results are constant: `correct` is always 0, or always `trials`; got "
            f"{successes.sum():g} of {(successes + failures).sum():g}"
        )
    if (
        correct_scores.min() >= incorrect_scores.max()
        or incorrect_scores.min() >= correct_scores.max()
    ):
        raise ValueError(
            "the data is separable: one score parts the correct trials from the wrong ones, so the "
            "best slope is infinite. Add conditions of middling intelligibility"
        )
    return x, successes, failures


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Calibration:
    """The mapping 1 / (1 + exp(a score + b)) from a score to the share of words correct.

    It is a pytree. Calling it on scores of any shape is differentiable, and returns shares from 0
    to 1 of that shape.

    Args:
        a: The slope, which is negative if a higher score is better.
        b: The offset.
        metric: The name of the metric that it maps, if that is known.

    Example:
        >>> round(float(Calibration.published("ieee")(0.7)), 2)
        0.93
    """

    kind: ClassVar[str] = "calibration"
    a: Any
    b: Any
    metric: str | None = dataclasses.field(default=None, metadata={"static": True})

    def __call__(self, scores: ArrayLike) -> jax.Array:
        return jax.nn.sigmoid(-(self.a * jnp.asarray(scores) + self.b))

    def on_host(self, scores: np.ndarray) -> np.ndarray:
        """Map `scores` of any shape in NumPy's float64, without compiling for each shape."""
        return (1 - np.tanh((float(self.a) * scores + float(self.b)) / 2)) / 2

    @classmethod
    def published(cls, sentences: str) -> "Calibration":
        """Return STOI's mapping for `sentences`, which is "ieee" or "dantale"."""
        if sentences.lower() not in PUBLISHED:
            raise ValueError(
                f"the published mappings are {' and '.join(PUBLISHED)}; got {sentences!r}"
            )
        return cls(*PUBLISHED[sentences.lower()], "stoi")

    @classmethod
    def load(cls, path: weights.StrPath) -> "Calibration":
        """Read the calibration that `save` or `jaxstoi evaluate` wrote to `path`."""
        arrays = weights.load_weights(path, cls.kind)
        if arrays.keys() != {"a", "b"} or not all(
            v.ndim == 0 and np.isfinite(v) for v in arrays.values()
        ):
            raise ValueError(f"{path} does not hold the two finite numbers a and b")
        metric = weights.read_settings(path).get("metric")
        return cls(float(arrays["a"]), float(arrays["b"]), metric)

    def save(self, path: weights.StrPath) -> None:
        """Write the calibration to `path` as a safetensors file."""
        arrays = {"a": float(self.a), "b": float(self.b)}
        weights.save_weights(path, self.kind, arrays, {"metric": self.metric})

    @classmethod
    def fit(
        cls, scores: ArrayLike, correct: ArrayLike, trials: ArrayLike, metric: str | None = None
    ) -> "Calibration":
        """Fit the mapping by binomial maximum likelihood.

        Args:
            scores: A metric's scores, of shape (rows,).
            correct: The counts of correct trials, of shape (rows,). With `trials=1`, these may be
                shares from 0 to 1.
            trials: The trial counts, of shape (rows,), or one for all rows.
            metric: The name of the metric that gave `scores`.

        Returns:
            The fitted `Calibration`.

        Raises:
            ValueError: If the shapes differ, a value is not finite or out of range, or the data
                is constant or separable.

        Example:
            >>> calibration = Calibration.fit([0.4, 0.6, 0.8], [10, 50, 90], trials=100)
            >>> round(calibration.a, 1), round(calibration.b, 1)
            (-11.0, 6.6)
        """
        from scipy import optimize, special  # these take 0.3 s to import

        x, successes, failures = _validate_counts(scores, correct, trials)
        center, scale, total = x.mean(), x.std(), successes + failures
        design = np.stack([(x - center) / scale, np.ones_like(x)], 1)
        weighted = design.T * (total / total.sum())
        line = optimize.minimize(
            lambda w: (
                total @ np.logaddexp(0, design @ w) / total.sum()
                - weighted @ (failures / total) @ w
            ),
            np.zeros(2),
            jac=lambda w: weighted @ (special.expit(design @ w) - failures / total),
            hess=lambda w: (
                weighted * special.expit(design @ w) * special.expit(-design @ w) @ design
            ),
            method="trust-exact",
            tol=1e-12,
        ).x
        return cls(float(line[0] / scale), float(line[1] - line[0] * center / scale), metric)

"""`predict_stoi`: STOI and ESTOI as a network estimates them from the degraded signal alone."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxstoi.engine.arrays import score_arrays
from jaxstoi.engine.validation import validate_model_type
from jaxstoi.metrics.registry import WORST_STRETCH
from jaxstoi.metrics.stoi import predictor_network as network
from jaxstoi.metrics.stoi.front_end import FrontEnd, MapShape, MetricMean, StoiMetric
from jaxstoi.metrics.stoi.predictor_model import StoiPredictor
from jaxstoi.metrics.stoi.scorer import Scorer
from jaxstoi.metrics.stoi.worst_stretch import find_worst_stretch

PREDICTED_METRICS = ("predicted_stoi", "predicted_estoi")


class Prediction(NamedTuple):
    """Estimates of the scores that each item would get against its clean speech."""

    stoi: Float[Array, "*batch"]
    estoi: Float[Array, "*batch"]


class PredictionMap(NamedTuple):
    """The estimates for each item, and for each step of 51 ms that is not silent.

    `stoi` is the mean of `local_stoi`, weighted by `speech`, and likewise `estoi`. Silent frames
    make no steps, so an item has fewer than its duration allows. The rest of the last axis is NaN.
    """

    stoi: Float[Array, "*batch"]
    estoi: Float[Array, "*batch"]
    local_stoi: Float[Array, "*batch steps"]
    local_estoi: Float[Array, "*batch steps"]
    speech: Float[Array, "*batch steps"]  # about 1 in speech, and near 0 in a noisy pause
    seconds: Float[Array, "*batch steps"]  # the time of each step's centre in the input


def _compute_prediction(front_end: FrontEnd, weights: network.Weights) -> MetricMean:
    # Resample to 10 kHz, and remove the degraded signal's silent frames.
    speech = front_end("degraded", network.has_two_stages(weights))
    estimates = network.estimate_steps(weights, speech)
    step_starts = jnp.arange(estimates.counts.size, dtype=jnp.int32) * network.STEP_FRAMES
    masked = estimates._replace(
        counts=jnp.where(speech.is_in_output_range(step_starts), estimates.counts, 0)
    )
    return MetricMean(masked.compute_scores(), masked.counts.sum(), estimates.stack_map_rows())


@functools.cache
def _build_metrics(has_two_stages: bool) -> dict[str, StoiMetric]:
    map_shape = MapShape(3, network.STEP_FRAMES, network.STEP_FRAMES)
    context_frames = network.count_context_frames(has_two_stages)
    metric = StoiMetric(
        "",
        "degraded",
        _compute_prediction,
        "predictor",
        (),
        context_frames,
        has_two_stages,
        map_shape,
    )
    return {
        name: metric._replace(name=name, value_index=index, reduce_map=reduce_map)
        for names, reduce_map in ((PREDICTED_METRICS, None), (WORST_STRETCH, find_worst_stretch))
        for index, name in enumerate(names)
    }


def get_predictor_metrics(params: dict[str, network.Weights]) -> dict[str, StoiMetric]:
    """Return all metrics of the predictor in `params`, by column name."""
    return _build_metrics(network.has_two_stages(params["predictor"]))


def build_predictor_params(model: StoiPredictor | None) -> dict[str, network.Weights]:
    """Validate `model`, and return its weights as `params`. None selects the default model."""
    model = StoiPredictor.default() if model is None else validate_model_type(model, StoiPredictor)
    if not network.has_valid_shapes(model.arrays):
        raise ValueError("model.arrays does not have the STOI predictor's names and shapes")
    return {"predictor": model.arrays}


def predict_stoi(
    degraded: ArrayLike,
    sample_rate: float,
    *,
    lengths: ArrayLike | None = None,
    model: StoiPredictor | None = None,
    return_map: bool = False,
) -> Any:
    """Estimate STOI and ESTOI without the clean speech.

    These are a model's estimates, not measurements. The model assumes that the loudest voice is the
    target. It cannot detect if that is wrong, nor what an enhancer has removed. The estimates do
    not depend on the level.

    Args:
        degraded: Speech of shape (..., time).
        sample_rate: In Hz. Static under `jit`.
        lengths: The number of valid samples in each item. Later samples are ignored.
        model: The network's weights. The default is `StoiPredictor.default()`.
        return_map: Return a `PredictionMap`, which also has the estimates over time.

    Returns:
        A `Prediction` of `stoi` and `estoi`, each of shape (...) and from 0 to 1. They are NaN if
        the item has less than 0.41 s of sound, or contains NaN or infinity.

    Raises:
        TypeError: If `model` is not a `StoiPredictor`, `degraded` has no audio dtype, or
            `sample_rate` is traced.
        ValueError: If `sample_rate`, `lengths`, or a shape in `degraded` or `model` is invalid.

    Example:
        >>> import numpy as np
        >>> noise = np.random.default_rng(0).normal(size=48000)
        >>> bool(predict_stoi(noise, 16000).stoi < 0.45)
        True
    """
    params = build_predictor_params(model)
    metrics = get_predictor_metrics(params)
    measure = Scorer(tuple(metrics[name] for name in PREDICTED_METRICS), return_map).get_measure()
    values, _, extras = score_arrays(measure, {"degraded": degraded}, sample_rate, lengths, params)
    scores = [values[name] for name in PREDICTED_METRICS]
    if not return_map:
        return Prediction(*scores)
    rows = jnp.unstack(extras["predicted_stoi_map"], axis=-2)
    return PredictionMap._make([*scores, *rows, extras["predicted_stoi_seconds"]])

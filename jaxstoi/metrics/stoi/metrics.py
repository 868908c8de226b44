"""The registry's entry point for the metrics of the STOI family."""

from typing import Any

import numpy as np

from jaxstoi.engine.measure import Request, Setup
from jaxstoi.io.checksums import hash_arrays, hash_model
from jaxstoi.metrics.options import serialize_key
from jaxstoi.metrics.registry import FULL_SCALE_DB_SPL
from jaxstoi.metrics.stoi.ni_stoi import NI_STOI, NI_STOI_REFVAD, build_ni_stoi_params
from jaxstoi.metrics.stoi.predict_stoi import (
    PREDICTED_METRICS,
    build_predictor_params,
    get_predictor_metrics,
)
from jaxstoi.metrics.stoi.scorer import Scorer
from jaxstoi.metrics.stoi.stoi import ESTOI, STOI

_METRICS = {metric.name: metric for metric in (STOI, ESTOI, NI_STOI_REFVAD, NI_STOI)}


def configure(request: Request) -> Setup:
    available_metrics, options = _METRICS, request.options
    level = options.get("full_scale_db_spl", FULL_SCALE_DB_SPL)
    params: Any = build_ni_stoi_params(options.get("speech_model"), level, options.get("key"))
    if any(name in PREDICTED_METRICS for name in request.metrics):
        params |= build_predictor_params(options.get("stoi_predictor"))
        available_metrics = available_metrics | get_predictor_metrics(params)
    metrics = tuple(available_metrics[name] for name in request.metrics)
    # Dropping unused parameters lets this share compiled programs with the array functions.
    used_params = {
        metric.params_key: params[metric.params_key] for metric in metrics if metric.params_key
    }

    def describe_settings() -> dict[str, Any]:
        components, level, key = params["listener"]
        return {
            "model": hash_arrays(np.asarray(components, "<f4")),
            "full_scale_db_spl": None if level is None else float(level),
            "key": serialize_key(key),
            **{name: hash_model(params[name]) for name in params.keys() & {"predictor"}},
        }

    scorer = Scorer(metrics, activity_roles=request.activity_roles)
    return Setup(scorer.get_measure(), used_params or None, describe=describe_settings)

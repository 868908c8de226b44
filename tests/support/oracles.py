"""Expected scores, from pystoi and from the literal float64 equations."""

import re

import jax
import numpy as np
import pystoi

import jaxstoi
from jaxstoi.metrics.stoi.threshold_noise import get_noise_table
from jaxstoi.numerics import literal

METRICS = ("stoi", "estoi", "ni_stoi", "ni_stoi_refvad")


def compute_expected_score(metric, reference, degraded, rate=16000, level=100, model=None):
    reference, degraded = np.asarray(reference, float), np.asarray(degraded, float)
    if metric in ("stoi", "estoi"):
        return pystoi.stoi(reference, degraded, rate, extended=metric == "estoi")
    return literal.ni_stoi(
        degraded,
        rate,
        (model or jaxstoi.SpeechModel.default()).components,
        reference=reference if metric == "ni_stoi_refvad" else None,
        noise=None if level is None else get_noise_table() * 10 ** (-level / 20),
    )


def compute_score(metric, reference, degraded, rate=16000, level=100, **options):
    """Return `metric` from jaxstoi's public array functions. `level` is full scale in dB SPL."""
    if metric in ("stoi", "estoi"):
        return getattr(jaxstoi, metric)(reference, degraded, rate, **options)
    activity_signal = reference if metric == "ni_stoi_refvad" else None
    return jaxstoi.ni_stoi(
        degraded, rate, reference=activity_signal, full_scale_db_spl=level, **options
    )


def compute_loss(metric, reference, degraded, **options):
    if metric in ("stoi", "estoi"):
        return getattr(jaxstoi, f"{metric}_loss")(reference, degraded, 16000, **options)
    activity_signal = reference if metric == "ni_stoi_refvad" else None
    return jaxstoi.ni_stoi_loss(degraded, 16000, reference=activity_signal, **options)


def assert_close(actual, expected, tolerance=1e-5, *, equal_nan=False):
    """Assert an absolute error of at most `tolerance`. NaN equals NaN only with `equal_nan`."""
    np.testing.assert_allclose(
        np.asarray(actual, float), expected, rtol=0, atol=tolerance, equal_nan=equal_nan
    )


def assert_row(row, reference, degraded, rate=16000):
    """Assert that `row` has the expected three default metrics of `reference` and `degraded`."""
    for metric in METRICS[:3]:
        assert_close(row[metric], compute_expected_score(metric, reference, degraded, rate))


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, float) - expected) / np.linalg.norm(expected)


def assert_lowers_at_full_precision(function, *arguments, has_products=True):
    """Assert HIGHEST precision in all products, which must exist exactly if `has_products`."""
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|dot|convolution).*", text)
    assert bool(products) == has_products
    assert all(product.count("HIGHEST") == 2 for product in products)


def fit_logistic_regression(scores, correct, trials):
    """Fit scikit-learn's unpenalised model, and return a function from scores to probabilities."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12)
    outcomes = np.repeat([1, 0], len(scores))
    model.fit(np.tile(scores, 2)[:, None], outcomes, np.r_[correct, trials - correct])
    return lambda scores: model.predict_proba(np.asarray(scores)[:, None])[:, 1]

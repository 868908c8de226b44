"""The logistic mapping: its fit against scikit-learn's, its files, and its column in `score`."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import jaxstoi
from jaxstoi import Calibration
from jaxstoi.cli import app
from tests.conftest import EXAMPLES
from tests.support.oracles import assert_close, fit_logistic_regression


@given(seed=st.integers(0, 999), slope=st.floats(-30, 30), scale=st.sampled_from([1e-3, 1, 100]))
def test_the_fit_is_a_logistic_regression(seed, slope, scale):
    rng = np.random.default_rng(seed)
    scores, trials = rng.uniform(0.7, 0.93, 40), rng.integers(1, 30, 40)
    correct = rng.binomial(trials, 1 / (1 + np.exp(slope * (scores - 0.8))))
    fitted = Calibration.fit(scale * scores, correct, trials)
    assert_close(fitted(scale * scores), fit_logistic_regression(scores, correct, trials)(scores))


@pytest.mark.parametrize(
    ("scores", "correct", "cause"),
    [
        ([0.1, 0.2, 0.3], [0, 0, 5], "separable"),
        ([0.1, 0.2, 0.3], [5, 2, 0], "separable"),
        ([0.2, 0.2, 0.2], [1, 2, 3], "scores are constant"),
        ([0.1, 0.2, 0.3], [5, 5, 5], "results are constant"),
        ([0.1, np.nan, 0.3], [1, 2, 3], "NaN"),
        ([0.1, 0.2, 0.3], [1, 2, 80], "between 0 and trials"),
        ([0.1, 0.2, 0.3], [1, 2], "shapes"),
    ],
)
def test_data_that_cannot_be_fitted(scores, correct, cause):
    with pytest.raises(ValueError, match=cause):
        Calibration.fit(scores, correct, 5)


def test_calibration_is_differentiable_in_the_score_and_its_parameters():
    calibration_gradient, score_gradient = jax.grad(lambda mapping, score: mapping(score), (0, 1))(
        Calibration(-8.0, 4.0), 0.5
    )
    assert_close(
        [score_gradient, calibration_gradient.a, calibration_gradient.b], [2, -0.125, -0.25]
    )


def test_score_applies_published_and_saved_mappings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Calibration(-30.0, 24.0, "ni_stoi").save("custom")
    assert Calibration.load("custom") == Calibration(-30.0, 24.0, "ni_stoi")
    arguments = ["score", str(EXAMPLES / "noisy"), "-r", str(EXAMPLES / "clean")]
    result = CliRunner().invoke(
        app, [*arguments, "--calibration", "ieee", "--model", "custom", "-o", "t.csv"]
    )
    assert result.exit_code == 0, result.output
    table = pd.read_csv("t.csv")
    assert_close(table.stoi_calibrated, 1 / (1 + np.exp(-17.4906 * table.stoi + 9.6921)))
    assert_close(table.ni_stoi_calibrated, 1 / (1 + np.exp(-30 * table.ni_stoi + 24)))

    rescored = jaxstoi.score("t.csv", metrics="ni_stoi", full_scale_db_spl=30)
    assert "stoi_calibrated" in rescored
    assert "ni_stoi_calibrated" not in rescored  # it would be stale
    for model, cause in [
        (Calibration.published("dantale"), "not among"),
        (Calibration(1, 1), "which metric"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jaxstoi.score("t.csv", metrics="ni_stoi,estoi", model=model)

"""`evaluate` against SciPy and scikit-learn, and `inspect`."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import jaxstoi
from jaxstoi.cli import app
from tests.conftest import EXAMPLES
from tests.support.oracles import assert_close, compute_expected_score, fit_logistic_regression


@pytest.fixture
def table():
    """Ten rows of each of 24 conditions. In `cafe` no trial is correct."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"condition": np.repeat(range(24), 10), "n_trials": 5})
    rows["noise"] = np.array(["ssn", "car", "cafe"])[rows.condition % 3]
    rows["snr_db"] = rows.condition - 12 + rng.random(240)
    rows["stoi"] = 0.6 + 0.02 * rows.snr_db + rng.normal(0, 0.03, 240)
    rows["n_correct"] = rng.binomial(5, 1 / (1 + np.exp(-rows.snr_db / 3))) * (rows.noise != "cafe")
    return rows.assign(sii=100 * rows.stoi + rng.normal(0, 9, 240), share=rows.n_correct / 5)


def compute_expected_figures(scores, mapped, target):
    return {
        "pearson": stats.pearsonr(mapped, target)[0],
        "rmse": np.sqrt(np.mean((mapped - target) ** 2)),
        "kendall": stats.kendalltau(scores, target)[0],
        "lcc": stats.pearsonr(scores, target)[0],
        "srcc": stats.spearmanr(scores, target)[0],
        "mse": np.mean((scores - target) ** 2),
    }


def assert_figures(row, *arguments):
    expected = compute_expected_figures(*arguments)
    assert_close(row[list(expected)], list(expected.values()), 1e-6)


def test_by_item_with_intervals_and_ranges(table):
    result = jaxstoi.evaluate(table, folds=1, breakdown="snr_db").figures.set_index("group")
    mapping = fit_logistic_regression(table.stoi, table.n_correct, table.n_trials)
    assert list(result.index[[1, -1]]) == ["snr_db -15 to -10", "snr_db 10 to 15"]
    for group, rows in {"all": table, "snr_db -5 to 0": table[table.snr_db.between(-5, 0)]}.items():
        assert_figures(result.loc[group], rows.stoi, mapping(rows.stoi), rows.share)
    lcc = lambda x, y, axis: stats.pearsonr(x, y, axis=axis)[0]  # noqa: E731
    expected = stats.bootstrap(
        (table.stoi, table.share), lcc, paired=True, method="percentile", rng=1
    )
    assert_close(result.loc["all", ["lcc_low", "lcc_high"]], expected.confidence_interval, 0.015)


def test_by_condition_cross_validated_with_a_noise_left_out(table):
    report = jaxstoi.evaluate(
        table, by="condition", leave_out={"noise": "Cafe"}, folds=99, resamples=0
    )
    means = table.groupby("condition")[["stoi", "share"]].mean().round(12)
    fitted = means[means.index % 3 != 2]
    mapped = np.zeros(24)
    for condition, score in means.stoi.items():
        training_points = fitted.drop(condition, errors="ignore")
        (mapped[condition],) = fit_logistic_regression(
            training_points.stoi, training_points.share, 1
        )([score])
    assert_figures(report.figures.iloc[0], means.stoi, mapped, means.share)
    assert_figures(report.figures.iloc[1], fitted.stoi, mapped[fitted.index], fitted.share)


def test_command_reads_a_spreadsheet_export(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.loc[3, "sii"] = np.nan
    spreadsheet = table.assign(
        Percent=100 * table.share, flat=1, noise=table.noise.replace("car", "[red]$x^$")
    )
    spreadsheet.rename(columns={"sii": "=SII"}).to_csv(
        "t.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig"
    )
    command = "evaluate t.csv --target percent --score-max 100 -m STOI,=SII,flat"
    command += " --breakdown noise --resamples 50 -o out"
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 0, result.output
    for text in ("[red]$x^$", "flat has no mapping", "left out 1 of the rows"):
        assert text in result.output
    saved, expected_report = (
        pd.read_csv("out/figures.csv"),
        jaxstoi.evaluate(table, measures="stoi,sii", resamples=0),
    )
    assert saved.measure[:3].tolist() == ["STOI", "'=SII", "flat"]
    assert_close(saved.pearson[:2], expected_report.figures.pearson)
    assert np.isnan(saved.mse[1])
    assert_close(
        jaxstoi.Calibration.load("out/stoi.safetensors").a, expected_report.calibrations["stoi"].a
    )
    assert all(
        (tmp_path / "out" / name).stat().st_size > 9999 for name in ("scatter.png", "figures.png")
    )
    assert CliRunner().invoke(app, command.split()).exit_code == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": "pesq"}, "column 'pesq'"),
        ({"measures": "noise"}, "row 1: noise is 'ssn'"),
        ({"leave_out": {"noise": "caffe"}}, "no row has noise = caffe"),
        ({"breakdown": "noise", "ranges": [0, 5]}, "no numbers"),
        ({"target": "sii"}, "outside 0 to 1"),
        ({"breakdown": "snr_db", "ranges": [5, 0]}, "rising"),
    ],
)
def test_invalid_options_are_rejected(table, options, message):
    with pytest.raises(ValueError, match=message):
        jaxstoi.evaluate(table, **options)


def test_a_steep_curve_keeps_its_mapping():
    table = pd.DataFrame({"stoi": np.arange(1, 9) / 10, "score": [0, 0, 0, 0.2, 0.9, 1, 1, 1]})
    report = jaxstoi.evaluate(table, resamples=0)
    assert_close(
        report.calibrations["stoi"](table.stoi),
        fit_logistic_regression(table.stoi, table.score, 1)(table.stoi),
    )
    assert "without 2 of the folds" in report.notes[0]
    assert report.points["stoi"].mapped.isna().tolist() == table.score.between(0.1, 0.9).tolist()


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda t: 1 - t.share, "runs backwards"),
        (lambda t: 0.08 + 0.05 * t.stoi, r"only goes from \d+% to 12%"),
        (lambda t: pd.Series({0: 0.2, 120: 0.7, 239: 0.6}), "could be chance"),
    ],
)
def test_a_fit_that_the_data_do_not_support_is_not_saved(table, tmp_path, score, message):
    rows = table[["stoi"]].assign(score=score(table)).dropna()
    report = jaxstoi.evaluate(rows, resamples=0)
    assert re.search(message, " ".join(report.notes))
    assert message != "runs backwards" or report.figures.pearson[0] < -0.3
    (panel,) = report.scatter_figure().axes
    assert len(panel.lines) == 1  # the points, and no curve
    assert re.search(f"^No curve, as .*{message}", panel.get_title().replace("\n", " "))
    rows.to_csv(tmp_path / "t.csv")
    result = CliRunner().invoke(
        app, ["evaluate", f"{tmp_path}/t.csv", "--resamples", "0", "-o", f"{tmp_path}/o"]
    )
    assert result.exit_code == 0, result.output
    assert sorted(p.suffix for p in (tmp_path / "o").iterdir()) == [".csv", ".png", ".png"]
    assert "No calibration was written" in result.output
    assert "95%" not in result.output


def test_only_a_panel_without_a_curve_gives_a_reason(table):
    report = jaxstoi.evaluate(table.assign(flat=1), measures="stoi,flat", resamples=0)
    calibrated, constant = report.scatter_figure().axes
    assert (len(calibrated.lines), calibrated.get_title()) == (2, "")
    assert len(constant.lines) == 1
    assert constant.get_title().startswith("No curve, as the scores are constant")
    assert list(report.calibration_errors) == ["flat"]


def test_pearson_and_lcc_are_explained_in_the_table_and_the_plot(table, tmp_path):
    table.to_csv(tmp_path / "t.csv", index=False)
    result = CliRunner().invoke(
        app, ["evaluate", f"{tmp_path}/t.csv", "--resamples", "20", "-o", f"{tmp_path}/o"]
    )
    assert result.exit_code == 0, result.output
    output = " ".join(result.output.split())
    expected_text = "Pearson after the measure's fitted mapping, and LCC without it"
    assert expected_text in output
    assert expected_text in jaxstoi.evaluate(table, resamples=0).groups_figure().get_suptitle()
    assert "95% interval" in output
    assert "No calibration" not in output


def test_intervals_resample_listeners_as_clusters():
    """Each listener's rows are copies of one point, so they must not narrow the interval."""
    scores, noise = np.random.default_rng(0).random((2, 20))
    points = pd.DataFrame({"stoi": scores, "score": (scores + noise) / 2, "Listener": range(20)})
    copies = pd.concat([points] * 15, ignore_index=True)
    copies["Listener"] = [f"{n}.0" if row % 2 else n for row, n in enumerate(copies.Listener)]
    lcc = lambda x, y, axis: stats.pearsonr(x, y, axis=axis)[0]  # noqa: E731
    expected = stats.bootstrap((scores, points.score), lcc, paired=True, method="percentile", rng=1)
    row = jaxstoi.evaluate(copies).figures.iloc[0]
    assert_close(row[["lcc_low", "lcc_high"]], expected.confidence_interval, 0.04)
    assert jaxstoi.evaluate(copies, by="listener", resamples=0).figures.points[0] == 20


def test_inspect_plots_scores_and_masks_silence(pair):
    x, y = (np.concatenate([s[:24000], 0 * s[:16000], s[24000:]]) for s in pair)
    _, strip, *panels = jaxstoi.inspect(y, reference=x, sample_rate=16000).axes[:5]
    for panel, metric in zip(panels, ("stoi", "estoi", "ni_stoi"), strict=True):
        assert panel.get_title() == f"{metric} = {compute_expected_score(metric, x, y):.3f}"
        values = panel.images[0].get_array()
        assert_close(values.mean(), compute_expected_score(metric, x, y), 5e-3)
        assert values.mask[:, 122:190].all()  # of 312 columns, these lie in the silent second
    assert not strip.images[0].get_array()[:, 122:190].any()
    assert strip.images[0].get_array()[1, 200:300].all()


def test_inspect_command_writes_a_plot_or_rejects_its_input(write_audio, tmp_path):
    write_audio("$a^$.wav", np.random.default_rng(0).normal(0, 0.1, (44100, 2)), 44100)
    for subject in ("$a^$.wav", "default"):
        result = CliRunner().invoke(app, ["inspect", subject, "-o", "p.png", "--overwrite"])
        assert result.exit_code == 0, result.output
        assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    write_audio("silent.wav", np.zeros(16000))
    for subject, message in [
        ("silent.wav", "is silent"),
        (str(EXAMPLES / "noisy"), "one recording"),
    ]:
        result = CliRunner().invoke(app, ["inspect", subject, "-o", "q.png"])
        assert result.exit_code == 2
        assert message in result.output

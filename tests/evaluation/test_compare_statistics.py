"""The intervals and tests of `compare`, in seeded simulations with known true values."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxstoi import Measure, compare
from jaxstoi.evaluation.statistics import apply_holm_correction, estimate_means
from tests.support.oracles import assert_close

TRIAL_COUNT = 3000
DISTRIBUTIONS = {  # each has a sampling function and the true mean
    "normal": (lambda rng, shape: rng.normal(0.7, 0.1, shape), 0.7),
    "near the ceiling": (lambda rng, shape: rng.beta(8, 1, shape), 8 / 9),
    "heavy tails": (lambda rng, shape: rng.standard_t(3, shape), 0),
}


def compute_coverage(estimates, true_mean):
    return np.mean((estimates.low <= true_mean) & (true_mean <= estimates.high))


@pytest.mark.parametrize("sample_size", [12, 30, 200])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_interval_coverage_and_false_positive_rate(distribution, sample_size):
    draw, true_mean = DISTRIBUTIONS[distribution]
    first, second = draw(np.random.default_rng(sample_size), (2, sample_size, TRIAL_COUNT))
    gains = estimate_means(second - first, np.arange(sample_size))
    assert (
        0.93 <= compute_coverage(estimate_means(first, np.arange(sample_size)), true_mean) <= 0.97
    )
    assert 0.93 <= compute_coverage(gains, 0) <= 0.97
    assert np.mean(gains.p < 0.05) <= 0.06


@pytest.mark.parametrize("talker_count", [2, 6, 25])
def test_talkers_of_unequal_sizes(talker_count):
    rng = np.random.default_rng(talker_count)
    groups = np.repeat(np.arange(talker_count), rng.integers(5, 40, talker_count))
    gains = rng.normal(size=(talker_count, TRIAL_COUNT))[groups] + rng.normal(
        size=(len(groups), TRIAL_COUNT)
    )
    estimates = estimate_means(gains, groups)
    assert 0.93 <= compute_coverage(estimates, 0) <= 0.97
    assert np.mean(estimates.p < 0.05) <= 0.06
    assert compute_coverage(estimate_means(gains, np.arange(len(groups))), 0) < 0.7


def test_holms_correction():
    assert_close(
        apply_holm_correction(np.array([0.04, np.nan, 0.01, 0.03, 0.6])),
        [0.09, np.nan, 0.04, 0.09, 0.6],
        equal_nan=True,
    )


def make_table(scores, **columns):
    """Return one table of `scores`, which has shape (systems, utterances)."""
    parts = [
        pd.DataFrame(
            {
                "system": f"s{n}",
                "utterance": range(len(system_scores)),
                "stoi": system_scores,
                **columns,
            }
        )
        for n, system_scores in enumerate(scores)
    ]
    return pd.concat(parts)


def test_p_is_corrected_for_every_test_in_the_summary():
    scores = np.random.default_rng(0).normal(0.7, 0.05, (3, 40)) + np.c_[[0, 0.04, 0]]
    summary = compare(make_table(scores, snr=np.arange(40) % 2), by="snr").summary
    assert summary["snr"].tolist() == ["all"] * 3 + [0] * 3 + [1] * 3
    parts = scores, scores[:, ::2], scores[:, 1::2]
    min_p_value = min(stats.ttest_rel(part[n], part[0]).pvalue for part in parts for n in (1, 2))
    np.testing.assert_allclose(summary["p"].min(), 6 * min_p_value)


@pytest.mark.parametrize(("talker_count", "is_default"), [(2, False), (4, False), (5, True)])
def test_talkers_are_the_unit_if_there_are_five_or_on_request(talker_count, is_default):
    scores = np.random.default_rng(1).normal(0.7, 0.05, (2, 40))
    rows = make_table(scores, Speaker=np.arange(40) * talker_count // 40)
    gains = scores[1] - scores[0]
    by_talker = stats.ttest_1samp(gains.reshape(talker_count, -1).mean(1), 0).pvalue
    by_utterance = stats.ttest_1samp(gains, 0).pvalue
    for talker, is_by_talker in {None: is_default, "speaker": True, "none": False}.items():
        result = compare(rows, talker=talker)
        assert_close(result.summary["p"][1], by_talker if is_by_talker else by_utterance)
        unit = f"the {talker_count} groups of the column speaker" if is_by_talker else "utterances"
        assert f"tests are over {unit}" in result.to_markdown()
    assert compare(rows, by="speaker", talker="speaker").summary["p"].count() == 1 + talker_count


def make_dependent_scores(scores, has_windows):
    """Return a table of `scores` of shape (systems, recordings, rows of one recording)."""
    rows = []
    for (system, recording, index), score in np.ndenumerate(scores):
        row = {"system": f"s{system}", "reference": f"clean/{recording}.wav", "stoi": score}
        if has_windows:
            window = {"window_start": 2.0 * index, "window_end": 2.0 * index + 2}
            rows.append(row | window | {"degraded": f"s{system}/{recording}.wav"})
        else:
            rows.append(row | {"degraded": f"s{system}/{recording}_snr{index}.wav"})
    return pd.DataFrame(rows)


@pytest.mark.parametrize("has_windows", [True, False])
def test_windows_and_outputs_of_one_reference_are_one_cluster(has_windows):
    """Each recording has equally many rows, so the exact test is that of the recordings' means."""
    rng = np.random.default_rng(0)
    scores = rng.normal(rng.normal(0.8, 0.03, (2, 5, 1)), 0.02, (2, 5, 30))
    result = compare(rows := make_dependent_scores(scores, has_windows))
    test = stats.ttest_rel(*scores.mean(2)[::-1])
    expected = [*test.confidence_interval(), test.pvalue]
    assert_close(result.summary.loc[1, ["gain_low", "gain_high", "p"]], expected)
    assert "tests are over 5 recordings" in result.to_latex()
    independent = stats.ttest_rel(*scores.reshape(2, -1))
    assert_close(compare(rows, talker="utterance").summary["p"][1], independent.pvalue)
    assert compare(make_dependent_scores(scores[:, :1], has_windows)).summary["p"].isna().all()


def test_intervals_stay_within_the_range_of_the_metric():
    summary = compare(make_table([[0.05, 0.9, 0.5], [0.95, 0.1, 0.9]])).summary
    assert summary[["low", "high"]].to_numpy().tolist() == [[0, 1], [0, 1]]
    assert summary.loc[1, ["gain_low", "gain_high"]].tolist() == [-1, 1]
    assert compare(make_table([[-0.1, 0.9], [0.5, 0.6]])).summary["low"][0] == -1


def test_scores_in_percent_are_rejected():
    with pytest.raises(ValueError, match=r"s1.*stoi is 85, outside its range of -1 to 1"):
        compare(make_table([[0.8, 0.9], [85, 95]]))


def test_spellings_of_one_number_are_one_condition():
    scores = np.random.default_rng(0).normal(0.7, 0.05, (2, 8))
    snrs = ["2.5", "2.50", "0.0", "-0.0", "+0", "2,5", "007", "7"]
    summary = compare(make_table(scores, snr=snrs), by="snr").summary
    assert summary["n"][::2].tolist() == [8, 3, 3, 1, 1]
    assert_close(summary["mean"][4], scores[0, [0, 1, 5]].mean())


def test_names_like_formulas_are_escaped_and_round_trip(tmp_path):
    names = ["full", "-attention", "+GAN", "-1+2", "@16k", "'=quoted", "-5 dB", "1.1", "1.10"]
    rows = make_table(np.random.default_rng(0).uniform(size=(len(names), 3)))
    compare(rows.assign(system=np.repeat(names, 3)), output=tmp_path)
    cells = pd.read_csv(tmp_path / "summary.csv")["system"].tolist()
    assert cells == ["full", *(f"'{name}" for name in names[1:6]), *names[6:]]
    assert compare(tmp_path / "scores.csv").summary["system"].tolist() == names


def test_identical_systems_and_a_single_utterance():
    identical_row = compare(make_table([[0.5, 0.6, 0.9]] * 2)).summary.iloc[1]
    assert identical_row[["gain", "gain_low", "gain_high", "p", "high"]].tolist() == [0, 0, 0, 1, 1]
    single_utterance_row = compare(make_table([[0.5], [0.75]])).summary.iloc[1]
    assert_close(
        single_utterance_row[["gain", "gain_low", "p"]], [0.25, np.nan, np.nan], equal_nan=True
    )


def test_a_missing_error_rate_counts_as_the_worst():
    rows = make_table([[0.2, 0.6, 0.1], [0.1, np.nan, 0.05]]).rename(columns={"stoi": "wer"})
    result = compare(rows, metrics=Measure.from_function("wer", min, higher_is_better=False))
    assert_close(result.summary["mean"], [0.3, 0.25])
    assert result.worst["utterance"].tolist() == ["1", "2", "0"]
    assert "**0.250**" in result.to_markdown()
    with pytest.raises(ValueError, match="not known what silence scores"):
        compare(rows, metrics="wer")

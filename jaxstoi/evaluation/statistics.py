"""Means with their intervals and paired tests, and figures of agreement with listeners."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
_RESAMPLE_COUNT = 1999
# Fewer clusters give too few different resamples. With more, the mean is as good as normal.
_MIN_RESAMPLED_CLUSTERS, _MAX_RESAMPLED_CLUSTERS = 10, 5000


class Estimates(NamedTuple):
    """For each column of some values. With one cluster, all but the mean is NaN."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    p: np.ndarray  # two-sided, of the hypothesis that the true mean is 0


def _compute_pseudo_values(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return the jackknife's pseudo-values of `values`, centred on the mean.

    `values` has shape (utterances, columns), and the result (clusters, columns).
    """
    sizes, sums = np.bincount(clusters), np.zeros((clusters.max() + 1, values.shape[1]))
    np.add.at(sums, clusters, values - values.mean(0))
    means_without = -sums / (len(values) - sizes)[:, None]
    return values.mean(0) + (len(sizes) - 1) * (means_without.mean(0) - means_without)


def _compute_bootstrap_quantiles(deviations: np.ndarray) -> np.ndarray:
    """Return two quantiles of Student's statistic, with shape (2, columns).

    `deviations` has shape (clusters, columns). Each resample serves all columns.
    """
    count = len(deviations)

    def compute_t(indices: np.ndarray, axis: int) -> np.ndarray:
        rows = indices.reshape(-1, count)
        bins = rows + count * np.arange(len(rows))[:, None]
        shares = np.bincount(bins.ravel(), minlength=rows.size).reshape(rows.shape) / count
        means = shares @ deviations
        variances = (shares @ deviations**2 - means**2).clip(1e-200) / (count - 1)
        return (means / np.sqrt(variances)).T.reshape(-1, *indices.shape[:-1])

    result = stats.bootstrap(
        (np.arange(count),),
        compute_t,
        n_resamples=_RESAMPLE_COUNT,
        batch=max(1, 2**18 // count),
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return np.array(result.confidence_interval)


def estimate_means(values: np.ndarray, clusters: np.ndarray) -> Estimates:
    """Estimate from `values` of shape (utterances, columns), whose rows depend within `clusters`.

    The test is Student's, which for differences is the paired t-test. The interval is Student's
    too, but on each side it reaches at least as far as the studentised bootstrap's, which follows
    the skew of scores near a ceiling or with a few failures.
    """
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    mean = values.mean(0)
    if len(sizes) == 1:
        return Estimates(mean, *np.full((3, len(mean)), np.nan))
    pseudo_values, is_constant = _compute_pseudo_values(values, clusters), np.ptp(values, 0) == 0
    # Clusters of unequal sizes are worth fewer equal ones.
    freedom = max(sizes.sum() ** 2 / np.square(sizes).sum() - 1, 1)
    quantiles = np.full((2, 1), student := stats.t.isf((1 - CONFIDENCE) / 2, freedom))
    with warnings.catch_warnings(action="ignore"):  # of columns that are constant
        p = 2 * stats.t.sf(np.abs(stats.ttest_1samp(pseudo_values, 0).statistic), freedom)
        if _MIN_RESAMPLED_CLUSTERS <= len(sizes) <= _MAX_RESAMPLED_CLUSTERS:
            # Resamples that miss the only few outliers have almost no spread, and so a huge t.
            quantiles = np.abs(_compute_bootstrap_quantiles(pseudo_values - mean)[::-1]).clip(
                student, 2 * student
            )
        below, above = np.where(is_constant, 0, quantiles * stats.sem(pseudo_values))
    return Estimates(mean, mean - below, mean + above, np.where(is_constant, mean == 0, p))


def apply_holm_correction(p: np.ndarray) -> np.ndarray:
    """Correct the p-values `p` for their number. NaN is no test, and stays NaN."""
    order, corrected = np.argsort(p)[: np.isfinite(p).sum()], np.full(len(p), np.nan)
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


def compute_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Return Pearson's r, or NaN if `x` or `y` is constant. SciPy's takes six times as long."""
    return np.corrcoef(x, y)[0, 1] if np.ptp(x) and np.ptp(y) else np.nan


def compute_agreement(scores: np.ndarray, target: np.ndarray) -> dict[str, float]:
    """Return the AVIntell paper's figures, of the `scores` as they are."""
    return {
        "lcc": compute_correlation(scores, target),
        "srcc": compute_correlation(stats.rankdata(scores), stats.rankdata(target)),
        "mse": np.square(scores - target).mean(),
    }


def compute_all_agreement(
    scores: np.ndarray, mapped: np.ndarray, target: np.ndarray
) -> dict[str, float]:
    """Add the NI-STOI paper's figures: two of the `mapped` scores, and Kendall's tau-b."""
    figures = dict.fromkeys(("pearson", "rmse", "kendall"), np.nan)
    if (is_mapped := ~np.isnan(mapped)).any():
        figures["pearson"] = compute_correlation(mapped[is_mapped], target[is_mapped])
        figures["rmse"] = np.sqrt(np.square(mapped - target)[is_mapped].mean())
    if scores.size > 2:
        figures["kendall"] = stats.kendalltau(scores, target, method="asymptotic").statistic
    return figures | compute_agreement(scores, target)


def add_intervals(
    compute: Callable[..., dict[str, float]],
    columns: Sequence[np.ndarray],
    resample_count: int,
    clusterings: Sequence[Any],
) -> dict[str, float]:
    """Return each figure of `compute(*columns)`, and as `_low` and `_high` its 95% interval.

    Each of `clusterings` labels the points, such as by listener. Whole clusters are resampled, for
    each by itself (Owen's pigeonhole bootstrap). Without any, the points are resampled.
    """
    size, rng, resamples = columns[0].size, np.random.default_rng(0), []
    all_codes = [np.unique(labels, return_inverse=True)[1] for labels in clusterings]
    all_codes = [codes for codes in all_codes if codes.max()] or [np.arange(size)]
    for _ in range(resample_count):
        weights = np.ones(size, int)
        for codes in all_codes:
            count = codes.max() + 1
            weights *= np.bincount(rng.integers(count, size=count), minlength=count)[codes]
        if weights.any():
            resamples.append(compute(*(np.repeat(column, weights) for column in columns)))
    result, tail = dict[str, float](), (1 - CONFIDENCE) / 2
    for name, value in compute(*columns).items():
        values = [figures[name] for figures in resamples if not np.isnan(figures[name])]
        low, high = np.quantile(values, [tail, 1 - tail]) if values and size > 2 else (np.nan,) * 2
        result |= {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}
    return result

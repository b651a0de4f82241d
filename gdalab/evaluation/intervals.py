"""Confidence intervals for a paired gain, allowing for predictions that depend on each other."""

import math
from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.optimize import bisect
from scipy.special import stdtrit

Z_95 = 1.959964  # the standard normal quantile of a two-sided 95% interval
SEGMENT_COUNT = 5  # the number of clusters of consecutive batches in a stream


def compute_paired_interval(
    differences: pd.Series, images: pd.Series, clusterings: Iterable[pd.Series] = ()
) -> tuple[float, float]:
    """Compute a 95% confidence interval for the mean of paired differences in correctness.

    Args:
        differences: For each prediction, 1 (fixed), −1 (broken) or 0.
        images: Each prediction's image ID. Predictions of one image form a cluster.
        clusterings: Further sources of dependence, each as a cluster ID for each prediction.
            The one that widens the interval most applies.

    Returns:
        The lower and the upper bound, in [−1,1].
    """
    fixed_rate = float((differences > 0).mean())
    broken_rate = float((differences < 0).mean())
    sample_size = _estimate_effective_sample_size(differences, images)
    inflations = [
        _estimate_variance_inflation(differences, images, clusters, sample_size)
        for clusters in clusterings
    ]
    sample_size = max(1.0, sample_size / max(inflations, default=1.0))
    return _compute_score_interval(fixed_rate, broken_rate, sample_size)


def list_clusterings(rows: pd.DataFrame, scopes: set[str]) -> list[pd.Series]:
    """List the ways in which predictions of different images depend on each other.

    A cluster spans all of a seed's streams. They hold the same images in the same order, and a
    difference between two shifts is no sampling error.

    Args:
        rows: One method's predictions, with the columns `seed` and `batch`.
        scopes: The scopes of the method and of its baseline.

    Returns:
        The `clusterings` of `compute_paired_interval`: none for per-image methods, the batches
        for batch methods, and also segments of the stream and whole seeds for stream methods.
    """
    if scopes <= {"image"}:
        return []
    batches = rows["batch"].rank(method="dense") - 1
    units = [batches]
    if not scopes <= {"image", "batch"}:
        segments = batches * SEGMENT_COUNT // (batches.max() + 1)
        units += [segments, rows["seed"]]
    return [rows.groupby([rows["seed"], unit], dropna=False).ngroup() for unit in units]


def format_interval(low: float, high: float) -> tuple[str, str]:
    """Format bounds in points with one decimal, or with more if they would be equal."""
    decimals = 1
    while low < high and round(low, decimals) == round(high, decimals):
        decimals += 1
    return f"{low:.{decimals}f}", f"{high:.{decimals}f}"


def _compute_score_interval(
    fixed_rate: float, broken_rate: float, sample_size: float
) -> tuple[float, float]:
    """Return the range of gains that Tango's (1998) score test does not reject."""
    observed_gain = fixed_rate - broken_rate

    def compute_rejection_margin(gain: float) -> float:
        # The maximum-likelihood broken rate, given `gain`, is the root of a quadratic.
        b = gain * (2 - fixed_rate + broken_rate) - fixed_rate - broken_rate
        discriminant = max(0, b**2 + 8 * broken_rate * gain * (1 - gain))
        broken_rate_estimate = (math.sqrt(discriminant) - b) / 4
        variance = max(0, 2 * broken_rate_estimate + gain * (1 - gain)) / sample_size
        return abs(observed_gain - gain) - Z_95 * math.sqrt(variance)

    def find_bound(limit: float) -> float:
        if observed_gain == limit:
            return limit
        return bisect(compute_rejection_margin, observed_gain + 1e-9 * limit, limit)

    return find_bound(-1.0), find_bound(1.0)


def _estimate_effective_sample_size(differences: pd.Series, images: pd.Series) -> float:
    """Divide the row count by the design effect of clustering by image (Rao and Scott, 1992)."""
    cluster_indices, cluster_ids = pd.factorize(images)
    row_count, cluster_count = len(differences), len(cluster_ids)
    if cluster_count in (1, row_count):
        return cluster_count
    deviations = (differences - differences.mean()).to_numpy()
    cluster_sums = np.bincount(cluster_indices, weights=deviations)
    # Add one pseudo-cluster, whose rows all change, to regularize the design effect.
    pseudo_cluster_sum = row_count / cluster_count
    cluster_sum_of_squares = np.square(cluster_sums).sum() + pseudo_cluster_sum**2
    sample_size = row_count * np.square(deviations).sum() / cluster_sum_of_squares
    return float(np.clip(sample_size, cluster_count, row_count))


def _estimate_variance_inflation(
    differences: pd.Series, images: pd.Series, clusters: pd.Series, sample_size: float
) -> float:
    """Return the factor, at least 1, by which `clusters` divide the images' `sample_size`."""
    cluster_count = clusters.nunique()
    deviations = differences - differences.mean()
    if cluster_count < 2 or not deviations.any():
        return 1.0
    # Two-way clustering (Cameron, Gelbach and Miller, 2011): the variance between clusters, plus
    # the covariance of an image's rows in different clusters. All are variances of the sum.
    image_variance = deviations.pow(2).sum() * len(deviations) / sample_size
    cluster_variance = _estimate_sum_variance(deviations, [clusters])
    covariance = max(0, image_variance - _estimate_sum_variance(deviations, [clusters, images]))
    # Few clusters estimate their variance poorly, so it gets Student's quantile. The quantile for
    # one degree of freedom, 12.7, would hide nearly every gain.
    quantile = stdtrit(max(2, cluster_count - 1), 0.975)
    variance = cluster_variance * (quantile / Z_95) ** 2 + covariance
    return max(1.0, float(variance / image_variance))


def _estimate_sum_variance(deviations: pd.Series, cluster_keys: list[pd.Series]) -> float:
    """Return the cluster-robust variance of the sum, unbiased also for unequal cluster sizes."""
    clusters = deviations.groupby(cluster_keys)
    leverages = clusters.size() / len(deviations)
    return float((clusters.sum() ** 2 / (1 - leverages)).sum())

"""Summary statistics of per-image predictions, with paired confidence intervals."""

import numpy as np
import pandas as pd

from gdalab.data.corruptions import GROUPS
from gdalab.evaluation.conditions import list_varying_settings
from gdalab.evaluation.intervals import compute_paired_interval, list_clusterings
from gdalab.evaluation.table import Run, load_run_rows
from gdalab.utils.errors import check_name

MIN_NOTE_FRACTION = 0.9  # of the images left alone, for a summary to give the reason


def summarize(predictions: Run, by: str | None = None, baseline: str = "source") -> pd.DataFrame:
    """Compute each method's accuracy and its gain over a baseline.

    Args:
        predictions: The rows that `evaluate` returned, or a run directory. The rows of several
            runs may be concatenated.
        by: A column that splits the summary further, such as "shift" or "seed".
        baseline: The method that gains are paired against.

    Returns:
        A row for each condition, value of `by` and method, with these columns.

        - condition: "clean", "mixed 5" (one mixed stream at severity 5) or "separate 5" (one
          corruption per stream).
        - data, classifier, protocol, order, batch_size: Each is present only if it differs
          between the rows, and then splits the summary.
        - n, images: The number of predictions, and of distinct images among them.
        - accuracy, noise, blur, weather, digital: In %, overall and per corruption group.
        - gain, gain_low, gain_high: Percentage points over `baseline`, with a 95% interval.
        - fixed, broken: The number of predictions that became correct, and incorrect.
        - entropy: The mean, in nats.
        - calibration_error: The expected calibration error over 15 bins, in %.
        - prediction_bias: The L1 distance between the predicted and the true label
          distribution, averaged over streams.
        - seconds_per_image: The method's time, without reading and corrupting images.
        - left_alone, note: Present only if a method, such as `auto`, declined to adapt an image.
          The share of such predictions in % and, from 90% on, the most frequent reason.

    Example:
        >>> gdalab.summarize("runs/cifar", by="shift", baseline="tent")
    """
    rows = join_baseline(predictions, baseline)
    split_columns = list_varying_settings(rows)
    if by is not None:
        check_name("column", by, rows.columns)
        split_columns.append(by)
    group_columns = list(dict.fromkeys(["condition", *split_columns, "method"]))
    has_reasons = "reason" in rows and rows["reason"].fillna("").ne("").any()
    summaries = []
    for values, group in rows.groupby(group_columns, sort=False, dropna=False):
        summary = dict(zip(group_columns, values, strict=True))
        summary |= _summarize_group(group, is_baseline=summary["method"] == baseline)
        if has_reasons:
            summary |= _summarize_reasons(group["reason"])
        summaries.append(summary)
    return pd.DataFrame(summaries)


def _summarize_group(rows: pd.DataFrame, is_baseline: bool) -> dict[str, float]:
    low, high = (0, 0) if is_baseline else _compute_gain_interval(rows)
    group_accuracies = 100 * rows["correct"].groupby(rows["shift"].map(GROUPS)).mean()
    biases = [
        compute_prediction_bias(stream["prediction"], stream["label"])
        for _, stream in rows.groupby(["seed", "stream"])
    ]
    return {
        "n": len(rows),
        "accuracy": 100 * rows["correct"].mean(),
        "gain": 100 * rows["change"].mean(),
        "gain_low": 100.0 * low,
        "gain_high": 100.0 * high,
        **{group: group_accuracies.get(group, np.nan) for group in GROUPS.values()},
        "entropy": rows["entropy"].mean(),
        "calibration_error": 100 * compute_calibration_error(rows["confidence"], rows["correct"]),
        "prediction_bias": float(np.mean(biases)),
        "seconds_per_image": rows["seconds"].mean(),
        "images": rows["image"].nunique(),
        "fixed": int((rows["change"] > 0).sum()),
        "broken": int((rows["change"] < 0).sum()),
    }


def _compute_gain_interval(rows: pd.DataFrame) -> tuple[float, float]:
    clusterings = []
    if "batch" in rows and rows["batch"].notna().all():
        clusterings = list_clusterings(rows, {*rows["scope"], *rows["scope_before"]})
    return compute_paired_interval(rows["change"], rows["image"], clusterings)


def _summarize_reasons(reasons: pd.Series) -> dict[str, float | str]:
    """`reasons` says why each image was left alone, and is empty for an adapted image."""
    counts = reasons[reasons != ""].value_counts()
    fraction = counts.sum() / len(reasons)
    note = counts.idxmax() if fraction >= MIN_NOTE_FRACTION else ""
    return {"left_alone": 100 * fraction, "note": note}


def join_baseline(predictions: Run, baseline: str = "source") -> pd.DataFrame:
    """Pair each prediction with the baseline's prediction of the same shifted image.

    Args:
        predictions: The rows that `evaluate` returned, or a run directory.
        baseline: The method to pair against.

    Returns:
        The rows, with `condition`, `correct` (0 or 1), the baseline's `correct_before`,
        `prediction_name_before` and `scope_before`, and `change`: 1 if fixed, −1 if broken and
        otherwise 0.
    """
    rows = load_run_rows(predictions).reset_index(drop=True)
    check_name("baseline", baseline, rows["method"].unique())
    prefix = np.where(rows["stream"] == "mixed", "mixed ", "separate ")
    condition = prefix + rows["severity"].astype(str)
    rows["condition"] = condition.where(rows["stream"] != "none", "clean")
    rows["correct"] = (rows["prediction"] == rows["label"]).astype(int)
    if "seed" not in rows:  # number the concatenated runs: a position occurs once in each
        position_key = rows.filter(["stream", "severity", "visit", "method"]).columns
        position = "position" if "position" in rows else "image"
        runs = rows.groupby([*list_varying_settings(rows), *position_key, position], dropna=False)
        rows["seed"] = runs.cumcount()
    if "scope" not in rows:
        rows["scope"] = "stream"  # assume the widest dependence
    if "batch" not in rows and {"position", "batch_size"} <= set(rows.columns):
        rows["batch"] = rows["position"] // rows["batch_size"]
    stream_key = rows.filter(["seed", "stream", "severity", "visit"]).columns
    image_key = [*list_varying_settings(rows), *stream_key, "image"]
    # In concatenated runs, an image may occur several times under one key.
    rows["repeat"] = rows.groupby([*image_key, "method"], sort=False, dropna=False).cumcount()
    join_key = [*image_key, "repeat"]
    baseline_rows = rows[rows["method"] == baseline]
    baseline_rows = baseline_rows.filter([*join_key, "correct", "prediction_name", "scope"])
    rows = rows.merge(baseline_rows, on=join_key, suffixes=("", "_before"))
    return rows.assign(change=rows["correct"] - rows["correct_before"])


def compute_calibration_error(
    confidence: pd.Series, correct: pd.Series, bin_count: int = 15
) -> float:
    """Return the expected calibration error over equal-width bins, for `correct` in {0,1}."""
    bin_errors = (correct - confidence).groupby(np.ceil(confidence * bin_count)).sum()
    return float(bin_errors.abs().sum() / len(confidence))


def compute_prediction_bias(predictions: pd.Series, labels: pd.Series) -> float:
    """Return Panda's L1 distance between the predicted and true label distributions, in [0,2]."""
    count_differences = predictions.value_counts().sub(labels.value_counts(), fill_value=0)
    return float(count_differences.abs().sum() / len(labels))

"""Charts of an evaluation run, from the rows of `evaluate` or from a run directory."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gdalab.evaluation.conditions import format_value, split_conditions, split_experiments
from gdalab.evaluation.metrics import summarize
from gdalab.evaluation.table import Run, load_run_rows
from gdalab.plot.canvas import COLORS, add_legend_below, create_panels, format_label
from gdalab.plot.charts import compute_error_bars, draw_boxes, draw_gains, draw_grouped_bars
from gdalab.utils.errors import GdalabError, check_integer, check_name

CLEAN_COLOR = COLORS[2]  # green, as in GDA's paper
SOURCE_COLOR = COLORS[1]  # orange, as in GDA's paper
METHOD_COLORS = [COLORS[index] for index in (0, 4, 6, 5, 3, 9, 7)]  # the most distinct first
MARKERS = "osD^vP"
MAX_CLASSES = 20
MAX_CURVE_POINTS = 500
MAX_TITLE_LENGTH = 70


def entropy(rows: Run, clean_label: str = "clean") -> Figure:
    """Plot the prediction entropy of clean, corrupted and adapted images (GDA's Fig. 4).

    A box spans the quartiles, and its whiskers the 5th to the 95th percentile.

    Args:
        rows: The rows that `evaluate` returns, a selection of them, or a run directory. The box
            for clean images requires "none" among the run's corruptions.
        clean_label: The label of that box.

    Returns:
        The figure, with one panel per shift and severity.

    Example:
        >>> plot.entropy(rows).savefig("figure-4.pdf")
    """
    rows = load_run_rows(rows)
    colors = _assign_method_colors(rows)
    is_shifted = rows["stream"] != "none"
    clean_entropy = rows.loc[~is_shifted & (rows["method"] == "source"), "entropy"]
    has_clean_box = is_shifted.any() and not clean_entropy.empty
    source_label = "corrupted" if is_shifted.any() else "as stored"

    rows = _select_shifted_rows(rows)
    methods = rows["method"].unique()
    labels = [source_label if name == "source" else format_label(name) for name in methods]
    box_colors = [colors[name] for name in methods]
    if has_clean_box:
        labels.insert(0, format_label(clean_label))
        box_colors.insert(0, CLEAN_COLOR)

    show_severity = rows["severity"].nunique() > 1
    groups = []
    for suffix, experiment in split_experiments(rows).items():
        for (severity, shift), group in experiment.groupby(["severity", "shift"], sort=False):
            title = f"{_format_shift(shift, severity, show_severity)}\n{format_label(suffix, 30)}"
            groups.append((title.strip(), group))
    min_width = 2.1 if len(groups) > 2 else 3.4
    width = max(min_width, 0.32 * (len(methods) + 1))
    figure, axes = create_panels(
        len(groups), 5, width, 1.9, label_height=1.0, sharex=True, sharey=True
    )
    for axis, (title, group) in zip(axes, groups, strict=True):
        samples = [group.loc[group["method"] == name, "entropy"] for name in methods]
        if has_clean_box:
            samples.insert(0, clean_entropy)
        draw_boxes(axis, samples, labels, box_colors, whisker_percentiles=(5, 95))
        axis.set_title(title, fontsize=10)
    figure.supylabel("entropy (nats)", fontsize=10)
    return figure


def gains(rows: Run, by: str | None = None, baseline: str = "source") -> Figure:
    """Plot each method's accuracy gain with its paired 95% interval.

    Args:
        rows: The rows that `evaluate` returns, a selection of them, or a run directory.
        by: A column to group by, such as "seed", or "shift" for GDA's Fig. 3. Grouping omits the
            clean images, unless `rows` has no others.
        baseline: The method that gains are measured against.

    Returns:
        The figure, with one panel per condition.

    Example:
        >>> plot.gains(rows, by="shift")
    """
    rows = load_run_rows(rows)
    summary = summarize(rows, by, baseline)
    summary = summary[summary["method"] != baseline]
    if summary.empty:
        raise GdalabError(f"rows has no method to compare with baseline={baseline!r}.")
    colors = _assign_method_colors(rows)
    gain_label = f"gain over {format_label(baseline)}"
    if by is None:
        return _plot_overall_gains(summary, colors, gain_label)
    return _plot_grouped_gains(summary, by, colors, gain_label)


def stream(rows: Run, window: int | None = None) -> Figure:
    """Plot each method's moving-average accuracy along the streams, averaged over seeds.

    Args:
        rows: The rows that `evaluate` returns, a selection of them, or a run directory.
        window: The number of images in the moving average. None is a tenth of a stream or 100,
            whichever is larger, but at most a third of a stream.

    Returns:
        The figure, with the streams in sequence along the x-axis.
    """
    rows = _qualify_method_names(load_run_rows(rows))
    rows = rows.assign(accuracy=100.0 * (rows["prediction"] == rows["label"]))
    stream_length = int(rows["position"].max()) + 1
    if window is None:
        max_window = max(1, stream_length // 3)
        window = min(max(100, stream_length // 10), max_window)
    check_integer("window", window)

    stream_key = list(rows.filter(["severity", "stream", "visit"]))
    streams = rows.groupby(stream_key, sort=False, dropna=False)
    show_severity = _select_shifted_rows(rows)["severity"].nunique() > 1
    colors = _assign_method_colors(rows)
    width = np.clip(0.8 * len(streams), 7, 13)
    figure, (axis,) = create_panels(1, 1, width, 3.8, label_height=0.3)
    handles = {}
    labels = []
    for index, ((severity, shift, *_), stream_rows) in enumerate(streams):
        offset = index * stream_length
        axis.axvline(offset, color="lightgray", linewidth=0.8)
        labels.append(_format_shift(shift, severity, show_severity))
        for method, method_rows in stream_rows.groupby("method", sort=False):
            curve = _compute_moving_accuracy(method_rows, window)
            images_seen = offset + curve.index + 1
            marker = "." if len(curve) < 10 else ""
            handles[method] = axis.plot(images_seen, curve, color=colors[method], marker=marker)[0]

    centers = (np.arange(len(labels)) + 0.5) * stream_length
    text_options: dict[str, Any] = {"rotation": 30, "ha": "left"} if len(labels) > 4 else {}
    axis.secondary_xaxis("top").set_xticks(centers, labels, fontsize=9, **text_options)
    axis.set(xlabel="images seen", ylabel=f"accuracy over the last {window} (%)")
    axis.set_xlim(0, len(labels) * stream_length * 1.005)
    add_legend_below(figure, handles)
    return figure


def bias(rows: Run, shift: str | None = None) -> Figure:
    """Plot each class's predicted frequency minus its true frequency, for each method.

    Args:
        rows: The rows that `evaluate` returns, a selection of them, or a run directory.
        shift: The shift to plot. None pools all shifts, and omits the clean images unless `rows`
            has no others.

    Returns:
        The figure, with up to 20 classes in descending order of absolute bias.
    """
    rows = _qualify_method_names(load_run_rows(rows))
    if shift is None:
        rows = _select_shifted_rows(rows)
    else:
        check_name("shift", shift, rows["shift"].unique())
        rows = rows[rows["shift"] == shift]
    bias_by_method = {}
    for method, method_rows in rows.groupby("method", sort=False):
        predicted_frequency = method_rows["prediction"].value_counts(normalize=True)
        true_frequency = method_rows["label"].value_counts(normalize=True)
        bias_by_method[method] = 100 * predicted_frequency.sub(true_frequency, fill_value=0)
    table = pd.DataFrame(bias_by_method).fillna(0)
    max_bias = table.abs().max(axis=1)
    table = table.loc[max_bias.nlargest(MAX_CLASSES).index]
    class_names = dict(zip(rows["prediction"], rows["prediction_name"], strict=True))
    class_names |= dict(zip(rows["label"], rows["label_name"], strict=True))

    width = np.clip(2 + 0.14 * table.size, 6.5, 13)
    figure, (axis,) = create_panels(1, 1, width, 3.8, label_height=0.4)
    handles = draw_grouped_bars(axis, table, _assign_method_colors(rows))
    axis.axhline(0, color="gray", linewidth=1)
    labels = [format_label(class_names[class_index]) for class_index in table.index]
    axis.set_xticks(range(len(table)), labels, rotation=35, ha="right")
    axis.set_ylabel("predicted − true share (points)")
    add_legend_below(figure, handles)
    return figure


def _plot_overall_gains(summary: pd.DataFrame, colors: dict[str, str], gain_label: str) -> Figure:
    conditions = split_conditions(summary)
    height = 0.9 + 0.3 * summary["method"].nunique()
    figure, axes = create_panels(len(conditions), 1, 7, height, label_height=0.3, sharex=True)
    for axis, (title, condition_summary) in zip(axes, conditions.items(), strict=True):
        draw_gains(axis, condition_summary, colors)
        axis.set_title(format_label(title, MAX_TITLE_LENGTH), fontsize=10, loc="left")
    axes[-1].set_xlabel(f"{gain_label} (points, 95% interval)")
    return figure


def _plot_grouped_gains(
    summary: pd.DataFrame, by: str, colors: dict[str, str], gain_label: str
) -> Figure:
    is_shifted = summary["condition"] != "clean"
    if is_shifted.any():
        summary = summary[is_shifted]
    conditions = split_conditions(summary, by)
    width = np.clip(2 + 0.16 * max(map(len, conditions.values())), 6.5, 13)
    figure, axes = create_panels(len(conditions), 1, width, 3.4, label_height=0.4, sharey=True)
    handles: dict[str, Any] = {}
    for axis, (title, condition_summary) in zip(axes, conditions.items(), strict=True):
        handles |= _draw_grouped_gains(axis, condition_summary, by, colors)
        sample_sizes = _format_range(condition_summary["n"])
        title = f"{format_label(title, MAX_TITLE_LENGTH)} (n = {sample_sizes} each)"
        axis.set_title(title, fontsize=10, loc="left")
        axis.set_ylabel(f"{gain_label}\n(points, 95% interval)")
    add_legend_below(figure, handles)
    return figure


def _draw_grouped_gains(
    axis: Axes, summary: pd.DataFrame, by: str, colors: dict[str, str]
) -> dict[str, Any]:
    """Draw a group of vertical intervals per value of column `by`. Return the legend handles."""
    group_indices = {group: index for index, group in enumerate(summary[by].unique())}
    axis.axhline(0, color="gray", linewidth=1)
    for index in range(1, len(group_indices), 2):
        axis.axvspan(index - 0.5, index + 0.5, color="#f2f2f2", zorder=0)
    markers = dict(zip(colors, cycle(MARKERS)))
    methods = summary.groupby("method", sort=False)
    handles = {}
    for index, (method, method_summary) in enumerate(methods):
        offset = 0.8 * ((index + 0.5) / len(methods) - 0.5)
        handles[method] = axis.errorbar(
            method_summary[by].map(group_indices) + offset,
            method_summary["gain"],
            yerr=compute_error_bars(method_summary),
            fmt=markers[method],
            markersize=4,
            linewidth=1,
            color=colors[method],
        )
    labels = [format_label(format_value(group)) for group in group_indices]
    axis.set_xticks(range(len(labels)), labels, rotation=35, ha="right")
    axis.set_xlim(-0.5, len(labels) - 0.5)
    return handles


def _compute_moving_accuracy(rows: pd.DataFrame, window: int) -> pd.Series:
    """Return the moving average by stream position, subsampled for plotting."""
    accuracy = rows.groupby("position")["accuracy"].mean()
    curve = accuracy.rolling(min(window, len(accuracy))).mean().dropna()
    stride = 1 + len(curve) // MAX_CURVE_POINTS
    return curve.iloc[::stride]


def _qualify_method_names(rows: pd.DataFrame) -> pd.DataFrame:
    """Append the settings that vary to each method's name, so that no series pools them."""
    experiments = split_experiments(rows).items()
    return pd.concat(table.assign(method=table["method"] + suffix) for suffix, table in experiments)


def _select_shifted_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of shifted images, or all rows if there are none."""
    is_shifted = rows["stream"] != "none"
    return rows[is_shifted] if is_shifted.any() else rows


def _assign_method_colors(rows: pd.DataFrame) -> dict[str, str]:
    """Assign colors in order of appearance, so that all figures of a run agree."""
    methods = [name for name in rows["method"].unique() if name != "source"]
    return {"source": SOURCE_COLOR} | dict(zip(methods, cycle(METHOD_COLORS)))


def _format_shift(shift: str, severity: int, show_severity: bool) -> str:
    if shift == "none":
        return "no shift"
    return format_label(f"{shift} {severity}" if show_severity and severity else shift)


def _format_range(values: pd.Series) -> str:
    if values.nunique() == 1:
        return str(values.min())
    return f"{values.min()} to {values.max()}"

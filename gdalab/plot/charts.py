"""Charts of numeric tables, and the drawing functions that other figures share with them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from scipy.optimize import isotonic_regression

from gdalab.plot.canvas import (
    COLORS,
    add_legend,
    add_legend_below,
    create_figure,
    escape_mathtext,
    format_label,
)


def line_chart(panels: Mapping[str, pd.DataFrame], *, log: bool = False) -> Figure:
    """Plot each table in its own panel, with one line per column.

    Args:
        panels: Maps each y-axis label to a table whose index is the x-axis. A column name has
            the same color in every panel.
        log: Use a logarithmic y-axis.

    Returns:
        The figure.

    Example:
        >>> table = pd.DataFrame({"source": [70, 41], "gda": [72, 55]}, index=[1, 3])
        >>> plot.line_chart({"accuracy, %": table.rename_axis("severity")})
    """
    figure, axes = create_figure(1, len(panels), 4.6, 3.6)
    palette = cycle(COLORS)
    colors = {}
    handles = {}
    for axis, (ylabel, table) in zip(axes[0], panels.items(), strict=True):
        # String index values become tick labels.
        table = table.rename(index=lambda x: escape_mathtext(x) if isinstance(x, str) else x)
        for column in table:
            if column not in colors:
                colors[column] = next(palette)
            handles[column] = axis.plot(table[column], "o-", markersize=4, color=colors[column])[0]
        axis.set(
            xlabel=escape_mathtext(table.index.name or ""),
            ylabel=escape_mathtext(ylabel),
            yscale="log" if log else "linear",
        )
        if table.index.dtype.kind == "i":
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend_below(figure, handles)
    return figure


def bar_chart(table: pd.DataFrame, ylabel: str) -> Figure:
    """Plot a table as grouped bars.

    Args:
        table: Each row is a group of bars, and each column has its own color.
        ylabel: The y-axis label.

    Returns:
        The figure.
    """
    figure, axes = create_figure(1, 1, np.clip(2 + 0.22 * table.size, 8, 12), 3.5)
    axis = axes[0, 0]
    escaped_table = table.rename(index=escape_mathtext, columns=escape_mathtext)
    escaped_table.plot.bar(ax=axis, width=0.8, color=COLORS[: table.shape[1]], legend=False)
    axis.set(xlabel="", ylabel=escape_mathtext(ylabel))
    axis.set_xticks(range(len(table)), map(escape_mathtext, table.index), rotation=35, ha="right")
    labels = [bars.get_label() for bars in axis.containers]
    add_legend(axis, axis.containers, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def heat_tables(panels: Mapping[str, pd.DataFrame], number_format: str = "{:.1f}") -> Figure:
    """Plot each table as an annotated heatmap with its own color scale.

    Args:
        panels: Maps each panel's title to a numeric table.
        number_format: The `str.format` template for a cell's value.

    Returns:
        The figure.
    """
    row_count, column_count = next(iter(panels.values())).shape
    figure, axes = create_figure(1, len(panels), 2 + 0.55 * column_count, 1.2 + 0.28 * row_count)
    for axis, (title, table) in zip(axes[0], panels.items(), strict=True):
        values = table.to_numpy(float)
        heatmap = axis.imshow(values, cmap="Blues", aspect="auto")
        for (row, column), value in np.ndenumerate(values):
            text = escape_mathtext(number_format.format(value))
            color = "white" if heatmap.norm(value) > 0.6 else "black"
            axis.text(column, row, text, ha="center", va="center", color=color, fontsize=9)
        axis.set(title=escape_mathtext(title), xlabel=escape_mathtext(table.columns.name or ""))
        axis.set_xticks(range(table.shape[1]), map(escape_mathtext, table.columns))
        axis.set_yticks(range(table.shape[0]), map(escape_mathtext, table.index))
    return figure


def scatter_chart(
    panels: Mapping[str, Mapping[str, Any]], axis_names: Sequence[str] = ("", "")
) -> Figure:
    """Plot sets of 2-D points in panels that share their axes.

    Args:
        panels: Maps each panel's title to a dict of [N,2] point sets by name. Colors follow the
            order of the sets, and the legend describes the first panel.
        axis_names: The x-axis and y-axis labels.

    Returns:
        The figure.
    """
    size = min(4.2, 13 / len(panels))
    figure, axes = create_figure(1, len(panels), size, size + 0.2, sharex=True, sharey=True)
    for axis, (title, point_sets) in zip(axes[0], panels.items(), strict=True):
        for points in point_sets.values():
            x, y = np.asarray(points).T
            axis.scatter(x, y, s=10 if len(points) > 1 else 90, alpha=0.7)
        axis.set(title=escape_mathtext(title), xlabel=escape_mathtext(axis_names[0]))
    axes[0, 0].set_ylabel(escape_mathtext(axis_names[1]))
    first_panel = next(iter(panels.values()))
    labels = [escape_mathtext(name) for name in first_panel]
    add_legend(figure, axes[0, 0].collections, labels, loc="outside lower center", ncols=5)
    return figure


def box_chart(panels: Mapping[str, Mapping[str, Any]], ylabel: str, columns: int = 5) -> Figure:
    """Plot distributions as boxes: the quartiles, with whiskers from minimum to maximum.

    Args:
        panels: Maps each panel's title to a dict of 1-D samples by name. Colors follow the order
            of the samples.
        ylabel: The label of the y-axis, which all panels share.
        columns: The maximum number of panels in a row.

    Returns:
        The figure.

    Example:
        >>> plot.box_chart({"gda": {"correct": [0.1, 0.4], "incorrect": [1.2, 2.0]}}, "entropy")
    """
    column_count = min(columns, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    width = max(2.2, 7 / column_count)
    figure, axes = create_figure(row_count, column_count, width, 2.6, sharey=True)
    for axis, (title, samples) in zip(axes.flat, panels.items(), strict=False):
        labels = [escape_mathtext(name) for name in samples]
        draw_boxes(axis, samples.values(), labels, COLORS, whisker_percentiles=(0, 100))
        axis.set_title(escape_mathtext(title), fontsize=10)
    for axis in axes[:, 0]:
        axis.set_ylabel(escape_mathtext(ylabel))
    return figure


def gain_chart(summary: pd.DataFrame, title: str = "") -> Figure:
    """Plot each method's gain with its paired 95% interval, from a summary.

    `gains` draws the same chart from per-image rows.

    Args:
        summary: Rows of `summarize` for one condition. The row of "source" is omitted.
        title: The figure's title.

    Returns:
        The figure.
    """
    summary = summary[summary["method"] != "source"]
    figure, axes = create_figure(1, 1, 8, 1.2 + 0.32 * len(summary))
    axis = axes[0, 0]
    draw_gains(axis, summary, dict.fromkeys(summary["method"], COLORS[0]))
    axis.set(xlabel="points of accuracy gained, with 95% interval", title=escape_mathtext(title))
    return figure


def cost_chart(summary: pd.DataFrame) -> Figure:
    """Plot each method's gain and paired 95% interval against its time per image.

    Args:
        summary: Rows of `summarize` for one condition.

    Returns:
        The figure, with a logarithmic time axis.
    """
    figure, axes = create_figure(1, 1, 8, max(4.5, 1 + 0.22 * len(summary)))
    axis = axes[0, 0]
    axis.axhline(0, color="gray", linewidth=1)
    colors = [COLORS[index % len(COLORS)] for index in range(len(summary))]
    for row, color in zip(summary.itertuples(), colors, strict=True):
        point = (row.seconds_per_image, row.gain)
        errors = compute_error_bars(row)
        axis.errorbar(*point, yerr=errors, fmt="o", color=color, ecolor="lightgray")
    axis.set(xscale="log", xlabel="seconds per image", ylabel="points gained, with 95% interval")
    axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.tick_params("x", which="minor", labelbottom=False)
    axis.margins(x=0.05)
    points = summary[["seconds_per_image", "gain"]].to_numpy()
    _label_points(axis, points, [format_label(name) for name in summary["method"]], colors)
    return figure


def _label_points(
    axis: Axes, points: np.ndarray, labels: Sequence[str], colors: Sequence[str]
) -> None:
    """Label [N,2] `points` in a column right of the axes, each near the height of its point."""
    bottom, top = axis.get_ylim()
    order = points[:, 1].argsort()
    heights = (points[order, 1] - bottom) / (top - bottom)
    # The nearest heights that are at least one line apart, by isotonic regression.
    offsets = np.arange(len(points)) * min(0.05, 1 / max(1, len(points)))
    heights = isotonic_regression(heights - offsets).x.clip(0, 1 - offsets.max(initial=0)) + offsets
    line = {"arrowstyle": "-", "linewidth": 1, "linestyle": ":", "relpos": (0, 0.5)}
    for index, height in zip(order, heights, strict=True):
        axis.annotate(
            labels[index],
            tuple(points[index]),
            xytext=(1.02, height),
            textcoords="axes fraction",
            va="center",
            fontsize=9,
            arrowprops=line | {"color": colors[index]},
        )


def draw_boxes(
    axis: Axes,
    samples: Iterable[Any],
    labels: Sequence[str],
    colors: Sequence[str],
    whisker_percentiles: tuple[float, float],
) -> None:
    artists = axis.boxplot(
        [np.asarray(sample) for sample in samples],
        whis=whisker_percentiles,
        widths=0.65,
        showfliers=False,
        patch_artist=True,
        manage_ticks=False,
        medianprops={"color": "black"},
    )
    for box, color in zip(artists["boxes"], cycle(colors)):
        box.set_facecolor(color)
    axis.set_xticks(range(1, len(labels) + 1), labels, rotation=40, ha="right", fontsize=9)
    axis.set_xlim(0.4, len(labels) + 0.6)


def draw_gains(axis: Axes, summary: pd.DataFrame, colors: Mapping[str, str]) -> None:
    """Draw one horizontal interval per row of `summary`, from top to bottom."""
    axis.axvline(0, color="gray", linewidth=1)
    labels = []
    for index, row in enumerate(summary.itertuples()):
        errors = compute_error_bars(row)
        axis.errorbar(row.gain, index, xerr=errors, fmt="o", capsize=3, color=colors[row.method])
        labels.append(f"{format_label(row.method)}  (n = {row.n})")
    axis.set_yticks(range(len(summary)), labels)
    axis.set_ylim(len(summary) - 0.5, -0.5)


def draw_grouped_bars(
    axis: Axes, table: pd.DataFrame, colors: Mapping[str, str], start: int = 0
) -> dict[str, BarContainer]:
    """Draw a group of bars per row, at x = `start`, `start` + 1, ... Return the legend handles."""
    bar_width = 0.8 / len(table.columns)
    left_edges = start + np.arange(len(table)) - 0.4
    handles = {}
    for index, name in enumerate(table.columns):
        centers = left_edges + (index + 0.5) * bar_width
        handles[name] = axis.bar(centers, table[name], bar_width, color=colors[name])
    return handles


def compute_error_bars(summary: Any) -> np.ndarray:
    """Return the [2,N] distances from each gain to its bounds, for a summary or one of its rows."""
    return np.vstack([summary.gain - summary.gain_low, summary.gain_high - summary.gain])

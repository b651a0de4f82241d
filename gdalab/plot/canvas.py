"""Figure creation, colors, labels and legends.

Figures are never registered with pyplot, so callers need not close them.
"""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure

from gdalab.plot.fonts import add_fallback_fonts

# Okabe and Ito's colorblind-safe palette, extended to ten colors.
COLORS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#666666",
    "#F0E442",
    "#000000",
    "#882255",
)


class NotebookFigure(Figure):
    """A Figure that a notebook displays without pyplot."""

    def draw(self, renderer: RendererBase) -> None:
        add_fallback_fonts(self)
        super().draw(renderer)

    def _repr_png_(self) -> bytes:
        return figure_to_png(self)


def create_figure(
    rows: int, columns: int, width: float, height: float, **options: Any
) -> tuple[Figure, np.ndarray]:
    """Return a figure and its [rows,columns] axes, each `width` x `height` inches."""
    figure = NotebookFigure(figsize=(columns * width, rows * height), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_prop_cycle(color=COLORS)
    return figure, axes


def create_panels(
    count: int, max_columns: int, width: float, height: float, label_height: float, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` axes in balanced rows, and `label_height` extra inches."""
    row_count = math.ceil(count / max_columns)
    column_count = math.ceil(count / row_count)
    height += label_height / row_count
    figure, axes = create_figure(row_count, column_count, width, height, **options)
    for index in range(count, axes.size):
        axes.flat[index].remove()
        axes.flat[index - column_count].tick_params(labelbottom=True)
    return figure, list(axes.flat[:count])


def figure_to_png(figure: Figure, dpi: int = 100) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def hide_decorations(axes: Iterable[Axes]) -> None:
    """Remove ticks and frames. Unlike `Axes.axis("off")`, this keeps the axis labels."""
    for axis in axes:
        axis.set(xticks=[], yticks=[], frame_on=False)


def escape_mathtext(text: object) -> str:
    """Escape dollar signs, because matplotlib parses $x$ as mathematics."""
    return str(text).replace("$", r"\$")


def format_label(text: object, width: int = 40) -> str:
    """Escape `text` and elide its middle to fit `width`. A method's settings are at the end."""
    label = " ".join(str(text).split())
    if len(label) > width:
        prefix_length = width // 3
        suffix_length = width - prefix_length - 1
        label = f"{label[:prefix_length]}…{label[-suffix_length:]}"
    return escape_mathtext(label)


def add_legend(
    parent: Figure | Axes, handles: Iterable[Any], labels: Sequence[str], **options: Any
) -> None:
    # Matplotlib omits labels that start with an underscore, so set the labels afterward.
    placeholders = ["label"] * len(labels)
    legend = parent.legend(list(handles), placeholders, frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def add_legend_below(figure: Figure, handles: Mapping[str, Any]) -> None:
    """Add a legend under the axes, and increase the figure's height to fit its rows."""
    labels = [format_label(name) for name in handles]
    column_width = 0.8 + 0.085 * max(len(label) for label in labels)
    column_count = max(1, int(figure.get_figwidth() / column_width))
    row_count = math.ceil(len(labels) / column_count)
    figure.set_figheight(figure.get_figheight() + 0.22 * (row_count - 1))
    add_legend(figure, handles.values(), labels, loc="outside lower center", ncols=column_count)

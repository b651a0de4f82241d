"""The figure of a run's stored examples: images whose prediction a method fixed or broke."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from gdalab.data.images import from_uint8, to_pil
from gdalab.evaluation.examples import Example, load_examples
from gdalab.evaluation.metrics import join_baseline
from gdalab.evaluation.table import Run, load_run_rows
from gdalab.plot.canvas import create_figure, escape_mathtext, format_label, hide_decorations
from gdalab.plot.images import overlay, wrap_caption
from gdalab.utils.errors import GdalabError, check_name

KEY_COLUMNS = ["seed", "stream", "severity", "visit", "position"]  # they identify a row
HEADER_HEIGHT = 0.3  # inches


def changes(rows: Run, method: str) -> Figure:
    """Show up to three images that a method fixed and three that it broke, before and after.

    Each image has the unadapted classifier's Grad-CAM for the prediction in its caption. A method
    that adapts the model, such as `bn` or `tent`, has no map after adaptation.

    Args:
        rows: The rows or the directory of one run. Outside the Python process that evaluated it,
            the run needs `examples=True`.
        method: The method's name in `rows`.

    Returns:
        The figure, with fixed images on the left and broken images on the right.

    Example:
        >>> plot.changes(rows, "gda")
    """
    rows = load_run_rows(rows)
    check_name("method", method, rows["method"].unique())
    paired_rows = join_baseline(rows[rows["method"].isin(["source", method])])
    method_rows = paired_rows[paired_rows["method"] == method]
    fixed_rows = method_rows[method_rows["change"] > 0]
    broken_rows = method_rows[method_rows["change"] < 0]

    examples = []
    if "folder" in rows.attrs:
        examples = load_examples(Path(rows.attrs["folder"]), method)
    fixed_examples = _match_examples(fixed_rows, examples)
    broken_examples = _match_examples(broken_rows, examples)
    example_count = max(len(fixed_examples), len(broken_examples))
    if example_count == 0 and method_rows["change"].any():
        raise GdalabError(
            f"rows has no example images for method={method!r}. Pass the rows or the directory of "
            "one run, evaluated with examples=True."
        )

    width_ratios = [4, 4, 4, 4, 1, 4, 4, 4, 4]  # the narrow column separates the two halves
    figure, axes = create_figure(max(1, example_count), 9, 1.35, 2.2, width_ratios=width_ratios)
    hide_decorations(axes.flat)
    for row_axes, (row, example) in zip(axes, fixed_examples, strict=False):
        _draw_example(row_axes[:4], row, example)
    for row_axes, (row, example) in zip(axes, broken_examples, strict=False):
        _draw_example(row_axes[5:], row, example)

    for x, verb, count in [(0.25, "fixed", len(fixed_rows)), (0.75, "broke", len(broken_rows))]:
        header = f"{format_label(method)} {verb} {count} of {len(method_rows)}"
        figure.text(x, 0.995, header, ha="center", va="top", weight="bold")
    height = figure.get_figheight() + HEADER_HEIGHT
    figure.set_figheight(height)
    figure.set_layout_engine("constrained", rect=(0, 0, 1, 1 - HEADER_HEIGHT / height))
    return figure


def _match_examples(rows: pd.DataFrame, examples: list[Example]) -> list[tuple[pd.Series, Example]]:
    """Pair each example with its row, omitting examples that have none in `rows`."""
    pairs = []
    for example in examples:
        columns = [column for column in KEY_COLUMNS if column in rows]
        key = [example[column].item() for column in columns]
        matches = rows[(rows[columns] == key).all(axis=1)]
        if not matches.empty:
            pairs.append((matches.iloc[0], example))
    return pairs


def _draw_example(axes: np.ndarray, row: pd.Series, example: Example) -> None:
    """Fill four axes: the input, its Grad-CAM, the method's output and its Grad-CAM."""
    images = from_uint8(example["images"])
    if "heat" in example:
        heatmaps = torch.tensor(example["heat"]).float()
    else:
        heatmaps = torch.zeros_like(images[:, 0])
    overlays = overlay(images, heatmaps)
    for axis, image in zip(axes, [images[0], overlays[0], images[1]], strict=False):
        axis.imshow(to_pil(image))
    # The maps are the unadapted classifier's, so they can explain only a change of the pixels.
    if not torch.equal(images[0], images[1]):
        axes[3].imshow(to_pil(overlays[1]))
        axes[3].set_xlabel("Grad-CAM of the\nunadapted model", fontsize=8, color="gray")

    shift = "" if row["shift"] == "none" else f"{row['shift']} {row['severity']}"
    axes[0].set_title(_format_caption(f"truth: {row['label_name']}"), fontsize=8)
    axes[1].set_title(_format_caption(shift), fontsize=8)
    axes[0].set_xlabel(_format_caption(f"before: {row['prediction_name_before']}"), fontsize=8)
    axes[1].set_xlabel("Grad-CAM", fontsize=8, color="gray")
    axes[2].set_xlabel(_format_caption(f"after: {row['prediction_name']}"), fontsize=8)


def _format_caption(text: str) -> str:
    return escape_mathtext(wrap_caption(text))

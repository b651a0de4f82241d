"""The HTML report of a run. `templates/report.html.jinja` defines the page."""

import base64
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from gdalab.evaluation.conditions import SETTING_COLUMNS, format_value, split_conditions
from gdalab.evaluation.intervals import format_interval
from gdalab.evaluation.metrics import join_baseline, summarize
from gdalab.evaluation.paths import shorten_names, strip_directories
from gdalab.evaluation.record import Record, read_record
from gdalab.evaluation.table import Run, load_run_rows
from gdalab.plot.canvas import figure_to_png
from gdalab.plot.examples import changes
from gdalab.plot.runs import bias, entropy, gains, stream
from gdalab.plot.verdict import build_verdict, describe_method, format_count, list_caveats
from gdalab.utils.errors import GdalabError
from gdalab.utils.io import atomic_write, make_writable_directory

DPI = 150
MAX_EXAMPLE_FIGURES = 4


def report(rows: Run, path: str | os.PathLike[str] | None = None) -> Path:
    """Write a run's verdict, accuracies, figures and protocol as one self-contained HTML file.

    It holds none of your images and no absolute path, unless `evaluate` got `examples=True`.

    Args:
        rows: The rows that `evaluate` returns, a selection of them, or a run directory.
        path: The file to write, ending in .html or .htm. None is report.html in the run directory
            or, if `rows` is a DataFrame, in the current directory.

    Returns:
        The path of the file.

    Example:
        >>> gdalab.report("run")
        PosixPath('run/report.html')
    """
    default_directory = "." if isinstance(rows, pd.DataFrame) else rows
    rows = load_run_rows(rows)
    if path is None:
        path = Path(default_directory, "report.html")
    output_path = Path(path).expanduser()
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise GdalabError(f"path must end in .html or .htm, got {output_path}.")
    make_writable_directory(output_path.parent)
    page = _render_page(rows)
    with atomic_write(output_path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
    return output_path


def _render_page(rows: pd.DataFrame) -> str:
    name_columns = rows.filter(["method", "data", "classifier"]).columns
    short_names = {column: shorten_names(rows[column].dropna().unique()) for column in name_columns}
    public_rows = rows.replace(short_names)
    summary = summarize(public_rows)
    paired_rows = split_conditions(join_baseline(public_rows))
    conditions = [
        {
            "title": title,
            "is_unshifted": (group["condition"] == "clean").all(),
            "summary": group,
            "verdict": build_verdict(group),
            "classes": _compute_class_accuracies(paired_rows[title]),
        }
        for title, group in split_conditions(summary).items()
    ]
    # Shifted conditions come first, because they are the subject of the report.
    conditions.sort(key=lambda condition: condition["is_unshifted"])
    figures = _generate_charts(public_rows)
    if rows.attrs.get("examples"):
        figures = chain(figures, _generate_example_figures(rows))
    return _load_template().render(
        record=_find_record(rows),
        conditions=conditions,
        figures=figures,
        methods={name: short_names["method"][name] for name in rows["method"].unique()},
        settings={column: public_rows[column].unique() for column in rows.filter(SETTING_COLUMNS)},
        shifts=rows["shift"].unique(),
        severities=rows.loc[rows["stream"] != "none", "severity"].unique(),
        seeds=list(rows["seed"].unique()) if "seed" in rows else [],
        image_count=rows["image"].nunique(),
        unreadable_count=len(rows.attrs.get("unreadable", ())),
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gdalab.plot"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "describe_method": describe_method,
        "encode_data_url": _encode_data_url,
        "format_count": format_count,
        "format_interval": format_interval,
        "format_value": format_value,
        "list_caveats": list_caveats,
    }
    return environment.get_template("report.html.jinja")


def _compute_class_accuracies(rows: pd.DataFrame) -> pd.DataFrame:
    """Return accuracies by (label, name, count) and method, with source's worst class first."""
    source_rows = rows[rows["method"] == "source"]
    rows = rows.assign(count=rows["label"].map(source_rows["label"].value_counts()))
    table = 100 * rows.pivot_table(
        "correct", ["label", "label_name", "count"], "method", sort=False
    )
    return table.sort_values("source", kind="stable")


def _find_record(rows: pd.DataFrame) -> Record | None:
    """Return the run's record. Rows concatenated from several runs have none."""
    with suppress(KeyError, GdalabError):
        return read_record(Path(rows.attrs["folder"]))
    return None


def _generate_charts(rows: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    """Yield a caption and a figure for each chart that applies to the run."""
    if rows["method"].nunique() > 1:
        caption = (
            "Gains over source, the unadapted classifier. A line that crosses 0 is no clear gain."
        )
        yield caption, gains(rows)
        if rows.loc[rows["stream"] != "none", "shift"].nunique() > 1:
            yield "The same gains for each shift.", gains(rows, by="shift")
    caption = (
        "Entropy: lower means more confident, not more often right. A box spans the middle half of "
        "the images, and its whiskers 90% of them."
    )
    yield caption, entropy(rows, clean_label="as stored")
    caption = "Accuracy along each stream. A method drifts if it sinks while source doesn't."
    yield caption, stream(rows)
    yield "Prediction bias. A bar above 0 is a class that is named too often.", bias(rows)


def _generate_example_figures(rows: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    """Yield a caption and `changes` for the methods of highest gain that changed an answer."""
    summary = summarize(rows).query("fixed + broken > 0")
    for method in summary.groupby("method")["gain"].max().nlargest(MAX_EXAMPLE_FIGURES).index:
        with suppress(GdalabError):  # the run stored no example images
            caption = f"Images whose answer {strip_directories(method)} changed."
            yield f"{caption} Red marks the evidence.", changes(rows, method)


def _encode_data_url(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(figure_to_png(figure, DPI)).decode()

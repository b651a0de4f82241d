"""Export a run's summary as a LaTeX table that needs no LaTeX package."""

import re
import unicodedata
from collections.abc import Sequence

import pandas as pd

from gdalab.evaluation.conditions import (
    format_condition,
    format_value,
    list_varying_settings,
    split_conditions,
    split_experiments,
)
from gdalab.evaluation.intervals import format_interval
from gdalab.evaluation.metrics import join_baseline, summarize
from gdalab.evaluation.table import Run, load_run_rows
from gdalab.utils.errors import GdalabError, check_name

GAIN_HEADER = r"Gain (95\% interval)"
# pandas' own escaping covers only the first ten of these, and no character outside ASCII.
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    # At the start of a row, these two would be parsed as options of the preceding \\.
    "[": "{[}",
    "*": "{*}",
    "×": r"$\times$",
    "±": r"$\pm$",
    "−": "$-$",
    "→": r"$\to$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
}
GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
# What pdflatex typesets without a package, beyond ASCII.
SUPPORTED_CHARACTERS = "ßæÆœŒøØłŁ–—‘’“”°"
SUPPORTED_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"


def to_latex(
    rows: Run, by: str | None = None, baseline: str = "source", *, columns: str | None = None
) -> str:
    """Format a run's accuracies as a LaTeX table.

    Args:
        rows: The rows that `evaluate` returned, or a run directory.
        by: None gives a row for each method, with its gain and 95% interval. A column, such as
            "shift" or "seed", gives a row for each of its values, and columns for each method.
        baseline: The method that gains are paired against.
        columns: "shift" gives the usual table of papers instead: a row for each method, a column
            for each shift, and their mean, which excludes the unshifted images. A cell has the
            mean accuracy over seeds and, with several seeds, their standard deviation. Each
            column's best is bold. Another column of `rows`, such as "severity", works too.

    Returns:
        A `tabular` environment that needs no LaTeX package, with a block for each condition.
        Names are escaped, and a character that pdflatex can't typeset becomes its code point.

    Example:
        >>> table = gdalab.to_latex("runs/cifar", columns="shift")
        >>> Path("table.tex").write_text(table, encoding="utf-8")
    """
    rows = load_run_rows(rows)
    if columns is not None:
        if by is not None:
            raise GdalabError(f"Pass by or columns, not both; got by={by!r}, columns={columns!r}.")
        return _render_tabular(_build_accuracy_blocks(join_baseline(rows, baseline), columns))

    blocks = {}
    overall = split_conditions(summarize(rows, baseline=baseline))
    if by is None or by == "method":
        for title, summary in overall.items():
            blocks[title] = _format_method_rows(summary, baseline)
        return _render_tabular(blocks)

    methods = list(dict.fromkeys([baseline, *rows["method"]]))
    for title, summary in split_conditions(summarize(rows, by, baseline), by).items():
        groups = list(summary.groupby(by, sort=False, dropna=False))
        if len(groups) > 1 and by not in list_varying_settings(rows):
            groups.append(("all", overall[title]))
        blocks[title] = _format_group_rows(groups, by, methods)
    return _render_tabular(blocks)


def _build_accuracy_blocks(rows: pd.DataFrame, column: str) -> dict[str, pd.DataFrame]:
    """Return each condition's cells by title. The unshifted images are a column of each block."""
    check_name("column", column, rows.columns.drop(["method", "seed"]))
    may_pool = column not in list_varying_settings(rows)
    blocks = {}
    for suffix, experiment in split_experiments(rows, column).items():
        is_unshifted = experiment["condition"] == "clean"
        first_columns = {}
        if may_pool and is_unshifted.any() and not is_unshifted.all():
            first_columns["No shift"] = _compute_seed_accuracies(experiment[is_unshifted])
            experiment = experiment[~is_unshifted]
        titles = experiment["condition"].map(format_condition)
        if column == "severity":
            titles = titles.str.partition(",")[0]
        for title, block in experiment.groupby(titles, sort=False):
            groups = block.groupby(column, sort=False, dropna=False)
            accuracies = {_format_header(key): _compute_seed_accuracies(g) for key, g in groups}
            if may_pool and len(accuracies) > 1:
                accuracies["Mean"] = pd.DataFrame(accuracies).mean(axis=1, skipna=False)
            methods = block["method"].unique()
            cells = {"Method": [_escape_text(name) for name in methods]}
            for header, values in (first_columns | accuracies).items():
                cells[header] = _format_accuracies(values, methods)
            blocks[title + suffix] = pd.DataFrame(cells)
    return blocks


def _format_header(value: object) -> str:
    """Put each word on its own line, to keep the column narrow."""
    words = format_value(value).split("_")
    return r"\shortstack[r]{" + r"\\".join(rf"\strut {_escape_text(word)}" for word in words) + "}"


def _format_accuracies(seed_accuracies: pd.Series, methods: Sequence[str]) -> list[str]:
    """Format each method's mean and standard deviation over seeds, with the best in bold."""
    statistics = seed_accuracies.groupby("method").agg(["mean", "std"]).reindex(methods)
    best = f"{statistics['mean'].max():.1f}"
    cells = []
    for mean, deviation in statistics.itertuples(index=False):
        cell = "--" if pd.isna(mean) else f"{mean:.1f}"
        if cell == best:
            cell = rf"\textbf{{{cell}}}"
        if pd.notna(deviation):
            cell += rf"{{\scriptsize$\pm${deviation:.1f}}}"
        cells.append(cell)
    return cells


def _compute_seed_accuracies(rows: pd.DataFrame) -> pd.Series:
    return 100 * rows.groupby(["method", "seed"], sort=False)["correct"].mean()


def _format_method_rows(summary: pd.DataFrame, baseline: str) -> pd.DataFrame:
    gains = summary.apply(_format_gain, axis="columns")
    columns = {
        "Method": summary["method"].map(_escape_text),
        "$n$": summary["n"].astype(str),
        r"Accuracy (\%)": summary["accuracy"].map("{:.1f}".format),
        GAIN_HEADER: gains.mask(summary["method"] == baseline, ""),
        "s/image": summary["seconds_per_image"].map("{:.2g}".format),
    }
    return pd.DataFrame(columns)


def _format_group_rows(
    groups: list[tuple[object, pd.DataFrame]], by: str, methods: list[str]
) -> pd.DataFrame:
    """Give each group a row and each method two columns. `methods` starts with the baseline."""
    baseline, *other_methods = methods
    header = [("", _escape_text(by.capitalize())), ("", "$n$"), (_escape_text(baseline), r"\%")]
    for name in other_methods:
        header += [(_escape_text(name), r"\%"), (_escape_text(name), GAIN_HEADER)]
    rows = []
    for value, summary in groups:
        results = {result["method"]: result for _, result in summary.iterrows()}
        cells = [_escape_text(format_value(value)), str(results[baseline]["n"])]
        cells.append(f"{results[baseline]['accuracy']:.1f}")
        for name in other_methods:
            if name in results:
                cells += [f"{results[name]['accuracy']:.1f}", _format_gain(results[name])]
            else:
                cells += ["--", "--"]
        rows.append(cells)
    return pd.DataFrame(rows, columns=pd.MultiIndex.from_tuples(header))


def _format_gain(result: pd.Series) -> str:
    low, high = format_interval(result.gain_low, result.gain_high)
    return f"${result.gain:+.1f}$ (${low}$ to ${high}$)"


def _render_tabular(blocks: dict[str, pd.DataFrame]) -> str:
    """Stack each condition's escaped cells under a title row."""
    headers = pd.concat(blocks.values()).columns
    if "Mean" in headers:  # keep it last, also if a later block adds a column
        headers = pd.Index([*headers.drop("Mean"), "Mean"])
    tables = []
    for title, block in blocks.items():
        # pandas can't span body cells, so \rlap lets the title extend over the empty ones.
        title_cell = rf"\hline \rlap{{\textit{{{_escape_text(title)}}}}}"
        title_row = [title_cell] + [""] * (len(headers) - 1)
        tables.append(pd.DataFrame([title_row], columns=headers))
        tables.append(block.reindex(columns=headers, fill_value="--"))
    table = pd.concat(tables, ignore_index=True)
    # pandas' default rules need the booktabs package.
    rules = [{"selector": rule, "props": ":hline;"} for rule in ("toprule", "bottomrule")]
    styler = table.style.hide(axis="index").set_table_styles(rules)
    column_format = "l" + "r" * (len(table.columns) - 1)
    return styler.to_latex(column_format=column_format, multicol_align="c")


def _escape_text(text: object) -> str:
    normalized = unicodedata.normalize("NFC", re.sub(r"\s", " ", str(text)))
    return "".join(_escape_character(character) for character in normalized)


def _escape_character(character: str) -> str:
    if character in LATEX_ESCAPES:
        return LATEX_ESCAPES[character]
    if character in GREEK_LETTERS:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.lower() if character.islower() else name.capitalize()}$"
    decomposed = unicodedata.normalize("NFD", character)
    base, accents = decomposed[0], decomposed[1:]
    is_latin = base.isascii() and set(accents) <= set(SUPPORTED_ACCENTS) and ord(character) < 0x180
    if character in SUPPORTED_CHARACTERS or (is_latin and character.isprintable()):
        return character
    return f"(U+{ord(character):04X})"

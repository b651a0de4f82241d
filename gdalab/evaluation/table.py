"""Build, save and load a run's predictions: a row for each image, stream and method."""

import os
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from gdalab.evaluation.record import complete_table, read_record
from gdalab.utils.errors import GdalabError, get_first_line
from gdalab.utils.io import FORMULA_START, atomic_write

Run: TypeAlias = pd.DataFrame | str | os.PathLike[str]  # predictions, or their run directory
TEXT_COLUMNS = ["image", "stream", "shift", "method", "label_name", "prediction_name"]
OPTIONAL_TEXT_COLUMNS = ["data", "classifier", "reason"]  # formats 1 and 2 lack them
REQUIRED_COLUMNS = ["image", "stream", "shift", "severity", "method", "label", "prediction"]


def load_predictions(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Load the predictions that a run directory holds.

    Args:
        folder: The directory that `evaluate` got as `out`, of format version 1 or 2.

    Returns:
        The rows of all finished calls, with the columns that `evaluate` returns. The apostrophe
        that escapes spreadsheet formulas in predictions.csv is removed.

    Example:
        >>> rows = gdalab.load_predictions("runs/cifar")
        >>> rows[rows["prediction"] != rows["label"]]
    """
    directory = Path(folder).expanduser()
    record = read_record(directory)
    path = directory / "predictions.csv"
    if not path.exists():
        raise GdalabError(f"The run in {folder} hasn't finished. Repeat its command to resume it.")
    try:
        dtypes = dict.fromkeys(TEXT_COLUMNS + OPTIONAL_TEXT_COLUMNS, str)
        table = pd.read_csv(path, dtype=dtypes, keep_default_na=False)
        for column in [*TEXT_COLUMNS, *table.filter(OPTIONAL_TEXT_COLUMNS)]:
            table[column] = table[column].str.removeprefix("'")
        table = table.astype({"prediction": int, "entropy": float, "seconds": float})
    except (ValueError, KeyError) as error:
        raise GdalabError(
            f"{path} is damaged ({get_first_line(error)}). "
            "Repeat the run's command to write it again."
        ) from error
    complete_table(table, record, directory)
    return table


def load_run_rows(run: Run) -> pd.DataFrame:
    """Accept a run in either of its forms.

    Args:
        run: The rows that `evaluate` returned, or a run directory.

    Returns:
        The rows, checked for the required columns.
    """
    if isinstance(run, str | os.PathLike):
        return load_predictions(run)
    if not isinstance(run, pd.DataFrame):
        problem = f"a value of type {type(run).__name__}"
    elif run.empty:
        problem = "an empty table"
    elif missing_columns := [column for column in REQUIRED_COLUMNS if column not in run]:
        problem = f"a table without the column {missing_columns[0]!r}"
    else:
        return run
    raise GdalabError(f"Pass the rows that evaluate returned, or a run directory; got {problem}.")


def save_table(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV file atomically, escaping text that a spreadsheet would run as a formula."""
    escaped = table.replace(FORMULA_START, "'", regex=True)
    with atomic_write(path) as temporary_path:
        # The csv module quotes a carriage return only if the line terminator contains one.
        escaped.to_csv(
            temporary_path,
            index=False,
            encoding="utf-8-sig",
            errors="backslashreplace",
            lineterminator="\r\n",
        )

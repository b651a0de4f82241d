"""Split predictions or summaries into the groups that may be pooled, and give each a title."""

import pandas as pd

# Rows that differ in one of these columns come from different experiments.
SETTING_COLUMNS = ["data", "classifier", "protocol", "order", "batch_size"]


def list_varying_settings(table: pd.DataFrame) -> list[str]:
    """List the `SETTING_COLUMNS` that have several values in `table`. Missing is a value."""
    settings = table.filter(SETTING_COLUMNS)
    return [column for column in settings if settings[column].nunique(dropna=False) > 1]


def split_experiments(table: pd.DataFrame, by: str | None = None) -> dict[str, pd.DataFrame]:
    """Split predictions or a summary by the settings that vary.

    Args:
        table: Rows of `evaluate` or of `summarize`.
        by: A column not to split by, because the caller does.

    Returns:
        Each experiment's rows by a suffix for titles, such as " (batch_size=10)". The suffix of
        the only experiment is "".
    """
    columns = [column for column in list_varying_settings(table) if column != by]
    if not columns:
        return {"": table}
    experiments = {}
    for values, rows in table.groupby(columns, sort=False, dropna=False):
        settings = map("{}={}".format, columns, map(format_value, values))
        experiments[f" ({', '.join(settings)})"] = rows
    return experiments


def split_conditions(table: pd.DataFrame, by: str | None = None) -> dict[str, pd.DataFrame]:
    """Like `split_experiments`, but split by `condition` too, and return the rows by title."""
    conditions = {}
    for suffix, experiment in split_experiments(table, by).items():
        for condition, rows in experiment.groupby("condition", sort=False):
            conditions[format_condition(condition) + suffix] = rows
    return conditions


def format_condition(condition: str) -> str:
    """Turn a summary's condition, such as "mixed 5", into a title."""
    kind, _, severity = condition.partition(" ")
    title = "Mixed corruptions" if kind == "mixed" else "Shifted images"
    return f"{title}, severity {severity}" if severity else "Images as stored"


def format_value(value: object) -> str:
    """Format a group's value. An integer column with missing values has a float dtype."""
    if pd.isna(value):
        return "unknown"
    return f"{value:g}" if isinstance(value, float) else str(value)

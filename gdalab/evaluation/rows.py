"""Join a run's parts into rows, and save the tables of its directory."""

import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from gdalab.evaluation.metrics import summarize
from gdalab.evaluation.paths import strip_directories
from gdalab.evaluation.plan import CONFIDENCE, ENTROPY, OUTPUT, POSITION, SECONDS
from gdalab.evaluation.record import (
    Record,
    complete_table,
    get_stream_keys,
    report_write_errors,
    save_record,
    write_file,
)
from gdalab.evaluation.store import Store
from gdalab.evaluation.streams import StreamKey
from gdalab.evaluation.table import load_predictions, save_table
from gdalab.utils.errors import GdalabError, GdalabWarning
from gdalab.utils.io import find_unused_stem

# A stored row is lost if no new row equals it in these columns.
RESULT_COLUMNS = "seed stream severity visit method position label prediction entropy".split()


def collect_predictions(
    store: Store,
    keys: Iterable[StreamKey],
    method_names: Collection[str],
    output_labels: np.ndarray,
) -> pd.DataFrame:
    """Join the stored parts into one table, omitting a method's unfinished streams."""
    plan = store.plan
    tables = []
    unreadable = []
    output_names = np.array(plan.classifier.classes, dtype=object)
    label_names = np.array(plan.dataset.classes, dtype=object)
    for key in keys:
        stream = plan.get_stream(key)
        for name in method_names:
            tasks = plan.list_tasks(name, [stream])
            parts = store.load_parts(tasks).values()
            if len(parts) < len(tasks):
                continue
            reasons = []
            for part in parts:
                reasons += part.reasons or [""] * len(part.rows)
                unreadable += part.unreadable
            rows = np.concatenate([part.rows for part in parts])
            positions = rows[:, POSITION].astype(int)
            outputs = rows[:, OUTPUT].astype(int)
            labels = stream.images.labels[positions]
            columns = {
                "position": positions,
                "image": stream.images.ids[positions],
                "stream": key.kind,
                "shift": stream.shift_names[positions],
                "severity": key.severity,
                "method": name,
                "label": labels,
                "prediction": output_labels[outputs],
                "entropy": rows[:, ENTROPY].round(5),
                "confidence": rows[:, CONFIDENCE].round(5),
                "seconds": rows[:, SECONDS].round(6),
                "label_name": label_names[labels],
                "prediction_name": output_names[outputs],
                "seed": key.seed,
                "visit": key.visit,
                "data": strip_directories(plan.dataset.name),
                "classifier": strip_directories(plan.classifier.name),
                "reason": reasons,
            }
            tables.append(pd.DataFrame(columns))
    predictions = pd.concat(tables, ignore_index=True)
    if predictions.empty:
        raise GdalabError(f"No image could be read. {unreadable[0]}")
    predictions.attrs["unreadable"] = list(dict.fromkeys(unreadable))
    complete_table(predictions, store.record, store.directory)
    return predictions


def save_tables(
    store: Store, output_labels: np.ndarray, requested: Record, previous: Record | None
) -> None:
    """Write predictions.csv and summary.csv, with the valid results of earlier calls too.

    Args:
        store: The finished run.
        output_labels: The label of each of the classifier's outputs.
        requested: This call's record, whose names the tables get.
        previous: The record before this call, if the directory had results.
    """
    directory, record = store.directory, store.record
    rows = collect_predictions(store, get_stream_keys(record), record["methods"], output_labels)
    if previous:
        _keep_replaced_table(directory, rows, previous)
    _save_table(directory / "predictions.csv", rows)
    record |= {name: requested[name] for name in ("data", "classifier", "device", "versions")}
    record["unreadable"] = rows.attrs["unreadable"]
    save_record(directory, record)
    _save_table(directory / "summary.csv", summarize(rows).assign(origin=record["origin"]))


def _keep_replaced_table(directory: Path, rows: pd.DataFrame, record: Record) -> None:
    """Copy predictions.csv, and save its `record`, unless `rows` contains all of its results."""
    path = directory / "predictions.csv"
    if not path.exists():
        return
    with suppress(GdalabError):  # a file that the user has edited is kept too
        if _list_results(load_predictions(directory)) <= _list_results(rows):
            return
    stem = find_unused_stem(directory, "predictions", ".csv", ".json")
    write_file(directory / f"{stem}.csv", path.read_bytes())
    save_record(directory, record, f"{stem}.json")


def _list_results(rows: pd.DataFrame) -> set[tuple]:
    results = rows[RESULT_COLUMNS].round({"entropy": 5})
    return set(results.itertuples(index=False, name=None))


def _save_table(path: Path, table: pd.DataFrame) -> None:
    with report_write_errors(path):
        try:
            save_table(path, table)
        except PermissionError:  # on Windows, a spreadsheet program locks the file that it shows
            message = f"{path} is in use, and was not updated. Close it, and repeat the call."
            warnings.warn(message, GdalabWarning, stacklevel=4)

"""The output of `gdalab adapt`: lines of text, a JSON list, or a resumable CSV file."""

import codecs
import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from gdalab.cli.files import Journal, hash_if_readable, open_journal
from gdalab.utils.errors import GdalabError
from gdalab.utils.io import FORMULA_START

FileResult = dict[str, Any]  # one object of the `--json` output

CSV_COLUMNS = (
    "file",
    "label",
    "confidence",
    "entropy",
    "source_label",
    "source_confidence",
    "source_entropy",
    "left_alone",
    "reason",
    "error",
    "adapted",
    "figure",
)
FINGERPRINTS_KEY = ""  # in the journal, every other key is an input file


class ResultTable:
    """The `--csv` file. Its journal holds what each row was computed from.

    Args:
        path: The CSV file.
        journal: The journal of that file.

    Attributes:
        results: The stored results by file, in the order of the rows.
    """

    def __init__(self, path: Path, journal: Journal) -> None:
        self.path = path
        self.journal = journal
        self.results: dict[str, FileResult] = {}

    def start(self, fingerprints: Mapping[str, str | None], files: Sequence[str]) -> None:
        """Create the file, or check that its rows are those that this command would write.

        Args:
            fingerprints: By name, a digest of each thing that determines a row, apart from its
                image. None never matches.
            files: The input files.
        """
        if os.path.lexists(self.path):
            self._load_results(fingerprints, files)
            written = self.path.read_bytes()
        else:
            self.journal.delete_entries()
            self.journal.write_entry(FINGERPRINTS_KEY, fingerprints)
            written = b""
        header = codecs.BOM_UTF8 + _encode_row({name: name for name in CSV_COLUMNS})
        expected = header + b"".join(map(_encode_result, self.results.values()))
        if not expected.startswith(written):
            self._refuse("it was edited")
        self._append_bytes(expected[len(written) :])  # a killed process may have missed a row

    def append_result(self, result: FileResult) -> None:
        """Store `result` and add its row."""
        paths = [result[key] for key in ("file", "adapted", "figure") if key in result]
        digests = {path: hash_if_readable(path) for path in paths}
        self.journal.write_entry(result["file"], {"result": result, "digests": digests})
        self._append_bytes(_encode_result(result))
        self.results[result["file"]] = result

    def _load_results(self, fingerprints: Mapping[str, str | None], files: Sequence[str]) -> None:
        entries = self.journal.read_entries()
        stored_fingerprints = entries.pop(FINGERPRINTS_KEY, {})
        for name, fingerprint in fingerprints.items():
            if fingerprint is None:
                self._refuse(f"the {name} can't be fingerprinted")
            if stored_fingerprints.get(name) != fingerprint:
                self._refuse(f"the {name} changed")
        for file in sorted(entries.keys() - files):
            self._refuse(f"{file} is no longer an input")
        for file, entry in entries.items():
            for path, digest in entry["digests"].items():
                if hash_if_readable(path) != digest:
                    self._refuse(f"{path} changed or is missing")
            self.results[file] = entry["result"]

    def _refuse(self, cause: str) -> NoReturn:
        raise GdalabError(
            f"--csv {self.path} already exists and can't be resumed, because {cause}. "
            "Delete it or choose another path."
        )

    def _append_bytes(self, content: bytes) -> None:
        """Append all of `content` or none of it."""
        self.path.touch()
        original_size = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(content)
        except OSError as error:
            os.truncate(self.path, original_size)
            raise GdalabError(f"Can't write {self.path}: {error.strerror}.") from error


@contextmanager
def open_result_table(path: Path) -> Iterator[ResultTable]:
    """Lock the CSV file `path` against other processes. Its journal is a hidden file beside it."""
    journal_path = path.with_name(f".{path.name}.journal")
    if os.path.lexists(path) and not journal_path.exists():
        raise GdalabError(f"--csv {path} already exists. Delete it or choose another path.")
    with open_journal(journal_path) as journal:
        yield ResultTable(path, journal)


def write_results(
    results: Iterable[FileResult], file_count: int, table: ResultTable | None, as_json: bool
) -> int:
    """Write each result as it arrives: to a CSV file, a JSON list, or else a line of text.

    Args:
        results: The output of `adapt_files`.
        file_count: The total for the progress bar.
        table: The CSV file, or None. Its stored results are included in the output.
        as_json: Whether to print a JSON list at the end, even after an interruption.

    Returns:
        The number of unreadable files.
    """
    completed = list(table.results.values()) if table else []
    for result in completed:
        _print_error(result)
    progress = tqdm(
        results, total=file_count, initial=len(completed), unit="image", disable=not table
    )
    try:
        for result in progress:
            if table:
                table.append_result(result)
            completed.append(result)
            _print_error(result)
            if not (table or as_json or "error" in result):
                print(_format_result(result), flush=True)
    finally:
        progress.close()
        if as_json:
            print(json.dumps(completed, indent=1))
    if table and not as_json:
        print(f"Saved {len(completed)} rows in {table.path}")
    return sum("error" in result for result in completed)


def format_prediction(prediction: dict[str, Any]) -> str:
    return "{label} ({confidence:.0%}, entropy {entropy:.2f})".format_map(prediction)


def _print_error(result: FileResult) -> None:
    if "error" in result:
        tqdm.write(f"gdalab: {result['error']}", sys.stderr)


def _format_result(result: FileResult) -> str:
    line = f"{result['file']}: {format_prediction(result['before'])}"
    if result.get("left_alone"):
        line += f", left alone because {result['reason']}"
    else:
        line += f" -> {format_prediction(result['after'])}"
    saved_path = result.get("figure") or result.get("adapted")
    return f"{line}; {saved_path}" if saved_path else line


def _encode_result(result: FileResult) -> bytes:
    row = result | result.get("after", {})
    for name, value in result.get("before", {}).items():
        row[f"source_{name}"] = value
    return _encode_row(row)


def _encode_row(row: Mapping[str, Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow([_escape_formula(row.get(name)) for name in CSV_COLUMNS])
    return text.getvalue().encode(errors="backslashreplace")


def _escape_formula(value: Any) -> Any:
    return re.sub(FORMULA_START, "'", value) if isinstance(value, str) else value

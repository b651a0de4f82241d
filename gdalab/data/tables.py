"""Datasets that are defined by a label table: a CSV file of image paths and labels."""

import codecs
import csv
import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gdalab.data.classes import MAX_CLASS_COUNT, normalize_name, parse_stored_labels
from gdalab.data.dataset import Dataset
from gdalab.data.directories import is_image_name, make_file_dataset
from gdalab.utils.errors import GdalabError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = "\t,;| "  # in order of precedence
MAX_PROBED_LINES = 1000  # the lines from which the delimiter is inferred
PADDING = " \t\n\u00a0\u200b\u200e\u200f\u202a\u202c\u2060\u202f\u3000\ufeff"
# 7, 7.0, 7,0 and 7.000e+00. "7,000" may have a thousands separator.
NUMBER_PATTERN = re.compile(r"\+?\d+(,00?|(\.\d*)?([eE][+-]?\d+)?)")
MISSING_VALUE_PATTERN = re.compile(r"n[/.]?a\.?|nan|null|none|#.+|[-–—?.]+", re.IGNORECASE)


class Row(NamedTuple):
    """The cells of a table's row, and the number of its last line in the file."""

    line_number: int
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def has_image_name(self) -> bool:
        return any(is_image_name(cell) for cell in self.cells)


class Entry(NamedTuple):
    """An image path and its label, as written on one line of a table."""

    line_number: int
    file: str
    label: str


def load_table_dataset(path: Path, size: int | None) -> Dataset:
    """Load the label table `path`. Image paths are relative to the table's directory."""
    entries = _read_entries(path)
    labels_by_file: dict[str, int | str] = {}
    for entry, label in zip(entries, _convert_labels(path, entries), strict=True):
        if labels_by_file.setdefault(entry.file, label) != label:
            raise GdalabError(
                f"{path} assigns two different labels to {entry.file}, "
                f"the second on line {entry.line_number}."
            )
    labels = parse_stored_labels(path.name, list(labels_by_file.values()))
    root, files = _make_paths_relative(path.parent, list(labels_by_file))
    return make_file_dataset(path.stem, root, files, labels, size)


def read_text(path: Path) -> str:
    """Read the file `path` as UTF-16 if it has that byte order mark, else as UTF-8 or cp1252."""
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encodings = ["utf-16"] if is_utf16 else ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        with suppress(UnicodeDecodeError):
            text = content.decode(encoding)
            if "\0" not in text:  # NUL indicates a binary file or a wider encoding
                return text
    raise GdalabError(f"Can't decode {path} as text. Save it as UTF-8.")


def _read_entries(path: Path) -> list[Entry]:
    lines = io.StringIO(read_text(path), newline=None).readlines()
    delimiter = _find_delimiter(lines[:MAX_PROBED_LINES])
    header, rows = _split_header(_parse_rows(path, lines, delimiter), delimiter)
    if not rows:
        raise GdalabError(f"{path} lists no images. Expected rows such as images/1.jpg,cat.")
    if delimiter == " " and len(header) <= 2:
        rows = [_join_path_with_spaces(row) for row in rows]
    column_count = len(header or rows[0].cells)
    for row in rows:
        if any(row.cells[column_count:]):
            raise GdalabError(
                f"Line {row.line_number} of {path} has more than {column_count} cells. "
                f"Quote values that contain {delimiter!r}."
            )

    file_column, label_column = _select_columns(path, header, rows, column_count)
    entries = []
    for row in rows:
        file = row.get_cell(file_column).replace("\\", "/")
        label = normalize_name(row.get_cell(label_column))
        if not (file and label):
            raise GdalabError(
                f"Line {row.line_number} of {path} is a row without a file or a label: "
                f"{file},{label}"
            )
        entries.append(Entry(row.line_number, file, label))
    _check_files(path, entries)
    return entries


def _find_delimiter(lines: list[str]) -> str:
    """Return the delimiter that most often separates an image path from another cell."""

    def count_matches(delimiter: str) -> tuple[int, int]:
        rows = [line.strip(" \n").split(delimiter) for line in lines]
        rows = [cells for cells in rows if len(cells) > 1]
        path_count = sum(
            any(is_image_name(cell.strip(PADDING + '"')) for cell in cells) for cells in rows
        )
        return path_count, 0 if delimiter == " " else len(rows)

    return max(DELIMITERS, key=count_matches)


def _parse_rows(path: Path, lines: list[str], delimiter: str) -> list[Row]:
    """Return the rows that are not empty, with stripped cells."""
    if delimiter == " ":
        lines = [line.replace("\t", " ").rstrip() + "\n" for line in lines]
    # The extra line is an empty row, unless an unclosed quotation mark consumes it.
    reader = csv.reader([*lines, "\n"], delimiter=delimiter, skipinitialspace=True)
    rows = [Row(0, [])]
    try:
        for cells in reader:
            rows.append(Row(reader.line_num, [cell.strip(PADDING) for cell in cells]))
    except csv.Error as error:
        line_number = rows[-1].line_number + 1
        raise GdalabError(f"Can't parse line {line_number} of {path}: {error}.") from error
    if rows[-1].cells:
        line_number = rows[-2].line_number + 1
        raise GdalabError(f"Line {line_number} of {path} has an unclosed quotation mark.")
    return [row for row in rows if any(row.cells)]


def _split_header(rows: list[Row], delimiter: str) -> tuple[list[str], list[Row]]:
    """Return the lowercase column names, if there are any, and the data rows.

    The header names a column "file" or "label", or precedes the first image path. Titles above
    it, repeated headers and comments are dropped.
    """
    start = next((index for index, row in enumerate(rows) if row.has_image_name()), 1)
    # numpy.savetxt writes "# " before the header.
    candidates = [[cell.lstrip("# ").lower() for cell in row.cells] for row in rows[:start]]
    if delimiter == " ":
        candidates = [list(filter(None, cells)) for cells in candidates]
    named = [cells for cells in candidates if "file" in cells or "label" in cells]
    multicolumn = [cells for cells in candidates if any(cells[1:])]
    header = (named or multicolumn or [[]])[-1]
    data_rows = [
        row
        for row in rows[start:]
        if row.has_image_name()
        or not (row.cells[0].startswith("#") or [cell.lower() for cell in row.cells] == header)
    ]
    return header, data_rows


def _join_path_with_spaces(row: Row) -> Row:
    """Parse a space-delimited row as "PATH LABEL" if the cell before the last ends a path."""
    if len(row.cells) > 2 and is_image_name(row.cells[-2]):
        return Row(row.line_number, [" ".join(row.cells[:-1]), row.cells[-1]])
    return row


def _select_columns(
    path: Path, header: list[str], rows: list[Row], column_count: int
) -> tuple[int, int]:
    """Return the indices of the file column and of the label column."""
    names = dict(enumerate(header))
    columns = [index for index in range(column_count) if any(row.get_cell(index) for row in rows)]
    file_columns = [column for column in columns if is_image_name(rows[0].get_cell(column))]
    if len(file_columns) != 1:
        file_columns = [column for column in columns if names.get(column) == "file"]
    # An empty label column must not make another column the label.
    label_columns = [column for column, name in names.items() if name == "label"]
    if not label_columns:
        # A column with an empty header, such as the index that pandas writes, is never the label.
        label_columns = [
            column for column in columns if column not in file_columns and names.get(column) != ""
        ]
    if len(file_columns) != 1 or len(label_columns) != 1:
        raise GdalabError(
            f"Can't determine which columns of {path} contain the image paths and the labels. "
            "Name them file and label in the first row."
        )
    return file_columns[0], label_columns[0]


def _check_files(path: Path, entries: list[Entry]) -> None:
    """Reject rows that list no image, such as a total. A missing image is reported on loading."""
    if not any(os.path.isfile(path.parent / entry.file) for entry in entries):
        raise GdalabError(
            f"Can't find the images that {path} lists, such as {entries[0].file}. "
            "Write each path relative to the table's directory, including its extension."
        )
    for entry in entries:
        if not (is_image_name(entry.file) or os.path.isfile(path.parent / entry.file)):
            raise GdalabError(
                f"Line {entry.line_number} of {path} has {entry.file!r} in the file column, "
                "which is not an image. Correct or remove that row."
            )


def _convert_labels(path: Path, entries: list[Entry]) -> Sequence[int | str]:
    """Return integers if every label is one, else names. Reject a stray cell among integers."""
    labels = [entry.label for entry in entries]
    integers = {label: _parse_integer(label) for label in set(labels)}
    other_entries = [entry for entry in entries if integers[entry.label] is None]
    if len(other_entries) < len(entries):
        # Digits and names can both be classes, as in playing cards, but then names recur.
        is_outlier = len(other_entries) == 1 and len(entries) > 2
        for entry in other_entries:
            if is_outlier or MISSING_VALUE_PATTERN.fullmatch(entry.label):
                raise GdalabError(
                    f"Line {entry.line_number} of {path} has the label {entry.label!r} for "
                    f"{entry.file}, in a column of integers. Correct or remove that row."
                )
    if other_entries or any(re.fullmatch(r"0\d+", label) for label in integers):
        return labels  # "007" is a name
    values = [integers[label] or 0 for label in labels]
    return values if max(values) < MAX_CLASS_COUNT else labels


def _parse_integer(label: str) -> int | None:
    if not NUMBER_PATTERN.fullmatch(label):
        return None
    number = float(label.replace(",", "."))
    return int(number) if number.is_integer() else None


def _make_paths_relative(directory: Path, files: list[str]) -> tuple[Path, list[str]]:
    """Return a root and the paths below it. They become image IDs, which runs store."""
    if not any(os.path.isabs(file) for file in files):
        return directory, files
    paths = [(directory / file).absolute() for file in files]
    root = directory.absolute()
    if not all(path.is_relative_to(root) for path in paths):
        try:
            root = Path(os.path.commonpath([path.parent for path in paths]))
        except ValueError as error:
            raise GdalabError("The images of a label table must be on one drive.") from error
    return root, [path.relative_to(root).as_posix() for path in paths]

"""The file handling that `gdalab adapt` and `gdalab restore` share: inputs and the journal."""

import glob
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gdalab.data.directories import list_image_files
from gdalab.utils.errors import GdalabError
from gdalab.utils.io import hash_file


class InputFile(NamedTuple):
    """An image file that a command's arguments name."""

    path: str  # as the user would type it
    relative_path: Path  # below the directory that was searched, or else the file's name


def find_input_files(arguments: Sequence[str]) -> list[InputFile]:
    """Expand wildcards and directories.

    Args:
        arguments: Files, directories, and patterns with `*` or `?`, which Windows shells pass on.

    Returns:
        Each file once, in the order of `arguments`. A missing file is kept, so that it is reported.
    """
    files = []
    for argument in arguments:
        for path in _expand_wildcards(argument):
            directory = Path(path).expanduser()
            if not os.path.isdir(directory):
                files.append(InputFile(path, Path(directory.name)))
                continue
            relative_paths = list(list_image_files(directory))
            if not relative_paths:
                raise GdalabError(f"The directory {path} contains no images.")
            files += [InputFile(str(directory / name), name) for name in relative_paths]
    return list({file.path: file for file in files}.values())


def _expand_wildcards(argument: str) -> list[str]:
    pattern = os.path.expanduser(argument)
    if os.path.lexists(pattern):
        return [argument]
    pattern = pattern.replace("[", "[[]")  # a bracket is literal, as on Windows
    return sorted(glob.glob(pattern, recursive=True)) or [argument]


def hash_if_readable(path: str | Path) -> str | None:
    """Return the digest of the regular file `path`, or None if it is missing or unreadable."""
    try:
        file = Path(path).expanduser()
        return hash_file(file) if file.is_file() else None
    except OSError:
        return None


class Journal:
    """A record of completed work: JSON values by key, each stored atomically. See `open_journal`.

    Args:
        connection: An open SQLite database that has the table `entries`.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def read_entries(self) -> dict[str, Any]:
        """Return every value by its key, in the order of writing."""
        rows = self.connection.execute("SELECT key, value FROM entries ORDER BY rowid")
        return {json.loads(key): json.loads(value) for key, value in rows}

    def write_entry(self, key: str, value: Any) -> None:
        """Store `value` under `key`, in place of any earlier value."""
        row = (json.dumps(key), json.dumps(value))  # JSON also encodes undecodable file names
        self.connection.execute("REPLACE INTO entries VALUES (?, ?)", row)

    def delete_entries(self) -> None:
        self.connection.execute("DELETE FROM entries")


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Open or create the journal at `path`, and lock it against other processes until exit."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
            connection.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT); COMMIT;"
            )
            yield Journal(connection)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise GdalabError(f"Another gdalab process is using {path}.") from error
        raise GdalabError(f"Can't record the progress in {path}: {error}.") from error

"""Cache and data directories, and safe writes. The CLI imports this module, so it avoids torch."""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from gdalab.utils.errors import GdalabError

# Matches the start of a CSV cell that needs a leading apostrophe to prevent formula injection.
FORMULA_START = r"^(?=[=+\-@\t\r'])"


def get_cache_directory() -> Path:
    """Return $GDALAB_CACHE, or the platform's user cache directory."""
    return Path(os.environ.get("GDALAB_CACHE") or user_cache_path("gdalab")).expanduser()


def get_data_directory() -> Path:
    """Return $GDALAB_DATA, or the cache directory."""
    return Path(os.environ.get("GDALAB_DATA") or get_cache_directory()).expanduser()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block exits without an exception.

    A failed write raises an OSError that names `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save raises RuntimeError while it handles the file's OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        own_filenames = (None, str(temporary_path))
        if isinstance(cause, OSError) and cause.errno and cause.filename in own_filenames:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_new_files(directory: Path, stem: str, contents: Mapping[str, bytes]) -> list[Path]:
    """Write all of the files or none, under a stem that no file and no concurrent process uses.

    Args:
        directory: The output directory.
        stem: The preferred stem. It gets a number if it is in use.
        contents: Maps each file's suffix, such as ".png", to its bytes.

    Returns:
        The paths, in the order of `contents`.
    """
    while True:
        unused_stem = find_unused_stem(directory, stem, *contents)
        paths = [directory / (unused_stem + suffix) for suffix in contents]
        with suppress(FileExistsError):
            paths[0].touch(exist_ok=False)  # exclusive creation reserves the stem
            break
    try:
        for path, content in zip(paths, contents.values(), strict=True):
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(content)
    except BaseException:
        for path in paths:
            path.unlink(missing_ok=True)
        raise
    return paths


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal digest of the contents of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def find_unused_stem(directory: Path, stem: str, *suffixes: str) -> str:
    """Find a file stem that overwrites no file.

    Args:
        directory: The output directory.
        stem: The preferred stem.
        *suffixes: The suffixes of the files to write, such as ".png".

    Returns:
        The first of `stem`, `stem-2`, `stem-3`, ... that is unused with every suffix.
    """
    candidate = stem
    number = 1
    while any(os.path.lexists(directory / (candidate + suffix)) for suffix in suffixes):
        number += 1
        candidate = f"{stem}-{number}"
    return candidate


def make_writable_directory(path: str | os.PathLike[str]) -> Path:
    """Create and return the directory `path`. A test write makes a permission error fail early."""
    directory = Path(path).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise GdalabError(f"Can't write to the directory {path}: {error.strerror}.") from error
    return directory

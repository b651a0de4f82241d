"""Resumable, checksummed downloads and atomic archive extraction."""

import os
import tarfile
import tempfile
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import requests
import tenacity
from filelock import FileLock
from tqdm.auto import tqdm

from gdalab import __version__
from gdalab.utils.errors import DownloadError, get_first_line, list_causes
from gdalab.utils.io import hash_file

MAX_ATTEMPTS = 5  # consecutive requests that add no bytes
TIMEOUT_SECONDS = 30
CHUNK_BYTES = 2**16
# Zenodo rejects the default User-Agent of requests. Byte offsets require the identity encoding.
REQUEST_HEADERS = {"User-Agent": f"gdalab/{__version__}", "Accept-Encoding": "identity"}


@dataclass(frozen=True)
class RemoteFile:
    """A downloadable file.

    Args:
        url: The URL. Its last component is the local file name.
        checksum: "md5:HEX" or "sha256:HEX".
    """

    url: str
    checksum: str

    @property
    def filename(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def download_file(remote: RemoteFile, directory: Path) -> Path:
    """Return the checksummed copy of `remote` in `directory`, and download it if it is missing.

    An interrupted download stays in NAME.incomplete, from which the next call resumes.
    """
    path = directory / remote.filename
    remedy = f"Download {remote.url} manually and save it as {path}."
    if path.exists():
        if not _matches_checksum(path, remote.checksum):
            raise DownloadError(f"{path} is incomplete or corrupt: it fails its checksum. {remedy}")
        return path
    if os.environ.get("GDALAB_OFFLINE"):
        raise DownloadError(f"{remote.filename} is missing and GDALAB_OFFLINE is set. {remedy}")

    incomplete_path = directory / f"{path.name}.incomplete"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / f".{path.name}.lock"):
            if path.exists():  # another process downloaded it while this one waited
                return path
            is_complete = False
            while not is_complete:
                is_complete = _download_remainder(remote.url, incomplete_path)
            if not _matches_checksum(incomplete_path, remote.checksum):
                incomplete_path.unlink()
                raise DownloadError(f"{path.name} failed its checksum and was discarded. {remedy}")
            incomplete_path.replace(path)
    except requests.RequestException as error:
        reason = get_first_line(list_causes(error)[-1])
        if error.response is not None:
            reason = f"HTTP {error.response.status_code} {error.response.reason}"
        raise DownloadError(
            f"Can't download {path.name} ({reason}). Retry to resume. Otherwise: {remedy}"
        ) from error
    except OSError as error:
        raise DownloadError(f"Can't write {path}: {error.strerror}.") from error
    return path


def _matches_checksum(path: Path, checksum: str) -> bool:
    algorithm, _, expected_digest = checksum.partition(":")
    return hash_file(path, algorithm) == expected_digest


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return isinstance(
        error,
        requests.ConnectionError | requests.Timeout | requests.exceptions.ChunkedEncodingError,
    )


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
    wait=tenacity.wait_exponential(0.5),
    reraise=True,
)
def _download_remainder(url: str, path: Path) -> bool:
    """Append the bytes that `path` lacks. Return False if the connection broke after progress."""
    initial_size = path.stat().st_size if path.exists() else 0
    headers = REQUEST_HEADERS | ({"Range": f"bytes={initial_size}-"} if initial_size else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and initial_size:
            return True  # no bytes remain
        response.raise_for_status()
        # A server that ignores Range sends the whole file.
        offset = initial_size if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        length = response.headers.get("Content-Length")
        total = offset + int(length) if length else None
        with (
            path.open("ab" if offset else "wb") as file,
            tqdm(None, path.stem, total, False, initial=offset, unit="B", unit_scale=True) as bar,
        ):
            try:
                for chunk in response.iter_content(CHUNK_BYTES):
                    bar.update(file.write(chunk))
            except requests.RequestException:
                if file.tell() > initial_size:
                    return False
                raise
    return True


def extract_archive(archive: Path, directory_name: str) -> Path:
    """Atomically extract the top-level directory `directory_name` next to `archive`."""
    output_directory = archive.parent / directory_name
    with tempfile.TemporaryDirectory(
        prefix=".extracting-", dir=archive.parent
    ) as staging_directory:
        try:
            with tarfile.open(archive) as tar:
                members = tqdm(tar, desc=f"extracting {archive.name}")
                tar.extractall(staging_directory, members, filter="data")
        except (tarfile.TarError, EOFError) as error:
            raise DownloadError(
                f"Can't extract {archive}: {get_first_line(error)}. Delete it and retry."
            ) from error
        if not Path(staging_directory, directory_name).is_dir():
            raise DownloadError(f"{archive} contains no directory named {directory_name}.")
        Path(staging_directory, directory_name).rename(output_directory)
    return output_directory

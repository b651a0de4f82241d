"""The saved work of a run: its parts, and the states of its online methods.

The JSON keys and the hashed directory names are a stored format, and must not change.
"""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gdalab.evaluation.paths import strip_directories
from gdalab.evaluation.plan import COLUMN_COUNT, Part, Plan, Task
from gdalab.evaluation.record import Record, get_stream_keys, write_file
from gdalab.evaluation.streams import Stream, StreamKey

State = dict[str, Any]  # what an online method's `state()` returns


class Store:
    """Reads and writes parts/<method>/<stream>/<first position>.json, and state.pt beside them.

    Args:
        directory: The run directory.
        record: The run's record. A part is valid only if it matches the record's fingerprints.
        plan: The current call.
    """

    def __init__(self, directory: Path, record: Record, plan: Plan) -> None:
        self.directory = directory
        self.record = record
        self.plan = plan
        self._cache: dict[Task, Part] = {}
        self._fingerprints: dict[tuple[str, Stream], str] = {}

    def load_part(self, task: Task) -> Part | None:
        """Return None if the part is missing, damaged or stale, or skipped a readable image."""
        if task not in self._cache:
            part = _read_part(self._get_part_path(task), task.positions)
            if part is None or not self._is_current(task, part):
                return None
            skipped_positions = set(task.positions) - set(part.positions)
            if any(task.stream.is_readable(position) for position in skipped_positions):
                return None
            self._cache[task] = part
        return self._cache[task]

    def load_parts(self, tasks: Iterable[Task]) -> dict[Task, Part]:
        """Return the valid parts among those of `tasks`, in order."""
        parts = {task: self.load_part(task) for task in tasks}
        return {task: part for task, part in parts.items() if part is not None}

    def has_parts(self, method_name: str, key: StreamKey | None = None) -> bool:
        """Return whether a method has saved any part, valid or not, in one stream or in any."""
        stream_name = "*" if key is None else self._get_stream_name(key)
        return any(self.get_method_directory(method_name).glob(f"{stream_name}/*.json"))

    def stamp_part(self, task: Task, part: Part) -> Part:
        """Return `part` with the hashes that let a later call reuse it."""
        digests = [task.stream.compute_digest(position) for position in part.positions]
        return replace(part, digests=digests, fingerprint=self._get_fingerprint(task))

    def save_part(self, task: Task, part: Part) -> None:
        content = vars(part) | {"rows": part.rows.tolist(), "checksum": _hash_rows(part.rows)}
        write_file(self._get_part_path(task), json.dumps(content).encode())
        self._cache[task] = part

    def delete_part(self, task: Task) -> None:
        self._cache.pop(task, None)
        self._get_part_path(task).unlink(missing_ok=True)

    def delete_temporary_files(self) -> None:
        """Delete what a killed process left of its writes. No other process may be writing."""
        for parent in (".", "parts/*/*", "examples/*"):
            for path in self.directory.glob(f"{parent}/.{'?' * 32}.partial"):
                path.unlink()

    def load_state(self, task: Task, device: torch.device) -> tuple[int, State | None]:
        """Return the position to resume `task`'s stream at, and the method's state there."""
        path = self._get_part_path(task).with_name("state.pt")
        # A damaged file raises many exception types. Replaying the stream recovers from all.
        with suppress(Exception), zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:  # torch.load ignores the checksums
                content = torch.load(path, device, weights_only=True)
                return content["position"], content["state"]
        return 0, None

    def save_state(self, task: Task, state: State | None) -> None:
        """Save an online method's state after `task`. None deletes the stream's state."""
        path = self._get_part_path(task).with_name("state.pt")
        if state is None:
            path.unlink(missing_ok=True)
            return
        buffer = io.BytesIO()  # torch reports a failed write to a file as an opaque RuntimeError
        torch.save({"position": task.positions.stop, "state": state}, buffer)
        write_file(path, buffer.getvalue())

    def get_method_directory(self, method_name: str) -> Path:
        return self.directory / "parts" / hash_name(method_name)

    def _is_current(self, task: Task, part: Part) -> bool:
        if part.fingerprint is None:
            return set(self._list_components(task)) <= set(self.record["legacy_components"])
        return part.fingerprint == self._get_fingerprint(task)

    def _get_fingerprint(self, task: Task) -> str:
        """Combine the fingerprints of the task's components and of the streams before it."""
        cache_key = (task.method_name, task.stream)
        if cache_key not in self._fingerprints:
            values = [self.record["fingerprints"].get(name) for name in self._list_components(task)]
            for key in self._list_earlier_streams(task):
                stream = self.plan.get_stream(key)
                values += [key, [stream.compute_digest(index) for index in range(len(stream))]]
            self._fingerprints[cache_key] = hash_name(json.dumps(values))
        return self._fingerprints[cache_key]

    def _list_components(self, task: Task) -> list[str]:
        keys = [*self._list_earlier_streams(task), task.stream.key]
        shifts = [f"shift {key.kind}" for key in keys if key.own]
        return ["classifier", "preprocessing", f"method {task.method_name}", *shifts]

    def _list_earlier_streams(self, task: Task) -> list[StreamKey]:
        """List the streams that the task's method has adapted to since its last reset."""
        is_online = self.record["methods"][task.method_name]["sees"] == "stream"
        if not (is_online and self.record["settings"]["protocol"] == "continual"):
            return []
        keys = [key for key in get_stream_keys(self.record) if key.seed == task.stream.key.seed]
        return keys[: keys.index(task.stream.key)]

    def _get_part_path(self, task: Task) -> Path:
        stream_name = self._get_stream_name(task.stream.key)
        file_name = f"{task.positions.start}.json"
        return self.get_method_directory(task.method_name) / stream_name / file_name

    def _get_stream_name(self, key: StreamKey) -> str:
        name = f"{hash_name(key.kind) if key.own else key.kind}-{key.severity}"
        if key.seed != self.record["first_seed"]:
            name += f"-seed-{key.seed}"
        if key.visit:
            name += f"-visit-{key.visit}"
        return name


def hash_name(name: str) -> str:
    """Make a safe file name from a name that may contain any character."""
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]


def _read_part(path: Path, expected_positions: range) -> Part | None:
    try:
        content = json.loads(path.read_bytes())
        rows = np.array(content["rows"], dtype=float).reshape(len(content["rows"]), COLUMN_COUNT)
        unreadable = strip_directories(content["unreadable"])  # formats 1 and 2 stored paths
        optional_fields = {
            name: content.get(name) for name in ("digests", "fingerprint", "reasons")
        }
        part = Part(rows, unreadable, **optional_fields)
        is_intact = np.isfinite(rows).all() and content.get("checksum") in (None, _hash_rows(rows))
        is_complete = len(rows) + len(part.unreadable) == len(expected_positions)
        if is_intact and is_complete and set(part.positions) <= set(expected_positions):
            return part
        return None
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _hash_rows(rows: np.ndarray) -> int:
    return zlib.crc32(rows.astype("<f8").tobytes())

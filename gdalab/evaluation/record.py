"""A run directory's record and its locks.

The record is run.json: the settings that all results share, and the methods and streams so far.
Every file is written atomically, so a process may be killed at any time. The JSON keys are a
stored format, and must not change.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from gdalab.evaluation.paths import strip_directories
from gdalab.evaluation.plan import Plan
from gdalab.evaluation.streams import StreamKey
from gdalab.utils.errors import GdalabError
from gdalab.utils.io import atomic_write

Record = dict[str, Any]  # the content of run.json
FORMAT_VERSION = 3
LIBRARIES = "gdalab torch torchvision timm open_clip_torch diffusers numpy pillow".split()
# For the settings whose values are too long or too opaque to print.
CHANGE_MESSAGES = {
    "classes": "the classifier's classes have changed",
    "weights": "the classifier's weights or preprocessing have changed",
}


def make_record(plan: Plan, fingerprints: dict[str, str]) -> Record:
    """Describe a call, in the types that reading run.json gives.

    Args:
        plan: The call.
        fingerprints: Those of its components. Empty for a run that can't be resumed.
    """
    classifier = plan.classifier
    methods = {}
    for name in plan.method_specs:
        method = plan.get_method(name)
        methods[name] = {
            "settings": strip_directories(json.loads(json.dumps(method.describe(), default=str))),
            "sees": method.get_scope(),
            "part_size": plan.part_sizes[name],
        }
    record = {
        "format_version": FORMAT_VERSION,
        "data": strip_directories(plan.dataset.name),
        "classifier": strip_directories(classifier.name),
        "settings": {
            "protocol": "continual" if plan.continual else "reset",
            "images": len(plan.streams[0]),
            "order": plan.order,
            "batch_size": plan.batch_size,
            "jpeg": plan.jpeg,
            # The first difference is reported, and another precision changes the weights too.
            "precision": classifier.runtime.precision,
            "weights": classifier.compute_fingerprint() if fingerprints else None,
            "classes": classifier.classes,
        },
        "methods": methods,
        "streams": [key._asdict() for key in plan.keys],
        "first_seed": plan.keys[0].seed,  # the names of its stream directories have no seed
        "fingerprints": fingerprints,
        "legacy_components": [],  # those whose parts of format 1 or 2 are valid
        "unshuffled_seeds": [],
        "examples": False,  # whether the user asked to save images
        "unreadable": [],
        "device": classifier.runtime.device.type,
        "versions": {name: version(name) for name in LIBRARIES},
    }
    return json.loads(json.dumps(record))


def read_record(directory: Path) -> Record:
    """Read a run's run.json.

    Args:
        directory: A run directory of any released format.

    Returns:
        The record, converted to the current format.
    """
    path = directory / "run.json"
    try:
        record = json.loads(path.read_bytes())
        format_version = record["format_version"]
        if format_version == 1:
            record = _convert_format_1(record)
        if format_version in (1, 2):
            record = _convert_format_2(record, directory)
        is_supported = format_version in (1, 2, FORMAT_VERSION)
        if is_supported and get_stream_keys(record) and record["settings"] and record["methods"]:
            return record
    except FileNotFoundError:
        raise GdalabError(f"{directory} is not a run directory: it has no run.json.") from None
    except (ValueError, LookupError, TypeError) as error:
        raise GdalabError(f"{path} is damaged, or is not a gdalab run record.") from error
    raise GdalabError(
        f"{directory} has format version {format_version}; this gdalab reads 1 to {FORMAT_VERSION}."
    )


def save_record(directory: Path, record: Record, file_name: str = "run.json") -> None:
    write_file(directory / file_name, (json.dumps(record, indent=1) + "\n").encode())


def write_file(path: Path, content: bytes) -> None:
    """Write a file of a run completely, or leave it as it was."""
    with report_write_errors(path), atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GdalabError(
            f"Can't write {path}: {error.strerror}. Repeat the call to resume the run."
        ) from error


def complete_table(table: pd.DataFrame, record: Record, directory: Path) -> None:
    """Add the columns that `table` lacks and that follow from the record, and set its attrs."""
    settings = record["settings"]
    scopes = {name: entry["sees"] for name, entry in record["methods"].items()}
    columns = {
        "seed": record["first_seed"],
        "protocol": settings["protocol"],
        "order": settings["order"],
        "batch_size": settings["batch_size"],
        "scope": table["method"].map(scopes),
        "batch": table["position"] // settings["batch_size"],
        "visit": 0,
        "data": record["data"],
        "classifier": record["classifier"],
        "reason": "",
    }
    for name, values in columns.items():
        table[name] = table.pop(name) if name in table else values  # they end up in this order
    attrs = {name: record[name] for name in ("origin", "examples", "unreadable")}
    table.attrs = attrs | table.attrs | {"folder": str(directory.resolve())}


def get_stream_keys(record: Record) -> list[StreamKey]:
    return [StreamKey(**stream) for stream in record["streams"]]


def merge_records(stored: Record, requested: Record) -> Record:
    """Return `stored` with the fingerprints of `requested`, and its new methods and streams."""
    methods = dict(stored["methods"])
    for name, entry in requested["methods"].items():
        methods[name] = entry | {"part_size": methods.get(name, entry)["part_size"]}
    new_keys = [key for key in get_stream_keys(requested) if key not in get_stream_keys(stored)]
    return stored | {
        "settings": requested["settings"],
        "methods": methods,
        "streams": stored["streams"] + [key._asdict() for key in new_keys],
        "fingerprints": stored["fingerprints"] | requested["fingerprints"],
    }


def find_record_conflict(stored: Record, requested: Record) -> str | None:
    """Describe the first difference that prevents merging the records, or return None."""
    if change := _find_changed_setting(stored["settings"], requested["settings"]):
        return change
    for name in stored["methods"].keys() & requested["methods"].keys():
        old_settings = _get_comparable_settings(stored["methods"][name])
        new_settings = _get_comparable_settings(requested["methods"][name])
        if change := _find_changed_setting(old_settings, new_settings):
            return f"in the method {name}, {change}"
    stored_keys, requested_keys = get_stream_keys(stored), get_stream_keys(requested)
    was_custom = {key.kind: key.own for key in stored_keys}
    for key in requested_keys:
        if was_custom.get(key.kind, key.own) != key.own:
            return f"{key.kind} was {'built in' if key.own else 'a custom shift'}"
    if requested["settings"]["protocol"] == "continual":
        return _find_changed_order(stored_keys, requested_keys)
    return None


def _find_changed_setting(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """Ignore a key that only one side has: a new setting with an effect raises the revision."""
    for name, value in new.items():
        if old.get(name, value) != value:
            return CHANGE_MESSAGES.get(name) or f"{name} was {old[name]!r} and is now {value!r}"
    return None


def _get_comparable_settings(entry: dict[str, Any]) -> dict[str, Any]:
    """Mask the seed, which belongs to the stream and may differ between calls."""
    return {"sees": entry["sees"]} | entry["settings"] | {"seed": None}


def _find_changed_order(stored: list[StreamKey], requested: list[StreamKey]) -> str | None:
    """A continual run's streams depend on their predecessors, so a call may only append."""
    for seed in {key.seed for key in requested}:
        old_keys = [key for key in stored if key.seed == seed]
        new_keys = [key for key in requested if key.seed == seed]
        if not (is_prefix(old_keys, new_keys) or is_prefix(new_keys, old_keys)):
            names = [f"{key.kind} {key.severity}" for key in old_keys]
            return f"the streams had the order {', '.join(names)}"
    return None


def is_prefix(prefix: list[StreamKey], keys: list[StreamKey]) -> bool:
    return keys[: len(prefix)] == prefix


def _convert_format_1(record: Record) -> Record:
    """Convert to format 2, without format 1's weak hashes of weights and data."""
    settings = record["settings"]
    scope_by_reset = {"no state": "image", "after each batch": "batch"}
    methods = {}
    for name, entry in settings["methods"].items():
        methods[name] = {
            "settings": {key: entry[key] for key in entry if key not in ("reset", "clean")},
            "sees": scope_by_reset.get(entry["reset"], "stream"),
            "part_size": record["part_sizes"][name],
        }
    streams = []
    for name in settings["streams"]:
        kind, severity = name.rsplit("-", 1)
        streams.append(StreamKey(kind, int(severity), settings["seed"], own=False)._asdict())
    return {
        "data": record["data"],
        "classifier": settings["classifier"]["name"],
        "settings": {
            "protocol": "reset",
            "images": settings["data"]["images"],
            "order": settings["order"],
            "batch_size": settings["batch_size"],
            "precision": settings["precision"],
            "classes": settings["classifier"]["classes"],
        },
        "methods": methods,
        "streams": streams,
        "origin": settings["data"]["origin"],
        "device": record["device"],
        "versions": record["versions"],
    }


def _convert_format_2(record: Record, directory: Path) -> Record:
    """Format 2 has no fingerprints, and lists unreadable images only in its parts."""
    keys = get_stream_keys(record)
    components = ["classifier", "preprocessing"]
    components += [f"method {name}" for name in record["methods"]]
    components += dict.fromkeys(f"shift {key.kind}" for key in keys if key.own)
    unreadable = []
    for path in sorted(directory.glob("parts/*/*/*.json")):
        with suppress(ValueError, LookupError, TypeError):
            unreadable += json.loads(path.read_bytes())["unreadable"]
    private_values = {name: record[name] for name in ("data", "classifier", "methods")}
    private_values["unreadable"] = list(dict.fromkeys(unreadable))
    return (
        record
        | strip_directories(private_values)
        | {
            "format_version": FORMAT_VERSION,
            "first_seed": keys[0].seed,
            "fingerprints": {},
            "legacy_components": components,
            "unshuffled_seeds": sorted({key.seed for key in keys}),
            "examples": False,
        }
    )


@contextmanager
def hold_lock(directory: Path, name: str, timeout: float) -> Iterator[None]:
    """Hold the run's file lock `name`. Raise if it isn't free within `timeout` seconds."""
    try:
        lock = FileLock(directory / "parts" / f"{name}.lock").acquire(timeout=timeout)
    except Timeout:
        raise GdalabError(
            f"Another run is using {directory}. Wait for it, or choose another output directory."
        ) from None
    with lock:
        yield


def is_rank_running(directory: Path, rank: int) -> bool:
    """Each process holds its rank's lock for as long as it runs."""
    try:
        with hold_lock(directory, f"rank-{rank}", timeout=0):
            return False
    except GdalabError:
        return True

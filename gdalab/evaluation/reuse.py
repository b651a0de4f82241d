"""Open a run directory, and decide which of its results a call may reuse.

A call with other settings, weights or images is another experiment, and is refused. An edit to the
code of a component (the classifier, a method or a shift) changes its fingerprint, and the parts
that were saved with the old one are recomputed.
"""

import re
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from gdalab import registry
from gdalab.base import Method
from gdalab.evaluation.fingerprints import (
    Fingerprinter,
    FingerprintError,
    get_revisions,
    is_library_code,
)
from gdalab.evaluation.legacy import adopt_legacy_parts, shorten_method_names
from gdalab.evaluation.paths import strip_directories
from gdalab.evaluation.plan import Plan
from gdalab.evaluation.record import (
    Record,
    find_record_conflict,
    get_stream_keys,
    hold_lock,
    is_prefix,
    merge_records,
    read_record,
    save_record,
)
from gdalab.evaluation.store import Store
from gdalab.evaluation.streams import StreamKey, describe_origin, hash_first_image
from gdalab.models.classifier import Encoder
from gdalab.models.prior import Prior
from gdalab.utils.errors import GdalabError, GdalabWarning


def find_stored_record(directory: Path) -> Record | None:
    """Return the record of the results in `directory`, or None if it has no results."""
    patterns = ("predictions.csv", "summary.csv", "parts/*/*/*.json")
    has_results = any(any(directory.glob(pattern)) for pattern in patterns)
    if (directory / "run.json").exists():
        # Read it even without results, so that another program's file is never overwritten.
        record = read_record(directory)
        return record if has_results else None
    if has_results:
        raise GdalabError(
            f"{directory} holds results without their run.json. Choose another output directory."
        )
    return None


def compute_fingerprints(plan: Plan, first_seed: int) -> dict[str, str]:
    """Fingerprint each component of a call. One that has no fingerprint gets a random value."""
    components: dict[str, Any] = {
        "classifier": plan.classifier,
        # Images are hashed as files, so this covers how they are resized and cropped.
        "preprocessing": hash_first_image(plan.get_sample(first_seed)),
    }
    for name, spec in plan.method_specs.items():
        method = plan.get_method(name, first_seed)
        if is_built_in_method(spec):
            revisions, models = get_revisions(method.describe()), list(_find_models(method))
            components[f"method {name}"] = (strip_directories(spec), revisions, models)
        else:
            components[f"method {name}"] = method
    for name, shift in plan.shifts.items():
        if shift:
            components[f"shift {name}"] = shift

    # The record's hash of the weights covers these, and they take the most time.
    weights = plan.classifier.encoder.state_dict(keep_vars=True).items()
    fingerprinter = Fingerprinter(
        {
            name: value
            for name, value in weights
            if isinstance(value, Tensor) and not value.is_quantized
        }
    )
    fingerprints = {}
    for component, value in components.items():
        try:
            fingerprints[component] = fingerprinter.compute_fingerprint(value)
        except FingerprintError as error:
            fingerprints[component] = f"unknown {uuid.uuid4().hex}"
            _warn(f"The {component} has no fingerprint ({error}), so every call recomputes it.")
    return fingerprints


def is_built_in_method(spec: Any) -> bool:
    """Return whether `spec` is a string, such as "auto+tent:rate=0.1", that has no user code."""
    if not isinstance(spec, str):
        return False
    words = re.split("[+:]", spec)
    factories = [registry.METHODS[word] for word in words if word in registry.METHODS]
    return all(_is_built_in_factory(factory) for factory in factories)


def _is_built_in_factory(factory: Any) -> bool:
    """A partial's keywords may hold user code, such as a loss."""
    keywords = getattr(factory, "keywords", {}).values()
    has_plain_keywords = all(isinstance(value, str | int | float) for value in keywords)
    module_name = getattr(getattr(factory, "func", factory), "__module__", "")
    return is_library_code(factory) and module_name.startswith("gdalab.") and has_plain_keywords


def _find_models(value: Any) -> Iterator[Prior | Encoder]:
    """Yield the networks that a method has loaded, since their files may have changed."""
    if isinstance(value, Prior | Encoder):
        yield value
    elif isinstance(value, Method | list | tuple):
        for member in vars(value).values() if isinstance(value, Method) else value:
            yield from _find_models(member)


def open_run(directory: Path, plan: Plan, requested: Record, examples: bool | None) -> Store:
    """Merge a call into the directory's record, or raise if it conflicts with stored results."""
    with hold_lock(directory, "record", timeout=60):
        record = requested
        if stored := find_stored_record(directory):
            record = _merge_call(Store(directory, stored, plan), requested)
        streams = [plan.get_stream(key) for key in get_stream_keys(record)]
        record["origin"] = describe_origin(streams)
        if examples is not None:
            record["examples"] = bool(examples)
        save_record(directory, record)
    return Store(directory, record, plan)


def _merge_call(store: Store, requested: Record) -> Record:
    plan, stored = store.plan, store.record
    shorten_method_names(store)
    _drop_failed_entries(store)
    _drop_revised_methods(stored, requested)
    plan.part_sizes |= {name: entry["part_size"] for name, entry in stored["methods"].items()}
    built_in_names = [name for name, spec in plan.method_specs.items() if is_built_in_method(spec)]
    conflict = (
        find_record_conflict(stored, requested)
        or _find_changed_image(store)
        or adopt_legacy_parts(store, built_in_names)
    )
    if conflict:
        raise GdalabError(
            f"{store.directory} holds a run with different settings or results: {conflict}. "
            "Revert the change, or choose another output directory."
        )
    for component, fingerprint in requested["fingerprints"].items():
        if stored["fingerprints"].get(component, fingerprint) != fingerprint:
            if component in stored["legacy_components"]:
                stored["legacy_components"].remove(component)
            if not fingerprint.startswith("unknown"):
                _warn(f"The {component} has changed, so its results are recomputed.")
    return merge_records(stored, requested)


def _drop_revised_methods(stored: Record, requested: Record) -> None:
    """Forget the methods that an upgrade has changed, whose default settings may differ too."""
    for name in stored["methods"].keys() & requested["methods"].keys():
        old_revisions = get_revisions(stored["methods"][name]["settings"])
        if old_revisions != get_revisions(requested["methods"][name]["settings"]):
            del stored["methods"][name]
            stored["fingerprints"][f"method {name}"] = "an earlier revision"


def _drop_failed_entries(store: Store) -> None:
    """Forget the methods and streams that never gave a result, so that they block no call."""
    record, plan = store.record, store.plan
    record["methods"] = {
        name: entry for name, entry in record["methods"].items() if store.has_parts(name)
    }
    keys = get_stream_keys(record)
    kept_keys = []
    for seed in dict.fromkeys(key.seed for key in keys):
        old_keys = [key for key in keys if key.seed == seed]
        new_keys = [key for key in plan.keys if key.seed == seed]
        kept_keys += _select_streams_to_keep(store, old_keys, new_keys)
    record["streams"] = [key._asdict() for key in keys if key in kept_keys]


def _select_streams_to_keep(
    store: Store, old_keys: list[StreamKey], new_keys: list[StreamKey]
) -> list[StreamKey]:
    """Under "continual", a call may replace the unfinished streams at the end of the sequence."""
    if not store.plan.continual:
        return [key for key in old_keys if key in new_keys or store.has_parts("source", key)]
    kept_keys = list(old_keys)
    while kept_keys and not is_prefix(kept_keys, new_keys) and not is_prefix(new_keys, kept_keys):
        tasks = store.plan.list_tasks("source", [store.plan.get_stream(kept_keys[-1])])
        if store.load_part(tasks[-1]):
            break
        kept_keys.pop()
    return kept_keys


def _find_changed_image(store: Store) -> str | None:
    streams = [store.plan.get_stream(key) for key in get_stream_keys(store.record)]
    for name in store.record["methods"]:
        for task, part in store.load_parts(store.plan.list_tasks(name, streams)).items():
            for position, stored_digest in zip(part.positions, part.digests or (), strict=False):
                digest = task.stream.compute_digest(position)
                if digest != stored_digest:
                    problem = "has changed, or has another index" if digest else "can't be read"
                    return f"the image {task.stream.images.ids[position]} {problem}"
    return None


def _warn(message: str) -> None:
    warnings.warn(message, GdalabWarning, stacklevel=2)

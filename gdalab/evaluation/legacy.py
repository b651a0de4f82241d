"""Resume a run of format 1 or 2, whose parts have no fingerprints.

A built-in method's settings and revision identify it, so its parts stay valid. Nothing identifies a
user's method, so its parts are recomputed. A user's classifier or shift, and the images of format
1, are verified once, by recomputing all of the rows of source that depend on them.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gdalab.evaluation.paths import shorten_names
from gdalab.evaluation.plan import CONFIDENCE, ENTROPY, OUTPUT, Part, Task, run_task
from gdalab.evaluation.record import get_stream_keys
from gdalab.evaluation.store import Store

TOLERANCE = 1e-4  # absolute, for entropy and confidence
# Between hosts, reduced precision moves an entropy by up to this much.
ROUNDING_TOLERANCES = {"fp32": 0.02, "bf16": 0.3, "fp16": 0.3}


def adopt_legacy_parts(store: Store, built_in_names: Collection[str]) -> str | None:
    """Check the components that this call is the first to fingerprint.

    Args:
        store: The stored run. Its record loses the legacy components that must be recomputed.
        built_in_names: The call's methods that have no user code.

    Returns:
        A description of a component that has changed, or None.
    """
    plan, record = store.plan, store.record
    unchecked = set(record["legacy_components"]) - set(record["fingerprints"])
    if not unchecked:
        return None
    streams = [plan.get_stream(key) for key in get_stream_keys(record)]
    if "source" in record["methods"]:
        parts = store.load_parts(plan.list_tasks("source", streams))
        if change := _find_changed_component(store, parts, unchecked):
            return change
    elif record["methods"]:
        return "the parts of source are missing, so those of other methods can't be verified"
    for name in record["methods"]:
        for task, part in store.load_parts(plan.list_tasks(name, streams)).items():
            if part.digests is None:
                store.save_part(task, replace(store.stamp_part(task, part), fingerprint=None))
    for name in plan.method_specs:
        if name not in built_in_names and f"method {name}" in unchecked:
            record["legacy_components"].remove(f"method {name}")
    return None


def _find_changed_component(
    store: Store, parts: dict[Task, Part], unchecked: set[str]
) -> str | None:
    classifier = store.plan.classifier
    # Format 2 hashed the images and the weights, which identify a classifier that has a name.
    is_identified = "weights" in store.record["settings"] and not classifier.encoder.layer_names
    tasks = [task for task in parts if task.stream.custom_shift or not task.stream.key.own]
    if parts and not tasks and "classifier" in unchecked:
        shift_name = next(iter(parts)).stream.key.kind
        return f"verifying it needs the custom shift {shift_name}, which corruptions lacks"
    for task in tasks:
        key = task.stream.key
        has_unchecked_shift = key.own and f"shift {key.kind}" in unchecked
        if has_unchecked_shift or ("classifier" in unchecked and not is_identified):
            columns, tolerance = [OUTPUT, ENTROPY, CONFIDENCE], TOLERANCE
        elif "preprocessing" in unchecked and task is tasks[0]:  # another size changes every row
            columns, tolerance = [ENTROPY], ROUNDING_TOLERANCES[classifier.runtime.precision]
        else:
            continue
        expected = parts[task].rows[:, columns]
        actual = run_task(task, store.plan.get_task_method(task)).rows[:, columns]
        if actual.shape != expected.shape or not np.allclose(actual, expected, 0, tolerance):
            cause = f"the custom shift {key.kind}" if key.own else "the images"
            return f"source gives other results on {key}, so the classifier or {cause} changed"
    return None


def shorten_method_names(store: Store) -> None:
    """Rename the methods whose names have absolute paths, as a new call names them."""
    record = store.record
    short_names = shorten_names(record["methods"])
    for name, short_name in short_names.items():
        if name != short_name and store.get_method_directory(name).exists():
            store.get_method_directory(name).rename(store.get_method_directory(short_name))
    record["methods"] = {short_names[name]: entry for name, entry in record["methods"].items()}
    components = {f"method {name}": f"method {short_names[name]}" for name in short_names}
    record["legacy_components"] = [components.get(one, one) for one in record["legacy_components"]]

"""`evaluate`: plan a run, open its directory, compute what is missing and return the rows."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from gdalab.base import Method, check_boolean
from gdalab.data.catalog import load_dataset
from gdalab.data.directories import warn_skipped_files
from gdalab.evaluation.examples import ExampleCollector, delete_examples
from gdalab.evaluation.labels import (
    ClassMap,
    align_preprocessing,
    load_classifier_for_dataset,
    match_labels,
)
from gdalab.evaluation.orders import parse_order
from gdalab.evaluation.paths import make_ids_relative, shorten_names
from gdalab.evaluation.plan import Plan
from gdalab.evaluation.record import hold_lock, make_record
from gdalab.evaluation.reuse import compute_fingerprints, find_stored_record, open_run
from gdalab.evaluation.rows import collect_predictions, save_tables
from gdalab.evaluation.streams import (
    Corruptions,
    describe_origin,
    make_stream_keys,
    parse_named_entries,
    parse_shifts,
)
from gdalab.evaluation.worker import Worker
from gdalab.models.classifier import Classifier
from gdalab.utils.errors import check_integer, check_name
from gdalab.utils.io import make_writable_directory

Factories = Mapping[str, str | Callable[[Classifier], Method]]
Methods = str | Factories | Sequence[str | Factories]


def evaluate(
    data: Any,
    classifier: Classifier | nn.Module | str = "resnet50",
    methods: Methods = "auto",
    corruptions: Corruptions = "none",
    severity: int | Iterable[int] = 5,
    *,
    limit: int | None = None,
    batch_size: int = 100,
    seed: int | Iterable[int] = 0,
    protocol: str = "reset",
    out: str | os.PathLike[str] | None = None,
    order: str = "shuffled",
    class_map: ClassMap | None = None,
    jpeg: bool = True,
    examples: bool | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Run each method on each stream: the images under one corruption, severity and seed.

    Args:
        data: Labeled images: anything that `load_dataset` opens.
        classifier: A `Classifier`, a module, or a name that `load_classifier` accepts.
        methods: Comma-separated names with optional settings ("panda:beta=0.6,tent"), a dict from
            names to such strings or to functions f(classifier) that return a `Method`, or a list
            of names and dicts. "source", the unadapted classifier, always runs too. In the
            results, an absolute path in a name is shortened to its last component.
        corruptions: Comma-separated names from `CORRUPTIONS`, a dict from names to custom shifts
            f(x, severity), or a list of names and dicts. "none" is the images as stored, "all" is
            a stream for each of the 15, and "mixed" gives image i the corruption i mod 15.
        severity: One or several integers from 1 to 5. Each runs with every corruption in turn.
        limit: The number of images per stream: the first ones or, if `data` is sorted by class,
            a seeded sample across classes. None takes all.
        batch_size: The number of images that batch and online methods get at once.
        seed: Seeds the sample, its order, the corruptions and the methods. Several seeds repeat
            the run.
        protocol: "reset" resets online methods before each stream. "continual" keeps their state
            across the streams, which run in the given order and may repeat, and resets them only
            for a new seed.
        out: The run directory. Results are saved as they are computed, and a later call computes
            only those that are missing or whose code has changed. A call with other settings,
            weights or images is refused. Under torchrun, the processes share the work through
            it. None uses a temporary directory.
        order: "shuffled" gives each seed its own order; seed 0 keeps the order of `data` unless
            it is sorted by class. "class" sorts each stream by label. "dirichlet:ALPHA", such as
            "dirichlet:0.1", gives runs of one class, which are longer for a smaller ALPHA.
        class_map: For an ImageNet classifier, the output indices of each class of `data`, such
            as {"cat": [281, 282]}, or the path of a JSON file that holds them.
        jpeg: Apply ImageNet-C's final JPEG compression (quality 85) after a built-in corruption.
            Images of up to 64 px never get it.
        examples: What to do with up to three images that each method fixed and three that it
            broke. None keeps them only in memory, for `plot.changes`. True also saves them in
            `out`, and lets `report` show them. False keeps none, and deletes those in `out`.
        progress: Show a progress bar.

    Returns:
        A row for each image, stream and method of this call, in run order, with the columns
        position, image, stream, shift, severity, method, label, prediction, entropy, confidence,
        seconds, label_name, prediction_name, seed, protocol, order, batch_size, scope, batch (its
        index in the stream), visit (how often the stream has run before), data, classifier and
        reason (why auto left the image alone).
        `attrs["unreadable"]` has a message for each skipped image, `attrs["origin"]` says where
        the shifted images came from, `attrs["examples"]` whether images were saved on request,
        and `attrs["folder"]` is the run directory.

    Example:
        >>> rows = gdalab.evaluate("cifar10", "clip-b32", "panda,tent", "fog,snow", limit=300)
        >>> gdalab.summarize(rows)
    """
    check_integer("batch_size", batch_size)
    check_name("protocol", protocol, ("reset", "continual"))
    order = parse_order(order)
    if examples is not None:
        check_boolean("examples", examples)
    if limit is not None:
        check_integer("limit", limit)
    shifts = parse_shifts(corruptions)
    severities = _parse_integers("severity", severity, 1, 5)
    seeds = _parse_integers("seed", seed, 0, 2**63)
    keys = make_stream_keys(shifts, severities, seeds, continual=protocol == "continual")
    resumable = out is not None
    stored = None if out is None else find_stored_record(Path(out).expanduser())

    dataset = load_dataset(data).copy_without_hash_cache()
    dataset = replace(dataset, ids=make_ids_relative(dataset.ids))
    dataset, model = align_preprocessing(dataset, load_classifier_for_dataset(dataset, classifier))
    model, output_labels = match_labels(model, dataset, class_map)
    plan = Plan(
        dataset=dataset,
        classifier=model,
        method_specs=_parse_methods(methods),
        shifts=dict(shifts),
        keys=keys,
        limit=limit,
        order=order,
        jpeg=bool(jpeg),
        batch_size=int(batch_size),
        continual=protocol == "continual",
        unshuffled_seeds=stored["unshuffled_seeds"] if stored else (),
    )
    first_seed = stored["first_seed"] if stored else seeds[0]
    requested = make_record(plan, compute_fingerprints(plan, first_seed) if resumable else {})

    directory = _make_temporary_directory() if out is None else make_writable_directory(out)
    rank, world_size = _get_rank_and_world_size() if resumable else (0, 1)
    with hold_lock(directory, f"rank-{rank}", timeout=1):
        store = open_run(directory, plan, requested, examples)
        if world_size == 1:
            store.delete_temporary_files()
        collector = None
        if rank == 0 and (examples is None or examples):
            collector = ExampleCollector(plan, store, output_labels)
        elif rank == 0:
            delete_examples(directory)
        Worker(plan, store, collector, resumable, rank, world_size, progress).run_until_complete()
        rows = collect_predictions(store, plan.keys, plan.method_specs, output_labels)
        rows.attrs["origin"] = describe_origin(plan.streams)
        if rank == 0:
            warn_skipped_files("unreadable", rows.attrs["unreadable"])
        if rank == 0 and resumable:
            with hold_lock(directory, "record", timeout=60):
                save_tables(store, output_labels, requested, stored)
        if collector:
            collector.finish()
    return rows


def _parse_integers(name: str, value: Any, low: int, high: int) -> list[int]:
    numbers = list(value) if isinstance(value, Iterable) else [value]
    for number in numbers:
        check_integer(name, number, low, high)
    return [int(number) for number in numbers]


def _parse_methods(methods: Methods) -> dict[str, Any]:
    """Map each method's name in the results to its string or its function."""
    entries = [("source", None), *parse_named_entries("methods", methods, "f(classifier)")]
    short_names = shorten_names(name for name, _ in entries)
    return {short_names[name]: name if spec is None else spec for name, spec in entries}


def _get_rank_and_world_size() -> tuple[int, int]:
    rank = int(os.environ.get("RANK", 0))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    check_integer("RANK", rank, low=0, high=world_size - 1)
    return rank, world_size


def _make_temporary_directory() -> Path:
    """Keep it until Python exits, since the returned rows refer to its record and examples."""
    directory = tempfile.mkdtemp(prefix="gdalab-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)

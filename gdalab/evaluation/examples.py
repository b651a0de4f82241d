"""A few of the images that each method fixed or broke, for `plot.changes` and the report.

They are the user's private data, so they stay in memory unless the user asks to save them.
"""

import io
import math
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gdalab.base import Output
from gdalab.data.images import MAX_WORKING_PIXELS, from_uint8, to_uint8
from gdalab.evaluation.plan import OUTPUT, POSITION, Plan, Task, run_task
from gdalab.evaluation.record import get_stream_keys, write_file
from gdalab.evaluation.store import Store, hash_name
from gdalab.gradcam import compute_logits_and_cam
from gdalab.models.classifier import Classifier
from gdalab.models.preprocess import limit_area, resize_image
from gdalab.utils.errors import GdalabError

MAX_EXAMPLES = 3  # for each method and outcome
MAX_CACHED_RUNS = 32
OUTCOMES = ("fixed", "broke")
# The arrays of one .npz file. "images" [2,H,W,3], "answers" [2] and "heat" [2,H,W] hold the image,
# the predicted output and the Grad-CAM map, before and after adaptation. "stream", "severity",
# "seed", "visit" and "position" identify the row.
Example = dict[str, Any]
Examples = dict[str, Example]  # one method's, by file stem: OUTCOME-HASH

# The examples of the latest runs, by run directory and method. They can't be in the rows' attrs,
# which pandas writes into pickle and Parquet files.
_cached_examples: dict[Path, dict[str, Examples]] = {}
# The latest run that reused results, whose examples `load_examples` recomputes on demand. There is
# only one, because a collector holds the classifier and the images.
_pending_collectors: dict[Path, "ExampleCollector"] = {}


class ExampleCollector:
    """Compares predictions with labels after a method has returned, so it never sees them.

    Args:
        plan: The call.
        store: Its run, before any task has been computed.
        output_labels: The label of each of the classifier's outputs.
    """

    def __init__(self, plan: Plan, store: Store, output_labels: np.ndarray) -> None:
        self.plan = plan
        self.store = store
        self.output_labels = output_labels
        self.directory = store.directory.resolve()
        self.examples: dict[str, Examples] = {}
        self.reused_names = [name for name in plan.method_specs if store.has_parts(name)]
        _pending_collectors.pop(self.directory, None)
        for name in store.record["methods"]:
            self.examples[name] = {}
            for stem, example in _find_examples(self.directory, name).items():
                if self._is_current(name, stem, example):
                    self.examples[name][stem] = example
                else:
                    _get_example_path(self.directory, name, stem).unlink(missing_ok=True)
        _cached_examples.pop(self.directory, None)
        _cached_examples[self.directory] = self.examples
        if len(_cached_examples) > MAX_CACHED_RUNS:
            del _cached_examples[next(iter(_cached_examples))]

    def collect_batch(
        self, task: Task, positions: list[int], x: Tensor, output: Output, spread: bool = True
    ) -> None:
        """Keep the images whose correctness differs from source's, up to the quota.

        If `spread`, the quota grows with the stream's index, so examples come from the whole run.
        """
        if task.method_name == "source" or output.images.shape[:2] != x.shape[:2]:
            return
        streams = [
            stream for stream in self.plan.streams if stream.key.seed == task.stream.key.seed
        ]
        progress = (streams.index(task.stream) + 1) / len(streams) if spread else 1
        predictions = dict(zip(positions, output.logits.argmax(1).tolist(), strict=True))
        for stem, position, answers in self._find_changes(task, predictions):
            if self._is_needed(task.method_name, stem, math.ceil(MAX_EXAMPLES * progress)):
                index = positions.index(position)
                before = limit_area(x[index, None].cpu(), MAX_WORKING_PIXELS)
                after = resize_image(output.images[index, None].cpu(), *before.shape[2:])
                key = task.stream.key
                example = {
                    "images": to_uint8(torch.cat([before, after])),
                    "answers": answers,
                    "stream": key.kind,
                    "severity": key.severity,
                    "seed": key.seed,
                    "visit": key.visit,
                    "position": position,
                }
                arrays = {name: np.asarray(value) for name, value in example.items()}
                self.examples[task.method_name][stem] = arrays

    def finish(self) -> None:
        """Add the Grad-CAM maps, and save the examples if the user has asked for that."""
        if not self.store.record["examples"]:
            _add_heatmaps(list(self.examples.values()), self.plan.classifier)
            if self.reused_names:
                _pending_collectors.clear()
                _pending_collectors[self.directory] = self
            return
        for name in self.plan.method_specs:
            self.recompute_missing(name)
            for stem, example in self.examples[name].items():
                path = _get_example_path(self.directory, name, stem)
                if not path.exists():
                    buffer = io.BytesIO()
                    np.savez_compressed(buffer, **example)
                    write_file(path, buffer.getvalue())

    def recompute_missing(self, name: str) -> None:
        """Fill a method's quota from the tasks that an earlier call or another process ran."""
        plan = self.plan
        if plan.is_online(name):
            episodes = plan.list_episodes(name, plan.streams)
        else:
            episodes = [[task] for task in plan.list_tasks(name, plan.streams)]
        for episode in episodes:
            method = plan.get_task_method(episode[0])
            next_index = 0
            for index, task in enumerate(episode):
                changes = self._find_changes(task, self._load_predictions([task]))
                if any(self._is_needed(name, stem, MAX_EXAMPLES) for stem, _, _ in changes):
                    if next_index == 0:
                        method.reset()
                    for earlier_task in episode[next_index:index]:
                        run_task(earlier_task, method)
                    run_task(task, method, on_batch=partial(self.collect_batch, task, spread=False))
                    next_index = index + 1
        _add_heatmaps([self.examples[name]], plan.classifier)

    def _find_changes(
        self, task: Task, predictions: dict[int, int]
    ) -> Iterator[tuple[str, int, list[int]]]:
        """Yield the file stem, the position and both predictions of each fixed or broken image."""
        batch_start = task.positions.start - task.positions.start % self.plan.batch_size
        source_tasks = self.plan.list_batch_tasks("source", task.stream, batch_start)
        source_predictions = self._load_predictions(source_tasks)
        images = task.stream.images
        for position, prediction in predictions.items():
            answers = [source_predictions.get(position, prediction), prediction]
            was_correct, is_correct = self.output_labels[answers] == images.labels[position]
            if was_correct != is_correct:
                outcome = "fixed" if is_correct else "broke"
                yield f"{outcome}-{hash_name(str(images.ids[position]))}", position, answers

    def _load_predictions(self, tasks: list[Task]) -> dict[int, int]:
        parts = self.store.load_parts(tasks).values()
        return {int(row[POSITION]): int(row[OUTPUT]) for part in parts for row in part.rows}

    def _is_needed(self, name: str, stem: str, quota: int) -> bool:
        """The same image under another shift has the same stem, and is skipped."""
        outcome = stem.partition("-")[0]
        count = sum(other.startswith(outcome) for other in self.examples[name])
        return count < quota and stem not in self.examples[name]

    def _is_current(self, name: str, stem: str, example: Example) -> bool:
        """Return whether an earlier call's example belongs to a stored row that is still valid."""
        identity = [example[field].item() for field in ("stream", "severity", "seed", "visit")]
        position = example["position"].item()
        for key in get_stream_keys(self.store.record):
            if [key.kind, key.severity, key.seed, key.visit] == identity:
                batch_start = position - position % self.plan.batch_size
                for task in self.plan.list_batch_tasks(
                    name, self.plan.get_stream(key), batch_start
                ):
                    for change in self._find_changes(task, self._load_predictions([task])):
                        if change == (stem, position, example["answers"].tolist()):
                            return True
        return False


def _add_heatmaps(groups: list[Examples], classifier: Classifier) -> None:
    """Add Grad-CAM maps to the examples that lack them, in one batch per image size."""
    examples_by_shape: dict[tuple[int, ...], list[Example]] = defaultdict(list)
    for group in groups:
        for example in group.values():
            if "heat" not in example:
                examples_by_shape[example["images"].shape].append(example)
    for examples in examples_by_shape.values():
        x = from_uint8(np.concatenate([example["images"] for example in examples]))
        targets = np.concatenate([example["answers"] for example in examples]).tolist()
        heatmaps = torch.zeros(len(x), *x.shape[2:])
        # The maps stay zero if the model has no gradient or no spatial layer.
        with suppress(GdalabError, RuntimeError), warnings.catch_warnings(action="ignore"):
            _, heatmaps = compute_logits_and_cam(classifier, x, targets)
        for example, heatmap_pair in zip(examples, heatmaps.split(2), strict=True):
            example["heat"] = heatmap_pair.half().numpy()


def load_examples(run: Path, method: str) -> list[Example]:
    """Load one method's examples, from memory and from the run directory.

    Args:
        run: The resolved path of the run directory.
        method: The method's name in the results.

    Returns:
        The examples, without those whose files are damaged.
    """
    collector = _pending_collectors.get(run)
    if collector and method in collector.reused_names:
        collector.recompute_missing(method)
    examples = _find_examples(run, method)
    return [examples[stem] for stem in sorted(examples)]


def delete_examples(run: Path) -> None:
    """Delete a run's images: those in memory, those in files, and a report that may show them."""
    _cached_examples.pop(run.resolve(), None)
    _pending_collectors.pop(run.resolve(), None)
    for outcome in OUTCOMES:
        for path in list(run.glob(f"examples/*/{outcome}-*.npz")):
            (run / "report.html").unlink(missing_ok=True)
            path.unlink()
            with suppress(OSError):  # a directory that isn't empty stays
                path.parent.rmdir()
                path.parent.parent.rmdir()


def _find_examples(run: Path, method: str) -> Examples:
    examples = {}
    for path in _get_example_path(run, method, "*").parent.glob("*.npz"):
        with suppress(ValueError, EOFError, zipfile.BadZipFile, zlib.error), np.load(path) as file:
            examples[path.stem] = {"visit": np.array(0)} | dict(file)  # format 2 has no visit
    return examples | _cached_examples.get(run, {}).get(method, {})


def _get_example_path(run: Path, method: str, stem: str) -> Path:
    return run / "examples" / hash_name(method) / f"{stem}.npz"

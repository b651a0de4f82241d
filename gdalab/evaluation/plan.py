"""Split a call of `evaluate` into tasks, and run one task.

A task is one method on a range of positions of one stream. Its result is a part.
"""

import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from gdalab import registry
from gdalab.base import Method, Output
from gdalab.data.dataset import Dataset
from gdalab.data.images import MAX_PIXELS
from gdalab.evaluation.paths import strip_directories
from gdalab.evaluation.streams import Shift, Stream, StreamKey
from gdalab.models.classifier import Classifier, entropy
from gdalab.models.preprocess import resize_image
from gdalab.utils.errors import GdalabError, ImageError
from gdalab.utils.random import seed_global_rngs

# The columns of `Part.rows`. OUTPUT is the index of the largest logit.
COLUMN_COUNT = 5
POSITION, OUTPUT, ENTROPY, CONFIDENCE, SECONDS = range(COLUMN_COUNT)
MAX_BUFFERED_PIXELS = 10_000_000

Key = TypeVar("Key")
ImageReader = Callable[[int], Tensor]  # position -> image [1,3,H,W]
BatchCallback = Callable[[list[int], Tensor, Output], None]  # (positions, images, output)


class Task(NamedTuple):
    """One method on a range of positions of one stream."""

    method_name: str
    stream: Stream
    positions: range


@dataclass(frozen=True)
class Part:
    """The result of a task. The field names are the keys of its JSON file."""

    rows: np.ndarray  # [images,COLUMN_COUNT]
    unreadable: list[str]  # an error message for each image that has no row
    digests: list[str] | None = None  # a hash of each row's image; absent in format 1
    fingerprint: str | None = None  # of the code and state behind the rows; absent before format 3
    reasons: list[str] | None = None  # why the method left each row's image alone, or ""

    @property
    def positions(self) -> list[int]:
        return self.rows[:, POSITION].astype(int).tolist()


@dataclass(eq=False)
class Plan:
    """The streams, methods and tasks of a call.

    Task boundaries are independent of the number of processes, so the results are too.
    """

    dataset: Dataset
    classifier: Classifier
    method_specs: Mapping[str, Any]  # a string for `gdalab.method`, or a function f(classifier)
    shifts: Mapping[str, Shift | None]
    keys: Sequence[StreamKey]
    limit: int | None
    order: str
    jpeg: bool
    batch_size: int
    continual: bool
    unshuffled_seeds: Collection[int] = ()  # those that a run of format 1 or 2 started

    def __post_init__(self) -> None:
        self._samples: dict[int, Dataset] = {}
        self._streams: dict[StreamKey, Stream] = {}
        self._methods: dict[tuple[str, int], Method] = {}
        self.streams = [self.get_stream(key) for key in self.keys]
        # Images per task. When a run resumes, the values in its run.json replace these.
        self.part_sizes: dict[str, int] = {}
        for name in self.method_specs:
            method = self.get_method(name)
            self.part_sizes[name] = self.batch_size
            if method.get_scope() == "image":
                chunk_size = method.classifier.runtime.get_chunk_size(method.images_per_save)
                self.part_sizes[name] = min(self.batch_size, chunk_size)
            else:
                self.streams[0].images.check_batch_size(self.batch_size)

    def get_sample(self, seed: int) -> Dataset:
        """Return the images that the streams of `seed` consist of."""
        if seed not in self._samples:
            self._samples[seed] = self.dataset.sample(self.limit, seed)
        return self._samples[seed]

    def get_stream(self, key: StreamKey) -> Stream:
        """Return the cached stream for `key`, which may belong to an earlier call."""
        if key not in self._streams:
            sample = self.get_sample(key.seed)
            # `sample` has shuffled a data set that is sorted by class. Any other data set counts
            # as shuffled by seed 0, which so keeps a benchmark's published order.
            has_stored_order = np.array_equal(sample.rows, self.dataset.rows[: len(sample)])
            shuffle = has_stored_order and key.seed not in (0, *self.unshuffled_seeds)
            custom_shift = self.shifts.get(key.kind) if key.own else None
            self._streams[key] = Stream(sample, key, self.order, shuffle, self.jpeg, custom_shift)
        return self._streams[key]

    def get_method(self, name: str, seed: int | None = None) -> Method:
        """Return the cached method for `seed`, which defaults to the call's first seed."""
        seed = self.keys[0].seed if seed is None else seed
        if (name, seed) not in self._methods:
            self._methods[name, seed] = _build_method(
                name, self.method_specs[name], self.classifier, seed
            )
        return self._methods[name, seed]

    def get_task_method(self, task: Task) -> Method:
        return self.get_method(task.method_name, task.stream.key.seed)

    def is_online(self, name: str) -> bool:
        return self.get_method(name).get_scope() == "stream"

    def list_tasks(self, name: str, streams: Iterable[Stream]) -> list[Task]:
        tasks = []
        for stream in streams:
            for start in range(0, len(stream), self.batch_size):
                tasks += self.list_batch_tasks(name, stream, start)
        return tasks

    def list_batch_tasks(self, name: str, stream: Stream, start: int) -> list[Task]:
        """List the tasks that cover the batch whose first position is `start`."""
        batch = range(start, min(start + self.batch_size, len(stream)))
        size = self.part_sizes[name]
        return [
            Task(name, stream, batch[index : index + size]) for index in range(0, len(batch), size)
        ]

    def list_episodes(self, name: str, streams: Sequence[Stream]) -> list[list[Task]]:
        """Group an online method's tasks into episodes, each from one reset to the next."""
        groups: dict[object, list[Stream]] = defaultdict(list)
        for stream in streams:
            groups[stream.key.seed if self.continual else stream.key].append(stream)
        return [self.list_tasks(name, group) for group in groups.values()]


def _build_method(name: str, spec: Any, classifier: Classifier, seed: int) -> Method:
    with seed_global_rngs(seed):
        if isinstance(spec, str):
            return registry.method(spec, classifier, seed=seed)
        is_factory = callable(spec) and not isinstance(spec, Method)
        method = spec(classifier) if is_factory else None
    if not isinstance(method, Method):
        raise GdalabError(
            f"methods[{name!r}] must be a function that returns a Method, "
            "such as lambda clf: gdalab.GDA(clf)."
        )
    method.seed = method.seed or seed  # a nonzero seed that the factory set takes precedence
    return method


def run_task(
    task: Task,
    method: Method,
    read_image: ImageReader | None = None,
    on_batch: BatchCallback | None = None,
) -> Part:
    """Classify the images of a task.

    Args:
        task: The stream and the positions to classify.
        method: The method, in the state that precedes the task.
        read_image: Replaces the stream's reader, for example with a cached one.
        on_batch: Called with each batch's positions, images and output.

    Returns:
        A row for each readable image, and an error message for each other one.
    """
    read_image = read_image or task.stream.read_image
    unreadable, rows = [], []
    reasons: dict[int, str] = {}

    def read_images() -> Iterator[tuple[int, Tensor]]:
        for position in task.positions:
            try:
                yield position, read_image(position)
            except ImageError as error:
                unreadable.append(_describe_image_error(task.stream.images.ids[position], error))

    for positions, x in make_batches(method, read_images()):
        start_time = time.perf_counter()
        # Seed the global generators, so that a custom method that uses them is reproducible.
        # A method can read this seed, so it must not depend on the shift.
        with seed_global_rngs(zlib.crc32(f"{task.stream.key.seed}/{positions[0]}".encode())):
            output = method(x)
        logits = output.logits.float().cpu()
        seconds = (time.perf_counter() - start_time) / len(x)
        _check_logits(task.method_name, logits, (len(x), len(method.classifier.classes)))
        confidences, predictions = logits.softmax(1).max(1)
        columns = (predictions.tolist(), entropy(logits).tolist(), confidences.tolist())
        for row in zip(positions, *columns, strict=True):
            rows.append((*row, seconds))
        if output.left_alone is not None:
            pairs = zip(positions, output.reasons, strict=False)
            reasons.update(compress(pairs, output.left_alone.tolist()))
        if on_batch:
            on_batch(positions, x, output)
    table = np.array(sorted(rows), dtype=float).reshape(-1, COLUMN_COUNT)
    row_reasons = [reasons.get(int(position), "") for position in table[:, POSITION]]
    return Part(table, unreadable, reasons=row_reasons if reasons else None)


def _describe_image_error(image_id: str, error: ImageError) -> str:
    """Name the image by its ID, so that the message is unique and has no absolute path."""
    reason = strip_directories(str(error))
    if reason.startswith("Can't read "):
        reason = reason.partition(": ")[2]
    return f"Can't read {image_id}: {reason}"


def make_batches(
    method: Method, images: Iterable[tuple[Key, Tensor]]
) -> Iterator[tuple[list[Key], Tensor]]:
    """Stack images into batches that suit a method's scope.

    Args:
        method: A per-image method gets a batch for each image size. Any other method gets one
            batch, resized if the sizes differ.
        images: (key, image [1,3,H,W]) pairs, which are consumed lazily.

    Yields:
        The keys of a batch, and its images [B,3,H,W].
    """
    is_per_image = method.get_scope() == "image"
    buffer: dict[Key, Tensor] = {}
    pixel_count = 0
    for key, image in images:
        buffer[key] = image
        pixel_count += image.shape[2:].numel()
        if is_per_image and pixel_count > MAX_BUFFERED_PIXELS:
            yield from _stack_by_size(buffer)
            buffer, pixel_count = {}, 0
        if pixel_count > MAX_PIXELS:
            raise GdalabError(
                f"A batch of {len(buffer)} images is over the limit of {MAX_PIXELS:,} pixels. "
                "Lower the batch size (--batch-size)."
            )
    if not is_per_image:
        buffer = _resize_to_common_size(method, buffer)
    yield from _stack_by_size(buffer)


def _stack_by_size(images: dict[Key, Tensor]) -> Iterator[tuple[list[Key], Tensor]]:
    keys_by_shape = defaultdict(list)
    for key, image in images.items():
        keys_by_shape[image.shape].append(key)
    for keys in keys_by_shape.values():
        yield keys, torch.cat([images[key] for key in keys])


def _resize_to_common_size(method: Method, images: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """Resize to the classifier's input size or, if it has none, to the most frequent size."""
    if len({image.shape for image in images.values()}) < 2:
        return images
    preprocess = method.classifier.encoder.preprocess
    resized = {key: preprocess.fit(image).clamp(0, 1) for key, image in images.items()}
    size_counts = Counter(image.shape[2:] for image in resized.values())
    size, _ = size_counts.most_common(1)[0]
    return {key: resize_image(image, *size) for key, image in resized.items()}


def _check_logits(method_name: str, logits: Tensor, expected_shape: tuple[int, int]) -> None:
    requirement = f"{method_name} must return finite logits of shape {expected_shape}"
    if logits.shape != expected_shape:
        raise GdalabError(f"{requirement}, got shape {tuple(logits.shape)}.")
    if not logits.isfinite().all():
        raise GdalabError(f"{requirement}, got NaN or infinity.")

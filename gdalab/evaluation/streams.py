"""Streams: the images of a run in a fixed order, each under a corruption or a custom shift."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gdalab.data.corruptions import CORRUPTIONS, corrupt, get_table_name
from gdalab.data.dataset import Dataset, hash_pixels
from gdalab.evaluation.orders import order_images
from gdalab.utils.errors import GdalabError, ImageError, check_name
from gdalab.utils.random import make_generator, seed_global_rngs

Shift = Callable[[Tensor, int], Tensor]  # (images [B,3,H,W], severity) -> images
NamedShift = tuple[str, Shift | None]  # the function is None for a built-in name
Corruptions = str | Mapping[str, Shift | None] | Sequence[str | Mapping[str, Shift | None]]
RESERVED_SHIFT_NAMES = ("all", "mixed", "none")
ORIGIN_SAMPLE_SIZE = 9  # the number of images whose sizes `describe_origin` reads


class StreamKey(NamedTuple):
    """Identifies a stream. The field names are stored in run.json."""

    kind: str  # a corruption, a custom shift, "mixed" or "none"
    severity: int  # 0 for "none"
    seed: int
    own: bool  # whether `kind` is a custom shift
    visit: int = 0  # how often a continual run has had this stream before

    def __str__(self) -> str:
        shift = "the clean images" if self.kind == "none" else f"{self.kind} {self.severity}"
        return f"{shift}, seed {self.seed}"


@dataclass(eq=False)
class Stream:
    """Reads and shifts images on demand. A position is an index into the stream."""

    dataset: Dataset
    key: StreamKey
    order: str
    shuffle: bool  # False if `dataset` is already in this seed's order
    jpeg: bool
    custom_shift: Shift | None  # None also if only an earlier call passed the function

    def __post_init__(self) -> None:
        dataset, key = self.dataset, self.key
        if dataset.make_corruption_reader and (key.own or key.kind == "none"):
            raise GdalabError(
                f"{dataset.name} holds corrupted images only, so corruptions must be all, mixed "
                f"or a built-in corruption, got {key.kind!r}."
            )
        indices = order_images(dataset.labels, self.order, key.seed, self.shuffle)
        self.images = dataset[indices]
        self.shift_names = np.full(len(indices), key.kind, dtype=object)
        if key.kind == "mixed":
            self.shift_names = np.array(CORRUPTIONS, dtype=object)[indices % len(CORRUPTIONS)]
        self._digests: dict[int, str] = {}
        self.released_readers = {}
        if dataset.make_corruption_reader:
            for name in dict.fromkeys(self.shift_names):
                self.released_readers[name] = dataset.make_corruption_reader(name, key.severity)

    def __len__(self) -> int:
        return len(self.images)

    def read_image(self, position: int) -> Tensor:
        """Return the shifted image at `position`, as [1,3,H,W]."""
        x = self._read_stored_image(position)
        name, key = self.shift_names[position], self.key
        if self.released_readers or name == "none":
            return x
        if self.custom_shift:
            return _apply_custom_shift(name, self.custom_shift, x, key.severity, key.seed)
        # Only ImageNet-C was released as JPEG files.
        jpeg = self.jpeg and get_table_name(*x.shape[2:]) == "imagenet"
        return corrupt(x, name, key.severity, key.seed, jpeg=jpeg)

    def compute_digest(self, position: int) -> str:
        """Hash the stored image, before any shift. Return "" if it is unreadable."""
        if position not in self._digests:
            self._digests[position] = ""
            with suppress(ImageError, OSError):
                if self.released_readers:
                    self._digests[position] = hash_pixels(self._read_stored_image(position))
                else:
                    self._digests[position] = self.dataset.hash_row(int(self.images.rows[position]))
        return self._digests[position]

    def is_readable(self, position: int) -> bool:
        with suppress(ImageError):
            self._read_stored_image(position)
            return True
        return False

    def _read_stored_image(self, position: int) -> Tensor:
        read = self.released_readers.get(self.shift_names[position], self.dataset.read)
        return read(int(self.images.rows[position]))


def make_stream_keys(
    shifts: Sequence[NamedShift], severities: Sequence[int], seeds: Sequence[int], continual: bool
) -> list[StreamKey]:
    """Return a key for each seed, severity and shift, in run order.

    A repeated stream is kept only if `continual`. After a reset, it would give the same rows.
    """
    for name, values in {"corruptions": shifts, "severity": severities, "seed": seeds}.items():
        if not values:
            raise GdalabError(f"{name} must contain at least one value, got none.")
    keys = []
    visit_counts: Counter[StreamKey] = Counter()
    for seed in dict.fromkeys(seeds):
        for severity in severities:
            for kind, function in shifts:
                key = StreamKey(kind, 0 if kind == "none" else severity, seed, function is not None)
                if continual or not visit_counts[key]:
                    keys.append(key._replace(visit=visit_counts[key]))
                visit_counts[key] += 1
    return keys


def describe_origin(streams: Sequence[Stream]) -> str:
    """Name the source of the shifted images. Regenerated ones differ from released ones."""
    dataset = streams[0].dataset
    shifted_streams = [stream for stream in streams if stream.key.kind != "none"]
    if dataset.make_corruption_reader:
        return "released files"
    if not shifted_streams:
        return "images as stored"
    if all(stream.key.own for stream in shifted_streams):
        return "shifted by your own functions"
    table_names = []
    for row in dataset.rows[:ORIGIN_SAMPLE_SIZE]:
        with suppress(ImageError):
            table_names.append(get_table_name(*dataset.read(int(row)).shape[2:]))
    table_name = max(table_names, key=table_names.count, default="imagenet")
    jpeg = ", JPEG 85" if table_name == "imagenet" and streams[0].jpeg else ""
    return f"regenerated, {table_name} constants{jpeg}"


def hash_first_image(dataset: Dataset) -> str | None:
    """Hash the pixels of the first readable image, as resized and cropped."""
    for row in dataset.rows:
        with suppress(ImageError):
            return hash_pixels(dataset.read(int(row)))
    return None


def parse_named_entries(parameter: str, value: Any, signature: str) -> list[tuple[str, Any]]:
    """Flatten the `methods` or `corruptions` argument of `evaluate`.

    Args:
        parameter: The argument's name, for the error message.
        value: Comma-separated names, a dict from names to functions, or a list of names and dicts.
        signature: The signature of those functions, for the error message.

    Returns:
        (name, function) pairs in the given order. The function is None for a plain name.
    """
    if isinstance(value, str):
        value = value.split(",")
    elif isinstance(value, Mapping) or not isinstance(value, Iterable):
        value = [value]
    pairs: list[tuple[str, Any]] = []
    for entry in value:
        if isinstance(entry, str):
            if entry.strip():
                pairs.append((entry.strip(), None))
        elif isinstance(entry, Mapping) and all(isinstance(name, str) for name in entry):
            pairs.extend(entry.items())
        else:
            raise GdalabError(
                f"{parameter} must contain names, or dicts from names to functions {signature}, "
                f"got a value of type {type(entry).__name__}."
            )
    return pairs


def parse_shifts(corruptions: Corruptions) -> list[NamedShift]:
    """List the shifts in the given order. A custom shift replaces the built-in one of its name."""
    names: list[str] = []
    functions: dict[str, Shift] = {}
    for name, function in parse_named_entries("corruptions", corruptions, "f(x, severity)"):
        if function is not None:
            _check_custom_shift(name, function)
            if functions.setdefault(name, function) != function:
                raise GdalabError(f"corruptions has two different functions named {name!r}.")
        elif name not in functions:
            check_name("corruption", name, (*RESERVED_SHIFT_NAMES, *CORRUPTIONS))
        names += CORRUPTIONS if name == "all" else [name]
    return [(name, functions.get(name)) for name in names]


def _check_custom_shift(name: str, function: Shift) -> None:
    try:
        with suppress(ValueError):  # a function written in C may have no signature
            inspect.signature(function).bind("x", "severity")
    except TypeError:
        raise GdalabError(f"The shift {name!r} must be a function f(x, severity).") from None
    if not name.strip() or name in RESERVED_SHIFT_NAMES:
        raise GdalabError(
            f"A custom shift's name must not be empty, all, mixed or none, got {name!r}."
        )


def _apply_custom_shift(name: str, shift: Shift, x: Tensor, severity: int, seed: int) -> Tensor:
    """Seed the global generators from `x` and `seed`, so every method gets the same image."""
    image_seed = make_generator(x, seed, name).integers(2**32)
    with seed_global_rngs(int(image_seed)), torch.no_grad():
        shifted = shift(x.clone(), severity)
    is_batch = isinstance(shifted, Tensor) and shifted.ndim == 4 and shifted.shape[:2] == (1, 3)
    # Noise may exceed [0,1], but it barely changes the mean. NaN fails this comparison too.
    if not (is_batch and shifted.is_floating_point() and -2 < shifted.mean() < 3):
        raise GdalabError(f"The shift {name!r} must return float images [B,3,H,W] in [0,1].")
    return shifted.detach().float().cpu().clamp(0, 1)

"""Convert a torch Dataset or DataLoader to a gdalab Dataset."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    default_collate,
    default_convert,
)

from gdalab.data.arrays import make_sequence_dataset
from gdalab.data.classes import parse_labels
from gdalab.data.dataset import Dataset, Normalization
from gdalab.data.directories import MAX_PROBED_IMAGES
from gdalab.utils.errors import GdalabError, ImageError, get_first_line
from gdalab.utils.random import seed_global_rngs

IMAGE_KEYS = ("pixel_values", "image", "img", "x")
LABEL_KEYS = ("label", "labels", "target", "y")
MAX_BUFFER_BYTES = 4 * 2**30  # for a dataset without random access
ITEM_OVERHEAD_BYTES = 1000  # makes an infinite stream of tiny items reach the limit

Item = tuple[Any, Any]  # (image, label)
ItemParser = Callable[[Any], Item]


def is_torch_data(source: object) -> bool:
    """Return whether `source` is a DataLoader, or an iterable-style or map-style dataset."""
    if isinstance(source, np.ndarray | Tensor | Mapping) or hasattr(source, "iloc"):
        return False  # indexable, but not by item; `iloc` identifies pandas objects
    is_map_style = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return is_map_style or isinstance(source, DataLoader | IterableDataset)


def convert_torch_data(
    source: Any, size: int | None, normalization: Normalization | None, labeled: bool = True
) -> Dataset:
    """Wrap `source`. Its transform still runs, but the transform's normalization is inverted.

    With `labeled=False`, items may be bare images, and every image gets the label 0.
    """
    parse_item = _parse_item if labeled else _parse_unlabeled_item
    torch_dataset = source.dataset if isinstance(source, DataLoader) else source
    base_dataset = _unwrap_dataset(torch_dataset)
    name = type(base_dataset).__name__
    with seed_global_rngs(0), _restore_generators(source):
        items, indices = _get_items_and_indices(source, parse_item)
    if not len(indices):
        raise GdalabError(f"The {name} is empty.")

    @functools.lru_cache(maxsize=1)
    def read_item(index: int) -> Item:
        try:
            with seed_global_rngs(index):  # makes a random transform equal for all methods
                return parse_item(items[index])
        except OSError as error:
            raise ImageError(
                f"Can't read item {index} of {name}: {get_first_line(error)}"
            ) from error

    if labeled:
        raw_labels = _read_labels(items, indices, read_item)
        labels = parse_labels(name, raw_labels, getattr(base_dataset, "classes", None))
    else:
        labels = parse_labels(name, [0] * len(indices))
    if len(labels.indices) != len(indices):
        raise GdalabError(
            f"{name} must have one label for each image, "
            f"got {len(labels.indices)} labels for {len(indices)} images."
        )
    transform = getattr(base_dataset, "transform", None)
    normalization = normalization or _find_normalization(transform)
    images = _LazyImages(read_item, indices)
    dataset = make_sequence_dataset(name, images, labels, size, normalization)
    if transform is not None:
        dataset = replace(dataset, transformed=True, read_pil_image=None)
    return replace(dataset, ids=np.array(indices).astype(str))


class _LazyImages(Sequence[Any]):
    """The images of the items at `indices`, read on access."""

    def __init__(self, read_item: Callable[[int], Item], indices: Sequence[int]) -> None:
        self.read_item = read_item
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        image, _ = self.read_item(self.indices[index])
        return image


@contextmanager
def _restore_generators(source: Any) -> Iterator[None]:
    """Iterating over a DataLoader advances its own generator and its sampler's."""
    owners = (source, _get_sampler(source)) if isinstance(source, DataLoader) else ()
    generators = [getattr(owner, "generator", None) for owner in owners]
    states = {item: item.get_state() for item in generators if isinstance(item, torch.Generator)}
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def _get_sampler(loader: DataLoader) -> Any:
    """Return the object that selects the rows: the sampler, or a custom batch sampler."""
    if loader.batch_sampler is None:
        return loader.sampler
    return getattr(loader.batch_sampler, "sampler", loader.batch_sampler)


def _get_items_and_indices(source: Any, parse_item: ItemParser) -> tuple[Any, Sequence[int]]:
    """Return an indexable collection of items, and the indices that `source` yields."""
    if not isinstance(source, DataLoader):
        items = _buffer_items(source, parse_item) if isinstance(source, IterableDataset) else source
        return items, range(len(items))
    if not isinstance(source.dataset, IterableDataset):
        indices = _list_sampled_indices(source)
        if source.collate_fn in (default_collate, default_convert):
            return source.dataset, indices
    is_batched = source.batch_sampler is not None
    items = _buffer_items(_split_batches(source, parse_item) if is_batched else source, parse_item)
    return items, range(len(items))


def _list_sampled_indices(loader: DataLoader) -> list[int]:
    """Return the sorted indices of one epoch. Raise GdalabError unless they are a plain subset."""
    sampler = _get_sampler(loader)
    description = f"The DataLoader's sampler ({type(sampler).__name__})"
    remedy = "Each image counts once, so pass loader.dataset or a Subset of it."
    if hasattr(sampler, "weights") or getattr(sampler, "replacement", False):
        raise GdalabError(f"{description} weights or repeats rows. {remedy}")
    indices: set[int] = set()
    for batch_indices in loader.sampler if loader.batch_sampler is None else loader.batch_sampler:
        for index in np.ravel(batch_indices).tolist():
            if not (isinstance(index, int) and 0 <= index < len(loader.dataset)):  # type: ignore[arg-type]
                raise GdalabError(f"{description} yields {index!r}, which is not a row index.")
            if index in indices:
                raise GdalabError(f"{description} repeats row {index}. {remedy}")
            indices.add(index)
    return sorted(indices)


def _split_batches(loader: DataLoader, parse_item: ItemParser) -> Iterator[Item]:
    for batch in loader:
        if parse_item is _parse_item:
            yield from zip(*_parse_item(batch), strict=True)
        else:
            images = batch if _is_image_list(batch) else parse_item(batch)[0]
            yield from ((image, 0) for image in images)


def _is_image_list(batch: Any) -> bool:
    """Distinguish a batch that is a list of images from one that is (images, labels)."""
    return isinstance(batch, list | tuple) and all(
        isinstance(item, Image.Image) or getattr(item, "ndim", 0) == 3 for item in batch
    )


def _buffer_items(iterable: Iterable[Any], parse_item: ItemParser) -> list[Item]:
    items = []
    byte_count = 0
    for item in iterable:
        image, label = parse_item(item)
        items.append((image, label))
        byte_count += np.asarray(image).nbytes + ITEM_OVERHEAD_BYTES
        if byte_count > MAX_BUFFER_BYTES:
            raise GdalabError(
                "A dataset without random access is buffered in memory, up to 4 GB. Pass a subset."
            )
    return items


def _parse_item(item: Any) -> Item:
    if isinstance(item, Mapping):
        image = next((item[key] for key in IMAGE_KEYS if key in item), None)
        label = next((item[key] for key in LABEL_KEYS if key in item), None)
        item = (image, label)
    if not isinstance(item, tuple | list) or len(item) < 2 or item[0] is None or item[1] is None:
        raise GdalabError("Each item must be (image, label), or a dict with an image and a label.")
    return item[0], item[1]


def _parse_unlabeled_item(item: Any) -> Item:
    """Accept an image, a tuple that starts with one, or a dict that holds one."""
    if isinstance(item, Mapping):
        item = next((item[key] for key in IMAGE_KEYS if key in item), None)
    elif isinstance(item, tuple | list):
        item = item[0] if item else None
    if item is None:
        raise GdalabError(f"Each item must hold an image, in a dict under one of {IMAGE_KEYS}.")
    return item, 0


def _read_labels(items: Any, indices: Sequence[int], read_item: Callable[[int], Item]) -> list[Any]:
    """Use torchvision's `targets`, which needs no decoding, if it matches a sample of the items."""
    targets = _get_targets(items)
    if targets is not None and len(targets) == len(items):
        probe_indices = indices[:: 1 + len(indices) // MAX_PROBED_IMAGES]
        if all(_matches_target(read_item, index, targets[index]) for index in probe_indices):
            return [_to_builtin(targets[index]) for index in indices]
    return [_to_builtin(read_item(index)[1]) for index in indices]


def _get_targets(dataset: Any) -> Sequence[Any] | None:
    if isinstance(dataset, Subset):
        targets = _get_targets(dataset.dataset)
        return None if targets is None else [targets[index] for index in dataset.indices]
    if getattr(dataset, "target_transform", None):
        return None
    return getattr(dataset, "targets", None)


def _matches_target(read_item: Callable[[int], Item], index: int, target: Any) -> bool:
    with suppress(ImageError):  # reported when the image is loaded
        _, label = read_item(index)
        return _to_builtin(label) == _to_builtin(target)
    return True


def _to_builtin(label: Any) -> Any:
    return label.tolist() if isinstance(label, Tensor | np.ndarray) else label


def _unwrap_dataset(dataset: Any) -> Any:
    """Unwrap a Subset, or a ConcatDataset whose members have equal classes and normalization."""
    if isinstance(dataset, Subset):
        return _unwrap_dataset(dataset.dataset)
    if not isinstance(dataset, ConcatDataset):
        return dataset
    members = [_unwrap_dataset(member) for member in dataset.datasets]
    signatures = set()
    for member in members:
        normalization = _find_normalization(getattr(member, "transform", None))
        signatures.add(repr((getattr(member, "classes", None), normalization)))
    return members[0] if len(signatures) == 1 else dataset


def _find_normalization(transform: Any) -> Normalization | None:
    """Return the mean and the standard deviation of the last Normalize step of `transform`."""
    if hasattr(transform, "mean") and hasattr(transform, "std"):
        mean = torch.as_tensor(transform.mean).flatten().tolist()
        std = torch.as_tensor(transform.std).flatten().tolist()
        return Normalization(tuple(mean), tuple(std))
    for step in reversed(getattr(transform, "transforms", ())):
        normalization = _find_normalization(step)
        if normalization is not None:
            return normalization
    return None

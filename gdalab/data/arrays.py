"""Datasets of arrays: in-memory images, .npz files and the CIFAR-C layout."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gdalab.data.classes import (
    CIFAR10_CLASSES,
    CIFAR100_CLASSES,
    Labels,
    parse_labels,
    parse_stored_labels,
)
from gdalab.data.corruptions import CORRUPTIONS, SEVERITY_COUNT
from gdalab.data.dataset import Dataset, Normalization, Reader
from gdalab.data.directories import infer_image_size
from gdalab.data.images import get_array_size, load_image, load_pil_image
from gdalab.data.limits import check_pixel_count
from gdalab.utils.errors import GdalabError, ImageError, get_first_line

_NUMPY_LOAD_ERRORS = (ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error)


def make_array_dataset(
    name: str,
    images: Any,
    labels: Any,
    classes: Sequence[Any] | None,
    size: int | None,
    normalization: Normalization | None = None,
) -> Dataset:
    """Create a dataset from images and raw labels.

    Args:
        name: The name of the dataset.
        images: An array, a tensor, or a list of images or paths.
        labels: A class name or a class index for each image.
        classes: The class names in index order, or None.
        size: The side in pixels of the resized center crop. None keeps the size of arrays.
        normalization: The normalization that was applied to `images`, which loading inverts.

    Returns:
        The dataset.
    """
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    _check_label_count(name, images, labels)
    parsed_labels = parse_labels(name, labels, classes)
    return make_sequence_dataset(name, images, parsed_labels, size, normalization)


def make_sequence_dataset(
    name: str, images: Any, labels: Labels, size: int | None, normalization: Normalization | None
) -> Dataset:
    """Like `make_array_dataset`, for parsed labels. PIL images and paths are sized like files."""
    infers_size = size is None and normalization is None and not _contains_arrays(images)
    if infers_size:
        size = infer_image_size(images)

    def count_pixels(row: int) -> int:
        return size * size if size else math.prod(get_array_size(images[row]))

    is_in_memory = isinstance(images, np.ndarray | Tensor) or (
        isinstance(images, list | tuple)
        and all(isinstance(image, np.ndarray | Tensor) for image in images)
    )
    rows = np.arange(len(images))
    return Dataset(
        name=name,
        ids=rows.astype(str),
        labels=labels.indices,
        classes=labels.classes,
        rows=rows,
        read=_make_reader(images, size, normalization),
        label_kind=labels.kind,
        read_pil_image=(lambda row: load_pil_image(images[row])) if infers_size else None,
        transformed=normalization is not None,
        normalization=normalization,
        make_reader=lambda new_size: _make_reader(images, new_size, normalization),
        count_pixels=count_pixels if is_in_memory and not infers_size else None,
    )


def load_npz_dataset(
    path: Path, size: int | None, normalization: Normalization | None = None
) -> Dataset:
    """Load an .npz file with the keys `images`, `labels` and, optionally, `classes`."""
    arrays = read_npz(path, required_keys=["images", "labels"])
    classes = arrays["classes"].ravel().tolist() if "classes" in arrays else None
    _check_label_count(path.stem, arrays["images"], arrays["labels"])
    labels = parse_stored_labels(path.stem, arrays["labels"], classes)
    return make_sequence_dataset(path.stem, arrays["images"], labels, size, normalization)


def read_npz(path: Path, required_keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Read `images`, `labels` and `classes` from `path`, without unpickling."""
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {key: file[key] for key in ("images", "labels", "classes") if key in file}
    except _NUMPY_LOAD_ERRORS as error:
        raise GdalabError(
            f"Can't read {path} as an .npz without pickled objects: {get_first_line(error)}"
        ) from error
    if not all(key in arrays for key in required_keys):
        raise GdalabError(f"{path} must have the keys {' and '.join(required_keys)}.")
    return arrays


def load_cifar_c(root: Path, size: int | None) -> Dataset | None:
    """Load the layout `root/<corruption>.npy`, with five severities in each, or return None."""
    corruptions = [name for name in CORRUPTIONS if (root / f"{name}.npy").exists()]
    if not (corruptions and (root / "labels.npy").exists()):
        return None

    def load_severity(corruption: str, severity: int) -> np.ndarray:
        if corruption not in corruptions:
            raise GdalabError(f"{root} has no files for {corruption}.")
        array = _memory_map_array(root / f"{corruption}.npy")
        start = (severity - 1) * len(array) // SEVERITY_COUNT
        stop = severity * len(array) // SEVERITY_COUNT
        return array[start:stop]

    def make_corruption_reader(corruption: str, severity: int) -> Reader:
        return _make_reader(load_severity(corruption, severity), size)

    name = root.resolve().name
    images = load_severity(corruptions[0], 1)
    labels = _memory_map_array(root / "labels.npy")[: len(images)]
    classes = CIFAR100_CLASSES if labels.max() >= 10 or "100" in name else CIFAR10_CLASSES
    dataset = make_array_dataset(name, images, labels, classes, size)
    return replace(dataset, make_corruption_reader=make_corruption_reader)


def _check_label_count(name: str, images: Any, labels: np.ndarray) -> None:
    if getattr(images, "ndim", 4) not in (3, 4) or len(images) != labels.size or not labels.size:
        shape = list(getattr(images, "shape", [len(images)]))
        raise GdalabError(
            f"{name} must have N images and N labels, got shape {shape} and {labels.size} labels."
        )


def _memory_map_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except _NUMPY_LOAD_ERRORS as error:
        raise GdalabError(f"Can't read {path}: {get_first_line(error)}") from error


def _contains_arrays(images: Any) -> bool:
    """Return whether the first readable image is an array or a tensor."""
    for index in range(len(images)):
        with suppress(ImageError):  # reported when the image is loaded
            return isinstance(images[index], np.ndarray | Tensor)
    return False


def _make_reader(
    images: Any, size: int | None, normalization: Normalization | None = None
) -> Reader:
    def read_row(row: int) -> Tensor:
        image = images[row]
        _check_single_image(row, image)
        if normalization is not None:
            image = _denormalize_image(torch.as_tensor(image).cpu(), normalization)
        if isinstance(image, np.ndarray | Tensor) and image.min() < -0.1:
            raise GdalabError(
                f"Image {row} has the minimum {float(image.min()):.3g}, so it appears to be "
                "normalized. Pass its normalization: load_dataset(data, mean=..., std=...)."
            )
        return load_image(image, size)

    return read_row


def _check_single_image(row: int, image: Any) -> None:
    is_array = isinstance(image, np.ndarray | Tensor)
    if isinstance(image, tuple | list) or (is_array and image.ndim > 3 and len(image) > 1):
        raise GdalabError(
            f"Image {row} consists of {len(image)} images, as from FiveCrop or TenCrop. "
            "Each item must have one image: use CenterCrop."
        )
    if is_array:
        check_pixel_count(*get_array_size(image))


def _denormalize_image(image: Tensor, normalization: Normalization) -> Tensor:
    is_channels_last = image.ndim == 3 and len(image) not in (1, 3)
    shape = (-1,) if is_channels_last else (-1, 1, 1)
    mean = torch.tensor(normalization.mean).view(shape)
    std = torch.tensor(normalization.std).view(shape)
    return image * std + mean

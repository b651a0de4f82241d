"""The Dataset class: labeled images that are loaded lazily."""

import hashlib
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gdalab.data.classes import LabelKind
from gdalab.data.images import load_image
from gdalab.data.limits import MAX_PIXELS
from gdalab.utils.errors import GdalabError, ImageError, check_integer

Reader = Callable[[int], Tensor]  # maps a storage row to an image [1,3,H,W]


class Normalization(NamedTuple):
    """The arguments of a Normalize transform, each with one value or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labeled images that are loaded on access. `gdalab.load_dataset` creates one.

    `dataset[i]` is (image [3,H,W], label). A slice or a list of indices returns a Dataset.

    Args:
        name: The name in reports and error messages.
        ids: A string identifier for each image, such as its relative path.
        labels: An index into `classes` for each image.
        classes: The class names.
        rows: The storage row of each image. Slicing does not renumber rows.
        read: Loads the image of a row.
        label_kind: How labels are matched to a classifier's outputs; see `LabelKind`.
        get_path: Returns the file of a row, if the images are files.
        scored_classes: The only ImageNet class indices that are scored, as in ImageNet-R.
        make_corruption_reader: For a corruption benchmark with pregenerated files,
            returns the reader for a corruption name and a severity.
        read_pil_image: Loads the uncropped PIL image of a row, if a classifier's preprocessing may
            replace the resize and crop of `read`.
        transformed: Whether the user's transform has already preprocessed the images.
        normalization: The normalization of that transform, which `read` inverts.
        make_reader: Returns the reader for another image size, from the original images.
        count_pixels: Returns the pixel count of a row without loading it, if that is possible.

    Example:
        >>> dataset = gdalab.load_dataset("samples")
        >>> image, label = dataset[0]
        >>> x = dataset[:2].images()
    """

    name: str
    ids: np.ndarray
    labels: np.ndarray
    classes: list[str]
    rows: np.ndarray
    read: Reader
    label_kind: LabelKind
    get_path: Callable[[int], Path] | None = None
    scored_classes: Sequence[int] | None = None
    make_corruption_reader: Callable[[str, int], Reader] | None = None
    read_pil_image: Callable[[int], Image.Image] | None = None
    transformed: bool = False
    normalization: Normalization | None = None
    make_reader: Callable[[int], Reader] | None = None
    count_pixels: Callable[[int], int] | None = None
    _hash_cache: dict[int, str] = field(default_factory=dict)  # shared with slices

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, {len(self)} images, {len(set(self.labels))} classes)"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return self.read(int(self.rows[index]))[0], int(self.labels[index])
        return replace(self, ids=self.ids[index], labels=self.labels[index], rows=self.rows[index])

    def images(self) -> Tensor:
        """Load all images.

        Returns:
            A float tensor [N,3,H,W] in [0,1].
        """
        return torch.cat([self.read(int(row)) for row in self.rows])

    def sample(self, limit: int | None = None, seed: int = 0) -> "Dataset":
        """Select a subset that represents all classes.

        Args:
            limit: The maximum number of images. None selects all.
            seed: Seeds the stratified sample.

        Returns:
            The first `limit` images or, if the dataset is mostly sorted by class, a stratified
            random sample in random order.
        """
        if limit is not None:
            check_integer("limit", limit)
        _, class_indices, class_sizes = np.unique(
            self.labels, return_inverse=True, return_counts=True
        )
        label_change_count = np.count_nonzero(np.diff(self.labels))
        expected_count_if_shuffled = len(self) - (class_sizes**2).sum() / len(self)
        if label_change_count >= max(len(class_sizes), expected_count_if_shuffled / 2):
            return self[:limit]

        # Each class's sort keys are evenly spaced in [0,1), so every prefix is stratified.
        rng = np.random.default_rng(seed)
        permutations = [rng.permutation(class_size) for class_size in class_sizes]
        ranks = np.empty(len(self))
        ranks[class_indices.argsort(kind="stable")] = np.concatenate(permutations)
        offsets = rng.random(len(class_sizes))
        sort_keys = (ranks + offsets[class_indices]) / class_sizes[class_indices]
        return self[rng.permutation(sort_keys.argsort()[:limit])]

    def with_size(self, size: int) -> "Dataset":
        """Return a copy whose images are center crops that are resized to `size` px."""

        def resize_reader(read: Reader) -> Reader:
            return lambda row: load_image(read(row), size)

        resized = replace(
            self,
            read=self.make_reader(size) if self.make_reader else resize_reader(self.read),
            read_pil_image=None,
            count_pixels=lambda row: size * size,
            _hash_cache={},
        )
        make_corruption_reader = self.make_corruption_reader
        if make_corruption_reader is None:
            return resized
        return replace(
            resized, make_corruption_reader=lambda *key: resize_reader(make_corruption_reader(*key))
        )

    def check_batch_size(self, batch_size: int) -> None:
        """Raise GdalabError if a batch of `batch_size` consecutive images exceeds MAX_PIXELS.

        Without `count_pixels`, the median of three images stands for all of them.
        """
        rows = self.rows.tolist()
        if self.count_pixels:
            pixel_counts = [self.count_pixels(row) for row in rows]
        else:
            probed_counts = []
            for row in rows[:: 1 + len(rows) // 3]:
                with suppress(ImageError):  # reported when the image is classified
                    probed_counts.append(self.read(row).shape[2:].numel())
            pixel_counts = [statistics.median_low(probed_counts or [0])] * len(rows)
        for start in range(0, len(rows), batch_size):
            batch_counts = pixel_counts[start : start + batch_size]
            if sum(batch_counts) > MAX_PIXELS:
                raise GdalabError(
                    f"A batch of {len(batch_counts)} images is over the limit of {MAX_PIXELS:,} "
                    "pixels. Lower the batch size (--batch-size)."
                )

    def hash_row(self, row: int) -> str:
        """Return the cached hash of the file of `row`, or of its pixels if it has no file."""
        if row not in self._hash_cache:
            if self.get_path:
                self._hash_cache[row] = _hash_bytes(self.get_path(row).read_bytes())
            else:
                self._hash_cache[row] = hash_pixels(self.read(row))
        return self._hash_cache[row]

    def copy_without_hash_cache(self) -> "Dataset":
        """Return a copy with an empty hash cache, so that modified files are detected."""
        return replace(self, _hash_cache={})

    def compute_fingerprint(self) -> str:
        """Hash the current content of all images and the shape of the first."""
        uncached = self.copy_without_hash_cache()
        row_hashes = [uncached.hash_row(int(row)) for row in self.rows]
        first_image, _ = self[0]
        return _hash_bytes(repr((row_hashes, first_image.shape)).encode())


def hash_pixels(x: Tensor) -> str:
    """Return a 12-digit hexadecimal hash of the CPU tensor `x`."""
    return _hash_bytes(x.contiguous().numpy().data)


def _hash_bytes(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:12]

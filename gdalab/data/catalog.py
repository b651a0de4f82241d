"""`load_dataset`, the catalog of named datasets, and the loading of unlabeled training images."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset
from torchvision.datasets import CIFAR10, CIFAR100
from tqdm.auto import tqdm

from gdalab.data.arrays import load_cifar_c, load_npz_dataset, make_array_dataset, read_npz
from gdalab.data.dataset import Dataset, Normalization
from gdalab.data.directories import (
    find_nested_root,
    list_image_files,
    load_directory_dataset,
    load_imagenet_c,
)
from gdalab.data.images import (
    check_normalization,
    downscale_image,
    load_downscaled_image,
    load_pil_image,
    to_pil,
)
from gdalab.data.limits import check_size
from gdalab.data.samples import load_sample_dataset
from gdalab.data.tables import TABLE_SUFFIXES, load_table_dataset
from gdalab.data.torch_data import convert_torch_data, is_torch_data
from gdalab.utils.download import RemoteFile, download_file, extract_archive
from gdalab.utils.errors import DownloadError, GdalabError, ImageError, make_unknown_name_error
from gdalab.utils.io import get_data_directory

ImageData = (
    Dataset
    | Tensor
    | np.ndarray
    | str
    | os.PathLike[str]
    | TorchDataset
    | DataLoader
    | Sequence[Any]
)

MAX_TOTAL_PIXELS = 300_000_000  # 1.2 GB in memory, or 6,000 images of 224×224
SUPPORTED_SOURCES_HINT = (
    "Pass a directory of class directories, a CSV of files and labels, an .npz, "
    "a torch Dataset or DataLoader, or (images, labels)."
)


@dataclass(frozen=True)
class CatalogEntry:
    """The location and the origin of a named dataset.

    Args:
        directory: The path below the data directory. It starts with the archive's top directory.
        source: The archive to download, or the URL of instructions for a manual download.
        gigabytes: The download size. Above 1, the download requires `download=True`.
    """

    directory: str
    source: RemoteFile | str
    gigabytes: float = 0


def _make_cifar_entry(dataset_class: type[CIFAR10]) -> CatalogEntry:
    archive = RemoteFile(dataset_class.url, f"md5:{dataset_class.tgz_md5}")
    return CatalogEntry(dataset_class.base_folder, archive)


def _make_cifar_c_entry(zenodo_record: int, name: str, md5: str) -> CatalogEntry:
    url = f"https://zenodo.org/record/{zenodo_record}/files/{name}.tar"
    return CatalogEntry(name, RemoteFile(url, f"md5:{md5}"), gigabytes=2.9)


_TORCHVISION_DATASETS = {"cifar10": CIFAR10, "cifar100": CIFAR100}
CATALOG = {
    "cifar10": _make_cifar_entry(CIFAR10),
    "cifar10-train": _make_cifar_entry(CIFAR10),
    "cifar100": _make_cifar_entry(CIFAR100),
    "cifar100-train": _make_cifar_entry(CIFAR100),
    "imagenette": CatalogEntry(
        "imagenette2-320/val",
        RemoteFile(
            "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz",
            "md5:3df6f0d01a2c9592104656642f5e78a3",
        ),
    ),
    "cifar10-c": _make_cifar_c_entry(2535967, "CIFAR-10-C", "56bf5dcef84df0e2308c6dcbcbbd8499"),
    "cifar100-c": _make_cifar_c_entry(3555552, "CIFAR-100-C", "11f0ed0f1191edbf9fa23466ae6021d3"),
    "imagenet-r": CatalogEntry(
        "imagenet-r",
        RemoteFile(
            "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
            "md5:a61312130a589d0ca1a8fca1f2bd3337",
        ),
        gigabytes=2.2,
    ),
    "imagenet-c": CatalogEntry("ImageNet-C", "https://zenodo.org/record/2235448"),
    "imagenet-sketch": CatalogEntry("sketch", "https://github.com/HaohanWang/ImageNet-Sketch"),
    "stylized-imagenet": CatalogEntry(
        "stylized-imagenet", "https://github.com/rgeirhos/Stylized-ImageNet"
    ),
}


def load_dataset(
    source: Any,
    *,
    size: int | None = None,
    download: bool = False,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
) -> Dataset:
    """Open a labeled dataset. Image files are decoded on access.

    Args:
        source: One of the following. Relative paths are also resolved in $GDALAB_DATA, and
            "NAME[start:stop]" selects a slice of a name or a path.

            - A name: "samples", "cifar10", "cifar10-train", "cifar10-c", the same three for
              "cifar100", "imagenette", "imagenet-c", "imagenet-r", "imagenet-sketch" or
              "stylized-imagenet".
            - A directory with the layout `<class>/<image>`, or that of CIFAR-C or ImageNet-C.
            - A .csv, .tsv or .txt file with a column of image paths and a column of labels.
            - An .npz file with the keys `images`, `labels` and, optionally, `classes`.
            - A torch Dataset or DataLoader whose items are (image, label). A sampler may select
              rows, but not repeat or weight them.
            - A tuple (images, labels).
            - A `Dataset`, to change its `size`.
        size: The side in pixels of the resized center crop. With None, arrays keep their size
            and files load at up to 224 px, or at the classifier's input size in `evaluate`.
        download: Allow downloads above 1 GB.
        mean: The mean that the images were normalized with, so that loading can invert it.
            One number or three. It applies to arrays, .npz files and torch datasets.
        std: The corresponding standard deviation.

    Returns:
        A Dataset. `dataset[i]` is (image, label), and `dataset.images()` is a batch.

    Example:
        >>> dataset = gdalab.load_dataset("samples[:2]", size=64)
        >>> dataset.images().shape
        torch.Size([2, 3, 64, 64])
    """
    check_size(size)
    normalization = None
    validated = check_normalization(mean, std)
    if validated:
        normalization = Normalization(validated.get("mean", (0.0,)), validated.get("std", (1.0,)))

    if isinstance(source, str | os.PathLike | Dataset):
        if normalization is None:
            if isinstance(source, Dataset):
                return source if size is None else source.with_size(size)
            return _load_by_name(source, size, download)
        path = None if isinstance(source, Dataset) else find_data_path(os.fspath(source))
        if path is None or path.suffix != ".npz":
            raise GdalabError(
                f"mean and std apply only to arrays, .npz files and torch datasets, got {source}."
            )
        return load_npz_dataset(path, size, normalization)
    if _is_images_and_labels(source):
        images, labels = source
        return make_array_dataset("(x, y)", images, labels, None, size, normalization)
    if is_torch_data(source):
        return convert_torch_data(source, size, normalization)
    raise GdalabError(
        f"Expected a labeled dataset, got {type(source).__name__}. {SUPPORTED_SOURCES_HINT}"
    )


def find_data_path(name: str) -> Path | None:
    """Resolve `name` in the working directory and then in $GDALAB_DATA, or return None."""
    data_directory = get_data_directory()
    for path in (Path(name).expanduser(), data_directory / name, data_directory / f"{name}.npz"):
        if name and path.exists():
            return path
    return None


def _is_images_and_labels(source: object) -> bool:
    """Distinguish (images, labels) from a list of two (image, label) pairs."""
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    if isinstance(source[1], Mapping) or not isinstance(source[1], Iterable):
        return False
    return not isinstance(source[1], tuple) or all(np.isscalar(value) for value in source[1])


def _load_by_name(source: str | os.PathLike[str], size: int | None, download: bool) -> Dataset:
    name = os.fspath(source)
    if isinstance(source, str):
        if name == "samples":
            return load_sample_dataset(size)
        if name.lower() in CATALOG and not Path(name).is_dir():
            return _load_catalog_dataset(name.lower(), size, download)
    path = find_data_path(name)
    if path:
        return _load_path(path, size)
    slice_match = re.fullmatch(r"(?P<name>.+)\[(?P<start>\d*):(?P<stop>\d*)\]", name)
    if slice_match:
        start = int(slice_match["start"]) if slice_match["start"] else None
        stop = int(slice_match["stop"]) if slice_match["stop"] else None
        dataset = load_dataset(slice_match["name"], size=size, download=download)[start:stop]
        if not len(dataset):
            raise GdalabError(f"{name} contains no images.")
        return dataset
    if Path(name).suffix or len(Path(name).parts) > 1:
        raise GdalabError(f"There is no dataset at {name}.")
    raise make_unknown_name_error("dataset or directory", name, ["samples", *CATALOG])


def _load_path(path: Path, size: int | None) -> Dataset:
    if path.suffix.lower() in TABLE_SUFFIXES and path.is_file():
        return load_table_dataset(path, size)
    if path.suffix.lower() == ".npz" and path.is_file():
        return load_npz_dataset(path, size)
    if not path.is_dir():
        raise GdalabError(f"Can't read {path} as a dataset. {SUPPORTED_SOURCES_HINT}")
    benchmark = load_cifar_c(path, size) or load_imagenet_c(path, size)
    if benchmark:
        return benchmark
    nested_root = find_nested_root(path)
    return _load_path(nested_root, size) if nested_root else load_directory_dataset(path, size)


def _load_catalog_dataset(name: str, size: int | None, download: bool) -> Dataset:
    root = get_data_directory()
    base_name, _, split = name.partition("-")
    uses_torchvision = base_name in _TORCHVISION_DATASETS and split != "c"
    local_copy = root / (f"{base_name}_{split or 'test'}.npz" if uses_torchvision else name)
    if local_copy.exists():
        return _load_path(local_copy, size)
    directory = root / CATALOG[name].directory
    if not directory.exists():
        _download_dataset(name, root, allow_large=download)
    if not uses_torchvision:
        return _load_path(directory, size)
    try:  # torchvision verifies each file's MD5 before it unpickles it
        cifar = _TORCHVISION_DATASETS[base_name](root, train=split == "train")
    except RuntimeError as error:
        raise DownloadError(f"{directory} is corrupt. Delete it and retry.") from error
    return make_array_dataset(name, cifar.data, np.array(cifar.targets), cifar.classes, size)


def _download_dataset(name: str, root: Path, allow_large: bool) -> None:
    entry = CATALOG[name]
    directory = root / entry.directory
    if isinstance(entry.source, str):
        raise DownloadError(f"Download {name} from {entry.source} and extract it to {directory}.")
    if entry.gigabytes > 1 and not allow_large and not (root / entry.source.filename).exists():
        raise DownloadError(
            f"{name} is a {entry.gigabytes} GB download. "
            f"Pass --download (download=True), or extract a copy to {directory}."
        )
    extract_archive(download_file(entry.source, root), Path(entry.directory).parts[0])


def read_pil_images(
    data: ImageData,
    size: int,
    min_count: int,
    limit: int,
    seed: int,
    skip: Path | None = None,
    progress: bool = False,
) -> list[Image.Image]:
    """Read a random sample of clean images, without labels, into memory.

    Args:
        data: A directory of images, a batch, a list of paths or images, a torch Dataset or
            DataLoader with or without labels, or anything that `load_dataset` opens.
        size: Larger images are downscaled to this shorter side.
        min_count: The minimum image count. A smaller dataset raises GdalabError.
        limit: The maximum image count. Reading also stops at MAX_TOTAL_PIXELS.
        seed: Seeds the sample and its order.
        skip: A file to exclude, such as a training preview inside the directory `data`.
        progress: Show a progress bar.

    Returns:
        Uncropped RGB images in random order.
    """
    image_count, read_image = _make_pil_reader(data, size, skip)
    if image_count < min_count:
        name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
        raise GdalabError(
            f"Fitting requires at least {min_count} images, and {name} has {image_count}. "
            "A few hundred are recommended."
        )
    indices = np.random.default_rng(seed).permutation(image_count)[:limit].tolist()
    images = []
    error_messages = []
    pixel_count = 0
    for index in tqdm(indices, desc="reading", unit="image", leave=False, disable=not progress):
        try:
            image = read_image(index)
        except ImageError as error:
            error_messages.append(str(error))
            continue
        images.append(image)
        pixel_count += image.width * image.height
        if pixel_count > MAX_TOTAL_PIXELS and len(images) >= min_count:
            break
    if error_messages:
        details = " ".join(sorted(error_messages)[:5])
        raise ImageError(
            f"Remove or replace the unreadable images ({len(error_messages)}). {details}"
        )
    return images


def _make_pil_reader(
    data: ImageData, size: int, excluded_file: Path | None
) -> tuple[int, Callable[[int], Image.Image]]:
    """Return the image count of `data`, and a function that reads the image at an index."""
    path = find_data_path(os.fspath(data)) if isinstance(data, str | os.PathLike) else None
    if path and path.is_dir():
        data = [path / file for file in list_image_files(path)]
    elif getattr(data, "ndim", None) == 1:  # a NumPy array or a pandas column of paths
        data = list(cast(Iterable[Any], data))
    if isinstance(data, list | tuple) and all(isinstance(file, str | os.PathLike) for file in data):
        excluded_path = excluded_file and excluded_file.resolve()
        files = [
            file for file in data if not excluded_path or Path(file).resolve() != excluded_path
        ]
        return len(files), lambda index: load_downscaled_image(files[index], size)
    if path and path.suffix.lower() == ".npz":
        data = read_npz(path, required_keys=["images"])["images"]

    if isinstance(data, Tensor | np.ndarray):
        batch = data
        is_grayscale_batch = batch.ndim == 3 and batch.shape[2] > 4  # [H,W,3] is one image
        if batch.ndim != 4 and not is_grayscale_batch:
            raise GdalabError(f"An array of shape {list(batch.shape)} is not a batch of images.")
        return len(batch), lambda index: downscale_image(load_pil_image(batch[index]), size)

    is_labeled = isinstance(data, str | os.PathLike | Dataset) or _is_images_and_labels(data)
    if is_labeled:
        dataset = load_dataset(data)
    elif is_torch_data(data):
        dataset = convert_torch_data(data, None, None, labeled=False)
        read_pil_image = dataset.read_pil_image
        if read_pil_image:
            return len(dataset), lambda index: downscale_image(read_pil_image(index), size)
    else:
        raise GdalabError(
            "Expected a directory, a list of paths or images, a batch or a dataset, "
            f"got {type(data).__name__}."
        )
    if dataset.make_corruption_reader:
        raise GdalabError(f"{dataset.name} contains corrupted images. Pass clean images.")
    return len(dataset), lambda index: downscale_image(to_pil(dataset[index][0]), size)

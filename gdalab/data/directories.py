"""Datasets of image files: class directories and the ImageNet-C layout."""

import os
import re
import statistics
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from gdalab.data.classes import Labels, find_imagenet_subset, parse_labels
from gdalab.data.corruptions import CORRUPTIONS
from gdalab.data.dataset import Dataset, Reader
from gdalab.data.images import STANDARD_SIZE, ImageFile, load_image, load_pil_image, read_image_size
from gdalab.utils.errors import GdalabError, GdalabWarning, ImageError

IMAGE_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .jp2 .png .gif .bmp .tif .tiff .webp .avif .heic .heif .hif "
    ".ppm .pgm .pbm .tga"
).split()
# Image formats that Pillow can't decode, or of which it decodes only an embedded preview.
UNSUPPORTED_SUFFIXES = ".arw .cr2 .cr3 .dcm .dng .exr .jxl .nef .raf .svg".split()
SYSTEM_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
WNID_PATTERN = re.compile(r"n\d{8}")
MAX_FILES_PER_WARNING = 100
MAX_PROBED_IMAGES = 32  # evenly spaced images from which a property of a dataset is inferred
IMAGENET_CROP = 0.875


def load_directory_dataset(root: Path, size: int | None) -> Dataset:
    """Load the layout `root/<class>/<image>`."""
    all_files = list(list_image_files(root))
    labeled_files = [file for file in all_files if len(file.parts) > 1]
    _check_layout(root, labeled_files)
    unlabeled_files = [str(root / file) for file in all_files if len(file.parts) == 1]
    warn_skipped_files("not in a class directory", unlabeled_files)
    name = root.resolve().name
    labels = parse_labels(name, [file.parts[0] for file in labeled_files])
    return make_file_dataset(name, root, [file.as_posix() for file in labeled_files], labels, size)


def load_imagenet_c(root: Path, size: int | None) -> Dataset | None:
    """Load the layout `root/<corruption>/<severity>/<wnid>/<image>`, or return None."""
    directories = _find_severity_directories(root)
    if not directories:
        return None
    dataset = load_directory_dataset(directories[min(directories)], size)

    def make_corruption_reader(corruption: str, severity: int) -> Reader:
        if (corruption, severity) not in directories:
            raise GdalabError(f"{root} has no files for {corruption} at severity {severity}.")
        return lambda row: load_image(directories[corruption, severity] / dataset.ids[row], size)

    return replace(
        dataset,
        name=root.resolve().name,
        make_corruption_reader=make_corruption_reader,
        read_pil_image=None,
    )


def make_file_dataset(
    name: str, root: Path, relative_paths: Sequence[str], labels: Labels, size: int | None
) -> Dataset:
    """Create a dataset of the files at `relative_paths` below `root`. `size=None` infers it."""
    paths = [root / relative_path for relative_path in relative_paths]
    image_size = size or infer_image_size(paths)
    is_imagenet = labels.kind == "imagenet"
    crop = IMAGENET_CROP if is_imagenet and (size or image_size == STANDARD_SIZE) else 1.0
    return Dataset(
        name=name,
        ids=np.array(relative_paths),
        labels=labels.indices,
        classes=labels.classes,
        rows=np.arange(len(paths)),
        read=lambda row: load_image(paths[row], image_size, crop=crop),
        label_kind=labels.kind,
        get_path=lambda row: paths[row],
        scored_classes=find_imagenet_subset(name, labels.indices) if is_imagenet else None,
        read_pil_image=None if size else lambda row: load_pil_image(paths[row]),
        make_reader=lambda side: make_file_dataset(name, root, relative_paths, labels, side).read,
        count_pixels=(lambda row: size * size) if size else None,
    )


def infer_image_size(images: Sequence[ImageFile | Image.Image]) -> int:
    """Return the median shorter side of a sample of `images`, limited to 224."""
    sides = []
    for index in range(0, len(images), 1 + len(images) // MAX_PROBED_IMAGES):
        with suppress(ImageError):  # reported when the image is loaded
            sides.append(min(STANDARD_SIZE, *read_image_size(images[index])))
    return statistics.median_low(sides or [STANDARD_SIZE])


def find_nested_root(root: Path) -> Path | None:
    """Return the only subdirectory of `root` if it is a dataset, as in an extracted archive."""
    subdirectories = _list_subdirectories(root)
    if len(subdirectories) != 1 or WNID_PATTERN.fullmatch(subdirectories[0].name):
        return None
    candidate = subdirectories[0]
    is_symlink_cycle = root.resolve().is_relative_to(candidate.resolve())
    is_class_directory = any(is_image_name(file.name) for file in candidate.glob("[!.]*"))
    is_dataset = bool(_list_subdirectories(candidate)) or (candidate / "labels.npy").exists()
    return candidate if is_dataset and not (is_symlink_cycle or is_class_directory) else None


def list_image_files(root: Path) -> Iterator[Path]:
    """Yield the sorted relative paths of the images below `root`, except hidden or system files."""
    unsupported_files = []
    for directory, filenames in sorted(_walk_directories(root), key=lambda entry: entry[0].parts):
        for filename in sorted(filter(_is_visible, filenames)):
            path = directory / filename
            if is_image_name(filename):
                yield path.relative_to(root)
            elif path.suffix.lower() in UNSUPPORTED_SUFFIXES:
                unsupported_files.append(str(path))
    warn_skipped_files("unsupported format", unsupported_files)


def is_image_name(name: str) -> bool:
    """Return whether the file name `name` has the extension of a supported image format."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def warn_skipped_files(reason: str, names: Sequence[str]) -> None:
    """Emit one GdalabWarning that gives the reason `reason` and lists `names`, if there are any."""
    if not names:
        return
    lines = [f"Skipped files, {reason} ({len(names)}):", *names[:MAX_FILES_PER_WARNING]]
    if len(names) > MAX_FILES_PER_WARNING:
        lines.append(f"and {len(names) - MAX_FILES_PER_WARNING} more")
    warnings.warn("\n  ".join(lines), GdalabWarning, stacklevel=3)


def _walk_directories(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each visible directory once, with its file names, by the path with the fewest links."""
    real_root = root.resolve()
    visited: set[Path] = set()
    pending = deque([root])
    skipped_links = []
    while pending:
        directory = pending.popleft()
        target = directory.resolve()
        is_ancestor = directory != root and (
            real_root.is_relative_to(target) or directory.parent.resolve().is_relative_to(target)
        )
        if is_ancestor or target in visited:
            skipped_links.append(str(directory))
            continue
        visited.add(target)
        _, names, filenames = next(os.walk(directory, onerror=_raise_directory_error))
        yield directory, filenames
        for name in sorted(filter(_is_visible, names)):
            if (directory / name).is_symlink():
                pending.append(directory / name)
            else:
                pending.appendleft(directory / name)
    warn_skipped_files("links to a parent directory or to one that is already read", skipped_links)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_NAMES


def _list_subdirectories(root: Path) -> list[Path]:
    return [path for path in root.iterdir() if path.is_dir() and _is_visible(path.name)]


def _raise_directory_error(error: OSError) -> None:
    raise GdalabError(f"Can't open the directory {error.filename}: {error.strerror}.")


def _find_severity_directories(root: Path) -> dict[tuple[str, int], Path]:
    """Map (corruption, severity) to its directory. `root` may be one corruption's directory."""
    root_name = root.resolve().name
    if root_name in CORRUPTIONS:
        return {(root_name, int(path.name)): path for path in root.glob("[1-5]/")}
    directories = {}
    for corruption in CORRUPTIONS:
        # The official archives have a group directory, such as noise/, above each corruption.
        paths = [*root.glob(f"*/{corruption}/[1-5]/"), *root.glob(f"{corruption}/[1-5]/")]
        for path in sorted(paths):
            directories[corruption, int(path.name)] = path
    return directories


def _check_layout(root: Path, files: list[Path]) -> None:
    class_names = sorted({file.parts[0] for file in files})
    if not class_names:
        raise GdalabError(
            f"{root} has no class directories with images. Expected DIRECTORY/<class>/<image>. "
            "For labels in a table, pass the CSV file; for unlabeled images, use gdalab adapt."
        )
    if {name.lower() for name in class_names} <= SPLIT_NAMES:
        raise GdalabError(
            f"{root} contains splits, not classes. Pass one, such as {root / class_names[-1]}."
        )
    for file in files:
        wnid_depths = [
            depth for depth, name in enumerate(file.parent.parts) if WNID_PATTERN.fullmatch(name)
        ]
        if wnid_depths and wnid_depths[0] > 0:
            nested_root = root.joinpath(*file.parts[: wnid_depths[0]])
            raise GdalabError(
                f"{root} contains several datasets, not classes. Pass one, such as {nested_root}."
            )

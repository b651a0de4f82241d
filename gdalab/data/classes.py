"""Label parsing, and the class names of ImageNet and CIFAR."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any, Literal, NamedTuple

import numpy as np
from timm.data import ImageNetInfo

from gdalab.utils.errors import GdalabError

# "imagenet": labels are ImageNet class indices.
# "names": only the class names are meaningful, and their order is alphabetical.
# "indices": the data defines the class order, so labels can be a model's output indices.
# "numbers": integers from a file, none of them 0, so they may count from 0 or from 1.
LabelKind = Literal["imagenet", "names", "indices", "numbers"]
MAX_CLASS_COUNT = 100_000
# Between two non-ASCII characters, a joiner or non-joiner changes the glyphs, as in Persian.
_JOINERS = "\u200c\u200d"
_STRAY_JOINERS = re.compile(f"(?<![^\0-\x7f])[{_JOINERS}]+|[{_JOINERS}]+(?![^\0-\x7f])")

CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()
CIFAR100_CLASSES = (
    "apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus "
    "butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach "
    "couch crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster "
    "house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree "
    "motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear "
    "pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket "
    "rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar "
    "sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip "
    "turtle wardrobe whale willow_tree wolf woman worm "
).split()


class Labels(NamedTuple):
    """Parsed labels: `indices` has an index into `classes` for each image."""

    indices: np.ndarray
    classes: list[str]
    kind: LabelKind


def parse_labels(dataset_name: str, values: Any, classes: Sequence[Any] | None = None) -> Labels:
    """Convert raw labels to class indices.

    Args:
        dataset_name: The name for error messages.
        values: A class name or a class index for each image.
        classes: The class names in index order, if the dataset defines them.

    Returns:
        The labels. If every class name is a wnid, such as n01440764, they are ImageNet indices.
    """
    values = np.asarray(values).reshape(-1)
    class_names = None if classes is None else [normalize_name(name) for name in classes]
    if values.dtype.kind in "USO":
        labels = _parse_name_labels(dataset_name, values.tolist(), class_names)
    else:
        labels = _parse_index_labels(dataset_name, values, class_names)

    index_by_wnid = {wnid: index for index, wnid in enumerate(get_imagenet_wnids())}
    if not all(name in index_by_wnid for name in labels.classes):
        return labels
    imagenet_indices = np.array([index_by_wnid[wnid] for wnid in labels.classes])
    return Labels(imagenet_indices[labels.indices], get_imagenet_names(), "imagenet")


def parse_stored_labels(
    dataset_name: str, values: Any, classes: Sequence[Any] | None = None
) -> Labels:
    """Like `parse_labels`, for a table or an .npz file, whose integers may count from 1."""
    labels = parse_labels(dataset_name, values, classes)
    if classes is None and labels.kind == "indices" and labels.indices.min() > 0:
        return labels._replace(kind="numbers")
    return labels


def normalize_name(name: object) -> str:
    """Convert `name` to a stripped NFC string with single spaces and no invisible characters."""
    text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    if not (text.isascii() and text.isprintable()):
        text = _STRAY_JOINERS.sub("", "".join(map(_replace_invisible_character, text)))
    return re.sub(" +", " ", unicodedata.normalize("NFC", text)).strip()


def _replace_invisible_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Zs":  # a space of any width
        return " "
    is_control = category in ("Cc", "Cf") and not (character.isspace() or character in _JOINERS)
    is_variation_selector = "\ufe00" <= character <= "\ufe0f"
    return "" if is_control or is_variation_selector else character


def _parse_name_labels(dataset_name: str, values: list[Any], classes: list[str] | None) -> Labels:
    names = [normalize_name(value) for value in values]
    kind: LabelKind = "names" if classes is None else "indices"
    if classes is None:
        classes = sorted(set(names))
    unknown_names = set(names) - set(classes)
    if unknown_names:
        raise GdalabError(
            f"{dataset_name} has the label {min(unknown_names)!r}, which is not in its classes."
        )
    index_by_name = {name: index for index, name in enumerate(classes)}
    return Labels(np.array([index_by_name[name] for name in names]), classes, kind)


def _parse_index_labels(dataset_name: str, values: np.ndarray, classes: list[str] | None) -> Labels:
    class_count = MAX_CLASS_COUNT if classes is None else len(classes)
    invalid_rows = np.flatnonzero(~np.isin(values, np.arange(class_count)))
    if invalid_rows.size:
        raise GdalabError(
            f"The labels of {dataset_name} must be integers from 0 to {class_count - 1}, "
            f"got {values[invalid_rows[0]]} for image {invalid_rows[0]}."
        )
    indices = values.astype(int)
    if classes is None:
        classes = [str(index) for index in range(indices.max() + 1)]
    return Labels(indices, classes, "indices")


@functools.cache
def get_imagenet_wnids() -> list[str]:
    """Return the WordNet ID of each of the 1,000 ImageNet classes."""
    return list(ImageNetInfo().label_names())


@functools.cache
def get_imagenet_names() -> list[str]:
    """Return the first name of each of the 1,000 ImageNet classes."""
    return [synonyms[0] for synonyms in _get_imagenet_synonyms()]


def get_imagenet_index(name: str) -> int | None:
    """Return the class index of a wnid or a class name, or None if it is unknown or ambiguous."""
    indices = _get_imagenet_indices_by_name().get(name.replace("_", " ").casefold(), set())
    return min(indices) if len(indices) == 1 else None


def read_subset_wnids(name: str) -> list[str]:
    """Return the 200 wnids of the subset `name`: "imagenet-r" or "imagenet-a"."""
    filename = f"{name.replace('-', '_')}_synsets.txt"
    return (files("timm.data") / "_info" / filename).read_text().split()


def find_imagenet_subset(dataset_name: str, labels: Iterable[int]) -> list[int] | None:
    """Return the class indices of ImageNet-R or -A if the name or the labels identify one."""
    label_set = set(labels)
    for subset_name in ("imagenet-r", "imagenet-a"):
        wnids = set(read_subset_wnids(subset_name))
        indices = {index for index, wnid in enumerate(get_imagenet_wnids()) if wnid in wnids}
        has_subset_name = dataset_name.lower().replace("_", "-") == subset_name
        if label_set == indices or (has_subset_name and label_set <= indices):
            return sorted(indices)
    return None


@functools.cache
def _get_imagenet_synonyms() -> list[list[str]]:
    info = ImageNetInfo()
    return [info.index_to_description(index).split(", ") for index in range(1000)]


@functools.cache
def _get_imagenet_indices_by_name() -> dict[str, set[int]]:
    indices_by_name = defaultdict(set)
    for index, wnid in enumerate(get_imagenet_wnids()):
        for name in (wnid, *_get_imagenet_synonyms()[index]):
            indices_by_name[name.casefold()].add(index)
    return indices_by_name

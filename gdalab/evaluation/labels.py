"""Fit a classifier to a data set: match its outputs to the labels, and align the preprocessing."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torchvision.transforms import Compose, Normalize, ToTensor

from gdalab.data.classes import get_imagenet_index, get_imagenet_wnids, normalize_name
from gdalab.data.dataset import Dataset
from gdalab.data.tables import read_text
from gdalab.models.classifier import Classifier
from gdalab.models.factory import is_clip, load_classifier
from gdalab.models.preprocess import Preprocess
from gdalab.utils.errors import GdalabError, GdalabWarning, get_first_line

ClassMap = Mapping[str, Sequence[int]] | str | os.PathLike[str]
IMAGENET_CLASS_COUNT = 1000
# Up to this many numbered classes are taken for another task's, such as CIFAR-100's or Tiny
# ImageNet's, and not for ImageNet's first classes.
MAX_OTHER_TASK_CLASSES = 200


def load_classifier_for_dataset(
    dataset: Dataset, model: Classifier | nn.Module | str, **options: Any
) -> Classifier:
    """Call `load_classifier` with the classes or the transform that a data set implies.

    Args:
        dataset: The images that the classifier will get.
        model: A `Classifier`, a module or a name.
        **options: Passed to `load_classifier`.

    Returns:
        The classifier.
    """
    if is_clip(model):  # its default classes would take seconds to encode, only to be replaced
        has_names = not all(name.isdecimal() for name in dataset.classes)
        if has_names and dataset.label_kind != "imagenet" and len(dataset.classes) > 1:
            options.setdefault("classes", _get_prompt_names(dataset))
    if dataset.transformed and isinstance(model, nn.Module) and not isinstance(model, Classifier):
        # The user's own loop passes these images to the module with no further preprocessing.
        mean, std = dataset.normalization or ((0.0,), (1.0,))
        options["transform"] = Compose([ToTensor(), Normalize(mean, std)])
    return load_classifier(model, **options)


def align_preprocessing(dataset: Dataset, classifier: Classifier) -> tuple[Dataset, Classifier]:
    """Move the classifier's resizing and cropping into the data set, so that they happen once.

    Args:
        dataset: The images.
        classifier: The classifier whose preprocessing applies.

    Returns:
        The data set and the classifier to use together.
    """
    preprocess = classifier.encoder.preprocess
    read_original = dataset.read_pil_image
    if read_original is not None:
        dataset = replace(dataset, read=lambda row: preprocess.frame_image(read_original(row)))
    elif not dataset.transformed:
        return dataset, classifier
    if dataset.normalization and classifier.encoder.is_normalization_assumed:
        mean, std = dataset.normalization
        dataset_preprocess = Preprocess(mean=mean, std=std, channels=preprocess.channels)
        return dataset, classifier.with_preprocess(dataset_preprocess)
    return dataset, classifier.with_preprocess(preprocess.for_fitted_images())


def match_labels(
    classifier: Classifier, dataset: Dataset, class_map: ClassMap | None = None
) -> tuple[Classifier, np.ndarray]:
    """Match a classifier's outputs to a data set's labels, or raise if that is ambiguous.

    Args:
        classifier: The classifier.
        dataset: The labeled images.
        class_map: The output indices of each class, or the path of a JSON file that holds them.

    Returns:
        The classifier to run, whose classes may be replaced or restricted, and the label of each
        of its outputs. An output that the data set lacks can still be predicted, and gets a label
        beyond the data set's.
    """
    if dataset.label_kind == "imagenet":
        if class_map is not None:
            return _match_imagenet_with_class_map(classifier, dataset, class_map)
        return _match_imagenet(classifier, dataset)
    if class_map is not None and classifier.text is not None:
        message = "CLIP reads the class names, so the class map is unused."
        warnings.warn(message, GdalabWarning, stacklevel=3)
    elif class_map is not None:
        classifier = classifier.with_classes(_read_class_map(class_map, _get_label_names(dataset)))

    if classifier.is_unnamed:
        return classifier, _match_unnamed_outputs(classifier, dataset)
    label_names = [_normalize_class_name(name) for name in dataset.classes]
    output_names = [_normalize_class_name(name) for name in classifier.classes]
    are_unique = len(set(label_names)) == len(label_names)
    # Labels beyond the last output can't be output indices, so they may be the classes' names.
    exceed_outputs = _is_index_sequence(label_names) and len(label_names) > len(output_names)
    required_names = set(label_names)
    if dataset.label_kind == "numbers" or exceed_outputs:
        required_names = {label_names[label] for label in np.unique(dataset.labels)}
    if not classifier.is_imagenet and are_unique and required_names <= set(output_names):
        return classifier, _match_names(label_names, output_names)
    if all(name.isdecimal() for name in label_names):
        return classifier, _match_numeric_labels(classifier, dataset)
    if not classifier.is_imagenet:
        missing_names = [
            name for name in dataset.classes if _normalize_class_name(name) not in output_names
        ]
        problem = "can't distinguish two class names"
        if missing_names:
            problem = f"has no class {missing_names[0]!r}"
        raise GdalabError(
            f"{classifier.name} {problem}. "
            f"Pass classes= (--classes) with the classes of {dataset.name}."
        )
    if len(label_names) < 2:
        raise GdalabError(
            f"{dataset.name} has one class. Name the alternatives too, with classes= (--classes)."
        )
    if not are_unique:
        duplicate = next(name for name in label_names if label_names.count(name) > 1)
        raise GdalabError(
            f"{dataset.name} has several classes named {duplicate!r}, apart from case and "
            "underscores. Spell them alike, or give them different names."
        )
    classes = dataset.classes if classifier.text is None else _get_prompt_names(dataset)
    return classifier.with_classes(classes), np.arange(len(label_names))


def _match_imagenet(classifier: Classifier, dataset: Dataset) -> tuple[Classifier, np.ndarray]:
    if not classifier.is_imagenet:
        indices = [get_imagenet_index(name) for name in classifier.classes]
        if set(dataset.labels.tolist()) <= set(indices):  # a model of a subset, like Imagenette
            return classifier, _make_imagenet_labels(indices)
    if len(classifier.classes) != IMAGENET_CLASS_COUNT:
        raise GdalabError(
            f"{dataset.name} has ImageNet's labels, and {classifier.name} has "
            f"{len(classifier.classes)} other classes. Pass classes= (--classes) with the wnid "
            "of each output."
        )
    if dataset.scored_classes is None:
        return classifier, np.arange(IMAGENET_CLASS_COUNT)
    return classifier.with_outputs(dataset.scored_classes), np.array(dataset.scored_classes)


def _match_imagenet_with_class_map(
    classifier: Classifier, dataset: Dataset, class_map: ClassMap
) -> tuple[Classifier, np.ndarray]:
    """The keys of `class_map` are wnids or ImageNet class names."""
    groups = _read_class_map(class_map, required_names=[])
    indices = [get_imagenet_index(name) for name in groups]
    if missing_labels := set(dataset.labels.tolist()) - set(indices):
        wnid = get_imagenet_wnids()[min(missing_labels)]
        raise GdalabError(f"The class map has no entry for {wnid!r}.")
    names = [
        name if index is None else dataset.classes[index]
        for name, index in zip(groups, indices, strict=True)
    ]
    mapped = classifier.with_classes(groups if classifier.text is None else names)
    return mapped.with_head(mapped.head, names), _make_imagenet_labels(indices)


def _make_imagenet_labels(imagenet_indices: Sequence[int | None]) -> np.ndarray:
    """Give the outputs that aren't ImageNet classes (None) labels from 1000 up."""
    labels = [
        IMAGENET_CLASS_COUNT + output_index if imagenet_index is None else imagenet_index
        for output_index, imagenet_index in enumerate(imagenet_indices)
    ]
    return np.array(labels)


def _match_names(label_names: list[str], output_names: list[str]) -> np.ndarray:
    all_names = dict.fromkeys(label_names + output_names)
    label_by_name = {name: label for label, name in enumerate(all_names)}
    return np.array([label_by_name[name] for name in output_names])


def _match_unnamed_outputs(classifier: Classifier, dataset: Dataset) -> np.ndarray:
    if dataset.label_kind == "numbers":
        return _match_one_based_labels(classifier, dataset)
    names = dataset.classes
    output_count = len(classifier.classes)
    are_numeric = all(name.isdecimal() and int(name) < output_count for name in names)
    is_output_prefix = are_numeric and _is_index_sequence(names)
    if dataset.label_kind == "indices" and (len(names) == output_count or is_output_prefix):
        return np.arange(output_count)
    # ImageFolder sorts directories as text, which is numeric order only for names of one length.
    lengths = {len(name) for name in names}
    are_zero_padded = len(lengths) == 1 and len(names[0]) > 1 and names[0].startswith("0")
    if are_numeric and (output_count <= 10 or are_zero_padded):
        if min(map(int, names)) > 0:
            raise _make_label_base_error(classifier, dataset)
        return _match_names([str(int(name)) for name in names], classifier.classes)
    hint = "numbers as text: 0, 1, 10, 11, 2" if are_numeric else "them"
    raise GdalabError(
        f"The {output_count} outputs of {classifier.name} have no names, so their order is "
        f"ambiguous. Pass classes= (--classes) with the classes of {dataset.name} in the order of "
        f"training (ImageFolder sorts {hint})."
    )


def _match_numeric_labels(classifier: Classifier, dataset: Dataset) -> np.ndarray:
    """Take numeric labels as output indices of a classifier whose classes have names."""
    output_count = len(classifier.classes)
    if dataset.label_kind == "numbers" and not classifier.is_imagenet:
        return _match_one_based_labels(classifier, dataset)
    are_indices = dataset.label_kind != "names" and _is_index_sequence(dataset.classes)
    is_other_task = classifier.is_imagenet and len(dataset.classes) <= MAX_OTHER_TASK_CLASSES
    if are_indices and len(dataset.classes) <= output_count and not is_other_task:
        return np.arange(output_count)
    raise GdalabError(
        f"The labels of {dataset.name} are bare numbers, so they can't be matched to "
        f"{classifier.name}. Name the classes, or map the numbers with class_map= (--class-map)."
    )


def _match_one_based_labels(classifier: Classifier, dataset: Dataset) -> np.ndarray:
    """Labels without a 0 are taken to count from 1 only if the largest equals the output count."""
    if len(dataset.classes) - 1 != len(classifier.classes):
        raise _make_label_base_error(classifier, dataset)
    message = f"The labels of {dataset.name} count from 1, so label 1 is matched to output 0."
    warnings.warn(message, GdalabWarning, stacklevel=2)
    return np.arange(1, len(dataset.classes))


def _make_label_base_error(classifier: Classifier, dataset: Dataset) -> GdalabError:
    numbers = [int(name) for name in _get_label_names(dataset)]
    return GdalabError(
        f"The labels of {dataset.name} are {min(numbers)} to {max(numbers)} and {classifier.name} "
        f"has {len(classifier.classes)} outputs, so it is ambiguous whether they count from 0 or "
        "from 1. Pass classes= (--classes) with the label of each output, such as '1', '2', ..."
    )


def _get_label_names(dataset: Dataset) -> list[str]:
    """Return the class names, without the placeholders for integers that no image has."""
    if dataset.label_kind != "numbers":
        return dataset.classes
    return [dataset.classes[label] for label in np.unique(dataset.labels)]


def _read_class_map(class_map: ClassMap, required_names: Sequence[str]) -> dict[str, Sequence[int]]:
    content: object = class_map
    if not isinstance(class_map, Mapping):
        try:
            content = json.loads(read_text(Path(class_map)))
        except ValueError as error:
            raise GdalabError(
                f"The class map {class_map} is not valid JSON: {get_first_line(error)}"
            ) from error
    if not isinstance(content, Mapping):
        raise GdalabError(f'The class map {class_map} must look like {{"cat": [281, 282]}}.')
    groups = {normalize_name(name): indices for name, indices in content.items()}
    for name in required_names:
        if name not in groups:
            raise GdalabError(f"The class map has no entry for {name!r}.")
    return groups


def _is_index_sequence(names: list[str]) -> bool:
    return names == [str(index) for index in range(len(names))]


def _get_prompt_names(dataset: Dataset) -> list[str]:
    return [name.replace("_", " ") for name in dataset.classes]


def _normalize_class_name(name: str) -> str:
    return normalize_name(name).replace("_", " ").casefold()

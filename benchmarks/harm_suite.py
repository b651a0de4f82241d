"""Measure whether `auto` lowers accuracy outside the benchmarks that it was tuned on.

    python -m benchmarks.harm_suite [--tune] [GROUP...]

It prints a table, saves it as gdalab/course/results/harm.csv, and exits with 1 if `auto` loses more
than 1.5 points in any scenario.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torchvision.transforms import v2

import gdalab
from benchmarks.own_networks import (
    HEAD_SIZE,
    make_quality_task,
    make_sketches,
    train_classifier,
    train_head,
)
from benchmarks.shifts import SHIFTS, apply_shifts
from gdalab.auto.filters import apply_gaussian_blur
from gdalab.course.digits import load_shuffled_digits
from gdalab.course.recorded import RESULTS
from gdalab.data.classes import CIFAR10_CLASSES
from gdalab.evaluation.intervals import compute_paired_interval
from gdalab.models.classifier import Classifier

MAX_ACCURACY_LOSS = 1.5  # percentage points
IMAGE_COUNT = 400
BURST_LENGTH = 5
THUMBNAIL_SHIFTS = [name for name in SHIFTS if name != "camera shake"]  # its kernel is 25 px wide
DIGIT_NAMES = "zero one two three four five six seven eight nine".split()
ANIMAL_CLASS_COUNT = 398  # ImageNet lists its animals first


@dataclass
class Scenario:
    name: str
    classifier: Classifier
    x: Tensor
    y: Tensor
    settings: dict[str, Any] = field(default_factory=dict)  # of `auto`
    burst_length: int = 1  # the number of consecutive images that show the same scene


def load_tensors(
    name: str, size: int | None = None, limit: int | None = None
) -> tuple[Tensor, Tensor]:
    dataset = gdalab.load_dataset(name, size=size).sample(limit)
    return dataset.images(), torch.tensor(dataset.labels)


def load_cifar(tune: bool) -> tuple[Tensor, Tensor]:
    return load_tensors("cifar10[4000:5000]" if tune else "cifar10[:4000]")


def make_few_class_scenarios(tune: bool) -> Iterator[Scenario]:
    x, y = load_cifar(tune)
    clip = gdalab.load_classifier("clip-b32", CIFAR10_CLASSES)

    def select_classes(*names: str) -> tuple[Classifier, Tensor, Tensor]:
        class_indices = [CIFAR10_CLASSES.index(name) for name in names]
        indices = torch.isin(y, torch.tensor(class_indices)).nonzero()[:IMAGE_COUNT, 0]
        labels = torch.tensor([class_indices.index(label) for label in y[indices].tolist()])
        return clip.with_classes(names), x[indices], labels

    for names in (
        ("cat", "dog"),
        ("bird", "deer", "frog"),
        ("airplane", "automobile", "horse", "ship", "truck"),
    ):
        model, images, labels = select_classes(*names)
        title = f"CLIP, 32 px, {len(names)} classes"
        yield Scenario(f"{title}, clean", model, images, labels)
        shifted = apply_shifts(images, *THUMBNAIL_SHIFTS)
        yield Scenario(f"{title}, other shifts", model, shifted, labels)

    model, images, labels = select_classes("cat", "dog")
    for shift in ("faint noise", "colour cast", "grey"):
        shifted = apply_shifts(images, shift)
        yield Scenario(f"CLIP, 32 px, 2 classes, {shift}", model, shifted, labels)


def make_imbalanced_scenarios(tune: bool) -> Iterator[Scenario]:
    x, y = load_cifar(tune)
    clip = gdalab.load_classifier("clip-b32", CIFAR10_CLASSES)
    indices = torch.multinomial(0.5**y, min(IMAGE_COUNT, len(x) // 4))
    yield Scenario("CLIP, 32 px, a long tail, clean", clip, x[indices], y[indices])
    for name in ("cat", "ship"):
        mask = y == CIFAR10_CLASSES.index(name)
        title = f"CLIP, 32 px, only {name}s"
        yield Scenario(f"{title}, clean", clip, x[mask], y[mask])
        shifted = apply_shifts(x[mask], *THUMBNAIL_SHIFTS)
        yield Scenario(f"{title}, other shifts", clip, shifted, y[mask])


def make_non_photograph_scenarios(tune: bool) -> Iterator[Scenario]:
    clip = gdalab.load_classifier("clip-b32", DIGIT_NAMES)
    x, y = load_shuffled_digits()
    yield Scenario("CLIP, digits", clip, x[:IMAGE_COUNT], y[:IMAGE_COUNT])

    dataset_name = "pacs_sketch" if tune else "geirhos_edges"
    model = clip.with_classes(gdalab.load_dataset(dataset_name).classes)
    x, y = load_tensors(dataset_name)
    yield Scenario("CLIP, line drawings", model, x, y)

    x, _ = load_tensors("imagenet_tune" if tune else "imagenet_report", limit=IMAGE_COUNT)
    model = clip.with_classes(["sharp scene", "blurred scene"])
    x, y = make_quality_task(x, [partial(apply_gaussian_blur, std=2)], [0.5])
    yield Scenario("CLIP, sharp or blurred", model, x, y)


def make_large_image_scenarios(tune: bool) -> Iterator[Scenario]:
    dataset_name = "imagenet_tune" if tune else "imagenet_report"
    x, y = load_tensors(dataset_name, limit=IMAGE_COUNT)
    resnet = gdalab.load_classifier("resnet50")
    shifted = apply_shifts(x, *SHIFTS)
    yield Scenario("ResNet-50, other shifts", resnet, shifted, y)
    yield Scenario("ConvNeXt-T, other shifts", gdalab.load_classifier("convnext-t"), shifted, y)
    for size in (96, 448):
        images, labels = load_tensors(dataset_name, size, IMAGE_COUNT)
        yield Scenario(f"ResNet-50, clean at {size} px", resnet, images, labels)

    groups = {"animal": range(ANIMAL_CLASS_COUNT), "thing": range(ANIMAL_CLASS_COUNT, 1000)}
    binary_model = resnet.with_classes(groups)
    labels = (y >= ANIMAL_CLASS_COUNT).long()
    yield Scenario("ResNet-50, animal or thing, clean", binary_model, x, labels)
    yield Scenario("ResNet-50, animal or thing, other shifts", binary_model, shifted, labels)

    scene_count = IMAGE_COUNT // BURST_LENGTH
    crop = v2.RandomResizedCrop(224, scale=(0.8, 1))
    scenes = x[:scene_count].repeat_interleave(BURST_LENGTH, dim=0)
    bursts = torch.stack([crop(scene) for scene in scenes])
    labels = y[:scene_count].repeat_interleave(BURST_LENGTH)
    title = f"ResNet-50, bursts of {BURST_LENGTH}"
    yield Scenario(f"{title}, clean", resnet, bursts, labels, burst_length=BURST_LENGTH)
    shifted = apply_shifts(bursts, "low light")
    yield Scenario(f"{title}, low light", resnet, shifted, labels, burst_length=BURST_LENGTH)


def make_own_network_scenarios(tune: bool) -> Iterator[Scenario]:
    cifar_train_x, cifar_train_y = load_tensors("cifar10_train")
    cifar_x, cifar_y = load_cifar(tune)
    cifar_x, cifar_y = cifar_x[:IMAGE_COUNT], cifar_y[:IMAGE_COUNT]
    digit_x, digit_y = load_shuffled_digits()
    tasks = {
        "digits": (digit_x[:1300], digit_y[:1300], digit_x[1300:], digit_y[1300:]),
        "sketches": (make_sketches(cifar_train_x), cifar_train_y, make_sketches(cifar_x), cifar_y),
        "photographs": (cifar_train_x, cifar_train_y, cifar_x, cifar_y),
    }
    for task, (train_x, train_y, x, y) in tasks.items():
        test_sets = {"clean": x, "other shifts": apply_shifts(x, *THUMBNAIL_SHIFTS)}
        if task == "digits":
            test_sets["banded scan"] = apply_shifts(x, "banded scan")
            test_sets["impulse noise"] = gdalab.corrupt(x, "impulse_noise", 5, table="imagenet")
        for evidence, settings in (("BatchNorm", {}), ("`clean=`", {"clean": train_x})):
            model = train_classifier(train_x, train_y, batch_norm=evidence == "BatchNorm")
            for shift, images in test_sets.items():
                yield Scenario(f"Own {task}, {evidence}, {shift}", model, images, y, settings)
        if task == "photographs":
            model = train_classifier(train_x, train_y, batch_norm=False)
            images = test_sets["other shifts"]
            yield Scenario("Own photographs, no evidence, other shifts", model, images, y)


def make_quality_class_scenarios(tune: bool) -> Iterator[Scenario]:
    train_images, _ = load_tensors("cifar10_train", limit=1000)
    test_images, _ = load_cifar(tune)
    # Each task's degradations, and their probabilities.
    tasks: dict[str, tuple[list[Any], list[float]]] = {
        "sharp or blurred": ([SHIFTS["Gaussian blur"]], [0.5]),
        "one in ten noisy": ([SHIFTS["speckle noise"]], [0.1]),
        "under- or overexposed": ([lambda x: 0.3 * x, lambda x: 0.6 + 0.5 * x], [0.2, 0.2]),
        "clear or foggy": ([partial(gdalab.corrupt, name="fog", severity=5)], [0.5]),
        "upright or not": ([lambda x: x.flip(2)], [0.5]),
    }
    for task, (degradations, probabilities) in tasks.items():
        train_x, train_y = make_quality_task(train_images, degradations, probabilities)
        model = train_classifier(train_x, train_y, pooled=2)
        x, y = make_quality_task(test_images[:IMAGE_COUNT], degradations, probabilities)
        yield Scenario(f"Own, {task}, BatchNorm", model, x, y)
        yield Scenario(f"Own, {task}, `clean=`", model, x, y, {"clean": train_x})


def make_frozen_backbone_scenarios(tune: bool) -> Iterator[Scenario]:
    x, y = load_tensors("imagenet_tune" if tune else "imagenet_report", HEAD_SIZE, 2 * IMAGE_COUNT)
    digit_x, digit_y = load_shuffled_digits()
    cifar_x, cifar_y = load_cifar(tune)
    tasks = {
        "animal or thing": (x, (y >= ANIMAL_CLASS_COUNT).long()),
        "digits": (digit_x, digit_y),
        "sketches": (make_sketches(cifar_x), cifar_y),
        "sharp or blurred": make_quality_task(x, [SHIFTS["Gaussian blur"]], [0.5]),
        "one in ten noisy": make_quality_task(x, [SHIFTS["speckle noise"]], [0.1]),
        "dark or not": make_quality_task(x, [SHIFTS["low light"]], [0.5]),
        "clear or foggy": make_quality_task(x, [partial(gdalab.corrupt, name="fog")], [0.5]),
    }
    for task, (images, labels) in tasks.items():
        train, test = slice(0, 2 * IMAGE_COUNT, 2), slice(1, 2 * IMAGE_COUNT, 2)
        model = train_head(images[train], labels[train])
        yield Scenario(f"Frozen backbone, {task}", model, images[test], labels[test])
        if task in ("animal or thing", "digits"):
            shifted = apply_shifts(images[test], *THUMBNAIL_SHIFTS)
            yield Scenario(f"Frozen backbone, {task}, other shifts", model, shifted, labels[test])


# The keys are the values of the "group" column in harm.csv.
GROUPS = {
    "few_classes": make_few_class_scenarios,
    "lopsided": make_imbalanced_scenarios,
    "not_photographs": make_non_photograph_scenarios,
    "large_images": make_large_image_scenarios,
    "own_networks": make_own_network_scenarios,
    "quality_as_class": make_quality_class_scenarios,
    "frozen_backbone": make_frozen_backbone_scenarios,
}


def score_scenario(scenario: Scenario) -> dict[str, Any]:
    """Compare `auto` with `source`, and return one row of harm.csv."""
    source = gdalab.method("source", scenario.classifier)
    auto = gdalab.method("auto", scenario.classifier, **scenario.settings)
    source_predictions, auto_predictions, left_alone = [], [], []
    for x in scenario.x.split(100):
        output = auto(x)
        source_predictions.append(source(x).logits.argmax(1))
        auto_predictions.append(output.logits.argmax(1))
        left_alone.append(output.left_alone)
    source_scores = 100.0 * (torch.cat(source_predictions).cpu() == scenario.y)
    auto_scores = 100.0 * (torch.cat(auto_predictions).cpu() == scenario.y)
    gains = pd.Series((auto_scores - source_scores).numpy())
    scene_indices = pd.Series(np.arange(len(gains)) // scenario.burst_length)
    low, high = compute_paired_interval(gains / 100, scene_indices)
    return {
        "situation": scenario.name,
        "n": len(gains),
        "accuracy": float(source_scores.mean()),
        "left_alone": 100 * float(torch.cat(left_alone).float().mean()),
        "gain": gains.mean(),
        "gain_low": 100 * low,
        "gain_high": 100 * high,
    }


def save_group(group: str, scores: pd.DataFrame) -> None:
    """Replace the rows of `group` in harm.csv."""
    path = RESULTS / "harm.csv"
    saved = pd.read_csv(path)
    table = pd.concat([saved[saved["group"] != group], scores])
    get_group_index = list(GROUPS).index
    table = table.sort_values("group", key=lambda names: names.map(get_group_index), kind="stable")
    table.to_csv(path, index=False, float_format="%.4g")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.harm_suite", description=__doc__.splitlines()[0]
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument(
        "--tune", action="store_true", help="use the tuning sets and another seed; save nothing"
    )
    options = parser.parse_args()
    tables = []
    for group in options.groups or GROUPS:
        torch.manual_seed(int(options.tune))
        rows = [score_scenario(scenario) for scenario in GROUPS[group](options.tune)]
        scores = pd.DataFrame(rows).assign(group=group)
        print(scores.round(1).to_string(index=False, header=not tables), flush=True)
        tables.append(scores)
        if not options.tune:
            save_group(group, scores)
    return 1 if pd.concat(tables)["gain"].min() < -MAX_ACCURACY_LOSS else 0


if __name__ == "__main__":
    sys.exit(main())

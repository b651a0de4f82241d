"""Small networks and tasks that stand in for a user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import gdalab
from gdalab.auto.filters import apply_gaussian_blur
from gdalab.course.digits import train_network
from gdalab.models.classifier import Classifier

HEAD_SIZE = 112


def train_classifier(x: Tensor, y: Tensor, **network_options: Any) -> Classifier:
    """Train a small convolutional network on images `x` and labels `y`."""
    return gdalab.load_classifier(train_network(x, y, **network_options))


def train_head(x: Tensor, y: Tensor, backbone: str = "resnet18.a1_in1k") -> Classifier:
    """Fit a new linear head on a frozen ImageNet backbone, which reads images at HEAD_SIZE."""
    encoder = gdalab.load_classifier(backbone, size=HEAD_SIZE, crop=1).encoder
    regression = LogisticRegression(C=10, max_iter=1000).fit(encoder(x), y)
    weight, bias = torch.tensor(regression.coef_), torch.tensor(regression.intercept_)
    network: Any = timm.create_model(backbone, pretrained=True, num_classes=len(bias))
    network.get_classifier().load_state_dict({"weight": weight, "bias": bias})
    return gdalab.load_classifier(network, size=HEAD_SIZE, crop=1)


def make_sketches(x: Tensor) -> Tensor:
    """Draw each image's edges as dark lines on white."""
    gradients = torch.gradient(apply_gaussian_blur(x.mean(1, keepdim=True), 0.7), dim=(2, 3))
    return (1.2 - 10 * torch.hypot(*gradients)).clamp(0, 1).repeat(1, 3, 1, 1)


def make_quality_task(
    x: Tensor, degradations: Sequence[Callable[[Tensor], Tensor]], probabilities: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Make a task whose classes are degradations.

    Args:
        x: Clean images, [B,3,H,W].
        degradations: One function for each of the classes 1, 2, ... Class 0 is clean.
        probabilities: The probability of each degradation.

    Returns:
        The images and their labels.
    """
    class_probabilities = torch.tensor([1 - sum(probabilities), *probabilities])
    y = torch.multinomial(class_probabilities, len(x), replacement=True)
    x = x.clone()
    for label, degrade in enumerate(degradations, start=1):
        x[y == label] = degrade(x[y == label]).clamp(0, 1)
    return x, y

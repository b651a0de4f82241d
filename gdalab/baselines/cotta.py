"""CoTTA, which trains every weight against a slowly moving average of the weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur

from gdalab.base import Output
from gdalab.baselines.jitter import jitter_batch
from gdalab.baselines.normalization import get_batch_norm_layers
from gdalab.baselines.online import (
    OnlineMethod,
    compute_symmetric_cross_entropy,
    get_all_weights,
    has_few_classes,
)
from gdalab.models.classifier import Classifier
from gdalab.utils.random import as_tensor, make_generator


@dataclass(eq=False, repr=False, kw_only=True)
class CoTTA(OnlineMethod):
    """Train all weights to imitate their own moving average, which makes the predictions.

    That average is the teacher. If the source model is unsure of a batch, the teacher averages its
    logits over augmented views. After each step, a few random weights return to their source value.

    Wang et al., "Continual Test-Time Domain Adaptation", CVPR 2022.

    Args:
        classifier: Any differentiable classifier.
        seed: Seeds the augmentations and the choice of restored weights.
        optimizer: "adam", "adamw" or "sgd". "auto" is Adam for up to 100 classes, else SGD.
        rate: The learning rate. None is 0.01 for SGD, else 1e-3, and a hundredth of that for a
            classifier without BatchNorm.
        min_batch_size: Smaller batches lower the rate and mix in BatchNorm's source statistics.
        check_statistics: Keep the source statistics for a batch if its own make the predictions
            less informative. None is True unless the classes are ImageNet's.
        momentum: The share of the teacher's weights that each step keeps.
        restore_probability: The probability that a weight is restored after a step. None is 0.01
            for up to 100 classes, else 0.001.
        min_confidence: Augment if the source model's mean confidence is below this. None is 0.92
            for up to 10 classes, 0.72 for up to 100, else 0.1.
        views: The number of augmented views.
    """

    momentum: float = 0.999
    restore_probability: float | None = None
    min_confidence: float | None = None
    views: int = 32

    nesterov = True

    def trainable(self, classifier: Classifier) -> list[Tensor]:
        return get_all_weights(classifier)

    def get_default_rate(self) -> float:
        rate = 0.01 if self.optimizer == "sgd" else 1e-3
        return rate if get_batch_norm_layers(self.classifier) else rate / 100

    def prepare(self) -> None:
        super().prepare()
        few_classes = has_few_classes(self.classifier)
        if self.restore_probability is None:
            self.restore_probability = 0.01 if few_classes else 0.001
        if self.min_confidence is None and len(self.classifier.classes) <= 10:
            self.min_confidence = 0.92
        elif self.min_confidence is None:
            self.min_confidence = 0.72 if few_classes else 0.1

    def reset(self) -> None:
        super().reset()
        self.teacher_weights = copy.deepcopy(self.initial_weights)

    def adapt(self, x: Tensor) -> Output:
        rng = make_generator(x[..., ::4, ::4], self.seed, "cotta")
        targets = self._compute_teacher_logits(x, rng)
        with torch.enable_grad():
            logits = self.classifier.compute_logits(x)
            if has_few_classes(self.classifier):
                loss = F.cross_entropy(logits, targets.softmax(1))
            else:
                loss = compute_symmetric_cross_entropy(logits, targets).mean()
            self.step(self.gradient(loss))
        for teacher_weight, weight in zip(self.teacher_weights, self.weights, strict=True):
            teacher_weight.lerp_(weight, 1 - self.momentum)
        self._restore_random_weights(rng)
        return Output(targets, x)

    def to_module(self) -> nn.Module:
        """Return the teacher, without the augmentation."""
        with self._use_weights(self.teacher_weights):
            return super().to_module()

    def state(self) -> dict[str, Any]:
        return super().state() | {"teacher": copy.deepcopy(self.teacher_weights)}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.teacher_weights = copy.deepcopy(state["teacher"])

    def _compute_teacher_logits(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        with self._use_weights(self.initial_weights):
            confidence = self.classifier.compute_logits(x).softmax(1).amax(1).mean()
        self.record_next_statistics()
        with self._use_weights(self.teacher_weights):
            logits = self.classifier.compute_logits(x)
            if confidence >= (self.min_confidence or 0):
                return logits
            views = (augment_batch(x, rng) for _ in range(self.views))
            return torch.stack([self.classifier.compute_logits(view) for view in views]).mean(0)

    def _restore_random_weights(self, rng: np.random.Generator) -> None:
        """Draw only the indices to restore, rather than one random number for every weight."""
        for weight, initial_weight in zip(self.weights, self.initial_weights, strict=True):
            weight, initial_weight = torch.atleast_1d(weight, initial_weight)
            count = rng.binomial(weight.numel(), self.restore_probability or 0)
            flat_indices = rng.choice(weight.numel(), count, replace=False, shuffle=False)
            coordinates = np.unravel_index(flat_indices, weight.shape)
            indices = tuple(as_tensor(coordinates, weight, torch.long))
            weight[indices] = initial_weight[indices]

    @contextmanager
    def _use_weights(self, values: list[Tensor]) -> Iterator[None]:
        """Run the classifier with `values` in place of `weights`, without copying either."""
        student_values = [weight.data for weight in self.weights]
        try:
            for weight, value in zip(self.weights, values, strict=True):
                weight.data = value
            yield
        finally:
            for weight, value in zip(self.weights, student_values, strict=True):
                weight.data = value


def augment_batch(x: Tensor, rng: np.random.Generator) -> Tensor:
    """Jitter a batch, and add slight blur and noise."""
    x = gaussian_blur(jitter_batch(x, rng, "border"), [3, 3], [rng.uniform(0.001, 0.5)])
    noise = as_tensor(rng.standard_normal(x.shape[1:], dtype=np.float32), x)
    return (x + 0.005 * noise).clamp(0, 1)

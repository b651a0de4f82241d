"""ROID, which trains the normalization layers and keeps them close to their source values."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gdalab.base import Output
from gdalab.baselines.jitter import jitter_batch
from gdalab.baselines.online import OnlineMethod, compute_symmetric_cross_entropy
from gdalab.models.classifier import entropy
from gdalab.utils.random import make_generator

TEMPERATURE = 1 / 3


@dataclass(eq=False, repr=False, kw_only=True)
class ROID(OnlineMethod):
    """Train the normalization layers on confident, diverse images, and keep pulling them back.

    After each step the weights move toward the source weights, which prevents collapse on long
    streams. The prediction is corrected by the batch's estimated class distribution.

    Marsden et al., "Universal Test-time Adaptation through Weight Ensembling, Diversity
    Weighting, and Prior Correction", WACV 2024.

    Args:
        classifier: A classifier with normalization layers.
        seed: Seeds the augmentation.
        optimizer: "adam", "adamw" or "sgd". "auto" is Adam for up to 100 classes, else SGD.
        rate: The learning rate. None is 2.5e-4 for SGD, else 1e-3.
        min_batch_size: Smaller batches lower the rate and mix in BatchNorm's source statistics.
        check_statistics: Keep the source statistics for a batch if its own make the predictions
            less informative. None is True unless the classes are ImageNet's.
        momentum: The share of the trained weights in their average with the source weights.
        consistency: Also train an augmented view to agree with the image.
        prior_correction: Favor the classes that are frequent in the batch.
    """

    momentum: float = 0.99
    consistency: bool = True
    prior_correction: bool = True

    nesterov = True

    def reset(self) -> None:
        super().reset()
        class_count = len(self.classifier.classes)
        device = self.classifier.runtime.device
        self.running_average = torch.full((class_count,), 1 / class_count, device=device)

    def adapt(self, x: Tensor) -> Output:
        with torch.enable_grad():
            logits = self.classifier.compute_logits(x)
        keep, sample_weights = self._weigh_images(logits)
        self.update_running_average(logits.softmax(1).mean(0))
        with torch.enable_grad():
            losses = compute_soft_likelihood_ratio(logits[keep])
            if self.consistency:
                rng = make_generator(x[..., ::4, ::4], self.seed, "roid")
                view_logits = self.classifier.compute_logits(
                    jitter_batch(x[keep], rng, "reflection")
                )
                losses = losses + compute_symmetric_cross_entropy(view_logits, logits[keep])
            self.step(self.gradient((sample_weights[keep] * losses).sum() / len(x)))
        self.decay_weights(1 - self.momentum)
        return Output(correct_prior(logits) if self.prior_correction else logits, x)

    def _weigh_images(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return a mask [B] of the images that differ from recent ones, and loss weights [B]."""
        assert self.running_average is not None
        similarity = F.cosine_similarity(logits.softmax(1), self.running_average[None])
        diversity = _scale_to_unit_range(-similarity)
        certainty = _scale_to_unit_range(-entropy(logits))
        return diversity >= diversity.mean(), (diversity * certainty / TEMPERATURE).exp()


def compute_soft_likelihood_ratio(logits: Tensor) -> Tensor:
    """Return −Σ p·log(p / (1 − p)) [B]. Unlike entropy's, its gradient lasts until p = 0.99."""
    p = logits.softmax(1).clamp_max(0.99)
    return -(p * (p / (1 - p) + 1e-5).log()).sum(1)


def correct_prior(logits: Tensor) -> Tensor:
    """Scale each class's centered logits by its smoothed frequency in the batch, times K."""
    batch_size, class_count = logits.shape
    prior = logits.softmax(1).mean(0)
    smoothing = max(1 / batch_size, 1 / class_count) / prior.max()
    prior = (prior + smoothing) / (1 + smoothing * class_count)
    return (logits - logits.mean(1, keepdim=True)) * prior * class_count


def _scale_to_unit_range(values: Tensor) -> Tensor:
    """Map the minimum to 0 and the maximum to 1. Equal values all become 0."""
    return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-12)

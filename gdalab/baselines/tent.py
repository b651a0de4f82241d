"""Tent and its relatives, which adapt a network's normalization layers.

BN replaces only their statistics. Tent also trains their affine parameters to minimize entropy.
ETA, SAR and DeYO differ from Tent mainly in which images they train on. K is the number of classes.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gdalab.base import Output, Scope
from gdalab.baselines.normalization import (
    BatchStatisticsMethod,
    copy_with_affine_parameters,
    get_affine_parameters,
    get_batch_norm_layers,
    get_norm_layers,
)
from gdalab.baselines.online import OnlineMethod, has_few_classes
from gdalab.models.classifier import Classifier, entropy
from gdalab.panda import make_collages
from gdalab.utils.errors import GdalabError
from gdalab.utils.random import make_generator


class BN(BatchStatisticsMethod):
    """Normalize activations with the test batch's statistics instead of the training data's.

    Schneider et al., "Improving Robustness against Common Corruptions by Covariate Shift
    Adaptation", NeurIPS 2020.

    Args:
        classifier: A classifier with BatchNorm layers.
        seed: Unused; the method is deterministic.
        min_batch_size: The statistics of a batch of n images below this have the weight
            n / `min_batch_size`, and the source statistics have the rest. 1 disables the mixing.
        check_statistics: Keep the source statistics for a batch if its own make the predictions
            less informative. None is True unless the classes are ImageNet's.
    """

    def prepare(self) -> None:
        if not get_batch_norm_layers(self.classifier):
            raise GdalabError(
                f"BN requires BatchNorm layers, and classifier {self.classifier.name!r} has none. "
                "Use resnet50, or tent, which also adapts LayerNorm."
            )
        self.classifier = copy_with_affine_parameters(self.classifier)
        self.use_batch_statistics()

    def adapt(self, x: Tensor) -> Output:
        return Output(self.classifier.compute_logits(x), x)


@dataclass(eq=False, repr=False, kw_only=True)
class Tent(OnlineMethod):
    """Train the normalization layers, one step per batch, to make the predictions more confident.

    Wang et al., "Tent: Fully Test-Time Adaptation by Entropy Minimization", ICLR 2021.

    Args:
        classifier: A classifier with normalization layers.
        seed: Unused; the method is deterministic.
        optimizer: "adam", "adamw" or "sgd". "auto" is Adam for up to 100 classes, else SGD.
        rate: The learning rate. None is 2.5e-4 for SGD, else 1e-3.
        min_batch_size: Smaller batches lower the rate and mix in BatchNorm's source statistics.
        check_statistics: Keep the source statistics for a batch if its own make the predictions
            less informative. None is True unless the classes are ImageNet's.
        episodic: Reset the weights before every batch.
        predict_after: Predict after the step, as Panda's code does. Tent's code predicts before.

    Example:
        >>> tent = gdalab.method("tent", classifier, rate=1e-4)
        >>> logits = [tent(x).logits for x in batches]
    """

    episodic: bool = False
    predict_after: bool = True

    def adapt(self, x: Tensor) -> Output:
        if self.episodic:
            self.reset()
        with torch.enable_grad():
            logits = self.classifier.compute_logits(x)
            loss = entropy(logits).mean()
            self.step(self.gradient(loss))
        if self.predict_after:
            self.record_next_statistics()
            logits = self.classifier.compute_logits(x)
        return Output(logits, x)

    def get_scope(self) -> Scope:
        return "batch" if self.episodic else "stream"


@dataclass(eq=False, repr=False, kw_only=True)
class ETA(OnlineMethod):
    """Train the normalization layers to be more confident, on confident and diverse images only.

    Niu et al., "Efficient Test-Time Model Adaptation without Forgetting", ICML 2022.

    Args:
        classifier: A classifier with normalization layers.
        seed: Unused; the method is deterministic.
        optimizer: "adam", "adamw" or "sgd". "auto" is Adam for up to 100 classes, else SGD.
        rate: The learning rate. None is 2.5e-4 for SGD, else 1e-3.
        min_batch_size: Smaller batches lower the rate and mix in BatchNorm's source statistics.
        check_statistics: Keep the source statistics for a batch if its own make the predictions
            less informative. None is True unless the classes are ImageNet's.
        margin: An image is confident if its entropy is below E₀ = margin · ln K, for K classes.
        max_cosine: ε. An image is redundant if its probabilities have at least this cosine
            similarity to their running average. None is max(0.4, 1.25/√K) for up to 10 classes,
            1/√K for up to 100, else 0.05.
    """

    margin: float = 0.4
    max_cosine: float | None = None

    def prepare(self) -> None:
        super().prepare()
        if self.max_cosine is not None:
            return
        # One-hot predictions over K balanced classes have cosine similarity 1/√K to their mean.
        class_count = len(self.classifier.classes)
        if class_count <= 10:
            self.max_cosine = max(0.4, 1.25 / math.sqrt(class_count))
        elif has_few_classes(self.classifier):
            self.max_cosine = 1 / math.sqrt(class_count)
        else:
            self.max_cosine = 0.05

    @torch.enable_grad()
    def adapt(self, x: Tensor) -> Output:
        logits = self.classifier.compute_logits(x)
        entropies = entropy(logits)
        probabilities = logits.detach().softmax(1)
        max_entropy = self.margin * math.log(logits.shape[1])
        keep = entropies < max_entropy
        if self.running_average is not None and self.max_cosine is not None:
            keep &= F.cosine_similarity(probabilities, self.running_average[None]) < self.max_cosine
        if keep.any():
            sample_weights = (max_entropy - entropies.detach()).exp()
            loss = (sample_weights * entropies)[keep].mean()
            self.step(self.gradient(loss))
            self.update_running_average(probabilities[keep].mean(0))
        return Output(logits, x)


@dataclass(eq=False, repr=False, kw_only=True)
class SAR(OnlineMethod):
    """Train the lower normalization layers to be confident even when their weights are perturbed.

    This is sharpness-aware entropy minimization on the confident images. It perturbs the weights
    in the direction that raises the entropy most, and applies the gradient from that point to the
    unperturbed weights.

    Niu et al., "Towards Stable Test-Time Adaptation in Dynamic Wild World", ICLR 2023.

    Args:
        classifier: A classifier with normalization layers.
        seed: Unused; the method is deterministic.
        optimizer: "adam", "adamw" or "sgd". "auto" is Adam for up to 100 classes, else SGD.
        rate: The learning rate. None is 2.5e-4 for SGD, else 1e-3.
        min_batch_size: Smaller batches lower the rate and mix in BatchNorm's source statistics.
        check_statistics: Keep the source statistics for a batch if its own make the predictions
            less informative. None is True unless the classes are ImageNet's.
        margin: An image is confident if its entropy is below margin · ln K, for K classes.
        rho: The L2 norm of the perturbation.
        reset_below: Reset the weights when the running average of the entropy, in nats, falls
            below this, which indicates collapse. None is 0.2, or half of the first entropy since
            the last reset if that is lower, as with few classes.
    """

    margin: float = 0.4
    rho: float = 0.05
    reset_below: float | None = None

    def reset(self) -> None:
        super().reset()
        self.reset_threshold: float | None = self.reset_below

    def trainable(self, classifier: Classifier) -> list[Tensor]:
        return get_lower_affine_parameters(classifier)

    @torch.enable_grad()
    def adapt(self, x: Tensor) -> Output:
        logits = self.classifier.compute_logits(x)
        entropies = entropy(logits)
        max_entropy = self.margin * math.log(logits.shape[1])
        keep = entropies < max_entropy
        if not keep.any():
            return Output(logits, x)

        original_weights = [weight.detach().clone() for weight in self.weights]
        try:
            self._perturb_weights(self.gradient(entropies[keep].mean()))
            entropies = entropy(self._compute_kept_logits(x, keep))
            entropies = entropies[entropies < max_entropy]
            if len(entropies) == 0:
                return Output(logits, x)
            loss = entropies.mean()
            gradients = self.gradient(loss)
        finally:
            self.set_weights(original_weights)

        self.step(gradients)
        if self.reset_threshold is None:
            self.reset_threshold = min(0.2, loss.item() / 2)
        if self.update_running_average(loss) < self.reset_threshold:
            self.reset()
        return Output(logits, x)

    def state(self) -> dict[str, Any]:
        return super().state() | {"reset_threshold": self.reset_threshold}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.reset_threshold = state.get("reset_threshold", self.reset_below)

    @torch.no_grad()
    def _perturb_weights(self, gradients: tuple[Tensor, ...]) -> None:
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm() + 1e-12
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.add_(self.rho * gradient / norm)

    def _compute_kept_logits(self, x: Tensor, keep: Tensor) -> Tensor:
        if self.classifier.encoder.chunk_size is None:  # batch statistics depend on the whole batch
            return self.classifier.compute_logits(x)[keep]
        return self.classifier.compute_logits(x[keep])


@dataclass(eq=False, repr=False, kw_only=True)
class DeYO(OnlineMethod):
    """Train the lower normalization layers on confident images whose prediction depends on shape.

    Shuffling an image's patches destroys the object's shape. The method trains on the images for
    which that lowers the probability of the predicted class.

    Lee et al., "Entropy is not Enough for Test-Time Adaptation: From the Perspective of
    Disentangled Factors", ICLR 2024.

    Args:
        classifier: A classifier with normalization layers.
        seed: Seeds the patch shuffle.
        optimizer: "adam", "adamw" or "sgd". "auto" is Adam for up to 100 classes, else SGD.
        rate: The learning rate. None is 2.5e-4 for SGD, else 1e-3.
        min_batch_size: Smaller batches lower the rate and mix in BatchNorm's source statistics.
        check_statistics: Keep the source statistics for a batch if its own make the predictions
            less informative. None is True unless the classes are ImageNet's.
        margin: An image is confident if its entropy is below margin · ln K, for K classes.
        min_drop: The shuffle must lower the predicted class's probability by more than this.
            None is 0.3 for a classifier with BatchNorm, else 0.2.
    """

    margin: float = 0.5
    min_drop: float | None = None

    def trainable(self, classifier: Classifier) -> list[Tensor]:
        return get_lower_affine_parameters(classifier)

    def adapt(self, x: Tensor) -> Output:
        with torch.enable_grad():
            logits = self.classifier.compute_logits(x)
        log_class_count = math.log(logits.shape[1])
        confident = entropy(logits) < self.margin * log_class_count
        if not confident.any():
            return Output(logits, x)

        confidence, predicted = logits[confident].softmax(1).max(1)
        shuffled = torch.cat([self._shuffle_patches(image) for image in x[confident]])
        shuffled_probabilities = self.classifier.compute_logits(shuffled).softmax(1)
        drop = confidence - shuffled_probabilities.gather(1, predicted[:, None])[:, 0]
        keep = drop > self._get_min_drop()
        if keep.any():
            with torch.enable_grad():
                entropies = entropy(logits[confident])
                sample_weights = (0.4 * log_class_count - entropies.detach()).exp() + drop.exp()
                loss = (sample_weights * entropies)[keep].mean()
                self.step(self.gradient(loss))
        return Output(logits, x)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"revision": 3}

    def _get_min_drop(self) -> float:
        if self.min_drop is not None:
            return self.min_drop
        return 0.3 if get_batch_norm_layers(self.classifier) else 0.2

    def _shuffle_patches(self, image: Tensor) -> Tensor:
        """Permute the 4×4 grid of an image [3,H,W], and return [1,3,H,W]."""
        rng = make_generator(image, self.seed, "deyo")
        patch_size = math.ceil(min(image.shape[1:]) / 4)
        return make_collages(image[None], 1, patch_size, "pooled", rng)


def get_lower_affine_parameters(classifier: Classifier) -> list[Tensor]:
    """Return the normalization layers' affine parameters, except those of the top layers.

    The top layers are a ResNet's last stage, or else the last quarter (ViT-B's blocks 9 to 11).
    """
    layers = get_norm_layers(classifier.encoder)
    top_names = [name for name in layers if "layer4." in name]
    if not top_names:
        top_names = list(layers)[max(1, len(layers) * 3 // 4) :]
    lower_layers = {name: layer for name, layer in layers.items() if name not in top_names}
    return get_affine_parameters(lower_layers)

"""MEMO, TPT, TPS and Zero, which classify each image alone from many augmented views of it.

The first three minimize the marginal entropy: the entropy of the views' mean probabilities.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gdalab.augmentations import augmix
from gdalab.base import Method, Output, track_progress
from gdalab.baselines.normalization import BatchNorm, get_batch_norm_layers
from gdalab.baselines.online import get_all_weights, has_few_classes
from gdalab.models.classifier import entropy, log_mean_probability
from gdalab.models.clip import PROMPT_PREFIX, ZeroShotHead
from gdalab.models.preprocess import resize_image
from gdalab.utils.errors import GdalabError
from gdalab.utils.random import image_generators


def make_augmix_views(image: Tensor, view_count: int, seed: int) -> Tensor:
    """Augment one image [3,H,W]. A view's crop covers at least 8% of its area."""
    batch = image[None]
    generators = image_generators(batch, seed, "views")
    return augmix(batch, view_count, generators, min_area=0.08)[0]


@dataclass(eq=False, repr=False, kw_only=True)
class MEMO(Method):
    """For each image, briefly train all weights so that its augmented views agree on one class.

    It takes one SGD step on the marginal entropy, predicts, and restores the weights.

    Zhang et al., "MEMO: Test Time Robustness via Adaptation and Augmentation", NeurIPS 2022.

    Args:
        classifier: Any differentiable classifier.
        seed: Seeds the augmentations.
        views: The number of AugMix views. None is 32 for up to 100 classes, else 64.
        rate: The learning rate.
        stored_weight: The weight of BatchNorm's running statistics in their average with the
            current input's statistics, which have weight 1.
    """

    views: int | None = None
    rate: float = 2.5e-4
    stored_weight: float = 16.0

    scope = "image"
    can_adapt_images = False

    def prepare(self) -> None:
        if self.views is None:
            self.views = 32 if has_few_classes(self.classifier) else 64
        self.initial_weights = get_all_weights(self.classifier)
        self.classifier = self.classifier.private_copy(get_all_weights)
        self.weights = get_all_weights(self.classifier)
        for layer in get_batch_norm_layers(self.classifier):
            if not isinstance(layer, BatchNorm):  # a frozen layer stays frozen
                continue
            if layer.running_mean is None or layer.running_var is None:
                continue
            hook = functools.partial(
                _mix_statistics, layer.running_mean, layer.running_var, self.stored_weight
            )
            layer.register_forward_pre_hook(hook)
            self.classifier.encoder.chunk_size = None

    def adapt(self, x: Tensor) -> Output:
        logits = [self._adapt_image(image) for image in track_progress(x, x, "augmenting")]
        return Output(torch.cat(logits), x)

    def _adapt_image(self, image: Tensor) -> Tensor:
        views = make_augmix_views(image, self.views or 1, self.seed)
        with torch.enable_grad():
            loss = entropy(log_mean_probability(self.classifier.compute_logits(views), dim=0))
            gradients = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        try:
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.sub_(gradient, alpha=self.rate)
            return self.classifier.compute_logits(image[None])
        finally:
            for weight, initial_weight in zip(self.weights, self.initial_weights, strict=True):
                weight.copy_(initial_weight)


def _mix_statistics(
    stored_mean: Tensor,
    stored_variance: Tensor,
    stored_weight: float,
    layer: nn.Module,
    inputs: tuple[Tensor],
) -> None:
    x = inputs[0].detach().float()
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    layer.running_mean = (stored_weight * stored_mean + mean) / (stored_weight + 1)
    layer.running_var = (stored_weight * stored_variance + variance) / (stored_weight + 1)


@dataclass(eq=False, repr=False, kw_only=True)
class ViewMethod(Method):
    """The base class of methods that encode an image's views once, and use the confident ones.

    Args:
        classifier: The classifier to adapt.
        seed: Seeds the augmentations.
        views: The number of views, including the original image.
        share: The fraction of the views, those of lowest entropy, that count as confident.
    """

    views: int = 64
    share: float = 0.1

    scope = "image"
    can_adapt_images = False

    @property
    def confident_count(self) -> int:
        return max(1, int(self.views * self.share))

    def classify_views(self, features: Tensor) -> Tensor:
        """Return one image's logits [K] from its views' features. Row 0 is the original image."""
        raise NotImplementedError

    def adapt(self, x: Tensor) -> Output:
        logits = []
        for image in track_progress(x, x, "augmenting"):
            views = image[None]
            if self.views > 1:
                augmented = make_augmix_views(image, self.views - 1, self.seed)
                views = torch.cat([resize_image(views, *augmented.shape[2:]), augmented])
            logits.append(self.classify_views(self.classifier.encoder(views)))
        return Output(torch.stack(logits), x)

    def tune_text(
        self,
        features: Tensor,
        initial_value: Tensor,
        embed_classes: Callable[[Tensor], Tensor],
        rate: float,
    ) -> Tensor:
        """Take one AdamW step on the confident views' marginal entropy, and then predict.

        Args:
            features: The views' features [views,D]. Row 0 is the original image.
            initial_value: The value of the tuned parameter before the step.
            embed_classes: Maps the parameter to class embeddings [K,D].
            rate: The learning rate.

        Returns:
            The original image's logits [K].
        """
        parameter = initial_value.clone().requires_grad_()
        with torch.enable_grad():
            logits = self.classifier.head(features, embed_classes(parameter))
            confident = entropy(logits).argsort()[: self.confident_count]
            loss = entropy(log_mean_probability(logits[confident], dim=0))
            parameter.grad = torch.autograd.grad(loss, parameter)[0]
        torch.optim.AdamW([parameter], lr=rate).step()
        return self.classifier.head(features[:1], embed_classes(parameter))[0]


@dataclass(eq=False, repr=False, kw_only=True)
class TPT(ViewMethod):
    """For each image, tune CLIP's text prompt so that its augmented views agree on one class.

    It tunes the token embeddings of the prefix "a photo of a".

    Shu et al., "Test-Time Prompt Tuning for Zero-Shot Generalization in Vision-Language Models",
    NeurIPS 2022.

    Args:
        classifier: A CLIP classifier with a causal text encoder, such as "clip-b32".
        seed: Seeds the augmentations.
        views: The number of views, including the original image.
        share: The fraction of the views, those of lowest entropy, that enter the loss.
        rate: The learning rate of the one AdamW step.
    """

    rate: float = 5e-3

    def prepare(self) -> None:
        self.text = self.get_text_tower()
        if not self.text.is_causal:
            raise GdalabError(
                f"TPT requires a causal text tower, and classifier {self.classifier.name!r} has "
                "another kind. Use clip-b32, or tps, which supports any CLIP model."
            )
        self.tokens = self.text.tokenize_classes(self.classifier.classes)
        prefix_length = len(PROMPT_PREFIX.split())
        prefix_tokens = self.tokens[0, 1 : 1 + prefix_length]  # token 0 marks the start of the text
        self.context = self.text.model.token_embedding(prefix_tokens)

    def embed_classes(self, context: Tensor) -> Tensor:
        return self.text(self.tokens, context)

    def classify_views(self, features: Tensor) -> Tensor:
        return self.tune_text(features, self.context, self.embed_classes, self.rate)


@dataclass(eq=False, repr=False, kw_only=True)
class TPS(ViewMethod):
    """For each image, shift CLIP's class embeddings so that its augmented views agree on a class.

    Sui et al., "Just Shift It: Test-Time Prototype Shifting for Zero-Shot Generalization with
    Vision-Language Models", WACV 2025.

    Args:
        classifier: A CLIP classifier.
        seed: Seeds the augmentations.
        views: The number of views, including the original image.
        share: The fraction of the views, those of lowest entropy, that enter the loss.
        rate: The learning rate of the one AdamW step.
    """

    rate: float = 5e-3

    def prepare(self) -> None:
        self.embeddings = ZeroShotHead(self.get_text_tower(), self.classifier.classes).embeddings

    def embed_classes(self, shift: Tensor) -> Tensor:
        return F.normalize(self.embeddings + shift, dim=1)

    def classify_views(self, features: Tensor) -> Tensor:
        initial_shift = torch.zeros_like(self.embeddings)
        return self.tune_text(features, initial_shift, self.embed_classes, self.rate)


@dataclass(eq=False, repr=False, kw_only=True)
class Zero(ViewMethod):
    """Classify many augmented views of each image, and let the most confident ones vote.

    No weight is trained. The logits are the logarithms of the vote fractions.

    Farina et al., "Frustratingly Easy Test-Time Adaptation of Vision-Language Models",
    NeurIPS 2024.

    Args:
        classifier: Any classifier.
        seed: Seeds the augmentations.
        views: The number of views, including the original image.
        share: The fraction of the views, those of lowest entropy, that vote.
    """

    share: float = 0.3

    def classify_views(self, features: Tensor) -> Tensor:
        logits = self.classifier.head(features)
        predictions = logits.argmax(1)[entropy(logits).argsort()]  # the most confident is first
        votes = predictions[: self.confident_count].bincount(minlength=logits.shape[1]).float()
        is_tied = votes == votes.max()
        if is_tied.sum() > 1:
            # The most confident remaining view that predicts a tied class breaks the tie.
            remaining = predictions[self.confident_count :]
            tie_breakers = remaining[is_tied[remaining]]
            votes[tie_breakers[:1]] += 1
        return (votes / votes.sum()).clamp_min(1e-9).log()

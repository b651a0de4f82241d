"""Plain baselines: eager loops that make the same network calls as the authors' code.

They reproduce its cost, not its results. Pass fp32 models.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import gdalab
from gdalab.baselines.normalization import get_affine_parameters, get_norm_layers
from gdalab.models.classifier import Classifier
from gdalab.models.prior import Prior


def run_gda_step(prior: Prior, clip: Classifier, classifier: Classifier, x: Tensor) -> None:
    """Run what `cond_fn` and `p_sample` run for one image, with the authors' README settings.

    The UNet runs three times, CLIP twice on 32 crops, and the classifier on 16 views and the input.
    The gradient goes through one pass of each. Their VGG loss is not in the paper and is omitted.
    """
    t = torch.full((1,), 82, device=x.device)
    x_t = (2 * x - 1).requires_grad_()
    x0 = _predict_clean_image(prior, x_t, t)
    crops = x0.expand(32, -1, -1, -1)
    views = x0.expand(16, -1, -1, -1)
    with torch.no_grad():
        for _ in range(2):
            prior.predict(x_t, t)
        _encode_batch(clip, crops)
        _encode_batch(classifier, x)
    style_loss = _encode_batch(clip, crops).sum()
    marginal_loss = gdalab.entropy(classifier.head(_encode_batch(classifier, views))).sum()
    torch.autograd.grad(style_loss + marginal_loss, x_t)


def run_dda(prior: Any, classifier: Classifier, x: Tensor, steps: int) -> None:
    """Run one forward and one backward UNet pass per step, in the authors' batches of four."""
    unet = prior.unet.to(memory_format=torch.contiguous_format)  # as diffusers loads it
    for batch in x.split(4):
        for t in torch.linspace(505, 0, steps).long().tolist():
            x_t = (2 * batch - 1).requires_grad_()
            alpha_bar = prior.alpha_bar[t]
            x0 = (x_t - (1 - alpha_bar).sqrt() * unet(x_t, t).sample) / alpha_bar.sqrt()
            coarse = F.interpolate(x0 - batch, scale_factor=0.25, mode="bicubic", antialias=True)
            torch.autograd.grad(F.interpolate(coarse, scale_factor=4, mode="bicubic").norm(), x_t)
        _encode_batch(classifier, batch.repeat(2, 1, 1, 1))  # the self-ensemble


def make_tent_panda_step(clip: Classifier) -> Callable[[Tensor], None]:
    """Return a function that encodes a batch four times and its negatives twice per update."""

    def get_trainable_parameters(classifier: Classifier) -> Any:
        return get_affine_parameters(get_norm_layers(classifier.encoder))

    model = clip.private_copy(get_trainable_parameters)
    optimizer = torch.optim.Adam(get_trainable_parameters(model), lr=1e-3)

    def compute_logits(x: Tensor) -> Tensor:
        _encode_batch(model, x)
        features = F.normalize(_encode_batch(model, x))
        negatives = F.normalize(_encode_batch(model, x[: len(x) // 10]))
        return model.head(features - 0.2 * negatives.mean(0))

    def adapt_batch(x: Tensor) -> None:
        optimizer.zero_grad()
        gdalab.entropy(compute_logits(x)).mean().backward()
        optimizer.step()
        with torch.no_grad():
            compute_logits(x)

    return adapt_batch


def _encode_batch(classifier: Classifier, x: Tensor) -> Tensor:
    """Call the network directly, without gdalab's chunking or autocast."""
    return classifier.encoder.network(classifier.encoder.preprocess(x))


def _predict_clean_image(prior: Prior, x_t: Tensor, t: Tensor) -> Tensor:
    alpha_bar = prior.alpha_bar[t].view(-1, 1, 1, 1)
    noise = prior.predict(x_t, t)[0]
    x0 = (x_t - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()
    return (x0 + 1) / 2

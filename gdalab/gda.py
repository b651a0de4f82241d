"""GDA (Tsai et al., 2024): reverse diffusion guided by marginal entropy, style and content."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor

from gdalab.base import Output
from gdalab.data.images import is_thumbnail
from gdalab.denoising import denoise, estimate_noise, find_matching_level, is_unsure_or_noisy
from gdalab.diffusion_method import DiffusionMethod
from gdalab.guidance import UNGUIDED, Guidance, Loss, Scale
from gdalab.losses import (
    CustomLoss,
    bind_custom_loss,
    check_custom_losses,
    make_content_loss,
    make_marginal_loss,
    make_style_loss,
)
from gdalab.models.classifier import Classifier, entropy, is_unsure
from gdalab.models.factory import load_classifier
from gdalab.models.prior_factory import PriorSource
from gdalab.sampler import Step, make_timesteps, reverse_diffusion
from gdalab.utils.device import Runtime
from gdalab.utils.errors import GdalabError, check_name
from gdalab.utils.random import image_generators

Selector = Literal["average", "unsure", "first", "last", "none"]

TARGET_ENTROPY = 0.1  # in nats; the marginal loss is satisfied below it
RESULT_SHARE = 0.6  # of the probabilities that the selector "average" mixes


@dataclass(frozen=True)
class Settings:
    """The preset "tuned". `GDA` explains each field."""

    prior: PriorSource = "auto"
    t0: int = 10
    match_noise: bool = True
    steps: int = 2
    end_at_zero: bool = False
    eta: float = 0.0
    marginal: float = 0.1
    style: float = 0.1
    content: float = 0.1
    scale: Scale = "relative"
    through_unet: bool = False
    views: int = 2
    prompt: str = "photo realistic"
    style_model: Classifier | str = "clip-b32"
    style_crops: int = 1
    pixel_weight: float = 500
    selector: Selector = "average"


# Thumbnails have their own prior, and were tuned apart.
ON_THUMBNAILS: dict[str, Any] = {"t0": 60, "selector": "first"}
_PAPER = Settings(
    t0=82,
    match_noise=False,
    steps=5,
    end_at_zero=True,
    eta=1.0,
    scale="variance",
    through_unet=True,
    views=16,
    style_model="clip-b16",
    style_crops=32,
    pixel_weight=0,
    selector="last",
)
PRESETS = {
    "tuned": Settings(),
    # Table 7. Its ImageNet-C row is "paper".
    "paper": replace(_PAPER, marginal=100, style=5000, content=1500),
    "paper-rendition": replace(_PAPER, marginal=200, style=5000, content=1000),
    "paper-sketch": replace(_PAPER, marginal=200, style=1000, content=700),
    "paper-stylized": replace(_PAPER, marginal=200, style=1000, content=700),
}


class GDA(DiffusionMethod):
    """GDA: add noise to an image, denoise it under the guidance of three losses, and classify it.

    A setting that is None takes its value from `preset`. The values below are those of "tuned",
    which uses `t0=60` and `selector="first"` for images of up to 64 px.

    Args:
        classifier: The model to adapt.
        preset: "tuned", or the paper's "paper", "paper-rendition", "paper-sketch" and
            "paper-stylized".
        seed: Seeds the noise and the views, together with each image's pixels.
        losses: Your own losses, as {name: (weight, f)}. f(x0) maps clean estimates to one number
            per image, and f(x0, x) also gets the inputs. A built-in loss's name replaces it.
        prior: The diffusion model: a name, a path, or what `load_prior` returns ("auto").
        t0: The noise level to start from, 0 to 999 (10).
        match_noise: Start above `t0` if the input is noisier, add only the missing noise, and
            compare content with the denoised input (True).
        steps: The number of reverse steps (2).
        end_at_zero: Take the last step at t = 0 (False).
        eta: The share of fresh noise in a step: 0 is DDIM and 1 is DDPM (0).
        marginal: The weight of the entropy of the views' mean prediction. 0 switches it off (0.1).
        style: The weight of CLIP's distance to `prompt`. 0 switches it off (0.1).
        content: The weight of the distance to the input's patches. 0 switches it off (0.1).
        scale: How a weight acts. With "relative", each loss takes up to 10·weight short descent
            steps, at most 10. With "variance", the push is weight · step variance · gradient, as
            in the paper. With "constant", it is weight · gradient ("relative").
        through_unet: Differentiate with respect to x_t rather than x̂₀ (False).
        views: The number of AugMix views for the marginal loss (2).
        prompt: The text of the style loss ("photo realistic").
        style_model: The CLIP model of the style loss, by name or loaded ("clip-b32").
        style_crops: The number of crops that CLIP sees (1).
        pixel_weight: The weight of the mean squared pixel distance in the content loss (500).
        selector: How the result is weighed against the input. "average" mixes their
            probabilities 60 to 40, for inputs that are uncertain or noisy. "last" keeps the result
            if its entropy is lower, as in the paper, and "unsure" if the input was also uncertain.
            "first" judges the first clean estimate. "none" always keeps the result ("average").

    Example:
        >>> gda = gdalab.GDA(classifier, style=1, prompt="a watercolor painting")
        >>> output = gda(x)
    """

    settings: Settings

    def __init__(
        self,
        classifier: Classifier,
        preset: str = "tuned",
        *,
        seed: int = 0,
        losses: Mapping[str, tuple[float, CustomLoss]] | None = None,
        prior: PriorSource | None = None,
        t0: int | None = None,
        match_noise: bool | None = None,
        steps: int | None = None,
        end_at_zero: bool | None = None,
        eta: float | None = None,
        marginal: float | None = None,
        style: float | None = None,
        content: float | None = None,
        scale: Scale | None = None,
        through_unet: bool | None = None,
        views: int | None = None,
        prompt: str | None = None,
        style_model: Classifier | str | None = None,
        style_crops: int | None = None,
        pixel_weight: float | None = None,
        selector: Selector | None = None,
    ) -> None:
        arguments = locals()
        names = [field.name for field in fields(Settings)]
        overrides = {name: arguments[name] for name in names if arguments[name] is not None}
        self.custom_losses = check_custom_losses(losses or {})
        for name in self.custom_losses.keys() & {"marginal", "style", "content"}:
            overrides[name] = 0
        self.thumbnail_overrides = {}
        if preset == "tuned":
            for name, value in ON_THUMBNAILS.items():
                if name not in overrides:
                    self.thumbnail_overrides[name] = value
        check_name("preset", preset, PRESETS)
        super().__init__(classifier, replace(PRESETS[preset], **overrides), seed)

    def prepare(self) -> None:
        super().prepare()
        if self.settings.style:
            clip = self.settings.style_model
            if isinstance(clip, str):
                clip = _load_shared_clip(clip, self.classifier.runtime)
            if clip.text is None:
                raise GdalabError(
                    f"style_model must be a CLIP model such as clip-b32, got {clip.name}."
                )
            self.style_encoder = clip.encoder
            self.prompt_embedding = clip.text(clip.text.tokenize([str(self.settings.prompt)]))[0]

    def get_settings(self, x: Tensor) -> Settings:
        """Return the settings for images of the size of `x`."""
        if is_thumbnail(*x.shape[2:]):
            return replace(self.settings, **self.thumbnail_overrides)
        return self.settings

    def run_sampler(self, x: Tensor, inspect: bool) -> Iterator[Step]:
        settings = self.get_settings(x)
        input_noise = estimate_noise(x) if settings.match_noise else x.new_zeros(len(x))
        t0 = find_matching_level(self.prior.alpha_bar, input_noise)
        t0 = t0.clamp(settings.t0, self.prior.max_level)
        return reverse_diffusion(
            self.prior,
            x,
            make_timesteps(t0, settings.steps, end_at_zero=settings.end_at_zero),
            image_generators(x, self.seed, "noise"),
            eta=settings.eta,
            guidance=self.make_guidance(x) if inspect or settings.steps > 1 else UNGUIDED,
            input_noise=input_noise,
            inspect=inspect,
        )

    def make_guidance(self, x: Tensor) -> Guidance:
        """Return Eq. 6, the weighted losses, for the inputs `x`."""
        settings = self.settings
        fixed_views = settings.scale == "relative"  # its descent compares a loss's values
        losses: dict[str, Loss] = {}
        weights: dict[str, float] = {}
        targets: dict[str, Tensor | float] = {}
        for name, (weight, loss) in self.custom_losses.items():
            if weight:
                losses[name] = bind_custom_loss(name, loss, x)
                weights[name] = weight
        if settings.marginal:
            generators = image_generators(x, self.seed, "marginal")
            losses["marginal"] = make_marginal_loss(
                self.classifier, settings.views, generators, fixed_views
            )
            weights["marginal"] = settings.marginal
            targets["marginal"] = TARGET_ENTROPY
        if settings.style:
            generators = image_generators(x, self.seed, "style")
            losses["style"] = make_style_loss(
                self.style_encoder,
                self.prompt_embedding,
                settings.style_crops,
                generators,
                fixed_views,
            )
            weights["style"] = settings.style
        if settings.content:
            # The input's noise is not content.
            reference = denoise(self.prior, x, estimate_noise(x)) if settings.match_noise else x
            generators = image_generators(x, self.seed, "content")
            losses["content"] = make_content_loss(
                self.prior, reference, generators, settings.pixel_weight
            )
            weights["content"] = settings.content
            targets["content"] = losses["content"](reference)
        return Guidance(losses, weights, settings.scale, settings.through_unet, targets)

    def adapt(self, x: Tensor) -> Output:
        """Skip the diffusion for inputs whose result the selector would ignore."""
        if self.get_settings(x).selector not in ("average", "unsure"):
            return super().adapt(x)
        logits = self.classifier.compute_logits(x)
        adapt_mask = self.needs_adaptation(x, logits)
        if adapt_mask.all():
            return super().adapt(x)
        output = self.make_unadapted_output(x, logits)
        if adapt_mask.any():
            adapted = super().adapt(x[adapt_mask])
            output.logits[adapt_mask] = adapted.logits
            output.images[adapt_mask] = adapted.images
            for name, estimate in adapted.stages.items():
                output.stages[name][adapt_mask] = estimate
        return output

    def needs_adaptation(self, x: Tensor, logits: Tensor) -> Tensor:
        """Return [B] booleans: whether the selector can use an input's result."""
        if self.get_settings(x).selector == "unsure":
            return is_unsure(logits)
        return is_unsure_or_noisy(x, logits)

    def select_output(self, x: Tensor, first: Tensor, last: Tensor) -> Output:
        """Apply the selector, which weighs the result against the input."""
        selector = self.get_settings(x).selector
        after = self.classifier.compute_logits(last)
        if selector == "none":
            return Output(after, last)
        before = self.classifier.compute_logits(x)
        if selector == "average":
            use_result = self.needs_adaptation(x, before)
            after = torch.logaddexp(
                after.log_softmax(1) + math.log(RESULT_SHARE),
                before.log_softmax(1) + math.log(1 - RESULT_SHARE),
            )
        else:
            evidence = self.classifier.compute_logits(first) if selector == "first" else after
            use_result = entropy(evidence) < entropy(before)
            if selector == "unsure":
                use_result &= is_unsure(before)
        logits = torch.where(use_result[:, None], after, before)
        return Output(logits, torch.where(use_result.view(-1, 1, 1, 1), last, x))

    def count_views(self) -> int:
        return max(self.settings.views, 2 * self.settings.style_crops)

    def describe(self) -> dict[str, Any]:
        weights = {name: weight for name, (weight, _) in self.custom_losses.items()}
        return super().describe() | {"losses": weights, "on_thumbnails": self.thumbnail_overrides}


@functools.lru_cache(maxsize=2)
def _load_shared_clip(name: str, runtime: Runtime) -> Classifier:
    # Only the two towers are used; two classes avoid encoding ImageNet's thousand.
    classes = ["tench", "goldfish"]
    return load_classifier(name, classes, device=runtime.device, precision=runtime.precision)

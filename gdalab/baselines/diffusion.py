"""GDA's two predecessors: DiffPure and DDA."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gdalab.base import Output
from gdalab.diffusion_method import DiffusionMethod
from gdalab.guidance import UNGUIDED, Guidance
from gdalab.losses import make_low_pass_loss
from gdalab.models.classifier import Classifier, log_mean_probability
from gdalab.models.prior_factory import PriorSource
from gdalab.sampler import Step, make_timesteps, reverse_diffusion
from gdalab.utils.random import image_generators


@dataclass(frozen=True)
class DiffPureSettings:
    prior: PriorSource
    t0: int
    steps: int


@dataclass(frozen=True)
class DDASettings(DiffPureSettings):
    weight: float
    factor: int
    ensemble: bool


class DiffPure(DiffusionMethod):
    """Add noise to each image, remove it with a diffusion model, and classify the result.

    Nie et al., "Diffusion Models for Adversarial Purification", ICML 2022.

    Args:
        classifier: The model to adapt.
        seed: Seeds the noise, together with each image's pixels.
        prior: The diffusion model: a name, a path, or what `load_prior` returns.
        t0: The noise level to start from, 0 to 999.
        steps: The number of reverse steps.
    """

    def __init__(
        self,
        classifier: Classifier,
        *,
        seed: int = 0,
        prior: PriorSource = "auto",
        t0: int = 149,
        steps: int = 150,
    ) -> None:
        super().__init__(classifier, DiffPureSettings(prior, t0, steps), seed)

    def make_guidance(self, x: Tensor) -> Guidance:
        return UNGUIDED

    def run_sampler(self, x: Tensor, inspect: bool) -> Iterator[Step]:
        t0 = torch.full((len(x),), self.settings.t0, device=x.device)
        return reverse_diffusion(
            self.prior,
            x,
            make_timesteps(t0, self.settings.steps, end_at_zero=True),
            image_generators(x, self.seed, "noise"),
            guidance=self.make_guidance(x),
            clamp=True,
            inspect=inspect,
        )

    def select_output(self, x: Tensor, first: Tensor, last: Tensor) -> Output:
        return Output(self.classifier.compute_logits(last), last)


class DDA(DiffPure):
    """Regenerate each image with a diffusion model, guided to keep its coarse structure.

    Gao et al., "Back to the Source: Diffusion-Driven Test-Time Adaptation", CVPR 2023.

    Args:
        classifier: The model to adapt.
        seed: Seeds the noise, together with each image's pixels.
        prior: The diffusion model: a name, a path, or what `load_prior` returns.
        t0: The noise level to start from, 0 to 999.
        steps: The number of reverse steps.
        weight: The weight of the low-frequency loss.
        factor: That loss compares images that are downsampled by this factor.
        ensemble: Average the probabilities for the input and for the result.
    """

    def __init__(
        self,
        classifier: Classifier,
        *,
        seed: int = 0,
        prior: PriorSource = "auto",
        t0: int = 505,
        steps: int = 50,
        weight: float = 6.0,
        factor: int = 4,
        ensemble: bool = True,
    ) -> None:
        settings = DDASettings(prior, t0, steps, weight, factor, ensemble)
        DiffusionMethod.__init__(self, classifier, settings, seed)

    def make_guidance(self, x: Tensor) -> Guidance:
        loss = make_low_pass_loss(x, self.settings.factor)
        return Guidance({"low_pass": loss}, {"low_pass": self.settings.weight}, "constant")

    def select_output(self, x: Tensor, first: Tensor, last: Tensor) -> Output:
        members = (x, last) if self.settings.ensemble else (last,)
        logits = torch.stack([self.classifier.compute_logits(images) for images in members])
        return Output(log_mean_probability(logits, dim=0), last)

"""One training step: add noise to clean crops, and teach the UNet to recover them."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gdalab.models.hub import wrap_load_errors
from gdalab.models.prior_io import migrate_weight_names
from gdalab.models.unet import UNet, compute_output_scale
from gdalab.training.data import BatchRandom
from gdalab.training.degradations import degrade_images
from gdalab.training.image_ops import gaussian_blur
from gdalab.training.optim import Muon
from gdalab.utils.device import PRECISIONS, Runtime

MEDIAN_SIGMA, SIGMA_SPREAD = 0.4, 0.55
MAX_STORED_SIGMA = 1.0  # deeper noise comes from the diffusion, never from a file
DEGRADED_SIGMAS = (0.008, 0.05)
PERCEPTUAL_CUTOFF_SIGMA = 2.0  # above it the details are lost, and the perceptual weight fades
FEATURE_MODEL, FEATURE_STAGES = "resnet18.a1_in1k", (1, 2, 3, 4)  # for the perceptual loss
MIN_FEATURE_SIZE, MAX_FEATURE_SHIFT = 96, 8
MAX_GRADIENT_NORM = 2.0
ADAM_LR_DIVISOR = 10  # relative to Muon's learning rate


class Trainer:
    """A UNet with its loss and its optimizers."""

    def __init__(self, unet: UNet, perceptual_weight: float, runtime: Runtime) -> None:
        self.unet = unet.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.runtime = runtime
        self.step_count = 0
        self.perceptual_weight = perceptual_weight
        self.perceptual_loss = PerceptualLoss(runtime) if perceptual_weight else None
        # Muon suits the inner convolutions, and Adam the layers next to the pixels or to σ.
        pixel_weights = {unet.downsample[0].weight, unet.upsample[-1].weight}
        muon_weights, adam_weights = [], []
        for weight in unet.parameters():
            if weight.ndim == 4 and weight not in pixel_weights:
                muon_weights.append(weight)
            else:
                adam_weights.append(weight)
        self.muon = Muon(muon_weights, lr=0, dtype=PRECISIONS[runtime.precision])
        self.adam = torch.optim.Adam(adam_weights, lr=0, betas=(0.9, 0.99))

    def step(self, x: Tensor, lr: float, random: BatchRandom) -> Tensor:
        """Train on one batch of images in [0,1], and return its loss."""
        clean = 2 * x - 1
        if self.unet.degradation_std:
            noisy, sigma = make_degraded_inputs(clean, random)
        else:
            noisy, sigma = make_noisy_inputs(clean, random)
        noisy = noisy.contiguous(memory_format=torch.channels_last)
        estimate = self.runtime.run(self.unet, noisy, sigma)

        loss = denoising_loss(estimate, clean, sigma, self.unet.degradation_std)
        if self.perceptual_loss is not None:
            weight = self.perceptual_weight / (1 + (sigma.flatten() / PERCEPTUAL_CUTOFF_SIGMA) ** 2)
            loss = loss + (weight * self.perceptual_loss(estimate, clean, random)).mean()
        loss.backward()

        nn.utils.clip_grad_norm_(self.unet.parameters(), MAX_GRADIENT_NORM)
        for optimizer, optimizer_lr in ((self.muon, lr), (self.adam, lr / ADAM_LR_DIVISOR)):
            optimizer.param_groups[0]["lr"] = optimizer_lr
            optimizer.step()
            optimizer.zero_grad()
        self.step_count += 1
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        states = {name: getattr(self, name).state_dict() for name in ("unet", "muon", "adam")}
        return states | {"done": self.step_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unet.load_state_dict(migrate_weight_names(state["unet"]))
        self.muon.load_state_dict(state["muon"])
        self.adam.load_state_dict(state["adam"])
        self.step_count = state["done"]


def draw_sigmas(x: Tensor, random: BatchRandom) -> Tensor:
    """Return log-logistic noise levels [B,1,1,1]. Half lie between 0.22 and 0.73.

    Adaptation mostly works there. One in fifty lies above 3.5, where DDA starts.
    """
    strata = torch.arange(len(x), device=x.device).view(-1, 1, 1, 1)
    quantile = (strata + random.uniform(x, 0.001, 0.999)) / len(x)
    return MEDIAN_SIGMA * torch.logit(quantile, eps=1e-6).mul(SIGMA_SPREAD).exp()


def make_noisy_inputs(clean: Tensor, random: BatchRandom) -> tuple[Tensor, Tensor]:
    """Add Gaussian noise to images in [-1,1], and return them with their σ.

    Half of the noise is white, as in diffusion. The other half is as a file holds it: clipped to
    the pixel range, and often smoother in color than in brightness.
    """
    sigma = draw_sigmas(clean, random)
    white = sigma * random.normal_like(clean)

    clipped = (clean + white).clamp(-1, 1) - clean
    gray = clipped.mean(1, keepdim=True)
    color_blur = random.bernoulli(clean, 0.7) * random.uniform(clean, 0.5, 1.6)
    stored = gray + gaussian_blur(clipped - gray, color_blur)
    # At test time σ is measured from the image, so it is inexact and follows the clipped noise.
    clipped_std = clipped.square().mean((1, 2, 3), keepdim=True).sqrt()
    measured_sigma = clipped_std * random.uniform(clean, 0.85, 1.2)

    is_stored = random.bernoulli(clean, 0.5) & (sigma < MAX_STORED_SIGMA)
    noise = torch.where(is_stored, stored, white)
    return clean + noise, torch.where(is_stored, measured_sigma, sigma)


def make_degraded_inputs(clean: Tensor, random: BatchRandom) -> tuple[Tensor, Tensor]:
    """Degrade images in [-1,1], add Gaussian noise, and return them with their σ.

    Most get little noise or none, as when an image is restored in one pass. The rest get any
    level, so that the network is also a diffusion prior.
    """
    degraded = 2 * degrade_images((clean + 1) / 2, random) - 1
    is_diffused = random.bernoulli(clean, 0.1)
    low_sigma = random.log_uniform(clean, *DEGRADED_SIGMAS)
    sigma = torch.where(is_diffused, draw_sigmas(clean, random), low_sigma)
    has_noise = is_diffused | random.bernoulli(clean, 0.3)
    return degraded + has_noise * sigma * random.normal_like(clean), sigma


def denoising_loss(
    estimate: Tensor, clean: Tensor, sigma: Tensor, degradation_std: float = 0
) -> Tensor:
    """Return the mean over images of the RMS error, scaled to about 1 for an untrained network.

    Args:
        estimate: The network's output [B,3,H,W].
        clean: The images that it should have returned.
        sigma: Each image's noise level [B].
        degradation_std: The network's, as in `UNet`.

    Returns:
        A scalar. Without degradations, each image's error is multiplied by √(1/σ² + 4).
    """
    typical_error = compute_output_scale(sigma, degradation_std)
    squared_error = ((estimate - clean) / typical_error).square().mean((1, 2, 3))
    return (squared_error + 1e-4).sqrt().mean()


class PerceptualLoss:
    """1 − cosine between pretrained features of the estimate and of the clean image.

    The pixel loss alone is lowest for the average of all plausible images, which is smooth. This
    loss asks for the edges and textures that classifiers read.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        with wrap_load_errors(FEATURE_MODEL, "train with perceptual_weight=0"):
            extractor = timm.create_model(
                FEATURE_MODEL, pretrained=True, features_only=True, out_indices=FEATURE_STAGES
            )
        self.extractor = runtime.freeze(extractor)
        mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
        self.mean, self.std = torch.tensor([mean, std], device=runtime.device).view(2, 3, 1, 1)

    def __call__(self, estimate: Tensor, clean: Tensor, random: BatchRandom) -> Tensor:
        """Return one loss for each pair of images in [-1,1]."""
        # A random shift keeps the UNet from learning the extractor's sampling grid.
        top, left = random.rng.integers(MAX_FEATURE_SHIFT + 1, size=2)
        features = self._extract_features(estimate, top, left)
        targets = self._extract_features(clean, top, left)
        similarities = [
            F.cosine_similarity(feature, target, dim=1, eps=1e-3).mean((1, 2))
            for feature, target in zip(features, targets, strict=True)
        ]
        return 1 - torch.stack(similarities).mean(0)

    def _extract_features(self, x: Tensor, top: int, left: int) -> list[Tensor]:
        if x.shape[2] < MIN_FEATURE_SIZE:
            x = F.interpolate(x, MIN_FEATURE_SIZE, mode="bilinear")
        side = x.shape[2] - MAX_FEATURE_SHIFT
        x = x[:, :, top : top + side, left : left + side]
        x = ((x + 1) / 2 - self.mean) / self.std
        x = x.contiguous(memory_format=torch.channels_last)
        return self.runtime.run_many(self.extractor, x)

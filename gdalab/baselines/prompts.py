"""SVP and CVP, which optimize one visual prompt for each batch. No classifier weight changes.

Both minimize a contrastive loss on the output of a projection head. The head is trained once on
the features of clean images, and cached.
"""

import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from gdalab.base import Method, Output
from gdalab.data.catalog import load_dataset
from gdalab.data.dataset import Dataset
from gdalab.data.images import is_thumbnail
from gdalab.models.classifier import Encoder
from gdalab.utils.errors import GdalabError, check_name
from gdalab.utils.io import atomic_write, get_cache_directory
from gdalab.utils.random import as_tensor, make_generator, seed_global_rngs

MIN_STRENGTH, MAX_STRENGTH = 0.5, 3.0  # the range of CVP's λ


@dataclass(eq=False, repr=False, kw_only=True)
class PromptMethod(Method):
    """The base class of SVP and CVP, which document its settings. It provides the head and loss."""

    clean: Dataset | str | os.PathLike[str] | None = None
    clean_limit: int = 1000
    epochs: int = 20
    steps: int | None = None

    def optimize_prompt(
        self, x: Tensor, steps: int, flips: np.ndarray, rng: np.random.Generator
    ) -> Tensor:
        """Take `steps` signed gradient steps on `compute_loss`, and return the prompted batch."""
        raise NotImplementedError

    def prepare(self) -> None:
        if self.clean is None:
            name = type(self).__name__.lower()
            raise GdalabError(
                f"{name} requires clean images to train its head, but clean is None. Pass a data "
                f"set or a directory: clean=... in Python, {name}:clean=DIR on the command line."
            )
        dataset = load_dataset(self.clean).sample(self.clean_limit)
        self.clean_fingerprint = dataset.compute_fingerprint()
        classifier_fingerprint = self.classifier.compute_fingerprint()
        cache_key = f"{classifier_fingerprint}-{self.clean_fingerprint}-{self.epochs}-{self.seed}"
        path = get_cache_directory() / "heads" / f"{cache_key}.safetensors"
        if not path.exists():
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(save(self._train_head(dataset).state_dict()))
        weights = load_file(path)
        feature_count = weights["0.weight"].shape[1]
        self.head = self._build_head(feature_count).eval().requires_grad_(False)
        self.head.load_state_dict(weights)

    def adapt(self, x: Tensor) -> Output:
        if len(x) > 1:  # the contrastive loss needs another image as a negative
            rng = make_generator(x, self.seed, "prompt")
            default_steps = 5 if is_thumbnail(*x.shape[2:]) else 1
            flips = sample_flips(rng, len(x))
            x = self.optimize_prompt(x, self.steps or default_steps, flips, rng).detach()
        return Output(self.classifier.compute_logits(x), x)

    def compute_loss(self, x: Tensor, flips: np.ndarray) -> Tensor:
        """Return the contrastive loss of a batch, on the views that `flips` selects."""
        return compute_head_loss(self.head, encode_with_flip(self.classifier.encoder, x), flips)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"clean": self.clean_fingerprint}

    def _build_head(self, feature_count: int) -> nn.Module:
        with seed_global_rngs(self.seed):
            head = nn.Sequential(
                nn.Linear(feature_count, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128)
            )
        return head.to(self.classifier.runtime.device)

    @torch.enable_grad()
    def _train_head(self, dataset: Dataset) -> nn.Module:
        if len(dataset) < 2:
            raise GdalabError(
                f"The contrastive head requires at least 2 clean images, got {len(dataset)}. "
                f"Check clean and clean_limit={self.clean_limit}."
            )
        feature_batches = []
        for start in tqdm(range(0, len(dataset), 50), desc="encoding clean images", leave=False):
            images = dataset[start : start + 50].images()
            feature_batches.append(encode_with_flip(self.classifier.encoder, images))
        features = torch.cat(feature_batches)

        head = self._build_head(features.shape[2])
        optimizer = torch.optim.Adam(head.parameters(), lr=1e-3)
        rng = np.random.default_rng(self.seed)
        batch_count = max(1, len(features) // 64)
        for _ in range(self.epochs):
            for indices in np.array_split(rng.permutation(len(features)), batch_count):
                loss = compute_head_loss(head, features[indices], sample_flips(rng, len(indices)))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return head


@dataclass(eq=False, repr=False, kw_only=True)
class SVP(PromptMethod):
    """Add one small, optimized perturbation to every image of a batch, or to their borders.

    A batch of one image is classified unchanged.

    Mao et al., "Adversarial Attacks are Reversible with Natural Supervision", ICCV 2021.

    Args:
        classifier: Any differentiable classifier.
        seed: Seeds the head's training, the flips and the initial prompt.
        clean: Required. Clean images to train the head on, as anything that `load_dataset` opens.
        clean_limit: The maximum number of clean images to use.
        epochs: The number of epochs that the head trains for.
        steps: Gradient steps per batch. None is 5 for images of up to 64 px, else 1.
        region: "patch" perturbs the whole image. "padding" perturbs a border, of 15 px at 224 px.
        radius: ε, the perturbation's maximum absolute value, in units of the normalized input.
        step: α, the step size, in the same units.

    Example:
        >>> svp = gdalab.method("svp", classifier, clean="clean/", region="padding")
    """

    region: Literal["patch", "padding"] = "patch"
    radius: float = 64 / 255
    step: float = 16 / 255

    def optimize_prompt(
        self, x: Tensor, steps: int, flips: np.ndarray, rng: np.random.Generator
    ) -> Tensor:
        # `scale` converts normalized units to pixel values, and is 0 outside the region.
        std = as_tensor(self.classifier.encoder.preprocess.std, x).view(-1, 1, 1)
        scale = std * torch.ones_like(x[0])
        if self.region == "padding":
            border = max(1, (min(x.shape[2:]) - 18) * 15 // 206)  # 15 px at 224, 1 px at 32
            scale[:, border:-border, border:-border] = 0
        delta = as_tensor(rng.uniform(-self.radius, self.radius, x.shape[1:]), x)
        for _ in range(steps):
            delta.requires_grad_()
            with torch.enable_grad():
                loss = self.compute_loss((x + scale * delta).clamp(0, 1), flips)
                gradient = torch.autograd.grad(loss, delta)[0]
            delta = (delta - self.step * gradient.sign()).clamp(-self.radius, self.radius)
        return (x + scale * delta).clamp(0, 1)


@dataclass(eq=False, repr=False, kw_only=True)
class CVP(PromptMethod):
    """Sharpen or blur a batch with an unsharp mask whose kernel and strength are optimized.

    A batch is classified unchanged if the prompt raises the loss, or if it has only one image.

    Tsai et al., "Convolutional Visual Prompt for Robust Visual Perception", NeurIPS 2023.

    Args:
        classifier: Any differentiable classifier.
        seed: Seeds the head's training, the flips and the initial prompt.
        clean: Required. Clean images to train the head on, as anything that `load_dataset` opens.
        clean_limit: The maximum number of clean images to use.
        epochs: The number of epochs that the head trains for.
        steps: Gradient steps per batch. None is 5 for images of up to 64 px, else 1.
        kernel: The kernel size, 3 or 5.
    """

    kernel: int = 3

    def prepare(self) -> None:
        check_name("kernel size", str(self.kernel), ("3", "5"))
        super().prepare()

    def optimize_prompt(
        self, x: Tensor, steps: int, flips: np.ndarray, rng: np.random.Generator
    ) -> Tensor:
        kernel = as_tensor(rng.random((self.kernel, self.kernel)), x)
        strength = as_tensor(rng.uniform(MIN_STRENGTH, MAX_STRENGTH), x)
        strength_step = 0.575 * (MAX_STRENGTH - MIN_STRENGTH) / steps
        for _ in range(steps):
            kernel.requires_grad_()
            strength.requires_grad_()
            with torch.enable_grad():
                loss = self.compute_loss(apply_convolutional_prompt(x, kernel, strength), flips)
                kernel_gradient, strength_gradient = torch.autograd.grad(loss, (kernel, strength))
            kernel = (kernel - 0.1 * kernel_gradient.sign()).clamp_min(1e-3)
            strength = strength - strength_step * strength_gradient.sign()
            strength = strength.clamp(MIN_STRENGTH, MAX_STRENGTH)
        prompted = apply_convolutional_prompt(x, kernel, strength)
        if self.compute_loss(prompted, flips) <= self.compute_loss(x, flips):
            return prompted
        return x


def apply_convolutional_prompt(x: Tensor, kernel: Tensor, strength: Tensor) -> Tensor:
    """b + λ·(x − b), where b is `x` blurred by `kernel`, and λ is `strength`. Borders are kept."""
    radius = len(kernel) // 2
    blurred = F.conv2d(x, (kernel / kernel.sum()).expand(3, 1, -1, -1), groups=3)
    detail = F.pad(x[..., radius:-radius, radius:-radius] - blurred, (radius,) * 4)
    return (x + (strength - 1) * detail).clamp(0, 1)


def sample_flips(rng: np.random.Generator, image_count: int) -> np.ndarray:
    """Return [B,4], with 1 where a view is flipped. View 0 is always the original image."""
    return rng.integers(2, size=(image_count, 4)) * [0, 1, 1, 1]


def encode_with_flip(encoder: Encoder, x: Tensor) -> Tensor:
    """Return features [B,2,D]. A flip is the only augmentation, so two passes cover all views."""
    return torch.stack([encoder(x), encoder(x.flip(3))], dim=1)


def compute_head_loss(head: nn.Module, features: Tensor, flips: np.ndarray) -> Tensor:
    """Return the contrastive loss of the views that `flips` selects from `features` [B,2,D]."""
    indices = as_tensor(flips, features, torch.long)[..., None]
    views = features.take_along_dim(indices, dim=1)
    projections = head(views.flatten(0, 1)).unflatten(0, flips.shape)
    return compute_contrastive_loss(projections)


def compute_contrastive_loss(projections: Tensor, temperature: float = 0.2) -> Tensor:
    """Return the InfoNCE loss of `projections` [B,views,D].

    A view's positive score is its mean cosine similarity to the other views of the same image.
    The views of all other images are its negatives.
    """
    view_count = projections.shape[1]
    z = F.normalize(projections.flatten(0, 1), dim=1)
    similarity = z @ z.T / temperature
    image_indices = torch.arange(len(z), device=z.device) // view_count
    same_image = image_indices[:, None] == image_indices
    positive = ((similarity * same_image).sum(1) - similarity.diagonal()) / (view_count - 1)
    negatives = similarity.masked_fill(same_image, -torch.inf)
    scores = torch.cat([positive[:, None], negatives], dim=1)
    return -scores.log_softmax(1)[:, 0].mean()

"""Shift detection: how far an image is from the domain that the classifier was trained on.

`ImageDomain` models the domain from clean images, and `BatchNormDomain` from a network's running
statistics. Both scale distances so that the domain's boundary is at 1.
"""

import functools
import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from gdalab.data.catalog import ImageData, read_pil_images
from gdalab.data.images import load_image
from gdalab.denoising import to_opponent_colors
from gdalab.models.classifier import Classifier

DOMAIN_DIRECTORY = Path(__file__).with_name("domains")
SCALE_COUNT = 3  # full, half and quarter resolution
EPSILON = 1e-3  # about the 8-bit rounding error; keeps the logarithms of a constant image finite

MIN_CLEAN_IMAGES, MAX_CLEAN_IMAGES = 20, 200
CLEAN_COVERAGE = 0.99  # so 1% of clean images count as shifted, even in a class of damaged images
CLEAN_MIN_STD = 0.03

BATCH_NORM_LAYER_COUNT = 3  # early layers respond to corruption, and later ones to the object
MAX_DIVERGENCE = 0.25  # the domain's boundary, in nats per channel
MAX_REPAIRED_DISTANCE = 0.8  # as a fraction of MAX_DIVERGENCE


def compute_image_statistics(x: Tensor) -> Tensor:
    """Return [B,40]: 4 statistics of brightness, and 36 of finite differences at three scales.

    Noise increases the differences and blur reduces them. Impulse noise increases their root mean
    square more than their mean absolute value.
    """
    x = (255 * x).round() / 255  # so that a file and the tensor that it was saved from agree
    smoothed = F.avg_pool2d(x, 2, ceil_mode=True).flatten(1)
    std = x.mean(1).flatten(1).std(1, correction=0)
    columns = [x.mean((1, 2, 3)), smoothed.amin(1), smoothed.amax(1), (std + EPSILON).log()]
    channels = to_opponent_colors(x)
    for _ in range(SCALE_COUNT):
        for difference in _compute_differences(channels):
            magnitudes = difference.flatten(1).abs()
            columns.append((magnitudes.mean(1) + EPSILON).log())
            columns.append((magnitudes.square().mean(1).sqrt() + EPSILON).log())
        channels = F.avg_pool2d(channels, 2, ceil_mode=True)
    return torch.stack(columns, dim=1)


def _compute_differences(channels: Tensor) -> list[Tensor]:
    """Return the y, x, yy, xx and xy differences of luminance, and the xy ones of chrominance."""
    padded = F.pad(channels, (1, 1, 1, 1), mode="replicate")  # supports a 1×1 image
    dy = padded[:, 0].diff(dim=1)
    dx = padded[:, 0].diff(dim=2)
    dxy = padded.diff(dim=2).diff(dim=3)
    return [dy, dx, dy.diff(dim=1), dx.diff(dim=2), dxy[:, 0], dxy[:, 1:]]


@dataclass(frozen=True)
class ImageDomain:
    """A Gaussian over the `image_statistics` of clean images."""

    mean: Tensor
    whitening: Tensor  # includes the division by the boundary's distance

    @classmethod
    def fit(cls, statistics: Tensor, coverage: float, min_std: float) -> "ImageDomain":
        """Fit the Gaussian, and set its boundary from leave-one-out distances.

        Args:
            statistics: The `image_statistics` of clean images, [N,40].
            coverage: The fraction of the images that the boundary encloses.
            min_std: Regularizes the covariance: its square is added to the diagonal.

        Returns:
            The domain, on the CPU.
        """
        statistics = statistics.cpu().double()
        distances = []
        for index, held_out in enumerate(statistics):
            others = statistics[torch.arange(len(statistics)) != index]
            whitened = (held_out - others.mean(0)) @ _compute_whitening(others, min_std)
            distances.append(whitened.norm())
        boundary = torch.stack(distances).quantile(coverage, interpolation="higher").clamp_min(1)
        whitening = _compute_whitening(statistics, min_std) / boundary
        return cls(statistics.mean(0).float(), whitening.float())

    def compute_distance(self, x: Tensor) -> Tensor:
        """Return the images' Mahalanobis distances [B], relative to the boundary."""
        offsets = compute_image_statistics(x) - self.mean.to(x.device)
        return (offsets @ self.whitening.to(x.device)).norm(dim=1)

    def is_improved(self, before: Tensor, after: Tensor) -> Tensor:
        """Whether a repair that changed the distance from `before` to `after` counts."""
        return after < before

    def save(self, name: str) -> None:
        """Write the domain into the package, for `load_domain(name)`."""
        tensors = {"mean": self.mean, "whitening": self.whitening.contiguous()}
        save_file(tensors, DOMAIN_DIRECTORY / f"{name}.safetensors")


def _compute_whitening(statistics: Tensor, min_std: float) -> Tensor:
    covariance = statistics.T.cov() + min_std**2 * torch.eye(statistics.shape[1])
    return torch.linalg.cholesky(covariance.inverse())


@functools.cache
def load_domain(name: str) -> ImageDomain:
    """Load "photographs" or "thumbnails", which benchmarks/fit_domains.py writes."""
    return ImageDomain(**load_file(DOMAIN_DIRECTORY / f"{name}.safetensors"))


class CleanImages:
    """The images of the `clean` setting, with their fingerprint and their domains.

    The statistics depend on an image's size, so there is a domain for every half octave.

    Args:
        data: The images.
        max_size: The shorter side that larger inputs are reduced to.
    """

    def __init__(self, data: ImageData, max_size: int) -> None:
        self.images = read_pil_images(data, max_size, MIN_CLEAN_IMAGES, MAX_CLEAN_IMAGES, seed=0)
        self.median_size = median_low(min(image.size) for image in self.images)
        self.domains: dict[int, ImageDomain] = {}
        digest = hashlib.sha256()
        for image in self.images:
            digest.update(image.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def get_domain(self, input_size: int) -> ImageDomain:
        """Return the domain whose size is nearest to a shorter side of `input_size`."""
        half_octaves = round(2 * math.log2(input_size / self.median_size))
        size = max(1, round(self.median_size * 2 ** (half_octaves / 2)))
        if size not in self.domains:
            rows = [compute_image_statistics(load_image(image, size)) for image in self.images]
            self.domains[size] = ImageDomain.fit(torch.cat(rows), CLEAN_COVERAGE, CLEAN_MIN_STD)
        return self.domains[size]


class _StopForward(Exception):
    """Ends a forward pass once enough layers are measured."""


class BatchNormDomain:
    """The per-channel Gaussians that the first BatchNorm layers stored during training.

    Args:
        classifier: A classifier with trained BatchNorm layers.
        pool_images: Measure each batch as a whole, as training did, rather than each image.
    """

    def __init__(self, classifier: Classifier, pool_images: bool = False) -> None:
        self.dims = (0, 2) if pool_images else (2,)
        self.encoder = classifier.private_copy(lambda _: ()).encoder
        self.divergences: list[Tensor] = []
        for layer in get_trained_batch_norms(self.encoder):
            layer.register_forward_pre_hook(self._record_divergence)

    def compute_distance(self, x: Tensor) -> Tensor:
        """Return the images' mean KL divergences [B], relative to the boundary."""
        distances = []
        for chunk in x.split(self.encoder.chunk_size or len(x)):
            self.divergences = []
            with suppress(_StopForward):
                self.encoder(chunk)
            total = sum(self.divergences, chunk.new_zeros(len(chunk)))
            distances.append(total / max(1, len(self.divergences)))
        return torch.cat(distances) / MAX_DIVERGENCE

    def is_improved(self, before: Tensor, after: Tensor) -> Tensor:
        """Require a large reduction, since the variation between clean images is unknown."""
        return (after < before / 2) & (after < MAX_REPAIRED_DISTANCE)

    def _record_divergence(self, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        """Record KL(the image's Gaussian ‖ the stored Gaussian), averaged over the channels."""
        if inputs[0].shape[2:].numel() < 2:
            return  # a single value has no variance
        variance, mean = torch.var_mean(inputs[0].float().flatten(2), self.dims, correction=0)
        stored_variance = layer.get_buffer("running_var") + EPSILON**2
        mean_term = (mean - layer.get_buffer("running_mean")).square() / stored_variance
        variance_ratio = variance / stored_variance
        divergence = (mean_term + variance_ratio - 1 - (variance_ratio + EPSILON).log()) / 2
        self.divergences.append(divergence.mean(-1))
        if len(self.divergences) == BATCH_NORM_LAYER_COUNT:
            raise _StopForward


Domain = ImageDomain | BatchNormDomain


def get_trained_batch_norms(network: nn.Module) -> list[nn.Module]:
    """Return the 2D BatchNorm layers whose running variance is no longer the initial 1."""
    layers: list[nn.Module] = []
    for layer in network.modules():
        if not isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
            continue
        if layer.running_var is not None and (layer.running_var != 1).any():
            layers.append(layer)
    return layers

"""The network of the built-in priors and of `train_prior`: a small UNet for images of any size.

σ is the standard deviation of the noise on an image in [-1,1].
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = (64, 128, 160)  # channels at 1/2, 1/4 and 1/8 of the image's size
IMAGE_STD = 0.5  # typical standard deviation of clean pixels in [-1,1]
EMBEDDING_DIM = 64
RESIDUAL_SCALE = 0.3  # a small residual in each block keeps training stable

# Each block's channel variances, shared by the tiles of one image. An empty dictionary is filled.
SharedVariances = dict[nn.Module, Tensor]


def compute_noisy_std(sigma: Tensor) -> Tensor:
    """Return the standard deviation [B,1,1,1] of a typical image with noise `sigma`."""
    return (sigma.view(-1, 1, 1, 1) ** 2 + IMAGE_STD**2).sqrt()


def compute_output_scale(sigma: Tensor, degradation_std: float) -> Tensor:
    """Return the typical error [B,1,1,1] of an untrained network."""
    error_std = (sigma.view(-1, 1, 1, 1) ** 2 + degradation_std**2).sqrt()
    return error_std * IMAGE_STD / compute_noisy_std(sigma)


def compute_variance(h: Tensor, dims: tuple[int, ...]) -> Tensor:
    centered = h - h.mean(dims, keepdim=True)
    return centered.float().square().mean(dims)


class Block(nn.Module):
    """A residual block of two convolutions, with a scale and a shift between them.

    Scale and shift depend on the noise level. With `use_context`, they also depend on each
    channel's variance over the whole image, which reveals contrast, blur and the kind of noise.
    """

    def __init__(self, width: int, use_context: bool) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.modulation = nn.Linear(EMBEDDING_DIM, 2 * width)
        self.context = nn.Linear(width, 2 * width, bias=False) if use_context else None
        nn.init.zeros_(self.second.weight)  # a new block is the identity
        if self.context is not None:
            nn.init.zeros_(self.context.weight)

    def forward(self, h: Tensor, embedding: Tensor, shared: SharedVariances | None) -> Tensor:
        modulation = self.modulation(embedding)
        if self.context is not None:
            if shared is None:
                variance = compute_variance(h, dims=(2, 3))
            elif self in shared:
                variance = shared[self]
            else:
                variance = shared[self] = compute_variance(h, dims=(0, 2, 3))
            log_variance = (variance + 1e-5).log()
            modulation = modulation + self.context(log_variance / h.shape[1] ** 0.5)
        scale, shift = modulation[:, :, None, None].chunk(2, dim=1)
        residual = torch.addcmul(shift, self.first(h), 1 + scale)
        residual = self.second(F.silu(residual))
        return h.add(residual, alpha=RESIDUAL_SCALE)


class UNet(nn.Module):
    """`unet(noisy, sigma)` estimates the clean image.

    Args:
        widths: The number of channels at each level, from fine to coarse.
        use_context: Whether each block sees its channels' variance.
        degradation_std: The typical error, besides the noise, that the network must remove.
    """

    def __init__(
        self, widths: Sequence[int] = WIDTHS, use_context: bool = True, degradation_std: float = 0
    ) -> None:
        super().__init__()
        self.widths = list(widths)
        self.degradation_std = degradation_std
        self.embed = nn.Sequential(
            nn.Linear(1, EMBEDDING_DIM),
            nn.SiLU(),
            nn.Linear(EMBEDDING_DIM, EMBEDDING_DIM),
            nn.SiLU(),
        )
        self.downsample = nn.ModuleList([nn.Conv2d(3, widths[0], 5, stride=2, padding=2)])
        for fine, coarse in pairwise(widths):
            self.downsample.append(nn.Conv2d(fine, coarse, 3, stride=2, padding=1))
        self.down = nn.ModuleList(Block(width, use_context) for width in widths)
        self.up = nn.ModuleList(Block(width, use_context) for width in reversed(widths))
        # Each outputs four times the next level's channels, which become 2×2 pixels.
        self.upsample = nn.ModuleList()
        for coarse, fine in pairwise(reversed(widths)):
            self.upsample.append(nn.Conv2d(coarse, 4 * fine, 1))
        self.upsample.append(nn.Conv2d(widths[0], 4 * 3, 3, padding=1))

    def forward(
        self, noisy: Tensor, sigma: Tensor, shared: SharedVariances | None = None
    ) -> Tensor:
        """The scaling of Karras et al. (2022, Table 1) gives the layers unit variance at any σ."""
        embedding = self._embed_sigma(sigma)
        noisy_std = compute_noisy_std(sigma)
        feature_maps = self._encode(noisy / noisy_std, embedding, shared)
        correction = self._decode(feature_maps, embedding, shared, noisy.shape[2:])
        output_scale = compute_output_scale(sigma, self.degradation_std)
        return (IMAGE_STD / noisy_std) ** 2 * noisy + output_scale * correction

    def extract_features(self, x: Tensor, sigma: Tensor) -> list[Tensor]:
        """Return the encoder's feature maps [B,C,h,w] at 1/4 and 1/8 of the image's size."""
        embedding = self._embed_sigma(sigma)
        return self._encode(x / compute_noisy_std(sigma), embedding, None, level_count=3)[1:]

    def _embed_sigma(self, sigma: Tensor) -> Tensor:
        # Above σ = e³ = 20, the input is almost pure noise at every level.
        return self.embed(sigma.log().clamp_max(3).view(-1, 1))

    def _encode(
        self,
        h: Tensor,
        embedding: Tensor,
        shared: SharedVariances | None,
        level_count: int | None = None,
    ) -> list[Tensor]:
        feature_maps = []
        for index in range(level_count or len(self.widths)):
            h = self.down[index](self.downsample[index](h), embedding, shared)
            feature_maps.append(h)
        return feature_maps

    def _decode(
        self,
        feature_maps: list[Tensor],
        embedding: Tensor,
        shared: SharedVariances | None,
        size: torch.Size,
    ) -> Tensor:
        h = feature_maps.pop()
        for block, upsample in zip(self.up, self.upsample, strict=True):
            h = F.pixel_shuffle(upsample(block(h, embedding, shared)), 2)
            if feature_maps:
                skip = feature_maps.pop()
                h = skip + h[:, :, : skip.shape[2], : skip.shape[3]]  # an odd side was rounded up
        return h[:, :, : size[0], : size[1]]

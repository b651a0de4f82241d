"""Measure an image's noise, and remove it with one pass of a prior."""

import torch
from torch import Tensor

from gdalab.models.classifier import is_unsure
from gdalab.models.prior import Prior, compute_sigma
from gdalab.sampler import reverse_diffusion
from gdalab.utils.random import Generators, as_tensor, image_generators

MAX_TEXTURE_STD = 0.09  # `estimate_noise` finds at most this in clean photographs
# Brightness and two color differences, orthonormal.
OPPONENT_COLOR_MATRIX = [
    [3**-0.5, 3**-0.5, 3**-0.5],
    [2**-0.5, 0, -(2**-0.5)],
    [6**-0.5, -2 * 6**-0.5, 6**-0.5],
]


@torch.no_grad()
def denoise(
    prior: Prior,
    noisy: Tensor,
    std: Tensor | float,
    generators: Generators | None = None,
    min_std: float = 0,
) -> Tensor:
    """Remove Gaussian noise with one pass of a prior.

    Args:
        prior: What `load_prior` or `train_prior` returns.
        noisy: Images [B,3,H,W]. Their noise may reach outside [0,1].
        std: The noise's standard deviation: one number, or one for each image.
        generators: Draw any noise that is added. None seeds them from the pixels.
        min_std: Images with less noise get the missing part added first.

    Returns:
        The clean estimates [B,3,H,W] in [0,1].
    """
    noisy = noisy.to(prior.runtime.device)
    input_noise = std * noisy.new_ones(len(noisy))
    t = find_matching_level(prior.alpha_bar, input_noise.clamp_min(min_std))
    times = t.clamp_max(prior.max_level)[None]
    generators = generators or image_generators(noisy.clamp(0, 1), 0, "denoise")
    return next(reverse_diffusion(prior, noisy, times, generators, input_noise=input_noise)).x0


def psnr(x: Tensor, clean: Tensor) -> Tensor:
    """Compute the peak signal-to-noise ratio. Each 6 dB halves the error.

    Args:
        x: Images [B,3,H,W] in [0,1].
        clean: The images to compare them with.

    Returns:
        One ratio for each image [B], in dB.
    """
    return -10 * (x - clean).square().mean((1, 2, 3)).log10()


def estimate_noise(x: Tensor) -> Tensor:
    """Return standard deviations [B], from the energy of the finest diagonal Haar band.

    A median would ignore texture better, but also impulses and noise that varies with brightness.
    JPEG strips noise from color but not from brightness, so the noisiest color axis counts.
    """
    if min(x.shape[2:]) < 2:
        return x.new_zeros(len(x))
    blocks = to_opponent_colors(x).unfold(2, 2, 2).unfold(3, 2, 2)
    band = (blocks[..., 0, 0] - blocks[..., 0, 1] - blocks[..., 1, 0] + blocks[..., 1, 1]) / 2
    return band.square().mean((2, 3)).amax(1).sqrt()


def is_unsure_or_noisy(x: Tensor, logits: Tensor) -> Tensor:
    """Return [B] booleans. Noise can make a classifier confident and wrong."""
    return is_unsure(logits) | (estimate_noise(x) > MAX_TEXTURE_STD)


def find_matching_level(alpha_bar: Tensor, std: Tensor) -> Tensor:
    """Return the first level t whose noise, for an image in [0,1], reaches `std`."""
    level_stds = compute_sigma(alpha_bar) / 2
    return torch.searchsorted(level_stds, std.contiguous()).clamp_max(len(level_stds) - 1)


def to_opponent_colors(x: Tensor) -> Tensor:
    return (as_tensor(OPPONENT_COLOR_MATRIX, x) @ x.flatten(2)).unflatten(2, x.shape[2:])

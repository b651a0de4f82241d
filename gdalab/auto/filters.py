"""Classical image filters on batches [B,3,H,W] in [0,1]. None needs to know the corruption."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur

from gdalab.models.preprocess import resize

MIN_VALUE_RANGE = 0.02  # stretching a narrower range would only amplify rounding errors


def stretch_contrast(x: Tensor, *, per_channel: bool = True, cutoff: float = 0.005) -> Tensor:
    """Stretch each image's values to fill [0,1].

    Args:
        x: The images.
        per_channel: Stretch each channel separately, which also changes the color balance.
        cutoff: The fraction of the values that is clipped at each end.

    Returns:
        The stretched images. A constant image is unchanged.
    """
    values = x.flatten(2) if per_channel else x.flatten(1)[:, None]
    count = int(cutoff * values.shape[2]) + 1
    low = values.topk(count, largest=False, sorted=False).values.amax(2)[..., None, None]
    high = values.topk(count, sorted=False).values.amin(2)[..., None, None]
    stretched = (x - low) / (high - low).clamp_min(MIN_VALUE_RANGE)
    return torch.where(high > low, stretched.clamp(0, 1), x)


def apply_median_filter(x: Tensor) -> Tensor:
    """Apply a 3×3 median filter, to one channel at a time to limit memory use."""
    return torch.cat([_filter_channel(channel) for channel in x.split(1, dim=1)], dim=1)


def _filter_channel(channel: Tensor) -> Tensor:
    """Compute 3×3 medians without a full sort.

    Once a window's three columns are sorted, its median is the median of the largest minimum, the
    middle median and the smallest maximum.
    """
    padded = F.pad(channel, (1, 1, 1, 1), mode="replicate")
    minima, medians, maxima = _sort_neighbors(padded, dim=2)
    _, _, largest_minimum = _sort_neighbors(minima, dim=3)
    _, middle_median, _ = _sort_neighbors(medians, dim=3)
    smallest_maximum, _, _ = _sort_neighbors(maxima, dim=3)
    _, median, _ = _sort_triple(largest_minimum, middle_median, smallest_maximum)
    return median


def _sort_neighbors(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort every three consecutive values along `dim`."""
    return _sort_triple(*x.unfold(dim, 3, 1).unbind(-1))


def _sort_triple(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = a.minimum(b), a.maximum(b)
    return low.minimum(c), c.clamp(low, high), high.maximum(c)


def apply_gaussian_blur(x: Tensor, std: float) -> Tensor:
    """Apply a separable Gaussian blur with a standard deviation of `std` pixels."""
    radius = min(int(3 * std), min(x.shape[2:]) - 1)
    kernel_size = 2 * radius + 1
    x = gaussian_blur(x, [kernel_size, 1], [std])
    return gaussian_blur(x, [1, kernel_size], [std])


def zoom_out(x: Tensor, scale: float) -> Tensor:
    """Downscale each image by `scale`, and pad it to its original size with its mean color."""
    height = max(1, round(x.shape[2] * scale))
    width = max(1, round(x.shape[3] * scale))
    pad_y, pad_x = x.shape[2] - height, x.shape[3] - width
    padding = (pad_x // 2, pad_x - pad_x // 2, pad_y // 2, pad_y - pad_y // 2)
    mean = x.mean((2, 3), keepdim=True)
    return (F.pad(resize(x, height, width) - mean, padding) + mean).clamp(0, 1)

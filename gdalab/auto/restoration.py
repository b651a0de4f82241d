"""`restore_images`: undo unknown damage with one pass of a network. It needs no classifier."""

import functools
import itertools
from typing import TypeGuard

import torch
from torch import Tensor

from gdalab.data.images import check_batch
from gdalab.models.prior import Prior, TrainedPrior
from gdalab.models.prior_factory import PriorSource, resolve_prior
from gdalab.models.unet import SharedVariances
from gdalab.utils.device import Runtime
from gdalab.utils.errors import GdalabError

SIGMA = 0.02  # within DEGRADED_SIGMAS, the levels at which the network learned to restore
# A tile is computed with a margin, which is then discarded. Both are multiples of the stride.
TILE_SIZE, TILE_MARGIN = 768, 64
MAX_PASS_PIXELS = (TILE_SIZE + 2 * TILE_MARGIN) ** 2
CHUNK_PIXELS = 4 * 224**2  # on a CPU, larger chunks leave the cache
CONTEXT_CROP_SIZE, CONTEXT_GRID_SIZE = 160, 5


@torch.no_grad()
def restore_images(
    x: Tensor,
    prior: PriorSource = "restoration",
    *,
    device: str | torch.device | None = None,
    precision: str | None = None,
) -> Tensor:
    """Undo noise, blur, compression, haze and wrong exposure in photographs, for any model.

    The network isn't told what the damage is. It learned to return images that models read well,
    and may invent texture, so the result is no evidence of what the scene held.

    Args:
        x: Images [B,3,H,W] in [0,1], of any size. Large ones are restored in tiles.
        prior: "restoration", or a prior from `train_prior(degrade=True)`, by path or loaded.
        device: Where a prior that isn't loaded yet runs. None takes a GPU if there is one.
        precision: "fp32", "bf16" or "fp16". None takes the fastest that the device has.

    Returns:
        The restored images, with the shape and the device of `x`.

    Example:
        >>> restored = gdalab.restore_images(gdalab.corrupt(gdalab.load_sample("cat"), "fog"))
    """
    x = check_batch(x)
    if not isinstance(prior, Prior):
        prior = resolve_prior(prior, Runtime.choose(device, precision))
    if not can_restore(prior):
        raise GdalabError(
            f"prior must be restoration or come from train_prior(degrade=True), got {prior.name}."
        )
    pixel_count = x.shape[2:].numel()
    restored = torch.empty_like(x)
    if pixel_count > MAX_PASS_PIXELS:
        for image, output in zip(x.split(1), restored.split(1), strict=True):
            _restore_in_tiles(prior, image, output)
        return restored
    chunk_size = prior.runtime.get_chunk_size(max(1, CHUNK_PIXELS // pixel_count))
    for chunk, output in zip(x.split(chunk_size), restored.split(chunk_size), strict=True):
        output.copy_(_run_network(prior, chunk))
    return restored


def can_restore(prior: Prior) -> TypeGuard[TrainedPrior]:
    """Whether `prior` was trained with `degrade=True`."""
    return isinstance(prior, TrainedPrior) and prior.unet.degradation_std > 0


def _run_network(prior: TrainedPrior, x: Tensor, shared: SharedVariances | None = None) -> Tensor:
    x = x.to(prior.runtime.device, memory_format=torch.channels_last)
    network = functools.partial(prior.unet, shared=shared)
    estimate = prior.runtime.run(network, 2 * x - 1, x.new_full((len(x),), SIGMA))
    return ((estimate + 1) / 2).clamp(0, 1)


def _restore_in_tiles(prior: TrainedPrior, image: Tensor, output: Tensor) -> None:
    """Write the restored `image` [1,3,H,W] into `output`.

    The network judges the damage from its channels' variances. A tile of clear sky would resemble
    fog, so all tiles use the variances of a grid of crops from the whole image.
    """
    shared: SharedVariances = {}
    _run_network(prior, _crop_grid(image), shared)
    height, width = image.shape[2:]
    for top, left in itertools.product(range(0, height, TILE_SIZE), range(0, width, TILE_SIZE)):
        bottom, right = top + TILE_SIZE, left + TILE_SIZE
        top_margin, left_margin = min(top, TILE_MARGIN), min(left, TILE_MARGIN)
        rows = slice(top - top_margin, bottom + TILE_MARGIN)
        columns = slice(left - left_margin, right + TILE_MARGIN)
        tile = _run_network(prior, image[:, :, rows, columns], shared)
        tile = tile[:, :, top_margin:, left_margin:]
        output[:, :, top:bottom, left:right] = tile[:, :, :TILE_SIZE, :TILE_SIZE]


def _crop_grid(image: Tensor) -> Tensor:
    """Return evenly spaced crops of `image` [1,3,H,W] as a batch."""
    for dim in (2, 3):
        size = min(CONTEXT_CROP_SIZE, image.shape[dim])
        stride = max(1, (image.shape[dim] - size) // (CONTEXT_GRID_SIZE - 1))
        image = image.unfold(dim, size, stride)
    return image[0].flatten(1, 2).transpose(0, 1)

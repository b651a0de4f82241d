"""The 15 corruptions of Hendrycks and Dietterich (2019), at any image size."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from gdalab.data.corruptions import functions
from gdalab.data.corruptions.constants import TABLES
from gdalab.data.images import check_batch, from_uint8, is_thumbnail, to_uint8
from gdalab.utils.errors import GdalabError, check_integer, check_name
from gdalab.utils.random import image_generators

SEVERITY_COUNT = 5
IMAGENET_C_JPEG_QUALITY = 85
# The longest side in pixels that cv2.remap and the JPEG encoder accept.
MAX_SIDES = {"elastic_transform": 32_766, "jpeg_compression": 65_500}

# Name: (group, function). The order determines each image's corruption in a "mixed" stream.
_REGISTRY: dict[str, tuple[str, Callable[..., np.ndarray]]] = {
    "gaussian_noise": ("noise", functions.add_gaussian_noise),
    "shot_noise": ("noise", functions.add_shot_noise),
    "impulse_noise": ("noise", functions.add_impulse_noise),
    "defocus_blur": ("blur", functions.apply_defocus_blur),
    "glass_blur": ("blur", functions.apply_glass_blur),
    "motion_blur": ("blur", functions.apply_motion_blur),
    "zoom_blur": ("blur", functions.apply_zoom_blur),
    "snow": ("weather", functions.add_snow),
    "frost": ("weather", functions.add_frost),
    "fog": ("weather", functions.add_fog),
    "brightness": ("weather", functions.increase_brightness),
    "contrast": ("digital", functions.reduce_contrast),
    "elastic_transform": ("digital", functions.apply_elastic_transform),
    "pixelate": ("digital", functions.pixelate_image),
    "jpeg_compression": ("digital", functions.apply_jpeg_compression),
}
CORRUPTIONS = tuple(_REGISTRY)
GROUPS = {name: group for name, (group, _) in _REGISTRY.items()}


def corrupt(
    x: Tensor,
    name: str,
    severity: int = 3,
    seed: int = 0,
    *,
    table: str | None = None,
    jpeg: bool = False,
) -> Tensor:
    """Apply an ImageNet-C or CIFAR-C corruption to a batch.

    Args:
        x: A float tensor [B,3,H,W] in [0,1].
        name: One of `gdalab.CORRUPTIONS`. "frost" downloads 2 MB of textures on first use.
        severity: An integer from 1 (mildest) to 5.
        seed: Combined with each image's pixels, so a result is independent of the batch.
        table: The severity constants, "cifar" or "imagenet". None uses "cifar" for images of up
            to 64 px, and "imagenet" for larger ones.
        jpeg: Re-encode the result as JPEG at quality 85, like the files of ImageNet-C.

    Returns:
        A float32 tensor with the shape and the device of `x`, quantized to 8 bits.

    Example:
        >>> noisy = gdalab.corrupt(gdalab.load_sample("cat"), "gaussian_noise", severity=3)
    """
    x = check_batch(x)
    table = table or get_table_name(*x.shape[2:])
    check_name("corruption", name, CORRUPTIONS)
    check_name("table", table, TABLES)
    check_integer("severity", severity, high=SEVERITY_COUNT)
    for step in (name, "jpeg_compression") if jpeg else (name,):
        if step in MAX_SIDES and max(x.shape[2:]) > MAX_SIDES[step]:
            raise GdalabError(
                f"{step} accepts sides of up to {MAX_SIDES[step]:,} px, got shape {list(x.shape)}."
            )
    _, apply_corruption = _REGISTRY[name]
    constants = TABLES[table][name][severity - 1]
    if not isinstance(constants, tuple):
        constants = (constants,)

    results = []
    for pixels, rng in zip(to_uint8(x), image_generators(x, seed, name), strict=True):
        image = apply_corruption(pixels / np.float32(255), rng, *constants)
        # Truncate like the reference implementation. The epsilon absorbs float32 rounding error,
        # which would otherwise decrement unchanged pixels.
        result = (image.clip(0, 1) * 255 + 1e-3).astype(np.uint8)
        if jpeg:
            result = functions.reencode_jpeg(result, IMAGENET_C_JPEG_QUALITY)
        results.append(result)
    return from_uint8(np.stack(results)).to(x.device)


def get_table_name(height: int, width: int) -> str:
    """Return the default table of severity constants for an image size."""
    return "cifar" if is_thumbnail(height, width) else "imagenet"

"""The augmentation of CoTTA and ROID: one random color and affine change for a whole batch."""

import math

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from gdalab.augmentations import warp_images

# Each operation, and the range of its argument.
COLOR_OPERATIONS = (
    (TF.adjust_brightness, 0.6, 1.4),
    (TF.adjust_contrast, 0.7, 1.3),
    (TF.adjust_saturation, 0.5, 1.5),
    (TF.adjust_hue, -0.06, 0.06),
    (TF.adjust_gamma, 0.7, 1.3),
)


def jitter_batch(x: Tensor, rng: np.random.Generator, padding: str) -> Tensor:
    """Change the colors, rotate, scale, shift and, half of the time, mirror a batch.

    Args:
        x: Images [B,3,H,W] in [0,1].
        rng: The source of the one set of parameters that all images share.
        padding: What fills the corners: "border" or "reflection".

    Returns:
        The augmented images [B,3,H,W] in [0,1].
    """
    for index in rng.permutation(len(COLOR_OPERATIONS)):
        operation, low, high = COLOR_OPERATIONS[index]
        x = operation(x, rng.uniform(low, high))
    angle = math.radians(rng.uniform(-15, 15))
    scale = rng.uniform(0.9, 1.1)
    shift_x, shift_y = rng.uniform(-1 / 4, 1 / 4, 2)  # an eighth of the side, which spans 2
    mirror = rng.choice([-1, 1])
    cos, sin = math.cos(angle) / scale, math.sin(angle) / scale
    aspect = x.shape[3] / x.shape[2]
    matrix: list[list[float]] = [
        [mirror * cos, -sin / aspect, shift_x],
        [mirror * sin * aspect, cos, shift_y],
        [0, 0, 1],
    ]
    return warp_images(x, np.tile(matrix, (len(x), 1, 1)), padding).clamp(0, 1)

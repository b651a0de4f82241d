"""Differentiable resizing, cropping and normalization of tensors, matching Pillow's results."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from PIL import Image
from torch import Tensor

from gdalab.data.images import STANDARD_SIZE, compute_resized_side, load_image, resize_and_crop
from gdalab.models.resampling import AxisResize, resample
from gdalab.utils.errors import GdalabError, GdalabWarning
from gdalab.utils.random import as_tensor

Channels = Literal["rgb", "bgr", "gray"]
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # Pillow's conversion from RGB to grayscale
MAX_PRESIZED_SIDE = 512  # a square image up to this size is assumed to be sized for its model
MAX_ASPECT_RATIO = 16  # `limit_short_side` bounds the area of a narrower image instead
MIN_PADDED_SIDE = 16  # networks pad a shorter side, so its cost doesn't fall any further
NO_SIZE_WARNING = (
    "The classifier has no input size, so large images are resized and center-cropped to 224 px. "
    "Pass size= or transform= to load_classifier to choose."
)


# Stored runs hold a hash of this class's repr. Keep its name, and its fields' names and order.
@dataclass(frozen=True)
class Preprocess:
    """Resizes the shorter side to `size / crop`, center-crops to `size`, and normalizes.

    Args:
        size: The side of the network's input in pixels. None disables resizing and cropping.
        crop: The fraction of the shorter side that the center crop keeps.
        kernel: The interpolation, "bicubic" or "bilinear".
        mean: The mean to subtract from each channel.
        std: The standard deviation to divide each channel by.
        squash: Whether to resize both sides to `size / crop`, ignoring the aspect ratio.
        channels: The network's input channels: "rgb", "bgr" or "gray".
        size_is_assumed: Whether `size` is only the architecture's default. Smaller images then
            raise an error, since a fine-tuned model may be trained at their size.
    """

    size: int | None = None
    crop: float = 1.0
    kernel: str = "bicubic"
    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)
    squash: bool = False
    channels: Channels = field(default="rgb", repr=False)
    size_is_assumed: bool = field(default=False, repr=False)

    def __call__(self, x: Tensor) -> Tensor:
        """Convert images `x` [B,3,H,W] in [0,1] to the network's input."""
        return self.normalize(self.fit(x))

    def normalize(self, x: Tensor) -> Tensor:
        """Convert the channels of images `x`, subtract `mean` and divide by `std`."""
        if self.channels == "bgr":
            x = x.flip(1)
        if self.channels == "gray":
            x = (x * as_tensor(LUMA_WEIGHTS, x).view(3, 1, 1)).sum(1, keepdim=True)
        mean = as_tensor(self.mean, x).view(-1, 1, 1)
        std = as_tensor(self.std, x).view(-1, 1, 1)
        return (x - mean) / std

    def fit(self, x: Tensor) -> Tensor:
        """Resize and crop `x`. Images of the input size are unchanged, as ImageNet-C requires."""
        height, width = x.shape[2:]
        if self.size is None or height == width == self.size:
            return x
        short_side = min(height, width)
        if self.size_is_assumed and max(height, width) < self.size:
            raise GdalabError(
                "This model has a new head, so its input size is unknown: it may be this image's "
                f"{short_side} px or its architecture's {self.size} px. "
                "Pass size= or transform= to load_classifier."
            )
        resized_short_side = compute_resized_side(self.size, self.crop)
        axes = []
        for side in (height, width):
            if self.squash:
                resized_side = resized_short_side
            else:
                resized_side = int(resized_short_side * side / short_side)
            offset = round((resized_side - self.size) / 2)
            axes.append(AxisResize(side, resized_side, self.size, offset, self.kernel))
        return resample(x, axes[0], axes[1], like_pillow=True)

    def fit_pil_image(self, image: Image.Image) -> Tensor:
        """Resize and crop `image` with Pillow, which avoids a float copy of a large image."""
        if self.size is not None:
            image = resize_and_crop(image, self.size, self.crop, self.kernel, self.squash)
        return load_image(image, None)

    def frame_image(self, image: Image.Image) -> Tensor:
        """Convert `image` to the input [1,3,H,W] of an adaptation method.

        A large image is resized and cropped. A small one is not upsampled, since that would blur
        its noise.
        """
        if max(image.size) < (self.size or STANDARD_SIZE + 1):
            return load_image(image, None)
        if self.size is not None or image.width == image.height <= MAX_PRESIZED_SIDE:
            return self.fit_pil_image(image)
        warnings.warn(NO_SIZE_WARNING, GdalabWarning, stacklevel=1)
        return load_image(image, min(STANDARD_SIZE, *image.size))

    def for_fitted_images(self) -> "Preprocess":
        """Return a preprocessing that doesn't crop the results of `fit` or `frame_image` again."""
        return self

    def with_size(self, size: int) -> "Preprocess":
        """Return a preprocessing with this normalization, input size `size` and `crop` 1."""
        return replace(self, size=size, crop=1.0, size_is_assumed=False)

    def crop_padding(self, maps: Tensor, height: int, width: int) -> Tensor:
        """Remove from `maps` [B,h,w] any padding added to an image of `height` and `width`."""
        return maps

    def get_visible_region(self, height: int, width: int) -> tuple[slice, slice]:
        """Return the rows and the columns that `fit` keeps of an image of `height` and `width`."""
        if self.size is None or height == width == self.size:
            return slice(0, height), slice(0, width)
        short_side = min(height, width)
        row_count = max(1, round(self.crop * (height if self.squash else short_side)))
        column_count = max(1, round(self.crop * (width if self.squash else short_side)))
        top = (height - row_count) // 2
        left = (width - column_count) // 2
        return slice(top, top + row_count), slice(left, left + column_count)


def resize(x: Tensor, height: int, width: int, kernel: str = "bicubic") -> Tensor:
    """Resize with antialiasing, as matrix products, which are differentiable on every device.

    Args:
        x: A tensor [...,H,W].
        height: The output's height.
        width: The output's width.
        kernel: The interpolation, "bicubic" or "bilinear".

    Returns:
        A tensor [...,height,width]. Bicubic interpolation can exceed the range of `x`.
    """
    rows = AxisResize(x.shape[-2], height, height, 0, kernel)
    columns = AxisResize(x.shape[-1], width, width, 0, kernel)
    return resample(x, rows, columns)


def resize_image(x: Tensor, height: int, width: int) -> Tensor:
    """Resize images `x` to `height` and `width`, and clamp them to [0,1]."""
    return x if x.shape[2:] == (height, width) else resize(x, height, width).clamp_(0, 1)


def limit_short_side(x: Tensor, side: int) -> Tensor:
    """Downscale images `x` if their shorter side exceeds `side`, and bound their area too."""
    height, width = x.shape[2:]
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        return limit_area(x, MAX_ASPECT_RATIO * side**2)
    scale = min(1, side / min(height, width))
    return resize_image(x, round(height * scale), round(width * scale))


def limit_area(x: Tensor, pixels: int) -> Tensor:
    """Downscale images `x` if their area exceeds `pixels`.

    The aspect ratio is kept, unless the shorter side would fall below MIN_PADDED_SIDE.
    """
    height, width = x.shape[2:]
    scale = min(1, math.sqrt(pixels / (height * width)))
    max_side = pixels // MIN_PADDED_SIDE
    height, width = (max(1, min(int(side * scale), max_side)) for side in (height, width))
    return resize_image(x, height, width)

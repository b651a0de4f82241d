"""Use a torchvision, timm or Hugging Face transform as a model's preprocessing.

The transform itself produces the network's input. This module runs it on synthetic images to
measure its normalization and its crop, which gradients and heat maps depend on.
"""

import functools
import itertools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import Compose
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from gdalab.data.images import MAX_PIXELS, load_image, to_pil
from gdalab.models.preprocess import LUMA_WEIGHTS, Channels, Preprocess, resize
from gdalab.models.resampling import KERNELS, AxisResize, resample
from gdalab.utils.errors import GdalabError, ImageError, get_first_line
from gdalab.utils.random import seed_global_rngs
from gdalab.utils.tracing import run_untraced

Pipeline = Callable[[Image.Image], Tensor]  # maps an RGB image to the network's input
Region = tuple[slice, slice]  # rows and columns

PROBE_IMAGE_SIZES = ((320, 240), (600, 800))  # width and height
PIXEL_TOLERANCE = 1e-5  # far below one 8-bit level
RESAMPLING_TOLERANCE = 2.5 / 255  # each of two passes may round to an adjacent 8-bit level
DETERMINISM_TRIAL_COUNT = 30  # detects a step of probability 0.1 in about 96% of cases


# Stored runs hold a hash of this class's repr. Keep its name, and its fields' names and order.
@dataclass(frozen=True, kw_only=True)
class OwnTransform(Preprocess):
    """A Preprocess that runs a transform. `wrap_transform` measures the inherited fields.

    Args:
        pipeline: The transform, without `final_steps`.
        shape: The height and width of its output. None if they depend on the input.
        colours_only: Whether it only normalizes, as `mean` and `std` describe.
        keeps_shape: Whether an image whose height and width equal `shape` is only normalized.
        final_steps: Steps that follow the normalization, such as flattening.
    """

    pipeline: Pipeline = field(repr=False)
    shape: tuple[int, ...] | None
    colours_only: bool = False
    keeps_shape: bool = False
    final_steps: Sequence[Callable[[Tensor], Tensor]] = field(default=(), repr=False)

    def __call__(self, x: Tensor) -> Tensor:
        x = super().__call__(x)
        for step in self.final_steps:
            if torch.compiler.is_exporting():  # a loop would fix the batch size
                x = torch.vmap(step)(x)
            else:
                x = torch.stack([step(image) for image in x])
        return x

    def __getstate__(self) -> bytes:
        """Serialize with cloudpickle, since pickle rejects the lambdas that transforms hold."""
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __deepcopy__(self, memo: dict[int, Any]) -> "OwnTransform":
        return self  # immutable

    def fit(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        if self._only_normalizes(height, width):
            return x
        if torch.compiler.is_exporting():  # a graph can't call Pillow
            axes = run_untraced(_measure_resampling, self, int(height), int(width))
            return resample((255 * x).round() / 255, *axes, like_pillow=True)
        fitted = torch.cat([self.fit_pil_image(to_pil(image)) for image in x]).to(x.device)
        if not x.requires_grad:
            return fitted
        # Straight-through estimator: Pillow's values, with the gradient of a bilinear resize.
        rows, columns = self.get_visible_region(height, width)
        content = fitted[..., *_measure_content_region(self, height, width)]
        resized = resize(x[..., rows, columns], content.shape[2], content.shape[3], "bilinear")
        content += resized - resized.detach()
        return fitted

    def fit_pil_image(self, image: Image.Image) -> Tensor:
        """Run the transform on `image`, and invert its normalization."""
        if self.size and self.size**2 * max(image.size) > MAX_PIXELS * min(image.size):
            raise ImageError(
                f"An image of {image.width}×{image.height} px is too narrow for transform: "
                f"resizing its shorter side to {self.size} px exceeds {MAX_PIXELS:,} pixels."
            )
        mean = torch.tensor(self.mean).view(-1, 1, 1)
        std = torch.tensor(self.std).view(-1, 1, 1)
        x = (self.pipeline(image) * std + mean).expand(3, -1, -1)[None]
        return x.flip(1) if self.channels == "bgr" else x

    def frame_image(self, image: Image.Image) -> Tensor:
        if self.shape is None:
            return load_image(image, None)
        return super().frame_image(image).clamp(0, 1)

    def for_fitted_images(self) -> Preprocess:
        return replace(self, keeps_shape=True)

    def with_size(self, size: int) -> Preprocess:
        if self.final_steps:
            return self
        return Preprocess(size, mean=self.mean, std=self.std, channels=self.channels)

    def crop_padding(self, maps: Tensor, height: int, width: int) -> Tensor:
        if self.shape is None or self._only_normalizes(height, width):
            return maps
        padded = resize(maps, self.shape[0], self.shape[1], "bilinear")
        return padded[..., *_measure_content_region(self, height, width)]

    def get_visible_region(self, height: int, width: int) -> Region:
        if self._only_normalizes(height, width):
            return slice(0, height), slice(0, width)
        region = _measure_crop_region(self, height, width)
        if region is None:
            raise GdalabError(
                "transform does more than resize, crop and pad, so it is not differentiable. "
                "Move its other steps into your module, or apply them to the images beforehand."
            )
        return region

    def _only_normalizes(self, height: int, width: int) -> bool:
        return self.colours_only or (self.keeps_shape and (height, width) == self.shape)


def wrap_transform(transform: Any, image_mode: str = "RGB") -> OwnTransform:
    """Measure a transform, and wrap it as a Preprocess.

    Args:
        transform: A deterministic function from a PIL image to a tensor, or a Hugging Face image
            processor.
        image_mode: The PIL mode of the images that it receives: "RGB", or "L" for grayscale.

    Returns:
        A preprocessing with the same output as `transform`.
    """
    transform_type = type(transform)
    is_compose = transform_type.__name__ == "Compose" and "torchvision" in transform_type.__module__
    steps = list(transform.transforms) if is_compose else [transform]
    # Find the longest prefix of the steps that ends in a normalized image.
    for step_count in range(len(steps), 0, -1):
        prefix = transform if step_count == len(steps) else Compose(steps[:step_count])
        with seed_global_rngs(0):
            preprocess = _measure_pipeline(_make_pipeline(prefix, image_mode))
        if preprocess is not None:
            return replace(preprocess, final_steps=tuple(steps[step_count:]))
    raise GdalabError(
        "transform must map an image to a tensor [C,H,W], with the same normalization for every "
        "image. Move any other steps into your module's forward."
    )


def _make_pipeline(transform: Any, image_mode: str) -> Pipeline:
    """Try each input type on `transform`: a PIL image, then a uint8 and a float tensor."""
    probe = _create_noise_image(*PROBE_IMAGE_SIZES[0])
    pipelines, outputs, errors = [], [], []
    for convert in (Image.Image.copy, pil_to_tensor, to_tensor):
        pipeline = functools.partial(_run_transform, transform, convert, image_mode)
        try:
            outputs.append(pipeline(probe))
        except Exception as error:  # user code may raise any exception
            errors.append(get_first_line(error))
            continue
        if not errors:
            return pipeline
        pipelines.append(pipeline)
    if not pipelines:
        raise GdalabError(f"transform must map a PIL image to a tensor ({errors[0]}).")
    if (outputs[0] - outputs[-1]).abs().mean() > 0.1 * outputs[0].std():
        raise GdalabError(
            "transform accepts both uint8 and float tensors, with different results: "
            "start it with ToTensor() for [0,1] or PILToTensor() for 0 to 255."
        )
    return pipelines[0]


def _run_transform(
    transform: Any, convert: Callable[[Image.Image], Any], image_mode: str, image: Image.Image
) -> Tensor:
    image = convert(image.convert(image_mode))
    if hasattr(transform, "model_input_names"):  # a Hugging Face image processor
        return transform(images=image, return_tensors="pt")["pixel_values"][0].float()
    return torch.as_tensor(transform(image)).as_subclass(Tensor).float()


def _measure_pipeline(pipeline: Pipeline) -> OwnTransform | None:
    """Return None unless `pipeline` outputs an image with a fixed per-channel normalization."""
    images = [_create_noise_image(width, height) for width, height in PROBE_IMAGE_SIZES]
    output, other_output = pipeline(images[0]), pipeline(images[1])
    for _ in range(DETERMINISM_TRIAL_COUNT):
        if not pipeline(images[0]).equal(output):
            raise GdalabError("transform is random. Pass the one that you evaluate with.")
    if output.ndim != 3 or len(output) not in (1, 3):
        return None

    black = _measure_color(pipeline, "black")
    white = _measure_color(pipeline, "white")
    red = _measure_color(pipeline, "red")
    std = 1 / (white - black)
    shape = tuple(output.shape[1:]) if output.shape == other_output.shape else None
    preprocess = OwnTransform(
        size=min(shape) if shape else None,
        mean=tuple((-black * std).tolist()),
        std=tuple(std.tolist()),
        channels=_detect_channels((red - black) * std),
        pipeline=pipeline,
        shape=shape,
    )
    # Denormalized pixels must be near [0,1]; float resizing overshoots slightly. NaN also fails.
    if not (preprocess.fit_pil_image(images[0]) - 0.5).abs().max() < 0.8:
        return None
    if shape is None:
        only_normalizes = all(_preserves_image(preprocess, image) for image in images)
        return replace(preprocess, colours_only=only_normalizes)
    side = 1000
    region = _measure_crop_region(preprocess, side, side)
    crop = 1.0 if region is None else (region[0].stop - region[0].start) / side
    keeps_shape = _preserves_image(preprocess, _create_noise_image(shape[1], shape[0]))
    return replace(preprocess, crop=crop, keeps_shape=keeps_shape)


def _create_noise_image(width: int, height: int) -> Image.Image:
    """Any resizing or color change alters random pixels."""
    pixels = np.random.default_rng(0).integers(30, 200, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def _measure_color(pipeline: Pipeline, color: str) -> Tensor:
    """Return the center pixel of the output for an image of one `color`."""
    output = pipeline(Image.new("RGB", PROBE_IMAGE_SIZES[0], color)).double()
    return output[:, output.shape[1] // 2, output.shape[2] // 2]


def _detect_channels(red: Tensor) -> Channels:
    """`red` is the denormalized output for pure red."""
    if len(red) == 1 or (red - LUMA_WEIGHTS[0]).abs().max() < 0.01:
        return "gray"
    return "bgr" if red[2] > red[0] else "rgb"


def _preserves_image(preprocess: OwnTransform, image: Image.Image) -> bool:
    original = load_image(image, None)
    fitted = preprocess.fit_pil_image(image)
    return original.shape == fitted.shape and bool(
        (original - fitted).abs().max() < PIXEL_TOLERANCE
    )


@functools.lru_cache(maxsize=64)
def _measure_crop_region(preprocess: OwnTransform, height: int, width: int) -> Region | None:
    """Return the input region that the transform keeps, or None if it warps the image.

    For a linear ramp from 0 to 1 along one axis, each output value equals its source coordinate.
    A line fitted to the output therefore gives the offset and the extent of the crop.
    """
    ramps = np.meshgrid(_get_pixel_centers(height), _get_pixel_centers(width), indexing="ij")
    content_region = _measure_content_region(preprocess, height, width)
    slices = []
    for axis, side in enumerate((height, width)):
        other_axis = 1 - axis
        image = Image.fromarray((255 * ramps[axis]).round().astype(np.uint8)).convert("RGB")
        output = preprocess.fit_pil_image(image)[0, 0, *content_region].numpy()
        coordinates = _get_pixel_centers(output.shape[axis])
        margin = len(coordinates) // 8  # resizing distorts the edges
        interior = slice(margin, len(coordinates) - margin)
        extent, offset = np.polyfit(coordinates[interior], output.mean(other_axis)[interior], 1)
        expected = np.expand_dims(offset + extent * coordinates, other_axis)
        if extent <= 0 or np.abs(output - expected).mean() > 0.01 + 0.25 / side:
            return None
        start = max(0, round(offset * side))
        stop = min(side, round((offset + extent) * side))
        slices.append(slice(start, stop))
    return slices[0], slices[1]


@functools.lru_cache(maxsize=64)
def _measure_content_region(preprocess: OwnTransform, height: int, width: int) -> Region:
    """Return the region of the transform's output that is not padding."""
    black = preprocess.fit_pil_image(Image.new("RGB", (width, height), "black"))
    white = preprocess.fit_pil_image(Image.new("RGB", (width, height), "white"))
    is_content = (white - black)[0, 0] > 0.5
    rows = is_content.any(1).nonzero()[:, 0]
    columns = is_content.any(0).nonzero()[:, 0]
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)


def _measure_resampling(
    preprocess: OwnTransform, height: int, width: int
) -> tuple[AxisResize, AxisResize]:
    """Return the operations on rows and columns that reproduce the transform at one input size."""
    image = _create_noise_image(width, height)
    x = load_image(image, None)
    region = _measure_crop_region(preprocess, height, width)
    if region is not None:
        rows = _measure_axis(preprocess, x, -2, region[0])
        columns = _measure_axis(preprocess, x, -1, region[1])
        actual = preprocess.normalize(resample(x, rows, columns, like_pillow=True))
        expected = preprocess.normalize(preprocess.fit_pil_image(image))
        error = (actual - expected) * torch.tensor(preprocess.std).view(-1, 1, 1)
        if error.abs().max() < RESAMPLING_TOLERANCE:
            return rows, columns
    raise GdalabError(
        f"transform can't be exported for images of {height}×{width} px: it does more than a "
        "bilinear or bicubic resize, a center crop and a normalization. Load the model with only "
        "the normalization as transform=, and apply the other steps before the exported program."
    )


def _measure_axis(preprocess: OwnTransform, noise: Tensor, dim: int, visible: slice) -> AxisResize:
    """Return the resize and center crop that best match the transform on stripes along `dim`."""
    other_dim = -1 if dim == -2 else -2
    profile = noise[:, :1].narrow(other_dim, 0, 1)
    stripes = to_pil(profile.expand_as(noise))
    expected = preprocess.fit_pil_image(stripes)[:, :1].narrow(other_dim, 0, 1)
    input_size, output_size = noise.shape[dim], expected.shape[dim]
    # Each end of `visible` is accurate to one pixel.
    visible_size = visible.stop - visible.start
    min_size = max(output_size, output_size * input_size // (visible_size + 2))
    max_size = output_size * input_size // max(visible_size - 2, 1) + 1
    candidates = []
    for resized_size, kernel in itertools.product(range(min_size, max_size + 1), KERNELS):
        margin = resized_size - output_size
        for offset in {margin // 2, (margin + 1) // 2}:  # libraries round in either direction
            candidates.append(AxisResize(input_size, resized_size, output_size, offset, kernel))
    return min(candidates, key=lambda axis: float((axis.apply(profile, dim) - expected).norm()))


def _get_pixel_centers(pixel_count: int) -> np.ndarray:
    """Return the centers of `pixel_count` pixels that span [0,1]."""
    return (np.arange(pixel_count) + 0.5) / pixel_count

"""Convert files, arrays and tensors to gdalab's image format: float [B,3,H,W] in [0,1]."""

import io
import math
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pillow_heif
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from gdalab.data.limits import MAX_PIXELS, RANGE_TOLERANCE, check_pixel_count, check_size
from gdalab.data.tiff import TiffImage, is_tiff, open_tiff
from gdalab.utils.errors import GdalabError, ImageError, check_number, get_first_line

pillow_heif.register_heif_opener()

MAX_WORKING_PIXELS = 640 * 640  # methods that modify an image downscale larger ones to this area
MAX_THUMBNAIL_SIZE = 64
STANDARD_SIZE = 224
ImageFile = str | os.PathLike[str] | bytes | bytearray | memoryview
ImageSource = ImageFile | Image.Image | np.ndarray | Tensor

_MAX_12_BIT_VALUE = 4095
_CHANNEL_COUNTS = (1, 3, 4)
_COLOR_INFO_KEYS = ("icc_profile", "transparency")
_PIXEL_LIMIT_LOCK = threading.RLock()  # Pillow's limit is global, and the app reads in a thread


def load_image(
    source: ImageSource, size: int | None = STANDARD_SIZE, *, crop: float = 1.0
) -> Tensor:
    """Load an image, or a batch that is an array, in gdalab's image format.

    EXIF orientation and color profiles are applied, and transparency is composited over white.
    A TIFF file has one image of 1 or 3 bands, and the value ranges of an array.

    Args:
        source: A path, the bytes of a file, a PIL image, an array or a tensor. Arrays and tensors
            have 1, 3 or 4 channels, first or last, and an optional batch axis. uint16 ranges
            from 0 to 65535, other integers from 0 to 255, and floats from 0 to 1.
        size: The side in pixels of the resized center crop. None keeps the original size.
            An image that is already `size` x `size` is neither resized nor cropped.
        crop: The fraction of the shorter side that the crop keeps. ImageNet uses 0.875.

    Returns:
        A float tensor [B,3,H,W] in [0,1]. B is 1 unless `source` is a batch.

    Example:
        >>> gdalab.load_image("cat.jpg").shape
        torch.Size([1, 3, 224, 224])
    """
    check_size(size)
    if isinstance(source, np.ndarray | Tensor):
        batch = _convert_array_to_batch(source)
        if size is None or batch.shape[2:] == (size, size):
            return batch
        images = [to_pil(image) for image in batch]
    else:
        with _open_image(source) as opened:
            decoded = _decode_image(opened)
        if isinstance(decoded, np.ndarray):
            return _crop_bands_to_square(decoded, size, crop)
        images = [decoded]
    arrays = [np.asarray(_crop_to_square(image, size, crop)) for image in images]
    return from_uint8(np.stack(arrays))


def load_pil_image(source: ImageSource) -> Image.Image:
    """Load `source` as one 8-bit RGB PIL image of its original size."""
    if isinstance(source, np.ndarray | Tensor):
        return to_pil(_convert_array_to_batch(source))
    with _open_image(source) as image:
        return _quantize_image(_decode_image(image))


def load_downscaled_image(file: ImageFile, size: int) -> Image.Image:
    """Load `file` as an uncropped PIL image whose shorter side is at most `size`."""
    with _open_image(file) as image:
        if isinstance(image, Image.Image):
            image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a smaller size
        return downscale_image(_quantize_image(_decode_image(image)), size)


def read_image_size(source: ImageFile | Image.Image) -> tuple[int, int]:
    """Return the width and the height of `source` without decoding its pixels."""
    with _open_image(source) as image:
        return image.size


def to_pil(image: Tensor) -> Image.Image:
    """Convert one image tensor to a PIL image.

    Args:
        image: A float tensor [3,H,W] or [1,3,H,W] on any device. It is clamped to [0,1].

    Returns:
        An 8-bit RGB image.

    Example:
        >>> gdalab.to_pil(gdalab.load_sample("cat")).save("cat.png")
    """
    is_image = isinstance(image, Tensor) and image.shape[:-2] in ((3,), (1, 3))
    if not (is_image and image.is_floating_point()):
        raise GdalabError(
            "image must be one float tensor [3,H,W] or [1,3,H,W], "
            f"got {_describe_value(image)}. Index a batch, or convert with gdalab.load_image."
        )
    return Image.fromarray(to_uint8(image.reshape(image.shape[-3:])))


def from_uint8(pixels: np.ndarray) -> Tensor:
    """Convert a uint8 array [B,H,W,3] to a float tensor [B,3,H,W] in [0,1]."""
    return torch.tensor(pixels).permute(0, 3, 1, 2).contiguous().float().div_(255)


def to_uint8(x: Tensor) -> np.ndarray:
    """Convert a float tensor [...,3,H,W] in [0,1] to a uint8 array [...,H,W,3]."""
    quantized = (x.detach().clamp(0, 1) * 255).round().byte()
    return quantized.movedim(-3, -1).cpu().contiguous().numpy()


def downscale_image(image: Image.Image, size: int) -> Image.Image:
    """Resize `image` so that its shorter side is at most `size`."""
    scale = min(1, size / min(image.size))
    new_size = (round(image.width * scale), round(image.height * scale))
    return image.resize(new_size, Image.Resampling.BICUBIC)


def resize_and_crop(
    image: Image.Image, size: int, crop: float, kernel: str, squash: bool = False
) -> Image.Image:
    """Apply the exact equivalent of torchvision's Resize and CenterCrop.

    Args:
        image: The input image. It is returned unchanged if it is `size` x `size`.
        size: The side of the crop in pixels.
        crop: The fraction of the resized shorter side that the crop keeps.
        kernel: The name of a Pillow resampling filter, such as "bilinear".
        squash: Resize to a square, which ignores the aspect ratio.

    Returns:
        An image of `size` x `size` pixels.
    """
    if image.size == (size, size):
        return image
    resized_side = compute_resized_side(size, crop)
    if squash:
        width = height = resized_side
    else:
        width = int(resized_side * image.width / min(image.size))
        height = int(resized_side * image.height / min(image.size))
    if width * height > MAX_PIXELS:
        raise ImageError(
            f"An image of {image.width}×{image.height} px is too narrow: "
            f"resizing it exceeds the limit of {MAX_PIXELS:,} pixels."
        )
    left = round((width - size) / 2)
    top = round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling[kernel.upper()])
    return resized.crop((left, top, left + size, top + size))


def compute_resized_side(size: int, crop: float) -> int:
    """Return the shorter side of which a crop of `size` pixels is the fraction `crop`."""
    return int(size / crop + 1e-9)  # 224 / (224 / 232) can round to just below 232


def is_thumbnail(height: int, width: int) -> bool:
    """Return whether an image uses the defaults for CIFAR (32 px) instead of ImageNet (224 px)."""
    return max(height, width) <= MAX_THUMBNAIL_SIZE


def check_batch(x: object) -> Tensor:
    """Return `x` as float32. Raise GdalabError unless it is in gdalab's image format."""
    if not isinstance(x, Tensor) or x.ndim != 4 or x.shape[1] != 3 or not x.is_floating_point():
        raise GdalabError(
            f"Expected a float tensor [B,3,H,W], got {_describe_value(x)}. Use gdalab.load_image."
        )
    if x.numel() == 0:
        raise GdalabError(f"The batch is empty: its shape is {list(x.shape)}.")
    check_pixel_count(*x.shape[2:])
    _check_range(x)
    return x.float()


def check_normalization(mean: object, std: object) -> dict[str, tuple[float, ...]]:
    """Validate normalization arguments.

    Args:
        mean: One number, three numbers or None.
        std: One positive number, three positive numbers or None.

    Returns:
        The arguments that are not None, as tuples under the keys "mean" and "std".
    """
    validated = {}
    for name, argument, minimum in (("mean", mean, -math.inf), ("std", std, 1e-6)):
        if argument is None:
            continue
        values = np.ravel(np.asarray(argument)).tolist()
        if len(values) not in (1, 3):
            raise GdalabError(f"{name} must be one number or three, got {argument!r}.")
        for value in values:
            check_number(name, value, minimum)
        validated[name] = tuple(values)
    return validated


def get_array_size(array: np.ndarray | Tensor) -> tuple[int, int]:
    """Return the height and the width of an image or a batch, without converting it."""
    height, width = array.shape[-3:-1] if _is_channels_last(array) else array.shape[-2:]
    return height, width


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return type(value).__name__


def _check_range(x: Tensor) -> None:
    extrema = x.detach().aminmax()
    minimum, maximum = float(extrema.min), float(extrema.max)
    if not (math.isfinite(minimum) and math.isfinite(maximum)):
        raise GdalabError("The image contains NaN or infinite values.")
    if minimum < -RANGE_TOLERANCE or maximum > 1 + RANGE_TOLERANCE:
        is_8_bit_range = minimum >= 0 and maximum > 2
        remedy = "Divide by 255." if is_8_bit_range else "Undo any normalization, or clamp."
        raise GdalabError(
            f"Float pixels must be in the range [0,1], got {minimum:.3g} to {maximum:.3g}. {remedy}"
        )


@contextmanager
def _open_image(source: ImageFile | Image.Image) -> Iterator[Image.Image | TiffImage]:
    """Open `source` lazily, and convert decoding errors inside the block to ImageError."""
    name = "the image"
    file: Path | io.BytesIO | Image.Image
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        file = Path(name).expanduser()
    elif isinstance(source, bytes | bytearray | memoryview):
        file = io.BytesIO(source)
    elif isinstance(source, Image.Image):
        file = source
    else:
        raise GdalabError(
            "source must be a path, bytes, a PIL image, an array or a tensor, "
            f"got {type(source).__name__}."
        )
    try:
        with _disable_pillow_pixel_limit(), ExitStack() as stack:
            image = file if isinstance(file, Image.Image) else _open_file(file, stack)
            check_pixel_count(image.size[1], image.size[0])
            yield image
    except UnidentifiedImageError:
        raise ImageError(f"Can't read {name}: it is empty, corrupt or not an image.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or get_first_line(error)
        raise ImageError(f"Can't read {name}: {reason.rstrip('.')}.") from error


def _open_file(file: Path | io.BytesIO, stack: ExitStack) -> Image.Image | TiffImage:
    if is_tiff(file):
        image = stack.enter_context(open_tiff(file))
        if image.is_band_data:
            return image
    return stack.enter_context(Image.open(file))


@contextmanager
def _disable_pillow_pixel_limit() -> Iterator[None]:
    """Pillow's limit rejects large phone images. MAX_PIXELS replaces it."""
    with _PIXEL_LIMIT_LOCK:
        original_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = original_limit


def _decode_image(image: Image.Image | TiffImage) -> Image.Image | np.ndarray:
    """Return an 8-bit sRGB image or, for a TIFF file of higher precision, an array [H,W,1 or 3]."""
    if isinstance(image, Image.Image):
        return _convert_to_srgb(image)
    pixels = image.read_pixels()
    has_profile = image.icc_profile and pixels.shape[2] == 3  # Pillow applies it at 8 bits
    if pixels.dtype != np.uint8 and not has_profile:
        return pixels
    quantized = _convert_bands_to_pil(pixels)
    quantized.info["icc_profile"] = image.icc_profile
    return _convert_to_srgb(quantized)


def _quantize_image(image: Image.Image | np.ndarray) -> Image.Image:
    """Reduce a result of `_decode_image` to 8 bits, unless that leaves at most 16 levels."""
    if isinstance(image, Image.Image):
        return image
    if image.dtype == np.uint16 and image.max() <= _MAX_12_BIT_VALUE and (image % 257).any():
        raise ImageError(
            f"its 16-bit pixels use only the range {image.min()} to {image.max()}, so it is "
            "nearly black at 8 bits. Scale them to 0 to 65535, or pass floats in [0,1]"
        )
    return _convert_bands_to_pil(image)


def _convert_bands_to_pil(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8:
        pixels = (_scale_to_unit_range(pixels) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def _crop_bands_to_square(pixels: np.ndarray, size: int | None, crop: float) -> Tensor:
    """Apply `_crop_to_square` to each band of `pixels` [H,W,1 or 3] in floating point."""
    bands = []
    for band in np.moveaxis(pixels, 2, 0):
        image = Image.fromarray(_scale_to_unit_range(band))
        bands.append(np.asarray(_crop_to_square(image, size, crop)))
    return torch.from_numpy(np.stack(bands)).clamp_(0, 1).expand(1, 3, -1, -1).contiguous()


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, composite over white, and convert to 8-bit sRGB."""
    image = _apply_exif_orientation(image)
    if image.mode.startswith(("I", "F")):  # convert("RGB") would clip these modes to white
        pixels = np.asarray(image)
        if image.mode == "I" and pixels.min() >= 0 and pixels.max() <= 65535:
            pixels = pixels.astype(np.uint16)  # Pillow decodes some 16-bit files to 32 bits
        return to_pil(_convert_array_to_batch(pixels))
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    if image.mode != "CMYK":
        image = image.convert("RGB")
    # Bytes 16-19 of an ICC profile are its color space, which may not match an edited image.
    if profile and profile[16:20].strip() == image.mode.encode():
        srgb = ImageCms.createProfile("sRGB")
        with suppress(ImageCms.PyCMSError):  # ignore a corrupt profile
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    return image.convert("RGB")


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return a transposed copy of `image`. Corrupt EXIF data is ignored."""
    # exif_transpose serializes all tags and fails on a corrupt one, so copy only the orientation.
    result = image.copy()
    result.info = {key: image.info[key] for key in _COLOR_INFO_KEYS if key in image.info}
    tag = ExifTags.Base.Orientation
    with suppress(OSError, ValueError, SyntaxError, TypeError, IndexError, struct.error):
        result.getexif()[tag] = image.getexif().get(tag, 1)
        ImageOps.exif_transpose(result, in_place=True)
    return result


def _crop_to_square(image: Image.Image, size: int | None, crop: float) -> Image.Image:
    if size is None or image.size == (size, size):
        return image
    if crop == 1:
        return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    return resize_and_crop(image, size, crop, "bilinear")  # ImageNet's protocol


def _is_channels_last(array: np.ndarray | Tensor) -> bool:
    """Find the channel axis from the shape. Raise GdalabError if `array` has none."""
    if 0 in array.shape or array.ndim not in (2, 3, 4):
        raise GdalabError(f"An array of shape {list(array.shape)} is not an image.")
    if array.ndim == 2:
        return False
    is_channels_first = array.shape[-3] in _CHANNEL_COUNTS
    is_channels_last = array.shape[-1] in _CHANNEL_COUNTS
    if not (is_channels_first or is_channels_last):
        raise GdalabError(
            f"An array of shape {list(array.shape)} has no axis of 1, 3 or 4 channels."
        )
    # If both layouts match, a tensor is channels-first and a NumPy array is channels-last.
    return is_channels_last and not (is_channels_first and isinstance(array, Tensor))


def _convert_array_to_batch(array: np.ndarray | Tensor) -> Tensor:
    check_pixel_count(*get_array_size(array))
    is_channels_last = _is_channels_last(array)
    if isinstance(array, Tensor):
        if array.is_floating_point():
            array = array.float()  # NumPy has no bfloat16
        array = array.detach().cpu().numpy()
    x = torch.from_numpy(_scale_to_unit_range(array))  # a copy
    _check_range(x)
    x = x.clamp_(0, 1).reshape((1,) * (4 - x.ndim) + x.shape)
    if is_channels_last:
        x = x.permute(0, 3, 1, 2)
    if x.shape[1] == 4:
        alpha = x[:, 3:]
        x = x[:, :3] * alpha + (1 - alpha)
    return x.expand(-1, 3, -1, -1).contiguous()


def _scale_to_unit_range(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "fb":
        return array.astype(np.float32, order="C")
    if array.dtype.kind not in "iu":
        raise GdalabError(f"An array of dtype {array.dtype} is not an image.")
    is_uint16 = array.dtype.kind == "u" and array.dtype.itemsize == 2  # in either byte order
    max_value = 65535 if is_uint16 else 255
    if array.min() < 0 or array.max() > max_value:
        raise GdalabError(
            f"The range of these {array.dtype} pixels ({array.min()} to {array.max()}) is "
            "ambiguous. Pass uint8, uint16 or floats in [0,1]."
        )
    return array.astype(np.float32, order="C") / max_value

"""The limits on the size and the value range of images."""

from gdalab.utils.errors import GdalabError, check_integer

MAX_PIXELS = 250_000_000  # admits images of 200-megapixel phone cameras
# Float resampling overshoots [0,1] slightly. Normalized and 0-255 images exceed it by far more.
RANGE_TOLERANCE = 0.01


def check_size(size: int | None) -> None:
    """Raise GdalabError unless `size` is None or the side of a square within MAX_PIXELS."""
    if size is not None:
        check_integer("size", size, high=int(MAX_PIXELS**0.5))


def check_pixel_count(height: int, width: int) -> None:
    """Raise GdalabError if an image of `height` and `width` exceeds MAX_PIXELS."""
    if height * width > MAX_PIXELS:
        raise GdalabError(
            f"An image of {width}×{height} px is over the limit of {MAX_PIXELS:,} pixels."
        )

"""Decode TIFF files with tifffile. Pillow misreads bands, planes and depths beyond 8 bits."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from gdalab.data.limits import RANGE_TOLERANCE
from gdalab.utils.errors import ImageError, get_first_line

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # classic and BigTIFF, in both byte orders
_COLOR_BAND_COUNTS: dict[int, int] = {
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
}
_ALPHA_SAMPLES = ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
_BAND_SELECTION_HINT = "Select the bands from tifffile.imread(path), and pass the array"
# What tifffile and its codecs raise on a corrupt file, besides OSError and ValueError.
_DECODING_ERRORS = (RuntimeError, LookupError, TypeError, ArithmeticError, struct.error)


class TiffImage:
    """The only image of a TIFF file. Construction validates its axes and decodes no pixels.

    Attributes:
        size: The stored width and height.
        icc_profile: The color profile, or None.
        is_band_data: Whether `read_pixels` applies. Pillow decodes the other color models,
            which are bilevel, CMYK, YCbCr and CIELAB.
    """

    def __init__(self, file: tifffile.TiffFile) -> None:
        # Thumbnails, overviews and masks are not separate images.
        all_series = [
            series
            for series in file.series
            if not (series.keyframe.is_reduced or series.keyframe.is_mask)
        ]
        if len(all_series) != 1:
            raise ImageError(f"it has pages of {len(all_series)} images. Save one image per file")
        self.series = all_series[0]
        self.page = self.series.keyframe
        self.shape = _get_axis_lengths(self.series)
        self.size = (self.shape["X"], self.shape["Y"])
        self.icc_profile = self.page.iccprofile
        self.is_band_data = self.page.photometric in _COLOR_BAND_COUNTS and (
            self.page.bitspersample != 1
        )
        color_band_count = _COLOR_BAND_COUNTS.get(self.page.photometric, 0)
        band_count = self.shape.get("S", 1)
        self.has_alpha = (
            self.page.extrasamples in _ALPHA_SAMPLES
            and band_count == self.page.samplesperpixel == color_band_count + 1
        )
        if self.is_band_data and band_count - self.has_alpha not in (1, 3):
            raise ImageError(
                f"it has {band_count} bands, and an image has 1 or 3 and an optional alpha band. "
                f"{_BAND_SELECTION_HINT}"
            )

    def read_pixels(self) -> np.ndarray:
        """Return the upright image [H,W,1 or 3] over white: uint8, uint16, or float in [0,1]."""
        if any(page is None for page in self.series):
            raise ImageError("a page that its metadata lists is missing")
        pixels = self.series.asarray().reshape(tuple(self.shape.values()))
        if "S" in self.shape:
            pixels = np.moveaxis(pixels, list(self.shape).index("S"), -1)
        pixels = _apply_orientation(np.atleast_3d(pixels), self.page.tags.valueof("Orientation", 1))
        if self.page.photometric == PHOTOMETRIC.PALETTE:
            return self._apply_palette(pixels)

        pixels, white = _convert_samples(pixels, self.page.bitspersample)
        color = pixels[..., :-1] if self.has_alpha else pixels
        # tifffile reports MinIsWhite also for a file without the tag.
        if self.page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE:
            if color.shape[2] > 1:
                raise ImageError("it is tagged MinIsWhite, which is ambiguous for 3 bands")
            color = white - color
        if not self.has_alpha:
            return color
        alpha = pixels[..., -1:] / np.float32(white)
        is_premultiplied = self.page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,)
        # By default, writers tag any fourth band as alpha, including near infrared.
        if not is_premultiplied and self.page.bitspersample > 8 and alpha.min() < alpha.max() < 1:
            raise ImageError(
                f"band {pixels.shape[2]} is tagged as alpha but is nowhere opaque, so it may be "
                f"data. {_BAND_SELECTION_HINT}"
            )
        foreground = color if is_premultiplied else color * alpha
        return (foreground / np.float32(white) + (1 - alpha)).clip(0, 1)

    def _apply_palette(self, indices: np.ndarray) -> np.ndarray:
        palette = self.page.colormap
        if palette is None or indices.shape[2] != 1:
            raise ImageError("a palette image must have one band and a ColorMap tag")
        if palette.max() > 255:  # the standard says 16 bits, and some writers store 8
            palette = (palette >> 8).astype(np.uint16)
        return palette.T.astype(np.uint8)[indices[..., 0].astype(np.uint16)]


def is_tiff(file: Path | io.BytesIO) -> bool:
    """Return whether the content of `file` starts with a TIFF signature."""
    if isinstance(file, io.BytesIO):
        return file.getvalue().startswith(_SIGNATURES)
    with file.open("rb") as stream:
        return stream.read(4) in _SIGNATURES


@contextmanager
def open_tiff(file: Path | io.BytesIO) -> Iterator[TiffImage]:
    """Open `file`, and convert decoding errors inside the block to ImageError."""
    try:
        with tifffile.TiffFile(file) as tiff_file:
            yield TiffImage(tiff_file)
    except _DECODING_ERRORS as error:
        raise ImageError(f"it is corrupt or unsupported ({get_first_line(error)})") from error


def _get_axis_lengths(series: tifffile.TiffPageSeries) -> dict[str, int]:
    """Return the lengths of the axes Y, X and, for several bands, S, in storage order."""
    axes = series.axes.replace("C", "S")  # ImageJ and OME store each band as a page
    if series.kind == "shaped" and axes == "QYX" and series.shape[2] == 3:
        axes = "YXS"  # tifffile stores a grayscale-tagged array [H,W,3] as H pages
    lengths = [
        (axis, length)
        for axis, length in zip(axes, series.shape, strict=True)
        if length > 1 or axis in "YX"
    ]
    if sorted(axis for axis, _ in lengths) not in (["X", "Y"], ["S", "X", "Y"]):
        raise ImageError(
            f"it is a stack of pages or bands with the shape {list(series.shape)} "
            f"(axes {series.axes}). Save one image per file, or pass one as an array"
        )
    return dict(lengths)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels


def _convert_samples(pixels: np.ndarray, bit_count: int) -> tuple[np.ndarray, int]:
    """Return `pixels` as uint8, uint16 or float in [0,1], and the value of white in that type."""
    if pixels.dtype.kind == "u" and bit_count in (8, 16):
        return pixels, 2**bit_count - 1
    if pixels.dtype.kind == "u" and bit_count < 16:
        return pixels / np.float32(2**bit_count - 1), 1
    if pixels.dtype.kind not in "uif":
        raise ImageError(f"its samples have the type {pixels.dtype}")
    # Floats and other integers have no range of their own, so the rules for arrays apply.
    is_float = pixels.dtype.kind == "f"
    minimum, maximum = pixels.min(), pixels.max()
    if is_float and minimum >= -RANGE_TOLERANCE and maximum <= 1 + RANGE_TOLERANCE:
        return pixels.clip(0, 1).astype(np.float32), 1
    if not is_float and minimum >= 0 and maximum <= 255:
        return pixels.astype(np.uint8), 255
    raise ImageError(
        f"the range of its {pixels.dtype} pixels is {minimum:.6g} to {maximum:.6g}. "
        "Scale them to uint8, uint16 or floats in [0,1]"
    )

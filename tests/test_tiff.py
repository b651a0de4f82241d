"""A TIFF file loads as the array that was saved, or raises an error that names the cause."""

import io
from contextlib import suppress

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from gdalab import load_image
from gdalab.data.images import load_pil_image, read_image_size
from gdalab.utils.errors import ImageError

BANDS = np.random.default_rng(0).integers(256, size=(20, 24, 13), dtype=np.uint8)
RGB, GRAY = BANDS[..., :3], BANDS[..., 0]
CONVERTERS = {
    "uint8": lambda pixels: pixels,
    "uint16": lambda pixels: pixels.astype(np.uint16) * 257,
    "float32": lambda pixels: pixels / np.float32(255),
}


def encode_tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def assert_loads_as(content, expected, tolerance=1e-6):
    """Compare both decoding paths with `expected`, which ranges from 0 to 255."""
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    actual = load_image(content, None)[0].permute(1, 2, 0).numpy()
    np.testing.assert_allclose(actual, expected / 255, atol=tolerance)
    np.testing.assert_allclose(load_pil_image(content), expected, atol=0.51 + 255 * tolerance)


@pytest.mark.parametrize("dtype", CONVERTERS)
@pytest.mark.parametrize(
    ("is_planar", "options"),
    [
        (False, {"photometric": "rgb"}),
        (False, {"photometric": "rgb", "compression": "lzw", "byteorder": ">"}),
        (False, {"photometric": "rgb", "tile": (16, 16), "bigtiff": True}),
        (False, {"photometric": "minisblack", "planarconfig": "contig"}),
        (False, {"photometric": "minisblack"}),
        (True, {"photometric": "rgb", "planarconfig": "separate"}),
        (True, {"photometric": "minisblack", "planarconfig": "separate", "metadata": None}),
        (True, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (True, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
    ],
)
def test_three_bands_load_in_each_layout(dtype, is_planar, options):
    pixels = CONVERTERS[dtype](RGB.transpose(2, 0, 1) if is_planar else RGB)
    content = encode_tiff(pixels, **options)
    assert_loads_as(content, RGB)
    assert read_image_size(content) == (24, 20)


@pytest.mark.parametrize("dtype", CONVERTERS)
def test_polarity_is_applied(dtype):
    pixels = CONVERTERS[dtype](GRAY)
    assert_loads_as(encode_tiff(pixels, photometric="minisblack"), GRAY)
    assert_loads_as(encode_tiff(pixels, photometric="miniswhite"), 255 - GRAY)
    assert_loads_as(encode_tiff(pixels[None, ..., None], photometric="minisblack"), GRAY)


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_palette_is_applied(scale):
    palette = np.random.default_rng(1).integers(256, size=(3, 256), dtype=np.uint16)
    content = encode_tiff(GRAY, photometric="palette", colormap=palette * scale)
    assert_loads_as(content, palette.T[GRAY])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr"])
def test_pillow_file_loads_as_the_saved_image(mode):
    image = Image.fromarray(BANDS[..., :4]).convert("RGBA" if "A" in mode else "RGB").convert(mode)
    file = io.BytesIO()
    image.save(file, "TIFF", compression="tiff_lzw")
    assert_loads_as(file.getvalue(), np.asarray(load_pil_image(image)), tolerance=0.01)


def test_premultiplied_alpha_is_composited_over_white():
    alpha = BANDS[..., 3:4] / np.float32(255)
    pixels = np.dstack([RGB / np.float32(255) * alpha, alpha])
    content = encode_tiff(pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert_loads_as(content, RGB * alpha + 255 * (1 - alpha))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    image = Image.fromarray(RGB)
    image.getexif()[274] = orientation
    content = encode_tiff(RGB, extratags=[(274, "H", 1, orientation)])
    assert_loads_as(content, np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_color_profile_is_applied(dtype):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert_loads_as(encode_tiff(CONVERTERS[dtype](RGB[..., ::-1]), iccprofile=swapped), RGB, 0.01)


def test_12_bit_values_keep_their_precision_or_are_rejected():
    pixels = GRAY.astype(np.uint16) * 16 + 7
    assert_loads_as(encode_tiff(pixels, bitspersample=12), pixels / 4095 * 255)
    content = encode_tiff(pixels)
    np.testing.assert_allclose(load_image(content, None)[0, 0], pixels / 65535, atol=1e-7)
    resized = load_image(encode_tiff(pixels * 16), 10) / 16
    torch.testing.assert_close(load_image(content, 10), resized)
    with pytest.raises(ImageError, match="range 7 to 4087"):
        load_pil_image(content)


def test_thumbnail_is_not_a_second_image():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB, metadata=None)
        writer.write(RGB[:7, :5], subfiletype=1, metadata=None)
    assert_loads_as(file.getvalue(), RGB)


@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (BANDS, {"photometric": "minisblack", "planarconfig": "contig"}, "13 bands"),
        (BANDS.T, {"photometric": "minisblack", "planarconfig": "separate"}, "13 bands"),
        (BANDS.T, {"imagej": True, "metadata": {"axes": "CYX"}}, "13 bands"),
        (BANDS[..., :2], {"photometric": "minisblack", "planarconfig": "contig"}, "2 bands"),
        (BANDS[..., :4], {"photometric": "rgb", "extrasamples": ["unspecified"]}, "4 bands"),
        (BANDS, {"photometric": "minisblack"}, r"pages or bands.*\[20, 24, 13\]"),
        (RGB.T, {"photometric": "minisblack", "metadata": None}, "pages"),
        (RGB.T, {"imagej": True, "metadata": {"axes": "ZYX"}}, "pages.*ZYX"),
        (np.stack([RGB, RGB]), {"photometric": "rgb"}, "pages"),
        (BANDS[..., :4].astype(np.uint16) * 40, {"photometric": "rgb"}, "band 4.*alpha"),
        (RGB, {"photometric": "miniswhite", "planarconfig": "contig"}, "MinIsWhite.*3 bands"),
        (GRAY.astype(np.float32), {}, "range.*0 to 255"),
        (np.full((5, 5), np.nan, np.float32), {}, "nan"),
        (GRAY.astype(np.int16) - 1000, {}, "range.*-1000 to -745"),
        (GRAY.astype(np.complex64), {}, "complex64"),
    ],
)
def test_ambiguous_file_raises_error_that_names_the_cause(tmp_path, pixels, options, message):
    (tmp_path / "tile.tif").write_bytes(encode_tiff(pixels, **options))
    with pytest.raises(ImageError, match=rf"tile\.tif.*{message}"):
        load_image(tmp_path / "tile.tif")


def test_pages_of_different_sizes_are_rejected():
    file = io.BytesIO()
    Image.fromarray(RGB).save(file, "TIFF", save_all=True, append_images=[Image.new("L", (9, 9))])
    with pytest.raises(ImageError, match="pages of 2 images"):
        load_image(file.getvalue())


def test_pixel_limit_is_checked_before_decoding():
    file = io.BytesIO(encode_tiff(GRAY, metadata=None))
    with tifffile.TiffFile(file) as tiff_file:
        for name in ("ImageWidth", "ImageLength"):
            tiff_file.pages[0].tags[name].overwrite(60_000)
    with pytest.raises(ImageError, match="limit of 250,000,000"):
        load_image(file.getvalue())


@settings(max_examples=200)
@given(st.integers(4, 300), st.integers(0, 255), st.booleans())
def test_corrupt_file_loads_or_raises_image_error(offset, value, is_truncated):
    content = bytearray(encode_tiff(RGB, compression="lzw"))
    content[offset] = value
    with suppress(ImageError):
        assert load_image(content[: 4 * offset] if is_truncated else content, 8).shape[1] == 3

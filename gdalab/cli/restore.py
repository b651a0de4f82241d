"""Restore image files into a directory, for `gdalab restore`."""

import hashlib
import io
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, TiffImagePlugin
from torch import Tensor
from tqdm import tqdm

from gdalab.cli.files import InputFile, find_input_files, hash_if_readable, open_journal
from gdalab.data.images import from_uint8, load_pil_image, to_pil
from gdalab.utils.errors import GdalabError, ImageError, get_first_line
from gdalab.utils.io import atomic_write

Restore = Callable[[Tensor], Tensor]  # maps an image [1,3,H,W] in [0,1] to one of the same shape

JOURNAL_NAME = ".gdalab-journal"
METADATA_KEYS = ("exif", "xmp", "icc_profile", "dpi")
GRAY_MODES = ("1", "L", "LA")
COLOR_MODES = ("RGB", "RGBA", "P", "PA")
UINT16_MODES = ("I;16", "I;16L", "I;16B")
UINT16_MAX = 65535
# The default quality of the lossy formats would add visible artifacts.
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"quality": 95},
    "AVIF": {"quality": 95},
    "HEIF": {"quality": 95},
    "TIFF": {"compression": "tiff_adobe_deflate"},
}


def list_files_to_restore(arguments: Sequence[str], output_directory: Path) -> list[InputFile]:
    """Find the input files, without those in an `output_directory` below an input directory.

    Args:
        arguments: Files, directories and patterns.
        output_directory: An existing directory.

    Returns:
        The files, whose output paths differ from each other and from their own paths.
    """
    files_by_output: dict[Path, InputFile] = {}
    for file in find_input_files(arguments):
        # samefile sees through links and case-insensitive names.
        *subdirectories, root = (
            Path(file.path).expanduser().parents[: len(file.relative_path.parts)]
        )
        if root.exists() and root.samefile(output_directory):
            raise GdalabError(
                f"--out {output_directory} would overwrite the input {file.path}. "
                "Choose another directory."
            )
        if any(directory.samefile(output_directory) for directory in subdirectories):
            continue
        first_file = files_by_output.setdefault(file.relative_path, file)
        if os.path.realpath(first_file.path) != os.path.realpath(file.path):
            raise GdalabError(
                f"{first_file.path} and {file.path} have the same output path, "
                f"{output_directory / file.relative_path}. Pass a directory that contains both."
            )
    if not files_by_output:
        raise GdalabError(f"Every input image is inside --out {output_directory}.")
    return list(files_by_output.values())


def restore_files(
    files: Sequence[InputFile], output_directory: Path, restore: Restore, fingerprint: str
) -> Counter[str]:
    """Restore each file whose output is missing or out of date, and report failures.

    The only file that is ever replaced is an unedited output of the same input path.

    Args:
        files: The output of `list_files_to_restore`.
        output_directory: Receives the images and the journal.
        restore: The restoration.
        fingerprint: Identifies `restore`.

    Returns:
        The number of files that were "restored", were "up to date" and "failed".
    """
    counts: Counter[str] = Counter()
    with open_journal(output_directory / JOURNAL_NAME) as journal:
        entries = journal.read_entries()
        for file in tqdm(files, unit="image"):
            key = file.relative_path.as_posix()
            input_path = Path(file.path).expanduser()
            output_path = output_directory / file.relative_path
            stored_entry = entries.get(key, {})
            entry = {
                # A digest, because the output directory may be shared.
                "path": hashlib.sha256(os.fsencode(os.path.realpath(input_path))).hexdigest(),
                "input": hash_if_readable(input_path),
                "output": hash_if_readable(output_path),
                "fingerprint": fingerprint,
            }
            if _have_same_values(entry, stored_entry, "input", "output", "fingerprint"):
                counts["up to date"] += 1
                continue
            try:
                is_own_output = _have_same_values(entry, stored_entry, "path", "output")
                if os.path.lexists(output_path) and not is_own_output:
                    raise ImageError(
                        f"Skipped {file.path}: {output_path} exists, and is not its earlier output."
                    )
                content = restore_file(file.path, restore)
            except ImageError as error:
                tqdm.write(f"gdalab: {error}", sys.stderr)
                counts["failed"] += 1
                continue
            # In this order, an interruption leaves no output that the journal doesn't know.
            with atomic_write(output_path) as temporary_path:
                temporary_path.write_bytes(content)
                output_path.unlink(missing_ok=True)
                journal.write_entry(key, entry | {"output": hashlib.sha256(content).hexdigest()})
            counts["restored"] += 1
    return counts


def restore_file(path: str, restore: Restore) -> bytes:
    """Return the restored file, with the format, transparency and metadata of the file `path`.

    Pixels keep their stored orientation and color space, so the metadata remains valid.
    """
    srgb_image = load_pil_image(path)  # raises ImageError for an unreadable or oversized file
    try:
        with Image.open(Path(path).expanduser()) as image:
            file_format = "JPEG" if image.format == "MPO" else str(image.format)  # from phones
            _check_supported(image)
            pixels = image.copy()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ImageError(f"Can't restore {path}: {get_first_line(error).rstrip('.')}.") from error
    metadata = {key: pixels.info[key] for key in METADATA_KEYS if pixels.info.get(key)}
    if pixels.mode == "CMYK":  # the conversion to upright sRGB invalidates the metadata
        pixels, metadata = srgb_image, {}
    restored = _restore_pixels(pixels, restore)
    buffer = io.BytesIO()
    try:
        restored.save(buffer, file_format, **metadata, **SAVE_OPTIONS.get(file_format, {}))
    except (OSError, ValueError, KeyError) as error:
        raise ImageError(f"Can't save {path} as {file_format}: {get_first_line(error)}.") from error
    return buffer.getvalue()


def _have_same_values(first: dict[str, Any], second: dict[str, Any], *keys: str) -> bool:
    return all(first[key] is not None and first[key] == second.get(key) for key in keys)


def _check_supported(image: Image.Image) -> None:
    """Refuse an image whose output would silently lack frames, bands or precision."""
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise ValueError("it has several frames")
    if image.mode not in (*GRAY_MODES, *COLOR_MODES, *UINT16_MODES, "CMYK"):
        raise ValueError(f"its pixel mode, {image.mode}, is neither 8-bit nor 16-bit grayscale")
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        tags = image.tag_v2
        band_count = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        bit_count = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, [1]))
        is_black_zero = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 1
        is_plain_uint16 = bit_count == 16 and band_count == 1 and is_black_zero
        if band_count != len(image.getbands()) or (bit_count > 8 and not is_plain_uint16):
            raise ValueError(
                f"it has {band_count} bands of {bit_count} bits. A TIFF file must be 8-bit, or "
                "16-bit grayscale in which 0 is black"
            )


def _restore_pixels(image: Image.Image, restore: Restore) -> Image.Image:
    if image.mode in UINT16_MODES:
        gray = torch.from_numpy(np.asarray(image, np.float32) / UINT16_MAX)
        gray = restore(gray.expand(1, 3, -1, -1))[0].mean(0).clamp(0, 1).cpu()
        return Image.fromarray((gray * UINT16_MAX).round().numpy().astype(np.uint16))
    rgba = image.convert("RGBA")
    restored = to_pil(restore(from_uint8(np.asarray(rgba.convert("RGB"))[None])))
    if image.mode in GRAY_MODES:
        restored = restored.convert("L")
    if image.has_transparency_data:
        restored.putalpha(rgba.getchannel("A"))
    return restored

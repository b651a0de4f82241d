"""The figure that ends a training run: held-out images, noisy and denoised."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image

from gdalab.data.images import STANDARD_SIZE, load_image
from gdalab.denoising import denoise, psnr
from gdalab.models.prior import Prior
from gdalab.plot.canvas import figure_to_png
from gdalab.plot.images import image_grid
from gdalab.training.data import get_median_side
from gdalab.utils.io import atomic_write
from gdalab.utils.random import image_generators, sample_normal_like

NOISE_STDS = (0.1, 0.38)  # for an image in [0,1]: the highest of CIFAR-C and of ImageNet-C


def show_preview(
    prior: Prior, images: Sequence[Image.Image], path: Path | None, progress: bool
) -> None:
    """Write the figure to `path`, if there is one. With `progress`, a notebook displays it."""
    is_displayed = progress and "ipykernel" in sys.modules
    if path is None and not is_displayed:
        return
    png = render_preview(prior, images)
    if path is not None:
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(png)
    if is_displayed:
        from IPython import display

        display.display(display.Image(png))


def render_preview(prior: Prior, images: Sequence[Image.Image]) -> bytes:
    side = min(STANDARD_SIZE, get_median_side(images))
    clean = torch.cat([load_image(image, side) for image in images])
    rows = {}
    for std in NOISE_STDS:
        noisy = clean + std * sample_normal_like(
            clean, image_generators(clean, 0, f"preview {std}")
        )
        rows[f"noise {std}"] = noisy
        rows[f"{std}, denoised"] = denoise(prior, noisy, std).cpu()
    captions = {}
    for name, x in rows.items():
        captions[name] = [f"{value:.1f} dB" for value in psnr(x, clean).tolist()]
    figure = image_grid({"held out": clean} | rows, captions=captions)
    return figure_to_png(figure)

"""Five sample photographs that need no download. data/README.md has the credits."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from torch import Tensor

from gdalab.data.classes import get_imagenet_names
from gdalab.data.dataset import Dataset
from gdalab.data.images import STANDARD_SIZE, load_image
from gdalab.utils.errors import check_name

# Name: (package, path inside the package, ImageNet class index).
SAMPLES = {
    "cat": ("gdalab", "data/sample_images/cat.png", 285),
    "espresso": ("gdalab", "data/sample_images/espresso.png", 967),
    "tripod": ("gdalab", "data/sample_images/tripod.png", 872),
    "palace": ("sklearn", "datasets/images/china.jpg", 698),
    "uniform": ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg", 652),
}


def load_sample(name: str, size: int | None = STANDARD_SIZE) -> Tensor:
    """Load a sample photograph.

    Args:
        name: "cat", "espresso", "tripod", "palace" or "uniform".
        size: The side in pixels of the resized center crop. None keeps the original size.

    Returns:
        A float tensor [1,3,H,W] in [0,1].

    Example:
        >>> gdalab.load_sample("cat").shape
        torch.Size([1, 3, 224, 224])
    """
    check_name("sample", name, SAMPLES)
    package, path, _ = SAMPLES[name]
    # find_spec locates a package without the cost of importing it.
    package_directory = Path(find_spec(package).origin).parent  # type: ignore[union-attr, arg-type]
    return load_image(package_directory / path, size)


def load_sample_dataset(size: int | None) -> Dataset:
    """Return all samples with their ImageNet labels, at `size` px (224 if None)."""
    names = list(SAMPLES)
    return Dataset(
        name="samples",
        ids=np.array(names),
        labels=np.array([label for _, _, label in SAMPLES.values()]),
        classes=get_imagenet_names(),
        rows=np.arange(len(names)),
        read=lambda row: load_sample(names[row], size or STANDARD_SIZE),
        label_kind="imagenet",
        make_reader=lambda new_size: load_sample_dataset(new_size).read,
    )

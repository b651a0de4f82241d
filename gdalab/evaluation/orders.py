"""The order in which a stream presents its images."""

import math
from contextlib import suppress

import numpy as np

from gdalab.utils.errors import GdalabError, check_name

DIRICHLET_PREFIX = "dirichlet:"


def parse_order(order: str) -> str:
    """Validate `order`, and return it with one spelling for each ALPHA."""
    if not (isinstance(order, str) and order.startswith("dirichlet")):
        check_name("order", order, ("shuffled", "class", "dirichlet:ALPHA"))
        return order
    with suppress(ValueError):
        alpha = float(order.removeprefix(DIRICHLET_PREFIX))
        if 0 < alpha < math.inf:
            return f"{DIRICHLET_PREFIX}{alpha!r}"
    raise GdalabError(
        f"order must be dirichlet:ALPHA with ALPHA above 0, such as dirichlet:0.1, got {order!r}."
    )


def order_images(labels: np.ndarray, order: str, seed: int, shuffle: bool) -> np.ndarray:
    """Return a permutation of the images.

    Args:
        labels: The label of each image.
        order: A result of `parse_order`.
        seed: Seeds the permutation.
        shuffle: Whether to shuffle the images before `order` sorts them.
    """
    rng = np.random.default_rng([seed, len(labels)])
    indices = rng.permutation(len(labels)) if shuffle else np.arange(len(labels))
    if order == "shuffled":
        return indices
    if order == "class":
        return indices[labels[indices].argsort(kind="stable")]
    alpha = float(order.removeprefix(DIRICHLET_PREFIX))
    return indices[sort_by_dirichlet(labels[indices], alpha, rng)]


def sort_by_dirichlet(labels: np.ndarray, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation in which labels are correlated in time, as in NOTE (Gong et al., 2022).

    The stream has one chunk for each class. Each class is divided among the chunks that aren't yet
    full, in proportions drawn from Dirichlet(alpha). A chunk presents its classes one after
    another, in random order. So a smaller `alpha` gives longer runs of one class.
    """
    classes = np.unique(labels)
    chunk_sizes = np.zeros(len(classes), dtype=int)
    sort_keys = np.empty(len(labels))
    for label in classes:
        members = np.flatnonzero(labels == label)
        open_chunks = np.flatnonzero(chunk_sizes < len(labels) / len(classes))
        proportions = rng.dirichlet(np.full(len(open_chunks), alpha))
        boundaries = np.round(proportions.cumsum()[:-1] * len(members))
        chunks = open_chunks[boundaries.searchsorted(np.arange(len(members)), side="right")]
        chunk_sizes += np.bincount(chunks, minlength=len(classes))
        # The integer part is the chunk, and the fraction is the class's rank within it.
        sort_keys[members] = chunks + rng.random(len(classes))[chunks]
    return sort_keys.argsort(kind="stable")

"""Panda (Deng et al., 2026): subtract the mean feature of patch-shuffled negatives.

Shuffling destroys the objects and keeps the corruption, so n̄ is mostly corruption:
d = v − β·n̄ goes to the head in place of v.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gdalab.base import CompositeMethod, Method, Output, Scope, Source
from gdalab.data.images import STANDARD_SIZE
from gdalab.models.classifier import Classifier, Encoder
from gdalab.utils.random import as_tensor, make_generator

Shuffle = Literal["pooled", "positional", "within"]

CLIP_BETA = 0.6
SUPERVISED_BETA = 0.2  # a CNN reads classes from texture, which the negatives keep
FULL_BETA_BATCH_SIZE = 10  # the negatives of fewer images still show their objects


@dataclass(eq=False, repr=False, kw_only=True)
class Panda(CompositeMethod):
    """Cancel a corruption by subtracting the features of patch-shuffled copies of the batch.

    It needs a batch of mixed classes under one shift.

    Args:
        classifier: The model to adapt.
        seed: Seeds the shuffle, together with the batch's pixels.
        beta: The offset's weight β. None is 0.6 for CLIP and 0.2 for other models. Below 10
            images it fades to 0.
        patch: A patch's side in pixels at the classifier's input size, scaled down below 224 px.
        ratio: Negatives per image, M/B.
        shuffle: "positional" takes each patch from a random image and keeps its position, as the
            released code does. "pooled" shuffles all patches, as the paper says. "within"
            shuffles one image for each negative, as in the paper's ablation.
        method: Builds the method that runs on the offset classifier, as in "tent+panda".

    Example:
        >>> clip = gdalab.load_classifier("clip-b32", ["cat", "dog"])
        >>> logits = gdalab.Panda(clip, beta=0.6)(x).logits
    """

    beta: float | None = None
    patch: int = 32
    ratio: float = 0.1
    shuffle: Shuffle = "positional"
    method: Callable[[Classifier], Method] = Source

    def prepare(self) -> None:
        if self.beta is None:
            self.beta = SUPERVISED_BETA if self.classifier.text is None else CLIP_BETA
        head = OffsetHead(self.classifier.head, self.classifier.encoder.for_fitted_images())
        self.inner = self.method(self.classifier.with_head(head))
        self.inner.seed = self.inner.seed or self.seed

    def adapt(self, x: Tensor) -> Output:
        is_per_image = self.inner.get_scope() == "image"
        with self._get_head().use_negatives(
            self.negatives(x), self._compute_beta(len(x)), cache=is_per_image
        ):
            return self.inner.process_batch(x)

    def negatives(self, x: Tensor) -> Tensor:
        """Make the negative images of a batch.

        Args:
            x: Images [B,3,H,W] in [0,1].

        Returns:
            M = ⌈B·ratio⌉ collages, at the classifier's input size.
        """
        x = self.prepare_input(x)
        rng = make_generator(x[..., ::4, ::4], self.seed, "panda")  # a few pixels hash faster
        x = self.classifier.encoder.preprocess.fit(x)
        scale = min(1, min(x.shape[2:]) / STANDARD_SIZE)
        patch = max(1, round(self.patch * scale))
        count = math.ceil(round(len(x) * self.ratio, 6))  # 30 · 0.1 is just above 3 in floats
        return make_collages(x, max(1, count), patch, self.shuffle, rng)

    def offset(self, x: Tensor) -> Tensor:
        """Compute the offset of a batch, through the frozen encoder.

        Args:
            x: Images [B,3,H,W] in [0,1].

        Returns:
            β·n̄, one feature vector.
        """
        features = self.classifier.encoder.for_fitted_images()(self.negatives(x))
        return self._compute_beta(len(x)) * features.mean(0)

    def reset(self) -> None:
        super().reset()
        self._get_head().offset = None

    def to_module(self) -> nn.Module:
        """Return the inner method's module, with the last batch's offset as a constant."""
        return self.inner.to_module()

    def get_parts(self) -> list[Method]:
        return [self.inner]

    @property
    def can_adapt_images(self) -> bool:  # type: ignore[override]
        return self.inner.can_adapt_images

    def state(self) -> dict[str, Any] | None:
        return self.inner.state()

    def load_state(self, state: dict[str, Any]) -> None:
        self.inner.load_state(state)

    def get_scope(self) -> Scope:
        return "stream" if self.inner.get_scope() == "stream" else "batch"

    def describe(self) -> dict[str, Any]:
        settings = super().describe() | {"method": type(self.inner).__name__}
        if self.inner.seed != self.seed:
            settings["method_seed"] = self.inner.seed
        return settings | self.inner.describe() | {"seed": self.seed}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the factory `method`, which has run and may be a lambda, which pickle refuses."""
        return vars(self) | {"method": None}

    def _get_head(self) -> "OffsetHead":
        """Return the head from the inner method, which may work on a copy of the classifier."""
        return cast(OffsetHead, self.inner.classifier.head)

    def _compute_beta(self, batch_size: int) -> float:
        return (self.beta or 0) * min(1, (batch_size - 1) / (FULL_BETA_BATCH_SIZE - 1))


class OffsetHead(nn.Module):
    """A head that sees v − β·n̄. Methods use it like any other head.

    Between batches it holds no image, and subtracts the last offset.
    """

    offset: Tensor | None

    def __init__(self, head: nn.Module, encoder: Encoder) -> None:
        super().__init__()
        self.head = head
        self.encoder = encoder
        self.negatives: Tensor | None = None
        self.register_buffer("offset", None, persistent=False)

    @contextmanager
    def use_negatives(self, negatives: Tensor, beta: float, cache: bool) -> Iterator[None]:
        """Take n̄ from `negatives`. With `cache`, a frozen encoder encodes them only once."""
        self.beta = beta
        # While the encoder is trained, n̄ changes with it and passes a gradient.
        is_trained = any(parameter.requires_grad for parameter in self.encoder.parameters())
        if cache and not is_trained:
            self.offset = self.compute_offset(negatives)
        else:
            self.negatives = negatives
        try:
            yield
        finally:
            self.negatives = None

    def compute_offset(self, negatives: Tensor) -> Tensor:
        return self.beta * self.encoder(negatives).mean(0)

    def forward(self, features: Tensor, *args: Tensor) -> Tensor:
        offset = self.offset
        if self.negatives is not None:
            offset = self.compute_offset(self.negatives)
            self.offset = offset.detach()
        return self.head(features if offset is None else features - offset, *args)


def make_collages(
    x: Tensor, count: int, patch: int, shuffle: Shuffle, rng: np.random.Generator
) -> Tensor:
    """Return `count` images that are assembled from the patches of the batch `x`."""
    height, width = x.shape[2:]
    if height % patch or width % patch:
        x = F.pad(x, (0, -width % patch, 0, -height % patch), mode="replicate")
    grid = x.unfold(2, patch, patch).unfold(3, patch, patch)  # [B,3,rows,columns,patch,patch]
    row_count, column_count = grid.shape[2:4]
    cell_count = row_count * column_count

    # Flat indices [count,cell_count] into all patches of the batch.
    if shuffle == "pooled":
        indices = np.resize(rng.permutation(len(x) * cell_count), (count, cell_count))
    elif shuffle == "within":
        cells = rng.permuted(np.tile(np.arange(cell_count), (count, 1)), axis=1)
        indices = np.resize(rng.permutation(len(x)), (count, 1)) * cell_count + cells
    else:
        images = rng.integers(len(x), size=(count, cell_count))
        indices = images * cell_count + np.arange(cell_count)

    coordinates = np.unravel_index(indices, (len(x), row_count, column_count))
    image, row, column = as_tensor(coordinates, x, torch.long)
    patches = grid[image, :, row, column].unflatten(1, (row_count, column_count))
    collages = patches.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    return collages[..., :height, :width]

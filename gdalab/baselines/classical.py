"""A control that measures how much of a gain is possible without diffusion."""

import torch
from torch import Tensor

from gdalab.auto.filters import apply_median_filter, stretch_contrast
from gdalab.base import Method, Output, select_most_confident


class Classical(Method):
    """Try contrast stretching and a median filter, and keep the most confident prediction.

    The candidates are the input, its autocontrast and its 3×3 median, and the lowest entropy wins.
    This is gdalab's own control, and has no paper.

    Args:
        classifier: Any classifier.
        seed: Unused; the method is deterministic.
    """

    scope = "image"
    images_per_save = 20
    has_fixed_graph = True

    def adapt(self, x: Tensor) -> Output:
        candidates = torch.stack([x, stretch_contrast(x), apply_median_filter(x)])
        logits = torch.stack([self.classifier.compute_logits(images) for images in candidates])
        return select_most_confident(logits, candidates)

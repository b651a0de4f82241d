"""LAME, which changes a batch's predictions and no weight."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from gdalab.base import Method, Output
from gdalab.baselines.normalization import MIN_BATCH_SIZE, compute_batch_weight

MAX_ITERATION_COUNT = 100
TOLERANCE = 1e-6  # the largest change of a probability at convergence


@dataclass(eq=False, repr=False, kw_only=True)
class LAME(Method):
    """Move the predictions of similar images in a batch toward the same class.

    It helps when a batch holds few classes, as in a video, and can hurt when it holds many.

    Boudiaf et al., "Parameter-free Online Test-time Adaptation", CVPR 2022.

    Args:
        classifier: Any classifier.
        seed: Unused; the method is deterministic.
        affinity: The similarity of two images' features. "knn" is 1 for an image's nearest
            neighbors, "rbf" is a Gaussian of their distance, and "linear" is their cosine.
        neighbors: k, the number of neighbors. It also sets the width of "rbf".
        min_batch_size: A batch of n images below this scales the affinity by (n / this)², since
            its nearest neighbors need not be similar.
    """

    affinity: Literal["knn", "rbf", "linear"] = "knn"
    neighbors: int = 5
    min_batch_size: int = MIN_BATCH_SIZE

    can_adapt_images = False

    def adapt(self, x: Tensor) -> Output:
        features = self.classifier.encoder(x)
        affinity = self._compute_affinity(F.normalize(features, dim=1))
        affinity *= compute_batch_weight(len(x), self.min_batch_size) ** 2
        return Output(propagate_labels(self.classifier.head(features), affinity), x)

    def _compute_affinity(self, features: Tensor) -> Tensor:
        """Return W [B,B] for `features` of unit length."""
        similarity = features @ features.T
        if self.affinity == "linear":
            return similarity
        distances = (2 - 2 * similarity).clamp_min(0).sqrt().fill_diagonal_(0)
        if self.affinity == "rbf":
            nearest = distances.topk(min(self.neighbors, len(features)), largest=False)
            width = nearest.values[:, -1].mean().clamp_min(1e-6)
            return (-((distances / width) ** 2) / 2).exp()
        distances.fill_diagonal_(torch.inf)
        nearest = distances.topk(min(self.neighbors, len(features) - 1), largest=False)
        return torch.zeros_like(distances).scatter_(1, nearest.indices, 1.0)


def propagate_labels(logits: Tensor, affinity: Tensor) -> Tensor:
    """Iterate Y ← softmax(log p + W·Y) from Y = p until it converges, and return log Y."""
    log_p = (logits.softmax(1) + 1e-10).log()
    assignments = log_p.softmax(1)
    for _ in range(MAX_ITERATION_COUNT):
        logits = log_p + affinity @ assignments
        previous, assignments = assignments, logits.softmax(1)
        if (assignments - previous).abs().max() <= TOLERANCE:
            break
    return logits.log_softmax(1)

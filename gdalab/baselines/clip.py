"""BAT and DMN, which adapt CLIP on a stream with the help of its text encoder."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gdalab.base import Method, Output
from gdalab.baselines.normalization import get_affine_parameters, get_norm_layers
from gdalab.baselines.online import OnlineMethod
from gdalab.models.classifier import Classifier, entropy
from gdalab.models.clip import ZeroShotHead
from gdalab.utils.modules import copy_frozen_module


@dataclass(eq=False, repr=False, kw_only=True)
class BAT(OnlineMethod):
    """Train the normalization layers of both of CLIP's encoders, one step per batch.

    The loss minimizes entropy, aligns each predicted class's mean image embedding (its prototype)
    with its text embedding, and separates the prototypes from each other.

    Maharana et al., "BATCLIP: Bimodal Online Test-Time Adaptation for CLIP", ICCV 2025.

    Args:
        classifier: A CLIP classifier.
        seed: Unused; the method is deterministic.
        optimizer: "adam", "adamw" or "sgd", with weight decay 0.01. "auto" is Adam for 11 to 100
            classes, else AdamW.
        rate: The learning rate. None is 1e-3 for up to 10 classes, else 5e-4.
        min_batch_size: Smaller batches lower the rate and mix in BatchNorm's source statistics.
        check_statistics: Keep the source statistics for a batch if its own make the predictions
            less informative. None is True unless the classes are ImageNet's.
    """

    weight_decay = 0.01

    def trainable(self, classifier: Classifier) -> list[Tensor]:
        return get_affine_parameters(get_norm_layers(classifier))

    def prepare(self) -> None:
        self.tokens = self.get_text_tower().tokenize_classes(self.classifier.classes)
        class_count = len(self.tokens)
        if self.optimizer == "auto":
            self.optimizer = "adam" if 10 < class_count <= 100 else "adamw"
        if self.rate is None:
            self.rate = 1e-3 if class_count <= 10 else 5e-4
        super().prepare()

    @torch.enable_grad()
    def adapt(self, x: Tensor) -> Output:
        image_embeddings = self.classifier.encoder.encode_unnormalized(x)
        text_embeddings = self.get_text_tower()(self.tokens)
        logits = self.classifier.head(F.normalize(image_embeddings, dim=1), text_embeddings)
        loss = compute_bat_loss(logits, image_embeddings, text_embeddings)
        self.step(self.gradient(loss))
        return Output(logits, x)

    def to_module(self) -> nn.Module:
        """Return the adapted classifier, with the adapted text encoder's class embeddings."""
        classifier: Any = super().to_module()
        embeddings = classifier.text(self.tokens)
        for head in classifier.head.modules():
            if isinstance(head, ZeroShotHead):
                head.embeddings = embeddings
        return classifier


def compute_bat_loss(logits: Tensor, image_embeddings: Tensor, text_embeddings: Tensor) -> Tensor:
    """mean H − mean_c μ_c·T_c − Σ_{c≠c′} (1 − cos(μ_c, μ_c′)), over the predicted classes c."""
    predicted_classes, prototype_indices = logits.argmax(1).unique(return_inverse=True)
    membership = F.one_hot(prototype_indices).T.float()  # [predicted classes,B]
    prototypes = membership @ image_embeddings / membership.sum(1, keepdim=True)
    alignment = (prototypes * text_embeddings[predicted_classes]).sum(1).mean()
    directions = F.normalize(prototypes, dim=1)
    separation = 2 * (1 - directions @ directions.T).triu(1).sum()
    return entropy(logits).mean() - alignment - separation


@dataclass(eq=False, repr=False, kw_only=True)
class DMN(Method):
    """Combine CLIP's prediction with one from a memory of earlier, confidently classified images.

    This is the paper's zero-shot variant, with a single view. No weight is trained.

    Zhang et al., "Dual Memory Networks: A Versatile Adaptation Approach for Vision-Language
    Models", CVPR 2024.

    Args:
        classifier: A CLIP classifier.
        seed: Unused; the method is deterministic.
        slots: The number of embeddings stored for each class. Those of lowest entropy are kept.
        sharpness: A stored embedding has the weight exp(−sharpness · (1 − cosine similarity)).
        alpha: The weight of the memory's probabilities. The zero-shot ones have weight 1.
    """

    slots: int = 30
    sharpness: float = 15.0
    alpha: float = 0.6

    scope = "stream"
    can_adapt_images = False

    def prepare(self) -> None:
        text = self.get_text_tower()
        # It gives the memory its width, dtype and device.
        self.example_embedding = text(text.tokenize(["a photo"]))[0]

    def reset(self) -> None:
        shape = (len(self.classifier.classes), self.slots)
        self.memory = self.example_embedding.new_zeros(*shape, len(self.example_embedding))
        self.entropies = self.example_embedding.new_full(shape, torch.inf)

    def adapt(self, x: Tensor) -> Output:
        embeddings = self.classifier.encoder(x)
        logits = self.classifier.head(embeddings)
        entropies = entropy(logits)
        head = MemoryHead(self.classifier.head, self.memory, self.sharpness, self.alpha)
        combined_logits = []
        for index, predicted_class in enumerate(logits.argmax(1).tolist()):
            self._update_memory(predicted_class, embeddings[index], entropies[index])
            combined_logits.append(head.add_memory(embeddings[index, None], logits[index, None]))
        return Output(torch.cat(combined_logits), x)

    def to_module(self) -> nn.Module:
        """Return a classifier that reads the current memory, and stores nothing more."""
        head = MemoryHead(self.classifier.head, self.memory, self.sharpness, self.alpha)
        return copy_frozen_module(self.classifier.with_head(head))

    def state(self) -> dict[str, Any]:
        return {"memory": self.memory.clone(), "entropies": self.entropies.clone()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.memory = state["memory"].clone()
        self.entropies = state["entropies"].clone()

    def _update_memory(self, class_index: int, embedding: Tensor, image_entropy: Tensor) -> None:
        slot = self.entropies[class_index].argmax()
        if image_entropy < self.entropies[class_index, slot]:
            self.memory[class_index, slot] = embedding
            self.entropies[class_index, slot] = image_entropy


class MemoryHead(nn.Module):
    """Averages the probabilities of `head` with those from DMN's `memory` [K,slots,D]."""

    memory: Tensor

    def __init__(self, head: nn.Module, memory: Tensor, sharpness: float, alpha: float) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("memory", memory)
        self.sharpness = sharpness
        self.alpha = alpha

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.add_memory(embeddings, self.head(embeddings))

    def add_memory(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        """Return the combined logits [B,K], given `head`'s `logits` for `embeddings` [B,D]."""
        affinity = (-self.sharpness * (1 - self.memory @ embeddings.T)).exp()  # [K,slots,B]
        prototypes = F.normalize(affinity.mT @ self.memory, dim=2)  # [K,B,D]
        memory_logits = 100 * (prototypes * embeddings).sum(2).T
        probabilities = logits.softmax(1) + self.alpha * memory_logits.softmax(1)
        return (probabilities / (1 + self.alpha)).clamp_min(1e-30).log()

"""`OnlineMethod`, the base class of methods that train on the test stream."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gdalab.baselines.normalization import (
    BatchStatisticsMethod,
    copy_with_affine_parameters,
    get_affine_parameters,
    get_norm_layers,
)
from gdalab.models.classifier import Classifier
from gdalab.utils.errors import GdalabError

OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}
SMALL_BATCH_DECAY = 0.02


@dataclass(eq=False, repr=False, kw_only=True)
class OnlineMethod(BatchStatisticsMethod):
    """The base class of methods that update weights after each batch, such as Tent.

    It trains a private copy of the classifier, so the caller's model never changes. The copy's
    BatchNorm layers use the statistics of the current batch. The class creates the optimizer and
    implements `reset`, `state`, `load_state` and `to_module`, so an interrupted evaluation resumes
    mid-stream, and the adapted classifier can be exported.

    To write a subclass:

    1. Define `adapt`. Compute a loss under `torch.enable_grad()`, and pass its `gradient` to
       `step`.
    2. Declare settings as dataclass fields.
    3. Override `trainable` to train anything but the normalization layers.
    4. If you keep other values between batches, extend `reset`, `state` and `load_state`.

    Args:
        classifier: The classifier to adapt.
        seed: Seeds the method's random draws.
        optimizer: "adam", "adamw" or "sgd" (with momentum 0.9). "auto" is Adam for up to 100
            classes, else SGD.
        rate: The learning rate. None is 2.5e-4 for SGD, else 1e-3.
        min_batch_size: A batch of n images below this has the weight n / `min_batch_size`, which
            scales the learning rate and mixes its BatchNorm statistics with the source's.
        check_statistics: Keep BatchNorm's source statistics, and learn as slowly as from one image,
            if the batch's statistics make the predictions less informative. It costs two forward
            passes. None is True unless the classes are ImageNet's.

    Attributes:
        weights: The parameters that are trained.
        initial_weights: Their values before the first batch.
        torch_optimizer: The `torch.optim.Optimizer` of `weights`.
        running_average: The last result of `update_running_average`, or None.
        weight_decay: A class attribute for the optimizer. 0 keeps PyTorch's default.
        nesterov: A class attribute: whether SGD uses Nesterov momentum.

    Example:
        >>> from dataclasses import dataclass
        >>> import torch
        >>> @dataclass(eq=False, repr=False, kw_only=True)
        ... class PseudoLabel(gdalab.OnlineMethod):
        ...     threshold: float = 0.5
        ...
        ...     @torch.enable_grad()
        ...     def adapt(self, x):
        ...         logits = self.classifier(x)
        ...         confidence, labels = logits.softmax(1).max(1)
        ...         keep = confidence > self.threshold
        ...         if keep.any():
        ...             loss = torch.nn.functional.cross_entropy(logits[keep], labels[keep])
        ...             self.step(self.gradient(loss))
        ...         return gdalab.Output(logits, x)
        >>> pseudo_label = PseudoLabel(classifier, threshold=0.3, rate=1e-3)
        >>> output = pseudo_label(x)
    """

    optimizer: Literal["auto", "adam", "adamw", "sgd"] = "auto"
    rate: float | None = None

    scope = "stream"
    weight_decay = 0.0
    nesterov = False

    def trainable(self, classifier: Classifier) -> list[Tensor]:
        """Choose what to train: by default, the affine parameters of the encoder's norm layers.

        Args:
            classifier: The original or its copy. Select from this, not from `self.classifier`.

        Returns:
            The parameters to train, in the same order on every call.
        """
        return get_affine_parameters(get_norm_layers(classifier.encoder))

    def prepare(self) -> None:
        """Copy the classifier, and resolve the defaults of `optimizer` and `rate`."""
        self.classifier = copy_with_affine_parameters(self.classifier).private_copy(self.trainable)
        self.use_batch_statistics()
        self.weights = self.trainable(self.classifier)
        if not self.weights:
            raise GdalabError(
                f"{type(self).__name__} trains normalization layers, and classifier "
                f"{self.classifier.name!r} has none (BatchNorm, GroupNorm, InstanceNorm, "
                "LayerNorm, RMSNorm). Use a method that supports any model, such as memo."
            )
        self.initial_weights = [weight.detach().clone() for weight in self.weights]
        if self.optimizer == "auto":
            self.optimizer = "adam" if has_few_classes(self.classifier) else "sgd"
        if self.rate is None:
            self.rate = self.get_default_rate()

    def get_default_rate(self) -> float:
        """Return the learning rate for `optimizer` if `rate` is None."""
        return 2.5e-4 if self.optimizer == "sgd" else 1e-3

    def reset(self) -> None:
        """Restore the initial weights and statistics, and clear the optimizer and the average."""
        super().reset()
        self.set_weights(self.initial_weights)
        self.running_average: Tensor | None = None
        options: dict[str, Any] = {"lr": self.rate}
        if self.optimizer == "sgd":
            options |= {"momentum": 0.9, "nesterov": self.nesterov}
        if self.weight_decay:
            options["weight_decay"] = self.weight_decay
        self.torch_optimizer = OPTIMIZERS[self.optimizer](self.weights, **options)

    def gradient(self, loss: Tensor) -> tuple[Tensor, ...]:
        """Differentiate a loss with respect to `weights`.

        Args:
            loss: A scalar that was computed under `torch.enable_grad()`.

        Returns:
            One gradient for each of `weights`. It is zero if the loss doesn't use that weight.
        """
        return torch.autograd.grad(loss, self.weights, materialize_grads=True)

    def step(self, gradients: tuple[Tensor, ...]) -> None:
        """Take one optimizer step.

        A batch below `min_batch_size` lowers the rate, and pulls the weights toward their initial
        values. That bounds their drift, which would otherwise end in one class for every image.

        Args:
            gradients: One gradient for each of `weights`.
        """
        for weight, weight_gradient in zip(self.weights, gradients, strict=True):
            weight.grad = weight_gradient
        group = self.torch_optimizer.param_groups[0]
        rate = group["lr"]
        group["lr"] = self.batch_weight * rate
        self.torch_optimizer.step()
        group["lr"] = rate
        self.torch_optimizer.zero_grad()
        if self.batch_weight < 1:
            self.decay_weights(SMALL_BATCH_DECAY * (1 - self.batch_weight))

    @torch.no_grad()
    def decay_weights(self, fraction: float) -> None:
        """Move `weights` toward `initial_weights`.

        Args:
            fraction: The part of the distance to move, from 0 to 1.
        """
        for weight, initial_weight in zip(self.weights, self.initial_weights, strict=True):
            weight.lerp_(initial_weight, fraction)

    def update_running_average(self, value: Tensor) -> Tensor:
        """Update `running_average`, an exponential moving average with momentum 0.9.

        Args:
            value: The new value. The first one initializes the average.

        Returns:
            The updated average, detached.
        """
        previous = value if self.running_average is None else self.running_average
        self.running_average = (0.9 * previous + 0.1 * value).detach()
        return self.running_average

    @torch.no_grad()
    def set_weights(self, values: list[Tensor]) -> None:
        """Overwrite `weights` in place.

        Args:
            values: One tensor for each of `weights`.
        """
        for weight, value in zip(self.weights, values, strict=True):
            weight.copy_(value)

    def state(self) -> dict[str, Any]:
        """Return a copy of the weights, the optimizer's state and the running averages."""
        # Unfinished runs store these keys, so they can't be renamed.
        state = {
            "weights": [weight.detach() for weight in self.weights],
            "stepper": self.torch_optimizer.state_dict(),
            "average": self.running_average,
            "statistics": [(hook.average, hook.image_count) for hook in self.hooks],
        }
        return copy.deepcopy(state)

    def load_state(self, state: dict[str, Any]) -> None:
        """Continue from an earlier point of the stream.

        Args:
            state: A result of `state()`.
        """
        self.set_weights(state["weights"])
        self.torch_optimizer.load_state_dict(copy.deepcopy(state["stepper"]))
        self.running_average = state["average"]
        for hook, statistics in zip(self.hooks, state.get("statistics", []), strict=False):
            hook.average, hook.image_count = statistics


def get_all_weights(classifier: Classifier) -> list[Tensor]:
    """Return the parameters of the encoder and the head."""
    # ModuleList lists a parameter once even if the encoder and the head share it.
    return list(nn.ModuleList([classifier.encoder, classifier.head]).parameters())


def compute_symmetric_cross_entropy(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Return the mean [B] of the cross-entropies of two predictions, each against the other."""
    log_p, log_q = logits.log_softmax(1), other_logits.log_softmax(1)
    return -(log_p.exp() * log_q + log_q.exp() * log_p).sum(1) / 2


def has_few_classes(classifier: Classifier) -> bool:
    """Whether the papers' CIFAR hyperparameters apply, rather than their ImageNet ones."""
    return len(classifier.classes) <= 100

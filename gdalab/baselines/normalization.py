"""Find a network's normalization layers, and make its BatchNorm layers use test statistics."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNorm

from gdalab.base import Method, Output
from gdalab.models.classifier import Classifier, entropy, log_mean_probability
from gdalab.utils.modules import copy_frozen_module

TORCH_NORM_TYPES = (BatchNorm, InstanceNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
MIN_BATCH_SIZE = 16  # the smallest batch size that BN and Tent are published with, in GDA's paper
# Batch statistics are rejected if they keep less than this share of the mutual information.
MIN_INFORMATION_RATIO = 0.95
AVERAGE_BATCH_COUNT = 10  # exported statistics average about this many recent batches


@dataclass(eq=False, repr=False, kw_only=True)
class BatchStatisticsMethod(Method):
    """The base class of `BN` and `OnlineMethod`, which document its settings.

    A subclass copies the classifier in `prepare`, and then calls `use_batch_statistics`.
    """

    min_batch_size: int = MIN_BATCH_SIZE
    check_statistics: bool | None = None

    can_adapt_images = False
    batch_weight = 1.0  # how far the current batch is trusted, from 0 to 1

    def use_batch_statistics(self) -> None:
        """Add a `StatisticsHook` to each BatchNorm layer of `classifier`, which must be a copy."""
        self.hooks = []
        for layer in get_batch_norm_layers(self.classifier):
            self.hooks.append(StatisticsHook(layer, self.min_batch_size))
            layer.register_forward_pre_hook(self.hooks[-1])
            self.classifier.encoder.chunk_size = None
        if self.check_statistics is None:
            self.check_statistics = not self.classifier.is_imagenet

    def process_batch(self, x: Tensor) -> Output:
        self.batch_weight = compute_batch_weight(len(x), self.min_batch_size)
        try:
            self._set_statistics_weight(self.batch_weight)
            if self.check_statistics and self.hooks and not self._select_statistics(x):
                self.batch_weight = compute_batch_weight(1, self.min_batch_size)
            self.record_next_statistics()
            output = self.adapt(x)
            for hook in self.hooks:
                hook.update_average(len(x))
            return output
        finally:
            self._set_statistics_weight(None)

    def record_next_statistics(self) -> None:
        """Make the next forward pass the one whose statistics `to_module` keeps for this batch."""
        for hook in self.hooks:
            hook.recorded = None

    def reset(self) -> None:
        for hook in self.hooks:
            hook.average = hook.source
            hook.image_count = 0

    def to_module(self) -> nn.Module:
        """Return the adapted classifier, with the mean statistics of the recent batches."""
        classifier = copy_frozen_module(self.classifier)
        for layer in get_batch_norm_layers(classifier):
            for key, hook in list(layer._forward_pre_hooks.items()):
                if isinstance(hook, StatisticsHook):
                    layer.running_mean, layer.running_var = hook.average.clone().unbind()
                    del layer._forward_pre_hooks[key]
        return classifier.eval()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"revision": 2}

    def _select_statistics(self, x: Tensor) -> bool:
        """Switch to the source statistics, and return False, if they separate `x` better.

        A head that was trained on a frozen backbone expects its own images to be normalized with
        another data set's statistics. The batch's statistics then remove what the head reads.
        """
        information = compute_mutual_information(self.classifier.compute_logits(x))
        self._set_statistics_weight(0)
        source_information = compute_mutual_information(self.classifier.compute_logits(x))
        if len(x) > 1 and information < MIN_INFORMATION_RATIO * source_information:
            return False
        self._set_statistics_weight(self.batch_weight)
        return True

    def _set_statistics_weight(self, weight: float | None) -> None:
        for hook in self.hooks:
            hook.weight = weight


class StatisticsHook:
    """A forward pre-hook that makes a BatchNorm layer use w·batch + (1 − w)·source statistics.

    Args:
        layer: The layer, whose running statistics are the source statistics.
        min_batch_size: The batch size at which w reaches 1.

    Attributes:
        weight: w. None computes it from the size of the layer's input.
        source: The source mean and variance [2,C].
        recorded: The mean and variance of the first forward pass since it was set to None.
        average: The moving average [2,C] of the recorded statistics.
    """

    def __init__(self, layer: Any, min_batch_size: int) -> None:
        self.min_batch_size = min_batch_size
        self.has_source = layer.running_mean is not None
        if self.has_source:
            self.source = torch.stack([layer.running_mean, layer.running_var])
        else:
            ones = torch.ones_like(layer.weight)
            self.source = torch.stack([0 * ones, ones])
        self.weight: float | None = None
        self.recorded: tuple[Tensor, Tensor, float] | None = None
        self.average = self.source
        self.image_count = 0

    def __call__(self, layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0]
        value_count = x.numel() // x.shape[1]
        weight = self.weight
        if weight is None:
            weight = compute_batch_weight(len(x), self.min_batch_size)
        if not self.has_source:
            weight = 1
        if value_count == 1:  # one value has no variance
            weight = 0

        source = self.source.to(x.device)
        layer.running_mean, layer.running_var = mean, variance = [row.clone() for row in source]
        variance_factor = 1.0
        # SyncBatchNorm in training mode would share statistics between processes.
        is_trainable = isinstance(layer, BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
        layer.training = weight == 1 and is_trainable
        if layer.training:
            # The fused kernel writes the mean and the unbiased variance to the running statistics.
            layer.track_running_stats = True
            layer.momentum = 1.0
            variance_factor = 1 - 1 / value_count
        elif weight > 0:
            batch_variance, batch_mean = torch.var_mean(
                x.float(), [0, *range(2, x.ndim)], correction=0
            )
            mean = mean.lerp(batch_mean, weight)
            variance = variance.lerp(batch_variance, weight)
            # The layer applies the source statistics, so map the mixed statistics onto those.
            eps = getattr(layer, "eps", 1e-5)  # transformers' frozen layers have no attribute
            scale = ((source[1] + eps) / (variance + eps)).sqrt()
            shift = source[0] - scale * mean
            shape = (-1, *[1] * (x.ndim - 2))
            x = torch.addcmul(shift.view(shape), x, scale.view(shape)).to(x.dtype)
        if self.recorded is None:
            self.recorded = (mean.detach(), variance.detach(), variance_factor)
        return (x, *inputs[1:])

    def update_average(self, batch_size: int) -> None:
        """Add the recorded statistics to `average`, weighted by `batch_size`."""
        if self.recorded is None:  # the layer didn't run
            return
        mean, variance, variance_factor = self.recorded
        self.image_count += batch_size
        full_batch_size = max(batch_size, self.min_batch_size)
        weight = batch_size / min(self.image_count, AVERAGE_BATCH_COUNT * full_batch_size)
        self.average = self.average.lerp(torch.stack([mean, variance_factor * variance]), weight)


def compute_batch_weight(batch_size: int, min_batch_size: int) -> float:
    """Return the batch's share after source samples pad it to `min_batch_size`."""
    return min(1, batch_size / min_batch_size)


def compute_mutual_information(logits: Tensor) -> Tensor:
    """Return H(mean p) − mean H(p), which is high for confident and diverse predictions."""
    return entropy(log_mean_probability(logits, dim=0)) - entropy(logits).mean()


def get_norm_layers(network: nn.Module) -> dict[str, nn.Module]:
    """Return the normalization layers by name, including those of other libraries."""
    return {name: layer for name, layer in network.named_modules() if _is_norm_layer(layer)}


def get_affine_parameters(layers: dict[str, nn.Module]) -> list[Tensor]:
    """Return the scales and biases of normalization layers."""
    parameters: list[Tensor] = []
    for layer in layers.values():
        parameters.extend(layer.parameters(recurse=False))
    return parameters


def get_batch_norm_layers(classifier: Classifier) -> list[Any]:
    """Return the encoder's BatchNorm layers, including frozen ones."""
    layers = classifier.encoder.modules()
    return [layer for layer in layers if isinstance(layer, BatchNorm) or _is_frozen_norm(layer)]


def copy_with_affine_parameters(classifier: Classifier) -> Classifier:
    """Copy `classifier`, and give each normalization layer parameters. No logit changes."""
    classifier = classifier.private_copy(lambda _: [])
    device = classifier.runtime.device
    for layer in get_norm_layers(classifier).values():
        values = {}
        if _is_frozen_norm(layer):
            values = {"weight": layer.weight, "bias": layer.bias}
        elif isinstance(layer, TORCH_NORM_TYPES) and layer.weight is None:
            shape_names = ("num_features", "num_channels", "normalized_shape")
            shape = next(getattr(layer, name) for name in shape_names if hasattr(layer, name))
            values["weight"] = torch.ones(shape, device=device)
            if hasattr(layer, "bias"):
                values["bias"] = torch.zeros(shape, device=device)
        for name, value in values.items():
            setattr(layer, name, nn.Parameter(value, requires_grad=False))  # type: ignore[arg-type]
    return classifier


def _is_norm_layer(layer: nn.Module) -> bool:
    """timm and transformers have no base class, so match the name and per-channel parameters."""
    if isinstance(layer, TORCH_NORM_TYPES) or _is_frozen_norm(layer):
        return True
    parameters = list(layer.parameters(recurse=False))
    is_leaf = len(parameters) == len(list(layer.parameters()))
    is_per_channel = all(parameter.numel() in parameter.shape for parameter in parameters)
    has_norm_name = bool(re.search(r"Norm(alization)?(?![a-z])", type(layer).__name__))
    return bool(parameters) and is_leaf and is_per_channel and has_norm_name


def _is_frozen_norm(layer: nn.Module) -> bool:
    """Whether `layer` is a frozen BatchNorm, as in torchvision, timm and transformers."""
    names = ("weight", "bias", "running_mean", "running_var")
    has_tensors = all(isinstance(getattr(layer, name, None), Tensor) for name in names)
    return has_tensors and not isinstance(layer, BatchNorm) and "BatchNorm" in type(layer).__name__

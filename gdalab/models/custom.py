"""Wrap an arbitrary network as a Classifier: locate its logits and name its classes.

Each optimization (a separate head, channels-last format, chunking, reduced precision) is enabled
only if it leaves the logits of a probe batch unchanged.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gdalab.data.classes import get_imagenet_index, get_imagenet_names
from gdalab.models.classifier import Classes, Classifier, Encoder, check_class_names
from gdalab.models.introspection import (
    OutputKey,
    PreprocessOptions,
    find_library_models,
    find_scores,
    find_tensors,
    get_problem_type,
    get_saved_class_names,
    infer_preprocess,
    is_headless,
)
from gdalab.utils.device import Runtime, is_out_of_memory
from gdalab.utils.errors import GdalabError
from gdalab.utils.modules import copy_module, use_eval_mode

ScoreType = Literal["logits", "softmax", "sigmoid"]

IMAGENET_CAT_INDICES = range(281, 288)
IMAGENET_CUP_INDICES = (504, 967, 968)  # coffee mug, espresso, cup
MULTI_LABEL_HINT = (
    "gdalab applies a softmax, so each image must have exactly one class. To evaluate one label, "
    "wrap the model in a module that returns only that label's output."
)
# Tolerances relative to the largest absolute logit.
CPU_TOLERANCE = 1e-3
GPU_TOLERANCE = 1e-2  # TF32 convolutions have a 10-bit mantissa
LOW_PRECISION_TOLERANCE = 0.15


class TimmBackbone(nn.Module):
    """Runs the timm model `model` up to, and excluding, its final linear layer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.forward_head(self.model.forward_features(x), pre_logits=True)


class LogitsAdapter(nn.Module):
    """Converts a network's output to logits [B,K] for two or more classes.

    Args:
        model: The network.
        key: Where its output holds the class scores.
        score_type: Whether those scores are logits, or the result of a softmax or a sigmoid.
    """

    def __init__(self, model: nn.Module, key: OutputKey, score_type: ScoreType) -> None:
        super().__init__()
        self.model = model
        self.key = key
        self.score_type = score_type
        # Some networks squeeze the batch axis of a single image, and then fail.
        self.duplicates_single_image = False

    def forward(self, x: Tensor) -> Tensor:
        if self.duplicates_single_image and x.shape[0] == 1:
            return self(torch.cat([x, x]))[:1]
        return self.extract_logits(self.model(x), x.shape[0])  # len() would fix it on export

    def extract_logits(self, output: Any, batch_size: int) -> Tensor:
        """Convert the network's `output` for `batch_size` images to logits."""
        scores = find_tensors(output)[self.key].reshape(batch_size, -1).float()
        if self.score_type == "softmax":
            return scores.clamp_min(torch.finfo().tiny).log()
        if self.score_type == "sigmoid":
            scores = scores.logit(eps=torch.finfo().eps)
        if scores.shape[1] == 1:  # softmax([0, z]) is [1 − sigmoid(z), sigmoid(z)]
            return torch.cat([torch.zeros_like(scores), scores], dim=1)
        return scores


@dataclass(frozen=True)
class Probe:
    """Two preprocessed images `x`, a cat and a cup, and the network's reference `logits`."""

    x: Tensor
    logits: Tensor

    def is_reproduced_by(
        self, function: Callable[[Tensor], Tensor], tolerance: float | None = None
    ) -> bool:
        """Return whether `function(x)` equals `logits`, within the relative `tolerance`."""
        try:
            logits = function(self.x.clone())
        except Exception as error:  # user code may raise any exception
            if is_out_of_memory(error):
                raise
            return False
        if tolerance is None:
            tolerance = CPU_TOLERANCE if self.x.is_cpu else GPU_TOLERANCE
        expected = self.logits[: len(logits)]
        if logits.shape != expected.shape:
            return False
        max_error = (logits.to(expected) - expected).abs().max()
        return bool(max_error <= tolerance * expected.abs().max())

    def has_imagenet_outputs(self) -> bool:
        """Return whether the top 5 logits of both images include their ImageNet classes."""
        if self.logits.shape[1] != 1000:
            return False
        cat_top5, cup_top5 = map(set, self.logits.topk(5).indices.tolist())
        return bool(cat_top5 & set(IMAGENET_CAT_INDICES) and cup_top5 & set(IMAGENET_CUP_INDICES))


@torch.no_grad()
def wrap_network(
    name: str,
    network: nn.Module,
    options: PreprocessOptions,
    classes: Classes | None,
    output: OutputKey,
    runtime: Runtime,
    original: nn.Module | None = None,
    *,
    is_imagenet: bool = False,
) -> Classifier:
    """Wrap a network as a Classifier.

    Args:
        name: The classifier's name.
        network: The network. It is modified in place.
        options: The preprocessing that the user specified.
        classes: As for `load_classifier`.
        output: As for `load_classifier`.
        runtime: The device and the precision.
        original: The user's module, if `network` is a copy of it. Their logits must agree.
        is_imagenet: Whether 1,000 outputs are known to be ImageNet's classes. Otherwise that is
            determined from the predictions for the probe batch.

    Returns:
        A classifier with the same predictions as `network`.
    """
    fp32_runtime = replace(runtime, precision="fp32")
    fp32_runtime.freeze(network, channels_last=False)
    library_models = find_library_models(network)
    if library_models == [network] and is_headless(network):
        raise GdalabError(f"{name} has no classification head, so it returns features, not logits.")
    preprocess, x = infer_preprocess(network, options)
    x = x.to(runtime.device)
    adapter = _create_adapter(network, x, output, None if classes is None else len(classes))
    probe = Probe(x, adapter(x.clone()))
    if original is not None:
        _check_copy(original, adapter, probe)

    supports_chunks = _enable_single_images(adapter, probe)
    backbone, head = _split_head(adapter, probe)
    fp32_runtime.freeze(backbone, channels_last=True)
    channels_last = probe.is_reproduced_by(lambda x: head(backbone(_to_channels_last(x))))
    if original is None and not _supports_precision(runtime, backbone, head, channels_last, probe):
        runtime = fp32_runtime

    encoder = Encoder(backbone, preprocess, runtime, channels_last=channels_last)
    if not supports_chunks:
        encoder.chunk_size = None
    encoder.is_normalization_assumed = original is not None and not options.has_normalization()
    output_count = probe.logits.shape[1]
    encoder.is_photographic = probe.has_imagenet_outputs()
    is_imagenet = output_count == 1000 and (is_imagenet or probe.has_imagenet_outputs())
    saved_names = get_saved_class_names(library_models[0]) if len(library_models) == 1 else None
    return create_classifier(
        name, encoder, head, output_count, classes, saved_names, is_imagenet=is_imagenet
    )


def create_classifier(
    name: str,
    encoder: Encoder,
    head: nn.Module,
    output_count: int,
    classes: Classes | None,
    saved_names: list[str] | None = None,
    *,
    is_imagenet: bool,
) -> Classifier:
    """Create a Classifier and name its outputs.

    Args:
        name: The classifier's name.
        encoder: Maps images to features.
        head: Maps features to logits.
        output_count: The number of logits.
        classes: As for `load_classifier`.
        saved_names: The class names that were saved with the model, if any.
        is_imagenet: Whether the outputs are ImageNet's classes, unless `saved_names` differ.

    Returns:
        A classifier whose names are the first that fit of `classes`, `saved_names`, ImageNet's
        names and the output indices.
    """
    names = None if classes is None or isinstance(classes, Mapping) else check_class_names(classes)
    if names and len(names) == output_count:
        return Classifier(name, encoder, head, names, is_imagenet=names == get_imagenet_names())
    if saved_names and len(saved_names) == output_count:
        is_imagenet = _are_imagenet_names(saved_names)
        classifier = Classifier(name, encoder, head, saved_names, is_imagenet=is_imagenet)
    elif is_imagenet:
        classifier = Classifier(name, encoder, head, get_imagenet_names(), is_imagenet=True)
    elif names:
        raise GdalabError(
            f"{name} has {output_count} outputs, but classes lists {len(names)} names."
        )
    else:
        indices = [str(index) for index in range(output_count)]
        classifier = Classifier(name, encoder, head, indices, is_unnamed=True)
    return classifier if classes is None else classifier.with_classes(classes)


def _are_imagenet_names(names: list[str]) -> bool:
    """Some of ImageNet's names are ambiguous, and published lists differ in a few others."""
    indices = [get_imagenet_index(name.split(",")[0]) for name in names]
    match_count = sum(index == position for position, index in enumerate(indices))
    return len(names) == 1000 and match_count >= 900


# Locating the logits


class _SigmoidRecorder(TorchFunctionMode):
    """Records the result of the last sigmoid call. Values in [0,1] alone could also be logits."""

    result: Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if "sigmoid" in re.split("[._]", getattr(function, "__name__", "")):
            self.result = result
        return result

    def has_produced(self, scores: Tensor) -> bool:
        if self.result is None:
            return False
        return bool(torch.isin(scores.cpu(), self.result.float().cpu()).all())


def _create_adapter(
    network: nn.Module, x: Tensor, key: OutputKey, class_count: int | None
) -> LogitsAdapter:
    """Run `network` on `x` to determine the location and the type of its scores."""
    with _SigmoidRecorder() as sigmoid_recorder:
        output = network(x.clone())
    candidates = find_scores(output, len(x))
    if key is None:
        key = _select_output_key(candidates, class_count)
    elif key not in candidates:
        raise GdalabError(f"output must be one of {list(candidates)}, got {key!r}.")
    scores = candidates[key].float()
    if not scores.isfinite().all():
        raise GdalabError("The module returns NaN or infinite values. Check its weights.")
    is_sigmoid = sigmoid_recorder.has_produced(scores)
    _check_problem_type(network, scores.shape[1], is_sigmoid)
    if is_sigmoid:
        return LogitsAdapter(network, key, "sigmoid")
    sums_to_one = (scores.sum(1) - 1).abs().max() < 1e-4
    if scores.shape[1] > 1 and scores.min() >= 0 and sums_to_one:
        return LogitsAdapter(network, key, "softmax")
    return LogitsAdapter(network, key, "logits")


def _check_problem_type(network: nn.Module, score_count: int, is_sigmoid: bool) -> None:
    """Reject a network whose scores are not those of mutually exclusive classes."""
    if is_sigmoid and score_count > 1:
        raise GdalabError(
            f"The model ends in a sigmoid over {score_count} outputs, as a multi-label model does. "
            f"{MULTI_LABEL_HINT} If the classes are mutually exclusive, remove the sigmoid."
        )
    for model in find_library_models(network):
        problem_type = get_problem_type(model, score_count)
        if problem_type == "regression":
            raise GdalabError("The model has problem_type='regression', so it is no classifier.")
        if problem_type == "multi_label_classification" and score_count > 1:
            raise GdalabError(
                f"The model is multi-label (problem_type={problem_type!r}). {MULTI_LABEL_HINT}"
            )


def _select_output_key(scores: Mapping[OutputKey, Tensor], class_count: int | None) -> OutputKey:
    if "logits" in scores:
        return "logits"
    if list(scores) == ["pooler_output"]:
        raise GdalabError("The module returns features, not logits. Add its classification head.")
    keys = [key for key in scores if scores[key].shape[1] == class_count] or list(scores)
    if len(keys) > 1:
        choices = " or ".join(f"output={key!r}" for key in keys)
        raise GdalabError(f"The module returns several tensors. Select its logits with {choices}.")
    return keys[0]


# Checks on the probe batch


def _check_copy(original: nn.Module, adapter: LogitsAdapter, probe: Probe) -> None:
    float_weights = (weight for weight in original.parameters() if weight.is_floating_point())
    reference = next(float_weights, probe.x)  # has the original's device and dtype

    def run_original(x: Tensor) -> Tensor:
        with use_eval_mode(original):
            return adapter.extract_logits(original(x.to(reference)), len(x))

    tolerance = GPU_TOLERANCE if reference.dtype.itemsize >= 4 else LOW_PRECISION_TOLERANCE
    if not probe.is_reproduced_by(run_original, tolerance):
        raise GdalabError(
            f"A copy of {type(original).__name__} returns different logits from the original. "
            "Either it is random in eval mode, or a hook or a closure refers to external state."
        )


def _enable_single_images(adapter: LogitsAdapter, probe: Probe) -> bool:
    """Make `adapter` accept one image, and return whether logits are independent of the batch."""
    if probe.is_reproduced_by(lambda x: adapter(x[:1])):
        return True
    adapter.duplicates_single_image = True
    return probe.is_reproduced_by(lambda x: adapter(x[:1]))


def _split_head(adapter: LogitsAdapter, probe: Probe) -> tuple[nn.Module, nn.Module]:
    """Return a backbone and a head. Unless timm's split works, the logits serve as features."""
    model: Any = adapter.model
    try:
        last_layer = model.get_classifier()
    except AttributeError:
        last_layer = None
    if isinstance(last_layer, nn.Linear) and not adapter.duplicates_single_image:
        backbone = TimmBackbone(model)
        head = copy_module(last_layer)
        if probe.is_reproduced_by(lambda x: head(backbone(x))):
            return backbone, head
    return adapter, nn.Identity()


def _supports_precision(
    runtime: Runtime, backbone: nn.Module, head: nn.Module, channels_last: bool, probe: Probe
) -> bool:
    if runtime.precision == "fp32":
        return True
    converted = runtime.freeze(copy.deepcopy(backbone), channels_last)
    return probe.is_reproduced_by(
        lambda x: head(runtime.run(converted, x)), LOW_PRECISION_TOLERANCE
    )


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

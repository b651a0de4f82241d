"""Class activation maps (CAMs) for CNNs and transformers, computed by pytorch-grad-cam.

The library computes the map of one layer. This module selects that layer, reshapes its output to
a grid, and aligns the map with the image.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gdalab.data.images import check_batch
from gdalab.models.classifier import Classifier
from gdalab.models.custom import LogitsAdapter, TimmBackbone
from gdalab.models.factory import load_classifier
from gdalab.models.preprocess import resize
from gdalab.utils.errors import (
    GdalabError,
    GdalabWarning,
    check_integer,
    check_name,
    make_unknown_name_error,
)
from gdalab.utils.modules import strip_wrapper_names

Target = int | str | None  # a class index or name; None is the image's predicted class
Reshape = Callable[[Tensor], Tensor]  # maps a layer's output to an fp32 grid [B,C,h,w]

# Each variant's class in pytorch_grad_cam. XGradCAM and GradCAMElementWise are omitted because
# their maps miss the object in vision transformers.
VARIANTS = {
    "gradcam": "GradCAM",
    "gradcam++": "GradCAMPlusPlus",
    "hirescam": "HiResCAM",
    "layercam": "LayerCAM",
}
# Inside attention, the first four output keys, values or attention weights, whose shapes resemble
# those of features. A ScriptModule accepts no hooks.
EXCLUDED_LAYER_TYPES = (nn.Linear, nn.Dropout, nn.Softmax, nn.Identity, torch.jit.ScriptModule)


class TargetLayer(NamedTuple):
    """The layer whose output a CAM is computed from, and how to reshape that output."""

    module: nn.Module
    reshape: Reshape


def grad_cam(
    classifier: Classifier,
    x: Tensor,
    target: Target | Sequence[Target] | Tensor = None,
    layer: str | nn.Module | None = None,
    *,
    variant: str = "gradcam",
) -> Tensor:
    """Compute Grad-CAM (Selvaraju et al., 2017): which regions raise the logit of a class.

    Args:
        classifier: The model to explain, from `load_classifier`. It is not modified.
        x: Images [B,3,H,W] in [0,1].
        target: A class index or name, or a list with one for each image. None is each image's
            predicted class.
        layer: A layer of your module, or its name. None is the last layer whose spatial
            positions affect the logits.
        variant: The formula, as pytorch-grad-cam implements it: "gradcam", "gradcam++",
            "hirescam" or "layercam".

    Returns:
        Heat maps [B,H,W] in [0,1], on the CPU. They are 0 where the classifier crops the image.

    Example:
        >>> classifier = gdalab.load_classifier("resnet50")
        >>> x = gdalab.load_sample("cat")
        >>> heatmaps = gdalab.grad_cam(classifier, x, "Egyptian cat", variant="gradcam++")
    """
    check_name("variant", variant, VARIANTS)
    classifier = load_classifier(classifier)
    x = check_batch(x)
    class_indices = _resolve_targets(classifier, target, len(x))
    layer_path = None if layer is None else _resolve_layer_path(classifier, layer)
    _, heatmaps = compute_logits_and_cam(classifier, x, class_indices, layer_path, variant)
    return heatmaps


def compute_logits_and_cam(
    classifier: Classifier,
    x: Tensor,
    targets: Sequence[int | None],
    layer: str | None = None,
    variant: str = "gradcam",
) -> tuple[Tensor, Tensor]:
    """Compute logits and heat maps from one forward pass, after one image has selected the layer.

    Args:
        classifier: The model to explain. It is not modified.
        x: Images [B,3,H,W] in [0,1].
        targets: A class index for each image, or None for its predicted class.
        layer: A path for `classifier.get_submodule`. None selects the layer automatically.
        variant: A key of VARIANTS.

    Returns:
        Logits [B,K] and heat maps [B,H,W] in [0,1], both on the CPU.
    """
    return CamExplainer(classifier, layer, variant)(x, targets)


class CamExplainer:
    """`compute_logits_and_cam` for repeated calls, which share one copy and one layer selection.

    Args:
        classifier: The model to explain. It is not modified.
        layer: A path for `classifier.get_submodule`. None selects the layer automatically.
        variant: A key of VARIANTS.
    """

    @torch.inference_mode(False)
    def __init__(
        self, classifier: Classifier, layer: str | None = None, variant: str = "gradcam"
    ) -> None:
        # The copy receives the hooks, and the gradients that the library's backward() accumulates.
        self.model = classifier.private_copy(_get_trainable_parameters)
        self.model.encoder.chunk_size = None
        self.layer_path = layer
        self.variant = variant
        self.target_layers: dict[tuple[int, int], TargetLayer | None] = {}  # by image size

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, x: Tensor, targets: Sequence[int | None]) -> tuple[Tensor, Tensor]:
        """Return logits [B,K] and heat maps [B,H,W] for the images `x` and their `targets`."""
        model = self.model
        x = x.detach().to(model.runtime.device, copy=True)
        height, width = x.shape[2:]
        heatmaps = torch.zeros(len(x), height, width)
        if self.target_layers.get((height, width)) is None:
            self.target_layers[height, width] = _find_target_layer(model, x[:1], self.layer_path)
        target_layer = self.target_layers[height, width]
        chunk_size = model.runtime.get_chunk_size(4)
        if target_layer is None:
            message = f"{model.name} exposes no spatial layer, so its Grad-CAM is all zeros."
            warnings.warn(message, GdalabWarning, stacklevel=1)
            logits = [model.compute_logits(chunk).detach().cpu() for chunk in x.split(chunk_size)]
            return torch.cat(logits), heatmaps

        preprocess = model.encoder.preprocess
        visible = heatmaps[:, *preprocess.get_visible_region(height, width)]
        logits = []
        for start in range(0, len(x), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk_logits, maps = _run_cam(model, target_layer, self.variant, x[rows], targets[rows])
            logits.append(chunk_logits)
            maps = preprocess.crop_padding(maps, height, width)
            maps = resize(maps, visible.shape[1], visible.shape[2], "bilinear")
            visible[rows] = _normalize_maps(maps)
        return torch.cat(logits), heatmaps


def _resolve_targets(classifier: Classifier, target: Any, image_count: int) -> list[int | None]:
    if isinstance(target, Tensor | np.ndarray):
        target = target.tolist()
    targets = target if isinstance(target, list | tuple) else [target] * image_count
    if len(targets) != image_count:
        raise GdalabError(
            f"target must be one class, or one for each of the {image_count} images, "
            f"got {len(targets)}."
        )
    class_indices = []
    for value in targets:
        if isinstance(value, str):
            value = classifier.get_class_index(value)
        elif value is not None:
            check_integer("target", value, low=0, high=len(classifier.classes) - 1)
        class_indices.append(value)
    return class_indices


def _get_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _normalize_maps(maps: Tensor) -> Tensor:
    maps = maps - maps.amin((1, 2), keepdim=True)
    return maps / (maps.amax((1, 2), keepdim=True) + 1e-12)


# Running pytorch-grad-cam


class _CamModel(nn.Module):
    """The model that pytorch-grad-cam runs: images to class scores, with `tap` as target layer.

    The library hooks `tap` rather than the real layer, which may return a tuple or run twice.
    """

    def __init__(self, classifier: Classifier, layer: nn.Module) -> None:
        super().__init__()
        # These are bound methods, not submodules: the library calls eval(), which exported
        # modules reject.
        self.compute_logits = classifier.compute_logits
        self.register_layer_hook = layer.register_forward_hook
        self.is_zero_shot = classifier.text is not None
        self.tap = nn.Identity()
        # The library reads the device from the first parameter.
        self.device_marker = nn.Parameter(torch.empty(0, device=classifier.runtime.device))

    def forward(self, x: Tensor) -> Tensor:
        activations = []

        def capture_activation(layer: nn.Module, inputs: object, output: object) -> object:
            # The graph starts here, since earlier layers need no gradient.
            activation = _get_features(output).detach().requires_grad_()
            activations.append(activation)
            return _replace_features(output, activation.clone())  # the next layer may be in-place

        with self.register_layer_hook(capture_activation):
            logits = self.compute_logits(x)
        self.tap(activations[-1])
        self.has_tokens = activations[-1].ndim == 3
        self.logits = logits.detach().cpu()
        # Most of a zero-shot logit is shared by all prompts, and a one-logit network's first logit
        # is always 0. In both cases, only the difference from the mean depends on the class.
        if self.is_zero_shot or not logits[:, 0].any():
            return logits - logits.mean(1, keepdim=True)
        return logits


@functools.cache
def _create_cam_class(variant: str) -> type:
    """Subclass the library's variant. The import takes seconds, so it waits until first use."""
    import pytorch_grad_cam

    library_class: Any = getattr(pytorch_grad_cam, VARIANTS[variant])

    class AdjustedCam(library_class):
        def get_cam_image(
            self,
            x: Tensor,
            layer: nn.Module,
            targets: object,
            activations: np.ndarray,
            gradients: np.ndarray,
            eigen_smooth: bool = False,
        ) -> np.ndarray:
            maps = super().get_cam_image(x, layer, targets, activations, gradients, eigen_smooth)
            for image_map in maps:
                if image_map.max() <= 0:  # the library's ReLU would erase the whole map
                    image_map -= image_map.min()
            if self.model.has_tokens:  # attention reads some tokens and ignores others
                maps = maps * np.linalg.norm(gradients, axis=1)
            return maps

        def get_target_width_height(self, x: Tensor) -> None:
            """Disable the library's resizing, which ignores the classifier's crop and padding."""

    return AdjustedCam


def _run_cam(
    classifier: Classifier,
    target_layer: TargetLayer,
    variant: str,
    x: Tensor,
    targets: Sequence[int | None],
) -> tuple[Tensor, Tensor]:
    """Return logits [B,K], and maps [B,h,w] at the resolution of the layer."""
    model = _CamModel(classifier, target_layer.module)
    score_functions = [torch.max if index is None else itemgetter(index) for index in targets]
    # Not a `with` block: the library's __exit__ suppresses IndexError. Its hooks are on `model`
    # only, which is discarded.
    cam = _create_cam_class(variant)(model, [model.tap], reshape_transform=target_layer.reshape)
    maps = cam(x, score_functions)
    return model.logits, torch.from_numpy(maps[: len(x)])  # LogitsAdapter may duplicate an image


# Selecting the target layer


def _resolve_layer_path(classifier: Classifier, layer: str | nn.Module) -> str:
    """Return the path in `classifier` of its own layer, or of a layer of the original module."""
    paths = {module: path for path, module in classifier.named_modules()}
    if isinstance(layer, nn.Module) and layer in paths:
        return paths[layer]
    name = layer if isinstance(layer, str) else classifier.encoder.layer_names.get(layer)
    if name is None:
        raise GdalabError(
            "layer must be a layer of the module that you loaded, or its name, "
            f"got an unrelated {type(layer).__name__}."
        )
    network = classifier.encoder.network
    if isinstance(network, LogitsAdapter | TimmBackbone):
        network = network.model
    modules = dict(network.named_modules())
    for candidate in (strip_wrapper_names(name), name.removeprefix("visual.")):
        if candidate in modules:
            return paths[modules[candidate]]
    if name not in paths.values():
        raise make_unknown_name_error("layer", name, [path for path in modules if path])
    return name


def _find_target_layer(model: Classifier, x: Tensor, layer_path: str | None) -> TargetLayer | None:
    """Find the last layer whose spatial positions receive a gradient from the logits of `x`.

    In a CNN, that is the last feature map. In a transformer that classifies its class token, it
    is the input of the last attention layer. With `layer_path`, only that layer is a candidate.
    """
    if layer_path is None:
        modules = model.encoder.network.modules()
        candidates = [layer for layer in modules if not isinstance(layer, EXCLUDED_LAYER_TYPES)]
    else:
        candidates = [model.get_submodule(layer_path)]
    outputs: dict[nn.Module, Tensor] = {}

    def record_output(layer: nn.Module, inputs: object, output: object) -> object:
        outputs.pop(layer, None)  # a layer that runs twice is ordered by its last call
        features = _get_features(output)
        if not (isinstance(features, Tensor) and features.requires_grad):
            return output
        # A layer may return its input. The clone excludes gradients from that input's other uses.
        outputs[layer] = features.clone()
        return _replace_features(output, outputs[layer])

    with ExitStack() as hooks:
        for layer in candidates:
            hooks.enter_context(layer.register_forward_hook(record_output))
        logits = model.compute_logits(x.clone().requires_grad_())
    score = logits.square().sum()  # depends on every class

    height, width = model.encoder.preprocess.fit(x).shape[2:]
    for layer, output in reversed(outputs.items()):
        reshape = _select_reshape(output, height / width)
        if reshape is None or not score.requires_grad:
            continue
        (gradient,) = torch.autograd.grad(score, output, retain_graph=True, materialize_grads=True)
        if reshape(gradient).flatten(2)[..., 1:].any():  # position 0 may be a class token
            return TargetLayer(layer, reshape)
    if layer_path is not None:
        raise GdalabError(
            f"layer {layer_path!r} has no positions that affect the logits. Choose an earlier "
            "layer, such as a transformer's last norm before attention, or omit layer=."
        )
    return None


def _get_features(output: Any) -> Any:
    """Some blocks return a tuple whose first item is their features."""
    return output[0] if type(output) is tuple and output else output


def _replace_features(output: Any, features: Tensor) -> Any:
    return (features, *output[1:]) if type(output) is tuple else features


def _select_reshape(output: Tensor, aspect_ratio: float) -> Reshape | None:
    """Return None if `output` is not spatial. `aspect_ratio` is the input's height / width."""
    if output.ndim not in (3, 4) or len(output) > 2:  # attention windows enlarge the batch axis
        return None
    if output.ndim == 3:
        token_count = output.shape[1]
        return functools.partial(_reshape_tokens, aspect_ratio) if token_count >= 4 else None
    if _is_grid(output.shape[2], output.shape[3], aspect_ratio):
        return Tensor.float
    if _is_grid(output.shape[1], output.shape[2], aspect_ratio):  # channels last, as in Swin
        return lambda features: features.permute(0, 3, 1, 2).float()
    return None


def _is_grid(row_count: int, column_count: int, aspect_ratio: float) -> bool:
    if min(row_count, column_count) <= 1:
        return False
    if row_count == column_count:  # adaptive pooling gives a square grid for any input
        return True
    # Strides round each side, so the ratio matches only approximately.
    return aspect_ratio != 1 and abs(math.log(row_count / column_count / aspect_ratio)) < 0.5


def _reshape_tokens(aspect_ratio: float, tokens: Tensor) -> Tensor:
    token_count = tokens.shape[1]
    row_count = max(1, int(math.sqrt(token_count * aspect_ratio) + 1e-6))
    column_count = max(1, int(math.sqrt(token_count / aspect_ratio) + 1e-6))
    patch_tokens = tokens[:, -row_count * column_count :]  # class and register tokens come first
    return patch_tokens.mT.unflatten(2, (row_count, column_count)).float()

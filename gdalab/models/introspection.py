"""Inspect a network: the preprocessing that it expects, its output tensors and its class names.

The user's options take precedence. Next comes the metadata of timm, torchvision or transformers.
Any other network gets unnormalized pixels. An ambiguous case raises an error that names the
argument to pass.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from gdalab.data.images import check_normalization
from gdalab.data.samples import load_sample
from gdalab.models import torchvision_recipes
from gdalab.models.hub import load_image_processor
from gdalab.models.preprocess import Preprocess
from gdalab.models.transforms import wrap_transform
from gdalab.utils.device import is_out_of_memory
from gdalab.utils.errors import GdalabError, check_integer, check_number, get_first_line
from gdalab.utils.modules import is_transformers_model

OutputKey = int | str | None  # a tuple index, a dict key or an attribute; None for a bare tensor

MAX_SIZE = 4096
# The sizes at which a network of unknown input size is probed, in order.
PROBE_SIZES = (224, 32, 28, 64, 96, 128, 256, 299, 384, 48, 16, 8)
PREPROCESS_HINT = "Pass transform=, or size=, mean= and std= (0 and 1 for unnormalized pixels)."
LIBRARY_PACKAGES = ("timm.models.", "torchvision.models.", "transformers.models.")


@dataclass(frozen=True)
class PreprocessOptions:
    """The preprocessing arguments of `load_classifier`. None means unspecified."""

    transform: Any = None
    size: int | None = None
    crop: float | None = None
    mean: Sequence[float] | float | None = None
    std: Sequence[float] | float | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            check_integer("size", self.size, high=MAX_SIZE)
        if self.crop is not None:
            check_number("crop", self.crop, low=0.1, high=1)
        if self.transform is not None and self.get_overrides():
            raise GdalabError("Pass either transform=, or size=, crop=, mean= and std=; not both.")

    def get_overrides(self) -> dict[str, Any]:
        """Return those of `size`, `crop`, `mean` and `std` that are specified."""
        values: dict[str, Any] = {"size": self.size, "crop": self.crop}
        values |= check_normalization(self.mean, self.std)
        return {name: value for name, value in values.items() if value is not None}

    def has_normalization(self) -> bool:
        """Return whether `transform`, `mean` or `std` is specified."""
        return any(value is not None for value in (self.transform, self.mean, self.std))

    def override_defaults(self, defaults: Preprocess) -> Preprocess:
        """Return `defaults`, with the specified options in place of its own."""
        if self.transform is not None:
            return wrap_transform(self.transform)
        overrides = self.get_overrides()
        if overrides and type(defaults) is not Preprocess and defaults.size:
            defaults = defaults.with_size(defaults.size)  # a wrapped transform ignores overrides
        return replace(defaults, **overrides)


def infer_preprocess(network: nn.Module, options: PreprocessOptions) -> tuple[Preprocess, Tensor]:
    """Determine the preprocessing of a network, and verify that the network accepts its result.

    Args:
        network: A frozen network.
        options: The preprocessing that the user specified.

    Returns:
        The preprocessing, and a probe batch of two images that it has been applied to.
    """
    if options.transform is not None:
        return _select_preprocess(network, _generate_transform_candidates(options.transform))
    library_models = find_library_models(network)
    if library_models == [network] and _is_library_layer(network):
        return _select_library_preprocess(network, network, options)

    # A wrapper may normalize in its own forward. Detecting that requires a size at which it runs.
    sizes = list(PROBE_SIZES)
    for model in library_models:
        with suppress(GdalabError):
            library_size = _get_library_preprocess(model, None).size
            if library_size is not None:
                sizes.append(library_size)
    candidates = _list_channel_candidates(options.override_defaults(Preprocess()))
    preprocess, x = _select_preprocess(network, candidates, sizes)

    if isinstance(network, torch.jit.ScriptModule | torch.fx.GraphModule):
        if not options.has_normalization():
            raise GdalabError(f"The preprocessing of a traced module is unknown. {PREPROCESS_HINT}")
        return preprocess, x
    has_library_layers = any(_is_library_layer(layer) for layer in network.modules())
    if not has_library_layers or _normalizes_input(network, x):
        return preprocess, x
    if len(library_models) == 1:
        return _select_library_preprocess(network, library_models[0], options)
    if not options.has_normalization():
        raise GdalabError(
            "The module contains parts of library models, which expect normalized images. "
            f"{PREPROCESS_HINT}"
        )
    return preprocess, x


def _select_library_preprocess(
    network: nn.Module, library_model: nn.Module, options: PreprocessOptions
) -> tuple[Preprocess, Tensor]:
    try:
        defaults = _get_library_preprocess(library_model, options.size)
    except GdalabError:
        if options.mean is None or options.std is None:
            raise
        defaults = Preprocess()  # the options are sufficient
    is_torchvision = not (_is_timm(library_model) or is_transformers_model(library_model))
    if is_torchvision and options.size is None and options.crop is None:
        torchvision_recipes.check_recipe_is_known(library_model)
    candidates = _list_channel_candidates(options.override_defaults(defaults))
    preprocess, x = _select_preprocess(network, candidates)
    if (
        preprocess.channels == "gray"
        and len(defaults.mean) == 3
        and not options.has_normalization()
    ):
        raise GdalabError(
            f"The model has 1 input channel, but its library's has 3. {PREPROCESS_HINT}"
        )
    return preprocess, x


def _generate_transform_candidates(transform: Any) -> Iterator[Preprocess]:
    """The transform of a one-channel network may expect grayscale images, as from MNIST."""
    errors = []
    for image_mode in ("RGB", "L"):
        try:
            yield wrap_transform(transform, image_mode)
        except GdalabError as error:
            errors.append(error)
    if len(errors) == 2:
        raise errors[0]


def _list_channel_candidates(preprocess: Preprocess) -> list[Preprocess]:
    mean = float(np.mean(preprocess.mean))
    std = float(np.mean(preprocess.std))
    return [preprocess, replace(preprocess, channels="gray", mean=(mean,), std=(std,))]


def _select_preprocess(
    network: nn.Module, candidates: Iterable[Preprocess], sizes: Sequence[int] = PROBE_SIZES
) -> tuple[Preprocess, Tensor]:
    """Return the first candidate for which `network` returns scores, and its probe batch."""
    device = next(network.parameters(), torch.empty(0)).device
    failures = []
    for preprocess in candidates:
        for size in [preprocess.size] if preprocess.size else sizes:
            images = torch.cat([load_sample("cat", size), load_sample("espresso", size)])
            try:
                x = preprocess(images).to(device)
                if find_scores(network(x.clone()), batch_size=2):
                    return preprocess, x
                failures.append("it returns no tensor [B,K]")
            except Exception as error:  # user code may raise any exception
                if is_out_of_memory(error):
                    raise
                failures.append(get_first_line(error))
    raise GdalabError(
        f"The module must map images [B,C,H,W] to scores [B,K] ({failures[0]}). "
        "If it requires a specific input size, pass size= or transform=."
    )


def _normalizes_input(network: nn.Module, x: Tensor) -> bool:
    """Return whether `network` rescales `x` before its first convolution or library layer."""
    layer_inputs: list[Tensor] = []

    def record_inputs(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor) and not layer_inputs:
                layer_inputs.append(value.clone())

    with ExitStack() as hooks:
        for layer in network.modules():
            if _is_library_layer(layer) or isinstance(layer, nn.Conv2d):
                hooks.enter_context(
                    layer.register_forward_pre_hook(record_inputs, with_kwargs=True)
                )
        network(x.clone())
    if not layer_inputs:
        return False
    # Normalization changes the mean and the standard deviation. Resizing and flipping barely do.
    statistics_before = torch.stack(torch.std_mean(x))
    statistics_after = torch.stack(torch.std_mean(layer_inputs[0].float()))
    return bool((statistics_before - statistics_after).abs().max() > 0.1)


# Output tensors


def find_tensors(output: Any) -> dict[OutputKey, Tensor]:
    """Return the tensors in a network's `output`, by index, key or attribute name."""
    items: Mapping[Any, Any]
    if isinstance(output, Tensor):
        items = {None: output}
    elif isinstance(output, Mapping):
        items = output
    elif hasattr(output, "_asdict"):
        items = output._asdict()
    elif isinstance(output, tuple | list):
        items = dict(enumerate(output))
    else:
        items = {name: getattr(output, name) for name in dir(output) if not name.startswith("_")}
    return {key: value for key, value in items.items() if isinstance(value, Tensor)}


def find_scores(output: Any, batch_size: int) -> dict[OutputKey, Tensor]:
    """Return the tensors in `output` that hold one float vector for each image, as [B,K]."""
    scores = {}
    for key, tensor in find_tensors(output).items():
        is_batched = tensor.shape[:1] == (batch_size,)
        is_vector = sum(length > 1 for length in tensor.shape[1:]) <= 1
        if tensor.is_floating_point() and is_batched and is_vector:
            scores[key] = tensor.reshape(batch_size, -1)
    return scores


# Metadata of timm, torchvision and transformers


def find_library_models(network: nn.Module) -> list[nn.Module]:
    """Return the outermost complete library models in `network`, which may itself be one."""
    if (
        _is_timm(network)
        or is_transformers_model(network)
        or torchvision_recipes.list_weights(network)
    ):
        return [network]
    models = []
    for child in network.children():
        models += find_library_models(child)
    return models


def get_saved_class_names(model: Any) -> list[str] | None:
    """Return the class names that were saved with a library `model`, or None."""
    if _is_timm(model):
        names = model.pretrained_cfg.get("label_names")
    elif is_transformers_model(model):
        names = model.config.id2label
    else:
        return None
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    if not names or all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names):
        return None
    return [str(name) for name in names]


def get_problem_type(model: Any, output_count: int) -> str | None:
    """Return the `problem_type` of a transformers `model` that has `output_count` labels."""
    if is_transformers_model(model) and model.config.num_labels == output_count:
        return model.config.problem_type
    return None


def is_headless(model: Any) -> bool:
    """Return whether the classification layer of a library `model` is an Identity."""
    head_names = model.pretrained_cfg.get("classifier") if _is_timm(model) else None
    if isinstance(head_names, str):
        head_names = [head_names]
    head_names = head_names or torchvision_recipes.HEAD_NAMES
    heads = [layer for name, layer in model.named_modules() if name in head_names]
    return bool(heads) and isinstance(list(heads[-1].modules())[-1], nn.Identity)


def get_timm_preprocess(model: Any, size: int | None) -> Preprocess:
    """Return the preprocessing of a timm `model`, at `size` unless that is None."""
    config = resolve_model_data_config(model)
    _, height, width = config["input_size"]
    has_padding = config["crop_mode"] == "border" or config["crop_pct"] > 1
    if size is None and (has_padding or height != width):
        return wrap_transform(timm.data.create_transform(**config))
    return Preprocess(
        size=size or height,
        crop=min(1.0, config["crop_pct"]),
        kernel=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
        squash=config["crop_mode"] == "squash",
    )


def _get_library_preprocess(model: Any, size: int | None) -> Preprocess:
    if is_transformers_model(model):
        preprocess = wrap_transform(load_image_processor(str(model.name_or_path)))
        return preprocess if size is None else preprocess.with_size(size)
    if _is_timm(model):
        if size is None:
            _check_stem(model, timm.create_model, model.pretrained_cfg.get("architecture", ""))
        return get_timm_preprocess(model, size)
    size = size or getattr(model, "image_size", None)  # a vision transformer has a fixed size
    if size is None:
        architecture = torchvision_recipes.identify_architecture(model).__name__
        _check_stem(model, torchvision.models.get_model, architecture.removesuffix("_Weights"))
    return torchvision_recipes.get_preprocess(model, size)


def _check_stem(
    model: nn.Module, create_model: Callable[[str], nn.Module], architecture: str
) -> None:
    """A changed stride in the first convolution suggests training at another input size."""
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            reference = create_model(architecture)
    except (RuntimeError, KeyError):  # some architectures can't be built on the meta device
        return
    stride = _get_first_stride(model)
    expected_stride = _get_first_stride(reference)
    if stride != expected_stride:
        raise GdalabError(
            f"The first layer of this {type(model).__name__} has stride {stride}, not "
            f"{expected_stride}, so its input size is unknown. Pass size= or transform=."
        )


def _get_first_stride(model: nn.Module) -> tuple[int, ...] | None:
    return next((layer.stride for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)


def _is_library_layer(layer: nn.Module) -> bool:
    return type(layer).forward.__module__.startswith(LIBRARY_PACKAGES)


def _is_timm(model: nn.Module) -> bool:
    return isinstance(getattr(model, "pretrained_cfg", None), dict)

"""`load_classifier`: built-in names, timm, open_clip and Hugging Face models, and user modules."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from torch import nn

from gdalab.models import clip
from gdalab.models.classifier import Classes, Classifier, Encoder, check_class_names
from gdalab.models.custom import TimmBackbone, create_classifier, wrap_network
from gdalab.models.hub import load_transformers_model, skip_weight_init, wrap_load_errors
from gdalab.models.introspection import OutputKey, PreprocessOptions, get_timm_preprocess
from gdalab.utils.device import Runtime
from gdalab.utils.errors import DownloadError, GdalabError, get_first_line, make_unknown_name_error
from gdalab.utils.modules import copy_module, copy_unwrapped_module, unwrap_module

CLASSIFIERS = {
    "resnet50": "resnet50.tv_in1k",
    "convnext-t": "convnext_tiny.fb_in1k",
    "swin-t": "swin_tiny_patch4_window7_224.ms_in1k",
    "clip-b32": "open_clip:ViT-B-32-quickgelu:openai",
    "clip-b16": "open_clip:ViT-B-16-quickgelu:openai",
    "siglip-b16": "open_clip:ViT-B-16-SigLIP:webli",
}
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl")


@torch.inference_mode(False)  # parameters created in inference mode can't be trained
def load_classifier(
    model: str | nn.Module = "resnet50",
    classes: Classes | None = None,
    *,
    transform: Any = None,
    size: int | None = None,
    crop: float | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    output: OutputKey = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    pretrained: bool = True,
) -> Classifier:
    """Load a model as a frozen classifier of images in [0,1].

    Specify the preprocessing either with `transform`, or with `size`, `crop`, `mean` and `std`.
    By default, a timm, torchvision or transformers model gets its library's preprocessing, and any
    other module gets unnormalized pixels.

    Args:
        model: "resnet50", "convnext-t", "swin-t", "clip-b32", "clip-b16", "siglip-b16", a timm
            name, "open_clip:ARCHITECTURE:WEIGHTS", "hf:REPOSITORY", "hf:DIRECTORY", or an
            `nn.Module`, which is copied.
        classes: One name for each output, a subset of the model's own class names, or a mapping
            from each name to the output indices whose mean probability it scores. A zero-shot
            model accepts any names. None uses the model's own names, or ImageNet's for a model
            that is verified to predict them, or else the output indices.
        transform: The deterministic transform that you evaluate with, from a PIL image to a
            tensor: torchvision's, timm's, or a Hugging Face image processor.
        size: The side of the model's square input in pixels.
        crop: The fraction of the shorter side that the center crop keeps, from 0.1 to 1.
        mean: The mean to subtract from pixels in [0,1]: one number, or one for each channel.
        std: The standard deviation to divide by: one number, or one for each channel.
        output: The index, key or attribute of the logits, if the module returns several tensors.
        device: A torch device. None uses GDALAB_DEVICE, or else the best available device.
        precision: "fp32", "bf16" or "fp16". None is fp32 for a module or a transformers model.
            For other models it uses GDALAB_PRECISION, or else the hardware's native precision.
        pretrained: Whether to load a named model's weights. False leaves them random.

    Returns:
        A module that maps images [B,3,H,W] in [0,1] to logits [B,K] for its `classes`.

    Example:
        >>> resnet = gdalab.load_classifier("resnet50")
        >>> clip = gdalab.load_classifier("clip-b32", ["cat", "dog"])
        >>> custom = gdalab.load_classifier(module, ["cat", "dog"], size=64, mean=0.5, std=0.25)
    """
    options = PreprocessOptions(transform, size, crop, mean, std)
    if isinstance(model, Classifier):
        return _reconfigure_classifier(model, classes, options, device, precision)
    if isinstance(model, nn.Module):
        runtime = Runtime.choose(device, precision or "fp32")
        return _load_module(model, classes, options, output, runtime)

    _check_model_name(model)
    source = _resolve_source(model)
    name = _shorten_absolute_path(model)
    if source.startswith("hf:"):
        network = _load_transformers_network(source.removeprefix("hf:"), pretrained)
        runtime = Runtime.choose(device, precision or "fp32")  # to match transformers' logits
        return wrap_network(name, network, options, classes, output, runtime)
    runtime = Runtime.choose(device, precision)
    if source.startswith("open_clip:"):
        return _load_zero_shot(name, source, classes, options, runtime, pretrained)
    return _load_timm_model(name, source, classes, options, output, runtime, pretrained)


def is_clip(model: object) -> bool:
    """Return whether `model` is the name of a zero-shot model."""
    return isinstance(model, str) and _resolve_source(model).startswith("open_clip:")


def _check_model_name(model: object) -> None:
    if isinstance(model, str):
        is_file = model.lower().endswith(CHECKPOINT_SUFFIXES) or os.path.isfile(model)
        if model in CLASSIFIERS or model.startswith("open_clip:") or not is_file:
            return
    is_path = isinstance(model, str | Path)
    description = f"the file {model}" if is_path else f"a {type(model).__name__}"
    raise GdalabError(
        f"model must be a model name or an nn.Module, got {description}. Build the module and load "
        "the checkpoint into it. On the command line: --classifier net.py:build --weights FILE."
    )


def _resolve_source(name: str) -> str:
    """Return a timm name, or a name that starts with "open_clip:" or "hf:"."""
    is_repository = name.startswith("hf:") or ("/" in name and ":" not in name)
    if not is_repository:
        return CLASSIFIERS.get(name, name)
    # A Hugging Face repository may hold an open_clip model or a timm model.
    repository = name.removeprefix("hf:")
    open_clip_source = clip.find_open_clip_source(repository)
    if open_clip_source is not None:
        return open_clip_source
    if repository.startswith("timm/"):
        return repository.removeprefix("timm/")
    return f"hf:{repository}"


def _shorten_absolute_path(name: str) -> str:
    """Keep only the last component of an absolute path in `name`, because runs store the name."""
    location = re.sub(r"^(hf|local-dir|open_clip:[^:]*):", "", name)
    if not os.path.isabs(os.path.expanduser(location)):
        return name
    return name.removesuffix(location) + Path(location).name


def _load_transformers_network(location: str, pretrained: bool) -> nn.Module:
    """Load the directory or the repository `location`. A directory's error mentions no download."""
    directory = Path(os.path.expanduser(location))
    if os.path.isdir(directory):
        if not (directory / "config.json").is_file():
            models = sorted(str(path.parent) for path in directory.glob("*/config.json"))
            hint = f" Did you mean hf:{models[-1]}?" if models else ""
            raise GdalabError(f"The directory {location} has no config.json.{hint}")
        try:
            return load_transformers_model(str(directory), pretrained)
        except DownloadError as error:
            reason = get_first_line(error.__cause__ or error)
            raise GdalabError(f"Can't load the directory {location} ({reason}).") from error
    try:
        validate_repo_id(location)
    except HFValidationError:
        raise GdalabError(f"There is no model directory {location}.") from None
    try:
        return load_transformers_model(location, pretrained)
    except DownloadError as error:
        if "/" in location and not directory.parent.is_dir():
            raise
        raise GdalabError(
            f"There is no model directory {location}, and no repository of that name can be loaded."
        ) from error


def _load_timm_model(
    name: str,
    source: str,
    classes: Classes | None,
    options: PreprocessOptions,
    output: OutputKey,
    runtime: Runtime,
    pretrained: bool,
) -> Classifier:
    if ":" not in source and not timm.is_model(source):
        raise make_unknown_name_error("classifier", name, [*CLASSIFIERS, *timm.list_models()])
    with (
        wrap_load_errors(name, "pass your own nn.Module"),
        skip_weight_init(pretrained and name in CLASSIFIERS),
    ):
        network = timm.create_model(source, pretrained=pretrained)
    if name not in CLASSIFIERS:
        # timm's own models with 1,000 outputs are ImageNet's. One from "hf-hub:" may not be.
        is_imagenet = ":" not in source
        return wrap_network(
            name, network, options, classes, output, runtime, is_imagenet=is_imagenet
        )

    # The tests compare the built-in models with timm, so they skip wrap_network's checks.
    head = copy_module(network.get_classifier()).requires_grad_(False).to(runtime.device)
    preprocess = options.override_defaults(get_timm_preprocess(network, options.size))
    encoder = Encoder(TimmBackbone(network), preprocess, runtime)
    encoder.is_photographic = True
    return create_classifier(name, encoder, head, head.out_features, classes, is_imagenet=True)


def _load_zero_shot(
    name: str,
    source: str,
    classes: Classes | None,
    options: PreprocessOptions,
    runtime: Runtime,
    pretrained: bool,
) -> Classifier:
    if classes is not None:
        check_class_names(classes)  # before the download
    image_tower, text_tower, default_preprocess = clip.load_towers(
        name, source, pretrained, skip_init=pretrained and name in CLASSIFIERS
    )
    preprocess = options.override_defaults(default_preprocess)
    encoder = Encoder(image_tower, preprocess, runtime, unit_length=True)
    encoder.is_photographic = True
    towers = Classifier(name, encoder, nn.Identity(), [], text_tower.to(runtime.device))
    return towers.with_classes(classes)


def _load_module(
    module: nn.Module,
    classes: Classes | None,
    options: PreprocessOptions,
    output: OutputKey,
    runtime: Runtime,
) -> Classifier:
    original = unwrap_module(module)
    name = type(original).__name__
    if type(original).__module__.startswith("open_clip."):
        raise GdalabError(
            f"model is an open_clip {name}, which returns embeddings, not logits. "
            'Load its weights by name: "open_clip:ARCHITECTURE:FILE".'
        )
    if any(nn.parameter.is_lazy(parameter) for parameter in original.parameters()):
        raise GdalabError(f"{name} has uninitialized lazy layers. Load or train its weights first.")
    try:
        network = copy_unwrapped_module(original)
    except (TypeError, RuntimeError) as error:
        raise GdalabError(
            f"model must support copy.deepcopy, but copying {name} failed "
            f"({get_first_line(error)})."
        ) from error
    with torch.random.fork_rng(devices=[]):  # some networks draw random numbers in eval mode
        classifier = wrap_network(name, network, options, classes, output, runtime, original)
    classifier.encoder.layer_names.update({layer: path for path, layer in original.named_modules()})
    return classifier


def _reconfigure_classifier(
    classifier: Classifier,
    classes: Classes | None,
    options: PreprocessOptions,
    device: str | torch.device | None,
    precision: str | None,
) -> Classifier:
    """Only the device and the classes of a loaded classifier can change."""
    changes_preprocess = options.transform is not None or options.get_overrides()
    if changes_preprocess or precision not in (None, classifier.runtime.precision):
        raise GdalabError(
            f"{classifier.name} is already loaded. To change its transform, size, crop, mean, std "
            "or precision, load the original model again."
        )
    if device is not None:
        target_device = Runtime.choose(device).device
        if target_device != classifier.runtime.device:
            classifier = copy_module(classifier).to(target_device)
    return classifier if classes is None else classifier.with_classes(classes)

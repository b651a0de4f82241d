"""Find the preprocessing of a torchvision model, which doesn't record its weights' recipe.

The weights of one architecture can differ in it: ResNet-50's IMAGENET1K_V1 resizes to 256 px, and
IMAGENET1K_V2 to 232 px.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from gdalab.models.checkpoints import read_tensors
from gdalab.models.preprocess import Preprocess
from gdalab.utils.errors import GdalabError

HEAD_NAMES = ("fc", "classifier", "head", "heads")


def get_preprocess(model: nn.Module, size: int | None) -> Preprocess:
    """Return the recipe of `model`'s published weights, or else its architecture's first.

    Args:
        model: A torchvision model.
        size: The input size, which excludes recipes of other sizes. None excludes none.
    """
    candidates = _list_candidate_weights(model, size)
    if not candidates:
        return Preprocess(size, 0.875, "bilinear", IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    preprocess = _convert_recipe(candidates[0])
    return replace(preprocess, size_is_assumed=size is None and _has_new_head(model))


def check_recipe_is_known(model: nn.Module) -> None:
    """Raise GdalabError if `model` may hold any of several weights whose recipes differ."""
    candidates = _list_candidate_weights(model, getattr(model, "image_size", None))
    if len({_convert_recipe(weights) for weights in candidates}) > 1 and not _has_new_head(model):
        choices = " or ".join(f"transform={weights}.transforms()" for weights in candidates)
        raise GdalabError(
            f"The preprocessing of this {type(model).__name__} depends on its weights, which match "
            f"no file in torchvision's download cache. Pass your own transform=, or {choices}."
        )


def identify_architecture(model: nn.Module) -> Any:
    """Return the weights enum whose parameter count is nearest to `model`'s with 1,000 outputs."""
    backbone_parameters = []
    for name, parameter in model.named_parameters():
        if name.split(".")[0] not in HEAD_NAMES:
            backbone_parameters.append(parameter)
    feature_count = len(backbone_parameters[-1])
    parameter_count = sum(parameter.numel() for parameter in backbone_parameters)
    parameter_count += 1000 * (feature_count + 1)
    nearest = min(
        list_weights(model),
        key=lambda weights: abs(weights.meta["num_params"] - parameter_count),
    )
    return type(nearest)


def list_weights(model: nn.Module) -> list[Any]:
    """Return the published weights of `model`'s family. A part, such as a block, has none."""
    exported = vars(torchvision.models).values()
    families = {base.__module__ for base in type(model).__mro__ if base in exported}
    if not families:
        return []
    weights = []
    for name in torchvision.models.list_models(torchvision.models):
        weights_enum = torchvision.models.get_model_weights(name)
        if weights_enum.__module__ in families:
            weights.extend(weights_enum)
    return weights


def _list_candidate_weights(model: nn.Module, size: int | None) -> list[Any]:
    """Return the published weights for `size`, or only those that `model` is verified to hold."""
    candidates = [
        weights
        for weights in identify_architecture(model)
        if size in (None, _convert_recipe(weights).size)
    ]
    # A model with a new head was trained with its author's recipe, whatever it started from.
    if len(candidates) > 1 and not _has_new_head(model):
        for weights in candidates:
            if _matches_cached_weights(model, weights):
                return [weights]
    return candidates


def _matches_cached_weights(model: nn.Module, weights: Any) -> bool:
    """Compare the first parameter of `model` with the file that torchvision downloaded, if any."""
    path = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    name, parameter = next(model.named_parameters())
    if path.is_file():
        with suppress(GdalabError, KeyError):  # a corrupt file, or an altered first layer
            published = read_tensors(path)[name]
            is_same_shape = published.shape == parameter.shape
            # The tolerance admits weights that were cast to bf16.
            return is_same_shape and published.allclose(parameter.cpu(), rtol=0.01, atol=1e-6)
    return False


def _convert_recipe(weights: Any) -> Preprocess:
    recipe = weights.transforms()
    return Preprocess(
        size=recipe.crop_size[0],
        crop=recipe.crop_size[0] / recipe.resize_size[0],
        kernel=recipe.interpolation.value,
        mean=tuple(recipe.mean),
        std=tuple(recipe.std),
    )


def _has_new_head(model: nn.Module) -> bool:
    return len(list(model.parameters())[-1]) != 1000

"""Load a checkpoint's weights into a module, without running pickled code."""

import itertools
import os
import pickle
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from gdalab.utils.errors import GdalabError
from gdalab.utils.modules import is_transformers_model, strip_wrapper_names, unwrap_module

# Keys with these prefixes are training state, not layers that the module lacks.
TRAINING_STATE_PREFIXES = ("loss", "criterion", "ema", "model_ema", "state_dict_ema", "optimizer")
# Where training scripts keep the trained weights, beside others such as their moving average.
PRIMARY_PREFIXES = ("", "state_dict.", "state_dict.model.", "model.", "model_state_dict.")
READ_ERRORS = (
    pickle.UnpicklingError,
    RuntimeError,
    ValueError,
    LookupError,
    EOFError,
    SafetensorError,
)


def load_weights(module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a checkpoint into a module, in place. No pickled code runs.

    Args:
        module: The network. Its layers must match the checkpoint's.
        path: A .safetensors file, a directory that transformers' `save_pretrained` wrote, or a
            state dict as PyTorch, DataParallel, torch.compile or Lightning saves it.

    Raises:
        GdalabError: The file is unreadable, doesn't fit `module`, or holds several sets of
            weights that fit, none of them under a usual key such as "state_dict".

    Example:
        >>> network = torchvision.models.resnet18(num_classes=3)
        >>> gdalab.load_weights(network, "best.ckpt")
    """
    module = unwrap_module(module)
    tensors = read_tensors(Path(path).expanduser())
    key_aliases = _get_key_aliases(module)
    if not tensors or not key_aliases:
        raise GdalabError(
            f"{path} holds no state dict for this module. A pickled model can't be read safely: "
            "save model.state_dict() instead."
        )
    prefix = _find_key_prefix(tensors, list(key_aliases.values()), path)
    tensors = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
    state_dict = _select_tensors(tensors, key_aliases)
    if len(state_dict) < len(key_aliases) and is_transformers_model(module):
        tensors = _convert_transformers_keys(module, tensors, path)
        state_dict = _select_tensors(tensors, key_aliases)
    _check_unexpected_keys(tensors, {aliases[0] for aliases in key_aliases.values()}, path)
    try:
        module.load_state_dict(state_dict)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:200]
        raise GdalabError(f"{path} doesn't fit the module: {reason}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint file, or of a `save_pretrained` directory, by key."""
    files = sorted(path.glob("model*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise GdalabError(f"The directory {path} has no model.safetensors. Name a checkpoint file.")
    tensors: dict[str, Tensor] = {}
    for file in files:  # a large model is saved in several shards
        tensors |= _flatten_tensors(_read_checkpoint(file))
    return tensors


def _get_key_aliases(module: nn.Module) -> dict[str, list[str]]:
    """Map each state dict key to the checkpoint keys that may hold its tensor, its own first.

    safetensors stores a tensor that several layers share under only one of their keys.
    """
    state_dict = module.state_dict(keep_vars=True)
    names_by_id = defaultdict(list)
    for key, tensor in state_dict.items():
        names_by_id[id(tensor)].append(strip_wrapper_names(key))
    return {
        key: [strip_wrapper_names(key), *names_by_id[id(tensor)]]
        for key, tensor in state_dict.items()
    }


def _select_tensors(
    tensors: dict[str, Tensor], key_aliases: dict[str, list[str]]
) -> dict[str, Tensor]:
    """Return a state dict with the tensor of each key's first alias that `tensors` has."""
    state_dict = {}
    for key, aliases in key_aliases.items():
        if matches := [alias for alias in aliases if alias in tensors]:
            state_dict[key] = tensors[matches[0]]
    return state_dict


def _convert_transformers_keys(
    model: Any, tensors: dict[str, Tensor], path: object
) -> dict[str, Tensor]:
    """transformers 5 renamed layers, but saves the old names. Only `from_pretrained` maps them."""
    with torch.random.fork_rng(devices=[]):
        converted, loading_info = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=dict(tensors),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if invalid_keys := [*loading_info["missing_keys"], *loading_info["mismatched_keys"]]:
        raise GdalabError(f"{path} doesn't fit the module: no tensor matches {invalid_keys[0]}.")
    # The unexpected keys stay, for `_check_unexpected_keys`.
    return dict.fromkeys(loading_info["unexpected_keys"], torch.empty(0)) | converted.state_dict()


def _find_key_prefix(tensors: dict[str, Tensor], aliases: list[list[str]], path: object) -> str:
    """Return the prefix of the module's keys in the checkpoint, such as "state_dict.model."."""
    expected_keys = [names[0] for names in aliases]
    match_counts = {}
    for key, first_key in itertools.product(tensors, aliases[0]):
        if key == first_key or key.endswith(f".{first_key}"):
            prefix = key.removesuffix(first_key)
            match_counts[prefix] = sum(prefix + name in tensors for name in expected_keys)
    if not match_counts:
        raise GdalabError(f"{path} doesn't fit the module: it has no {expected_keys[0]}.")
    max_count = max(match_counts.values())
    prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
    for prefix in PRIMARY_PREFIXES:
        if prefix in prefixes:
            return prefix
    if len(prefixes) > 1:
        raise GdalabError(
            f"{path} holds several sets of weights, with the key prefixes {prefixes}. Save one of "
            "them alone, or load it in the function that builds your module."
        )
    return prefixes[0]


def _check_unexpected_keys(
    tensors: dict[str, Tensor], expected_keys: set[str], path: object
) -> None:
    """Reject the checkpoint of a deeper network, which also contains every expected key."""
    for key in tensors:
        is_layer = key.endswith(("weight", "bias")) and not key.startswith(TRAINING_STATE_PREFIXES)
        if is_layer and key not in expected_keys:
            raise GdalabError(f"{path} has weights that the module lacks, such as {key}.")


def _read_checkpoint(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        unsafe_names = []
        if zipfile.is_zipfile(path):
            unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stubs: list[Any] = [(_create_stub_class(name), name) for name in unsafe_names]
        with torch.serialization.safe_globals(stubs):
            return torch.load(path, map_location="cpu", weights_only=True)
    except READ_ERRORS as error:
        raise GdalabError(
            f"Can't read {path} with weights_only=True ({type(error).__name__}). "
            "It may be corrupt; if not, save model.state_dict() alone."
        ) from error


class _Stub:
    """Replaces a pickled object other than a tensor: hyperparameters, NumPy scalars, callbacks."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _create_stub_class(name: str) -> type:
    # torch.load sets items only on real dicts, so a class such as AttributeDict becomes one.
    if name.lower().endswith("dict"):
        return type("DictStub", (), {"__new__": lambda *_: OrderedDict()})
    return type("Stub", (_Stub,), {})


def _flatten_tensors(checkpoint: Any, prefix: str = "") -> dict[str, Tensor]:
    """Return every tensor in nested dicts, by its dotted key."""
    tensors = {}
    if isinstance(checkpoint, Mapping):
        for key, value in checkpoint.items():
            if isinstance(value, Tensor):
                tensors[strip_wrapper_names(f"{prefix}{key}")] = value
            else:
                tensors |= _flatten_tensors(value, f"{prefix}{key}.")
    return tensors

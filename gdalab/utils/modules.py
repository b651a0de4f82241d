"""Copy and unwrap a user's module, so that gdalab never modifies the original."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Module = TypeVar("Module", bound=nn.Module)
Value = TypeVar("Value")


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside DataParallel, DistributedDataParallel or torch.compile."""
    if isinstance(module, nn.DataParallel | DistributedDataParallel):
        return unwrap_module(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrap_module(compiled)


def is_transformers_model(module: nn.Module) -> bool:
    """Return whether `module` is a model of the optional package transformers."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def strip_wrapper_names(name: str) -> str:
    """Remove the components that DataParallel and torch.compile add to a state dict key."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def copy_unwrapped_module(module: nn.Module) -> nn.Module:
    """Copy `module` in eval mode and unwrap it at every depth, because wrappers bypass hooks."""
    network = copy_module(unwrap_module(module))
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if unwrap_module(child) is not child:
                setattr(parent, name, unwrap_module(child))
    set_eval_mode(network)
    return network


def copy_module(module: Module, shared: Iterable[Tensor] = ()) -> Module:
    """Deep-copy `module`, except for the `shared` tensors, which both modules then reference."""
    return _copy_deeply(module, [module], shared)


def copy_frozen_module(module: Module) -> Module:
    """Return a copy of `module` that shares no weight with it and requires no gradient."""
    return copy_module(module).requires_grad_(False)


def copy_with_modules(value: Value, modules: Iterable[nn.Module]) -> Value:
    """Deep-copy `value`, which refers to `modules`, copying those as `copy_module` does."""
    return _copy_deeply(value, modules, shared=())


def set_eval_mode(network: nn.Module) -> None:
    """Call `network.eval()` if the network supports it."""
    with suppress(NotImplementedError):  # an exported graph has only one mode
        network.eval()


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Run `module` in eval mode, eagerly and without gradients. Restore its modes on exit."""
    modes = {layer: layer.training for layer in module.modules() if hasattr(layer, "training")}
    try:
        for layer in modes:
            layer.training = False
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def _copy_deeply(original: Value, modules: Iterable[nn.Module], shared: Iterable[Tensor]) -> Value:
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for layer in nn.ModuleList(modules).modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # such as a pruned weight
                memo[id(value)] = value.detach().clone()
            elif _is_resource(value):
                memo[id(value)] = value
    with torch.no_grad():  # otherwise autograd links a TorchScript copy to the original
        return copy.deepcopy(original, memo)


def _is_resource(value: object) -> bool:
    """Return whether `value` is or owns a lock or an open file, which deepcopy rejects."""
    if isinstance(value, nn.Module):
        return False
    members = [value, *getattr(value, "__dict__", {}).values()]
    return any(type(member).__module__ in ("_thread", "_io") for member in members)

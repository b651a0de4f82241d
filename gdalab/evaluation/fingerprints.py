"""Hash a Python object with all that it refers to: its data, its code, and that code's globals.

The hash contains no file name, line number, memory address or device, so it is the same after a
kernel restart and on another host. Pickles don't qualify: they name imported code without hashing
it, and their bytes depend on the order of sets and on which strings are interned.
"""

import dis
import functools
import hashlib
import operator
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gdalab.base import Method
from gdalab.models.classifier import Classifier, Encoder
from gdalab.models.clip import TextTower, ZeroShotHead
from gdalab.models.prior import Prior
from gdalab.utils.errors import GdalabError, get_first_line

# Like the standard library, these are identified by name, so that an upgrade keeps stored results.
PLATFORM_PACKAGES = frozenset(
    "gdalab torch torchvision timm open_clip diffusers transformers numpy scipy sklearn pandas PIL "
    "cv2 matplotlib tqdm".split()
)
# Attributes that don't determine results, and differ between hosts, processes or calls.
IGNORED_ATTRIBUTES = {
    Classifier: ("name",),
    Encoder: ("chunk_size", "channels_last", "layer_names"),
    TextTower: ("tokenizer",),
    Prior: ("name", "loaded"),
}
IGNORED_NAMESPACE_KEYS = frozenset(
    "__annotations__ __builtins__ __cached__ __dataclass_fields__ __dataclass_params__ __dict__ "
    "__doc__ __file__ __firstlineno__ __loader__ __module__ __name__ __package__ __path__ "
    "__slotnames__ __spec__ __warningregistry__ __weakref__ _abc_impl".split()
)
STATELESS_TYPES = (torch.device, type(threading.Lock()), type(threading.RLock()))
HEAP_TYPE_FLAG = 1 << 9  # in `type.__flags__`; unset for the types that are written in C
# A label, and the objects that the labeled one refers to.
Node = tuple[str, list[Any]]


class FingerprintError(GdalabError):
    """An object's state can't be read, as for an open file or a generator."""


class Fingerprinter:
    """Computes fingerprints, and hashes each tensor only once.

    Args:
        named_tensors: Tensors that another hash covers. Their names replace their values.
    """

    def __init__(self, named_tensors: dict[str, Tensor] | None = None) -> None:
        # Each entry holds its tensor, so that the id isn't reused.
        self._tensor_labels = {
            id(tensor): (name, tensor) for name, tensor in (named_tensors or {}).items()
        }

    def compute_fingerprint(self, value: Any) -> str:
        """Return 16 hexadecimal digits, or raise FingerprintError."""
        try:
            return self._hash_graph(value)
        except Exception as error:  # the `__reduce_ex__` of a user's object may raise anything
            raise FingerprintError(get_first_line(error)) from error

    def _hash_graph(self, root: Any) -> str:
        digest = hashlib.sha256()
        visited: dict[int, tuple[int, Any]] = {}
        stack = [root]
        while stack:
            value = stack.pop()
            children: list[Any] = []
            if id(value) in visited:
                label = f"reference {visited[id(value)][0]}"
            else:
                label, children = self._describe(value)
                if children and not isinstance(value, tuple | frozenset | CodeType):
                    visited[id(value)] = (len(visited), value)
            digest.update(ascii((label, len(children))).encode())
            stack += children
        return digest.hexdigest()[:16]

    def _describe(self, value: Any) -> Node:
        kind = type(value)
        if kind is str or isinstance(value, Path):
            return _describe_text(value), []
        if value is None or kind in (bool, int, float, complex, bytes):
            return repr(value), []
        if kind in (tuple, list):
            return kind.__name__, list(value)
        if kind in (dict, MappingProxyType):
            return "dict", list(value.items())
        if isinstance(value, set | frozenset):
            return f"set {sorted(self._hash_graph(member) for member in value)}", []
        if isinstance(value, Tensor):
            if id(value) not in self._tensor_labels:
                self._tensor_labels[id(value)] = (_hash_tensor(value), value)
            return f"tensor {self._tensor_labels[id(value)][0]} {value.requires_grad}", []
        if isinstance(value, np.ndarray) and kind in (np.ndarray, np.memmap):
            return _describe_array(value)
        if isinstance(value, STATELESS_TYPES):
            return kind.__name__, []
        label, children = _describe_code(value) or _describe_instance(value)
        if isinstance(value, Method):
            children.append(get_revisions(value.describe()))
        return label, children


def get_revisions(settings: dict[str, Any]) -> dict[str, Any]:
    """Select the settings that stand for the code of a built-in method, or of its parts."""
    return {name: value for name, value in settings.items() if name.endswith("revision")}


def is_library_code(value: Any) -> bool:
    """Return whether `value` is a function or class that a library exports, or a partial of one."""
    if isinstance(value, functools.partial):
        return is_library_code(value.func)
    if not isinstance(value, type | FunctionType) or not _identify_library(value.__module__):
        return False
    with suppress(AttributeError, KeyError):
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value
    return False


def _describe_text(value: str | Path) -> str:
    """The path of a file stands for its content, since code that holds it may read it."""
    text = str(value)
    if (isinstance(value, Path) or "." in text) and os.path.isfile(text):
        with open(text, "rb") as file:
            return f"file {Path(text).name} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    return f"text {text}"


def _describe_array(array: np.ndarray) -> Node:
    if array.dtype.hasobject:
        return "array", [array.tolist()]
    return f"array {array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}", []


def _hash_tensor(tensor: Tensor) -> str:
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    content = values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(content).hexdigest()}"


def _describe_code(value: Any) -> Node | None:
    """Describe a module, a class, a function or a part of one. Return None for other values."""
    if isinstance(value, ModuleType):
        library = _identify_library(value.__name__)
        return (library, []) if library else ("module", _list_namespace(value))
    if isinstance(value, type | FunctionType):
        is_c_type = isinstance(value, type) and not value.__flags__ & HEAP_TYPE_FLAG
        if is_c_type or is_library_code(value):
            return f"{_identify_library(value.__module__)} {value.__qualname__}", []
    if isinstance(value, type):
        return f"class {value.__name__}", [value.__bases__, type(value), *_list_namespace(value)]
    if isinstance(value, FunctionType):
        bound_values = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if _is_library_closure(value):
            return f"closure {value.__code__.co_qualname}", bound_values
        return "function", [value.__code__, *bound_values, *_find_globals(value, value.__code__)]
    if isinstance(value, CodeType):
        signature = (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount)
        names = (value.co_names, value.co_varnames, value.co_freevars)
        body = (value.co_code, value.co_exceptiontable, value.co_flags)
        return f"code {signature} {names} {body}", list(value.co_consts)
    if isinstance(value, CellType):
        with suppress(ValueError):
            return "cell", [value.cell_contents]
        return "empty cell", []
    if isinstance(value, MethodType):
        return "method", [value.__func__, value.__self__]
    if isinstance(value, property):
        return "property", [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return type(value).__name__, [value.__wrapped__]
    return None


def _list_namespace(owner: type | ModuleType) -> list[tuple[str, Any]]:
    return sorted(item for item in vars(owner).items() if item[0] not in IGNORED_NAMESPACE_KEYS)


def _is_library_closure(function: FunctionType) -> bool:
    """Return whether a library's file defines `function`, as it does a decorator's wrapper."""
    module_name = function.__globals__.get("__name__")
    return "__file__" in function.__globals__ and bool(_identify_library(module_name))


def _find_globals(function: FunctionType, code: CodeType) -> Iterator[Any]:
    """Yield the globals, imported modules and environment variables that `code` refers to."""
    constants = []
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            if name in ("eval", "exec", "globals", "__import__"):
                raise FingerprintError(f"{function.__qualname__} calls {name}")
            if name in function.__globals__ and name not in ("__name__", "__file__"):
                yield name, function.__globals__[name]
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(name)
        elif instruction.opname == "IMPORT_NAME":
            level, from_list = constants[-2:]
            if level or name.partition(".")[0] not in PLATFORM_PACKAGES:
                with suppress(ImportError):
                    yield __import__(name, function.__globals__, None, from_list, level)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_globals(function, constant)
        elif isinstance(constant, str) and {"environ", "getenv"} & set(code.co_names):
            yield os.environ.get(constant)


def _describe_instance(value: Any) -> Node:
    if isinstance(value, weakref.ref):
        return "weak reference", [value()]
    kind = type(value)
    is_network = isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule)
    # gdalab's plain classes keep all their state in attributes, however they are pickled.
    is_own_class = kind.__module__.startswith("gdalab.") and kind.__new__ is object.__new__
    if is_network or isinstance(value, Prior) or (is_own_class and hasattr(value, "__dict__")):
        return "object", [type(value), *_list_attributes(value)]
    reduced = value.__reduce_ex__(4)  # what pickle and copy take for the object's whole state
    if isinstance(reduced, str):  # a singleton, or a function that is written in C
        module_name = getattr(value, "__module__", None) or type(value).__module__
        if library := _identify_library(module_name):
            return f"{library} {reduced}", []
        raise FingerprintError(f"{module_name}.{reduced} has no Python code")
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced[3:]]
    if not is_library_code(type(value)):  # a user's `__getstate__` may omit attributes
        parts.append(getattr(value, "__dict__", None))
    return "object", [*reduced[:3], *parts]


def _list_attributes(model: Any) -> list[tuple[str, Any]]:
    attributes = dict(vars(model))
    for kind, names in IGNORED_ATTRIBUTES.items():
        if isinstance(model, kind):
            attributes = {name: attributes[name] for name in attributes if name not in names}
    if isinstance(model, ZeroShotHead):
        # These are rounded differently on each host. The text tower and the classes determine
        # the embeddings, unless the user has edited them.
        attributes["_buffers"] = model.embeddings - model.prompt_embeddings
        attributes["scale"] = f"{model.scale:.4g}"
    is_library_model = is_library_code(type(model))
    for name, value in list(attributes.items()):
        is_empty = isinstance(value, dict | set) and not value  # their names depend on the version
        if is_empty or (is_library_model and "cache" in name):
            del attributes[name]
        elif "_hooks" in name and isinstance(value, dict):  # the keys come from a global counter
            attributes[name] = list(value.values())
    return sorted(attributes.items())


def _identify_library(module_name: str | None) -> str | None:
    """Return what identifies a library's module, or None for a module of the user's."""
    package = (module_name or "__main__").partition(".")[0]
    if package in PLATFORM_PACKAGES:
        return module_name
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is None or package == "__main__":
        return module_name if package in sys.stdlib_module_names else None
    path = Path(file)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return f"{module_name} {_hash_installed_package(path)}"
    return module_name if path.is_relative_to(sysconfig.get_path("stdlib")) else None


@functools.cache
def _hash_installed_package(path: Path) -> str:
    """Hash the source, since a user may reinstall their edited package under the same version."""
    files = sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()

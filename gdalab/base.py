"""The interface that every method has, and how its settings are checked and recorded."""

import dataclasses
import inspect
import math
import typing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from gdalab.data.images import MAX_WORKING_PIXELS, check_batch
from gdalab.models.classifier import Classifier, entropy
from gdalab.models.clip import TextTower
from gdalab.models.factory import load_classifier
from gdalab.utils.errors import GdalabError, check_name, check_number
from gdalab.utils.modules import copy_frozen_module, copy_with_modules

Item = TypeVar("Item")
# What a prediction depends on: its image alone, its batch, or every batch before it.
Scope = Literal["image", "batch", "stream"]
# The largest values of the built-in settings that cost time or memory.
MAX_SETTING_VALUES = {
    "steps": 1000,
    "epochs": 1000,
    "views": 1024,
    "style_crops": 1024,
    "slots": 1024,
    "patch": 4096,
    "ratio": 10,
    "share": 1,
    "eta": 1,
    "momentum": 1,
    "restore_probability": 1,
}


@dataclass(frozen=True)
class Output:
    """What a method returns for a batch.

    Args:
        logits: The prediction [B,K].
        images: What was classified [B,3,H,W]: the input, unless the method changes pixels.
        stages: Intermediate images by name.
        left_alone: From `auto`: [B] booleans, true where the unadapted answer was kept.
        reasons: From `auto`: the reason for each image, as a sentence.
    """

    logits: Tensor
    images: Tensor
    stages: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    left_alone: Tensor | None = None
    reasons: list[str] = dataclasses.field(default_factory=list)


@dataclass(eq=False, repr=False)
class Method:
    """A test-time adaptation method. Calling it on a batch returns an `Output`.

    A subclass defines `adapt`, and its dataclass fields are its settings. It sets `scope` to
    "image", "batch" or "stream": what one prediction depends on.

    Args:
        classifier: The model to adapt, as `load_classifier` returns it. It is never changed.
        seed: Seeds the method's random draws, together with each image's pixels.

    Example:
        >>> class Mirror(gdalab.Method):
        ...     scope = "image"
        ...     def adapt(self, x):
        ...         return gdalab.Output(self.classifier(x) + self.classifier(x.flip(3)), x)
    """

    classifier: Classifier
    _: KW_ONLY
    seed: int = 0

    scope: typing.ClassVar[Scope] = "batch"
    # An evaluation saves a per-image method's work after this many images.
    images_per_save: typing.ClassVar[int] = 4
    # False if `Output.images` is always the input, so that the method can't be A in "A+B".
    can_adapt_images: typing.ClassVar[bool] = True
    # True if `adapt` is the same tensor operations for every batch, so that it can be exported.
    has_fixed_graph: typing.ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.classifier = load_classifier(self.classifier)
        check_settings(self)
        with torch.inference_mode(False):
            self.prepare()
            self.reset()

    def __call__(self, x: Tensor) -> Output:
        """Adapt to and classify the images `x` [B,3,H,W] in [0,1]."""
        with self.inference_context():
            output = self.process_batch(self.prepare_input(x))
        return dataclasses.replace(
            output, logits=output.logits.detach(), images=output.images.detach()
        )

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.describe().items())
        return f"{type(self).__name__}({self.classifier.name!r}{settings})"

    def prepare(self) -> None:
        """Do one-time set-up, such as checking that the classifier fits."""

    def adapt(self, x: Tensor) -> Output:
        """Classify a batch. Gradients are off; enable them where they are needed.

        Args:
            x: Images [B,3,H,W] in [0,1], on the classifier's device.

        Returns:
            The logits, and the images that were classified.
        """
        raise NotImplementedError

    def process_batch(self, x: Tensor) -> Output:
        """Call `adapt`. A base class overrides this to run code around every subclass's `adapt`."""
        return self.adapt(x)

    def reset(self) -> None:
        """Discard what earlier batches taught."""

    def state(self) -> dict[str, Any] | None:
        """Return a stream method's state as tensors and numbers, or None to replay on resuming."""
        return None

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state()` returned."""
        raise NotImplementedError

    def to_module(self) -> nn.Module:
        """Freeze the method in its current state.

        Returns:
            A module that maps images [B,3,H,W] in [0,1] to logits [B,K]. It never learns, and
            doesn't change when the method adapts further. If its graph is fixed, as for Tent and
            its relatives, it passes `torch.export`. Otherwise the export raises a GdalabError.

        Example:
            >>> tent = gdalab.method("tent", classifier)
            >>> output = tent(x)
            >>> torch.save(tent.to_module(), "adapted.pt")
        """
        return MethodModule(self)

    def get_parts(self) -> list["Method"]:
        """Return the methods that this one is composed of, such as A and B for "A+B"."""
        return []

    def get_scope(self) -> Scope:
        """Return `scope`. Override it if the scope depends on a setting."""
        return self.scope

    def describe(self) -> dict[str, Any]:
        """Return the settings, as a run records them."""
        return serialize_settings(self)

    def prepare_input(self, x: Tensor) -> Tensor:
        """Check the batch `x`, and move it to the classifier's device."""
        return check_batch(x).detach().to(self.classifier.runtime.device).clamp(0, 1)

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        """Disable gradients, and name the remedy if the GPU runs out of memory."""
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except torch.OutOfMemoryError as error:
            settings = [name for name in ("views", "style_crops") if name in self.describe()]
            remedy = " or ".join(["the batch size (--batch-size)", *settings])
            raise GdalabError(f"The GPU ran out of memory. Lower {remedy}.") from error

    def get_text_tower(self) -> TextTower:
        """Return the classifier's text encoder, for a method that needs CLIP."""
        if self.classifier.text is None:
            raise GdalabError(
                f"{type(self).__name__} needs a text tower, and {self.classifier.name} has none. "
                "Use clip-b32, or a method that fits any model, such as memo or auto."
            )
        return self.classifier.text


class CompositeMethod(Method):
    """The base class of methods that run other methods, which `get_parts` returns."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Pass a new `seed` on to the parts that have no seed of their own."""
        if name == "seed" and "seed" in vars(self):
            for part in self.get_parts():
                if part.seed == self.seed:
                    part.seed = value
        super().__setattr__(name, value)

    def reset(self) -> None:
        for part in self.get_parts():
            part.reset()


class MethodModule(nn.Module):
    """Runs a private copy of `method`, and returns its logits.

    Args:
        method: The method to copy. Every call starts from the state that it has now.
        next_module: If given, it classifies the method's adapted images.
    """

    def __init__(self, method: Method, next_module: nn.Module | None = None) -> None:
        super().__init__()
        self.method = copy_method(method)
        self.next_module = next_module
        if method.has_fixed_graph:
            self.classifier = self.method.classifier  # registers the weights for the export

    def forward(self, x: Tensor) -> Tensor:
        method = self.method
        if not torch.compiler.is_exporting():
            output = (copy_method(method) if method.get_scope() == "stream" else method)(x)
        elif method.has_fixed_graph:
            output = method.adapt(x)
        else:
            raise GdalabError(
                f"Can't export {type(method).__name__}: it has no fixed graph, because its random "
                "draws, gradient steps or branches depend on the images. Use torch.save, or a "
                "method that only adapts weights, such as tent."
            )
        return output.logits if self.next_module is None else self.next_module(output.images)


class Source(Method):
    """Classify each image with the unadapted classifier: the baseline of every table.

    Args:
        classifier: The model.
        seed: Unused.
    """

    scope = "image"
    images_per_save = 100
    can_adapt_images = False

    def adapt(self, x: Tensor) -> Output:
        return Output(self.classifier.compute_logits(x), x)

    def to_module(self) -> nn.Module:
        return copy_frozen_module(self.classifier)


def copy_method(method: Method) -> Method:
    """Return a copy of `method` that shares no weight or state with it."""
    return copy_with_modules(method, _get_classifiers(method))


def _get_classifiers(method: Method) -> Iterator[Classifier]:
    yield method.classifier
    for part in method.get_parts():
        yield from _get_classifiers(part)


def check_settings(settings: Any) -> None:
    """Check that each field of the dataclass `settings` has its declared type and range."""
    types = typing.get_type_hints(type(settings))
    for field in dataclasses.fields(settings):
        name = field.name
        value, declared_type = getattr(settings, name), types[name]
        if value is None and declared_type in (int | None, float | None, bool | None):
            continue
        is_integer = declared_type in (int, int | None)
        if is_integer or declared_type in (float, float | None):
            low, high = _get_range(type(settings), name, is_integer)
            check_number(name, value, low, high, integer=is_integer)
        elif declared_type in (bool, bool | None):
            check_boolean(name, value)
        elif typing.get_origin(declared_type) is Literal:
            check_name(name, value, typing.get_args(declared_type))


def check_boolean(name: str, value: object) -> None:
    """Refuse anything but a boolean, since the string "False" is truthy."""
    if isinstance(value, str) or str(value) not in ("True", "False"):
        raise GdalabError(f"The value of {name} must be True or False, got {value!r}.")


def _get_range(settings_class: type, name: str, is_integer: bool) -> tuple[float, float]:
    """Counts start at 1 and other numbers at 0. A user's own setting may be any number."""
    owner = next(cls for cls in settings_class.__mro__ if name in inspect.get_annotations(cls))
    if not owner.__module__.startswith("gdalab."):
        return -math.inf, math.inf
    is_count = is_integer and name not in ("seed", "t0")
    return int(is_count), MAX_SETTING_VALUES.get(name, math.inf)


def serialize_settings(settings: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `settings` as JSON values. An object becomes its name."""
    values = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if not isinstance(value, int | float | str | None):
            value = getattr(value, "name", type(value).__name__)
        values[field.name] = value
    values.pop("classifier", None)
    return values


def select_most_confident(logits: Tensor, candidates: Tensor) -> Output:
    """Keep each image's candidate of lowest entropy. Both tensors are [candidates,B,...]."""
    best = entropy(logits).argmin(0)
    rows = torch.arange(logits.shape[1], device=logits.device)
    return Output(logits[best, rows], candidates[best, rows])


def track_progress(
    items: Iterable[Item], x: Tensor, description: str, total: int | None = None
) -> Iterable[Item]:
    """Return `items`, with a progress bar if the images `x` are large."""
    if x.shape[2:].numel() <= MAX_WORKING_PIXELS:
        return items
    return tqdm(items, description, total, leave=False)

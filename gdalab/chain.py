"""`Chain`, the method "A+B": A adapts the images, and B classifies the result."""

from dataclasses import dataclass, replace
from typing import Any, get_args

from torch import Tensor, nn

from gdalab.base import CompositeMethod, Method, MethodModule, Output, Scope


@dataclass(eq=False, repr=False, kw_only=True)
class Chain(CompositeMethod):
    """Adapt the images with one method, and classify the result with another.

    Build one with `gdalab.method("A+B", classifier)`.

    Args:
        classifier: The unadapted classifier, which both methods were built from.
        seed: The seed of both methods, unless one was given its own.
        first: An input method. Only its `Output.images` and `Output.stages` are used.
        second: Any method.
    """

    first: Method
    second: Method

    def adapt(self, x: Tensor) -> Output:
        adapted = self.first(x)
        output = self.second(adapted.images)
        # `left_alone` would say that the unadapted prediction was kept, which neither side knows.
        return replace(output, stages=adapted.stages | output.stages, left_alone=None, reasons=[])

    def get_parts(self) -> list[Method]:
        return [self.first, self.second]

    def get_scope(self) -> Scope:
        scopes = [part.get_scope() for part in self.get_parts()]
        return max(scopes, key=get_args(Scope).index)

    @property
    def scope(self) -> Scope:  # type: ignore[override]
        return self.get_scope()

    @property
    def images_per_save(self) -> int:  # type: ignore[override]
        return min(part.images_per_save for part in self.get_parts())

    def state(self) -> dict[str, Any] | None:
        states = {side: part.state() for side, part in self._get_stream_parts().items()}
        return None if None in states.values() else states

    def load_state(self, state: dict[str, Any]) -> None:
        for side, part in self._get_stream_parts().items():
            part.load_state(state[side])

    def to_module(self) -> nn.Module:
        return MethodModule(self.first, self.second.to_module())

    def describe(self) -> dict[str, Any]:
        """Return each side's class as "first" and "second", and its settings as "first.NAME"."""
        settings: dict[str, Any] = {"seed": self.seed}
        for side, part in (("first", self.first), ("second", self.second)):
            settings[side] = type(part).__name__
            for name, value in part.describe().items():
                if name != "seed" or value != self.seed:
                    settings[f"{side}.{name}"] = value
        return settings

    def _get_stream_parts(self) -> dict[str, Method]:
        parts = {"first": self.first, "second": self.second}
        return {side: part for side, part in parts.items() if part.get_scope() == "stream"}

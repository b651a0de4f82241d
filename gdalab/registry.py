"""Methods by name.

`METHODS` maps each name to a factory, `factory(classifier, **settings)`, which returns a `Method`.
`list(METHODS)` gives the names, and `help(METHODS["tent"])` documents a method's settings.
`method` builds an entry, and `register_method` adds one.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from gdalab.auto.method import Auto
from gdalab.base import Method, Source
from gdalab.baselines.classical import Classical
from gdalab.baselines.clip import BAT, DMN
from gdalab.baselines.cotta import CoTTA
from gdalab.baselines.diffusion import DDA, DiffPure
from gdalab.baselines.lame import LAME
from gdalab.baselines.prompts import CVP, SVP
from gdalab.baselines.roid import ROID
from gdalab.baselines.tent import BN, ETA, SAR, DeYO, Tent
from gdalab.baselines.views import MEMO, TPS, TPT, Zero
from gdalab.chain import Chain
from gdalab.gda import GDA
from gdalab.models.classifier import Classifier
from gdalab.panda import Panda
from gdalab.utils.errors import GdalabError, check_name, make_unknown_name_error

Factory = Callable[..., Method]
FactoryT = TypeVar("FactoryT", bound=Factory)


#: Each method's name, mapped to `factory(classifier, **settings)`.
METHODS: dict[str, Factory] = {
    "source": Source,
    "auto": Auto,
    "gda": GDA,
    "gda-paper": functools.partial(GDA, preset="paper"),
    "unguided": functools.partial(GDA, marginal=0, style=0, content=0),
    "classical": Classical,
    "panda": Panda,
    "diffpure": DiffPure,
    "dda": DDA,
    "bn": BN,
    "tent": Tent,
    "memo": MEMO,
    "svp": SVP,
    "cvp": CVP,
    "eta": ETA,
    "sar": SAR,
    "deyo": DeYO,
    "roid": ROID,
    "cotta": CoTTA,
    "lame": LAME,
    "tpt": TPT,
    "tps": TPS,
    "zero": Zero,
    "dmn": DMN,
    "bat": BAT,
}


def method(name: str, classifier: Classifier, **settings: Any) -> Method:
    """Build a test-time adaptation method by name.

    Args:
        name: A key of `gdalab.METHODS`, or several joined by "+". "A+B" passes the images that A
            adapted to B, and "A+panda" runs A on Panda's offset features. Each key may be followed
            by its settings, as in "gda:steps=3+tent:rate=1e-4". A value is read as a Python
            literal if it is one, else as a string.
        classifier: The classifier to adapt, from `load_classifier`. It is never modified.
        **settings: Settings, which `help(gdalab.METHODS["tent"])` documents. Each goes to every
            method in `name` that has it. A setting in `name` overrides the same one here.

    Returns:
        The method. Call it on a batch [B,3,H,W] in [0,1] to get an `Output`.

    Raises:
        GdalabError: If the name or a setting is invalid, or the method doesn't support the
            classifier.

    Example:
        >>> tent = gdalab.method("tent:episodic=True", classifier, rate=1e-4)
        >>> predictions = tent(x).logits.argmax(1)
        >>> chain = gdalab.method("classical+tent:rate=1e-4", classifier)
    """
    parts = _parse_name(name)
    _distribute_settings(parts, settings)
    return _build_parts(parts, classifier)


METHODS |= {
    f"{name}+panda": functools.partial(method, f"{name}+panda")
    for name in ("tent", "eta", "sar", "deyo", "tpt", "tps", "zero", "dmn", "bat", "gda")
}
_BUILT_IN_NAMES = frozenset(METHODS)


def register_method(name: str) -> Callable[[FactoryT], FactoryT]:
    """Add a method to `METHODS`, so that `method`, `evaluate` and the commands find it by name.

    It also works in "A+B" and "NAME+panda". Registering a name again replaces the earlier entry.

    Args:
        name: A name of letters, digits, "-" and "_" that no built-in method has.

    Returns:
        A decorator for a `Method` subclass, or for any `factory(classifier, **settings)` that
        returns a `Method`. It returns its argument unchanged.

    Example:
        >>> @gdalab.register_method("mirror")
        ... class Mirror(gdalab.Method):
        ...     scope = "image"
        ...
        ...     def adapt(self, x):
        ...         return gdalab.Output(self.classifier(x) + self.classifier(x.flip(3)), x)
        >>> output = gdalab.method("mirror+panda", classifier)(x)
    """
    if name in _BUILT_IN_NAMES or not re.fullmatch(r"[\w-]+", name):
        raise GdalabError(
            f"Can't register name {name!r}: use only letters, digits, - and _, "
            "and not the name of a built-in method."
        )

    def register_factory(factory: FactoryT) -> FactoryT:
        METHODS[name] = factory
        return factory

    return register_factory


def get_method_names(name: str) -> list[str]:
    """Return the keys of `METHODS` in `name`: ["gda", "tent"] for "gda:steps=3+tent"."""
    return [part.name for part in _parse_name(name)]


class _Part(NamedTuple):
    """One key of `METHODS` in a name such as "A+B", with its settings."""

    name: str
    settings: dict[str, Any]


def _parse_name(text: str) -> list[_Part]:
    # A value may contain "+", as in 1e+3, so after a setting only a method's name starts a part.
    names = "|".join(re.escape(name) for name in METHODS if "+" not in name)
    parts = []
    for section in re.split(rf"\+(?=(?:{names})(?:$|\+|:\w+=))", text):
        joined_names, *assignments = re.split(r":(?=\w+=)", section)
        for name in joined_names.split("+"):
            check_name("method", name, METHODS)
            parts.append(_Part(name, {}))
        for assignment in assignments:
            key, _, value = assignment.partition("=")
            parts[-1].settings[key] = _parse_value(value)
    return parts


def _distribute_settings(parts: list[_Part], keywords: dict[str, Any]) -> None:
    """Add `keywords` to the parts that accept them, and check every setting's name."""
    # The end of a name may also hold an earlier part's settings, as in "tent+panda:rate=1e-4".
    last = parts[-1]
    for key in list(last.settings):
        if key == "seed" or key not in _get_setting_names(last):
            keywords[key] = last.settings.pop(key)
    for part in parts[:-1]:
        for key in part.settings:
            _find_recipients([part], key)
    for key, value in keywords.items():
        for part in _find_recipients(parts, key):
            part.settings.setdefault(key, value)


def _find_recipients(parts: list[_Part], key: str) -> list[_Part]:
    """Return the parts that have the setting `key`, or else those that accept any keyword."""
    recipients = [part for part in parts if key in _get_setting_names(part)]
    if key == "seed" or not recipients:
        recipients += [part for part in parts if _accepts_any_keyword(part)]
    if not recipients:
        name = "+".join(part.name for part in parts)
        known = dict.fromkeys(setting for part in parts for setting in _get_setting_names(part))
        raise make_unknown_name_error(f"setting of {name}", key, known)
    return recipients


def _build_parts(parts: list[_Part], classifier: Classifier) -> Method:
    """Panda wraps only the part before it, so "A+B+panda" is A before "B+panda"."""
    (name, settings), *remaining = parts
    build: Factory = functools.partial(METHODS[name], **settings)
    while remaining and remaining[0].name == "panda":
        panda_settings: dict[str, Any] = remaining.pop(0).settings | {"method": build}
        build = functools.partial(Panda, **panda_settings)
    first = build(classifier)
    if not remaining:
        return first
    if not first.can_adapt_images:
        raise GdalabError(
            f"{name} doesn't change images, so it can't come before {remaining[0].name}. The first "
            "method of A+B must be an input method, such as classical, auto, gda or dda."
        )
    second = _build_parts(remaining, classifier)
    return Chain(classifier, seed=second.seed, first=first, second=second)


def _get_setting_names(part: _Part) -> list[str]:
    _classifier, *parameters = inspect.signature(METHODS[part.name]).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]


def _accepts_any_keyword(part: _Part) -> bool:
    parameters = inspect.signature(METHODS[part.name]).parameters.values()
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def _parse_value(text: str) -> Any:
    if text in ("true", "false"):
        return text == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text

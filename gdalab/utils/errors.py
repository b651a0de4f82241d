"""Exception types and argument validation. The CLI imports this module, so it avoids torch."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real

MAX_LISTED_NAMES = 40
MAX_QUOTED_LENGTH = 200


class GdalabError(ValueError):
    """An error that the user can fix. The message is one line and names the cause."""


class ImageError(GdalabError):
    """One image can't be read. Other images of the dataset may be valid."""


class DownloadError(GdalabError):
    """A model or a dataset is not on disk and can't be downloaded."""


class GdalabWarning(UserWarning):
    """A condition that the user should know about and that does not stop execution."""


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> GdalabError:
    """Build the error for an unknown name.

    Args:
        kind: What the name identifies, such as "corruption".
        name: The unknown name.
        known: The valid names.

    Returns:
        An error that suggests the closest valid names, or lists them if none is close.
    """
    known = list(known)
    close_matches = difflib.get_close_matches(str(name).lower(), known)
    if close_matches:
        hint = f"Did you mean {' or '.join(close_matches)}?"
    else:
        hint = f"Choose from {', '.join(known[:MAX_LISTED_NAMES])}."
    return GdalabError(f"Unknown {kind} {name!r}. {hint}")


def check_name(kind: str, name: object, known: Iterable[str]) -> None:
    """Raise the error of `make_unknown_name_error` unless `name` is in `known`."""
    known = list(known)
    if name not in known:
        raise make_unknown_name_error(kind, name, known)


def check_number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, integer: bool = False
) -> None:
    """Raise GdalabError unless `value` is a finite number in a range.

    Args:
        name: The parameter name for the error message.
        value: The value to validate.
        low: The inclusive minimum.
        high: The inclusive maximum.
        integer: Require an integer.
    """
    if isinstance(value, Integral if integer else Real):
        number = float(value)
        if math.isfinite(number) and low <= number <= high:
            return
    expected = "an integer" if integer else "a number"
    if low > -math.inf:
        expected += f" from {low} to {high}" if high < math.inf else f" of at least {low}"
    raise GdalabError(f"{name} must be {expected}, got {value!r}.")


def check_integer(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    """Raise GdalabError for parameter `name` unless `value` is an integer in [`low`, `high`]."""
    check_number(name, value, low, high, integer=True)


def get_first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, truncated for use in another message."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:MAX_QUOTED_LENGTH]


def list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and the exceptions that led to it, with the root cause last."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes

"""The errors that a user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Real
from typing import Any


class Error(Exception):
    """Bad input or an unfit machine. The message names the cause and the cure."""


class HubError(Error):
    """The model hub could not supply a model."""


class MisfitError(Error):
    """A bundle has no programs that this machine can run."""


class VerificationError(Error):
    """Compiled programs disagree with their eager definitions, or one bundle with another."""


class UnknownError(Error):
    """A name is none of the valid ones. `what` says of what."""

    what: str
    name: object


def unknown(what: str, name: object, valid: Iterable[str]) -> Error:
    """The error for a name that is not one of `valid`, with the nearest one suggested."""
    names = sorted(valid)
    nearest = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    error = UnknownError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(names)}.")
    error.what = what
    error.name = name
    return error


def check_count(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` if it is a whole number within the bounds."""
    whole = getattr(value, "__index__", None)
    if whole is not None and not isinstance(value, bool):
        number = whole()
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise Error(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore
        raise Error(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)

"""The errors that a user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Real

_CLOSE = 0.75  # the similarity of a four-letter name with one letter wrong
_MOST_WRONG = 2.5  # letters, so that long names are not close for sharing a word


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


def unknown(what: str, name: object, valid: Iterable[str], *, suggest: bool = True) -> Error:
    """The error for a name that is not one of `valid`. It suggests one that the name may be a misspelling of."""
    names = sorted(valid)
    folded = {known.casefold(): known for known in names}
    typed = str(name).casefold()
    cutoff = max(_CLOSE, 1 - _MOST_WRONG / max(1, len(typed)))
    nearest = get_close_matches(typed, folded, n=1, cutoff=cutoff)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest and suggest else ""
    error = UnknownError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(names)}.")
    error.what = what
    error.name = name
    return error


def check_count(name: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` if it is a whole number within the bounds."""
    try:
        number = value.__index__() if hasattr(value, "__index__") and not isinstance(value, bool) else None
    except TypeError:  # arrays and tensors have the method, whatever they hold
        number = None
    if number is not None and low <= number and (high is None or number <= high):
        return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise Error(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_number(name: str, value: object, low: float, high: float) -> float:
    """Return `value` as a float if it is a real number within the bounds, which NaN is not."""
    if isinstance(value, Real) and not isinstance(value, bool) and value <= high and not value < low:
        return float(value)
    raise Error(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")

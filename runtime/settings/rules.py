"""The forms that a setting can take: what each accepts, and how it is refused."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from ...artifacts.controls import check_setting
from ...artifacts.errors import Error, check_count, check_number, unknown

NORMALIZERS = ("auto", "none")
_LARGEST = 1e30


@dataclass(frozen=True)
class Rule(ABC):
    """Annotates a field of a struct in `kinds`, with its description and the places that offer it."""

    json_type: ClassVar[object] = None  # None: no JSON stands for it, so it never comes over HTTP

    help: str
    _: KW_ONLY
    text_only: bool = False  # it shapes the prompt, and so does not go with finished prompt rows
    audio_only: bool = False  # it changes the waveform alone, so `framekiln generate` has no use for it
    option: str | bool = True  # on the command line: under its own name, under this one, or not at all
    http: str | bool = True  # the same for the body of a speech request

    @abstractmethod
    def check(self, name: str, value: object) -> object:
        """Return the value as the field's type, or raise an `Error` that says what is wanted."""


@dataclass(frozen=True)
class Count(Rule):
    """A whole number within bounds."""

    json_type = int

    low: int
    high: int | None = None

    def check(self, name: str, value: object) -> int:
        return check_count(name, value, self.low, self.high)


@dataclass(frozen=True)
class Number(Rule):
    """A real number within bounds."""

    json_type = float

    low: float
    high: float

    def check(self, name: str, value: object) -> float:
        return check_number(name, value, self.low, self.high)


@dataclass(frozen=True)
class Control(Rule):
    """One value for the sampler. Its bounds are in `artifacts.controls`, since a build can pin it too."""

    json_type = float

    whole: bool = False

    def check(self, name: str, value: object) -> float:
        return check_setting(name, value)


class PerCodebook(Rule):
    """A `Control`, or a list, array or tensor with one for each codebook."""

    json_type = float | list[float]

    def check(self, name: str, value: object) -> float | tuple[float, ...]:
        value = _unpacked(value)
        if isinstance(value, list | tuple):
            return tuple(check_setting(name, item) for item in value)
        return check_setting(name, value)


class Ids(Rule):
    """A token id, or a collection of them."""

    json_type = int | list[int]

    def check(self, name: str, value: object) -> frozenset[int]:
        value = _unpacked(value)
        items = value if isinstance(value, list | tuple | set | frozenset) else [value]
        return frozenset(check_count(f"Each of {name}", item, 0) for item in items)


class Flag(Rule):
    json_type = bool

    def check(self, name: str, value: object) -> bool:
        return check_flag(name, value)


class Text(Rule):
    json_type = str

    def check(self, name: str, value: object) -> str:
        if not isinstance(value, str):
            raise Error(f"{name} must be text, not {value!r}.")
        return value


class Name(Text):
    """A text, or a whole number that stands for its digits."""

    json_type = str | int

    def check(self, name: str, value: object) -> str:
        value = _unpacked(value)
        return super().check(name, str(value) if type(value) is int else value)


class Vector(Rule):
    """Numbers in a list, an array or a tensor, or in a text with commas or spaces between them."""

    json_type = list[float]

    def check(self, name: str, value: object) -> tuple[float, ...]:
        value = _unpacked(value)
        if isinstance(value, str):
            with suppress(ValueError):
                value = [float(word) for word in value.strip().strip("[]").replace(",", " ").split()]
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) == 1 and isinstance(items[0], list | tuple):  # as a model gives it, in a batch of one
            items = items[0]
        return tuple(check_number(f"Each number of {name}", item, -_LARGEST, _LARGEST) for item in items)


@dataclass(frozen=True)
class Choice(Rule):
    json_type = str

    choices: tuple[str, ...]

    def check(self, name: str, value: object) -> str:
        if not isinstance(value, str) or value not in self.choices:
            raise unknown(name, value, self.choices)
        return value


class Opaque(Rule):
    """An object that only its user can judge. It may be a path, a tensor or code, so it has no JSON form."""

    def check(self, name: str, value: object) -> object:
        return value


class Clips(Opaque):
    """A clip, a `Voice` or its file, or a list of those."""


class Normalizer(Rule):
    """One of NORMALIZERS, or a function from text to text. Since it may be code, it has no JSON form."""

    def check(self, name: str, value: object) -> object:
        if callable(value) or (isinstance(value, str) and value in NORMALIZERS):
            return value
        raise Error(f"{name} must be 'auto', 'none' or a function from text to text, not {value!r}.")


class SecondPrompt(Opaque):
    """A text, a tensor of prompt rows, or a dictionary of prompt fields to change."""


def check_flag(name: str, value: object) -> bool:
    """Takes whatever equals True or False, as numpy's booleans do, and the 0 and 1 of a plan's defaults."""
    with suppress(ValueError, RuntimeError):  # an array of several values has no truth
        if value in (True, False):
            return bool(value)
    raise Error(f"{name} must be True or False, not {value!r}.")


def check_frame_bounds(least: int, most: float) -> None:
    if least > most:
        raise Error(f"min_frames ({least}) is more than max_frames ({most}). Raise max_frames.")


def _unpacked(value: object) -> object:
    """An array or a tensor as Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value

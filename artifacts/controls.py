"""What the runtime tells a compiled sampler. These layouts are part of the bundle format.

In the stepwise loop, each row of a batch has one float32 row of `controls` for every channel, and one uint8 row of
`seen`. Its row of `pairs` names the batch rows of its request's conditional and neutral branch; without guidance,
itself twice.
"""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .errors import Error, unknown

if TYPE_CHECKING:
    from torch import Tensor

Code = TypeVar("Code", int, "Tensor")

TEMPERATURE, TOP_K, TOP_P, REPETITION_PENALTY, PRESENCE_PENALTY = range(5)
LIMIT = 5  # ids from this one up are masked: the pad code, or rows beyond the vocabulary
DRAW = 6  # a uniform number in [0, 1), or `forced(id)`
GUIDANCE = 7  # 1 is off
COLUMNS = 8
RANKED = 8  # a further column, if the decoder `ranks`: 1 keeps exactly top-k ids, and draws in order of score

IN_PROMPT = 1  # marks in `seen`: the repetition penalty counts both, the presence penalty only the second
GENERATED = 2

NOT_FINITE = -1  # the sampler's answer when a logit is NaN or infinite

_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("from 0 (argmax) to 1000", lambda value: 0 <= value <= 1000),
    "top_k": ("a whole number, 0 (off) or more", lambda value: 0 <= value < 2**31 and value == int(value)),
    "top_p": ("above 0 and at most 1 (off)", lambda value: 0 < value <= 1),
    "repetition_penalty": ("from 0.001 to 1000, where 1 is off", lambda value: 0.001 <= value <= 1000),
    "presence_penalty": ("from -1000 to 1000, where 0 is off", lambda value: abs(value) <= 1000),
}
SETTINGS = tuple(_RANGES)  # in column order
STOP_SETTINGS = ("stop_temperature", "stop_top_k", "stop_top_p")
PREDICTOR_SETTINGS = ("predictor_temperature", "predictor_top_k", "predictor_top_p")
NEUTRAL = {"temperature": 1.0, "top_k": 0.0, "top_p": 1.0, "repetition_penalty": 1.0, "presence_penalty": 0.0}


class Controls(NamedTuple):
    """In the masked loop, a frame's row of `controls`, in column order."""

    guidance: float = 0.0  # s in conditional + s * (conditional - unconditional)
    layer_penalty: float = 0.0
    position_temperature: float = 0.0
    class_temperature: float = 0.0


# A masked frame's row of `counters` is the two 32-bit words of its request's key, and then step * STEP + frame.
STEP = 2**20
MOST_STEPS = 2**10
MOST_CONTEXT = 2**13  # rows of one sequence
MOST_ROWS = 2 * MOST_CONTEXT  # of one pass


def forced(code: Code) -> Code:
    """The draw that makes the sampler answer `code` whatever the logits are. Takes an id or a tensor of them."""
    return -1 - code


def check_setting(name: str, value: object) -> float:
    """Return a sampling setting, with or without a prefix such as `stop_`, as a float within its range."""
    wanted, holds = _RANGES[name.removeprefix("stop_").removeprefix("predictor_")]
    if isinstance(value, Real) and not isinstance(value, bool) and value < 2**63 and not value < -(2**63):
        number = float(value)
        if math.isfinite(number) and holds(number):
            return number
    raise Error(f"{name} must be {wanted}, not {value!r}.")


def check_pins(pins: Mapping[str, object]) -> dict[str, float]:
    """Return settings to compile in, in column order. As in a request, a temperature of 0 holds for the stop too."""
    valid = (*SETTINGS, *STOP_SETTINGS)
    stray = [name for name in pins if name not in valid]
    if stray:
        raise unknown("setting to pin:", stray[0], valid)
    given = {"stop_temperature": 0, **pins} if pins.get("temperature") == 0 else pins
    return {name: check_setting(name, given[name]) + 0.0 for name in valid if name in given}

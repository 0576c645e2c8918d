"""The settings of a masked request: checked once, and turned into its schedule and the key of its noise."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...artifacts.errors import Error, check_count, check_number, unknown
from ...artifacts.manifest import Decoder, Masked, Plan
from ...artifacts.masking import MOST_STEPS, Controls
from .engine import Request

TEXT_SETTINGS = (
    *("voice", "transcript", "language", "instruction", "normalize"),
    *("speed", "min_frames", "max_frames", "chunk_threshold", "chunk_duration"),
)
SETTINGS = (
    *("seed", "n", "steps", "t_shift", "temperature", *Controls._fields),
    *("frames", "duration", "denoise", "postprocess", "text_rows", *TEXT_SETTINGS),
)
_LONGEST = 86400  # seconds


def schedule(cells: int, steps: int, shift: float) -> list[int]:
    """How many cells each step fills. The times are float32, as upstream's are: in float64 some counts differ."""
    even = torch.linspace(0, 1, steps + 1, dtype=torch.float32, device="cpu")
    times = (shift * even / (1 + (shift - 1) * even)).tolist()
    counts = []
    left = cells
    for before, after in pairwise(times[:-1]):
        counts.append(min(left, max(0, math.ceil(cells * (after - before)))))
        left -= counts[-1]
    return [*counts, left]


@dataclass(frozen=True)
class MaskedSettings:
    decoder: Decoder
    masked: Masked
    seed: int
    steps: int
    t_shift: float
    controls: Controls
    frames: int | None  # the length that was asked for
    speed: float
    bounds: tuple[int, float]  # on the frames of a chunk
    chunking: tuple[float, float]  # in frames: beyond what length a text is cut, and to what length
    denoise: bool
    postprocess: bool
    given: Mapping[str, Any]  # without the defaults

    @classmethod
    def check(cls, plan: Plan, settings: Mapping[str, Any]) -> "MaskedSettings":
        """A setting of None means its default."""
        stray = [name for name in settings if name not in SETTINGS]
        if stray:
            raise unknown(f"setting for {plan.family}:", stray[0], SETTINGS)
        asked = {name: value for name, value in settings.items() if value is not None}
        masked = plan.decoder.masked
        assert masked is not None
        given: dict[str, Any] = {"speed": 1, **plan.defaults, **_temperatures(asked), **asked}
        least = check_count("min_frames", given.get("min_frames", 1), 0)
        most = check_count("max_frames", given["max_frames"], 1) if "max_frames" in given else math.inf
        if least > most:
            raise Error(f"min_frames ({least}) is more than max_frames ({most}). Raise max_frames.")
        threshold, chunk = (
            masked.frame_rate * check_number(name, given[name], 0.1, _LONGEST)
            for name in ("chunk_threshold", "chunk_duration")
        )
        return cls(
            decoder=plan.decoder,
            masked=masked,
            seed=check_count("seed", given["seed"], 0, 2**64 - 1) if "seed" in given else secrets.randbits(64),
            steps=check_count("steps", given["steps"], 1, MOST_STEPS),
            t_shift=check_number("t_shift", given["t_shift"], 0.001, 1000),
            controls=Controls(*(check_number(name, given[name], 0, 1000) for name in Controls._fields)),
            frames=_frames(asked, masked.frame_rate),
            speed=check_number("speed", given["speed"], 0.1, 10),
            bounds=(max(1, least), most),
            chunking=(threshold, chunk),
            denoise=check_flag("denoise", given.get("denoise", True)),
            postprocess=check_flag("postprocess", given.get("postprocess", True)),
            given=asked,
        )

    def request(
        self, rows: Tensor, frames: int, *, candidate: int = 0, chunk: int = 0, ending: str = "stop"
    ) -> Request:
        """Steps that would fill nothing are left out."""
        codes = torch.full((frames, rows.shape[1] - 1), self.masked.mask_id, device="cpu")
        quotas = [count for count in schedule(codes.numel(), self.steps, self.t_shift) if count]
        key = np.random.Philox(key=self.seed + (((candidate << 32) + chunk) << 64)).random_raw()
        return Request(rows, codes, quotas, self.controls, int(key), ending)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Error(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _temperatures(asked: Mapping[str, Any]) -> dict[str, float]:
    """`temperature` is the class temperature. As in every family, 0 leaves nothing to chance."""
    if "temperature" not in asked:
        return {}
    if "class_temperature" in asked:
        raise Error("temperature is another name for class_temperature. Give one of them.")
    temperature = check_number("temperature", asked["temperature"], 0, 1000)
    return {"class_temperature": temperature} | ({} if temperature else {"position_temperature": 0.0})


def _frames(asked: Mapping[str, Any], rate: int) -> int | None:
    named = [name for name in ("duration", "frames", "speed") if name in asked]
    if len(named) > 1:
        raise Error(f"{named[0]} and {named[1]} both say how long to speak. Give one of them.")
    if "duration" in asked:
        return max(1, math.floor(rate * check_number("duration", asked["duration"], 0.001, _LONGEST)))
    return check_count("frames", asked["frames"], 1, _LONGEST * rate) if "frames" in asked else None

"""The settings of a masked request: checked once, and turned into its schedule and the key of its noise."""

import math
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...artifacts.controls import Controls
from ...artifacts.errors import Error, check_count
from ...artifacts.manifest import Decoder, Masked, Plan
from ..settings.kinds import LONGEST, MaskedValues
from ..settings.reading import asked_for, names_of, read, rules_of
from ..settings.rules import check_flag as check_flag
from ..settings.rules import check_frame_bounds
from .engine import Request

TEXT_SETTINGS = names_of(MaskedValues, text_only=True)
SETTINGS = tuple(rules_of(MaskedValues))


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
    """A masked request's settings, fitted to its model."""

    decoder: Decoder
    masked: Masked
    values: MaskedValues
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
    given: Mapping[str, object]  # without the defaults

    @classmethod
    def check(cls, plan: Plan, settings: Mapping[str, object]) -> "MaskedSettings":
        """Check what a caller gave. A setting of None means its default."""
        asked = asked_for(plan.family, settings, SETTINGS)
        masked = plan.decoder.masked
        assert masked is not None
        values = read(MaskedValues, {**plan.defaults, **asked})
        most = values.max_frames or math.inf
        check_frame_bounds(values.min_frames, most)
        return cls(
            decoder=plan.decoder,
            masked=masked,
            values=values,
            seed=secrets.randbits(64) if values.seed is None else values.seed,
            steps=values.steps,
            t_shift=values.t_shift,
            controls=_controls(values, asked),
            frames=_frames(values, asked, masked.frame_rate),
            speed=values.speed,
            bounds=(max(1, values.min_frames), most),
            chunking=(masked.frame_rate * values.chunk_threshold, masked.frame_rate * values.chunk_duration),
            denoise=values.denoise,
            postprocess=values.postprocess,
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


def _controls(values: MaskedValues, asked: Collection[str]) -> Controls:
    """The programs' controls. `temperature` is the class temperature, and at 0 it leaves nothing to chance."""
    controls = Controls(values.guidance, values.layer_penalty, values.position_temperature, values.class_temperature)
    if values.temperature is None:
        return controls
    if "class_temperature" in asked:
        raise Error("temperature is another name for class_temperature. Give one of them.")
    if values.temperature == 0 and "position_temperature" not in asked:
        controls = controls._replace(position_temperature=0.0)
    return controls._replace(class_temperature=values.temperature)


def _frames(values: MaskedValues, asked: Collection[str], rate: int) -> int | None:
    """The length that was asked for, if one was."""
    named = [name for name in ("duration", "frames", "speed") if name in asked]
    if len(named) > 1:
        raise Error(f"{named[0]} and {named[1]} both say how long to speak. Give one of them.")
    if values.duration is not None:
        return max(1, math.floor(rate * values.duration))
    return None if values.frames is None else check_count("frames", values.frames, 1, LONGEST * rate)

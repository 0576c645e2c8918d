"""The prompts of LAION's Humaneness Voice: v1.5's, with a direction and a timed script as the instruction."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ...artifacts.errors import Error
from .moss import LocalV15Prompts
from .speech import Script

PLAIN = "plain neutral delivery at a normal conversational volume"
_FRAME_RATE = 12.5
_SECONDS_A_WORD = 0.36
_LEAST_SECONDS = 2.0
_FRAMES = range(12, 751)  # that it may be asked for
_SPARE_FRAMES = 60
_SECONDS = re.compile(r"(?<![\d.])(\d{1,4}(?:\.\d{1,4})?) seconds?(?: duration| pause)?[\])]")
_TAG = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")


class _Take(NamedTuple):
    direction: str
    timed: str  # the words, with cues and timings
    frames: int


class HumanenessPrompts(LocalV15Prompts):
    """An instruction is a direction, or the model's whole form: `GENERAL: direction`, `SCRIPT:` and a timed script."""

    def rows(self, script: Script) -> Tensor:
        return super().rows(_spelt_out(script, _take(script)))

    def neutral(self, script: Script) -> Script:
        """Only the direction changes: the script, its timing and the voice stay."""
        return _spelt_out(script, _take(script)._replace(direction=PLAIN))

    def most_frames(self, script: Script) -> int:
        return _take(script).frames + _SPARE_FRAMES

    def frames_in(self, seconds: float) -> int:
        return math.ceil(seconds * _FRAME_RATE)


def _spelt_out(script: Script, take: _Take) -> Script:
    instruction = f"GENERAL: {take.direction}\nSCRIPT:\n{take.timed}"
    return replace(script, fields={**script.fields, "instruction": instruction, "frames": str(take.frames)})


def _take(script: Script) -> _Take:
    instruction = script.fields.get("instruction", "").replace("\r\n", "\n").strip()
    direction, _, timed = (part.strip() for part in instruction.removeprefix("GENERAL:").partition("SCRIPT:"))
    words = script.text.split()
    if timed and len(words) > 1 and _letters(_TAG.sub("", timed)) != _letters(_TAG.sub("", script.text)):
        raise Error(
            "The instruction's SCRIPT and the text have different words. Make them the same, with max_text_tokens at 0 "
            "if the text is long, or give only a direction."
        )
    seconds = max(_LEAST_SECONDS, len(words) * _SECONDS_A_WORD, round(sum(map(float, _SECONDS.findall(timed))), 4))
    frames = math.ceil(seconds * _FRAME_RATE)
    if "frames" in script.fields:
        frames = int(script.fields["frames"])
        seconds = frames / _FRAME_RATE
    if frames not in _FRAMES:
        raise Error(
            f"This model speaks {_FRAMES[0]} to {_FRAMES[-1]} frames at a time, which is 1 to 60 seconds, and this "
            f"prompt asks for {frames}. Change the duration, or let max_text_tokens cut the text."
        )
    return _Take(direction or PLAIN, timed or f"[{seconds:.1f} seconds duration] {' '.join(words)}", frames)


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text)).casefold()

"""What one candidate has to generate: a run for each chunk of its text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from torch import Tensor

from ..effects import Effects
from ..text.chunks import MOST_LEADING, Chunk
from .protocols import R_co

Branches = list[Tensor]  # a prompt's rows, and with guidance the neutral prompt's


def overall_reason(reasons: Iterable[str | None]) -> str:
    """The finish reason of a whole: whatever part of it failed, looped or was cut off, the caller hears of it."""
    found = set(reasons)
    return next((reason for reason in ("error", "repetition", "length") if reason in found), "stop")


class Rank(NamedTuple):
    """What orders a list of text requests."""

    max_tokens: int
    attempt_id: int


@dataclass(kw_only=True)
class Job(ABC, Generic[R_co]):
    """The scheduler appends each chunk's run to `runs`. They start in order, and may end in any."""

    prompts: Sequence[Branches]  # of each chunk
    chunks: Sequence[Chunk] = ()  # of a speech model's text
    effects: Effects = field(default_factory=Effects)  # for its handle to apply, outside the rounds
    clones_first: bool = False  # whether a chunk at its start is the voice of the others, which must wait for it
    voice_chunk: int = 0  # that one. Each before it is the voice of the next.
    candidate: int = 0
    first_chunk: int = 0  # where it is part of a longer text, so that each chunk has draws of its own
    live: bool = False  # whether its one chunk's text may grow while it runs
    runs: list[R_co] = field(default_factory=list)
    sound_runs: int = field(default=0, init=False)  # the first so many have ended well, and need no second look

    @property
    def texts(self) -> list[str]:
        return [chunk.text for chunk in self.chunks]

    @property
    def finish_reason(self) -> str | None:
        """None until the end."""
        runs = self.runs
        sound = self.sound_runs
        while sound < len(runs) and runs[sound].finish_reason not in (None, "error"):
            sound += 1
        self.sound_runs = sound
        if sound == len(self.prompts):
            return overall_reason(run.finish_reason for run in runs)
        return "error" if any(run.finish_reason == "error" for run in runs[sound:]) else None

    @property
    def may_start(self) -> bool:
        """Whether it has another chunk, and that chunk's prompt can be made yet."""
        if len(self.runs) == len(self.prompts):
            return False
        return not (self.clones_first and self.runs) or self.runs[self.source_chunk].finish_reason is not None

    @property
    def source_chunk(self) -> int:
        """The chunk whose speech is the voice of the next, if it has no other."""
        return min(len(self.runs) - 1, self.voice_chunk)

    @property
    def settles_voice(self) -> bool:
        """Whether `as_voice` will do for all the rest of a longer text. A title is too short for that."""
        return not (self.chunks and self.chunks[self.voice_chunk].brief) or self.first_chunk >= MOST_LEADING

    @property
    def width(self) -> int:
        """The slots that the next chunk takes."""
        return len(self.prompts[len(self.runs)])

    @property
    def rank(self) -> Rank | None:
        """None for a job that keeps its place in a list."""
        return None

    @property
    def last_pause(self) -> float:
        """Seconds of silence between this job's audio and that of a text that goes on from it."""
        return self.chunks[-1].pause if self.chunks else 0.0

    @property
    def waiting(self) -> bool:
        """Whether it cannot step until more text comes."""
        return False

    def open_text(self) -> bool:
        """Before it is submitted: make it `live`. Returns False if its prompt itself needs more text."""
        raise NotImplementedError

    def extend_text(self, text: str) -> None:
        """Give a live job its text so far. Any one thread may."""
        raise NotImplementedError

    def close_text(self, text: str) -> None:
        """Give a live job its whole text."""
        raise NotImplementedError

    @abstractmethod
    def next_run(self, slots: Sequence[int]) -> R_co: ...

    @abstractmethod
    def frames(self, chunk: int, start: int = 0, count: int | None = None) -> Tensor:
        """A chunk's codes [frames, n_vq], from frame `start` on."""

    @abstractmethod
    def as_voice(self) -> dict[str, object]:
        """The settings that make a later text sound like this one."""

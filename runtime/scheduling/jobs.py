"""One output in the making: a request, or one for each chunk of a long text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..stepwise.engine import Run
from ..stepwise.settings import Settings
from ..stepwise.slots import Request
from ..text.chunking import pause_after
from ..voice import Voice

Branches = list[Tensor]  # a prompt's rows, and with guidance the neutral prompt's


def gravest(reasons: Iterable[str | None]) -> str:
    """The finish reason of a whole: whatever part of it failed, looped or was cut off, the caller hears of it."""
    found = set(reasons)
    return next((reason for reason in ("error", "repetition", "length") if reason in found), "stop")


@dataclass
class Job:
    """The scheduler appends each request's run to `runs`. They start in order, and may end in any."""

    settings: Settings
    prompts: Sequence[Branches]
    candidate: int = 0
    prefix: Tensor | None = None  # codes that the audio continues
    texts: Sequence[str] = ()  # what each run says
    budgets: Sequence[int] = ()  # the most frames of each, where that is not the settings' limit
    pauses: Sequence[float] = ()  # seconds of silence after each run but the last
    in_voice: Callable[[int, Tensor], Branches] | None = None  # a later chunk's prompt, with the first as its voice
    first_chunk: int = 0  # where it is part of a longer text, so that each chunk has draws of its own
    runs: list[Run] = field(default_factory=list)

    @property
    def finish_reason(self) -> str | None:
        """None until the end."""
        reasons = [run.finish_reason for run in self.runs]
        ended = len(reasons) == len(self.prompts) and None not in reasons
        return gravest(reasons) if ended or "error" in reasons else None

    @property
    def may_start(self) -> bool:
        """Whether the next request can be made yet."""
        return not (self.in_voice and self.runs) or self.runs[0].finish_reason is not None

    @property
    def width(self) -> int:
        """The slots that the next request takes."""
        return len(self.prompts[len(self.runs)])

    @property
    def last_pause(self) -> float:
        """Seconds of silence between this job's audio and that of a text that goes on from it."""
        return pause_after(self.texts[-1])

    def next_run(self, slots: Sequence[int]) -> Run:
        return Run(self.next_request(), slots)

    def as_voice(self) -> dict[str, Any]:
        """The settings that make a later text sound like the first run."""
        codes = self.reference(self.settings.decoder.context // 2)
        return {"voice": Voice(codes)} if len(codes) else {}

    def next_request(self) -> Request:
        chunk = len(self.runs)
        branches = self.prompts[chunk]
        if chunk and self.in_voice is not None and len(reference := self.reference(max(map(len, branches)))):
            branches = self.in_voice(chunk, reference)
        settings = replace(self.settings, max_steps=self.budgets[chunk]) if self.budgets else self.settings
        return settings.request(*branches, candidate=self.candidate, chunk=self.first_chunk + chunk)

    def reference(self, rows: int) -> Tensor:
        """The first run's codes, as the voice of a prompt of so many rows."""
        # The reference and its markers may have half of the room that the prompt leaves; new frames need the rest.
        return self.frames(self.runs[0], 0, max(0, (self.settings.decoder.context - rows - 16) // 2))

    def frames(self, run: Run, start: int = 0, count: int | None = None) -> Tensor:
        """A run's codes [frames, n_vq] from frame `start` on."""
        depth = self.settings.depth
        end = run.length if count is None else min(run.length, start + count)
        return torch.tensor([codes[1:depth] for codes in run.drawn[start:end]], dtype=torch.int64).view(-1, depth - 1)

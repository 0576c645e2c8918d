"""One output in the making: a request, or one for each chunk of a long text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .engine import Run
from .settings import Settings
from .slots import Request

Branches = list[Tensor]  # a prompt's rows, and with guidance the neutral prompt's


@dataclass
class Job:
    """Its driver appends each request's run to `runs`, and finishes it before taking the next."""

    settings: Settings
    prompts: Sequence[Branches]
    candidate: int = 0
    prefix: Tensor | None = None  # codes that the audio continues
    pauses: Sequence[float] = ()  # seconds of silence after each run but the last
    in_voice: Callable[[int, Tensor], Branches] | None = None  # a later chunk's prompt, with the first as its voice
    runs: list[Run] = field(default_factory=list)

    @property
    def finish_reason(self) -> str | None:
        """None until the end. A job that lost anything to a limit ends with `length`, whichever run it was."""
        reasons = [run.finish_reason for run in self.runs]
        if "error" in reasons:
            return "error"
        if len(reasons) < len(self.prompts) or None in reasons:
            return None
        return "length" if "length" in reasons else "stop"

    @property
    def width(self) -> int:
        """The slots that the next request takes."""
        return len(self.prompts[len(self.runs)])

    def next_request(self) -> Request:
        chunk = len(self.runs)
        branches = self.prompts[chunk]
        if chunk and self.in_voice is not None:
            # The reference and its markers may have half of the room that the prompt leaves; new frames need the rest.
            room = (self.settings.decoder.context - max(map(len, branches)) - 16) // 2
            if len(reference := self.frames(self.runs[0])[: max(room, 0)]):
                branches = self.in_voice(chunk, reference)
        return self.settings.request(*branches, candidate=self.candidate, chunk=chunk)

    def frames(self, run: Run, start: int = 0) -> Tensor:
        """A run's codes [frames, n_vq] from frame `start` on. The step that decides to stop gives no frame."""
        depth, steps = self.settings.depth, run.drawn[start : len(run.drawn) - (run.finish_reason == "stop")]
        return torch.tensor([codes[1:depth] for codes in steps], dtype=torch.int64).view(-1, depth - 1)

"""A job of the stepwise loop, and the sink of a text model's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..outputs import Output, Piece, TextPiece
from ..scheduling.jobs import Branches, Job, Rank
from ..scheduling.protocols import Sink
from ..settings.kinds import TokenValues
from ..text.tokenizer import Tokenizer
from ..voice import Voice
from .engine import Run
from .settings import Settings
from .slots import Request


class ChunkPrompt(NamedTuple):
    branches: Branches
    tape: Tensor | None


@dataclass(kw_only=True)
class StepwiseJob(Job[Run]):
    settings: Settings
    prefix: Tensor | None = None  # codes that the audio continues
    budgets: Sequence[int] = ()  # the most frames of each chunk, where that is not the settings' limit
    tapes: Sequence[Tensor | None] = ()  # of each chunk, if the prompt builder made them
    in_voice: Callable[[int, Tensor], ChunkPrompt] | None = None  # a later chunk's, with an earlier as its voice

    @property
    def rank(self) -> Rank | None:
        values = self.settings.values
        if not isinstance(values, TokenValues):
            return None
        return Rank(self.settings.max_steps, (values.attempt_id or 0) + self.candidate)

    def next_run(self, slots: Sequence[int]) -> Run:
        return Run(self.next_request(), slots)

    def next_request(self) -> Request:
        chunk = len(self.runs)
        branches = self.prompts[chunk]
        tape = self.tapes[chunk] if self.tapes else None
        if chunk and self.in_voice is not None:
            reference = self._reference(max(map(len, branches)))
            if len(reference):
                branches, tape = self.in_voice(chunk, reference)
        settings = replace(self.settings, max_steps=self.budgets[chunk]) if self.budgets else self.settings
        return settings.request(*branches, tape=tape, candidate=self.candidate, chunk=self.first_chunk + chunk)

    def frames(self, chunk: int, start: int = 0, count: int | None = None) -> Tensor:
        run = self.runs[chunk]
        end = run.length if count is None else min(run.length, start + count)
        return self.settings.rule.frames(run.drawn[start:end], self.settings.depth)

    def as_voice(self) -> dict[str, object]:
        codes = self._reference(self.settings.decoder.context // 2)
        return {"voice": Voice(codes)} if len(codes) else {}

    def _reference(self, rows: int) -> Tensor:
        """An earlier chunk's codes, as the voice of a prompt of so many rows."""
        # The reference and its markers may have half of the room that the prompt leaves; new frames need the rest.
        return self.frames(self.source_chunk, 0, max(0, (self.settings.decoder.context - rows - 16) // 2))


class TextSink(Sink):
    """A text model's answer: whole, and if it is `streamed`, also piece by piece."""

    def __init__(self, job: StepwiseJob, tokenizer: Tokenizer, *, streamed: bool) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self._streamed = streamed
        self._sent = 0  # tokens
        self._lead = 0  # where the last piece began. It is decoded again, since it can change the next one's text.

    def steps_due(self, chunk: int) -> int:
        return 1

    def new_pieces(self) -> list[TextPiece]:
        """Tokens that end within a character wait for the rest of it."""
        (run,) = self._job.runs
        reason = run.finish_reason
        if not self._streamed or reason == "error":
            return []
        tokens = [token for (token,) in run.drawn[self._lead :]]
        known = self._sent - self._lead
        whole = self._tokenizer.decode(tokens[: run.length - self._lead])
        text = whole[len(self._tokenizer.decode(tokens[:known])) :]
        if not reason and (not text or text.endswith("\N{REPLACEMENT CHARACTER}")):
            return []
        self._lead = self._sent
        self._sent = len(run.drawn)
        return [TextPiece(torch.tensor(tokens[known:], dtype=torch.int64), text, reason, self._job.candidate)]

    def result(self, pieces: Sequence[Piece]) -> Output:
        (run,) = self._job.runs
        tokens = [token for (token,) in run.drawn]
        text = self._tokenizer.decode(tokens[: run.length])
        return Output(run.finish_reason or "error", tokens=torch.tensor(tokens, dtype=torch.int64), text=text)

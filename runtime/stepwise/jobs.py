"""A job of the stepwise loop, and the sink of a text model's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..outputs import Output, Piece, TextPiece
from ..scheduling.jobs import Branches, Job, Rank
from ..scheduling.protocols import Sink
from ..settings.kinds import TokenValues
from ..text.chunks import Chunk
from ..text.tokenizer import Tokenizer
from ..voice import Voice
from .conditions import Condition
from .engine import Run
from .settings import Settings
from .slots import Request
from .tapes import OpenTape

VOICE_MARKERS = 16  # rows around a reference


class ChunkPrompt(NamedTuple):
    branches: Branches
    tape: Tensor | None
    condition: Condition | None
    prefix: Tensor | None  # codes that the audio continues


@dataclass(kw_only=True)
class StepwiseJob(Job[Run]):
    settings: Settings
    prefix: Tensor | None = None  # codes that the audio continues, unless an earlier chunk is its voice
    budgets: Sequence[int] = ()  # the most frames of each chunk of a text
    tapes: Sequence[Tensor | None] = ()  # of each chunk, if the prompt builder made them
    condition: Condition | None = None
    in_voice: Callable[[int, Voice], ChunkPrompt] | None = None  # a later chunk's, with an earlier as its voice
    gives_voice: bool = True  # whether the model goes by an earlier chunk at all, and not by a speaker
    clones_turns: bool = False  # whether such a voice needs its transcript, and so must be whole
    rewrite: Callable[[str], tuple[Chunk, Tensor, int]] | None = None  # a longer text's chunk, tape and most frames
    open_tape: OpenTape | None = None
    prefixes: dict[int, Tensor | None] = field(default_factory=dict, init=False)  # of the chunks that have started

    @property
    def rank(self) -> Rank | None:
        values = self.settings.values
        if not isinstance(values, TokenValues):
            return None
        return Rank(self.settings.max_steps, (values.attempt_id or 0) + self.candidate)

    @property
    def waiting(self) -> bool:
        return self.live and bool(self.runs) and self.runs[0].waiting

    def open_text(self) -> bool:
        """A tape's last entry ends the text, so that is left off until the end is known. The prompt may not have it."""
        (tape,) = self.tapes
        if tape is None or not len(tape):
            return False
        self.open_tape = OpenTape(tape[:-1].tolist())
        self.budgets = ()
        self.live = True
        return True

    def extend_text(self, text: str) -> None:
        assert self.rewrite is not None and self.open_tape is not None
        chunk, tape, _ = self.rewrite(text)
        self.chunks = [chunk]
        self.open_tape.extend(tape[:-1].tolist())

    def close_text(self, text: str) -> None:
        assert self.rewrite is not None and self.open_tape is not None
        chunk, tape, most_frames = self.rewrite(text)
        self.chunks = [chunk]
        self.open_tape.close(tape.tolist(), most_frames)

    def next_run(self, slots: Sequence[int]) -> Run:
        return Run(self.next_request(), slots)

    def next_request(self) -> Request:
        chunk = len(self.runs)
        branches = self.prompts[chunk]
        prompt = ChunkPrompt(branches, self.tapes[chunk] if self.tapes else None, self.condition, self.prefix)
        if chunk and self.in_voice is not None and (voice := self._voice(max(map(len, branches)))):
            prompt = self.in_voice(chunk, voice)
        self.prefixes[chunk] = prompt.prefix
        settings = replace(self.settings, max_steps=self.budgets[chunk]) if self.budgets else self.settings
        return settings.request(
            *prompt.branches,
            tape=self.open_tape or prompt.tape,
            condition=prompt.condition,
            candidate=self.candidate,
            chunk=self.first_chunk + chunk,
        )

    def frames(self, chunk: int, start: int = 0, count: int | None = None) -> Tensor:
        run = self.runs[chunk]
        end = run.length if count is None else min(run.length, start + count)
        return self.settings.rule.frames(run.drawn[start:end], self.settings.depth)

    def as_voice(self) -> dict[str, object]:
        voice = self._voice(self.settings.decoder.context // 2) if self.gives_voice else None
        return {"voice": voice} if voice else {}

    def _voice(self, rows: int) -> Voice | None:
        """An earlier chunk, as the voice of a prompt of so many rows."""
        room = self.settings.decoder.context - rows - VOICE_MARKERS
        # It may have half of the room that the prompt leaves; new frames need the rest. A turn cannot be cut.
        codes = self.frames(self.source_chunk, 0, None if self.clones_turns else max(0, room // 2))
        if not self.clones_turns:
            return Voice(codes) if len(codes) else None
        said = self.chunks[self.source_chunk].said
        return Voice(codes, said) if 0 < len(codes) <= room - len(said.encode()) // 2 else None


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

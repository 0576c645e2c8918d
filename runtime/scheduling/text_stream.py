"""A text model's answer, piece by piece."""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..text.tokenizer import Tokenizer
from .jobs import Job
from .tickets import Ticket
from .turns import Turns, raise_if_failed


@dataclass(frozen=True, eq=False)
class Piece:
    """The `tokens` and the `text` of a candidate's pieces join to those of its `Output`."""

    tokens: Tensor
    text: str
    finish_reason: str | None  # of the last piece, which may have no text
    candidate: int


class TextTicket(Ticket):
    """Any thread may take from `texts`."""

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        super().__init__(job, streamed=True)
        self.texts: deque[Piece] = deque()
        self._tokenizer = tokenizer
        self._lead = self._sent = 0  # the last piece's tokens, which are decoded again: they can change the next's text

    def due(self, chunk: int) -> int:
        return 1

    def hand_over(self) -> None:
        """Tokens that end within a character wait for the rest of it."""
        (run,) = self.job.runs
        reason = self.job.finish_reason
        if reason == "error":
            return
        tokens = [token for (token,) in run.drawn[self._lead :]]
        known = self._sent - self._lead
        whole = self._tokenizer.decode(tokens[: run.length - self._lead])
        text = whole[len(self._tokenizer.decode(tokens[:known])) :]
        if reason or (text and not text.endswith("\N{REPLACEMENT CHARACTER}")):
            with torch.inference_mode(False):  # so that the caller may change it
                new = torch.tensor(tokens[known:], dtype=torch.int64)
            self.texts.append(Piece(new, text, reason, self.job.candidate))
            self._lead = self._sent
            self._sent = len(run.drawn)
            self.notify()


def stream_text(tickets: list[TextTicket], turns: Turns) -> Generator[Piece, None, None]:
    with turns.under_way(list(tickets)):
        left = list(tickets)
        while left:
            turns.wait(lambda: any(ticket.texts or ticket.done for ticket in left))
            for ticket in left.copy():
                if ticket.texts:
                    yield ticket.texts.popleft()
                elif ticket.done and not ticket.texts:
                    raise_if_failed([ticket])
                    left.remove(ticket)

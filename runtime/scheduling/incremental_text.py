"""Speech for text that is still being written."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from ...artifacts.errors import Error
from ..audio import Audio
from ..text.chunking import whole_sentences
from .jobs import gravest
from .tickets import Ticket
from .turns import Turns


def speak_as_it_comes(
    text: Iterable[str],
    settings: dict[str, Any],
    tickets: Callable[[str, dict[str, Any]], list[Ticket]],
    turn: Turns,
    sentences: Callable[[Iterable[str]], Iterator[str]] = whole_sentences,
) -> Generator[Audio, None, None]:
    """Each sentence is a request. Without a voice, the later ones clone the first. The last piece has no samples."""
    barred = [name for name in ("n", "duration", "frames") if settings.get(name) is not None]
    if barred:
        raise Error(f"{barred[0]} needs the whole text at once. Pass it as one string.")

    def pieces() -> Generator[Audio, None, None]:
        reasons = []
        chunks = 0
        pause = 0.0
        for sentence in sentences(_strings(text)):
            (ticket,) = tickets(sentence, settings)
            ticket.job.first_chunk = chunks
            job = ticket.job
            with closing(turn.pieces([ticket])) as made:
                for piece in made:
                    if pause:
                        yield _silence(piece, pause)
                    pause = 0.0
                    yield replace(piece, finish_reason=None)
            if not chunks and not settings["voice"]:
                settings.update(job.as_voice())
            reasons.append(ticket.finish_reason)
            chunks = chunks + len(job.runs)
            pause = job.last_pause
        yield replace(_silence(piece, 0), finish_reason=gravest(reasons))

    return pieces()


def _silence(like: Audio, seconds: float) -> Audio:
    return Audio(like.waveform.new_zeros((len(like.waveform), round(seconds * like.sample_rate))), like.sample_rate)


def _strings(pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        if not isinstance(piece, str):
            raise Error(f"Each piece of the text must be a string, not {type(piece).__name__}.")
        yield piece

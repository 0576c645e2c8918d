"""One turn of speech on a socket, whose text may still be arriving."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from ...audio import Audio
from ...scheduling.jobs import overall_reason
from ...segments import Segment, moved
from ...text.chunks import BLOCK_PAUSES, Boundary
from ...text.sentences import Passage
from ..errors import RefusalError
from ..service import Service
from ..stream import Stream
from .text_buffer import TextBuffer

_BACKLOG = 16  # times the limit on a text: what may wait to be spoken
_PAUSE = 0.24  # seconds between sentences, as a model leaves between chunks
_NEXT_WORD = 0.2  # seconds that a sentence which seems to have ended waits for the word that would settle it
_LONGEST_PIECE = 1.0  # seconds. A masked model's are cut, or clients would take the wait between them for the end
_UNCUT = 2.0  # seconds, which a stepwise model's pieces stay within


class Context(ABC):
    """A protocol's subclass words the messages. `speak` runs as a task, and cancelling that frees the slot."""

    def __init__(self, service: Service, stream: Stream) -> None:
        self.stream = stream
        self.closed = False
        self.patience = 0.0  # seconds with no new text after which an unfinished sentence is spoken
        self._service = service
        language = str(stream.delivery.settings.get("language")).partition("-")[0].lower()
        is_chosen = len(language) == 2 and language != "en"  # which clients send by default, whatever the text
        self._text = TextBuffer(service.limits.text, language if is_chosen else None)
        self._news = asyncio.Event()
        self._flushes = 0
        self._opened = time.monotonic()

    def feed(self, text: str, field: str) -> None:
        if self.closed:
            raise RefusalError(400, "This context has had its last text. Send more under a new id.", "context_id")
        most = _BACKLOG * self._service.limits.text
        if self._text.size + len(text) > most:
            raise RefusalError(429, f"This context has {most} characters yet to speak. Wait for its audio.", field)
        self.stream.accept(text, field)
        self._text.add(text)
        if not self.patience:
            self._text.cut()
        self._news.set()

    def flush(self) -> None:
        """Speak what has arrived, and then call `send_flushed`."""
        self._flushes += 1
        self._text.mark(self._flushes)
        self._news.set()

    def close(self) -> None:
        self.closed = True
        self._text.cut()
        self._news.set()

    async def speak(self) -> None:
        reasons = set()
        pause = 0.0
        await self.send_start()
        while (part := await self._next_part()) is not None:
            if isinstance(part, int):
                await self.send_flushed(part)
                continue
            reasons.add(await self._speak_part(part, pause))
            pause = _pause_after(part) / self.stream.delivery.speed
        self.stream.entry.finish_reason = overall_reason(reasons or {"stop"})

    @abstractmethod
    async def send_audio(self, content: bytes) -> None: ...

    @abstractmethod
    async def send_done(self) -> None: ...

    @abstractmethod
    async def send_failure(self, refusal: RefusalError) -> None: ...

    async def send_start(self) -> None:  # noqa: B027
        pass

    async def send_segments(self, segments: Sequence[Segment]) -> None:  # noqa: B027
        """Sentences that have been sent, timed from the context's start."""

    async def send_flushed(self, number: int) -> None:  # noqa: B027
        pass

    async def _next_part(self) -> Passage | int | None:
        """Only speech puts the deadline off, so that empty messages cannot keep a place in the queue."""
        stall = self._service.limits.stall
        deadline = max(self._opened, time.monotonic() + self.stream.ahead) + stall
        while (part := self._text.take()) is None and not self.closed:
            left = deadline - time.monotonic()
            if self._text.has_unfinished:
                wait = min(self.patience, left, _NEXT_WORD if self._text.seems_finished else left)
                if left <= 0 or not await self._has_news_within(wait):
                    self._text.cut()
            elif left <= 0 or not await self._has_news_within(left):
                raise RefusalError(408, f"This context had no text for {stall:g} s, and has ended. Start another.")
        return part

    async def _has_news_within(self, seconds: float) -> bool:
        self._news.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()
        return self._news.is_set()

    async def _speak_part(self, text: str, pause: float) -> str | None:
        stream = self.stream
        if not stream.seconds:  # the wait for a first sentence is not the server's
            stream.entry.began = time.monotonic()
        origin = stream.seconds + pause
        async with aclosing(stream.pieces(text)) as pieces:
            async for piece in pieces:
                if pause:
                    await self._play(stream.silence(pause))
                    pause = 0.0
                for short in _cut(piece):
                    await self._play(short)
                if piece.segments:
                    await self.send_segments(moved(piece.segments, by=origin))
        return piece.finish_reason

    async def _play(self, piece: Audio) -> None:
        """Not every client cancels what it stops playing, so a context goes only so far ahead of real time."""
        early = self.stream.ahead - self._service.limits.ahead
        if early > 0 and not self._service.draining:
            await asyncio.sleep(early)
        content = await self.stream.encode(piece)
        if content:
            await self.send_audio(content)


def _pause_after(part: Passage) -> float:
    in_a_sentence = part.boundary == Boundary.FORCED or part.rstrip()[-1].isalnum()
    return BLOCK_PAUSES.get(part.boundary, 0.0 if in_a_sentence else _PAUSE)


def _cut(piece: Audio) -> Iterator[Audio]:
    step = round(_LONGEST_PIECE * piece.sample_rate)
    if piece.seconds <= _UNCUT:
        step = piece.waveform.shape[1]
    while piece.waveform.shape[1] > step:
        yield Audio(piece.waveform[:, :step], piece.sample_rate)
        piece = replace(piece, waveform=piece.waveform[:, step:])
    yield piece

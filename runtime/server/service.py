"""A model, with a thread that runs its scheduler so that no request has to."""

import asyncio
import io
import logging
import threading
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...artifacts.errors import Error, UnknownError, check_count
from ..audio import Audio
from ..model import Model
from ..scheduling.tickets import Ticket
from ..scheduling.turns import raise_if_failed
from .metrics import Meters
from .requests import RefusalError, SpeechRequest, not_taken, read_data_url
from .voices import Voices

_REST = 0.05  # seconds between rounds while every stream is far ahead of its listener
_RETRY = 1.0  # seconds between trials after a failure
_TRIAL: dict[str, Any] = {"text": "Hello.", "min_frames": 1, "max_frames": 1}


@dataclass(frozen=True)
class Limits:
    text: int = 4096  # characters
    body: int = 10 * 2**20  # bytes, which is what bounds a clip before it is decoded
    queue: int = 64  # requests beyond the slots

    def __post_init__(self) -> None:
        for name, least in (("text", 1), ("body", 1), ("queue", 0)):
            check_count(f"The limit on the {name}", getattr(self, name), least)


class Service:
    def __init__(self, model: Model, limits: Limits, voices: Path | None = None) -> None:
        model.speak(**_TRIAL)  # warms up, and refuses a bundle that cannot speak
        self.model = model
        self.limits = limits
        self.voices = Voices(model, voices)
        self.open = 0  # requests
        self.failure: Exception | None = None  # of the last round that had work
        self.meters = Meters(model, lambda: self.open)
        self._scheduler = model._turn.scheduler
        self._work = threading.Event()
        self._closed = False
        self._clerk = ThreadPoolExecutor(1, "framekiln-intake")
        self._thread = threading.Thread(target=self._drive, name="framekiln-scheduler", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._work.set()
        self._thread.join()
        self._clerk.shutdown()

    @contextmanager
    def place(self) -> Iterator[None]:
        """A place in the queue. Only the event loop's thread counts them."""
        if self.open >= self.model.slots + self.limits.queue:
            raise RefusalError(429, f"This server has {self.open} requests under way. Try again shortly.")
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1

    async def take_in(self, request: SpeechRequest) -> Ticket:
        """Requests with no clip to wait for share one thread. Many would crowd the scheduler out of the interpreter."""
        threads = None if request.ref_audio else self._clerk
        return await asyncio.get_running_loop().run_in_executor(threads, self.ticket, request)

    def ticket(self, request: SpeechRequest) -> Ticket:
        """Check a request, and encode its clip. This blocks."""
        if len(request.input) > self.limits.text:
            raise Error(
                f"input has {len(request.input)} characters, and this server takes {self.limits.text}. Split it."
            )
        name = request.voice if isinstance(request.voice, str | None) else request.voice.id
        voice = io.BytesIO(read_data_url(request.ref_audio)) if request.ref_audio else self.voices.get(name)
        settings = {"min_frames": 1} | request.settings() | {"voice": voice}  # no format can hold nothing
        if request.speed != 1 and self.tempo(request) == 1:
            settings["speed"] = request.speed
        try:
            return self.model._tickets(request.input, settings, audio=True, streamed=request.stream)[0]
        except UnknownError as error:
            if not error.what.startswith("setting"):
                raise
            raise not_taken(error.name) from error

    def tempo(self, request: SpeechRequest) -> float:
        """The change of speed that is left to the encoder. A masked model sets its own pace, which sounds better."""
        return 1.0 if self.model.manifest.plan.decoder.masked and request.duration is None else request.speed

    async def pieces(self, ticket: Ticket) -> AsyncGenerator[Audio, None]:
        """Run a ticket. Closing this cancels it."""
        loop = asyncio.get_running_loop()
        news = asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        ticket.notify = notify
        self._scheduler.submit(ticket)
        self._work.set()
        try:
            while not ticket.done or ticket.pieces:
                if ticket.pieces:
                    yield ticket.pieces.popleft()
                else:
                    await news.wait()
                    news.clear()
        finally:
            self._scheduler.cancel(ticket)
            self._work.set()
        try:
            raise_if_failed([ticket])
        except Error as error:
            raise RefusalError(500, str(error)) from error

    def _drive(self) -> None:
        while not self._closed:
            self._work.clear()
            try:
                if self.failure is not None:  # a server that is not ready gets no requests to prove itself on
                    self.model.speak(**_TRIAL)
                ran = self.model._turn.round()
                self.failure = None
            except Exception as failure:  # its requests have been told
                logging.getLogger("framekiln").exception("A round of the scheduler failed")
                self.failure = failure
                ran = False
            if not ran:
                self._work.wait(_RETRY if self.failure else None if self._scheduler.idle else _REST)

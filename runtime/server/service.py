"""A model behind the routes: its queue, its voices, and whether it is fit to serve."""

import asyncio
import io
import logging
import threading
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...artifacts.errors import Error, UnknownError, check_count
from ..audio import Audio
from ..model import Model
from ..scheduling.handle import Handle
from .metrics import Meters
from .requests import RefusalError, SpeechRequest, not_taken, read_data_url
from .voices import Voices

_RETRY = 1.0  # seconds between trials after a failure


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
        _speak_a_frame(model)  # warms up, and refuses a bundle that cannot speak
        model.load_encoder()
        self.model = model
        self.limits = limits
        self.voices = Voices(model, voices)
        self.open = 0  # requests
        self.failure: BaseException | None = None  # what broke the model, until a trial request works again
        self.meters = Meters(model, lambda: self.open)
        self._closed = threading.Event()
        self._intake = ThreadPoolExecutor(1, "framekiln-intake")
        self._trials: threading.Thread | None = None

    def close(self) -> None:
        self._closed.set()
        if self._trials is not None:
            self._trials.join()
        self._intake.shutdown()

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

    async def submit(self, request: SpeechRequest) -> Handle:
        """Requests with no clip to wait for share one thread. Many would crowd the scheduler out of the interpreter."""
        threads = None if request.ref_audio else self._intake
        return await asyncio.get_running_loop().run_in_executor(threads, self._submit, request)

    def _submit(self, request: SpeechRequest) -> Handle:
        """Check a request, encode its clip and queue it. This blocks."""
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
            return self.model.submit(request.input, audio=True, stream=request.stream, keep=False, **settings)
        except UnknownError as error:
            if not error.what.startswith("setting"):
                raise
            raise not_taken(error.name) from error

    def tempo(self, request: SpeechRequest) -> float:
        """The change of speed that is left to the encoder. A masked model sets its own pace, which sounds better."""
        free_length = request.duration is None and request.frames is None
        return 1.0 if self.model.manifest.plan.decoder.masked and free_length else request.speed

    async def pieces(self, handle: Handle) -> AsyncGenerator[Audio, None]:
        """A request's audio. Closing this cancels it."""
        try:
            with handle:
                async for piece in handle:
                    assert isinstance(piece, Audio)
                    yield piece
        except Error as error:
            if handle.failure is not None and self.failure is None:
                self.failure = handle.failure
                self._trials = threading.Thread(target=self._try_until_fit, name="framekiln-trial", daemon=True)
                self._trials.start()
            raise RefusalError(500, str(error)) from error

    def _try_until_fit(self) -> None:
        """A server that is not ready gets no requests to prove itself on, so it makes its own."""
        while not self._closed.wait(_RETRY):
            try:
                _speak_a_frame(self.model)
            except Exception:
                logging.getLogger("framekiln").exception("A trial request failed")
            else:
                self.failure = None
                return


def _speak_a_frame(model: Model) -> None:
    model.speak("Hello.", min_frames=1, max_frames=1)

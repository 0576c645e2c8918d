"""A model behind the routes: its queue, its voices, and whether it is fit to serve."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...artifacts.errors import UnknownError
from ..families.speech import keeps_speaker
from ..model import Model
from ..settings.kinds import FrameValues
from ..settings.reading import rules_of
from .errors import RefusalError
from .intake import Intake
from .limits import Limits
from .metrics import Meters
from .voices import Voices

__all__ = ["Limits", "Service"]

_RETRY = 1.0  # seconds between trials after a failure
_LAZILY_NORMALIZED = ("It is 1 mile.", "共1元。", "あと1つです。")  # their rules load on first use, holding the GIL
_HINTS = {"instruction": "male", "language": "en"}  # settings that clients send to any model, with a value to try


class Service:
    """Only the event loop's thread changes it, but for `failure`."""

    def __init__(
        self, model: Model, limits: Limits, voices: Path | None = None, *, normalize: object, log_text: bool = False
    ) -> None:
        self.model = model
        self.limits = limits
        self.normalize = rules_of(FrameValues)["normalize"].check("normalize", normalize)
        self.log_text = log_text
        # This warms up, and refuses a bundle that cannot speak.
        self.first_speech = model.speak("Hello.", min_frames=1, max_frames=1)
        model.load_encoder()
        if normalize == "auto":
            for text in _LAZILY_NORMALIZED:
                model.spoken_text(text, normalize=normalize)
        self.unused_hints = [name for name, value in _HINTS.items() if not _takes(model, name, value)]
        self.keeps_speaker = keeps_speaker(model.manifest.plan)
        self.voices = Voices(model, voices)
        self.open = 0  # requests and contexts
        self.body_bytes = 0  # of the requests that are being read
        self.sockets: set[Callable[[], None]] = set()  # what tells each that the server is draining
        self.draining = False
        self.failure: BaseException | None = None  # what broke the model, until a trial request works again
        self.meters = Meters(model, lambda: self.open, lambda: len(self.sockets))
        # Apart, so that a sentence never waits for a page of text, nor either for a clip.
        self.short_texts = Intake("intake", 4)
        self.long_texts = Intake("long-intake", 2)
        self.clips = Intake("clip-intake", 2)
        self._closed = threading.Event()
        self._trials: threading.Thread | None = None

    @property
    def places(self) -> int:
        return self.model.slots + self.limits.queue

    def drain(self) -> None:
        """Have each socket take no new context, and close once its own have ended."""
        self.draining = True
        for notify in list(self.sockets):
            notify()

    async def close(self) -> None:
        self._closed.set()
        await asyncio.gather(self.short_texts.close(), self.long_texts.close(), self.clips.close())
        if self._trials is not None:
            self._trials.join()

    def check_room(self) -> None:
        if self.open >= self.places:
            raise RefusalError(429, f"This server has {self.open} requests under way. Try again shortly.")

    def admit(self, *, streamed: bool) -> None:
        """Take a place in the queue, which `release` gives up."""
        self.check_room()
        if streamed and self.model.overloaded:
            raise RefusalError(429, "This server cannot feed another stream in real time. Try again shortly.")
        self.open += 1

    def release(self) -> None:
        self.open -= 1

    @contextmanager
    def place(self, *, streamed: bool = False) -> Iterator[None]:
        self.admit(streamed=streamed)
        try:
            yield
        finally:
            self.release()

    def report_failure(self, failure: BaseException) -> None:
        if self.failure is None:
            self.failure = failure
            self._trials = threading.Thread(target=self._try_until_fit, name="framekiln-trial", daemon=True)
            self._trials.start()

    def _try_until_fit(self) -> None:
        """A server that is not ready gets no requests to prove itself on, so it makes its own."""
        while not self._closed.wait(_RETRY):
            try:
                self.model.speak("Hello.", min_frames=1, max_frames=1)
            except Exception:
                logging.getLogger("framekiln").exception("A trial request failed")
            else:
                self.failure = None
                return


def _takes(model: Model, setting: str, value: object) -> bool:
    try:
        model.check_settings(audio=True, **{setting: value})
    except UnknownError as error:
        return error.name != setting
    return True

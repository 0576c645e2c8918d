"""Speech for text that is still being written."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from queue import SimpleQueue

from ...artifacts.errors import Error
from ..audio import Audio
from ..segments import moved
from .jobs import overall_reason
from .protocols import Run
from .requests import ScheduledRequest

Sentences = Callable[[Iterable[str]], Iterator[str]]
MakeRequests = Callable[[str, Mapping[str, object]], list[ScheduledRequest[Run]]]


class IncrementalText:
    """Makes a request of each sentence, one at a time. Without a voice, the later ones clone the first.

    Any thread may `feed` and `close`. The rest is the reader's.
    """

    def __init__(self, settings: Mapping[str, object], sentences: Sentences, requests: MakeRequests) -> None:
        barred = [name for name in ("n", "duration", "frames") if settings.get(name) is not None]
        if barred:
            raise Error(f"{barred[0]} needs the whole text at once. Pass it as one string.")
        self.closed = False
        self.cancelled = False  # set before it is closed, so that what is left is not taken for the last sentence
        self.exhausted = False  # whether the last sentence has its request
        self._settings = dict(settings)
        self._sentences = sentences
        self._requests = requests
        self._arriving: SimpleQueue[str] = SimpleQueue()
        self._unspoken = ""
        self._chunks = 0
        self._reasons: set[str | None] = set()
        self._pause = 0.0  # seconds of silence before the next piece
        self._samples = 0  # of all the pieces so far
        self._origin: int | None = None  # the sample at which the latest sentence began
        self._last: Audio | None = None

    def feed(self, text: str) -> None:
        self._arriving.put(text)

    def close(self) -> None:
        self.closed = True
        self._arriving.put("")  # for a reader that waits

    def wait(self) -> None:
        """Block until there is more text, or none will come."""
        if self.closed:
            return
        if self._arriving.empty() and _callers_threads() <= 1:
            raise Error("This request waits for more text, and no other thread could feed it. Call close() first.")
        self._unspoken += self._arriving.get()

    def next_request(self) -> ScheduledRequest[Run] | None:
        """The request for the next sentence, once that is known to have ended."""
        closed = self.closed  # before the queue is emptied, so that nothing can come after
        if self.cancelled:
            return None
        parts = [self._arriving.get() for _ in range(self._arriving.qsize())]
        self._unspoken = (self._unspoken + "".join(parts)).lstrip()
        sentence, *more = islice(self._sentences([self._unspoken]), 2)
        if not more and not closed:
            return None
        (request,) = self._requests(sentence, self._settings)
        request.job.first_chunk = self._chunks
        self._unspoken = self._unspoken[len(sentence) :]
        self.exhausted = not more
        return request

    def relay(self, piece: Audio) -> list[Audio]:
        """A sentence's piece as part of the whole: after any pause, and with no finish reason."""
        pieces = [_silence(piece, self._pause)] if self._pause else []
        if self._origin is None:
            self._samples += sum(pause.waveform.shape[1] for pause in pieces)
            self._origin = self._samples
        self._samples += piece.waveform.shape[1]
        self._pause = 0.0
        self._last = piece
        segments = piece.segments and moved(piece.segments, by=self._origin / piece.sample_rate)
        return [*pieces, replace(piece, finish_reason=None, segments=segments)]

    def end_sentence(self, request: ScheduledRequest[Run]) -> list[Audio]:
        """Go on from a request that has been read. After the last, gives a piece with the reason and no samples."""
        job = request.job
        if not self._chunks and not self._settings.get("voice"):
            self._settings.update(job.as_voice())
        self._reasons.add(request.finish_reason)
        self._chunks = job.first_chunk + len(job.runs)
        self._pause = job.last_pause
        self._origin = None
        if not self.exhausted or self._last is None:
            return []
        return [replace(_silence(self._last, 0), finish_reason=overall_reason(self._reasons))]


def _callers_threads() -> int:
    return threading.active_count() - sum(thread.name.startswith("framekiln-") for thread in threading.enumerate())


def _silence(like: Audio, seconds: float) -> Audio:
    return Audio(like.waveform.new_zeros((len(like.waveform), round(seconds * like.sample_rate))), like.sample_rate)

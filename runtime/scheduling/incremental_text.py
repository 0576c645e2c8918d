"""Speech for text that is still being written."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from queue import SimpleQueue

from ...artifacts.errors import Error
from ..audio import Audio
from ..segments import moved
from ..text.reading import NothingToSayError
from ..text.scripts import is_speakable
from ..text.sentences import Passage
from .driver import is_only_caller
from .jobs import overall_reason
from .protocols import Run
from .requests import ScheduledRequest

Sentences = Callable[[Iterable[str | None]], Iterator[Passage | None]]
MakeRequests = Callable[[str, Mapping[str, object]], list[ScheduledRequest[Run]]]


class FedText(ABC):
    """Makes a request of each part of a text, one at a time. Without a voice, the later ones clone the first.

    Any thread may `feed` and `close`. The rest is the reader's.
    """

    def __init__(self, settings: Mapping[str, object], requests: MakeRequests) -> None:
        barred = [name for name in ("n", "duration", "frames") if settings.get(name) is not None]
        if barred:
            raise Error(f"{barred[0]} needs the whole text at once. Pass it as one string.")
        self.closed = False
        self.cancelled = False  # set before it is closed, so that what is left is not taken for the last sentence
        self.exhausted = False  # whether the last sentence has its request
        self._settings = dict(settings)
        self._requests = requests
        self._arriving: SimpleQueue[str | None] = SimpleQueue()  # None is the end
        self._waited_for: deque[str | None] = deque()  # taken from it by `wait`
        self._arrived = _arrivals(self._waited_for, self._arriving)
        self._skipped = ""  # the latest that had nothing to say
        self._seeks_voice = not settings.get("voice")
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
        self._arriving.put(None)

    def wait(self) -> None:
        """Block until there is more text, or none will come."""
        if self.closed:
            return
        if self._arriving.empty() and is_only_caller():
            raise Error("This request waits for more text, and no other thread could feed it. Call close() first.")
        self._waited_for.append(self._arriving.get())

    @abstractmethod
    def next_request(self) -> ScheduledRequest[Run] | None:
        """The request for the next part, once the last has ended and there is text enough."""

    def update(self) -> None:  # noqa: B027
        """Pass on to the running request what has been fed, if it takes any."""

    def _request_for(self, passage: Passage) -> ScheduledRequest[Run] | None:
        """Marks or emoji alone are passed over, unless the whole text has nothing else."""
        if passage.last and not self._chunks:
            passage = Passage(passage or self._skipped, last=True)
        elif not is_speakable(passage):
            self._skipped = passage or self._skipped
            return None
        try:
            (request,) = self._requests(passage, self._settings)
        except NothingToSayError:
            if passage.last and not self._chunks:
                raise
            self._skipped = passage
            return None
        request.job.first_chunk = self._chunks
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
        """Go on from a request that has been read. Gives what `ending` does."""
        job = request.job
        if self._seeks_voice:
            self._settings.update(job.as_voice())
            self._seeks_voice = not job.settles_voice
        self._reasons.add(request.finish_reason)
        self._chunks = job.first_chunk + len(job.runs)
        self._pause = job.last_pause
        self._origin = None
        return self.ending()

    def ending(self) -> list[Audio]:
        """After the last sentence, a piece with the reason and no samples."""
        if not self.exhausted or self._last is None:
            return []
        return [replace(_silence(self._last, 0), finish_reason=overall_reason(self._reasons))]


class IncrementalText(FedText):
    """Its parts are sentences."""

    def __init__(self, settings: Mapping[str, object], sentences: Sentences, requests: MakeRequests) -> None:
        super().__init__(settings, requests)
        self._passages = sentences(self._arrived)
        self._due: Passage | None = None  # until it has its request

    def next_request(self) -> ScheduledRequest[Run] | None:
        """The request for the next sentence, once that is known to have ended."""
        while not self.cancelled:
            if self._due is None:
                self._due = next(self._passages)
            if self._due is None:
                break
            request = self._request_for(self._due)
            self.exhausted = self._due.last
            self._due = None
            if request is not None or self.exhausted:
                return request
        return None


def _arrivals(taken: deque[str | None], queue: SimpleQueue[str | None]) -> Iterator[str | None]:
    """The text so far at each look, or None if there is no more yet."""
    while True:
        parts = [taken.popleft() for _ in range(len(taken))] + [queue.get() for _ in range(queue.qsize())]
        if None in parts:
            yield "".join(filter(None, parts[: parts.index(None)]))
            return
        yield "".join(filter(None, parts)) or None


def _silence(like: Audio, seconds: float) -> Audio:
    return Audio(like.waveform.new_zeros((len(like.waveform), round(seconds * like.sample_rate))), like.sample_rate)

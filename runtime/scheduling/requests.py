"""A request as the scheduler holds it: a job, its sink and its unread pieces; and a seat for each running chunk."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic

from ...artifacts.errors import Error
from ..audio import Audio
from ..outputs import Piece
from .jobs import Job
from .protocols import R, R_co, Sink

_MOST_UNREAD = 30.0  # seconds of audio
_STALLED = 2.0  # seconds without taking a piece, which is longer than one plays for


def not_finite() -> Error:
    return Error(
        "The model's logits became NaN or infinite. Run `framekiln verify` on the bundle; "
        "if it is float16, rebuild it with --dtype bfloat16 or float32."
    )


class ScheduledRequest(Generic[R_co]):
    """One candidate. Its reader, in any thread, looks at `pieces` and `done`, and calls `take`.

    A `streamed` request is read as it is made: its pieces are hurried, and its chunks go one after another.
    """

    def __init__(self, job: Job[R_co], sink: Sink, *, streamed: bool = False) -> None:
        self.job = job
        self.sink = sink
        self.streamed = streamed
        self.pieces: deque[Piece] = deque()
        self.gave_pieces = False
        self.submitted_at = 0.0  # by `time.monotonic`, as are the next two
        self._unread_since = 0.0  # from when its reader has had pieces, and taken none
        self.dry_at: float | None = None  # when a listener who plays each piece at once will have played them all
        self.finish_reason: str | None = None
        self.failure: BaseException | None = None  # what broke the scheduler's round, if that is how it ended
        self.owner: Callable[[], object] | None = None  # a weak reference to its handle
        self.notify: Callable[[], None] | None = None  # wakes an asynchronous reader, for new pieces and at the end

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    @property
    def backpressured(self) -> bool:
        """Whether its audio may pause: its reader is far behind, or is asynchronous and has stalled."""
        if not (self.streamed and self.pieces) or self.dry_at is None:
            return False
        if self.notify is not None and time.monotonic() - self._unread_since > _STALLED:
            return True
        return sum(piece.seconds for piece in self.pieces.copy() if isinstance(piece, Audio)) > _MOST_UNREAD

    def publish(self) -> float:
        """Pass the sink's new pieces on to the reader. Returns the seconds of audio in them."""
        pieces = self.sink.new_pieces()
        if not pieces:
            return 0.0
        self.gave_pieces = True
        seconds = sum(piece.seconds for piece in pieces if isinstance(piece, Audio))
        if seconds:
            self.dry_at = max(self.dry_at or 0.0, time.monotonic()) + seconds
        if not self.pieces:
            self._unread_since = time.monotonic()
        self.pieces.extend(pieces)
        self.wake_reader()
        return seconds

    def take(self) -> Piece:
        self._unread_since = time.monotonic()
        return self.pieces.popleft()

    def wake_reader(self) -> None:
        if self.notify is not None:
            self.notify()

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            message = f"The model failed while this request was under way: {self.failure!r}. Try it again."
            raise Error(message) from self.failure
        if self.finish_reason == "error":
            raise not_finite()


class SeatState(Enum):
    PREFILLING = auto()
    READY = auto()  # for the next batch
    LAUNCHED = auto()  # in the batch that is under way


@dataclass(eq=False)
class Seat(Generic[R]):
    """A chunk of a request in its slots, which it holds until the seat leaves the scheduler's list."""

    request: ScheduledRequest[R]
    chunk: int
    run: R
    state: SeatState

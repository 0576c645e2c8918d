"""Scheduling by deadline: whose turn it is, how long a piece and a round should be, and when there are too many.

A stream's *lead* is the audio that its listener has in hand, if it plays each piece at once.
"""

import math
import time
from collections import deque
from collections.abc import Iterable
from typing import Generic

from ...artifacts.manifest import Codec
from .protocols import Loop, R, Run
from .requests import ScheduledRequest

POLL = 8  # the most steps between looks at the device's output
_ROUND = 0.025  # seconds that the steps of a round should take if streams share it, which a new request waits for
_ROUND_SAMPLES = 1_500_000  # that such a round should make at most: the host's work on them holds up new requests too
_FIRST_ROUNDS = 2.2  # of the longest lately, that a first piece must last for among other streams
_DRY = 0.25  # seconds of lead below which a stream goes before a new request
_HUNGRY = 1.5  # and below which it goes before the rest
_STARVING = 0.75  # a stream gets this low only at its start, or if there is too much to do
_SPARE_ROUNDS = 4  # of lead that a piece is not kept back into, among other streams,
_SPARE = 0.1  # and these seconds more
_SPENT = 0.25  # the share of the rest that making the next piece may take
_LONGEST_PIECE = 16  # steps
_MEMORY = 1.0  # seconds over which the load is judged
_HEADROOM = 1.15  # how much faster than they play the starving must be fed, for there to be room for another
_MOST_UNDELIVERED = 10  # streams with a new piece that the event loop has yet to take
_LATE = 0.01  # seconds that the oldest of those may have waited
_DELIVERY = 0.25  # and after which it waits for its client, and not for the event loop

Request = ScheduledRequest[Run]


class Pacing(Generic[R]):
    """Any thread may read `overloaded`. The rest is called under the model's lock."""

    def __init__(self, loop: Loop[R], codec: Codec | None) -> None:
        self.now = time.monotonic()  # as the round began
        self._loop = loop
        self._frame_seconds = codec.hop / codec.sample_rate if codec else math.inf
        self._round_frames = _ROUND_SAMPLES // (codec.hop * codec.channels if codec else 1)
        self._round_seconds = 0.0
        self._longest_round = 0.0  # which fades
        self._strained = 0.0  # this and the next two fade: the seconds in which some listener was starving,
        self._played = 0.0  # the audio that the starving played,
        self._fed = 0.0  # and the audio that they were given
        self._starving = 0
        self._undelivered: deque[tuple[float, Request]] = deque()  # each with when it got a piece

    @property
    def overloaded(self) -> bool:
        """Whether the listeners who need audio most have for a while been getting it no faster than they play it."""
        return bool(self._starving) and self._strained > _MEMORY / 2 and self._fed < _HEADROOM * self._played

    def shared_steps(self, seats: int) -> int:
        """The steps of a round that several streams share."""
        return max(1, min(int(_ROUND / self._loop.step_seconds), self._round_frames // seats, POLL))

    def begin_round(self) -> None:
        self.now = time.monotonic()

    def end_round(self, requests: Iterable[Request]) -> None:
        """Take note of a round that had work, and of the requests that are still open."""
        seconds = time.monotonic() - self.now
        self._round_seconds += (seconds - self._round_seconds) / 4
        soon = self.now + _STARVING
        low = (request for request in requests if request.streamed and (request.dry_at or soon) < soon)
        self._starving = sum(not (request.job.waiting or request.backpressured) for request in low)
        kept = math.exp(-seconds / _MEMORY)
        self._strained = self._strained * kept + (_MEMORY * (1 - kept) if self._starving else 0.0)
        self._played = self._played * kept + self._starving * _MEMORY * (1 - kept)
        self._fed *= kept
        self._longest_round = max(self._longest_round * kept, seconds)

    def rest(self) -> None:
        """There is no work, so nobody is starving for want of it."""
        self._starving = 0
        self._strained = 0.0
        self._played = 0.0
        self._fed = 0.0
        self._longest_round = 0.0
        self._undelivered.clear()

    def publish(self, request: Request) -> None:
        """Pass a request's new pieces on to its reader."""
        starving = request.streamed and (request.dry_at or 0.0) < self.now + _STARVING
        seconds = request.publish()
        if starving:
            self._fed += seconds
        if seconds and request.notify is not None:
            self._forget_delivered()
            self._undelivered.append((time.monotonic(), request))

    def deadline(self, request: Request, run: Run) -> float:
        """When a request's run should next step. A stream with time to spare has no deadline, and so comes last."""
        if request.streamed and request.dry_at is not None:
            hungry = request.dry_at < self.now + _HUNGRY and not request.backpressured
            return request.dry_at if hungry else math.inf
        return self.now + (_DRY if request.streamed and run.length < POLL else _HUNGRY)

    def piece_steps(self, request: Request, *, alone: bool) -> int:
        """How long its next piece should be: as long as its lead allows, since each piece has a cost."""
        if not request.streamed:
            return _LONGEST_PIECE
        if request.dry_at is None:
            return 1 if alone else max(1, math.ceil(_FIRST_ROUNDS * self._longest_round / self._frame_seconds))
        spare = 0.0 if alone else _SPARE + _SPARE_ROUNDS * self._round_seconds
        affordable = _SPENT * (request.dry_at - time.monotonic() - spare) / self._loop.step_seconds
        return min(max(1, int(affordable)), _LONGEST_PIECE)

    def readers_are_behind(self) -> bool:
        """Whether an event loop is so far behind with the pieces that a new request would wait long for its turn."""
        self._forget_delivered()
        if len(self._undelivered) <= _MOST_UNDELIVERED or self._undelivered[0][0] > self.now - _LATE:
            return False
        return len({request for _, request in self._undelivered if request.pieces}) > _MOST_UNDELIVERED

    def _forget_delivered(self) -> None:
        oldest = self.now - _DELIVERY
        while self._undelivered and (self._undelivered[0][0] < oldest or not self._undelivered[0][1].pieces):
            self._undelivered.popleft()

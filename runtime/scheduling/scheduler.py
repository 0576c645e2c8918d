"""Continuous batching, for any loop and any output. A single request is its simplest case.

An interrupt can fall between any two calls. So a slot is free unless a seat has it, with no list of free ones to keep
right, and a request leaves each queue only once it has been dealt with.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import Generic

from ..codecs.protocol import AudioCodec
from .metrics import Metrics
from .protocols import Loop, R
from .requests import ScheduledRequest

POLL = 8  # the most steps between looks at the device's output
_MOST_PREFILLING = 4  # seats that await their prefill while anything streams, since seating takes time too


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
    prefill: Iterator[None]  # takes one chunk of the prompt at a time


class Scheduler(Generic[R]):
    """Any thread may `submit` and `cancel`. The rest is called under the model's lock.

    `on_idle` is called whenever the last request has ended.
    """

    def __init__(
        self,
        loop: Loop[R],
        slots: int,
        metrics: Metrics,
        codec: AudioCodec | None = None,
        on_idle: Callable[[], None] | None = None,
    ) -> None:
        self.metrics = metrics
        self.reserved: dict[object, int] = {}  # slots lent by `reserve`; a holder deletes its own entry, in any thread
        self._loop = loop
        self._slots = slots
        self._codec = codec
        self._on_idle = on_idle
        self._arriving: deque[ScheduledRequest[R]] = deque()
        self._cancelled: deque[ScheduledRequest[R]] = deque()
        self._dropped: deque[object] = deque()  # gets an entry when a request's owner is collected
        self._open: dict[ScheduledRequest[R], None] = {}  # in order of arrival
        self._seats: list[Seat[R]] = []  # those that stepped longest ago come first
        self._failure: BaseException | None = None  # of a round whose requests have not all been told

    @property
    def idle(self) -> bool:
        return not (self._arriving or self._open)

    @property
    def has_cancellations(self) -> bool:
        return bool(self._cancelled)

    @property
    def has_async_readers(self) -> bool:
        return any(request.notify for request in (*self._arriving, *self._open))

    @property
    def overloaded(self) -> bool:
        """Whether most of several streams have run dry. Any thread may ask."""
        now = time.monotonic()
        dry = [seat.request.dry_at < now for seat in self._seats if seat.request.streamed and seat.request.dry_at]
        return len(dry) > 1 and 2 * sum(dry) > len(dry)

    @property
    def free_slots(self) -> list[int]:
        return list(self._free_slots())

    def submit(self, request: ScheduledRequest[R], owner: object = None) -> None:
        """Queue a request. If its `owner` is collected first, the next round cancels it."""
        if owner is not None:
            request.owner = weakref.ref(owner, self._dropped.append)
        request.submitted_at = time.monotonic()
        self._arriving.append(request)

    def cancel(self, request: ScheduledRequest[R]) -> None:
        """Its slots are free from the next round or `reap`."""
        if not request.done:
            self._cancelled.append(request)

    def reserve(self, holder: object) -> int | None:
        """Lend a slot for work outside the loop. If none is free, run a round towards that, and maybe return None."""
        if not self._free_count():
            self.round(urgent=True)
        slot = next(self._free_slots(), None)
        if slot is not None:
            self.reserved[holder] = slot
        return slot

    def round(self, *, urgent: bool = False) -> bool:
        """Drop what was cancelled, fill free slots, prefill, and advance one batch. Returns whether there was work.

        A stream that is far ahead of its reader pauses. If its slot is wanted or the round is `urgent`, it first ends
        the chunk that it is in.
        """
        try:
            self.reap()
            starved = self._seat_waiting()
            prefilled = self._prefill()
            ready = [seat for seat in self._seats if seat.state is SeatState.READY]
            if not (urgent or starved):
                ready = [seat for seat in ready if not seat.request.backpressured]
            if ready:
                self._advance(self._batch(ready))
            return bool(ready) or prefilled or starved
        except BaseException as failure:  # an interrupt too: the slots' state is now anyone's guess
            self._failure = failure
            self._recover()
            raise

    def reap(self) -> None:
        """Take in what other threads have submitted, cancelled and dropped."""
        if self._failure is not None:
            self._recover()
        cancelled = len(self._cancelled)  # these have all arrived
        while self._arriving:
            self._open[self._arriving[0]] = None
            self._arriving.popleft()
        for _ in range(cancelled):
            self._end(self._cancelled[0], "cancelled")
            self._cancelled.popleft()
        while self._dropped:
            dropped = len(self._dropped)
            for request in list(self._open):
                if request.owner is not None and request.owner() is None:
                    self._end(request, "cancelled")
            for _ in range(dropped):
                self._dropped.popleft()

    def _recover(self) -> None:
        """End every request that a broken round may have touched. If this is interrupted, the next `reap` does it."""
        seated = {seat.request for seat in self._seats}
        for request in list(self._open):
            if request in seated or request.done or request.failure or request.job.finish_reason:
                if not request.done:
                    request.failure = self._failure
                self._end(request, "error")
        self._failure = None

    def _free_count(self) -> int:
        return self._slots - len(self.reserved) - sum(len(seat.run.slots) for seat in self._seats)

    def _free_slots(self) -> Iterator[int]:
        taken = {slot for seat in self._seats for slot in seat.run.slots}
        taken.update(self.reserved.values())
        return (slot for slot in range(self._slots) if slot not in taken)

    def _prefilling(self) -> list[Seat[R]]:
        return [seat for seat in self._seats if seat.state is SeatState.PREFILLING]

    def _prefilled_runs(self) -> Iterator[R]:
        return (seat.run for seat in self._seats if seat.state is not SeatState.PREFILLING)

    def _any_stream_running(self) -> bool:
        return any(seat.request.streamed and seat.state is SeatState.READY for seat in self._seats)

    def _next_in_line(self) -> ScheduledRequest[R] | None:
        """First come, first served, but a long text takes further slots only when no other request wants one."""
        seated = {seat.request for seat in self._seats}
        further = None
        for request in self._open:
            if not request.job.may_start or request.backpressured:
                continue
            if request not in seated:
                return request
            if further is None and not request.streamed:
                further = request
        return further

    def _seat_waiting(self) -> bool:
        """Fill the free slots. Returns whether a request is left waiting for one."""
        while (request := self._next_in_line()) is not None:
            if request.job.width > self._free_count():
                return True
            prefilling = self._prefilling()
            crowded = len(prefilling) >= _MOST_PREFILLING and self._any_stream_running()
            if crowded and not self._loop.must_copy_now(request.job.prompts[0][0], prefilling[-1].run):
                break
            self._seat(request)
        return False

    def _seat(self, request: ScheduledRequest[R]) -> None:
        job = request.job
        try:
            run = job.next_run(list(islice(self._free_slots(), job.width)))
        except Exception as failure:  # it fails alone, or it would stay first in line and fail every round
            request.failure = failure
            self._end(request, "error")
            return
        prefill = self._loop.prefill(run, self._prefilled_runs)
        state = SeatState.READY if prefill is None else SeatState.PREFILLING
        self._seats.append(Seat(request, len(job.runs), run, state, prefill or iter(())))
        if not job.runs:
            self.metrics.admitted += 1
            self.metrics.queue_seconds += time.monotonic() - request.submitted_at
        job.runs.append(run)
        self.metrics.refills += len(run.slots)

    def _prefill(self) -> bool:
        """Chunked prefill: while anything streams, one chunk a round. Returns whether there was any to do."""
        prefilling = self._prefilling()
        if not prefilling:
            return False
        streaming = self._any_stream_running()
        copies_only = False  # a copy is quick, so it may still hold a stream up
        for seat in prefilling:
            if copies_only and not self._loop.is_cached(seat.run, self._prefilled_runs()):
                break
            for _ in seat.prefill:
                if streaming:
                    return True
            seat.state = SeatState.READY
            seat.prefill = iter(())
            if streaming or seat.request.streamed:
                copies_only = True
        return True

    def _batch(self, ready: list[Seat[R]]) -> list[Seat[R]]:
        """As many as can step together. With more slots than that, they go round-robin."""
        if self._loop.incremental:  # a stream that has just begun has the least audio in hand, so it goes first
            ready.sort(key=lambda seat: min(seat.run.length, POLL) if seat.request.streamed else POLL)
        seats = {seat.run: seat for seat in ready}
        return [seats[run] for run in self._loop.batch(list(seats))]

    def _advance(self, batch: list[Seat[R]]) -> None:
        started = time.perf_counter()
        self._step(batch)
        self.metrics.add_time("steps", started)
        decoded = self._decode(batch)
        started = time.perf_counter()
        requests = dict.fromkeys(seat.request for seat in batch)
        for request in requests:
            request.publish()
        if decoded:
            self.metrics.add_time("finishing", started)
        self._requeue(batch)
        for request in requests:
            reason = request.job.finish_reason
            if reason:
                self._end(request, reason)

    def _step(self, batch: list[Seat[R]]) -> None:
        """Take as many steps as can go before a stream's next piece is due, or a prompt's next chunk."""
        steps = 1 if self._prefilling() else POLL
        for seat in batch:
            seat.state = SeatState.LAUNCHED
            if seat.request.streamed:
                steps = min(steps, seat.request.sink.steps_due(seat.chunk) or POLL)
        collect = self._loop.launch([seat.run for seat in batch], steps)
        collect()

    def _decode(self, batch: list[Seat[R]]) -> bool:
        """Send the batch's new frames through the codec together, while they have their slots. Returns if any went."""
        if self._codec is None:
            return False
        started = time.perf_counter()
        wanted = [seat.request.sink.spans(seat.chunk) for seat in batch]
        spans = [span for own in wanted for span in own]
        if not spans:
            return False
        waveforms = iter(self._codec.decode_many(spans))
        for seat, own in zip(batch, wanted, strict=True):
            if own:
                seat.request.sink.receive(seat.chunk, list(islice(waveforms, len(own))))
        self.metrics.add_time("codec", started)
        return True

    def _requeue(self, batch: list[Seat[R]]) -> None:
        """Move a batch that has stepped to the back, but for the runs that have ended, whose slots are then free."""
        others = [seat for seat in self._seats if seat.state is not SeatState.LAUNCHED]
        self._seats = others + [seat for seat in batch if not seat.run.finish_reason]
        for seat in batch:
            seat.state = SeatState.READY

    def _end(self, request: ScheduledRequest[R], reason: str) -> None:
        """Safe to repeat: a request keeps the first reason that it was given."""
        self._seats = [seat for seat in self._seats if seat.request is not request]
        request.owner = None
        if not request.done:
            self.metrics.finished[reason] += 1
            request.finish_reason = reason
        request.wake_reader()
        self._open.pop(request, None)
        if self._on_idle is not None and self.idle:
            self._on_idle()

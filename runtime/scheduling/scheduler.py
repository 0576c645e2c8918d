"""Continuous batching, for any loop and any output. A single request is its simplest case.

An interrupt can fall between any two calls. So a slot is free unless a seat has it, with no list of free ones to keep
right, and a request leaves each queue only once it has been dealt with.
"""

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse
from typing import Generic

from ..codecs.protocol import AudioCodec
from .delivery import Delivery
from .metrics import Metrics
from .pacing import POLL, Pacing
from .protocols import Loop, R
from .requests import ScheduledRequest, Seat, SeatState

_PAUSE = 0.001  # seconds that a round leaves to readers who are behind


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
        self._on_idle = on_idle
        self._arriving: deque[ScheduledRequest[R]] = deque()
        self._cancelled: deque[ScheduledRequest[R]] = deque()
        self._dropped: deque[object] = deque()  # gets an entry when a request's owner is collected
        self._open: dict[ScheduledRequest[R], None] = {}  # in order of arrival
        self._unseated: dict[ScheduledRequest[R], None] = {}  # those of them that may have a chunk left to start
        self._seats: list[Seat[R]] = []  # in the order of their turns, unless a deadline says otherwise
        self._pacing = Pacing(loop, codec.spec if codec else None)
        self._delivery = Delivery(codec, self._pacing, metrics)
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
        """Any thread may ask."""
        return self._pacing.overloaded

    @property
    def waits_for_text(self) -> bool:
        """Whether nothing can go on until a run is fed: all of them wait, and leave too few slots for another."""
        if self._delivery.pending or not (self._seats and all(seat.request.job.waiting for seat in self._seats)):
            return False
        request = self._next_in_line()
        return self._free_count() < (request.job.width if request else 1)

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

        A stream pauses if its reader is far behind or has stalled. If its slot is wanted or the round is `urgent`, it
        first ends the chunk that it is in.
        """
        try:
            self._pacing.begin_round()
            self.reap()
            starved = self._seat_waiting()
            prefilled = self._prefill()
            ready = [seat for seat in self._seats if seat.state is SeatState.READY and not seat.request.job.waiting]
            if not (urgent or starved):
                ready = [seat for seat in ready if not seat.request.backpressured]
            worked = bool(ready) or prefilled or starved or self._delivery.pending is not None
            batch = self._batch(ready)
            if batch:
                self._advance(batch)
            elif self._delivery.pending is not None:
                self._deliver()
            elif ready or ((starved or urgent) and self.waits_for_text):
                time.sleep(_PAUSE)
            if not worked:
                self._pacing.rest()
            elif not self.idle:
                self._pacing.end_round(self._open)
            return worked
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
            self._unseated[self._arriving[0]] = None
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
        pending = self._delivery.pending
        seated = {seat.request for seat in (*self._seats, *(pending.seats if pending else ()))}
        for request in list(self._open):
            if request in seated or request.done or request.failure or request.job.finish_reason:
                if not request.done:
                    request.failure = self._failure
                self._end(request, "error")
        self._delivery.pending = None
        self._failure = None

    def _free_count(self) -> int:
        return self._slots - len(self.reserved) - sum(len(seat.run.slots) for seat in self._seats)

    def _free_slots(self) -> Iterator[int]:
        taken = {slot for seat in self._seats for slot in seat.run.slots}
        taken.update(self.reserved.values())
        return filterfalse(taken.__contains__, range(self._slots))

    def _prefilling(self) -> list[Seat[R]]:
        return [seat for seat in self._seats if seat.state is SeatState.PREFILLING]

    def _prefilled_runs(self) -> Iterator[R]:
        return (seat.run for seat in self._seats if seat.state is not SeatState.PREFILLING)

    def _any_stream_running(self) -> bool:
        return any(seat.request.streamed and seat.state is SeatState.READY for seat in self._seats)

    def _next_in_line(self) -> ScheduledRequest[R] | None:
        """First come, first served, but a long text takes further slots only when no other request wants one."""
        started = any(request.job.runs for request in self._unseated)
        seated = {seat.request for seat in self._seats} if started else ()
        further = None
        for request in self._unseated:
            if not request.job.may_start or request.backpressured:
                continue
            if request not in seated:
                return request
            if further is None and not request.streamed:
                further = request
        return further

    def _seat_waiting(self) -> bool:
        """Fill the free slots. Returns whether a request is left waiting for one."""
        if not self._unseated:
            return False
        free = self.free_slots
        prefilling = self._prefilling()
        while (request := self._next_in_line()) is not None:
            if request.job.width > len(free):
                return True
            crowded = len(prefilling) >= self._loop.most_prefilling > 0 and self._any_stream_running()
            if crowded and not self._loop.must_copy_now(request.job.prompts[0][0], prefilling[-1].run):
                break
            slots = free[: request.job.width]
            self._seat(request, slots)
            if request.done:
                free = self.free_slots
                prefilling = self._prefilling()
            else:
                del free[: len(slots)]
                prefilling.append(self._seats[-1])
        return False

    def _seat(self, request: ScheduledRequest[R], slots: list[int]) -> None:
        job = request.job
        try:
            run = job.next_run(slots)
        except Exception as failure:  # it fails alone, or it would stay first in line and fail every round
            request.failure = failure
            self._end(request, "error")
            return
        state = SeatState.PREFILLING if self._loop.most_prefilling else SeatState.READY
        self._seats.append(Seat(request, len(job.runs), run, state))
        if not job.runs:
            self.metrics.admitted += 1
            self.metrics.queue_seconds += time.monotonic() - request.submitted_at
        job.runs.append(run)
        if len(job.runs) == len(job.prompts):
            del self._unseated[request]
        self.metrics.refills += len(run.slots)

    def _prefill(self) -> bool:
        """Chunked prefill: while anything streams, few calls a round. Returns whether there was any to do."""
        prefilling = self._prefilling()
        if not prefilling:
            return False
        calls = self._loop.prefill_calls
        while prefilling:
            count = self._loop.prefill([seat.run for seat in prefilling], self._prefilled_runs())
            for seat in prefilling[:count]:
                seat.state = SeatState.READY
            del prefilling[:count]
            calls -= 1
            if calls <= 0 and self._any_stream_running():
                break
        return True

    def _batch(self, ready: list[Seat[R]]) -> list[Seat[R]]:
        """As many as can step together, the earliest deadlines first. Streams with none wait for slow readers."""
        turns = ready
        if self._loop.incremental:
            deadlines = {seat: self._pacing.deadline(seat.request, seat.run) for seat in ready}
            turns = sorted(ready, key=deadlines.__getitem__)
            if self._pacing.readers_are_behind():
                turns = [seat for seat in turns if deadlines[seat] < math.inf]
        chosen = set(self._loop.batch([seat.run for seat in turns])) if turns else set()
        return [seat for seat in ready if seat.run in chosen]  # in a steady order, so that the same rows are seated

    def _advance(self, batch: list[Seat[R]]) -> None:
        """The last batch's audio is delivered while this one steps, and this one's is made while the next does."""
        delivery = self._delivery
        steps = self._steps(batch)
        all_new = all(seat.request.streamed and seat.request.dry_at is None for seat in batch)
        for seat in batch:
            seat.state = SeatState.LAUNCHED
        collect = self.metrics.timed("steps", partial(self._loop.launch, [seat.run for seat in batch], steps))
        self._deliver()
        alone = len(self._seats) == 1
        # A first frame goes straight behind its step, and is delivered before any further steps can slow it down.
        early = delivery.decode(batch, alone=alone) if all_new and delivery.background else None
        self.metrics.timed("steps", collect)
        if early is not None:
            delivery.receive(early)
        delivery.pending = delivery.decode(batch, alone=alone)
        self._requeue(batch)
        if all_new or not delivery.busy:
            self._deliver()
        else:
            self._end_complete(delivery.publish_ended())

    def _steps(self, batch: list[Seat[R]]) -> int:
        """Those of a shared round, or as many as can go before a run's limit, a piece or a prompt's next chunk."""
        streams = [seat for seat in batch if seat.request.streamed]
        if streams and len(batch) > 1 and self._delivery.mixes:
            return self._pacing.shared_steps(len(batch))
        if self._prefilling():
            return 1
        self._delivery.aim(streams, alone=len(self._seats) == 1)
        due = (seat.request.sink.steps_due(seat.chunk) or POLL for seat in streams)
        return min(POLL, *due, *(seat.run.remaining for seat in batch))

    def _deliver(self) -> None:
        """Pass the last batch's pieces on, and end the requests that are complete."""
        self._end_complete(self._delivery.publish())
        self._delivery.pending = None

    def _end_complete(self, requests: list[ScheduledRequest[R]]) -> None:
        for request in requests:
            reason = request.job.finish_reason
            if reason:
                self._end(request, reason)

    def _requeue(self, batch: list[Seat[R]]) -> None:
        """Free the slots of the runs that have ended, and move the others to the back, but for audio streams.

        Those keep their places, so the oldest end first. Taking turns, all would end and ask again at once.
        """
        moved = [seat for seat in batch if seat.request.dry_at is None or not seat.request.streamed]
        leaving = {*moved, *(seat for seat in batch if seat.run.finish_reason)}
        back = [seat for seat in moved if not (seat.run.finish_reason or seat.request.done)]
        self._seats = [seat for seat in self._seats if seat not in leaving] + back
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
        self._unseated.pop(request, None)
        self._open.pop(request, None)
        if self.idle:
            self._delivery.pending = None
            self._pacing.rest()
            if self._on_idle is not None:
                self._on_idle()

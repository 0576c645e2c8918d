"""The one scheduler, for frames and tokens alike. A single request is its simplest case."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from ..stepwise import repetition
from ..stepwise.engine import Engine, Run
from .tickets import Ticket

POLL = 8  # the most steps between looks at the device's output
_MOST_PENDING = 4  # seats that await their prefill while anyone is listening, since seating takes time too


@dataclass
class Metrics:
    """Totals since the model was loaded. A row-step is one row of a batch for one step."""

    useful_steps: int = 0  # row-steps that a request kept
    scheduled_steps: int = 0  # row-steps that ran, spare rows and steps beyond a stop included
    refills: int = 0  # slots given to a request
    prefilled_rows: int = 0
    reused_rows: int = 0  # prompt rows copied from another request's slot
    finished: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class _Seat:
    """A run in its slots."""

    ticket: Ticket
    chunk: int
    run: Run
    prefill: Iterator[None] | None = None  # takes one chunk of the prompt at a time, until the run may step

    @cached_property
    def holdings(self) -> dict[bytes, int]:
        """The slot of each of its prompts."""
        return {
            rows.numpy().tobytes(): slot for slot, rows in zip(self.run.slots, self.run.request.branches, strict=True)
        }


class Scheduler:
    """Any thread may `submit` and `cancel`. `round` is called by one at a time, within `executor.active()`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.metrics = Metrics()
        self._loops = repetition.FRAMES if engine.decoder.frames else repetition.TOKENS
        self._arriving: deque[Ticket] = deque()
        self._cancelled: deque[Ticket] = deque()
        self._waiting: list[Ticket] = []  # have chunks that are yet to start, in order of arrival
        self._seats: list[_Seat] = []  # those that stepped longest ago come first

    @property
    def idle(self) -> bool:
        return not (self._arriving or self._waiting or self._seats)

    @property
    def _listening(self) -> bool:
        return any(seat.ticket.streamed and not seat.prefill for seat in self._seats)

    def submit(self, ticket: Ticket) -> None:
        self._arriving.append(ticket)

    def cancel(self, ticket: Ticket) -> None:
        """Its slots are free from the next round."""
        if not ticket.done:
            self._cancelled.append(ticket)

    def round(self, *, urgent: bool = False) -> bool:
        """Drop what was cancelled, fill free slots, prefill, and advance one batch. Returns whether anything ran.

        A stream that is far ahead of its listener rests. If its slot is wanted or the round is `urgent`, it first ends
        the chunk that it is in.
        """
        seated: set[Ticket] = set()
        try:
            self.tidy()
            starved = self._seat_waiting()
            seated = {seat.ticket for seat in self._seats}
            prefilled = self._prefill()
            ready = [seat for seat in self._seats if not seat.prefill and (urgent or starved or not seat.ticket.ahead)]
            if ready:
                self._advance(self._batch(ready))
            return bool(ready) or prefilled
        except BaseException as failure:  # an interrupt too: the slots' state is now anyone's guess
            for ticket in seated | {seat.ticket for seat in self._seats}:
                if ticket.done:
                    continue
                ticket.failure = failure
                self._end(ticket, "error")
            raise

    def tidy(self) -> None:
        """Take in what other threads have submitted and cancelled."""
        cancelled = [self._cancelled.popleft() for _ in range(len(self._cancelled))]  # these have all arrived
        while self._arriving:
            self._waiting.append(self._arriving.popleft())
        for ticket in cancelled:
            if not ticket.done:
                self._end(ticket, "cancelled")

    def _next_in_line(self) -> Ticket | None:
        """First come, first served, but a long text takes further slots only when no other request wants one."""
        seated = {seat.ticket for seat in self._seats}
        further = None
        for ticket in (ticket for ticket in self._waiting if ticket.job.may_start and not ticket.ahead):
            if ticket not in seated:
                return ticket
            further = further or (None if ticket.streamed else ticket)
        return further

    def _seat_waiting(self) -> bool:
        """Returns whether a request is left waiting for a slot."""
        while ticket := self._next_in_line():
            if ticket.job.width > len(self._engine.free):
                return True
            job = ticket.job
            pending = [seat for seat in self._seats if seat.prefill]
            if len(pending) >= _MOST_PENDING and self._listening and not self._cannot_wait(ticket, pending[-1]):
                break
            run = job.next_run(self._engine.acquire(job.width))
            self._seats.append(_Seat(ticket, len(job.runs), run, self._prefilling(run)))
            job.runs.append(run)
            ticket.started()
            self.metrics.refills += len(run.slots)
            if len(job.runs) == len(job.prompts):
                self._waiting.remove(ticket)
        return False

    def _cannot_wait(self, ticket: Ticket, ahead: _Seat) -> bool:
        """Whether it has the prompt of the seat `ahead`, whose first step will overwrite what it could copy."""
        return bool(self._engine.decoder.recurrent) and ticket.job.prompts[0][0].numpy().tobytes() in ahead.holdings

    def _prefill(self) -> bool:
        """While anyone is listening, one chunk a round. Returns whether there was any to do."""
        pending = [seat for seat in self._seats if seat.prefill]
        listening = self._listening
        spent = False
        for seat in pending:
            if spent and any(self._holder(rows) is None for rows in seat.run.request.branches):  # a copy is quick
                break
            for _ in seat.prefill or ():
                if listening:
                    return True
            seat.prefill = None
            spent |= listening or seat.ticket.streamed
        return bool(pending)

    def _prefilling(self, run: Run) -> Iterator[None]:
        """Yields between chunks."""
        chunks = 0
        for slot, rows in zip(run.slots, run.request.branches, strict=True):
            source = self._holder(rows)
            if source is not None:
                self._engine.copy_prefill(source, slot, len(rows) - 1)
                self.metrics.reused_rows += len(rows) - 1
                continue
            for start in self._engine.prefill_starts(rows):
                if chunks:
                    yield
                chunks += 1
                self.metrics.prefilled_rows += self._engine.prefill(slot, rows, start)
        self._engine.start(run)

    def _holder(self, rows: Tensor) -> int | None:
        """The slot of a running request that has this very prompt."""
        prompt = rows.numpy().tobytes()
        holders = (seat for seat in self._seats if not seat.prefill and prompt in seat.holdings)
        return next((seat.holdings[prompt] for seat in holders if self._engine.holds_prefill(seat.run)), None)

    def _batch(self, ready: list[_Seat]) -> list[_Seat]:
        """As many as fit one bucket and one sampling variant. With more slots than that, they take turns."""
        # A stream that has just begun has the least audio in hand, so it does not wait its turn.
        ready.sort(key=lambda seat: min(len(seat.run.drawn), POLL) if seat.ticket.streamed else POLL)
        batch = []
        room = self._engine.capacity
        variants = ready[0].run.request.variants
        for seat in ready:
            if len(seat.run.slots) <= room and variants & seat.run.request.variants:
                batch.append(seat)
                room = room - len(seat.run.slots)
                variants = variants & seat.run.request.variants
        return batch

    def _advance(self, batch: list[_Seat]) -> None:
        runs = [seat.run for seat in batch]
        before = [len(seat.run.drawn) for seat in batch]
        hurried = any(seat.prefill for seat in self._seats)
        steps = 1 if hurried else min(POLL, *(seat.ticket.due(seat.chunk) or POLL for seat in batch))
        launched = self._engine.launched
        self._engine.advance(runs, steps)
        self.metrics.scheduled_steps += self._engine.launched - launched
        for seat, run, had in zip(batch, runs, before, strict=True):
            end = self._loops.end(run.drawn, max(had, seat.ticket.job.settings.min_steps))
            if end:
                del run.drawn[end:]
                run.finish_reason = "repetition"
            self.metrics.useful_steps += (len(run.drawn) - had) * len(run.slots)
        Ticket.decode_many((seat.ticket, seat.chunk) for seat in batch)
        self._settle(batch)

    def _settle(self, batch: list[_Seat]) -> None:
        """After a batch has stepped: free the slots of runs that have ended, and hand over what is new."""
        for seat in batch:
            self._seats.remove(seat)
            if seat.run.finish_reason:
                self._engine.release(seat.run.slots)
            else:
                self._seats.append(seat)
        for ticket in dict.fromkeys(seat.ticket for seat in batch):
            ticket.hand_over()
            reason = ticket.job.finish_reason
            if reason:
                self._end(ticket, reason)

    def _end(self, ticket: Ticket, reason: str) -> None:
        for seat in [seat for seat in self._seats if seat.ticket is ticket]:
            self._seats.remove(seat)
            self._engine.release(seat.run.slots)
        if len(ticket.job.runs) < len(ticket.job.prompts):
            self._waiting.remove(ticket)
        self.metrics.finished[reason] += 1
        ticket.end(reason)

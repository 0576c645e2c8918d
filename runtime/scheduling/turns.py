"""Threads taking turns on one model. Whoever waits for a ticket runs the scheduler's rounds, for everyone."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from ...artifacts.errors import Error
from ..audio import Audio
from ..execution.executor import Executor
from ..stepwise.engine import not_finite
from .scheduler import Scheduler
from .tickets import Ticket


class Turns:
    def __init__(self, executor: Executor, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._executor = executor
        self._lock = threading.Lock()
        self._door = threading.Lock()  # held by whoever is next, or the lock would go straight back to its last holder

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Tensors made within are inference tensors, which a caller could not change in place: hand out clones."""
        with self._door:
            self._lock.acquire()
        try:
            with self._executor.active():
                yield
        finally:
            self._lock.release()

    def each(self, work: Iterator[Tensor]) -> Iterator[Tensor]:
        """Take a turn for each item, so that streams go on in between."""
        while True:
            with self():
                item = next(work, None)
            if item is None:
                return
            yield item

    def round(self) -> bool:
        with self():
            return self.scheduler.round()

    def wait(self, ready: Callable[[], object]) -> None:
        while not ready():
            with self():
                if not ready():  # another thread's round may have done it
                    self.scheduler.round()

    @contextmanager
    def under_way(self, tickets: list[Ticket]) -> Iterator[None]:
        """Submit tickets, and on the way out cancel those of the list that have not ended."""
        try:
            for ticket in tickets:
                self.scheduler.submit(ticket)
            yield
        finally:
            for ticket in tickets:
                self.scheduler.cancel(ticket)
            if self._lock.acquire(blocking=False):  # otherwise the next round sees to it
                try:
                    self.scheduler.tidy()
                finally:
                    self._lock.release()

    def finish(self, tickets: list[Ticket]) -> None:
        with self.under_way(tickets):
            for ticket in tickets:
                self.wait(lambda ticket=ticket: ticket.done)  # type: ignore[misc]

    def pieces(self, tickets: list[Ticket]) -> Generator[Audio, None, None]:
        """The audio of some tickets, as it is made."""
        with self.under_way(tickets):
            left = list(tickets)
            while left:
                self.wait(lambda: any(ticket.pieces or ticket.done for ticket in left))
                for ticket in left.copy():
                    if ticket.pieces:
                        piece = ticket.pieces.popleft()
                        yield replace(piece, waveform=piece.waveform.clone())
                    elif ticket.done and not ticket.pieces:
                        raise_if_failed([ticket])
                        left.remove(ticket)


def raise_if_failed(tickets: Iterable[Ticket]) -> None:
    for ticket in tickets:
        if ticket.failure is not None:
            raise Error(f"The model failed while this request was under way: {ticket.failure!r}. Try it again.")
        if ticket.finish_reason == "error":
            raise not_finite()

"""The lock that threads take to use a model."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class FairLock:
    """A lock that goes to each waiting thread in turn, and that no interrupt can leave held.

    It runs functions, since an interrupt can fall inside the `__enter__` or `__exit__` of a context manager that is
    written in Python. Here the release is the first call of a `finally` whose `try` starts before the acquire.
    """

    def __init__(self) -> None:
        self.busy = False
        self._lock = threading.RLock()  # it knows its owner, so a release without the acquire only raises
        self._turnstile = threading.Lock()  # held by whoever is next, or the lock would go back to its last holder

    def run(self, work: Callable[[], T]) -> T:
        try:
            with self._turnstile:
                self._lock.acquire()
            return self._run_held(work)
        finally:
            try:  # noqa: SIM105 (`suppress` would be a call before the release)
                self._lock.release()
            except RuntimeError:
                pass

    def run_if_free(self, work: Callable[[], object]) -> bool:
        """Never waits, so a finaliser may call it, even in the thread that holds the lock. Returns whether it ran."""
        if self.busy:
            return False
        try:
            if not self._lock.acquire(blocking=False):
                return False
            self._run_held(work)
            return True
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    def _run_held(self, work: Callable[[], T]) -> T:
        try:
            self.busy = True
            return work()
        finally:
            self.busy = False

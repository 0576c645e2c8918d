"""Threads for the work that comes before the scheduler: normalising text, making prompts and encoding clips."""

import asyncio
import ctypes
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_SLOW = 0.05  # seconds after which a job's thread no longer counts as about to be free
_GRACE = 0.25  # seconds that a job which nobody waits for has to end by itself


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self._work: Callable[[], Any] | None = work
        self._thread: int | None = None
        self._lock = threading.Lock()

    def run(self) -> None:
        work = self._work
        self._work = None  # and with it the request's clip
        if work is None or not self.future.set_running_or_notify_cancel():
            return
        try:
            try:
                self._thread = threading.get_ident()
                result = work()
            finally:
                with self._lock:
                    self._thread = None
        except KeyboardInterrupt:
            self.future.set_exception(InterruptedError())
        except Exception as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)

    def interrupt(self) -> None:
        """Stop it as Ctrl-C would, which a model takes at any moment. Python has no other way to stop a call."""
        with self._lock:
            if self._thread is not None:
                interrupt = ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), interrupt)
                self._thread = None


class Intake:
    """One thread, since many would crowd the scheduler out of the interpreter, and more only to get past slow jobs.

    They are daemons, so that no job outlasts the time to drain.
    """

    def __init__(self, name: str, most_threads: int) -> None:
        self._name = f"framekiln-{name}"
        self._most_threads = most_threads
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._slow_from: dict[threading.Thread, float] = {}  # when each thread's job will be slow
        self._lock = threading.Lock()

    async def run(
        self, work: Callable[[], T], *, discard: Callable[[T], object] | None = None, interruptible: bool = True
    ) -> T:
        """Cancelling this drops the work or interrupts it. If it ends all the same, `discard` gets its result."""
        job = _Job(work)
        result = asyncio.wrap_future(job.future)
        self._jobs.put(job)
        try:
            while not (job.future.running() or job.future.done()):
                self._add_thread_if_held_up()
                await asyncio.wait([result], timeout=_SLOW)
            return await result
        except asyncio.CancelledError:
            result.cancel()
            if not job.future.cancel():
                if interruptible:
                    asyncio.get_running_loop().call_later(_GRACE, job.interrupt)
                if discard is not None:
                    job.future.add_done_callback(lambda future: future.exception() or discard(future.result()))
            raise

    async def close(self) -> None:
        """Wait only as long as it takes to interrupt what is left."""
        threads = list(self._slow_from)
        for _ in threads:
            self._jobs.put(None)
        with suppress(TimeoutError):
            async with asyncio.timeout(4 * _GRACE):
                while any(thread.is_alive() for thread in threads):
                    await asyncio.sleep(0.01)

    def _add_thread_if_held_up(self) -> None:
        with self._lock:
            if len(self._slow_from) < self._most_threads and self._held_up():
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                self._slow_from[thread] = math.inf
                thread.start()

    def _held_up(self) -> bool:
        return max(self._slow_from.values(), default=0.0) < time.monotonic()

    def _work(self) -> None:
        thread = threading.current_thread()
        while (job := self._jobs.get()) is not None:
            self._slow_from[thread] = time.monotonic() + _SLOW
            job.run()
            del job  # a request that is dropped is cancelled, so nothing here may keep it
            with self._lock:
                del self._slow_from[thread]
                if not self._held_up():
                    return
                self._slow_from[thread] = math.inf
        with self._lock:
            del self._slow_from[thread]

"""Who runs the scheduler's rounds: any thread that waits for a request, or a worker for asynchronous readers."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol, TypeVar

import torch

from ...artifacts.errors import Error
from .lock import FairLock
from .protocols import Run
from .requests import ScheduledRequest
from .scheduler import Scheduler

T = TypeVar("T")
_RETRY = 1.0  # seconds before the worker goes on from a round that failed
_loaded_in: set[int] = set()  # the process that loaded a model, and those that it was forked from


class Device(Protocol):
    """Where the work runs. An `Executor` is one."""

    device: torch.device

    def run(self, work: Callable[[], T]) -> T: ...


def check_not_forked(*, on_cpu: bool) -> None:
    """Refuse to work in a fork of a process that has run a model. Neither CUDA nor OpenMP's threads survive one."""
    if _loaded_in - {os.getpid()} and (not on_cpu or torch.get_num_threads() > 1):
        raise _forked()


def is_only_caller() -> bool:
    """Whether this is the program's one thread, apart from our own."""
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("framekiln-")]
    return threading.active_count() - len(ours) <= 1 and threading.current_thread() not in ours


def _forked() -> Error:
    return Error(
        "This process was forked after a model was loaded, and cannot run one. Load only after the fork, or start "
        "processes with multiprocessing's 'spawn' method."
    )


class Driver:
    """Shares a scheduler among threads. A round works for every request, whichever thread runs it."""

    def __init__(self, scheduler: Scheduler[Run], device: Device) -> None:
        self.scheduler = scheduler
        self._device = device
        self._worker_queued = False
        self._start_process()

    def check_process(self) -> None:
        """After a fork, go on if that is safe, and otherwise refuse before anything can hang."""
        if self._pid != os.getpid():
            check_not_forked(on_cpu=self._device.device.type == "cpu")
            if self._lock.busy:
                raise _forked()
            self._start_process()

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` under the lock. Tensors made within are inference tensors, which a caller could not change."""
        self.check_process()
        result = self._lock.run(partial(self._device.run, work))
        self._reap_if_free()
        return result

    def round(self) -> bool:
        return self.run(self.scheduler.round)

    def wait(self, ready: Callable[[], bool]) -> None:
        """Run rounds until `ready()`."""

        def round_unless_ready() -> None:
            if not ready():  # another thread's round may have done it
                self.scheduler.round()
            if not ready():
                self._check_unblocked()

        while not ready():
            self.run(round_unless_ready)

    def cancel(self, requests: Iterable[ScheduledRequest[Run]]) -> None:
        """Their slots are free at once, or when the round that is under way ends."""
        for request in requests:
            self.scheduler.cancel(request)
        self._reap_if_free()

    def with_slot(self, work: Callable[[int], T]) -> T:
        """Call `work` with a slot that no request has meanwhile. It takes the lock itself, for each part."""
        holder = object()
        try:
            slot = None
            while slot is None:
                slot = self.run(partial(self.scheduler.reserve, holder))
                if slot is None:
                    self.run(self._check_unblocked)
            return work(slot)
        finally:
            self.scheduler.reserved.pop(holder, None)

    def wake_worker(self) -> None:
        """Have the worker thread run rounds, for as long as there is work and anyone reads asynchronously."""
        self.check_process()
        if self._worker_queued:
            return
        try:
            self._worker_queued = True
            self._worker.submit(self._work)
        except BaseException:
            self._worker_queued = False
            raise

    def _check_unblocked(self) -> None:
        """Refuse to wait for a slot that only this thread could free."""
        if self.scheduler.waits_for_text and is_only_caller():
            raise Error(
                "The slots are held by requests that wait for more text. "
                "Close one and read it to its end, cancel one, or load with more slots."
            )

    def _start_process(self) -> None:
        self._lock = FairLock()
        self._worker = ThreadPoolExecutor(1, "framekiln-scheduler")  # starts on first use, and ends with the model
        self._worker_queued = False
        self._pid = os.getpid()
        _loaded_in.add(self._pid)

    def _reap_if_free(self) -> None:
        """Whoever cancels tries this, and so does whoever leaves the lock, so one of them gets to."""
        while self.scheduler.has_cancellations:
            if not self._lock.run_if_free(self.scheduler.reap):
                return

    def _work(self) -> None:
        self._worker_queued = False
        while self.scheduler.has_async_readers:
            try:
                if not self.round():
                    return
            except Exception:  # its requests have been told
                logging.getLogger("framekiln").exception("A round of the scheduler failed")
                if self.scheduler.has_async_readers:
                    time.sleep(_RETRY)

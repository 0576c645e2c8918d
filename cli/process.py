"""How a command meets its process: standard streams that can fail, and signals that end it."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, TextIO

from ..artifacts.errors import Error

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Outlet(io.RawIOBase):
    """Writes through to a standard stream at once, so that a failure is seen where it can be reported.

    After one, or when the reader has left, the rest is dropped. Only a failure of a `vital` stream is an error.
    """

    name = "<standard stream>"

    def __init__(self, stream: TextIO, *, vital: bool) -> None:
        self._stream = stream
        self._vital = vital
        self.ended = False

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, content: "ReadableBuffer") -> int:
        whole = memoryview(content)
        rest = whole
        try:
            while rest:
                rest = rest[self._stream.buffer.write(rest) :]
            self._stream.buffer.flush()
        except OSError as error:
            self.ended = True
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self.fileno())  # or Python would fail on the same bytes as it exits
            os.close(nowhere)
            if self._vital and not isinstance(error, BrokenPipeError):
                cure = "Free some space, or send it elsewhere."
                raise Error(f"Cannot write to standard output: {error.strerror}. {cure}") from error
        return len(whole)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Within this, whatever prints gets an `Error` from a full disk, and none from a closed pipe or a narrow locale."""
    with ExitStack() as stack:
        output = sys.stdout or stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
        messages = sys.stderr or stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123
        stack.enter_context(redirect_stdout(_guarded(output, vital=True)))
        stack.enter_context(redirect_stderr(_guarded(messages, vital=False)))
        yield


def _guarded(stream: TextIO, *, vital: bool) -> TextIO:
    if not hasattr(stream, "buffer"):  # a caller's own, in memory
        return stream
    stream.flush()
    return io.TextIOWrapper(_Outlet(stream, vital=vital), stream.encoding, "backslashreplace", write_through=True)


def write_output(content: bytes) -> bool:
    """Send bytes to standard output at once. Returns False if its reader has had enough."""
    outlet = sys.stdout.buffer
    outlet.write(content)
    outlet.flush()
    return not (isinstance(outlet, _Outlet) and outlet.ended)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind as Ctrl-C does, so that drafts and temporary folders are removed."""
    with ExitStack() as stack:
        for number in (number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")):  # Windows has one
            ignored = signal.getsignal(number) == signal.SIG_IGN  # as under nohup
            if not ignored and threading.current_thread() is threading.main_thread():
                previous = signal.signal(number, lambda caught, _: sys.exit(128 + caught))
                stack.callback(signal.signal, number, previous)
        yield

"""One WebSocket: its messages, its contexts, and the limits that close it."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from ....artifacts.errors import Error
from ..errors import RefusalError, as_refusal, shutting_down
from ..log import HUNG_UP, LOGGER, Entry, entry_of
from ..requests import Delivery
from ..service import Service
from ..stream import Stream
from .context import Context

_GONE = (WebSocketDisconnect, OSError, RuntimeError)  # what servers raise for a send on a socket that has closed
_LAST_WORDS = 1.0  # seconds that a client has to take the closing message


class _Closing(NamedTuple):
    code: int
    reason: str  # of up to 123 bytes
    logged_as: str


_DRAINED = _Closing(1012, "This server is shutting down. Connect again.", "drained")


class Session(ABC):
    """A protocol's subclass reads the messages. An `Error` in one is answered, and ends nothing."""

    def __init__(self, service: Service, socket: WebSocket) -> None:
        self.service = service
        self.contexts: dict[str, Context] = {}
        self._socket = socket
        self._entry = entry_of(socket.scope)
        self._tasks: dict[Context, asyncio.Task[None]] = {}  # each until its last message is sent
        self._opened = 0
        self._loop = asyncio.get_running_loop()
        self._closing: asyncio.Future[_Closing | None] = self._loop.create_future()  # None: the client has left
        self._idle_timer: asyncio.TimerHandle | None = None

    @abstractmethod
    async def handle(self, message: bytes) -> None: ...

    @abstractmethod
    async def send_error(self, refusal: RefusalError) -> None:
        """Answer the message that was handled last."""

    async def greet(self) -> None:  # noqa: B027
        pass

    async def run(self) -> None:
        await self._socket.accept()
        self.service.sockets.add(self._watch_idleness)
        self._watch_idleness()
        reading = asyncio.create_task(self._read())
        reading.add_done_callback(lambda _: self._close(None))
        try:
            closing = await self._closing
        except asyncio.CancelledError:  # a server that has run out of time to drain
            closing = _DRAINED
        self.service.sockets.discard(self._watch_idleness)
        self._watch_idleness()
        tasks = [reading, *self._tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if closing is not None:
            self._entry.finish_reason = closing.logged_as
            with suppress(*_GONE):
                await asyncio.wait_for(self._socket.close(closing.code, closing.reason), _LAST_WORDS)

    async def send(self, message: dict[str, object]) -> None:
        """Bytes go as base64. If the client has left or does not read, this waits to be cancelled with the rest."""
        stall = self.service.limits.stall
        try:
            async with asyncio.timeout(stall):
                await self._socket.send({"type": "websocket.send", "text": msgspec.json.encode(message).decode()})
            return
        except TimeoutError:
            self._close(_Closing(1008, f"Nothing was read from this socket for {stall:g} s.", "stalled"))
        except _GONE:
            self._close(None)
        await self._loop.create_future()

    def new_stream(self, key: str, delivery: Delivery) -> Stream:
        self._opened += 1
        entry = Entry(f"{self._entry.id}.{self._opened}", "CONTEXT", self._entry.path, key)
        return Stream(self.service, delivery, entry)

    async def start(self, key: str, context: Context, *, new_listener: bool = True) -> None:
        """Give a context its place in the queue, and have it speak."""
        if self.service.draining:
            raise shutting_down()
        most = self.service.limits.contexts
        if len(self.contexts) >= most:
            reason = f"A socket may have {most} contexts at once. End some, or open another socket."
            await self._refuse(RefusalError(429, reason, code="too_many_contexts"))
            self._close(_Closing(1008, reason, "too many contexts"))
            return
        self.service.admit(streamed=new_listener)
        self.contexts[key] = context
        self._tasks[context] = asyncio.create_task(self._speak(key, context))
        self._tasks[context].add_done_callback(partial(self._ended, key, context))
        self._watch_idleness()

    async def cancel(self, key: str) -> None:
        """No more of the context is sent once this returns."""
        task = self._tasks[self.contexts[key]]
        task.cancel()
        await asyncio.wait([task])

    async def _read(self) -> None:
        most = self.service.limits.message
        await self.greet()
        while not self._closing.done():
            await asyncio.sleep(0)  # messages that have arrived together would hold the event loop
            received = await self._socket.receive()
            if received["type"] == "websocket.disconnect":
                return
            message = received.get("bytes") or (received.get("text") or "").encode()
            if len(message) > most:  # under a web server with a higher limit of its own
                self._close(_Closing(1009, f"A message may have {most} bytes. Split it.", "message too large"))
                return
            try:
                await self.handle(message)
            except Exception as error:
                await self._refuse(self._as_refusal(error, self._entry))

    async def _refuse(self, refusal: RefusalError) -> None:
        self.service.meters.refused.labels(refusal.status).inc()
        Entry(self._entry.id, "MESSAGE", self._entry.path, status=refusal.status).write()
        await self.send_error(refusal)

    async def _speak(self, key: str, context: Context) -> None:
        entry = context.stream.entry
        try:
            await context.speak()
        except Exception as error:
            refusal = self._as_refusal(error, entry)
            self.service.meters.refused.labels(refusal.status).inc()
            entry.status = refusal.status
            entry.finish_reason = "error"
            self._leave(key, context)
            await context.send_failure(refusal)
        else:
            self._leave(key, context)
            await context.send_done()

    def _as_refusal(self, error: Exception, entry: Entry) -> RefusalError:
        if not isinstance(error, Error):
            LOGGER.exception("Request %s failed", entry.id)
        return as_refusal(error)

    def _leave(self, key: str, context: Context) -> None:
        """Its id and its place are free before the client hears that it has ended."""
        if self.contexts.get(key) is context:
            del self.contexts[key]
            self.service.release()

    def _ended(self, key: str, context: Context, _: asyncio.Task[None]) -> None:
        """A callback, since a task that is cancelled before its first step runs no `finally`."""
        self._leave(key, context)
        del self._tasks[context]
        entry = context.stream.entry
        if entry.status == HUNG_UP and (entry.finish_reason or context.stream.seconds):
            entry.status = 200
        entry.finish_reason = entry.finish_reason or "cancelled"
        entry.write()
        self._watch_idleness()

    def _watch_idleness(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if self._tasks or self._closing.done():
            return
        idle = self.service.limits.idle
        closing = _Closing(1000, f"This socket had no context for {idle:g} s. Connect again.", "idle")
        if self.service.draining:  # after a moment, in which a cancellation is answered
            self._idle_timer = self._loop.call_later(0.01, self._close, _DRAINED)
        else:
            self._idle_timer = self._loop.call_later(idle, self._close, closing)

    def _close(self, closing: _Closing | None) -> None:
        if not self._closing.done():
            self._closing.set_result(closing)

"""uvicorn, with what it has no setting for: limits on a request's head, and time for sockets to drain."""

import asyncio
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from .service import Service

_MOST_HEAD = 2**16  # bytes
_MOST_UNSENT = 2**16  # bytes in the kernel for one connection. With megabytes, a player's pace would look like a stall
_ACCEPTS = 8  # copies of a listening socket. uvloop takes one connection from each in a turn, however many wait


class Listener(uvicorn.Server):
    """`run([listener])` serves the app on a socket until SIGTERM, and then drains for up to `drain` seconds."""

    def __init__(self, app: FastAPI, drain: int) -> None:
        self._service: Service = app.state.service
        limits = self._service.limits

        class Http(_Http):
            stall = limits.stall

        config = uvicorn.Config(
            app,
            http=Http,
            ws=_Socket,
            ws_max_size=limits.message,
            ws_per_message_deflate=False,  # it would cost more than making the audio does
            ws_ping_timeout=None,  # LiveKit answers no ping between turns
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=drain,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():
            _limit_sending(listener, self._service.limits.stall)
        await super().startup(sockets and [listener.dup() for listener in sockets for _ in range(_ACCEPTS)])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.drain()
        await super().shutdown(sockets)


class _Http(HttpToolsProtocol):
    """Drops a connection that has no request to answer for `stall` seconds, whatever it trickles meanwhile."""

    stall: float
    _deadline: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # None: it is not reading a head

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes is not None and self._head_bytes > _MOST_HEAD and not self.transport.is_closing():
            self.send_400_response(f"A request's head may have {_MOST_HEAD} bytes.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._stop_waiting()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._await_request()
        super().on_response_complete()

    def _await_request(self) -> None:
        self._stop_waiting()
        self._deadline = self.loop.call_later(self.stall, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


class _Socket(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        """Its session closes it, once its contexts have ended."""


def _limit_sending(listener: socket.socket, stall: float) -> None:
    """Connections inherit these. Closing one waits for what is unsent, so the system has to give up on its client."""
    for option, value in (("TCP_USER_TIMEOUT", round(1500 * stall)), ("TCP_NOTSENT_LOWAT", _MOST_UNSENT)):
        if hasattr(socket, option):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

"""The answer to a speech request: audio as it is made, for as long as the client listens."""

import asyncio
import base64
import json
from collections.abc import Coroutine
from contextlib import aclosing
from typing import TypeVar
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..errors import RefusalError, shutting_down
from ..service import Service
from ..stream import Stream

T = TypeVar("T")


async def while_connected(receive: Receive, work: Coroutine[None, None, T]) -> T:
    """Await `work`, and cancel it if the client hangs up. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working = asyncio.create_task(work)
    watching = asyncio.create_task(watch())
    try:
        return await working
    except asyncio.CancelledError:  # by the client, or by a server that has run out of time to drain
        raise ClientDisconnect if watching.done() else shutting_down() from None
    finally:
        watching.cancel()


class SpeechResponse(Response):
    """The status waits for the first bytes. A later failure aborts the connection: clients ignore anything else."""

    def __init__(self, service: Service, stream: Stream, text: str, *, events: bool = False) -> None:
        super().__init__()
        self._service = service
        self._stream = stream
        self._text = text
        self._events = events
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = self._stream.entry
        with self._service.place(streamed=self._stream.delivery.streamed):
            try:
                await while_connected(receive, self._speak(send))
            except ClientDisconnect:
                entry.finish_reason = entry.finish_reason or "cancelled"
            except TimeoutError:
                entry.finish_reason = "stalled"
            except RefusalError as refusal:
                if not self._started:
                    raise
                entry.finish_reason = "error"
                if refusal.status != 503:
                    raise ConnectionAbortedError(str(refusal)) from refusal

    async def _speak(self, send: Send) -> None:
        stream = self._stream
        held = []
        async with aclosing(stream.pieces(self._text)) as pieces:
            async for piece in pieces:
                reason = piece.finish_reason
                held.append(await stream.encode(piece))
                if reason or (stream.delivery.streamed and held[-1]):
                    await self._send(send, b"".join(held), reason)
                    held.clear()

    async def _send(self, send: Send, audio: bytes, finish_reason: str | None) -> None:
        body = audio
        if self._events:
            body = _event("delta", audio=base64.b64encode(audio).decode()) if audio else b""
            if finish_reason:
                body += _event("done", usage=self._stream.tokens(), finish_reason=finish_reason)
        self._stream.entry.finish_reason = finish_reason
        async with asyncio.timeout(self._service.limits.stall):
            if not self._started:
                self._started = True
                await send(self._start(len(body), finish_reason))
            await send({"type": "http.response.body", "body": body, "more_body": not finish_reason})

    def _start(self, length: int, finish_reason: str | None) -> Message:
        stream = self._stream
        headers = {
            "content-type": "text/event-stream" if self._events else stream.delivery.format.media_type,
            "cache-control": "no-store",
            "x-accel-buffering": "no",
        }
        if stream.entry.ignored:
            headers["x-ignored-fields"] = ", ".join(map(quote, stream.entry.ignored))
        if finish_reason:
            headers["x-finish-reason"] = finish_reason
            headers["content-length"] = str(length)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        return {"type": "http.response.start", "status": 200, "headers": raw}


def _event(kind: str, **fields: object) -> bytes:
    return f"data: {json.dumps({'type': f'speech.audio.{kind}', **fields})}\n\n".encode()

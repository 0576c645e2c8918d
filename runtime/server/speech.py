"""The answer to a speech request: audio as it is made, for as long as the client listens."""

import asyncio
import base64
import json
import time
from contextlib import aclosing

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..scheduling.handle import Handle
from .encoding import KINDS, open_encoder
from .requests import RefusalError, SpeechRequest, shutting_down
from .service import Service


class SpeechResponse(Response):
    """The status waits for the first bytes. A later failure aborts the connection: clients ignore anything else."""

    def __init__(self, service: Service, request: SpeechRequest) -> None:
        super().__init__()
        self._service = service
        self._request = request
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure: Exception | None = None

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        try:
            with self._service.place():
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(watch)
                    try:
                        await self._speak(send)
                    except Exception as error:  # the task group would wrap it, and no handler would know it
                        failure = error
                    tasks.cancel_scope.cancel()
        except asyncio.CancelledError:  # a server that has run out of time to drain
            failure = None if self._started else shutting_down()
        if failure is not None:
            raise (
                ConnectionAbortedError(str(failure)) if self._started and isinstance(failure, RefusalError) else failure
            )

    async def _speak(self, send: Send) -> None:
        service = self._service
        request = self._request
        began = time.perf_counter()
        if request.stream and service.model.overloaded:
            raise RefusalError(429, "This server cannot feed another stream in real time. Try again shortly.")
        handle = await service.submit(request)
        events = request.stream_format == "sse"
        encoder = open_encoder(request.response_format, service.tempo(request), streamed=request.stream)
        heard = False
        async with aclosing(service.pieces(handle)) as pieces:
            async for piece in pieces:
                if not heard:
                    service.meters.first_audio.observe(time.perf_counter() - began)
                heard = True
                last = piece.finish_reason
                service.meters.audio.inc(piece.seconds)
                body = encoder.feed(piece) if encoder.is_quick(piece) else await run_in_threadpool(encoder.feed, piece)
                if events:
                    body = _event("delta", audio=base64.b64encode(body).decode()) if body else b""
                    body += _event("done", usage=_usage(handle), finish_reason=last) if last else b""
                if body or last:
                    await self._send(send, body, last, "text/event-stream" if events else None)

    async def _send(self, send: Send, body: bytes, finish_reason: str | None, media_type: str | None) -> None:
        if not self._started:
            headers = {"content-type": media_type or KINDS[self._request.response_format].media_type}
            headers |= {"cache-control": "no-store", "x-accel-buffering": "no"}
            if finish_reason:
                headers |= {"x-finish-reason": finish_reason, "content-length": str(len(body))}
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            self._started = True
        await send({"type": "http.response.body", "body": body, "more_body": not finish_reason})


def _event(kind: str, **fields: object) -> bytes:
    return f"data: {json.dumps({'type': f'speech.audio.{kind}', **fields})}\n\n".encode()


def _usage(handle: Handle) -> dict[str, int]:
    """Prompt rows and frames stand for tokens."""
    rows, frames = handle.usage
    return {"input_tokens": rows, "output_tokens": frames, "total_tokens": rows + frames}

"""A request's body, read within the server's limits."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Message

from ..errors import RefusalError, shutting_down
from ..service import Service
from ..validation import Record, read_object, validate

R = TypeVar("R", bound=Record)


async def read_json(service: Service, request: Request, kind: type[R]) -> R:
    with bounded(service, request) as reading:
        return validate(kind, read_object(await reading.body(), kind))


@contextmanager
def bounded(service: Service, request: Request) -> Iterator[Request]:
    """The request, refusing a body that is slow, or too large as soon as its header or its bytes say so.

    Bodies take no place in the queue, which slow ones would fill. Together they get as many bytes as its places would.
    """
    limits = service.limits
    deadline = asyncio.get_running_loop().time() + limits.stall
    received = 0

    def check_size(size: int) -> None:
        if size > limits.body:
            raise RefusalError(413, f"This server takes requests of up to {limits.body} bytes. Send a shorter clip.")

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            raise RefusalError(408, f"The request's body took over {limits.stall:g} s. Send it again.") from None
        except asyncio.CancelledError:  # a server that has run out of time to drain
            raise shutting_down() from None
        size = len(message.get("body", b""))
        received += size
        service.body_bytes += size
        check_size(received)
        if service.body_bytes > service.places * limits.body:
            raise RefusalError(429, "This server is reading too many large requests. Try again shortly.")
        return message

    service.check_room()
    stated = request.headers.get("content-length", "")
    check_size(int(stated) if stated.isdecimal() else 0)
    try:
        yield Request(request.scope, receive)
    finally:
        service.body_bytes -= received

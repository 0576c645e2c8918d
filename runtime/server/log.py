"""A line of the log for each request, and the id that ties it to its answer."""

import json
import logging
import re
import secrets
import time
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import as_refusal

LOGGER = logging.getLogger("framekiln.requests")
HUNG_UP = 499  # nginx's status for a client that left before its answer
_USABLE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")


@dataclass
class Entry:
    """What is known of an HTTP request, a socket or a context. Whoever learns something fills it in."""

    id: str
    method: str
    path: str
    context: str | None = None
    status: int = HUNG_UP
    voice: str | None = None
    characters: int | None = None
    first_audio_ms: int | None = None
    audio_seconds: float | None = None
    underruns: int | None = None
    finish_reason: str | None = None
    ignored: tuple[str, ...] | None = None
    text: str | None = None
    is_probe: bool = False  # such a request is logged only if it fails
    began: float = field(default_factory=time.monotonic)

    def write(self) -> None:
        """As JSON in ASCII, so that nothing which a client sends can start a line or reach a terminal."""
        if not LOGGER.isEnabledFor(logging.INFO) or (self.is_probe and self.status < 400):
            return
        fields = {name: value for name, value in vars(self).items() if value is not None}
        del fields["is_probe"]
        fields["total_ms"] = round(1000 * (time.monotonic() - fields.pop("began")))
        LOGGER.info("%s", json.dumps(fields))


def log_to_stderr(*, requests: bool) -> None:
    """For a process that is only a server. An app that is mounted in another leaves the handlers to that."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    LOGGER.handlers = [handler]
    LOGGER.propagate = False
    LOGGER.setLevel(logging.INFO if requests else logging.WARNING)


def entry_of(scope: Scope) -> Entry:
    return scope["framekiln.entry"]


class RequestLog:
    """Middleware that gives each request its entry and its `x-request-id`, which is the client's if it sent one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _USABLE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        entry = Entry(request_id, scope.get("method", "WEBSOCKET"), scope["path"][:200])
        scope["framekiln.entry"] = entry

        async def send_with_id(message: Message) -> None:
            if message["type"] in _STARTS:
                entry.status = message.get("status", 101)
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            if scope["type"] != "http" or entry.status != HUNG_UP:
                raise
            LOGGER.exception("Request %s failed", request_id)
            await JSONResponse({"error": as_refusal(error).fields()}, 500)(scope, receive, send_with_id)
        finally:
            entry.write()

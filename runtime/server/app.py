"""The ASGI app: the routes, behind the key and the log."""

import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.websockets import WebSocket

from ... import __version__
from ...artifacts.errors import Error
from ...artifacts.paths import user_path
from ..model import Model
from .access import Access
from .errors import RefusalError, as_refusal
from .limits import Limits
from .log import HUNG_UP, RequestLog, entry_of
from .routes import cartesia, openai, operations, realtime
from .routes import voices as voice_routes
from .service import Service

_ABOUT = "OpenAI's and Cartesia's speech APIs. The WebSockets are at `/v1/realtime` and `/tts/websocket`."
_OUR_HEADERS = ["x-request-id", "x-finish-reason", "x-ignored-fields", "retry-after"]


def create_app(
    model: Model,
    *,
    voices: str | os.PathLike[str] | None = None,
    api_key: str | None = None,
    limits: Limits | None = None,
    normalize: str | Callable[[str], str] = "auto",
    allow_origins: Iterable[str] = (),
    log_text: bool = False,
    voice_objects: bool = False,
) -> FastAPI:
    """An ASGI app that is ready when this returns. The arguments are the options of `framekiln serve`."""
    access = Access(api_key, allow_origins)
    folder = None if voices is None else user_path(voices)
    service = Service(model, limits or Limits(), folder, normalize=normalize, log_text=log_text)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await service.close()

    handlers: Any = dict.fromkeys((Error, HTTPException, ClientDisconnect), _refuse)
    about: dict[str, Any] = {"title": "framekiln", "version": __version__, "description": _ABOUT}
    app = FastAPI(lifespan=lifespan, exception_handlers=handlers, redoc_url=None, **about)
    app.state.service = service
    for router in (
        openai.routes(service),
        cartesia.routes(service),
        realtime.routes(service),
        voice_routes.routes(service, as_objects=voice_objects),
        operations.routes(service),
    ):
        app.include_router(router, dependencies=[Depends(access.check)])
    app.include_router(operations.open_routes(service))
    if api_key is not None:
        _describe_key(app)
    if access.origins:
        anything: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, expose_headers=_OUR_HEADERS, **anything)
    app.add_middleware(RequestLog)
    return app


def _describe_key(app: FastAPI) -> None:
    """So that the OpenAPI page asks for it."""
    schema = app.openapi()
    schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}]


async def _refuse(connection: HTTPConnection, error: Exception) -> Response | None:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=HUNG_UP)
    refusal = RefusalError(error.status_code, error.detail) if isinstance(error, HTTPException) else as_refusal(error)
    connection.app.state.service.meters.refused.labels(refusal.status).inc()
    if isinstance(connection, WebSocket) and "websocket.http.response" not in connection.scope.get("extensions", {}):
        entry_of(connection.scope).status = refusal.status
        await connection.close(1008)  # which this web server answers with a bare 403
        return None
    headers = {"retry-after": "1"} if refusal.status == 429 else getattr(error, "headers", None)
    return JSONResponse({"error": refusal.fields()}, refusal.status, headers)

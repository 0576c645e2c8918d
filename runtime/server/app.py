"""The routes."""

import asyncio
import io
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ...artifacts.errors import Error, unknown
from ...artifacts.paths import user_path
from ..model import Model
from .requests import RefusalError, SpeechRequest, shutting_down
from .service import Limits, Service
from .speech import SpeechResponse

_PATIENCE = 20.0  # seconds that a body may stall, while its request holds a place in the queue
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def create_app(
    model: Model,
    *,
    voices: str | os.PathLike[str] | None = None,
    api_key: str | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """An ASGI app that is ready when this returns. `voices` is a folder of clips, where uploads are kept too."""
    if api_key == "":
        raise Error("The API key is empty. Give one, or leave it out to serve without.")
    service = Service(model, limits or Limits(), None if voices is None else user_path(voices))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    async def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if api_key is not None and not (
            scheme.lower() == b"bearer" and secrets.compare_digest(given, api_key.encode())
        ):
            raise RefusalError(401, "Send this server's API key, as `Authorization: Bearer KEY`.")

    async def refuse(_: Request, error: Exception) -> Response:
        status = getattr(error, "status", None) or getattr(error, "status_code", 400)
        service.meters.refused.labels(status).inc()
        fields = {"message": getattr(error, "detail", str(error)), "type": _TYPES.get(status, "invalid_request_error")}
        fields |= {"param": getattr(error, "param", None), "code": None}
        return JSONResponse({"error": fields}, status, {"retry-after": "1"} if status == 429 else None)

    handlers: Any = dict.fromkeys((Error, HTTPException, ClientDisconnect), refuse)
    app = FastAPI(title="framekiln", lifespan=lifespan, exception_handlers=handlers, openapi_url=None)
    app.state.service = service
    app.include_router(_probes(service))
    app.include_router(_api(service), dependencies=[Depends(authorise)])
    return app


def _probes(service: Service) -> APIRouter:
    router = APIRouter()

    async def health() -> Response:
        return JSONResponse({"status": "ok"}) if service.failure is None else JSONResponse({"status": "failing"}, 503)

    for path in ("/", "/health", "/ready"):
        router.add_api_route(path, health, methods=["GET", "HEAD"])
    return router


def _api(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/audio/speech")
    async def speech(request: Request) -> Response:
        with service.place():  # so that a full queue answers before the body is read
            return SpeechResponse(service, _parsed(await _bounded(request, service.limits.body).body()))

    @router.get("/v1/audio/voices")
    def list_voices() -> dict[str, list[str]]:
        return {"voices": service.voices.names()}

    @router.post("/v1/audio/voices")
    async def add_voice(request: Request) -> dict[str, str]:
        with service.place():
            async with _bounded(request, service.limits.body).form(max_files=1) as form:
                name = form.get("name")
                clip = form.get("audio_sample")
                transcript = form.get("ref_text") or None
                if not (isinstance(name, str) and isinstance(clip, UploadFile) and isinstance(transcript, str | None)):
                    raise Error("Send a multipart form with a name, a file audio_sample, and optionally its ref_text.")
                voice = await run_in_threadpool(service.model.encode_voice, io.BytesIO(await clip.read()), transcript)
            service.model.check_settings(audio=True, voice=voice)
            service.voices.add(name, voice)
        return {"id": name, "name": name, "object": "audio.voice"}

    @router.delete("/v1/audio/voices/{name}")
    async def remove_voice(name: str) -> dict[str, object]:
        service.voices.remove(name)
        return {"id": name, "deleted": True}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(service.meters.text(), media_type=CONTENT_TYPE_LATEST)

    return router


def _bounded(request: Request, most: int) -> Request:
    """The request, refusing a body that stalls, or that is too large, as soon as its header or its bytes say so."""
    stated = request.headers.get("content-length", "")
    received = 0
    refusal = RefusalError(413, f"This server takes requests of up to {most} bytes. Send a shorter clip.")
    if stated.isdecimal() and int(stated) > most:
        raise refusal

    async def receive() -> Any:
        nonlocal received
        try:
            async with asyncio.timeout(_PATIENCE):
                message = await request.receive()
        except TimeoutError:
            raise RefusalError(408, f"None of the request's body came for {_PATIENCE:g} s. Send it again.") from None
        except asyncio.CancelledError:  # a server that has run out of time to drain
            raise shutting_down() from None
        received = received + len(message.get("body", b""))
        if received > most:
            raise refusal
        return message

    return Request(request.scope, receive)


def _parsed(body: bytes) -> SpeechRequest:
    try:
        return SpeechRequest.model_validate_json(body)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        field = str(first["loc"][0])[:50] if first["loc"] else None
        stray = first["type"] == "extra_forbidden"
        error = (
            unknown("field", field, SpeechRequest.model_fields) if stray else f"{field or 'The body'}: {first['msg']}."
        )
        raise RefusalError(400, str(error), field) from invalid

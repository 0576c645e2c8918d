"""OpenAI's HTTP API: speech, and the list of models that clients probe."""

import time

from fastapi import APIRouter, Request, Response

from ..http.body import read_json
from ..http.response import SpeechResponse
from ..http.schemas import AUDIO, json_body
from ..log import entry_of
from ..requests import SpeechRequest
from ..service import Service
from ..stream import Stream


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    family = service.model.manifest.plan.family
    about = {"object": "model", "created": int(time.time()), "owned_by": "framekiln"}

    @router.post("/v1/audio/speech", response_class=Response, responses=AUDIO, openapi_extra=json_body(SpeechRequest))
    async def speech(request: Request) -> Response:
        """Speak a text. A model takes only its own settings."""
        body = await read_json(service, request, SpeechRequest)
        stream = Stream(service, body.delivery(), entry_of(request.scope))
        stream.accept(body.input, "input")
        return SpeechResponse(service, stream, body.input, events=body.stream_format == "sse")

    @router.get("/v1/models")
    @router.get("/v1/audio/models")
    async def list_models() -> dict[str, object]:
        """The one model, under `data` for OpenAI's clients and under `models` for Open WebUI."""
        models = [{"id": family, "name": family} | about]
        return {"object": "list", "data": models, "models": models}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, object]:
        """Any name is the server's model, as in a speech request."""
        return {"id": name or family} | about

    return router

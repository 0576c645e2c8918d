"""Listing, adding and removing voices."""

import asyncio
import io
import time
from functools import partial

from fastapi import APIRouter, Request
from starlette.datastructures import UploadFile

from ....artifacts.errors import Error
from ...voice import Voice
from ..http.body import bounded
from ..http.response import while_connected
from ..http.schemas import body
from ..log import entry_of
from ..service import Service
from ..validation import Name, Prose, Record, validate

_FORM = "multipart/form-data"
_MOST_FIELDS = 8
_SEND_A_FORM = "Send a multipart form with a name, a file audio_sample, and optionally its ref_text."


class _Upload(Record):
    name: Name
    ref_text: Prose = ""


def routes(service: Service, *, as_objects: bool) -> APIRouter:
    """`as_objects` is for Open WebUI, which wants `voices` to hold records, where other clients want names."""
    router = APIRouter(tags=["Voices"])
    schema = _Upload.model_json_schema()
    schema["properties"]["audio_sample"] = {"type": "string", "format": "binary"}
    schema["required"].append("audio_sample")

    @router.get("/v1/audio/voices")
    def list_voices() -> dict[str, object]:
        """The names under `voices`, and a record of each under `data`."""
        names = service.voices.names()
        records = [_record(name) for name in names]
        return {"object": "list", "voices": records if as_objects else names, "data": records, "has_more": False}

    @router.post("/v1/audio/voices", openapi_extra=body(schema, _FORM))
    async def add_voice(request: Request) -> dict[str, object]:
        """Encode a clip, and keep it under a name."""
        upload, clip = await _read_form(service, request)
        entry_of(request.scope).voice = upload.name
        with service.place():
            await asyncio.to_thread(service.voices.check_new, upload.name)
            encoding = service.clips.run(partial(_encode, service, clip, upload.ref_text or None))
            voice = await while_connected(request.receive, encoding)
            await asyncio.to_thread(service.voices.add, upload.name, voice)
        return _record(upload.name) | {"created_at": int(time.time())}

    @router.delete("/v1/audio/voices/{name}")
    def remove_voice(name: str) -> dict[str, object]:
        """Remove a voice that was uploaded."""
        service.voices.remove(name)
        return {"id": name, "object": "audio.voice.deleted", "deleted": True}

    return router


def _record(name: str) -> dict[str, object]:
    return {"id": name, "name": name, "object": "audio.voice", "type": "audio_sample"}


async def _read_form(service: Service, request: Request) -> tuple[_Upload, bytes]:
    if not request.headers.get("content-type", "").lower().startswith(_FORM):
        raise Error(_SEND_A_FORM)
    with bounded(service, request) as reading:
        async with reading.form(max_files=1, max_fields=_MOST_FIELDS) as form:
            clip = form.get("audio_sample")
            if "name" not in form or not isinstance(clip, UploadFile):
                raise Error(_SEND_A_FORM)
            return validate(_Upload, dict(form)), await clip.read()


def _encode(service: Service, clip: bytes, transcript: str | None) -> Voice:
    voice = service.model.encode_voice(io.BytesIO(clip), transcript)
    service.model.check_settings(audio=True, voice=voice)
    return voice

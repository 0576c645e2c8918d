"""As much of OpenAI's Realtime API as reads text aloud: each response speaks its own `input`."""

import secrets
from itertools import count
from typing import Annotated, Any, Literal

from fastapi import APIRouter, WebSocket
from pydantic import Field

from ....artifacts.errors import unknown
from ..encoding.formats import FORMATS, SampleRate
from ..errors import RefusalError
from ..requests import Delivery, Speed, VoiceId, voice_name
from ..service import Service
from ..sockets.context import Context
from ..sockets.session import Session
from ..stream import Stream
from ..validation import Name, Prose, Record, read_object, validate

_FORMATS = {"audio/pcm": "pcm", "audio/pcmu": "mulaw", "audio/pcma": "alaw"}
# Instructions first tell a chat model to read aloud. The user's own follow Pipecat's lead, or the Agents SDK's.
_LEADS = ("Delivery instructions: ", "or add any other words. ")
_FEW = Field(max_length=64, fail_fast=True)


class _AudioFormat(Record):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: SampleRate | None = None


class _Output(Record):
    format: _AudioFormat = _AudioFormat(rate=24000)
    voice: Name | VoiceId = "default"
    speed: Speed = 1.0

    def changed_by(self, other: "_Output") -> "_Output":
        return self.model_copy(update={name: getattr(other, name) for name in other.model_fields_set})


class _Audio(Record):
    output: _Output = _Output()


class _Options(Record):
    """What a session sets, and a response may change for itself."""

    instructions: Prose | None = None
    audio: _Audio = _Audio()


class _Content(Record):
    type: Literal["input_text", "output_text", "text"]
    text: str


class _Item(Record):
    content: Annotated[list[_Content], _FEW]


class _Response(_Options):
    input: Annotated[list[_Item], _FEW]
    metadata: Annotated[dict[str, Any], Field(max_length=16)] | None = None


class _SessionUpdate(Record):
    session: _Options


class _ResponseCreate(Record):
    response: _Response


class _ResponseCancel(Record):
    response_id: Name | None = None


class _RealtimeContext(Context):
    def __init__(self, session: "_RealtimeSession", stream: Stream, key: str, metadata: object) -> None:
        super().__init__(session.service, stream)
        self._session = session
        self._response = {"id": key, "object": "realtime.response", "metadata": metadata, "output": []}
        self._place = {"response_id": key, "item_id": f"item_{key}", "output_index": 0, "content_index": 0}
        self._announced = False

    async def send_start(self) -> None:
        if not self._announced:
            self._announced = True
            await self._session.emit("response.created", response=self._response | {"status": "in_progress"})

    async def send_audio(self, content: bytes) -> None:
        await self._session.emit("response.output_audio.delta", delta=content, **self._place)

    async def send_done(self) -> None:
        await self._session.emit("response.output_audio.done", **self._place)
        await self._end("completed", None)

    async def send_failure(self, refusal: RefusalError) -> None:
        await self._session.emit("error", error=_described(refusal))
        await self._end("failed", {"type": "failed", "error": _described(refusal)})

    async def send_cancelled(self) -> None:
        await self.send_start()
        await self._end("cancelled", {"type": "cancelled", "reason": "client_cancelled"})

    async def _end(self, status: str, details: object) -> None:
        outcome = {
            "status": status,
            "status_details": details,
            "usage": self.stream.tokens(),
            "finish_reason": self.stream.entry.finish_reason,
        }
        await self._session.emit("response.done", response=self._response | outcome)


class _RealtimeSession(Session):
    def __init__(self, service: Service, socket: WebSocket) -> None:
        super().__init__(service, socket)
        self._id = f"sess_{secrets.token_hex(12)}"
        self._events = count()
        self._output = _Output()
        self._instructions = ""
        self._about: str | None = None  # the client's id of its last event

    async def emit(self, kind: str, **fields: object) -> None:
        await self.send({"type": kind, "event_id": f"event_{next(self._events)}", **fields})

    async def greet(self) -> None:
        await self._describe("session.created")

    async def handle(self, message: bytes) -> None:
        self._about = None
        event = read_object(message)
        if isinstance(event.get("event_id"), str):
            self._about = event["event_id"]
        handlers = {"session.update": self._update, "response.create": self._create, "response.cancel": self._cancel}
        kind = str(event.get("type"))[:80]
        if kind not in handlers:
            raise RefusalError(400, str(unknown("event type", kind, handlers)), "type", code="invalid_event")
        await handlers[kind](event)

    async def send_error(self, refusal: RefusalError) -> None:
        await self.emit("error", error=_described(refusal) | {"event_id": self._about})

    async def _describe(self, kind: str) -> None:
        session = {
            "id": self._id,
            "object": "realtime.session",
            "type": "realtime",
            "output_modalities": ["audio"],
            "instructions": self._instructions,
            "audio": {"output": self._output.model_dump(exclude_none=True)},
        }
        await self.emit(kind, session=session)

    async def _update(self, event: dict[str, Any]) -> None:
        options = validate(_SessionUpdate, event).session
        self._output = self._output.changed_by(options.audio.output)
        if options.instructions is not None:
            self._instructions = options.instructions
        await self._describe("session.updated")

    async def _create(self, event: dict[str, Any]) -> None:
        response = validate(_ResponseCreate, event).response
        text = " ".join(content.text for item in response.input for content in item.content)
        if not text.strip():
            raise RefusalError(400, "response.input has no text. Give the words to speak.", "response.input")
        key = f"resp_{secrets.token_hex(12)}"
        context = _RealtimeContext(self, self.new_stream(key, self._delivery(response)), key, response.metadata)
        context.feed(text, "response.input")
        context.close()
        await self.start(key, context, new_listener=not self.contexts)  # the sentences of a turn come together

    def _delivery(self, response: _Response) -> Delivery:
        output = self._output.changed_by(response.audio.output)
        audio_format = FORMATS[_FORMATS[output.format.type]].at(output.format.rate)
        instructions = self._instructions if response.instructions is None else response.instructions
        own = next((instructions.partition(lead)[2] for lead in _LEADS if lead in instructions), "")
        settings: dict[str, object] = {"instruction": own} if own else {}
        return Delivery(audio_format, voice_name(output.voice), None, settings, output.speed, in_parts=True)

    async def _cancel(self, event: dict[str, Any]) -> None:
        """With no id, every response."""
        named = validate(_ResponseCancel, event).response_id
        keys = [key for key in self.contexts if named in (None, key)]
        if not keys:
            raise RefusalError(400, "No such response is under way.", "response_id", code="response_cancel_not_active")
        for key in keys:
            context = self.contexts.get(key)
            if isinstance(context, _RealtimeContext):  # unless it has ended meanwhile
                await self.cancel(key)
                await context.send_cancelled()


def _described(refusal: RefusalError) -> dict[str, str | None]:
    fields = refusal.fields()
    return fields | {"code": fields["code"] or fields["type"]}


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/realtime")
    async def converse(socket: WebSocket) -> None:
        await _RealtimeSession(service, socket).run()

    return router

"""Cartesia's API: `/tts/websocket`, and `/tts/bytes`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response, WebSocket
from pydantic import ConfigDict, Field

from ...segments import Segment
from ..encoding.formats import FORMATS, Format, SampleRate
from ..errors import RefusalError
from ..http.body import read_json
from ..http.response import SpeechResponse
from ..http.schemas import AUDIO, json_body
from ..log import entry_of
from ..requests import Delivery, Speed, VoiceId, WithSettings, voice_name
from ..service import Service
from ..sockets.context import Context
from ..sockets.session import Session
from ..sockets.word_times import word_times
from ..stream import Stream
from ..validation import Name, Record, check_structure, read_object, validate

_TAG = re.compile(r"</?(?:break|emotion|speed|spell|volume)\b[^<>]{0,100}>")  # Cartesia's markup, not to be read out
_PACES = {"slowest": 0.7, "slow": 0.85, "normal": 1.0, "fast": 1.15, "fastest": 1.3}
_RAW = {"pcm_s16le": "pcm", "pcm_f32le": "pcm", "pcm_mulaw": "mulaw", "pcm_alaw": "alaw"}
_MOST_NAMED = 16  # of the fields that are ignored


class OutputFormat(Record):
    container: Literal["raw", "wav", "mp3"] = "raw"
    encoding: Literal["pcm_s16le", "pcm_f32le", "pcm_mulaw", "pcm_alaw"] = "pcm_s16le"
    sample_rate: SampleRate = 24000

    def format(self) -> Format:
        named = FORMATS[_RAW[self.encoding] if self.container == "raw" else self.container]
        codec = named.codec if self.container == "mp3" else self.encoding
        return replace(named, codec=codec, mono=True).at(self.sample_rate)


class CartesiaVoice(VoiceId):
    mode: Literal["id"] = "id"
    id: Name = "default"  # Pipecat sends null unless it is given one


class GenerationConfig(Record):
    model_config = ConfigDict(extra="allow")

    speed: Speed | None = None


class Generation(WithSettings):
    """Cartesia's fields, and the model's settings. Others are ignored, since Cartesia's clients keep gaining some."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"transcript": "Hello there."}]})

    transcript: str
    model_id: Name | None = None
    voice: CartesiaVoice | Name | None = None
    output_format: OutputFormat = OutputFormat()
    generation_config: GenerationConfig = GenerationConfig()
    speed: Speed | Literal["slowest", "slow", "normal", "fast", "fastest"] = 1.0

    def text(self) -> str:
        return _TAG.sub(" ", self.transcript)

    def delivery(self, *, in_parts: bool) -> Delivery:
        speed = self.generation_config.speed or (_PACES[self.speed] if isinstance(self.speed, str) else self.speed)
        extra = (self.model_extra or {}) | (self.generation_config.model_extra or {})
        ignored = tuple(name[:50] for name, value in extra.items() if value is not False)[:_MOST_NAMED]
        voice = voice_name(self.voice)
        audio_format = self.output_format.format()
        return Delivery(audio_format, voice, None, self.settings(), speed, ignored=ignored, in_parts=in_parts)


class _Message(Generation):
    context_id: Name
    continues: bool = Field(False, alias="continue")
    flush: bool = False
    add_timestamps: bool = False
    max_buffer_delay_ms: Annotated[float, Field(ge=0)] = 1000


class _CartesiaContext(Context):
    def __init__(self, session: Session, stream: Stream, first: _Message) -> None:
        super().__init__(session.service, stream)
        self._session = session
        self._id = first.context_id
        self._timed = first.add_timestamps

    async def send_audio(self, content: bytes) -> None:
        await self._send("chunk", data=content)

    async def send_segments(self, segments: Sequence[Segment]) -> None:
        words = word_times(segments) if self._timed else []
        if words:
            times = {
                "words": [word.text for word in words],
                "start": [round(word.start, 3) for word in words],
                "end": [round(word.end, 3) for word in words],
            }
            await self._send("timestamps", word_timestamps=times)

    async def send_flushed(self, number: int) -> None:
        await self._send("flush_done", flush_done=True, flush_id=number)

    async def send_done(self) -> None:
        await self._send("done", done=True, status_code=200, finish_reason=self.stream.entry.finish_reason)

    async def send_failure(self, refusal: RefusalError) -> None:
        await self._session.send(_error(self._id, refusal))

    async def _send(self, kind: str, **fields: object) -> None:
        await self._session.send({"type": kind, "context_id": self._id, "done": False, "status_code": 206, **fields})


class _CartesiaSession(Session):
    _about: str | None = None  # the context of the last message

    async def handle(self, message: bytes) -> None:
        self._about = None
        fields = read_object(message)
        key = fields.get("context_id")
        self._about = key if isinstance(key, str) else None
        if fields.get("cancel") is True:
            if self._about is None:
                raise RefusalError(400, "context_id must be the string of the context to cancel.", "context_id")
            if self._about in self.contexts:  # clients also cancel what has ended
                await self.cancel(self._about)
            return
        check_structure(message, _Message)
        await self._generate(validate(_Message, fields))

    async def send_error(self, refusal: RefusalError) -> None:
        await self.send(_error(self._about, refusal))

    async def _generate(self, message: _Message) -> None:
        """A context's first message fixes its voice, format and settings."""
        key = message.context_id
        context = self.contexts.get(key)
        if context is None:
            if message.output_format.container != "raw":
                raise RefusalError(400, "A socket sends only the container 'raw'. Ask for that.", "output_format")
            context = _CartesiaContext(self, self.new_stream(key, message.delivery(in_parts=True)), message)
        context.patience = message.max_buffer_delay_ms / 1000
        context.feed(message.text(), "transcript")
        if message.flush:
            context.flush()
        if not message.continues:
            context.close()
        if key not in self.contexts:
            await self.start(key, context)


def _error(context_id: str | None, refusal: RefusalError) -> dict[str, object]:
    """Without `"done": true`, which LiveKit would take for a good end."""
    message = str(refusal)
    return {
        "type": "error",
        "context_id": context_id,
        "status_code": refusal.status,
        "error": message,
        "message": message,
    }


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Cartesia"])

    @router.post("/tts/bytes", response_class=Response, responses=AUDIO, openapi_extra=json_body(Generation))
    async def speak(request: Request) -> Response:
        """Speak a whole text. `/tts/websocket` takes text in pieces."""
        generation = await read_json(service, request, Generation)
        stream = Stream(service, generation.delivery(in_parts=False), entry_of(request.scope))
        stream.accept(generation.transcript, "transcript")
        only_tags = generation.transcript.strip() and not generation.text().strip()
        return SpeechResponse(service, stream, "..." if only_tags else generation.text())

    @router.websocket("/tts/websocket")
    async def converse(socket: WebSocket) -> None:
        await _CartesiaSession(service, socket).run()

    return router

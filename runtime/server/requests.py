"""What clients send, and how they are refused."""

import base64
import binascii
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ...artifacts.errors import Error

Format = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
_SETTINGS = {"instructions": "instruction", "ref_text": "transcript"}  # of the fields that have another name
_Number = float | list[float] | None


class RefusalError(Error):
    """An error with its HTTP status, and the field that it is about. Any other `Error` is a 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class _VoiceId(BaseModel):
    id: str


class SpeechRequest(BaseModel):
    """OpenAI's fields, then those that other servers of these models take. The model checks the settings' ranges."""

    model_config = ConfigDict(extra="forbid", strict=True)

    input: str
    model: str | None = None  # clients name OpenAI's, so any will do
    voice: str | _VoiceId | None = None
    instructions: str | None = None
    response_format: Format = "mp3"
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0
    stream_format: Literal["audio", "sse"] = "audio"

    stream: bool = True
    ref_audio: str | None = None
    ref_text: str | None = None
    seed: int | None = None
    language: str | None = None
    duration: float | None = None
    guidance: float | None = None
    temperature: _Number = None
    top_k: _Number = None
    top_p: _Number = None
    repetition_penalty: _Number = None
    presence_penalty: _Number = None
    stop_temperature: float | None = None
    max_frames: int | None = None
    min_frames: int | None = None
    n_vq: int | None = None
    steps: int | None = None
    t_shift: float | None = None
    layer_penalty: float | None = None
    position_temperature: float | None = None
    class_temperature: float | None = None
    denoise: bool | None = None
    postprocess: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    def settings(self) -> dict[str, Any]:
        """Under the library's names."""
        ours = {"input", "model", "voice", "response_format", "speed", "stream_format", "stream", "ref_audio"}
        given = self.model_dump(exclude=ours, exclude_none=True)
        return {_SETTINGS.get(name, name): value for name, value in given.items() if value != ""}


def not_taken(setting: object) -> RefusalError:
    """For a field that is another model's. The library's own error would offer settings that are no fields."""
    field = next((field for field, name in _SETTINGS.items() if name == setting), str(setting))
    return RefusalError(400, f"This server's model does not take {field}. Leave it out.", field)


def shutting_down() -> RefusalError:
    return RefusalError(503, "This server is shutting down. Try again.")


def read_data_url(url: str) -> bytes:
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise Error("ref_audio must be a base64 data URL. This server fetches no URLs and opens no paths.")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise Error(f"ref_audio is not valid base64: {error}.") from error

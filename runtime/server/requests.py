"""What clients send, and how they are refused."""

import base64
import binascii
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from ...artifacts.errors import Error
from ..settings.kinds import SPEECH_KINDS
from ..settings.reading import merged_rules

Format = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
_RULES = {name: rule for name, rule in merged_rules(SPEECH_KINDS).items() if rule.http and rule.json_type}
_FIELDS = {name: rule.http if isinstance(rule.http, str) else name for name, rule in _RULES.items()}  # by setting


class RefusalError(Error):
    """An error with its HTTP status, and the field that it is about. Any other `Error` is a 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class _VoiceId(BaseModel):
    id: str


class _Body(BaseModel):
    """The fields that are the server's to act on: OpenAI's, then those that other servers of these models take."""

    model_config = ConfigDict(extra="forbid", strict=True)

    input: str
    model: str | None = None  # clients name OpenAI's, so any will do
    voice: str | _VoiceId | None = None
    response_format: Format = "mp3"
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0
    stream_format: Literal["audio", "sse"] = "audio"

    stream: bool = True
    ref_audio: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


if TYPE_CHECKING:

    class _WithSettings(_Body):
        # The settings that the server reads too.
        duration: float | None
        frames: int | None

else:
    _WithSettings = create_model(
        "_WithSettings",
        __base__=_Body,
        **{_FIELDS[name]: (rule.json_type | None, None) for name, rule in _RULES.items()},
    )


class SpeechRequest(_WithSettings):
    """The whole body, with a field for each setting that may come over HTTP. The model checks their ranges."""

    def settings(self) -> dict[str, object]:
        """The settings that were sent, under the library's names. An empty text counts as none."""
        sent = {name: getattr(self, field) for name, field in _FIELDS.items()}
        return {name: value for name, value in sent.items() if value not in (None, "")}


def not_taken(setting: object) -> RefusalError:
    """For a field that is another model's. The library's own error would offer settings that are no fields."""
    field = _FIELDS.get(str(setting), str(setting))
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

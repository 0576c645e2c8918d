"""What clients ask for: the body of a speech request, and the form to which every protocol's is brought."""

import base64
import binascii
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AliasChoices, ConfigDict, Field, create_model

from ...artifacts.errors import Error
from ..settings.kinds import SPEECH_KINDS
from ..settings.reading import merged_rules
from .encoding.formats import FORMATS, Format, SampleRate
from .errors import RefusalError
from .validation import Name, Numbers, Prose, Record

Speed = Annotated[float, Field(ge=0.25, le=4)]
_RULES = {name: rule for name, rule in merged_rules(SPEECH_KINDS).items() if rule.http and rule.json_type}
FIELDS = {name: rule.http if isinstance(rule.http, str) else name for name, rule in _RULES.items()}  # by setting
# What other servers of these models call the same fields.
_SYNONYMS = {
    "max_frames": ("max_new_tokens", "max_tokens"),
    "min_frames": ("min_new_tokens",),
    "instructions": ("instruction", "instruct"),
    "language": ("lang_code",),
    "guidance": ("guidance_scale",),
}
# OpenAI's Agents SDK sends this to a model that might answer a text instead of reading it.
_BOILERPLATE = "You will receive partial sentences. Do not complete the sentence, just read out the text."


@dataclass(frozen=True)
class Delivery:
    """All of a request but its text."""

    format: Format
    voice: str | None = None  # a name
    clip: str | None = None  # a data URL, which goes before the name
    settings: dict[str, object] = field(default_factory=dict)  # under the library's names
    speed: float = 1.0
    streamed: bool = True
    ignored: tuple[str, ...] = ()  # fields that mean nothing here
    in_parts: bool = False  # whether more texts may follow, which must have the same speaker


def _declared(setting: str) -> tuple[object, object]:
    rule = _RULES[setting]
    name = FIELDS[setting]
    kind = {str: Prose, str | int: Name | int, list[float]: Numbers}.get(rule.json_type, rule.json_type)  # type: ignore[call-overload]
    names = AliasChoices(name, *_SYNONYMS.get(name, ()))
    return kind | None, Field(None, description=rule.help, validation_alias=names)  # type: ignore[operator]


if TYPE_CHECKING:
    _Declared = Record
else:
    _Declared = create_model("_Declared", __base__=Record, **{FIELDS[name]: _declared(name) for name in _RULES})


class WithSettings(_Declared):
    """Has a field for each setting that may come from a client. The model checks their ranges."""

    def settings(self) -> dict[str, object]:
        """The settings that were sent, under the library's names. An empty text counts as none."""
        values = vars(self)
        return {name: values[field] for name, field in FIELDS.items() if values[field] not in (None, "")}


class VoiceId(Record):
    id: Name


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice


class SpeechRequest(WithSettings):
    """OpenAI's fields, those that other servers of these models take, and the model's settings."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"input": "Hello there."}]})

    input: str = Field(description="The text.")
    model: Name | None = Field(None, description="Any will do.")
    voice: Name | VoiceId | None = Field(None, description="One of the server's voices, or of OpenAI's.")
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "mulaw", "alaw"] = "mp3"
    sample_rate: SampleRate | None = Field(None, description="Default: 24,000 for pcm, and 8,000 for mulaw and alaw.")
    speed: Speed = 1.0
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = Field(True, description="false waits for the whole file.")
    ref_audio: str | None = Field(None, description="A clip to clone, as a base64 data URL.")

    def delivery(self) -> Delivery:
        audio_format = FORMATS[self.response_format].at(self.sample_rate)
        return Delivery(audio_format, voice_name(self.voice), self.ref_audio, self.settings(), self.speed, self.stream)


def without_boilerplate(instruction: str) -> str:
    """What is left for the model when a client's standing instruction is taken out."""
    return instruction.replace(_BOILERPLATE, "").strip()


def not_taken(setting: object) -> RefusalError:
    """For a field that is another model's. The library's own error would offer settings that are no fields."""
    name = FIELDS.get(str(setting), str(setting))
    return RefusalError(400, f"This server's model does not take {name}. Leave it out.", name)


def read_data_url(url: str) -> bytes:
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise Error("ref_audio must be a base64 data URL. This server fetches no URLs and opens no paths.")
    try:
        return base64.b64decode(data.encode().translate(None, b" \t\r\n"), validate=True)
    except binascii.Error as error:
        raise Error(f"ref_audio is not valid base64: {error}.") from error

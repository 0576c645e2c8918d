"""What a prompt builder is given, and what it gives: the base of every stepwise speech family's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ...artifacts.errors import Error, unknown
from ...artifacts.manifest import Decoder, Plan, Prompt
from ..settings.kinds import FrameValues, PromptFields
from ..settings.reading import names_of, read, rules_of
from ..text.tokenizer import Tokenizer
from ..voice import Voice

FIELDS = tuple(rules_of(PromptFields))
TEXT_SETTINGS = names_of(FrameValues, text_only=True)
_FRAME_RATE = 12.5


@dataclass(frozen=True)
class Script:
    """What goes into one prompt. Codes are [frames, codebooks in use]."""

    text: str
    references: Sequence[Tensor] = ()  # voices to clone
    prefix: Tensor | None = None  # audio to continue; `text` then starts with its transcript
    fields: Mapping[str, str] = field(default_factory=dict)
    speaker: str | None = None  # as `find_speaker` gave it, unless it is the conditioning's
    turns: Sequence[Voice] = ()  # the voices of a model that clones by turns, which has no references or prefix
    streaming_text: bool | None = None


def _nearest_frames(seconds: float) -> int:
    return round(seconds * _FRAME_RATE)


def read_fields(given: Mapping[str, object], frames_in: Callable[[float], int] = _nearest_frames) -> dict[str, str]:
    """The prompt fields among some settings, as text. `duration` is `frames` in seconds."""
    values = read(PromptFields, given)
    fields = {name: getattr(values, name) for name in FIELDS if name != "duration"}
    if values.duration is not None:
        if values.frames is not None:
            raise Error("duration and frames both say how long to speak. Give one of them.")
        fields["frames"] = frames_in(values.duration)
    return {name: str(value) for name, value in fields.items() if value is not None}


def speaker_index(decoder: Decoder, name: str) -> int:
    for index, speaker in enumerate(decoder.speakers):
        if speaker.strip().casefold() == name.strip().casefold():
            return index
    raise unknown("speaker", name, decoder.speakers)


def keeps_speaker(plan: Plan) -> bool:
    """Whether a model that is given no voice goes by its speaker or its instruction, and not by an earlier chunk."""
    return plan.decoder.conditioned_by_speaker or bool(plan.prompt and plan.prompt.cloning == "none")


class SpeechPrompts(ABC):
    """Lays a script out as a model's prompt. Any thread may call it."""

    fields: tuple[str, ...] = ()  # those of FIELDS that this family takes
    reads_numbers = False  # if so, normalize="auto" leaves it numbers, dates, money and abbreviations as they are

    def __init__(self, decoder: Decoder, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self.decoder = decoder
        self.ids = prompt.ids
        self.special_tokens = prompt.special_tokens
        self.cloning = prompt.cloning
        self.tokenizer = tokenizer

    @property
    def settings(self) -> tuple[str, ...]:
        """Those that a text prompt adds to the loop's."""
        return (*TEXT_SETTINGS, *self.fields)

    @property
    def follows_instructions(self) -> bool:
        return "instruction" in self.fields

    @abstractmethod
    def rows(self, script: Script) -> Tensor:
        """The prompt, int64 [rows, columns]."""

    def tape(self, script: Script) -> Tensor | None:
        """int64 [frames, taped columns]: what joins each frame's codes in the next row, if the plan has a tape."""
        return None

    def frames_in(self, seconds: float) -> int:
        """The frames that `duration` asks for."""
        return _nearest_frames(seconds)

    def streams_text(self, script: Script) -> bool:
        """Whether a text can grow while it is spoken: all of its tape but the last entry starts any longer text's."""
        return False

    def heard(self, script: Script) -> Tensor | None:
        """Codes that the codec must decode, unheard, before the new frames."""
        return script.prefix

    def voice_row(self, script: Script) -> int:
        """The row before which a voice's embedding goes, if the plan is conditioned by that."""
        return 0

    def neutral(self, script: Script) -> Script | None:
        """Guidance's neutral branch, unless the caller gives one. None is the script with a plain instruction."""
        return None

    def most_frames(self, script: Script) -> int | None:
        """The limit on a chunk's frames, unless the caller gives one. None is several times what its text takes."""
        return None

    def find_speaker(self, name: str) -> str:
        """The model's own spelling of a speaker's name."""
        return self.decoder.speakers[speaker_index(self.decoder, name)]

    def speaker_tag(self, text: str) -> str:
        """The tag at a text's start that says whose it is, if the family has such tags."""
        return ""

    def cannot_clone(self) -> Error:
        speakers = ", ".join(self.decoder.speakers)
        cure = f"Choose a speaker from: {speakers}." if speakers else "Describe the voice in an instruction."
        return Error(f"This checkpoint cannot clone a voice from a clip. {cure}")

"""What a prompt builder is given, and what it gives: the base of every stepwise speech family's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Decoder, Prompt
from ..settings.kinds import FrameValues, PromptFields
from ..settings.reading import names_of, read, rules_of
from ..text.tokenizer import Tokenizer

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


def read_fields(given: Mapping[str, object]) -> dict[str, str]:
    """The prompt fields among some settings, as text. `duration` is `frames` in seconds."""
    values = read(PromptFields, given)
    fields = {name: getattr(values, name) for name in FIELDS if name != "duration"}
    if values.duration is not None:
        if values.frames is not None:
            raise Error("duration and frames both say how long to speak. Give one of them.")
        fields["frames"] = round(values.duration * _FRAME_RATE)
    return {name: str(value) for name, value in fields.items() if value is not None}


class SpeechPrompts(ABC):
    """Lays a script out as a model's prompt. Any thread may call it."""

    fields: tuple[str, ...] = ()  # those of FIELDS that this family takes
    reads_numbers = False  # if so, normalize="auto" leaves it numbers, dates, money and abbreviations as they are

    def __init__(self, decoder: Decoder, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self.decoder = decoder
        self.ids = prompt.ids
        self.tokenizer = tokenizer

    @property
    def settings(self) -> tuple[str, ...]:
        """Those that a text prompt adds to the loop's."""
        return (*TEXT_SETTINGS, *self.fields)

    @abstractmethod
    def rows(self, script: Script) -> Tensor:
        """The prompt, int64 [rows, columns]."""

    def tape(self, script: Script) -> Tensor | None:
        """int64 [frames, taped columns]: what joins each frame's codes in the next row, if the plan has a tape."""
        return None

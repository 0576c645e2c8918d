"""Text, voices and fields to a speech model's prompt rows, for each family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Decoder, Prompt
from ..settings.kinds import FrameValues, PromptFields
from ..settings.reading import names_of, read, rules_of
from ..text.tokenizer import Tokenizer

Piece = str | int | Tensor  # text to encode, a special id, or finished rows
_FRAME_RATE = 12.5
_LABELS = {
    "instruction": "Instruction",
    "frames": "Tokens",
    "quality": "Quality",
    "sound_event": "Sound Event",
    "ambient_sound": "Ambient Sound",
    "language": "Language",
}
FIELDS = tuple(rules_of(PromptFields))
_TEXT_SETTINGS = names_of(FrameValues, text_only=True)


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
    fields = {name: getattr(values, name) for name in _LABELS}
    if values.duration is not None:
        if values.frames is not None:
            raise Error("duration and frames both say how long to speak. Give one of them.")
        fields["frames"] = round(values.duration * _FRAME_RATE)
    return {name: str(value) for name, value in fields.items() if value is not None}


class SpeechPrompts(ABC):
    """Lays a script out as a MOSS model's prompt rows. `settings` are those that a text prompt adds to the loop's."""

    settings: tuple[str, ...] = (*_TEXT_SETTINGS, *FIELDS)

    def __init__(self, decoder: Decoder, prompt: Prompt, tokenizer: Tokenizer) -> None:
        assert decoder.frames is not None
        self._ids = prompt.ids
        self._encode = tokenizer.encode
        self._pad = decoder.frames.pad_code
        self._columns = len(decoder.columns)

    def rows(self, script: Script) -> Tensor:
        start = self._ids["im_start"]
        end = self._ids["im_end"]
        user = ["user\n", "<user_inst>\n- Reference(s):\n", *self._references(script.references)]
        user += [self._fields(script.fields), script.text, "\n</user_inst>"]
        pieces = [start, *user, end, "\n", start, "assistant\n", self._ids["audio_start"]]
        if script.prefix is not None:
            pieces.append(self._frames("audio_assistant_slot", script.prefix))
        return torch.cat([self._as_rows(piece) for piece in self._grouped(pieces)])

    @abstractmethod
    def _references(self, references: Sequence[Tensor]) -> list[Piece]: ...

    def _fields(self, fields: Mapping[str, str]) -> str:
        return "".join(f"\n- {label}:\n{fields.get(name, 'None')}" for name, label in _LABELS.items()) + "\n- Text:\n"

    def _grouped(self, pieces: list[Piece]) -> list[Piece]:
        """Each string that this returns is encoded by itself. Joined, they would give other ids."""
        return pieces

    def _clip(self, codes: Tensor) -> list[Piece]:
        return [self._ids["audio_start"], self._frames("audio_user_slot", codes), self._ids["audio_end"]]

    def _frames(self, slot: str, codes: Tensor) -> Tensor:
        rows = self._text_rows([self._ids[slot]] * len(codes))
        rows[:, 1 : 1 + codes.shape[1]] = codes
        return rows

    def _as_rows(self, piece: Piece) -> Tensor:
        if isinstance(piece, Tensor):
            return piece
        return self._text_rows(self._encode(piece) if isinstance(piece, str) else [piece])

    def _text_rows(self, ids: list[int]) -> Tensor:
        rows = torch.full((len(ids), self._columns), self._pad)
        rows[:, 0] = torch.tensor(ids, dtype=torch.int64)
        return rows


class NanoPrompts(SpeechPrompts):
    """One reference at most, and every field left at None."""

    settings = _TEXT_SETTINGS

    def _references(self, references: Sequence[Tensor]) -> list[Piece]:
        if len(references) > 1:
            raise Error("MOSS-TTS-Nano takes one voice. Give a single clip.")
        return self._clip(references[0]) if references else ["None"]


class LocalPrompts(SpeechPrompts):
    """Numbered speakers, fields as they are given, and all text between two special ids encoded as one string."""

    def _references(self, references: Sequence[Tensor]) -> list[Piece]:
        pieces: list[Piece] = []
        for number, codes in enumerate(references, start=1):
            pieces += ["\n" if pieces else "", f"[S{number}]:\n", *self._clip(codes)]
        return pieces or ["None"]

    def _grouped(self, pieces: list[Piece]) -> list[Piece]:
        runs = groupby(pieces, key=lambda piece: isinstance(piece, str))
        return [piece for is_text, run in runs for piece in (["".join(map(str, run))] if is_text else run)]


class LocalV15Prompts(SpeechPrompts):
    """References one after another, and trimmed fields."""

    def _references(self, references: Sequence[Tensor]) -> list[Piece]:
        return [piece for codes in references for piece in self._clip(codes)] or ["None"]

    def _fields(self, fields: Mapping[str, str]) -> str:
        return super()._fields({name: value.strip() for name, value in fields.items() if value.strip()})


BUILDERS: dict[str, type[SpeechPrompts]] = {
    "moss-tts-nano": NanoPrompts,
    "moss-tts-local": LocalPrompts,
    "moss-tts-local-v1.5": LocalV15Prompts,
}

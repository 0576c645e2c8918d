"""Text, voices and fields to the prompt rows of each MOSS model."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...artifacts.errors import Error
from ..text.languages import language_name
from .speech import FIELDS, Script, SpeechPrompts


class _Clip(NamedTuple):
    slot_id: int  # in column 0 of each of its rows
    codes: Tensor  # [frames, n_vq]


Piece = str | int | _Clip  # text to encode, a special id, or frames
_LABELS = {
    "instruction": "Instruction",
    "frames": "Tokens",
    "quality": "Quality",
    "sound_event": "Sound Event",
    "ambient_sound": "Ambient Sound",
    "language": "Language",
}


class MossPrompts(SpeechPrompts):
    """The chat turn that all three models share. Column 0 is text, and the others are codebooks."""

    fields = FIELDS

    def rows(self, script: Script) -> Tensor:
        start = self.ids["im_start"]
        end = self.ids["im_end"]
        user = ["user\n", "<user_inst>\n- Reference(s):\n", *self._references(script.references)]
        user += [self._fields(script.fields), script.text, "\n</user_inst>"]
        pieces = [start, *user, end, "\n", start, "assistant\n", self.ids["audio_start"]]
        if script.prefix is not None:
            pieces.append(_Clip(self.ids["audio_assistant_slot"], script.prefix))
        return self._laid_out(self._grouped(pieces))

    @abstractmethod
    def _references(self, references: Sequence[Tensor]) -> list[Piece]: ...

    def _fields(self, fields: Mapping[str, str]) -> str:
        return "".join(f"\n- {label}:\n{fields.get(name, 'None')}" for name, label in _LABELS.items()) + "\n- Text:\n"

    def _grouped(self, pieces: list[Piece]) -> list[Piece]:
        """Each string that this returns is encoded by itself. Joined, they would give other ids."""
        return pieces

    def _clip(self, codes: Tensor) -> list[Piece]:
        return [self.ids["audio_start"], _Clip(self.ids["audio_user_slot"], codes), self.ids["audio_end"]]

    def _laid_out(self, pieces: list[Piece]) -> Tensor:
        """[rows, 1 + codebooks]. It is filled as one array, since this lies on the path to the first audio."""
        ids: list[int] = []
        clips: dict[int, Tensor] = {}  # by first row
        for piece in pieces:
            if isinstance(piece, _Clip):
                clips[len(ids)] = piece.codes
                ids += [piece.slot_id] * len(piece.codes)
            else:
                ids += self.tokenizer.encode(piece) if isinstance(piece, str) else [piece]
        assert self.decoder.frames is not None
        rows = np.full((len(ids), len(self.decoder.columns)), self.decoder.frames.pad_code, np.int64)
        rows[:, 0] = ids
        for start, codes in clips.items():
            rows[start : start + len(codes), 1 : 1 + codes.shape[1]] = codes.numpy(force=True)
        return torch.from_numpy(rows)


class NanoPrompts(MossPrompts):
    """One reference at most, and every field left at None."""

    fields = ()

    def _references(self, references: Sequence[Tensor]) -> list[Piece]:
        if len(references) > 1:
            raise Error("MOSS-TTS-Nano takes one voice. Give a single clip.")
        return self._clip(references[0]) if references else ["None"]


class LocalPrompts(MossPrompts):
    """Numbered speakers, fields as they are given, and all text between two special ids encoded as one string."""

    reads_numbers = True

    def _references(self, references: Sequence[Tensor]) -> list[Piece]:
        pieces: list[Piece] = []
        for number, codes in enumerate(references, start=1):
            pieces += ["\n" if pieces else "", f"[S{number}]:\n", *self._clip(codes)]
        return pieces or ["None"]

    def _grouped(self, pieces: list[Piece]) -> list[Piece]:
        runs = groupby(pieces, key=lambda piece: isinstance(piece, str))
        return [piece for is_text, run in runs for piece in (["".join(map(str, run))] if is_text else run)]


class LocalV15Prompts(MossPrompts):
    """References one after another, trimmed fields, and a language by its English name."""

    reads_numbers = True

    def _references(self, references: Sequence[Tensor]) -> list[Piece]:
        return [piece for codes in references for piece in self._clip(codes)] or ["None"]

    def _fields(self, fields: Mapping[str, str]) -> str:
        trimmed = {name: value.strip() for name, value in fields.items() if value.strip()}
        if "language" in trimmed:
            trimmed["language"] = language_name(trimmed["language"])
        return super()._fields(trimmed)

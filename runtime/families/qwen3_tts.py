"""Text, speakers and voices to Qwen3-TTS's rows, in which a text id stands beside each frame or control id."""

import numpy as np
import torch
from torch import Tensor

from ...artifacts.errors import Error, UnknownError, unknown
from ..text.languages import language_name
from ..text.scripts import one_line
from ..voice import Voice
from .speech import Script, SpeechPrompts

_ROLE = 3  # the ids of "<|im_start|>assistant\n"
_ANY_LANGUAGE = "auto"


class Qwen3TtsPrompts(SpeechPrompts):
    """A prompt is an opening, and then the text and the frames: in turn, or in the streaming layout side by side."""

    fields = ("instruction", "language")
    reads_numbers = True

    @property
    def settings(self) -> tuple[str, ...]:
        return (*super().settings, "streaming_text")

    @property
    def follows_instructions(self) -> bool:
        return bool(self.ids["follows_instructions"])

    def rows(self, script: Script) -> Tensor:
        ids = self.ids
        opening = self._opening(script)
        text = self._text(script)
        reference = self.heard(script)
        frames = self._paired([0], [ids["bos"]])
        if reference is not None:
            frames = np.concatenate((frames, np.pad(reference.numpy(), ((0, 0), (0, 1)))))
        frames[:, -1] = ids["text_pad"]
        parts = [opening, self._paired([ids["text_bos"]], [ids["pad"]])]
        if self.streams_text(script):
            frames[: len(text), -1] = text[: len(frames)]
        else:
            parts.append(self._paired(text, [ids["pad"]] * len(text)))
        return torch.from_numpy(np.concatenate((*parts, frames)))

    def tape(self, script: Script) -> Tensor | None:
        if not self.streams_text(script):
            return None
        reference = self.heard(script)
        in_prompt = 1 + (0 if reference is None else len(reference))
        return torch.tensor(self._text(script)[in_prompt:], dtype=torch.int64).view(-1, 1)

    def streams_text(self, script: Script) -> bool:
        """By default a checkpoint that clones does, and the others take their text first."""
        return self.cloning != "none" if script.streaming_text is None else script.streaming_text

    def heard(self, script: Script) -> Tensor | None:
        voice = _voice(script)
        return voice.codes if voice and voice.transcript is not None else None

    def voice_row(self, script: Script) -> int:
        """A voice's embedding stands where a speaker's row would."""
        return len(self._opening(script))

    def _opening(self, script: Script) -> np.ndarray:
        """The instruction, the role, the language and any speaker."""
        ids = self.ids
        speaker = script.speaker or next(iter(self._named("speaker.")), None)
        language = self._language(script, speaker)
        controls = (
            [ids["nothink"], ids["think_bos"]] if language is None else [ids["think"], ids["think_bos"], language]
        )
        controls.append(ids["think_eos"])
        if speaker is not None:
            controls.append(ids[f"speaker.{speaker}"])
        lead = self._instruction(script) + self.tokenizer.encode("<|im_start|>assistant\n")[:_ROLE]
        return np.concatenate((self._paired(lead, []), self._paired([ids["text_pad"]] * len(controls), controls)))

    def _text(self, script: Script) -> list[int]:
        voice = _voice(script)
        transcript = one_line(voice.transcript) if voice and voice.transcript is not None else ""
        return [*self.tokenizer.encode(transcript), *self.tokenizer.encode(script.text.strip()), self.ids["text_eos"]]

    def _instruction(self, script: Script) -> list[int]:
        instruction = script.fields.get("instruction", "")
        if not instruction.strip():
            return []
        if not self.follows_instructions:
            error = UnknownError(
                "This checkpoint cannot follow an instruction. Leave it out, or build one of those that can: "
                "Qwen3-TTS-12Hz-1.7B-CustomVoice and Qwen3-TTS-12Hz-1.7B-VoiceDesign."
            )
            error.what = "setting"
            error.name = "instruction"
            raise error
        return self.tokenizer.encode(f"<|im_start|>user\n{instruction}<|im_end|>\n")

    def _language(self, script: Script, speaker: str | None) -> int | None:
        """Its control id. A speaker with a dialect keeps that for Chinese, and where no language is named."""
        asked = script.fields.get("language", "").strip() or _ANY_LANGUAGE
        name = asked.lower()
        if name != _ANY_LANGUAGE and f"language.{name}" not in self.ids:
            name = language_name(asked).lower()
            if f"language.{name}" not in self.ids:
                raise unknown("language", asked, [_ANY_LANGUAGE, *self._named("language.")])
        dialect = self.ids.get(f"dialect.{speaker}") if name in ("chinese", _ANY_LANGUAGE) else None
        return self.ids.get(f"language.{name}") if dialect is None else dialect

    def _named(self, kind: str) -> list[str]:
        return [key.removeprefix(kind) for key in self.ids if key.startswith(kind)]

    def _paired(self, text: list[int], controls: list[int]) -> np.ndarray:
        """[rows, columns]: a row for each text id, of which the first have a control id too."""
        assert self.decoder.frames is not None
        rows = np.full((len(text), len(self.decoder.columns)), self.decoder.frames.pad_code, np.int64)
        rows[:, -1] = text
        rows[: len(controls), 0] = controls
        return rows


def _voice(script: Script) -> Voice | None:
    if len(script.turns) > 1:
        raise Error("Qwen3-TTS takes one voice. Give a single clip.")
    voice = next(iter(script.turns), None)
    if voice and voice.embedding is None and voice.transcript is None:
        raise Error("This voice has codes alone. Encode its clip with this bundle, or give its transcript.")
    return voice

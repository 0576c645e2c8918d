"""A conversation to CSM's rows: each earlier turn's speaker, words and frames, and then the words to say."""

import re

import numpy as np
import torch
from torch import Tensor

from ...artifacts.errors import Error
from ..text.scripts import one_line
from .speech import Script, SpeechPrompts

_NUMBER = re.compile(r"[0-9]{1,6}")
_TAG = re.compile(rf"\s*\[({_NUMBER.pattern})\]\s*")


class CsmPrompts(SpeechPrompts):
    """A transcript or a text that starts with a tag, such as `[1]`, is that speaker's. Any other is the request's."""

    reads_numbers = True

    def rows(self, script: Script) -> Tensor:
        frames = self.decoder.frames
        assert frames is not None
        speaker = script.speaker or "0"
        parts = []
        for turn in script.turns:
            if turn.transcript is None:
                raise Error(
                    "CSM takes a clip as an earlier turn, with the words that it says. Give the transcript too."
                )
            # One more frame, of the stop, ends the turn.
            spoken = np.pad(turn.codes.numpy(), ((0, 1), (0, 1)), constant_values=frames.stop.id)
            spoken[:, -1] = frames.slot_id
            parts += [self._words(one_line(turn.transcript), speaker), spoken]
        return torch.from_numpy(np.concatenate((*parts, self._words(script.text, speaker))))

    def find_speaker(self, name: str) -> str:
        """A fine-tune may have taught it any number."""
        if not _NUMBER.fullmatch(name.strip()):
            raise Error(f"Unknown speaker {name!r}. CSM's are numbers: choose from 0, 1, or those of your fine-tune.")
        return name.strip()

    def speaker_tag(self, text: str) -> str:
        tag = _TAG.match(text)
        return f"[{tag[1]}]" if tag else ""

    def _words(self, text: str, speaker: str) -> np.ndarray:
        assert self.decoder.frames is not None
        tag = _TAG.match(text)
        said = f"[{tag[1]}]{text[tag.end() :]}" if tag else f"[{speaker}]{text}"
        ids = self.tokenizer.encode(self.special_tokens["bos_token"] + said + self.special_tokens["eos_token"])
        rows = np.full((len(ids), len(self.decoder.columns)), self.decoder.frames.pad_code, np.int64)
        rows[:, -1] = ids
        return rows

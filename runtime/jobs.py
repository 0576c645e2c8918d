"""A prompt and its settings as the requests that produce it: one, or one for each chunk of a long text."""

import torch
from torch import Tensor

from ..artifacts.errors import Error
from ..artifacts.manifest import Decoder
from .chunking import is_speakable, pause_after, split_text
from .engine import Run
from .prompts import NanoPrompts
from .settings import Settings
from .slots import Request
from .tokenizer import Tokenizer
from .voice import Voice


class Job:
    """Prompt rows, run once. The caller appends each request's finished run to `runs` before it takes the next."""

    def __init__(self, settings: Settings, prompts: list[Tensor]) -> None:
        self.settings, self._prompts = settings, prompts
        self.runs: list[Run] = []
        self.prefix: Tensor | None = None  # codes that the audio continues
        self.pauses: list[float] = []  # seconds of silence after each run but the last
        for rows in prompts:
            _check_length(settings.decoder, rows)

    @property
    def finish_reason(self) -> str | None:
        """None until the end. A job that lost anything to a limit ends with `length`, whichever run it was."""
        reasons = [run.finish_reason for run in self.runs]
        if "error" in reasons:
            return "error"
        if len(reasons) < len(self._prompts) or None in reasons:
            return None
        return "length" if "length" in reasons else "stop"

    def next_request(self) -> Request:
        return self.settings.request(self._prompts[len(self.runs)], part=len(self.runs))

    def frames(self, run: Run, start: int = 0) -> Tensor:
        """A run's codes [frames, n_vq] from frame `start` on. The step that decides to stop gives no frame."""
        depth, steps = self.settings.depth, run.drawn[start : len(run.drawn) - (run.finish_reason == "stop")]
        return torch.tensor([codes[1:depth] for codes in steps], dtype=torch.int64).view(-1, depth - 1)


class SpeechJob(Job):
    """Text to speak. All chunks have the same voice; if none is given, the first chunk is the others' reference."""

    def __init__(
        self, settings: Settings, builder: NanoPrompts, tokenizer: Tokenizer, text: str, voice: Voice | None
    ) -> None:
        if not is_speakable(text):
            raise Error("The text has nothing to say. Give at least one letter or digit.")
        self._builder, self._voice = builder, voice
        self.chunks = split_text(text, lambda piece: len(tokenizer.encode(piece)), settings.given["max_text_tokens"])
        reference = None if voice is None else voice.codes[:, : settings.depth - 1].cpu()
        transcript = None if voice is None else voice.transcript
        super().__init__(settings, [builder.rows(chunk, reference, transcript) for chunk in self.chunks])
        self.prefix = None if transcript is None else reference
        self.pauses = [pause_after(chunk) for chunk in self.chunks[:-1]]

    def next_request(self) -> Request:
        part = len(self.runs)
        if part and self._voice is None:
            # The reference may have half of the room that the prompt leaves; the new frames need the rest.
            room = (self.settings.decoder.context - len(self._prompts[part]) - 2) // 2
            if len(reference := self.frames(self.runs[0])[: max(room, 0)]):
                return self.settings.request(self._builder.rows(self.chunks[part], reference), part)
        return super().next_request()


def check_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise Error(f"{what} must be a string, not {type(text).__name__}.")
    if not text.strip():
        raise Error(f"{what} is empty. Give at least one word.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{what} is not valid Unicode at character {error.start}. Pass it as UTF-8.") from error
    return text


def check_rows(decoder: Decoder, prompt: object) -> Tensor:
    """Return a prompt tensor as [rows, columns] on the host."""
    columns = len(decoder.columns)
    wanted = f"[rows, {columns}]" if decoder.frames else "[tokens]"
    if not isinstance(prompt, Tensor) or prompt.dtype != torch.int64:
        raise Error(
            f"A prompt is text or an int64 tensor {wanted}, not {getattr(prompt, 'dtype', type(prompt).__name__)}."
        )
    rows = prompt.cpu()[:, None] if prompt.dim() == 1 else prompt.cpu()
    if rows.dim() != 2 or rows.shape[1] != columns:
        raise Error(f"A prompt tensor must have the shape {wanted}, not {list(prompt.shape)}.")
    outside = ((rows < 0) | (rows >= torch.tensor(decoder.columns))).nonzero()
    if len(outside):
        row, column = outside[0].tolist()
        raise Error(
            f"Prompt row {row} holds {rows[row, column]}, outside 0 to {decoder.columns[column] - 1}. Correct it."
        )
    return rows


def _check_length(decoder: Decoder, rows: Tensor) -> None:
    if not len(rows):
        raise Error("The prompt is empty. Give at least one token.")
    if len(rows) > decoder.context:
        what = "the text or the voice clip" if decoder.frames else "it"
        raise Error(
            f"The prompt has {len(rows)} rows, more than this bundle's context of {decoder.context}. "
            f"Shorten {what}, or rebuild with a larger --context."
        )

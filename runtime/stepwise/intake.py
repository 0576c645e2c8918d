"""What a caller passes, checked and turned into jobs. Whatever can be refused is refused here, before any work."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, check_count, unknown
from ...artifacts.manifest import Decoder, Prompt
from ..audio import Clip
from ..execution.variants import Variants
from ..families.chat import ChatPrompts
from ..families.moss import BUILDERS, FIELDS, Script, SpeechPrompts, read_fields
from ..scheduling.jobs import Branches, Job
from ..text.chunking import is_speakable, pause_after, split_text
from ..text.tokenizer import open_tokenizer
from ..voice import Voice, is_saved_voice
from .settings import FRAME_SETTINGS, TOKEN_SETTINGS, Settings

Encode = Callable[[Clip], Voice]
PLAIN = "Speak in a plain, neutral voice."  # the neutral branch's instruction, unless the caller gives another
_MOST_CANDIDATES = 1024
_SPARE_FRAMES = 125  # 10 s
_FRAMES_A_TOKEN = 12  # about a second


class Intake:
    def __init__(self, bundle: Bundle, prompt: Prompt, variants: Variants) -> None:
        self._plan = plan = bundle.manifest.plan
        self._variants = variants
        path = None if prompt.tokenizer_file is None else bundle.file(prompt.tokenizer_file)
        self.tokenizer = open_tokenizer(prompt, path, plan.decoder.columns[0])
        self._builder: SpeechPrompts | ChatPrompts
        if plan.decoder.frames is None:
            self._builder = ChatPrompts(prompt, self.tokenizer)
            self._valid = TOKEN_SETTINGS
        elif prompt.builder in BUILDERS:
            self._builder = BUILDERS[prompt.builder](plan.decoder, prompt, self.tokenizer)
            self._valid = FRAME_SETTINGS
        else:
            raise Error(f"This bundle has {prompt.builder} prompts, which this framekiln lacks. Upgrade it.")

    def jobs(self, prompt: object, given: Mapping[str, Any], encode: Encode) -> list[Job]:
        """One job for each of the `n` candidates."""
        settings = Settings.check(self._plan, given, (*self._valid, *self._builder.settings), self._variants)
        count = check_count("n", settings.given.get("n", 1), 1, _MOST_CANDIDATES)
        if not isinstance(prompt, str):
            job = self._rows_job(prompt, settings, given)
        elif isinstance(self._builder, ChatPrompts):
            rows = self._builder.rows(check_text("The text", prompt), *map(given.get, self._builder.settings))
            job = Job(settings, [[rows]])
        else:
            job = self._speech_job(self._builder, normalised(prompt, given.get("normalize")), settings, encode)
            if given.get("max_frames") is None and not self._plan.decoder.suppress_stop:
                job.budgets = [self._budget(text, settings) for text in job.texts]
        for branches in job.prompts:
            for rows in branches:
                check_length(settings, rows)
        return [replace(job, candidate=candidate, runs=[]) for candidate in range(count)]

    def _budget(self, text: str, settings: Settings) -> int:
        """The default limit on a chunk's frames: several times what saying it takes, for a model that never stops."""
        asked = int(read_fields(settings.given).get("frames", 0))
        ample = _SPARE_FRAMES + max(_FRAMES_A_TOKEN * len(self.tokenizer.encode(text)), 2 * asked, settings.min_steps)
        return min(settings.max_steps, ample)

    def _rows_job(self, prompt: object, settings: Settings, given: Mapping[str, Any]) -> Job:
        unused = [name for name in self._builder.settings if given.get(name) is not None]
        if unused:
            raise Error(f"{unused[0]} applies to a text prompt, and this prompt is already rows. Leave it out.")
        branches = [check_rows(settings.decoder, prompt)]
        if settings.guided:
            neutral = given.get("neutral")
            if not isinstance(neutral, Tensor):
                raise Error("Guiding prompt rows needs `neutral`, a second tensor of prompt rows.")
            branches.append(check_rows(settings.decoder, neutral))
        return Job(settings, [_distinct(branches)])

    def _speech_job(self, builder: SpeechPrompts, text: str, settings: Settings, encode: Encode) -> Job:
        """All chunks have the same voice; if none is given, the first chunk is the others' reference."""
        if not is_speakable(text):
            raise Error("The text has nothing to say. Give at least one letter or digit.")
        given = settings.given
        decoder = settings.decoder
        used = settings.depth - 1
        chunks = split_text(text, lambda piece: len(self.tokenizer.encode(piece)), given["max_text_tokens"])
        fields = read_fields(given)
        if len(chunks) > 1 and "frames" in fields:
            raise Error("A duration cannot be shared out among chunks of text. Set max_text_tokens to 0.")
        voices = resolve_voices(given.get("voice"), given.get("transcript"), encode)
        for voice in voices:
            voice.check(self._plan.codec, used, decoder.columns[1] - 1)
        codes = [voice.codes[:, :used].cpu() for voice in voices]
        transcript = voices[0].transcript if voices else None
        base = Script("", codes, None, fields) if transcript is None else Script(transcript, (), codes[0], fields)
        neutral = _neutral(builder, settings, base.text, len(chunks))

        def branches(chunk: int, reference: Tensor | None = None) -> Branches:
            references = base.references if reference is None else [reference]
            script = replace(base, text=base.text + chunks[chunk], references=references)
            return [builder.rows(script)] if neutral is None else [builder.rows(script), neutral(script)]

        prompts = [branches(chunk) for chunk in range(len(chunks))]
        if len(chunks) == 1:
            prompts = [_distinct(prompts[0])]
        pauses = [pause_after(chunk) for chunk in chunks[:-1]]
        in_voice = None if voices else branches
        return Job(settings, prompts, prefix=base.prefix, texts=chunks, pauses=pauses, in_voice=in_voice)


def normalised(text: str, normalize: object) -> str:
    check_text("The text", text)
    if normalize is None:
        return text
    if not callable(normalize):
        raise Error(f"normalize must be a function from text to text, not {normalize!r}.")
    try:
        rewritten = normalize(text)
    except Exception as error:  # the caller's own code, which must not stop the other requests of a batch
        raise Error(f"normalize failed on this text: {error!r}.") from error
    return check_text("What normalize gave", rewritten)


def _neutral(builder: SpeechPrompts, settings: Settings, lead: str, chunks: int) -> Callable[[Script], Tensor] | None:
    """How to get the neutral branch's rows from the conditional script. `lead` is the transcript before its text."""
    if not settings.guided:
        return None
    neutral = settings.given.get("neutral")
    if neutral is None and "instruction" not in builder.settings:
        raise Error(
            "This model has no instruction for guidance to strengthen. Leave guidance out, or in Python give "
            "`neutral`, a second prompt."
        )
    if neutral is None or isinstance(neutral, Mapping):
        changes = {"instruction": PLAIN} if neutral is None else neutral
        allowed = [name for name in FIELDS if name in builder.settings]
        stray = [name for name in changes if name not in allowed]
        if stray:
            raise unknown("prompt field in neutral:", stray[0], allowed)
        fields = read_fields({**settings.given, **changes})
        return lambda script: builder.rows(replace(script, fields=fields))
    if chunks > 1:
        raise Error("A neutral text or tensor cannot follow a text that is cut into chunks. Set max_text_tokens to 0.")
    if isinstance(neutral, str):
        text = lead + check_text("neutral", neutral)
        fields = read_fields({**settings.given, "instruction": None})
        return lambda script: builder.rows(replace(script, text=text, fields=fields))
    return lambda _: check_rows(settings.decoder, neutral)


def _distinct(branches: Branches) -> Branches:
    """Guidance between equal prompts changes nothing, so it need not run."""
    return branches[:1] if torch.equal(branches[0], branches[-1]) else branches


def resolve_voices(voice: Any, transcript: object, encode: Encode) -> list[Voice]:
    """Voices to clone, or one with a transcript to continue. Each is given as a clip, a `Voice` or its file."""
    voices = []
    for item in voice if isinstance(voice, list) else [] if voice is None else [voice]:
        if isinstance(item, str | os.PathLike) and is_saved_voice(item):
            item = Voice.load(item)
        voices.append(item if isinstance(item, Voice) else encode(item))
    if transcript is not None:
        if not voices:
            raise Error("A transcript says what a voice clip says, and there is no clip. Give a voice too.")
        voices[0] = replace(voices[0], transcript=check_text("The transcript", transcript))
    if len(voices) > 1 and any(voice.transcript is not None for voice in voices):
        raise Error("A voice with a transcript is continued, and only one can be. Give one voice, or no transcripts.")
    return voices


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
        found = getattr(prompt, "dtype", type(prompt).__name__)
        raise Error(f"A prompt is text or an int64 tensor {wanted}, not {found}.")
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


def check_length(settings: Settings, rows: Tensor) -> None:
    decoder = settings.decoder
    if not len(rows):
        raise Error("The prompt is empty. Give at least one token.")
    if len(rows) > decoder.context:
        what = "the text or the voice clip" if decoder.frames else "it"
        raise Error(
            f"The prompt has {len(rows)} rows, more than this bundle's context of {decoder.context}. "
            f"Shorten {what}, or run: {settings.variants.rebuild} --context {1 << len(rows).bit_length()}"
        )

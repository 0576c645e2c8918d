"""What a caller passes, checked and turned into jobs. Whatever can be refused is refused here, before any work."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, unknown
from ...artifacts.manifest import Codec, Decoder, Prompt
from ..audio import Clip, read_clip
from ..codecs.protocol import AudioCodec
from ..effects import Effects
from ..execution.variants import Variants
from ..families.builders import find_builder
from ..families.chat import ChatPrompts
from ..families.speech import FIELDS, Script, SpeechPrompts, read_fields
from ..scheduling.jobs import Branches
from ..scheduling.protocols import Sink
from ..scheduling.requests import ScheduledRequest
from ..scheduling.sinks import AudioSink, CodesSink
from ..settings.kinds import FrameValues, TokenValues
from ..text.checks import check_text
from ..text.chunking import split_text
from ..text.chunks import MOST_LEADING, Chunk
from ..text.languages import language_code
from ..text.normalizer import Needs
from ..text.reading import read_text
from ..text.scripts import after_transcript, one_line, unwrapped
from ..text.sentences import Passage, whole_sentences
from ..text.tokenizer import open_tokenizer
from ..voice import Encode, resolve_voices
from .engine import Run
from .jobs import ChunkPrompt, StepwiseJob, TextSink
from .settings import FRAME_SETTINGS, TOKEN_SETTINGS, Settings

PLAIN = "Speak in a plain, neutral voice."  # the neutral branch's instruction, unless the caller gives another
_SPARE_FRAMES = 125  # 10 s
_FRAMES_A_TOKEN = 12  # about a second
_VOICE_MARKERS = 16  # rows around a reference
_LEAST_ROOM = 32  # rows. With less, a text is refused and not cut into single words.


class Intake:
    """The prompts of every family that the stepwise loop runs."""

    def __init__(self, bundle: Bundle, prompt: Prompt, variants: Variants) -> None:
        plan = bundle.manifest.plan
        self._plan = plan
        self._variants = variants
        path = None if prompt.tokenizer_file is None else bundle.file(prompt.tokenizer_file)
        self.tokenizer = open_tokenizer(prompt, path, plan.decoder.text_ids)
        self._builder: SpeechPrompts | ChatPrompts
        if plan.decoder.frames is None:
            self._builder = ChatPrompts(prompt, self.tokenizer)
            self._valid = TOKEN_SETTINGS
        else:
            self._builder = find_builder(prompt.builder)(plan.decoder, prompt, self.tokenizer)
            self._valid = FRAME_SETTINGS

    def requests(
        self, prompt: object, given: Mapping[str, object], encode: Encode, codec: AudioCodec | None, *, streamed: bool
    ) -> list[ScheduledRequest[Run]]:
        streamed = streamed and (codec is not None or self._plan.decoder.frames is None)  # codes come whole
        jobs = self.jobs(prompt, given, encode)
        return [ScheduledRequest(job, self._sink(job, codec, streamed), streamed=streamed) for job in jobs]

    def check(self, given: Mapping[str, object], encode: Encode) -> int:
        if callable(given.get("normalize")):  # the caller's own code is for real texts
            given = {**given, "normalize": "none"}
        return self.jobs("A", given, encode)[0].width

    def sentences(self, pieces: Iterable[str | None], given: Mapping[str, object]) -> Iterator[Passage | None]:
        return whole_sentences(pieces, language=language_code(read_fields(given).get("language")))

    def chunks(self, text: str, given: Mapping[str, object], encode: Encode) -> list[Chunk]:
        if isinstance(self._builder, ChatPrompts):
            self.jobs(text, given, encode)
            return []
        settings = Settings.check(self._plan, given, (*self._valid, *self._builder.settings), self._variants)
        base = self._base_script(settings, encode)
        chunks = self._chunks(self._builder, text, base, settings, given)
        _neutral(self._builder, settings, base.text, len(chunks))
        longest = max(chunks, key=lambda chunk: self._count(chunk.said))
        check_length(settings, self._builder.rows(replace(base, text=after_transcript(base.text, longest.said))))
        return chunks

    def prepare_clip(self, clip: Clip, codec: Codec, preprocess: bool | None) -> tuple[Tensor, None]:
        if preprocess:
            raise Error(f"{self._plan.family} takes a clip with its silences as they are. Leave out preprocess.")
        return read_clip(clip, codec, self._plan.decoder.context, level=codec.levels_clips), None

    def jobs(self, prompt: object, given: Mapping[str, object], encode: Encode) -> list[StepwiseJob]:
        """One job for each of the `n` candidates."""
        settings = Settings.check(self._plan, given, (*self._valid, *self._builder.settings), self._variants)
        if not isinstance(prompt, str):
            job = self._rows_job(prompt, settings, given)
        elif isinstance(self._builder, ChatPrompts):
            values = settings.values
            assert isinstance(values, TokenValues)
            rows = self._builder.rows(check_text("The text", prompt), values.system, values.chat, values.thinking)
            job = StepwiseJob(settings=settings, prompts=[[rows]])
        else:
            job = self._speech_job(self._builder, prompt, settings, given, encode)
            if given.get("max_frames") is None and not self._plan.decoder.suppress_stop:
                job.budgets = [self._budget(chunk.said, settings) for chunk in job.chunks]
        for branches in job.prompts:
            for rows in branches:
                check_length(settings, rows)
        return [replace(job, candidate=candidate, runs=[]) for candidate in range(settings.values.n)]

    def _sink(self, job: StepwiseJob, codec: AudioCodec | None, streamed: bool) -> Sink:
        if self._plan.decoder.frames is None:
            return TextSink(job, self.tokenizer, streamed=streamed)
        if codec is None:
            return CodesSink(job)
        return AudioSink(job, codec, prefix=job.prefix, mono=bool(job.settings.given.get("mono")))

    def _budget(self, text: str, settings: Settings) -> int:
        """The default limit on a chunk's frames: several times what saying it takes, for a model that never stops."""
        asked = int(read_fields(settings.given).get("frames", 0))
        ample = _SPARE_FRAMES + max(_FRAMES_A_TOKEN * self._count(text), 2 * asked, settings.min_steps)
        return min(settings.max_steps, ample)

    def _rows_job(self, prompt: object, settings: Settings, given: Mapping[str, object]) -> StepwiseJob:
        unused = [name for name in self._builder.settings if given.get(name) is not None]
        if unused:
            raise Error(f"{unused[0]} applies to a text prompt, and this prompt is already rows. Leave it out.")
        branches = [check_rows(settings.decoder, prompt)]
        if settings.guided:
            neutral = given.get("neutral")
            if not isinstance(neutral, Tensor):
                raise Error("Guiding prompt rows needs `neutral`, a second tensor of prompt rows.")
            branches.append(check_rows(settings.decoder, neutral))
        return StepwiseJob(settings=settings, prompts=[_distinct(branches)])

    def _count(self, text: str) -> int:
        return len(self.tokenizer.encode(unwrapped(text)))

    def _base_script(self, settings: Settings, encode: Encode) -> Script:
        """What all the chunks share. Its text is the transcript of a clip that they continue, if there is one."""
        values = settings.values
        assert isinstance(values, FrameValues)
        used = settings.n_vq
        fields = read_fields(settings.given)
        voices = resolve_voices(values.voice, values.transcript, encode)
        for voice in voices:
            voice.check(self._plan.codec, used, settings.rule.code_ids - 1)
        codes = [voice.codes[:, :used].cpu() for voice in voices]
        transcript = voices[0].transcript if voices else None
        if transcript is None:
            return Script("", codes, None, fields)
        return Script(one_line(transcript), (), codes[0], fields)

    def _chunks(
        self, builder: SpeechPrompts, text: str, base: Script, settings: Settings, given: Mapping[str, object]
    ) -> list[Chunk]:
        """A family with no budget of its own has its text cut to fit the context, unless it must stay whole."""
        values = settings.values
        assert isinstance(values, FrameValues)
        needs = Needs(not builder.reads_numbers, self.tokenizer.knows)
        reading = read_text(text, values.normalize, needs, language_code(base.fields.get("language")))
        stays_whole = "frames" in base.fields or isinstance(values.neutral, str | Tensor)
        if values.max_text_tokens or given.get("max_text_tokens") is not None or stays_whole:
            chunks = split_text(reading, self._count, values.max_text_tokens)
            if len(chunks) > 1 and "frames" in base.fields:
                raise Error("A duration cannot be shared out among chunks of text. Set max_text_tokens to 0.")
            return chunks

        def rows(piece: str) -> int:
            """Its tokens and its frames. A byte is said in about a frame."""
            return self._count(piece) + min(len(piece.encode()), settings.max_steps)

        room = settings.decoder.context - len(builder.rows(base))
        if room < _LEAST_ROOM:
            return split_text(reading, rows, 0)
        if not base.references and base.prefix is None:
            alone = len(reading.text) < 64 * room and len(list(reading.blocks())) == 1 and rows(reading.text) <= room
            room = room if alone else (room - _VOICE_MARKERS) // 2  # the rest is for the chunk that is their voice
        return split_text(reading, rows, room)

    def _speech_job(
        self, builder: SpeechPrompts, text: str, settings: Settings, given: Mapping[str, object], encode: Encode
    ) -> StepwiseJob:
        """All chunks have the same voice; if none is given, the first that is no mere title is the others'."""
        values = settings.values
        assert isinstance(values, FrameValues)
        base = self._base_script(settings, encode)
        chunks = self._chunks(builder, text, base, settings, given)
        neutral = _neutral(builder, settings, base.text, len(chunks))
        voiced = bool(base.references) or base.prefix is not None
        leading = chunks[: MOST_LEADING + 1]

        def lay_out(chunk: int, reference: Tensor | None = None) -> ChunkPrompt:
            references = base.references if reference is None else [reference]
            script = replace(base, text=after_transcript(base.text, chunks[chunk].said), references=references)
            branches = [builder.rows(script)] if neutral is None else [builder.rows(script), neutral(script)]
            return ChunkPrompt(branches, builder.tape(script))

        laid_out = [lay_out(chunk) for chunk in range(len(chunks))]
        prompts = [prompt.branches for prompt in laid_out]
        if len(chunks) == 1:
            prompts = [_distinct(prompts[0])]
        return StepwiseJob(
            settings=settings,
            prompts=prompts,
            tapes=[prompt.tape for prompt in laid_out],
            chunks=chunks,
            effects=Effects(values.speed, values.loudness),
            prefix=base.prefix,
            clones_first=not voiced,
            voice_chunk=next((index for index, chunk in enumerate(leading) if not chunk.brief), len(leading) - 1),
            in_voice=None if voiced else lay_out,
        )


def _neutral(builder: SpeechPrompts, settings: Settings, lead: str, chunks: int) -> Callable[[Script], Tensor] | None:
    """How to get the neutral branch's rows from the conditional script. `lead` is the transcript before its text."""
    if not settings.guided:
        return None
    neutral = settings.given.get("neutral")
    by_instruction = neutral is None or (isinstance(neutral, Mapping) and "instruction" in neutral)
    if by_instruction and "instruction" not in builder.settings:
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
        text = after_transcript(lead, check_text("neutral", neutral))
        fields = read_fields({**settings.given, "instruction": None})
        return lambda script: builder.rows(replace(script, text=text, fields=fields))
    return lambda _: check_rows(settings.decoder, neutral)


def _distinct(branches: Branches) -> Branches:
    """Guidance between equal prompts changes nothing, so it need not run."""
    return branches[:1] if torch.equal(branches[0], branches[-1]) else branches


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
        refusal = f"The prompt has {len(rows)} rows, more than this bundle's context of {decoder.context}."
        raise settings.variants.too_long(f"{refusal} Shorten {what}", len(rows))

"""A text and its voices, cut into chunks and laid out as a speech model's prompts."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from ....artifacts.errors import Error, unknown
from ....artifacts.manifest import Plan
from ...effects import Effects
from ...families.speech import FIELDS, Script, SpeechPrompts, keeps_speaker, read_fields
from ...settings.kinds import FrameValues, LayoutValues
from ...settings.reading import read
from ...text.checks import check_text
from ...text.chunking import split_text
from ...text.chunks import MOST_LEADING, Chunk
from ...text.languages import language_code
from ...text.normalizer import Needs
from ...text.reading import read_text
from ...text.scripts import after_transcript, one_line, unwrapped
from ...voice import Encode, Voice, resolve_voices
from ..conditions import condition_of, with_prefix
from ..jobs import VOICE_MARKERS, ChunkPrompt, StepwiseJob
from ..settings import Settings
from .rows import check_length, check_rows, distinct

PLAIN = "Speak in a plain, neutral voice."  # the neutral branch's instruction, unless the caller gives another
_SPARE_FRAMES = 125  # 10 s
_FRAMES_A_TOKEN = 12  # about a second
_LEAST_ROOM = 32  # rows. With less, a text is refused and not cut into single words.


class SpeechJobs:
    """Makes the jobs of texts that share their settings and their voices."""

    def __init__(self, plan: Plan, builder: SpeechPrompts, settings: Settings, encode: Encode) -> None:
        assert isinstance(settings.values, FrameValues)
        self._plan = plan
        self._builder = builder
        self._settings = settings
        self._values = settings.values
        self._base = self._base_script(encode)
        self._voiced = _has_voice(self._values) or keeps_speaker(plan)

    def job(self, text: str) -> StepwiseJob:
        """All chunks have the same voice; if none is given, the first that is no mere title is the others'."""
        chunks = self._chunks(text)
        neutral = self._neutral(len(chunks))
        leading = chunks[: MOST_LEADING + 1]

        def lay_out(chunk: int, voice: Voice | None = None) -> ChunkPrompt:
            return self._prompt(self._script(chunks[chunk], voice), neutral)

        laid_out = [lay_out(chunk) for chunk in range(len(chunks))]
        prompts = [prompt.branches for prompt in laid_out]
        return StepwiseJob(
            settings=self._settings,
            prompts=[distinct(prompts[0])] if len(chunks) == 1 else prompts,
            tapes=[prompt.tape for prompt in laid_out],
            condition=laid_out[0].condition,
            budgets=[self._budget(chunk) for chunk in chunks],
            chunks=chunks,
            effects=Effects(self._values.speed, self._values.loudness),
            prefix=laid_out[0].prefix,
            clones_first=not self._voiced,
            gives_voice=not keeps_speaker(self._plan),
            clones_turns=self._builder.cloning == "turns",
            voice_chunk=next((index for index, chunk in enumerate(leading) if not chunk.brief), len(leading) - 1),
            in_voice=None if self._voiced else lay_out,
            rewrite=self._rewrite if self._builder.streams_text(self._base) else None,
        )

    def checked_chunks(self, text: str) -> list[Chunk]:
        """The chunks of a text, refused if `job` would refuse them. It keeps no prompts."""
        chunks = self._chunks(text)
        self._neutral(len(chunks))
        longest = max(chunks, key=lambda chunk: self._count(chunk.said))
        check_length(self._settings, self._prompt(self._script(longest)).branches[0])
        return chunks

    def live_room(self) -> int:
        """The bytes of text that one run can take as they arrive; 0 if it needs whole sentences."""
        values = self._values
        if not self._builder.streams_text(self._base) or values.normalize not in (None, "none"):
            return 0
        if values.max_text_tokens or values.neutral is not None:
            return 0
        room = self._room() if self._voiced else self._share(self._room())
        return room if room >= _LEAST_ROOM else 0

    def _base_script(self, encode: Encode) -> Script:
        """What all the chunks share. Its text is the transcript of a clip that they continue, if there is one."""
        settings = self._settings
        values = self._values
        builder = self._builder
        if builder.cloning == "none" and (_has_voice(values) or values.transcript is not None):
            raise builder.cannot_clone()
        speaker = None
        if values.speaker is not None and not self._plan.decoder.conditioned_by_speaker:
            speaker = builder.find_speaker(values.speaker)
        streaming_text = read(LayoutValues, settings.given).streaming_text
        script = Script(
            "", fields=read_fields(settings.given, builder.frames_in), speaker=speaker, streaming_text=streaming_text
        )
        voices = resolve_voices(values.voice, values.transcript, encode)
        for voice in voices:
            voice.check(self._plan.codec, settings.n_vq, settings.rule.code_ids - 1)
        voices = [replace(voice, codes=voice.codes[:, : settings.n_vq].cpu()) for voice in voices]
        if builder.cloning == "turns":
            return replace(script, turns=voices)
        if all(voice.transcript is None for voice in voices):
            return replace(script, references=[voice.codes for voice in voices])
        if len(voices) > 1:
            raise Error(
                "A voice with a transcript is continued, and only one can be. Give one voice, or no transcripts."
            )
        return replace(script, text=one_line(str(voices[0].transcript)), prefix=voices[0].codes)

    def _script(self, chunk: Chunk, voice: Voice | None = None) -> Script:
        """`voice` is an earlier chunk, where the request has no voice of its own."""
        script = replace(self._base, text=after_transcript(self._base.text, chunk.said))
        if voice is None:
            return script
        if self._builder.cloning == "turns":
            return replace(script, turns=[voice])
        return replace(script, references=[voice.codes])

    def _prompt(self, script: Script, neutral: Callable[[Script], Tensor] | None = None) -> ChunkPrompt:
        decoder = self._plan.decoder
        builder = self._builder
        vector: tuple[float, ...] | Tensor | None = self._values.conditioning
        start = 0
        if decoder.conditioning and decoder.conditioning.of_voice:
            start = builder.voice_row(script)
            if vector is None and script.turns:
                vector = script.turns[0].embedding
        condition = condition_of(decoder, vector, self._values.speaker, start)
        branches = [builder.rows(script)] if neutral is None else [builder.rows(script), neutral(script)]
        branches = [with_prefix(decoder, rows, condition) for rows in branches]
        return ChunkPrompt(branches, builder.tape(script), condition, builder.heard(script))

    def _rewrite(self, text: str) -> tuple[Chunk, Tensor, int]:
        """The chunk, the tape and the most frames of a text that has grown."""
        (chunk,) = split_text(read_text(text, None, Needs(False, self._builder.tokenizer.knows)), self._count, 0)
        tape = self._builder.tape(self._script(chunk))
        assert tape is not None
        return chunk, tape, self._budget(chunk)

    def _budget(self, chunk: Chunk) -> int:
        """The limit on a chunk's frames: by default several times what it takes, for a model that never stops."""
        settings = self._settings
        if "max_frames" in settings.asked or self._plan.decoder.suppress_stop:
            return settings.max_steps
        most = self._builder.most_frames(self._script(chunk))
        if most is None:
            asked = int(self._base.fields.get("frames", 0))
            most = _SPARE_FRAMES + max(_FRAMES_A_TOKEN * self._count(chunk.said), 2 * asked, settings.min_steps)
        return min(settings.max_steps, max(most, settings.min_steps))

    def _count(self, text: str) -> int:
        return len(self._builder.tokenizer.encode(unwrapped(text)))

    def _room(self) -> int:
        """The rows that a prompt with no text leaves."""
        return self._plan.decoder.context - len(self._prompt(self._base).branches[0])

    def _share(self, room: int) -> int:
        """A chunk's, where the rest is for the chunk that is its voice. A turn must fit whole, however slow it is."""
        return (room - VOICE_MARKERS) // (4 if self._builder.cloning == "turns" else 2)

    def _chunks(self, text: str) -> list[Chunk]:
        """A chunk that starts with no speaker's tag has that of the last one that did."""
        chunks = []
        tag = ""
        for chunk in self._split(text):
            own = self._builder.speaker_tag(chunk.text)
            tag = own or tag
            chunks.append(chunk._replace(speaker=tag) if tag and not own else chunk)
        return chunks

    def _split(self, text: str) -> list[Chunk]:
        """A family with no budget of its own has its text cut to fit the context, unless it must stay whole."""
        settings = self._settings
        values = self._values
        fields = self._base.fields
        needs = Needs(not self._builder.reads_numbers, self._builder.tokenizer.knows)
        reading = read_text(text, values.normalize, needs, language_code(fields.get("language")))
        stays_whole = "frames" in fields or isinstance(values.neutral, str | Tensor)
        if values.max_text_tokens or "max_text_tokens" in settings.asked or stays_whole:
            chunks = split_text(reading, self._count, values.max_text_tokens)
            if len(chunks) > 1 and "frames" in fields:
                raise Error("A duration cannot be shared out among chunks of text. Set max_text_tokens to 0.")
            return chunks

        def rows(piece: str) -> int:
            """Its tokens and its frames. A byte is said in about a frame."""
            return self._count(piece) + min(len(piece.encode()), settings.max_steps)

        room = self._room()
        if room < _LEAST_ROOM:
            return split_text(reading, rows, 0)
        if not self._voiced:
            alone = len(reading.text) < 64 * room and len(list(reading.blocks())) == 1 and rows(reading.text) <= room
            room = room if alone else self._share(room)
        return split_text(reading, rows, room)

    def _neutral(self, chunks: int) -> Callable[[Script], Tensor] | None:
        """How to get the neutral branch's rows from the conditional script."""
        settings = self._settings
        builder = self._builder
        if not settings.guided:
            return None
        neutral = self._values.neutral
        by_instruction = neutral is None or (isinstance(neutral, Mapping) and "instruction" in neutral)
        if by_instruction and not builder.follows_instructions:
            raise Error(
                "This model has no instruction for guidance to strengthen. Leave guidance out, or in Python give "
                "`neutral`, a second prompt."
            )
        if neutral is None:
            fields = read_fields({**settings.given, "instruction": PLAIN}, builder.frames_in)
            return lambda script: builder.rows(builder.neutral(script) or replace(script, fields=fields))
        if isinstance(neutral, Mapping):
            allowed = [name for name in FIELDS if name in builder.settings]
            stray = [name for name in neutral if name not in allowed]
            if stray:
                raise unknown("prompt field in neutral:", stray[0], allowed)
            fields = read_fields({**settings.given, **neutral}, builder.frames_in)
            spec = settings.decoder.conditioning
            moves_voice = builder.voice_row(replace(self._base, fields=fields)) != builder.voice_row(self._base)
            if spec and spec.of_voice and moves_voice:
                raise Error("With this model, the request and `neutral` must both name a language, or neither may.")
            return lambda script: builder.rows(replace(script, fields=fields))
        if chunks > 1:
            raise Error(
                "A neutral text or tensor cannot follow a text that is cut into chunks. Set max_text_tokens to 0."
            )
        if isinstance(neutral, str):
            if builder.streams_text(self._base):  # both branches read one tape
                raise Error("A neutral text needs the whole layout. Set streaming_text to False.")
            text = after_transcript(self._base.text, check_text("neutral", neutral))
            fields = read_fields({**settings.given, "instruction": None}, builder.frames_in)
            return lambda script: builder.rows(replace(script, text=text, fields=fields))
        return lambda _: check_rows(settings.decoder, neutral)


def _has_voice(values: FrameValues) -> bool:
    return bool(values.voice) if isinstance(values.voice, list) else values.voice is not None

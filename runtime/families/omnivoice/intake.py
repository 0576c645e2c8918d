"""What a caller passes to OmniVoice, checked and turned into jobs. Every length is known before any work starts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....artifacts.bundle import Bundle
from ....artifacts.errors import Error, check_count
from ....artifacts.manifest import Codec, Prompt
from ...audio import Clip, read_clip
from ...codecs.protocol import AudioCodec
from ...effects import Effects
from ...execution.variants import Variants
from ...masked.engine import Run
from ...masked.settings import TEXT_SETTINGS, MaskedSettings
from ...scheduling.requests import ScheduledRequest
from ...scheduling.sinks import CodesSink
from ...text.checks import check_text
from ...text.chunks import Chunk
from ...text.languages import language_code
from ...text.normalizer import Needs
from ...text.reading import Reading, read_text
from ...text.scripts import is_speakable, one_line, unwrapped
from ...text.sentences import Passage
from ...text.tokenizer import open_tokenizer
from ...voice import Encode, Voice, check_codes, resolve_voices
from . import finishing
from .duration import estimate, paced
from .jobs import FinishingSink, OmniVoiceJob
from .style import description, language_id
from .text import around_tags, combine, sentences, split, with_end_mark

BUILDER = "omnivoice"
_SHORTEST_FORCED = 16  # characters: a text is not cut finer than this to make it fit


class Script(NamedTuple):
    """What all the chunks of a text share."""

    language: str | None
    instruction: str | None
    voice: Voice | None

    @property
    def pace(self) -> tuple[str, float] | None:
        return (self.voice.transcript, len(self.voice.codes)) if self.voice and self.voice.transcript else None


class OmniVoiceIntake:
    def __init__(self, bundle: Bundle, prompt: Prompt, variants: Variants) -> None:
        self._plan = bundle.manifest.plan
        self._ids = prompt.ids
        self._variants = variants
        decoder = self._plan.decoder
        self._decoder = decoder
        if prompt.builder != BUILDER or decoder.frames is None or decoder.masked is None:
            raise Error(f"This bundle has {prompt.builder} prompts, which this framekiln lacks. Upgrade it.")
        self._frames = decoder.frames
        self._mask = decoder.masked.mask_id
        path = None if prompt.tokenizer_file is None else bundle.file(prompt.tokenizer_file)
        self.tokenizer = open_tokenizer(prompt, path, self._frames.slot_id)

    def requests(
        self, prompt: object, given: Mapping[str, object], encode: Encode, codec: AudioCodec | None, *, streamed: bool
    ) -> list[ScheduledRequest[Run]]:
        if codec is None:
            return [ScheduledRequest(job, CodesSink(job)) for job in self.jobs(prompt, given, encode)]
        return [
            ScheduledRequest(job, FinishingSink(job, codec.spec.sample_rate, streamed=streamed), streamed=streamed)
            for job in self.jobs(prompt, given, encode, by_sentence=streamed)
        ]

    def sentences(self, pieces: Iterable[str | None], given: Mapping[str, object]) -> Iterator[Passage | None]:
        return sentences(pieces, language_code(MaskedSettings.check(self._plan, given).values.language))

    def chunks(self, text: str, given: Mapping[str, object], encode: Encode) -> Sequence[Chunk]:
        settings = MaskedSettings.check(self._plan, given)
        reading = self._read(text, settings)
        script = self._script(settings, reading.text, encode)
        return self._text_job(reading, script, settings, by_sentence=False).chunks

    def live_room(self, given: Mapping[str, object], encode: Encode) -> int:
        return 0

    def prepare_clip(self, clip: Clip, codec: Codec, preprocess: bool | None) -> tuple[Tensor, float]:
        if preprocess not in (None, True, False):
            raise Error(f"preprocess must be True or False, not {preprocess!r}.")
        samples, level = finishing.raised(read_clip(clip, codec, self._decoder.context)[0].numpy())
        if preprocess is None or preprocess:
            samples = finishing.tight_clip(samples, codec.sample_rate)
        return torch.from_numpy(samples)[None], level

    def jobs(
        self, prompt: object, given: Mapping[str, object], encode: Encode, *, by_sentence: bool = False
    ) -> list[OmniVoiceJob]:
        """One job for each of the `n` candidates."""
        settings = MaskedSettings.check(self._plan, given)
        if isinstance(prompt, str):
            reading = self._read(prompt, settings)
            job = self._text_job(reading, self._script(settings, reading.text, encode), settings, by_sentence)
        else:
            job = self._rows_job(prompt, settings)
        return [replace(job, candidate=candidate, runs=[]) for candidate in range(settings.values.n)]

    def check(self, given: Mapping[str, object], encode: Encode) -> int:
        """Refuse what no text could be spoken with. A duration may suit a longer text, so it is left out."""
        settings = MaskedSettings.check(self._plan, given)
        script = self._script(settings, "A", encode)
        reading = read_text("A", None, Needs(True, self.tokenizer.knows))
        return self._text_job(reading, script, replace(settings, frames=None), by_sentence=False).width

    def _read(self, text: str, settings: MaskedSettings) -> Reading:
        values = settings.values
        return read_text(text, values.normalize, Needs(True, self.tokenizer.knows), language_code(values.language))

    def _script(self, settings: MaskedSettings, text: str, encode: Encode) -> Script:
        values = settings.values
        if values.text_rows is not None:
            raise Error("text_rows applies to prompt rows, and this prompt is text. Leave it out.")
        style = language_id(values.language), description(values.instruction, text)
        if isinstance(values.voice, list) and len(values.voice) > 1:
            raise Error("OmniVoice takes one voice. Give a single clip.")
        for voice in resolve_voices(values.voice, values.transcript, encode):
            codebooks = len(self._decoder.columns) - 1
            voice.check(self._plan.codec, codebooks, self._mask)
            if voice.codes.shape[1] > codebooks:  # all that tells, where the voice or the bundle names no codec
                raise Error(
                    f"This voice has {voice.codes.shape[1]} codebooks and OmniVoice has {codebooks}, so another codec "
                    "made it. Encode its clip again with an OmniVoice bundle."
                )
            if voice.transcript is None or not is_speakable(check_text("The transcript", voice.transcript)):
                raise Error("OmniVoice clones a voice from a clip and the words that it says. Give the transcript too.")
            transcript = with_end_mark(one_line(voice.transcript))
            return Script(*style, replace(voice, codes=voice.codes.cpu(), transcript=transcript))
        return Script(*style, None)

    def _text_job(self, reading: Reading, script: Script, settings: MaskedSettings, by_sentence: bool) -> OmniVoiceJob:
        """Long text is cut by the model's own rule, and then finer for as long as some chunk exceeds the context."""
        text = reading.text
        if settings.frames is None:
            texts = list(reading.blocks())
            if by_sentence:
                texts = [part for block in texts for part in sentences([block]) if part]
                texts = texts if all(map(is_speakable, texts)) else list(reading.blocks())
            texts = texts if len(texts) > 1 else [text]
            parts = [(part, estimate(part, script.pace, settings.speed)) for part in texts]
        else:
            parts = [(text, settings.frames)]
        threshold, wanted = settings.chunking
        chunks = []
        for part, frames in parts:
            length = math.floor(wanted / (frames / len(part)))
            chunks += split(part, length, true_ends=True) if frames > threshold else [part]
        chunks = chunks if len(chunks) > 1 else [text]
        usual = math.floor(wanted * len(text) / sum(frames for _, frames in parts))
        # A lone sentence of a stream may be the voice of others that are yet to come, so it leaves them room if it can.
        leads = by_sentence and len(parts) == 1 and not (script.voice or settings.frames)
        context = self._decoder.context
        fitting = None
        for finer in _ever_finer(chunks, usual):
            job, rows = self._chunked(reading, finer, script, settings)
            if rows <= context:
                if not leads or len(job.prompts[0][0]) + job.budgets[0] <= context // 2:
                    return job
                fitting = fitting or job
        if fitting is None:
            raise self._too_long(rows, _cure(script, settings))
        return fitting

    def _chunked(
        self, reading: Reading, texts: Sequence[str], script: Script, settings: MaskedSettings
    ) -> tuple[OmniVoiceJob, int]:
        """The job, and the rows of its longest chunk. With no voice, the first chunk is the others' reference."""
        least, most = settings.bounds
        voice = script.voice
        pace = script.pace
        chunks = reading.chunks(texts, lambda _: 0.0)  # its audio has pauses enough for a sentence
        speed = estimate(reading.text, pace) / settings.frames if settings.frames else settings.speed
        prompts = []
        wanted = []
        budgets = []
        longest = 0
        reference = len(voice.codes) if voice else 0
        for chunk in map(unwrapped, texts):
            whole = settings.frames if len(chunks) == 1 else None
            wanted.append(whole or estimate(chunk, pace, speed))
            budgets.append(int(min(most, max(least, wanted[-1]))))
            rows = self._text_rows(script, chunk, pace[0] if pace else None, settings.denoise)
            longest = max(longest, len(rows) + reference + budgets[-1])
            prompts.append([torch.cat((rows, self._audio_rows(voice.codes))) if voice else rows])
            if pace is None:  # without its speed, its bounds or its stretch, which each later chunk gets for itself
                pace = (chunk, min(wanted[0] * speed, paced(chunk)) or 1.0)
                reference = budgets[0]

        def in_voice(chunk: int, reference: Tensor) -> list[Tensor]:
            return [torch.cat((prompts[chunk][0], self._audio_rows(reference)))]

        job = OmniVoiceJob(
            settings=settings,
            prompts=prompts,
            clones_first=not voice,
            chunks=chunks,
            effects=Effects(loudness=settings.values.loudness),
            budgets=budgets,
            in_voice=None if voice else in_voice,
            level=voice.level if voice else None,
            ending="length" if max(wanted) > most else "stop",
        )
        return job, longest

    def _rows_job(self, prompt: object, settings: MaskedSettings) -> OmniVoiceJob:
        """Upstream's rows: a text row has its id in every column, and the reference's frames follow the text."""
        given = settings.given
        codebooks = len(self._decoder.columns) - 1
        unused = [name for name in TEXT_SETTINGS if name in given]
        if unused:
            raise Error(f"{unused[0]} applies to a text prompt, and this prompt is already rows. Leave it out.")
        if not isinstance(prompt, Tensor) or prompt.dtype != torch.int64 or prompt.shape[1:] != (codebooks,):
            found = f"{prompt.dtype} {list(prompt.shape)}" if isinstance(prompt, Tensor) else type(prompt).__name__
            raise Error(f"A prompt is text or an int64 tensor [rows, {codebooks}], not {found}.")
        if not len(prompt):
            raise Error("The prompt is empty. Give at least one token.")
        if settings.frames is None:
            raise Error("A length cannot be estimated from prompt rows. Give frames or duration.")
        count = check_count("text_rows", given.get("text_rows", len(prompt)), 1, len(prompt))
        text = prompt[:count].cpu()
        codes = prompt[count:].cpu()
        odd = ((text != text[:, :1]) | (text < 0) | (text >= self._frames.slot_id)).any(1).nonzero()
        if len(odd):
            raise Error(
                f"Prompt row {int(odd[0])} is no text row, which has one id below {self._frames.slot_id} in every "
                "column. Say with text_rows how many rows are text."
            )
        check_codes("The codes after the text rows", codes, range(codebooks, codebooks + 1), self._mask)
        if len(codes) and "denoise" in given and settings.denoise != (int(text[0, 0]) == self._ids["denoise"]):
            raise Error("denoise is the first token of a prompt, and these rows say otherwise. Leave it out.")
        rows = len(prompt) + settings.frames
        if rows > self._decoder.context:
            raise self._too_long(rows, "Ask for fewer frames, pass text so that it can be split")
        joined = torch.cat((self._id_rows(text[:, 0].tolist()), self._audio_rows(codes)))
        return OmniVoiceJob(settings=settings, prompts=[[joined]], budgets=[settings.frames])

    def _text_rows(self, script: Script, text: str, transcript: str | None, denoise: bool) -> Tensor:
        fields = {"lang": [script.language or "None"], "instruct": [script.instruction or "None"]}
        ids = [self._ids["denoise"]] if denoise and transcript is not None else []
        for name, parts in (fields | {"text": around_tags(combine(text, transcript))}).items():
            inner = (token for part in parts for token in self.tokenizer.encode(part))
            ids += [self._ids[f"{name}_start"], *inner, self._ids[f"{name}_end"]]
        return self._id_rows(ids)

    def _id_rows(self, ids: list[int]) -> Tensor:
        rows = torch.full((len(ids), len(self._decoder.columns)), self._frames.pad_code)
        rows[:, 0] = torch.tensor(ids)
        return rows

    def _audio_rows(self, codes: Tensor) -> Tensor:
        return torch.cat((codes.new_full((len(codes), 1), self._frames.slot_id), codes), dim=1)

    def _too_long(self, rows: int, cure: str) -> Error:
        context = self._decoder.context
        refusal = f"The prompt and its frames take {rows} rows, more than this bundle's context of {context}."
        return self._variants.too_long(f"{refusal} {cure}", rows)


def _ever_finer(chunks: list[str], usual: int) -> Iterator[list[str]]:
    """The chunks as they are, and then cut to fewer and fewer characters, from the `usual` number down."""
    yield chunks
    length = min(max(usual, _SHORTEST_FORCED), max(map(len, chunks)) * 3 // 4)
    while length >= _SHORTEST_FORCED:
        yield [piece for chunk in chunks for piece in split(chunk, length, force=True, true_ends=True)]
        length = length * 3 // 4


def _cure(script: Script, settings: MaskedSettings) -> str:
    """For a text that does not fit however it is cut. It names only what the caller gave."""
    cures = {
        "use a shorter voice clip with its whole transcript": script.voice,
        "ask for a shorter duration": settings.frames,
        "raise speed": settings.speed < 1,
        "lower min_frames": settings.bounds[0] > 1,
    }
    named = " or ".join(cure for cure, applies in cures.items() if applies)
    return named.capitalize() or "Shorten any long run of digits, symbols or spaces"

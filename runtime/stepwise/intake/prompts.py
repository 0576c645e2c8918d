"""What a caller passes, checked and turned into jobs. Whatever can be refused is refused here, before any work."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from ....artifacts.bundle import Bundle
from ....artifacts.errors import Error
from ....artifacts.manifest import Codec, Prompt
from ...audio import Clip, read_clip
from ...codecs.protocol import AudioCodec
from ...execution.variants import Variants
from ...families.builders import find_builder
from ...families.chat import ChatPrompts
from ...families.speech import SpeechPrompts, read_fields
from ...scheduling.protocols import Sink
from ...scheduling.requests import ScheduledRequest
from ...scheduling.sinks import AudioSink, CodesSink
from ...settings.kinds import FrameValues, TokenValues
from ...text.checks import check_text
from ...text.chunks import Chunk
from ...text.languages import language_code
from ...text.sentences import Passage, whole_sentences
from ...text.tokenizer import open_tokenizer
from ...voice import Encode
from ..conditions import condition_of, with_prefix
from ..engine import Run
from ..jobs import StepwiseJob, TextSink
from ..settings import FRAME_SETTINGS, TOKEN_SETTINGS, Settings
from .rows import check_length, check_rows, distinct
from .speech_jobs import SpeechJobs


class Intake:
    """The prompts of every family that the stepwise loop runs."""

    def __init__(self, bundle: Bundle, prompt: Prompt, variants: Variants, slots: int = 2) -> None:
        plan = bundle.manifest.plan
        self._plan = plan
        self._variants = variants
        self._guidance = plan.defaults.get("guidance") if min(slots, max(variants.batches)) > 1 else None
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
        return SpeechJobs(self._plan, self._builder, self._settings(given), encode).checked_chunks(text)

    def live_room(self, given: Mapping[str, object], encode: Encode) -> int:
        if isinstance(self._builder, ChatPrompts) or "streaming_text" not in self._builder.settings:
            return 0
        if given.get("streaming_text") is None:
            given = {**given, "streaming_text": True}
        return SpeechJobs(self._plan, self._builder, self._settings(given), encode).live_room()

    def prepare_clip(self, clip: Clip, codec: Codec, preprocess: bool | None) -> tuple[Tensor, None]:
        if isinstance(self._builder, SpeechPrompts) and self._builder.cloning == "none":
            raise self._builder.cannot_clone()
        if preprocess:
            raise Error(f"{self._plan.family} takes a clip with its silences as they are. Leave out preprocess.")
        return read_clip(clip, codec, self._plan.decoder.context, level=codec.levels_clips), None

    def jobs(self, prompt: object, given: Mapping[str, object], encode: Encode) -> list[StepwiseJob]:
        """One job for each of the `n` candidates."""
        settings = self._settings(given, for_text=isinstance(prompt, str))
        if not isinstance(prompt, str):
            job = self._rows_job(prompt, settings, given)
        elif isinstance(self._builder, ChatPrompts):
            values = settings.values
            assert isinstance(values, TokenValues)
            rows = self._builder.rows(check_text("The text", prompt), values.system, values.chat, values.thinking)
            job = StepwiseJob(settings=settings, prompts=[[rows]])
        else:
            job = SpeechJobs(self._plan, self._builder, settings, encode).job(prompt)
        for branches in job.prompts:
            for rows in branches:
                check_length(settings, rows)
        return [replace(job, candidate=candidate, runs=[]) for candidate in range(settings.values.n)]

    def _sink(self, job: StepwiseJob, codec: AudioCodec | None, streamed: bool) -> Sink:
        if self._plan.decoder.frames is None:
            return TextSink(job, self.tokenizer, streamed=streamed)
        if codec is None:
            return CodesSink(job)
        return AudioSink(job, codec, prefix_of=job.prefixes.get, mono=bool(job.settings.given.get("mono")))

    def _rows_job(self, prompt: object, settings: Settings, given: Mapping[str, object]) -> StepwiseJob:
        decoder = settings.decoder
        for_text = self._builder.settings if decoder.conditioned_by_speaker else (*self._builder.settings, "speaker")
        unused = [name for name in for_text if given.get(name) is not None]
        if unused:
            raise Error(f"{unused[0]} applies to a text prompt, and this prompt is already rows. Leave it out.")
        branches = [check_rows(decoder, prompt)]
        if settings.guided:
            neutral = given.get("neutral")
            if not isinstance(neutral, Tensor):
                raise Error("Guiding prompt rows needs `neutral`, a second tensor of prompt rows.")
            branches.append(check_rows(decoder, neutral))
        condition = None
        if isinstance(settings.values, FrameValues):
            condition = condition_of(decoder, settings.values.conditioning, settings.values.speaker)
        branches = [with_prefix(decoder, rows, condition) for rows in branches]
        return StepwiseJob(settings=settings, prompts=[distinct(branches)], condition=condition)

    def _settings(self, given: Mapping[str, object], *, for_text: bool = True) -> Settings:
        """A text is guided as the plan's default says, if the model has the two rows that it takes."""
        if for_text and self._guidance is not None and given.get("guidance") is None:
            given = {**given, "guidance": self._guidance}
        return Settings.check(self._plan, given, (*self._valid, *self._builder.settings), self._variants)

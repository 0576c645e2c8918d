"""The public face of a loaded bundle."""

import io
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import cast, overload

import msgspec
import torch
from torch import Tensor

from ..artifacts.bundle import WEIGHTS, Bundle
from ..artifacts.errors import Error, check_count
from .audio import Audio, Clip, SoundWriter
from .codecs.kinds import open_codec
from .codecs.protocol import AudioCodec
from .execution.executor import Executor
from .execution.loader import choose_build, compiled_executor
from .families.protocol import Prompts
from .narration.narrator import Narration, Narrator, OnProgress, Started
from .narration.retries import RETRIES
from .narration.subtitles import subtitle_format
from .outfiles import check_writable
from .outputs import Output, Piece, Result
from .pipeline import check_options, open_pipeline
from .scheduling.admission import in_admission_order
from .scheduling.driver import Driver, check_not_forked
from .scheduling.handle import Handle
from .scheduling.incremental_text import IncrementalText
from .scheduling.live_text import LiveText
from .scheduling.metrics import Metrics
from .scheduling.protocols import Run
from .scheduling.requests import ScheduledRequest
from .scheduling.scheduler import Scheduler
from .scheduling.standalone_codec import StandaloneCodec
from .stepwise.frame_sampler import FrameSampler, open_frame_sampler
from .text.checks import check_text
from .voice import Voice, resolve_voices

Voices = Voice | Clip | list[Voice | Clip] | None
Item = str | Tensor | Mapping[str, object]


def load(
    bundle: str | os.PathLike[str],
    device: str | torch.device | None = None,
    slots: int | None = None,
    prefill_chunk: int | None = None,
    *,
    low_memory: bool = False,
    expect: str | None = None,
) -> "Model":
    """Load a bundle from a folder or a hub id, and capture its graphs.

    A bundle holds native code: load only one that you trust as a program. With `expect`, the digest that `inspect`
    gives, any other bundle is refused before its code loads, and every file is checked in full.
    `slots` is how many requests can be under way at once. `prefill_chunk` is how many prompt rows go through at a time.
    With `low_memory`, a masked model captures no graphs and gives its activations' memory back between requests.
    """
    opened = Bundle.open(bundle, expect)
    check_options(opened.manifest.plan, prefill_chunk, low_memory)  # before the slow part
    check_not_forked(on_cpu=device == "cpu" or all(build.target.device == "cpu" for build in opened.manifest.builds))
    executor = compiled_executor(opened, *choose_build(opened, device))
    return Model(opened, executor, slots=slots, prefill_chunk=prefill_chunk, low_memory=low_memory)


class Model:
    """Made by `load`. Threads may share it, and their requests then run in one batch."""

    def __init__(
        self,
        bundle: Bundle,
        executor: Executor,
        *,
        slots: int | None = None,
        prefill_chunk: int | None = None,
        graphs: bool = True,
        low_memory: bool = False,
    ) -> None:
        self.manifest = bundle.manifest
        self.device = executor.device
        self.slots = max(2, *executor.variants.batches) if slots is None else check_count("slots", slots, 1, 4096)
        self.metrics = Metrics()
        self._executor = executor
        self._plan = self.manifest.plan
        check_options(self._plan, prefill_chunk, low_memory)
        self._graphed = graphs and not low_memory
        with executor.active():
            pool = executor.graphs(self._graphed)
            self._pipeline = open_pipeline(bundle, executor, pool, self.slots, prefill_chunk, self.metrics)
            self._codec = open_codec(executor, self._plan.codec, self.slots, pool) if self._plan.codec else None
        give_back = executor.empty_cache if low_memory else None
        self._scheduler = Scheduler(self._pipeline.loop, self.slots, self.metrics, self._codec, give_back)
        self._driver = Driver(self._scheduler, executor)
        self._standalone = StandaloneCodec(self._codec, self._driver, give_back) if self._codec else None
        if self._plan.decoder.masked:
            executor.empty_cache()  # what warming up its many buckets took

    @property
    def resident_bytes(self) -> int:
        """The memory that the loaded weights and the slots' caches take."""
        held = [self._executor.loaded, self._pipeline.state.tensors]
        if self._codec:
            held.append(self._codec.state.tensors)
        return sum(tensor.nbytes for tensors in held for tensor in tensors.values())

    @property
    def overloaded(self) -> bool:
        """Whether one more stream would leave its listeners unfed. Any thread may ask, and it never waits."""
        return self._scheduler.overloaded

    def submit(
        self,
        text: str | Tensor | None = None,
        *,
        audio: bool | None = None,
        stream: bool = True,
        keep: bool = True,
        **settings: object,
    ) -> Handle:
        """Check a request, queue it, and return its handle. With no `text`, feed the handle and then close it.

        A speech model gives audio, or with `audio=False` codes. `stream=False` is for a result that nobody plays as it
        is made. `keep=False` forgets each piece once it is read, and leaves no result.
        """
        if audio is None:
            audio = self._plan.decoder.frames is not None
        if text is not None:
            return self._prepare(text, settings, audio=audio, streamed=stream)(keep=keep)
        if not audio:
            raise Error("Only speech can start before its text is whole. Pass the prompt to submit().")
        return self._prepare_fed(settings, streamed=stream)(keep=keep)

    @overload
    def speak(
        self, text: str, voice: Voices = None, transcript: str | None = None, *, n: int, **settings: object
    ) -> list[Audio]: ...
    @overload
    def speak(
        self, text: str, voice: Voices = None, transcript: str | None = None, *, n: None = None, **settings: object
    ) -> Audio: ...
    def speak(self, text: str, voice: Voices = None, transcript: str | None = None, **settings: object) -> object:
        """Speak in the voice of a clip, a `Voice` or its saved file. With a transcript, the clip is continued.

        With `n`, returns a list of that many candidates.
        """
        with self._prepare(text, {"voice": voice, "transcript": transcript, **settings}, audio=True)() as handle:
            return handle.result()

    def stream(
        self,
        text: str | Tensor | Iterable[str],
        voice: Voices = None,
        transcript: str | None = None,
        **settings: object,
    ) -> Generator[Piece, None, None]:
        """The `Audio` that `speak` gives, or a text model's answer, piece by piece. Closing the stream cancels it.

        Speech's `text` may itself arrive piece by piece, and is then spoken a sentence or a word at a time.
        """
        if self._plan.decoder.frames is None and voice is None and transcript is None:
            return _pieces(self._prepare(text, settings, streamed=True))
        settings |= {"voice": voice, "transcript": transcript}
        if isinstance(text, str | bytes | Tensor) or not isinstance(text, Iterable):
            return _pieces(self._prepare(text, settings, audio=True, streamed=True))
        return _pieces(self._prepare_fed(settings, streamed=True), text)

    def narrate(
        self,
        text: str,
        path: str | os.PathLike[str],
        *,
        subtitles: str | os.PathLike[str] | None = None,
        retries: int = RETRIES,
        progress: OnProgress | None = None,
        **settings: object,
    ) -> Narration:
        """`speak` a text of any length into a sound file, in flat memory. If it is interrupted, the same call resumes.

        A chunk that runs away or stops at once is tried with up to `retries` other seeds. `progress` is given the
        chunks written, those of them that an earlier run made, and all.
        """
        codec = self._need_codec().spec
        if settings.get("n") is not None:
            raise Error("narrate writes one file. For n candidates, call speak.")
        check_count("retries", retries, 0, 100)
        with SoundWriter(io.BytesIO(), path) as trial:
            trial.write(Audio(torch.zeros((codec.channels, 0), dtype=torch.float32), codec.sample_rate))
        check_writable(path)
        if subtitles is not None:
            subtitle_format(subtitles)
            check_writable(subtitles)
        self._resolve_voice(settings)
        chunks = self._need_prompts().chunks(check_text("The text", text), settings, self.encode_voice)
        bundle = msgspec.json.encode((self.manifest.files.get(WEIGHTS), self._plan))
        narrator = Narrator(chunks, settings, self._start_chunk, bundle, ahead=2 * self.slots, retries=retries)
        return narrator.write(Path(path), subtitles, codec.sample_rate, progress)

    def check_settings(self, *, audio: bool = False, **settings: object) -> None:
        """Refuse now what `generate`, or with `audio` `speak`, would refuse of any text."""
        if audio:
            self._need_codec()
        self._pipeline.loop.check_width(self._need_prompts().check(settings, self.encode_voice))

    def spoken_text(self, text: str, **settings: object) -> list[str]:
        """The chunks that `speak` would say, after `normalize` and the cutting of long text."""
        chunks = self._need_prompts().chunks(check_text("The text", text), settings, self.encode_voice)
        return [chunk.text for chunk in chunks]

    @overload
    def generate(self, prompt: str | Tensor, *, n: int, **settings: object) -> list[Output]: ...
    @overload
    def generate(self, prompt: str | Tensor, *, n: None = None, **settings: object) -> Output: ...
    def generate(self, prompt: str | Tensor, **settings: object) -> object:
        """Codes or tokens for a text, or for an int64 tensor of prompt rows. With `n`, a list of candidates."""
        with self._prepare(prompt, settings)() as handle:
            return handle.result()

    def generate_many(self, prompts: Iterable[Item], **settings: object) -> list[Output]:
        """`generate` for each prompt, batched, in the order given. An item may be {"prompt": ..., **its settings}.

        A prompt's `n` candidates follow one another. A request whose logits are not finite ends alone, with `error`.
        """
        requests = [request for item in self._items(prompts, settings) for request in self._requests(*item)]
        with Handle(self._driver, in_admission_order(requests)) as handle:
            handle.wait()
        return cast("list[Output]", [request.sink.result(()) for request in requests])

    def as_completed(
        self, prompts: Iterable[Item], *, audio: bool = False, **settings: object
    ) -> Generator[tuple[int, Result | list[Result] | Error], None, None]:
        """`generate`, or with `audio` `speak`, for any number of prompts: (index, result) as each one ends.

        Items are as for `generate_many`, and are read only as slots come free. A bad one's result is its `Error`.
        """
        items = enumerate(self._items(prompts, settings))
        handles: dict[int, Handle] = {}
        try:
            while True:
                while len(handles) < 2 * self.slots and (item := next(items, None)):
                    index, (prompt, own) = item
                    try:
                        handles[index] = self._prepare(prompt, own, audio=audio)()
                    except Error as error:
                        yield index, error
                if not handles:
                    return
                self._driver.wait(lambda: any(handle.done for handle in handles.values()))
                for index in [index for index, handle in handles.items() if handle.done]:
                    yield index, _result_or_error(handles.pop(index))
        finally:
            for handle in handles.values():
                handle.cancel()

    def frame_sampler(self, **settings: object) -> FrameSampler:
        """A function from the backbone's hidden states to codes and stop flags. It captures graphs, so keep it."""
        return open_frame_sampler(self._executor, self._driver, settings, graphs=self._graphed)

    def encode_voice(self, clip: Clip, transcript: str | None = None, *, preprocess: bool | None = None) -> Voice:
        """Encode a reference clip, for use in many calls. A clip that was encoded lately is known by its samples.

        `preprocess` shortens its silences first, which OmniVoice does by default and no other family does.
        """
        spec = self._need_codec().spec
        if transcript is not None:
            check_text("The transcript", transcript)
        waveform, level = self._need_prompts().prepare_clip(clip, spec, preprocess)
        assert self._standalone is not None
        return self._standalone.voice(waveform, transcript, level)

    def load_encoder(self) -> None:
        """Load what `encode_voice` needs, which its first call otherwise does. With `low_memory` it does nothing."""
        self._need_codec()
        assert self._standalone is not None
        self._standalone.load_encoder()

    def decode(self, codes: Tensor) -> Audio:
        """The audio of codes [frames, n], which are the first n codebooks, as the codec gives it."""
        self._need_codec()
        assert self._standalone is not None
        return self._standalone.decode(codes)

    def _need_codec(self) -> AudioCodec:
        self._driver.check_process()
        if self._plan.decoder.frames is None:
            raise Error(f"This bundle is a text model ({self._plan.family}) and has no audio. Use generate.")
        if self._codec is None:
            raise Error("This bundle has no codec. Rebuild it without --codec none or --only frame, or name a codec.")
        return self._codec

    def _need_prompts(self) -> Prompts[Run]:
        self._driver.check_process()
        if self._pipeline.prompts is None:
            raise Error("This bundle was built with --only frame and has no backbone. Use frame_sampler().")
        return self._pipeline.prompts

    def _requests(
        self, prompt: object, settings: Mapping[str, object], *, audio: bool = False, streamed: bool = False
    ) -> list[ScheduledRequest[Run]]:
        """One for each candidate, checked and not yet submitted."""
        codec = None
        if audio:
            codec = self._need_codec()
            check_text("The text", prompt)
        requests = self._need_prompts().requests(prompt, settings, self.encode_voice, codec, streamed=streamed)
        if requests[0].job.effects.any and not audio:
            raise Error(
                "speed and loudness change this model's audio, and not its codes. Leave them out, or use speak."
            )
        self._pipeline.loop.check_width(max(map(len, requests[0].job.prompts)))
        return list(requests)

    def _prepare(
        self, prompt: object, settings: Mapping[str, object], *, audio: bool = False, streamed: bool = False
    ) -> Callable[..., Handle]:
        """The first half of `submit`: check a request. Calling the result queues it."""
        requests = self._requests(prompt, settings, audio=audio, streamed=streamed)
        return partial(Handle, self._driver, requests, as_list=settings.get("n") is not None)

    def _prepare_fed(self, settings: dict[str, object], *, streamed: bool) -> Callable[..., Handle]:
        """`_prepare` for speech whose text is yet to come."""
        self._need_codec()
        prompts = self._need_prompts()
        self._resolve_voice(settings)
        self._pipeline.loop.check_width(prompts.check(settings, self.encode_voice))
        requests = partial(self._requests, audio=True, streamed=streamed)
        room = prompts.live_room(settings, self.encode_voice)
        sentences = partial(prompts.sentences, given=settings)
        text = LiveText(settings, requests, room) if room else IncrementalText(settings, sentences, requests)
        return partial(Handle, self._driver, text=text)

    def _start_chunk(self, text: str, settings: Mapping[str, object], index: int) -> Started:
        """Submit a part of a longer text, with the draws that it would have within the whole."""
        (request,) = self._requests(text, settings, audio=True)
        request.job.first_chunk = index
        return Handle(self._driver, [request]), request.job

    def _resolve_voice(self, settings: dict[str, object]) -> None:
        """Read the settings' voice once, for many requests. The transcript goes into it."""
        if settings.get("voice") is not None and self._plan.decoder.frames:
            settings["voice"] = resolve_voices(settings["voice"], settings.pop("transcript", None), self.encode_voice)

    def _items(
        self, prompts: Iterable[Item], settings: dict[str, object]
    ) -> Iterator[tuple[object, dict[str, object]]]:
        if isinstance(prompts, str | Tensor | Mapping) or not isinstance(prompts, Iterable):
            raise Error("This takes a list of prompts. For a single one, call generate or speak.")
        self._resolve_voice(settings)
        for item in prompts:
            own: dict[str, object] = dict(item) if isinstance(item, Mapping) else {"prompt": item}
            yield own.pop("prompt", None), settings | own


def _pieces(submit: Callable[..., Handle], text: Iterable[str] | None = None) -> Generator[Piece, None, None]:
    """A stream takes no slot until it is first read."""
    with submit(keep=False) as handle:
        yield from handle.pieces(text)


def _result_or_error(handle: Handle) -> Result | list[Result] | Error:
    try:
        return handle.result()
    except Error as error:
        return error

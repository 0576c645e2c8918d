"""The public face of a loaded bundle."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, check_count
from .audio import Audio, Clip, read_clip
from .codecs.causal import CausalCodec
from .execution.executor import Executor, State
from .execution.loader import choose_build, compiled_executor
from .scheduling.admission import in_admission_order
from .scheduling.incremental_text import speak_as_it_comes
from .scheduling.jobs import Job
from .scheduling.scheduler import Metrics, Scheduler
from .scheduling.text_stream import TextTicket, stream_text
from .scheduling.tickets import Ticket
from .scheduling.turns import Turns, raise_if_failed
from .stepwise.engine import Engine
from .stepwise.frame_sampler import FrameSampler
from .stepwise.intake import Intake, check_text, resolve_voices
from .stepwise.settings import FRAME_PART_SETTINGS, Settings
from .text.chunking import whole_sentences
from .voice import RecentVoices, Voice, check_codes

Voices = Voice | Clip | list[Voice | Clip] | None
Item = str | Tensor | Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Output:
    """A speech model gives `codes` [frames, n_vq]. A text model gives `tokens`, with any stop id, and `text`."""

    finish_reason: str
    codes: Tensor | None = None
    tokens: Tensor | None = None
    text: str | None = None


def load(
    bundle: str | os.PathLike[str],
    device: str | torch.device | None = None,
    slots: int | None = None,
    prefill_chunk: int | None = None,
    *,
    low_memory: bool = False,
) -> "Model":
    """Load a bundle from a folder or a hub id, and capture its graphs.

    A bundle holds native code: load only one that you trust as a program.
    `slots` is how many requests can be under way at once. `prefill_chunk` is how many prompt rows go through at a time.
    With `low_memory`, a masked model captures no graphs and gives its activations' memory back between requests.
    """
    opened = Bundle.open(bundle)
    plan = opened.manifest.plan
    make: Callable[..., Model] = Model
    if plan.decoder.masked:
        from .masked.model import MaskedModel  # which builds on this module

        make = partial(MaskedModel, low_memory=low_memory)
    elif low_memory:
        raise Error(f"{plan.family} has no low-memory mode. Its memory is caches: load it with fewer slots.")
    executor = compiled_executor(opened, *choose_build(opened, device))
    return make(opened, executor, slots=slots, prefill_chunk=prefill_chunk)


class Model:
    """Made by `load`. Threads may share it, and their requests then run in one batch."""

    _sentences: Any = staticmethod(whole_sentences)

    def __init__(
        self,
        bundle: Bundle,
        executor: Executor,
        *,
        slots: int | None = None,
        prefill_chunk: int | None = None,
        graphs: bool = True,
    ) -> None:
        self.manifest = bundle.manifest
        self.device = executor.device
        self._executor = executor
        self._plan = plan = self.manifest.plan
        variants = executor.variants
        slots = max(2, *variants.batches) if slots is None else check_count("slots", slots, 1, 4096)
        chunk = 512 if prefill_chunk is None else check_count("prefill_chunk", prefill_chunk, 1)
        self.slots = slots
        self._graphed = graphs
        self._voices = RecentVoices()
        self._encoding = threading.Lock()  # the encoder has one state, and takes many turns for a clip
        self._intake = None if plan.prompt is None else Intake(bundle, plan.prompt, variants)
        with executor.active():
            pool = executor.graphs(graphs)
            self._engine = Engine(executor, pool, variants, slots, chunk if plan.decoder.backbone else None)
            state = State(plan, slots, self.device)
            self._codec = CausalCodec(executor, plan.codec, state, pool) if plan.codec else None
        self._turn = Turns(executor, Scheduler(self._engine))

    @property
    def metrics(self) -> Metrics:
        return self._turn.scheduler.metrics

    @property
    def resident_bytes(self) -> int:
        """The memory that the loaded weights and the slots' caches take."""
        states = [self._engine.state, *([self._codec.state] if self._codec else [])]
        held = (self._executor.loaded, *(state.tensors for state in states))
        return sum(tensor.nbytes for tensors in held for tensor in tensors.values())

    @overload
    def speak(
        self, text: str, voice: Voices = None, transcript: str | None = None, *, n: int, **settings: Any
    ) -> list[Audio]: ...
    @overload
    def speak(self, text: str, voice: Voices = None, transcript: str | None = None, **settings: Any) -> Audio: ...
    def speak(self, text: str, voice: Voices = None, transcript: str | None = None, **settings: Any) -> Any:
        """Speak in the voice of a clip, a `Voice` or its saved file. With a transcript, the clip is continued.

        With `n`, returns a list of that many candidates.
        """
        tickets = self._tickets(text, {"voice": voice, "transcript": transcript, **settings}, audio=True)
        self._turn.finish(tickets)
        return self._result(tickets, settings.get("n"))

    def stream(
        self, text: str | Tensor | Iterable[str], voice: Voices = None, transcript: str | None = None, **settings: Any
    ) -> Generator[Any, None, None]:
        """The `Audio` that `speak` gives, or a text model's answer, piece by piece. Closing the stream cancels it.

        Speech's `text` may itself arrive piece by piece, and is then spoken a sentence at a time.
        """
        if self._plan.decoder.frames is None and self._intake and voice is None and transcript is None:
            answers = [TextTicket(job, self._intake.tokenizer) for job in self._jobs(text, settings)]
            return stream_text(answers, self._turn)
        settings |= {"voice": voice, "transcript": transcript}
        if isinstance(text, str | bytes | Tensor) or not isinstance(text, Iterable):
            return self._turn.pieces(self._tickets(text, settings, audio=True, streamed=True))
        self.check_settings(audio=True, **settings)
        tickets = partial(self._tickets, audio=True, streamed=True)
        return speak_as_it_comes(text, settings, tickets, self._turn, self._sentences)

    def check_settings(self, *, audio: bool = False, **settings: Any) -> None:
        """Refuse now what `generate`, or with `audio` `speak`, would refuse of any text."""
        self._tickets("A", {name: value for name, value in settings.items() if name != "normalize"}, audio=audio)

    def spoken_text(self, text: str, **settings: Any) -> list[str]:
        """The chunks that `speak` would say, after `normalize` and the cutting of long text."""
        return list(self._jobs(check_text("The text", text), settings)[0].texts)

    @overload
    def generate(self, prompt: str | Tensor, *, n: int, **settings: Any) -> list[Output]: ...
    @overload
    def generate(self, prompt: str | Tensor, **settings: Any) -> Output: ...
    def generate(self, prompt: str | Tensor, **settings: Any) -> Any:
        """Codes or tokens for a text, or for an int64 tensor of prompt rows. With `n`, a list of candidates."""
        tickets = self._tickets(prompt, settings)
        self._turn.finish(tickets)
        return self._result(tickets, settings.get("n"))

    def generate_many(self, prompts: Iterable[Item], **settings: Any) -> list[Output]:
        """`generate` for each prompt, batched, in the order given. An item may be {"prompt": ..., **its settings}.

        A prompt's `n` candidates follow one another. A request whose logits are not finite ends alone, with `error`.
        """
        tickets = [ticket for item in self._items(prompts, settings) for ticket in self._tickets(*item)]
        self._turn.finish(tickets if self._plan.decoder.frames else in_admission_order(tickets))
        return [self._output(ticket) for ticket in tickets]

    def as_completed(
        self, prompts: Iterable[Item], *, audio: bool = False, **settings: Any
    ) -> Generator[tuple[int, Any], None, None]:
        """`generate`, or with `audio` `speak`, for any number of prompts: (index, result) as each one ends.

        Items are as for `generate_many`, and are read only as slots come free. A bad one's result is its `Error`.
        """
        items = enumerate(self._items(prompts, settings))
        open_ = dict[int, tuple[list[Ticket], Any]]()
        tickets: list[Ticket] = []
        with self._turn.under_way(tickets):
            while True:
                while len(open_) < 2 * self.slots and (item := next(items, None)):
                    index, (prompt, own) = item
                    try:
                        open_[index] = (self._tickets(prompt, own, audio=audio), own.get("n"))
                    except Error as error:
                        yield index, error
                        continue
                    tickets.extend(open_[index][0])
                    for ticket in open_[index][0]:
                        self._turn.scheduler.submit(ticket)
                if not open_:
                    return
                self._turn.wait(lambda: any(ticket.done for ticket in tickets))
                tickets[:] = [ticket for ticket in tickets if not ticket.done]
                for index in [index for index, (own, _) in open_.items() if set(own).isdisjoint(tickets)]:
                    try:
                        yield index, self._result(*open_.pop(index))
                    except Error as error:
                        yield index, error

    def frame_sampler(self, **settings: Any) -> FrameSampler:
        """A function from the backbone's hidden states to codes and stop flags. It captures graphs, so keep it."""
        if self._plan.decoder.frames is None:
            raise Error(f"This bundle is a text model ({self._plan.family}) and has no frames. Use generate.")
        variants = self._executor.variants
        checked = Settings.check(self._plan, settings, FRAME_PART_SETTINGS, variants)
        with self._turn():
            engine = Engine(self._executor, self._executor.graphs(self._graphed), variants, max(variants.batches), None)
        return FrameSampler(engine, checked, self._turn)

    def encode_voice(self, clip: Clip, transcript: str | None = None) -> Voice:
        """Encode a reference clip, for use in many calls. A clip that was encoded lately is known by its samples."""
        codec = self._need_codec()
        if transcript is not None:
            check_text("The transcript", transcript)
        waveform = read_clip(clip, codec.spec, self._plan.decoder.context, level=codec.spec.levels_clips)
        with self._encoding:
            codes = self._voices.codes(
                waveform, lambda samples: torch.cat(list(self._turn.each(codec.encode(samples))))
            )
        return Voice(codes.clone(), transcript, codec.spec.fingerprint)

    def decode(self, codes: Tensor) -> Audio:
        """The audio of codes [frames, n], which are the first n codebooks."""
        codec = self._need_codec()
        check_codes("The codes", codes, range(1, codec.spec.codebooks + 1), codec.spec.codebook_size)
        with self._turn():
            while not self._engine.free:
                self._turn.scheduler.round(urgent=True)
            slots = self._engine.acquire()
            try:
                waveform = codec.decode(slots[0], 0, codes)
            finally:
                self._engine.release(slots)
        return Audio(waveform.clone(), codec.spec.sample_rate)

    def _need_codec(self) -> CausalCodec:
        if self._plan.decoder.frames is None:
            raise Error(f"This bundle is a text model ({self._plan.family}) and has no audio. Use generate.")
        if self._codec is None:
            raise Error("This bundle has no codec. Rebuild it without --codec none or --only frame, or name a codec.")
        return self._codec

    def _jobs(self, prompt: object, settings: Mapping[str, Any]) -> list[Job]:
        if self._intake is None:
            raise Error("This bundle was built with --only frame and has no backbone. Use frame_sampler().")
        return self._intake.jobs(prompt, settings, self.encode_voice)

    def _items(self, prompts: Iterable[Item], settings: dict[str, Any]) -> Iterator[tuple[object, dict[str, Any]]]:
        if isinstance(prompts, str | Tensor | Mapping) or not isinstance(prompts, Iterable):
            raise Error("This takes a list of prompts. For a single one, call generate or speak.")
        if settings.get("voice") is not None and self._plan.decoder.frames:
            # Read once for all. The transcript goes with it, and so not with an item's own voice.
            settings["voice"] = resolve_voices(settings["voice"], settings.pop("transcript", None), self.encode_voice)
        for item in prompts:
            own = dict(item) if isinstance(item, Mapping) else {"prompt": item}
            yield own.pop("prompt", None), settings | own

    def _tickets(
        self, prompt: object, settings: Mapping[str, Any], *, audio: bool = False, streamed: bool = False
    ) -> list[Ticket]:
        """One for each candidate, checked and not yet submitted."""
        codec = self._need_codec() if audio else None
        jobs = self._jobs(check_text("The text", prompt) if audio else prompt, settings)
        self._engine.check_width(max(map(len, jobs[0].prompts)))
        return [Ticket(job, codec, streamed=streamed) for job in jobs]

    def _result(self, tickets: list[Ticket], n: int | None) -> Any:
        raise_if_failed(tickets)
        results = [_joined(ticket.pieces) if ticket.pieces else self._output(ticket) for ticket in tickets]
        return results[0] if n is None else results

    def _output(self, ticket: Ticket) -> Output:
        job = ticket.job
        reason = ticket.finish_reason
        assert reason is not None and self._intake is not None
        if self._plan.decoder.frames:
            return Output(reason, codes=torch.cat([job.frames(run) for run in job.runs]))
        (run,) = job.runs
        tokens = [token for (token,) in run.drawn]
        text = self._intake.tokenizer.decode(tokens[: run.length])
        return Output(reason, tokens=torch.tensor(tokens, dtype=torch.int64), text=text)


def _joined(pieces: Sequence[Audio]) -> Audio:
    return replace(pieces[-1], waveform=torch.cat([piece.waveform for piece in pieces], dim=1))

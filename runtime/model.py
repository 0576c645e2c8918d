"""The public face of a loaded bundle."""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, overload

import torch
from torch import Tensor

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, check_count
from .audio import Audio, Clip, read_clip
from .codec import CodecRunner
from .engine import Engine
from .executor import Executor, State
from .frame_sampler import FrameSampler
from .intake import Intake, check_text, resolve_voices
from .jobs import Job
from .loader import choose_build, compiled_executor
from .loops import not_finite, run_jobs, stream_jobs
from .settings import FRAME_PART_SETTINGS, Settings
from .voice import Voice, check_codes

Voices = Voice | Clip | list[Voice | Clip] | None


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
) -> "Model":
    """Load a bundle from a folder or a hub id, and capture its graphs.

    A bundle holds native code: load only one that you trust as a program.
    `slots` is how many requests can be under way at once. `prefill_chunk` is how many prompt rows go through at a time.
    """
    opened = Bundle.open(bundle)
    return Model(
        opened, compiled_executor(opened, *choose_build(opened, device)), slots=slots, prefill_chunk=prefill_chunk
    )


class Model:
    """Made by `load`. Threads may share it: their calls take turns."""

    def __init__(
        self,
        bundle: Bundle,
        executor: Executor,
        *,
        slots: int | None = None,
        prefill_chunk: int | None = None,
        graphs: bool = True,
    ) -> None:
        self.manifest, self.device, self._executor = bundle.manifest, executor.device, executor
        self._plan = plan = self.manifest.plan
        variants = executor.variants
        slots = max(2, *variants.batches) if slots is None else check_count("slots", slots, 1, 4096)
        chunk = 512 if prefill_chunk is None else check_count("prefill_chunk", prefill_chunk, 1)
        self._lock, self._graphed = threading.RLock(), graphs
        self._intake = None if plan.prompt is None else Intake(bundle, plan.prompt, variants)
        with self._turn():
            pool = executor.graphs(graphs)
            self._engine = Engine(executor, pool, variants, slots, chunk if plan.decoder.backbone else None)
            state = State(plan, slots, self.device)
            self._codec = CodecRunner(executor, plan.codec, state, pool) if plan.codec else None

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
        candidates: dict[int, list[Audio]] = {}
        with self._lock:
            for piece in self.stream(text, voice, transcript, **settings):
                candidates.setdefault(piece.candidate, []).append(piece)
        whole = [
            replace(pieces[-1], waveform=torch.cat([piece.waveform for piece in pieces], dim=1))
            for _, pieces in sorted(candidates.items())
        ]
        return whole[0] if settings.get("n") is None else whole

    def stream(
        self, text: str, voice: Voices = None, transcript: str | None = None, **settings: Any
    ) -> Generator[Audio, None, None]:
        """What `speak` gives, piece by piece. The stream holds its slots until it ends or is closed."""
        codec = self._need_codec()
        jobs = self._jobs(check_text("The text", text), {"voice": voice, "transcript": transcript, **settings})
        return self._in_turns(stream_jobs(self._engine, codec, jobs), len(jobs))

    @overload
    def generate(self, prompt: str | Tensor, *, n: int, **settings: Any) -> list[Output]: ...
    @overload
    def generate(self, prompt: str | Tensor, **settings: Any) -> Output: ...
    def generate(self, prompt: str | Tensor, **settings: Any) -> Any:
        """Codes or tokens for a text, or for an int64 tensor of prompt rows. With `n`, a list of candidates."""
        outputs = self._generate(self._jobs(prompt, settings))
        if any(output.finish_reason == "error" for output in outputs):
            raise not_finite()
        return outputs[0] if settings.get("n") is None else outputs

    def generate_many(self, prompts: Iterable[str | Tensor | Mapping[str, Any]], **settings: Any) -> list[Output]:
        """`generate` for each prompt, batched, in the order given. An item may be {"prompt": ..., **its settings}.

        A prompt's `n` candidates follow one another. A request whose logits are not finite ends alone, with `error`.
        """
        if isinstance(prompts, str | Tensor | Mapping) or not isinstance(prompts, Iterable):
            raise Error("generate_many takes a list of prompts. For a single one, call generate.")
        if settings.get("voice") is not None and self._plan.decoder.frames:
            settings["voice"] = resolve_voices(settings["voice"], None, self.encode_voice)  # encoded once for all
        jobs = []
        for item in prompts:
            own = dict(item) if isinstance(item, Mapping) else {"prompt": item}
            jobs += self._jobs(own.pop("prompt", None), settings | own)
        return self._generate(jobs)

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
        """Encode a reference clip once, for use in many calls."""
        codec = self._need_codec()
        if transcript is not None:
            check_text("The transcript", transcript)
        waveform = read_clip(clip, codec.spec, self._plan.decoder.context, level=codec.spec.levels_clips)
        with self._turn():
            codes = codec.encode(waveform)
        return Voice(codes.clone(), transcript, codec.spec.fingerprint)

    def decode(self, codes: Tensor) -> Audio:
        """The audio of codes [frames, n], which are the first n codebooks."""
        codec = self._need_codec()
        check_codes("The codes", codes, range(1, codec.spec.codebooks + 1), codec.spec.codebook_size)
        with self._turn():
            slots = self._engine.acquire()
            try:
                waveform = codec.decode(slots[0], 0, codes)
            finally:
                self._engine.release(slots)
        return Audio(waveform.clone(), codec.spec.sample_rate)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Tensors made within are inference tensors, which a caller could not change in place: hand out clones."""
        with self._lock, self._executor.active():
            yield

    def _in_turns(self, pieces: Generator[Audio, None, None], unfinished: int) -> Generator[Audio, None, None]:
        with closing(pieces):
            while unfinished:
                with self._turn():
                    piece = next(pieces)
                unfinished -= piece.finish_reason is not None
                if not unfinished:
                    pieces.close()  # frees the slots even if the caller never asks for more
                yield replace(piece, waveform=piece.waveform.clone())

    def _need_codec(self) -> CodecRunner:
        if self._plan.decoder.frames is None:
            raise Error(f"This bundle is a text model ({self._plan.family}) and has no audio. Use generate.")
        if self._codec is None:
            raise Error("This bundle has no codec. Rebuild it without --codec none or --only frame, or name a codec.")
        return self._codec

    def _jobs(self, prompt: object, settings: Mapping[str, Any]) -> list[Job]:
        if self._intake is None:
            raise Error("This bundle was built with --only frame and has no backbone. Use frame_sampler().")
        return self._intake.jobs(prompt, settings, self.encode_voice)

    def _generate(self, jobs: list[Job]) -> list[Output]:
        with self._turn():
            run_jobs(self._engine, jobs)
        return [self._output(job) for job in jobs]

    def _output(self, job: Job) -> Output:
        reason = job.finish_reason
        assert reason is not None and self._intake is not None
        if self._plan.decoder.frames:
            return Output(reason, codes=torch.cat([job.frames(run) for run in job.runs]))
        tokens = [token for (token,) in job.runs[0].drawn]
        text = self._intake.tokenizer.decode(tokens[:-1] if reason == "stop" else tokens)
        return Output(reason, tokens=torch.tensor(tokens, dtype=torch.int64), text=text)

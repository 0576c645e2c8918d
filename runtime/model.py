"""The public face of a loaded bundle."""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, check_count
from .audio import Audio, Clip, read_clip
from .codec import CodecRunner
from .engine import Engine
from .executor import Executor
from .graphs import Graphs
from .jobs import Job, SpeechJob, check_rows, check_text
from .loader import compiled_executor
from .loops import not_finite, run_jobs, stream_job
from .prompts import BUILDERS, ChatPrompts
from .settings import Settings
from .tokenizer import open_tokenizer
from .voice import Voice, check_codes, is_saved_voice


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
    """Load a bundle and capture its graphs. A bundle holds native code: load only one that you trust as a program.

    `slots` is how many requests can be under way at once. `prefill_chunk` is how many prompt rows go through at a time.
    """
    opened = Bundle.open(bundle)
    return Model(opened, compiled_executor(opened, device), slots=slots, prefill_chunk=prefill_chunk)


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
        batches = self.manifest.batches
        slots = max(2, *batches) if slots is None else check_count("slots", slots, 1, 4096)
        chunk = 512 if prefill_chunk is None else check_count("prefill_chunk", prefill_chunk, 1)
        file = plan.prompt.tokenizer_file
        self._tokenizer = open_tokenizer(plan, None if file is None else bundle.file(file))
        self._prompts = BUILDERS[plan.prompt.builder](plan, self._tokenizer)
        self._lock = threading.RLock()
        with self._turn():
            self._graphs = Graphs(self.device, graphs)
            self._engine = Engine(executor, self._graphs, batches, slots, chunk)
            self._codec = CodecRunner(executor, plan.codec, self._engine.state, self._graphs) if plan.codec else None

    def speak(
        self, text: str, voice: Voice | Clip | None = None, transcript: str | None = None, **settings: Any
    ) -> Audio:
        """Speak in the voice of a clip, a `Voice` or its saved file. With a transcript, the clip is continued."""
        with self._lock:
            pieces = list(self.stream(text, voice, transcript, **settings))
        return replace(pieces[-1], waveform=torch.cat([piece.waveform for piece in pieces], dim=1))

    def stream(
        self, text: str, voice: Voice | Clip | None = None, transcript: str | None = None, **settings: Any
    ) -> Generator[Audio, None, None]:
        """What `speak` gives, piece by piece. The stream holds a slot until it ends or is closed."""
        codec = self._need_codec()
        job = self._job(check_text("The text", text), {"voice": voice, "transcript": transcript, **settings})
        return self._in_turns(stream_job(self._engine, codec, job))

    def generate(self, prompt: str | Tensor, **settings: Any) -> Output:
        """Codes or tokens for a text, or for an int64 tensor of prompt rows."""
        (output,) = self._generate([self._job(prompt, settings)])
        if output.finish_reason == "error":
            raise not_finite()
        return output

    def generate_many(self, prompts: Iterable[str | Tensor | Mapping[str, Any]], **settings: Any) -> list[Output]:
        """`generate` for each prompt, batched, in the order given. An item may be {"prompt": ..., **its settings}.

        A request whose logits are not finite ends alone, with the finish reason `error`.
        """
        if isinstance(prompts, str | Tensor | Mapping) or not isinstance(prompts, Iterable):
            raise Error("generate_many takes a list of prompts. For a single one, call generate.")
        if settings.get("voice") is not None and self._plan.decoder.frames:
            settings["voice"] = self._voice(settings["voice"], None)  # encoded once for all
        jobs = []
        for item in prompts:
            own = dict(item) if isinstance(item, Mapping) else {"prompt": item}
            jobs.append(self._job(own.pop("prompt", None), settings | own))
        return self._generate(jobs)

    def encode_voice(self, clip: Clip, transcript: str | None = None) -> Voice:
        """Encode a reference clip once, for use in many calls."""
        codec = self._need_codec()
        if transcript is not None:
            check_text("The transcript", transcript)
        waveform = read_clip(clip, codec.spec, self._plan.decoder.context)
        with self._turn():
            codes = codec.encode(waveform)
        return Voice(codes.clone(), transcript, codec.spec.fingerprint)

    def decode(self, codes: Tensor) -> Audio:
        """The audio of codes [frames, n], which are the first n codebooks."""
        codec = self._need_codec()
        check_codes("The codes", codes, range(1, codec.spec.codebooks + 1), codec.spec.codebook_size)
        with self._turn():
            slot = self._engine.acquire()
            try:
                waveform = codec.decode(slot, 0, codes)
            finally:
                self._engine.release(slot)
        return Audio(waveform.clone(), codec.spec.sample_rate)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Tensors made within are inference tensors, which a caller could not change in place: hand out clones."""
        with self._lock, self._executor.active():
            yield

    def _in_turns(self, pieces: Generator[Audio, None, None]) -> Generator[Audio, None, None]:
        with closing(pieces):
            while True:
                with self._turn():
                    piece = next(pieces, None)
                if piece is None:
                    return
                if piece.finish_reason is not None:
                    pieces.close()  # frees the slot even if the caller never asks for more
                yield replace(piece, waveform=piece.waveform.clone())

    def _need_codec(self) -> CodecRunner:
        if self._plan.decoder.frames is None:
            raise Error(f"This bundle is a text model ({self._plan.family}) and has no audio. Use generate.")
        if self._codec is None:
            raise Error("This bundle was built with --codec none. Use generate for codes, or rebuild it with a codec.")
        return self._codec

    def _voice(self, voice: Voice | Clip | None, transcript: str | None) -> Voice | None:
        if voice is None:
            if transcript is not None:
                raise Error("A transcript says what a voice clip says, and there is no clip. Give a voice too.")
            return None
        if isinstance(voice, str | os.PathLike) and is_saved_voice(voice):
            voice = Voice.load(voice)
        elif not isinstance(voice, Voice):
            voice = self.encode_voice(voice)
        return voice if transcript is None else replace(voice, transcript=check_text("The transcript", transcript))

    def _job(self, prompt: object, given: Mapping[str, Any]) -> Job:
        plan, settings = self._plan, Settings.check(self._plan, given)
        if not isinstance(prompt, str):
            if unused := [name for name in ("voice", "transcript", "system", "chat") if given.get(name) is not None]:
                raise Error(f"{unused[0]} applies to a text prompt, and this prompt is already rows. Leave it out.")
            return Job(settings, [check_rows(plan.decoder, prompt)])
        text = check_text("The text", prompt)
        if isinstance(self._prompts, ChatPrompts):
            return Job(settings, [self._prompts.rows(text, given.get("system"), given.get("chat"))])
        voice = self._voice(given.get("voice"), given.get("transcript"))
        if voice is not None:
            voice.check(plan.codec, settings.depth - 1, plan.decoder.columns[1] - 1)
        return SpeechJob(settings, self._prompts, self._tokenizer, text, voice)

    def _generate(self, jobs: list[Job]) -> list[Output]:
        with self._turn():
            run_jobs(self._engine, jobs)
        return [self._output(job) for job in jobs]

    def _output(self, job: Job) -> Output:
        reason = job.finish_reason
        assert reason is not None
        if self._plan.decoder.frames:
            return Output(reason, codes=torch.cat([job.frames(run) for run in job.runs]))
        tokens = [token for (token,) in job.runs[0].drawn]
        text = self._tokenizer.decode(tokens[:-1] if reason == "stop" else tokens)
        return Output(reason, tokens=torch.tensor(tokens, dtype=torch.int64), text=text)

"""How masked requests go through the scheduler. Their runs need no prefill, and give all their frames at the end."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..audio import Audio
from ..codecs.bidirectional import BidirectionalCodec
from ..families.omnivoice import finishing
from ..scheduling.jobs import Job
from ..scheduling.scheduler import Metrics, Scheduler
from ..scheduling.tickets import Ticket
from ..voice import Voice
from .engine import BURST, MaskedEngine, Run


@dataclass
class MaskedMetrics(Metrics):
    """A row-step here is one row of a pass. `stage_seconds` has the time spent in each stage, by the host's clock."""

    stage_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.stage_seconds[stage] += time.perf_counter() - started


@dataclass
class MaskedJob(Job):
    """Each prompt has one branch, and `budgets` holds the very frames of each."""

    settings: Any  # MaskedSettings
    runs: list[Any] = field(default_factory=list)  # of the masked engine
    level: float | None = None  # of the voice's clip
    ending: str = "stop"

    def next_run(self, slots: Sequence[int]) -> Any:
        chunk = len(self.runs)
        (rows,) = self.in_voice(chunk, self.runs[0].codes) if chunk and self.in_voice else self.prompts[chunk]
        part = {"candidate": self.candidate, "chunk": self.first_chunk + chunk}
        return Run(self.settings.request(rows, self.budgets[chunk], **part, ending=self.ending), slots)

    def frames(self, run: Any, start: int = 0, count: int | None = None) -> Tensor:
        return run.codes[:0] if run.finish_reason == "error" else run.codes[start:][:count]

    def as_voice(self) -> dict[str, Any]:
        return {"voice": Voice(self.runs[0].codes, self.texts[0]), "speed": None}  # the voice has the speed in it

    @property
    def last_pause(self) -> float:
        return 0.0  # the audio ends with its own


class MaskedTicket(Ticket):
    """A stream gets a piece for each chunk. Otherwise there is one piece, levelled as a whole."""

    job: MaskedJob

    def __init__(
        self, job: MaskedJob, codec: BidirectionalCodec | None, metrics: MaskedMetrics, *, streamed: bool
    ) -> None:
        super().__init__(job, streamed=streamed)
        self._decoder = codec
        self._metrics = metrics
        self._decoded: list[np.ndarray] = []
        self._heard = 0  # chunks that were decoded
        self._gain: float | None = None

    def hand_over(self) -> None:
        job = self.job
        codec = self._decoder
        if codec is None or job.finish_reason == "error":
            return
        while self._heard < len(job.runs) and job.runs[self._heard].finish_reason:
            with self._metrics.timing("codec"):
                self._decoded.append(codec.decode(job.runs[self._heard].codes).numpy())
            self._heard += 1
            last = self._heard == len(job.prompts)
            if last or self.streamed:
                with self._metrics.timing("finishing"):
                    waveform = torch.from_numpy(self._finished(codec.spec.sample_rate))[None]
                reason = job.finish_reason if last else None
                self.pieces.append(Audio(waveform, codec.spec.sample_rate, reason, job.candidate))
                self.notify()

    def _finished(self, rate: int) -> np.ndarray:
        """The first piece sets a stream's gain, which falls only to keep a later one from clipping."""
        speech = finishing.joined(self._decoded, rate)
        self._decoded = []
        first = self._gain is None
        if self.job.settings.postprocess:
            speech = finishing.tight_speech(speech, rate)
        if self._gain is None:
            self._gain = finishing.gain(speech, self.job.level)
        elif self.job.level is None:
            self._gain = min(self._gain, 2 * finishing.gain(speech, None))
        return finishing.framed(speech * np.float32(self._gain), rate, first=first and not self.job.first_chunk)


class MaskedScheduler(Scheduler):
    """`rest` is called whenever the last request has ended."""

    metrics: MaskedMetrics
    _engine: Any  # a MaskedEngine

    def __init__(self, engine: MaskedEngine, device: torch.device, rest: Callable[[], None]) -> None:
        super().__init__(engine)  # type: ignore[arg-type]
        self.metrics = MaskedMetrics()
        self._rest = rest
        self._burst = BURST if device.type == "cuda" else 1  # on a CPU, looking costs nothing

    def _prefilling(self, run: Any) -> Any:
        return None

    def _batch(self, ready: list[Any]) -> list[Any]:
        return ready[: len(next(self._engine.batches([seat.run for seat in ready])))]

    def _advance(self, batch: list[Any]) -> None:
        runs = [seat.run for seat in batch]
        launched = self._engine.launched
        taken = batch[0].run.taken
        with self.metrics.timing("steps"):
            self._engine.advance(runs, self._burst)
        self.metrics.scheduled_steps += self._engine.launched - launched
        self.metrics.useful_steps += (runs[0].taken - taken) * sum(sum(run.request.lengths) for run in runs)
        self._settle(batch)

    def _end(self, ticket: Ticket, reason: str) -> None:
        super()._end(ticket, reason)
        if self.idle:
            self._rest()

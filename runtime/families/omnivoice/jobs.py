"""An OmniVoice job, and the sink that finishes its audio."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...audio import Audio
from ...codecs.protocol import Span
from ...masked.engine import Run
from ...masked.settings import MaskedSettings
from ...outputs import Piece
from ...scheduling.jobs import Branches, Job
from ...scheduling.protocols import Sink
from ...scheduling.sinks import joined_audio
from ...segments import Timeline
from ...voice import Voice
from . import finishing
from .duration import estimate, paced
from .text import with_end_mark

_FASTEST = 10  # the bound on `speed`


@dataclass(kw_only=True)
class OmniVoiceJob(Job[Run]):
    """Each prompt has one branch. Its audio ends with a pause of its own."""

    settings: MaskedSettings
    budgets: Sequence[int]  # the very frames of each chunk
    in_voice: Callable[[int, Tensor], Branches] | None = None  # a later chunk's prompt, with the first as its voice
    level: float | None = None  # of the voice's clip
    ending: str = "stop"

    def next_run(self, slots: Sequence[int]) -> Run:
        chunk = len(self.runs)
        (rows,) = self.in_voice(chunk, self.runs[0].codes) if chunk and self.in_voice else self.prompts[chunk]
        request = self.settings.request(
            rows, self.budgets[chunk], candidate=self.candidate, chunk=self.first_chunk + chunk, ending=self.ending
        )
        return Run(request, slots)

    def frames(self, chunk: int, start: int = 0, count: int | None = None) -> Tensor:
        run = self.runs[chunk]
        return run.codes[:0] if run.finish_reason == "error" else run.codes[start:][:count]

    def as_voice(self) -> dict[str, object]:
        """The voice has the speed in it. That of a title is also stretched, which a speed must undo."""
        first = self.chunks[0]
        stretch = min(estimate(first.said) / paced(with_end_mark(first.said)), _FASTEST) if first.brief else 1.0
        return {"voice": Voice(self.runs[0].codes, first.said), "speed": stretch if stretch > 1 else None}


class FinishingSink(Sink):
    """Decodes each chunk whole. A stream gets a piece for each; otherwise there is one, levelled as a whole."""

    def __init__(self, job: OmniVoiceJob, sample_rate: int, *, streamed: bool) -> None:
        self._job = job
        self._rate = sample_rate
        self._streamed = streamed
        self._decoded: dict[int, np.ndarray] = {}  # by chunk, until it is in a piece
        self._next = 0  # the first chunk that is in no piece
        self._gain: float | None = None
        self._timeline = Timeline(sample_rate)

    def spans(self, chunk: int) -> list[Span]:
        run = self._job.runs[chunk]
        if not run.finish_reason or self._job.finish_reason == "error":
            return []
        return [Span(run.slots[0], 0, run.codes)]

    def receive(self, chunk: int, waveforms: list[Tensor]) -> None:
        (waveform,) = waveforms
        self._decoded[chunk] = waveform.numpy()[0]

    def new_pieces(self) -> list[Audio]:
        job = self._job
        if job.finish_reason == "error":
            return []
        if not self._streamed:
            return [self._piece(len(job.prompts))] if job.finish_reason else []
        pieces = []
        while self._next in self._decoded:
            pieces.append(self._piece(1))
        return pieces

    def result(self, pieces: Sequence[Piece]) -> Audio:
        return joined_audio(pieces)

    def _piece(self, chunks: int) -> Audio:
        """The next `chunks`. The first piece sets a stream's gain, which falls only to keep a later one unclipped."""
        job = self._job
        first = not self._next and not job.first_chunk
        parts = [self._decoded.pop(chunk) for chunk in range(self._next, self._next + chunks)]
        said = job.chunks[self._next : self._next + chunks]
        shares = [share for chunk in said for share in chunk.shares]
        self._next += chunks
        speech = finishing.joined(parts, self._rate, [chunk.pause for chunk in said])
        if job.settings.postprocess:
            speech = finishing.tight_speech(speech, self._rate)
        if self._gain is None:
            self._gain = finishing.gain(speech, job.level)
        elif job.level is None:
            self._gain = min(self._gain, 2 * finishing.gain(speech, None))
        samples = finishing.framed(speech * np.float32(self._gain), self._rate, first=first)
        reason = job.finish_reason if self._next == len(job.prompts) else None
        segments = self._timeline.add(shares, [torch.from_numpy(samples)[None]])
        pause = round(said[-1].pause * self._rate) if self._next < len(job.prompts) else 0
        self._timeline.skip(pause)
        return Audio(torch.from_numpy(np.pad(samples, (0, pause)))[None], self._rate, reason, job.candidate, segments)

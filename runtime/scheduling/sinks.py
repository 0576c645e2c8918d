"""The sinks that any family can use: its codes, and its audio through a codec that streams."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..audio import Audio
from ..codecs.protocol import AudioCodec, Span
from ..outputs import Output, Piece
from ..segments import Segment, Timeline
from .jobs import Job
from .protocols import DrawingRun, Run, Sink


def joined_audio(pieces: Sequence[Piece]) -> Audio:
    audio = [piece for piece in pieces if isinstance(piece, Audio)]
    segments = tuple(segment for piece in audio for segment in piece.segments)
    return replace(audio[-1], waveform=torch.cat([piece.waveform for piece in audio], dim=1), segments=segments)


class CodesSink(Sink):
    def __init__(self, job: Job[Run]) -> None:
        self._job = job

    def result(self, pieces: Sequence[Piece]) -> Output:
        job = self._job
        codes = [job.frames(chunk) for chunk in range(len(job.runs))]
        return Output(job.finish_reason or "error", codes=torch.cat(codes))


@dataclass
class _Decoded:
    """How far one chunk has been decoded, and its audio that is not yet in a piece."""

    frames: int = 0
    waveforms: list[Tensor] = field(default_factory=list)
    priming: bool = False  # whether the first of the last spans was the prefix, which is not to be heard


class AudioSink(Sink):
    """Decodes each chunk as it grows, in the chunk's own slot. The samples are the same in any schedule.

    A codec that mixes streams gives the same samples however they are cut, so there the pieces are as long as the
    scheduler asks. Otherwise they have fixed lengths. `prefix_of` gives the codes that a chunk continues.
    """

    def __init__(
        self,
        job: Job[DrawingRun],
        codec: AudioCodec,
        *,
        prefix_of: Callable[[int], Tensor | None] = lambda _: None,
        mono: bool = False,
    ) -> None:
        self._job = job
        self._spec = codec.spec
        self._mixes = codec.mixes
        self._aim: int | None = None  # frames
        self._prefix_of = prefix_of
        self._mono = mono
        self._decoded: dict[int, _Decoded] = defaultdict(_Decoded)
        self._playing = 0  # the chunk whose audio comes next
        self._played: list[Tensor] = []  # its audio so far, in which its sentences are timed when it ends
        self._timeline = Timeline(self._spec.sample_rate)

    def aim_for(self, steps: int) -> None:
        if self._mixes:
            self._aim = steps

    def steps_due(self, chunk: int) -> int:
        frames = self._decoded[chunk].frames
        return max(1, frames + self._piece_size(frames) - self._job.runs[chunk].length)

    def spans(self, chunk: int) -> list[Span]:
        run = self._job.runs[chunk]
        decoded = self._decoded[chunk]
        spans: list[Span] = []
        if run.finish_reason == "error":
            return spans
        slot = run.slots[0]
        prefix = self._prefix_of(chunk)
        lead = 0 if prefix is None else len(prefix)
        stalled = self._mixes and self._job.waiting  # the listener may run dry before a piece of full length is ready
        while decoded.frames < run.length + run.in_flight:
            left = run.length + run.in_flight - decoded.frames
            size = self._piece_size(decoded.frames)
            if left < size and not (run.finish_reason or stalled):
                break
            if prefix is not None and not decoded.frames:  # the codec must hear the clip that they continue
                spans.append(Span(slot, 0, prefix, primes=True))
                decoded.priming = True
            count = left if self._mixes else min(size, left)
            spans.append(Span(slot, lead + decoded.frames, run.on_device(decoded.frames, count)))
            decoded.frames += count
        return spans

    def receive(self, chunk: int, waveforms: list[Tensor]) -> None:
        decoded = self._decoded[chunk]
        if decoded.priming:
            waveforms = waveforms[1:]
            decoded.priming = False
        unsaid = decoded.frames - self._job.runs[chunk].length
        if unsaid > 0:  # these were in flight, and the run stopped before them
            kept = waveforms[-1].shape[1] - unsaid * self._spec.hop
            waveforms = [*waveforms[:-1], waveforms[-1][:, :kept].contiguous()]
            decoded.frames -= unsaid
        if self._mono:
            waveforms = [torch.from_numpy(waveform.numpy().mean(0, keepdims=True)) for waveform in waveforms]
        decoded.waveforms += waveforms

    def new_pieces(self) -> list[Audio]:
        job = self._job
        reason = job.finish_reason
        if reason == "error":
            return []
        waveforms: list[Tensor] = []
        segments: dict[int, tuple[Segment, ...]] = {}  # by the piece that has them
        while self._playing < len(job.runs):
            decoded = self._decoded[self._playing]
            waveforms += decoded.waveforms
            chunk = job.chunks[self._playing]
            # Of one sentence only the length counts, and its samples need not be held.
            timed = job.live or len(chunk.shares) > 1
            self._played += [waveform if timed else waveform.to("meta") for waveform in decoded.waveforms]
            decoded.waveforms = []
            if not job.runs[self._playing].finish_reason:
                break
            self._playing += 1
            if not waveforms:  # it stopped just after a piece
                waveforms.append(self._silence(0))
            last = len(waveforms) - 1
            segments[last] = segments.get(last, ()) + self._timeline.add(chunk.shares, self._played)
            self._played = []
            if chunk.pause and self._playing < len(job.chunks):
                waveforms.append(self._silence(chunk.pause))
                self._timeline.skip(waveforms[-1].shape[1])
        rate = self._spec.sample_rate
        last = len(waveforms) - 1
        return [
            Audio(waveform, rate, reason if index == last else None, job.candidate, segments.get(index, ()))
            for index, waveform in enumerate(waveforms)
        ]

    def result(self, pieces: Sequence[Piece]) -> Audio:
        return joined_audio(pieces)

    def _piece_size(self, decoded: int) -> int:
        """The fixed lengths are 1, 2, 4, ... frames: each is ready before the last has played, at half of real time."""
        return self._aim or min(decoded + 1, self._spec.max_chunk)

    def _silence(self, seconds: float) -> Tensor:
        channels = 1 if self._mono else self._spec.channels
        return torch.from_numpy(np.zeros((channels, round(seconds * self._spec.sample_rate)), np.float32))

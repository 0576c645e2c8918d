"""A job's place in the scheduler, and the audio that it has made so far."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from ..audio import Audio
from ..codecs.causal import CausalCodec, Span
from .jobs import Job

_MOST_UNREAD = 30.0  # seconds of audio
_SLACK = 4  # steps that a round may take even if a whole chunk is complete sooner, so that codec calls are fuller


@dataclass
class _Tape:
    """One run's audio that is not yet handed over."""

    frames: int = 0  # decoded
    waveforms: list[Tensor] = field(default_factory=list)


class Ticket:
    """Any thread may take from `pieces` and look at `done`. The rest is the scheduler's.

    With no `codec` it makes no audio. A `streamed` job is being listened to, so its chunks go one after another.
    """

    def __init__(self, job: Job, codec: CausalCodec | None = None, *, streamed: bool = False) -> None:
        self.job = job
        self.streamed = streamed
        self._codec = codec
        self.pieces: deque[Audio] = deque()  # the last has the finish reason, and may have no samples
        self.finish_reason: str | None = None
        self.failure: BaseException | None = None  # what broke the scheduler's round, if that is how it ended
        self.notify: Callable[[], None] = lambda: None  # called when there are new pieces, and at the end
        self._tapes: list[_Tape] = []
        self._playing = 0  # the run whose audio comes next

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    @property
    def ahead(self) -> bool:
        """Whether its listener has fallen so far behind that it may rest."""
        return self.streamed and sum(piece.seconds for piece in self.pieces.copy()) > _MOST_UNREAD

    def due(self, chunk: int) -> int | None:
        """The steps that a run must still take for its next piece; None if nobody is waiting for that."""
        if not self.streamed:
            return None
        tape = self._tapes[chunk]
        assert self._codec is not None
        least = _SLACK if self._codec.mixes and tape.frames >= self._codec.spec.max_chunk else 1
        return max(least, tape.frames + self._piece(tape) - len(self.job.runs[chunk].drawn))

    def started(self) -> None:
        self._tapes.append(_Tape())

    def end(self, reason: str) -> None:
        self.finish_reason = reason
        self.notify()

    def _piece(self, tape: _Tape) -> int:
        """1, 2, 4, ... frames: each is ready before the last has played, at up to half of real time."""
        assert self._codec is not None
        return min(tape.frames + 1, self._codec.spec.max_chunk)

    def _undecoded(self, chunk: int) -> Iterator[tuple[Span, bool]]:
        """A run's pieces that are complete, each with whether it is to be heard. They are the same in any schedule."""
        job = self.job
        run = self.job.runs[chunk]
        tape = self._tapes[chunk]
        if self._codec is None or run.finish_reason == "error":
            return
        lead = 0 if job.prefix is None else len(job.prefix)
        while (left := run.length - tape.frames) >= (size := self._piece(tape)) or (left and run.finish_reason):
            if job.prefix is not None and not tape.frames:  # the frames continue the clip, so the codec must hear it
                yield Span(run.slots[0], 0, job.prefix), False
            yield Span(run.slots[0], lead + tape.frames, job.frames(run, tape.frames, min(size, left))), True
            tape.frames += min(size, left)

    def decode(self, chunk: int) -> None:
        self.decode_many([(self, chunk)])

    @staticmethod
    def decode_many(runs: Iterable[tuple["Ticket", int]]) -> None:
        """Decode the new frames of these tickets' chunks together, while they still have their slots."""
        pieces = [(ticket, chunk, *piece) for ticket, chunk in runs for piece in ticket._undecoded(chunk)]
        if not pieces or (codec := pieces[0][0]._codec) is None:
            return
        waveforms = codec.decode_many([span for _, _, span, _ in pieces])
        for (ticket, chunk, _, heard), waveform in zip(pieces, waveforms, strict=True):
            if heard:
                mono = ticket.job.settings.given.get("mono")
                ticket._tapes[chunk].waveforms.append(waveform.mean(0, keepdim=True) if mono else waveform)

    def hand_over(self) -> None:
        """Move the audio that is next in order to `pieces`."""
        job = self.job
        codec = self._codec
        waveforms = list[Tensor]()
        if codec is None or job.finish_reason == "error":
            return
        while self._playing < len(job.runs):
            tape = self._tapes[self._playing]
            waveforms = waveforms + tape.waveforms
            tape.waveforms = []
            if not job.runs[self._playing].finish_reason:
                break
            if self._playing < len(job.pauses):
                waveforms.append(codec.silence(job.pauses[self._playing], mono=job.settings.given.get("mono")))
            self._playing += 1
        if job.finish_reason and not waveforms:
            waveforms.append(codec.silence(0, mono=job.settings.given.get("mono")))
        for count, waveform in enumerate(waveforms, start=1):
            reason = job.finish_reason if count == len(waveforms) else None
            self.pieces.append(Audio(waveform, codec.spec.sample_rate, reason, job.candidate))
        if waveforms:
            self.notify()

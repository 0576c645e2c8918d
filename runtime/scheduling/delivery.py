"""From the steps that a batch has taken to its readers' pieces, by way of the codec."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import compress, islice
from typing import Generic, NamedTuple

from ..codecs.protocol import AudioCodec, Waveforms
from .metrics import Metrics
from .pacing import Pacing
from .protocols import R
from .requests import ScheduledRequest, Seat


class Decoding(NamedTuple, Generic[R]):
    """Seats that have stepped, and whose audio the codec may still be making."""

    seats: list[Seat[R]]
    counts: list[int]  # of each seat's spans
    waveforms: Waveforms


class Delivery(Generic[R]):
    """It has at most one batch `pending`, which must be finished before any of its runs takes in further steps."""

    def __init__(self, codec: AudioCodec | None, pacing: Pacing[R], metrics: Metrics) -> None:
        self.mixes = codec is not None and codec.mixes
        self.background = codec is not None and codec.background
        self.pending: Decoding[R] | None = None
        self._codec = codec
        self._pacing = pacing
        self._metrics = metrics

    @property
    def busy(self) -> bool:
        """Whether the codec has work that can go on beside the next steps."""
        return self.background and self.pending is not None and any(self.pending.counts)

    def aim(self, seats: Sequence[Seat[R]], *, alone: bool) -> None:
        """Tell the sinks how long their next pieces should be. `alone` says that the model has one seat taken."""
        for seat in seats:
            seat.request.sink.aim_for(self._pacing.piece_steps(seat.request, alone=alone))

    def decode(self, batch: Sequence[Seat[R]], *, alone: bool) -> Decoding[R]:
        """Send the frames that are due to the codec together, while they have their slots."""
        seats = [seat for seat in batch if not seat.request.done]  # another of its chunks may have failed
        self.aim(seats, alone=alone)
        wanted = [seat.request.sink.spans(seat.chunk) for seat in seats]
        spans = [span for own in wanted for span in own]
        waveforms: Waveforms = list
        if self._codec is not None and spans:
            waveforms = self._metrics.timed("codec", partial(self._codec.launch, spans))
        return Decoding(seats, [len(own) for own in wanted], waveforms)

    def receive(self, decoding: Decoding[R]) -> None:
        """Wait for a batch's audio, and give it to the sinks."""
        seats, counts, wait = decoding
        waveforms = iter(self._metrics.timed("codec", wait) if any(counts) else ())
        for seat, count in zip(seats, counts, strict=True):
            if count:
                seat.request.sink.receive(seat.chunk, list(islice(waveforms, count)))

    def publish_ended(self) -> list[ScheduledRequest[R]]:
        """`publish` for the runs that have ended with nothing at the codec. Only the seats that wait stay pending."""
        assert self.pending is not None
        seats, counts, waveforms = self.pending
        decoding = list(compress(seats, counts))
        waiting = {seat.request for seat in decoding}
        ended = [seat.request for seat in seats if seat.run.finish_reason and seat.request not in waiting]
        for request in ended:
            self._pacing.publish(request)
        self.pending = Decoding(decoding, list(filter(None, counts)), waveforms)
        return ended

    def publish(self) -> list[ScheduledRequest[R]]:
        """Pass the pending batch's pieces on, and return its requests. It stays pending until the caller clears it."""
        if self.pending is None:
            return []
        self.receive(self.pending)
        started = time.perf_counter()
        requests = list(dict.fromkeys(seat.request for seat in self.pending.seats if not seat.request.done))
        for request in sorted(requests, key=lambda request: request.dry_at or 0.0):  # readers wake in this order
            self._pacing.publish(request)
        if any(self.pending.counts):
            self._metrics.add_time("finishing", started)
        return requests

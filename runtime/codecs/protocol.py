"""What the rest of the runtime asks of any codec."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ...artifacts.manifest import Codec
from ..execution.state import State


@dataclass(frozen=True, slots=True)
class Drawn:
    """Codes that are still where the decoder drew them: some rows of a table [rows, n] on the device."""

    table: Tensor
    rows: range

    def __len__(self) -> int:
        return len(self.rows)


class Span(NamedTuple):
    """Codes [frames, n] that continue a slot's stream at frame `position`."""

    slot: int
    position: int
    codes: Tensor | Drawn
    primes: bool = False  # they are a clip on the host, which starts the stream and gives an empty waveform


Waveforms = Callable[[], list[Tensor]]


class Window(NamedTuple):
    """One call's share of a long utterance."""

    frames: slice  # that it decodes
    kept: slice  # of its samples


def windows(spec: Codec, frames: int) -> Iterator[Window]:
    """Cover an utterance with calls, which overlap by as far as the codec looks both ways."""
    done = 0
    while done < frames:
        start = max(0, done - spec.reach)
        stop = min(frames, start + spec.max_chunk)
        exact = stop if stop == frames else stop - spec.reach
        yield Window(slice(start, stop), slice((done - start) * spec.hop, (exact - start) * spec.hop))
        done = exact


class AudioCodec(Protocol):
    """Not thread-safe: its owner holds a lock, and calls it within `executor.active()`."""

    spec: Codec
    state: State
    mixes: bool  # whether one call takes frames of many streams
    background: bool  # whether what `launch` starts goes on beside the decoder's steps

    def decode_many(self, spans: Sequence[Span]) -> list[Tensor]:
        """A waveform [channels, frames * hop] on the host for each span. Those of one slot must be in order.

        A bidirectional codec keeps no state, so to it each span is a whole utterance.
        """

    def launch(self, spans: Sequence[Span]) -> Waveforms:
        """Start `decode_many`. The result waits for it. Drawn codes are read before the device's later work."""

    def encode(self, waveform: Tensor) -> Iterator[Tensor]:
        """[channels, samples] -> codes [frames, codebooks] on the host, in parts. Other calls may come between."""

    def embed(self, waveform: Tensor) -> Tensor | None:
        """[channels, samples] -> the speaker embedding [width] on the host, if the spec has a speaker encoder."""

    def load_encoder(self) -> None:
        """Do now what the first `encode` would have to."""

    def unload_encoder(self) -> None:
        """Give back the memory that only encoding needs."""

"""The rows that a causal convolution reads, gathered so that a matrix product finishes it.

Signals are float32 [rows, channels]. The rows before a sequence's first come from a ring indexed by position, so a slot
needs no reset, and one call may take frames of any streams. The ring keeps only the end of each frame, which is all
that a later frame can reach.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention.causal import inlined
from .linear.operands import Operands, Weight

Write = Callable[[Tensor, tuple[Tensor, Tensor, Tensor], Tensor], object]
Stored = Callable[[Tensor], Tensor]
_PADDING = -1


class History(NamedTuple):
    """Where the rows before a call's are, for each of its sequences. These may be consecutive parts of one stream."""

    ring: Tensor  # [slots, 1, capacity, channels], of at least `ring_capacity` entries. Unwritten ones hold anything.
    slots: Tensor  # [sequences]: where each sequence's ring is
    positions: Tensor  # [sequences]: the frame at which each starts
    ages: Tensor  # 0, 1, ... up to the largest lag, without it
    rate: Tensor  # rows a frame
    repeats_edge: Tensor  # whether the rows before a stream's start are copies of its first (1), or zeros (0)


class Padded(NamedTuple):
    """A signal in which each sequence follows its own history, so that a row's taps lie at fixed distances."""

    signal: Tensor  # [rows + sequences * history, channels]
    places: Tensor  # [rows]: where each new row is in it
    lags: Tensor  # [taps], evenly spaced down to 0

    def taps(self) -> Tensor:
        """[rows, taps * channels]."""
        return F.embedding(self.places[:, None] - self.lags, self.signal).flatten(1)


def gather_taps(x: Tensor, history: History, lags: Tensor, write: Write = Tensor.index_put_) -> Tensor:
    """For each row, the rows `lags` before it, side by side: [rows, channels] -> [rows, taps * channels].

    `x` has each sequence's new rows in turn: whole frames, and equally many.
    """
    rows = x.shape[0] // history.slots.shape[0]
    row = torch.arange(x.shape[0], device=x.device)
    return _gather(x, history, row // rows, (row % rows)[:, None] - lags, write, inlined)


def with_history(x: Tensor, history: History, lags: Tensor, write: Write, stored: Stored) -> Padded:
    """What `gather_taps` reads, with each row once and not once a tap."""
    sequences = history.slots.shape[0]
    earlier = history.ages.shape[0]
    rows = x.shape[0] // sequences
    place = torch.arange(x.shape[0] + sequences * earlier, device=x.device)
    offsets = place % (rows + earlier) - earlier
    signal = _gather(x, history, place // (rows + earlier), offsets[:, None], write, stored)
    row = torch.arange(x.shape[0], device=x.device)
    return Padded(signal, row + (row // rows + 1) * earlier, lags)


def convolve(padded: Padded, weight: Tensor, bias: Tensor, product: Callable[[Operands], Tensor]) -> Tensor:
    """[rows, outputs] for a weight [outputs, taps, channels], as a `product` of the taps."""
    return product(Operands(padded.taps(), Weight(weight.flatten(1)), bias))


def _gather(x: Tensor, history: History, sequence: Tensor, offsets: Tensor, write: Write, stored: Stored) -> Tensor:
    """[n, k * channels]: for each `sequence` [n], its rows at `offsets` [n, k] from its first new one.

    `stored` is applied to where each lies, which takes ten divisions that are otherwise made for every channel.
    """
    ring, slots, positions, ages, rate, repeats_edge = history
    rows = x.shape[0] // slots.shape[0]
    rate = rate.clamp(min=1)  # a compiler tunes its kernels on zeros
    kept = rate.clamp(max=ages.shape[0])
    starts = positions * rate

    def entry(at: Tensor) -> Tensor:
        return (at // rate * kept + (at % rate - rate + kept).clamp(min=0)) % ring.shape[2]

    # Written before it is read, since one sequence's history may be another sequence of this call.
    last_rows = (rows - 1 - ages).clamp(min=0)
    firsts = torch.arange(slots.shape[0], device=x.device) * rows
    head = torch.arange(1, device=x.device)
    index = (slots[:, None, None], head, entry(starts[:, None] + last_rows)[:, :, None])
    write(ring, index, F.embedding(firsts[:, None] + last_rows, x)[:, :, None])

    start = starts[sequence][:, None]
    wanted = start + offsets
    at = wanted.clamp(min=0)
    in_x = firsts[sequence][:, None] + at - start
    in_ring = slots[sequence][:, None] * ring.shape[2] + entry(at)
    present = (wanted >= 0) | (repeats_edge != 0)
    # One number says where a row lies: those of `x` count up from 0, and the ring's count down from -2.
    source = stored(torch.where(present, torch.where(at >= start, in_x, -2 - in_ring), _PADDING))
    new = F.embedding(source.clamp(min=0), x)
    old = F.embedding((-2 - source).clamp(min=0), ring.flatten(0, 2))
    taps = torch.where((source >= 0)[:, :, None], new, old)
    return torch.where((source == _PADDING)[:, :, None], 0.0, taps).flatten(1)


def ring_capacity(history: int, rate: int, frames: int) -> int:
    """The entries that a ring needs if one call takes up to `frames` frames of its stream."""
    return history + frames * min(rate, history)


def pad_end(x: Tensor, length: Tensor, repeats_edge: Tensor) -> Tensor:
    """Replace the rows from `length` on with copies of the one before them, or with zeros."""
    row = torch.arange(x.shape[0], device=x.device)
    padded = F.embedding(torch.minimum(row, length - 1).clamp(min=0), x)
    present = (row < length) | (repeats_edge != 0)
    return torch.where(present[:, None], padded, 0.0)

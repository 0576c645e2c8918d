"""The rows that a causal convolution reads, gathered so that a matrix product finishes it.

Signals are float32 [rows, channels]. The rows before a sequence's first come from a ring indexed by position, so a slot
needs no reset, and one call may take frames of any streams. The ring keeps only the end of each frame, which is all
that a later frame can reach.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention.causal import inlined

_PADDING = -1


def gather_taps(
    x: Tensor,
    ring: Tensor,
    slots: Tensor,
    positions: Tensor,
    lags: Tensor,
    history: Tensor,
    rate: Tensor,
    repeats_edge: Tensor,
    write: Callable[[Tensor, tuple[Tensor, Tensor, Tensor], Tensor], object] = Tensor.index_put_,
    stored: Callable[[Tensor], Tensor] = inlined,
) -> Tensor:
    """For each row, the rows `lags` before it, side by side: [rows, channels] -> [rows, taps * channels].

    x            each sequence's new rows in turn: whole frames, and equally many
    ring         [slots, 1, capacity, channels], of at least `ring_capacity` entries. Unwritten ones may hold anything.
    slots        [sequences]: where each sequence's ring is
    positions    [sequences]: the frame at which each starts. Sequences may be consecutive parts of one stream.
    lags         [taps]
    history      0, 1, ... up to the largest lag, without it
    rate         rows a frame
    repeats_edge whether the rows before a stream's start are copies of its first (1), or zeros (0)
    stored       applied to where each tap lies, which takes ten divisions that are otherwise made for every channel
    """
    count = x.shape[0]
    rows = count // slots.shape[0]
    rate = rate.clamp(min=1)  # a compiler tunes its kernels on zeros
    kept = rate.clamp(max=history.shape[0])
    starts = positions * rate

    def entry(at: Tensor) -> Tensor:
        return (at // rate * kept + (at % rate - rate + kept).clamp(min=0)) % ring.shape[2]

    # Written before it is read, since one sequence's history may be another sequence of this call.
    last_rows = (rows - 1 - history).clamp(min=0)
    firsts = torch.arange(slots.shape[0], device=x.device) * rows
    head = torch.arange(1, device=x.device)
    index = (slots[:, None, None], head, entry(starts[:, None] + last_rows)[:, :, None])
    write(ring, index, F.embedding(firsts[:, None] + last_rows, x)[:, :, None])

    row = torch.arange(count, device=x.device)
    sequence = row // rows
    start = starts[sequence][:, None]
    wanted = start + (row % rows)[:, None] - lags
    at = wanted.clamp(min=0)
    in_x = firsts[sequence][:, None] + at - start
    in_ring = slots[sequence][:, None] * ring.shape[2] + entry(at)
    present = (wanted >= 0) | (repeats_edge != 0)
    # One number says where a tap lies: the rows of `x` count up from 0, and the ring's count down from -2.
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

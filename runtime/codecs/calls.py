"""How spans are shared out among a causal codec's calls, and the table of frames that the calls read.

This is numpy, since each torch operation gives up the interpreter's lock, which a busy server is slow to return.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...artifacts.manifest import Codec
from .protocol import Drawn, Span

_ON_HOST = -1  # in place of the row at which a frame lies on the device


class Portion(NamedTuple):
    """Some frames of the span of this index."""

    span: int
    start: int
    frames: int


def halving_chunks(frames: int, longest: int) -> Iterator[tuple[int, int]]:
    """Cover `frames` with chunks (start, size) whose sizes are powers of two, the largest first."""
    start = 0
    while start < frames:
        size = 1 << (min(longest, frames - start).bit_length() - 1)
        yield start, size
        start += size


def single_calls(spans: Sequence[Span], max_chunk: int) -> list[list[Portion]]:
    """A call for each chunk of each span."""
    return [
        [Portion(index, start, size)]
        for index, span in enumerate(spans)
        for start, size in halving_chunks(len(span.codes), max_chunk)
    ]


def mixed_calls(spans: Sequence[Span], max_chunk: int, most: int) -> list[list[Portion]]:
    """Calls of up to `most` frames. A ring has room for no more than `max_chunk` of its stream's in one.

    Every stream's first chunk comes before any second one, so that this seldom ends a call early.
    """
    turns = Counter[int]()
    chunks = []
    for index, span in enumerate(spans):
        for start in range(0, len(span.codes), max_chunk):
            chunks.append((turns[span.slot], index, start, min(max_chunk, len(span.codes) - start)))
            turns[span.slot] += 1
    calls: list[list[Portion]] = []
    taken = Counter[int]()
    room = 0
    for _, index, start, left in sorted(chunks):
        slot = spans[index].slot
        while left:
            if not room or taken[slot] == max_chunk:
                calls.append([])
                taken.clear()
                room = most
            count = min(left, room, max_chunk - taken[slot])
            calls[-1].append(Portion(index, start, count))
            taken[slot] += count
            room -= count
            start += count
            left -= count
    return calls


def tabulate(
    spans: Sequence[Span], calls: Sequence[Sequence[Portion]], sizes: Sequence[int], spec: Codec, device: torch.device
) -> Tensor:
    """[sum of sizes, 2 + codebooks] on the device: each frame's slot, position and codes, call after call.

    A call's spare frames repeat its last. They compute and store the same values.
    """
    table = np.full((sum(sizes), 3 + spec.codebooks), spec.codebook_size, np.int64)
    drawn: Tensor | None = None
    end = 0
    for call, size in zip(calls, sizes, strict=True):
        at = end
        end += size
        for index, start, count in call:
            slot, position, codes, _ = spans[index]
            rows = table[at : at + count]
            at += count
            rows[:, 1] = slot
            rows[:, 2] = range(position + start, position + start + count)
            if isinstance(codes, Drawn):
                drawn = codes.table
                rows[:, 0] = codes.rows[start : start + count]
            else:
                rows[:, 0] = _ON_HOST
                rows[:, 3 : 3 + codes.shape[1]] = codes.numpy(force=True)[start : start + count]
        table[at:end] = table[at - 1]
    uploaded = torch.from_numpy(table).to(device, non_blocking=True)
    if drawn is not None:
        own = uploaded[:, 3 : 3 + drawn.shape[1]]
        # A codebook that the request leaves out has an id beyond the codes, and here it has the first such.
        found = drawn[uploaded[:, 0]].clamp_(0, spec.codebook_size)
        own.copy_(torch.where(uploaded[:, :1] == _ON_HOST, own, found) if (table[:, 0] == _ON_HOST).any() else found)
    return uploaded[:, 1:]

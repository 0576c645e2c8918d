"""Rings [slots, heads, capacity, size] of a sequence's latest rows: position p lies in entry p mod capacity."""

import torch
from torch import Tensor


def held(last: Tensor, capacity: int) -> Tensor:
    """The position in each entry [batch, capacity] once `last` [batch] is written; negative where there is none."""
    return last[:, None] - (last[:, None] - torch.arange(capacity, device=last.device)) % capacity


def write(ring: Tensor, slots: Tensor, positions: Tensor, new: Tensor) -> None:
    """Add `new` [batch, heads, rows, size], which starts at `positions` and may be longer than the ring."""
    _, heads, capacity, size = ring.shape
    if isinstance(new.shape[2], int) and new.shape[2] == 1:
        index = (slots[:, None], torch.arange(heads, device=ring.device), positions[:, None] % capacity)
        ring.index_put_(index, new[:, :, 0].to(ring.dtype))
        return
    row = (held(positions + new.shape[2] - 1, capacity) - positions[:, None])[:, None, :, None]
    latest = new.gather(2, row.clamp(min=0).expand(-1, heads, -1, size)).to(ring.dtype)
    ring.index_put_((slots,), torch.where(row >= 0, latest, ring[slots]))

"""Attention with an output gate, over a whole cache or over a ring that is its sliding window: the definition."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..linear.matvec import normalise
from ..recurrent import rings
from .causal import attend, mix, rotate


def placed(x: Tensor, norm: Tensor, eps: float, at: Tensor, frequencies: Tensor) -> Tensor:
    """Heads [batch, rows, heads, size], normalised and then rotated to their positions `at` [batch, rows]."""
    return rotate(normalise(x, norm, None, eps), at[:, :, None, None].float() * frequencies)


def joined(cache: Tensor, slots: Tensor, written: Tensor, new: Tensor) -> Tensor:
    """Some slots' entries, zero unless `written` [batch, entries], and then `new` rounded as they are, in float32."""
    return torch.cat((torch.where(written[:, None, :, None], cache[slots], 0.0), new.to(cache.dtype)), dim=2).float()


def grouped_mix(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Queries [batch, rows, heads, size] over [batch, kv_heads, keys, size].

    `visible` is bool [batch, kv_heads or 1, rows, keys].
    """
    batch, rows, heads, size = q.shape
    groups = k.shape[1]
    q = (q * size**-0.5).view(batch, rows, groups, heads // groups, size).transpose(1, 2).flatten(2, 3)
    visible = visible[:, :, torch.arange(q.shape[2], device=q.device) // (heads // groups)]
    return mix(q, k, v, visible).reshape(batch, groups, rows, -1).transpose(1, 2).reshape(batch, rows, heads, size)


def _attend_ring(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
) -> Tensor:
    """The new rows join the rings only afterwards, so the rings need be no longer than the window."""
    batch = slots.shape[0]
    _, groups, window, size = keys.shape
    heads = qkv.shape[1] // size - 2 * groups
    rows = qkv.shape[0] // batch
    q, k, v = qkv.view(batch, rows, heads + 2 * groups, size).split((heads, groups, groups), dim=2)
    at = positions[:, None] + torch.arange(rows, device=qkv.device)
    before = rings.held(positions - 1, window)
    q = placed(q, q_norm, eps, at, frequencies)
    k = placed(k, k_norm, eps, at, frequencies).transpose(1, 2)
    v = v.transpose(1, 2)
    held = torch.cat((before, at), dim=1)[:, None, :]
    visible = (held >= 0) & (held <= at[:, :, None]) & (held > at[:, :, None] - window)
    written = before >= 0
    mixed = grouped_mix(q, joined(keys, slots, written, k), joined(values, slots, written, v), visible[:, None])
    rings.write(keys, slots, positions, k)
    rings.write(values, slots, positions, v)
    return mixed.reshape(batch * rows, heads * size)


def attend_gated(
    projected: Tensor,
    keys: Tensor,
    *rest: Tensor | float,
    span: int | None,
    whole: Callable[..., Tensor] = attend,
) -> Tensor:
    """`attention.attend`, whose arguments these are, times the sigmoid of a gate that follows q, k and v in each row.

    With no `span` the caches are rings, and a query sees as many keys as they hold, its own included.
    """
    width = projected.shape[1] // 2 - keys.shape[1] * keys.shape[3]
    qkv = projected[:, :-width].contiguous()
    gate = projected[:, -width:]
    mixed = _attend_ring(qkv, keys, *rest) if span is None else whole(qkv, keys, *rest, span=span)  # type: ignore[arg-type]
    return mixed * gate.sigmoid()

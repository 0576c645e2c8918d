"""Causal grouped-query attention with its q/k norms, RoPE and cache write: the definition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear.matvec import normalise

Index = tuple[Tensor, Tensor, Tensor]  # slots, heads and entries, which broadcast to [batch, rows, kv_heads]


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE that pairs element j with j + size/2. Recipes reorder the rows of adjacent-pair models to match."""
    first, second = x.chunk(2, dim=-1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


def gather(cache: Tensor, slots: Tensor, span: int) -> Tensor:
    """The first `span` entries of some slots, as float32 [batch, kv_heads, span, size]."""
    # Not a slice, which would make a trace assume that `span` is less than the capacity.
    _, groups, capacity, _ = cache.shape
    heads = slots[:, None] * groups + torch.arange(groups, device=cache.device)
    return F.embedding(
        heads[:, :, None] * capacity + torch.arange(span, device=cache.device), cache.flatten(0, 2)
    ).float()


def mix(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention proper, for queries that are already scaled. `visible` is bool [batch, 1, queries, keys]."""
    weights = torch.where(visible, q @ k.transpose(2, 3), -torch.inf).softmax(-1)
    # On a GPU, torch 2.14 compiles a kernel for a product over one key, and the eager model must need no compiler.
    return weights * v if isinstance(v.shape[2], int) and v.shape[2] == 1 else weights @ v


def inlined(x: Tensor) -> Tensor:
    """`stored` where there is no compiler to tell."""
    return x


class Forms(NamedTuple):
    """Steps that a back end may spell its own way, without changing what they compute."""

    gather: Callable[[Tensor, Tensor, int], Tensor] = gather
    mix: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = mix
    stored: Callable[[Tensor], Tensor] = inlined
    write: Callable[[Tensor, Index, Tensor], object] = Tensor.index_put_


PLAIN = Forms()


def attend(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor | None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    *,
    span: int,
    window: Tensor | None = None,
    forms: Forms = PLAIN,
) -> Tensor:
    """Write the new keys and values into the caches, and attend over them and the earlier ones.

    qkv          float32 [batch * rows, (heads + 2 * kv_heads) * size]: each sequence's new rows in turn
    keys, values [slots, kv_heads, capacity, size]
    slots        [batch]: where each sequence's cache is
    positions    [batch]: the position of each sequence's first new row
    frequencies  float32 [size / 2], or None for no positional encoding
    span         how many cache entries to read: at least up to the last new row
    window       if given, a query sees this many keys, its own included, and the caches are rings of at least
                 window + rows - 1 entries, which `span` must cover whole

    Returns float32 [batch * rows, heads * size]. Entries that this sequence has not written may hold anything, NaN
    included. Keys and values round to the cache's dtype; all else is float32.
    """
    batch = slots.shape[0]
    _, groups, capacity, size = keys.shape
    heads = qkv.shape[1] // size - 2 * groups
    rows = qkv.shape[0] // batch
    q, k, v = qkv.view(batch, rows, heads + 2 * groups, size).split((heads, groups, groups), dim=2)
    if q_norm is not None and k_norm is not None:
        q = normalise(q, q_norm, None, eps)
        k = normalise(k, k_norm, None, eps)
    at = positions[:, None] + torch.arange(rows, device=qkv.device)
    if frequencies is not None:
        angles = at[:, :, None, None].float() * frequencies
        q = rotate(q, angles)
        k = rotate(k, angles)

    # Written through the inputs themselves: through a view, AOTInductor would copy the whole cache at every call.
    entry = at if window is None else at % capacity
    index = (slots[:, None, None], torch.arange(groups, device=qkv.device), entry[:, :, None])
    forms.write(keys, index, k.to(keys.dtype))
    forms.write(values, index, v.to(values.dtype))

    last = positions[:, None] + (rows - 1)
    held = torch.arange(span, device=qkv.device)[None, :]  # the position in each entry
    if window is not None:
        held = last - (last - held) % capacity
    written = forms.stored((held >= 0) & (held <= last))
    # The query heads that share a KV head go through as further rows.
    shared = heads // groups
    asking = positions[:, None] + torch.arange(rows * shared, device=qkv.device) // shared
    age = asking[:, :, None].int() - forms.stored(held.int())[:, None, :]
    visible = written[:, None, :] & (age >= 0)
    if window is not None:
        visible = visible & (age < window.int())

    k = forms.gather(keys, slots, span)
    v = torch.where(written[:, None, :, None], forms.gather(values, slots, span), 0.0)
    q = (q * size**-0.5).view(batch, rows, groups, shared, size).transpose(1, 2).flatten(2, 3)
    mixed = forms.mix(q, k, v, visible[:, None]).reshape(batch, groups, rows, shared * size)
    return mixed.transpose(1, 2).reshape(batch * rows, heads * size)


def attend_ring(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    *rest: Any,
    clock: Tensor,
    whole: Callable[..., Tensor] = attend,
) -> Tensor:
    """`attend` with a window, where `positions` count frames. `clock` is the rows a frame, and then the window."""
    rate, window = clock.unbind()
    return whole(qkv, keys, values, slots, positions * rate, *rest, span=keys.shape[2], window=window)

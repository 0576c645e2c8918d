"""A bank of the best key/value records so far, with its gated read and its commit: the definition.

Every token makes a record with a score for each KV head. Records wait until a block of them is complete. The commit
then keeps the `capacity` best of the bank and the block, ties going to the earlier position. A token reads the bank as
it was when its own block began.

A slot holds its records in order of position, with no gaps: first the bank, then those that wait.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..linear.matvec import normalise
from .gated import grouped_mix, joined, placed

_NEVER = 2**40  # the position of an entry that holds no record


def _in_bank(scores: Tensor, made: Tensor, commits: Tensor, capacity: int) -> Tensor:
    """bool [batch, kv_heads, commits, records]: the best of the records that were `made` before each of `commits`."""
    order = scores.sort(dim=-1, descending=True, stable=True).indices
    rank = torch.zeros_like(order).scatter(2, order, torch.arange(order.shape[2], device=order.device).expand_as(order))
    offered = made[:, None, None, :] < commits[:, None, :, None]
    rank = torch.where(offered, rank[:, :, None, :].float(), torch.inf)
    return offered & (rank <= rank.topk(capacity, largest=False, sorted=False).values.amax(-1, keepdim=True))


def recall(
    projected: Tensor,
    written: Tensor,
    keys: Tensor,
    values: Tensor,
    scores: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    gate: Tensor,
    gate_bias: Tensor,
    gate_scale: Tensor,
    admission: Tensor,
    eps: float,
    capacity: int,
) -> Tensor:
    """Read the bank for each new row, add the rows' records, and commit the blocks that they complete.

    projected    float32 [batch * rows, (heads + 2 * kv_heads) * size + rank]: q, k, v, and the admission's features
    written      float32 [batch * rows, 2 * kv_heads * size], which is added to k and v
    keys, values [slots, kv_heads, capacity + block, size]
    scores       float32 [slots, kv_heads, capacity + block]
    gate         float32 [heads, size]: a head's read is scaled by gate_scale sigmoid(q . gate + gate_bias), before RoPE
    admission    float32 [kv_heads, rank]: a record's score is admission . silu(features)

    Returns float32 [batch * rows, heads * size]. Beside the bank a query sees one entry of logit 0 and value 0.
    Entries that hold no record may hold anything, NaN included.
    """
    batch = slots.shape[0]
    _, groups, room, size = keys.shape
    heads = gate.shape[0]
    device = projected.device
    rows = projected.shape[0] // batch
    block = room - capacity
    q, kv, features = projected.view(batch, rows, -1).split((heads * size, 2 * groups * size, admission.shape[1]), 2)
    q = q.unflatten(2, (heads, size))
    k, v = (kv + written.view(batch, rows, -1)).unflatten(2, (2 * groups, size)).chunk(2, dim=2)
    opened = gate_scale * torch.sigmoid((normalise(q, q_norm, None, eps) * gate).sum(-1) + gate_bias)
    at = positions[:, None] + torch.arange(rows, device=device)
    end = positions[:, None] + rows

    # The bank's records count as made just before the last commit: only their order matters any more.
    committed = positions[:, None] // block * block
    made = committed - committed.clamp(max=capacity) + torch.arange(room, device=device)
    present = made < positions[:, None]
    made = torch.cat((torch.where(present, made, _NEVER), at), dim=1)
    new_scores = (F.silu(features)[:, None] * admission[:, None, :]).sum(-1)
    all_scores = torch.cat((torch.where(present[:, None], scores[slots], 0.0), new_scores), dim=2)
    all_keys = joined(keys, slots, present, placed(k, k_norm, eps, at, frequencies).transpose(1, 2))
    all_values = joined(values, slots, present, v.transpose(1, 2))

    visible = F.pad(_in_bank(all_scores, made, at // block * block, capacity), (0, 1), value=True)
    with_null = (F.pad(records, (0, 0, 0, 1)) for records in (all_keys, all_values))
    read = grouped_mix(placed(q, q_norm, eps, at, frequencies), *with_null, visible)  # type: ignore[call-arg]

    committed = end // block * block
    stays = _in_bank(all_scores, made, committed, capacity)[:, :, 0] | ((made >= committed) & (made < end))[:, None]
    source = stays.float().sort(dim=-1, descending=True, stable=True).indices[:, :, :room]
    scores.index_put_((slots,), all_scores.gather(2, source))
    for cache, records in ((keys, all_keys), (values, all_values)):
        cache.index_put_((slots,), records.gather(2, source[..., None].expand(-1, -1, -1, size)).to(cache.dtype))
    return (read * opened[..., None]).reshape(batch * rows, heads * size)

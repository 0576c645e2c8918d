"""Attention within each of several sequences that lie end to end, with its q/k norms and RoPE: the definition."""

import torch
from torch import Tensor

from ..linear.matvec import normalise
from .causal import mix, rotate


def attend_packed(
    qkv: Tensor,
    sequences: Tensor,
    starts: Tensor,
    frequencies: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
    groups: int,
) -> Tensor:
    """Every row sees every row of its own sequence, and no other. Positions count from the start of each.

    qkv        [rows, (heads + 2 * groups) * size]
    sequences  [rows]: the sequence of each row, counting up from 0
    starts     the first row of each sequence, and then the number of rows

    Returns float32 [rows, heads * size]. A NaN stays within its sequence.
    """
    rows = qkv.shape[0]
    size = q_norm.shape[0]
    heads = qkv.shape[1] // size - 2 * groups
    q, k, v = qkv.float().view(rows, -1, size).split((heads, groups, groups), dim=1)
    positions = torch.arange(rows, device=qkv.device) - starts.index_select(0, sequences)
    angles = positions[:, None, None].float() * frequencies
    q = rotate(normalise(q, q_norm, None, eps), angles)
    k = rotate(normalise(k, k_norm, None, eps), angles)

    # A weight of 0 does not keep a NaN value from other sequences, so it spoils its own row instead.
    sound = v.isfinite()
    v = torch.where(sound, v, 0.0)
    spoilt = ~sound.flatten(1).all(1, keepdim=True)
    k, v = (part.index_select(1, torch.arange(heads, device=qkv.device) // (heads // groups)) for part in (k, v))
    q, k, v = (part.transpose(0, 1)[None] for part in (q * size**-0.5, k, v))
    mixed = mix(q, k, v, sequences[:, None] == sequences)
    return torch.where(spoilt, torch.nan, mixed[0].transpose(0, 1).reshape(rows, heads * size))

"""One step of masked generation, from logits to filled cells: the definitions.

A cell is one codebook of one frame. The frames of several requests lie end to end, and `artifacts.masking` gives the
layout of each one's `controls` and `counters`. The last id of a codebook is the mask.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...artifacts.controls import NOT_FINITE, Controls

_WORD = 2**32 - 1
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_SHARE_KEPT = 0.1  # of the ids, when codes are drawn


def control(controls: Tensor, name: str) -> Tensor:
    """One setting of each frame, as [frames, 1]."""
    return controls[:, Controls._fields.index(name), None]


def threefry(key: tuple[Tensor, Tensor], first: Tensor, second: Tensor) -> Tensor:
    """The first word of Threefry-2x32-20, on words held in int64. Unlike Philox, it has no product to overflow."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    first = (first + keys[0]) & _WORD
    second = (second + keys[1]) & _WORD
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            first = (first + second) & _WORD
            second = (((second * 2**bits) & _WORD) | torch.bitwise_right_shift(second, 32 - bits)) ^ first
        first = (first + keys[turn % 3]) & _WORD
        second = (second + keys[(turn + 1) % 3] + turn) & _WORD
    return first


def uniforms(counters: Tensor, lanes: Tensor) -> Tensor:
    """float32 [frames, lanes] in [0, 1). Each is a pure function of its request's key, the step, frame and lane."""
    low, high, place = counters.split(1, dim=1)
    return torch.bitwise_right_shift(threefry((low, high), place, lanes[None, :]), 8).float() * 2**-24


def gumbel(uniform: Tensor) -> Tensor:
    return -(1e-10 - (uniform + 1e-10).log()).log()


def unmask(
    logits: Tensor,
    codes: Tensor,
    owners: Tensor,
    quota: Tensor,
    controls: Tensor,
    uniform: Tensor,
    *,
    stored: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """`codes` with each request's best masked cells set to their likeliest codes. Equal scores rank by place.

    logits   float32 [frames, codebooks, ids], already guided
    codes    [frames, codebooks]
    owners   [frames]: equal for the frames of one request
    quota    [frames]: how many cells the frame's request fills in this step
    uniform  [frames, codebooks]

    A cell whose logits are not finite becomes NOT_FINITE.
    """
    mask = logits.shape[2] - 1
    best, likeliest = logits[:, :, :mask].max(-1)
    depth = torch.arange(codes.shape[1], device=codes.device)
    # The noise is scaled up rather than the scores down: the order is the same, and 0 needs no case of its own.
    scores = best - logits.logsumexp(-1) - depth * control(controls, "layer_penalty")
    scores = scores + control(controls, "position_temperature") * gumbel(uniform)

    ranked = stored(torch.where(codes == mask, scores, -torch.inf).flatten())
    owner = stored(owners.int()[:, None].expand(codes.shape).flatten())
    place = torch.arange(ranked.shape[0], device=codes.device, dtype=torch.int32)
    ahead = (ranked > ranked[:, None]) | ((ranked == ranked[:, None]) & (place < place[:, None]))
    rank = (ahead & (owner == owner[:, None])).sum(1, dtype=torch.int32).view(codes.shape)
    filled = torch.where((codes == mask) & (rank < quota[:, None]), likeliest, codes)
    return torch.where(logits.isfinite().all(-1), filled, NOT_FINITE)


def redraw(logits: Tensor, codes: Tensor, filled: Tensor, controls: Tensor, uniform: Tensor) -> Tensor:
    """`filled`, with its new cells drawn from the likeliest tenth of the ids where the class temperature is above 0.

    `uniform` has the shape of `logits`.
    """
    temperature = control(controls, "class_temperature")
    valid = logits[:, :, :-1]
    least = valid.topk(math.ceil(_SHARE_KEPT * logits.shape[2])).values[:, :, -1:]
    noisy = valid + temperature[:, :, None] * gumbel(uniform[:, :, :-1])
    drawn = torch.where(valid >= least, noisy, -torch.inf).argmax(-1)
    return torch.where((filled != codes) & (filled != NOT_FINITE) & (temperature > 0), drawn, filled)

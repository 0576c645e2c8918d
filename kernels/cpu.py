"""The definitions' steps spelt so that Inductor compiles them into fast CPU code. They compute the same values."""

import math

import torch
from torch import Tensor

from .attention.causal import mix


def stored(x: Tensor) -> Tensor:
    """Make Inductor compute `x` once, instead of inlining its formula into the inner loop of a product."""
    from torch._inductor.inductor_prims import force_stride_order

    # Flat, because torch 2.11 cannot order strides that are products of dynamic sizes.
    return force_stride_order(x.reshape(-1), (1,)).view(x.shape)


def many_rows(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    # Most processors have no half-precision matrix product, and the emulated one is far slower than converting.
    return x @ weight.float().T


def few_rows(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """As a reduction this compiles to one vectorised pass over the weights, which BLAS does not match for one row."""
    if x.shape[0] > 2:
        return many_rows(x, weight, dtype)
    # Several parts of the weight go through one loop, so that their sums and their memory reads overlap.
    parts = math.gcd(weight.shape[0], 4)
    if weight.dtype != torch.int8 or weight.shape[1] % 4:
        x = stored(x)
        return torch.cat([(x[:, None, :] * part.float()).sum(-1) for part in weight.chunk(parts)], dim=1)
    # Inductor's own int8 conversion is several times slower than taking four bytes from a word with shifts.
    lanes = stored(x.unflatten(1, (-1, 4)).permute(2, 0, 1))[:, :, None, :]
    sums = []
    for words in weight.view(torch.int32).chunk(parts):
        a, b, c, d = (lanes[byte] * ((words << (24 - 8 * byte)) >> 24).float() for byte in range(4))
        sums.append(((a + b) + (c + d)).sum(-1))
    return torch.cat(sums, dim=1)


def gather(cache: Tensor, slots: Tensor, span: int) -> Tensor:
    # With an index for each dimension only the slot is looked up, and the loops over the rest vectorise.
    return cache[slots[:, None, None], torch.arange(cache.shape[1])[:, None], torch.arange(span)].float()


def mix_few(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    # Reductions read the cache where it lies; a matrix product would need the slot copied out first.
    scores = torch.sum(stored(q)[..., None, :] * k[..., None, :, :], dim=-1)
    weights = stored(torch.where(stored(visible), scores, -torch.inf).softmax(-1))
    return torch.sum(weights[..., None] * v[..., None, :, :], dim=-2)


def mix_many(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    return mix(q, k, v, stored(visible))

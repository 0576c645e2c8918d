"""The operators that programs are written in, and which implementation each target uses."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .attention import Forms, attend
from .matvec import matvec
from .sampling import sample


class Ops(NamedTuple):
    matvec: Callable[..., Tensor]  # one row a sequence
    matmul: Callable[..., Tensor]  # the same function, for many rows
    attend_one: Callable[..., Tensor]  # `attend` for one new row a sequence, with no window
    attend: Callable[..., Tensor]
    sample: Callable[..., tuple[Tensor, ...]]


DEFINITIONS = Ops(matvec, matvec, attend, attend, sample)


def for_inductor(device_type: str) -> Ops:
    """The forms that compile to the fastest code."""
    if device_type == "cuda":
        from . import attention_triton, matvec_triton, sampling_triton

        return Ops(matvec_triton.matvec, matvec, attention_triton.attend_one, attend, sampling_triton.sample)
    return Ops(
        partial(matvec, product=_cpu_few_rows),
        partial(matvec, product=_cpu_many_rows),
        partial(attend, forms=Forms(_cpu_gather, _cpu_one_query, _stored)),
        partial(attend, forms=Forms(_cpu_gather, torch.matmul, _stored)),
        sample,
    )


def _stored(x: Tensor) -> Tensor:
    """Make Inductor compute `x` once, instead of inlining its formula into the inner loop of a product."""
    from torch._inductor.inductor_prims import force_stride_order

    x = x.contiguous()
    return force_stride_order(x, x.stride())


def _cpu_many_rows(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    # Most processors have no half-precision matrix product, and the emulated one is far slower than converting.
    return x @ weight.float().T


def _cpu_few_rows(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    # As a reduction this compiles to one vectorised pass over the weights, which BLAS does not match for one row.
    if x.shape[0] > 2:
        return _cpu_many_rows(x, weight, dtype)
    # Several parts of the weight go through one loop, so that their sums and their memory reads overlap.
    x, parts = _stored(x), math.gcd(weight.shape[0], 4)
    return torch.cat([(x[:, None, :] * part.float()).sum(-1) for part in weight.chunk(parts)], dim=1)


def _cpu_gather(cache: Tensor, slots: Tensor, span: int) -> Tensor:
    # With an index for each dimension only the slot is looked up, and the loops over the rest vectorise.
    return cache[slots[:, None, None], torch.arange(cache.shape[1])[:, None], torch.arange(span)].float()


def _cpu_one_query(left: Tensor, right: Tensor) -> Tensor:
    # A reduction reads the cache where it lies; a matrix product would need the slot copied out first.
    return torch.sum(_stored(left)[..., None] * right[..., None, :, :], dim=-2)

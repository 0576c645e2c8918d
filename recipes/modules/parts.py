"""Modules to build a block from. They are plain PyTorch by themselves, and one of our kernels each in a bundle."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...artifacts.errors import Error, unknown
from ...kernels.attention.causal import rotate
from ...kernels.linear.matvec import ACTIVATIONS, normalise


class FusedLinear(nn.Module):
    """`residual + scale * activation(linear(norm(x)))`, where `linear` is these layers' results side by side.

    With the activation "swiglu", the first half of those is the gate. `scale` is a layer scale, [columns].
    """

    def __init__(
        self, *linears: nn.Linear, norm: nn.Module | None = None, activation: str = "none", scale: Tensor | None = None
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise unknown("activation of a FusedLinear:", activation, ACTIVATIONS)
        if not linears or not all(map(_is_plain, linears)):
            raise Error("A FusedLinear takes one or more plain nn.Linear layers, with no hooks. Call others apart.")
        self.linears = nn.ModuleList(linears)
        self.norm = nn.Identity() if norm is None else norm
        self.activation = activation
        self.scale = scale

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        linears = cast(Sequence[nn.Linear], self.linears)
        weights: list[Tensor] = [linear.weight for linear in linears]
        biases: list[Tensor | None] = [linear.bias for linear in linears]
        filled = [own.new_zeros(len(own)) if bias is None else bias for own, bias in zip(weights, biases, strict=True)]
        bias = None if all(bias is None for bias in biases) else torch.cat(filled)
        y = ACTIVATIONS[self.activation](F.linear(self.norm(x), torch.cat(weights), bias))
        if self.scale is not None:
            y = y * self.scale
        return y if residual is None else residual + y


def _is_plain(linear: nn.Linear) -> bool:
    """A subclass, an adapter around it or a hook, such as pruning's, computes more than its weight says."""
    own = getattr(getattr(linear, "forward", None), "__func__", None)
    return own is nn.Linear.forward and not (linear._forward_hooks or linear._forward_pre_hooks)


class Attention(nn.Module):
    """Causal grouped-query attention: [batch, rows, (heads + 2 * kv_heads) * size] to [batch, rows, heads * size].

    `q_norm` and `k_norm` are the gains [size] of an RMSNorm on each head. RoPE follows, at `frequencies` [size / 2],
    and pairs the two halves of a head.
    """

    def __init__(
        self,
        kv_heads: int,
        head_size: int,
        *,
        frequencies: Tensor | None = None,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        if (q_norm is None) != (k_norm is None):
            raise Error("Attention takes q_norm and k_norm together. Give both, or apply the one before it.")
        for name, tensor, size in (
            ("frequencies", frequencies, head_size / 2),
            ("q_norm", q_norm, head_size),
            ("k_norm", k_norm, head_size),
        ):
            if tensor is not None and not (isinstance(tensor, Tensor) and tensor.shape == (size,)):
                raise Error(f"With heads of {head_size}, Attention takes {name} as a tensor [{size:g}].")
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.frequencies = nn.Buffer(frequencies, persistent=False) if frequencies is not None else None
        self.q_norm = q_norm
        self.k_norm = k_norm
        self.eps = eps

    def forward(self, qkv: Tensor) -> Tensor:
        terms = (self.frequencies, self.q_norm, self.k_norm, self.eps)
        return torch.ops.framekiln.attention(qkv, *terms, self.kv_heads, self.head_size)


def _attend(
    qkv: Tensor,
    frequencies: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    kv_heads: int,
    head_size: int,
) -> Tensor:
    heads = qkv.shape[-1] // head_size - 2 * kv_heads
    q, k, v = qkv.float().unflatten(-1, (-1, head_size)).transpose(-3, -2).split((heads, kv_heads, kv_heads), dim=-3)
    if q_norm is not None and k_norm is not None:
        q = normalise(q, q_norm, None, eps)
        k = normalise(k, k_norm, None, eps)
    if frequencies is not None:
        angles = torch.arange(qkv.shape[-2], device=qkv.device)[:, None] * frequencies
        q = rotate(q, angles)
        k = rotate(k, angles)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(-3, -2).flatten(-2).to(qkv.dtype)


# As an operator it stays one node of a trace. As a composite, it has the gradient of its parts.
torch.library.define("framekiln::attention", torch.library.infer_schema(_attend, mutates_args=()))
torch.library.impl("framekiln::attention", "CompositeImplicitAutograd", _attend)

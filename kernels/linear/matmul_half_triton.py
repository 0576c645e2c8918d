"""`matvec.matvec` for any number of rows in half precision, batch-invariant: a row's bits do not depend on the others.

The input rounds to the model's dtype, and sums are float32. One kernel holds three sizes of tile and picks among them
by the number of rows. Each has the weights as the tensor cores' first factor, 64 rows at a time, and goes through K in
order, so all give the same sums. An activation's result, which only the next product reads, stays rounded.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from ..overlap_triton import overlapping, overlaps, wait_for_previous
from .custom_op import product_op
from .epilogue_triton import SWIGLU, activate, activation_code, affine, output_terms, prefetch
from .matvec_batch_triton import rounded_input
from .operands import Operands

_PROGRAMS = 264  # each takes tile after tile, so that the grid need not follow the rows
_AHEAD = 2**23  # bytes of the weight that are fetched before the previous kernel ends


@triton.jit
def _half_tiles(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BIAS: tl.constexpr,
    SCALE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    across = tl.cdiv(count, BLOCK_M)  # neighbouring programs share a tile of the weight while it is in L2
    for tile in range(tl.program_id(0), across * tl.cdiv(N, BLOCK_N), tl.num_programs(0)):
        rows = tile % across * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
        outputs = tile // across * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        sources = tl.minimum(outputs, N - 1)
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        up_total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            at = start + tl.arange(0, BLOCK_K)
            x = tl.load(x_ptr + rows * K + at[:, None], mask=(rows < count) & (at[:, None] < K), other=0.0)
            weights = tl.load(weight_ptr + sources * K + at[None, :], mask=at[None, :] < K, other=0)
            total = tl.dot(weights.to(x.dtype), x, total)
            if ACTIVATION == SWIGLU:
                weights = tl.load(weight_ptr + (N + sources) * K + at[None, :], mask=at[None, :] < K, other=0)
                up_total = tl.dot(weights.to(x.dtype), x, up_total)

        scale, bias = output_terms(scale_ptr, bias_ptr, sources, SCALE, BIAS)
        y = activate(affine(total, scale, bias), ACTIVATION)
        if ACTIVATION == SWIGLU:
            scale, bias = output_terms(scale_ptr, bias_ptr, N + sources, SCALE, BIAS)
            y *= affine(up_total, scale, bias)
        inside = (rows < count) & (outputs < N)
        if RESIDUAL:
            y += tl.load(residual_ptr + rows * N + outputs, mask=inside)
        tl.store(out_ptr + rows * N + outputs, y.to(out_ptr.dtype.element_ty), mask=inside)


@overlapping
@triton.jit
def _half_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    few: tl.tensor,
    many: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BIAS: tl.constexpr,
    SCALE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """Up to `few` rows take the smallest tile, and more than `many` the largest. None takes over 96 KB of memory."""
    FACTORS: tl.constexpr = 2 if ACTIVATION == SWIGLU else 1
    if OVERLAP and LINES > 0:
        for first in range(tl.program_id(0) * 8, FACTORS * N, tl.num_programs(0) * 8):
            prefetch(weight_ptr, tl.minimum(first + tl.arange(0, 8), FACTORS * N - 1), 0, K, LINES)
    wait_for_previous(OVERLAP)
    count = tl.cast(m, tl.int32)
    # fmt: off
    if count <= few:
        _half_tiles(
            x_ptr, weight_ptr, bias_ptr, scale_ptr, residual_ptr, out_ptr, count, N, K, BIAS, SCALE, RESIDUAL,
            ACTIVATION, 16, 64, 128 // FACTORS, 3 + FACTORS,
        )
    elif count <= many:
        _half_tiles(
            x_ptr, weight_ptr, bias_ptr, scale_ptr, residual_ptr, out_ptr, count, N, K, BIAS, SCALE, RESIDUAL,
            ACTIVATION, 64, 64, 64, 8 - 2 * FACTORS,
        )
    else:
        _half_tiles(
            x_ptr, weight_ptr, bias_ptr, scale_ptr, residual_ptr, out_ptr, count, N, K, BIAS, SCALE, RESIDUAL,
            ACTIVATION, 128, 128 // FACTORS, 64, 3,
        )
    # fmt: on


def thresholds(n: int, *, gated: bool) -> tuple[int, int]:
    """The most rows for the small tile and for the middle one: a larger tile pays once it fills an H100."""
    narrow = triton.cdiv(n, 64)
    wide = narrow if gated else triton.cdiv(n, 128)
    return 16 * max(1, 132 // narrow), max(64, 128 * (96 // wide))


def _launch(operands: Operands) -> Tensor:
    _, weight, bias, _, _, residual, _, activation = operands
    x = rounded_input(operands).to(weight.dtype)
    rows, k = x.shape
    n = operands.width
    out = x.new_empty((rows, n), dtype=torch.float32 if activation == "none" else x.dtype)
    lines = min(_AHEAD // len(weight.values), k * weight.values.element_size()) // 128
    wrap_triton(_half_kernel)[(_PROGRAMS,)](
        x,
        weight.values,
        *(weight.values if term is None else term for term in (bias, weight.scale, residual)),  # absent ones go unread
        out,
        rows,
        *thresholds(n, gated=operands.gated),
        N=n,
        K=k,
        BIAS=bias is not None,
        SCALE=weight.format == "int8",
        RESIDUAL=residual is not None,
        ACTIVATION=activation_code(activation),
        OVERLAP=overlaps(x),
        LINES=lines and triton.next_power_of_2(lines),
        num_warps=4,
    )
    return out


matmul = product_op("framekiln::matmul_half", _launch)


def half_or(exact: Callable[[Operands], Tensor], operands: Operands) -> Tensor:
    """This product, or `exact` if the model is float32."""
    return exact(operands) if operands.weight.dtype == torch.float32 else matmul(operands)

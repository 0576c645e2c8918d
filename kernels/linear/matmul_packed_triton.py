"""`matvec.matvec` for hundreds or thousands of rows, on tensor cores.

Unlike cuBLAS, it sums in one order however many rows there are, so a row's bits do not depend on the others. The input
rounds to the model's dtype, and sums are float32. After a norm the result stays rounded, since only attention or the
next product reads it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..gpus import Gpu, tiled_for
from .epilogue_triton import SWIGLU, activate, activation_code, affine, output_terms
from .matvec import normalised
from .operands import Operands


@triton.jit
def _rows_kernel(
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
) -> None:
    rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    lanes = tl.arange(0, BLOCK_N)
    if ACTIVATION == SWIGLU:  # a gate and its up projection lie side by side in the tile, and so in one thread
        outputs = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        sources = tl.minimum(tl.program_id(0) * (BLOCK_N // 2) + lanes // 2, N - 1) + lanes % 2 * N
    else:
        outputs = tl.program_id(0) * BLOCK_N + lanes
        sources = tl.minimum(outputs, N - 1)
    at = tl.arange(0, BLOCK_K)
    inputs = x_ptr + tl.minimum(rows, tl.cast(count, tl.int32) - 1)[:, None] * K + at[None, :]
    weights = weight_ptr + sources[None, :] * K + at[:, None]

    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K:
            x = tl.load(inputs + start, mask=start + at[None, :] < K, other=0.0)
            tile = tl.load(weights + start, mask=start + at[:, None] < K, other=0)
        else:
            x = tl.load(inputs + start)
            tile = tl.load(weights + start)
        y = tl.dot(x, tile.to(x.dtype), y, input_precision="ieee")

    if SCALE or BIAS:
        scale, bias = output_terms(scale_ptr, bias_ptr, sources[None, :], SCALE, BIAS)
        y = affine(y, scale, bias)
    if ACTIVATION == SWIGLU:
        gate, up = tl.split(tl.reshape(y, (BLOCK_M, BLOCK_N // 2, 2)))
        result = activate(gate, ACTIVATION) * up
    else:
        result = activate(y, ACTIVATION)
    offsets = rows[:, None] * N + outputs[None, :]
    inside = (rows[:, None] < count) & (outputs[None, :] < N)
    if RESIDUAL:
        result += tl.load(residual_ptr + offsets, mask=inside, other=0.0)
    tl.store(out_ptr + offsets, result.to(out_ptr.dtype.element_ty), mask=inside)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def tiling(gpu: Gpu, dtype: torch.dtype, n: int) -> Tiling:
    """One tile serves every count of rows. Few outputs want small ones, or one request would leave most cores idle."""
    if dtype == torch.float32 or not gpu.has_tensor_cores:
        return Tiling(64, 64, 16, 4, 3)
    return Tiling(128, 128, 64, 8, 3) if n > 2048 else Tiling(128, 64, 64, 4, 4)


@triton_op("framekiln::many_rows", mutates_args=())
def _many_rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    activation: str,
    rounded: bool,
) -> Tensor:
    rows, k = x.shape
    tile = tiling(tiled_for(x.device), x.dtype, weight.shape[0])
    n = weight.shape[0] // 2 if activation == "swiglu" else weight.shape[0]
    out = x.new_empty((rows, n), dtype=x.dtype if rounded else torch.float32)
    wrap_triton(_rows_kernel)[(triton.cdiv(weight.shape[0], tile.columns), (rows + tile.rows - 1) // tile.rows)](
        x,
        weight,
        *(weight if tensor is None else tensor for tensor in (bias, scale, residual)),  # absent ones go unread
        out,
        rows,
        N=n,
        K=k,
        BIAS=bias is not None,
        SCALE=scale is not None,
        RESIDUAL=residual is not None,
        ACTIVATION=activation_code(activation),
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def matmul(operands: Operands) -> Tensor:
    weight = operands.weight
    x = normalised(operands).to(weight.dtype)
    rounded = operands.norm_weight is not None and operands.residual is None
    return _many_rows(x, weight.values, operands.bias, weight.scale, operands.residual, operands.activation, rounded)

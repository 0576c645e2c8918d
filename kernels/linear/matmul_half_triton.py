"""`matvec.matvec` for any number of rows in half precision, batch-invariant: a row's bits do not depend on the others.

The input rounds to the model's dtype, and sums are float32. One kernel holds three sizes of tile and picks among them
by the number of rows. Each goes through K in order on the tensor cores, so all give the same sums. An activation's
result, which only the next product reads, stays rounded.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from ..gpus import tiled_for
from ..overlap_triton import overlapping, overlaps, wait_for_previous
from .custom_op import product_op
from .epilogue_triton import SWIGLU, activate, activation_code, affine, output_terms, prefetch
from .matvec_batch_triton import rounded_input
from .operands import Operands

_AHEAD = 5 * 2**20  # bytes of a weight that is fetched whole before the previous kernel ends
_LARGE = 2**23  # elements of a weight


@triton.jit
def _half_sums(
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    first_rows: tl.tensor,
    second_rows: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Some rows of one matrix times some of another. One of the two may be int8."""
    total = tl.zeros((firsts.shape[0], seconds.shape[0]), tl.float32)
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        at = start + tl.arange(0, BLOCK_K)
        in_first = firsts[:, None] < first_rows
        in_second = seconds[None, :] < second_rows
        if K % BLOCK_K:
            in_first = in_first & (at[None, :] < K)
            in_second = in_second & (at[:, None] < K)
        first = tl.load(first_ptr + firsts[:, None] * K + at[None, :], mask=in_first, other=0)
        second = tl.load(second_ptr + seconds[None, :] * K + at[:, None], mask=in_second, other=0)
        if first.dtype == tl.int8:
            total = tl.dot(first.to(second.dtype), second, total)
        else:
            total = tl.dot(first, second.to(first.dtype), total)
    return total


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
    MEMORY: tl.constexpr,
) -> None:
    FACTORS: tl.constexpr = 2 if ACTIVATION == SWIGLU else 1
    OUTPUTS: tl.constexpr = BLOCK_N // FACTORS
    STAGES: tl.constexpr = MEMORY // (2 * BLOCK_K * (BLOCK_M + BLOCK_N))
    across = tl.cdiv(count, BLOCK_M)  # neighbouring programs share a tile of the weight while it is in L2
    for tile in range(tl.program_id(0), across * tl.cdiv(N, OUTPUTS), tl.num_programs(0)):
        rows = tile % across * BLOCK_M + tl.arange(0, BLOCK_M)
        lanes = tl.arange(0, BLOCK_N)  # a gate and its up projection lie side by side, and so in one thread
        sources = tl.minimum(tile // across * OUTPUTS + lanes // FACTORS, N - 1) + lanes % FACTORS * N
        if BLOCK_M < 64:  # Hopper's quickest products take 64 rows of their first factor
            y = tl.trans(_half_sums(weight_ptr, x_ptr, sources, rows, FACTORS * N, count, K, BLOCK_K, STAGES))
        else:
            y = _half_sums(x_ptr, weight_ptr, rows, sources, count, FACTORS * N, K, BLOCK_K, STAGES)
        if SCALE or BIAS:
            scale, bias = output_terms(scale_ptr, bias_ptr, sources[None, :], SCALE, BIAS)
            y = affine(y, scale, bias)
        if ACTIVATION == SWIGLU:
            gate, up = tl.split(tl.reshape(y, (BLOCK_M, OUTPUTS, 2)))
            result = activate(gate, ACTIVATION) * up
        else:
            result = activate(y, ACTIVATION)
        outputs = tile // across * OUTPUTS + tl.arange(0, OUTPUTS)
        offsets = rows[:, None] * N + outputs[None, :]
        inside = (rows[:, None] < count) & (outputs[None, :] < N)
        if RESIDUAL:
            result += tl.load(residual_ptr + offsets, mask=inside)
        tl.store(out_ptr + offsets, result.to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit
def _half_cost(
    count: tl.tensor, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CORES: tl.constexpr
) -> tl.tensor:
    """What the busiest multiprocessor loads for each column of K, which is what its time goes on."""
    return tl.cdiv(tl.cdiv(count, BLOCK_M) * ((WIDTH + BLOCK_N - 1) // BLOCK_N), CORES) * (BLOCK_M + BLOCK_N)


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
    N: tl.constexpr,
    K: tl.constexpr,
    BIAS: tl.constexpr,
    SCALE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
    LINES: tl.constexpr,
    MEMORY: tl.constexpr,
    CORES: tl.constexpr,
    SMALL_M: tl.constexpr,
    SMALL_K: tl.constexpr,
    MIDDLE_N: tl.constexpr,
    MIDDLE_K: tl.constexpr,
    LARGE_M: tl.constexpr,
    LARGE_K: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * N if ACTIVATION == SWIGLU else N
    if OVERLAP and LINES > 0:
        for first in range(tl.program_id(0) * 8, WIDTH, tl.num_programs(0) * 8):
            prefetch(weight_ptr, tl.minimum(first + tl.arange(0, 8), WIDTH - 1), 0, K, LINES)
    count = tl.cast(m, tl.int32)
    small = _half_cost(count, WIDTH, SMALL_M, 64, CORES)
    middle = _half_cost(count, WIDTH, 64, MIDDLE_N, CORES)
    large = _half_cost(count, WIDTH, LARGE_M, 128, CORES)
    wait_for_previous(OVERLAP)
    # fmt: off
    if small < tl.minimum(middle, large):
        _half_tiles(
            x_ptr, weight_ptr, bias_ptr, scale_ptr, residual_ptr, out_ptr, count, N, K, BIAS, SCALE, RESIDUAL,
            ACTIVATION, SMALL_M, 64, SMALL_K, MEMORY,
        )
    elif middle <= large:
        _half_tiles(
            x_ptr, weight_ptr, bias_ptr, scale_ptr, residual_ptr, out_ptr, count, N, K, BIAS, SCALE, RESIDUAL,
            ACTIVATION, 64, MIDDLE_N, MIDDLE_K, MEMORY,
        )
    else:
        _half_tiles(
            x_ptr, weight_ptr, bias_ptr, scale_ptr, residual_ptr, out_ptr, count, N, K, BIAS, SCALE, RESIDUAL,
            ACTIVATION, LARGE_M, 128, LARGE_K, MEMORY,
        )
    # fmt: on


class Tiling(NamedTuple):
    """The tiles are `small_rows` by 64 outputs, 64 by `middle_outputs`, and `large_rows` by 128."""

    programs: int  # each takes tile after tile, so that the grid need not follow the rows
    warps: int
    memory: int  # shared, in bytes, which decides how deep a tile's pipeline is
    small_rows: int
    middle_outputs: int
    middle_depth: int
    large_rows: int
    small_depth: int = 128
    large_depth: int = 64


def tiling(elements: int, device: torch.device) -> Tiling:
    """Among the best of a sweep on an H100. Small programs start sooner, and leave room for other kernels."""
    gpu = tiled_for(device)
    cores = gpu.multiprocessors
    if not gpu.has_tensor_cores:  # a tile's multiply-adds are unrolled, so it is shallow
        return Tiling(2 * cores, 8, 12 * 2**10, 16, 64, 16, 64, small_depth=32, large_depth=16)
    if elements > _LARGE and gpu.shared_memory >= 192 * 2**10:
        return Tiling(cores, 8, 192 * 2**10, 64, 128, 128, 128)
    return Tiling(2 * cores, 4, min(gpu.shared_memory, 96 * 2**10), 16, 64, 64, 64)


def _launch(operands: Operands) -> Tensor:
    _, weight, bias, _, _, residual, _, activation, _ = operands
    x = rounded_input(operands).to(weight.dtype)
    rows, k = x.shape
    n = operands.width
    out = x.new_empty((rows, n), dtype=torch.float32 if activation == "none" else x.dtype)
    tile = tiling(weight.values.numel(), x.device)
    size = k * weight.values.element_size()
    ahead = size * weight.values.shape[0] <= _AHEAD
    wrap_triton(_half_kernel)[(tile.programs,)](
        x,
        weight.values,
        *(weight.values if term is None else term for term in (bias, weight.scale, residual)),  # absent ones go unread
        out,
        rows,
        N=n,
        K=k,
        BIAS=bias is not None,
        SCALE=weight.format == "int8",
        RESIDUAL=residual is not None,
        ACTIVATION=activation_code(activation),
        OVERLAP=overlaps(x),
        LINES=triton.next_power_of_2(triton.cdiv(size, 128)) if ahead else 0,
        MEMORY=tile.memory,
        CORES=tiled_for(x.device).multiprocessors,
        SMALL_M=tile.small_rows,
        SMALL_K=tile.small_depth,
        MIDDLE_N=tile.middle_outputs,
        MIDDLE_K=tile.middle_depth,
        LARGE_M=tile.large_rows,
        LARGE_K=tile.large_depth,
        num_warps=tile.warps,
    )
    return out


matmul = product_op("framekiln::matmul_half", _launch)


def half_or(exact: Callable[[Operands], Tensor], operands: Operands) -> Tensor:
    """This product, or `exact` if the model is float32."""
    return exact(operands) if operands.weight.dtype == torch.float32 else matmul(operands)

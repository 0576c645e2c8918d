"""`convolution.convolve` in half precision: a product that reads each tap from the signal, so that none is stored.

The signal rounds to the weight's dtype, and sums are float32. Every row takes the same tile, so it is batch-invariant.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..convolution import Padded, convolve
from ..gpus import Gpu, tiled_for
from .operands import Operands


@triton.jit
def _convolution_kernel(
    signal_ptr: tl.tensor,
    places_ptr: tl.tensor,
    lags_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N  # neighbouring programs share their rows while in L2
    PARTS: tl.constexpr = (WIDTH + BLOCK_K - 1) // BLOCK_K  # of a tap
    rows = tl.program_id(0) // ACROSS * BLOCK_M + tl.arange(0, BLOCK_M)
    outputs = tl.program_id(0) % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    oldest = tl.load(lags_ptr).to(tl.int32)
    spacing = oldest // (TAPS - 1) if TAPS > 1 else 0
    firsts = tl.load(places_ptr + tl.minimum(rows, count - 1)).to(tl.int32) - oldest
    signal_ptrs = signal_ptr + firsts[:, None] * WIDTH
    weight_ptrs = weight_ptr + tl.minimum(outputs, N - 1)[None, :] * (TAPS * WIDTH)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for part in range(TAPS * PARTS):
        tap = part // PARTS
        at = part % PARTS * BLOCK_K + tl.arange(0, BLOCK_K)
        x = tl.load(signal_ptrs + (tap * spacing * WIDTH + at)[None, :], mask=at[None, :] < WIDTH, other=0.0)
        tile = tl.load(weight_ptrs + (tap * WIDTH + at)[:, None], mask=at[:, None] < WIDTH, other=0.0)
        total = tl.dot(x, tile, total)

    total += tl.load(bias_ptr + tl.minimum(outputs, N - 1))[None, :]
    inside = (rows[:, None] < count) & (outputs[None, :] < N)
    tl.store(out_ptr + rows[:, None] * N + outputs[None, :], total, mask=inside)


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int


def tiling(gpu: Gpu, n: int, width: int) -> Tiling:
    """Among the best of a sweep on an H100."""
    if not gpu.has_tensor_cores:  # a tile's multiply-adds are unrolled, so it is shallow
        return Tiling(64, 64, 16, 8, 2)
    depth = 32 if width % 64 else 64
    if n % 128 == 0:
        return Tiling(128, 128, depth, 4, 3)
    return Tiling(128, 64 if n > 128 else 32 if n > 16 else 16, depth, 4, 4)


@triton_op("framekiln::convolve_half", mutates_args=())
def _convolve(signal: Tensor, places: Tensor, lags: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    n, taps, width = weight.shape
    rows = places.shape[0]
    tile = tiling(tiled_for(signal.device), n, width)
    out = signal.new_empty((rows, n), dtype=torch.float32)
    wrap_triton(_convolution_kernel)[(triton.cdiv(rows, tile.rows) * triton.cdiv(n, tile.outputs),)](
        signal,
        places,
        lags,
        weight,
        bias,
        out,
        rows,
        N=n,
        TAPS=taps,
        WIDTH=width,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.outputs,
        BLOCK_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def half_or_taps(padded: Padded, weight: Tensor, bias: Tensor, product: Callable[[Operands], Tensor]) -> Tensor:
    """This kernel, or for a float32 weight the `product` of the taps."""
    if weight.dtype == torch.float32:
        return convolve(padded, weight, bias, product)
    return _convolve(padded.signal.to(weight.dtype), padded.places, padded.lags, weight, bias)

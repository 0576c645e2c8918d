"""`matvec.matvec` for float32 weights, batch-invariant: a row's result does not depend on the other rows.

cuBLAS picks a kernel by the number of rows, so a stream's samples would change with its neighbours. Here a sum is
made of the same segments of K, added in the same order: by one program if there are many outputs, and otherwise by a
program for each segment and a last kernel. A product is three TF32 ones on the tensor cores, of the factors' high and
low parts, which is about as exact as float32.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from ..gpus import Gpu, tiled_for
from ..overlap_triton import overlapping, overlaps, wait_for_previous
from .custom_op import product_op
from .epilogue_triton import activate, activation_code
from .operands import Operands

_SEGMENTS = 8
_FEW = 2**18  # outputs: too few for their tiles to fill the GPU


@triton.jit
def _high(x: tl.tensor) -> tl.tensor:
    """The bits that TF32 keeps."""
    return (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)


@overlapping
@triton.jit
def _split_kernel(
    x_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    high_ptr: tl.tensor,
    low_ptr: tl.tensor,
    k: tl.tensor,
    EPS: tl.constexpr,
    NORM: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """With NORM, a LayerNorm comes first, and a block is a whole row."""
    wait_for_previous(OVERLAP)
    columns = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    at = tl.program_id(0) * k + columns
    inside = columns < k
    x = tl.load(x_ptr + at, mask=inside, other=0.0)
    if NORM:
        x = tl.where(inside, x - tl.sum(x) / k, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / k + EPS) * tl.load(gain_ptr + columns, mask=inside)
        x += tl.load(shift_ptr + columns, mask=inside)
    tl.store(high_ptr + at, _high(x), mask=inside)
    tl.store(low_ptr + at, x - _high(x), mask=inside)


@triton.jit
def _product(
    high_ptr: tl.tensor,
    low_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    at: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    """Over the columns `at`. It starts from zero, because the tensor cores truncate as they add."""
    weights = tl.load(weight_ptr + outputs * k + at[None, :], mask=(outputs < n) & (at[None, :] < k), other=0.0)
    places = rows * k + at[:, None]
    inside = (rows < m) & (at[:, None] < k)
    high = tl.load(high_ptr + places, mask=inside, other=0.0)
    low = tl.load(low_ptr + places, mask=inside, other=0.0)
    small = tl.dot(_high(weights), low, tl.dot(weights - _high(weights), high, input_precision="tf32"), "tf32")
    return tl.dot(_high(weights), high, small, "tf32")


@triton.jit
def _finish(
    total: tl.tensor,
    bias_ptrs: tl.tensor,
    residual_ptrs: tl.tensor,
    out_ptrs: tl.tensor,
    inside: tl.tensor,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    if BIAS:
        total += tl.load(bias_ptrs, mask=inside)
    total = activate(total, ACTIVATION)
    if RESIDUAL:
        total += tl.load(residual_ptrs, mask=inside)
    tl.store(out_ptrs, total, mask=inside)


@overlapping
@triton.jit
def _invariant_kernel(
    high_ptr: tl.tensor,
    low_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    steps: tl.tensor,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
    FEW: tl.constexpr,
    FEW_M: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A segment is `steps` blocks of K."""
    wait_for_previous(OVERLAP)
    columns = tl.arange(0, BLOCK_K)
    down = tl.cdiv(n, BLOCK_N)
    length = steps * BLOCK_K
    if m * n <= FEW:
        tiles = tl.cdiv(m, FEW_M) * down
        for item in range(tl.program_id(0), tiles * tl.cdiv(k, length), tl.num_programs(0)):
            some = item % tiles // down * FEW_M + tl.arange(0, FEW_M)[None, :]
            own = item % down * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
            segment = item // tiles
            piece = tl.zeros((BLOCK_N, FEW_M), tl.float32)
            for start in range(segment * length, tl.minimum(k, (segment + 1) * length), BLOCK_K):
                piece += _product(high_ptr, low_ptr, weight_ptr, some, own, start + columns, m, n, k)
            tl.store(parts_ptr + segment * FEW + some * n + own, piece, mask=(some < m) & (own < n))
    else:
        for tile in range(tl.program_id(0), tl.cdiv(m, BLOCK_M) * down, tl.num_programs(0)):
            rows = tile // down * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
            outputs = tile % down * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
            total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            part = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for step in range(tl.cdiv(k, BLOCK_K)):
                part += _product(high_ptr, low_ptr, weight_ptr, rows, outputs, step * BLOCK_K + columns, m, n, k)
                ends = (step + 1) % steps == 0
                total = tl.where(ends, total + part, total)
                part = tl.where(ends, 0.0, part)
            at = rows * n + outputs
            inside = (rows < m) & (outputs < n)
            bias_ptrs = bias_ptr + tl.broadcast_to(outputs, at.shape)
            _finish(total + part, bias_ptrs, residual_ptr + at, out_ptr + at, inside, BIAS, RESIDUAL, ACTIVATION)


@overlapping
@triton.jit
def _segments_kernel(
    parts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    segments: tl.tensor,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
    FEW: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous(OVERLAP)
    if (m * n <= FEW) & (tl.program_id(0) * BLOCK < m * n):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for segment in tl.static_range(SEGMENTS):
            total += tl.load(parts_ptr + segment * FEW + at, mask=(at < m * n) & (segment < segments), other=0.0)
        _finish(total, bias_ptr + at % n, residual_ptr + at, out_ptr + at, at < m * n, BIAS, RESIDUAL, ACTIVATION)


def tiling(gpu: Gpu) -> dict[str, int]:
    """Without tensor cores a tile's multiply-adds are unrolled, so it is shallow."""
    depth = 64 if gpu.has_tensor_cores else 16
    return {"FEW_M": 32, "BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": depth, "num_warps": 4, "num_stages": 2}


def _launch(operands: Operands) -> Tensor:
    x, (weight, _, _), bias, norm_weight, norm_bias, residual, eps, activation, _ = operands
    assert weight.dtype == torch.float32 and not operands.gated
    assert (norm_weight is None) == (norm_bias is None)
    m = x.shape[0]
    n, k = weight.shape
    normed = norm_weight is not None
    # An absent tensor's place is taken by one that the kernels then never read.
    gain, shift, *added = (weight if tensor is None else tensor for tensor in (norm_weight, norm_bias, bias, residual))
    high = torch.empty_like(x)
    low = torch.empty_like(x)
    block = triton.next_power_of_2(k) if normed else 1024
    wrap_triton(_split_kernel)[(m, _cdiv(k, block))](
        x, gain, shift, high, low, k, EPS=eps, NORM=normed, OVERLAP=overlaps(x), BLOCK_K=block
    )
    gpu = tiled_for(x.device)
    tile = tiling(gpu)
    blocks = _cdiv(k, tile["BLOCK_K"])
    parts = x.new_empty((_SEGMENTS, _FEW))
    out = x.new_empty((m, n))
    steps = _cdiv(blocks, _SEGMENTS)
    kind = {"BIAS": bias is not None, "RESIDUAL": residual is not None, "ACTIVATION": activation_code(activation)}
    programs = 2 * gpu.multiprocessors  # each takes tile after tile, so that the grid need not follow the sizes
    wrap_triton(_invariant_kernel)[(programs,)](
        high, low, weight, *added, parts, out, m, n, k, steps, **kind, OVERLAP=overlaps(x), FEW=_FEW, **tile
    )
    add_segments(parts, added[0], added[1], out, _cdiv(blocks, steps), kind)
    return out


def add_segments(
    parts: Tensor, bias: Tensor, residual: Tensor, out: Tensor, segments: int, ending: Mapping[str, int]
) -> None:
    """Finish a product from the sums of its first `segments` parts. It does nothing if `out` is larger than a part."""
    most = parts.shape[0]
    size = parts.shape[1]
    wrap_triton(_segments_kernel)[(_cdiv(size, 1024),)](
        parts,
        bias,
        residual,
        out,
        *out.shape,
        segments,
        **ending,
        OVERLAP=overlaps(out),
        FEW=size,
        SEGMENTS=most,
        BLOCK=1024,
    )


def _cdiv(size: int, block: int) -> int:
    """For traced sizes too."""
    return (size + block - 1) // block


matmul = product_op("framekiln::matmul_invariant", _launch)

"""`matvec.matvec` for a batch in half precision, on tensor cores.

The input rounds to the model's dtype, as in the plain definition, and sums are float32. Every program reads all of the
input, so a norm is a kernel of its own, and an activation's result, which only the next product reads, stays rounded.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from ..gpus import Gpu, tiled_for
from ..overlap_triton import overlapping, overlaps, wait_for_previous
from .epilogue_triton import SWIGLU, activate, activation_code, affine, output_terms, prefetch
from .matmul_invariant_triton import add_segments
from .operands import Operands

_BARE = {"BIAS": False, "RESIDUAL": False, "ACTIVATION": activation_code("none")}
_CORES_A_SPLIT = 44  # a product that is split has about so many tiles, each of which fills a multiprocessor


@overlapping
@triton.jit
def _norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    K: tl.constexpr,
    EPS: tl.constexpr,
    CENTRE: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_K)
    gain = tl.load(weight_ptr + columns, mask=columns < K, other=0.0)
    if CENTRE:
        shift = tl.load(bias_ptr + columns, mask=columns < K, other=0.0)
    wait_for_previous(OVERLAP)
    x = tl.load(x_ptr + tl.program_id(0) * K + columns, mask=columns < K, other=0.0)
    if CENTRE:
        x = tl.where(columns < K, x - tl.sum(x) / K, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / K + EPS) * gain.to(tl.float32)
    if CENTRE:
        x += shift.to(tl.float32)
    tl.store(out_ptr + tl.program_id(0) * K + columns, x.to(out_ptr.dtype.element_ty), mask=columns < K)


@triton.jit
def _tile_product(
    total: tl.tensor, weight_ptr: tl.tensor, rows: tl.tensor, at: tl.tensor, x: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    tile = tl.load(weight_ptr + rows[:, None] * K + at[None, :], mask=at[None, :] < K, other=0)
    return tl.dot(tile.to(x.dtype), x, total)


@overlapping
@triton.jit
def _matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BATCH: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BIAS: tl.constexpr,
    SCALE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
    LINES: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Neighbouring programs are the parts of a large batch, which share a tile of the weight while it is in L2.
    PARTS: tl.constexpr = (BATCH + BLOCK_B - 1) // BLOCK_B
    outputs = tl.program_id(0) // PARTS * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(outputs, N - 1)
    sequences = tl.program_id(0) % PARTS * BLOCK_B + tl.arange(0, BLOCK_B)
    LENGTH: tl.constexpr = (K + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
    first = tl.program_id(1) * LENGTH if SPLITS > 1 else 0
    if SPLITS > 1:
        out_ptr += tl.program_id(1) * (BATCH * N)
    if OVERLAP and LINES > 0:
        prefetch(weight_ptr, rows, first, K, LINES)
        if ACTIVATION == SWIGLU:
            prefetch(weight_ptr, rows + N, first, K, LINES)
    scale, bias = output_terms(scale_ptr, bias_ptr, rows[:, None], SCALE, BIAS)
    if ACTIVATION == SWIGLU:
        up_scale, up_bias = output_terms(scale_ptr, bias_ptr, rows[:, None] + N, SCALE, BIAS)
    wait_for_previous(OVERLAP)
    offsets = sequences[None, :] * N + outputs[:, None]
    inside = (sequences[None, :] < BATCH) & (outputs[:, None] < N)
    if RESIDUAL and BATCH <= 64:  # a larger tile has no registers to spare for it
        residual = tl.load(residual_ptr + offsets, mask=inside, other=0.0)

    total = tl.zeros((BLOCK_N, BLOCK_B), tl.float32)
    up_total = tl.zeros((BLOCK_N, BLOCK_B), tl.float32)
    for start in range(0, LENGTH, BLOCK_K):
        at = first + start + tl.arange(0, BLOCK_K)
        present = (at[:, None] < K) & (sequences[None, :] < BATCH)
        x = tl.load(x_ptr + sequences[None, :] * K + at[:, None], mask=present, other=0.0)
        x = x.to(scale_ptr.dtype.element_ty)  # the model's dtype; without scales, this points at the weight
        total = _tile_product(total, weight_ptr, rows, at, x, K)
        if ACTIVATION == SWIGLU:
            up_total = _tile_product(up_total, weight_ptr, rows + N, at, x, K)

    y = activate(affine(total, scale, bias), ACTIVATION)
    if ACTIVATION == SWIGLU:
        y *= affine(up_total, up_scale, up_bias)
    if RESIDUAL:
        if BATCH > 64:
            residual = tl.load(residual_ptr + offsets, mask=inside, other=0.0)
        y += residual
    tl.store(out_ptr + offsets, y.to(out_ptr.dtype.element_ty), mask=inside)


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    lines: int  # of each row, fetched before the previous kernel ends
    sequences: int = 64  # at most
    splits: int = 1  # of K, whose sums a second kernel adds up; never with SwiGLU


def tiling(gpu: Gpu, batch: int, n: int, k: int, *, gated: bool, input_size: int) -> Tiling:
    """An H100's tile, with as deep a pipeline as this GPU's shared memory holds. `input_size` is bytes an element."""
    tile = _swept(batch, n, k, gated=gated) if gpu.has_tensor_cores else Tiling(32, 32, 4, 2, 0, 32)
    sequences = min(tile.sequences, max(16, triton.next_power_of_2(batch)))
    weight_rows = 2 * tile.rows if gated else tile.rows
    stage = tile.columns * (2 * weight_rows + input_size * sequences)
    return tile._replace(
        sequences=sequences,
        stages=min(tile.stages, gpu.shared_memory // stage),
        splits=min(tile.splits, max(1, round(gpu.multiprocessors / _CORES_A_SPLIT))),
    )


def _swept(batch: int, n: int, k: int, *, gated: bool) -> Tiling:
    """Among the best of a sweep on an H100.

    Many outputs want small programs, all resident at once. Few outputs want deep pipelines, or for many rows a split:
    tiles small enough to fill the GPU would read the input too often.
    """
    if batch > 32 and not gated and 2048 <= n <= 2560 and k >= 2048:
        if batch > 128:
            return Tiling(128, 64, 8, 3 if batch > 256 else 4, 0, 128, splits=3)
        return Tiling(64, 64, 4, 5, 4, 128, splits=3) if batch > 64 else Tiling(64, 128, 4, 4, 4, splits=3)
    if 32 < batch <= 128 and not gated and n == 1024 and k >= 2048:
        return Tiling(64, 128, 4, 4, 4, splits=3)
    if 64 < batch <= 128 and k == 1024 and n >= 3072:
        return Tiling(64, 128, 4, 3, 4)
    if batch > 128 and not gated:
        return Tiling(128, 64, 8, 3, 0, 128)
    if batch > 64:
        return Tiling(64, 64, 4, 3 if gated and batch <= 256 else 4, 4, 128)
    if batch > 32 and n > 4096:
        return Tiling(64, 64, 4, 4, 4) if gated else Tiling(64, 128, 4, 3, 4)
    if batch > 32:
        return Tiling(16, 128, 2, 5 if k > 4096 else 3, 8)
    if n > 2560:
        return Tiling(32, 128, 2, 4, 4)
    return Tiling(16, 256, 2, 3 if batch > 16 else 6 if k > 4096 else 4, 8)


def rounded_input(operands: Operands) -> Tensor:
    """The product's input after its norm, in the model's dtype. With no norm it is `x` as it is."""
    x, weight, _, norm_weight, norm_bias, _, eps, _, _ = operands
    if norm_weight is None:
        return x
    rows, k = x.shape
    normed = torch.empty_like(x, dtype=weight.dtype)
    wrap_triton(_norm_kernel)[(rows,)](
        x,
        norm_weight,
        norm_weight if norm_bias is None else norm_bias,
        normed,
        K=k,
        EPS=eps,
        CENTRE=norm_bias is not None,
        OVERLAP=overlaps(x),
        BLOCK_K=triton.next_power_of_2(k),
        num_warps=4,
    )
    return normed


def launch(operands: Operands) -> Tensor:
    _, weight, bias, _, _, residual, _, activation, _ = operands
    x = rounded_input(operands)
    batch, k = x.shape
    n = operands.width
    half = weight.dtype
    tile = tiling(tiled_for(x.device), batch, n, k, gated=operands.gated, input_size=x.element_size())
    sequences = tile.sequences
    splits = tile.splits
    out = torch.empty((batch, n), dtype=torch.float32 if activation == "none" else half, device=x.device)
    parts = out if splits == 1 else out.new_empty((splits, batch * n), dtype=torch.float32)
    bias_at, scale_at, residual_at = (
        weight.values if term is None else term for term in (bias, weight.scale, residual)
    )
    ending = {"BIAS": bias is not None, "RESIDUAL": residual is not None, "ACTIVATION": activation_code(activation)}
    wrap_triton(_matmul_kernel)[(triton.cdiv(n, tile.rows) * triton.cdiv(batch, sequences), splits)](
        x,
        weight.values,
        bias_at,
        scale_at,
        residual_at,
        parts,
        BATCH=batch,
        N=n,
        K=k,
        SCALE=weight.format == "int8",
        **(ending if splits == 1 else _BARE),
        OVERLAP=overlaps(x),
        LINES=tile.lines,
        SPLITS=splits,
        BLOCK_B=sequences,
        BLOCK_N=tile.rows,
        BLOCK_K=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        add_segments(parts, bias_at, residual_at, out, splits, ending)
    return out

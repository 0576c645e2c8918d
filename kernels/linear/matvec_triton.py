"""`matvec.matvec` as a Triton op. One or two rows, or float32, is one kernel whose arithmetic is all float32.

More rows in half precision go to `matvec_batch_triton`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from ..overlap_triton import overlapping, overlaps, wait_for_previous
from . import matvec_batch_triton
from .custom_op import product_op
from .epilogue_triton import SWIGLU, activate, activation_code, affine, output_terms, to_float
from .operands import Operands


@triton.jit
def _tiles(
    weight_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    K: tl.constexpr,
    NORM: tl.constexpr,
    CENTRE: tl.constexpr,
    PASSING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Some columns of the weight, and of the norm's gain and shift. PASSING ones are the first to leave the cache."""
    gain = tl.full(at.shape, 1.0, tl.float32)
    shift = tl.zeros(at.shape, tl.float32)
    if NORM:
        gain = tl.load(norm_weight_ptr + at, mask=at < K, other=0.0)
    if CENTRE:
        shift = tl.load(norm_bias_ptr + at, mask=at < K, other=0.0)
    tile_ptrs = weight_ptr + rows[:, None] * K + at[None, :]
    if PASSING:
        tile = tl.load(tile_ptrs, mask=at[None, :] < K, other=0, eviction_policy="evict_first")
    else:
        tile = tl.load(tile_ptrs, mask=at[None, :] < K, other=0)
    return tile, gain, shift


@triton.jit
def _statistics(
    x_ptr: tl.tensor, K: tl.constexpr, EPS: tl.constexpr, CENTRE: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """LayerNorm's mean and factor, which the products need first. RMSNorm's factor can wait until they are summed."""
    mean = tl.full((), 0.0, tl.float32)
    factor = tl.full((), 1.0, tl.float32)
    if CENTRE:
        columns = tl.arange(0, BLOCK_K)
        sums = tl.zeros((BLOCK_K,), tl.float32)
        squares = tl.zeros((BLOCK_K,), tl.float32)
        for start in tl.static_range(0, K, BLOCK_K):
            sums += tl.load(x_ptr + start + columns, mask=start + columns < K, other=0.0)
        mean = tl.sum(sums) / K
        for start in tl.static_range(0, K, BLOCK_K):
            x = tl.load(x_ptr + start + columns, mask=start + columns < K, other=0.0)
            squares += tl.where(start + columns < K, (x - mean) * (x - mean), 0.0)
        factor = tl.rsqrt(tl.sum(squares) / K + EPS)
    return mean, factor


@triton.jit
def _products(
    tile: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    factor: tl.tensor,
    CENTRE: tl.constexpr,
    LANE: tl.constexpr,
) -> tl.tensor:
    """A tile times x, summed over each run of LANE columns. One thread holds such a run, so this costs no exchange."""
    x = (x - mean) * factor * gain.to(tl.float32) + shift.to(tl.float32) if CENTRE else x * gain.to(tl.float32)
    return tl.sum(tl.reshape(tile * x[None, :], (tile.shape[0], tile.shape[1] // LANE, LANE)), axis=2)


@triton.jit
def _finish(
    total: tl.tensor,
    squares: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    K: tl.constexpr,
    EPS: tl.constexpr,
    RMS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    y = tl.sum(total, axis=1)
    if RMS:
        y *= tl.rsqrt(tl.sum(squares) / K + EPS)
    y = affine(y, scale, bias)
    if ACTIVATION == SWIGLU:
        gate, up = tl.split(tl.reshape(y, (y.shape[0] // 2, 2)))
        result = activate(gate, ACTIVATION) * up
    else:
        result = activate(y, ACTIVATION)
    return result


@overlapping
@triton.jit
def _matvec_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    GROUPS: tl.constexpr,
    PAIR: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EPS: tl.constexpr,
    BIAS: tl.constexpr,
    SCALE: tl.constexpr,
    NORM: tl.constexpr,
    CENTRE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
    PTX: tl.constexpr,
    KEPT: tl.constexpr,
    LANE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Unless it is -1, KEPT columns stay in the cache. They follow the first tile, which is fetched early anyway.
    # A program serves one sequence, or a PAIR: the two branches of guidance then cost one read of the weights.
    # Neighbouring programs are the batch's GROUPS, which share a tile while it is in L2.
    sequence = tl.program_id(0) % GROUPS * (1 + PAIR)
    first = tl.program_id(0) // GROUPS * BLOCK_N
    outputs = first + tl.arange(0, BLOCK_N)
    columns = tl.arange(0, BLOCK_K)
    if ACTIVATION == SWIGLU:  # each output's gate row, then its up row
        both = tl.arange(0, 2 * BLOCK_N)
        rows = tl.minimum(first + both // 2, N - 1) + both % 2 * N
    else:
        rows = tl.minimum(outputs, N - 1)
    x_ptr += sequence * K
    outputs_at = sequence * N + outputs

    tile, gain, shift = _tiles(weight_ptr, norm_weight_ptr, norm_bias_ptr, rows, columns, K, NORM, CENTRE, KEPT >= 0)
    scale, bias = output_terms(scale_ptr, bias_ptr, rows, SCALE, BIAS)
    # Reads nothing. Triton lays vectors out by their narrowest load, so this one makes x lie across the threads as a
    # weight row does. Otherwise every tile of x goes through shared memory, with barriers that hold up the loads.
    zeros = to_float(tl.load(weight_ptr + columns, mask=tl.program_id(0) < 0, other=0), PTX)
    wait_for_previous(OVERLAP)
    residual = tl.load(residual_ptr + outputs_at, mask=outputs < N) if RESIDUAL else 0.0
    mean, factor = _statistics(x_ptr, K, EPS, CENTRE, BLOCK_K)
    total = tl.zeros((rows.shape[0], BLOCK_K // LANE), tl.float32)
    squares = zeros
    if PAIR:
        other_residual = tl.load(residual_ptr + N + outputs_at, mask=outputs < N) if RESIDUAL else 0.0
        other_mean, other_factor = _statistics(x_ptr + K, K, EPS, CENTRE, BLOCK_K)
        other_total = total
        other_squares = zeros

    for start in tl.static_range(0, K, BLOCK_K):
        at = start + columns
        if start > 0:
            tile, gain, shift = _tiles(
                weight_ptr, norm_weight_ptr, norm_bias_ptr, rows, at, K, NORM, CENTRE, KEPT >= 0 and start > KEPT
            )
        weights = to_float(tile, PTX)
        x = tl.load(x_ptr + at, mask=at < K, other=0.0)
        if start == 0:
            x += zeros
        total += _products(weights, x, gain, shift, mean, factor, CENTRE, LANE)
        squares += x * x
        if PAIR:
            x = tl.load(x_ptr + K + at, mask=at < K, other=0.0)
            other_total += _products(weights, x, gain, shift, other_mean, other_factor, CENTRE, LANE)
            other_squares += x * x

    RMS: tl.constexpr = NORM and not CENTRE
    y = _finish(total, squares, scale, bias, K, EPS, RMS, ACTIVATION)
    tl.store(out_ptr + outputs_at, y + residual, mask=outputs < N)
    if PAIR:
        y = _finish(other_total, other_squares, scale, bias, K, EPS, RMS, ACTIVATION)
        tl.store(out_ptr + N + outputs_at, y + other_residual, mask=outputs < N)


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


# For one row of a released model, by the matrix's outputs and columns. These were swept within a whole layer, where a
# small first tile leaves room for the kernel before it, and they beat the rule below by up to a tenth.
_IN_A_LAYER = {
    (2304, 768): Tiling(4, 256, 1),  # Nano
    (3072, 768): Tiling(4, 256, 1),
    (1536, 2048): Tiling(4, 1024, 8),  # Local's local transformer
    (1536, 8960): Tiling(8, 2048, 8),
    (4096, 1024): Tiling(4, 512, 2),  # Qwen3-TTS's predictor, and its smaller talker
    (1024, 2048): Tiling(4, 2048, 8),
    (3072, 1024): Tiling(4, 512, 2),
    (1024, 3072): Tiling(2, 2048, 4),
    (4096, 2048): Tiling(2, 1024, 2),  # Qwen3-1.7B, as Local's backbone and the larger talker
    (6144, 2048): Tiling(2, 512, 1),
    (2048, 6144): Tiling(4, 2048, 8),
    (8192, 1024): Tiling(2, 512, 1),  # CSM's depth decoder
    (1024, 8192): Tiling(2, 2048, 8),
    (3072, 2048): Tiling(4, 1024, 4),  # and its backbone
    (8192, 2048): Tiling(2, 512, 1),
    (2048, 8192): Tiling(4, 2048, 8),
}


def tiling(n: int, k: int, *, gated: bool, centred: bool, paired: bool, quantised: bool) -> Tiling:
    """The tile of the weight that one program reads at a time: among the best of a sweep on an H100.

    A rule rather than a tuning run, so that the order of the sums, and with it the output, is the same in every build.
    """
    single = not (paired or quantised)
    if single and (n, k) in _IN_A_LAYER:
        return _IN_A_LAYER[n, k]
    if k <= 1024 and single and centred and n >= 1024:
        return Tiling(8 if n >= 3072 else 4, max(256, triton.next_power_of_2(k)), 4)
    if k <= 1024:
        return Tiling(4 if n >= 1024 else 2, max(256, triton.next_power_of_2(k)), 2)
    if k > 4096:
        return Tiling(4, 4096, 8) if quantised else Tiling(4, 1024, 2) if paired else Tiling(2, 2048, 4)
    if gated and k < 2048 and not paired:
        return Tiling(4, 512, 2)
    if gated:
        return Tiling(4, 512, 1) if quantised else Tiling(4, 256, 1) if paired else Tiling(4, 1024, 2)
    if n <= 768 and single:
        return Tiling(2, triton.next_power_of_2(k), 4)
    if n <= 2560:
        return Tiling(8, 1024, 4) if quantised else Tiling(4, 1024, 2) if paired else Tiling(2, 1024, 4)
    return Tiling(8, 512, 4) if quantised or (centred and paired) else Tiling(4, 1024, 4 if centred else 2)


def _launch(operands: Operands) -> Tensor:
    x, weight, bias, norm_weight, norm_bias, residual, eps, activation, resident = operands
    batch, k = x.shape
    if batch > 2 and weight.dtype != torch.float32:
        return matvec_batch_triton.launch(operands)
    n = operands.width
    paired = batch % 2 == 0
    groups = batch // 2 if paired else batch
    quantised = weight.format == "int8"
    tile = tiling(n, k, gated=operands.gated, centred=norm_bias is not None, paired=paired, quantised=quantised)
    out = torch.empty((batch, n), dtype=torch.float32, device=x.device)
    # An absent tensor's place is taken by one that the kernel then never reads.
    terms = (bias, weight.scale, norm_weight, norm_bias, residual)
    optional = [weight.values if tensor is None else tensor for tensor in terms]
    wrap_triton(_matvec_kernel)[(groups * triton.cdiv(n, tile.rows),)](
        x,
        weight.values,
        *optional,
        out,
        GROUPS=groups,
        PAIR=int(paired),
        N=n,
        K=k,
        EPS=eps,
        BIAS=bias is not None,
        SCALE=quantised,
        NORM=norm_weight is not None,
        CENTRE=norm_bias is not None,
        RESIDUAL=residual is not None,
        ACTIVATION=activation_code(activation),
        OVERLAP=overlaps(x),
        PTX=x.is_cuda,
        KEPT=-1 if resident is None or groups > 1 else resident // (weight.values.shape[0] * weight.values.itemsize),
        LANE=min(16 // weight.values.element_size(), tile.columns // 32),
        BLOCK_N=tile.rows,
        BLOCK_K=tile.columns,
        num_warps=tile.warps,
    )
    return out


matvec = product_op("framekiln::matvec", _launch)

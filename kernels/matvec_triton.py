"""`matvec.matvec` as one Triton kernel, for a few rows. Products and sums are float32 throughout."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from .matvec import ACTIVATIONS

_GELU, _GELU_TANH, _SILU, _SWIGLU = (
    tl.constexpr(list(ACTIVATIONS).index(name)) for name in ("gelu", "gelu_tanh", "silu", "swiglu")
)


@triton.jit
def _weight_tile(weight_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(weight_ptr + rows[:, None] * K + columns[None, :], mask=columns[None, :] < K, other=0.0)


@triton.jit
def _matvec_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BATCH: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EPS: tl.constexpr,
    BIAS: tl.constexpr,
    NORM: tl.constexpr,
    CENTRE: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE_K: tl.constexpr,
) -> None:
    # Neighbouring programs are the batch's rows, so they share a weight tile while it is in L2.
    sequence = tl.program_id(0) % BATCH
    outputs = tl.program_id(0) // BATCH * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(outputs, N - 1)
    columns = tl.arange(0, BLOCK_K)
    x_ptr += sequence * K

    # Small products are bound by latency: ask for everything that can be asked for before the norm's reductions.
    tile = _weight_tile(weight_ptr, rows, columns, K)
    if ACTIVATION == _SWIGLU:
        up_tile = _weight_tile(weight_ptr, rows + N, columns, K)
    if BIAS:
        bias = tl.load(bias_ptr + rows).to(tl.float32)
    if RESIDUAL:
        residual = tl.load(residual_ptr + sequence * N + rows)
    if NORM:
        gain = tl.load(norm_weight_ptr + columns, mask=columns < K, other=0.0)
        if CENTRE:
            shift = tl.load(norm_bias_ptr + columns, mask=columns < K, other=0.0)
        whole = tl.arange(0, WHOLE_K)
        deviation = tl.load(x_ptr + whole, mask=whole < K, other=0.0)
        if CENTRE:
            mean = tl.sum(deviation) / K
            deviation = tl.where(whole < K, deviation - mean, 0.0)
        scale = tl.rsqrt(tl.sum(deviation * deviation) / K + EPS)

    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up_total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        at = start + columns
        if start > 0:
            tile = _weight_tile(weight_ptr, rows, at, K)
            if ACTIVATION == _SWIGLU:
                up_tile = _weight_tile(weight_ptr, rows + N, at, K)
            if NORM:
                gain = tl.load(norm_weight_ptr + at, mask=at < K, other=0.0)
            if CENTRE:
                shift = tl.load(norm_bias_ptr + at, mask=at < K, other=0.0)
        x = tl.load(x_ptr + at, mask=at < K, other=0.0)
        if CENTRE:
            x = (x - mean) * scale * gain.to(tl.float32) + shift.to(tl.float32)
        elif NORM:
            x = x * scale * gain.to(tl.float32)
        total += tile.to(tl.float32) * x[None, :]
        if ACTIVATION == _SWIGLU:
            up_total += up_tile.to(tl.float32) * x[None, :]

    y = tl.sum(total, axis=1)
    if BIAS:
        y += bias
    if ACTIVATION == _GELU:
        y = 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == _GELU_TANH:
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # (1 + tanh t) / 2 = sigmoid 2t
    elif ACTIVATION == _SILU:
        y = y * tl.sigmoid(y)
    elif ACTIVATION == _SWIGLU:
        up = tl.sum(up_total, axis=1)
        if BIAS:
            up += tl.load(bias_ptr + N + rows).to(tl.float32)
        y = y * tl.sigmoid(y) * up
    if RESIDUAL:
        y += residual
    tl.store(out_ptr + sequence * N + outputs, y, mask=outputs < N)


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def tiling(n: int, k: int) -> Tiling:
    """The tile of the weight that one program reads at a time: among the best of a sweep on an H100.

    A rule rather than a tuning run, so that the order of the sums, and with it the output, is the same in every build.
    """
    if k <= 1024:
        return Tiling(4 if n >= 1024 else 2, triton.next_power_of_2(k), 2)
    return Tiling(2, 2048, 4)


@triton_op("framekiln::matvec", mutates_args=())
def matvec(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 0.0,
    activation: str = "none",
) -> Tensor:
    batch, k = x.shape
    n = weight.shape[0] // 2 if activation == "swiglu" else weight.shape[0]
    tile = tiling(n, k)
    out = torch.empty((batch, n), dtype=torch.float32, device=x.device)
    # An absent tensor's place is taken by one that the kernel then never reads.
    optional = [weight if tensor is None else tensor for tensor in (bias, norm_weight, norm_bias, residual)]
    wrap_triton(_matvec_kernel)[(batch * triton.cdiv(n, tile.rows),)](
        x,
        weight,
        *optional,
        out,
        BATCH=batch,
        N=n,
        K=k,
        EPS=eps,
        BIAS=bias is not None,
        NORM=norm_weight is not None,
        CENTRE=norm_bias is not None,
        RESIDUAL=residual is not None,
        ACTIVATION=list(ACTIVATIONS).index(activation),
        BLOCK_N=tile.rows,
        BLOCK_K=tile.columns,
        WHOLE_K=triton.next_power_of_2(k),
        num_warps=tile.warps,
    )
    return out

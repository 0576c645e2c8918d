"""`matvec.matvec` for float32 weights and any number of rows, each row's result independent of the others.

cuBLAS picks a kernel by the number of rows, so a stream's samples would change with its neighbours. Here every sum runs
through K in the same steps, whatever the tile. A product is three TF32 ones on the tensor cores, of the factors' high
and low halves, which is about as exact as float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from .epilogue_triton import activate, activation_code
from .matmul_triton import _norm_kernel
from .overlap_triton import overlaps, wait_for_previous

_PROGRAMS = 264  # each takes tile after tile, so that the grid need not follow the sizes


@triton.jit
def _tiles(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    across = tl.cdiv(m, BLOCK_M)
    for tile in range(tl.program_id(0), across * tl.cdiv(n, BLOCK_N), tl.num_programs(0)):
        rows = tile % across * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
        outputs = tile // across * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for start in range(0, k, BLOCK_K):
            at = start + tl.arange(0, BLOCK_K)
            weights = tl.load(weight_ptr + outputs * k + at[None, :], mask=(outputs < n) & (at[None, :] < k), other=0.0)
            x = tl.load(x_ptr + rows * k + at[:, None], mask=(rows < m) & (at[:, None] < k), other=0.0)
            total = tl.dot(weights, x, total, input_precision="tf32x3")
        inside = (rows < m) & (outputs < n)
        if BIAS:
            total += tl.load(bias_ptr + outputs, mask=outputs < n)
        total = activate(total, ACTIVATION)
        if RESIDUAL:
            total += tl.load(residual_ptr + rows * n + outputs, mask=inside)
        tl.store(out_ptr + rows * n + outputs, total, mask=inside)


@triton.jit
def _steady_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_previous(OVERLAP)
    if m * n <= 2**17:  # too few outputs to give every multiprocessor a large tile
        _tiles(x_ptr, weight_ptr, bias_ptr, residual_ptr, out_ptr, m, n, k, BIAS, RESIDUAL, ACTIVATION, 16, 32, 64)
    else:
        _tiles(x_ptr, weight_ptr, bias_ptr, residual_ptr, out_ptr, m, n, k, BIAS, RESIDUAL, ACTIVATION, 64, 64, 64)


def _launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    eps: float = 0.0,
    activation: str = "none",
    scale: Tensor | None = None,
) -> Tensor:
    assert weight.dtype == torch.float32 and scale is None and activation != "swiglu"
    m, (n, k) = x.shape[0], weight.shape
    if norm_weight is not None:
        raw, x = x, torch.empty_like(x)
        wrap_triton(_norm_kernel)[(m,)](
            raw,
            norm_weight,
            norm_weight if norm_bias is None else norm_bias,
            x,
            K=k,
            EPS=eps,
            CENTRE=norm_bias is not None,
            OVERLAP=overlaps(x),
            BLOCK_K=triton.next_power_of_2(k),
            num_warps=4,
        )
    out = x.new_empty((m, n))
    wrap_triton(_steady_kernel)[(_PROGRAMS,)](
        x,
        weight,
        *(weight if tensor is None else tensor for tensor in (bias, residual)),  # absent ones go unread
        out,
        m,
        n,
        k,
        BIAS=bias is not None,
        RESIDUAL=residual is not None,
        ACTIVATION=activation_code(activation),
        OVERLAP=overlaps(x),
        num_warps=4,
        num_stages=3,
    )
    return out


matmul = triton_op("framekiln::steady_matmul", _launch, mutates_args=())

"""`delta.many_rows` as Triton kernels, for the prefill of a model in half precision. Products are TF32.

The rows are cut into blocks. The first kernel solves every block's triangular system at once, as far as that can be
done without the state. The second carries the state from block to block, with four products each.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from . import delta

_LEVELS = 5
_ROWS = 2**_LEVELS  # of a block


@triton.jit
def _cells(at: tl.tensor, rows: tl.tensor, dims: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where some rows of this program's head lie in a tensor [heads, rows, SIZE], and which of them exist."""
    offsets = (tl.program_id(0) * rows + at[:, None]) * SIZE + dims[None, :]
    return offsets, (at[:, None] < rows) & (dims[None, :] < SIZE)


@triton.jit
def _solve_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    recalled_ptr: tl.tensor,
    added_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    rows: int,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """A block's d is `added - recalled @ state`. `weights` mixes its d into its outputs."""
    own = tl.arange(0, BLOCK_R)
    at = tl.program_id(1) * BLOCK_R + own
    keys, in_keys = _cells(at, rows, tl.arange(0, BLOCK_K), KEY_SIZE)
    values, in_values = _cells(at, rows, tl.arange(0, BLOCK_V), VALUE_SIZE)
    scalars = tl.program_id(0) * rows + at
    k = tl.load(k_ptr + keys, mask=in_keys, other=0.0)
    beta = tl.load(beta_ptr + scalars, mask=at < rows, other=0.0)
    g = tl.load(g_ptr + scalars, mask=at < rows, other=0.0).to(tl.float64)
    so_far = tl.cumsum(g)
    since_start = tl.exp(so_far.to(tl.float32))
    tl.store(decays_ptr + 2 * scalars, since_start, mask=at < rows)
    tl.store(decays_ptr + 2 * scalars + 1, tl.exp((tl.sum(g) - so_far).to(tl.float32)), mask=at < rows)
    later = own[:, None]
    earlier = own[None, :]
    between = tl.exp(tl.where(later >= earlier, (so_far[:, None] - so_far[None, :]).to(tl.float32), -float("inf")))
    pairs, in_pairs = _cells(at, rows, own, BLOCK_R)
    q = tl.load(q_ptr + keys, mask=in_keys, other=0.0)
    tl.store(weights_ptr + pairs, between * tl.dot(q, tl.trans(k)), mask=in_pairs)

    # The inverses of the squares on the diagonal give those of squares twice their size.
    system = beta[:, None] * between * tl.dot(k, tl.trans(k))
    inverse = tl.where(later == earlier, 1.0, 0.0)
    for level in range(LEVELS):
        joining = tl.where((later ^ earlier) >> level == 1, system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision="tf32x3"), inverse, input_precision="tf32x3")
    inverse *= beta[None, :]
    tl.store(recalled_ptr + keys, tl.dot(inverse * since_start[None, :], k), mask=in_keys)
    tl.store(added_ptr + values, tl.dot(inverse, tl.load(v_ptr + values, mask=in_values, other=0.0)), mask=in_values)


@triton.jit
def _carry_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    state_ptr: tl.tensor,
    recalled_ptr: tl.tensor,
    added_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    out_ptr: tl.tensor,
    new_state_ptr: tl.tensor,
    rows: int,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    own = tl.arange(0, BLOCK_R)
    key_dims = tl.arange(0, BLOCK_K)
    value_dims = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells, in_state = _cells(key_dims, KEY_SIZE, value_dims, VALUE_SIZE)
    state = tl.load(state_ptr + cells, mask=in_state, other=0.0)
    decays_ptr += 2 * tl.program_id(0) * rows
    for start in range(0, rows, BLOCK_R):
        at = start + own
        keys, in_keys = _cells(at, rows, key_dims, KEY_SIZE)
        values, in_values = _cells(at, rows, value_dims, VALUE_SIZE)
        pairs, in_pairs = _cells(at, rows, own, BLOCK_R)
        since_start = tl.load(decays_ptr + 2 * at, mask=at < rows, other=0.0)[:, None]
        until_end = tl.load(decays_ptr + 2 * at + 1, mask=at < rows, other=0.0)[:, None]
        d = tl.load(added_ptr + values, mask=in_values, other=0.0)
        d -= tl.dot(tl.load(recalled_ptr + keys, mask=in_keys, other=0.0), state)
        out = since_start * tl.dot(tl.load(q_ptr + keys, mask=in_keys, other=0.0), state)
        out = tl.dot(tl.load(weights_ptr + pairs, mask=in_pairs, other=0.0), d, out)
        tl.store(out_ptr + values, out, mask=in_values)
        state *= tl.load(decays_ptr + 2 * (tl.minimum(start + BLOCK_R, rows) - 1))
        state = tl.dot(tl.trans(tl.load(k_ptr + keys, mask=in_keys, other=0.0)), until_end * d, state)
    tl.store(new_state_ptr + cells, state, mask=in_state)


@triton_op("framekiln::delta_rows", mutates_args=())
def _many_rows(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, rows, key_size = k.shape
    value_size = v.shape[3]
    block_k, block_v = (max(16, triton.next_power_of_2(size)) for size in (key_size, value_size))
    sizes = {"KEY_SIZE": key_size, "VALUE_SIZE": value_size, "BLOCK_R": _ROWS, "BLOCK_K": block_k}
    solved = [k.new_empty((batch * heads, rows, size)) for size in (key_size, value_size, _ROWS, 2)]
    out = v.new_empty(v.shape)
    new_state = state.new_empty(state.shape)
    wrap_triton(_solve_kernel)[(batch * heads, (rows + _ROWS - 1) // _ROWS)](
        q, k, v, g, beta, *solved, rows, **sizes, BLOCK_V=block_v, LEVELS=_LEVELS, num_warps=4
    )
    wrap_triton(_carry_kernel)[(batch * heads, triton.cdiv(value_size, 32))](
        q, k, state, *solved, out, new_state, rows, **sizes, BLOCK_V=32, num_warps=4, num_stages=1
    )
    return out, new_state


def many_rows(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    return _many_rows(*(tensor.contiguous() for tensor in tensors))


def delta_rows(projected: Tensor, recent: Tensor, *rest: Any) -> Tensor:
    """`delta.delta`. A float32 model keeps to the definition, whose products are IEEE."""
    rule = delta.many_rows if recent.dtype == torch.float32 else many_rows
    return delta.delta(projected, recent, *rest, rule=rule)  # type: ignore[misc]

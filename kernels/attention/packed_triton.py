"""`packed.attend_packed` on a GPU: one kernel turns q and k, and one attends without storing any scores.

Keys are taken in blocks from the start of their sequence, so a row's bits do not depend on where the sequence lies.
The result keeps the dtype of `qkv`, since only a product reads it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..gpus import Gpu, tiled_for


@triton.jit
def _turn_kernel(
    qkv_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    heads = tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = heads * 2 * HALF + dims
    inside = (heads < HEADS + GROUPS) & (dims < HALF)
    source = qkv_ptr + row * (HEADS + 2 * GROUPS) * 2 * HALF + offsets
    first = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    gain = tl.rsqrt(tl.sum(first * first + second * second, axis=1, keep_dims=True) / (2 * HALF) + EPS)
    first *= gain * _norm_weights(q_norm_ptr, k_norm_ptr, heads < HEADS, dims, HALF)
    second *= gain * _norm_weights(q_norm_ptr + HALF, k_norm_ptr + HALF, heads < HEADS, dims, HALF)

    position = row - tl.load(starts_ptr + tl.load(sequences_ptr + row))
    angles = position.to(tl.float32) * tl.load(frequencies_ptr + dims, mask=dims < HALF, other=0.0)
    cos = tl.cos(angles)
    sin = tl.sin(angles)
    target = out_ptr + row * (HEADS + GROUPS) * 2 * HALF + offsets
    tl.store(target, (first * cos - second * sin).to(out_ptr.dtype.element_ty), mask=inside)
    tl.store(target + HALF, (second * cos + first * sin).to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit
def _norm_weights(
    q_ptr: tl.tensor, k_ptr: tl.tensor, is_query: tl.tensor, dims: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    q = tl.load(q_ptr + dims, mask=dims < HALF, other=0.0)
    k = tl.load(k_ptr + dims, mask=dims < HALF, other=0.0)
    return tl.where(is_query, q.to(tl.float32), k.to(tl.float32))


@triton.jit
def _packed_kernel(
    qk_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    top = tl.program_id(1) * BLOCK_Q
    last = tl.cast(count, tl.int32) - 1
    rows = top + tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_D)[None, :]
    group = head // (HEADS // GROUPS)
    turned = (HEADS + GROUPS) * SIZE
    q = tl.load(qk_ptr + tl.minimum(rows, last)[:, None] * turned + head * SIZE + dims, mask=dims < SIZE, other=0.0)
    first_sequence = tl.load(sequences_ptr + top).to(tl.int32)
    last_sequence = tl.load(sequences_ptr + tl.minimum(top + BLOCK_Q - 1, last)).to(tl.int32)
    # The whole tile attends to each sequence that it touches, and keeps the rows that belong to that one.
    for sequence in range(first_sequence, last_sequence + 1):
        start = tl.load(starts_ptr + sequence).to(tl.int32)
        stop = tl.load(starts_ptr + sequence + 1).to(tl.int32)
        best = tl.full((BLOCK_Q,), -float("inf"), tl.float32)
        mass = tl.zeros((BLOCK_Q,), tl.float32)
        mixed = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
        for block in range(start, stop, BLOCK_T):
            keys = block + tl.arange(0, BLOCK_T)
            present = (keys[:, None] < stop) & (dims < SIZE)
            k = tl.load(qk_ptr + keys[:, None] * turned + (HEADS + group) * SIZE + dims, mask=present, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
            scores = tl.where(keys[None, :] < stop, scores, -float("inf"))
            raised = tl.maximum(best, tl.max(scores, axis=1))
            weights = tl.exp2(scores - raised[:, None])
            fade = tl.exp2(best - raised)
            values = qkv_ptr + keys[:, None] * (turned + GROUPS * SIZE) + turned + group * SIZE + dims
            v = tl.load(values, mask=present, other=0.0)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
            best = raised
            mass = mass * fade + tl.sum(weights, axis=1)
        own = (rows[:, None] >= start) & (rows[:, None] < stop) & (dims < SIZE)
        target = out_ptr + rows[:, None] * (HEADS * SIZE) + head * SIZE + dims
        tl.store(target, (mixed / mass[:, None]).to(out_ptr.dtype.element_ty), mask=own)


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def tiling(gpu: Gpu, dtype: torch.dtype, size: int) -> Tiling:
    if dtype == torch.float32 or size > 128 or not gpu.has_tensor_cores:
        return Tiling(32, 32, 4, 1)
    return Tiling(64, 64, 4, 3)


@triton_op("framekiln::attend_packed", mutates_args=())
def attend_packed(
    qkv: Tensor,
    sequences: Tensor,
    starts: Tensor,
    frequencies: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
    groups: int,
) -> Tensor:
    rows = qkv.shape[0]
    size = q_norm.shape[0]
    heads = qkv.shape[1] // size - 2 * groups
    tile = tiling(tiled_for(qkv.device), qkv.dtype, size)
    turned = qkv.new_empty((rows, (heads + groups) * size))
    out = qkv.new_empty((rows, heads * size))
    wrap_triton(_turn_kernel)[(rows,)](
        qkv,
        sequences,
        starts,
        frequencies,
        q_norm,
        k_norm,
        turned,
        HEADS=heads,
        GROUPS=groups,
        HALF=size // 2,
        EPS=eps,
        BLOCK_H=triton.next_power_of_2(heads + groups),
        BLOCK_D=triton.next_power_of_2(size // 2),
        num_warps=2,
    )
    wrap_triton(_packed_kernel)[(heads, (rows + tile.queries - 1) // tile.queries)](
        turned,
        qkv,
        sequences,
        starts,
        out,
        rows,
        HEADS=heads,
        GROUPS=groups,
        SIZE=size,
        SCALE=size**-0.5 * 1.4426950408889634,  # for powers of 2
        BLOCK_Q=tile.queries,
        BLOCK_T=tile.keys,
        BLOCK_D=max(16, triton.next_power_of_2(size)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out

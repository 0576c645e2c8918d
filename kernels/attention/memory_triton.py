"""`memory.recall` for one new row a sequence, as Triton kernels: the read, and then the write with its commit.

Rows complete their blocks on different steps, so each program decides on the device whether it commits.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..overlap_triton import overlapping, overlaps, wait_for_previous
from ..recurrent.state_triton import seat
from .gated_triton import inverse_rms, launch, rotation, store_heads, sweep, with_partners


@overlapping
@triton.jit
def _bank_read_kernel(
    projected_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    gate_bias_ptr: tl.tensor,
    gate_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CAPACITY: tl.constexpr,
    PERIOD: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    OVERLAP: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    SHARED: tl.constexpr = HEADS // GROUPS
    row = tl.program_id(0) // GROUPS
    group = tl.program_id(0) % GROUPS
    slot, position, live = seat(slots_ptr, positions_ptr, row)
    own = tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    heads = group * SHARED + own % SHARED
    inside = (own < SHARED) & (dims < SIZE)
    cos, sin = rotation(q_norm_ptr, frequencies_ptr, position, dims, SIZE)
    gate = tl.load(gate_ptr + heads * SIZE + dims, mask=inside, other=0.0) * tl.load(q_norm_ptr + dims % SIZE)
    gate_bias = tl.load(gate_bias_ptr + heads)
    gate_scale = tl.load(gate_scale_ptr + heads)

    wait_for_previous(OVERLAP)
    q, partners = with_partners(projected_ptr + row * WIDTH + heads * SIZE, dims, inside, SIZE)
    factor = inverse_rms(q, SIZE, EPS)
    opened = gate_scale * tl.sigmoid(tl.sum(q * gate, axis=1, keep_dims=True) * factor + gate_bias)
    q = (q * cos + partners * sin) * (factor * SCALE)
    cache = (slot * GROUPS + group) * ((CAPACITY + PERIOD) * SIZE)
    length = tl.where(live, tl.minimum(position // PERIOD * PERIOD, CAPACITY), 0)
    best = tl.zeros((BLOCK_H,), tl.float32)
    nothing = tl.zeros(dims.shape, tl.float32)
    mixed, best, mass = sweep(
        q, keys_ptr + cache, values_ptr + cache, length, length, best, nothing, SIZE, SPLITS, BLOCK_T
    )
    store_heads(out_ptr, mixed * opened, best, mass, SHARED, SIZE, SPLITS)


@triton.jit
def _ordinal(scores: tl.tensor) -> tl.tensor:
    """Whole numbers from 0 to 2**32 in the order of the scores. Both zeros get the same."""
    bits = scores.to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) + 0x80000000


@triton.jit
def _commit(
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    CAPACITY: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Close up the CAPACITY best of `count` records, in their order. The lowest that stays is found bit by bit."""
    every = tl.arange(0, BLOCK_S)
    ordinals = tl.where(every < count, _ordinal(tl.load(scores_ptr + every, mask=every < count, other=0.0)), -1)
    lowest = tl.full((), 0, tl.int64)
    bit = tl.full((), 0x80000000, tl.int64)
    for _ in range(32):
        lowest += tl.where(tl.sum((ordinals >= lowest + bit).to(tl.int32)) >= CAPACITY, bit, 0)
        bit = bit // 2
    ties_left = CAPACITY - tl.sum((ordinals > lowest).to(tl.int32))
    kept = tl.full((), 0, tl.int32)

    for start in range(0, count, BLOCK_T):
        entries = start + tl.arange(0, BLOCK_T)
        scores = tl.load(scores_ptr + entries, mask=entries < count, other=0.0)
        own = tl.where(entries < count, _ordinal(scores), -1)
        tied = (own == lowest).to(tl.int32)
        stays = (own > lowest) | ((own == lowest) & (tl.cumsum(tied) <= ties_left))
        targets = kept + tl.cumsum(stays.to(tl.int32)) - 1
        moves = stays & (targets != entries)
        inside = moves[:, None] & (dims < SIZE)
        keys = tl.load(keys_ptr + entries[:, None] * SIZE + dims, mask=inside)
        values = tl.load(values_ptr + entries[:, None] * SIZE + dims, mask=inside)
        tl.debug_barrier()  # records only move down, so once this tile is read, all that it overwrites has been
        tl.store(keys_ptr + targets[:, None] * SIZE + dims, keys, mask=inside)
        tl.store(values_ptr + targets[:, None] * SIZE + dims, values, mask=inside)
        tl.store(scores_ptr + targets, scores, mask=moves)
        ties_left -= tl.sum(tied)
        kept += tl.sum(stays.to(tl.int32))


@overlapping
@triton.jit
def _bank_write_kernel(
    projected_ptr: tl.tensor,
    written_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    admission_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    CAPACITY: tl.constexpr,
    PERIOD: tl.constexpr,
    EPS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = tl.program_id(0) // GROUPS
    group = tl.program_id(0) % GROUPS
    slot, position, live = seat(slots_ptr, positions_ptr, row)
    dims = tl.arange(0, BLOCK_D)[None, :]
    ranks = tl.arange(0, BLOCK_R)
    cos, sin = rotation(k_norm_ptr, frequencies_ptr, position, dims, SIZE)
    admission = tl.load(admission_ptr + group * RANK + ranks, mask=ranks < RANK, other=0.0)

    wait_for_previous(OVERLAP)
    features_ptr = projected_ptr + (row + 1) * WIDTH - RANK
    own_ptr = features_ptr - (2 * GROUPS - group) * SIZE
    written_ptr += (row * 2 * GROUPS + group) * SIZE
    k, partners = with_partners(own_ptr, dims, dims < SIZE, SIZE)
    more, more_partners = with_partners(written_ptr, dims, dims < SIZE, SIZE)
    v = tl.load(own_ptr + GROUPS * SIZE + dims, mask=dims < SIZE)
    v += tl.load(written_ptr + GROUPS * SIZE + dims, mask=dims < SIZE)
    features = tl.load(features_ptr + ranks, mask=ranks < RANK, other=0.0)
    k = ((k + more) * cos + (partners + more_partners) * sin) * inverse_rms(k + more, SIZE, EPS)

    first = (slot * GROUPS + group) * (CAPACITY + PERIOD)
    keys_ptr = keys_ptr + first * SIZE
    values_ptr = values_ptr + first * SIZE
    scores_ptr = scores_ptr + first
    entry = tl.minimum(position // PERIOD * PERIOD, CAPACITY) + position % PERIOD
    tl.store(keys_ptr + entry * SIZE + dims, k, mask=(dims < SIZE) & live)
    tl.store(values_ptr + entry * SIZE + dims, v, mask=(dims < SIZE) & live)
    tl.store(scores_ptr + entry, tl.sum(features * tl.sigmoid(features) * admission), mask=live)
    if live & (position % PERIOD == PERIOD - 1) & (entry >= CAPACITY):
        tl.debug_barrier()
        _commit(keys_ptr, values_ptr, scores_ptr, entry + 1, dims, CAPACITY, SIZE, BLOCK_S, BLOCK_T)


@triton_op("framekiln::recall_one", mutates_args=("keys", "values", "scores"))
def recall_one(
    projected: Tensor,
    written: Tensor,
    keys: Tensor,
    values: Tensor,
    scores: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    gate: Tensor,
    gate_bias: Tensor,
    gate_scale: Tensor,
    admission: Tensor,
    eps: float,
    capacity: int,
) -> Tensor:
    batch, width = projected.shape
    _, groups, room, size = keys.shape
    rank = admission.shape[1]
    reading = (projected, keys, values, slots, positions, frequencies, q_norm, gate, gate_bias, gate_scale)
    constants = (width, capacity, room - capacity, eps)
    out = launch(_bank_read_kernel, *reading, *constants, heads=gate.shape[0], capacity=capacity, keys=keys)
    wrap_triton(_bank_write_kernel)[(batch * groups,)](
        projected,
        written,
        keys,
        values,
        scores,
        slots,
        positions,
        frequencies,
        k_norm,
        admission,
        WIDTH=width,
        RANK=rank,
        CAPACITY=capacity,
        PERIOD=room - capacity,
        EPS=eps,
        GROUPS=groups,
        SIZE=size,
        OVERLAP=overlaps(projected),
        BLOCK_R=triton.next_power_of_2(rank),
        BLOCK_S=triton.next_power_of_2(room),
        BLOCK_T=32,
        BLOCK_D=triton.next_power_of_2(size),
        num_warps=4,
        num_stages=1,
    )
    return out

"""`causal.attend` for some new rows of each sequence, as two Triton kernels: a codec's windows, and prefill.

The first writes every sequence's keys and values, so sequences may be consecutive parts of one slot's stream. In the
second, such parts share a tile of queries, as do the heads of a group, and so one pass over the cache. Tiles of the
cache begin at fixed positions, and one that a query cannot see changes none of its bits, so a row's result does not
depend on the other rows.

Half-precision caches are multiplied as they are, and float32 ones as in the invariant matmul.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..gpus import Gpu, tiled_for
from ..overlap_triton import overlapping, overlaps, wait_for_previous
from .causal_triton import attend_one, head_factors

_NEIGHBOURS = tl.constexpr(64)  # sequences among which the parts of a stream are looked for
_GROUPED_FROM = 256  # groups of heads in a batch


@triton.jit
def _turned(
    heads_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    cos: tl.tensor,
    signed_sin: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    """Heads [heads, size] after their norm and RoPE."""
    dims = tl.arange(0, cos.shape[0])[None, :]
    own, partners = head_factors(norm_ptr, cos, signed_sin, SIZE, NORM)
    x = tl.load(heads_ptr + dims, mask=inside, other=0.0)
    y = x * own[None, :] + tl.load(heads_ptr + (dims + SIZE // 2) % SIZE, mask=inside, other=0.0) * partners[None, :]
    if NORM:
        y *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + EPS)
    return y


@overlapping
@triton.jit
def _rows_write_kernel(
    qkv_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    clock_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    RING: tl.constexpr,
    ROPE: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One row's keys and values go into the caches, and its queries, scaled, into `queries`."""
    row = tl.program_id(0)
    sequence = row // tl.cast(rows, tl.int32)
    slot = tl.load(slots_ptr + sequence, cache_modifier=".cg")
    at = tl.load(positions_ptr + sequence, cache_modifier=".cg").to(tl.int32)
    if RING:
        at *= tl.load(clock_ptr).to(tl.int32)
    at += row % tl.cast(rows, tl.int32)
    dims = tl.arange(0, BLOCK_D)
    cos = tl.full((BLOCK_D,), 1.0, tl.float32)
    signed_sin = tl.zeros((BLOCK_D,), tl.float32)
    if ROPE:
        angles = at.to(tl.float32) * tl.load(frequencies_ptr + dims % (SIZE // 2))
        cos = tl.cos(angles)
        signed_sin = tl.where(dims < SIZE // 2, -1.0, 1.0) * tl.sin(angles)

    wait_for_previous(OVERLAP)  # it made qkv, and wrote nothing that is read above
    row_ptr = qkv_ptr + row * ((HEADS + 2 * GROUPS) * SIZE)
    heads = tl.arange(0, BLOCK_H)[:, None]
    groups = tl.arange(0, BLOCK_G)[:, None]
    in_heads = (heads < HEADS) & (dims[None, :] < SIZE)
    in_groups = (groups < GROUPS) & (dims[None, :] < SIZE)
    q = _turned(row_ptr + heads * SIZE, q_norm_ptr, cos, signed_sin, in_heads, SIZE, NORM, EPS) * SCALE
    k = _turned(row_ptr + (HEADS + groups) * SIZE, k_norm_ptr, cos, signed_sin, in_groups, SIZE, NORM, EPS)
    v = tl.load(row_ptr + (HEADS + GROUPS + groups) * SIZE + dims[None, :], mask=in_groups)
    places = ((slot * GROUPS + groups) * capacity + at % tl.cast(capacity, tl.int32)) * SIZE + dims[None, :]
    stored = keys_ptr.dtype.element_ty
    tl.store(queries_ptr + (row * HEADS + heads) * SIZE + dims[None, :], q.to(stored), mask=in_heads)
    tl.store(keys_ptr + places, k.to(stored), mask=in_groups)
    tl.store(values_ptr + places, v.to(stored), mask=in_groups)


@triton.jit
def _stream_bounds(
    slots_ptr: tl.tensor, positions_ptr: tl.tensor, sequences: tl.tensor, stride: tl.tensor, slot: tl.tensor,
    position: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first and one past the last of the sequences around this program's that follow on in one stream."""
    sequence = tl.program_id(0)
    first = sequence // _NEIGHBOURS * _NEIGHBOURS
    others = first + tl.arange(0, _NEIGHBOURS)
    slots = tl.load(slots_ptr + others, mask=others < sequences, other=-1, cache_modifier=".cg")
    positions = tl.load(positions_ptr + others, mask=others < sequences, other=0, cache_modifier=".cg")
    apart = (slots != slot) | (positions.to(tl.int32) - position != (others - sequence) * stride)
    start = tl.max(tl.where(apart & (others < sequence), others + 1, first))
    return start, tl.min(tl.where(apart & (others > sequence), others, first + _NEIGHBOURS))


@overlapping
@triton.jit
def _rows_attend_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    clock_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    RING: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    group = tl.program_id(2)
    SHARED: tl.constexpr = HEADS // GROUPS  # queries of a row
    length = tl.cast(rows, tl.int32)
    entries = tl.cast(capacity, tl.int32)
    slot = tl.load(slots_ptr + sequence, cache_modifier=".cg")
    position = tl.load(positions_ptr + sequence, cache_modifier=".cg").to(tl.int32)
    rate = 1
    window = entries
    if RING:
        rate = tl.maximum(tl.load(clock_ptr).to(tl.int32), 1)  # a compiler tries its kernels on zeros
        window = tl.load(clock_ptr + 1).to(tl.int32)
    start, stop = _stream_bounds(slots_ptr, positions_ptr, sequences, length // rate, slot, position)
    sharing = tl.maximum(BLOCK_Q // (length * SHARED), 1)  # sequences a tile: the first one's program does the work
    wait_for_previous(OVERLAP)

    if (sequence - start) % sharing == 0:
        first = tl.program_id(1) * BLOCK_Q
        last = tl.minimum(tl.minimum(stop - sequence, sharing) * length * SHARED, first + BLOCK_Q) - 1
        own = first + tl.arange(0, BLOCK_Q)[:, None]
        at = position * rate + own // SHARED
        dims = tl.arange(0, BLOCK_D)[None, :]
        offsets = ((sequence * length + own // SHARED) * HEADS + group * SHARED + own % SHARED) * SIZE + dims
        inside = (own <= last) & (dims < SIZE)
        q = tl.load(queries_ptr + offsets, mask=inside, other=0.0)
        cache = (slot * GROUPS + group) * capacity * SIZE
        oldest = tl.maximum(0, position * rate + first // SHARED - window + 1)
        end = position * rate + last // SHARED + 1

        best = tl.full((BLOCK_Q, 1), -1e30, tl.float32)  # finite, since a query may see nothing of a tile
        mass = tl.zeros((BLOCK_Q, 1), tl.float32)
        mixed = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
        for tile in range(oldest // BLOCK_T * BLOCK_T, end, BLOCK_T):
            held = tile + tl.arange(0, BLOCK_T)
            places = (held % entries if RING else held)[:, None] * SIZE + dims
            written = ((held >= oldest) & (held < end))[:, None] & (dims < SIZE)
            keys = tl.load(keys_ptr + cache + places, mask=written, other=0.0)
            values = tl.load(values_ptr + cache + places, mask=written, other=0.0)
            age = at - held[None, :]
            scores = tl.dot(q, tl.trans(keys), input_precision="tf32x3")
            scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
            new_best = tl.maximum(best, tl.max(scores, axis=1, keep_dims=True))
            weights = tl.exp(scores - new_best)
            fade = tl.exp(best - new_best)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fade, input_precision="tf32x3")
            mass = mass * fade + tl.sum(weights, axis=1, keep_dims=True)
            best = new_best
        tl.store(out_ptr + offsets, (mixed / mass).to(out_ptr.dtype.element_ty), mask=inside)


def tiling(gpu: Gpu, dtype: torch.dtype, size: int, *, step: bool) -> tuple[int, int]:
    """Queries and cache entries a tile. The entries of keys and values take 32 KB at most."""
    if not gpu.has_tensor_cores:  # a tile's multiply-adds are unrolled, in float32
        return 16, 16
    entries = max(16, min(64, 2**14 // (size * dtype.itemsize)))
    return 16 if step or dtype == torch.float32 else 64, entries


@triton_op("framekiln::attend_rows", mutates_args=("keys", "values"))
def _attend_rows(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    clock: Tensor | None,
    step: bool,
) -> Tensor:
    count = qkv.shape[0]
    sequences = slots.shape[0]
    _, groups, capacity, size = keys.shape
    heads = qkv.shape[1] // size - 2 * groups
    rows = count // sequences
    block_d = max(16, triton.next_power_of_2(size))
    block_q, block_t = tiling(tiled_for(qkv.device), keys.dtype, block_d, step=step)
    queries = keys.new_empty((count, heads * size))
    out = torch.empty_like(queries, dtype=torch.float32 if step else keys.dtype)
    # An absent tensor's place is taken by one that the kernels then never read.
    places = (keys, values, slots, positions, positions if clock is None else clock)
    optional = (qkv if tensor is None else tensor for tensor in (frequencies, q_norm, k_norm))
    shape = {"HEADS": heads, "GROUPS": groups, "SIZE": size, "BLOCK_D": block_d}
    shape |= {"RING": clock is not None, "OVERLAP": overlaps(qkv)}
    # Not `count` programs: a compiler tries its kernels on sizes that need not divide.
    wrap_triton(_rows_write_kernel)[(rows * sequences,)](
        qkv,
        *places,
        *optional,
        queries,
        rows,
        capacity,
        ROPE=frequencies is not None,
        NORM=q_norm is not None,
        EPS=eps,
        SCALE=size**-0.5,
        BLOCK_H=triton.next_power_of_2(heads),
        BLOCK_G=triton.next_power_of_2(groups),
        **shape,
    )
    wrap_triton(_rows_attend_kernel)[(sequences, (rows * (heads // groups) + block_q - 1) // block_q, groups)](
        queries,
        *places,
        out,
        sequences,
        rows,
        capacity,
        BLOCK_Q=block_q,
        BLOCK_T=block_t,
        **shape,
        num_warps=4,
        num_stages=3 if block_d <= 64 and keys.dtype != torch.float32 else 2,
    )
    return out


def attend_rows(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor | None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    *,
    span: int = 0,
    clock: Tensor | None = None,
    step: bool = False,
) -> Tensor:
    """`causal.attend`, or with a `clock` `causal.attend_ring`. Unless it is a `step`, the result has the caches' dtype.

    The kernel reads each sequence's length on the device, so it has no use for `span`.
    """
    return _attend_rows(qkv, keys, values, slots, positions, frequencies, q_norm, k_norm, eps, clock, step)


def attend_step(qkv: Tensor, keys: Tensor, *rest: Any, span: int) -> Tensor:
    """For one new row a sequence. In a large batch, it pays to read a group's cache once for all its heads."""
    _, groups, capacity, size = keys.shape
    grouped = qkv.shape[1] > 3 * groups * size and keys.dtype != torch.float32
    if grouped and capacity > 64 and qkv.shape[0] * groups >= _GROUPED_FROM:
        return attend_rows(qkv, keys, *rest, step=True)
    return attend_one(qkv, keys, *rest, span=span)

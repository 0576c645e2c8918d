"""`attention.attend` for one new row a sequence, as Triton kernels.

A program serves one query head and every SPLITS-th tile of its cache, with a running softmax. The new key and value
come from registers, so no program reads the entry that another writes. A long cache is split over several programs,
whose parts a second kernel merges.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..overlap_triton import overlapping, overlaps, wait_for_previous


@triton.jit
def head_factors(
    norm_ptr: tl.tensor, cos: tl.tensor, signed_sin: tl.tensor, SIZE: tl.constexpr, NORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What an element and its RoPE partner are multiplied by: the rotation, and the norm's gains."""
    dims = tl.arange(0, cos.shape[0])
    if NORM:
        cos *= tl.load(norm_ptr + dims, mask=dims < SIZE, other=0.0).to(tl.float32)
        signed_sin *= tl.load(norm_ptr + (dims + SIZE // 2) % SIZE).to(tl.float32)
    return cos, signed_sin


@triton.jit
def _head(
    head_ptr: tl.tensor,
    own: tl.tensor,
    partners: tl.tensor,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    dims = tl.arange(0, own.shape[0])
    x = tl.load(head_ptr + dims, mask=dims < SIZE, other=0.0)
    y = x * own
    if ROPE:
        y += tl.load(head_ptr + (dims + SIZE // 2) % SIZE, mask=dims < SIZE, other=0.0) * partners
    if NORM:
        y *= tl.rsqrt(tl.sum(x * x) / SIZE + EPS)
    return y


@triton.jit
def _cache_tiles(
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    entries: tl.tensor,
    dims: tl.tensor,
    position: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    offsets = entries[:, None] * SIZE + dims[None, :]
    present = (entries[:, None] < position) & (dims[None, :] < SIZE)
    keys = tl.load(keys_ptr + offsets, mask=present, other=0.0, cache_modifier=".cg")
    return keys, tl.load(values_ptr + offsets, mask=present, other=0.0, cache_modifier=".cg")


@overlapping
@triton.jit
def _attend_kernel(
    qkv_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CAPACITY: tl.constexpr,
    SCALE: tl.constexpr,
    ROPE: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    OVERLAP: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    sequence = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    split = tl.program_id(1)
    group = head // (HEADS // GROUPS)
    dims = tl.arange(0, BLOCK_D)
    position = tl.load(positions_ptr + sequence, cache_modifier=".cg").to(tl.int32)
    cache = (tl.load(slots_ptr + sequence, cache_modifier=".cg") * GROUPS + group) * (CAPACITY * SIZE)
    entries = split * BLOCK_T + tl.arange(0, BLOCK_T)
    key_tile, value_tile = _cache_tiles(keys_ptr + cache, values_ptr + cache, entries, dims, position, SIZE)
    cos = tl.full((BLOCK_D,), 1.0, tl.float32)
    signed_sin = tl.zeros((BLOCK_D,), tl.float32)
    if ROPE:
        angles = position.to(tl.float32) * tl.load(frequencies_ptr + dims % (SIZE // 2))
        cos = tl.cos(angles)
        signed_sin = tl.where(dims < SIZE // 2, -1.0, 1.0) * tl.sin(angles)
    q_own, q_partners = head_factors(q_norm_ptr, cos, signed_sin, SIZE, NORM)
    k_own, k_partners = head_factors(k_norm_ptr, cos, signed_sin, SIZE, NORM)

    wait_for_previous(OVERLAP)  # it made qkv, and wrote nothing that is read above
    row_ptr = qkv_ptr + sequence * (HEADS + 2 * GROUPS) * SIZE
    q = _head(row_ptr + head * SIZE, q_own, q_partners, SIZE, ROPE, NORM, EPS) * SCALE
    k = _head(row_ptr + (HEADS + group) * SIZE, k_own, k_partners, SIZE, ROPE, NORM, EPS)
    v = tl.load(row_ptr + (HEADS + GROUPS + group) * SIZE + dims, mask=dims < SIZE, other=0.0)
    k = k.to(keys_ptr.dtype.element_ty)
    v = v.to(values_ptr.dtype.element_ty)
    writes = (dims < SIZE) & (split == 0) & (head % (HEADS // GROUPS) == 0)
    tl.store(keys_ptr + cache + position * SIZE + dims, k, mask=writes)
    tl.store(values_ptr + cache + position * SIZE + dims, v, mask=writes)

    # Every split starts from the new key's score, which keeps `best` finite; only the first one counts its value.
    best = tl.sum(q * k.to(tl.float32))
    mass = tl.where(split == 0, 1.0, 0.0)
    mixed = v.to(tl.float32) * mass
    for _ in range(split * BLOCK_T, position, SPLITS * BLOCK_T):
        scores = tl.where(entries < position, tl.sum(key_tile.to(tl.float32) * q[None, :], axis=1), -float("inf"))
        new_best = tl.maximum(best, tl.max(scores))
        weights = tl.exp(scores - new_best)
        fade = tl.exp(best - new_best)
        mixed = mixed * fade + tl.sum(weights[:, None] * value_tile.to(tl.float32), axis=0)
        mass = mass * fade + tl.sum(weights)
        best = new_best
        entries += SPLITS * BLOCK_T
        key_tile, value_tile = _cache_tiles(keys_ptr + cache, values_ptr + cache, entries, dims, position, SIZE)

    if SPLITS == 1:
        tl.store(out_ptr + tl.program_id(0) * SIZE + dims, mixed / mass, mask=dims < SIZE)
    else:
        part_ptr = out_ptr + (tl.program_id(0) * SPLITS + split) * (SIZE + 2)
        tl.store(part_ptr + dims, mixed, mask=dims < SIZE)
        tl.store(part_ptr + SIZE, best)
        tl.store(part_ptr + SIZE + 1, mass)


@overlapping
@triton.jit
def _merge_kernel(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    wait_for_previous(OVERLAP)
    dims = tl.arange(0, BLOCK_D)
    part_ptrs = parts_ptr + (tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)) * (SIZE + 2)
    mixed = tl.load(part_ptrs[:, None] + dims[None, :], mask=dims[None, :] < SIZE, other=0.0)
    best = tl.load(part_ptrs + SIZE)
    mass = tl.load(part_ptrs + SIZE + 1)
    fade = tl.exp(best - tl.max(best))
    merged = tl.sum(mixed * fade[:, None], axis=0) / tl.sum(mass * fade)
    tl.store(out_ptr + tl.program_id(0) * SIZE + dims, merged, mask=dims < SIZE)


class Tiling(NamedTuple):
    splits: int
    entries: int
    warps: int


def tiling(queries: int, capacity: int) -> Tiling:
    """One warp a program needs no barriers, and on an H100 that beats every larger tile at every length."""
    if 16 < capacity <= 24:  # a frame's cache of 16 codes is half empty on average
        return Tiling(1, 8, 1)
    useful = min(triton.cdiv(capacity, 16), triton.cdiv(2048, queries), 32)
    return Tiling(1 if capacity <= 64 else triton.next_power_of_2(useful), 16, 1)


@triton_op("framekiln::attend_one", mutates_args=("keys", "values"))
def _attend_one(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor | None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    batch = qkv.shape[0]
    _, groups, capacity, size = keys.shape
    heads = qkv.shape[1] // size - 2 * groups
    tile = tiling(batch * heads, capacity)
    block_d = triton.next_power_of_2(size)
    out = qkv.new_empty((batch, heads * size))
    parts = out if tile.splits == 1 else qkv.new_empty((batch * heads, tile.splits, size + 2))
    wrap_triton(_attend_kernel)[(batch * heads, tile.splits)](
        qkv,
        keys,
        values,
        slots,
        positions,
        *(qkv if tensor is None else tensor for tensor in (frequencies, q_norm, k_norm)),  # absent ones go unread
        parts,
        HEADS=heads,
        GROUPS=groups,
        SIZE=size,
        CAPACITY=capacity,
        SCALE=size**-0.5,
        ROPE=frequencies is not None,
        NORM=q_norm is not None,
        OVERLAP=overlaps(qkv),
        EPS=eps,
        SPLITS=tile.splits,
        BLOCK_T=tile.entries,
        BLOCK_D=block_d,
        num_warps=tile.warps,
    )
    if tile.splits > 1:
        wrap_triton(_merge_kernel)[(batch * heads,)](
            parts, out, SIZE=size, OVERLAP=overlaps(qkv), SPLITS=tile.splits, BLOCK_D=block_d, num_warps=1
        )
    return out


def attend_one(*arguments: Tensor | float | None, span: int) -> Tensor:
    """The kernel reads each sequence's length on the device, so it has no use for `span`."""
    return _attend_one(*arguments)

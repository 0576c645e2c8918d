"""`gated.attend_gated` for one new row a sequence, as Triton kernels.

A program serves all the query heads of one KV head, on tensor cores, so a cache is read once. In half precision the
queries and the softmax's weights round to the cache's dtype. A small batch splits each cache over several programs.
The new key and value come from registers, so no program reads the entry that another writes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..overlap_triton import overlapping, overlaps, wait_for_previous
from ..recurrent.state_triton import product_input, seat
from .causal_triton import _merge_kernel


@triton.jit
def rotation(
    norm_ptr: tl.tensor, frequencies_ptr: tl.tensor, position: tl.tensor, dims: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What an element and its RoPE partner are multiplied by, with the norm's gains."""
    angles = position.to(tl.float32) * tl.load(frequencies_ptr + dims % (SIZE // 2))
    sin = tl.where(dims < SIZE // 2, -1.0, 1.0) * tl.sin(angles)
    return tl.cos(angles) * tl.load(norm_ptr + dims % SIZE), sin * tl.load(norm_ptr + (dims + SIZE // 2) % SIZE)


@triton.jit
def with_partners(
    heads_ptr: tl.tensor, dims: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    own = tl.load(heads_ptr + dims, mask=inside, other=0.0)
    return own, tl.load(heads_ptr + (dims + SIZE // 2) % SIZE, mask=inside, other=0.0)


@triton.jit
def inverse_rms(x: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + EPS)


@triton.jit
def sweep(
    q: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    length: tl.tensor,
    skipped: tl.tensor,
    best: tl.tensor,
    extra: tl.tensor,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running softmax over this split's share of `length` entries, but for the `skipped` one.

    There is one more entry, of logits `best` and value `extra`. Every split starts from those logits, which keeps
    `best` finite, and only the first counts the entry. Returns the weighted values, the best logits and the masses.
    """
    split = tl.program_id(1)
    dims = tl.arange(0, q.shape[1])
    mass = tl.zeros(best.shape, tl.float32) + tl.where(split == 0, 1.0, 0.0)
    mixed = mass[:, None] * extra
    q = q.to(keys_ptr.dtype.element_ty)
    for start in range(split * BLOCK_T, length, SPLITS * BLOCK_T):
        entries = start + tl.arange(0, BLOCK_T)
        present = (entries < length) & (entries != skipped)
        offsets = entries[:, None] * SIZE + dims[None, :]
        inside = present[:, None] & (dims[None, :] < SIZE)
        keys = tl.load(keys_ptr + offsets, mask=inside, other=0.0)
        values = tl.load(values_ptr + offsets, mask=inside, other=0.0)
        logits = tl.where(present[None, :], tl.dot(q, tl.trans(keys), input_precision="ieee"), -float("inf"))
        new_best = tl.maximum(best, tl.max(logits, axis=1))
        weights = tl.exp(logits - new_best[:, None])
        fade = tl.exp(best - new_best)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        mass = mass * fade + tl.sum(weights, axis=1)
        best = new_best
    return mixed, best, mass


@triton.jit
def store_heads(
    out_ptr: tl.tensor,
    mixed: tl.tensor,
    best: tl.tensor,
    mass: tl.tensor,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The results, or with several splits the parts that `launch` merges."""
    own = tl.arange(0, mixed.shape[0])
    dims = tl.arange(0, mixed.shape[1])[None, :]
    heads = tl.program_id(0) * SHARED + own
    inside = (own[:, None] < SHARED) & (dims < SIZE)
    if SPLITS == 1:
        tl.store(out_ptr + heads[:, None] * SIZE + dims, mixed / mass[:, None], mask=inside)
    else:
        parts_ptr = out_ptr + (heads * SPLITS + tl.program_id(1)) * (SIZE + 2)
        tl.store(parts_ptr[:, None] + dims, mixed, mask=inside)
        tl.store(parts_ptr + SIZE, best, mask=own < SHARED)
        tl.store(parts_ptr + SIZE + 1, mass, mask=own < SHARED)


@overlapping
@triton.jit
def _gated_kernel(
    projected_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    CAPACITY: tl.constexpr,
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
    # A whole cache is a ring that never comes round.
    SHARED: tl.constexpr = HEADS // GROUPS
    row = tl.program_id(0) // GROUPS
    group = tl.program_id(0) % GROUPS
    slot, position, live = seat(slots_ptr, positions_ptr, row)
    own = tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    q_cos, q_sin = rotation(q_norm_ptr, frequencies_ptr, position, dims, SIZE)
    k_cos, k_sin = rotation(k_norm_ptr, frequencies_ptr, position, dims, SIZE)

    wait_for_previous(OVERLAP)
    projected_ptr += row * (2 * (HEADS + GROUPS) * SIZE)
    heads_ptr = projected_ptr + (group * SHARED + own) * SIZE
    inside = (own < SHARED) & (dims < SIZE)
    q, partners = with_partners(heads_ptr, dims, inside, SIZE)
    q = (q * q_cos + partners * q_sin) * (inverse_rms(q, SIZE, EPS) * SCALE)
    k, k_partners = with_partners(projected_ptr + (HEADS + group) * SIZE, dims, dims < SIZE, SIZE)
    k = ((k * k_cos + k_partners * k_sin) * inverse_rms(k, SIZE, EPS)).to(keys_ptr.dtype.element_ty)
    v = tl.load(projected_ptr + (HEADS + GROUPS + group) * SIZE + dims, mask=dims < SIZE, other=0.0)
    v = v.to(values_ptr.dtype.element_ty)

    cache = (slot * GROUPS + group) * (CAPACITY * SIZE)
    entry = position % CAPACITY
    writes = (dims < SIZE) & live & (tl.program_id(1) == 0)
    tl.store(keys_ptr + cache + entry * SIZE + dims, k, mask=writes)
    tl.store(values_ptr + cache + entry * SIZE + dims, v, mask=writes)
    length = tl.where(live, tl.minimum(position, CAPACITY), 0)
    best = tl.sum(q * k.to(tl.float32), axis=1)
    mixed, best, mass = sweep(
        q, keys_ptr + cache, values_ptr + cache, length, entry, best, v.to(tl.float32), SIZE, SPLITS, BLOCK_T
    )
    gate = tl.load(heads_ptr + (HEADS + 2 * GROUPS) * SIZE + dims, mask=inside, other=0.0)
    store_heads(out_ptr, mixed * tl.sigmoid(gate), best, mass, SHARED, SIZE, SPLITS)


class Tiling(NamedTuple):
    splits: int
    entries: int
    warps: int
    stages: int


def tiling(caches: int, capacity: int, entry_bytes: int) -> Tiling:
    """Enough splits to fill the GPU. A batch that fills it unsplit wants smaller tiles."""
    entries = 32 if entry_bytes <= (512 if caches < 256 else 256) else 16
    useful = min(triton.cdiv(capacity, entries), triton.cdiv(256, caches), 32)
    return Tiling(triton.next_power_of_2(useful), entries, 4, 3 if entry_bytes <= 1024 else 1)


def launch(kernel: triton.JITFunction, *arguments: Tensor | float, heads: int, capacity: int, keys: Tensor) -> Tensor:
    """Run a kernel that ends in `store_heads`, and merge its splits.

    It takes the tensors of `arguments`, then its output, then their constants, then the sizes and the tiling.
    """
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    batch = tensors[0].shape[0]
    _, groups, _, size = keys.shape
    block_d = max(16, triton.next_power_of_2(size))
    tile = tiling(batch * groups, capacity, block_d * keys.element_size())
    out = product_input(tensors[0], heads * size, keys.dtype)
    parts = out if tile.splits == 1 else tensors[0].new_empty((batch * heads, tile.splits, size + 2))
    wrap_triton(kernel)[(batch * groups, tile.splits)](
        *tensors,
        parts,
        *arguments[len(tensors) :],
        HEADS=heads,
        GROUPS=groups,
        SIZE=size,
        SCALE=size**-0.5,
        OVERLAP=overlaps(out),
        SPLITS=tile.splits,
        BLOCK_H=max(16, triton.next_power_of_2(heads // groups)),
        BLOCK_T=tile.entries,
        BLOCK_D=block_d,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if tile.splits > 1:
        wrap_triton(_merge_kernel)[(batch * heads,)](
            parts, out, SIZE=size, OVERLAP=overlaps(out), SPLITS=tile.splits, BLOCK_D=block_d, num_warps=4
        )
    return out


@triton_op("framekiln::gated_one", mutates_args=("keys", "values"))
def _gated_one(
    projected: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
) -> Tensor:
    _, groups, capacity, size = keys.shape
    tensors = (projected, keys, values, slots, positions, frequencies)
    heads = projected.shape[1] // (2 * size) - groups
    return launch(_gated_kernel, *tensors, q_norm, k_norm, capacity, eps, heads=heads, capacity=capacity, keys=keys)


def gated_one(*arguments: Tensor | float, span: int | None) -> Tensor:
    """The kernel reads each sequence's length on the device, so it has no use for `span`."""
    return _gated_one(*arguments)

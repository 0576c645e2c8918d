"""`attention.attend` over float32 rings, for some new rows of each sequence, as two Triton kernels.

The first writes every sequence's keys and values, so sequences may be consecutive parts of one slot's stream. The
second reads only the entries within the window, with a running softmax. Products are as in the invariant matmul.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..overlap_triton import overlapping, overlaps, wait_for_previous

_QUERIES = 16  # of a tile
_ENTRIES = 64


@triton.jit
def _rotated(
    heads_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    at: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    angles = at.to(tl.float32) * tl.load(frequencies_ptr + dims % (SIZE // 2))
    own = tl.load(heads_ptr + dims, mask=mask, other=0.0)
    partner = tl.load(heads_ptr + (dims + SIZE // 2) % SIZE, mask=mask, other=0.0)
    return own * tl.cos(angles) + tl.where(dims < SIZE // 2, -partner, partner) * tl.sin(angles)


@overlapping
@triton.jit
def _ring_write_kernel(
    qkv_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    wait_for_previous(OVERLAP)
    row = tl.program_id(0)
    heads = tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    at = tl.load(positions_ptr + row // rows) + row % rows
    inside = (heads < HEADS) & (dims < SIZE)
    k_ptr = qkv_ptr + ((3 * row + 1) * HEADS + heads) * SIZE
    places = ((tl.load(slots_ptr + row // rows) * HEADS + heads) * capacity + at % capacity) * SIZE + dims
    tl.store(keys_ptr + places, _rotated(k_ptr, frequencies_ptr, at, dims, inside, SIZE), mask=inside)
    tl.store(values_ptr + places, tl.load(k_ptr + HEADS * SIZE + dims, mask=inside), mask=inside)


@overlapping
@triton.jit
def _ring_attend_kernel(
    qkv_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    window_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    wait_for_previous(OVERLAP)
    sequence = tl.program_id(0)
    head = tl.program_id(2)
    dims = tl.arange(0, BLOCK_D)[None, :]
    base = tl.load(positions_ptr + sequence).to(tl.int32)
    window = tl.load(window_ptr).to(tl.int32)
    first = tl.program_id(1) * BLOCK_Q
    size = tl.cast(capacity, tl.int32)
    own = first + tl.arange(0, BLOCK_Q)[:, None]
    row = sequence * rows + own
    at = base + own
    inside = (own < rows) & (dims < SIZE)
    q = _rotated(qkv_ptr + (3 * row * HEADS + head) * SIZE, frequencies_ptr, at, dims, inside, SIZE) * SCALE
    ring = (tl.load(slots_ptr + sequence) * HEADS + head) * capacity * SIZE
    end = base + tl.minimum(first + BLOCK_Q, tl.cast(rows, tl.int32))

    best = tl.full((BLOCK_Q, 1), -1e30, tl.float32)  # finite, since a query may see nothing of a tile
    mass = tl.zeros((BLOCK_Q, 1), tl.float32)
    mixed = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for start in range(tl.maximum(0, base + first - window + 1), end, BLOCK_T):
        held = start + tl.arange(0, BLOCK_T)
        places = (held % size)[:, None] * SIZE + dims
        written = (held[:, None] < end) & (dims < SIZE)
        keys = tl.load(keys_ptr + ring + places, mask=written, other=0.0)
        values = tl.load(values_ptr + ring + places, mask=written, other=0.0)
        age = at - held[None, :]
        scores = tl.dot(q, tl.trans(keys), input_precision="tf32x3")
        scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, axis=1, keep_dims=True))
        weights = tl.exp(scores - new_best)
        fade = tl.exp(best - new_best)
        mixed = tl.dot(weights, values, mixed * fade, input_precision="tf32x3")
        mass = mass * fade + tl.sum(weights, axis=1, keep_dims=True)
        best = new_best
    tl.store(out_ptr + (row * HEADS + head) * SIZE + dims, mixed / mass, mask=inside)


@triton_op("framekiln::attend_window", mutates_args=("keys", "values"))
def _attend_window(
    qkv: Tensor, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor, frequencies: Tensor, window: Tensor
) -> Tensor:
    count = qkv.shape[0]
    batch = slots.shape[0]
    _, heads, capacity, size = keys.shape
    rows = count // batch
    out = qkv.new_empty((count, heads * size))
    tensors = (qkv, keys, values, slots, positions, frequencies)
    shape = {"HEADS": heads, "SIZE": size, "OVERLAP": overlaps(qkv), "BLOCK_D": max(16, triton.next_power_of_2(size))}
    wrap_triton(_ring_write_kernel)[(count,)](*tensors, rows, capacity, BLOCK_H=triton.next_power_of_2(heads), **shape)
    wrap_triton(_ring_attend_kernel)[(batch, (rows + _QUERIES - 1) // _QUERIES, heads)](
        *tensors,
        window,
        out,
        rows,
        capacity,
        SCALE=size**-0.5,
        BLOCK_Q=_QUERIES,
        BLOCK_T=_ENTRIES,
        **shape,
        num_warps=4,
        num_stages=2,
    )
    return out


def attend_window(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    q_norm: None,
    k_norm: None,
    eps: float,
    *,
    span: int,
    window: Tensor,
) -> Tensor:
    """For heads that each have their own keys, with RoPE and no norms."""
    assert q_norm is None and k_norm is None and qkv.shape[1] == 3 * keys.shape[1] * keys.shape[3]
    return _attend_window(qkv, keys, values, slots, positions, frequencies, window)

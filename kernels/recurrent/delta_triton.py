"""`delta.delta` for one new row a sequence, as one Triton kernel.

A program takes one head's state through its registers, some columns at a time, so the state is read once and written
once. The convolution's new input goes into the one entry of its ring that no program reads, so heads that share q and k
do not race.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..overlap_triton import overlapping, overlaps, wait_for_previous
from .delta import UNIT_EPS
from .state_triton import product_input, seat

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_COLUMNS = 64  # of the state at a time; all 128 of a released model would spill the registers


@triton.jit
def _history(
    recent_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    position: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The earlier inputs' share of the convolution, and the new input's tap."""
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(TAPS - 1):
        entry_ptr = recent_ptr + (position + 1 + tap) % TAPS * CHANNELS
        old = tl.load(entry_ptr + channels, mask=inside & (position + 1 + tap >= TAPS), other=0.0, cache_modifier=".cg")
        total += old.to(tl.float32) * tl.load(taps_ptr + tap * CHANNELS + channels, mask=inside, other=0.0)
    return total, tl.load(taps_ptr + (TAPS - 1) * CHANNELS + channels, mask=inside, other=0.0)


@triton.jit
def _convolved(new: tl.tensor, history: tl.tensor, tap: tl.tensor) -> tl.tensor:
    y = history + new.to(tl.float32) * tap
    return y * tl.sigmoid(y)


@overlapping
@triton.jit
def _delta_kernel(
    projected_ptr: tl.tensor,
    recent_ptr: tl.tensor,
    state_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    rate_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_SIZE
    row = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    slot, position, live = seat(slots_ptr, positions_ptr, row)
    key_dims = tl.arange(0, BLOCK_K)
    value_dims = tl.arange(0, BLOCK_V)
    in_key = key_dims < KEY_SIZE
    in_value = value_dims < VALUE_SIZE
    state_ptr += (slot * HEADS + head) * (KEY_SIZE * VALUE_SIZE)
    columns = tl.arange(0, BLOCK_C)[None, :]
    cells = key_dims[:, None] * VALUE_SIZE + columns
    owned = in_key[:, None] & live
    begun = owned & (position > 0)
    coming = tl.load(state_ptr + cells, mask=begun & (columns < VALUE_SIZE), other=0.0, cache_modifier=".cg")

    recent_ptr += slot * (TAPS * CHANNELS)
    q_at = head // (HEADS // KEY_HEADS) * KEY_SIZE + key_dims
    v_at = 2 * KEYS + head * VALUE_SIZE + value_dims
    q_history, q_tap = _history(recent_ptr, taps_ptr, q_at, in_key, position, CHANNELS, TAPS)
    k_history, k_tap = _history(recent_ptr, taps_ptr, q_at + KEYS, in_key, position, CHANNELS, TAPS)
    v_history, v_tap = _history(recent_ptr, taps_ptr, v_at, in_value, position, CHANNELS, TAPS)
    rate = tl.load(rate_ptr + head)
    rate_bias = tl.load(rate_bias_ptr + head)
    gain = tl.load(norm_ptr + value_dims, mask=in_value, other=0.0)

    wait_for_previous(OVERLAP)  # it made `projected`, and wrote nothing that is read above
    projected_ptr += row * (CHANNELS + HEADS * (VALUE_SIZE + 2))
    new_q = tl.load(projected_ptr + q_at, mask=in_key, other=0.0).to(recent_ptr.dtype.element_ty)
    new_k = tl.load(projected_ptr + q_at + KEYS, mask=in_key, other=0.0).to(recent_ptr.dtype.element_ty)
    new_v = tl.load(projected_ptr + v_at, mask=in_value, other=0.0).to(recent_ptr.dtype.element_ty)
    z = tl.load(projected_ptr + v_at + HEADS * VALUE_SIZE, mask=in_value, other=0.0)
    a = tl.load(projected_ptr + CHANNELS + HEADS * VALUE_SIZE + head) + rate_bias
    beta = tl.sigmoid(tl.load(projected_ptr + CHANNELS + HEADS * (VALUE_SIZE + 1) + head))
    recent_ptr += position % TAPS * CHANNELS
    writes_keys = in_key & live & (head % (HEADS // KEY_HEADS) == 0)
    tl.store(recent_ptr + q_at, new_q, mask=writes_keys)
    tl.store(recent_ptr + q_at + KEYS, new_k, mask=writes_keys)
    tl.store(recent_ptr + v_at, new_v, mask=in_value & live)

    q = _convolved(new_q, q_history, q_tap)
    k = _convolved(new_k, k_history, k_tap)
    q *= tl.rsqrt(tl.sum(q * q) + _UNIT_EPS) * SCALE
    k *= tl.rsqrt(tl.sum(k * k) + _UNIT_EPS)
    small = tl.exp(-tl.abs(a))  # 1 + small would round away the slow decays, which are the ones that last
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))

    decay = tl.exp(-rate * softplus)

    PARTS: tl.constexpr = BLOCK_V // BLOCK_C
    v = tl.reshape(_convolved(new_v, v_history, v_tap), (PARTS, BLOCK_C))
    parts = tl.arange(0, PARTS)[:, None]
    outs = tl.zeros((PARTS, BLOCK_C), tl.float32)
    for part in range(PARTS):
        state = coming.to(tl.float32) * decay
        first = part * BLOCK_C
        if PARTS > 1:
            more = begun & (first + BLOCK_C + columns < VALUE_SIZE)
            coming = tl.load(state_ptr + first + BLOCK_C + cells, mask=more, other=0.0, cache_modifier=".cg")
        d = beta * (tl.sum(tl.where(parts == part, v, 0.0), axis=0) - tl.sum(state * k[:, None], axis=0))
        state += k[:, None] * d[None, :]
        tl.store(state_ptr + first + cells, state, mask=owned & (first + columns < VALUE_SIZE))
        outs = tl.where(parts == part, tl.sum(state * q[:, None], axis=0)[None, :], outs)
    out = tl.reshape(outs, (BLOCK_V,))
    out *= tl.rsqrt(tl.sum(out * out) / VALUE_SIZE + EPS) * gain * z * tl.sigmoid(z)
    tl.store(out_ptr + tl.program_id(0) * VALUE_SIZE + value_dims, out.to(out_ptr.dtype.element_ty), mask=in_value)


@triton_op("framekiln::delta_one", mutates_args=("recent", "state"))
def delta_one(
    projected: Tensor,
    recent: Tensor,
    state: Tensor,
    slots: Tensor,
    positions: Tensor,
    taps: Tensor,
    rate: Tensor,
    rate_bias: Tensor,
    norm: Tensor,
    eps: float,
) -> Tensor:
    batch = projected.shape[0]
    _, heads, key_size, value_size = state.shape
    block_k = triton.next_power_of_2(key_size)
    block_v = triton.next_power_of_2(value_size)
    out = product_input(projected, heads * value_size, recent.dtype)
    wrap_triton(_delta_kernel)[(batch * heads,)](
        projected,
        recent,
        state,
        slots,
        positions,
        taps,
        rate,
        rate_bias,
        norm,
        out,
        HEADS=heads,
        KEY_HEADS=(taps.shape[1] - heads * value_size) // (2 * key_size),
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        TAPS=taps.shape[0],
        SCALE=key_size**-0.5,
        EPS=eps,
        OVERLAP=overlaps(projected),
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        BLOCK_C=min(_COLUMNS, block_v),
        num_warps=4,
    )
    return out

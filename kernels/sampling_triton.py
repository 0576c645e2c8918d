"""`sampling.sample` as one Triton kernel, one program a row.

Nothing is sorted. Top-k and top-p each keep the scores above some threshold, and bisection finds it: a round is one
count, or one count and one sum, and about ten rounds isolate the last score to keep. A vocabulary of one tile stays
in registers; a larger one is read from a scratch row in every round.
"""

from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ..artifacts import controls as layout
from .overlap_triton import overlaps, wait_for_previous
from .sampling import MIN_TEMPERATURE

_COLUMNS = tl.constexpr(layout.COLUMNS)
_LIMIT = tl.constexpr(layout.LIMIT)
_DRAW = tl.constexpr(layout.DRAW)
_GUIDANCE = tl.constexpr(layout.GUIDANCE)
_GENERATED = tl.constexpr(layout.GENERATED)
_NOT_FINITE = tl.constexpr(layout.NOT_FINITE)
_MIN_TEMPERATURE = tl.constexpr(MIN_TEMPERATURE)
_DYNAMIC = tl.constexpr(-1e9)  # in place of a pinned value; no setting's range includes it


@triton.jit
def _setting(controls_ptr: tl.tensor, PINNED: tl.constexpr) -> tl.tensor:
    if PINNED == _DYNAMIC:  # noqa: SIM108
        value = tl.load(controls_ptr, cache_modifier=".cg")
    else:
        value = tl.full((), PINNED, tl.float32)
    return value


@triton.jit
def _tile(
    resident: tl.tensor, scratch_ptr: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    scores = resident
    if SIZE > BLOCK:
        scores = tl.load(scratch_ptr + start + tl.arange(0, BLOCK))
    return scores


@triton.jit
def _above(
    resident: tl.tensor,
    scratch_ptr: tl.tensor,
    threshold: tl.tensor,
    best: tl.tensor,
    coldness: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the mass of the scores above a threshold. The compiler drops whichever goes unused."""
    count = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        scores = _tile(resident, scratch_ptr, start, SIZE, BLOCK)
        count += (scores > threshold).to(tl.int32)
        mass += tl.where(scores > threshold, tl.exp((scores - best) * coldness), 0.0)
    return tl.sum(count), tl.sum(mass)


@triton.jit
def _draw(
    resident: tl.tensor,
    scratch_ptr: tl.tensor,
    best: tl.tensor,
    low: tl.tensor,
    kept: tl.tensor,
    coldness: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    draw: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The drawn id, or SIZE if rounding leaves none. On entry and throughout, `kept` scores are above `low`."""
    high = best
    middle = 0.5 * low + 0.5 * high
    while (top_k >= 1) & (kept > top_k) & (low < middle) & (middle < high):
        count, _ = _above(resident, scratch_ptr, middle, best, coldness, SIZE, BLOCK)
        enough = count >= top_k
        low, kept, high = tl.where(enough, middle, low), tl.where(enough, count, kept), tl.where(enough, high, middle)
        middle = 0.5 * low + 0.5 * high
    kept, total = _above(resident, scratch_ptr, low, best, coldness, SIZE, BLOCK)

    # `sure` scores are above `high`, and their mass is within the budget; the mass above `low` is not.
    budget = top_p * total
    high, sure, sure_mass = best, tl.full((), 0, tl.int32), tl.full((), 0.0, tl.float32)
    middle = 0.5 * low + 0.5 * high
    while (top_p < 1) & (kept - sure > 1) & (low < middle) & (middle < high):
        count, mass = _above(resident, scratch_ptr, middle, best, coldness, SIZE, BLOCK)
        over = mass > budget
        low, kept, total = tl.where(over, middle, low), tl.where(over, count, kept), tl.where(over, mass, total)
        high, sure = tl.where(over, high, middle), tl.where(over, sure, count)
        sure_mass = tl.where(over, sure_mass, mass)
        middle = 0.5 * low + 0.5 * high

    # If several scores are left between the two, they are equal, and the lowest ids take the remaining budget.
    last_tie = tl.full((), SIZE, tl.int32)
    if (top_p < 1) & (kept - sure > 1):
        each = (total - sure_mass) / (kept - sure)
        room = tl.minimum(tl.floor((budget - sure_mass) / each) + 1, (kept - sure).to(tl.float32))
        total = sure_mass + room * each
        ties = tl.full((), 0, tl.int32)
        for start in range(0, SIZE, BLOCK):
            scores = _tile(resident, scratch_ptr, start, SIZE, BLOCK)
            tied = ((scores > low) & (scores <= high)).to(tl.int32)
            filled = ties + tl.cumsum(tied) >= room
            last_tie = tl.minimum(last_tie, tl.min(tl.where(filled, start + tl.arange(0, BLOCK), SIZE)))
            ties += tl.sum(tied)

    drawn, passed = tl.full((), SIZE, tl.int32), tl.full((), 0.0, tl.float32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = _tile(resident, scratch_ptr, start, SIZE, BLOCK)
        stays = (scores > low) & ((scores > high) | (ids <= last_tie))
        weights = tl.where(stays, tl.exp((scores - best) * coldness), 0.0)
        beyond = (weights > 0) & (passed + tl.cumsum(weights) > draw * total)
        drawn = tl.minimum(drawn, tl.min(tl.where(beyond, ids, SIZE)))
        passed += tl.sum(weights)
    return drawn


@triton.jit
def _look_up(
    table_ptr: tl.tensor, code: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, BLOCK)
    return tl.load(table_ptr + tl.minimum(tl.maximum(code, 0), ROWS - 1) * WIDTH + dims, mask=dims < WIDTH)


@triton.jit
def _store_row(out_ptr: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    dims = tl.arange(0, values.shape[0])
    tl.store(out_ptr + tl.program_id(0) * WIDTH + dims, values.to(tl.float32), mask=dims < WIDTH)


@triton.jit
def _sample_kernel(
    logits_ptr: tl.tensor,
    controls_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    first_table_ptr: tl.tensor,
    second_table_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    code_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    TEMPERATURE: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_P: tl.constexpr,
    REPETITION: tl.constexpr,
    PRESENCE: tl.constexpr,
    SIZE: tl.constexpr,
    SEEN_WIDTH: tl.constexpr,
    TABLES: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr,
    FIRST_BLOCK: tl.constexpr,
    SECOND_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    controls_ptr += row * _COLUMNS
    seen_ptr += tl.load(slots_ptr + row, cache_modifier=".cg") * SEEN_WIDTH
    scratch_ptr += row * ((SIZE + BLOCK - 1) // BLOCK * BLOCK)
    temperature = _setting(controls_ptr, TEMPERATURE)
    top_k, top_p = _setting(controls_ptr + 1, TOP_K), _setting(controls_ptr + 2, TOP_P)
    repetition, presence = _setting(controls_ptr + 3, REPETITION), _setting(controls_ptr + 4, PRESENCE)
    limit = tl.minimum(_setting(controls_ptr + _LIMIT, _DYNAMIC).to(tl.int32), SIZE)
    draw, guidance = _setting(controls_ptr + _DRAW, _DYNAMIC), _setting(controls_ptr + _GUIDANCE, _DYNAMIC)
    conditional_ptr = logits_ptr + tl.load(pairs_ptr + 2 * row, cache_modifier=".cg") * SIZE
    neutral_ptr = logits_ptr + tl.load(pairs_ptr + 2 * row + 1, cache_modifier=".cg") * SIZE
    wait_for_previous(OVERLAP)  # it made the logits

    scores = tl.zeros((BLOCK,), tl.float32)
    highest = tl.full((BLOCK,), -float("inf"), tl.float32)
    highest_ids = tl.zeros((BLOCK,), tl.int32)
    lowest = tl.full((BLOCK,), float("inf"), tl.float32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = tl.load(conditional_ptr + ids, mask=ids < SIZE, other=0.0)
        neutral = tl.load(neutral_ptr + ids, mask=ids < SIZE, other=0.0)
        logits = tl.where(guidance == 1, logits, neutral + guidance * (logits - neutral))
        seen = tl.load(seen_ptr + ids, mask=ids < SIZE, other=0)
        scores = tl.where(seen > 0, tl.where(logits < 0, logits * repetition, logits / repetition), logits)
        scores = tl.where(seen == _GENERATED, scores - presence, scores)
        # A logit that is not finite shows as a lowest score of -inf.
        scores = tl.where(tl.abs(logits) < float("inf"), scores, -float("inf"))
        lowest = tl.minimum(lowest, tl.where(ids < limit, scores, float("inf")))
        scores = tl.where(ids < limit, scores, -float("inf"))
        highest_ids = tl.where(scores > highest, ids, highest_ids)
        highest = tl.maximum(highest, scores)
        if SIZE > BLOCK:
            tl.store(scratch_ptr + ids, scores)
    if SIZE > BLOCK:
        tl.debug_barrier()
    best, worst = tl.max(highest), tl.min(lowest)

    code = tl.full((), SIZE, tl.int32)
    if TEMPERATURE != 0:  # noqa: SIM102
        if (temperature > 0) & (draw >= 0):
            coldness = 1.0 / tl.maximum(temperature, _MIN_TEMPERATURE)
            below_all = worst - 1.0 - 1e-3 * tl.abs(worst)
            code = _draw(scores, scratch_ptr, best, below_all, limit, coldness, top_k, top_p, draw, SIZE, BLOCK)
    if code == SIZE:
        code = tl.min(tl.where(highest == best, highest_ids, SIZE))
    code = tl.where(draw < 0, (-1.0 - draw).to(tl.int32), code)
    code = tl.where(worst == -float("inf"), _NOT_FINITE, code)
    tl.store(code_ptr + row, code.to(tl.int64))
    if TABLES > 1:
        second = _look_up(second_table_ptr, code, TABLE_ROWS, SECOND_WIDTH, SECOND_BLOCK)
    if TABLES > 0:
        _store_row(first_ptr, _look_up(first_table_ptr, code, TABLE_ROWS, FIRST_WIDTH, FIRST_BLOCK), FIRST_WIDTH)
    if TABLES > 1:
        _store_row(second_ptr, second, SECOND_WIDTH)


def tiling(size: int) -> tuple[int, int]:
    """Ids in a tile, and warps."""
    block = min(max(triton.next_power_of_2(size), 32), 4096)
    return block, 1 if block <= 512 else 4 if block <= 2048 else 16


@triton_op("framekiln::sample", mutates_args=())
def _sample(
    logits: Tensor,
    controls: Tensor,
    seen: Tensor,
    slots: Tensor,
    pairs: Tensor,
    tables: list[Tensor],
    pinned: list[float],
) -> tuple[Tensor, Tensor, Tensor]:
    batch, size = logits.shape
    block, warps = tiling(size)
    first_table, second_table, *_ = *tables, controls, controls  # an absent table's stand-in is never read
    scratch = logits.new_empty((batch, triton.cdiv(size, block) * block))
    code = torch.empty(batch, dtype=torch.int64, device=logits.device)
    first, second = (logits.new_empty((batch, table.shape[1])) for table in (first_table, second_table))
    wrap_triton(_sample_kernel)[(batch,)](
        logits,
        controls,
        seen,
        slots,
        pairs,
        first_table,
        second_table,
        scratch,
        code,
        first,
        second,
        *pinned,
        SIZE=size,
        SEEN_WIDTH=seen.shape[1],
        TABLES=len(tables),
        TABLE_ROWS=first_table.shape[0],
        FIRST_WIDTH=first.shape[1],
        SECOND_WIDTH=second.shape[1],
        OVERLAP=overlaps(logits),
        BLOCK=block,
        FIRST_BLOCK=triton.next_power_of_2(first.shape[1]),
        SECOND_BLOCK=triton.next_power_of_2(second.shape[1]),
        num_warps=warps,
    )
    return code, first, second


def sample(
    logits: Tensor,
    controls: Tensor,
    seen: Tensor,
    slots: Tensor,
    pairs: Tensor,
    tables: Sequence[Tensor] = (),
    pinned: Mapping[str, float] | None = None,
) -> tuple[Tensor, ...]:
    constants = [float((pinned or {}).get(name, _DYNAMIC.value)) for name in layout.SETTINGS]
    return tuple(_sample(logits, controls, seen, slots, pairs, list(tables), constants)[: 1 + len(tables)])

"""Top-k, top-p and the draw within one Triton program, with nothing sorted.

Top-k and top-p each keep the scores above some threshold, and bisection finds it: a round is one count, or one count
and one sum, and about ten rounds isolate the last score to keep. Scores that fit one tile are `resident` in registers.
More are read from a scratch row in every round. `beta` is the inverse temperature.
"""

import triton
import triton.language as tl

_JUST_UNDER_ONE = tl.constexpr(1 - 2**-22)  # turns "at most" into "less than", with room for rounding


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
    beta: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The number and the mass of the scores above a threshold. The compiler drops whichever goes unused."""
    count = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        scores = _tile(resident, scratch_ptr, start, SIZE, BLOCK)
        count += (scores > threshold).to(tl.int32)
        mass += tl.where(scores > threshold, tl.exp((scores - best) * beta), 0.0)
    return tl.sum(count), tl.sum(mass)


@triton.jit
def cut_top_k(
    resident: tl.tensor,
    scratch_ptr: tl.tensor,
    best: tl.tensor,
    low: tl.tensor,
    kept: tl.tensor,
    top_k: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Raise `low`, above which `kept` scores are, as far as leaves k. If more are left, those up to `high` tie."""
    high = best
    middle = 0.5 * low + 0.5 * high
    while (top_k >= 1) & (kept > top_k) & (low < middle) & (middle < high):
        count, _ = _above(resident, scratch_ptr, middle, best, 0.0, SIZE, BLOCK)
        enough = count >= top_k
        low = tl.where(enough, middle, low)
        kept = tl.where(enough, count, kept)
        high = tl.where(enough, high, middle)
        middle = 0.5 * low + 0.5 * high
    return low, kept, high


@triton.jit
def _within(
    resident: tl.tensor,
    scratch_ptr: tl.tensor,
    best: tl.tensor,
    low: tl.tensor,
    kept: tl.tensor,
    mass_kept: tl.tensor,
    beta: tl.tensor,
    budget: tl.tensor,
    LOCATE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Keep the best scores, each if the mass before it is within the budget. Those above `low` exceed it.

    Returns `low`, `high`, `last` and their mass: those above `high` stay, and those between them up to id `last`.
    Unless told to LOCATE it, that is SIZE where only one lies between.
    """
    # `sure` scores are above `high`, and their mass is within the budget.
    high = best
    sure = tl.full((), 0, tl.int32)
    sure_mass = tl.full((), 0.0, tl.float32)
    middle = 0.5 * low + 0.5 * high
    while (kept - sure > 1) & (low < middle) & (middle < high):
        count, mass = _above(resident, scratch_ptr, middle, best, beta, SIZE, BLOCK)
        over = mass > budget
        low = tl.where(over, middle, low)
        kept = tl.where(over, count, kept)
        high = tl.where(over, high, middle)
        sure = tl.where(over, sure, count)
        mass_kept = tl.where(over, mass, mass_kept)
        sure_mass = tl.where(over, sure_mass, mass)
        middle = 0.5 * low + 0.5 * high

    # If several scores are left between the two, they are equal, and the lowest ids take the remaining budget.
    last = tl.full((), SIZE, tl.int32)
    if (kept - sure > 1) | LOCATE:
        each = (mass_kept - sure_mass) / (kept - sure)
        room = tl.minimum(tl.floor((budget - sure_mass) / each) + 1, (kept - sure).to(tl.float32))
        mass_kept = sure_mass + room * each
        ties = tl.full((), 0, tl.int32)
        for start in range(0, SIZE, BLOCK):
            scores = _tile(resident, scratch_ptr, start, SIZE, BLOCK)
            tied = ((scores > low) & (scores <= high)).to(tl.int32)
            filled = ties + tl.cumsum(tied) >= room
            last = tl.minimum(last, tl.min(tl.where(filled, start + tl.arange(0, BLOCK), SIZE)))
            ties += tl.sum(tied)
    return low, high, last, mass_kept


@triton.jit
def draw_id(
    resident: tl.tensor,
    scratch_ptr: tl.tensor,
    best: tl.tensor,
    low: tl.tensor,
    kept: tl.tensor,
    beta: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    draw: tl.tensor,
    ranked: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The drawn id, or SIZE if rounding leaves none. `kept` scores are above `low`."""
    floor, kept, tie = cut_top_k(resident, scratch_ptr, best, low, kept, top_k, SIZE, BLOCK)
    kept, mass = _above(resident, scratch_ptr, floor, best, beta, SIZE, BLOCK)
    low = floor
    high = best
    last = tl.full((), SIZE, tl.int32)
    total = mass
    share = top_p
    if ranked:
        share *= _JUST_UNDER_ONE
        if (top_k >= 1) & (kept > top_k):
            total -= (kept - top_k) * tl.exp((tie - best) * beta)
    if top_p < 1:
        low, high, last, total = _within(
            resident, scratch_ptr, best, floor, kept, mass, beta, share * total, False, SIZE, BLOCK
        )

    drawn = tl.full((), SIZE, tl.int32)
    passed = tl.full((), 0.0, tl.float32)
    if ranked:  # in order of score, the drawn id is the last whose mass before it is within the draw
        budget = tl.minimum(draw, _JUST_UNDER_ONE) * total
        drawn = _within(resident, scratch_ptr, best, floor, kept, mass, beta, budget, True, SIZE, BLOCK)[2]
    else:
        for start in range(0, SIZE, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            scores = _tile(resident, scratch_ptr, start, SIZE, BLOCK)
            stays = (scores > low) & ((scores > high) | (ids <= last))
            weights = tl.where(stays, tl.exp((scores - best) * beta), 0.0)
            beyond = (weights > 0) & (passed + tl.cumsum(weights) > draw * total)
            drawn = tl.minimum(drawn, tl.min(tl.where(beyond, ids, SIZE)))
            passed += tl.sum(weights)
    return drawn

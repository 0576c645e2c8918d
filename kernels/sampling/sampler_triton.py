"""`sampling.sample` in Triton, with one program a row for the draw.

A vocabulary of one tile is scored by that program, and stays in its registers. A larger one is first scored into a
scratch row by many programs, which note the peak of each short run of ids. A small top-k then needs only a few runs.
"""

from collections.abc import Mapping, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ...artifacts import controls as layout
from ..overlap_triton import overlapping, overlaps, wait_for_previous
from .bisection_triton import cut_top_k, draw_id
from .sampler import MIN_TEMPERATURE

_RANKED = tl.constexpr(layout.RANKED)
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
def _limit(controls_ptr: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.minimum(_setting(controls_ptr + _LIMIT, _DYNAMIC).to(tl.int32), SIZE)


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
def _scores(
    logits_ptr: tl.tensor,
    controls_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    ids: tl.tensor,
    REPETITION: tl.constexpr,
    PRESENCE: tl.constexpr,
    SIZE: tl.constexpr,
    SEEN_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Some ids' scores, with masked ones at -inf, and the lowest of the rest: -inf if a logit is not finite."""
    row = tl.program_id(0)
    seen_ptr += tl.load(slots_ptr + row, cache_modifier=".cg") * SEEN_WIDTH
    repetition = _setting(controls_ptr + 3, REPETITION)
    presence = _setting(controls_ptr + 4, PRESENCE)
    limit = _limit(controls_ptr, SIZE)
    guidance = _setting(controls_ptr + _GUIDANCE, _DYNAMIC)
    conditional_ptr = logits_ptr + tl.load(pairs_ptr + 2 * row, cache_modifier=".cg") * SIZE
    neutral_ptr = logits_ptr + tl.load(pairs_ptr + 2 * row + 1, cache_modifier=".cg") * SIZE
    wait_for_previous(OVERLAP)  # it made the logits

    logits = tl.load(conditional_ptr + ids, mask=ids < SIZE, other=0.0)
    neutral = tl.load(neutral_ptr + ids, mask=ids < SIZE, other=0.0)
    logits = tl.where(guidance == 1, logits, neutral + guidance * (logits - neutral))
    seen = tl.load(seen_ptr + ids, mask=ids < SIZE, other=0)
    scores = tl.where(seen > 0, tl.where(logits < 0, logits * repetition, logits / repetition), logits)
    scores = tl.where(seen == _GENERATED, scores - presence, scores)
    scores = tl.where(tl.abs(logits) < float("inf"), scores, -float("inf"))
    return tl.where(ids < limit, scores, -float("inf")), tl.min(tl.where(ids < limit, scores, float("inf")))


@overlapping
@triton.jit
def _score_kernel(
    logits_ptr: tl.tensor,
    controls_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    REPETITION: tl.constexpr,
    PRESENCE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    SEEN_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One tile of a scratch row, which holds the scores, then each run's highest, then each tile's lowest."""
    TILES: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    tile = tl.program_id(1)
    controls_ptr = controls_ptr + tl.program_id(0) * COLUMNS
    scratch_ptr += tl.program_id(0) * ((TILES + 2) * BLOCK)
    ids = tile * BLOCK + tl.arange(0, BLOCK)
    scores, worst = _scores(
        logits_ptr, controls_ptr, seen_ptr, slots_ptr, pairs_ptr, ids, REPETITION, PRESENCE, SIZE, SEEN_WIDTH, OVERLAP
    )
    tl.store(scratch_ptr + ids, scores)
    runs = tile * (BLOCK // RUN) + tl.arange(0, BLOCK // RUN)
    tl.store(scratch_ptr + TILES * BLOCK + runs, tl.max(tl.reshape(scores, (BLOCK // RUN, RUN)), axis=1))
    tl.store(scratch_ptr + (TILES + 1) * BLOCK + tile, worst)


@triton.jit
def _draw_from_runs(
    peaks: tl.tensor,
    scratch_ptr: tl.tensor,
    best: tl.tensor,
    low: tl.tensor,
    limit: tl.tensor,
    beta: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    draw: tl.tensor,
    ranked: tl.tensor,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The k best scores lie in the k runs with the highest `peaks`. If those fit one tile, no other is read."""
    ROOM: tl.constexpr = BLOCK // RUN
    floor = cut_top_k(peaks, scratch_ptr, best, low, (limit + RUN - 1) // RUN, top_k, BLOCK, BLOCK)[0]
    chosen = peaks > floor
    places = tl.arange(0, BLOCK)
    count = tl.sum(chosen.to(tl.int32))
    if count <= ROOM:
        list_ptr = scratch_ptr + ((SIZE + BLOCK - 1) // BLOCK + 2) * BLOCK - ROOM  # the scratch row's end is free
        tl.store(list_ptr + tl.cumsum(chosen.to(tl.int32)) - 1, places.to(tl.float32), mask=chosen)
        tl.debug_barrier()
        listed = places // RUN < count
        ids = tl.load(list_ptr + places // RUN, mask=listed, other=0.0).to(tl.int32) * RUN + places % RUN
        scores = tl.load(scratch_ptr + ids, mask=listed, other=-float("inf"))
        kept = tl.sum((scores > floor).to(tl.int32))
        place = draw_id(scores, scratch_ptr, best, floor, kept, beta, top_k, top_p, draw, ranked, BLOCK, BLOCK)
        code = tl.min(tl.where(places == place, ids, SIZE))
    else:
        code = draw_id(peaks, scratch_ptr, best, low, limit, beta, top_k, top_p, draw, ranked, SIZE, BLOCK)
    return code


@overlapping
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
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    SEEN_WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    TABLES: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    FIRST_WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    FIRST_BLOCK: tl.constexpr,
    SECOND_BLOCK: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row = tl.program_id(0)
    ids = tl.arange(0, BLOCK)
    controls_ptr += row * COLUMNS
    temperature = _setting(controls_ptr, TEMPERATURE)
    top_k = _setting(controls_ptr + 1, TOP_K)
    top_p = _setting(controls_ptr + 2, TOP_P)
    limit = _limit(controls_ptr, SIZE)
    draw = _setting(controls_ptr + _DRAW, _DYNAMIC)
    ranked = tl.full((), 0, tl.int1)
    if COLUMNS > _RANKED:
        ranked = (_setting(controls_ptr + _RANKED, _DYNAMIC) > 0) & ((top_k >= 1) | (top_p < 1))
    if TILES == 1:
        peaks, worst = _scores(
            logits_ptr,
            controls_ptr,
            seen_ptr,
            slots_ptr,
            pairs_ptr,
            ids,
            REPETITION,
            PRESENCE,
            SIZE,
            SEEN_WIDTH,
            OVERLAP,
        )
    else:
        wait_for_previous(OVERLAP)  # it made the scratch row
        scratch_ptr += row * ((TILES + 2) * BLOCK)
        peaks = tl.load(scratch_ptr + TILES * BLOCK + ids, mask=ids < TILES * BLOCK // RUN, other=-float("inf"))
        worst = tl.min(tl.load(scratch_ptr + (TILES + 1) * BLOCK + ids, mask=ids < TILES, other=float("inf")))
    best = tl.max(peaks)

    code = tl.full((), SIZE, tl.int32)
    if TEMPERATURE != 0:  # noqa: SIM102
        if (temperature > 0) & (draw >= 0):
            beta = 1.0 / tl.maximum(temperature, _MIN_TEMPERATURE)  # the inverse temperature
            low = worst - 1.0 - 1e-3 * tl.abs(worst)
            if TILES == 1:
                code = draw_id(peaks, scratch_ptr, best, low, limit, beta, top_k, top_p, draw, ranked, SIZE, BLOCK)
            else:
                code = _draw_from_runs(
                    peaks, scratch_ptr, best, low, limit, beta, top_k, top_p, draw, ranked, SIZE, RUN, BLOCK
                )
    if code == SIZE:
        code = tl.min(tl.where(peaks == best, ids, SIZE))
        if TILES > 1:
            run = code * RUN + tl.arange(0, RUN)
            code = tl.min(tl.where(tl.load(scratch_ptr + run) == best, run, SIZE))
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
    tiles = triton.cdiv(size, block)
    scratch = logits.new_empty((batch, (tiles + 2) * block))
    shared = {
        "COLUMNS": controls.shape[1],
        "SIZE": size,
        "SEEN_WIDTH": seen.shape[1],
        "OVERLAP": overlaps(logits),
        "RUN": triton.next_power_of_2(tiles),  # so that a row's peaks fill at most one tile
        "BLOCK": block,
    }
    if tiles > 1:
        penalties = pinned[layout.REPETITION_PENALTY :]
        wrap_triton(_score_kernel)[(batch, tiles)](
            logits, controls, seen, slots, pairs, scratch, *penalties, **shared, num_warps=8
        )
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
        **shared,
        TABLES=len(tables),
        TABLE_ROWS=first_table.shape[0],
        FIRST_WIDTH=first.shape[1],
        SECOND_WIDTH=second.shape[1],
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

"""Rings that are only as long as a stream has filled them, for a CPU, whose attention reads a whole ring.

Until a ring wraps, its entries lie in order from the start, whatever its length. So the start of a slot's memory
serves as a shorter ring, and is laid out again each time that the stream outgrows it.
"""

from torch import Tensor

from ...artifacts.manifest import Plan
from ..execution.state import State

_FIRST = 8  # frames
_STEP = 24


def short_rings(plan: Plan, state: State, slot: int, position: int, frames: int) -> State:
    """A slot's state, as the slot 0 of another, with room to take `frames` frames from `position` on."""
    rings = {}
    for name, spec in plan.state_of("codec.decode").items():
        memory = state[name][slot : slot + 1]
        rings[name] = memory
        if not spec.per_frame:
            continue
        before = _ring(memory, _room(position) * spec.per_frame)
        after = _ring(memory, _room(position + frames) * spec.per_frame)
        if position and before.shape != after.shape:
            filled = position * spec.per_frame
            after[:, :, :filled] = before[:, :, :filled].clone()
        rings[name] = after
    return State.of(plan, rings)


def _room(frames: int) -> int:
    return frames + (_FIRST - frames) % _STEP


def _ring(memory: Tensor, entries: int) -> Tensor:
    """[1, heads, capacity, size] as a ring of at most so many entries."""
    _, heads, capacity, size = memory.shape
    return memory.view(-1)[: heads * min(entries, capacity) * size].view(1, heads, -1, size)

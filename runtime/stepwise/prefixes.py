"""The KV cache of the voices that were used last. A voice comes before the text in a prompt, so requests share it."""

import numpy as np
from torch import Tensor

from ...artifacts.manifest import Decoder
from ..execution.state import State
from .prefill import TILE, Prefill
from .rule import StepRule

_MOST_ROWS = 256  # of a prefix: about 18 s of voice. The rest of a longer one is prefilled each time.
_FEWEST_VOICES = 4
_MOST_VOICES = 16


class VoicePrefixes:
    """A fixed pool, which gives up the least recently used. Models with no voices or no KV cache have an empty one."""

    def __init__(self, decoder: Decoder, rule: StepRule, state: State, prefill: Prefill) -> None:
        self._rule = rule
        self._most_rows = min(_MOST_ROWS, decoder.context) if decoder.frames and not decoder.recurrent else 0
        self._size = min(max(state.slots, _FEWEST_VOICES), _MOST_VOICES)
        self._places: dict[bytes, int] = {}  # in the pool, by the prefix's key
        self._pools: list[tuple[Tensor, Tensor]] = []  # each with its stack of the slots' state
        for index, stack in enumerate(prefill.stacks.values() if self._most_rows else ()):
            layers, _, heads, _, size = stack.shape
            pool = state.allocate((layers, self._size, heads, self._most_rows, size), stack.dtype)
            state.tensors[f"voice prefixes {index}"] = pool
            self._pools.append((pool, stack))

    def length(self, rows: Tensor) -> int:
        """The rows of a prompt's prefix: whole tiles, up to the end of the last voice that text follows."""
        if not self._most_rows:
            return 0
        audio = self._rule.has_codes(rows)
        ends = np.flatnonzero(audio[:-1] & ~audio[1:]) + 1
        return min(int(ends[-1]), self._most_rows) // TILE * TILE if len(ends) else 0

    def restore(self, key: bytes, rows: int, slot: int) -> bool:
        """Give a slot the state of a prefix of so many rows, if it is here."""
        if key not in self._places:
            return False
        place = self._places.pop(key)
        self._places[key] = place
        for pool, stack in self._pools:
            stack[:, slot, :, :rows].copy_(pool[:, place, :, :rows])
        return True

    def keep(self, key: bytes, rows: int, slot: int) -> None:
        """Take the state of a prefix from a slot. An interrupt may lose an entry, and cannot leave a wrong one."""
        if key in self._places:
            return
        if len(self._places) == self._size:
            del self._places[next(iter(self._places))]
        place = min(set(range(self._size)) - set(self._places.values()))
        for pool, stack in self._pools:
            pool[:, place, :, :rows].copy_(stack[:, slot, :, :rows])
        self._places[key] = place

"""A causal codec's state after the clips that speech continued last, so that each of them is decoded only once."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_CLIPS = 16
_MOST_BYTES = 2**28


class PrimedStates:
    """Gives up the least recently used. Each is copied whole, in one call however many rings there are."""

    def __init__(self, rings: Sequence[Tensor]) -> None:
        """Each ring is [slots, ...]."""
        self._rings = [ring.flatten(1).view(torch.uint8) for ring in rings]
        self._sizes = [ring.shape[1] for ring in self._rings]
        self._room = min(_MOST_CLIPS, _MOST_BYTES // sum(self._sizes)) if rings else 0
        self._kept: dict[tuple[torch.Size, bytes], Tensor] = {}
        self._views: dict[int, list[Tensor]] = {}

    def restore(self, codes: Tensor, slot: int) -> bool:
        """Give a slot the state that follows `codes` [frames, n], if it is here."""
        key = _key(codes)
        if key not in self._kept:
            return False
        self._kept[key] = self._kept.pop(key)
        torch.split_with_sizes_copy(self._kept[key], self._sizes, out=self._of(slot))
        return True

    def keep(self, codes: Tensor, slot: int) -> None:
        """Take the state of a slot that has just decoded `codes`, from its start."""
        if not self._room:
            return
        if len(self._kept) == self._room:
            del self._kept[next(iter(self._kept))]
        self._kept[_key(codes)] = torch.cat(self._of(slot))

    def _of(self, slot: int) -> list[Tensor]:
        if slot not in self._views:
            self._views[slot] = [ring[slot] for ring in self._rings]
        return self._views[slot]


def _key(codes: Tensor) -> tuple[torch.Size, bytes]:
    return codes.shape, codes.numpy(force=True).tobytes()

"""What slots keep between calls: a plan's state tensors on a device."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Plan

_CURE = "Load with fewer slots, or build with a smaller --context."
_ALIGNMENT = 16  # elements


def too_many_slots(slots: int) -> Error:
    return Error(f"There is not enough memory for {slots} slots. {_CURE}")


class State:
    """The caches of `slots` sequences. They start uninitialised: attention ignores what it has not written.

    A codec's rings have room for a call of `more_frames` beyond its `max_chunk`.
    """

    def __init__(self, plan: Plan, slots: int, device: torch.device, more_frames: int = 0) -> None:
        self._plan = plan
        self.slots = slots
        self._device = device
        self._more_frames = more_frames
        self.tensors: dict[str, Tensor] = {}

    @classmethod
    def of(cls, plan: Plan, tensors: Mapping[str, Tensor]) -> "State":
        """A state made of tensors that exist."""
        first = next(iter(tensors.values()))
        state = cls(plan, len(first), first.device)
        state.tensors.update(tensors)
        return state

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            self.stack([name])
        return self.tensors[name]

    def stack(self, names: Iterable[str]) -> Tensor:
        """Allocate states of one shape side by side, as [names, slots, ...], so that one copy can serve them all."""
        names = list(names)
        spec = self._plan.state[names[0]]
        sizes = [self.slots, *map(int, spec.shape[1:])]
        if spec.per_frame:
            sizes[2] += self._more_frames * spec.per_frame
        count = torch.Size(sizes).numel()
        if count >= 2**31:
            raise Error(f"{self.slots} slots make the cache {names[0]} too large for 32-bit indices. {_CURE}")
        padded = self.allocate((len(names), count + -count % _ALIGNMENT), getattr(torch, spec.dtype))
        stacked = padded[:, :count].view(len(names), *sizes)
        self.tensors.update(zip(names, stacked, strict=True))
        return stacked

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self._device)
        except RuntimeError as error:
            raise too_many_slots(self.slots) from error

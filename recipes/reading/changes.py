"""What an adapter does to one tensor. The arithmetic is float32, and is that of PEFT's `merge_and_unload`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .tensors import Stored


@dataclass(frozen=True, eq=False)
class Saved:
    """A whole tensor, in place of the checkpoint's."""

    target: str
    tensor: Stored
    own: bool  # whether it was trained as a copy, and so is tied to nothing

    def applied(self, value: Tensor, origin: Tensor, weight: float) -> Tensor:
        saved = self.tensor.read().float()
        return saved if weight == 1 and value is origin else value + weight * (saved - origin)


@dataclass(frozen=True, eq=False)
class Shift:
    """`scale` times a tensor, added to a bias."""

    target: str
    tensor: Stored
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def applied(self, value: Tensor, origin: Tensor, weight: float) -> Tensor:
        return value + self.tensor.read().float() * (self.scale * weight)


@dataclass(frozen=True, eq=False)
class LowRank:
    """`scale` times `up` [out, rank] @ `tensor` [rank, in]. DoRA then gives each output its `magnitude` [out]."""

    target: str
    tensor: Stored
    up: Stored
    scale: float
    magnitude: Stored | None = None
    transposed: bool = False  # whether the target is [in, out], as an embedding and a Conv1D are

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (self.up.shape[0], self.tensor.shape[1])
        return shape[::-1] if self.transposed else shape

    def applied(self, value: Tensor, origin: Tensor, weight: float) -> Tensor:
        """`origin` is the tensor that the adapter was trained on, and `value` is that after earlier adapters."""
        product = self.up.read().float() @ self.tensor.read().float()
        delta = product.T if self.transposed else product
        if self.magnitude is None:
            return value + delta * (self.scale * weight)
        delta = delta * self.scale
        norms = torch.linalg.vector_norm(origin + delta, dim=0 if self.transposed else 1, keepdim=True)
        factors = self.magnitude.read().float().view(norms.shape) / norms
        return torch.lerp(value, factors * (value + delta), weight)


Change = Saved | Shift | LowRank

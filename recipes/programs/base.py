"""What every program is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ...kernels.ops import Ops

Tensors = Mapping[str, Tensor]


def apply(op: Callable[..., Tensor], t: Tensors, matrix: str, x: Tensor, norm: str = "", **rest: object) -> Tensor:
    """`op` with the matrix and the norm of these names, and whichever biases and int8 scales they have."""
    parts = (t.get(f"{matrix}_bias"), t.get(norm), t.get(f"{norm}_bias"))
    return op(x, t[matrix], *parts, scale=t.get(f"{matrix}_scale"), **rest)


@dataclass(frozen=True)
class Definition:
    """A subclass's fields are its constants, and are recorded in the manifest and in the artifact's key."""

    writes: ClassVar[tuple[str, ...]] = ()
    tuned: ClassVar[bool] = True  # whether trying several forms of each generated kernel is worth the build's time

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("x",)

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        raise NotImplementedError

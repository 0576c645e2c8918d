"""What every program is made of."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ...artifacts.manifest import StateKind
from ...kernels.linear.operands import Operands, Weight
from ...kernels.ops import Matmul, Ops

Tensors = Mapping[str, Tensor]


def apply(
    op: Matmul,
    t: Tensors,
    matrix: str,
    x: Tensor,
    norm: str = "",
    *,
    residual: Tensor | None = None,
    eps: float = 0.0,
    activation: str = "none",
    resident: int | None = None,
) -> Tensor:
    """Multiply `x` by the matrix of this name, after the norm of that name, with whichever biases they have."""
    norm_terms = (t.get(norm), t.get(f"{norm}_bias"))
    bias = t.get(f"{matrix}_bias")
    return op(Operands(x, Weight.named(t, matrix), bias, *norm_terms, residual, eps, activation, resident))


@dataclass(frozen=True)
class Definition:
    """A pure function of named tensors, to be compiled. A subclass's fields are its constants, kept in the manifest."""

    writes: ClassVar[tuple[str, ...]] = ()  # the inputs that it changes in place
    tuned: ClassVar[bool] = True  # whether trying several forms of each generated kernel is worth the build's time

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("x",)

    def state_kind(self, name: str, inputs: Collection[str]) -> StateKind | None:
        """How it fills the state `name` of its `writes`. None leaves that to the recipe."""
        return None

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        raise NotImplementedError

"""A product's Triton launcher as a torch custom op."""

from collections.abc import Callable
from typing import Literal, cast

from torch import Tensor
from torch.library import triton_op

from .operands import Operands, Weight


def product_op(name: str, launch: Callable[[Operands], Tensor]) -> Callable[[Operands], Tensor]:
    """Register `launch` under `name`. An op's schema cannot hold a record, so the operands cross it one by one."""

    def flat(
        x: Tensor,
        values: Tensor,
        format: str,
        scale: Tensor | None,
        bias: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        residual: Tensor | None,
        eps: float,
        activation: str,
        resident: int | None,
    ) -> Tensor:
        weight = Weight(values, cast(Literal["float", "int8"], format), scale)
        return launch(Operands(x, weight, bias, norm_weight, norm_bias, residual, eps, activation, resident))

    op = triton_op(name, flat, mutates_args=())

    def call(operands: Operands) -> Tensor:
        x, weight, *fused = operands
        return op(x, *weight, *fused)

    return call

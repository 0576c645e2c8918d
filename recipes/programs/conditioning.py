"""The programs that bring a request's conditioning into the backbone's rows."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...kernels.ops import Ops
from .base import Definition, Tensors


@dataclass(frozen=True)
class Condition(Definition):
    """Embedded rows `x`, of which each sequence has an equal share, with what their slots were conditioned with.

    From the position `prefix_start` [slots] on, the rows of `prefix` [slots, rows, width] take their place. Then
    `added` [slots, width] is added to all. A plan may have either or both.
    """

    tuned: ClassVar[bool] = False

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        x = t["x"]
        share = x.shape[0] // t["slots"].shape[0]
        rows = torch.arange(x.shape[0], device=x.device)
        sequences = rows // share
        slots = t["slots"][sequences]
        if "prefix" in t:
            length = t["prefix"].shape[1]
            within = t["positions"][sequences] + rows - sequences * share - t["prefix_start"][slots]
            replaced = (within >= 0) & (within < length)
            x = torch.where(replaced[:, None], t["prefix"][slots, within.clamp(0, length - 1)], x)
        return (x + t["added"][slots] if "added" in t else x,)


@dataclass(frozen=True)
class VectorRow(Definition):
    """A request's vector as one row of its prompt, with a constant `row` added."""

    tuned: ClassVar[bool] = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("prefix",)

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        return (t["conditioning"] + t["row"],)

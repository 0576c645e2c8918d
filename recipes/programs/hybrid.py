"""The blocks of models that mix recurrence and attention."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from ...artifacts.manifest import StateKind
from ...kernels.attention.gated import attend_gated
from ...kernels.attention.memory import recall
from ...kernels.ops import Matmul, Ops
from .base import Tensors, apply
from .transformer import Block


@dataclass(frozen=True)
class HybridBlock(Block):
    """A block of a model that mixes recurrence and attention. A `step` takes one new row of each sequence."""

    step: bool
    tuned: ClassVar[bool] = False  # a step is all our own kernels, and prefill has dozens of small ones

    def product(self, ops: Ops) -> Matmul:
        return ops.matvec if self.step else ops.matmul


@dataclass(frozen=True)
class DeltaBlock(HybridBlock):
    """The gated delta rule in attention's place."""

    writes: ClassVar[tuple[str, ...]] = ("recent", "state")

    def state_kind(self, name: str, inputs: Collection[str]) -> StateKind | None:
        return "ring" if name == "recent" else "recurrent"

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        names = ("recent", "state", "slots", "positions", "taps", "rate", "rate_bias", "out_norm")
        return (ops.delta_one if self.step else ops.delta_rows)(qkv, *(t[name] for name in names), self.eps)


@dataclass(frozen=True)
class GatedBlock(HybridBlock):
    """Attention with an output gate. With no `span`, its caches are a sliding window."""

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        op = ops.gated_one if self.step else partial(attend_gated, whole=ops.attend)
        return self._attend(op, qkv, t, t["positions"], span=t["span"].shape[0] if "span" in t else None)


@dataclass(frozen=True)
class MemoryBlock(GatedBlock):
    """Beside attention, a read of a bank of `capacity` records."""

    capacity: int
    writes: ClassVar[tuple[str, ...]] = ("keys", "values", "bank_keys", "bank_values", "scores")

    def shortcut(self, ops: Ops, t: Tensors) -> Tensor:
        product = partial(apply, self.product(ops), t)
        x = t["x"]
        projected = product("bank_qkv", x, "bank_norm", eps=self.eps)
        written = product("bank_down", product("bank_up", x, "bank_norm", eps=self.eps, activation="swiglu"))
        state = (t[name] for name in ("bank_keys", "bank_values", "scores", "slots", "positions", "frequencies"))
        weights = (t[name] for name in ("bank_q_norm", "bank_k_norm", "gate", "gate_bias", "gate_scale", "admission"))
        op: Callable[..., Tensor] = ops.recall_one if self.step else recall
        read = op(projected, written, *state, *weights, self.eps, self.capacity)
        return product("bank_out", read, residual=x)

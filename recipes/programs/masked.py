"""The programs of a model that fills in masked frames."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ...kernels.linear.matvec import normalise
from ...kernels.ops import Matmul, Ops
from ...kernels.sampling import unmasking
from .base import Definition, Tensors, apply
from .transformer import Block


@dataclass(frozen=True)
class PackedBlock(Block):
    """The block for whole sequences that lie end to end. It has no cache, and no row is hidden from another."""

    kv_heads: int
    writes: ClassVar[tuple[str, ...]] = ()

    def product(self, ops: Ops) -> Matmul:
        return ops.matmul_packed

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        layout = (t["sequences"], t["starts"])
        norms = (t["q_norm"], t["k_norm"], self.eps)
        return ops.attend_packed(qkv, *layout, t["frequencies"], *norms, self.kv_heads)


@dataclass(frozen=True)
class Noise(Definition):
    @property
    def outputs(self) -> tuple[str, ...]:
        return ("uniform",)

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        return (unmasking.uniforms(t["counters"], t["lanes"]),)


@dataclass(frozen=True)
class Unmask(Definition):
    """Final norm, guidance, heads and selection, on the two rows of `x` that `sources` names for each frame.

    The heads are linear, so guidance comes before them and they run once.
    """

    eps: float

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("logits", "filled")

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        conditional, unconditional = normalise(F.embedding(t["sources"], t["x"]), t["norm"], None, self.eps).unbind(1)
        guided = conditional + unmasking.control(t["controls"], "guidance") * (conditional - unconditional)
        logits = apply(ops.matmul_packed, t, "head", guided).unflatten(1, (t["codes"].shape[1], -1))
        cells = (t[name] for name in ("codes", "owners", "quota", "controls", "uniform"))
        return logits, unmasking.unmask(logits, *cells, stored=ops.stored)


@dataclass(frozen=True)
class Redraw(Definition):
    @property
    def outputs(self) -> tuple[str, ...]:
        return ("filled",)

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        uniform = t["uniform"].view(t["logits"].shape)
        return (unmasking.redraw(t["logits"], t["codes"], t["filled"], t["controls"], uniform),)

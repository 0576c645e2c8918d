"""The programs of a model that fills in masked frames, and of its codec. `programs` has the conventions."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, takewhile
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import unmasking
from ..kernels.matvec import normalise
from ..kernels.ops import Ops
from .programs import Block, Definition, Tensors

DILATIONS = (1, 3, 9)  # of the residual units in each stage of the codec


@dataclass(frozen=True)
class PackedBlock(Block):
    """The block for whole sequences that lie end to end. It has no cache, and no row is hidden from another."""

    kv_heads: int
    writes: ClassVar[tuple[str, ...]] = ()

    def product(self, ops: Ops) -> Callable[..., Tensor]:
        return ops.matmul_packed

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        layout, norms = (t["sequences"], t["starts"]), (t["q_norm"], t["k_norm"], self.eps)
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
        logits = ops.matmul_packed(guided, t["head"]).unflatten(1, (t["codes"].shape[1], -1))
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


@dataclass(frozen=True)
class Synthesise(Definition):
    """A DAC decoder with no final tanh: codes [count, codebooks] to samples.

    Frames from `length` on are zeros to every convolution, so the samples before them are those of a shorter input.
    """

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        def within(x: Tensor) -> Tensor:
            return torch.where(torch.arange(x.shape[2], device=x.device) < length, x, 0.0)

        def snake(x: Tensor, name: str) -> Tensor:
            alpha = t[f"{name}_alpha"]
            return within(x + (alpha * x).sin().square() * (alpha + 1e-9).reciprocal())

        def convolve(x: Tensor, name: str, dilation: int = 1) -> Tensor:
            padding = t[name].shape[2] // 2 * dilation
            return F.conv1d(x, t[name], t[f"{name}_bias"], padding=padding, dilation=dilation)

        length = t["length"]
        x = convolve(within(t["table"][t["rows"] + t["offsets"]].sum(1).T[None]), "first")
        for up in takewhile(t.__contains__, (f"up{stage}" for stage in count())):
            stride = t[up].shape[2] // 2
            x = F.conv_transpose1d(snake(x, up), t[up], t[f"{up}_bias"], stride, (stride + 1) // 2, stride % 2)
            length = length * stride
            for dilation in DILATIONS:
                wide, narrow = f"{up}_wide{dilation}", f"{up}_narrow{dilation}"
                x = x + convolve(snake(convolve(snake(x, wide), wide, dilation), narrow), narrow)
        return (convolve(snake(x, "last"), "last").flatten(),)


KINDS: dict[str, type[Definition]] = {kind.__name__: kind for kind in (PackedBlock, Noise, Unmask, Redraw, Synthesise)}

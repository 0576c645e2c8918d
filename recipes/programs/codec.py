"""The codecs' programs. They are float32, but for the matrices and rings that `codecs.halving` names."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.manifest import StateKind
from ...kernels.convolution import History, gather_taps, pad_end, with_history
from ...kernels.linear.matvec import ACTIVATIONS, normalised
from ...kernels.linear.operands import Operands, Weight
from ...kernels.ops import Matmul, Ops
from .base import Definition, Tensors, apply
from .transformer import Block

Activation = Literal["none", "elu"]  # of a convolution's input. Padding comes after it.
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {"none": lambda x: x, "elu": F.elu}
DILATIONS = (1, 3, 9)  # of the residual units in each stage of the DAC decoder


@dataclass(frozen=True)
class WindowBlock(Block):
    """The block of a codec stage. `positions` counts frames; `clock` is the stage's tokens a frame, and its window."""

    def product(self, ops: Ops) -> Matmul:
        return ops.matmul_invariant

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        return self._attend(ops.attend_ring, qkv, t, t["positions"], clock=t["clock"])


@dataclass(frozen=True)
class SwigluWindowBlock(WindowBlock):
    """A `WindowBlock` with RMSNorm and SwiGLU."""

    def product(self, ops: Ops) -> Matmul:
        return partial(_unfused_in_float32, ops.matmul_invariant)


def _unfused_in_float32(product: Matmul, operands: Operands) -> Tensor:
    """A GPU's batch-invariant float32 product has neither RMSNorm nor SwiGLU in it."""
    if operands.weight.dtype != torch.float32 or operands.norm_weight is None:
        return product(operands)
    bare = Operands(normalised(operands), operands.weight, operands.bias)
    return ACTIVATIONS[operands.activation](product(bare))


@dataclass(frozen=True)
class Project(Definition):
    """A float32 affine map."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        return (ops.matmul_invariant(Operands(t["x"], Weight(t["weight"]), t["bias"])),)


@dataclass(frozen=True)
class Quantize(Definition):
    """One round of a residual quantiser: the code nearest by cosine, and what it leaves of `x`."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("code", "x")

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        # The code space is 8 wide, too narrow to be worth a tuned matrix product.
        query = (t["x"][:, None, :] * t["down"]).sum(-1) + t["down_bias"]
        code = torch.sum(query[:, None, :] * t["directions"], dim=-1).argmax(-1)
        return code, t["x"] - t["table"].index_select(0, code)


@dataclass(frozen=True)
class QuantizeNearest(Definition):
    """One round of a residual quantiser: the row of `table` nearest to `x`, and what it leaves of `x`.

    `offset` is minus half of each row's squared length.
    """

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("code", "x")

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        code = ops.matmul_invariant(Operands(t["x"], Weight(t["table"]), t["offset"])).argmax(-1)
        return code, t["x"] - t["table"].index_select(0, code)


@dataclass(frozen=True)
class Convolution(Definition):
    """A program with a causal convolution in it, whose earlier rows lie in `ring`.

    `clock` is the signal's rows a frame, and whether its start is padded with its first row.
    """

    writes: ClassVar[tuple[str, ...]] = ("ring",)
    tuned: ClassVar[bool] = False  # one program serves sizes that are far apart

    def state_kind(self, name: str, inputs: Collection[str]) -> StateKind | None:
        return "ring"

    def history(self, t: Tensors) -> History:
        return History(t["ring"], t["slots"], t["positions"], t["history"], *t["clock"].unbind())

    def taps(self, ops: Ops, t: Tensors, x: Tensor) -> Tensor:
        """For each row of `x`, the rows that the convolution reads: [rows, taps * width]."""
        return gather_taps(x, self.history(t), t["lags"], ops.write)


@dataclass(frozen=True)
class GatherTaps(Convolution):
    """The rows that a causal convolution reads, side by side, for a `Project` to finish."""

    activation: Activation

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        x = _ACTIVATIONS[self.activation](t["x"])
        if self.activation != "none":
            x = ops.stored(x)
        return (self.taps(ops, t, x),)


@dataclass(frozen=True)
class ResidualUnit(GatherTaps):
    """`x` plus a pointwise convolution of a `wide` causal one [inner, taps, width]. The activation precedes each."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        (taps,) = super().__call__(ops, t)
        wide = ops.matmul_invariant(Operands(taps, Weight(t["wide"].flatten(1)), t["wide_bias"]))
        inner = _ACTIVATIONS[self.activation](wide)
        return (ops.matmul_invariant(Operands(inner, Weight(t["pointwise"]), t["pointwise_bias"], residual=t["x"])),)


def _snake(t: Tensors, matrix: str, x: Tensor) -> Tensor:
    """The activation before the matrix of this name. Each channel has its own frequency and gain."""
    return x + (x * t[f"{matrix}_frequency"]).sin().square() * t[f"{matrix}_gain"]


@dataclass(frozen=True)
class SnakeConvolution(Convolution):
    """A snake, and then a causal convolution by `wide` [out, taps, width]."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        x = ops.stored(_snake(t, "wide", t["x"]))
        padded = with_history(x, self.history(t), t["lags"], ops.write, ops.stored)
        return (ops.convolve(padded, t["wide"], t["wide_bias"], ops.matmul_invariant),)


@dataclass(frozen=True)
class SnakeUnit(SnakeConvolution):
    """A `ResidualUnit` whose activations are snakes."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        (wide,) = super().__call__(ops, t)
        return (apply(ops.matmul_invariant, t, "pointwise", _snake(t, "pointwise", wide), residual=t["x"]),)


@dataclass(frozen=True)
class SnakeSamples(SnakeConvolution):
    """A `SnakeConvolution` to one channel, clamped to [-1, 1]."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        (samples,) = super().__call__(ops, t)
        return (samples.clamp(-1, 1),)


@dataclass(frozen=True)
class ConvNextBlock(Convolution):
    """`x` plus an MLP, with LayerNorm and GELU, of its causal convolution by `depthwise` [taps, width]."""

    eps: float

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        taps = self.taps(ops, t, t["x"]).unflatten(1, t["depthwise"].shape)
        mixed = (taps * t["depthwise"]).sum(1) + t["depthwise_bias"]
        inner = apply(ops.matmul_invariant, t, "up", mixed, "norm", eps=self.eps, activation="gelu")
        return (apply(ops.matmul_invariant, t, "down", inner, residual=t["x"]),)


@dataclass(frozen=True)
class PadEnd(Definition):
    """Pads a signal from where a clip of `length` samples ends.

    `ending` is the samples that a row stands for, and whether the padding is the last row instead of zeros.
    """

    tuned: ClassVar[bool] = False

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        samples, repeats_edge = t["ending"].unbind()
        rows = (t["length"] + samples - 1) // samples.clamp(min=1)
        return (pad_end(t["x"], rows, repeats_edge),)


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
                wide = f"{up}_wide{dilation}"
                narrow = f"{up}_narrow{dilation}"
                x = x + convolve(snake(convolve(snake(x, wide), wide, dilation), narrow), narrow)
        return (convolve(snake(x, "last"), "last").flatten(),)

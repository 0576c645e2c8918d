"""Causal convolutions of any kernel, stride, dilation and grouping, plain or transposed, as calls.

Each is a gather of its taps and a matrix product. A stride is only a view of the rows at another width, before the
product or after it, so a few compiled programs serve all the layers of a codec.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...artifacts.manifest import Call, Dimension, StateSpec, TensorSpec
from ...kernels.convolution import ring_capacity
from ..draft import SLOTS, Draft, floats, ids
from ..programs import Tensors
from ..programs.codec import (
    Activation,
    ConvNextBlock,
    Convolution,
    GatherTaps,
    PadEnd,
    ResidualUnit,
    SnakeConvolution,
    SnakeSamples,
    SnakeUnit,
)
from .calls import LONGEST_RING, PLACES, SEQUENCES, WIDEST, project

ROWS = {"count": Dimension(typical=2048, most=2**18)}
_WIDTH = {"width": Dimension(typical=128, most=WIDEST)}
_TAPS = {
    "taps": Dimension(typical=3, most=1024),
    "history": Dimension(typical=6, most=LONGEST_RING),
    "capacity": Dimension(typical=54, most=LONGEST_RING),
}
_TAP_INPUTS = {
    "x": floats("count", "width"),
    **PLACES,
    "ring": floats("slots", 1, "capacity", "width"),
    "lags": ids("taps"),
    "history": ids("history"),
}
_INNER = {"inner": Dimension(typical=64, most=WIDEST)}
_WIDE_INPUTS = {"wide": floats("inner", "taps", "width"), "wide_bias": floats("inner")}
_POINTWISE_INPUTS = {"pointwise": floats("width", "inner"), "pointwise_bias": floats("width")}


class Snake(NamedTuple):
    """The activation `x + gain * sin(frequency * x) ** 2`, with a value of each for every channel."""

    frequency: Tensor
    gain: Tensor

    def before(self, matrix: str) -> dict[str, Tensor]:
        """Its tensors, under the names by which a program finds them."""
        return {f"{matrix}_{name}": tensor for name, tensor in self._asdict().items()}


class Convolutions:
    """A routine under construction. `rate` is the rows a frame of the signal that its `calls` give so far.

    Weights are as torch's convolutions hold them. `activation` is applied to a layer's input.
    """

    def __init__(self, draft: Draft, rate: int, max_chunk: int) -> None:
        self.calls: list[Call] = []
        self.rate = rate
        self._draft = draft
        self._max_chunk = max_chunk

    def convolve(
        self,
        scope: str,
        weight: Tensor,
        bias: Tensor | None,
        *,
        activation: Activation = "none",
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        repeats_edge: bool = False,
    ) -> None:
        """`weight` is [out, in / groups, kernel]. With a stride, the kernel is a multiple of it and is not dilated.

        The signal is padded on the left with zeros, or with copies of its first row if it `repeats_edge`.
        """
        weight = _ungrouped(weight, groups)
        taps = weight.shape[2] // stride
        self._gather(scope, weight.shape[1], taps, stride * dilation, activation, repeats_edge)
        matrix = weight.unflatten(2, (taps, stride)).permute(0, 3, 2, 1).flatten(1)
        self.calls.append(project(self._draft, scope, matrix, bias, ROWS))
        self.rate //= stride

    def upsample(
        self,
        scope: str,
        weight: Tensor,
        bias: Tensor | None,
        *,
        stride: int,
        activation: Activation | Snake = "none",
        groups: int = 1,
    ) -> None:
        """A transposed convolution that gives `stride` rows for each. `weight` is [in, out / groups, kernel]."""
        weight = _ungrouped(weight, groups)
        taps = weight.shape[2] // stride
        wide = weight.unflatten(2, (taps, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
        biases = torch.zeros(len(wide)) if bias is None else bias.repeat(stride)
        if isinstance(activation, Snake):
            tensors = {"wide": wide, "wide_bias": biases, **activation.before("wide")}
            inputs = _WIDE_INPUTS | dict.fromkeys(activation.before("wide"), floats("width"))
            self._whole("codec.snake", SnakeConvolution(), scope, tensors, wide.shape[1:], inputs)
        else:
            self._gather(scope, weight.shape[0], taps, 1, activation, repeats_edge=False)
            self.calls.append(project(self._draft, scope, wide.flatten(1), biases, ROWS))
        self.rate *= stride

    def split_rows(self, scope: str, matrix: Tensor, bias: Tensor, stride: int) -> None:
        """A transposed convolution whose kernel is its stride, as a `matrix` [stride * out, in]. It has no history."""
        self.calls.append(project(self._draft, scope, matrix, bias, ROWS))
        self.rate *= stride

    def residual_unit(
        self,
        scope: str,
        wide: tuple[Tensor, Tensor],
        pointwise: tuple[Tensor, Tensor],
        *,
        activation: Activation | tuple[Snake, Snake],
        dilation: int = 1,
    ) -> None:
        """Add to the signal what two convolutions make of it. Each is a weight and a bias."""
        tensors = {
            "wide": wide[0].transpose(1, 2),
            "wide_bias": wide[1],
            "pointwise": pointwise[0][:, :, 0],
            "pointwise_bias": pointwise[1],
        }
        inputs = _WIDE_INPUTS | _POINTWISE_INPUTS
        span = tensors["wide"].shape[1:]
        if isinstance(activation, str):
            self._whole("codec.residual", ResidualUnit(activation), scope, tensors, span, inputs, dilation)
            return
        for snake, matrix, size in zip(activation, ("wide", "pointwise"), ("width", "inner"), strict=True):
            tensors |= snake.before(matrix)
            inputs |= dict.fromkeys(snake.before(matrix), floats(size))
        self._whole("codec.snake_unit", SnakeUnit(), scope, tensors, span, inputs, dilation)

    def convnext_block(self, scope: str, depthwise: tuple[Tensor, Tensor], mlp: Tensors, eps: float) -> None:
        """`depthwise` is a weight [width, 1, kernel] and a bias. `mlp` has `norm`, `up` and `down`, with biases."""
        tensors = {"depthwise": depthwise[0][:, 0].T, "depthwise_bias": depthwise[1], **mlp}
        self._whole("codec.convnext", ConvNextBlock(eps), scope, tensors, tensors["depthwise"].shape)

    def to_samples(self, scope: str, weight: Tensor, bias: Tensor, snake: Snake) -> None:
        """The last convolution, to one channel that is clamped to [-1, 1]. `weight` is [1, in, kernel]."""
        tensors = {"wide": weight.transpose(1, 2), "wide_bias": bias, **snake.before("wide")}
        self._whole("codec.samples", SnakeSamples(), scope, tensors, tensors["wide"].shape[1:])

    def pad_end(self, scope: str, width: int, hop: int, *, repeats_edge: bool = False) -> None:
        """Pad the signal from where the routine's `length` samples end, as a strided convolution's input is padded."""
        weights = self._draft.add_weights(scope, {"ending": torch.tensor([hop // self.rate, repeats_edge])})
        inputs = {"x": floats("count", "width"), "length": ids(1)}
        self.calls.append(
            self._draft.call("codec.pad", PadEnd(), inputs, weights, dimensions=ROWS | _WIDTH, width=width)
        )

    def _whole(
        self,
        name: str,
        layer: Convolution,
        scope: str,
        tensors: Tensors,
        span: torch.Size,
        dynamic: Mapping[str, TensorSpec] | None = None,
        dilation: int = 1,
    ) -> None:
        """Call a program that gathers `span` [taps, width] for each row and finishes the layer itself.

        `dynamic` gives its tensors' named sizes. Without them it is compiled for this layer's.
        """
        taps, width = span
        weights, state = self._ring(scope, width, taps, dilation, repeats_edge=False)
        weights |= self._draft.add_weights(scope, tensors, torch.float32)
        if dynamic:
            inputs = _TAP_INPUTS | dict(dynamic)
            sizes = ROWS | _WIDTH | _TAPS | SEQUENCES | SLOTS | _INNER
        else:
            inputs = {"x": floats("count", width), **PLACES}
            inputs["ring"] = floats("slots", 1, "capacity", width)
            sizes = ROWS | {"capacity": _TAPS["capacity"]} | SEQUENCES | SLOTS
        self.calls.append(self._draft.call(name, layer, inputs, weights, state=state, dimensions=sizes, width=width))

    def _gather(
        self, scope: str, width: int, taps: int, spacing: int, activation: Activation, repeats_edge: bool
    ) -> None:
        weights, state = self._ring(scope, width, taps, spacing, repeats_edge)
        sizes = ROWS | _WIDTH | _TAPS | SEQUENCES | SLOTS
        gather = GatherTaps(activation)
        self.calls.append(
            self._draft.call("codec.taps", gather, _TAP_INPUTS, weights, state=state, dimensions=sizes, width=width)
        )

    def _ring(
        self, scope: str, width: int, taps: int, spacing: int, repeats_edge: bool
    ) -> tuple[dict[str, str], Mapping[str, str]]:
        """The weights and the state that `gather_taps` takes, for taps that lie `spacing` rows apart."""
        history = max(1, (taps - 1) * spacing)
        tensors = {
            "lags": torch.arange(taps - 1, -1, -1) * spacing,
            "history": torch.arange(history),
            "clock": torch.tensor([self.rate, repeats_edge]),
        }
        capacity = ring_capacity(history, self.rate, self._max_chunk)
        per_frame = ring_capacity(history, self.rate, self._max_chunk + 1) - capacity
        self._draft.state[f"{scope}.ring"] = StateSpec("float32", ("slots", 1, capacity, width), "ring", per_frame)
        return self._draft.add_weights(scope, tensors), {"ring": f"{scope}.ring"}


def _ungrouped(weight: Tensor, groups: int) -> Tensor:
    """A grouped weight [a, b / groups, kernel] as the plain one [a, b, kernel], with zeros between the groups."""
    if groups == 1:
        return weight
    within = weight.unflatten(0, (groups, -1))[:, :, None]
    return (within * torch.eye(groups)[:, None, :, None, None]).flatten(2, 3).flatten(0, 1)

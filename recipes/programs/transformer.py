"""A decoder's programs: embedding, transformer blocks, norms, adapters and heads."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from torch import Tensor

from ...artifacts.manifest import StateKind
from ...kernels.linear.matvec import normalise
from ...kernels.ops import Matmul, Ops
from .base import Definition, Tensors, apply

_FRAME_CACHE = 64  # entries
_RESIDENT = 7 * 10**6  # bytes for each of a few layers. An H100 keeps about half of its 50 MB for any one reader.
_SMALL = 5 * 10**6  # bytes of `down` in a block that stays in the cache whole
_RESIDENT_ALONE = 21 * 10**6


@dataclass(frozen=True)
class Embed(Definition):
    """Sum one table row for each column of `rows`. A column's ids start at its offset in the table."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        return (t["table"][t["rows"] + t["offsets"]].float().sum(1),)


@dataclass(frozen=True)
class Block(Definition):
    """A pre-norm transformer block over any number of new rows, of which each sequence has an equal share.

    Given `projected`, the rows' q, k and v from a table, it has no first norm or qkv matrix.
    """

    activation: str
    eps: float
    writes: ClassVar[tuple[str, ...]] = ("keys", "values")

    def state_kind(self, name: str, inputs: Collection[str]) -> StateKind | None:
        if name not in ("keys", "values"):
            return None
        return "growing" if "span" in inputs else "ring"

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        product = partial(apply, self.product(ops), t)
        kept = partial(self.resident, t)
        x = t["x"]
        qkv = t["projected"] if "projected" in t else product("qkv", x, "norm1", eps=self.eps, resident=kept("qkv"))
        attended = self.attention(ops, qkv, t)
        x = product("out", attended, eps=self.eps, residual=self.shortcut(ops, t), resident=kept("out"))
        inner = product("up", x, "norm2", eps=self.eps, activation=self.activation, resident=kept("up"))
        return (product("down", inner, residual=x, resident=kept("down")),)

    def resident(self, t: Tensors, matrix: str) -> int | None:
        """The bytes of a matrix to keep in a GPU's cache, at the expense of the rest. None gives no advice."""
        return None

    def product(self, ops: Ops) -> Matmul:
        return ops.matmul_rows

    def shortcut(self, ops: Ops, t: Tensors) -> Tensor:
        """What attention's result is added to."""
        return t["x"]

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        return self._attend(ops.attend_rows, qkv, t, t["positions"], span=t["span"].shape[0])

    def _attend(self, op: Callable[..., Tensor], qkv: Tensor, t: Tensors, positions: Tensor, **reach: object) -> Tensor:
        caches = (t["keys"], t["values"], t["slots"])
        norms = (t.get("q_norm"), t.get("k_norm"), self.eps)
        return op(qkv, *caches, positions, t.get("frequencies"), *norms, **reach)


@dataclass(frozen=True)
class StepBlock(Block):
    """The block for one new row of each sequence."""

    def product(self, ops: Ops) -> Matmul:
        return ops.matvec

    def resident(self, t: Tensors, matrix: str) -> int | None:
        """A block with so short a cache is a frame's, and is read again for each code.

        It keeps part of `down`; or if that is short enough to be fetched while `up` runs, part of `qkv`.
        """
        size = t["down"].numel() * t["down"].element_size()
        if t["keys"].shape[2] > _FRAME_CACHE or size <= _SMALL:
            return None
        if matrix != ("down" if size > _RESIDENT else "qkv"):
            return 0
        return _RESIDENT_ALONE if "projected" in t else _RESIDENT

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        return self._attend(ops.attend_one, qkv, t, t["positions"], span=t["span"].shape[0])


@dataclass(frozen=True)
class FirstStepBlock(StepBlock):
    """A step from `projected` in the first of several layers, which leaves the others their share of the cache."""

    def resident(self, t: Tensors, matrix: str) -> int | None:
        size = super().resident(t, matrix)
        return size and min(size, _RESIDENT)


@dataclass(frozen=True)
class Norm(Definition):
    eps: float

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        return (normalise(t["x"], t["norm"], t.get("norm_bias"), self.eps),)


@dataclass(frozen=True)
class Adapter(Definition):
    """From one width to another: a matrix, or with `up` a bare SwiGLU."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        x = apply(ops.matvec, t, "up", t["x"], activation="swiglu") if "up" in t else t["x"]
        return (apply(ops.matvec, t, "down", x),)


@dataclass(frozen=True)
class Head(Definition):
    """Final norm, logits and the draw. With `adapter_eps`, an adapter and a second norm come before the logits.

    Of the tables `feedback` and `feedback_qkv`, the first `tables` are looked up at the drawn id, and give the next
    local step its `x` and `projected`.
    """

    eps: float
    tables: int
    adapter_eps: float | None = None
    pinned: dict[str, float] = field(default_factory=dict)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("logits", "code", "x", "projected")[: 2 + self.tables]

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        # A frame's heads are read once each, and should not push its transformer out of the cache.
        product = partial(apply, ops.matvec, t, resident=0 if self.tables else None)
        if self.adapter_eps is None:
            logits = product("head", t["x"], "norm", eps=self.eps)
        else:
            inner = product("up", t["x"], "norm", eps=self.eps, activation="swiglu")
            logits = product("head", product("down", inner), "head_norm", eps=self.adapter_eps)
        tables = [t[name] for name in ("feedback", "feedback_qkv")[: self.tables]]
        return logits, *ops.sample(logits, t["controls"], t["seen"], t["slots"], t["pairs"], tables, self.pinned)


@dataclass(frozen=True)
class BackboneHead(Head):
    """A head that draws from the backbone's `hidden` state, whatever the local steps before it have made of `x`."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        return super().__call__(ops, {**t, "x": t["hidden"]})

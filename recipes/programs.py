"""The programs: pure functions of named tensors. Called with `DEFINITIONS`, they are the eager reference.

Activations are float32 [rows, width]. A tensor that a model lacks (a bias, a q/k norm) is simply not an input.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ..artifacts.manifest import BATCH, Program
from ..kernels.gated import attend_gated
from ..kernels.matvec import normalise
from ..kernels.memory import recall
from ..kernels.ops import DEFINITIONS, Ops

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


@dataclass(frozen=True)
class Embed(Definition):
    """Sum one table row for each column of `rows`. A column's ids start at its offset in the table."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        return (t["table"][t["rows"] + t["offsets"]].float().sum(1),)


@dataclass(frozen=True)
class Block(Definition):
    """A pre-norm transformer block over any number of new rows of a sequence.

    Given `projected`, the rows' q, k and v from a table, it has no first norm or qkv matrix.
    """

    activation: str
    eps: float
    writes: ClassVar[tuple[str, ...]] = ("keys", "values")

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        product, x = self.product(ops), t["x"]
        qkv = t["projected"] if "projected" in t else apply(product, t, "qkv", x, "norm1", eps=self.eps)
        x = apply(product, t, "out", self.attention(ops, qkv, t), residual=self.shortcut(ops, t))
        inner = apply(product, t, "up", x, "norm2", eps=self.eps, activation=self.activation)
        return (apply(product, t, "down", inner, residual=x),)

    def product(self, ops: Ops) -> Callable[..., Tensor]:
        return ops.matmul

    def shortcut(self, ops: Ops, t: Tensors) -> Tensor:
        """What attention's result is added to."""
        return t["x"]

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        return self._attend(ops.attend, qkv, t, t["positions"], span=t["span"].shape[0])

    def _attend(self, op: Callable[..., Tensor], qkv: Tensor, t: Tensors, positions: Tensor, **reach: object) -> Tensor:
        caches, norms = (t["keys"], t["values"], t["slots"]), (t.get("q_norm"), t.get("k_norm"), self.eps)
        return op(qkv, *caches, positions, t.get("frequencies"), *norms, **reach)


@dataclass(frozen=True)
class StepBlock(Block):
    """The block for one new row of each sequence."""

    def product(self, ops: Ops) -> Callable[..., Tensor]:
        return ops.matvec

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        return self._attend(ops.attend_one, qkv, t, t["positions"], span=t["span"].shape[0])


@dataclass(frozen=True)
class WindowBlock(Block):
    """The block of a codec stage. `positions` counts frames; `clock` is the stage's tokens a frame, and its window."""

    def product(self, ops: Ops) -> Callable[..., Tensor]:
        return ops.matmul_invariant

    def attention(self, ops: Ops, qkv: Tensor, t: Tensors) -> Tensor:
        rate, window = t["clock"].unbind()
        return self._attend(ops.attend_window, qkv, t, t["positions"] * rate, span=t["keys"].shape[2], window=window)


@dataclass(frozen=True)
class HybridBlock(Block):
    """A block of a model that mixes recurrence and attention. A `step` takes one new row of each sequence."""

    step: bool
    tuned: ClassVar[bool] = False  # a step is all our own kernels, and prefill has dozens of small ones

    def product(self, ops: Ops) -> Callable[..., Tensor]:
        return ops.matvec if self.step else ops.matmul


@dataclass(frozen=True)
class DeltaBlock(HybridBlock):
    """The gated delta rule in attention's place."""

    writes: ClassVar[tuple[str, ...]] = ("recent", "state")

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
        product, x = partial(apply, self.product(ops), t), t["x"]
        projected = product("bank_qkv", x, "bank_norm", eps=self.eps)
        written = product("bank_down", product("bank_up", x, "bank_norm", eps=self.eps, activation="swiglu"))
        state = (t[name] for name in ("bank_keys", "bank_values", "scores", "slots", "positions", "frequencies"))
        weights = (t[name] for name in ("bank_q_norm", "bank_k_norm", "gate", "gate_bias", "gate_scale", "admission"))
        op: Callable[..., Tensor] = ops.recall_one if self.step else recall
        read = op(projected, written, *state, *weights, self.eps, self.capacity)
        return product("bank_out", read, residual=x)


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
        if self.adapter_eps is None:
            logits = apply(ops.matvec, t, "head", t["x"], "norm", eps=self.eps)
        else:
            inner = apply(ops.matvec, t, "up", t["x"], "norm", eps=self.eps, activation="swiglu")
            adapted = apply(ops.matvec, t, "down", inner)
            logits = apply(ops.matvec, t, "head", adapted, "head_norm", eps=self.adapter_eps)
        tables = [t[name] for name in ("feedback", "feedback_qkv")[: self.tables]]
        return logits, *ops.sample(logits, t["controls"], t["seen"], t["slots"], t["pairs"], tables, self.pinned)


@dataclass(frozen=True)
class Project(Definition):
    """A float32 affine map."""

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        return (ops.matmul_invariant(t["x"], t["weight"], t["bias"]),)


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


_BLOCKS = (Block, StepBlock, WindowBlock, DeltaBlock, GatedBlock, MemoryBlock)
KINDS: dict[str, type[Definition]] = {
    kind.__name__: kind for kind in (Embed, *_BLOCKS, Norm, Adapter, Head, Project, Quantize)
}


def definition_of(program: Program) -> Definition:
    from . import masked_programs  # which builds on this module

    return (KINDS | masked_programs.KINDS)[program.kind](**program.config)


def function(program: Program, ops: Ops) -> Callable[[Sequence[Tensor]], tuple[Tensor, ...]]:
    """The program as a function of its inputs in order."""
    definition = definition_of(program)
    return lambda inputs: definition(ops, dict(zip(program.inputs, inputs, strict=True)))


def example_inputs(program: Program, batch: int | None, device: torch.device) -> list[Tensor]:
    """Zeros for each input, with every dynamic dimension at its typical size."""
    sizes = {name: dimension.typical for name, dimension in program.dimensions.items()} | {BATCH: batch or 1}
    examples = []
    for spec in program.inputs.values():
        shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
        examples.append(torch.zeros(shape, dtype=getattr(torch, spec.dtype), device=device))
    return examples


def ops_used(program: Program) -> set[str]:
    """The names of the operators that a program calls, found by running it on tensors that have only shapes."""
    used: set[str] = set()

    def call(name: str, *arguments: object, **options: object) -> object:
        used.add(name)
        return getattr(DEFINITIONS, name)(*arguments, **options)

    recording = Ops._make(partial(call, name) for name in Ops._fields)
    function(program, recording)(example_inputs(program, None, torch.device("meta")))
    return used

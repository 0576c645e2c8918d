"""Programs traced from a user's module. The graph is data in the plan, so whoever runs it needs none of their code."""

import math
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Program, StateKind
from ...kernels.ops import Ops
from .base import Definition, Tensors, apply
from .transformer import StepBlock

Operators = dict[str, Callable[..., Any]]
# What a graph does with sizes, and with the results of an operator that has several.
PYTHON: Operators = {
    "getitem": operator.getitem,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "sym_float": torch.sym_float,
    "sym_min": torch.sym_min,
    "sym_max": torch.sym_max,
}


class Node(msgspec.Struct, array_like=True):
    """One call. `op` is such as `aten.add.Tensor`, or is in `PYTHON` or in the definition's `operators`.

    An argument is itself, or a list of arguments, or an object whose one key says what it stands for: a `node`'s result
    by number, an `input` by name, a `torch` constant such as a dtype, a `float` that JSON lacks, or the `device`.
    """

    op: str
    args: list[Any]
    kwargs: dict[str, Any]


class Graph(msgspec.Struct):
    nodes: list[Node]
    outputs: dict[str, Any]  # arguments, by the name of the result


def pure_operator(name: str) -> Callable[..., Any] | None:
    """The function of this name, if it is one that only computes: it changes no argument, and opens no file."""
    if name in PYTHON:
        return PYTHON[name]
    namespace, _, rest = name.partition(".")
    packet, _, overload = rest.partition(".")
    found = getattr(getattr(torch.ops.aten, packet, None), overload, None) if namespace == "aten" else None
    if not isinstance(found, torch._ops.OpOverload) or found._schema.is_mutable:
        return None
    return None if any(argument.name == "filename" for argument in found._schema.arguments) else found


@dataclass(frozen=True)
class Traced(Definition):
    """A graph in which each row is computed by itself. A `step` takes a bucket's rows, and otherwise there are many."""

    graph: str  # a `Graph`, as JSON
    step: bool

    @cached_property
    def parsed(self) -> Graph:
        return msgspec.json.decode(self.graph, type=Graph)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.parsed.outputs)

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        results = list(self.results(ops, t))
        return tuple(_argument(output, results, t).contiguous() for output in self.parsed.outputs.values())

    def results(self, ops: Ops, t: Tensors) -> Iterator[Any]:
        """What each node gives, in turn."""
        own = self.operators(ops, t)
        results: list[Any] = []
        for node in self.parsed.nodes:
            function = own.get(node.op) or pure_operator(node.op)
            if function is None:
                raise Error(f"A traced program calls {node.op}, which cannot be run here. Build it again.")
            kwargs = {name: _argument(value, results, t) for name, value in node.kwargs.items()}
            results.append(function(*_argument(node.args, results, t), **kwargs))
            yield results[-1]

    def operators(self, ops: Ops, t: Tensors) -> Operators:
        """Those that stand for ours. A `rounded` result is read by products alone, and may stay in half precision."""
        return {"product": partial(self._product, ops, t), "lookup": lambda table, ids: F.embedding(ids, table).float()}

    def resident(self, t: Tensors, matrix: str) -> int | None:
        """The bytes of a matrix to keep in a GPU's cache. None gives no advice."""
        return None

    def _product(
        self, ops: Ops, t: Tensors, x: Tensor, *, matrix: str, residual: Tensor | None, rounded: bool, **fused: Any
    ) -> Tensor:
        product = ops.matvec if self.step else ops.matmul_rows
        added = None if residual is None else _as_rows(residual)
        kept = self.resident(t, matrix)
        y = apply(product, t, matrix, _as_rows(x), f"{matrix}_norm", residual=added, resident=kept, **fused)
        return _shaped_like(x, y, rounded)


@dataclass(frozen=True)
class TracedBlock(Traced):
    """A graph whose rows also meet in one causal attention, over the caches of their slots."""

    writes: ClassVar[tuple[str, ...]] = ("keys", "values")

    def state_kind(self, name: str, inputs: Collection[str]) -> StateKind | None:
        return "growing"

    def operators(self, ops: Ops, t: Tensors) -> Operators:
        own = {"attention": partial(self._attention, ops, t), "positions": partial(self._positions, t)}
        return super().operators(ops, t) | own

    def resident(self, t: Tensors, matrix: str) -> int | None:
        """As a built-in block advises, with the first matrix in the place of `qkv` and the last in that of `down`."""
        matrices = [node.kwargs["matrix"] for node in self.parsed.nodes if node.op == "product"]
        role = {matrices[0]: "qkv", matrices[-1]: "down"}.get(matrix, "out")
        block = {"keys": t["keys"], "down": t[matrices[-1]]}
        return StepBlock("none", 0.0).resident(block, role) if self.step else None

    def _attention(self, ops: Ops, t: Tensors, qkv: Tensor, *terms: Tensor | float | None, rounded: bool) -> Tensor:
        attend = ops.attend_one if self.step else ops.attend_rows
        caches = (t["keys"], t["values"], t["slots"], t["positions"])
        return _shaped_like(qkv, attend(_as_rows(qkv), *caches, *terms, span=t["span"].shape[0]), rounded)

    def _positions(self, t: Tensors) -> Tensor:
        """Of each row. Unless this is a step, the rows are one sequence's."""
        first = t["positions"]
        return first if self.step else first + torch.arange(t["x"].shape[0], device=first.device)


@dataclass(frozen=True)
class TracedHead(Traced):
    """A graph that gives logits, and then the draw and its `tables` as in `Head`."""

    tables: int
    pinned: dict[str, float] = field(default_factory=dict)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("logits", "code", "x", "projected")[: 2 + self.tables]

    def __call__(self, ops: Ops, t: Tensors) -> tuple[Tensor, ...]:
        (logits,) = super().__call__(ops, t)
        tables = [t[name] for name in ("feedback", "feedback_qkv")[: self.tables]]
        return logits, *ops.sample(logits, t["controls"], t["seen"], t["slots"], t["pairs"], tables, self.pinned)

    def resident(self, t: Tensors, matrix: str) -> int | None:
        return 0 if self.tables else None


def is_traced(program: Program) -> bool:
    return program.kind in (Traced.__name__, TracedBlock.__name__, TracedHead.__name__)


def _as_rows(x: Tensor) -> Tensor:
    """Our kernels take contiguous [rows, width]."""
    return x.reshape(-1, x.shape[-1]).contiguous()


def _shaped_like(x: Tensor, rows: Tensor, rounded: bool) -> Tensor:
    return (rows if rounded else rows.float()).view(*x.shape[:-1], rows.shape[1])


def _argument(stored: Any, results: list[Any], t: Tensors) -> Any:
    match stored:
        case list():
            return [_argument(item, results, t) for item in stored]
        case {"node": number}:
            return results[number]
        case {"input": name}:
            return t[name]
        case {"torch": name} if isinstance(vars(torch).get(name), torch.dtype | torch.layout | torch.memory_format):
            return vars(torch)[name]
        case {"float": name}:
            return {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}[name]
        case {"device": _}:
            return next(iter(t.values())).device
    return stored

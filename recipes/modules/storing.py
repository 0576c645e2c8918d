"""Values written out as a program's graph, and their constants as its weights.

Weights are named by their place in the graph. So a key depends on what a module computes, and not on its names.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor

from ..draft import Draft
from ..programs.traced import Graph, Node
from .lines import ModuleFaultError
from .values import Value, in_order, mapped, reads

_TERMS = {"weight": "", "bias": "_bias", "norm": "_norm", "norm_bias": "_norm_bias"}  # as `apply` finds them


class Stored:
    """A graph as JSON, with the user's line of each node, the inputs that it reads and its weights in float32."""

    def __init__(self, outputs: Mapping[str, Any]) -> None:
        self.lines: list[str] = []
        self.inputs: list[str] = []
        self.layer: dict[str, Tensor] = {}  # the terms of our operators, which are stored as a built-in layer's are
        self.tables: dict[str, Tensor] = {}
        self.exact: dict[str, Tensor] = {}
        self._nodes: list[Node] = []
        self._places: dict[int, dict[str, Any]] = {}  # of values and constants, by identity
        self._line = ""
        values = in_order(outputs.values())
        products = Counter(value.args[0] for value in values if value.op == "product" and value.kwargs["norm"] is None)
        counts = reads(outputs.values())
        for value in values:
            self._line = value.line
            self._places[id(value)] = self._write(value, rounded=counts[value] == products[value])
        results = {name: self._argument(output) for name, output in outputs.items()}
        self.graph = msgspec.json.encode(Graph(self._nodes, results)).decode()

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.layer | self.tables | self.exact

    def add_to(self, draft: Draft, scope: str, *, quantised: bool = True) -> dict[str, str]:
        """Store the weights in the model's dtype, but for those of ATen's operators. Returns the name of each."""
        layer = draft.add_layer(scope, self.layer) if quantised else draft.add_weights(scope, self.layer, draft.dtype)
        return layer | draft.add_weights(scope, self.tables, draft.dtype) | draft.add_weights(scope, self.exact)

    def _write(self, value: Value, *, rounded: bool) -> dict[str, Any]:
        match value.op:
            case "input":
                self.inputs += value.args
                return self._node("positions", [], {}) if value.args == ["positions"] else {"input": value.args[0]}
            case "product":
                matrix = f"matrix{sum(node.op == 'product' for node in self._nodes)}"
                terms = {suffix: value.kwargs[term] for term, suffix in _TERMS.items()}
                self.layer |= {matrix + suffix: term.detach() for suffix, term in terms.items() if term is not None}
                rest = {name: argument for name, argument in value.kwargs.items() if name not in _TERMS}
                return self._node("product", value.args, {**rest, "matrix": matrix, "rounded": rounded})
            case "lookup":
                table, ids = value.args
                name = f"table{len(self.tables)}"
                self.tables[name] = table.detach()
                return self._node("lookup", [{"input": name}, ids], {})
            case "attention":
                qkv, frequencies, q_norm, k_norm, eps = value.args
                norms = {} if q_norm is None else {"q_norm": q_norm.detach(), "k_norm": k_norm.detach()}
                self.layer |= norms
                gains = [{"input": name} if norms else None for name in ("q_norm", "k_norm")]
                return self._node("attention", [qkv, frequencies, *gains, eps], {"rounded": rounded})
        return self._node(value.op, value.args, value.kwargs)

    def _node(self, op: str, args: list[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = {name: mapped(self._argument, argument) for name, argument in kwargs.items()}
        node = Node(op, mapped(self._argument, args), named)  # which may add nodes of its own first
        self._nodes.append(node)
        self.lines.append(self._line)
        return {"node": len(self._nodes) - 1}

    def _argument(self, argument: object) -> Any:
        match argument:
            case Value() | Tensor():
                if id(argument) not in self._places and isinstance(argument, Tensor):
                    self._places[id(argument)] = self._constant(argument.detach())
                return self._places[id(argument)]
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(argument).removeprefix("torch.")}
            case torch.device():
                return {"device": None}
            case float() if not math.isfinite(argument):
                return {"float": str(argument)}
            case None | bool() | int() | float() | str() | dict():
                return argument
        raise ModuleFaultError(f"a graph cannot hold the constant {argument!r}. Make it a tensor.", self._line)

    def _constant(self, tensor: Tensor) -> dict[str, Any]:
        """A bundle holds it as float32 or int64, and the graph turns it back."""
        if tensor.is_complex():
            return self._node("aten.view_as_complex.default", [self._constant(torch.view_as_real(tensor))], {})
        if not tensor.numel():
            return self._node(
                "aten.zeros.default", [list(tensor.shape)], {"dtype": tensor.dtype, "device": tensor.device}
            )
        name = f"constant{len(self.exact)}"
        self.exact[name] = tensor.float() if tensor.is_floating_point() else tensor.long()
        if self.exact[name].dtype == tensor.dtype:
            return {"input": name}
        return self._node("aten.to.dtype", [{"input": name}, tensor.dtype], {})

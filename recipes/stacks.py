"""The calls that every decoder is put together from: an embedding, stacks of blocks, and heads."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..artifacts import controls
from ..artifacts.manifest import BATCH, Call, Dimension, Rows, TensorSpec
from ..kernels.linear.matvec import matvec
from .draft import SLOTS, Draft, floats, ids
from .layers import Shape
from .programs import Block, Embed, Head, Norm, StepBlock, apply

COUNT = {"count": Dimension(typical=256, most=2**17)}
_PROJECTION = ("norm1", "qkv")  # the weights that a table of q, k and v stands in for


def join_tables(draft: Draft, scope: str, tables: Sequence[Tensor], dtype: torch.dtype) -> list[Rows]:
    """Store tables as one weight, and return where each now lies."""
    name = f"{scope}.table"
    ends = list(accumulate(len(table) for table in tables))
    joined = draft.weights[name] = torch.empty((ends[-1], tables[0].shape[1]), dtype=dtype)
    for table, end in zip(tables, ends, strict=True):
        joined[end - len(table) : end] = table
    return [Rows(name, end - len(table), end) for table, end in zip(tables, ends, strict=True)]


def embedding(draft: Draft, scope: str, tables: Sequence[Tensor], dtype: torch.dtype) -> tuple[Call, list[Rows]]:
    """Join one table for each column. Returns the call that embeds `rows`, and where each table now lies."""
    parts = join_tables(draft, scope, tables, dtype)
    offsets = draft.add_weights(scope, {"offsets": torch.tensor([part.start for part in parts])})
    inputs = {"rows": ids("count", len(tables))}
    return draft.call(scope, Embed(), inputs, {"table": parts[0].name, **offsets}, dimensions=COUNT), parts


class Stack:
    """Layers of one shape with their caches, and the final norm. One compiled block serves them all."""

    def __init__(
        self,
        draft: Draft,
        scope: str,
        shape: Shape,
        layers: Iterable[Mapping[str, Tensor]],
        norm: Mapping[str, Tensor],
        frequencies: Tensor | None,
        capacity: int,
    ) -> None:
        self.shape = shape
        self.norm = draft.add_layer(scope, norm)
        self._draft = draft
        self._scope = scope
        self._capacity = capacity
        shared = draft.add_weights(scope, {} if frequencies is None else {"frequencies": frequencies})
        self._layers: list[tuple[dict[str, str], dict[str, str]]] = []
        for index, layer in enumerate(layers):
            cache = draft.add_cache(f"{scope}.{index}", draft.options.dtype, shape.kv_heads, capacity, shape.head_size)
            self._layers.append((draft.add_layer(f"{scope}.{index}", layer) | shared, cache))
            self._only_layer = layer if index == 0 else None

    def tabulate(self, inputs: Tensor) -> Tensor | None:
        """The q, k and v of each of these rows, if the stack has one layer and so can look them up instead."""
        if self._only_layer is None:
            return None
        layer = {name: tensor.float() for name, tensor in self._only_layer.items() if name.startswith(_PROJECTION)}
        return apply(matvec, layer, "qkv", inputs.float(), "norm1", eps=self.shape.eps)

    def step(self, *, projected: bool = False) -> list[Call]:
        """Calls that take one new row of each sequence in a batch; if `projected`, with its tabulated q, k and v."""
        return self._calls("table_step" if projected else "step", StepBlock, BATCH, BATCH, {}, projected)

    def finish(self) -> Call:
        """The final norm by itself, for a hidden state that goes on to another transformer."""
        inputs = {"x": floats("count", self.shape.width)}
        return self._draft.call(f"{self._scope}.norm", Norm(self.shape.eps), inputs, self.norm, dimensions=COUNT)

    def prefill(self) -> list[Call]:
        """Calls that take many new rows of one sequence."""
        return self._calls("prefill", Block, "count", 1, {"count": self._up_to_capacity(256)})

    def _up_to_capacity(self, typical: int) -> Dimension:
        return Dimension(max(2, min(typical, self._capacity - 1)), self._capacity)

    def _calls(
        self,
        role: str,
        kind: type[Block],
        rows: str,
        sequences: int | str,
        dimensions: dict[str, Dimension],
        projected: bool = False,
    ) -> list[Call]:
        shape = self.shape
        layers = self._layers
        inputs = {
            "x": floats(rows, shape.width),
            "slots": ids(sequences),
            "positions": ids(sequences),
            "span": TensorSpec("uint8", ("span",)),  # only its size counts: how far the caches are read
        }
        if projected:
            inputs["projected"] = floats(rows, (shape.heads + 2 * shape.kv_heads) * shape.head_size)
            ((weights, cache),) = layers
            layers = [({key: name for key, name in weights.items() if not key.startswith(_PROJECTION)}, cache)]
        dimensions = dimensions | SLOTS | {"span": self._up_to_capacity(320)}
        block = kind(shape.activation, shape.eps)
        return [
            self._draft.call(f"{self._scope}.{role}", block, inputs, weights, state=cache, dimensions=dimensions)
            for weights, cache in layers
        ]


def seen_width(size: int) -> int:
    """Room for a mark on each id and on the pad code, in rows that stay aligned."""
    return (size // 16 + 1) * 16


def head(
    draft: Draft,
    name: str,
    shape: Shape,
    weights: Mapping[str, str | Rows],
    largest: int,
    decides: bool = False,
    *,
    ranks: bool = False,
) -> Call:
    """The call that draws from `x`. `largest` is the largest id that any channel of the decoder can give.

    A head that `decides` whether to stop is governed by the stop settings. One that `ranks` can draw in order of score.
    """
    inputs = {
        "x": floats(BATCH, shape.width),
        "controls": floats(BATCH, controls.COLUMNS + ranks),
        "seen": TensorSpec("uint8", ("slots", seen_width(largest))),
        "slots": ids(BATCH),
        "pairs": ids(BATCH, 2),
    }
    settings = controls.STOP_SETTINGS if decides else controls.SETTINGS
    tables = sum(key.startswith("feedback") for key in weights)
    adapter_eps = 1e-6 if "head_norm" in weights else None  # MOSS-TTS-Local fixes it, whatever its config says
    return draft.call(name, Head(shape.eps, tables, adapter_eps), inputs, weights, dimensions=SLOTS, pinnable=settings)

"""The calls that every decoder is put together from: an embedding, stacks of blocks, and heads."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..artifacts import controls
from ..artifacts.manifest import BATCH, Call, Dimension, Rows, TensorSpec
from .draft import SLOTS, Draft, floats, ids
from .layers import Shape
from .programs import Block, Embed, Head, StepBlock

COUNT = {"count": Dimension(typical=256, most=2**17)}


def embedding(draft: Draft, scope: str, tables: Sequence[Tensor], dtype: torch.dtype) -> tuple[Call, list[Rows]]:
    """Join one table for each column. Returns the call that embeds `rows`, and where each table now lies."""
    starts = list(accumulate((len(table) for table in tables), initial=0))
    weights = draft.add_weights(scope, {"table": torch.cat([table.to(dtype) for table in tables])})
    weights |= draft.add_weights(scope, {"offsets": torch.tensor(starts[:-1])})
    call = draft.call(scope, Embed(), {"rows": ids("count", len(tables))}, weights, dimensions=COUNT)
    return call, [
        Rows(weights["table"], start, start + len(table)) for start, table in zip(starts, tables, strict=False)
    ]


class Stack:
    """Layers of one shape with their caches. One compiled block serves them all."""

    def __init__(
        self,
        draft: Draft,
        scope: str,
        shape: Shape,
        layers: Iterable[Mapping[str, Tensor]],
        frequencies: Tensor,
        capacity: int,
    ) -> None:
        self._draft, self._scope, self._shape, self._capacity = draft, scope, shape, capacity
        shared = draft.add_weights(scope, {"frequencies": frequencies})
        self._layers = [
            (
                draft.add_weights(f"{scope}.{index}", layer, draft.dtype) | shared,
                draft.add_cache(f"{scope}.{index}", draft.options.dtype, shape.kv_heads, capacity, shape.head_size),
            )
            for index, layer in enumerate(layers)
        ]

    def step(self) -> list[Call]:
        """Calls that take one new row of each sequence in a batch."""
        return self._calls("step", StepBlock, BATCH, BATCH, {})

    def prefill(self) -> list[Call]:
        """Calls that take many new rows of one sequence."""
        return self._calls("prefill", Block, "count", 1, {"count": self._up_to_capacity(256)})

    def _up_to_capacity(self, typical: int) -> Dimension:
        return Dimension(max(2, min(typical, self._capacity - 1)), self._capacity)

    def _calls(
        self, role: str, kind: type[Block], rows: str, sequences: int | str, dimensions: dict[str, Dimension]
    ) -> list[Call]:
        inputs = {
            "x": floats(rows, self._shape.width),
            "slots": ids(sequences),
            "positions": ids(sequences),
            "span": TensorSpec("uint8", ("span",)),  # only its size counts: how far the caches are read
        }
        dimensions = dimensions | SLOTS | {"span": self._up_to_capacity(320)}
        block = kind(self._shape.activation, self._shape.eps)
        return [
            self._draft.call(f"{self._scope}.{role}", block, inputs, weights, state=cache, dimensions=dimensions)
            for weights, cache in self._layers
        ]


def seen_width(size: int) -> int:
    """Room for a mark on each id and on the pad code, in rows that stay aligned."""
    return (size // 16 + 1) * 16


def head(
    draft: Draft, name: str, shape: Shape, weights: Mapping[str, str | Rows], largest: int, prefix: str = ""
) -> Call:
    """The call that draws from `x`. `largest` is the size of the decoder's widest channel.

    The head takes the pinned settings whose names are `prefix` and a sampling setting.
    """
    inputs = {
        "x": floats(BATCH, shape.width),
        "controls": floats(BATCH, controls.COLUMNS),
        "seen": TensorSpec("uint8", ("slots", seen_width(largest))),
        "slots": ids(BATCH),
    }
    pins = draft.options.pinned
    pinned = {setting: pins[prefix + setting] for setting in controls.SETTINGS if prefix + setting in pins}
    return draft.call(name, Head(shape.eps, "feedback" in weights, pinned), inputs, weights, dimensions=SLOTS)

"""The calls that every decoder is put together from: an embedding, stacks of blocks, and heads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..artifacts import controls
from ..artifacts.errors import Error
from ..artifacts.manifest import BATCH, Call, Dimension, Rows, StateSpec, TensorSpec
from ..kernels.linear.matvec import matvec
from .draft import COUNT, SLOTS, Draft, floats, ids
from .layers import Shape
from .modules import roles
from .modules.attention import Cache
from .programs import Block, Definition, Embed, Head, Norm, StepBlock, apply
from .programs.masked import PackedBlock
from .programs.traced import TracedBlock, TracedHead
from .programs.transformer import BackboneHead, FirstStepBlock

_PACKED = {"sequences": Dimension(typical=2, most=64, gpu_only=True)}  # parts of prompts that share a call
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
    module = draft.replacement(scope)
    if module is not None:
        draft.superseded.add(parts[0].name)
        return roles.input_embedding(draft, scope, module, [len(table) for table in tables], tables[0].shape[1]), parts
    offsets = draft.add_weights(scope, {"offsets": torch.tensor([part.start for part in parts])})
    inputs = {"rows": ids("count", len(tables))}
    return draft.call(scope, Embed(), inputs, {"table": parts[0].name, **offsets}, dimensions=COUNT), parts


def plain_block(activation: str, eps: float, step: bool) -> Definition:
    return StepBlock(activation, eps) if step else Block(activation, eps)


def _first_block(activation: str, eps: float, step: bool) -> Definition:
    return FirstStepBlock(activation, eps)


@dataclass(frozen=True)
class Layer:
    """A layer of a `Stack`, with the block that runs it. A bare dictionary stands for `Layer(tensors)`."""

    tensors: Mapping[str, Tensor]  # stored in the model's dtype, and the matrices quantised if the build asks
    block: Callable[[str, float, bool], Definition] = plain_block  # given the activation, eps and whether it is a step
    exact: Mapping[str, Tensor] = field(default_factory=dict)  # small tensors that stay float32
    state: Mapping[str, TensorSpec] = field(default_factory=dict)  # what it keeps besides a growing KV cache
    kv_cache: bool = True  # whether it takes `keys` and `values` of the stack's capacity, and `span`
    rotary: bool = True  # whether it takes the stack's `frequencies`
    name: str | None = None  # of its programs, if not the stack's scope


class _Stored(NamedTuple):
    """A layer whose tensors are in the draft."""

    scope: str
    layer: Layer  # without its tensors, so that memory does not hold them twice
    weights: dict[str, str]
    cache: Cache
    packs: bool  # whether its prefill takes several sequences at once


class Stack:
    """Layers of one width, and the final norm. Layers with the same block and shapes share one compiled program.

    A layer may be a module. If the draft replaces the part `scope`, its modules are the layers and these go unread.
    `most_rows` limits a chunk of prefill to less than the `capacity` of the caches. `norm_dtype` is the final norm's,
    if not the model's. State is declared when `prefill` or `step` first needs it, so a `packed` stack has none.
    """

    def __init__(
        self,
        draft: Draft,
        scope: str,
        shape: Shape,
        layers: Iterable[Layer | Mapping[str, Tensor] | nn.Module],
        norm: Mapping[str, Tensor],
        frequencies: Tensor | None,
        capacity: int,
        *,
        most_rows: int | None = None,
        norm_dtype: torch.dtype | None = None,
    ) -> None:
        self.shape = shape
        self.norm = draft.add_weights(scope, norm, norm_dtype or draft.dtype)
        self._draft = draft
        self._scope = scope
        self._capacity = capacity
        self._most_rows = most_rows or capacity
        self._layers: list[_Stored] = []
        self._first_layer: Layer | None = None
        rope = draft.add_weights(scope, {} if frequencies is None else {"frequencies": frequencies})
        draft.superseded.update(rope.values())
        for index, given in enumerate(draft.replacements(scope) or layers):
            layer_scope = f"{scope}.{index}"
            if not isinstance(given, Layer | Mapping):
                self._layers.append(self._trace(layer_scope, given))
                continue
            layer = given if isinstance(given, Layer) else Layer(given)
            weights = draft.add_layer(layer_scope, layer.tensors)
            weights |= draft.add_weights(layer_scope, layer.exact, torch.float32)
            if layer.rotary:
                weights |= rope
            bare = replace(layer, tensors={}, exact={})
            cache = Cache(shape.kv_heads, shape.head_size)
            self._layers.append(_Stored(layer_scope, bare, weights, cache, layer.block is plain_block))
            if index == 0:
                self._first_layer = layer
        if not self._layers:
            raise Error(f"The recipe gives {scope} no layers. Give one or more.")

    def tabulate(self, inputs: Tensor) -> Tensor | None:
        """The first layer's q, k and v of each of these rows, if it is plain and so can look them up instead."""
        layer = self._first_layer
        if layer is None or layer.block is not plain_block or not self._draft.options.tabulate_qkv:
            return None
        tensors = {**layer.tensors, **layer.exact}
        projection = {name: tensor.float() for name, tensor in tensors.items() if name.startswith(_PROJECTION)}
        return apply(matvec, projection, "qkv", inputs.float(), "norm1", eps=self.shape.eps)

    def prefill(self) -> list[Call]:
        """Calls that take many new rows of one sequence, or on a GPU, if the layers are plain, of several."""
        return [self._call(stored, "prefill", step=False) for stored in self._layers]

    def step(self, *, projected: bool = False) -> list[Call]:
        """Calls that take one new row of each sequence in a batch; if `projected`, with its tabulated q, k and v."""
        if not projected:
            return [self._call(stored, "step", step=True) for stored in self._layers]
        first, *later = self._layers
        weights = {key: name for key, name in first.weights.items() if not key.startswith(_PROJECTION)}
        layer = replace(first.layer, block=_first_block) if later else first.layer
        looked_up = self._call(first._replace(layer=layer, weights=weights), "table_step", step=True, projected=True)
        return [looked_up, *(self._call(stored, "step", step=True) for stored in later)]

    def packed(self, count: Dimension, bounds: Dimension) -> list[Call]:
        """Calls that take `count` rows of whole sequences, end to end, in which every row sees its whole sequence."""
        if any(stored.layer.block is not plain_block for stored in self._layers):
            raise Error(f"Only plain layers can be packed, and {self._scope} has others. Call those with `draft.call`.")
        shape = self.shape
        block = PackedBlock(shape.activation, shape.eps, shape.kv_heads)
        inputs = {"x": floats("count", shape.width), "sequences": ids("count"), "starts": ids("bounds")}
        dimensions = {"count": count, "bounds": bounds}
        return [
            self._draft.call(f"{self._scope}.packed", block, inputs, stored.weights, dimensions=dimensions)
            for stored in self._layers
        ]

    def finish(self) -> Call:
        """The final norm by itself, for a hidden state that goes on to another transformer."""
        inputs = {"x": floats("count", self.shape.width)}
        return self._draft.call(f"{self._scope}.norm", Norm(self.shape.eps), inputs, self.norm, dimensions=COUNT)

    def _trace(self, scope: str, module: nn.Module) -> _Stored:
        traced = roles.block(self._draft, scope, module, self.shape.width, self._capacity)
        layer = Layer({}, lambda activation, eps, step: TracedBlock(traced.graph, step))
        return _Stored(scope, layer, traced.weights, traced.cache, not traced.reads_positions)

    def _call(self, stored: _Stored, role: str, *, step: bool, projected: bool = False) -> Call:
        shape = self.shape
        layer = stored.layer
        rows = BATCH if step else "count"
        packs = not step and stored.packs
        sequences = ids(BATCH if step else "sequences" if packs else 1)
        inputs = {"x": floats(rows, shape.width), "slots": sequences, "positions": sequences}
        dimensions: dict[str, Dimension] = {}
        if not step:
            count = Dimension(256, self._most_rows)
            dimensions["count"] = self._within_cache(count) if layer.kv_cache else count
        dimensions |= SLOTS
        if packs:
            dimensions |= _PACKED
        if layer.kv_cache:
            inputs["span"] = TensorSpec("uint8", ("span",))  # only its size counts: how far the caches are read
            dimensions["span"] = self._within_cache(Dimension(320, self._capacity))
        if projected:
            inputs["projected"] = floats(rows, (shape.heads + 2 * shape.kv_heads) * shape.head_size)
        block = layer.block(shape.activation, shape.eps, step)
        name = f"{layer.name or self._scope}.{role}"
        return self._draft.call(name, block, inputs, stored.weights, state=self._state(stored), dimensions=dimensions)

    def _state(self, stored: _Stored) -> dict[str, str]:
        """Declare a layer's state, if that is yet to be done, and return the name of each part."""
        specs = dict(stored.layer.state)
        if stored.layer.kv_cache:
            size = ("slots", stored.cache.kv_heads, self._capacity, stored.cache.head_size)
            cache = StateSpec(self._draft.options.dtype, size, "growing")
            specs = {"keys": cache, "values": cache, **specs}
        for key, spec in specs.items():
            self._draft.state.setdefault(f"{stored.scope}.{key}", spec)
        return {key: f"{stored.scope}.{key}" for key in specs}

    def _within_cache(self, dimension: Dimension) -> Dimension:
        """Kernels are tuned by running them at the typical size, which must therefore fit the cache."""
        return Dimension(max(2, min(dimension.typical, self._capacity - 1)), min(dimension.most, self._capacity))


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
    of_backbone: int = 0,
    penalised: bool = True,
    module: nn.Module | None = None,
) -> Call:
    """The call that draws from `x`. `largest` is the largest id that any channel of the decoder can give.

    A head that `decides` whether to stop is governed by the stop settings. One that `ranks` can draw in order of score.
    With `of_backbone`, the backbone's width, it draws from `hidden`. Unless it is `penalised`, no penalty is pinned.
    A `module`, or the draft's replacement of `name`, stands for all of `weights` between the final norm and the logits.
    """
    source = "hidden" if of_backbone else "x"
    width = of_backbone or shape.width
    inputs = {
        source: floats(BATCH, width),
        "controls": floats(BATCH, controls.COLUMNS + 1 if ranks else controls.COLUMNS),
        "seen": TensorSpec("uint8", ("slots", seen_width(largest))),
        "slots": ids(BATCH),
        "pairs": ids(BATCH, 2),
    }
    settings = controls.STOP_SETTINGS if decides else controls.SETTINGS if penalised else controls.SETTINGS[:3]
    tables = sum(key.startswith("feedback") for key in weights)
    adapter_eps = 1e-6 if "head_norm" in weights else None  # MOSS-TTS-Local fixes it, whatever its config says
    definition: Definition = (BackboneHead if of_backbone else Head)(shape.eps, tables, adapter_eps)
    replacement = draft.replacement(name)
    module = module if replacement is None else replacement
    if module is not None:
        graph, weights = roles.head(draft, name, module, weights, source, width, shape.eps, quantised=not decides)
        definition = TracedHead(graph, True, tables)
    return draft.call(name, definition, inputs, weights, dimensions=SLOTS, pinnable=settings)

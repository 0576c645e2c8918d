"""The calls that causal codecs are put together from: lookups, projections and windowed transformers."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from msgspec import structs
from torch import Tensor

from ...artifacts.manifest import Call, Dimension, StateSpec
from ..draft import SLOTS, Draft, floats, ids
from ..programs import Project, WindowBlock
from ..stacks import embedding

TOKENS = {"count": Dimension(typical=64, most=2**15)}
SEQUENCES = {"sequences": Dimension(typical=16, most=64, gpu_only=True)}  # each has an equal share of the rows
PLACES = dict.fromkeys(("slots", "positions"), ids("sequences"))
LONGEST_RING = 2**15
WIDEST = 2**14
_MOST_FRAMES = 256  # of a call, if the codec has no convolutions, which take fewer


@dataclass(frozen=True)
class Window:
    """The attention of a codec's transformer."""

    heads: int
    frequencies: Tensor  # of RoPE, [head size / 2]
    tokens: int  # a frame
    length: int  # the tokens that a query sees, its own included
    max_chunk: int  # frames a call


def add_split_lookup(draft: Draft, tables: Sequence[Tensor], projections: Sequence[Tensor]) -> None:
    """Add `codec.lookup` for a quantiser that has one output projection for its first table, and one for the others.

    They are folded into the tables. A final row of zeros leaves a codebook out.
    """
    latents = [
        F.pad(table.double() @ projections[min(k, 1)].double().T, (0, 0, 0, 1)) for k, table in enumerate(tables)
    ]
    lookup, _ = embedding(draft, "codec.lookup", latents, torch.float32)
    draft.routines["codec.lookup"] = [lookup]


def project(
    draft: Draft, scope: str, weight: Tensor, bias: Tensor | None = None, rows: Mapping[str, Dimension] = TOKENS
) -> Call:
    """An affine map of `x`, viewed as rows of the weight's width. One compiled program serves every size."""
    tensors = {"weight": weight, "bias": torch.zeros(len(weight)) if bias is None else bias}
    inputs = {"x": floats("count", "in"), "weight": floats("out", "in"), "bias": floats("out")}
    sizes = {**rows, "in": Dimension(256, WIDEST), "out": Dimension(512, WIDEST)}
    weights = draft.add_weights(scope, tensors, torch.float32)
    return draft.call("codec.project", Project(), inputs, weights, dimensions=sizes, width=weight.shape[1])


def window_blocks(
    draft: Draft, scope: str, layers: Iterable[Mapping[str, Tensor]], window: Window, block: WindowBlock
) -> list[Call]:
    """A causal transformer, whose keys and values lie in rings."""
    size = 2 * len(window.frequencies)
    constants = {"frequencies": window.frequencies, "clock": torch.tensor([window.tokens, window.length])}
    shared = draft.add_weights(scope, constants)
    # The ring is written before it is read, so it holds the first query's whole window and the rest of the chunk.
    capacity = window.length - 1 + window.max_chunk * window.tokens
    ring = floats("slots", window.heads, "capacity", size)
    state = StateSpec("float32", ("slots", window.heads, capacity, size), "ring", window.tokens)
    most = max(SEQUENCES["sequences"].most, min(_MOST_FRAMES, TOKENS["count"].most // window.tokens))
    sequences = {"sequences": structs.replace(SEQUENCES["sequences"], most=most)}
    sizes = TOKENS | sequences | SLOTS | {"capacity": Dimension(1200, LONGEST_RING)}
    calls = []
    for index, layer in enumerate(layers):
        width = len(layer["norm1"])
        inputs = {"x": floats("count", width), **PLACES, "keys": ring, "values": ring}
        weights = draft.add_weights(f"{scope}.{index}", layer, torch.float32) | shared
        cache = {name: f"{scope}.{index}.{name}" for name in ("keys", "values")}
        draft.state.update(dict.fromkeys(cache.values(), state))
        calls.append(draft.call("codec.block", block, inputs, weights, state=cache, dimensions=sizes, width=width))
    return calls


def fingerprint(first_codebook: Tensor) -> str:
    """Every model has the first codebook, so bundles that share a codec agree on this."""
    content = b"" if first_codebook.is_meta else first_codebook.float().numpy().tobytes()
    return hashlib.sha256(content).hexdigest()

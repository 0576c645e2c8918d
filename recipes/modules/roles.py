"""How a module is called in each place that it can take, and the calls that it becomes.

But for a conditioner, it takes and gives [1, rows, ...]: one sequence, as in training.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...artifacts.errors import Error
from ...artifacts.manifest import BATCH, Call, Rows
from ...kernels.linear.matvec import normalise
from ..draft import COUNT, Draft, floats, ids
from ..programs.traced import Traced
from ..programs.tracing import spec_of
from .attention import Cache, use_caches
from .checking import check_graph, check_no_counting, check_no_reaching
from .exporting import ATTENTION, Forward, Tensors, export
from .fusing import fuse
from .lines import ModuleFaultError, cause_of, raised_at
from .loading import note_used
from .storing import Stored
from .values import in_order

_TRIAL_ROWS = 5
_MOST_BATCH = 4096
_CONDITIONER_OUTPUTS = ("added", "prefix")


class BlockGraph(NamedTuple):
    """A block whose weights are in the draft."""

    graph: str
    weights: dict[str, str]
    cache: Cache
    reads_positions: bool


def block(draft: Draft, scope: str, module: nn.Module, width: int, capacity: int) -> BlockGraph:
    """`forward(x)`, or `forward(x, positions)`, for sequences of up to `capacity` rows."""
    with _naming(module, scope):
        count = min(_TRIAL_ROWS, capacity)
        inputs = {"x": _noise(count, width)}
        forward = partial(_on_rows, width=width)
        if "positions" in inspect.signature(module.forward).parameters:
            inputs["positions"] = torch.arange(count)
            last = inputs | {"positions": inputs["positions"] + capacity - count}
            _run(module, forward, last, f"at the last of its {capacity} positions")
        stored, cache = _trace(draft, scope, module, forward, inputs, capacity, attends=True)
        if cache is None:
            raise ModuleFaultError("a block must call F.scaled_dot_product_attention, or framekiln's Attention.")
    return BlockGraph(stored.graph, stored.add_to(draft, scope), cache, "positions" in stored.inputs)


def adapter(draft: Draft, name: str, module: nn.Module, width: int, out: int | None = None) -> Call:
    """The call that takes a step's `x` of this width through a module. `out` is the width that it must give."""
    with _naming(module, name):
        inputs = {"x": _noise(_TRIAL_ROWS, width)}
        stored, _ = _trace(draft, name, module, partial(_on_rows, width=out), inputs, _MOST_BATCH)
    return draft.call(name, Traced(stored.graph, True), {"x": floats(BATCH, width)}, stored.add_to(draft, name))


def tabulate(module: nn.Module, table: Tensor) -> Tensor:
    """What an adapter gives for each row of a table."""
    with _naming(module, "an adapter"):
        note_used((*module.parameters(), *module.buffers()))
        return _run(module, _on_rows, {"x": table.float()}, "on the rows of a table")["x"]


def input_embedding(draft: Draft, name: str, module: nn.Module, columns: Sequence[int], width: int) -> Call:
    """The call that embeds `rows` by a module. `columns` has the number of ids that each column takes."""
    with _naming(module, name):
        rows = torch.tensor([[(size - 1) * row // (_TRIAL_ROWS - 1) for size in columns] for row in range(_TRIAL_ROWS)])
        forward = partial(_on_rows, width=width)
        _run(module, forward, {"rows": rows}, f"on the largest ids of its columns, {[size - 1 for size in columns]}")
        stored, _ = _trace(draft, name, module, forward, {"rows": rows}, COUNT["count"].most)
    inputs = {"rows": ids("count", len(columns))}
    return draft.call(name, Traced(stored.graph, False), inputs, stored.add_to(draft, name), dimensions=COUNT)


def head(
    draft: Draft,
    name: str,
    module: nn.Module,
    weights: Mapping[str, str | Rows],
    source: str,
    width: int,
    eps: float,
    *,
    quantised: bool,
) -> tuple[str, dict[str, str | Rows]]:
    """The graph from the input `source` through the final norm and a module, and all the weights of its head.

    Of a built-in head's `weights`, the norm and the tables of feedback stay. A `head` gives the number of logits.
    """
    draft.superseded.update(bound if isinstance(bound, str) else bound.name for bound in weights.values())
    scope = draft.numbered(name)
    norm = {key: draft.weight(weights[key]).float() for key in ("norm", "norm_bias") if key in weights}
    size = len(draft.weight(weights["head"])) if "head" in weights else None

    def forward(module: nn.Module, inputs: Tensors) -> dict[str, Tensor]:
        x = inputs[source][None]
        x = normalise(x, norm["norm"], norm.get("norm_bias"), eps) if norm else x.clone()
        return {"logits": _rows_of(module(x), x, size)}

    with _naming(module, scope):
        stored, _ = _trace(draft, scope, module, forward, {source: _noise(_TRIAL_ROWS, width)}, _MOST_BATCH)
    feedback = {key: bound for key, bound in weights.items() if key.startswith("feedback")}
    return stored.graph, {**stored.add_to(draft, scope, quantised=quantised), **feedback}


def conditioner(draft: Draft, module: nn.Module, size: int, speakers: Sequence[str]) -> Call:
    """The call that turns a request's speaker and vector into what is added to the rows, or put before them.

    `forward` takes `speaker` int64 [1] if there are `speakers`, and `conditioning` [1, size] if there is a size. It
    gives `added` [1, width], or a dictionary of that and `prefix` [rows, width]. It runs once a request, in float32.
    """
    name = "conditioner"
    inputs = {"conditioning": _noise(1, size)} if size else {}
    if speakers:
        inputs["speaker"] = torch.tensor([len(speakers) - 1])
    with _naming(module, name):
        if not inputs:
            raise ModuleFaultError("it has nothing to take. Give the size of its vector, or its speakers.")
        if speakers:
            _run(module, _on_request, inputs, f"for the last of its {len(speakers)} speakers")
        stored, _ = _trace(draft, name, module, _on_request, inputs, None)
    specs = {key: spec_of(tensor) for key, tensor in inputs.items()}
    return draft.call(name, Traced(stored.graph, False), specs, draft.add_weights(name, stored.weights))


@contextmanager
def _naming(module: object, part: str) -> Iterator[None]:
    """Put a module in float32 and in evaluation mode, and say which module a fault is of."""
    if not isinstance(module, nn.Module):
        raise Error(f"The recipe gives a {type(module).__name__} as {part}. Give a torch.nn.Module.")
    try:
        with torch.no_grad():
            module.float().eval()
            yield
    except ModuleFaultError as fault:
        raise Error(f"Cannot build {type(module).__name__} as {part}: {fault}") from fault


def _trace(
    draft: Draft,
    scope: str,
    module: nn.Module,
    forward: Forward,
    inputs: Tensors,
    most_rows: int | None,
    *,
    attends: bool = False,
) -> tuple[Stored, Cache | None]:
    """A module's graph, checked against the module unless there are no values to check it with."""
    wanted = _run(module, forward, inputs, "on a trial input")
    outputs, unused, read = export(module, forward, inputs, most_rows)
    note_used((*read, *module.parameters()))  # any of those that it does not read are named next
    draft.unused += [f"{scope}.{name}" for name in unused]
    values = in_order(outputs.values())
    cache = use_caches(values) if attends else None
    for value in values:
        if value.op == ATTENTION:
            raise ModuleFaultError("only a block has the caches that Attention needs.", value.line)
    check_no_counting(values)
    fuse(outputs.values())
    stored = Stored(outputs)
    if not any(tensor.is_meta for tensor in inputs.values()):
        check_graph(stored, cache, inputs, wanted, rows_alone=most_rows is not None)
    check_no_reaching(values)
    return stored, cache


def _run(module: nn.Module, forward: Forward, inputs: Tensors, when: str) -> dict[str, Tensor]:
    try:
        return forward(module, inputs)
    except ModuleFaultError:
        raise
    except Exception as error:  # a user's code can fail in any way
        given = " and ".join(inputs)
        raise ModuleFaultError(f"given {given}, it fails {when} ({cause_of(error)}).", raised_at(error)) from error


def _on_rows(module: nn.Module, inputs: Tensors, width: int | None = None) -> dict[str, Tensor]:
    """The copies let it work in place."""
    named = {name: rows[None].clone() for name, rows in inputs.items()}
    first = named.pop("x" if "x" in named else "rows")
    return {"x": _rows_of(module(first, **named), first, width)}


def _rows_of(result: object, given: Tensor, width: int | None) -> Tensor:
    fits = isinstance(result, Tensor) and result.dim() == 3 and result.shape[:2] == given.shape[:2]
    if not (isinstance(result, Tensor) and fits and width in (None, result.shape[2])):
        found = list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
        wanted = f"[1, {given.shape[1]}, {width or 'width'}]"
        raise ModuleFaultError(f"for {list(given.shape)} it must give a tensor {wanted}, and gives {found}.")
    return result[0].float()


def _on_request(module: nn.Module, inputs: Tensors) -> dict[str, Tensor]:
    result = module(**{name: tensor.clone() for name, tensor in inputs.items()})
    results = result if isinstance(result, Mapping) else {"added": result}
    known = all(name in _CONDITIONER_OUTPUTS and isinstance(rows, Tensor) for name, rows in results.items())
    if not results or not known:
        raise ModuleFaultError("it must give a tensor, or a dictionary of the tensors `added` and `prefix`, or of one.")
    return {name: results[name].float() for name in _CONDITIONER_OUTPUTS if name in results}


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))

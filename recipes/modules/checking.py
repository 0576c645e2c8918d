"""A graph held to the module that it came from, with the real weights in float32.

The module takes a whole sequence. The graph must give the same for it, and for each of its rows alone, as steps do.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...kernels.ops import DEFINITIONS
from ..programs.traced import Traced, TracedBlock
from .attention import Cache
from .lines import ModuleFaultError, cause_of
from .storing import Stored
from .values import Value

Tensors = Mapping[str, Tensor]
_BOUND = 1e-4  # relative, as between compiled and eager programs in float32
_ROUNDING = 1e-6  # of a residual stream, beside which a block's own part may be small
_COUNTS_ROWS = (
    "it numbers its rows from 0, and a call may begin anywhere in a sequence. In a block, take `positions` as an "
    "argument; to pick from each row, use gather."
)
_ROWS_MEET = (
    "a row's result depends on the other rows or on how many there are, and steps bring them one at a time. In a "
    "block, attend by F.scaled_dot_product_attention(..., is_causal=True)."
)


def check_no_counting(values: list[Value]) -> None:
    """Refuse a range, or the start of a table, as long as the rows. Its effect may begin after the trial's."""
    for value in values:
        cuts_table = value.op.startswith(("aten.slice.", "aten.narrow.")) and isinstance(value.args[0], Tensor)
        counts = cuts_table or value.op.startswith(("aten.arange.", "aten.linspace."))
        if counts and _formulas(value):
            raise ModuleFaultError(_COUNTS_ROWS, value.line)


def check_no_reaching(values: list[Value]) -> None:
    """Refuse the ways for rows to meet that a trial of a few rows may not show, as with a dilated convolution."""
    for value in values:
        if _reaches(value):
            raise ModuleFaultError(_ROWS_MEET, value.line)


def _reaches(value: Value) -> bool:
    """Whether it pads, drops, rolls or convolves the rows, or makes one result of them all."""
    if value.shape is None or not any(map(_formulas, value.operands())):
        return False
    if not _formulas(value):
        return not value.op.startswith("aten.new_")
    if value.op.startswith("aten.roll."):
        return not value.args[2] or any(isinstance(value.shape[axis], str) for axis in value.args[2])
    if value.op.startswith("aten.conv") and isinstance(value.args[1], Tensor):
        taps = value.args[1].shape[2:]
        return any(isinstance(size, str) and n > 1 for size, n in zip(value.shape[-len(taps) :], taps, strict=True))
    return any(re.search("[+-]", formula) for formula in _formulas(value))


def _formulas(value: Value) -> list[str]:
    """Its sizes that follow from the number of rows."""
    return [size for size in value.shape or () if isinstance(size, str)]


def check_graph(stored: Stored, cache: Cache | None, inputs: Tensors, wanted: Tensors, *, rows_alone: bool) -> None:
    """`wanted` is what the module gives for `inputs`."""
    if not all(output.isfinite().all() for output in wanted.values()):
        raise ModuleFaultError("it gives NaN or infinity for a trial input. Check that its parameters are loaded.")
    definition = (TracedBlock if cache else Traced)(stored.graph, False)
    count = len(next(iter(inputs.values())))
    fixed = stored.weights
    if cache:
        size = (2, cache.kv_heads, count, cache.head_size)
        fixed |= {name: torch.full(size, torch.nan) for name in TracedBlock.writes}
        fixed |= {"slots": torch.tensor([1]), "span": torch.empty(count, dtype=torch.uint8)}

    def tensors(start: int, stop: int) -> Tensors:
        return fixed | {name: rows[start:stop] for name, rows in inputs.items()} | {"positions": torch.tensor([start])}

    def agrees(start: int, stop: int, rows: slice) -> bool:
        base = inputs["x"][rows] if cache else 0.0
        found = definition(DEFINITIONS, tensors(start, stop))
        return all(_close(ours, theirs[rows], base) for ours, theirs in zip(found, wanted.values(), strict=True))

    whole = _results(definition, stored, tensors(0, count))
    if not agrees(0, count, slice(None)):
        raise ModuleFaultError(
            "its trace gives other results than it does itself. It may keep something between calls, or compute with "
            "something other than torch's tensors; a trace holds such numbers fixed."
        )
    for row in range(count if rows_alone else 0):
        alone = _results(definition, stored, tensors(row, row + 1))
        if not agrees(row, row + 1, slice(row, row + 1)):
            nodes = zip(stored.lines, alone, whole, strict=True)
            parted = (line for line, one, every in nodes if _differs(one, every, row, count))
            raise ModuleFaultError(_ROWS_MEET, next(parted, ""))


def _results(definition: Traced, stored: Stored, tensors: Tensors) -> list[Any]:
    results: list[Any] = []
    try:
        results.extend(definition.results(DEFINITIONS, tensors))
    except (RuntimeError, IndexError, ValueError) as error:
        cause = f"its trace fails on another number of rows ({cause_of(error)}). It must take any, one included."
        raise ModuleFaultError(cause, stored.lines[len(results)]) from error
    return results


def _close(found: Tensor, wanted: Tensor, base: Tensor | float = 0.0) -> bool:
    if found.shape != wanted.shape:
        return False
    return bool((found - wanted).norm() <= _BOUND * (wanted - base).norm() + _ROUNDING * wanted.norm())


def _differs(alone: object, whole: object, row: int, count: int) -> bool:
    """Whether a node's result for one row is not that row's part of its result for all of them."""
    if not (isinstance(alone, Tensor) and isinstance(whole, Tensor)) or alone.is_complex():
        return False
    axes = [axis for axis, sizes in enumerate(zip(alone.shape, whole.shape, strict=False)) if sizes[0] != sizes[1]]
    if alone.dim() != whole.dim() or len(axes) > 1:
        return True
    if axes and whole.shape[axes[0]] != count:  # the rows are merged with another dimension
        return False
    part = whole.narrow(axes[0], row, 1) if axes else whole
    return not _close(alone.double().nan_to_num(0.0, 1.0, -1.0), part.double().nan_to_num(0.0, 1.0, -1.0))

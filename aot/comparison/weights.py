"""Whether two bundles hold the same model's weights, whatever precision each keeps them in."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...artifacts.bundle import WEIGHTS, Bundle
from ...artifacts.manifest import Plan, Rows
from ...kernels.linear.operands import Weight
from ...runtime.execution.weights import WeightReader

_SAME_DTYPE = 1e-5  # of a table that another machine derived
_INT8_NOISE = 0.35  # in steps; rounding to the nearest has a root mean square of 0.29
_ROWS = 1024  # that are converted at a time


class WeightChange(NamedTuple):
    """Of the decoder's tensors. `changed` counts those that differ by more than rounding accounts for."""

    compared: int
    changed: int
    largest: float = 0.0  # the relative change of the one that changed most
    name: str = ""


class _Bound(NamedTuple):
    values: str | Rows
    scale: str | Rows | None


def compare_weights(before: Bundle, after: Bundle) -> WeightChange | None:
    """None if the two are not made of the same calls, as when a layer was added."""
    plans = [bundle.manifest.plan for bundle in (before, after)]
    old, new = (dict(_bindings(plan)) for plan in plans)
    if old.keys() != new.keys():
        return None
    pairs = dict.fromkeys((old[place], new[place]) for place in old)
    if old == new and before.manifest.files[WEIGHTS] == after.manifest.files[WEIGHTS]:
        return WeightChange(len(pairs), 0)
    read_old, read_new = (WeightReader(bundle, torch.device("cpu")) for bundle in (before, after))
    dtypes = {getattr(torch, plan.dtype) for plan in plans}
    rounding = max(torch.finfo(dtype).eps for dtype in dtypes) if len(dtypes) > 1 else _SAME_DTYPE
    changes = []
    for ours, theirs in pairs:
        first = _read(read_old, ours)
        second = _read(read_new, theirs)
        if first.values.shape != second.values.shape:
            return None
        change = _change(first, second, rounding)
        if change:
            changes.append((change, ours.values if isinstance(ours.values, str) else ours.values.name))
    return WeightChange(len(pairs), len(changes), *max(changes, default=(0.0, "")))


def _bindings(plan: Plan) -> Iterator[tuple[tuple[str, int, str], _Bound]]:
    """Each weight by its place in the calls, since a quantised head is stored under another name than a plain one."""
    for routine, calls in plan.routines.items():
        for index, call in enumerate(() if routine.startswith("codec.") else calls):
            inputs = plan.programs[call.program].inputs
            scales: Mapping[str, str] = {key: f"{key}_scale" for key in call.weights if inputs[key].dtype == "int8"}
            for key, bound in call.weights.items():
                if key not in scales.values():
                    yield (routine, index, key), _Bound(bound, call.weights.get(scales.get(key, "")))


def _read(read: WeightReader, bound: _Bound) -> Weight:
    def tensor(part: str | Rows) -> Tensor:
        return read(part) if isinstance(part, str) else read(part.name)[part.start : part.stop]

    values = torch.atleast_2d(tensor(bound.values))
    return Weight(values) if bound.scale is None else Weight(values, "int8", tensor(bound.scale))


def _change(old: Weight, new: Weight, rounding: float) -> float:
    """The relative change, or 0 if it is within `rounding` and what quantising adds."""
    squared_distance = 0.0
    squared_size = 0.0
    for start in range(0, len(old.values), _ROWS):
        first, second = (_dequantised(weight, slice(start, start + _ROWS)) for weight in (old, new))
        if not torch.equal(first, second):
            squared_distance += (second - first).norm().item() ** 2
        squared_size += first.norm().item() ** 2
    distance = math.sqrt(squared_distance)
    size = math.sqrt(squared_size)
    allowed = rounding * size
    if (old.format, old.dtype) != (new.format, new.dtype):
        steps = sum(weight.scale.float().norm().item() for weight in (old, new) if weight.scale is not None)
        allowed += _INT8_NOISE * steps * math.sqrt(old.values.shape[1])
    if not math.isfinite(distance):
        return math.inf
    return 0.0 if distance <= allowed else distance / (size or distance)


def _dequantised(weight: Weight, rows: slice) -> Tensor:
    values = weight.values[rows].float()
    return values if weight.scale is None else values * weight.scale[rows, None].float()

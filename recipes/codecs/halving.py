"""A float32 codec with its transformers in half precision.

Their matrices and rings are nearly all of a codec's memory and work. The residual stream, the norms, the quantiser and
whatever lies between two transformers stay float32.
"""

from collections.abc import Mapping

import torch
from msgspec import structs
from torch import Tensor

from ...artifacts.manifest import DType, Plan, Program

_KIND = "WindowBlock"
_HALVED = ("qkv", "out", "up", "down", "keys", "values")


def can_halve(plan: Plan) -> bool:
    return plan.codec is not None and any(program.kind == _KIND for program in plan.programs.values())


def halved(plan: Plan, weights: Mapping[str, Tensor], dtype: DType) -> tuple[Plan, dict[str, Tensor]]:
    """A new plan and its weights. Those that do not change are shared."""
    assert plan.codec is not None
    programs = {name: _halved(program, dtype) for name, program in plan.programs.items() if program.kind == _KIND}
    calls = [call for routine in plan.routines.values() for call in routine if call.program in programs]
    matrices = {bound for call in calls for key, bound in call.weights.items() if key in _HALVED}
    rings = {name: structs.replace(plan.state[name], dtype=dtype) for call in calls for name in call.state.values()}
    cast = {name: weight.to(getattr(torch, dtype)) if name in matrices else weight for name, weight in weights.items()}
    codec = structs.replace(plan.codec, dtype=dtype)
    return structs.replace(plan, codec=codec, programs=plan.programs | programs, state=plan.state | rings), cast


def _halved(program: Program, dtype: DType) -> Program:
    changed = {name: structs.replace(spec, dtype=dtype) for name, spec in program.inputs.items() if name in _HALVED}
    return structs.replace(program, inputs=program.inputs | changed)

"""A float32 codec with its largest products in half precision: its transformers, and a snake decoder's convolutions.

Their matrices and rings are nearly all of a codec's memory and work. The residual stream, the norms, the quantiser and
every other layer stay float32.
"""

from collections.abc import Mapping

import torch
from msgspec import structs
from torch import Tensor

from ...artifacts.manifest import Call, DType, Plan, Program, TensorSpec
from ..programs import trace

_BLOCK = ("qkv", "out", "up", "down", "keys", "values")
_HALVED = {  # the inputs, by the kind of program
    "WindowBlock": _BLOCK,
    "SwigluWindowBlock": _BLOCK,
    "ConvNextBlock": ("up", "down"),
    "SnakeConvolution": ("wide",),
    "SnakeSamples": ("wide",),
    "SnakeUnit": ("wide", "pointwise"),
}


def can_halve(plan: Plan) -> bool:
    return plan.codec is not None and any(program.kind in _HALVED for program in plan.programs.values())


def halved(plan: Plan, weights: Mapping[str, Tensor], dtype: DType) -> tuple[Plan, dict[str, Tensor]]:
    """A new plan and its weights. Those that do not change are shared.

    A half-precision product is compiled for the size of its matrix, so a program that served many sizes becomes one
    for each.
    """
    assert plan.codec is not None
    forms: dict[str, dict[str, Program]] = {}
    state = dict(plan.state)
    cast = dict(weights)

    def halve(call: Call) -> Call:
        program = plan.programs[call.program]
        if program.kind not in _HALVED:
            return call
        sizes: dict[str, int] = {}
        for key in _HALVED[program.kind]:
            if key in call.state:
                state[call.state[key]] = structs.replace(plan.state[call.state[key]], dtype=dtype)
                continue
            stored = str(call.weights[key])
            cast[stored] = weights[stored].to(getattr(torch, dtype))
            pairs = zip(program.inputs[key].shape, weights[stored].shape, strict=True)
            sizes |= {name: size for name, size in pairs if isinstance(name, str)}
        name = f"{call.program}.{'x'.join(map(str, sizes.values()))}" if sizes else call.program
        forms.setdefault(call.program, {})[name] = _halved(program, dtype, sizes)
        return structs.replace(call, program=name)

    routines = {name: [halve(call) for call in calls] for name, calls in plan.routines.items()}
    programs: dict[str, Program] = {}
    for name, program in plan.programs.items():
        programs |= forms.get(name, {name: program})
    codec = structs.replace(plan.codec, dtype=dtype)
    return structs.replace(plan, codec=codec, programs=programs, routines=routines, state=state), cast


def _halved(program: Program, dtype: DType, sizes: Mapping[str, int]) -> Program:
    """`sizes` are those of its dynamic dimensions that become fixed."""
    inputs = {}
    for name, spec in program.inputs.items():
        shape = tuple(sizes.get(size, size) if isinstance(size, str) else size for size in spec.shape)
        inputs[name] = TensorSpec(dtype if name in _HALVED[program.kind] else spec.dtype, shape)
    dimensions = {name: dimension for name, dimension in program.dimensions.items() if name not in sizes}
    changed = structs.replace(program, inputs=inputs, dimensions=dimensions)
    return structs.replace(changed, results=trace(changed).results) if sizes else changed

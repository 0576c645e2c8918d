"""From a program's record in the manifest to the function that it stands for."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ...artifacts.manifest import BATCH, Program
from ...kernels.ops import DEFINITIONS, Ops
from . import codec, hybrid, masked, transformer
from .base import Definition

KINDS: dict[str, type[Definition]] = {
    name: kind
    for module in (transformer, hybrid, masked, codec)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Definition)
}


def definition_of(program: Program) -> Definition:
    return KINDS[program.kind](**program.config)


def function(program: Program, ops: Ops) -> Callable[[Sequence[Tensor]], tuple[Tensor, ...]]:
    """The program as a function of its inputs in order."""
    definition = definition_of(program)
    return lambda inputs: definition(ops, dict(zip(program.inputs, inputs, strict=True)))


def example_inputs(program: Program, batch: int | None, device: torch.device) -> list[Tensor]:
    """Zeros for each input, with every dynamic dimension at its typical size."""
    sizes = {name: dimension.typical for name, dimension in program.dimensions.items()} | {BATCH: batch or 1}
    examples = []
    for spec in program.inputs.values():
        shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
        examples.append(torch.zeros(shape, dtype=getattr(torch, spec.dtype), device=device))
    return examples


def ops_used(program: Program) -> set[str]:
    """The names of the operators that a program calls, found by running it on tensors that have only shapes."""
    used: set[str] = set()

    def call(name: str, *arguments: object, **options: object) -> object:
        used.add(name)
        return getattr(DEFINITIONS, name)(*arguments, **options)

    recording = Ops._make(partial(call, name) for name in Ops._fields)
    function(program, recording)(example_inputs(program, None, torch.device("meta")))
    return used

"""From a program's record in the manifest to the function that it stands for.

A program's kind is `MODULE:CLASS`. The built-in definitions go by their bare names, wherever their code lies.
"""

import pkgutil
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import BATCH, Program
from ...kernels.ops import Ops
from . import codec, conditioning, hybrid, masked, traced, transformer
from .base import Definition

KINDS: dict[str, type[Definition]] = {
    name: kind
    for module in (transformer, hybrid, masked, codec, conditioning, traced)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Definition)
}


def kind_of(definition: Definition) -> str:
    """The name under which a manifest records a definition, and a compile process finds it again."""
    kind = type(definition)
    if KINDS.get(kind.__name__) is kind:
        return kind.__name__
    name = f"{kind.__module__}:{kind.__qualname__}"
    if kind.__module__ == "__main__" or "<locals>" in name or resolve(name) is not kind:
        raise Error(f"The compiler cannot import {name}. Define it at the top level of an installed module.")
    return name


def resolve(kind: str) -> type[Definition]:
    """The class that a kind names. Unless it is built in, this imports its module."""
    if ":" not in kind:
        try:
            return KINDS[kind]
        except KeyError as error:
            raise Error(f"This release has no program of the kind {kind!r}. Upgrade framekiln.") from error
    try:
        found = pkgutil.resolve_name(kind)
    except Exception as error:  # importing another package can fail in any way
        raise Error(
            f"Cannot load {kind}, which defines one of this model's programs: {error!r}. Install the package that "
            "the bundle was built with. Running the bundle does not need it."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Definition)):
        raise Error(f"{kind} is not a program's Definition. Install the package that the bundle was built with.")
    return found


def definition_of(program: Program) -> Definition:
    kind = resolve(program.kind)
    try:
        return kind(**program.config)
    except TypeError as error:
        raise Error(
            f"{program.kind} does not take the constants {program.config}. "
            "Install the release of its package that the bundle was built with."
        ) from error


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

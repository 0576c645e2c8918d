"""A program run on meta tensors, which have shapes and no values, to find what it reads, calls and gives."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...artifacts.errors import Error
from ...artifacts.manifest import Program, TensorSpec
from ...kernels.ops import DEFINITIONS, Ops
from .base import Definition
from .kinds import definition_of, example_inputs, resolve


class Trace(NamedTuple):
    ops: frozenset[str]  # the operators that it calls
    unread: tuple[str, ...]  # inputs of which it uses neither the values nor the shape
    results: tuple[TensorSpec, ...]  # its outputs, at the typical sizes and a batch of 1


class _Reads(TorchFunctionMode):
    """Notes the identity of each tensor that is computed with or measured. Looking one up by name is no read."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        self._note((*args, *kwargs.values()))
        return func(*args, **kwargs)

    def _note(self, value: object) -> None:
        if isinstance(value, Tensor):
            self.seen.add(id(value))
        elif isinstance(value, list | tuple):
            for item in value:
                self._note(item)


def spec_of(tensor: Tensor) -> TensorSpec:
    """Refuses a dtype that a manifest cannot name."""
    fields = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": tuple(tensor.shape)}
    try:
        return msgspec.convert(fields, TensorSpec)
    except msgspec.ValidationError as error:
        raise Error(f"A program cannot take or give {tensor.dtype} {list(tensor.shape)}: {error}.") from error


def trace(program: Program) -> Trace:
    """Refuses a definition that fails on the program's inputs, or does not keep to its `outputs` and `writes`."""
    kind: type = resolve(program.kind)
    return _trace(kind, msgspec.json.encode(program.narrowed().without_results()))


@lru_cache(maxsize=512)
def _trace(kind: type[Definition], record: bytes) -> Trace:
    try:
        program = msgspec.json.decode(record, type=Program)
    except msgspec.ValidationError as error:
        raise Error(
            f"A manifest cannot hold this call of {kind.__name__}: {error}. "
            "A definition's fields must be numbers, strings, booleans or None."
        ) from error
    used: set[str] = set()

    def call(name: str, *arguments: object, **options: object) -> object:
        used.add(name)
        return getattr(DEFINITIONS, name)(*arguments, **options)

    recording = Ops._make(partial(call, name) for name in Ops._fields)
    reads = _Reads()
    try:
        with torch.inference_mode(False):  # whose tensors would not count their changes
            inputs = dict(zip(program.inputs, example_inputs(program, None, torch.device("meta")), strict=True))
            versions = {name: tensor._version for name, tensor in inputs.items()}
            with reads:
                outputs = definition_of(program)(recording, inputs)
    except KeyError as error:
        raise Error(f"{program.kind} needs {error}, which the recipe does not give it. Correct the recipe.") from error
    except Exception as error:  # another package's definition can fail in any way
        raise Error(f"{program.kind} fails on the shapes of its inputs: {error!r}. Correct the recipe.") from error

    is_tuple = isinstance(outputs, tuple | list) and all(isinstance(output, Tensor) for output in outputs)
    if not is_tuple or len(outputs) != len(program.outputs):
        raise Error(f"{program.kind} must return a tuple with a tensor for each of its outputs, {program.outputs}.")
    for name, tensor in inputs.items():
        if tensor._version != versions[name] and name not in program.writes:
            raise Error(f"{program.kind} changes its input {name!r} in place. List that in its `writes`.")
    unread = tuple(name for name, tensor in inputs.items() if id(tensor) not in reads.seen)
    return Trace(frozenset(used), unread, tuple(map(spec_of, outputs)))

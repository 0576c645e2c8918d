"""The calling convention of programs that went through ONNX, where no input changes in place."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from torch import Tensor

from ...artifacts.manifest import Program

OPSET = 20


def output_names(program: Program) -> list[str]:
    """Its own outputs; then the new rows of each cache that it writes, and where they go."""
    written = (*program.writes, "at") if program.writes else ()
    return [f"out_{name}" for name in program.outputs] + [f"new_{name}" for name in written]


class PortableRunner(ABC):
    """Runs such a program as one that writes its caches itself. `taken` names the inputs that it has a use for."""

    def __init__(self, program: Program, taken: Iterable[str]) -> None:
        place = {name: index for index, name in enumerate(program.inputs)}
        self._taken = {name: place[name] for name in taken}
        self._caches = [place[name] for name in program.writes]
        self._own = len(program.outputs)
        self._outputs = output_names(program)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        outputs = self._run({name: inputs[index] for name, index in self._taken.items()})
        for index, rows in zip(self._caches, outputs[self._own :], strict=False):
            inputs[index].view(-1, rows.shape[1]).index_copy_(0, outputs[-1], rows)
        return outputs[: self._own]

    @abstractmethod
    def _run(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        """A new tensor for each of `output_names`."""

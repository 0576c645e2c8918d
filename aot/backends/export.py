"""A program traced with torch.export."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from ...artifacts.manifest import Program
from ...recipes.programs import example_inputs

Function = Callable[[Sequence[Tensor]], tuple[Tensor, ...]]
Examples = Callable[[Program, int | None, torch.device], list[Tensor]]


class _Module(torch.nn.Module):
    def __init__(self, run: Function) -> None:
        super().__init__()
        self._run = run

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return self._run(inputs)


def export(
    program: Program, batch: int | None, run: Function, device: torch.device, examples: Examples = example_inputs
) -> ExportedProgram:
    """Trace `run` on the program's inputs. Every tensor is one, so this needs no weights and the result holds none."""
    program = program.narrowed() if device.type == "cpu" else program
    dims = {name: Dim(f"n_{name}", min=1, max=dimension.most) for name, dimension in program.dimensions.items()}
    dynamic = [
        {axis: dims[size] for axis, size in enumerate(spec.shape) if isinstance(size, str) and size in dims}
        for spec in program.inputs.values()
    ]
    inputs = examples(program, batch, device)
    with torch.no_grad():
        return torch.export.export(_Module(run).eval(), (inputs,), dynamic_shapes=(dynamic,))

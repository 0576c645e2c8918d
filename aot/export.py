"""A program traced with torch.export."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from ..artifacts.manifest import BATCH, Program
from ..kernels.ops import Ops
from ..recipes.programs import function


class _Module(torch.nn.Module):
    def __init__(self, run: Callable[[Sequence[Tensor]], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self._run = run

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return self._run(inputs)


def export(program: Program, batch: int | None, ops: Ops, device: torch.device) -> ExportedProgram:
    """Every tensor is an input, so tracing needs no weights and the result holds none."""
    sizes = {name: dimension.typical for name, dimension in program.dimensions.items()} | {BATCH: batch or 1}
    dims = {name: Dim(f"n_{name}", min=1, max=dimension.most) for name, dimension in program.dimensions.items()}
    examples, dynamic = [], []
    for spec in program.inputs.values():
        shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
        examples.append(torch.zeros(shape, dtype=getattr(torch, spec.dtype), device=device))
        dynamic.append(
            {axis: dims[size] for axis, size in enumerate(spec.shape) if isinstance(size, str) and size in dims}
        )
    with torch.no_grad():
        return torch.export.export(_Module(function(program, ops)), (examples,), dynamic_shapes=(dynamic,))

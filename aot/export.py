"""A program traced with torch.export."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from ..artifacts.keys import source_digest
from ..artifacts.manifest import BATCH, Program

Function = Callable[[Sequence[Tensor]], tuple[Tensor, ...]]

_DEFINITIONS = ("attention", "delta", "gated", "matvec", "memory", "ops", "packed", "rings", "sampling", "unmasking")
_TRACED = (
    "aot/export.py",
    "artifacts/controls.py",
    "artifacts/masking.py",
    "recipes/*programs.py",
    *(f"kernels/{name}.py" for name in _DEFINITIONS),
)


def traced_sources(*patterns: str) -> str:
    """The digest of the code that every back end traces, and of a back end's own files."""
    root = Path(__file__).parents[1]
    return source_digest(file for pattern in (*_TRACED, *patterns) for file in sorted(root.glob(pattern)))


class _Module(torch.nn.Module):
    def __init__(self, run: Function) -> None:
        super().__init__()
        self._run = run

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return self._run(inputs)


def export(program: Program, batch: int | None, run: Function, device: torch.device) -> ExportedProgram:
    """Trace `run` on the program's inputs. Every tensor is one, so this needs no weights and the result holds none."""
    program = program.narrowed() if device.type == "cpu" else program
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
        return torch.export.export(_Module(run).eval(), (examples,), dynamic_shapes=(dynamic,))

"""A program traced for back ends that cannot write an input: with plain operators, and its cache writes as outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ...artifacts.manifest import Program
from ...kernels.onnx_forms import DeferredWrites, portable_ops
from ...recipes.programs import function
from .export import export


def export_portable(program: Program, batch: int | None, *, engine: bool = False) -> ExportedProgram:
    def run(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        writes = DeferredWrites()
        outputs = function(program, portable_ops(writes, engine=engine))(inputs)
        return *outputs, *writes.outputs()

    return export(program, batch, run, torch.device("cpu"))

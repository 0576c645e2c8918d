"""A program traced for back ends that cannot write an input: with plain operators, and its cache writes as outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ..artifacts.manifest import Program
from ..kernels.portable import DeferredWrites
from ..recipes.programs import function
from .export import export, traced_sources


def portable_sources(*files: str) -> str:
    return traced_sources(*files, "aot/portable.py", "kernels/portable.py", "runtime/portable.py")


def export_portable(
    program: Program, batch: int | None, *, whole_caches: bool = False, engine: bool = False
) -> ExportedProgram:
    def run(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        writes = DeferredWrites()
        return *function(program, writes.ops(whole_caches=whole_caches, engine=engine))(inputs), *writes.outputs()

    return export(program, batch, run, torch.device("cpu"))

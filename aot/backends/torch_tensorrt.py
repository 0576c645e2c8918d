"""A traced program as a TensorRT network, by Torch-TensorRT's converters. Importing that library takes a GPU.

Its own entry points also build the engine, under names of their choosing, and log a failure instead of raising it. So
this stops at the network.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from ...runtime.execution.deferred_writes import output_names
from ...runtime.execution.tensorrt import is_rtx, library

ROUTE = "FRAMEKILN_TENSORRT_ROUTE"
Ranges = Sequence[Mapping[str, int]]  # the least, the typical and the largest size of each named dimension


def installed() -> str | None:
    """The version of the Torch-TensorRT that goes with the TensorRT in use."""
    try:
        return metadata.version("torch-tensorrt-rtx" if is_rtx() else "torch-tensorrt")
    except metadata.PackageNotFoundError:
        return None


def _triangular_sum(x: Tensor, dim: int) -> Tensor:
    """`cumsum`, whose converter makes a loop that TensorRT-RTX does not build. A matrix product might round more."""
    ids = torch.arange(x.shape[dim], device=x.device)
    return (x.movedim(dim, -1)[..., None, :] * (ids <= ids[:, None]).to(x.dtype)).sum(-1).movedim(-1, dim)


_RESPELT = {
    torch.ops.aten.cumsum.default: _triangular_sum,
    torch.ops.aten.isfinite.default: lambda x: x.abs() < torch.inf,  # the stock form multiplies booleans
}


def to_network(exported: ExportedProgram, program: Program, ranges: Ranges) -> tuple[Any, Any, object]:
    """The builder and its network, and the owner of the network's constants, to hold until the engine is built."""
    if is_rtx():
        sys.modules.setdefault("tensorrt_rtx", library())  # the name that it imports, which the bindings alone lack
    from torch_tensorrt import Input, dtype
    from torch_tensorrt.dynamo import CompilationSettings
    from torch_tensorrt.dynamo.conversion import TRTInterpreter
    from torch_tensorrt.dynamo.lowering import get_decompositions, post_lowering, pre_export_lowering

    class Converter(TRTInterpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            """Some converters change the dtype: `amin` of integers gives floats, and `where` gives int32."""
            trt = library()
            result = super().run_node(node)
            if isinstance(result, trt.ITensor) and isinstance(traced := node.meta.get("val"), Tensor):
                wanted = dtype._from(traced.dtype).to(trt.DataType)
                return result if result.dtype == wanted else self.ctx.net.add_cast(result, wanted).get_output(0)
            return result

    # The network is strongly typed: by default up to release 2.12, and always after it.
    settings = CompilationSettings(assume_dynamic_shape_support=True)
    inputs = []
    for spec in program.inputs.values():
        least, typical, most = ([sizes[n] if isinstance(n, str) else n for n in spec.shape] for sizes in ranges)
        shape = {"shape": least} if least == most else {"min_shape": least, "opt_shape": typical, "max_shape": most}
        inputs.append(Input(**shape, dtype=getattr(torch, spec.dtype)))
    decompositions = get_decompositions() | _RESPELT
    module = post_lowering(
        pre_export_lowering(exported, settings).run_decompositions(decompositions).module(), settings
    )
    converter = Converter(module, inputs, compilation_settings=settings)
    missing = sorted(converter.validate_conversion())
    if missing:
        raise Error(f"Torch-TensorRT cannot convert the operator {missing[0].split()[-1]}; set {ROUTE}=onnx")
    converter._construct_trt_network_def()
    network = converter.ctx.net
    for index, name in enumerate(program.inputs):
        network.get_input(index).name = name
    for index, name in enumerate(output_names(program)):
        network.get_output(index).name = name
    return converter.builder, network, converter

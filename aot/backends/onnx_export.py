"""A program as an ONNX model, for ONNX Runtime and for TensorRT's parser."""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from importlib import metadata
from typing import Any

import msgspec
import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from ...recipes.programs.traced import is_traced
from ...runtime.execution.deferred_writes import OPSET, output_names
from .functional_export import export_portable


def exporter() -> dict[str, str]:
    """The part of a toolchain that writes the models."""
    try:
        return {"exporter": f"torch {torch.__version__}", "onnxscript": metadata.version("onnxscript")}
    except metadata.PackageNotFoundError as error:
        raise Error("Exporting to ONNX needs onnxscript. Install framekiln's `build` extra.") from error


def to_onnx(program: Program, batch: int | None, *, engine: bool = False) -> bytes:
    """The weights are inputs like any other. Inputs that the model has no use for are left out."""
    from onnxscript import opset20

    def remainder(values: Any, divisor: Any) -> Any:  # the stock one fails on a divisor that is a dynamic size
        return opset20.Mod(values, divisor)

    converted = torch.onnx.export(
        export_portable(program, batch, engine=engine),
        input_names=list(program.inputs),
        output_names=output_names(program),
        opset_version=OPSET,
        custom_translation_table={torch.ops.aten.remainder.Scalar: remainder},
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    model = converted.model_proto
    used = {name for node in model.graph.node for name in node.input}
    for value in list(model.graph.input):
        if value.name not in used:
            model.graph.input.remove(value)
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        del part.metadata_props[:]  # stack traces, with the build machine's paths
    return model.SerializeToString()


def converts(program: Program, convert: Callable[[Program], object]) -> bool:
    """Whether `convert` succeeds. A user's module may call any operator, so only trying tells; ours always convert."""
    return not is_traced(program) or _converts(msgspec.json.encode(program.narrowed()), convert)


@cache
def _converts(record: bytes, convert: Callable[[Program], object]) -> bool:
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)  # the exporter's remarks, which a compile process would keep to its log
    try:
        with warnings.catch_warnings(action="ignore"):
            convert(msgspec.json.decode(record, type=Program))
    except Exception:  # a converter can fail in any way
        return False
    finally:
        logging.disable(disabled)
    return True

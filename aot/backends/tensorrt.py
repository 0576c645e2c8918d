"""The TensorRT back end. A program reaches the builder through Torch-TensorRT, or through ONNX, which needs no GPU."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...artifacts.errors import Error, unknown
from ...artifacts.manifest import BATCH, Program
from ...runtime.execution.tensorrt import is_rtx, library, logger, version
from . import torch_tensorrt
from .functional_export import export_portable
from .onnx_export import converts, exporter, to_onnx
from .torch_tensorrt import ROUTE, Ranges

NAME = "tensorrt"
SUFFIX = ".engine"
NATIVE = True
_KINDS = ("Block", "StepBlock", "FirstStepBlock", "Adapter", "Head", "TracedBlock", "TracedHead")
_LONGEST_SORT = 3840
_ROUTES = ("onnx", "torch-tensorrt")


def check(device: torch.device, dtype: str, quantize: str | None) -> None:
    if device.type != "cuda":
        raise Error("TensorRT runs on a GPU. Build with --device cuda, or choose another back end.")
    if dtype == "float32" or quantize:
        raise Error("The tensorrt back end takes bfloat16 or float16, unquantised. Choose one, or --backend inductor.")


def takes(program: Program) -> bool:
    """The transformers and the samplers. The codec and the lookups run at many sizes under graphs."""
    head = program.inputs.get("head")
    logits = program.results[0].shape[1] if program.kind == "TracedHead" else head.shape[0] if head else 0
    is_adapter = program.kind == "Traced" and program.batched
    return (program.kind in _KINDS or is_adapter) and int(logits) <= _LONGEST_SORT and converts(program, _try_parsing)


def _try_parsing(program: Program) -> None:
    _parse(to_onnx(program, 1, engine=True))


def toolchain(device: torch.device) -> dict[str, str]:
    found = {"backend": NAME, "tensorrt": version(), "route": route(device)}
    if found["route"] == "onnx":
        return found | exporter()
    return found | {"exporter": f"torch-tensorrt {torch_tensorrt.installed()}"}


def route(device: torch.device) -> str:
    possible = device.type == "cuda" and torch_tensorrt.installed()
    chosen = os.environ.get(ROUTE) or ("torch-tensorrt" if possible else "onnx")
    if chosen not in _ROUTES:
        raise unknown(ROUTE, chosen, _ROUTES)
    if chosen != "onnx" and not possible:
        package = "torch-tensorrt-rtx" if is_rtx() else "torch-tensorrt"
        raise Error(f"{ROUTE}={chosen} needs a GPU and {package}. Install it, or unset that.")
    return chosen


def sources(device: torch.device) -> list[Callable[..., object]]:
    return [compile_program]


def overlapping(device: torch.device) -> tuple[str, ...]:
    return ()


def environment(device_type: str) -> dict[str, str]:
    return {}


def compile_program(program: Program, batch: int | None, device: torch.device, output: Path) -> None:
    program = program.narrowed()
    if route(device) == "onnx":
        output.write_bytes(build_engine(to_onnx(program, batch, engine=True), program, batch))
        return
    exported = export_portable(program, batch, engine=True)
    ranges = _ranges(program, batch)
    builder, network, _constants = torch_tensorrt.to_network(exported, program, ranges)
    output.write_bytes(_build(builder, network, program, ranges))


def build_engine(model: bytes, program: Program, batch: int | None) -> bytes:
    """The engine of a program's ONNX model."""
    builder, network, _parser = _parse(model)
    return _build(builder, network, program, _ranges(program, batch))


def _parse(model: bytes) -> tuple[Any, Any, object]:
    """The builder and its network, and the owner of the network's constants, to hold until the engine is built."""
    trt = library()
    builder = trt.Builder(logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    if not parser.parse(model):
        fault = parser.get_error(0)
        raise Error(f"TensorRT cannot convert the operator {fault.node_operator()}; build with --backend inductor")
    return builder, network, parser


def _build(builder: Any, network: Any, program: Program, ranges: Ranges) -> bytes:
    trt = library()
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.max_aux_streams = 0
    # Not REQUIRE_USER_ALLOCATION: with it, TensorRT-RTX 1.4 crashes at the first call of an engine with a dynamic size.
    config.add_optimization_profile(_profile(builder, network, program, ranges))
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise Error("TensorRT's builder refused it; try a smaller --context, or build with --backend inductor")
    return bytes(engine)


def _ranges(program: Program, batch: int | None) -> Ranges:
    most = {name: dimension.most for name, dimension in program.dimensions.items()}
    for spec in program.inputs.values():  # no tensor may have 2**31 elements, even in the profile
        if spec.shape[0] == "slots":
            most["slots"] = min(most["slots"], (2**31 - 1) // math.prod(map(int, spec.shape[1:])))
    typical = {name: min(dimension.typical, most[name]) for name, dimension in program.dimensions.items()}
    return [sizes | {BATCH: batch or 1} for sizes in (dict.fromkeys(most, 1), typical, most)]


def _profile(builder: Any, network: Any, program: Program, ranges: Ranges) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if -1 in tensor.shape:
            shape = program.inputs[tensor.name].shape
            profile.set_shape(
                tensor.name, *([sizes[n] if isinstance(n, str) else n for n in shape] for sizes in ranges)
            )
    return profile

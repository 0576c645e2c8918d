"""The ONNX back end: standard files for the CPU, made with no compiler."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from ...runtime.execution import onnx as running
from .onnx_export import converts, exporter, to_onnx

NAME = "onnx"
SUFFIX = ".onnx"
NATIVE = False


def check(device: torch.device, dtype: str, quantize: str | None) -> None:
    if device.type != "cpu":
        raise Error("The onnx back end runs on the CPU only. Add --device cpu, or choose another back end.")
    if dtype == "bfloat16":
        raise Error("ONNX Runtime cannot compute in bfloat16 on a CPU. Build with --dtype float32.")


def takes(program: Program) -> bool:
    return converts(program, _load)


def _load(program: Program) -> None:
    """ONNX Runtime may lack an operator that the exporter has, in some dtype."""
    with tempfile.TemporaryDirectory(prefix="framekiln-") as folder:
        path = Path(folder) / f"trial{SUFFIX}"
        path.write_bytes(to_onnx(program, 1))
        running.OnnxRunner(path, program, torch.device("cpu"), None)


def toolchain(device: torch.device) -> dict[str, str]:
    running.version()  # the build's own checks need it
    return {"backend": NAME, **exporter()}


def sources(device: torch.device) -> list[Callable[..., object]]:
    return [compile_program]


def overlapping(device: torch.device) -> tuple[str, ...]:
    return ()


def environment(device_type: str) -> dict[str, str]:
    return {}


def compile_program(program: Program, batch: int | None, device: torch.device, output: Path) -> None:
    output.write_bytes(to_onnx(program, batch))

"""The Inductor back end for a named GPU architecture, on a machine that need not have it. Nothing is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Build, Program
from ...kernels.gpus import ARCHITECTURES, Gpu
from ...kernels.ops import cuda_ops
from . import inductor, toolkit
from .absent_gpu import OPTIONS, absent_gpu, empty_driver, fake_inputs

_UNTUNED = {"tuning": "untuned"}


@dataclass
class UntunedInductor:
    """A `Backend`. Its programs load as any others of Inductor's do."""

    architecture: str
    NAME = inductor.NAME
    SUFFIX = inductor.SUFFIX
    NATIVE = inductor.NATIVE

    def check(self, device: torch.device, dtype: str, quantize: str | None) -> None:
        inductor.check(device, dtype, quantize)

    def takes(self, program: Program) -> bool:
        return inductor.takes(program)

    def toolchain(self, device: torch.device) -> dict[str, str]:
        if torch.version.cuda is None:
            raise Error(
                f"--target needs a torch that was built for CUDA, and {torch.__version__} was not. On Linux, install "
                "the one that the GPU's machine has. It needs no GPU or driver."
            )
        return inductor.host_toolchain() | inductor.cuda_toolchain() | _UNTUNED

    def sources(self, device: torch.device) -> list[Callable[..., object]]:
        return [compile_untuned, cuda_ops]

    def overlapping(self, device: torch.device) -> tuple[str, ...]:
        return inductor.overlapping_kernels() if ARCHITECTURES[self.architecture].overlaps else ()

    def environment(self, device_type: str) -> dict[str, str]:
        return inductor.environment(device_type) | {"CUDA_VISIBLE_DEVICES": ""}

    def compile_program(self, program: Program, batch: int | None, device: torch.device, output: Path) -> None:
        compile_untuned(program, batch, device, output, ARCHITECTURES[self.architecture])


def compile_untuned(program: Program, batch: int | None, device: torch.device, output: Path, gpu: Gpu) -> None:
    with absent_gpu(gpu), empty_driver(toolkit.compiler(), toolkit.cuda_home()):
        inductor.compile_program(program, batch, device, output, OPTIONS, fake_inputs)


def is_untuned(build: Build) -> bool:
    return _UNTUNED.items() <= build.toolchains.get(inductor.NAME, {}).items()

"""What a back end gives the build. `runtime.execution.backends` has the side that runs its artifacts."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from . import inductor, onnx, tensorrt


class Backend(Protocol):
    """Each is a module."""

    NAME: str
    SUFFIX: str  # of its artifacts' files
    NATIVE: bool  # whether they need the kind of machine and the torch that they were made with

    def check(self, device: torch.device, dtype: str, quantize: str | None) -> None:
        """Refuses a build that it cannot make on any machine."""

    def takes(self, program: Program) -> bool:
        """Programs that it does not take go to the default back end."""

    def toolchain(self, device: torch.device) -> dict[str, str]:
        """What, besides a program and its target, decides the code. Refuses a machine that cannot build."""

    def sources(self, device: torch.device) -> list[Callable[..., object]]:
        """The functions whose code, with a program's own, decides its compiled form."""

    def overlapping(self, device: torch.device) -> tuple[str, ...]:
        """The kernels of this target's code that wait for the previous one themselves."""

    def environment(self, device_type: str) -> dict[str, str]:
        """The variables for a compile process."""

    def compile_program(self, program: Program, batch: int | None, device: torch.device, output: Path) -> None:
        """Runs in a compile process."""


BACKENDS: dict[str, Backend] = {inductor.NAME: inductor, onnx.NAME: onnx, tensorrt.NAME: tensorrt}
DEFAULT = inductor.NAME
AUTO = "auto"  # every one that can build here, and of each program the fastest form


def usable(name: str, device: torch.device, dtype: str, quantize: str | None) -> dict[str, str | None]:
    """The back ends that `name` stands for, each with why it cannot build here, or None. Refuses if none can."""
    found: dict[str, str | None] = {}
    for backend in BACKENDS if name == AUTO else [name]:
        try:
            BACKENDS[backend].check(device, dtype, quantize)
            BACKENDS[backend].toolchain(device)
            found[backend] = None
        except Error as error:
            found[backend] = str(error)
    if all(found.values()):
        raise Error(" ".join(map(str, found.values())))
    return found

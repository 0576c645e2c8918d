"""What a back end gives the build. `runtime.execution.backends` has the side that runs its artifacts."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from . import inductor, onnx, tensorrt
from .untuned import UntunedInductor


class Backend(Protocol):
    """Each that a user can name is a module."""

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


def backend_for(name: str, target: str | None) -> Backend:
    """The back end of this name, or its form for a `target`, an architecture that is built for without its GPU."""
    if target is None:
        return BACKENDS[name]
    if name != DEFAULT:
        raise Error(f"--target builds with the {DEFAULT} back end only, and not with {name}. Leave one of them out.")
    return UntunedInductor(target)


def usable(
    name: str, device: torch.device, dtype: str, quantize: str | None, target: str | None = None
) -> dict[str, str | None]:
    """The back ends that `name` stands for, each with why it cannot build here, or None. Refuses if none can."""
    found: dict[str, str | None] = {}
    for candidate in BACKENDS if name == AUTO else [name]:
        try:
            backend = backend_for(candidate, target)
            backend.check(device, dtype, quantize)
            backend.toolchain(device)
            found[candidate] = None
        except Error as error:
            found[candidate] = str(error)
    if all(found.values()):
        raise Error(" ".join(map(str, found.values())))
    return found

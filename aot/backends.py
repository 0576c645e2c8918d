"""What a back end gives the build. `runtime.backends` has the side that runs its artifacts."""

from pathlib import Path
from typing import Protocol

import torch

from ..artifacts.manifest import Program
from . import inductor


class Backend(Protocol):
    """Each is a module."""

    NAME: str
    SUFFIX: str  # of its artifacts' files

    def toolchain(self, device: torch.device) -> dict[str, str]:
        """What, besides a program and its target, decides the code. Refuses a machine that cannot build."""

    def overlapping(self, device: torch.device) -> tuple[str, ...]:
        """The kernels of this target's code that wait for the previous one themselves."""

    def environment(self, device_type: str) -> dict[str, str]:
        """The variables for a compile process."""

    def compile_program(self, program: Program, batch: int | None, device: torch.device, output: Path) -> None:
        """Runs in a compile process."""


BACKENDS: dict[str, Backend] = {inductor.NAME: inductor}
DEFAULT = inductor.NAME

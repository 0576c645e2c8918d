"""AOTInductor's packages, loaded so that they leave as little behind as they can.

The public `aoti_load_package` imports dynamo and triton and calls a C++ compiler. The classes beneath it do neither.
"""

import os
import tempfile
import weakref
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.keys import file_digest
from ...artifacts.manifest import Program
from .executor import Runner
from .quota import fit_threads_to_quota

# By the digest of the package. The system never unmaps a program's library, so loading it again would only add a copy.
# A program holds no weights and no state, and its runner takes calls from any thread, so models can share it.
_CPU_PROGRAMS: dict[str, Runner] = {}


def load(path: Path, program: Program, device: torch.device, cache: bytes | None) -> Runner:
    try:
        if device.type == "cpu":
            return _cpu_program(path)
        return PackageRunner(path, -1 if device.index is None else device.index)
    except (RuntimeError, OSError, zipfile.BadZipFile) as error:
        check_temporary_folder()
        reason = str(error).partition("\n")[0]
        raise Error(
            f"Cannot load {path}: {reason}. Programs are unpacked into the temporary folder, which must have room and "
            "allow executables; TMPDIR chooses it. If it does, rebuild the bundle here."
        ) from error


def check_temporary_folder() -> None:
    """Refuse a temporary folder from which no native code can be loaded."""
    cure = "Set TMPDIR to a writable folder that allows executables."
    try:
        folder = tempfile.gettempdir()
    except OSError as error:
        raise Error(f"Programs are unpacked into the temporary folder, and there is none. {cure}") from error
    if hasattr(os, "ST_NOEXEC") and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise Error(f"Programs are loaded from the temporary folder, and {folder} is mounted noexec. {cure}")


def _cpu_program(path: Path) -> Runner:
    """Its files are deleted as soon as the library is mapped, so not even a killed process leaves them."""
    fit_threads_to_quota()
    digest = file_digest(path)
    if digest not in _CPU_PROGRAMS:
        with tempfile.TemporaryDirectory(prefix="framekiln-", ignore_cleanup_errors=True) as folder:
            with zipfile.ZipFile(path) as package:
                # The JSON files describe any operators that the library calls through torch's dispatcher.
                package.extractall(folder, [name for name in package.namelist() if name.endswith((".so", ".json"))])
            library = next(Path(folder).rglob("*.so"), None)
            if library is None:
                raise RuntimeError("it holds no library")
            _CPU_PROGRAMS[digest] = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run
    return _CPU_PROGRAMS[digest]


class PackageRunner:
    """A GPU's program, which reads each kernel's file at its first launch and so keeps its temporary folder.

    torch deletes the folder with the loader. Python does not destroy every object at exit, but it does run finalizers.
    """

    def __init__(self, path: Path, device_index: int) -> None:
        single_threaded = True  # which is what allows graph capture
        self._held = [torch._C._aoti.AOTIModelPackageLoader(str(path), "model", single_threaded, 1, device_index)]
        weakref.finalize(self, self._held.clear)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self._held[0].boxed_run(inputs)

"""How each back end's artifacts are run."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from ...artifacts.target import series
from . import onnx, tensorrt
from .executor import Runner


class Backend(NamedTuple):
    # What is installed here, or an Error that says what to install. A build runs where this gives what it gave then.
    version: Callable[[], str]
    # The last argument is the artifact's just-in-time cache. A runner that keeps one has a method `cache`.
    load: Callable[[Path, Program, torch.device, bytes | None], Runner]


def _load_inductor(path: Path, program: Program, device: torch.device, cache: bytes | None) -> Runner:
    # The public aoti_load_package imports dynamo and triton and calls a C++ compiler. The loader beneath it does
    # neither. Its third argument, single-threaded, is what allows graph capture.
    index = -1 if device.index is None else device.index
    try:
        return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index).boxed_run
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            f"Cannot load {path}: {reason}. Programs are unpacked into the temporary folder, which must be writable "
            "and allow executables; if it does, rebuild the bundle here."
        ) from error


BACKENDS = {
    "inductor": Backend(lambda: series(torch.__version__), _load_inductor),
    "onnx": Backend(onnx.version, onnx.OnnxRunner),
    "tensorrt": Backend(tensorrt.version, tensorrt.EngineRunner),
}

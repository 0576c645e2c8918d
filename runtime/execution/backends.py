"""How each back end's artifacts are run."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ...artifacts.manifest import Program
from ...artifacts.target import series
from . import inductor, onnx, tensorrt
from .executor import Runner


class Backend(NamedTuple):
    # What is installed here, or an Error that says what to install. A build runs where this gives what it gave then.
    version: Callable[[], str]
    # The last argument is the artifact's just-in-time cache. A runner that keeps one has a method `cache`.
    load: Callable[[Path, Program, torch.device, bytes | None], Runner]


BACKENDS = {
    "inductor": Backend(lambda: series(torch.__version__), inductor.load),
    "onnx": Backend(onnx.version, onnx.OnnxRunner),
    "tensorrt": Backend(tensorrt.version, tensorrt.EngineRunner),
}

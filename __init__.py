"""Build speech and text models ahead of time, and run them from the bundle."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .aot.bench.concurrency import bench_concurrency
    from .aot.bench.run import bench
    from .aot.build import build
    from .aot.diff import diff
    from .aot.evaluation.evaluate import evaluate
    from .aot.matrix import build_all
    from .aot.rebind import rebind
    from .aot.verify import verify
    from .artifacts.bundle import inspect
    from .artifacts.errors import Error
    from .runtime.audio import Audio
    from .runtime.model import Model, load
    from .runtime.outputs import Output, TextPiece
    from .runtime.scheduling.handle import Handle
    from .runtime.segments import Segment
    from .runtime.stepwise.frame_sampler import FrameSampler
    from .runtime.voice import Voice

__version__ = "0.1.0"
__all__ = [
    "Audio",
    "Error",
    "FrameSampler",
    "Handle",
    "Model",
    "Output",
    "Segment",
    "TextPiece",
    "Voice",
    "bench",
    "bench_concurrency",
    "build",
    "build_all",
    "diff",
    "evaluate",
    "inspect",
    "load",
    "rebind",
    "verify",
]

# Names resolve on first use, so that running a bundle never imports the build side.
_MODULES = {
    "Audio": "runtime.audio",
    "Error": "artifacts.errors",
    "FrameSampler": "runtime.stepwise.frame_sampler",
    "Handle": "runtime.scheduling.handle",
    "Model": "runtime.model",
    "Output": "runtime.outputs",
    "Segment": "runtime.segments",
    "TextPiece": "runtime.outputs",
    "Voice": "runtime.voice",
    "bench": "aot.bench.run",
    "bench_concurrency": "aot.bench.concurrency",
    "build": "aot.build",
    "build_all": "aot.matrix",
    "diff": "aot.diff",
    "evaluate": "aot.evaluation.evaluate",
    "inspect": "artifacts.bundle",
    "load": "runtime.model",
    "rebind": "aot.rebind",
    "verify": "aot.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)

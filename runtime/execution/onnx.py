"""ONNX models, run by ONNX Runtime on the CPU."""

import ctypes
import os
import weakref
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from .deferred_writes import OPSET, PortableRunner
from .quota import fit_threads_to_quota

_SESSIONS = weakref.WeakSet[object]()


def _keep_sessions_for_ever() -> None:
    """A session's destructor joins its threads, which a forked child lacks, and so would hang, even at exit."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions_for_ever)


def _library() -> ModuleType:
    # Or it reports to its makers, from a thread for which a forked child would wait at exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise Error("The onnx back end needs onnxruntime. Install framekiln's `onnx` extra.") from error
    return onnxruntime


def version() -> str:
    """The files are standard, so any release that reads their operators will do."""
    _library()
    return f"opset {OPSET}"


class OnnxRunner(PortableRunner):
    def __init__(self, path: Path, program: Program, device: torch.device, cache: bytes | None) -> None:
        library = _library()
        options = library.SessionOptions()
        fit_threads_to_quota()
        options.intra_op_num_threads = torch.get_num_threads()
        # Each program has threads of its own, which would otherwise spin on while the next program needs the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = library.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # the library's errors share no base class
            reason = str(error).partition("\n")[0]
            raise Error(f"ONNX Runtime cannot load {path}: {reason}. Upgrade onnxruntime.") from error
        _SESSIONS.add(self._session)
        super().__init__(program, (value.name for value in self._session.get_inputs()))

    def _run(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}  # views: no weight or cache is copied
        return [torch.from_numpy(array) for array in self._session.run(self._outputs, arrays)]

"""Engines of TensorRT or TensorRT-RTX, run on torch's stream and in torch's memory, so that graphs can capture them."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from .deferred_writes import PortableRunner

_MODULES = ("tensorrt_rtx", "tensorrt_rtx_bindings", "tensorrt")
_DTYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "INT64": torch.int64}
_ALIGNMENT = 256


def library() -> Any:
    for name in _MODULES:
        try:
            return import_module(name)
        except (ImportError, OSError):
            continue
    raise Error("The tensorrt back end needs TensorRT. Install framekiln's `tensorrt-rtx` or `tensorrt` extra.")


def is_rtx() -> bool:
    return "rtx" in library().__name__


def version() -> str:
    """An engine loads only in the release that built it."""
    return "RTX " * is_rtx() + library().__version__


@cache
def logger() -> Any:
    """The library keeps the first one that it is given, for good."""
    return library().Logger(library().Logger.ERROR)


class EngineRunner(PortableRunner):
    def __init__(self, path: Path, program: Program, device: torch.device, cache: bytes | None) -> None:
        trt = library()
        self._name = path.name
        self._device = device
        self._graphed = program.batched
        self._contexts: dict[object, Any] = {}
        with torch.cuda.device(device):
            self._runtime = trt.Runtime(logger())
            self._engine = self._checked("load", self._runtime.deserialize_cuda_engine(path.read_bytes()))
            self._config: Any = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            self._cache = self._set_up_jit(trt, cache) if is_rtx() else None
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        super().__init__(program, (name for name in names if name in program.inputs))
        self._dtypes = [_DTYPES[self._engine.get_tensor_dtype(name).name] for name in self._outputs]

    def __del__(self) -> None:
        for name in ("_contexts", "_config", "_cache", "_engine", "_runtime"):  # each may use those after it
            self.__dict__.pop(name, None)

    def cache(self) -> bytes | None:
        """The kernels that TensorRT-RTX has compiled for this GPU so far. With them, a load takes no compiling."""
        return None if self._cache is None else bytes(self._cache.serialize())

    def _set_up_jit(self, trt: Any, saved: bytes | None) -> Any:
        config = self._engine.create_runtime_config()
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        config.set_execution_context_allocation_strategy(self._config)
        # A graph's warm-up call compiles for its shapes. A prompt of a new length must compile nothing.
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if self._graphed else strategies.NONE
        kernels = config.create_runtime_cache()
        if saved is not None:
            kernels.deserialize(saved)
        config.set_runtime_cache(kernels)
        self._config = config
        return kernels

    def _run(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        # A context may not change its shapes once a graph has captured it.
        shapes = tuple(tensor.shape for tensor in inputs.values()) if self._graphed else None
        if shapes not in self._contexts:
            self._contexts[shapes] = self._checked("prepare", self._engine.create_execution_context(self._config))
        context = self._contexts[shapes]
        tensors = {
            name: tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor for name, tensor in inputs.items()
        }
        for name, tensor in tensors.items():
            self._checked(f"take this size of {name} for", context.set_input_shape(name, tuple(tensor.shape)))
        for name, dtype in zip(self._outputs, self._dtypes, strict=True):
            tensors[name] = torch.empty(tuple(context.get_tensor_shape(name)), dtype=dtype, device=self._device)
        for name, tensor in tensors.items():
            self._checked(f"bind {name} of", context.set_tensor_address(name, tensor.data_ptr()))
        size = self._engine.device_memory_size_v2  # for the largest shapes: TensorRT-RTX cannot say it for these
        scratch = torch.empty(max(size, 1), dtype=torch.uint8, device=self._device)
        context.set_device_memory(scratch.data_ptr(), size)
        self._checked("run", context.execute_async_v3(torch.cuda.current_stream().cuda_stream))
        return [tensors[name] for name in self._outputs]

    def _checked(self, verb: str, result: Any) -> Any:
        """The library answers a failure with None or False, and prints its reason."""
        if result is None or result is False:
            raise Error(f"TensorRT could not {verb} {self._name}. Rebuild the bundle here, or with --backend inductor.")
        return result

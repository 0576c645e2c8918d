"""Lets AOTInductor compile for a GPU that is not here. All the internals of torch and Triton that this takes are here.

torch is told the GPU's properties, each kernel is compiled and never launched, and the linker is given an empty driver.
`torch.cuda.is_available()` stays false, which keeps fake tensors away from the device.
"""

import os
import pkgutil
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from ...kernels.gpus import Gpu
from ...recipes.programs import example_inputs

OPTIONS = {
    "max_autotune": False,
    "coordinate_descent_tuning": False,
    "triton.autotune_pointwise": False,
    "triton.autotune_at_compile_time": True,  # which is what puts the kernels into the package
    "joint_graph_constant_folding": False,  # it makes real tensors on the device
}
_INTERFACE = "torch._dynamo.device_interface:CudaInterface"
_AUTOTUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner"
_TUNING_BLOCK = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_and_run_autotune_block"
_FAKE_MODE = "torch._subclasses.fake_tensor:FakeTensorMode"
_FORGET_TRITON = "torch.utils._triton:has_triton.cache_clear"
_GPU_TARGET = "triton.backends.compiler:GPUTarget"
_CALLED = (_FAKE_MODE, _FORGET_TRITON, _GPU_TARGET, f"{_AUTOTUNER}._precompile_config", f"{_AUTOTUNER}.save_gpu_kernel")
_WARP = 32


def _stand_ins(gpu: Gpu) -> dict[str, object]:
    """What takes the place of each internal, by its name."""
    major, minor = gpu.capability
    name = f"sm_{major}{minor}"
    card = SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=major,
        minor=minor,
        multi_processor_count=gpu.multiprocessors,
        shared_memory_per_block_optin=gpu.shared_memory,
        max_threads_per_multi_processor=gpu.threads,
        max_threads_per_block=1024,
        regs_per_multiprocessor=2**16,
        warp_size=_WARP,
    )

    def properties(device: object = None) -> SimpleNamespace:
        return card

    def target() -> object:
        return pkgutil.resolve_name(_GPU_TARGET)("cuda", 10 * major + minor, _WARP)

    def compile_unlaunched(autotuner: Any, *arguments: object, **options: object) -> None:
        _keep_first_that_fits(autotuner, gpu)

    return {
        "torch.cuda:get_device_properties": properties,
        f"{_INTERFACE}.get_device_properties": staticmethod(properties),
        f"{_INTERFACE}.Worker.get_device_properties": staticmethod(properties),
        f"{_INTERFACE}.is_available": staticmethod(lambda: True),
        f"{_INTERFACE}.is_bf16_supported": staticmethod(lambda including_emulation=False: gpu.has_bfloat16),
        "triton.runtime:driver._active": SimpleNamespace(get_current_target=target),
        "torch._inductor.runtime.triton_helpers:set_driver_to_gpu": lambda: None,
        "triton.compiler.compiler:CompiledKernel._init_handles": lambda kernel: None,
        f"{_AUTOTUNER}.precompile": compile_unlaunched,
    }


def moved_internals() -> list[str]:
    """Those that this torch and Triton do not have under the names that are used here."""
    from torch._inductor import config

    moved = [f"torch._inductor.config.{name}" for name in OPTIONS.keys() - config.get_config_copy().keys()]
    for name in (*_stand_ins(Gpu((0, 0), 0, 0, 0)), _TUNING_BLOCK, *_CALLED):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            moved.append(name.replace(":", "."))
    return moved


@contextmanager
def absent_gpu(gpu: Gpu) -> Iterator[None]:
    """For a compile process, which must see no real GPU. torch keeps some answers, so one process serves one `gpu`."""
    moved = moved_internals()
    if moved:
        raise Error(
            f"--target does not work with torch {torch.__version__}, which lacks {', '.join(moved)}. "
            "Upgrade framekiln, install a torch from 2.11 to 2.14, or build on the GPU itself"
        )
    stand_ins = _stand_ins(gpu) | {_TUNING_BLOCK: _without_launches(pkgutil.resolve_name(_TUNING_BLOCK))}
    with ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            owner, _, attribute = name.rpartition("." if "." in name.partition(":")[2] else ":")
            patches.enter_context(mock.patch.object(pkgutil.resolve_name(owner), attribute, stand_in))
        pkgutil.resolve_name(_FORGET_TRITON)()
        yield


def fake_inputs(program: Program, batch: int | None, device: torch.device) -> list[Tensor]:
    """`example_inputs` that take no memory on the device."""
    with pkgutil.resolve_name(_FAKE_MODE)():
        return example_inputs(program, batch, device)


def _keep_first_that_fits(autotuner: Any, gpu: Gpu) -> None:
    """Package the first of a kernel's heuristic configs that fits in shared memory. Nothing can be timed."""
    needs = []
    for config in autotuner.configs:
        compiled = autotuner._precompile_config(config)
        needs.append(compiled.kernel.metadata.shared)
        if needs[-1] <= gpu.shared_memory:
            autotuner.save_gpu_kernel(0, compiled.make_launcher())
            return
    raise Error(
        f"The kernel {autotuner.fn.__name__} needs {min(needs):,} bytes of shared memory, and the target has "
        f"{gpu.shared_memory:,}. Please report this"
    )


def _without_launches(run_block: Callable[[Any], None]) -> Callable[[Any], None]:
    """Inductor's tuning block defines each kernel, which compiles it, and then launches it on random inputs."""

    def define_only(wrapper: Any) -> None:
        wrapper.kernel_autotune_calls.clear()
        run_block(wrapper)

    return define_only


@contextmanager
def empty_driver(compiler: str, toolkit: Path) -> Iterator[None]:
    """Give the linker a libcuda with an empty function for each that cuda.h declares. A program loads the real one."""
    run = partial(subprocess.run, check=True, text=True)
    header = run([compiler, "-E", "-P", "-xc", toolkit / "include" / "cuda.h"], stdout=subprocess.PIPE).stdout
    functions = sorted(set(re.findall(r"\b(cu[A-Z]\w*)\s*\(", header)))
    before = os.environ.get("LIBRARY_PATH", "")
    with tempfile.TemporaryDirectory(prefix="framekiln-") as folder:
        command = [compiler, "-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/libcuda.so"]
        run(command, input="".join(f"void {function}(void) {{}}\n" for function in functions))
        # Restoring all of the environment would drop the path of ptxas, which torch sets once in a process.
        os.environ["LIBRARY_PATH"] = f"{folder}{os.pathsep}{before}" if before else folder
        try:
            yield
        finally:
            os.environ["LIBRARY_PATH"] = before

"""The AOTInductor back end."""

import os
import platform
import subprocess
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from ...kernels.ops import cuda_ops, for_inductor
from ...recipes.programs import definition_of, function
from ...runtime.execution.inductor import check_temporary_folder
from .export import export

NAME = "inductor"
SUFFIX = ".pt2"
NATIVE = True
_OPTIONS = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "ATEN",  # our matrix products have dynamic sizes, and a template is tuned for one
    "cpp.dynamic_threads": True,  # or the build's thread count is baked into the code
    "pattern_matcher": False,  # it would turn our attention into SDPA, whose cuDNN form compiles at every new length
}


def check(device: torch.device, dtype: str, quantize: str | None) -> None:
    """It builds everything."""


def takes(program: Program) -> bool:
    return True


def toolchain(device: torch.device) -> dict[str, str]:
    found = {"backend": NAME, "c++": _compiler_version()}
    check_temporary_folder()
    found["libc"] = " ".join(platform.libc_ver())
    if device.type == "cpu":
        found["vectors"] = torch.backends.cpu.get_cpu_capability()  # which ATEN_CPU_CAPABILITY can lower
    else:
        try:
            found["triton"] = metadata.version("triton")
        except metadata.PackageNotFoundError as error:
            raise Error("A CUDA build needs Triton. Install framekiln's `build` extra.") from error
        _check_cuda_headers()
        found["gpu"] = torch.cuda.get_device_name(device)  # tuning picks kernels for this model
    return found


def sources(device: torch.device) -> list[Callable[..., object]]:
    return [compile_program, for_inductor(device.type)]


def overlapping(device: torch.device) -> tuple[str, ...]:
    if device.type != "cuda":
        return ()
    from ...kernels import overlap_triton

    cuda_ops()  # imports every kernel, and each that may overlap registers itself
    return overlap_triton.registered() if overlap_triton.supported(device) else ()


def environment(device_type: str) -> dict[str, str]:
    """Inductor reads these as it is imported."""
    return {
        # Inductor probes the processor's vector extensions with test programs, which can take longer than the build.
        # CPU code takes the processor's word for them, and the host code of a CUDA program has no use for any.
        "TORCHINDUCTOR_VEC_ISA_OK": "1" if device_type == "cpu" else "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def compile_program(program: Program, batch: int | None, device: torch.device, output: Path) -> None:
    from torch._inductor import aoti_compile_and_package, config

    options = dict(_OPTIONS)
    if not definition_of(program).tuned:
        options |= {"max_autotune": False, "triton.autotune_pointwise": False}
    if hasattr(config.aot_inductor, "enable_line_tables"):  # they double a program's size, and slow its compile
        options["aot_inductor.enable_line_tables"] = False
    with ExitStack() as patches:
        for patch in (assembly_writes_nothing, baseline_processor) if device.type == "cuda" else (_whole_vector_moves,):
            patches.enter_context(patch())
        exported = export(program, batch, function(program, for_inductor(device.type)()), device)
        aoti_compile_and_package(exported, package_path=str(output), inductor_configs=options)


@contextmanager
def assembly_writes_nothing() -> Iterator[None]:
    """Tell torch's analysis of Triton kernels that our inline assembly, which only waits and prefetches, is harmless.

    Otherwise it takes such a kernel to write every input, and the compiled code copies the weights at each call.
    """
    from torch._higher_order_ops import triton_kernel_wrap as analysis

    parse = analysis.ttir_to_functions

    def parse_as_pure(*arguments: Any) -> Any:
        functions = parse(*arguments)
        for ops in (ops for body in functions.values() for ops in body.values()):
            ops[:] = [replace(op, is_pure=True) if op.name == "tt.elementwise_inline_asm" else op for op in ops]
        return functions

    with mock.patch.object(analysis, "ttir_to_functions", parse_as_pure):
        yield


@contextmanager
def baseline_processor() -> Iterator[None]:
    """Leave out `-march=native`. The host code of a CUDA program only launches kernels, and should run on any host."""
    from torch._inductor import cpp_builder

    own = cpp_builder._get_optimization_cflags

    def portable(*arguments: Any, **options: Any) -> tuple[list[str], list[str]]:
        compiling, linking = own(*arguments, **options)
        return [flag for flag in compiling if not flag.startswith(("march=", "mcpu="))], linking

    with mock.patch.object(cpp_builder, "_get_optimization_cflags", portable):
        yield


@contextmanager
def _whole_vector_moves() -> Iterator[None]:
    """Have GCC copy 32 bytes in one move, where it takes the option.

    torch loads integer vectors through memcpy. Copied in halves and read back whole, every load stalls, and int8
    weights run slower than float32 ones.
    """
    from torch._inductor import cpp_builder

    flags = ["mmove-max=256", "mstore-max=256"]
    own = cpp_builder._get_os_related_cpp_cflags
    probe = [_compiler(), *(f"-{flag}" for flag in flags), "-fsyntax-only", "-xc++", os.devnull]
    extra = [] if subprocess.run(probe, capture_output=True).returncode else flags
    with mock.patch.object(cpp_builder, "_get_os_related_cpp_cflags", lambda *arguments: own(*arguments) + extra):
        yield


def _compiler() -> str:
    return os.environ.get("CXX", "clang++" if os.uname().sysname == "Darwin" else "g++")


def _compiler_version() -> str:
    name = _compiler()
    try:
        answer = subprocess.run([name, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Error(
            f"Building needs a C++ compiler, and {name} does not run here. Install one (apt install g++), "
            "point CXX at it, or build with --backend onnx. Running a bundle needs none."
        ) from error
    return answer.stdout.partition("\n")[0]


def _check_cuda_headers() -> None:
    """Refuse a machine that lacks the headers of a CUDA build, looking where Inductor and Triton will."""
    from torch.utils import cpp_extension

    toolkit = cpp_extension.include_paths("cuda") if cpp_extension.CUDA_HOME else []
    if not toolkit or not _can_include(["cuda.h", "cuda_runtime.h"], toolkit):
        found = f"{cpp_extension.CUDA_HOME} lacks them" if toolkit else "none was found"
        raise Error(
            f"A CUDA build needs the CUDA toolkit's headers, and {found}. Install the toolkit for CUDA "
            f"{torch.version.cuda}, or point CUDA_HOME at it. Running a bundle needs only the driver."
        )
    if not _can_include(["Python.h"], [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]):
        raise Error(
            "A CUDA build needs Python.h, with which Triton compiles its launchers. Install Python's headers "
            f"(apt install python{sysconfig.get_python_version()}-dev). Running a bundle needs none."
        )


def _can_include(headers: list[str], folders: list[str]) -> bool:
    command = [_compiler(), *(f"-I{folder}" for folder in folders), "-E", "-xc++", "-"]
    source = "".join(f"#include <{header}>\n" for header in headers)
    return subprocess.run(command, input=source.encode(), capture_output=True).returncode == 0

"""The AOTInductor back end."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...artifacts.errors import Error
from ...artifacts.manifest import Program
from ...artifacts.target import cpu_vectors
from ...kernels.gpus import forced_tiles, gpu_at
from ...kernels.ops import cuda_ops, for_inductor
from ...recipes.programs import definition_of, example_inputs, function
from ...runtime.execution.inductor import check_temporary_folder
from . import toolkit
from .export import Examples, export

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
    found = host_toolchain()
    if device.type == "cpu":
        return found | {"vectors": cpu_vectors()}
    return found | cuda_toolchain() | {"gpu": torch.cuda.get_device_name(device)}  # tuning picks kernels for this model


def host_toolchain() -> dict[str, str]:
    found = {"backend": NAME, "c++": toolkit.compiler_version(), "libc": " ".join(platform.libc_ver())}
    check_temporary_folder()
    return found


def cuda_toolchain() -> dict[str, str]:
    """What a CUDA build takes, besides the host's tools and the GPU."""
    try:
        found = {"triton": metadata.version("triton")}
    except metadata.PackageNotFoundError as error:
        raise Error("A CUDA build needs Triton. Install framekiln's `build` extra.") from error
    toolkit.cuda_home()
    toolkit.check_python_headers()
    tiles = forced_tiles()
    return found | {"tiles": tiles} if tiles else found


def sources(device: torch.device) -> list[Callable[..., object]]:
    return [compile_program, for_inductor(device.type)]


def overlapping(device: torch.device) -> tuple[str, ...]:
    return overlapping_kernels() if device.type == "cuda" and gpu_at(device).overlaps else ()


def overlapping_kernels() -> tuple[str, ...]:
    from ...kernels import overlap_triton

    cuda_ops()  # imports every kernel, and each that may overlap registers itself
    return overlap_triton.registered()


def environment(device_type: str) -> dict[str, str]:
    """Inductor reads these as it is imported."""
    variables = {
        # Inductor probes the processor's vector extensions with test programs, which can take longer than the build.
        # CPU code takes the processor's word for them, and the host code of a CUDA program has no use for any.
        "TORCHINDUCTOR_VEC_ISA_OK": "1" if device_type == "cpu" else "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    if device_type == "cuda":
        variables |= {"CUDA_HOME": str(toolkit.cuda_home()), "TRITON_INTERPRET": "0"}
    return variables


def compile_program(
    program: Program,
    batch: int | None,
    device: torch.device,
    output: Path,
    overrides: Mapping[str, bool] | None = None,
    examples: Examples = example_inputs,
) -> None:
    from torch._inductor import aoti_compile_and_package, config

    options = _OPTIONS | dict(overrides or {})
    if not definition_of(program).tuned:
        options |= {"max_autotune": False, "triton.autotune_pointwise": False}
    if hasattr(config.aot_inductor, "enable_line_tables"):  # they double a program's size, and slow its compile
        options["aot_inductor.enable_line_tables"] = False
    with ExitStack() as patches:
        for patch in (assembly_writes_nothing, baseline_processor) if device.type == "cuda" else (_whole_vector_moves,):
            patches.enter_context(patch())
        exported = export(program, batch, function(program, for_inductor(device.type)()), device, examples)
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
    probe = [toolkit.compiler(), *(f"-{flag}" for flag in flags), "-fsyntax-only", "-xc++", os.devnull]
    extra = [] if subprocess.run(probe, capture_output=True).returncode else flags
    with mock.patch.object(cpp_builder, "_get_os_related_cpp_cflags", lambda *arguments: own(*arguments) + extra):
        yield

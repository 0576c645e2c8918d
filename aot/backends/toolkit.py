"""The C++ compiler and the headers that Inductor needs, found before anything is downloaded."""

import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ...artifacts.errors import Error

# The runtime's own package has these. They include headers of two others, crt and cccl, which torch does not install.
_CUDA_INCLUDES = """
#include <cuda.h>
#include <cuda_runtime.h>
#if __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#endif
"""
_USUAL_TOOLKIT = Path("/usr/local/cuda")


def compiler() -> str:
    return os.environ.get("CXX", "clang++" if os.uname().sysname == "Darwin" else "g++")


def compiler_version() -> str:
    name = compiler()
    try:
        answer = subprocess.run([name, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Error(
            f"Building needs a C++ compiler, and {name} does not run here. Install one (apt install g++), "
            "point CXX at it, or build with --backend onnx. Running a bundle needs none."
        ) from error
    return answer.stdout.partition("\n")[0]


def cuda_home() -> Path:
    """The folder whose `include` has the CUDA headers: the toolkit, or else NVIDIA's pip packages."""
    with _quiet("torch.utils.cpp_extension"):  # on import it warns that there is no GPU
        from torch.utils import cpp_extension

    toolkit = cpp_extension.CUDA_HOME
    if toolkit and _can_include(_CUDA_INCLUDES, cpp_extension.include_paths("cuda")):
        return Path(toolkit)
    major = str(torch.version.cuda).partition(".")[0]
    others = [Path(entry, "nvidia", f"cu{major}").absolute() for entry in sys.path]
    if toolkit and shutil.which("nvcc") == f"{toolkit}/bin/nvcc":  # torch went by it, and it may be only a link
        others.insert(0, _USUAL_TOOLKIT)
    for folder in [] if os.environ.get("CUDA_HOME") else others:  # one that the user names is not passed over
        if folder.is_dir() and _can_include(_CUDA_INCLUDES, [str(folder / "include")]):
            return folder
    found = f"{toolkit} lacks them" if toolkit else "none was found"
    cure = f"Install the toolkit for CUDA {torch.version.cuda}, or point CUDA_HOME at it."
    if major != "12":  # whose packages each have a folder of their own
        cure += f" Or, with CUDA_HOME unset: pip install 'cuda-toolkit[cccl,crt]=={torch.version.cuda}.*'."
    raise Error(
        f"A CUDA build needs the CUDA toolkit's headers, and {found}. {cure} Running a bundle needs only the driver."
    )


def check_python_headers() -> None:
    folders = [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]
    if not _can_include("#include <Python.h>", folders):
        raise Error(
            "A CUDA build needs Python.h, with which Triton compiles its launchers. Install Python's headers "
            f"(apt install python{sysconfig.get_python_version()}-dev). Running a bundle needs none."
        )


def _can_include(source: str, folders: list[str]) -> bool:
    command = [compiler(), *(f"-I{folder}" for folder in folders), "-E", "-xc++", "-"]
    return subprocess.run(command, input=source.encode(), capture_output=True).returncode == 0


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = disabled

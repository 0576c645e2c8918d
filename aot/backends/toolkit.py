"""The C++ compiler and the headers that Inductor needs, found before anything is downloaded."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from ...artifacts.errors import Error

_CUDA_HEADERS = ("cuda.h", "cuda_runtime.h", "cuda_bf16.h")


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
    """The folder whose `include` has the CUDA headers: the toolkit that torch finds, or else NVIDIA's pip packages."""
    from torch.utils import cpp_extension

    toolkit = cpp_extension.CUDA_HOME
    if toolkit and _can_include(_CUDA_HEADERS, cpp_extension.include_paths("cuda")):
        return Path(toolkit)
    major = str(torch.version.cuda).partition(".")[0]
    if not os.environ.get("CUDA_HOME"):  # one that the user names is not passed over
        for folder in (Path(entry, "nvidia", f"cu{major}").absolute() for entry in sys.path):
            if folder.is_dir() and _can_include(_CUDA_HEADERS, [str(folder / "include")]):
                return folder
    found = f"{toolkit} lacks them" if toolkit else "none was found"
    cure = f"Install the toolkit for CUDA {torch.version.cuda}, or point CUDA_HOME at it."
    if major != "12":  # whose packages each have a folder of their own
        cure += f" Or, with CUDA_HOME unset: pip install 'cuda-toolkit[cccl,crt]=={torch.version.cuda}.*'."
    raise Error(
        f"A CUDA build needs the CUDA toolkit's headers, and {found}. {cure} Running a bundle needs only the driver."
    )


def check_python_headers() -> None:
    if not _can_include(("Python.h",), [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]):
        raise Error(
            "A CUDA build needs Python.h, with which Triton compiles its launchers. Install Python's headers "
            f"(apt install python{sysconfig.get_python_version()}-dev). Running a bundle needs none."
        )


def _can_include(headers: tuple[str, ...], folders: list[str]) -> bool:
    command = [compiler(), *(f"-I{folder}" for folder in folders), "-E", "-xc++", "-"]
    source = "".join(f"#include <{header}>\n" for header in headers)
    return subprocess.run(command, input=source.encode(), capture_output=True).returncode == 0

"""What Inductor needs of a Triton kernel's source. One that breaks these rules still works when called directly."""

import dis
import importlib
from pathlib import Path

import pytest

import framekiln

triton = pytest.importorskip("triton")
tl = triton.language

ROOT = Path(framekiln.__file__).parent
FILES = sorted((ROOT / "kernels").rglob("*_triton.py"))


def is_jitted(value):
    return isinstance(value, triton.runtime.KernelInterface)


def flatten(kernel, names):
    """Inductor copies a kernel, its helpers and their constants into one file, and keeps the first of each name."""
    function = kernel.fn
    for name in {step.argval for step in dis.Bytecode(function) if step.opname == "LOAD_GLOBAL"}:
        if name in ("tl", "triton") or name not in function.__globals__:
            continue
        value = function.__globals__[name]
        if is_jitted(value):
            assert value.fn.__name__ == name, f"{function.__name__} calls a helper by another name, {name}"
            meaning = value.fn
            flatten(value, names)
        else:
            assert isinstance(value, tl.constexpr), f"{function.__name__} uses {name}, which Inductor does not copy"
            meaning = value.value
        assert names.setdefault(name, meaning) == meaning, f"{name} means two things in one kernel"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_kernels_survive_being_copied_into_one_file(file):
    module = importlib.import_module(".".join(("framekiln", *file.relative_to(ROOT).with_suffix("").parts)))
    kernels = list(filter(is_jitted, vars(module).values()))
    assert kernels
    for kernel in kernels:
        flatten(kernel, {kernel.fn.__name__: kernel.fn})


def test_only_a_kernel_that_waits_may_overlap():
    from framekiln.kernels import overlap_triton
    from framekiln.kernels.recurrent import delta_rows_triton

    with pytest.raises(TypeError, match="never calls wait_for_previous"):
        overlap_triton.overlapping(delta_rows_triton._solve_kernel)
    assert "_solve_kernel" not in overlap_triton.registered()

"""A machine that cannot make a CUDA build is told so before any download. The GPU and the toolkit are mocks."""

import sysconfig
from contextlib import nullcontext

import pytest
import torch
from support import FIXTURES
from torch.utils import cpp_extension

import framekiln
from framekiln.aot.backends import inductor
from framekiln.aot.order import Order
from framekiln.artifacts import target
from framekiln.artifacts.bundle import Bundle
from framekiln.runtime.execution.loader import choose_build

pytest.importorskip("triton")


@pytest.fixture
def headers(tmp_path, monkeypatch):
    """The folder of the toolkit's and Python's headers, on a machine that has a GPU and all of them."""

    def download(*arguments, **options):
        pytest.fail("The download began.")

    folder = tmp_path / "include"
    (folder / "crt").mkdir(parents=True)
    (folder / "cuda_runtime.h").write_text('#include "crt/mock_config.h"\n')
    for name in ("cuda.h", "crt/mock_config.h", "Python.h"):
        (folder / name).touch()
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))  # or pip's packages would do
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(folder))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Mock")
    return folder


def test_a_whole_toolkit_is_taken(headers):
    assert inductor.toolchain(torch.device("cuda", 0))["gpu"] == "Mock"


def test_no_toolkit(headers, tmp_path, monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    with pytest.raises(framekiln.Error, match=r"CUDA toolkit's headers, and none was found.*CUDA_HOME"):
        framekiln.build("acme/nano", tmp_path / "bundle", device="cuda")


@pytest.mark.parametrize(
    ("absent", "message"), [("crt/mock_config.h", "lacks them.*CUDA_HOME"), ("Python.h", r"Python\.h.*apt install")]
)
def test_a_missing_header(headers, tmp_path, absent, message):
    (headers / absent).unlink()
    with pytest.raises(framekiln.Error, match=message):
        framekiln.build("acme/nano", tmp_path / "bundle", device="cuda")


def test_nvidias_pip_packages_do_for_a_toolkit(headers, tmp_path, monkeypatch):
    packages = tmp_path / "site" / "nvidia" / "cu13"
    packages.mkdir(parents=True)
    headers.rename(packages / "include")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.delenv("CUDA_HOME")
    assert inductor.environment("cuda")["CUDA_HOME"] == str(packages)


def test_a_target_needs_the_headers_too(headers, tmp_path):
    (headers / "crt/mock_config.h").unlink()
    with pytest.raises(framekiln.Error, match=r"lacks them.*pip install 'cuda-toolkit\[cccl,crt\]"):
        framekiln.build("acme/nano", tmp_path / "bundle", target="l4")


def test_a_gpu_without_bfloat16_takes_float16(headers, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    assert Order.check("acme/nano", tmp_path / "bundle").options.dtype == "float16"
    with pytest.raises(framekiln.Error, match="sm_75 has no bfloat16"):
        framekiln.build("acme/nano", tmp_path / "bundle", dtype="bfloat16")


@pytest.mark.parametrize(("bits", "refused"), [(256, False), (128, True)])
def test_sve_code_needs_its_vector_length(tmp_path, monkeypatch, bits, refused):
    monkeypatch.setattr(target, "_sve_bits", lambda: 256)
    toolchains = {"inductor": inductor.toolchain(torch.device("cpu"))}
    bundle = Bundle.open(FIXTURES / "release-0.1.0" / "nano-onnx")
    bundle.manifest.builds[0].toolchains.update(toolchains)
    monkeypatch.setattr(target, "_sve_bits", lambda: bits)
    with pytest.raises(framekiln.Error, match=r"of 256 bits.* have 128") if refused else nullcontext():
        assert choose_build(bundle, "cpu")[0] == bundle.manifest.builds[0]

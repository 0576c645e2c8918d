"""A machine that cannot make a CUDA build is told so before any download. The GPU and the toolkit are mocks."""

import sysconfig

import pytest
import torch
from torch.utils import cpp_extension

import framekiln
from framekiln.aot.backends import inductor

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

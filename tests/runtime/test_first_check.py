"""Unchecked programs are checked by their first load. A stored ONNX bundle stands for one that was built elsewhere."""

import json
import shutil
import subprocess
import sys

import pytest
from support import FIXTURES, contents, edit_tensors, edited_bundle

import framekiln
from framekiln.artifacts.bundle import Bundle
from framekiln.artifacts.errors import VerificationError
from framekiln.runtime import first_check
from framekiln.runtime.processes import last_words

STORED = FIXTURES / "release-0.1.0" / "nano-onnx"
LOAD = """
import sys, framekiln
framekiln.load(sys.argv[1]).generate("Hello.", max_frames=2)
sys.exit(" ".join(name for name in sys.modules if name.startswith(("framekiln.aot", "framekiln.kernels"))) or None)
"""


def uncheck(manifest):
    manifest["builds"][0]["verification"] = []


def misremember(folder):
    edit_tensors(folder / "golden.safetensors", lambda tensors: tensors["out.logits.1"].mul_(2))


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEKILN_CACHE", str(tmp_path / "store"))
    monkeypatch.setattr(first_check, "_UNSTORED", {})


@pytest.fixture
def unchecked(tmp_path):
    return edited_bundle(STORED, tmp_path / "bundle", uncheck)


@pytest.fixture
def checker(monkeypatch):
    """`checker(source)` puts a few lines of Python in the place of the checking process."""

    def checker(source):
        monkeypatch.setattr(first_check, "module_command", lambda _: ([sys.executable, "-S", "-c", source], {}))

    return checker


def test_the_first_load_checks_and_later_ones_do_not(unchecked, tmp_path, checker, monkeypatch):
    before = contents(unchecked)
    first = subprocess.run([sys.executable, "-P", "-c", LOAD, unchecked], capture_output=True, text=True)
    assert first.returncode == 0, first.stderr
    assert "Checking the programs" in first.stderr
    assert contents(unchecked) == before

    checker("raise SystemExit(7)")
    framekiln.load(shutil.copytree(unchecked, tmp_path / "moved"))
    with pytest.raises(framekiln.Error, match="status 7"):
        framekiln.load(edited_bundle(unchecked, tmp_path / "other", files=misremember))
    monkeypatch.setattr(first_check, "identify", lambda _: "another card")
    with pytest.raises(framekiln.Error, match="status 7"):
        framekiln.load(unchecked)


def test_a_bundle_whose_first_check_fails_does_not_load(tmp_path, checker):
    wrong = edited_bundle(STORED, tmp_path / "bundle", uncheck, misremember)
    for _ in range(2):
        with pytest.raises(VerificationError, match=r"failed their first check here \(logits.*bound 0.0001"):
            framekiln.load(wrong)
        checker("raise SystemExit(7)")  # the failure is remembered
    before = contents(wrong)
    assert not all(check.passed for check in framekiln.verify(wrong, record=True))
    assert contents(wrong) == before


def test_a_check_that_does_not_finish_is_refused_and_not_remembered(unchecked, checker):
    for source, cause in (
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL, perhaps for lack of memory"),
        ("raise RuntimeError('CUDA error: an illegal instruction')", "an illegal instruction"),
        ("print('\"The GPU is full.\"')", "The GPU is full"),
        ("print('Welcome')", "cannot run"),
    ):
        checker(source)
        with pytest.raises(framekiln.Error, match=f"did not finish .*{cause}"):
            framekiln.load(unchecked)


def test_verify_is_remembered_and_can_be_recorded(unchecked, tmp_path, checker, monkeypatch):
    checker("raise SystemExit(7)")
    before = contents(unchecked)
    assert all(check.passed for check in framekiln.verify(unchecked))
    assert contents(unchecked) == before
    framekiln.load(unchecked)

    framekiln.verify(unchecked, record=True)
    monkeypatch.setenv("FRAMEKILN_CACHE", str(tmp_path / "another machine"))
    assert Bundle.open(unchecked).manifest.builds[0].checked
    assert contents(unchecked).keys() == before.keys()
    framekiln.load(unchecked)


def test_a_store_that_cannot_be_written_is_said(unchecked, tmp_path, checker, caplog):
    (tmp_path / "store").write_text("a file")
    passed = json.dumps([{"name": "logits", "measure": "relative error", "error": 0.0, "bound": 0.1}])
    checker(f"print({passed!r})")
    framekiln.load(unchecked)
    assert "each start will check again" in caplog.text


@pytest.mark.parametrize(
    ("output", "status", "said"),
    [
        (
            'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\n    ^^^\n'
            "triton.runtime.errors.OutOfResources: out of resource: shared memory\n",
            1,
            "triton.runtime.errors.OutOfResources: out of resource: shared memory",
        ),
        ("ptxas a.ptx, line 9; error   : Feature '.bf16' requires sm_80\n", 1, "Feature '.bf16' requires sm_80"),
        ("LLVM ERROR: Cannot select\n", -6, "LLVM ERROR: Cannot select; its process died of SIGABRT"),
    ],
)
def test_a_process_that_fails_is_quoted_and_memory_is_not_blamed(output, status, said):
    assert last_words(output.encode(), status).endswith(said)

"""What native programs leave behind, and what they need of the temporary folder."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import framekiln
from framekiln.runtime.execution import inductor

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
KILLED = """
import os, signal, sys, framekiln

model = framekiln.load(sys.argv[1])
print(len(model.generate("Hello.", max_tokens=3, stop_ids=[]).tokens), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
"""
FROZEN = """
import gc, os, sys
from framekiln.runtime.execution.inductor import PackageRunner

cycle = [PackageRunner(sys.argv[1], -1)]
cycle.append(cycle)
gc.freeze()  # as the server does
print(len(os.listdir(os.environ["TMPDIR"])))
"""


def run_script(script, argument, temporary):
    environment = os.environ | {"TMPDIR": str(temporary)}
    return subprocess.run([sys.executable, "-c", script, argument], env=environment, capture_output=True, text=True)


@linux_only
def test_loading_again_maps_no_more_libraries(text_bundle):
    def libraries_after_a_load():
        framekiln.load(text_bundle).generate("Hello.", max_tokens=2)
        gc.collect()
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}

    first = libraries_after_a_load()
    for _ in range(3):
        assert libraries_after_a_load() <= first


def test_models_that_share_programs_run_side_by_side(text_bundle):
    def answer(prompt):
        return framekiln.load(text_bundle).generate(prompt, seed=0, max_tokens=40, stop_ids=[]).tokens.tolist()

    prompts = ["One.", "Two, and then some more.", "Three?"]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, prompts)) == [answer(prompt) for prompt in prompts]


def test_a_killed_process_leaves_no_folder(text_bundle, tmp_path):
    done = run_script(KILLED, text_bundle, tmp_path)
    assert done.stdout == "3\n", done.stderr
    assert not list(tmp_path.iterdir())


def test_the_folder_of_a_gpu_program_goes_at_exit(text_bundle, tmp_path):
    """Its runner takes a CPU's package as well."""
    done = run_script(FROZEN, next((text_bundle / "programs").iterdir()), tmp_path)
    assert done.stdout == "1\n", done.stderr
    assert not list(tmp_path.iterdir())


@linux_only
def test_a_noexec_temporary_folder_is_named(text_bundle, text_checkpoint, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("failed to map segment from shared object")

    monkeypatch.setattr(inductor, "_CPU_PROGRAMS", {})
    monkeypatch.setattr("torch._C._aoti.AOTIModelContainerRunnerCpu", refuse)
    with pytest.raises(framekiln.Error, match=r"failed to map segment.*TMPDIR"):
        framekiln.load(text_bundle)
    monkeypatch.setattr(os, "statvfs", lambda folder: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(framekiln.Error, match=r"mounted noexec\. Set TMPDIR"):
        framekiln.load(text_bundle)
    with pytest.raises(framekiln.Error, match=r"mounted noexec\. Set TMPDIR"):
        framekiln.build(text_checkpoint, tmp_path / "bundle", device="cpu")

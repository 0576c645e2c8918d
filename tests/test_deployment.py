"""The runtime stands alone."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import NANO, NANO_DATA, assert_within

import framekiln

ROOT = Path(framekiln.__file__).parent
MAY_IMPORT = {
    "artifacts": set(),
    "kernels": {"artifacts"},
    "recipes": {"artifacts", "kernels"},
    "runtime": {"artifacts"},
}
SPEAK = """
import sys

BARRED = ("transformers", "triton", "huggingface_hub", "torch._dynamo", "torch._inductor",
          "framekiln.aot", "framekiln.recipes", "framekiln.kernels")

import framekiln
from framekiln.cli.main import app
from safetensors.torch import save_file

bundle, clip = sys.argv[1:]
text = "Sing hills the speech fires."
audio = framekiln.load(bundle).speak(text, clip, temperature=0, repetition_penalty=1)
save_file({"waveform": audio.waveform}, "audio.safetensors")
app(["speak", bundle, text, "--voice", clip, "-o", "audio.wav"], standalone_mode=False)
sys.exit(" ".join(name for name in sys.modules if name.startswith(BARRED)) or None)
"""


def test_speaking_from_a_moved_read_only_bundle_with_no_compiler(built, nano_options, device, tmp_path):
    bundle = shutil.copytree(built("nano", NANO / "checkpoint", device=device, **nano_options), tmp_path / "ein Bündel")
    paths = [bundle, *bundle.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = [path.stat().st_mtime_ns for path in paths]  # permissions alone would not stop root
    environment = {name: value for name, value in os.environ.items() if name != "CXX"} | {"PATH": ""}
    command = [sys.executable, "-c", SPEAK, bundle, NANO / "reference.wav"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [path.stat().st_mtime_ns for path in paths] == before
    assert_within(load_file(tmp_path / "audio.safetensors")["waveform"], NANO_DATA["e2e.voice_clone.waveform"], 5e-5)
    assert (tmp_path / "audio.wav").exists()


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    nodes = [node for file in (ROOT / package).glob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    siblings = {node.module.partition(".")[0] for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 2}
    assert siblings <= MAY_IMPORT[package]

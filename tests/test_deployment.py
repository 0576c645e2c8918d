"""Shipping: the runtime stands alone, bundles come from the hub, and the package works once installed."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import soundfile
import torch
from packaging.requirements import Requirement
from safetensors.torch import load_file
from support import CODEC, FIXTURES, NANO, NANO_DATA, TEXT, assert_within

import framekiln

ROOT = Path(framekiln.__file__).parent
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
WITHOUT_POSIX = """
import os, signal, sys
import torch  # which goes by the platform's name

for name in ("fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"):
    sys.modules[name] = None
for name in ("O_DIRECTORY", "ST_NOEXEC", "fork", "killpg", "sched_getaffinity", "statvfs", "sysconf", "uname"):
    vars(os).pop(name, None)
del os.register_at_fork, signal.SIGHUP

import framekiln
from framekiln.cli.main import app

bundle, clip, checkpoint = sys.argv[1:]
model = framekiln.load(bundle)
model.encode_voice(clip).save("voice.safetensors")
model.speak("Hello.", "voice.safetensors", min_frames=3, max_frames=3).save("audio.wav")
app(["speak", bundle, "--input", "lines.txt", "-o", "clips", "--max-frames", "3"], standalone_mode=False)
for _ in range(2):  # a new folder, and then one that replaces it
    framekiln.rebind(bundle, checkpoint, "rebound")
assert all(check.passed for check in framekiln.verify("rebound"))
import framekiln.runtime.server.app
"""


def test_an_onnx_bundle_needs_nothing_of_posix(tmp_path):
    (tmp_path / "lines.txt").write_text("Bring bread.\n")
    arguments = [FIXTURES / "release-0.1.0" / "nano-onnx", NANO / "reference.wav", NANO / "checkpoint"]
    command = [sys.executable, "-c", WITHOUT_POSIX, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert soundfile.info(tmp_path / "audio.wav").frames == 3 * 192
    assert len(list((tmp_path / "clips").glob("*.wav"))) == 1


def required_by(extra, platform):
    """The packages that an extra asks for on a platform, through the other extras that it names."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    names = set()
    for requirement in map(Requirement, extras[extra]):
        if requirement.marker and not requirement.marker.evaluate(platform):
            continue
        if requirement.name == "framekiln":
            names.update(*(required_by(inner, platform) for inner in requirement.extras))
        else:
            names.add(requirement.name)
    return names


@pytest.mark.parametrize(
    ("system", "machine", "wanted"),
    [
        ("linux", "x86_64", {"triton", "tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu13-libs"}),
        ("linux", "aarch64", {"triton"}),
        ("darwin", "arm64", set()),
    ],
)
def test_the_dev_extra_asks_only_for_wheels_that_a_platform_has(system, machine, wanted):
    names = required_by("dev", {"sys_platform": system, "platform_machine": machine})
    assert {name for name in names if "tensorrt" in name or name == "triton"} == wanted


def test_the_demo_installs_only_the_build_extra_and_the_tests_install_the_rest(tmp_path):
    """The environment's Python and pip are stand-ins that do nothing."""

    def installed_by(target):
        command = ["make", target, "PYTHON=true", f"BIN={tmp_path / 'bin'}"]
        printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
        return [line.split()[-1] for line in printed.splitlines() if "pip install" in line]

    for folder in ("bin", ".venv"):
        (tmp_path / folder).mkdir()
    for program in ("pip", "python", "pytest"):
        (tmp_path / "bin" / program).symlink_to(shutil.which("true"))
    for file in ("Makefile", "pyproject.toml"):
        shutil.copy2(ROOT / file, tmp_path)
    assert [installed_by(target) for target in ("demo", "test", "demo")] == [["'.[build]'"], ["'.[dev]'"], []]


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


def test_loading_by_hub_id(cpu_bundle, cpu_nano, tmp_path, monkeypatch):
    """The hub is its client's own cache, offline."""
    repository = tmp_path / "models--acme--nano"
    commit = "a" * 40
    shutil.copytree(cpu_bundle, repository / "snapshots" / commit, ignore=shutil.ignore_patterns("golden.*"))
    (repository / "refs").mkdir()
    for branch in ("main", "v1"):
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    settings = {"seed": 0, "min_frames": 3, "max_frames": 3}
    for name in ("acme/nano", "acme/nano@v1"):
        assert torch.equal(
            framekiln.load(name).speak(TEXT, **settings).waveform, cpu_nano.speak(TEXT, **settings).waveform
        )
    with pytest.raises(framekiln.Error, match=r"hub could not supply its golden\.safetensors"):
        framekiln.verify("acme/nano")
    with pytest.raises(framekiln.Error, match=r"hub could not supply its manifest\.json"):
        framekiln.load("acme/other")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme").mkdir()  # now it reads as a mistyped path
    with pytest.raises(framekiln.Error, match="not a bundle"):
        framekiln.load("acme/nano")


def as_wheel(source):
    """By way of the sdist."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    return next((source / "dist").glob("*.whl"))


def as_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("package", "pin"), [(as_wheel, "top_k=7"), (as_git_url, "none")], ids=["wheel", "git"])
def test_an_installed_copy_builds_and_speaks(cpu_bundle, tmp_path, package, pin):
    """A pin makes it compile one program itself. The others come from the store."""
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "out", "dist", "*.egg-info")
    )
    site = tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, package(source)], check=True
    )
    # An editable install would stand in for a file that this one lacks.
    folders = ("aot", "artifacts", "cli", "kernels", "recipes", "runtime")
    files = [file for name in folders for file in (source / name).rglob("*") if file.is_file()]
    wanted = [file.relative_to(source) for file in files if file.suffix != ".pyc"]
    assert not [file for file in wanted if not (site / "framekiln" / file).exists()]
    shutil.rmtree(source)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    names = "import framekiln as f; [getattr(f, name) for name in f.__all__]; print(f.__file__)"
    assert run(sys.executable, "-c", names).startswith(str(site))
    options = ["--codec", CODEC / "checkpoint", "--device", "cpu", "--context", 256, "--pin", pin]
    run(site / "bin" / "framekiln", "build", NANO / "checkpoint", "-o", "nano", *options)
    run(sys.executable, "-m", "framekiln", "speak", "nano", TEXT, "-o", "o.wav", "--min-frames", 5, "--max-frames", 5)
    assert soundfile.info(tmp_path / "o.wav").frames == 5 * 192

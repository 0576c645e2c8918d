"""Bundles are built once a run and shared. Tests that take `device` run on the CPU, and on a GPU if there is one."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import CODEC, NANO
from support.text_models import write_checkpoint
from support.voice import build_voice

import framekiln
from framekiln.aot import machine
from framekiln.cli.main import main

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before any kernel is defined
if shutil.which("g++"):
    os.environ.setdefault("CXX", str(Path(__file__).parent / "support" / "bin" / "g++"))

IN_A_LANE = "PYTEST_XDIST_WORKER" in os.environ
# A test that takes one of these, even through another fixture, is marked `compiles`.
COMPILING_FIXTURES = {"built", "voice_bundle"}
# These build without such a fixture.
COMPILING_TESTS = ("test_auto_", "test_engines_build_", "test_the_documented_recipe")
# The longest runs of Triton's interpreter.
SLOW_TESTS = ("test_matvec[", "test_frequencies_match_upstream[")
# The bundles of the first lane. One test may take several of them, so they stay together.
FIRST_LANE_FIXTURES = {"nano_options", "text_checkpoint", "voice_bundle"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark what `make check` leaves out, and divide the tests among the two processes of `make test`."""
    for item in items:
        fixtures = set(getattr(item, "fixturenames", ()))
        if fixtures & COMPILING_FIXTURES or item.name.startswith(COMPILING_TESTS):
            item.add_marker(pytest.mark.compiles)
        if item.name.startswith(SLOW_TESTS):
            item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.xdist_group(group_of(item, fixtures)))


def group_of(item, fixtures):
    """Tests that compile run in two lanes, so that no bundle is built twice.

    The rest go, a file at a time, to whichever process is free, which evens the lanes out.
    """
    if not item.get_closest_marker("compiles"):
        return item.path.stem
    evens_out = "bfloat16_logits" in item.name or item.path.stem.startswith("test_hybrid")
    return "first-lane" if fixtures & FIRST_LANE_FIXTURES or evens_out else "second-lane"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fail a test that starts a compiler, itself or in a fixture, and would still be part of `make check`."""

    def compile_nothing(jobs, *arguments):
        if jobs:
            pytest.fail("This test starts a compiler. Take the `built` fixture, or mark it `compiles`.")
        yield from ()

    with pytest.MonkeyPatch.context() as patch:
        if not any(item.get_closest_marker(name) for name in ("compiles", "slow", "gpu")):
            patch.setattr("framekiln.aot.backends.compiling.compile_all", compile_nothing)
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def store(tmp_path_factory):
    """An empty store, so that every run really compiles. FRAMEKILN_TEST_CACHE names one to keep between runs."""
    root = tmp_path_factory.getbasetemp()
    folder = os.environ.get("FRAMEKILN_TEST_CACHE") or (root.parent if IN_A_LANE else root) / "store"
    with pytest.MonkeyPatch.context() as patch:
        if IN_A_LANE:  # the other lane has the other half of the cores
            half = max(1, machine.cores() // 2)
            patch.setattr(machine, "cores", lambda: half)
            torch.set_num_threads(half)
        patch.setenv("FRAMEKILN_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def built(tmp_path_factory, store):
    """`built(name, model, **options)` builds a bundle the first time that it is asked for."""
    root = tmp_path_factory.mktemp("bundles")

    def build(name, model, **options):
        path = root / f"{name}-{options['device']}-{options.get('backend')}"
        return path if path.exists() else framekiln.build(model, path, **options)

    return build


@pytest.fixture(scope="session")
def nano_options():
    """A build with these options, or with another batch list of 1 and 3, finds its programs in the store."""
    return {"codec": CODEC / "checkpoint", "dtype": "float32", "context": 256, "batch": [1, 3]}


@pytest.fixture(scope="session")
def nano(built, nano_options, device):
    return framekiln.load(built("nano", NANO / "checkpoint", device=device, **nano_options))


@pytest.fixture(scope="session")
def cpu_bundle(built, nano_options):
    return built("nano", NANO / "checkpoint", device="cpu", **nano_options)


@pytest.fixture(scope="session")
def cpu_nano(cpu_bundle):
    return framekiln.load(cpu_bundle)


@pytest.fixture(scope="session")
def text_checkpoint(tmp_path_factory):
    """A tiny qwen3. With four programs, it is the quickest model to build."""
    return write_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(scope="session")
def text_bundle(built, text_checkpoint):
    return built("qwen3", text_checkpoint, device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def voice_bundle(built):
    return build_voice(built, "cpu")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a module and its entry points on the path, as pip would."""

    def install(module, source, points):
        about = tmp_path / "site" / f"{module}-1.0.dist-info"
        about.mkdir(parents=True)
        (about.parent / f"{module}.py").write_text(source)
        (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        lines = [f"[{group}]\n{name} = {value}\n" for group, own in points.items() for name, value in own.items()]
        (about / "entry_points.txt").write_text("".join(lines))
        monkeypatch.syspath_prepend(about.parent)
        sys.modules.pop(module, None)

    return install


@pytest.fixture
def always_checked(monkeypatch):
    """Builds find no verdict of an earlier one."""
    monkeypatch.setattr("framekiln.aot.build.recall", lambda facts: None)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)


@pytest.fixture
def run(capsys):
    """Run the command line, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return run

"""Whatever happens to a build, its output is the old bundle or the new one, whole."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import support
from support import contents, edited_checkpoint

import framekiln
from framekiln.aot.backends.pool import _Worker
from framekiln.artifacts.bundle import Bundle


@pytest.fixture(scope="module")
def tuned(text_checkpoint, tmp_path_factory):
    """Built once, so that its passed checks do not reach the store in the middle of a sweep of faults."""
    folder = tmp_path_factory.mktemp("atomic")
    model = edited_checkpoint(text_checkpoint, folder / "tuned", tensors=lambda t: t["model.norm.weight"].neg_())
    framekiln.build(model, folder / "bundle", device="cpu")
    return model


def version_at(output):
    """The model that a whole bundle was built from."""
    bundle = Bundle.open(output)
    bundle.check_files()
    assert set(contents(bundle.root)) == {"manifest.json", *bundle.manifest.files}
    return "new" if bundle.manifest.source == "tuned" else "old"


def under_faults(mode, model, old, folder):
    """The exit status and the output of each build."""
    command = [sys.executable, Path(support.__file__).with_name("faults.py"), mode, model, old, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return [(status, folder / str(count) / "bundle") for count, status in enumerate(json.loads(done.stdout))]


@pytest.mark.parametrize("mode", ["kill", "kill-without-swap"])
def test_a_build_killed_at_any_point(tuned, text_bundle, tmp_path, mode):
    results = under_faults(mode, tuned, text_bundle, tmp_path)
    assert {status for status, _ in results} == {-signal.SIGKILL}
    versions = [version_at(output) for _, output in results]
    turn = versions.index("new")
    assert versions == ["old"] * turn + ["new"] * (len(versions) - turn)
    assert turn > 8
    for _, output in results[turn - 1 : turn + 1]:  # the next build clears up
        assert version_at(framekiln.build(tuned, output, device="cpu")) == "new"
        assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("mode", ["full", "limit"])
def test_a_disk_that_fills_at_any_point(tuned, text_bundle, tmp_path, mode):
    results = under_faults(mode, tuned, text_bundle, tmp_path)
    assert sum(status == 2 for status, _ in results) > 5
    for status, output in results:
        assert (status, version_at(output)) in ((2, "old"), (0, "new"))
        assert list(output.parent.iterdir()) == [output]


def test_builds_that_race_for_one_output(text_checkpoint, text_bundle, tuned, tmp_path):
    output = tmp_path / "bundle"
    seen = []

    def overtake(line):
        if line.startswith("Check"):
            seen.append(version_at(framekiln.build(tuned, output, device="cpu")))

    seen.append(version_at(framekiln.build(text_checkpoint, output, device="cpu", progress=overtake)))
    assert seen == ["new", "old"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: framekiln.build(model, output, device="cpu"), [tuned, text_checkpoint] * 2))
    assert version_at(output) in seen
    assert list(tmp_path.iterdir()) == [output]


def test_what_appears_at_the_output_during_a_build_is_kept(text_checkpoint, text_bundle, tmp_path):
    output = shutil.copytree(text_bundle, tmp_path / "bundle")
    with pytest.raises(framekiln.Error, match=r"holds notes\.txt"):
        framekiln.build(
            text_checkpoint,
            output,
            device="cpu",
            progress=lambda line: line.startswith("Check") and (output / "notes.txt").write_text("mine"),
        )
    assert contents(output) == contents(text_bundle) | {"notes.txt": b"mine"}


def test_no_two_compilers_share_an_inductor_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "shared")
    with mock.patch("subprocess.Popen") as start:
        for name in ("0.log", "1.log"):
            _Worker({}, tmp_path / name)
    assert [call.kwargs["env"]["TORCHINDUCTOR_CACHE_DIR"] for call in start.mock_calls if "env" in call.kwargs] == [
        str(tmp_path / name) for name in "01"
    ]

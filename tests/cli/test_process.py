"""Commands on a full disk, in a narrow locale, with too much input, and under signals."""

import io
import json
import os
import signal
import subprocess
import sys

import pytest
from support import TEXT

from framekiln.cli.main import main

COMMAND = (sys.executable, "-m", "framekiln")
SHORT = ("--min-frames", "2", "--max-frames", "2")


def status_with_output(target, arguments, monkeypatch):
    with io.TextIOWrapper(io.BufferedWriter(io.FileIO(target, "w"))) as output, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", output)
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
    return ended.value.code


def test_a_full_disk_is_one_message_and_a_closed_pipe_none(cpu_bundle, monkeypatch, capsys):
    for arguments in (
        ("--help",),
        ("inspect", cpu_bundle),
        ("inspect", cpu_bundle, "--json"),
        ("speak", cpu_bundle, TEXT, "-o", "-", *SHORT),
    ):
        assert status_with_output("/dev/full", arguments, monkeypatch) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: Cannot write to standard output: No space left")
        reader, writer = os.pipe()
        os.close(reader)
        assert status_with_output(writer, arguments, monkeypatch) == 0
        assert not capsys.readouterr().err


def test_huge_input_is_refused_before_a_bundle_is_opened(run, tmp_path, monkeypatch):
    huge = tmp_path / "huge.txt"
    with huge.open("wb") as file:
        file.truncate(3 * 2**30)
    assert "limit of 256 MiB" in run("speak", "absent", "-i", huge, "-o", tmp_path / "out", status=2).err
    with huge.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert "limit of 256 MiB" in run("generate", "absent", "-", status=2).err
    monkeypatch.setattr("sys.stdin", None)
    assert "closed" in run("generate", "absent", "-", status=2).err


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (PermissionError(13, "Permission denied", "store"), 2, "Permission denied: 'store'"),
        (MemoryError(), 2, "out of memory"),
        (UnicodeEncodeError("ascii", "café", 3, 4, "no"), 2, "PYTHONUTF8"),
        (KeyError("defect"), 3, "Traceback"),
    ],
)
def test_only_a_failed_check_exits_with_one(run, monkeypatch, failure, status, message):
    def fail():
        raise failure

    monkeypatch.setattr("framekiln.cli.cache.Store.default", fail)
    assert message in run("cache", "list", status=status).err


def test_an_id_that_the_locale_cannot_name_fails_alone(cpu_bundle, tmp_path):
    lines = [{"id": "grüße", "text": "A"}, {"text": "A", "voice": "é.wav"}, {"id": "plain", "text": "Grüße"}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*COMMAND, "speak", cpu_bundle, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out", *SHORT]
    done = subprocess.run(command, env=os.environ | locale, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert "cannot name a file in this locale" in done.stderr
    assert [path.name for path in (tmp_path / "out").glob("*.wav")] == ["plain.wav"]


def test_sigterm_leaves_no_temporary_folder(cpu_bundle, tmp_path):
    command = [*COMMAND, "speak", cpu_bundle, "Bring bread. " * 400, "-o", "-", "--min-frames", "150"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(4) == b"RIFF"
            process.send_signal(signal.SIGTERM)
            process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, list(tmp_path.iterdir())) == (143, [])

"""With --json, standard output is one JSON document, however a command fails."""

import json
import os
import signal

import pytest
from support import FIXTURES, edit_tensors, edited_bundle

from framekiln.artifacts.errors import HubError, VerificationError

FAILING = [
    ("build", "absent", "-o", "new"),
    ("build", "--dry-run"),
    ("rebind", "absent", "model", "-o", "new"),
    ("generate", "absent", "Hello."),
    ("verify", "absent"),
    ("inspect", "absent"),
    ("diff", "absent", "absent"),
    ("bench", "absent"),
    ("eval", "absent"),
    ("cache", "prune", "--max-size", "much"),
]


@pytest.mark.parametrize("words", FAILING, ids=" ".join)
def test_every_commands_error(run, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = run(*words, status=2)
    assert plain.out == ""
    printed = run(*words, "--json", status=2)
    assert printed.err == plain.err
    message = plain.err.rpartition("error: ")[2].strip()
    assert json.loads(printed.out) == {"error": message, "kind": "input", "status": 2}


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (("verify", "--json"), "BUNDLE"),
        (("verify", "b", "--agianst", "m", "--json"), "--agianst"),
        (("diff", "--json", "a", "b", "--seconds", "long"), "--seconds"),
        (("verfy", "--json"), "verfy"),
    ],
)
def test_words_that_cannot_be_parsed(run, words, named):
    found = json.loads(run(*words, status=2).out)
    assert (found["kind"], named in found["error"]) == ("usage", True)


@pytest.mark.parametrize(
    ("error", "kind", "status"),
    [
        (VerificationError("They disagree."), "check", 1),
        (HubError("It is gated."), "hub", 2),
        (MemoryError(), "input", 2),
        (KeyError("ours"), "defect", 3),
        (KeyboardInterrupt(), "stopped", 130),
        (None, "stopped", 143),
    ],
)
def test_each_kind(run, monkeypatch, error, kind, status):
    def fail(*arguments, **options):
        raise error or signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("framekiln.artifacts.bundle.inspect", fail)
    found = json.loads(run("inspect", "b", "--json", status=status).out)
    assert (found["kind"], found["status"]) == (kind, status)


def test_a_name_that_is_not_utf_8_or_is_the_option(run):
    assert "caf" in json.loads(run("inspect", os.fsdecode(b"caf\xe9"), "--json", status=2).out)["error"]
    assert run("inspect", "--", "--json", status=2).out == ""


def test_a_bundle_for_another_machine(run, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    words = ("generate", FIXTURES / "bundle-format-1", "Hello.", "--device", "cpu", "--json")
    assert json.loads(run(*words, status=2).out)["kind"] == "misfit"


def test_a_failed_check_prints_its_result_alone(run, text_bundle, tmp_path):
    def damage(folder):
        edit_tensors(folder / "weights.safetensors", lambda tensors: tensors["backbone.0.up"].neg_())

    faulty = edited_bundle(text_bundle, tmp_path / "b", files=damage)
    assert json.loads(run("verify", faulty, "--json", status=1).out)["passed"] is False
    assert json.loads(run("verify", "absent", "--json", status=2).out)["status"] == 2


def test_a_file_of_requests(run, text_bundle, tmp_path):
    source = tmp_path / "lines.jsonl"
    results = tmp_path / "results.jsonl"
    words = ("generate", text_bundle, "-i", source, "-o", results, "--max-tokens", 1, "--json")
    source.write_text('{"text": "Hello."}\n')
    assert run(*words).out.startswith("1 done")
    source.write_text('{"text": "Hello."}\n{"text": "Hello.", "seed": "x"}\n')
    assert "1 of 2 lines failed" in json.loads(run(*words, status=2).out)["error"]

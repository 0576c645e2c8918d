"""The command line."""

import io
import json
import shutil

import pytest
import soundfile
import torch
from support import CODEC, FIXTURES, NANO, NANO_CASES, NANO_DATA, TEXT, assert_within

from framekiln.aot.checks import measures
from framekiln.artifacts.errors import HubError
from framekiln.artifacts.hub import Repository
from framekiln.cli import demo

GREEDY = ("--temperature", 0, "--repetition-penalty", 1)


def test_build_verify_inspect(run, cpu_bundle, tmp_path, always_checked):
    options = ("--codec", CODEC / "checkpoint", "--device", "cpu", "--context", 256, "--batch", "3,1")
    printed = run("build", NANO / "checkpoint", "-o", tmp_path / "b", *options)
    assert "Checking the inductor programs" in printed.err
    assert "Built and verified" in printed.out
    assert json.loads(run("verify", tmp_path / "b", "--json").out)["passed"]
    assert json.loads(run("inspect", tmp_path / "b", "--json").out)["builds"][0]["batches"] == [1, 3]
    assert "codec.block" in run("inspect", tmp_path / "b").out
    assert str(FIXTURES) not in (tmp_path / "b" / "manifest.json").read_text()


def test_a_failed_verification_exits_with_one(run, cpu_bundle, monkeypatch):
    monkeypatch.setitem(measures.BOUNDS, "float32", 0.0)
    assert "FAILED" in run("verify", cpu_bundle, status=1).out


def test_speak(run, cpu_bundle, tmp_path):
    case = next(case for case in NANO_CASES["end_to_end"] if case["prompt_text"])
    voice = ("--voice", NANO / case["reference_wav"], "--transcript", case["prompt_text"])
    printed = run("speak", cpu_bundle, case["text"], "-o", tmp_path / "o.wav", *voice, *GREEDY, "--max-frames", 14)
    assert "cut off by --max-frames" in printed.err
    samples, rate = soundfile.read(tmp_path / "o.wav", dtype="float32")
    assert rate == case["sample_rate"]
    assert_within(torch.from_numpy(samples).T, NANO_DATA[case["expected_waveform"]].clamp(-1, 1), 1e-4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_from_standard_input(run, cpu_bundle, monkeypatch, encoding):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{TEXT}\r\n".encode(encoding))))
    printed = run("generate", cpu_bundle, "-", "--temperature", "0,0,0,0,0,0", *GREEDY[2:], "--max-frames", 14)
    assert [list(map(int, line.split())) for line in printed.out.splitlines()] == NANO_DATA["plain_en.codes"].tolist()


def test_bench(run, built, nano_options, device):
    bundle = built("nano", NANO / "checkpoint", device=device, **nano_options)
    report = json.loads(run("bench", bundle, "--steps", 4, "--seconds", 0, "--json").out)
    modes = ["bundle", "eager"] if device == "cpu" else ["bundle", "eager + graph", "eager"]
    assert [timing["mode"] for timing in report["timings"]] == modes
    # Three layers and seven local steps, six of which look their q, k and v up; the heads, norms and table offsets.
    block, projection = 4 * 64 * 64 + 2 * 64 * 128 + 9 * 64 + 128 + 8, 3 * 64 * 64 + 5 * 64
    floats = 10 * block - 6 * projection + (2 + 6 * 64) * 64 + 8 * 128
    assert round(report["weights_mb_a_step"] * 1e6) == 4 * floats + 7 * 8
    assert set(report["batches_ms"]) == {"guided", "batch 3"}
    assert set(report["eager_batches_ms"]) == {"batch 3"}
    for timing in report["timings"]:
        assert set(timing["stages_ms"]) == {"prefill", "backbone", "frame part", "codec, first frame", "codec, a frame"}
        assert min(value for value in timing.values() if isinstance(value, float)) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("",), "empty"),
        ((TEXT, "--top-p", 7), "top_p must be"),
        ((TEXT, "--top-k", "many"), "--top-k takes numbers"),
        ((TEXT, "--voice", "absent.wav"), "absent.wav"),
        ((TEXT, "--device", "cuda"), "--device"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, cpu_bundle, tmp_path, arguments, message):
    (line,) = run("speak", cpu_bundle, *arguments, "-o", tmp_path / "o.wav", status=2).err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not list(tmp_path.iterdir())


def test_mistakes_in_other_commands(run, tmp_path):
    assert "not a bundle" in run("inspect", tmp_path, status=2).err
    assert "NAME=VALUE" in run("build", NANO / "checkpoint", "-o", tmp_path, "--pin", "top_k", status=2).err
    assert "MOSS-TTS-Nano" in run("build", "nano", "-o", tmp_path, "--random-weights", status=2).err


def test_impossible_paths(run, cpu_bundle, tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.chdir(tmp_path)
    for path in ("~nobody9/x", "loop", "x" * 300, "caf\udce9"):
        for arguments in (("build", NANO / "checkpoint", "-o", path), ("build", path, "-o", "b"), ("inspect", path)):
            assert "Cannot use the path" in run(*arguments, status=2).err
    monkeypatch.chdir(shutil.copytree(cpu_bundle, tmp_path / "bundle"))
    assert "working folder" in run("build", ".", "-o", ".", status=2).err
    assert "twice" in run("build", ".", "-o", "../b", "--pin", "top_k=1", "--pin", "top_k=2", status=2).err


def test_the_demo_says_what_it_falls_back_on(cpu_bundle, tmp_path, monkeypatch, capsys):
    def refuse(repository, file):
        raise HubError(f"No {file}.")

    monkeypatch.setattr(Repository, "download", refuse)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    demo.demo(FIXTURES, tmp_path)
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("cannot supply MOSS-TTS-Nano", "SmolLM2", "weights are random"))
    assert soundfile.info(tmp_path / "noise.wav").frames >= 12 * 192

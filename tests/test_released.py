"""What users made with framekiln 0.1.0 still opens, runs, verifies, rebinds and resumes."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import msgspec
import pytest
import torch
from msgspec import structs
from support import (
    CODEC,
    FIXTURES,
    NANO,
    NANO_CASES,
    NANO_DATA,
    assert_within,
    contents,
    edited_checkpoint,
    settings_of,
)
from support.text_models import QUESTIONS, Reference, write_checkpoint

import framekiln
from framekiln.aot.kiln_file import read_kiln_file
from framekiln.aot.matching import read_like
from framekiln.artifacts.bundle import Bundle
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare

COMMIT = "f43111e54d2166fe032b55abc430dbe9d4984c9b"
RELEASED = FIXTURES / "release-0.1.0"
ONNX_BUNDLE = RELEASED / "nano-onnx"
CONTINUATION = next(case for case in NANO_CASES["end_to_end"] if case["name"] == "continuation_mono_reference")
SHORT = ("--seed", 1, "--min-frames", 3, "--max-frames", 3)


def assert_verifies(bundle, **options):
    checks = framekiln.verify(bundle, **options)
    assert "request from text" in [check.name for check in checks]
    assert [check for check in checks if not check.passed] == []


def assert_speaks_as_upstream(model, case, voice, transcript=None):
    audio = model.speak(case["text"], voice, transcript, max_text_tokens=case["max_text_tokens"], **settings_of(case))
    assert_within(audio.waveform, NANO_DATA[case["expected_waveform"]], 5e-5)


def test_an_onnx_bundle_runs_and_verifies():
    model = framekiln.load(ONNX_BUNDLE)
    for case in NANO_CASES["end_to_end"]:
        clip = case["reference_wav"] and NANO / case["reference_wav"]
        assert_speaks_as_upstream(model, case, clip, case["prompt_text"])
    assert framekiln.inspect(ONNX_BUNDLE)["format"] == 1
    assert_verifies(ONNX_BUNDLE, against=NANO / "checkpoint", codec=CODEC / "checkpoint")


def test_an_onnx_bundle_rebinds(tmp_path):
    def tune(tensors):
        tensors["transformer.ln_f.weight"].neg_()

    tuned = edited_checkpoint(NANO / "checkpoint-safetensors", tmp_path / "tuned", tensors=tune)
    assert_verifies(framekiln.rebind(ONNX_BUNDLE, tuned, tmp_path / "bundle"), against=tuned)


def test_a_saved_voice_suits_an_old_bundle():
    assert_speaks_as_upstream(framekiln.load(ONNX_BUNDLE), CONTINUATION, RELEASED / "voice.safetensors")


def test_a_saved_voice_suits_a_new_bundle(cpu_nano):
    assert_speaks_as_upstream(cpu_nano, CONTINUATION, framekiln.Voice.load(RELEASED / "voice.safetensors"))


@pytest.mark.parametrize(
    ("command", "source", "options"),
    [
        ("speak", "lines.txt", ["-o", "plain"]),
        ("speak", "requests.jsonl", ["-o", "json", "--format", "flac"]),
        ("speak", "lines.txt", ["-o", "voiced", "--voice", "../voice.safetensors", "--temperature", 0.5, "--top-k", 5]),
        ("generate", "lines.txt", ["-o", "codes.jsonl"]),
    ],
    ids=["plain", "json", "voiced", "codes"],
)
def test_a_batch_resumes(run, tmp_path, monkeypatch, command, source, options):
    shutil.copy(RELEASED / "voice.safetensors", tmp_path)
    batch = shutil.copytree(RELEASED / "batch", tmp_path / "batch")
    monkeypatch.chdir(batch)
    clips = {name: content for name, content in contents(batch).items() if name.endswith((".wav", ".flac"))}
    with (batch / source).open("a") as file:
        file.write('{"text": "One more."}\n' if source.endswith(".jsonl") else "One more.\n")
    assert run(command, ONNX_BUNDLE, "--input", source, *options, *SHORT).out.startswith("1 done, 2 done before")
    assert clips.items() <= contents(batch).items()


@pytest.mark.parametrize(
    ("name", "checkpoint", "codec"),
    [
        ("nano-int8", NANO / "checkpoint", None),
        ("omnivoice", FIXTURES / "omnivoice/checkpoint", FIXTURES / "omnivoice/checkpoint/audio_tokenizer"),
        ("edgerock", FIXTURES / "edgerock/checkpoint", None),
    ],
    ids=["nano-int8", "omnivoice", "edgerock"],
)
def test_a_stored_plan_fits_todays_recipe(tmp_path, name, checkpoint, codec):
    """`read_like` refuses a model that needs other programs, as `rebind` does."""
    shutil.copy(RELEASED / "manifests" / f"{name}.json", tmp_path / "manifest.json")
    bundle = Bundle.open(tmp_path)
    bundle.check_intact()
    stored = bundle.manifest.plan
    today = read_like(bundle, checkpoint, codec).plan
    for part in ("programs", "routines", "state"):
        assert getattr(stored, part) == getattr(today, part), part
    assert stored.decoder == structs.replace(today.decoder, most_context=0)  # which format 1 does not record
    if codec:
        assert structs.replace(today.codec, source=stored.codec.source) == stored.codec


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("edgerock", ["edgerock"]),
        ("local", ["local", "local-frame"]),
        ("local-v1.5", ["v1.5-1024", "v1.5-4096"]),
        ("nano", ["nano", "nano-cpu"]),
        ("text", ["SmolLM2-135M-Instruct", "Qwen3-1.7B"]),
    ],
)
def test_the_kiln_files_of_the_manual_are_read(name, outputs):
    assert [order.output.name for order in read_kiln_file(RELEASED / "examples" / f"{name}.toml")] == outputs


@pytest.mark.compiles
def test_a_kiln_file_builds(nano_options, tmp_path):
    """It shares its programs with the other ONNX builds of Nano."""
    for fixture in (NANO, CODEC):
        (tmp_path / fixture.name).symlink_to(fixture.resolve())
    (tmp_path / "project").mkdir()
    (bundle,) = framekiln.build_all(shutil.copy(RELEASED / "kiln.toml", tmp_path / "project"))
    assert bundle == tmp_path / "project" / "out" / "nano-onnx-256"
    assert_speaks_as_upstream(framekiln.load(bundle), CONTINUATION, RELEASED / "voice.safetensors")


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """The folder in which the Phi-3 recipe is installed."""
    about = tmp_path / "site" / "framekiln_phi3-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: framekiln_phi3\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[framekiln.recipes]\nphi3 = framekiln_phi3:recipe\n")
    shutil.copy(RELEASED / "framekiln_phi3.py", about.parent)
    monkeypatch.syspath_prepend(about.parent)
    sys.modules.pop("framekiln_phi3", None)  # today's manual has a module of the same name
    yield about.parent
    sys.modules.pop("framekiln_phi3", None)


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("phi3"), "phi3", pad_token_id=None)


def assert_generates_as_upstream(bundle, checkpoint):
    reference = Reference(checkpoint)
    wanted = reference.greedy(reference.prompt(QUESTIONS[0]), 32)
    assert torch.equal(framekiln.load(bundle).generate(QUESTIONS[0], max_tokens=32, stop_ids=[]).tokens, wanted)


@pytest.mark.compiles
def test_the_recipe_of_the_manual_builds(plugin, phi3, tmp_path):
    assert_generates_as_upstream(framekiln.build(phi3, tmp_path / "bundle", device="cpu"), phi3)


def released_source(folder):
    """Unpack the release from git's history, and return the folder to import it from."""
    root = Path(__file__).parents[1]
    if not shutil.which("git") or subprocess.run(["git", "-C", root, "cat-file", "-e", COMMIT]).returncode:
        pytest.skip("needs git's history, from which the released code is taken")
    packages = ["__init__.py", "__main__.py", "aot", "artifacts", "cli", "kernels", "recipes", "runtime"]
    archive = subprocess.check_output(["git", "-C", root, "archive", "--prefix=framekiln/", COMMIT, *packages])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.mark.compiles
def test_an_inductor_bundle_runs_verifies_and_rebinds(plugin, phi3, tmp_path):
    """Such a bundle suits one torch and one processor, so the released code builds it here."""
    bundle = tmp_path / "bundle"
    path = os.pathsep.join(map(str, [released_source(tmp_path / "released"), plugin]))
    command = [sys.executable, "-P", "-m", "framekiln", "build", phi3, "-o", bundle, "--device", "cpu", "--jobs", "1"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    described = framekiln.inspect(bundle)
    assert described["format"] == 1
    assert list(described["builds"][0]["backends"]) == ["inductor"]
    assert_generates_as_upstream(bundle, phi3)
    assert_verifies(bundle, against=phi3)

    tuned = edited_checkpoint(phi3, tmp_path / "tuned", tensors=lambda tensors: tensors["model.norm.weight"].neg_())
    rebound = framekiln.rebind(bundle, tuned, tmp_path / "rebound")
    assert_generates_as_upstream(rebound, tuned)
    assert_verifies(rebound)


def test_a_speech_recipe_written_after_the_released_example_gives_the_same_plan(install, nano_options, tmp_path):
    """The released manual pointed to moss_nano.py as the example to copy."""
    source = (released_source(tmp_path) / "framekiln" / "recipes" / "moss_nano.py").read_text()
    source = source.replace("from ..", "from framekiln.").replace("from . ", "from framekiln.recipes ")
    options = Options(context=256, codec=str(nano_options["codec"]))
    built_in = prepare(str(NANO / "checkpoint"), options)
    points = {"framekiln.recipes": {"moss_tts_nano": "copied_nano:recipe"}}
    install("copied_nano", source.replace("from .", "from framekiln.recipes."), points)
    copied = prepare(str(NANO / "checkpoint"), options)
    assert "copied_nano" in sys.modules
    assert msgspec.structs.replace(copied.plan, unused=[]) == built_in.plan
    stored = torch.load(NANO / "checkpoint" / "pytorch_model.bin")
    assert copied.plan.unused == sorted(name for name in stored if "lm_head" in name)  # which it skips uncompared


def test_inspect_still_gives_each_back_ends_sources():
    (stored,) = json.loads((ONNX_BUNDLE / "manifest.json").read_bytes())["builds"]
    assert framekiln.inspect(ONNX_BUNDLE)["builds"][0]["toolchains"] == stored["toolchains"]

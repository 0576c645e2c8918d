"""Build and run a model of each kind of tokenizer with the base install alone. Takes FIXTURES and OUT folders.

`make test-install` runs this in a fresh environment, which has no pytest. The bundles are built there, so they suit its
torch, and with the tests' options, so a store that the tests have filled saves the compiling.
"""

import json
import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

import soundfile
import torch
from safetensors.torch import load_file

import framekiln


def command(*arguments: object) -> str:
    program = Path(sys.executable).with_name("framekiln")
    return subprocess.run([program, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def build_and_verify(checkpoint: Path, bundle: Path, *options: object) -> None:
    command("build", checkpoint, "-o", bundle, "--device", "cpu", *options)
    checks = json.loads(command("verify", bundle, "--json"))["checks"]
    assert "request from text" in [check["name"] for check in checks if check["passed"]]


def sentencepiece_model(fixtures: Path, out: Path) -> None:
    fixture = fixtures / "moss-tts-nano"
    codec = fixtures / "moss-audio-tokenizer-nano" / "checkpoint"
    build_and_verify(fixture / "checkpoint", out / "nano", "--codec", codec, "--context", 256)
    cases = json.loads((fixture / "cases.json").read_bytes())
    expected = load_file(fixture / "cases.safetensors")
    model = framekiln.load(out / "nano")
    for case in cases["end_to_end"]:
        audio = model.speak(
            case["text"],
            case["reference_wav"] and fixture / case["reference_wav"],
            case["prompt_text"],
            temperature=0,
            repetition_penalty=case["settings"]["audio_repetition_penalty"],
            n_vq=case["settings"]["nq"],
            max_frames=case["max_frames"],
            max_text_tokens=case["max_text_tokens"],
        )
        torch.testing.assert_close(audio.waveform, expected[case["expected_waveform"]], atol=5e-5, rtol=0)
    command("speak", out / "nano", "Hello.", "-o", out / "hello.wav", "--min-frames", 5, "--max-frames", 5)
    assert soundfile.info(out / "hello.wav").frames == 5 * 192
    book = out / "book.md"
    book.write_text("# 第1章\n\nDr. Lee has **2** lamps. We hear rain.\n", encoding="utf-8")
    chunks = model.spoken_text(book.read_text(encoding="utf-8"), normalize="auto")
    assert chunks == ["第一章。", "Doctor Lee has two lamps. We hear rain."]
    outputs = ("-o", out / "book.flac", "--subtitles", out / "book.srt")
    options = ("--voice", fixtures / "clips" / "memo.m4a", "--speed", 2, "--loudness", -20)
    command("speak", out / "nano", "--text-file", book, *outputs, *options, "--min-frames", 5, "--max-frames", 5)
    assert (out / "book.srt").read_text(encoding="utf-8").count(" --> ") == 3


def tokenizer_json_model(fixtures: Path, out: Path) -> None:
    """Its tokenizer is saved with truncation and padding, as a training run leaves it. Neither may take effect."""
    fixture = fixtures / "qwen3.5"
    checkpoint = shutil.copytree(fixture / "checkpoint", out / "checkpoint")
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    tokenizer["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 200}, "direction": "Right", "pad_to_multiple_of": None}
    tokenizer["padding"] = padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))
    build_and_verify(checkpoint, out / "qwen", "--context", 512, "--batch", 4)
    cases = json.loads((fixture / "cases.json").read_bytes())
    expected = load_file(fixture / "cases.safetensors")
    model = framekiln.load(out / "qwen")
    from_text = [case for case in cases["greedy"] if "prompt_text" in case["settings"]]
    assert from_text
    for case in from_text:
        output = model.generate(
            case["settings"]["prompt_text"],
            chat=False,
            temperature=0,
            presence_penalty=case["settings"]["presence_penalty"],
            max_tokens=case["max_frames"],
        )
        assert output.tokens.tolist() == expected[case["expected"]].tolist(), case["name"]
    assert command("generate", out / "qwen", "Hello.", "--seed", 0, "--max-tokens", 8).strip()


if __name__ == "__main__":
    assert Path(framekiln.__file__).is_relative_to(sys.prefix)
    assert util.find_spec("transformers") is None
    print(
        ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "tokenizers", "sentencepiece")), flush=True
    )
    for check in (sentencepiece_model, tokenizer_json_model):
        check(*map(Path, sys.argv[1:]))
        print(f"The plain install runs a {check.__name__.replace('_', ' ')}.", flush=True)

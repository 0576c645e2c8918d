"""`make demo`: build, verify and run the best model that this machine can get. Takes FIXTURES and OUT folders."""

import shlex
import sys
from pathlib import Path

from ..artifacts.errors import Error, HubError
from ..recipes.released import MIMI, NANO, SMOLLM2
from .main import app

SENTENCE = "Hello! This voice was compiled ahead of time."
_ABOUT_THE_VOICE = (
    "That is kiln-voice, a test model of 15 million parameters in MOSS-TTS-Nano's layout, trained on synthetic "
    "English. It slips on about one word in ten and reads no digits. It shows that the tool works, and is not a voice "
    "to ship."
)
_QUESTION = "What is the capital of France?"


def _run(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ framekiln {shlex.join(words)}", flush=True)
    status = app(words, prog_name="framekiln", standalone_mode=False)
    if status:
        sys.exit(status)


def _built(model: object, bundle: Path, *options: object) -> bool:
    try:
        _run("build", model, "-o", bundle, *options)
    except HubError as error:
        print(error, flush=True)
        return False
    _run("verify", bundle)
    return True


def demo(fixtures: Path, out: Path) -> None:
    if _built(NANO, out / "nano"):
        _run("speak", out / "nano", SENTENCE, "-o", out / "hello.wav")
        return
    print(f"\nThe hub cannot supply MOSS-TTS-Nano here. Building kiln-voice with {MIMI} instead.", flush=True)
    voice = fixtures / "kiln-voice"
    if _built(voice / "checkpoint", out / "kiln-voice"):
        _run("speak", out / "kiln-voice", SENTENCE, "-o", out / "hello.wav", "--voice", voice / "high.wav", "--seed", 0)
        print(f"\n{_ABOUT_THE_VOICE}")
        return
    print(f"\nThe hub cannot supply Mimi. Building the text model {SMOLLM2} instead.", flush=True)
    if _built(SMOLLM2, out / "smollm2"):
        _run("generate", out / "smollm2", _QUESTION)
        return
    print("\nThe hub cannot supply that either. Building the tiny test checkpoint instead.", flush=True)
    codec = fixtures / "moss-audio-tokenizer-nano" / "checkpoint"
    _built(fixtures / "moss-tts-nano" / "checkpoint", out / "tiny", "--codec", codec, "--context", 256)
    _run("speak", out / "tiny", SENTENCE, "-o", out / "noise.wav", "--seed", 0, "--min-frames", 12)
    print("\nThe test checkpoint's weights are random, so that file holds noise, not speech.")


if __name__ == "__main__":
    try:
        demo(*map(Path, sys.argv[1:]))
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

"""The clients that people really use, in an environment of their own, against the trained voice."""

import base64
import json
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import soundfile
import torch
from support import DOCS, eventually, free_slots
from support.server import KEY, decoded, serving
from support.voice import SENTENCES, VOICE, median_pitch

import framekiln
from framekiln.aot.evaluation.evaluate import open_whisper

SCRIPTS = Path(__file__).parent / "clients"
PYTHON = DOCS.parent / ".venv" / "clients" / "bin" / "python"
TEXT = " ".join(SENTENCES[2:4])
ENDLESS = "This one goes on and on until it is cancelled."
HOSTILE = "<img src=x onerror=alert(1)>"
WITH_WORD_TIMES = ["pipecat cartesia", "pipecat cartesia by token", "pipecat cartesia mu-law", "livekit"]
OTHERS = ["pipecat cartesia bytes", "pipecat realtime", "livekit bytes", "openai", "agents", "agents over http"]


def need(found, cure):
    if not found:
        (pytest.fail if os.environ.get("FRAMEKILN_TEST_CLIENTS") == "required" else pytest.skip)(cure)


def run_script(name, server, **job):
    need(PYTHON.exists(), "needs the clients' environment: run `make clients`")
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    content = json.dumps({"port": server.port, "key": KEY} | job)
    done = subprocess.run(
        [PYTHON, SCRIPTS / name], input=content, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def server(voice_bundle, tmp_path_factory):
    """These clients send no settings, so the draws are fixed here, and one text never stops."""
    voices = tmp_path_factory.mktemp("voices")
    for name, source in (("high", "high"), ("low", "low"), (HOSTILE, "low")):
        shutil.copy(VOICE / f"{source}.wav", voices / f"{name}.wav")
    model = framekiln.load(voice_bundle)
    submit = model.submit

    def seeded(text, **settings):
        return submit(text, **settings | {"seed": 1} | ({"min_frames": 375} if ENDLESS in text else {}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "submit", seeded)
        patch.setattr(framekiln.Model, "overloaded", False)  # a busy machine may not keep up
        with serving(model, voices=voices) as server:
            yield server


@pytest.fixture(scope="module")
def spoken(server):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "agents.md").read_text(encoding="utf-8"), re.DOTALL)
    examples = dict(zip(("cartesia", "realtime", "livekit", "agents"), blocks, strict=True))
    return run_script("speak.py", server, text=TEXT, endless=ENDLESS, examples=examples)


@pytest.fixture(scope="module")
def transcribe():
    """Clients that ask alike get the same bytes, which are listened to once."""
    whisper = open_whisper("openai/whisper-base", "en", "cpu")
    return cache(lambda audio, encoding, rate: whisper.transcribe(audio_of(audio, encoding, rate), TEXT))


def audio_of(audio, encoding, rate):
    samples = decoded(base64.b64decode(audio), format=encoding, options={"sample_rate": str(rate)})
    return framekiln.Audio(torch.from_numpy(samples)[None], 24000)


def words_of(text):
    return re.findall(r"[a-z]+", text.lower())


@pytest.mark.parametrize("client", WITH_WORD_TIMES + OTHERS)
def test_whisper_hears_the_words_that_were_streamed_in(spoken, transcribe, client):
    import jiwer

    found = transcribe(*spoken["heard"][client]["sound"])
    assert jiwer.wer(" ".join(words_of(TEXT)), " ".join(words_of(found))) <= 0.2, found


@pytest.mark.parametrize("client", WITH_WORD_TIMES)
def test_a_client_builds_what_was_said_from_the_word_times(spoken, client):
    assert [word.strip() for word in spoken["heard"][client]["words"]] == TEXT.split()


def test_each_client_gets_the_voice_that_it_named(spoken):
    low, high = (
        median_pitch(audio_of(*spoken["heard"][name]["sound"])) for name in ("openai", "pipecat cartesia bytes")
    )
    assert low < 160 < high


def test_an_interruption_frees_the_slot(server, spoken):
    assert spoken["cancelled"] == {"pipecat cartesia": 1, "pipecat realtime": 1, "livekit": 1}
    eventually(lambda: len(free_slots(server.model)) == server.model.slots)


def test_the_page_in_a_browser(server, tmp_path):
    need(shutil.which("chromium"), "needs chromium")
    job = {
        "text": "Hello there.",
        "voice": HOSTILE,
        "clip": str(VOICE / "high.wav"),
        "download": str(tmp_path / "a.wav"),
    }
    seen = run_script("browse.py", server, **job)
    for way in ("picked", "recorded", "uploaded"):
        assert len(seen[way]["played"]) > 1  # piece by piece
        assert max(piece["peak"] for piece in seen[way]["played"]) > 0.01
        assert re.fullmatch(r"\d+ ms", seen[way]["first"])
    assert seen["picked"]["sent"]["voice"] == HOSTILE
    assert (
        base64.b64decode(seen["uploaded"]["sent"]["ref_audio"].partition(",")[2]) == (VOICE / "high.wav").read_bytes()
    )
    played = sum(piece["seconds"] for piece in seen["uploaded"]["played"])
    assert soundfile.info(job["download"]).duration == pytest.approx(played)
    assert all(url.removeprefix("blob:").startswith(f"http://127.0.0.1:{server.port}/") for url in seen["requests"])
    assert (seen["errors"], seen["overflow"], "takes 4096" in seen["refusal"]) == ([], [0, 0], True)

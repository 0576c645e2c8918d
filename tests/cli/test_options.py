"""The options that come from the settings' declarations, and the journals that hash them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import framekiln
from framekiln.artifacts.manifest import File, Prompt

ASK_EVERYWHERE = """
import sys
import framekiln
from fastapi.testclient import TestClient
from framekiln.cli.main import app
from framekiln.runtime.server.app import create_app
from framekiln.runtime.stepwise.settings import Settings

bundle = sys.argv[1]
model = framekiln.load(bundle)
seen = []
request = Settings.request
Settings.request = lambda self, *rows, **part: seen.append(self.values.warmth) or request(self, *rows, **part)

def command(*words):
    return lambda value: app([*words, bundle, "A", "--max-frames", "1", "--warmth", str(value)], standalone_mode=False)

def http(value):
    answer = client.post("/v1/audio/speech", json={"input": "A", "max_frames": 1, "warmth": value})
    if answer.status_code != 200:
        raise framekiln.Error(answer.json()["error"]["message"])

def python(value):
    model.speak("A", max_frames=1, warmth=value)

with TestClient(create_app(model)) as client:
    for value, ask in enumerate((python, command("speak", "-o", "a.wav"), command("generate"), http), start=1):
        ask(value)
        try:
            ask(10)
        except framekiln.Error as error:
            print("RESULT", seen[-1], error)
"""


def test_a_setting_added_in_one_place_reaches_python_both_commands_and_http(cpu_bundle, tmp_path):
    ignored = shutil.ignore_patterns(".*", "tests", "docs", "out", "build", "dist", "shared")
    package = shutil.copytree(Path(framekiln.__file__).parent, tmp_path / "framekiln", ignore=ignored)
    kinds = package / "runtime" / "settings" / "kinds.py"
    added = '    warmth: Annotated[int, Count("How warm.", 0, 9)] = 0\n'
    kinds.write_text(kinds.read_text().replace("    n_vq:", added + "    n_vq:"))
    command = [sys.executable, "-c", ASK_EVERYWHERE, cpu_bundle]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True)
    results = [line for line in done.stdout.decode().splitlines() if line.startswith("RESULT")]
    wanted = [f"RESULT {value} warmth must be a whole number from 0 to 9, not 10." for value in (1, 2, 3, 4)]
    assert results == wanted, done.stderr.decode()


def test_generate_takes_candidates_and_a_normaliser(run, cpu_bundle, cpu_nano):
    options = ("--seed", 1, "--min-frames", 2, "--max-frames", 2, "--n", 2, "--normalize", "string:capwords")
    wanted = [
        output.codes.tolist() for output in cpu_nano.generate("Warm Bread", seed=1, min_frames=2, max_frames=2, n=2)
    ]
    records = json.loads(run("generate", cpu_bundle, "warm bread", *options, "--json").out)
    assert [record["codes"] for record in records] == wanted
    blocks = run("generate", cpu_bundle, "warm bread", *options).out.split("\n\n")
    assert [[list(map(int, line.split())) for line in block.splitlines()] for block in blocks] == wanted


SHARED = """--seed 1 --temperature 1,0.5 --top-k 3 --top-p 0.9 --repetition-penalty 1 --presence-penalty 0
    --voice ./a.wav --voice b.wav --transcript Hi --stop-temperature 1 --stop-top-k 2 --stop-top-p 1 --max-frames 9
    --min-frames 0 --n-vq 2 --max-text-tokens 0 --language en --instruction calm --quality high --sound-event bell
    --ambient-sound rain --duration 2 --guidance 2 --neutral-instruction flat --frames 5 --speed 1 --steps 4
    --t-shift 1 --layer-penalty 5 --position-temperature 0 --class-temperature 0 --chunk-threshold 30
    --chunk-duration 15 --no-denoise --slots 2 --low-memory --device cpu"""
TEXT_MODEL = "--max-tokens 3 --system Hi --raw --stop-ids 1,2 --no-thinking --rng philox --attempt-id 0 --json"


@pytest.mark.parametrize(
    ("command", "options", "hashed"),
    [
        ("speak", "", "9bd3ecdb48710079"),
        ("speak", f"{SHARED} --normalize string:capwords --postprocess --stereo", "1b87f47e262b9b23"),
        ("generate", f"{SHARED} {TEXT_MODEL}", "b0cf26b13d3b0b27"),
    ],
    ids=["no options", "all of speak", "all of generate"],
)
def test_a_journal_of_release_0_1_resumes(run, tmp_path, monkeypatch, command, options, hashed):
    """That release wrote these hashes for this manifest and these options."""
    plan = SimpleNamespace(
        prompt=Prompt("moss-tts-nano", "sentencepiece", "tokenizer.model", {"im_start": 4}),
        defaults={"temperature": 0.8, "top_k": 25},
        decoder=SimpleNamespace(context=256, recurrent=None),
    )
    files = {"weights.safetensors": File(10, "aa", "bb"), "tokenizer.model": File(3, "cc")}
    model = SimpleNamespace(
        manifest=SimpleNamespace(plan=plan, files=files),
        check_settings=lambda **settings: None,
        as_completed=lambda items, **settings: [],
    )
    monkeypatch.setattr("framekiln.cli.running.load_model", lambda *arguments, **options: model)
    (tmp_path / "in.txt").write_text("Hello.")
    journal = tmp_path / "in.wav.jsonl"
    record = {"source": "in.txt", "id": "in-000001", "line": 1, "request": hashed, "bundle": "13159183971ab933"}
    journal.write_text(json.dumps(record) + "\n")
    output = tmp_path if command == "speak" else journal
    printed = run(command, "bundle", "-i", tmp_path / "in.txt", "-o", output, *options.split())
    assert printed.out.startswith("0 done, 1 done before")

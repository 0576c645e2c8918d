"""The Qwen3-TTS fixtures."""

import json

from safetensors.torch import load_file

from support import FIXTURES

ROOT = FIXTURES / "qwen3-tts"
CASES = json.loads((ROOT / "cases.json").read_text(encoding="utf-8"))
DATA = load_file(ROOT / "cases.safetensors")
BOUNDS = CASES["tolerance"]
BASE, CUSTOM, DESIGN = "checkpoint", "checkpoint-custom", "checkpoint-design"
CLIP = ROOT / "reference.wav"


def settings_of(case):
    settings = {**case["settings"], "temperature": 0, "max_frames": case["max_frames"]}
    if "reference_wav" in settings:
        settings["voice"] = ROOT / settings.pop("reference_wav")
    return settings

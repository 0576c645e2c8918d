"""OmniVoice's fixture, and its cases as framekiln's settings."""

import json

import torch
from safetensors.torch import load_file

from framekiln.aot.assembly import Assembly, new_manifest
from framekiln.aot.eager import eager_executor
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.execution.variants import Variants
from framekiln.runtime.model import Model
from framekiln.runtime.voice import Voice
from support import FIXTURES

ROOT = FIXTURES / "omnivoice"
CHECKPOINT = ROOT / "checkpoint"
CASES = json.loads((ROOT / "cases.json").read_text(encoding="utf-8"))
DATA = load_file(ROOT / "cases.safetensors")
GREEDY = {case["name"]: case for case in CASES["greedy"]}
OPTIONS = {"dtype": "float32", "context": 256}
_NAMES = {
    "num_step": "steps",
    "guidance_scale": "guidance",
    "layer_penalty_factor": "layer_penalty",
    "audio_chunk_duration": "chunk_duration",
    "audio_chunk_threshold": "chunk_threshold",
    **{name: name for name in ("t_shift", "position_temperature", "class_temperature", "denoise")},
}


def _renamed(upstream, **more):
    return {ours: upstream[theirs] for theirs, ours in (_NAMES | more).items() if theirs in upstream}


LONG = _renamed(CASES["long_text"]["settings"])


def rows_settings(case):
    return _renamed(case["settings"], target_frames="frames", text_rows="text_rows")


def text_settings(case):
    upstream = case["settings"]
    length = {"speed": "speed"} if upstream["target_frames_estimated"] else {"target_frames": "frames"}
    settings = _renamed(upstream, language="language", instruct="instruction", ref_text="transcript", **length)
    reference = DATA[case["input"]][upstream["text_rows"] :]
    return settings | ({"voice": Voice(reference)} if len(reference) else {})


def eager(folder, edit=lambda weights: None, *, low_memory=False, **options):
    """The fixture's model on the eager programs, which takes no compiling. `edit` may change its packed weights."""
    prepared, assembly = prepare(str(CHECKPOINT), Options(**OPTIONS | options)), Assembly(folder, print)
    assembly.add_files(prepared)
    edit(prepared.weights)
    variants = Variants([1, 8], most_context=prepared.plan.decoder.most_context)
    executor = eager_executor(prepared.plan, torch.device("cpu"), prepared.weights.get, variants=variants)
    return Model(assembly.bundle(new_manifest(prepared, [])), executor, low_memory=low_memory)

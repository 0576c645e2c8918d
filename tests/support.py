"""Fixture data, and helpers that several test files use."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from framekiln.aot.check_decoder import check_replay
from framekiln.artifacts import controls as layout
from framekiln.runtime.settings import Settings

FIXTURES = Path(__file__).parent / "fixtures"
NANO = FIXTURES / "moss-tts-nano"
CODEC = FIXTURES / "moss-audio-tokenizer-nano"
LOCAL = FIXTURES / "moss-tts-local"
V15 = FIXTURES / "moss-tts-local-v1.5"
NANO_CASES = json.loads((NANO / "cases.json").read_text(encoding="utf-8"))
CODEC_CASES = json.loads((CODEC / "cases.json").read_text(encoding="utf-8"))
NANO_DATA = load_file(NANO / "cases.safetensors")
CODEC_DATA = load_file(CODEC / "cases.safetensors")
GREEDY = {"temperature": 0, "repetition_penalty": 1.0}
TEXT = "Kiln fires warm old morning lamps bring."


def name_of(case):
    return case["name"]


def settings_of(case):
    upstream = case["settings"]
    assert not upstream["do_sample"]
    return {
        "temperature": 0,
        "repetition_penalty": upstream["audio_repetition_penalty"],
        "n_vq": upstream["nq"],
        "max_frames": case["max_frames"],
    }


def assert_within(found, wanted, bound):
    torch.testing.assert_close(found.cpu(), wanted.cpu(), atol=bound, rtol=0)


def teacher_forced(model, rows, draws):
    """Force `draws` [steps, channels] through a model's real step. Returns hidden states, and each channel's logits."""
    engine, hidden, logits = model._engine, [], []
    request = Settings.check(model.manifest.plan, {}).request(rows).forcing(draws)
    with model._turn():
        run = engine.admit([1], replace(request, stop_ids=frozenset()))
        while run.finish_reason is None:
            trace = engine.advance([run], 1)
            hidden.append(trace.hidden[0].cpu())
            logits.append([channel[0].cpu() for channel in trace.logits])
    return torch.stack(hidden), [torch.stack(channel) for channel in zip(*logits, strict=True)]


def assert_replays_equal(model):
    assert model.manifest.overlapping or torch.cuda.get_device_capability() < (9, 0)
    with model._turn():
        assert check_replay(model._executor, model.manifest.batches[0], 1000).error == 0


def controls_for(draws, limit, **settings):
    row = [settings.get(name, neutral) for name, neutral in layout.NEUTRAL.items()]
    controls = torch.tensor([*row, limit, 0, 1], dtype=torch.float32).repeat(len(draws), 1)
    controls[:, layout.DRAW] = torch.as_tensor(draws)
    return controls


def edited_checkpoint(source, target, config=None, tensors=None):
    """A copy of a single-file checkpoint. `config` and `tensors` are functions that change a dict in place."""
    shutil.copytree(source, target)
    if config:
        values = json.loads((target / "config.json").read_text())
        config(values)
        (target / "config.json").write_text(json.dumps(values))
    if tensors:
        (file,) = target.glob("*.safetensors")
        values = {name: tensor.clone() for name, tensor in load_file(file).items()}
        tensors(values)
        save_file(values, file)
    return target


def edited_bundle(source, target, manifest):
    shutil.copytree(source, target)
    values = json.loads((target / "manifest.json").read_text())
    manifest(values)
    (target / "manifest.json").write_text(json.dumps(values))
    return target

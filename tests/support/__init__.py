"""Fixture data, and helpers that several test files use."""

import json
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from framekiln.aot.checks.stepwise import check_replay
from framekiln.artifacts import controls as layout
from framekiln.artifacts.bundle import Bundle, describe_file, write_manifest
from framekiln.runtime.stepwise.settings import Settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
DOCS = Path(__file__).parents[2] / "docs"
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


def engine_of(model):
    return model._pipeline.loop.engine


def tokenizer_of(model):
    return model._pipeline.prompts.tokenizer


def job_of(model, prompt, settings):
    (request,) = model._requests(prompt, settings)
    return request.job


def free_slots(model):
    return model._scheduler.free_slots


def teacher_forced(model, rows, draws):
    """Force `draws` [steps, channels] through a model's real step. Returns hidden states, and each channel's logits."""
    engine, hidden, logits = engine_of(model), [], []
    request = Settings.check(model.manifest.plan, {}).request(rows).forcing(draws)
    with model._executor.active():
        run = engine.admit([1], replace(request, stop_ids=frozenset()))
        while run.finish_reason is None:
            trace = engine.advance([run], 1)
            hidden.append(trace.hidden[0].cpu())
            logits.append([channel[0].cpu() for channel in trace.logits])
    return torch.stack(hidden), [torch.stack(channel) for channel in zip(*logits, strict=True)]


def assert_replays_equal(model):
    (build,) = model.manifest.builds
    assert build.overlapping or torch.cuda.get_device_capability() < (9, 0)
    with model._executor.active():
        assert check_replay(model._executor, build.batches[0], {}, 1000).error == 0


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
        edit_tensors(file, tensors)
    return target


def edit_tensors(file, edit):
    values = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(values)
    save_file(values, file)


def edited_bundle(source, target, manifest=None, files=None):
    """A copy whose checksums all hold, as if it had been built that way. `files` is a function of the folder."""
    shutil.copytree(source, target)
    values = json.loads((target / "manifest.json").read_text())
    del values["checksum"]
    if files:
        files(target)
        values["files"] = {name: describe_file(target / name) for name in values["files"]}
    if manifest:
        manifest(values)
    write_manifest(target, values)
    return target


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def keys_of(bundle):
    return {
        artifact.name: artifact.key for build in Bundle.open(bundle).manifest.builds for artifact in build.artifacts
    }


def documented(page, language):
    """The first code block of a language on a page of the manual."""
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)[1]


def eventually(condition, seconds=60):
    """Wait for what another thread or process is about to do."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

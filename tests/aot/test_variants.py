"""Buckets, pinned sampling and targets within one bundle, and the commands that add to them."""

import json
import shlex
import subprocess
import zipfile

import pytest
import torch
from support import NANO, NANO_CASES, NANO_DATA, TEXT, edited_bundle, engine_of, keys_of, settings_of

import framekiln
from framekiln.runtime.stepwise.step import Step

SAMPLED = {"seed": 3, "temperature": 2, "min_frames": 6, "max_frames": 6}


@pytest.fixture(scope="session")
def both(built, nano_options, device):
    return built(
        "both", NANO / "checkpoint", device=device, **nano_options | {"batch": 1}, pin=[{}, {"temperature": 0}]
    )


@pytest.fixture
def chosen(monkeypatch):
    """The steps that requests have been seated in."""
    steps, seat = [], Step.seat
    monkeypatch.setattr(Step, "seat", lambda step, requests: steps.append(step) or seat(step, requests))
    return steps


def used(model, chosen):
    """(bucket, index into the build's sampling) of each step since the last look."""
    found = {variant for variant, step in engine_of(model)._steps.items() if step in chosen}
    chosen.clear()
    return found


def obey(run, refusal):
    run(*shlex.split(str(refusal.value).partition("run: framekiln ")[2]))


def test_the_smallest_bucket_that_fits(nano, chosen):
    for count, bucket in ((1, 1), (2, 3), (3, 3)):
        nano.generate_many([TEXT] * count, **SAMPLED)
        assert used(nano, chosen) == {(bucket, 0)}


def test_a_pinned_variant_serves_the_requests_that_match_it(both, nano, chosen):
    model = framekiln.load(both)
    assert model.manifest.builds[0].sampling == [{"temperature": 0, "stop_temperature": 0}, {}]
    for case in NANO_CASES["greedy"]:
        codes = model.generate(NANO_DATA[case["input"]], **settings_of(case)).codes
        assert torch.equal(codes, NANO_DATA[case["expected"]][:, : case["settings"]["nq"]])
    assert used(model, chosen) == {(1, 0)}
    for settings in (SAMPLED, SAMPLED | {"temperature": [0, 0, 0, 0, 0, 9]}):
        assert torch.equal(model.generate(TEXT, **settings).codes, nano.generate(TEXT, **settings).codes)
        assert used(model, chosen) == {(1, 1)}


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_greedy_variant_has_no_sort(both):
    def sorts(artifact):
        with zipfile.ZipFile(both / artifact["file"]) as package:
            return any(b"_sort" in package.read(name) for name in package.namelist() if name.endswith(".wrapper.cpp"))

    heads = [item for item in framekiln.inspect(both)["builds"][0]["artifacts"] if item["program"].endswith(".head")]
    assert sorted(("pinned" in head, sorts(head)) for head in heads) == [(False, True)] * 2 + [(True, False)] * 2


def test_unserved_settings_are_refused_with_the_command_that_adds_them(both, nano_options, device, run, tmp_path):
    options = nano_options | {"batch": 1, "pin": {"temperature": 0}}
    bundle = framekiln.build(NANO / "checkpoint", tmp_path / "my bundle", device=device, **options)
    model = framekiln.load(bundle)
    assert torch.equal(
        model.generate(TEXT, max_frames=9).codes, model.generate(TEXT, temperature=0, max_frames=9).codes
    )
    with pytest.raises(framekiln.Error, match="temperature pinned to 0") as refusal:
        model.generate(TEXT, **SAMPLED)
    obey(run, refusal)
    assert keys_of(bundle) == keys_of(both)
    assert len(framekiln.load(bundle).generate(TEXT, **SAMPLED).codes) == 6


def test_too_many_rows_are_refused_with_the_command_that_adds_a_bucket(nano, nano_options, device, run, tmp_path):
    bundle = framekiln.build(NANO / "checkpoint", tmp_path / "bundle", device=device, **nano_options | {"batch": 1})
    hidden = NANO_DATA["stops.global_hidden"][-3:]
    with pytest.raises(framekiln.Error, match="takes 1 to 1") as refusal:
        framekiln.load(bundle).frame_sampler(seed=0)(hidden)
    obey(run, refusal)
    assert torch.equal(*(model.frame_sampler(seed=0)(hidden)[0] for model in (framekiln.load(bundle), nano)))


def test_programs_for_a_new_machine_have_every_variant(cpu_bundle, nano_options, tmp_path):
    def two_foreign_builds(manifest):
        older = json.loads((small / "manifest.json").read_text())["builds"][0]
        manifest["builds"].insert(0, older)
        for build, machine in zip(manifest["builds"], ("riscv64", "s390x"), strict=True):
            build["target"]["machine"] = machine

    small = framekiln.build(NANO / "checkpoint", tmp_path / "small", device="cpu", **nano_options | {"batch": 1})
    bundle = edited_bundle(cpu_bundle, tmp_path / "bundle", two_foreign_builds)
    builds = framekiln.inspect(framekiln.build(bundle, bundle, device="cpu"))["builds"]
    assert [build["batches"] for build in builds] == [[1], [1, 3], [1, 3]]


def test_adding_to_a_bundle_cannot_change_its_weights(cpu_bundle, tmp_path):
    with pytest.raises(framekiln.Error, match="--dtype, build from the checkpoint"):
        framekiln.build(cpu_bundle, tmp_path / "bundle", dtype="float16")


def test_a_text_model_has_no_stop_settings_to_pin(text_checkpoint, tmp_path):
    with pytest.raises(framekiln.Error, match="no use for stop_top_k"):
        framekiln.build(text_checkpoint, tmp_path / "bundle", pin={"stop_top_k": 3})


@pytest.mark.gpu
def test_one_bundle_for_the_cpu_and_every_gpu(text_checkpoint, tmp_path):
    bundle = framekiln.build(text_checkpoint, tmp_path / "bundle", device=["cpu", "cuda"], dtype="float32")
    assert [path.name for path in bundle.glob("weights*")] == ["weights.safetensors"]
    assert framekiln.load(bundle).device.type == "cuda"
    wanted = framekiln.load(bundle, "cpu").generate("Hello", max_tokens=20).tokens
    for index in range(torch.cuda.device_count()):
        assert torch.equal(framekiln.load(bundle, f"cuda:{index}").generate("Hello", max_tokens=20).tokens, wanted)
    with pytest.raises(framekiln.Error, match="no GPU cuda:"):
        framekiln.load(bundle, f"cuda:{torch.cuda.device_count()}")


@pytest.mark.gpu
def test_the_host_code_of_a_cuda_bundle_has_no_vector_extensions(built, nano_options, tmp_path):
    bundle = built("nano", NANO / "checkpoint", device="cuda", **nano_options)
    assert not framekiln.inspect(bundle)["builds"][0]["target"]["cpu_features"]
    for program in (bundle / "programs").iterdir():
        with zipfile.ZipFile(program) as package:
            (library,) = (package.extract(name, tmp_path) for name in package.namelist() if name.endswith(".so"))
        code = subprocess.run(["objdump", "-d", library], check=True, capture_output=True, text=True).stdout
        assert not [mark for mark in ("%ymm", "%zmm", "\tvmov", "\tshlx") if mark in code]

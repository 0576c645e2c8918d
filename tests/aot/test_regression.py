"""What users check their bundles with (`verify`, `diff` and the pytest plugin), and `rebind`."""

import json
import shutil

import pytest
import torch
from support import CODEC, NANO, TEXT, contents, edit_tensors, edited_bundle, edited_checkpoint, keys_of

import framekiln
from framekiln.aot import diff as diffing
from framekiln.aot.checks.golden import Golden
from framekiln.aot.eager import eager_executor
from framekiln.artifacts.bundle import Bundle
from framekiln.kernels.ops import DEFINITIONS

PLAIN = NANO / "checkpoint-safetensors"


def swap(first, second):
    return lambda tensors: tensors.update({first: tensors[second], second: tensors[first]})


def failed(checks):
    return [check.name for check in checks if not check.passed]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("regression")


@pytest.fixture(scope="module")
def tuned(scratch):
    """Its local layer differs, so the tables of q, k and v that a build derives must too."""

    def tune(tensors):
        tensors["local_transformer.h.0.attn.c_attn.weight"].neg_()
        tensors["audio_embeddings.2.weight"].mul_(1.5)

    return edited_checkpoint(PLAIN, scratch / "tuned", tensors=tune)


@pytest.fixture(scope="module")
def swapped(cpu_bundle, scratch):
    def files(folder):
        edit_tensors(folder / "weights.safetensors", swap("backbone.0.out", "backbone.1.out"))

    return edited_bundle(cpu_bundle, scratch / "swapped", files=files)


@pytest.mark.parametrize(
    ("names", "checks"),
    [
        (("backbone.1.norm2", "backbone.2.norm2"), ["logits (batch 1)", "logits (batch 3)"]),
        (("channel.4.feedback_qkv", "channel.5.feedback_qkv"), ["logits (batch 1)", "logits (batch 3)"]),
        (("codec.decoder.1.0.norm1", "codec.decoder.1.0.norm2"), ["codec audio"]),
        (("codec.quantizer.1.table", "codec.quantizer.2.table"), ["codec codes"]),
    ],
)
def test_verify_catches_a_swapped_tensor(built, nano_options, device, tmp_path, names, checks):
    bundle = built("nano", NANO / "checkpoint", device=device, **nano_options)
    faulty = edited_bundle(
        bundle, tmp_path / "b", files=lambda b: edit_tensors(b / "weights.safetensors", swap(*names))
    )
    assert failed(framekiln.verify(faulty)) == checks


def test_verify_and_diff_catch_a_wrong_compiled_kernel(built, nano_options, device, tmp_path):
    """The sampler's place is taken by one that always answers with the most likely code."""
    pins = [{}, {"temperature": 0}]
    bundle = built("both", NANO / "checkpoint", device=device, **nano_options | {"batch": 1}, pin=pins)
    file = {artifact.name: artifact.file for artifact in Bundle.open(bundle).manifest.builds[0].artifacts}
    greedy, right = bundle / file["code.head (batch 1, temperature=0)"], file["code.head (batch 1)"]
    faulty = edited_bundle(bundle, tmp_path / "b", files=lambda folder: shutil.copyfile(greedy, folder / right))
    assert failed(framekiln.verify(faulty)) == ["sampler (batch 1)"]
    assert framekiln.diff(bundle, faulty, seconds=0).failures == [f"{faulty} fails its check sampler (batch 1)"]


def without_top_p(logits, controls, *rest):
    return DEFINITIONS.sample(logits, controls.index_fill(1, torch.tensor([2]), 1.0), *rest)


def wider_window(*inputs, clock):
    return DEFINITIONS.attend_ring(*inputs, clock=clock + torch.tensor([0, 1]))


def without_rope(qkv, keys, values, slots, positions, frequencies, *rest, **options):
    return DEFINITIONS.attend(qkv, keys, values, slots, positions, None, *rest, **options)


@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        ({}, []),
        ({"sample": without_top_p}, ["sampler (batch 2)"]),
        ({"attend_ring": wider_window}, ["codec audio", "codec latents"]),
        ({"attend_one": without_rope}, ["logits (batch 2)"]),
    ],
)
def test_the_golden_results_name_a_wrong_kernel(cpu_bundle, cpu_nano, fault, checks):
    executor = cpu_nano._executor
    faulty = eager_executor(executor.plan, executor.device, executor.weight, DEFINITIONS._replace(**fault))
    assert failed(Golden.read(Bundle.open(cpu_bundle)).replay(faulty)) == checks


def request_check(bundle):
    return next((check for check in framekiln.verify(bundle) if check.name == "request from text"), None)


def test_verify_runs_a_request_from_text(run, cpu_bundle, text_bundle, monkeypatch):
    assert request_check(cpu_bundle).passed
    assert request_check(text_bundle).passed
    monkeypatch.setattr("tokenizers.Tokenizer.from_str", lambda text: object())  # a release with another interface
    assert failed(framekiln.verify(text_bundle)) == ["request from text"]
    assert (
        "a request fails here (request from text: failures (AttributeError" in run("verify", text_bundle, status=1).err
    )


def test_verify_catches_a_tokenizer_that_was_stored_damaged(cpu_bundle, tmp_path):
    def damage(folder):
        (folder / "tokenizer.model").write_bytes(b"damaged")

    check = request_check(edited_bundle(cpu_bundle, tmp_path / "b", files=damage))
    assert not check.passed
    assert "not a readable tokenizer" in check.measure


def test_a_frame_part_has_no_request_to_verify(built, nano_options):
    bundle = built("frame-only", PLAIN, device="cpu", dtype="float32", batch=1, only="frame")
    assert request_check(bundle) is None


def test_verify_against_a_model(run, cpu_bundle, tuned, text_checkpoint, no_compiler):
    assert "against the model" in run("verify", cpu_bundle, "--against", PLAIN, "--codec", CODEC / "checkpoint").out
    report = json.loads(run("verify", cpu_bundle, "--against", tuned, "--json", status=1).out)
    differing = ("weights", "logits (batch 1)", "logits (batch 3)")
    names = [check["name"] for check in report["checks"] if not check["passed"]]
    assert (report["passed"], names) == (False, [f"{name} against the model" for name in differing])
    assert "it is qwen3" in run("verify", cpu_bundle, "--against", text_checkpoint, status=2).err


def test_differences_that_the_golden_inputs_never_reach(run, cpu_bundle, tmp_path):
    inputs = Golden.read(Bundle.open(cpu_bundle)).inputs
    unseen = max(set(range(512)) - {row[0] for name in inputs if "prompt" in name for row in inputs[name].tolist()})
    row = edited_checkpoint(PLAIN, tmp_path / "row", tensors=lambda t: t["transformer.wte.weight"][unseen].mul_(1.01))
    ids = edited_checkpoint(PLAIN, tmp_path / "ids", swap("im_start_token_id", "im_end_token_id"))
    assert failed(framekiln.verify(cpu_bundle, against=row)) == ["weights against the model"]
    assert failed(framekiln.verify(cpu_bundle, against=ids)) == ["prompt against the model"]
    report = framekiln.diff(cpu_bundle, framekiln.rebind(cpu_bundle, ids, tmp_path / "bundle"), seconds=0)
    assert report.failures == ["the tokenizer or the prompt format changed"]
    assert "config.json" in run("verify", cpu_bundle, "--against", "", status=2).err  # as from an unset variable


def test_diff_of_equal_bundles(run, cpu_bundle):
    report = json.loads(run("diff", cpu_bundle, cpu_bundle, "--strict", "--seconds", 0.01, "--json").out)
    assert (report["passed"], report["facts"], report["keys"]) == (True, [], [])
    assert {check["name"]: check["error"] for check in report["numerics"]}["logits"] == 0
    assert [item["name"] for item in report["speed"]] == ["batch 1", "batch 3"]


def test_diff_of_keys_and_numerics(run, built, cpu_bundle, swapped, text_bundle):
    printed = run("diff", cpu_bundle, swapped, "--seconds", 0, status=1)
    assert all(words in printed.out for words in ("weights.safetensors", "Keys: the same", "FAILED"))
    assert "logits differ" in printed.err
    half = built("bf16", PLAIN, device="cpu", codec="none", dtype="bfloat16", context=256)
    report = framekiln.diff(half, cpu_bundle, seconds=0)
    assert (report.failures, report.facts[1]) == ([], "dtype bfloat16 -> float32")
    assert {"cpu backbone.step (batch 1): dtypes", "cpu codec.block: added"} <= set(report.keys)
    assert framekiln.diff(half, cpu_bundle, seconds=0, tolerance=1e-5).failures == ["logits differ"]
    assert framekiln.diff(half, cpu_bundle, seconds=0, strict=True).failures == ["the bundles are not the same"]
    assert framekiln.diff(cpu_bundle, half, seconds=0, allow_loss="bucket").failures == [
        "the codecs cannot be compared"
    ]
    assert framekiln.diff(cpu_bundle, half, seconds=0).details["lost capacity (bucket)"] == "batch 3 on cpu"
    report = framekiln.diff(cpu_bundle, text_bundle, seconds=0, allow_loss="bucket")
    assert report.failures == ["the outputs cannot be compared"]


def test_diff_of_speed(run, text_bundle, monkeypatch):
    for limit, status in ((25, 0), (15, 1)):
        times = iter([1.3, 1.2, 1.0, 1.4])  # A and B take turns, and each keeps its best
        monkeypatch.setattr(diffing, "step_times", lambda *_, times=times: {"batch 1": next(times)})
        assert "+20.0%" in run("diff", text_bundle, text_bundle, "--max-slowdown", limit, status=status).out
    assert "needs timings" in run("diff", text_bundle, text_bundle, "--max-slowdown", 5, "--seconds", 0, status=2).err


def test_diff_of_bundles_that_cannot_run_here(cpu_bundle, tuned, tmp_path):
    def foreign(bundle, name):
        return edited_bundle(bundle, tmp_path / name, lambda m: m["builds"][0]["target"].update(machine="riscv64"))

    first, second = foreign(cpu_bundle, "a"), foreign(framekiln.rebind(cpu_bundle, tuned, tmp_path / "tuned"), "b")
    assert framekiln.diff(first, first).failures == []
    report = framekiln.diff(first, second)
    assert (report.failures, report.speed, report.notes[0][:15]) == (["logits differ"], [], "Nothing was run")
    (second / "weights.safetensors").write_bytes(b"")
    with pytest.raises(framekiln.Error, match="0 bytes"):
        framekiln.diff(first, second)


def test_the_pytest_plugin(pytester, cpu_bundle, swapped, tuned):
    pytester.makepyfile(
        "def test_own(framekiln_model):\n    assert framekiln_model.speak('Hi.', max_frames=2).sample_rate"
    )
    pytester.runpytest_inprocess().assert_outcomes(skipped=1)
    good, bad = (f"--framekiln-bundle={bundle}" for bundle in (cpu_bundle, swapped))
    pytester.runpytest_inprocess(good, f"--framekiln-against={PLAIN}").assert_outcomes(passed=4)
    result = pytester.runpytest_inprocess(bad, f"--framekiln-baseline={cpu_bundle}", "-m", "framekiln")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["logits (batch 1): relative error *", "logits differ"])
    pytester.runpytest_inprocess(good, f"--framekiln-against={tuned}", "-k", "against").assert_outcomes(failed=1)
    pytester.runpytest_inprocess("--framekiln-bundle=absent", "-m", "framekiln").assert_outcomes(failed=2)


def test_rebinding_with_no_compiler_gives_what_a_build_gives(
    built, nano_options, device, tuned, tmp_path, run, request
):
    original = built("nano", NANO / "checkpoint", device=device, **nano_options)
    wanted = framekiln.build(tuned, tmp_path / "built", device=device, **nano_options)
    request.getfixturevalue("no_compiler")
    bundle = shutil.copytree(original, tmp_path / "bundle")
    assert "Rebound and verified" in run("rebind", bundle, tuned, "-o", bundle).out
    assert keys_of(bundle) == keys_of(original)
    assert contents(bundle)["weights.safetensors"] == contents(wanted)["weights.safetensors"]
    assert not failed(framekiln.verify(bundle, against=tuned))
    settings = {"seed": 0, "min_frames": 5, "max_frames": 5}
    found, same, other = (framekiln.load(path).speak(TEXT, **settings).waveform for path in (bundle, wanted, original))
    assert (torch.equal(found, same), torch.equal(found, other)) == (True, False)


def test_rebinding_takes_another_depth_and_refuses_another_shape(cpu_bundle, tmp_path):
    def shallower(tensors):
        for name in [name for name in tensors if name.startswith("transformer.h.2.")]:
            del tensors[name]

    model = edited_checkpoint(PLAIN, tmp_path / "pruned", lambda c: c["gpt2_config"].update(n_layer=2), shallower)
    assert not failed(framekiln.verify(framekiln.rebind(cpu_bundle, model, tmp_path / "two"), against=model))
    model = edited_checkpoint(PLAIN, tmp_path / "silu", lambda c: c["gpt2_config"].update(activation_function="silu"))
    with pytest.raises(framekiln.Error, match=r"does not fit.*'silu'.*framekiln build"):
        framekiln.rebind(cpu_bundle, model, tmp_path / "other")
    assert not (tmp_path / "other").exists()

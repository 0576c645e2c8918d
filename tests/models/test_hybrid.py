"""Qwen3.5 and EdgeRock bundles against their fixtures."""

import json
import re

import pytest
import torch
from support import assert_replays_equal, assert_within, edited_checkpoint, engine_of, keys_of, teacher_forced
from support.hybrid_models import EDGEROCK, QWEN, eager, outcome

import framekiln
from framekiln.aot.bench import stepwise
from framekiln.runtime import model as runtime_model

LOGITS = 5e-4  # the fixtures' tolerance


@pytest.fixture(scope="session", params=[QWEN, EDGEROCK], ids=lambda family: family.name)
def family(request):
    return request.param


def bundle_of(built, family, device):
    """On a CPU, where compiling is dear, one bucket serves; its spare rows are then always in play."""
    batch = [4] if device == "cpu" else [1, 4]
    return built(family.name, family.checkpoint, device=device, dtype="float32", context=512, batch=batch)


@pytest.fixture(scope="session")
def bundle(built, family, device):
    return bundle_of(built, family, device)


@pytest.fixture(scope="session")
def model(bundle):
    return framekiln.load(bundle)


def test_greedy(model, family):
    for case in family.cases["greedy"]:
        settings = {name: case["settings"][name] for name in ("temperature", "presence_penalty")}
        found = model.generate(family.data[case["input"]], max_tokens=case["max_frames"], **settings)
        assert outcome(found) == family.expected(case), case["name"]


def test_logits(model, family):
    for case in family.cases["teacher_forced"]:
        prompt, wanted = family.data[case["prompt"]], family.data[case["logits"]]
        ids = torch.cat((prompt, family.data[case["continuation"]]))[:, None]
        for known in {1, len(prompt)}:  # by steps alone, and after prefill
            _, (logits,) = teacher_forced(model, ids[:known], ids[known:])
            assert_within(logits, wanted[known - 1 :], LOGITS)


def test_ragged_batch(model, family):
    ids, mask, wanted = (family.data[family.cases["ragged_batch"][key]] for key in ("ids", "mask", "expected"))
    prompts = [row[real.bool()] for row, real in zip(ids, mask, strict=True)]
    found = model.generate_many(prompts, temperature=0, max_tokens=wanted.shape[1])
    assert [output.tokens.tolist() for output in found] == wanted.tolist()


@pytest.mark.parametrize(("slots", "chunk"), [(1, 512), (2, 1), (3, 7), (4, 16), (10, 50)])
def test_workload(bundle, family, slots, chunk):
    model, (items, settings) = framekiln.load(bundle, slots=slots, prefill_chunk=chunk), family.workload()
    for tensor in engine_of(model).state.tensors.values():  # a slot may hold anything
        with torch.inference_mode():
            tensor.fill_(torch.nan)
    found = model.generate_many(items, **settings)
    assert list(map(outcome, found)) == list(map(family.expected, family.cases["workload"]))
    prompts = {id(item["prompt"]): len(item["prompt"]) - 1 for item in items}
    if slots == len(items):
        assert model.metrics.prefilled_rows == sum(prompts.values())


def test_a_run_that_has_stepped_lends_no_prefill(bundle, family):
    model, (items, settings) = framekiln.load(bundle), family.workload()
    stream = model.stream(items[0]["prompt"], max_tokens=99, stop_ids=[])
    next(stream)
    (late,) = model.generate_many(items[:1], **settings)
    assert (outcome(late), model.metrics.reused_rows) == (family.expected(family.cases["workload"][0]), 0)


def test_candidates_share_a_prefill_and_count_on_from_the_attempt_id(bundle, family):
    model, (items, settings) = framekiln.load(bundle), family.workload()
    assert items[1]["attempt_id"] > items[0]["attempt_id"]
    count = items[1]["attempt_id"] - items[0]["attempt_id"] + 1
    found = model.generate(**items[0], **settings, n=count)
    first, second = (family.expected(case)[0] for case in family.cases["workload"][:2])
    assert (found[0].tokens.tolist(), found[-1].tokens[: len(second)].tolist()) == (first, second)
    assert model.metrics.reused_rows == (count - 1) * model.metrics.prefilled_rows


def test_command_line(run, bundle, model, family):
    case = family.cases["greedy"][0]
    asked = ("generate", bundle, case["settings"]["messages"][0]["content"], "--max-tokens", case["max_frames"])
    whole = json.loads(run(*asked, "--temperature", 0, "--json").out)
    assert whole["tokens"] == family.expected(case)[0]
    assert run(*asked, "--temperature", 0).out == whole["text"] + "\n"
    counted = json.loads(run(*asked, "--rng", "counter_cdf_v2", "--attempt-id", 5, "--seed", 1, "--json").out)
    wanted = model.generate(asked[2], max_tokens=case["max_frames"], rng="counter_cdf_v2", attempt_id=5, seed=1)
    assert counted["tokens"] == wanted.tokens.tolist()
    assert ("mtp.fc.weight" in run("inspect", bundle).out) == (family is QWEN)


def test_bench(run, built):
    printed = run("bench", bundle_of(built, EDGEROCK, "cpu"), "--steps", 4, "--rows", 20, "--seconds", 0).out
    assert re.search(r"At batch 4: [\d,]+ tokens a second, and a peak of [\d,]+ MB. Eager: [\d,]+ a second", printed)
    step, rate = (
        float(re.search(rf"{row} +([\d.,]+)", printed)[1].replace(",", "")) for row in ("ms a token", "tokens a second")
    )
    assert rate == pytest.approx(1e3 / step, rel=0.01)


def test_bench_keeps_its_figures_when_eager_runs_out_of_memory(run, built, monkeypatch):
    def no_room(*_, **__):
        raise torch.OutOfMemoryError

    def time_batches(*given, graphed=True, **more):
        return (own if graphed else no_room)(*given, **more)

    own = stepwise._time_batches
    monkeypatch.setattr(stepwise, "_time_batches", time_batches)
    monkeypatch.setattr(stepwise, "cold_start", lambda *_: None)
    printed = run("bench", bundle_of(built, EDGEROCK, "cpu"), "--steps", 2, "--rows", 4, "--seconds", 0).out
    assert re.search(r"At batch 4: [\d,]+ tokens a second, .* Eager does not fit in memory", printed)


def test_one_answer_takes_one_slot(run, built, tmp_path, monkeypatch):
    bundle, load, loaded = bundle_of(built, EDGEROCK, "cpu"), runtime_model.load, []
    monkeypatch.setattr(runtime_model, "load", lambda *given, **more: loaded.append(load(*given, **more)) or loaded[-1])
    (tmp_path / "in.txt").write_text("One\nTwo\n")
    file = ("--input", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl")
    for asked in (("Hello",), file, (*file, "--slots", 3)):
        run("generate", bundle, *asked, "--max-tokens", 1)
    assert [model.slots for model in loaded] == [1, 4, 3]


def test_a_fine_tune_needs_no_compiler(built, tmp_path, request):
    bundle = bundle_of(built, EDGEROCK, "cpu")
    assert len(set(keys_of(bundle).values()) - set(keys_of(bundle_of(built, QWEN, "cpu")).values())) == 2
    request.getfixturevalue("no_compiler")
    tuned = edited_checkpoint(
        EDGEROCK.checkpoint, tmp_path / "tuned", tensors=lambda held: held["model.layers.3.memory.read_scale"].neg_()
    )
    rebound = framekiln.rebind(bundle, tuned, tmp_path / "rebound")
    assert all(check.passed for check in framekiln.verify(rebound, against=tuned))
    assert framekiln.diff(bundle, rebound, seconds=0).failures


@pytest.mark.gpu
def test_replays_equal_direct_calls(built, family):
    assert_replays_equal(framekiln.load(bundle_of(built, family, "cuda")))


@pytest.mark.gpu
def test_half_precision_state_and_int8(tmp_path):
    """int8 weights swap the fixture's two likeliest tokens, so the reference is the eager int8 model on a CPU."""
    options = {"dtype": "float16", "state_dtype": "bfloat16", "quantize": "int8", "context": 64}
    bundle = framekiln.build(QWEN.checkpoint, tmp_path / "half", device="cuda", batch=70, **options)
    found, wanted = (
        model.generate(QWEN.data[QWEN.cases["greedy"][0]["input"]], temperature=0, max_tokens=1).tokens.tolist()
        for model in (framekiln.load(bundle), eager(QWEN.checkpoint, tmp_path, **options))
    )
    assert found == wanted

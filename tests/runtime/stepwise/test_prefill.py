"""Prompts that share a call of prefill, and voices whose prefix is kept. The eager programs stand in for a GPU's."""

from functools import partial

import pytest
import torch
from support import NANO, NANO_DATA, TEXT, hybrid_models, name_of, qwen3_tts
from support.speech import eager, frames

import framekiln
from framekiln.aot.eager import eager_executor
from framekiln.kernels.attention.causal import attend
from framekiln.kernels.ops import DEFINITIONS
from framekiln.runtime.execution.executor import Executor
from framekiln.runtime.execution.variants import Variants
from framekiln.runtime.stepwise import prefixes
from framekiln.runtime.stepwise.engine import Engine
from framekiln.runtime.stepwise.step import Step

TEXTS = (TEXT, "Bring bread.", "We hear birds at the old river.")
TOP = {"temperature": 0, "max_text_tokens": 0}


def voice(seed, length=40):
    return framekiln.Voice(torch.randint(64, (length, 6), generator=torch.Generator().manual_seed(seed)))


@pytest.fixture
def load(tmp_path_factory):
    return lambda: eager(NANO / "checkpoint", tmp_path_factory.mktemp("nano"), codec="none", context=512)


def whole_cache(qkv, keys, *rest, span):
    return attend(qkv, keys, *rest, span=keys.shape[2])


PACKING = DEFINITIONS._replace(attend_rows=whole_cache)


@pytest.fixture
def load_packing(load, monkeypatch):
    def load_packing():
        monkeypatch.setattr(Executor, "most_sequences", lambda *_: 64)
        executor = partial(eager_executor, ops=PACKING, variants=Variants([1, 2]))
        monkeypatch.setattr("support.speech.eager_executor", executor)
        return load()

    return load_packing


@pytest.fixture
def calls(monkeypatch):
    """For each call of prefill, the rows of each of its parts."""
    seen = []
    prefill = Engine.prefill

    def noted(engine, parts):
        seen.append([len(part.rows) for part in parts])
        prefill(engine, parts)

    monkeypatch.setattr(Engine, "prefill", noted)
    return seen


def codes_of(outputs):
    return [output.codes.tolist() for output in outputs]


def test_a_voice_is_prefilled_once_and_changes_no_code(load):
    fresh = [load().generate(text, voice=voice(0), **frames(3, **TOP)) for text in TEXTS[:2]]
    model = load()
    first = model.generate(TEXTS[0], voice=voice(0), **frames(3, **TOP))
    assert model.metrics.reused_rows == 0
    second = model.generate(TEXTS[1], voice=voice(0), **frames(3, **TOP))
    assert codes_of([first, second]) == codes_of(fresh)
    assert model.metrics.reused_rows > 40


def test_the_voice_that_was_used_longest_ago_is_forgotten(load, monkeypatch):
    monkeypatch.setattr(prefixes, "_MOST_VOICES", 2)
    model = load()
    held = model.resident_bytes
    hits = []
    heard = {}
    for seed in (1, 2, 1, 3, 1, 2):
        before = model.metrics.reused_rows
        codes = model.generate(TEXT, voice=voice(seed), **frames(2, **TOP)).codes.tolist()
        assert heard.setdefault(seed, codes) == codes
        hits.append(model.metrics.reused_rows > before)
    assert hits == [False, False, True, False, True, False]
    assert model.resident_bytes == held


def test_a_long_voice_keeps_its_start_and_a_prompt_with_none_keeps_nothing(load, monkeypatch):
    monkeypatch.setattr(prefixes, "_MOST_ROWS", 32)
    model = load()
    outputs = [model.generate(TEXT, voice=voice(0, 90), **frames(2, **TOP)) for _ in range(2)]
    assert (model.metrics.reused_rows, *codes_of(outputs[:1])) == (32, *codes_of(outputs[1:]))
    for _ in range(2):
        model.generate(NANO_DATA["plain_en.input"], **frames(1))
    assert model.metrics.reused_rows == 32


def test_prompts_share_a_call_and_give_the_codes_that_they_give_alone(load, load_packing, calls):
    items = [{"prompt": text, "voice": voice(index % 2)} for index, text in enumerate(TEXTS * 2)]
    alone = codes_of(load().generate_many(items, **frames(3, **TOP)))
    assert max(map(len, calls)) == 1
    calls.clear()
    assert codes_of(load_packing().generate_many(items, **frames(3, **TOP))) == alone
    assert max(map(len, calls)) == 2  # its slots
    assert all(sum(-(-rows // 16) for rows in call) <= 32 for call in calls)


@pytest.fixture
def backbone_steps(monkeypatch):
    seen = []
    hidden = Step.hidden
    monkeypatch.setattr(Step, "hidden", lambda *given: seen.append(1) or hidden(*given))
    return seen


@pytest.mark.parametrize("rows", [1, 2, 16, 17, 90])
def test_a_lone_first_step_takes_its_hidden_state_from_prefill(load, load_packing, backbone_steps, rows):
    prompt = NANO_DATA["voice_clone.input"][-rows:]
    plain = load().generate(prompt, **frames(4))
    assert (len(prompt), len(backbone_steps)) == (rows, 4)
    model = load_packing()
    backbone_steps.clear()
    assert codes_of([model.generate(prompt, **frames(4))]) == codes_of([plain])
    assert (len(backbone_steps), model.metrics.prefilled_rows) == (3, rows - 1)


def test_a_copied_prompt_and_one_of_several_calls_have_their_last_rows(load, load_packing, monkeypatch):
    monkeypatch.setattr("framekiln.runtime.pipeline._PREFILL_CHUNK", 32)
    prompt = NANO_DATA["voice_clone.input"][-90:]
    plain = load().generate(prompt, n=2, **frames(4))
    monkeypatch.setattr("framekiln.runtime.stepwise.loop.StepwiseLoop.batch", lambda _, runs: runs[:1])
    model = load_packing()
    model.generate_many(TEXTS, **frames(2))  # so that both slots hold something else
    assert codes_of(model.generate(prompt, n=2, **frames(4))) == codes_of(plain)
    assert model.metrics.reused_rows == 89


@pytest.mark.parametrize("case", qwen3_tts.CASES["end_to_end"], ids=name_of)
def test_a_first_step_from_prefill_goes_with_a_tape_and_a_condition(tmp_path, monkeypatch, backbone_steps, case):
    monkeypatch.setattr(Executor, "most_sequences", lambda _, routine: 64 if routine == "prefill" else 1)
    model = hybrid_models.eager(qwen3_tts.ROOT / case["checkpoint"], tmp_path, batches=(1,), ops=PACKING, context=256)
    output = model.generate(case["text"], **qwen3_tts.settings_of(case))
    assert output.codes.tolist() == qwen3_tts.DATA[case["expected_codes"]].tolist()
    assert len(backbone_steps) == model.metrics.useful_steps - 1


def test_only_a_quick_model_that_packs_has_several_calls_a_round(load, load_packing):
    loops = [model._pipeline.loop for model in (load(), load_packing())]
    assert [loop.prefill_calls for loop in loops] == [1, 1]
    for loop in loops:
        loop.step_seconds = 0.001
    assert [loop.prefill_calls for loop in loops] == [1, 3]

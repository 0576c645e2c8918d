"""Text bundles against transformers."""

import json
import shutil

import pytest
import torch
from support import assert_within, teacher_forced
from support.text_models import QUESTIONS, Reference, write_checkpoint

import framekiln
from framekiln.aot.eager import eager_executor
from framekiln.artifacts.errors import HubError
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.recipes.released import SMOLLM2
from framekiln.runtime.execution.graphs import Graphs
from framekiln.runtime.execution.variants import Variants
from framekiln.runtime.stepwise.engine import Engine
from framekiln.runtime.stepwise.settings import Settings


@pytest.fixture(scope="session")
def reference(text_checkpoint):
    return Reference(text_checkpoint)


@pytest.fixture(scope="session")
def bundle(built, text_checkpoint, device):
    return built("qwen3", text_checkpoint, device=device, dtype="float32")


@pytest.fixture(scope="session")
def qwen3(bundle):
    return framekiln.load(bundle)


def assert_same_greedy_tokens(model, reference):
    for question in QUESTIONS:
        wanted = reference.greedy(reference.prompt(question), 64)
        assert len(wanted) == 64
        assert model.generate(question, temperature=0, max_tokens=64, stop_ids=[]).tokens.tolist() == wanted.tolist()


def test_released_smollm2(built):
    try:
        model = framekiln.load(built("smollm2", SMOLLM2, device="cpu"))
    except HubError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    assert_same_greedy_tokens(model, Reference(SMOLLM2))
    answer = model.generate(QUESTIONS[0])
    assert ("Paris" in answer.text, answer.finish_reason) == (True, "stop")


def test_tiny_qwen3(qwen3, reference):
    assert_same_greedy_tokens(qwen3, reference)


def test_logits(qwen3, reference):
    ids = torch.randint(270, (400,), generator=torch.Generator().manual_seed(0))
    _, (logits,) = teacher_forced(qwen3, ids[:390, None], ids[390:, None])
    assert_within(logits, reference.model(ids[None]).logits[0, 389:-1], 1e-3)


def test_repetition_penalty_counts_the_prompt(qwen3, reference):
    prompt = reference.prompt(QUESTIONS[1], system="Be brief.")
    found = qwen3.generate(QUESTIONS[1], system="Be brief.", repetition_penalty=1.7, max_tokens=40, stop_ids=[])
    assert found.tokens.tolist() == reference.greedy(prompt, 40, repetition_penalty=1.7).tolist()


def test_raw_text_ids_and_stops(qwen3, reference):
    ids = torch.tensor(reference.tokenizer.encode("Once upon"))
    wanted = reference.greedy(ids, 12).tolist()
    raw = qwen3.generate("Once upon", chat=False, max_tokens=12, stop_ids=[])
    assert (raw.tokens.tolist(), raw.finish_reason) == (wanted, "length")
    stopped, kept = qwen3.generate(ids, stop_ids=[269, wanted[5]]), wanted[: wanted.index(wanted[5]) + 1]
    assert (stopped.tokens.tolist(), stopped.finish_reason) == (kept, "stop")
    assert stopped.text == reference.tokenizer.decode(kept[:-1], skip_special_tokens=True)


def test_what_a_text_model_refuses(qwen3):
    with pytest.raises(framekiln.Error, match="text model"):
        qwen3.speak("Hello.")
    with pytest.raises(framekiln.Error, match="Did you mean 'max_tokens'"):
        qwen3.generate("Hello.", max_token=3)
    with pytest.raises(framekiln.Error, match="stop_ids"):
        qwen3.generate("Hello.", stop_ids=[270])
    with pytest.raises(framekiln.Error, match="system message"):
        qwen3.generate("Hello.", chat=False, system="Be brief.")


def test_command_line(run, bundle, qwen3):
    printed = run("generate", bundle, "Hello", "--max-tokens", 5, "--raw", "--json")
    assert json.loads(printed.out)["tokens"] == qwen3.generate("Hello", max_tokens=5, chat=False).tokens.tolist()
    assert "ms a token" in run("bench", bundle, "--steps", 4, "--seconds", 0).out


def test_files_saved_on_windows_give_the_same_bundle(text_checkpoint, text_bundle, tmp_path):
    folder = shutil.copytree(text_checkpoint, tmp_path / "mon modèle")
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    bundle = framekiln.build(folder, tmp_path / "出力 1", device="cpu")
    found, wanted = (framekiln.load(path) for path in (bundle, text_bundle))
    assert found.manifest.plan == wanted.manifest.plan
    assert found.generate(QUESTIONS[4], max_tokens=9).text == wanted.generate(QUESTIONS[4], max_tokens=9).text


@pytest.mark.parametrize(
    "overrides",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
                "rope_theta": 1000.0,
            }
        },
    ],
    ids=["tied", "biases", "linear-rope", "llama3-rope"],
)
def test_llama_variants_in_the_eager_programs(tmp_path, overrides):
    prepared, cpu = prepare(str(write_checkpoint(tmp_path, "llama", **overrides)), Options()), torch.device("cpu")
    engine = Engine(eager_executor(prepared.plan, cpu, prepared.weights.__getitem__), Graphs(cpu), Variants(), 1, 64)
    ids = torch.randint(270, (150, 1), generator=torch.Generator().manual_seed(0))
    run = engine.admit([0], Settings.check(prepared.plan, {}).request(ids))
    assert_within(engine.advance([run], 1).logits[0][0], Reference(tmp_path).model(ids.T).logits[0, -1], 1e-3)


def test_defaults_come_from_the_generation_config(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_p": 0.9, "eos_token_id": [256, 257]}')
    wanted = {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "stop_ids": [256, 257], "max_tokens": 256}
    assert prepare(str(tmp_path), Options()).plan.defaults == wanted

"""Qwen3.5 and EdgeRock on the eager programs: states, prompts, settings, streams, and checkpoints to refuse."""

import json
import math
import shutil

import pytest
import torch
import transformers
from support import assert_within, edited_checkpoint, engine_of, free_slots, job_of, teacher_forced, tokenizer_of
from support.hybrid_models import EDGEROCK, QWEN, eager, outcome, read_json

import framekiln
from framekiln.aot.checks.golden import Golden, make_inputs
from framekiln.aot.eager import eager_executor
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.scheduling.admission import admission_order
from framekiln.runtime.stepwise import repetition
from framekiln.runtime.stepwise.engine import Run
from framekiln.runtime.stepwise.jobs import StepwiseJob
from framekiln.runtime.stepwise.settings import Settings

SCHEDULER = read_json("edgerock/scheduler_cases.json")
FAMILIES = pytest.mark.parametrize("family", [QWEN, EDGEROCK], ids=lambda family: family.name)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return eager(QWEN.checkpoint, tmp_path_factory.mktemp("qwen"))


def state_after(model, prompt):
    """Slot 1's state once the whole prompt has gone through."""
    teacher_forced(model, prompt[:, None], prompt[:1, None])
    return {name: tensor[1] for name, tensor in engine_of(model).state.tensors.items()}


@pytest.mark.parametrize("chunk", [3, 64, 5000])
def test_recurrent_state(tmp_path, chunk):
    prompt = QWEN.data["long.prompt"]
    state = state_after(eager(QWEN.checkpoint, tmp_path, prefill_chunk=chunk), prompt)
    assert_within(state["backbone.0.state"], QWEN.data["long.layer0.recurrent_state"], 1e-5)
    assert_within(state["backbone.0.recent"][0].roll(-len(prompt), 0).T, QWEN.data["long.layer0.conv_state"], 1e-5)


@pytest.mark.parametrize("chunk", [5, 8, 512])
def test_bank_contents(tmp_path, chunk):
    state = state_after(eager(EDGEROCK.checkpoint, tmp_path, prefill_chunk=chunk), EDGEROCK.data["long.prompt"])
    for layer in (3, 7):
        kept, scores = (EDGEROCK.data[f"long.layer{layer}.{key}"] for key in ("bank_positions", "admission_scores"))
        assert_within(state[f"backbone.{layer}.scores"][:, : kept.shape[1]], scores.T.gather(1, kept), 1e-4)


def test_no_state_or_program_of_edgerock_grows_with_the_context():
    short, long = (
        prepare("EdgeRock", Options("bfloat16", size), random_weights=True, outline=True) for size in (9, 2**18)
    )
    assert (short.plan.state, short.plan.programs) == (long.plan.state, long.plan.programs)
    sizes = (math.prod(spec.shape[1:]) * getattr(torch, spec.dtype).itemsize for spec in long.plan.state.values())
    assert 121 < sum(sizes) / 2**20 < 121.76  # as published


@pytest.mark.parametrize(("name", "parameters"), [("Qwen3.5-0.8B", 752_393_024), ("Qwen3.5-4B", 4_205_751_296)])
def test_released_shapes(name, parameters):
    weights = prepare(name, Options(), random_weights=True, outline=True).weights
    derived = ("embed.offsets", "backbone.frequencies", "token.head")
    assert sum(weight.numel() for name, weight in weights.items() if name not in derived) == parameters


@pytest.mark.parametrize("state_dtype", ["bfloat16", "float16"])
def test_state_in_half_precision(tmp_path, state_dtype):
    model, prompt = eager(QWEN.checkpoint, tmp_path, state_dtype=state_dtype), QWEN.data["long.prompt"]
    found, dtype = state_after(model, prompt)["backbone.0.state"], getattr(torch, state_dtype)
    wanted = QWEN.data["long.layer0.recurrent_state"]
    assert found.dtype == dtype
    assert (found - wanted).norm() < torch.finfo(dtype).eps * wanted.norm()


def test_a_half_precision_bound_follows_the_models_rounding_and_still_catches_a_fault():
    prepared, cpu = prepare(str(QWEN.checkpoint), Options("float16", context=40)), torch.device("cpu")
    sound = eager_executor(prepared.plan, cpu, prepared.weights.get)
    golden = Golden.record(sound, make_inputs(prepared.plan))
    assert 0 < golden.outputs["rounding"].max() < 0.05
    faulty = prepared.weights | {"backbone.1.rate": 2 * prepared.weights["backbone.1.rate"]}
    right, wrong = (golden.replay(eager_executor(prepared.plan, cpu, own.get))[0] for own in (prepared.weights, faulty))
    assert right.bound == pytest.approx(max(1e-2, 3 * golden.outputs["rounding"].max().item()))
    assert (right.passed, wrong.passed) == (True, False)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_a_text_only_qwen3_5_matches_transformers(tmp_path, tied):
    sizes = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 4, "vocab_size": 390}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24, "full_attention_interval": 2}
    delta = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
    rest = {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", **sizes, **heads, **delta, **rest, tie_word_embeddings=tied
    )
    reference = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in reference.parameters():
        if parameter.dim() == 1:  # gains start all alike, which would hide a mix-up
            parameter += 0.2 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path / "model")
    shutil.copy(QWEN.checkpoint / "tokenizer.json", tmp_path / "model")

    model, ids = eager(tmp_path / "model", tmp_path, prefill_chunk=5000), torch.randint(377, (1100,))
    _, (logits,) = teacher_forced(model, ids[:1090, None], ids[1090:, None])
    assert_within(logits, reference(ids[None]).logits[0, 1089:-1], 5e-4)
    options = {"do_sample": False, "max_new_tokens": 20, "suppress_tokens": list(range(377, 390))}
    wanted = reference.generate(ids[None, :30], **options)[0, 30:]
    assert model.generate(ids[:30], temperature=0, max_tokens=20, stop_ids=[]).tokens.tolist() == wanted.tolist()


@FAMILIES
def test_chat_prompts_and_defaults(tmp_path, family):
    model = eager(family.checkpoint, tmp_path)
    for case in family.cases["greedy"][:2]:
        *system, user = (message["content"] for message in case["settings"]["messages"])
        given = {"system": system[0] if system else None, "thinking": case["settings"].get("enable_thinking")}
        assert job_of(model, user, given).prompts[0][0][:, 0].tolist() == family.data[case["input"]].tolist()
    plan, settings = model.manifest.plan, case["settings"]
    assert plan.defaults["stop_ids"] == settings["eos_token_ids"]
    assert plan.decoder.channels[0].limit == settings["sampling_vocab_size"]
    padded, plain = (job_of(model, text, {}).prompts[0][0] for text in (" Hello ", "Hello"))
    assert torch.equal(padded, plain) == (family is QWEN)


def test_the_checkpoints_own_template_and_settings_come_first(tmp_path):
    folder = shutil.copytree(QWEN.checkpoint, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "generation_config.json").write_text('{"top_k": 5, "eos_token_id": 3}')
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {"380": {"content": "<x>"}}}))
    model = eager(folder, tmp_path)
    plan = model.manifest.plan
    assert (plan.prompt.chat_template, plan.decoder.channels[0].limit) == ("{{ messages[0].content }}", 381)
    assert [plan.defaults[name] for name in ("temperature", "top_k", "stop_ids")] == [0.6, 5, [370, 368, 3]]
    with pytest.raises(framekiln.Error, match="thinking needs a chat template that can switch it"):
        model.generate("Hello", thinking=False)


def test_a_template_for_training_and_one_that_is_broken(tmp_path, capsys):
    folder = shutil.copytree(QWEN.checkpoint, tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text("{% generation %}{{ messages[0].content }}{% endgeneration %}!")
    model = eager(folder, tmp_path)
    assert job_of(model, "Hello", {}).prompts[0][0][:, 0].tolist() == tokenizer_of(model).encode("Hello!")
    assert "warning" not in capsys.readouterr().out
    template.write_text("{% for x in %}")
    eager(folder, tmp_path)
    assert "warning: a trial prompt was refused. The model's chat template failed" in capsys.readouterr().out


def test_a_token_beyond_the_embedding_is_refused(tmp_path):
    folder = shutil.copytree(QWEN.checkpoint, tmp_path / "model")
    tokenizer = read_json("qwen3.5/checkpoint/tokenizer.json")
    tokenizer["model"]["vocab"]["~"] = 5000
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(framekiln.Error, match="gave the id 5000"):
        eager(folder, tmp_path).generate("~")


@pytest.mark.parametrize(
    "rope",
    [{"rope_theta": 5e5}, {"rope_scaling": {"rope_theta": 5e5}}, {"rope_parameters": {}, "rope_theta": 5e5}],
    ids=["flat", "scaling", "both"],
)
def test_older_spellings_of_rope(tmp_path, rope):
    def respell(config):
        del config["rope_parameters"]
        config.update(rope)

    folder = edited_checkpoint(EDGEROCK.checkpoint, tmp_path / "model", config=respell)
    found = prepare(str(folder), Options()).weights["backbone.frequencies"]
    turned = len(found) // 4
    torch.testing.assert_close(found[:turned], 5e5 ** -(torch.arange(turned) / turned))


def test_candidates_share_a_prefill_while_another_stream_is_open(tmp_path):
    model = eager(EDGEROCK.checkpoint, tmp_path, batches=[8])
    stream = model.stream(torch.tensor([1]), stop_ids=[])
    next(stream)
    model.generate(torch.arange(10), n=7, max_tokens=2)
    assert (model.metrics.prefilled_rows, model.metrics.reused_rows) == (9, 54)


def test_only_vision_and_mtp_tensors_are_left_out(qwen):
    names = read_json("qwen3.5/checkpoint/model.safetensors.index.json")["weight_map"]
    assert qwen.manifest.plan.unused == sorted(name for name in names if not name.startswith("model.language_model."))
    assert {name.partition(".")[0] for name in qwen.manifest.plan.unused} == {"model", "mtp"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fixed_memory_revision": "v2"}, "fixed_memory_revision must be"),
        ({"fixed_memory_swa_layers": [3]}, "fixed_memory_swa_layers"),
        ({"linear_num_key_heads": 3}, "multiple of linear_num_key_heads"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 9}, "layer_types"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ({"rope_parameters": {"type": "yarn"}}, "rope_parameters.type"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "partial_rotary_factor"),
        ({"attn_output_gate": False}, "output gate"),
        ({"linear_key_head_dim": 8}, "in_proj_qkv.weight .* has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_are_refused(tmp_path, change, message):
    folder = edited_checkpoint(EDGEROCK.checkpoint, tmp_path / "model", config=lambda values: values.update(change))
    with pytest.raises(framekiln.Error, match=message):
        prepare(str(folder), Options())


def test_builds_that_are_refused(tmp_path, run):
    for model, options, message in (
        (QWEN.checkpoint, ("--backend", "onnx"), "cannot run the recurrent state"),
        (QWEN.checkpoint, ("--state-dtype", "int8"), "bfloat16"),
        (QWEN.checkpoint, ("--only", "frame"), "text model"),
        ("Qwen3-1.7B", ("--random-weights", "--state-dtype", "float16"), "no recurrent state"),
    ):
        asked = ("build", model, "-o", tmp_path / "out", "--device", "cpu", "--dry-run")
        assert message in run(*asked, *options, status=2).err


def test_settings_that_are_refused(qwen):
    for settings, message in (
        ({"rng": "counter"}, "counter_cdf_v2"),
        ({"rng": [1]}, "philox"),
        ({"attempt_id": 1}, "attempt_id goes with"),
        ({"rng": "counter_cdf_v2", "attempt_id": 1.5}, "whole number"),
        ({"system": "caf\udce9"}, "not valid Unicode"),
        ({"thinking": "no"}, "True or False"),
        ({"thinking": True, "chat": False}, "chat template"),
    ):
        with pytest.raises(framekiln.Error, match=message):
            qwen.generate("Hello", **settings)
    plan = prepare("Qwen3-1.7B", Options(), random_weights=True, outline=True).plan
    with pytest.raises(framekiln.Error, match="Leave out rng"):
        Settings.check(plan, {"rng": "counter_cdf_v2"})


def forced_stream(model, tokens, monkeypatch):
    request = job_of(model, "Hello", {}).next_request().forcing(torch.tensor(tokens)[:, None])
    with monkeypatch.context() as patch:
        patch.setattr(StepwiseJob, "next_request", lambda _: request)
        return list(model.stream("Hello"))


def test_a_stream_never_splits_a_character(qwen, monkeypatch):
    text, encode = "Zürich 🌧 雨が降る.", tokenizer_of(qwen).encode
    tokens = [*encode(text), 370]
    pieces = forced_stream(qwen, tokens, monkeypatch)
    assert "".join(piece.text for piece in pieces) == text
    assert torch.cat([piece.tokens for piece in pieces]).tolist() == tokens
    assert [len(piece.tokens) for piece in pieces if piece.text == "🌧"] == [4]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    (cut,) = forced_stream(qwen, encode("🌧")[:2], monkeypatch)
    assert (cut.text, cut.finish_reason) == ("\N{REPLACEMENT CHARACTER}", "length")


def test_a_stream_joins_to_the_whole_answer_and_can_be_closed(qwen):
    settings = {"seed": 3, "temperature": 3, "top_k": 0, "max_tokens": 40, "n": 2}
    pieces = list(qwen.stream("Hello", **settings))
    for candidate, whole in enumerate(qwen.generate("Hello", **settings)):
        own = [piece for piece in pieces if piece.candidate == candidate]
        assert "".join(piece.text for piece in own) == whole.text
        assert (torch.cat([piece.tokens for piece in own]).tolist(), own[-1].finish_reason) == outcome(whole)
    stream = qwen.stream("Hello", stop_ids=[])
    next(stream)
    stream.close()
    assert (len(free_slots(qwen)), qwen.metrics.finished["cancelled"]) == (qwen.slots, 1)


def test_the_repetition_vectors():
    for case in SCHEDULER["repetition"]:
        drawn = [-1 - at for at in range(case["prefix"])] + [at % case["period"] for at in range(case["repeated"])]
        assert (repetition.TOKENS.period(drawn, len(drawn)) or 0) == case["detected_period"], case


def test_a_loop_is_stopped(qwen, monkeypatch):
    monkeypatch.setattr(qwen._pipeline.loop, "_repetition", repetition.LoopRule(range(2, 4), 8))
    pieces = forced_stream(qwen, [40, 41] * 20, monkeypatch)
    assert (sum(len(piece.tokens) for piece in pieces), pieces[-1].finish_reason) == (16, "repetition")


def test_the_admission_vectors(tmp_path):
    model = eager(QWEN.checkpoint, tmp_path, slots=1)
    engine, start, started = engine_of(model), engine_of(model).start, []
    engine.start = lambda run: started.append((int(run.request.rows[0]), len(run.request.draws))) or start(run)
    for case in SCHEDULER["admission_order"]:
        groups = case["groups"] or range(len(case["caps"]))
        assert admission_order(case["caps"], case["attempt_ids"], groups) == case["order"]
        items = [
            {"prompt": torch.tensor([group]), "max_tokens": cap, "attempt_id": attempt}
            for group, cap, attempt in zip(groups, case["caps"], case["attempt_ids"], strict=True)
        ]
        started.clear()
        model.generate_many(items, rng="counter_cdf_v2")
        assert started == [(groups[index], case["caps"][index]) for index in case["order"]]


def test_the_compaction_vectors(tmp_path):
    """With a bucket at the live fraction, a batch shrinks when upstream's does. With no live rows, nothing runs."""
    for case in SCHEDULER["compaction"]:
        slots, live = case["slots"], case["live"]
        model = eager(EDGEROCK.checkpoint, tmp_path, {max(1, int(slots * case["live_fraction"])), slots}, slots)
        request = Settings.check(model.manifest.plan, {}).request(torch.tensor([[1]]))
        runs = [Run(request, [slot]) for slot in range(live)]
        assert (len(engine_of(model).step_for(runs).batch) < slots if live else model._driver.round()) == case[
            "compact"
        ]

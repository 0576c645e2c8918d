"""Adapters, held to what the peft package merges."""

import hashlib
import json
import math
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FIXTURES, LOCAL, NANO, edit_tensors
from support.adapters import nudge, saved_and_merged, trained, write_lora
from support.plain_moss import Nano
from support.speech import BUNDLE, eager
from support.text_models import QUESTIONS, Reference, write_checkpoint
from support.voice import VOICE, VOICE_DATA

import framekiln
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.recipes.released import SMOLLM2, open_checkpoint

PLAIN = NANO / "checkpoint-safetensors"
QKV = "transformer.h.0.attn.c_attn"
A = f"base_model.model.{QKV}.lora_A.weight"
B = f"base_model.model.{QKV}.lora_B.weight"


def read(model, *adapters, outline=False, **options):
    pairs = [adapter if isinstance(adapter, tuple) else (adapter, 1.0) for adapter in adapters]
    options = Options(codec="none", adapters=tuple((str(path), weight) for path, weight in pairs), **options)
    return prepare(str(model), options, outline=outline)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tied llama with biases, in which q_proj is square."""
    sizes = {"num_hidden_layers": 2, "head_dim": 8}
    return write_checkpoint(tmp_path_factory.mktemp("base"), "llama", tie_word_embeddings=True, mlp_bias=True, **sizes)


def load(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base)


def assert_merged(model, adapters, merged):
    """Every tensor of peft's merged model is the one that a recipe is given."""
    checkpoint = open_checkpoint(str(model), random_weights=False, adapters=[(str(a), w) for a, w in adapters])
    if merged.config.model_type == "llama":
        checkpoint.tie("model.embed_tokens.weight", "lm_head.weight")
    for name, wanted in merged.state_dict().items():
        if name != "lm_head.weight" or checkpoint.has(name):
            torch.testing.assert_close(checkpoint.take(name, *wanted.shape), wanted, atol=2e-6, rtol=1e-6, msg=name)
    checkpoint.finish()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"rank_pattern": {"v_proj": 2, r"^model\.layers\.1.*q_proj": 6}, "alpha_pattern": {"0.self_attn.q_proj": 3}},
        {"use_rslora": True, "init_lora_weights": "gaussian", "layers_to_transform": [1]},
        {"use_dora": True, "target_modules": ["q_proj", "down_proj"]},
        {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]},
        {"init_lora_weights": "mica"},
        {"target_modules": ["up_proj"], "bias": "all"},
        {"target_modules": ["up_proj"], "lora_bias": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head", "input_layernorm", "mlp"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]},
        {"fan_in_fan_out": True},
    ],
    ids=str,
)
def test_each_kind_of_lora_merges_as_in_peft(base, tmp_path, settings):
    merged = saved_and_merged(trained(load(base), **settings), tmp_path)
    assert_merged(base, [(tmp_path, 1.0)], merged)
    weights = read(base, tmp_path).weights
    torch.testing.assert_close(weights.get("token.head", weights["embed.table"]), merged.lm_head.weight.data)


def test_conv1d_layers_are_transposed(tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=20, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    tuned = trained(load(tmp_path / "gpt2"), target_modules=["c_attn", "c_proj"], use_dora=True)
    assert_merged(tmp_path / "gpt2", [(tmp_path / "lora", 1.0)], saved_and_merged(tuned, tmp_path / "lora"))


def test_fan_in_fan_out_means_nothing_on_linear_layers(tmp_path):
    shapes = {QKV: (192, 64), "transformer.h.0.attn.c_proj": (64, 64)}
    plain, flagged = (write_lora(tmp_path / str(flag), shapes, fan_in_fan_out=flag) for flag in (False, True))
    torch.testing.assert_close(read(PLAIN, flagged).weights, read(PLAIN, plain).weights, atol=0, rtol=0)


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_an_adapter_alone_brings_its_base_its_tokens_and_its_template(base, tmp_path, saved):
    model = load(base)
    model.resize_token_embeddings(280, mean_resizing=False)
    tuned = trained(model, modules_to_save=saved)
    reference = Reference(base)
    reference.model = saved_and_merged(tuned, tmp_path / "lora", safe_serialization=False)
    reference.tokenizer.chat_template = "{% for message in messages %}Q: {{ message.content }}{% endfor %} A:"
    reference.tokenizer.save_pretrained(tmp_path / "lora")
    ours = eager(tmp_path / "lora", tmp_path)
    assert ours.manifest.plan.decoder.columns == (280,)
    wanted = reference.greedy(reference.prompt(QUESTIONS[0]), 12).tolist()
    assert ours.generate(QUESTIONS[0], max_tokens=12, stop_ids=[]).tokens.tolist() == wanted
    assert any("chat_template.jinja from the adapter" in note for note in read(tmp_path / "lora").notes)
    assert [merged.weight for merged in read(tmp_path / "lora", (tmp_path / "lora", 0.5)).plan.adapters] == [0.5]


def two_adapters(base, **second):
    tuned = trained(load(base))
    tuned.add_adapter("second", peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], **second))
    tuned.set_adapter("second")
    nudge(tuned, 0.05)
    return tuned


def test_several_adapters_with_weights(base, tmp_path):
    tuned = two_adapters(base)
    tuned.add_weighted_adapter(["default", "second"], [0.5, -1.25], "blend", combination_type="cat")
    merged = saved_and_merged(tuned, tmp_path, merge=["blend"])
    assert_merged(base, [(tmp_path, 0.5), (tmp_path / "second", -1.25)], merged)


def test_dora_after_another_adapter(base, tmp_path):
    merged = saved_and_merged(two_adapters(base, use_dora=True), tmp_path, merge=["default", "second"])
    assert_merged(base, [(tmp_path, 1.0), (tmp_path / "second", 1.0)], merged)


@pytest.mark.parametrize("weight", [0.0, 0.25])
def test_a_weight_scales_the_whole_change(base, tmp_path, weight):
    merged = saved_and_merged(trained(load(base), use_dora=True, modules_to_save=["lm_head", "norm"]), tmp_path)
    before = load(base).state_dict()
    merged.load_state_dict({name: before[name].lerp(after, weight) for name, after in merged.state_dict().items()})
    assert_merged(base, [(tmp_path, weight)], merged)


def test_an_adapter_of_the_inner_model(base, tmp_path):
    model = load(base)
    model.model = saved_and_merged(trained(model.model, target_modules=["q_proj", "embed_tokens"]), tmp_path)
    assert_merged(base, [(tmp_path, 1.0)], model)


def test_a_pattern_may_name_a_wrapper(tmp_path):
    wrapped = write_lora(tmp_path / "wrapped", {f"_orig_mod.{QKV}": (192, 64)}, alpha_pattern={f"_orig_mod.{QKV}": 2})
    plain = write_lora(tmp_path / "plain", {QKV: (192, 64)}, lora_alpha=2)
    torch.testing.assert_close(read(PLAIN, wrapped).weights, read(PLAIN, plain).weights, atol=0, rtol=0)


def test_the_scale_of_laions_form_is_never_passed_over(tmp_path):
    save_file({f"{QKV}.a": torch.ones(4, 64), f"{QKV}.b": torch.ones(192, 4) / 64}, tmp_path / "adapter.safetensors")
    wanted = read(PLAIN, (tmp_path, 2.0)).weights
    (tmp_path / "adapter_config.json").write_text('{"alpha": 8}')
    torch.testing.assert_close(read(PLAIN, tmp_path).weights, wanted, atol=0, rtol=0)
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    with pytest.raises(framekiln.Error, match="sets lora_alpha"):
        read(PLAIN, tmp_path)


def test_an_adapter_that_fits_two_stacks_is_refused(tmp_path):
    with pytest.raises(framekiln.Error, match=r"any of .*local_transformer\.h\.0"):
        read(PLAIN, write_lora(tmp_path, {"h.0.attn.c_attn": (192, 64)}))


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("moss-tts-nano", "local_transformer.h.0.attn.c_attn"),
        ("moss-tts-local", "speech_embedding_to_local_mlp.up_proj"),
        ("moss-tts-local-v1.5", "local_transformer.h.0.attn.c_attn"),
        ("omnivoice", "audio_heads"),
        ("qwen3-tts", "talker.text_projection.linear_fc1"),
        ("qwen3.5", "model.language_model.layers.0.linear_attn.in_proj_qkv"),
        ("edgerock", "layers.3.memory.write_down_proj"),
    ],
)
def test_every_family_derives_its_tables_from_the_float32_sum(tmp_path, family, module):
    """In bfloat16, where rounding before the sum or before a table would show."""
    source = FIXTURES / family / ("checkpoint-safetensors" if "nano" in family else "checkpoint")
    tensors = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    (name,) = (name for name in tensors if name.endswith(f"{module}.weight"))
    adapter = write_lora(tmp_path / "lora", {module: tensors[name].shape})
    down, up = (tensor for _, tensor in sorted(load_file(adapter / "adapter_model.safetensors").items()))
    save_file(tensors | {name: tensors[name].float() + up @ down * 1.5}, tmp_path / "merged.safetensors")
    wanted = read(source, weights=str(tmp_path / "merged.safetensors"), dtype="bfloat16").weights
    torch.testing.assert_close(read(source, (adapter, 0.75), dtype="bfloat16").weights, wanted, atol=0, rtol=0)


def test_the_trained_voice_gives_the_codes_of_pefts_merged_model(tmp_path):
    plain = Nano(json.loads((VOICE / "checkpoint" / "config.json").read_text()))
    plain.load_state_dict(load_file(VOICE / "checkpoint" / "model.safetensors"), strict=False)
    rows = VOICE_DATA["no_voice.rows"]
    untuned = VOICE_DATA["no_voice.codes"][:6].tolist()
    assert plain.greedy(rows, 2) == untuned[:2]
    targets = ["c_attn", "fc_out", "audio_embeddings.1"]
    tuned = trained(plain, spread=0.02, target_modules=targets, modules_to_save=["audio_lm_heads.2"])
    wanted = saved_and_merged(tuned, tmp_path / "lora").greedy(rows, 6)
    model = eager(VOICE / "checkpoint", tmp_path, codec="none", adapters=((str(tmp_path / "lora"), 1.0),))
    assert model.generate(rows, temperature=0, repetition_penalty=1, max_frames=6).codes.tolist() == wanted != untuned


@pytest.mark.slow
def test_smollm2_gives_the_tokens_of_pefts_merged_model(tmp_path):
    try:
        reference = Reference(SMOLLM2)
    except OSError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    prompt = reference.prompt(QUESTIONS[1])
    untuned = reference.greedy(prompt, 12).tolist()
    tuned = trained(reference.model, spread=0.07, target_modules="all-linear", use_rslora=True)
    reference.model = saved_and_merged(tuned, tmp_path / "lora")
    tokens = eager(tmp_path / "lora", tmp_path).generate(QUESTIONS[1], max_tokens=12, stop_ids=[]).tokens
    assert tokens.tolist() == reference.greedy(prompt, 12).tolist() != untuned


def test_rebind_inspect_and_verify(run, tmp_path, no_compiler):
    adapter = write_lora(tmp_path / "my voice", {QKV: (192, 64)})
    bundle = tmp_path / "tuned"
    assert "at weight 0.5" in run("rebind", BUNDLE, PLAIN, "--adapter", f"{adapter}:0.5", "-o", bundle).err
    digest = hashlib.sha256((adapter / "adapter_model.safetensors").read_bytes()).hexdigest()
    assert framekiln.inspect(bundle)["adapters"] == [{"source": "my voice", "weight": 0.5, "sha256": digest}]
    assert "my voice at 0.5" in run("inspect", bundle).out
    assert str(tmp_path) not in (bundle / "manifest.json").read_text()
    run("verify", bundle, "--against", PLAIN, "--adapter", f"{adapter}:0.5")
    assert "--adapter my voice:0.5" in run("verify", bundle, "--against", PLAIN, status=1).err
    lines = []
    framekiln.rebind(bundle, PLAIN, bundle, progress=lines.append)
    assert any(line.startswith("Not carrying over") and "my voice" in line for line in lines)
    assert framekiln.inspect(bundle)["adapters"] == []


def test_a_rebind_does_not_run_an_unchanged_codec_again(tmp_path, no_compiler):
    first = framekiln.rebind(BUNDLE, PLAIN, tmp_path / "first")
    adapter = write_lora(tmp_path / "lora", {QKV: (192, 64)})
    with mock.patch("framekiln.aot.checks.causal_codec.codec_outputs", side_effect=AssertionError("it ran")):
        second = framekiln.rebind(first, PLAIN, tmp_path / "second", adapter=adapter)
    recorded = {check["name"] for check in framekiln.inspect(second)["builds"][0]["verification"]}
    passed = {check.name for check in framekiln.verify(second) if check.passed}
    assert "codec audio" in recorded
    assert recorded <= passed


def test_a_bundles_programs_are_not_traced_again():
    programs = read(PLAIN).plan.programs
    with mock.patch("framekiln.recipes.draft.trace", side_effect=AssertionError("it traced")):
        assert read(PLAIN, traced=tuple(programs.values())).plan.programs == programs


def test_an_adapter_beside_full_weights_needs_a_choice(tmp_path):
    folder = write_lora(shutil.copytree(PLAIN, tmp_path / "both"), {QKV: (192, 64)})
    other = write_lora(tmp_path / "other", {QKV: (192, 64)})
    for given in ((), (other,)):
        with pytest.raises(framekiln.Error, match=r"add --adapter .*both.*add --weights model\.safetensors"):
            read(folder, *given)
    torch.testing.assert_close(read(folder, folder / "adapter_model.safetensors").weights, read(PLAIN, other).weights)
    unmerged = read(folder, weights="model.safetensors")
    torch.testing.assert_close(unmerged.weights, read(PLAIN).weights)
    assert unmerged.notes[-1].endswith("both: adapter_model.safetensors")


@pytest.mark.parametrize("base", [None, "/no/such/folder", "."])
def test_an_adapter_alone_whose_base_is_unknown(tmp_path, monkeypatch, base):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(framekiln.Error, match="Give the base as the model, and add --adapter"):
        read(write_lora(tmp_path, {QKV: (192, 64)}, base_model_name_or_path=base))


def test_an_adapter_alone_is_merged_into_weights_from_elsewhere(tmp_path):
    adapter = write_lora(tmp_path, {QKV: (192, 64)}, base_model_name_or_path=str(PLAIN))
    shutil.copy(PLAIN / "config.json", adapter)  # as trainers do
    prepared = read(adapter, weights=str(NANO / "checkpoint" / "pytorch_model.bin"))
    torch.testing.assert_close(prepared.weights, read(PLAIN, adapter).weights)


def test_changes_that_do_nothing_or_spread_are_named(tmp_path):
    idle = write_lora(tmp_path / "idle", {"model.language_model.embed_tokens": (416, 64)})
    assert "leaves out: model.language_model.embed_tokens.weight" in read(LOCAL / "checkpoint", idle).notes[1]
    tied = write_lora(tmp_path / "tied", {"audio_lm_heads.1": (64, 64)})
    assert "audio_embeddings.1.weight and audio_lm_heads.1.weight" in read(PLAIN, tied).notes[1]


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        ({"peft_type": "IA3"}, None, "peft_type 'IA3'"),
        ({"peft_type": "ADALORA"}, None, "peft_type 'ADALORA'"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "pissa_niter_4.*changed copy"),
        ({"layer_replication": [[0, 2], [1, 3]]}, None, "sets layer_replication"),
        ({"alora_invocation_tokens": [3]}, None, "sets alora_invocation_tokens"),
        ({"trainable_token_indices": [3]}, None, "sets trainable_token_indices"),
        ({"use_tomorrows_method": True}, None, "sets use_tomorrows_method"),
        ({"r": 8}, None, "ranks 4 and 4, and adapter_config.json says 8"),
        ({"lora_alpha": "much"}, None, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, None, "no regular expression"),
        ({"use_dora": True}, None, "lora_magnitude_vector"),
        ({}, lambda t: t.clear(), "holds no tensors"),
        ({}, lambda t: t.pop(B), "lora_A.weight, where two factors belong"),
        ({}, lambda t: t.update({f"{QKV}.lora_E": torch.ones(4)}), "lora_E"),
        ({}, lambda t: t.update({"score.weight": torch.ones(4)}), r"does not use: score\.weight"),
        ({}, lambda t: t.update({"transformer.ln_f.bias": torch.ones(4)}), r"ln_f\.bias.*\[4\].*\[64\]"),
        ({}, lambda t: t.update({B: torch.ones(96, 4)}), r"\[96, 64\].*\[192, 64\]"),
        ({}, lambda t: t.update({key.replace("h.0", "h.9"): t[key] + 1 for key in (A, B)}), r"no transformer\.h\.9"),
        ({}, lambda t: t.update({A: t[A].char()}), "lora_A.*unquantised"),
        ({}, lambda t: t[A].fill_(math.inf), "lora_A.*NaN"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, settings, edit, message):
    adapter = write_lora(tmp_path, {QKV: (192, 64)}, **settings)
    if edit:
        edit_tensors(adapter / "adapter_model.safetensors", edit)
    with pytest.raises(framekiln.Error, match=message):
        read(PLAIN, adapter)


def test_what_is_no_adapter(tmp_path):
    with pytest.raises(framekiln.Error, match="is no adapter"):
        read(PLAIN, PLAIN)
    adapter = write_lora(tmp_path, {QKV: (192, 64)})
    with pytest.raises(framekiln.Error, match="give it with --adapter"):
        read(PLAIN, weights=str(adapter / "adapter_model.safetensors"))
    with pytest.raises(framekiln.Error, match="no use for --adapter"):
        framekiln.build(PLAIN, tmp_path / "bundle", adapter=adapter, random_weights=True)
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(framekiln.Error, match=r"no adapter_config\.json, which gives its scale"):
        read(PLAIN, adapter)

"""Whole models with a user's modules in them, among them the examples of docs/own-modules.md."""

import io
import json
import runpy
import shutil
import sys

import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file
from support import CODEC, DOCS, GREEDY, LOCAL, assert_replays_equal, assert_within
from support.hybrid_models import eager
from support.server import serving
from support.text_models import QUESTIONS, Reference, write_checkpoint
from torch import nn

import framekiln
from framekiln.kernels.ops import DEFINITIONS
from framekiln.recipes import families
from framekiln.recipes.draft import Options
from framekiln.recipes.modules import load
from framekiln.recipes.programs import example_inputs, function
from framekiln.recipes.programs.traced import is_traced
from framekiln.recipes.released import CONFIGS
from framekiln.runtime.stepwise.step import Step

EXAMPLES = DOCS / "examples"
SPEAKERS = ["Amber", "Basil", "Clove"]
CODEBOOKS = 6  # all that the codec's fixture has
FRAMES = 8
LAYERS = "local_transformer.layers"
LOCAL_DATA = load_file(LOCAL / "cases.safetensors")
TEXT = json.loads((LOCAL / "cases.json").read_text(encoding="utf-8"))["prompts"][0]["fields"]["text"]
ROWS = LOCAL_DATA["prompt.plain"][:, : 1 + CODEBOOKS]
REQUESTS = (("Clove", [0.0, 1.0, 0.3]), ("Amber", [2.0, -1.0, 0.8]))


class Take(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.columns = columns

    def forward(self, rows):
        return rows[..., self.columns]


@pytest.fixture(autouse=True)
def import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def write_fine_tune(folder, seed=0):
    """Local's fixture, with seeded values for the tensors that the fine-tune adds. Returns the PyTorch model."""
    source = LOCAL / "checkpoint"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    config = json.loads((source / "config.json").read_text())
    config |= {"n_vq": CODEBOOKS, "speakers": SPEAKERS, "style_size": 3}
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    model = runpy.run_path(str(EXAMPLES / "speakers" / "modeling.py"))["FineTune"](config).eval()
    released = {name: tensor for file in source.glob("*.safetensors") for name, tensor in load_file(file).items()}
    added = model.load_state_dict(released, strict=False).missing_keys
    assert all(name.startswith("conditioner.") or name.endswith("_scale") for name in added)
    for name in added:
        if name.endswith("_scale"):
            nn.init.uniform_(model.get_parameter(name), 0.2, 1.2)
    nn.init.normal_(model.conditioner.speakers.weight, std=0.3)
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def assert_greedy_codes_in_one_batch(model, theirs, monkeypatch):
    batches = []
    seat = Step.seat

    def noted(step, requests):
        batches.append(list(requests))
        seat(step, batches[-1])

    monkeypatch.setattr(Step, "seat", noted)
    items = [{"prompt": TEXT, "speaker": name, "conditioning": style} for name, style in REQUESTS]
    found = [output.codes.tolist() for output in model.generate_many(items, max_frames=FRAMES, **GREEDY)]
    assert found == [theirs.greedy(ROWS, name, torch.tensor(style), FRAMES).tolist() for name, style in REQUESTS]
    assert found[0] != found[1]
    assert min(map(len, found)) > 2
    assert len(batches[0]) == 2


def test_the_guide_on_the_eager_programs(tmp_path, monkeypatch):
    theirs = write_fine_tune(tmp_path / "fine-tune")
    model = eager(tmp_path / "fine-tune", tmp_path, codec="none", recipe=str(EXAMPLES / "speakers" / "recipe.py"))
    assert_greedy_codes_in_one_batch(model, theirs, monkeypatch)


@pytest.mark.compiles
def test_the_guide_from_pytorch_to_a_served_bundle(tmp_path, run, device, monkeypatch):
    theirs = write_fine_tune(tmp_path / "fine-tune")
    recipe = shutil.copytree(EXAMPLES / "speakers", tmp_path / "code") / "recipe.py"
    bundle = tmp_path / "bundle"
    options = ("--codec", CODEC / "checkpoint-v1-layout", "--dtype", "float32", "--batch", 3, "--context", 512)
    run("build", tmp_path / "fine-tune", "--recipe", recipe, "-o", bundle, "--device", device, *options)
    run("verify", bundle, "--against", tmp_path / "fine-tune", "--recipe", recipe)
    later = write_fine_tune(tmp_path / "later", seed=2)
    run("rebind", bundle, tmp_path / "later", "--recipe", recipe, "-o", tmp_path / "rebound")

    shutil.rmtree(recipe.parent)
    for name in ("recipe", "modeling"):
        del sys.modules[name]
    run("verify", bundle)
    assert json.loads(run("build", bundle, "-o", tmp_path / "wider", "--batch", 4, "--dry-run", "--json").out)
    assert_greedy_codes_in_one_batch(framekiln.load(tmp_path / "rebound"), later, monkeypatch)
    model = framekiln.load(bundle)
    assert_greedy_codes_in_one_batch(model, theirs, monkeypatch)

    name, style = REQUESTS[0]
    settings = GREEDY | {"speaker": name, "conditioning": style, "max_frames": FRAMES}
    with serving(model) as server:
        status, sound = server.ask({"input": TEXT, "response_format": "wav", **settings})
    assert status == 200
    wanted = model.decode(theirs.greedy(ROWS, name, torch.tensor(style), FRAMES)).waveform[0].clamp(-1, 1)
    assert_within(torch.from_numpy(soundfile.read(io.BytesIO(sound), dtype="float32")[0]), wanted, 1e-3)


def test_the_guide_quotes_its_files():
    guide = (DOCS / "own-modules.md").read_text(encoding="utf-8")
    assert (EXAMPLES / "speakers" / "recipe.py").read_text() in guide
    for file, name in (("speakers/modeling.py", "LocalBlock"), ("local_fused.py", "FusedBlock"), ("olmo2.py", "Block")):
        (definition,) = (part for part in (EXAMPLES / file).read_text().split("\n\n\n") if f"class {name}(" in part)
        assert definition in guide


@pytest.mark.parametrize("example", ["local_plain.py", "local_fused.py"])
def test_locals_own_block_as_a_module_gives_upstreams_codes(example, tmp_path):
    model = eager(LOCAL / "checkpoint", tmp_path, codec="none", recipe=str(EXAMPLES / example))
    assert model.manifest.plan.programs["local.step"].kind == "TracedBlock"
    codes = model.generate(LOCAL_DATA["prompt.plain"], max_frames=16, **GREEDY).codes
    assert torch.equal(codes, LOCAL_DATA["greedy.plain"])


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("example", ["local_plain.py", "local_fused.py"])
def test_a_module_in_half_precision_replays_in_the_frames_graph(example, quantize, tmp_path):
    options = {"device": "cuda", "codec": "none", "context": 512, "batch": [1, 4], "quantize": quantize}
    bundle = framekiln.build(LOCAL / "checkpoint", tmp_path / "bundle", recipe=EXAMPLES / example, **options)
    assert_replays_equal(framekiln.load(bundle))


def test_modules_as_locals_adapter_and_heads(tmp_path, monkeypatch):
    modeling = runpy.run_path(str(EXAMPLES / "speakers" / "modeling.py"))
    built_in = families.RECIPES["moss_tts_delay"]

    def head(checkpoint, column, size):
        return nn.Sequential(
            load(modeling["GatedMLP"](48, 64, 64), checkpoint, f"local_to_speech_embedding_mlps.{column}"),
            load(nn.RMSNorm(64, 1e-6), checkpoint, f"layer_norm_before_lm_heads.{column}"),
            load(nn.Linear(64, size, bias=False), checkpoint, f"lm_heads.{column}"),
        )

    def recipe(checkpoint, draft):
        inward = load(modeling["GatedMLP"](64, 64, 48), checkpoint, "speech_embedding_to_local_mlp")
        draft.replace("local.adapter", inward)
        draft.replace("decision.head", nn.Sequential(head(checkpoint, 0, 416), Take([397, 394])))
        draft.replace("code.head", (head(checkpoint, column, 65) for column in range(1, 9)))
        return built_in(checkpoint, draft)

    monkeypatch.setitem(families.RECIPES, "moss_tts_delay", recipe)
    model = eager(LOCAL / "checkpoint", tmp_path, codec="none")
    traced = {name for name, program in model.manifest.plan.programs.items() if is_traced(program)}
    assert traced == {"local.adapter", "decision.head", "code.head"}
    codes = model.generate(LOCAL_DATA["prompt.stop"], max_frames=24, **GREEDY).codes
    assert torch.equal(codes, LOCAL_DATA["greedy.stop"])


@pytest.mark.parametrize(("part", "count", "size"), [("decision.head", 1, 3), ("code.head", 8, 10)])
def test_a_head_with_other_logits_than_its_choices_is_refused(part, count, size, monkeypatch):
    built_in = families.RECIPES["moss_tts_delay"]

    def recipe(checkpoint, draft):
        draft.replace(part, [nn.Linear(48, size)] * count)
        return built_in(checkpoint, draft)

    monkeypatch.setitem(families.RECIPES, "moss_tts_delay", recipe)
    with pytest.raises(framekiln.Error, match=f"{part} .* gives {size} logits"):
        families.prepare(str(LOCAL / "checkpoint"), Options(codec="none"))


@pytest.mark.parametrize("outline", [False, True], ids=["build", "dry-run"])
def test_what_is_loaded_and_then_left_out_is_named(outline, tmp_path, monkeypatch):
    """The second block leaves the layer scales behind, and the conditioner is never placed."""
    write_fine_tune(tmp_path / "fine-tune")
    modeling = runpy.run_path(str(EXAMPLES / "speakers" / "modeling.py"))
    built_in = families.RECIPES["moss_tts_delay"]

    class Unscaled(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.parts = nn.Sequential(block.input_layernorm, block.self_attn)
            self.rest = nn.Sequential(block.post_attention_layernorm, block.mlp)

        def forward(self, x):
            return self.rest(self.parts(x))

    def recipe(checkpoint, draft):
        config = checkpoint.config
        first, second = (load(modeling["LocalBlock"](config), checkpoint, f"{LAYERS}.{index}") for index in range(2))
        draft.replace("local", [first, Unscaled(second)])
        load(modeling["Conditioner"](config), checkpoint, "conditioner")
        return built_in(checkpoint, draft)

    monkeypatch.setitem(families.RECIPES, "moss_tts_delay", recipe)
    notes = families.prepare(str(tmp_path / "fine-tune"), Options(only_frame=True), outline=outline).notes
    assert "loads conditioner.speakers.weight, conditioner.style.0.bias, " in notes[-1]
    assert " and 2 more, which no module" in notes[-1]  # after the conditioner's five, the two scales


def kernels_of_a_local_step(folder, recipe):
    """The calls of our operators at a batch of one, with a tensor's shape and dtype in its place."""
    options = Options(dtype="bfloat16", only_frame=True, recipe=recipe and str(EXAMPLES / recipe))
    plan = families.prepare(str(folder), options, random_weights=True, outline=True).plan
    calls = []

    def described(argument):
        if isinstance(argument, tuple):
            return [described(item) for item in argument]
        return (argument.shape, argument.dtype) if isinstance(argument, torch.Tensor) else argument

    def product(operands):
        calls.append(described(operands if operands.norm_weight is not None else operands._replace(eps=0.0)))
        return DEFINITIONS.matvec(operands)

    def attention(*arguments, span):
        calls.append(described(arguments))
        return DEFINITIONS.attend_one(*arguments, span=span)

    program = plan.programs["local.step"]
    ops = DEFINITIONS._replace(matvec=product, attend_one=attention)
    function(program, ops)(example_inputs(program, 1, torch.device("meta")))
    return calls


def test_locals_block_as_a_module_calls_the_built_in_blocks_kernels(tmp_path):
    released = CONFIGS["OpenMOSS-Team/MOSS-TTS-Local-Transformer"]
    (tmp_path / "config.json").write_text(json.dumps(released | {"n_vq": 1, "local_num_layers": 1}))
    built_in = kernels_of_a_local_step(tmp_path, None)
    plain = kernels_of_a_local_step(tmp_path, "local_plain.py")
    assert len(built_in) == 5
    assert kernels_of_a_local_step(tmp_path, "local_fused.py") == built_in
    assert plain[:1] + plain[2:] == built_in[:1] + built_in[2:]  # its attention has the q and k norms before it


def test_a_layer_of_transformers_as_the_block(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "olmo2", "olmo2", pad_token_id=None)
    model = eager(checkpoint, tmp_path, prefill_chunk=16, recipe=str(EXAMPLES / "olmo2.py"))
    reference = Reference(checkpoint)
    wanted = [reference.greedy(reference.prompt(question), 16).tolist() for question in QUESTIONS[:2]]
    outputs = model.generate_many(list(QUESTIONS[:2]), max_tokens=16, stop_ids=[])
    assert [output.tokens.tolist() for output in outputs] == wanted


def test_modules_as_the_embedding_and_the_head(text_checkpoint, tmp_path, monkeypatch):
    reference = Reference(text_checkpoint)
    theirs = reference.model
    torch.manual_seed(0)
    theirs.model.embed_tokens = nn.Sequential(nn.Embedding(270, 8), nn.Linear(8, 48), nn.Mish())
    theirs.lm_head = nn.Sequential(nn.Linear(48, 20), nn.ELU(), nn.Linear(20, 270))
    built_in = families.RECIPES["qwen3"]

    def recipe(checkpoint, draft):
        draft.replace("embed", nn.Sequential(Take(0), theirs.model.embed_tokens))
        draft.replace("token.head", theirs.lm_head)
        return built_in(checkpoint, draft)

    monkeypatch.setitem(families.RECIPES, "qwen3", recipe)
    wanted = reference.greedy(reference.prompt(QUESTIONS[0]), 16).tolist()
    assert eager(text_checkpoint, tmp_path).generate(QUESTIONS[0], max_tokens=16, stop_ids=[]).tokens.tolist() == wanted
    assert len(set(wanted)) > 1
    prepared = families.prepare(str(text_checkpoint), Options())
    assert prepared.weights.keys() == prepared.plan.weights_of(prepared.plan.routines)

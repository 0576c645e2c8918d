"""LAION's Humaneness Voice Small, tiny and in its published layout, against a plain PyTorch model of it."""

import copy
import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support import CODEC, V15, assert_within, edit_tensors, edited_checkpoint, job_of
from support.plain_moss import Small
from support.speech import eager
from tokenizers import Tokenizer

import framekiln
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare

CONFIG = json.loads((V15 / "checkpoint" / "config.json").read_text()) | {"n_vq": 6, "audio_codebook_sizes": [64] * 6}
# As released, the backbone's width equals a codebook's size, so the tables have the shape of a bridge.
CONFIG["gpt2_config"] |= {"n_embd": 96}
BACKBONE = CONFIG["qwen3_config"] | {"num_hidden_layers": 2, "num_attention_heads": 4}
CONFIG["qwen3_config"] = CONFIG["language_config"] = CONFIG["qwen3_config"] | {"hidden_size": 96}
DEFAULT = "checkpoints/HVS-Small-2026-10-12/model_bf16.pt"
STEP = "checkpoints/step-00000007/model.safetensors"
TEXT = "We won the game and we are all glad!"
PLAIN = "plain neutral delivery at a normal conversational volume"
TOKENIZER = Tokenizer.from_file(str(V15 / "checkpoint" / "tokenizer.json"))


class Adapted(torch.nn.Module):
    """A linear layer with LAION's residual beside it, unmerged."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = torch.nn.Parameter(torch.randn(8, base.in_features) / 8)
        self.b = torch.nn.Parameter(torch.randn(base.out_features, 8) / 8)

    def forward(self, x):
        return self.base(x) + x @ self.a.T @ self.b.T


@pytest.fixture(scope="module")
def plain():
    """The model before and after its adapter."""
    torch.manual_seed(0)
    base = Small(CONFIG, BACKBONE)
    with torch.no_grad():
        for name, parameter in base.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter)
            parameter *= 0.1 if name.startswith("audio_embeddings") else 1  # or each code would only repeat the last
    tuned = copy.deepcopy(base)
    for attention in (*(layer.self_attn for layer in tuned.transformer.layers), tuned.local_transformer.h[0].attn):
        attention.update({name: Adapted(layer) for name, layer in attention.items() if "norm" not in name})
    return base, tuned


@pytest.fixture(scope="module")
def repository(plain, tmp_path_factory):
    """The adapter's repository, which carries the model's in `base`."""
    base, tuned = plain
    root = tmp_path_factory.mktemp("small")
    assets = root / "base" / "assets"
    shutil.copytree(V15 / "checkpoint", assets / "sft3", ignore=shutil.ignore_patterns("*.safetensors"))
    (assets / "sft3" / "config.json").write_text(json.dumps(CONFIG))
    (assets / "qwen3").mkdir()
    (assets / "qwen3" / "config.json").write_text(json.dumps(BACKBONE))
    step = root / "base" / STEP
    step.parent.mkdir(parents=True)
    save_file({f"base.{name}": parameter.data for name, parameter in base.named_parameters()}, step)
    factors = {name: tensor for name, tensor in tuned.state_dict().items() if name.endswith((".a", ".b"))}
    save_file(factors, root / "adapter.safetensors")
    settings = {"format": "humaneness-moss-attention-lora-v1", "rank": 8, "alpha": 8, "residual_scale": 1}
    settings["base_weight_sha256"] = hashlib.sha256(step.read_bytes()).hexdigest()
    (root / "adapter_config.json").write_text(json.dumps(settings))
    return root


@pytest.fixture(scope="module")
def model(repository, tmp_path_factory):
    return eager(repository, tmp_path_factory.mktemp("eager"), codec=str(CODEC / "checkpoint"), context=1024)


def prompt(direction, script, frames, text=TEXT, voice=None):
    """v1.5's prompt, from the description of its format."""

    def rows(*pieces):
        encoded = (TOKENIZER.encode(piece).ids if isinstance(piece, str) else [piece] for piece in pieces)
        return [[token, *[64] * 6] for tokens in encoded for token in tokens]

    reference = rows("None") if voice is None else rows(398) + [[395, *codes] for codes in voice.tolist()] + rows(399)
    fields = f"\n- Instruction:\nGENERAL: {direction}\nSCRIPT:\n{script}\n- Tokens:\n{frames}\n- Quality:\nNone"
    fields += "\n- Sound Event:\nNone\n- Ambient Sound:\nNone\n- Language:\nNone\n- Text:\n"
    start = rows(391, "user\n", "<user_inst>\n- Reference(s):\n")
    return torch.tensor(start + reference + rows(fields, text, "\n</user_inst>", 392, "\n", 391, "assistant\n", 398))


def test_it_streams_guided_as_the_plain_model_does(model, plain):
    base, tuned = plain
    voice = torch.arange(18).view(3, 6)
    rows, neutral = (prompt(words, f"[3.2 seconds duration] {TEXT}", 41, voice=voice) for words in ("furious", PLAIN))
    wanted = tuned.greedy(rows, 8, neutral=neutral, guidance=2, least=8)
    assert wanted != tuned.greedy(rows, 8, least=8)
    assert wanted != base.greedy(rows, 8, neutral=neutral, guidance=2, least=8)
    settings = {"instruction": "furious", "temperature": 0, "min_frames": 8, "max_frames": 8}
    settings["voice"] = framekiln.Voice(voice)
    assert model.generate(TEXT, **settings).codes.tolist() == wanted
    pieces = [piece.waveform for piece in model.stream(TEXT, **settings)]
    assert len(pieces) > 1
    assert_within(torch.cat(pieces, dim=1), model.decode(torch.tensor(wanted)).waveform.mean(0, keepdim=True), 5e-5)


TIMED = "(amused) [2.5 seconds duration] We won the game [0.4 seconds pause] (chuckle, 0.3 seconds) "
TIMED += "[1.6 seconds duration] and we are all glad!"


@pytest.mark.parametrize(
    ("text", "settings", "script", "frames"),
    [
        ("Hello.", {"instruction": "soft"}, "[2.0 seconds duration] Hello.", 25),
        (TEXT, {"instruction": " soft ", "duration": 1}, f"[1.0 seconds duration] {TEXT}", 13),
        (TEXT, {"instruction": "GENERAL: soft", "frames": 50}, f"[4.0 seconds duration] {TEXT}", 50),
        (TEXT, {"instruction": f"GENERAL: soft\r\nSCRIPT:\r\n{TIMED}"}, TIMED, 60),
    ],
)
def test_both_branches_have_the_script_and_the_frame_count(model, text, settings, script, frames):
    request = job_of(model, text, settings).next_request()
    assert torch.equal(request.rows, prompt("soft", script, frames, text))
    assert torch.equal(request.neutral, prompt(PLAIN, script, frames, text))
    assert len(request.draws) == frames + 60


def test_no_direction_needs_no_second_branch_and_a_long_text_is_cut(model):
    request = job_of(model, TEXT, {}).next_request()
    assert request.neutral is None
    assert torch.equal(request.rows, prompt(PLAIN, f"[3.2 seconds duration] {TEXT}", 41))
    assert len(job_of(model, f"{TEXT} " * 30, {}).prompts) > 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frames": 11}, "12 to 750 frames"),
        ({"duration": 61}, "12 to 750 frames"),
        ({"instruction": "GENERAL: soft\nSCRIPT:\nOther words."}, "different words"),
    ],
)
def test_what_it_cannot_be_asked(model, settings, message):
    with pytest.raises(framekiln.Error, match=message):
        model.generate(TEXT, **settings)


def read(folder, *, outline=False, **options):
    return prepare(str(folder), Options(codec="none", **options), outline=outline)


@pytest.mark.parametrize("outline", [False, True])
def test_its_defaults_and_its_unused_conditioner(repository, outline):
    alone, tuned = (read(folder, outline=outline) for folder in (repository / "base", repository))
    assert alone.plan.unused == tuned.plan.unused == [f"scores.{n}.{kind}" for n in "02" for kind in ("bias", "weight")]
    wanted = {"temperature": 1.0, "top_k": 50, "top_p": 0.95, "guidance": 1.5, "mono": 1}
    assert alone.plan.defaults.items() >= wanted.items()
    assert tuned.plan.defaults == alone.plan.defaults | {"temperature": 0.7, "guidance": 2.0}
    assert tuned.notes == (f"Taking the weights of {STEP}", f"Merging the adapter {repository} at weight 1")
    assert "narrow.weight" in read(repository, outline=outline, only_frame=True).plan.unused


def test_the_default_file_and_the_others(repository, plain, tmp_path):
    folder = shutil.copytree(repository / "base", tmp_path / "model")
    shutil.copytree((folder / STEP).parent, folder / "checkpoints" / "step-00000009")
    with pytest.raises(framekiln.Error, match=f"several sets of weights. Choose with --weights from: {STEP}"):
        read(folder)
    (folder / DEFAULT).parent.mkdir()
    torch.save(copy.deepcopy(plain[0]).bfloat16().state_dict(), folder / DEFAULT)
    default = read(folder, adapters=((str(repository / "adapter.safetensors"), 1.0),))
    assert default.plan.weights_file == DEFAULT
    assert any("was trained on another file" in note for note in default.notes)
    bridge = plain[0].widen.weight.data
    assert torch.equal(default.weights["local.bridge.down"], bridge.bfloat16().float())
    assert torch.equal(read(folder, weights=STEP).weights["local.bridge.down"], bridge)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.update({"base.scores.4.weight": torch.ones(96, 64)}), r"\[96, 64\].*scores\.4\.weight, widen"),
        (lambda t: t.pop("base.narrow.weight"), r"\[64, 96\], and it has none"),
        (lambda t: t.update({"base.widen.bias": torch.ones(96)}), r"does not use: widen\.bias"),
        (lambda t: t.update({"base.local_transformer.h.0.scale": torch.ones(96)}), r"does not use: local_transformer"),
    ],
)
def test_bridges_that_are_in_doubt_are_refused(repository, tmp_path, edit, message):
    folder = shutil.copytree(repository / "base", tmp_path / "model")
    edit_tensors(folder / STEP, edit)
    with pytest.raises(framekiln.Error, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        ({"alpha": 16}, None, "residual_scale is not alpha / rank"),
        ({"format": "humaneness-v2"}, None, "the format 'humaneness-v2'"),
        ({}, lambda t: t.update({"steering.vector": torch.ones(3)}), r"steering\.vector, where two factors belong"),
    ],
)
def test_another_kind_of_adapter_is_refused(repository, tmp_path, settings, edit, message):
    folder = edited_checkpoint(repository, tmp_path / "model", tensors=edit)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises(framekiln.Error, match=message):
        read(folder)

"""Reading checkpoints strictly."""

import json
import math
import shutil

import pytest
import torch
from support import CODEC, NANO, edited_checkpoint

import framekiln
from framekiln.aot import machine
from framekiln.recipes.checkpoint import RandomCheckpoint
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare

PLAIN = NANO / "checkpoint-safetensors"
NO_CODEC = Options(codec="none")
MATRIX = "transformer.h.1.mlp.fc_in.weight"


def assert_same(first, second):
    assert first.plan.programs == second.plan.programs
    torch.testing.assert_close(first.weights, second.weights, atol=0, rtol=0)


def test_every_released_layout_gives_the_same_weights(tmp_path):
    wanted = prepare(str(NANO / "checkpoint"), NO_CODEC)
    assert_same(prepare(str(PLAIN), NO_CODEC), wanted)

    def as_released(tensors):
        tensors |= {
            "text_lm_head.weight": tensors["transformer.wte.weight"],
            "local_transformer.wte.weight": torch.ones(3),
        }
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}

    folder = edited_checkpoint(PLAIN, tmp_path / "modèle 1", tensors=as_released)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_same(prepare(str(folder), NO_CODEC), wanted)


def test_older_weight_norm_names(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            older = name.replace("parametrizations.weight.original0", "weight_g")
            tensors[older.replace("parametrizations.weight.original1", "weight_v")] = tensors.pop(name)

    older = edited_checkpoint(CODEC / "checkpoint", tmp_path / "codec", tensors=rename)
    assert_same(*(prepare(str(PLAIN), Options(codec=str(codec))) for codec in (older, CODEC / "checkpoint")))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"config": lambda c: c.update(model_type="mamba")}, "Unknown model type 'mamba'.*llama"),
        ({"config": lambda c: c.update(model_type="qwen3_5_moe")}, "'qwen3_5_moe'. There are recipes for"),
        ({"config": lambda c: c.pop("model_type")}, "Unknown model type None"),
        ({"config": lambda c: c.pop("n_vq")}, "missing required field `n_vq`"),
        ({"config": lambda c: c.update(audio_end_token_id=512)}, "beyond vocab_size"),
        ({"config": lambda c: c["gpt2_config"].update(n_head=5)}, "5 heads"),
        ({"config": lambda c: c["gpt2_config"].update(position_embedding_type="absolute")}, "position_embedding_type"),
        ({"config": lambda c: c["gpt2_config"].update(n_layer=2)}, r"does not use: transformer\.h\.2"),
        ({"config": lambda c: c["gpt2_config"].update(n_embd=96)}, "calls for"),
        ({"tensors": lambda t: t.pop(MATRIX)}, f"lacks the tensor {MATRIX}"),
        ({"tensors": lambda t: t.update({MATRIX: t[MATRIX].T.contiguous()})}, rf"{MATRIX}.*\[64, 128\].*\[128, 64\]"),
        ({"tensors": lambda t: t.update({MATRIX: t[MATRIX].char()})}, "unquantised"),
        ({"tensors": lambda t: t[MATRIX].fill_(math.nan)}, "NaN"),
        ({"tensors": lambda t: t.update({"speaker.weight": torch.ones(2)})}, r"does not use: speaker\.weight"),
    ],
)
def test_a_bad_checkpoint_is_named_and_leaves_nothing(tmp_path, edit, message):
    folder = edited_checkpoint(PLAIN, tmp_path / "model", **edit)
    with pytest.raises(framekiln.Error, match=message):
        framekiln.build(folder, tmp_path / "new" / "bundle", codec="none", device="cpu")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.model"])
def test_damaged_and_missing_files(tmp_path, file):
    folder = shutil.copytree(PLAIN, tmp_path / "model")
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:100]), lambda path: path.unlink()):
        damage(folder / file)
        with pytest.raises(framekiln.Error, match=file):
            framekiln.build(folder, tmp_path / "bundle", codec="none", device="cpu")
        assert list(tmp_path.iterdir()) == [folder]


def test_a_pickle_may_hold_tensors_alone(tmp_path):
    folder = shutil.copytree(NANO / "checkpoint", tmp_path / "model")
    torch.save({"settings": Options()}, folder / "pytorch_model.bin")
    with pytest.raises(framekiln.Error, match="more than tensors"):
        prepare(str(folder), NO_CODEC)


@pytest.mark.parametrize("random_weights", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        {"n_embd": 2**40},
        {"n_embd": 2**21},
        {"n_embd": 2**15, "n_layer": 1000},
        {"n_layer": 10**9},
        {"n_inner": 2**70},
        {"vocab_size": 2**22, "n_embd": 2**16},
        {"n_head": 0},
        {"n_layer": -1},
    ],
    ids=str,
)
def test_absurd_sizes_are_refused_before_memory_is_taken(tmp_path, sizes, random_weights):
    folder = edited_checkpoint(PLAIN, tmp_path / "model", lambda c: c["gpt2_config"].update(sizes))
    machine.reset_peak_memory(torch.device("cpu"))
    before = machine.peak_memory(torch.device("cpu"))
    with pytest.raises(framekiln.Error, match=r"config\.json"):
        framekiln.build(folder, tmp_path / "bundle", codec="none", device="cpu", random_weights=random_weights)
    assert machine.peak_memory(torch.device("cpu")) - before < 2**29


@pytest.mark.parametrize("shard", ["../elsewhere.safetensors", "a/../../b.safetensors", "/b.safetensors", "", 7])
def test_a_shard_index_stays_in_its_folder(tmp_path, shard):
    folder = shutil.copytree(CODEC / "checkpoint", tmp_path / "codec")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(framekiln.Error, match="within its folder"):
        prepare(str(PLAIN), Options(codec=str(folder)))


def test_the_codec_must_suit_the_model(tmp_path):
    small = edited_checkpoint(
        CODEC / "checkpoint", tmp_path / "c", lambda c: c["quantizer_kwargs"].update(num_quantizers=4)
    )
    for model, codec, message in (
        (PLAIN, small, "4 codebooks of 64"),
        (PLAIN, PLAIN, "not a MOSS audio tokenizer"),
        (CODEC / "checkpoint", "none", "is a codec"),
        (tmp_path / "absent", "none", "neither a folder nor a hub id"),
    ):
        with pytest.raises(framekiln.Error, match=message):
            prepare(str(model), Options(codec=str(codec)))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("OpenMOSS-Team/MOSS-TTS-Nano-100M", [117_311_232, 21_969_664]),
        # Local stores a text embedding that it never uses, and v1.5 copies of its embeddings as heads.
        ("MOSS-TTS-Local-Transformer", [3_060_606_464 - 155_648 * 2048]),
        ("MOSS-TTS-Local-Transformer-v1.5", [4_550_403_584 - (151_936 + 12 * 1024) * 2560]),
        ("Humaneness-Voice-Small", [708_814_848]),
        ("smollm2-135m-instruct", [134_515_008]),
    ],
)
def test_random_weights_have_the_released_sizes(monkeypatch, name, parameters):
    counts = {}

    def take(checkpoint, _, *shape):
        counts[checkpoint.name] = counts.get(checkpoint.name, 0) + math.prod(shape)
        return torch.ones(shape)

    monkeypatch.setattr(RandomCheckpoint, "take", take)
    with torch.device("cpu" if "Nano" in name else "meta"):
        plan = prepare(name, Options(codec=None if "Nano" in name else "none"), random_weights=True).plan
    assert list(counts.values()) == parameters
    assert plan.decoder.suppress_stop or plan.defaults["stop_ids"] == []

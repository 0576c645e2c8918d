"""Every tensor and file of a checkpoint is used, proven a copy, or named; in a dry run too, as far as headers tell."""

import json
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from support import FIXTURES, LOCAL, NANO, NANO_DATA, V15, edited_checkpoint
from support.adapters import write_lora
from support.plain_moss import Nano
from support.speech import eager
from support.text_models import write_checkpoint

import framekiln
from framekiln.recipes.checkpoint import Outline, RandomCheckpoint, StoredCheckpoint
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare

PLAIN = NANO / "checkpoint-safetensors"
TABLE = "audio_embeddings.0.weight"
BUILD_AND_DRY_RUN = pytest.mark.parametrize("outline", [False, True], ids=["build", "dry-run"])


def read(model, *, outline=False, **options):
    return prepare(str(model), Options(codec="none", **options), outline=outline)


@pytest.fixture(scope="module")
def nano_weights():
    return read(PLAIN).weights


@pytest.fixture(scope="module")
def tied_llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), "llama", tie_word_embeddings=True, num_hidden_layers=1)


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def tensors_of(folder):
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def with_tensors(source, target, tensors, file="model.safetensors"):
    """A copy of a checkpoint with these tensors in place of its own."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    (target / file).parent.mkdir(exist_ok=True, parents=True)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    (save_file if file.endswith(".safetensors") else torch.save)(tensors, target / file)
    return target


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (PLAIN, "local_transformer.h.0.ls1.gamma"),
        (PLAIN, "local_transformer.h.1.ln_1.weight"),
        (PLAIN, "local_transformer.styles.0.up.weight"),
        (V15 / "checkpoint", "local_text_lm_head.bias"),
        (LOCAL / "checkpoint", "speech_embedding_to_local_mlp.norm.weight"),
        (LOCAL / "checkpoint", "lm_heads.2.bias"),
    ],
)
def test_an_extra_tensor_in_the_frame_part_is_refused(tmp_path, source, name):
    folder = with_tensors(source, tmp_path, tensors_of(source) | {name: torch.ones(64)})
    for only_frame in (True, False):
        with pytest.raises(framekiln.Error, match=f"does not use: {name}") as refusal:
            read(folder, only_frame=only_frame)
        assert "--only frame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("source", "stack"), [(PLAIN, "transformer.h"), (LOCAL / "checkpoint", "model.language_model")]
)
def test_a_frame_build_lists_what_lies_outside_the_frame_part(tmp_path, source, stack):
    extra = {f"{stack}.0.ls1.gamma": torch.ones(64), "speakers.weight": torch.ones(3, 64)}
    folder = with_tensors(source, tmp_path, tensors_of(source) | extra)
    assert extra.keys() < set(read(folder, only_frame=True).plan.unused)


def test_stored_heads_that_differ_from_nanos_tables_are_used(tmp_path):
    plain = Nano(json.loads((PLAIN / "config.json").read_text()))
    plain.load_state_dict(tensors_of(PLAIN), strict=False)
    rows = NANO_DATA["stops.input"]
    before = plain.greedy(rows, 4, least=4)
    for head in (plain.audio_lm_heads[2], plain.text_lm_head):
        head.weight = torch.nn.Parameter(-head.weight.data)
    folder = with_tensors(PLAIN, tmp_path / "model", plain.state_dict())
    model = eager(folder, tmp_path, codec="none")
    settings = {"temperature": 0, "repetition_penalty": 1, "max_frames": 4}
    assert model.generate(rows, min_frames=4, **settings).codes.tolist() == plain.greedy(rows, 4, least=4) != before
    assert model.generate(rows, min_frames=1, **settings).codes.tolist() == plain.greedy(rows, 4, least=1)
    assert model.manifest.plan.unused == []


def test_a_skipped_tensor_is_named_unless_it_is_a_copy(tmp_path):
    assert read(V15 / "checkpoint").plan.unused == []
    tuned = edited_checkpoint(V15 / "checkpoint", tmp_path / "v15", tensors=lambda t: t["text_lm_head.weight"].mul_(2))
    assert read(tuned).plan.unused == ["text_lm_head.weight"]
    assert read(LOCAL / "checkpoint").plan.unused == ["model.language_model.embed_tokens.weight"]


def test_a_recipe_that_skips_everything_hides_nothing(tied_llama, tmp_path):
    folder = edited_checkpoint(tied_llama, tmp_path / "model", tensors=lambda t: t.update(style=torch.ones(2)))
    with mock.patch.object(StoredCheckpoint, "finish"):
        assert read(folder).plan.unused == ["style"]


def sharded(folder, first, second, homes):
    with_tensors(PLAIN, folder, first, "a.safetensors")
    with_tensors(PLAIN, folder, second, "b.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def test_the_index_decides_the_shard(tmp_path, nano_weights):
    tensors = tensors_of(PLAIN)
    right = {TABLE: tensors.pop(TABLE)}
    wrong = {TABLE: right[TABLE].flip(0)}
    homes = dict.fromkeys(tensors, "b.safetensors")
    prepared = read(sharded(tmp_path, right, tensors | wrong, homes | {TABLE: "a.safetensors"}))
    assert_equal(prepared.weights, nano_weights)
    assert prepared.notes[0].endswith(f"{TABLE} in b.safetensors")
    with pytest.raises(framekiln.Error, match=rf"puts {TABLE} in a\.safetensors, but it is only in b"):
        read(sharded(tmp_path, {}, tensors | wrong, homes | {TABLE: "a.safetensors"}))
    with pytest.raises(framekiln.Error, match=f"{TABLE} is in two shards"):
        read(sharded(tmp_path, right, tensors | wrong, homes | {"other": "a.safetensors"}))


@pytest.mark.parametrize(
    "spell",
    [
        "_orig_mod.{}".format,
        "base.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace("transformer.", "transformer._orig_mod."),
        lambda name: name.replace(".attn.", "._checkpoint_wrapped_module.attn."),
    ],
)
def test_the_names_of_wrappers_are_dropped(tmp_path, nano_weights, spell):
    folder = with_tensors(PLAIN, tmp_path, {spell(name): tensor for name, tensor in tensors_of(PLAIN).items()})
    assert_equal(read(folder).weights, nano_weights)
    checkpoint = StoredCheckpoint(str(folder))
    checkpoint.take(spell("transformer.ln_f.bias"), 64)  # as a recipe written for this file would
    assert checkpoint.taken() == ["transformer.ln_f.bias"]


def test_a_name_with_and_without_a_wrapper_is_refused(tmp_path):
    folder = with_tensors(PLAIN, tmp_path, tensors_of(PLAIN) | {f"module.{TABLE}": torch.ones(64, 64)})
    with pytest.raises(framekiln.Error, match=f"does not use: module.{TABLE}"):
        read(folder)


@pytest.mark.parametrize(
    ("source", "table", "head"),
    [
        (PLAIN, "transformer.wte.weight", "text_lm_head.weight"),
        (PLAIN, TABLE, "audio_lm_heads.0.weight"),
        (V15 / "checkpoint", "transformer.embed_tokens.weight", "text_lm_head.weight"),
        (V15 / "checkpoint", TABLE, "audio_lm_heads.0.weight"),
        (FIXTURES / "qwen3.5" / "checkpoint", "model.language_model.embed_tokens.weight", "lm_head.weight"),
        (None, "model.embed_tokens.weight", "lm_head.weight"),
    ],
)
def test_a_tied_table_under_its_heads_name(tmp_path, tied_llama, source, table, head):
    source = source or tied_llama
    tensors = tensors_of(source)
    tensors[head] = tensors.pop(table)
    prepared = read(with_tensors(source, tmp_path, tensors))
    assert_equal(prepared.weights, read(source).weights)
    assert head not in prepared.plan.unused


@pytest.mark.parametrize("named_by", ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"])
def test_an_end_token_that_only_the_tokenizer_names(tied_llama, tmp_path, named_by):
    folder = shutil.copytree(tied_llama, tmp_path / "model")
    for file in ("config.json", "generation_config.json"):
        edit_json(folder / file, eos_token_id=3)
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    assert read(folder).plan.defaults["stop_ids"] == [3]
    (folder / named_by).write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    assert read(folder).plan.defaults["stop_ids"] == [3, 257]


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.update(style=torch.ones(2)), "does not use: style"),
        (lambda t: t.pop("transformer.ln_f.bias"), "lacks the tensor transformer.ln_f.bias"),
        (lambda t: t.update({f"ema.{name}": t.pop(name) for name in list(t)}), "lacks the tensor"),
        (lambda t: t.update({TABLE: t[TABLE][:3]}), "has shape [3, 64]"),
        (lambda t: t.update({TABLE: t[TABLE].char()}), "unquantised"),
    ],
)
def test_a_dry_run_refuses_what_the_build_would(run, tmp_path, edit, message, file):
    tensors = tensors_of(PLAIN)
    edit(tensors)
    arguments = (
        "build",
        with_tensors(PLAIN, tmp_path / "model", tensors, file),
        "-o",
        tmp_path / "b",
        "--codec",
        "none",
    )
    with mock.patch("framekiln.recipes.reading.tensors.Stored.read", side_effect=AssertionError("a value was read")):
        refusal = run(*arguments, "--dry-run", status=2).err.splitlines()[-1]
    assert message in refusal
    assert refusal == run(*arguments, status=2).err.splitlines()[-1]


def test_a_dry_run_checks_adapters(tmp_path):
    adapter = write_lora(tmp_path, {"transformer.h.0.attn.c_attn": (96, 64)})
    with pytest.raises(framekiln.Error, match=r"of shape \[96, 64\]"):
        read(PLAIN, outline=True, adapters=((str(adapter), 1.0),))


@BUILD_AND_DRY_RUN
def test_files_that_are_not_read_are_named(tmp_path, outline):
    assert read(PLAIN, outline=outline).notes == ()
    folder = shutil.copytree(PLAIN, tmp_path / "model")
    write_lora(folder / "lora", {})
    for file in ("pytorch_model.bin", "speakers.PT", "._model.safetensors", "modeling_nano.py", "README.md"):
        (folder / file).touch()
    files, code = read(folder, outline=outline).notes
    assert files.endswith("model: lora/adapter_model.safetensors, pytorch_model.bin, speakers.PT")
    assert code.startswith("Not running modeling_nano.py")


@BUILD_AND_DRY_RUN
def test_a_codecs_tensors_and_files_that_are_not_read_are_named_once(tmp_path, outline, monkeypatch):
    codec = shutil.copytree(FIXTURES / "moss-audio-tokenizer-nano" / "checkpoint", tmp_path / "codec")
    (codec / "tuned.pt").touch()
    (files,) = prepare(str(PLAIN), Options(codec=str(codec)), outline=outline).notes
    assert files.endswith("codec: tuned.pt")
    monkeypatch.chdir(shutil.copytree(PLAIN, tmp_path / "here"))
    (files,) = prepare(".", Options(codec="../codec"), outline=outline).notes
    assert files.endswith("codec: tuned.pt")
    model = shutil.copytree(FIXTURES / "qwen3-tts" / "checkpoint-custom", tmp_path / "model")
    (model / "speech_tokenizer" / "tuned.pt").touch()
    files, tensors = prepare(f"{model}/", Options(), outline=outline).notes
    assert files.endswith(": speech_tokenizer/tuned.pt")
    assert f"tensors of {model}/speech_tokenizer " in tensors and "encoder.encoder.layers.*" in tensors


@pytest.mark.parametrize(
    ("file", "given", "recorded"),
    [
        ("runs/step 9/tuned.pt", "./runs/step 9/tuned.pt", "runs/step 9/tuned.pt"),
        ("runs/step 9/model.safetensors", "runs/step 9/", "runs/step 9/model.safetensors"),
        ("../elsewhere/tuned.safetensors", "{}/elsewhere/tuned.safetensors", "tuned.safetensors"),
        ("../elsewhere/pytorch_model.bin", "{}/elsewhere", "elsewhere/pytorch_model.bin"),
    ],
)
def test_one_of_several_sets_of_weights(tmp_path, nano_weights, file, given, recorded):
    tensors = tensors_of(PLAIN)
    folder = with_tensors(PLAIN, tmp_path / "model", tensors, file)
    with_tensors(PLAIN, folder, {name: -tensor for name, tensor in tensors.items()})
    (folder / file).with_name("config.json").write_text("{}")
    prepared = read(folder, weights=given.format(tmp_path))
    assert_equal(prepared.weights, nano_weights)
    assert prepared.plan.weights_file == recorded
    assert prepared.notes[1].endswith("model: model.safetensors")
    assert "config.json" in prepared.notes[2]


def test_a_repository_of_several_checkpoints_says_what_to_choose(tmp_path):
    folder = with_tensors(PLAIN, tmp_path / "repository" / "tuned", tensors_of(PLAIN), "runs/a.pt")
    for model, options, message in (
        (folder.parent, {}, "Give one of them: .*repository/tuned"),
        (folder, {}, r"--weights with one of: runs/a\.pt"),
        (folder, {"weights": "b.pt"}, r"Choose from: runs/a\.pt"),
        (folder / "runs" / "a.pt", {}, "goes with --weights"),
    ):
        with pytest.raises(framekiln.Error, match=message):
            read(model, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock of the hub's client, over the folders in `hub/acme`. It copies what it is asked for to `downloads`."""
    root = tmp_path / "hub"

    def download(repository, file, revision):
        if not (root / repository / file).is_file():
            raise errors.RemoteEntryNotFoundError("404", response=mock.Mock(status_code=404, headers={}))
        target = tmp_path / "downloads" / repository / (revision or "main") / file
        target.parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(root / repository / file, target))

    def files(repository, revision):
        return [path.relative_to(root / repository).as_posix() for path in (root / repository).rglob("*.*")]

    def header(repository, file, revision):
        tensors = load_file(root / repository / file)
        return mock.Mock(tensors={name: mock.Mock(dtype="F32", shape=list(t.shape)) for name, t in tensors.items()})

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", files)
    monkeypatch.setattr("huggingface_hub.parse_safetensors_file_metadata", header)
    return root / "acme"


def test_folders_and_adapters_on_the_hub(hub, nano_weights):
    shutil.copytree(PLAIN, hub / "voices" / "models" / "nano")
    prepared = read("acme/voices/models/nano@v2")
    assert_equal(prepared.weights, nano_weights)
    assert prepared.source == "acme/voices/models/nano@v2"
    layer = {"transformer.h.0.attn.c_attn": (192, 64)}
    adapter = write_lora(hub / "anna", layer, base_model_name_or_path="acme/voices/models/nano")
    prepared = read("acme/anna")
    assert_equal(prepared.weights, read(PLAIN, adapters=((str(adapter), 1.0),)).weights)
    assert (prepared.source, prepared.plan.adapters[0].source) == ("acme/voices/models/nano", "acme/anna")


@pytest.mark.parametrize("name", ["acme/voices/../other", "hub/acme/absent"])
def test_a_mistyped_path_does_not_go_to_the_hub(hub, tmp_path, monkeypatch, name):
    hub.mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(framekiln.Error, match="neither a folder nor a hub id"):
        read(name)


def test_a_dry_run_downloads_no_weights(hub, tmp_path):
    with_tensors(PLAIN, hub / "extra", tensors_of(PLAIN) | {"style": torch.ones(2)})
    with pytest.raises(framekiln.Error, match="does not use: style"):
        read("acme/extra", outline=True)
    shutil.copytree(NANO / "checkpoint", hub / "pickled")
    assert "are not checked" in read("acme/pickled", outline=True).notes[0]
    assert {path.suffix for path in (tmp_path / "downloads").rglob("*.*")} == {".json", ".model"}


@BUILD_AND_DRY_RUN
def test_a_part_of_a_checkpoint(tmp_path, outline):
    tensors = {"codec.up": torch.ones(2), "codec.ids": torch.arange(3), "codec.style": torch.ones(1)}
    whole = StoredCheckpoint(str(with_tensors(PLAIN, tmp_path, tensors | {"rest": torch.ones(1)})))
    whole = Outline(whole) if outline else whole
    part = whole.part("codec", {"own": 1})
    part = Outline(part) if outline else part
    assert (part.config, part.take("up", 2).is_meta) == ({"own": 1}, outline)
    ids = part.take_integers("ids", 3)
    assert ids.is_meta if outline else ids.tolist() == [0, 1, 2]
    assert whole.untaken() == ["codec.style", "rest"]
    with pytest.raises(framekiln.Error, match=r"does not use: (codec\.)?style\. "):
        part.finish()
    with pytest.raises(framekiln.Error, match="not integers"):
        part.take_integers("style", 1)
    assert RandomCheckpoint("random", {}).part("codec", {}).take("up", 2, 3).shape == (2, 3)


def test_weights_in_the_working_folder_are_not_mistaken_for_the_models(tmp_path, monkeypatch, nano_weights):
    save_file({name: 2 * tensor for name, tensor in tensors_of(PLAIN).items()}, tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    assert_equal(read(PLAIN, weights="./model.safetensors").weights["embed.table"], 2 * nano_weights["embed.table"])
    with pytest.raises(framekiln.Error, match=r"both in .* write \./model\.safetensors"):
        read(PLAIN, weights="model.safetensors")
    monkeypatch.chdir(PLAIN)
    assert_equal(read(PLAIN, weights="model.safetensors").weights, nano_weights)


def test_a_tensor_that_only_the_index_has_is_named(tmp_path):
    tensors = tensors_of(PLAIN)
    folder = with_tensors(PLAIN, tmp_path, tensors, "one.safetensors")
    homes = dict.fromkeys((*tensors, "transformer.h.0.ls1.gamma"), "one.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert read(folder).notes[0].endswith("in no shard: transformer.h.0.ls1.gamma")

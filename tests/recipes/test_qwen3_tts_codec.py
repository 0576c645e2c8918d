"""Qwen3-TTS's codec and speaker encoder, on the eager programs, against what upstream's code computes."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import FIXTURES, NANO, assert_within, edited_checkpoint

import framekiln
from framekiln.aot.assembly import Assembly, new_manifest
from framekiln.aot.checks.causal_codec import codec_inputs, codec_outputs
from framekiln.aot.checks.measures import compare_codec
from framekiln.aot.codec_dtype import LEAST_DB, measured, presumed
from framekiln.aot.eager import eager_executor
from framekiln.aot.matching import read_like
from framekiln.artifacts.consistency import recipe_faults
from framekiln.kernels.linear.matvec import matvec
from framekiln.kernels.ops import DEFINITIONS
from framekiln.recipes.checkpoint import Outline, RandomCheckpoint, StoredCheckpoint
from framekiln.recipes.codecs import qwen3_tts
from framekiln.recipes.codecs.needs import Needs
from framekiln.recipes.codecs.registry import add_codec
from framekiln.recipes.codecs.speaker import add_speaker_encoder
from framekiln.recipes.draft import Draft, Options
from framekiln.recipes.families import prepare
from framekiln.runtime.audio import read_clip
from framekiln.runtime.codecs.kinds import open_codec
from framekiln.runtime.codecs.protocol import Span
from framekiln.runtime.codecs.speaker import Ecapa
from framekiln.runtime.execution.executor import Executor
from framekiln.runtime.voice import Voice

ROOT = FIXTURES / "qwen3-tts"
TALKER = ROOT / "checkpoint"
CODEC = TALKER / "speech_tokenizer"
CASES = json.loads((ROOT / "cases.json").read_text(encoding="utf-8"))
DATA = load_file(ROOT / "cases.safetensors")
TOLERANCE = CASES["tolerance"]
REFERENCE = CASES["reference"]
CLIP = ROOT / REFERENCE["wav"]
HOP = 1920
WIDTH = 64


def read(talker=TALKER, codec=None):
    return prepare(str(talker), Options(codec=codec and str(codec), context=1024))


def executor_of(prepared, device="cpu", ops=DEFINITIONS):
    return eager_executor(prepared.plan, torch.device(device), lambda name: prepared.weights[name].to(device), ops)


def model_of(prepared, folder, device="cpu"):
    assembly = Assembly(folder, print)
    assembly.add_files(prepared)
    bundle = assembly.bundle(new_manifest(prepared, []))
    return framekiln.Model(bundle, executor_of(prepared, device), graphs=False)


@pytest.fixture(scope="module")
def prepared():
    return read()


@pytest.fixture(scope="module")
def model(prepared, device, tmp_path_factory):
    return model_of(prepared, tmp_path_factory.mktemp("bundle"), device)


@pytest.mark.parametrize("case", CASES["decode"], ids=lambda case: case["name"])
def test_decode(model, case):
    waveform = model.decode(DATA[case["codes"]]).waveform[0]
    assert_within(waveform, DATA[case["expected_waveform"]], TOLERANCE["waveform_abs"])
    assert (waveform.abs() == 1).sum() == case["clamped_samples"]


def test_a_long_decode_is_one_pass_and_not_upstreams_chunks(model):
    case = CASES["long_decode"]
    tail = model.decode(DATA[case["codes"]]).waveform[0, case["first_frame"] * HOP :]
    assert_within(tail, DATA[case["whole_tail"]], TOLERANCE["waveform_abs"])


@pytest.mark.parametrize("case", CASES["end_to_end"], ids=lambda case: case["name"])
def test_the_waveform_of_a_talkers_codes(model, case):
    codes = DATA[case["expected_codes"]]
    before = DATA[REFERENCE["codes"]] if "transcript" in case["settings"] else codes[:0]
    waveform = model.decode(torch.cat((before, codes))).waveform[0, len(before) * HOP :]
    assert_within(waveform, DATA[case["expected_waveform"]], TOLERANCE["waveform_abs"])


@pytest.mark.parametrize("mixed", [False, True])
def test_streams_in_pieces_give_the_whole_decode(prepared, device, monkeypatch, mixed):
    """With `mixed`, each frame of a call is a sequence of its own, as in a GPU's programs."""
    if mixed:
        monkeypatch.setattr(Executor, "most_sequences", lambda *_: 12)
    case = CASES["decode"][1]
    codes = DATA[case["codes"]]
    executor = executor_of(prepared, device)
    pieces = []
    with executor.active():
        codec = open_codec(executor, prepared.plan.codec, 2, executor.graphs(False))
        for ring in codec.state.tensors.values():
            ring.fill_(torch.nan)
        position = 0
        for index, own in enumerate(codes.tensor_split([1, 2, 5, 16, 17])):
            pieces.append(codec.decode_many([Span(0, 2 * index, codes[-2:]), Span(1, position, own)])[1])
            position += len(own)
    assert codec.mixes == mixed
    assert_within(torch.cat(pieces, dim=1)[0], DATA[case["expected_waveform"]], TOLERANCE["waveform_abs"])


@pytest.mark.parametrize("mixed", [False, True])
def test_a_clip_that_speech_continues_is_decoded_once_while_it_is_kept(prepared, device, monkeypatch, mixed):
    if mixed:
        monkeypatch.setattr(Executor, "most_sequences", lambda *_: 12)
    monkeypatch.setattr("framekiln.runtime.codecs.primed._MOST_CLIPS", 2)
    case = CASES["decode"][1]
    codes = DATA[case["codes"]]
    executor = executor_of(prepared, device)
    decoded = []
    with executor.active():
        codec = open_codec(executor, prepared.plan.codec, 2, executor.graphs(False))
        call = codec._call
        monkeypatch.setattr(codec, "_call", lambda rows: decoded.append(int(rows[0, 1])) or call(rows))
        turns = [(11, True), (11, False), (3, True), (11, False), (5, True), (11, False), (3, True)]
        for turn, (length, is_new) in enumerate(turns):
            decoded.clear()
            slot = turn % 2
            spans = [Span(slot, 0, codes[:length], primes=True), Span(slot, length, codes[length : length + 2])]
            unheard, heard = codec.decode_many(spans)
            assert unheard.shape == (1, 0)
            assert (0 in decoded) == is_new
            wanted = DATA[case["expected_waveform"]][length * HOP : (length + 2) * HOP]
            assert_within(heard[0], wanted, TOLERANCE["waveform_abs"])


def test_a_voice_has_upstreams_codes_and_embedding(model):
    voice = model.encode_voice(CLIP)
    assert torch.equal(voice.codes, DATA[REFERENCE["codes"]])
    assert_within(voice.embedding, DATA[REFERENCE["speaker_embedding"]], TOLERANCE["embedding_abs"])
    voice.embedding.zero_()
    assert_within(model.encode_voice(CLIP).embedding, DATA[REFERENCE["speaker_embedding"]], TOLERANCE["embedding_abs"])


def test_the_latents_and_the_mel(model):
    spec = model.manifest.plan.codec
    waveform = read_clip(CLIP, spec, 100)
    executor = model._executor
    with executor.active():
        latents = torch.cat(list(model._codec.latents(waveform)))
        encoder = Ecapa({name: executor.weight(stored) for name, stored in spec.speaker_encoder.weights.items()})
        mel = encoder.log_mel(waveform[0].to(model.device))
    assert_within(latents, DATA[REFERENCE["latent"]], TOLERANCE["hidden_abs"])
    assert_within(mel, DATA[REFERENCE["mel"]], TOLERANCE["mel_abs"])


def test_the_encoder_ignores_its_sliding_window(tmp_path):
    narrow = edited_checkpoint(
        CODEC, tmp_path / "codec", lambda config: config["encoder_config"].update(sliding_window=3)
    )
    voice = model_of(read(codec=narrow), tmp_path).encode_voice(CLIP)
    assert torch.equal(voice.codes, DATA[REFERENCE["codes"]])


def test_a_clip_that_is_too_long_or_too_short_is_refused(model, tmp_path):
    with pytest.raises(framekiln.Error, match=r"longer than the 60 s .* Trim it"):
        model.encode_voice((torch.full((1, 60 * 24000 + 1), 0.1), 24000))
    with pytest.raises(framekiln.Error, match="shorter than one frame"):
        model.encode_voice((torch.full((1, HOP - 1), 0.1), 24000))
    assert model.encode_voice((torch.full((1, HOP), 0.1), 24000)).embedding.isfinite().all()

    def reach_further(config):
        config["speaker_encoder_config"]["enc_dilations"] = [1, 2, 3, 14, 1]

    far = model_of(read(edited_checkpoint(TALKER, tmp_path / "talker", reach_further)), tmp_path)
    with pytest.raises(framekiln.Error, match="shorter than the 160 ms"):
        far.encode_voice((torch.full((1, 15 * 256 - 1), 0.1), 24000))
    assert far.encode_voice((torch.full((1, 15 * 256), 0.1), 24000)).embedding.isfinite().all()


def test_a_saved_voice_keeps_its_embedding_and_one_with_none_is_stored_as_before(model, tmp_path):
    voice = model.encode_voice(CLIP, "The clay is warm.")
    voice.save(tmp_path / "with")
    loaded = Voice.load(tmp_path / "with")
    assert torch.equal(loaded.embedding, voice.embedding)
    assert loaded.speaker_encoder == model.manifest.plan.codec.speaker_encoder.fingerprint
    Voice(voice.codes, codec=voice.codec).save(tmp_path / "without")
    with safe_open(tmp_path / "without", "pt") as file:
        assert (file.keys(), sorted(file.metadata())) == (["codes"], ["codec", "framekiln_voice"])
    assert Voice.load(tmp_path / "without").embedding is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speaker_encoder": "0" * 64}, "another model's speaker encoder"),
        ({"embedding": torch.zeros(WIDTH + 1)}, r"float32 tensor \[64\]"),
        ({"embedding": [0.0] * WIDTH}, r"float32 tensor \[64\]"),
        ({"embedding": torch.full((WIDTH,), torch.nan)}, "NaN"),
    ],
)
def test_a_wrong_embedding_is_refused(model, change, message):
    voice = model.encode_voice(CLIP)
    voice.check(model.manifest.plan.codec, 6, 64)
    with pytest.raises(framekiln.Error, match=message):
        replace(voice, **change).check(model.manifest.plan.codec, 6, 64)


def test_a_rebind_keeps_the_codec_and_takes_the_new_speaker_encoder(prepared, tmp_path):
    assembly = Assembly(tmp_path, print)
    assembly.add_files(prepared)
    assembly.add_weights(replace(prepared, weights=dict(prepared.weights)))
    bundle = assembly.bundle(new_manifest(prepared, []))
    tuned = edited_checkpoint(TALKER, tmp_path / "tuned", tensors=lambda own: own["speaker_encoder.fc.bias"].neg_())
    shutil.rmtree(tuned / "speech_tokenizer")
    (tmp_path / "rebound").mkdir()
    voice = model_of(read_like(bundle, tuned), tmp_path / "rebound").encode_voice(CLIP)
    assert torch.equal(voice.codes, DATA[REFERENCE["codes"]])
    bias = load_file(TALKER / "model.safetensors")["speaker_encoder.fc.bias"].float()
    assert_within(voice.embedding, DATA[REFERENCE["speaker_embedding"]] - 2 * bias, TOLERANCE["embedding_abs"])
    with pytest.raises(framekiln.Error, match="another model's speaker encoder"):
        voice.check(prepared.plan.codec, 6, 64)


def test_without_its_encoders_it_decodes_and_is_checked(tmp_path):
    bare = read(ROOT / "checkpoint-custom")
    assert (bare.plan.encoder_routines, list(recipe_faults(bare.plan))) == ([], [])
    assert [name for name in bare.weights if "encoder" in name or "quantizer" in name] == []
    model = model_of(bare, tmp_path)
    model.load_encoder()
    with pytest.raises(framekiln.Error, match="no encoder for clips"):  # where a prompt builder has not refused it
        model._standalone.voice(torch.ones((1, HOP)), None, None)
    case = CASES["decode"][0]
    waveform = model.decode(DATA[case["codes"]]).waveform[0]
    assert_within(waveform, DATA[case["expected_waveform"]], TOLERANCE["waveform_abs"])
    assert measured(bare, "float16", model.device, print).plan.codec.half_precision_db > LEAST_DB


def test_the_builds_checks_cover_both_encoders(prepared):
    executor = executor_of(prepared)
    spec = prepared.plan.codec
    with executor.active():
        wanted = codec_outputs(executor, spec, codec_inputs(prepared.plan, spec))
    found = wanted | {"codec.embedding": wanted["codec.embedding"] * 1.001}
    passed = {check.name: check.passed for check in compare_codec(found, wanted, "float32")}
    assert passed == {"codec audio": True, "codec latents": True, "codec codes": True, "speaker embedding": False}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_product_is_one_that_a_gpus_kernels_take(prepared, dtype):
    """The float32 kernel has no RMSNorm or SwiGLU, and the half-precision one is compiled for its matrix's size."""
    seen = set()

    def product(operands):
        seen.add(
            (operands.weight.dtype, operands.gated, operands.norm_weight is None or operands.norm_bias is not None)
        )
        return matvec(operands)

    chosen = presumed(prepared, dtype)
    executor = executor_of(chosen, ops=DEFINITIONS._replace(matmul_invariant=product))
    with executor.active():
        open_codec(executor, chosen.plan.codec, 1, executor.graphs()).decode(0, 0, torch.zeros((1, 6)).long())
    assert {tuple(rest) for own, *rest in seen if own == torch.float32} == {(False, True)}
    assert ((torch.float16, True, False) in seen) == (dtype == "float16")
    for program in chosen.plan.programs.values():
        matrices = [
            spec for name, spec in program.inputs.items() if spec.dtype == "float16" and "slots" not in spec.shape
        ]
        assert all(isinstance(size, int) for spec in matrices for size in spec.shape)
    assert list(recipe_faults(chosen.plan)) == []


def test_the_released_shape_has_the_published_parameters():
    taken = {}

    class Counted(Outline):
        def take(self, name, *shape):
            taken[name] = torch.Size(shape).numel()
            return super().take(name, *shape)

    draft = Draft(Options())
    with torch.device("meta"):
        spec = qwen3_tts.add_codec(Counted(RandomCheckpoint("codec", {})), draft, Needs(16, 2048))
        add_speaker_encoder(Counted(RandomCheckpoint("talker", {})), draft, spec, 2048)

    def count(prefix):
        return sum(size for name, size in taken.items() if name.startswith(prefix))

    assert count("decoder.") == 114_323_137 - 2 * 256 * 512  # but for the quantiser's input projections
    assert round(count("speaker_encoder.") / 1e5) == 120


def test_the_released_shape_needs_no_download(run, tmp_path):
    voice = NANO.with_name("kiln-voice") / "checkpoint"
    options = ("--codec", qwen3_tts.NAME, "--codec-dtype", "float16", "--random-weights", "--dry-run", "--json")
    planned = run("build", voice, "-o", tmp_path / "bundle", *options)
    assert "codec.snake_unit.96x7x96" in {item["artifact"] for item in json.loads(planned.out)}


@pytest.mark.parametrize(
    ("side", "config", "message"),
    [
        ("decoder", {"codebook_size": 128}, "6 codebooks of 128, and the model makes 6 of 64"),
        ("decoder", {"upsample_rates": [8, 5, 4, 2]}, "decode_upsample_rate"),
        ("decoder", {"num_key_value_heads": 2}, "a key for each head"),
        ("decoder", {"hidden_act": "gelu"}, "hidden_act"),
        ("decoder", {"num_hidden_layers": 2}, r"does not use: decoder\.pre_transformer\.layers\.2"),
        ("encoder", {"upsampling_ratios": [8, 6, 5, 2]}, "the decoder's sample rate, frame rate"),
        ("encoder", {"use_causal_conv": False}, "must be causal"),
        ("encoder", {"num_hidden_layers": 1}, r"does not use: encoder\.encoder_transformer\.layers\.1"),
    ],
)
def test_a_codec_that_does_not_fit_is_refused(tmp_path, side, config, message):
    codec = edited_checkpoint(CODEC, tmp_path / "codec", lambda values: values[f"{side}_config"].update(config))
    with pytest.raises(framekiln.Error, match=message):
        framekiln.build(NANO / "checkpoint", tmp_path / "bundle", codec=codec, device="cpu")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"enc_dim": 32}, "must be the model's width, 64"),
        ({"sample_rate": 16000}, "sample_rate"),
        ({"enc_dilations": [1, 2]}, "equally long"),
        ({"enc_channels": [32, 32, 32, 32, 64]}, "sum of the blocks"),
        ({"enc_res2net_scale": 5}, "must divide"),
        ({"enc_kernel_sizes": [4, 3, 3, 3, 1]}, "must be odd"),
    ],
)
def test_a_speaker_encoder_that_does_not_fit_is_refused(config, message):
    talker = StoredCheckpoint(str(TALKER))
    talker.config["speaker_encoder_config"].update(config)
    with pytest.raises(framekiln.Error, match=message):
        add_speaker_encoder(talker, Draft(Options()), None, WIDTH)


def test_a_model_names_the_codec_that_is_a_part_of_it():
    talker = StoredCheckpoint(str(TALKER))
    needs = Needs(6, 64, encodes=False)
    named = add_codec(talker, Draft(Options(codec=talker.name)), StoredCheckpoint(str(CODEC)), needs)
    assert named.fingerprint == read().plan.codec.fingerprint


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gpus_programs_give_samples_that_do_not_depend_on_the_load(built, nano_options, dtype):
    options = nano_options | {"codec": CODEC, "codec_dtype": dtype}
    model = framekiln.load(built(f"nano-snake-{dtype}", NANO / "checkpoint", device="cuda", **options), slots=8)
    case = CASES["decode"][1]
    codes = DATA[case["codes"]]
    whole = model.decode(codes).waveform
    with model._executor.active():
        crowded = [
            model._codec.decode_many([Span(slot, position, frame) for slot in range(8)])[position % 8]
            for position, frame in enumerate(codes.split(1))
        ]
    assert torch.equal(torch.cat(crowded, dim=1), whole)
    if dtype == "float32":
        assert_within(whole[0], DATA[case["expected_waveform"]], TOLERANCE["waveform_abs"])
        assert torch.equal(model.encode_voice(CLIP).codes, DATA[REFERENCE["codes"]])

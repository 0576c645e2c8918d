"""Built MOSS-TTS-Local and v1.5 bundles against what upstream's code computes."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    CODEC,
    GREEDY,
    LOCAL,
    TEXT,
    V15,
    assert_replays_equal,
    assert_within,
    controls_for,
    edited_checkpoint,
    job_of,
    teacher_forced,
)

import framekiln
from framekiln.artifacts import controls as layout
from framekiln.kernels.sampling import sampler
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.audio import read_clip


@dataclass
class Family:
    folder: Path
    codec_layout: str
    batch: list | None

    def __post_init__(self):
        self.cases = json.loads((self.folder / "cases.json").read_text(encoding="utf-8"))
        self.data = load_file(self.folder / "cases.safetensors")

    def settings(self, case):
        settings = GREEDY | case["settings"] | {"max_frames": case["max_frames"]}
        if "neutral_input" in settings:
            settings["neutral"] = self.data[settings.pop("neutral_input")]
        return settings


FAMILIES = {"local": Family(LOCAL, "checkpoint-v1-layout", [3]), "v1.5": Family(V15, "checkpoint", None)}
EACH_FAMILY = pytest.mark.parametrize("name", FAMILIES)
CONTEXT = 512


def cases(kind):
    listed = [(name, case) for name, family in FAMILIES.items() for case in family.cases[kind]]
    ids = [name + "-" + (case.get("name") or case["expected"]) for name, case in listed]
    return pytest.mark.parametrize(("name", "case"), listed, ids=ids)


@pytest.fixture(scope="session")
def codecs(tmp_path_factory):
    """The codec fixtures, with seeded random quantisers added to make twelve."""

    def add_quantisers(tensors):
        generator = torch.Generator().manual_seed(0)
        for key in sorted(key for key in tensors if key.startswith("quantizer.quantizers.")):
            _, _, index, rest = key.split(".", 3)
            noise = torch.randn(tensors[key].shape, generator=generator)
            tensors[f"quantizer.quantizers.{int(index) + 6}.{rest}"] = noise * tensors[key].std()

    def twelve(config):
        config["quantizer_kwargs"]["num_quantizers"] = 12

    root = tmp_path_factory.mktemp("codecs")
    return {
        name: edited_checkpoint(CODEC / family.codec_layout, root / name, twelve, add_quantisers)
        for name, family in FAMILIES.items()
    }


@pytest.fixture(scope="session")
def bundle(built, codecs, device):
    def build(name):
        options = {"codec": codecs[name], "dtype": "float32", "batch": FAMILIES[name].batch, "context": CONTEXT}
        return built(name, FAMILIES[name].folder / "checkpoint", device=device, **options)

    return build


@pytest.fixture(scope="session")
def loaded(bundle):
    return functools.cache(lambda name: framekiln.load(bundle(name)))


@pytest.fixture
def model(loaded, name):
    return loaded(name)


@cases("greedy")
def test_greedy(model, name, case):
    family = FAMILIES[name]
    output = model.generate(family.data[case["input"]], **family.settings(case))
    assert torch.equal(output.codes, family.data[case["expected"]])
    assert output.finish_reason == ("stop" if case["stops_by_itself"] else "length")


@EACH_FAMILY
def test_greedy_through_onnx(built, name):
    options = {"codec": "none", "device": "cpu", "backend": "onnx", "batch": 2, "context": CONTEXT}
    model = framekiln.load(built(name, FAMILIES[name].folder / "checkpoint", **options))
    for case in FAMILIES[name].cases["greedy"]:
        test_greedy(model, name, case)


@EACH_FAMILY
def test_ragged_batch(model, name):
    family, case = FAMILIES[name], FAMILIES[name].cases["batch"]
    padded, masks = family.data[case["input"]], family.data[case["attention_mask"]].bool()
    outputs = model.generate_many(map(torch.Tensor.__getitem__, padded, masks), **family.settings(case))
    for output, key in zip(outputs, case["expected"], strict=True):
        assert torch.equal(output.codes, family.data[key])


@EACH_FAMILY
def test_all_cases_in_one_queue(model, name):
    family = FAMILIES[name]
    items = [{"prompt": family.data[case["input"]], **family.settings(case)} for case in family.cases["greedy"] * 2]
    for output, case in zip(model.generate_many(items), family.cases["greedy"] * 2, strict=True):
        assert torch.equal(output.codes, family.data[case["expected"]])


@cases("teacher_forced")
def test_teacher_forced(model, name, case):
    data, bound = FAMILIES[name].data, FAMILIES[name].cases["logit_tolerance_fp32"]
    rows, control = data[case["input"]], data[case["control_logits"]]
    hidden, (decision, *audio) = teacher_forced(model, rows, torch.nn.functional.pad(data[case["frames"]], (1, 0)))
    assert_within(hidden, data[case["hidden"]][len(rows) - 1 :], bound)
    assert_within(decision, control[:, [397, 394]] if name == "local" else control, bound)
    assert_within(torch.stack(audio, dim=1), data[case["audio_logits"]][:, :, :64], bound)


@cases("prompts")
def test_prompt_rows(model, name, case):
    data, fields = FAMILIES[name].data, dict(case["fields"])
    text, voices = fields.pop("text"), [framekiln.Voice(data[key]) for key in case["reference_codes"]]
    if "tokens" in fields:
        fields["duration"] = fields.pop("tokens") / 12.5
    if case["prefix_codes"]:
        voices, text = [framekiln.Voice(data[case["prefix_codes"]], text[:14])], text[14:]
    job = job_of(model, text, {"voice": voices, **fields})
    assert torch.equal(job.next_request().rows, data[case["expected"]])


@cases("sampler")
def test_probabilities(name, case):
    logits, history, wanted = (FAMILIES[name].data[case[key]] for key in ("logits", "history", "expected"))
    seen = torch.zeros((len(logits), 65), dtype=torch.uint8).scatter(1, history, layout.GENERATED)[:, : logits.shape[1]]
    controls = controls_for([0] * len(logits), 64, **case["settings"])
    weights = sampler.weigh(sampler.penalise(logits, controls, seen, {}), controls, {})
    assert_within(weights / weights.sum(1, keepdim=True), wanted, 1e-5)


@pytest.mark.parametrize("name", ["v1.5"])
def test_guidance_from_text(model):
    data = FAMILIES["v1.5"].data
    settings = {"voice": framekiln.Voice(data["codes.ref2"]), "language": "English", "max_frames": 20, **GREEDY}
    text, settings["instruction"] = "We won the game!", "loud, fast and full of joy"
    guided = model.generate(text, neutral={"instruction": "plain"}, **settings).codes
    assert torch.equal(guided, data["greedy.guided"])
    plain = model.generate(text, **settings).codes
    assert not torch.equal(plain, guided)
    assert torch.equal(model.generate(text, guidance=1, neutral="Other words.", **settings).codes, plain)
    assert torch.equal(model.generate(text, guidance=3, neutral={}, **settings).codes, plain)
    longer = model.generate(text, neutral={"instruction": "plain"}, min_frames=20, **settings).codes
    assert (len(longer), longer[:14].tolist()) == (20, guided.tolist())


@pytest.mark.parametrize("name", ["v1.5"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_vq": 4}, "all 12 codebooks"),
        ({"guidance": -1}, "guidance must be"),
        ({"guidance": 2, "neutral": {"mood": "flat"}}, "prompt field in neutral"),
        ({"duration": 2, "frames": 25}, "one of them"),
        ({"language": 3}, "language must be text"),
        ({"n": 0}, "n must be"),
    ],
)
def test_bad_settings(model, settings, message):
    with pytest.raises(framekiln.Error, match=message):
        model.generate(TEXT, **settings)


def test_guidance_needs_two_rows(bundle):
    with pytest.raises(framekiln.Error, match="two rows"):
        framekiln.load(bundle("v1.5"), slots=1).generate(TEXT, guidance=2)


@EACH_FAMILY
@pytest.mark.parametrize("transcript", [None, "We hear birds. "])
def test_streamed_audio_is_the_one_shot_audio(model, transcript):
    spec = model.manifest.plan.codec
    clip = (0.3 * torch.randn((2, 9 * spec.hop), generator=torch.Generator().manual_seed(0)), spec.sample_rate)
    voice, settings = model.encode_voice(clip, transcript), {"seed": 3, "min_frames": 40, "max_frames": 40}
    streamed = torch.cat([piece.waveform for piece in model.stream(TEXT, voice, **settings)], dim=1)
    assert streamed.shape == (spec.channels, 40 * spec.hop)
    codes = model.generate(TEXT, voice=voice, **settings).codes
    whole = model.decode(codes if transcript is None else torch.cat((voice.codes, codes))).waveform
    assert_within(streamed, whole[:, -40 * spec.hop :], 5e-5)


@pytest.mark.parametrize(("level", "gain"), [(0.1, 1), (0.08, 1.25), (0.01, 10**0.15), (0.9, 10**-0.15)])
def test_clips_move_towards_minus_twenty_decibels(cpu_nano, level, gain):
    spec = cpu_nano.manifest.plan.codec
    clip = torch.tensor([[level], [-level], [1.0]]).repeat(1, spec.hop)
    assert_within(read_clip((clip, spec.sample_rate), spec, 9, level=True), gain * clip[:2], 1e-6)


def test_the_small_shape_streams_guided_candidates_in_mono(built, codecs, device, tmp_path):
    def narrower(config):
        config["qwen3_config"]["hidden_size"] = 48

    small = edited_checkpoint(V15 / "checkpoint", tmp_path / "small", narrower)
    options = {"codec": codecs["v1.5"], "device": device, "dtype": "float32", "batch": 2, "context": CONTEXT}
    with pytest.raises(framekiln.Error, match="exactly one bridge"):
        framekiln.build(small, tmp_path / "bundle", **options)
    model = framekiln.load(built("small", small, random_weights=True, **options))
    settings = {"instruction": "Whisper.", "guidance": 2, "seed": 0, "max_frames": 9}
    pieces = list(model.stream(TEXT, n=3, **settings))
    assert [piece.candidate for piece in pieces if piece.finish_reason] == [0, 1, 2]
    streamed = [torch.cat([piece.waveform for piece in pieces if piece.candidate == n], dim=1) for n in range(3)]
    for waveform, output in zip(streamed, model.generate(TEXT, n=3, **settings), strict=True):
        assert_within(waveform, model.decode(output.codes).waveform.mean(0, keepdim=True), 5e-5)
    assert not torch.equal(streamed[0], streamed[1])
    assert model.speak(TEXT, mono=False, **settings).waveform.shape == (2, 9 * 192)


@pytest.mark.parametrize("name", ["local"])
def test_candidates_stream_side_by_side(model):
    settings = {"seed": 1, "temperature": 5, "min_frames": 7, "max_frames": 7}
    turns = [piece.candidate for piece in model.stream(TEXT, n=3, **settings)]
    pieces = 3 if model.device.type == "cpu" else turns.count(0)  # a GPU's are as long as its rounds
    assert turns == [0, 1, 2] * pieces
    first, second = model.speak(TEXT, n=2, **settings)
    assert torch.equal(first.waveform, model.speak(TEXT, **settings).waveform)
    assert not torch.equal(first.waveform, second.waveform)


def test_command_line(run, bundle, tmp_path):
    fields = ["--instruction", "Shout.", "--neutral-instruction", "Plain.", "--duration", 1, "--language", "English"]
    run("speak", bundle("v1.5"), TEXT, "-o", tmp_path / "o.wav", "--n", 2, "--max-frames", 3, *fields)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["o-1.wav", "o-2.wav"]


@EACH_FAMILY
def test_a_thousand_replays_equal_direct_calls(model):
    if model.device.type != "cuda":
        pytest.skip("a CPU replays no graphs")
    assert_replays_equal(model)


def test_stored_heads_and_the_full_vocabulary_mode(tmp_path):
    def config(values):
        values["local_text_head_mode"] = "full_vocab"

    def tensors(values):
        values["audio_lm_heads.3.weight"] *= 2
        del values["audio_lm_heads.4.weight"], values["local_text_lm_head.weight"]

    folder = edited_checkpoint(V15 / "checkpoint", tmp_path / "tuned", config, tensors)
    stored, weights = load_file(folder / "model.safetensors"), prepare(str(folder), Options(codec="none")).weights
    assert [name for name in weights if name.endswith(".head")] == ["decision.head", "code.3.head"]
    assert torch.equal(weights["code.3.head"], stored["audio_lm_heads.3.weight"])
    assert torch.equal(weights["decision.head"], stored["text_lm_head.weight"][[397, 399]])


def test_the_delay_pattern_model_is_refused(tmp_path):
    folder = edited_checkpoint(V15 / "checkpoint", tmp_path / "delay", lambda c: c.update(model_type="moss_tts_delay"))
    with pytest.raises(framekiln.Error, match="delay-pattern"):
        prepare(str(folder), Options(codec="none"))

"""The compiled codec against what upstream's code computes, in Nano's layout and in the first release's."""

import itertools

import pytest
import torch
from support import CODEC, CODEC_CASES, CODEC_DATA, NANO, assert_within, edited_bundle

import framekiln
from framekiln.aot.eager import eager_executor
from framekiln.runtime.codecs import causal
from framekiln.runtime.execution.executor import Executor
from framekiln.runtime.execution.state import State

TOLERANCE = CODEC_CASES["tolerance"]
LAYOUTS = {"nano": CODEC_CASES, "v1": CODEC_CASES["v1_layout"]}


def cases(kind):
    listed = [pytest.param(name, case, id=f"{name}-{case['name']}") for name in LAYOUTS for case in LAYOUTS[name][kind]]
    return pytest.mark.parametrize(("layout", "case"), listed)


@pytest.fixture(scope="module")
def models(nano, built, nano_options, device):
    options = nano_options | {"codec": CODEC / "checkpoint-v1-layout", "batch": 1}
    return {"nano": nano, "v1": framekiln.load(built("v1-codec", NANO / "checkpoint", device=device, **options))}


@cases("decode")
def test_decode(models, layout, case):
    model, codes = models[layout], CODEC_DATA[case["input"]]
    assert_within(model.decode(codes).waveform, CODEC_DATA[case["expected"]], TOLERANCE["waveform_abs"])
    rows = torch.nn.functional.pad(codes, (0, 6 - codes.shape[1]), value=64).to(model.device)
    lookup = model._executor.routine("codec.lookup", State(model.manifest.plan, 1, model.device))
    assert_within(lookup(rows=rows)["x"], CODEC_DATA[case["latent"]], TOLERANCE["latent_abs"])


@cases("encode")
def test_encode(models, layout, case):
    model, waveform = models[layout], CODEC_DATA[case["input"]]
    voice = model.encode_voice((waveform, model.manifest.plan.codec.sample_rate))
    assert torch.equal(voice.codes, CODEC_DATA[case["expected"]])
    with model._executor.active():
        latents = torch.cat(list(model._codec.latents(waveform)))
    assert_within(latents, CODEC_DATA[case["latent"]], TOLERANCE["latent_abs"])


@cases("stream")
def test_stream(models, layout, case):
    model, sizes = models[layout], case["chunk_frames"]
    chunks = zip(itertools.accumulate(sizes, initial=0), CODEC_DATA[case["input"]].split(sizes), strict=False)
    with model._executor.active():
        pieces = [model._codec.decode(1, start, codes) for start, codes in chunks]
    assert_within(torch.cat(pieces, dim=1), CODEC_DATA[case["expected"]], TOLERANCE["waveform_abs"])


def test_streams_that_share_calls_sound_as_they_do_alone(nano, monkeypatch):
    """Only a GPU's programs mix streams, so on a CPU the eager ones stand in."""
    plan, executor = nano.manifest.plan, nano._executor
    if nano.device.type == "cpu":
        monkeypatch.setattr(Executor, "most_sequences", lambda *_: 20)
        executor = eager_executor(plan, nano.device, executor.weight)
    generator = torch.Generator().manual_seed(0)
    streams = [torch.randint(64, (plan.codec.window + 30, n), generator=generator) for n in (6, 3, 6)]
    heard, at = [[], [], []], [0, 0, 0]
    with executor.active():
        runner = causal.CausalCodec(executor, plan.codec, State(plan, 3, nano.device), executor.graphs())
        assert runner.mixes
        while min(at) < len(streams[0]):
            spans = []
            for slot, most in torch.randint(12, (5, 2), generator=generator).tolist():
                spans.append(causal.Span(slot := slot % 3, at[slot], streams[slot][at[slot] : at[slot] + most]))
                at[slot] += len(spans[-1].codes)
            for span, waveform in zip(spans, runner.decode_many(spans), strict=True):
                heard[span.slot].append(waveform)
    for pieces, codes in zip(heard, streams, strict=True):
        bound = TOLERANCE["waveform_abs"] if nano.device.type == "cpu" else 0
        assert_within(torch.cat(pieces, dim=1), nano.decode(codes).waveform, bound)


def test_a_bundle_whose_codec_takes_one_sequence_runs_and_rebinds(cpu_bundle, cpu_nano, tmp_path):
    def narrow(manifest):
        for program in manifest["plan"]["programs"].values():
            if program["dimensions"].pop("sequences", None):
                program["inputs"]["slots"]["shape"] = program["inputs"]["positions"]["shape"] = [1]

    old = edited_bundle(cpu_bundle, tmp_path / "old", narrow)
    rebound = framekiln.rebind(old, NANO / "checkpoint", tmp_path / "new", codec=CODEC / "checkpoint")
    codes = CODEC_DATA[CODEC_CASES["decode"][0]["input"]]
    assert_within(framekiln.load(rebound).decode(codes).waveform, cpu_nano.decode(codes).waveform, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_windows(models, layout):
    wanted = LAYOUTS[layout]["attention_windows"]
    assert {stage: models[layout]._executor.weight(f"codec.{stage}.clock")[1].item() for stage in wanted} == wanted


def test_a_voice_belongs_to_its_codec(models):
    voice = models["v1"].encode_voice(NANO / "reference.wav")
    with pytest.raises(framekiln.Error, match="another codec"):
        models["nano"].speak("Hello.", voice)

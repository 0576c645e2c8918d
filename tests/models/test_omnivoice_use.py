"""OmniVoice through the library's calls and every command."""

import base64
import io
import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
import soundfile
import torch
from support import edit_tensors, edited_bundle, edited_checkpoint, engine_of, free_slots, job_of
from support.omnivoice import CASES, CHECKPOINT, DATA, GREEDY, LONG, OPTIONS, eager, rows_settings

import framekiln
from framekiln.aot.checks.measures import BOUNDS, relative
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.execution.graphs import Graphs
from framekiln.runtime.masked.engine import Run

TEXT, STORY = "The kiln is warm.", CASES["long_text"]["text"]
QUICK = {"seed": 1, "steps": 2}
CLIP = (DATA["codec.wave"], 24000)
VOICE = framekiln.Voice(DATA["codec.encoded"], "A river.")
ROWS = DATA["clone.prompt"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return eager(tmp_path_factory.mktemp("eager"))


@pytest.fixture(scope="module")
def bundle(built):
    return built("omnivoice", CHECKPOINT, device="cpu", **OPTIONS)


def joined(pieces):
    return torch.cat([piece.waveform for piece in pieces], dim=1)


def test_speech_is_its_codes_decoded_levelled_and_padded(model):
    audio = model.speak(TEXT, duration=0.83, postprocess=False, **QUICK)
    raw = model.decode(model.generate(TEXT, frames=20, **QUICK).codes).waveform
    assert (audio.sample_rate, audio.finish_reason, audio.waveform.shape) == (24000, "stop", (1, 20 * 960 + 4800))
    torch.testing.assert_close(audio.waveform[:, 4800:-4800], (0.5 * raw / raw.abs().max())[:, 2400:-2400])
    assert not audio.waveform[:, :2401].any() and not audio.waveform[:, -2401:].any()


def test_a_stream_has_a_piece_a_sentence(model):
    assert torch.equal(joined(model.stream(TEXT, **QUICK)), model.speak(TEXT, **QUICK).waveform)
    pieces = list(model.stream(STORY, **LONG))
    assert [piece.finish_reason for piece in pieces] == [None, None, "stop"]
    loud = {"voice": framekiln.Voice(VOICE.codes, "Rivers run far.", level=0.2), "postprocess": False, **LONG}
    whole = model.speak(STORY, **loud | {"chunk_threshold": 1, "chunk_duration": 1})
    assert torch.equal(joined(model.stream(STORY, **loud)), whole.waveform)


def test_text_that_arrives_in_pieces_clones_its_first_sentence(model):
    settings = {"postprocess": False, **LONG}
    pieces, whole = list(model.stream(iter(STORY), **settings)), list(model.stream(STORY, **settings))
    assert pieces[-1].finish_reason == "stop"
    for piece, wanted in zip(pieces[:-1], whole, strict=True):  # each is levelled by itself
        torch.testing.assert_close(*(own.waveform / own.waveform.abs().max() for own in (piece, wanted)))


def test_a_long_first_sentence_leaves_room_for_those_that_clone_it(model):
    first = "The night train waits by the sea and nobody at all gets on it or off it until the morning comes up grey. "
    assert len(model.spoken_text(first)) == 1
    assert list(model.stream(iter([first, TEXT]), steps=1))[-1].finish_reason == "stop"


def test_speed_and_duration_apply_once_to_every_chunk(model):
    settings = LONG | {"steps": 1, "postprocess": False, "speed": 0.7}
    usual = [len(DATA[name]) for name in CASES["long_text"]["expected"]]
    for text in (STORY, iter(STORY)):
        frames = [piece.waveform.shape[1] // 960 - 2 for piece in model.stream(text, **settings)][1:3]
        assert frames == pytest.approx([count / 0.7 for count in usual[1:]], abs=3)
    assert len(model.generate(STORY, **LONG | {"steps": 1, "duration": 10}).codes) == pytest.approx(250, abs=8)


def frames_of(model, text, **settings):
    return job_of(model, text, settings).budgets


def test_a_short_first_chunk_does_not_slow_the_others(model):
    text, settings = "Hi, the night train waits for nobody by the sea.", {"chunk_threshold": 1, "chunk_duration": 1}
    first, second = model.spoken_text(text, **settings)
    assert frames_of(model, text, **settings) == frames_of(model, first) + frames_of(model, second)


def test_closing_a_stream_frees_its_slot(model):
    with closing(model.stream(STORY, **QUICK)) as pieces:
        next(pieces)
    assert model._scheduler.idle and len(free_slots(model)) == model.slots
    assert {"steps", "codec", "finishing"} <= model.metrics.stage_seconds.keys()


def test_a_text_past_the_context_is_split_and_loses_nothing(model):
    words = "the kiln is warm near the bridge " * 9
    chunks = model.spoken_text(words)
    assert len(chunks) > 1 and " ".join(chunks).split() == words.split()
    output = model.generate(words, steps=1)
    assert output.finish_reason == "stop" and len(output.codes) > 256 and output.codes.max() < 64


def test_forced_chunks_are_even_and_no_longer_than_usual(model):
    assert set(frames_of(model, "kiln " * 400, chunk_duration=2.5)[:-1]) <= set(range(55, 63))


def test_bounds_on_the_frames(model):
    short, long = (model.generate(TEXT, steps=1, **bound) for bound in ({"max_frames": 5}, {"min_frames": 60}))
    assert (len(short.codes), short.finish_reason, len(long.codes), long.finish_reason) == (5, "length", 60, "stop")


def test_temperature_zero_leaves_nothing_to_chance(model):
    case = GREEDY["auto"]
    assert torch.equal(model.generate(case["settings"]["text"], frames=14, temperature=0).codes, DATA["auto.codes"])


REFUSALS = {
    "nothing to say": ("...", {}),
    "more than this bundle's context of 256.*--context 512": ("Hi.", {"frames": 300}),
    "shorter voice clip": (STORY, {"voice": framekiln.Voice(VOICE.codes.repeat(21, 1), "A river.")}),
    "256. Lower min_frames, or run": (TEXT, {"min_frames": 300}),
    "256. Raise speed, or run": (TEXT, {"speed": 0.1}),
    "256. Shorten any long run": ("Hi" + "!" * 300, {}),
    "Give the transcript": (TEXT, {"voice": CLIP}),
    "there is no clip": (TEXT, {"transcript": "Hi."}),
    "one voice": (TEXT, {"voice": [VOICE, VOICE]}),
    "another codec": (TEXT, {"voice": framekiln.Voice(VOICE.codes, "Hi.", "other")}),
    "16 codebooks": (TEXT, {"voice": framekiln.Voice(VOICE.codes.repeat(1, 2), "Hi.")}),
    "from 0 to 63": (TEXT, {"voice": framekiln.Voice(VOICE.codes.clamp(min=64), "Hi.")}),
    "voice's level": (TEXT, {"voice": framekiln.Voice(VOICE.codes, "Hi.", level=float("nan"))}),
    "Unknown setting for omnivoice: 'top_k'": (TEXT, {"top_k": 5}),
    "steps must be": (TEXT, {"steps": 0}),
    "guidance must be": (TEXT, {"guidance": float("nan")}),
    "denoise must be": (TEXT, {"denoise": "no"}),
    "language must be text": (TEXT, {"language": 5}),
    "both say how long": (TEXT, {"duration": 1, "speed": 2}),
    "another name": (TEXT, {"temperature": 1, "class_temperature": 1}),
    "text_rows applies": (TEXT, {"text_rows": 3}),
    "Give frames or duration": (ROWS, {"text_rows": 50}),
    "row 50 is no text row": (ROWS, {"frames": 5}),
    "after the text rows": (ROWS, {"frames": 5, "text_rows": 49}),
    "rows say otherwise": (ROWS, {"frames": 5, "text_rows": 50, "denoise": False}),
    "language applies": (ROWS, {"frames": 5, "language": "en"}),
    "fewer frames": (ROWS, {"frames": 200, "text_rows": 50}),
    "int64 tensor .rows, 8.": (ROWS[:, 0], {"frames": 5}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(model, message):
    prompt, settings = REFUSALS[message]
    with pytest.raises(framekiln.Error, match=message):
        model.generate(prompt, **settings)


def test_settings_that_suit_no_text_are_refused_beforehand(model):
    model.check_settings(audio=True, voice=VOICE, duration=600)
    with pytest.raises(framekiln.Error, match="shorter voice clip"):
        model.check_settings(voice=framekiln.Voice(VOICE.codes.repeat(21, 1), "A river."))


def test_a_request_whose_logits_are_not_finite_fails_alone(tmp_path):
    model = eager(tmp_path, lambda weights: weights["embed.table"][387].fill_(torch.nan))  # <|denoise|>
    items = [{"prompt": DATA[GREEDY[name]["input"]], **rows_settings(GREEDY[name])} for name in ("clone", "design")]
    broken, sound = model.generate_many(items)
    assert (broken.finish_reason, len(broken.codes)) == ("error", 0)
    assert torch.equal(sound.codes, DATA["design.codes"])
    with pytest.raises(framekiln.Error, match="NaN or infinite"):
        model.speak(STORY, **LONG)  # its second chunk


def test_low_memory_keeps_no_encoder(model, tmp_path):
    lean = eager(tmp_path, low_memory=True)
    before = lean.resident_bytes
    assert torch.equal(
        lean.speak(TEXT, CLIP, "A river", **QUICK).waveform, model.speak(TEXT, CLIP, "A river", **QUICK).waveform
    )
    assert lean.resident_bytes == before < model.resident_bytes


def first_logits(model):
    job = job_of(model, ROWS, {"frames": 16, "text_rows": 50, "guidance": 0})
    with model._executor.active():
        return engine_of(model).advance([Run(job.next_run([]).request)], 1)["logits"]


@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", None), ("float16", None), ("float32", "int8")])
@pytest.mark.parametrize("place", ["eager", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_smaller_weights_stay_near_upstreams_logits(built, tmp_path, place, dtype, quantize):
    options = {"dtype": dtype, "quantize": quantize, "codec": "none", "context": 256}
    if place == "eager":
        model = eager(tmp_path, **options)
    else:
        model = framekiln.load(
            built(f"omnivoice-{dtype}-{quantize}", CHECKPOINT, device=place, **options), low_memory=True
        )
    error = relative(first_logits(model).flatten(1), DATA["clone.masked.cond_logits"].flatten(1)).max()
    assert BOUNDS["float32"] < error < BOUNDS["bfloat16" if quantize else dtype]
    with pytest.raises(framekiln.Error, match="no codec"):
        model.speak(TEXT)


@pytest.mark.gpu
def test_no_length_captures_and_low_memory_gives_its_memory_back(built, monkeypatch):
    path = built("omnivoice", CHECKPOINT, device="cuda", **OPTIONS)
    usual, lean = framekiln.load(path), framekiln.load(path, low_memory=True)
    monkeypatch.delattr(Graphs, "capture")
    lean.speak(TEXT, **QUICK)
    held = torch.cuda.memory_reserved()
    for frames in (1, 33, 200):
        assert torch.equal(*(own.generate(TEXT, frames=frames, **QUICK).codes for own in (usual, lean)))
        assert lean.speak(TEXT, frames=frames, **QUICK).seconds > 0
        assert torch.cuda.memory_reserved() <= held


def test_the_released_shape():
    prepared = prepare("OmniVoice", Options(), random_weights=True, outline=True)
    plan, sizes = prepared.plan, {name: tensor.numel() for name, tensor in prepared.weights.items()}
    assert len(plan.routines["masked.pass"]) == 29 and not plan.state
    assert (plan.codec.hop, plan.codec.reach, plan.codec.codebooks) == (960, 10, 8)
    assert round(sum(size for name, size in sizes.items() if name.startswith("codec.decoder")) / 1e5) == 202


def test_a_model_names_its_own_codec():
    own, named = (prepare(str(CHECKPOINT), Options(codec=codec)).plan.codec for codec in (None, str(CHECKPOINT)))
    assert named == own


def test_checkpoints_that_cannot_be_built(tmp_path):
    moss = CHECKPOINT.parents[1] / "moss-audio-tokenizer-nano" / "checkpoint"
    odd = edited_checkpoint(CHECKPOINT, tmp_path / "odd", lambda config: config.update(audio_mask_id=3))
    extra = edited_checkpoint(
        CHECKPOINT / "audio_tokenizer", tmp_path / "extra", tensors=lambda t: t.update(x=torch.ones(1))
    )
    for message, source, options in (
        ("no frame part", CHECKPOINT, {"only_frame": True}),
        ("not a Higgs", CHECKPOINT, {"codec": str(moss)}),
        ("does not use: x", CHECKPOINT, {"codec": str(extra)}),
        ("is a codec", CHECKPOINT / "audio_tokenizer", {}),
        ("audio_mask_id", odd, {}),
    ):
        with pytest.raises(framekiln.Error, match=message):
            prepare(str(source), Options(**options))


def test_a_saved_voice_needs_only_the_base_install(bundle, tmp_path):
    model, quiet = framekiln.load(bundle), (CLIP[0] / 10, 24000)
    model.encode_voice(quiet, "A river").save(tmp_path / "river.voice")
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["transformers", "triton", "torchaudio", "framekiln.aot", "framekiln.recipes"]))
import framekiln, torch
audio = framekiln.load({str(bundle)!r}).speak({TEXT!r}, {str(tmp_path / "river.voice")!r}, **{QUICK})
torch.save(audio.waveform, {str(tmp_path / "out.pt")!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), model.speak(TEXT, quiet, "A river", **QUICK).waveform)


def test_speak_and_generate_commands(bundle, run, tmp_path):
    case, out = GREEDY["design"]["settings"], tmp_path / "out.wav"
    options = ["--language", "English", "--instruction", case["instruct"], "--steps", 8, "--position-temperature", 0]
    printed = run("generate", bundle, case["text"], *options, "--frames", 13, "--json").out
    assert json.loads(printed)["codes"] == DATA["design.codes"].tolist()
    run("speak", bundle, TEXT, "-o", out, *options, "--duration", 1, "--no-postprocess", "--no-denoise", "--low-memory")
    assert soundfile.info(out).frames == 28800
    (tmp_path / "lines.txt").write_text(f"{TEXT}\n{STORY}\n")
    run("speak", bundle, "--input", tmp_path / "lines.txt", "-o", tmp_path / "clips", "--steps", 1, "--speed", 3)
    assert len(list((tmp_path / "clips").glob("*.wav"))) == 2


def test_verify_finds_other_weights(bundle, run, tmp_path):
    assert "logits (batch 8) against the model" in run("verify", bundle, "--against", CHECKPOINT).out

    def spoil(weights):
        for name in ("backbone.1.q_norm", "codec.decoder.up2_wide3_alpha", "codec.encoder.layer1_up"):
            weights[name] *= 1.5

    spoilt = edited_bundle(bundle, tmp_path / "b", files=lambda root: edit_tensors(root / "weights.safetensors", spoil))
    failed = {check.name for check in framekiln.verify(spoilt) if not check.passed}
    assert failed == {"logits (batch 1)", "logits (batch 8)", "codec audio", "codec latents"}


def test_rebind_and_diff(bundle, run, tmp_path, no_compiler):
    tuned = edited_checkpoint(CHECKPOINT, tmp_path / "tuned", tensors=lambda own: own["audio_heads.weight"].neg_())
    shutil.rmtree(tuned / "audio_tokenizer")  # the bundle's codec stays
    rebound = framekiln.load(framekiln.rebind(bundle, tuned, tmp_path / "rebound"), low_memory=True)
    torch.testing.assert_close(first_logits(rebound).cpu(), -DATA["clone.masked.cond_logits"], atol=2e-4, rtol=0)
    assert torch.equal(rebound.encode_voice(CLIP).codes, DATA["codec.encoded"])
    found = framekiln.diff(bundle, tmp_path / "rebound", seconds=0.01)
    assert found.failures == ["logits differ"] and [item.name for item in found.speed] == ["batch 1", "batch 8"]


def test_bench(bundle, run):
    printed = run("bench", bundle, "--seconds", 0, "--steps", 4, "--rows", 8, "--no-baselines").out
    for line in ("4 frames after", "at batch 8", "backbone, a step", "codec, a request", "memory between requests"):
        assert line in printed


def test_the_server(bundle):
    from starlette.testclient import TestClient  # the GPU cases of this file need no server

    from framekiln.runtime.server.app import create_app

    model, clip = framekiln.load(bundle), io.BytesIO()
    soundfile.write(clip, CLIP[0].numpy(), 24000, "FLOAT", format="WAV")
    cloning = {
        "ref_audio": "data:audio/wav;base64," + base64.b64encode(clip.getvalue()).decode(),
        "ref_text": "A river.",
    }
    with TestClient(create_app(model)) as client:

        def ask(**fields):
            return client.post("/v1/audio/speech", json={"input": STORY, "response_format": "pcm", **QUICK, **fields})

        for fields, wanted in (
            ({"instructions": "male", "speed": 2.0}, joined(model.stream(STORY, instruction="male", speed=2, **QUICK))),
            (cloning | {"stream": False}, model.speak(STORY, CLIP, "A river.", **QUICK).waveform),
        ):
            heard = torch.frombuffer(bytearray(ask(**fields).content), dtype=torch.int16) / 32768
            torch.testing.assert_close(heard, wanted[0].clamp(-1, 1), atol=1e-4, rtol=0)
        assert '"output_tokens": 7,' in ask(input=TEXT, duration=0.3, stream_format="sse").text
        assert ask(input=TEXT, frames=8, speed=2.0).status_code == 200
        assert (refused := ask(top_k=5)).status_code == 400 and "top_k" in refused.text

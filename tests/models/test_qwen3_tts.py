"""Qwen3-TTS against upstream's outputs: every case on the eager programs, and on built bundles."""

import json
from dataclasses import replace
from functools import cache

import pytest
import torch
from support import assert_replays_equal, assert_within, edited_checkpoint, engine_of, job_of, name_of, tokenizer_of
from support.hybrid_models import eager
from support.qwen3_tts import BASE, BOUNDS, CASES, CLIP, CUSTOM, DATA, DESIGN, ROOT, settings_of
from support.server import serving

import framekiln
from framekiln.artifacts import controls as layout
from framekiln.kernels.sampling import sampler
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.execution.variants import Variants
from framekiln.runtime.stepwise.settings import Settings

END_TO_END = CASES["end_to_end"]
CODES = 64
TEXT = "The kiln is warm today."


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda name: eager(ROOT / name, tmp_path_factory.mktemp(name), batches=(4,), slots=4, context=256))


@pytest.fixture(scope="module")
def bundles(built, device):
    return cache(
        lambda name: framekiln.load(
            built(f"qwen3-tts-{name}", ROOT / name, device=device, dtype="float32", context=256, batch=2)
        )
    )


def assert_reproduces(model, case):
    settings = settings_of(case)
    output = model.generate(case["text"], **settings)
    assert output.codes.tolist() == DATA[case["expected_codes"]].tolist()
    assert output.finish_reason == ("stop" if case["stops_by_itself"] else "length")
    whole = model.speak(case["text"], **settings).waveform
    assert_within(whole[0], DATA[case["expected_waveform"]], BOUNDS["waveform_abs"])
    pieces = [piece.waveform for piece in model.stream(case["text"], **settings)]
    assert len(pieces) > 1 and torch.equal(torch.cat(pieces, dim=1), whole)


@pytest.mark.parametrize("case", END_TO_END, ids=name_of)
def test_the_eager_programs_reproduce_upstream(models, case):
    assert_reproduces(models(case["checkpoint"]), case)


@pytest.mark.parametrize("case", END_TO_END, ids=name_of)
def test_a_bundle_reproduces_upstream(bundles, device, case):
    if device == "cpu" and case["checkpoint"] != BASE:
        pytest.skip("Base has every kind of program, and a CPU has the time to compile one type")
    assert_reproduces(bundles(case["checkpoint"]), case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", END_TO_END, ids=name_of)
def test_a_bucket_of_one_reproduces_upstream_from_whole_and_from_fed_text(built, case):
    """Its first step takes the hidden state from prefill."""
    name = case["checkpoint"]
    model = framekiln.load(built(f"qwen3-tts-{name}-1", ROOT / name, device="cuda", dtype="float32", context=256))
    assert engine_of(model)._first_steps
    assert_reproduces(model, case)
    if case["settings"]["streaming_text"]:
        pieces = [piece.waveform for piece in model.stream(list(case["text"]), **settings_of(case))]
        assert_within(torch.cat(pieces, dim=1)[0], DATA[case["expected_waveform"]], BOUNDS["waveform_abs"])


@pytest.mark.gpu
def test_replays_are_bit_equal(built):
    assert_replays_equal(framekiln.load(built("qwen3-tts-bf16", ROOT / BASE, device="cuda", context=256, codec="none")))


@pytest.mark.parametrize("case", END_TO_END, ids=name_of)
def test_hidden_states_and_logits_are_upstreams(models, case):
    model = models(case["checkpoint"])
    engine = engine_of(model)
    stop = json.loads((ROOT / case["checkpoint"] / "config.json").read_text())["talker_config"]["codec_eos_token_id"]
    request = job_of(model, case["text"], settings_of(case)).next_request()
    assert len(request.rows) == len(DATA[case["prompt"]])
    with model._executor.active():
        run = engine.admit([1], request)
        for step, hidden in enumerate(DATA[case["talker_hidden"]][: case["max_frames"]]):
            trace = engine.advance([run], 1)
            assert_within(trace.hidden[0], hidden, BOUNDS["hidden_abs"])
            if step < 2:
                first, *rest = (logits[0] for logits in trace.logits)
                assert_within(first, DATA[case["talker_logits"]][step, [*range(CODES), stop]], BOUNDS["logits_abs"])
                assert_within(torch.stack(rest), DATA[case["predictor_logits"]][step], BOUNDS["logits_abs"])


@pytest.mark.parametrize("case", CASES["sampler"], ids=lambda case: case["logits"])
def test_the_first_code_has_upstreams_distribution(models, case):
    model = models(BASE)
    slots = engine_of(model).slots
    kept = [*range(CODES), 166]
    settings = {name: case[name] for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    request = job_of(model, TEXT, settings).next_request()
    with model._executor.active():
        slots.fill(0, request, request.rows)
        slots.positions[0] += len(case["history"])
        slots.seen[0, 0, case["history"]] = layout.GENERATED
        controls = slots.controls_at(torch.tensor([0]), slots.positions[:1])[0]
        scores = sampler.penalise(DATA[case["logits"]][None, kept], controls, slots.seen[0, :1, : CODES + 1], {})
        (weights,) = sampler.weigh(scores, controls, {})
    wanted = DATA[case["expected_probs"]]
    assert wanted[kept].sum() == pytest.approx(1)
    assert_within(weights / weights.sum(), wanted[kept], BOUNDS["probs_abs"])


@pytest.mark.parametrize("case", CASES["tokenizer"], ids=lambda case: case["text"])
def test_the_tokenizer_is_upstreams(models, case):
    assert tokenizer_of(models(BASE)).encode(case["text"]) == case["ids"]


def test_requests_of_every_layout_share_a_batch(models):
    cases = [case for case in END_TO_END if case["checkpoint"] == BASE]
    outputs = models(BASE).generate_many([{"prompt": case["text"], **settings_of(case)} for case in cases])
    assert [output.codes.tolist() for output in outputs] == [DATA[case["expected_codes"]].tolist() for case in cases]


def test_one_prompt_in_two_voices_shares_no_prefill(models):
    model = models(BASE)
    voice = model.encode_voice(CLIP)
    voices = [voice, replace(voice, embedding=-voice.embedding), None]
    alone = [model.generate(TEXT, voice=own, temperature=0, max_frames=6).codes.tolist() for own in voices]
    together = model.generate_many([{"prompt": TEXT, "voice": own} for own in voices], temperature=0, max_frames=6)
    assert [output.codes.tolist() for output in together] == alone
    assert alone[0] != alone[1] != alone[2]
    assert model.generate(TEXT, conditioning=voice.embedding, temperature=0, max_frames=6).codes.tolist() == alone[0]


def sampling_of(plan, **settings):
    """Temperature, top-k, top-p and the repetition penalty: of the talker, and of the predictor."""
    rows = Settings.check(plan, settings).controls[:, :4]
    assert len(rows[1:].unique(dim=0)) == 1
    return [pytest.approx(row) for row in rows[:2].tolist()]


def test_the_predictor_has_settings_of_its_own(models, tmp_path):
    plan = models(DESIGN).manifest.plan
    assert sampling_of(plan) == [[0.9, 50, 1, 1.05], [0.9, 50, 1, 1]]
    assert sampling_of(plan, temperature=0.5, predictor_top_k=3) == [[0.5, 50, 1, 1.05], [0.5, 3, 1, 1]]
    assert sampling_of(plan, temperature=0, predictor_temperature=2) == [[0, 50, 1, 1.05], [2, 50, 1, 1]]
    assert Settings.check(plan, {}, variants=Variants([1], [{"repetition_penalty": 1.2}])).serving

    folder = edited_checkpoint(ROOT / DESIGN, tmp_path / "tuned")
    (folder / "generation_config.json").write_text('{"top_p": 0.5, "subtalker_dosample": false, "subtalker_top_k": 7}')
    tuned = prepare(str(folder), Options(codec="none"), outline=True).plan
    assert sampling_of(tuned) == [[0.9, 50, 0.5, 1.05], [0, 7, 1, 1]]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (CUSTOM, {"speaker": "cy"}, "Unknown speaker 'cy'. Choose from: ada, bo"),
        (CUSTOM, {"language": "Dutch"}, "Unknown language 'Dutch'.* auto, chinese, english, french"),
        (CUSTOM, {"language": "sichuan_dialect"}, "Unknown language"),
        (CUSTOM, {"voice": CLIP}, "cannot clone .* Choose a speaker from: ada, bo"),
        (DESIGN, {"voice": CLIP}, "cannot clone .* instruction"),
        (DESIGN, {"speaker": "ada"}, "Unknown setting for qwen3-tts: 'speaker'"),
        (BASE, {"instruction": "Slowly."}, "cannot follow an instruction.*1.7B-CustomVoice and .*VoiceDesign"),
        (BASE, {"guidance": 2}, "no instruction for guidance to strengthen"),
        (BASE, {"neutral": "Birds wait."}, "Set streaming_text to False"),
        (BASE, {"voice": CLIP, "language": "en", "neutral": {"language": "auto"}}, "both name a language"),
        (BASE, {"voice": [CLIP, CLIP]}, "takes one voice"),
        (BASE, {"voice": framekiln.Voice(torch.zeros((3, 6), dtype=torch.int64))}, "codes alone"),
        (BASE, {"n_vq": 2}, "all 6 codebooks"),
        (BASE, {"stop_temperature": 1}, "Unknown setting"),
    ],
)
def test_what_a_type_cannot_do_is_refused_with_the_choices(models, name, settings, message):
    with pytest.raises(framekiln.Error, match=message):
        models(name).speak(TEXT, **settings)


def test_the_small_size_refuses_the_instruction_that_upstream_drops(tmp_path):
    folder = edited_checkpoint(ROOT / CUSTOM, tmp_path / "small", lambda config: config.update(tts_model_size="0b6"))
    with pytest.raises(framekiln.Error, match="cannot follow an instruction"):
        eager(folder, tmp_path, codec="none").generate(TEXT, instruction="Slowly.")


def test_the_defaults_are_the_first_speaker_and_each_types_layout(models):
    def rows(name, **settings):
        return job_of(models(name), TEXT, settings).prompts[0][0].tolist()

    assert (
        rows(CUSTOM)
        == rows(CUSTOM, speaker=" Ada", language="auto", streaming_text=False)
        != rows(CUSTOM, speaker="bo")
    )
    assert rows(CUSTOM, language="de-DE") == rows(CUSTOM, language="German") != rows(CUSTOM)
    assert rows(BASE, voice=CLIP) == rows(BASE, voice=CLIP, streaming_text=True)


def test_later_chunks_keep_the_speaker_or_clone_the_first(models):
    text = "The kiln is warm today and the clay is on the shelf.\n\nBirds wait for rain."
    settings = {"temperature": 0, "min_frames": 4, "max_frames": 4}
    second = models(CUSTOM).generate("Birds wait for rain.", speaker="bo", **settings).codes
    assert torch.equal(models(CUSTOM).generate(text, speaker="bo", **settings).codes[4:], second)
    codes = models(BASE).generate(text, **settings).codes
    voice = framekiln.Voice(codes[:4], text.partition("\n")[0])
    assert torch.equal(codes[4:], models(BASE).generate("Birds wait for rain.", voice=voice, **settings).codes)


def test_a_later_chunks_audio_continues_the_chunk_that_it_clones(models):
    first = "The kiln is warm today and the clay is on the shelf."
    second = "Birds wait for rain."
    settings = {"temperature": 0, "min_frames": 4, "max_frames": 4}
    voice = framekiln.Voice(models(BASE).generate(first, **settings).codes, first)
    alone = models(BASE).speak(second, voice=voice, **settings).waveform
    whole = models(BASE).speak(f"{first}\n\n{second}", **settings).waveform
    assert torch.equal(whole[:, -alone.shape[1] :], alone)


def test_the_server_lays_no_voice_of_its_own_over_an_embedding(models):
    model = models(BASE)
    embedding = model.encode_voice(CLIP).embedding.tolist()
    request = {"input": TEXT, "response_format": "pcm", "temperature": 0, "max_frames": 3, "conditioning": embedding}
    with serving(model) as server:
        plain = server.ask(request)
        assert plain[0] == 200 and server.ask(request | {"voice": "alloy"}) == plain
        status, content = server.ask({"input": TEXT, "voice": "alloy", "speaker": "ada"})
        assert status == 400 and b"does not take speaker" in content


def test_a_frame_only_build_draws_from_the_talkers_hidden_states(tmp_path):
    case = END_TO_END[0]
    draw = eager(ROOT / CUSTOM, tmp_path, only_frame=True).frame_sampler(temperature=0, repetition_penalty=1)
    codes = torch.cat([draw(hidden[None])[0] for hidden in DATA[case["talker_hidden"]][: case["frames"]]])
    assert torch.equal(codes, DATA[case["expected_codes"]])


@pytest.mark.parametrize(
    ("name", "width"), [("Qwen3-TTS-12Hz-0.6B-CustomVoice", 1024), ("Qwen3-TTS-12Hz-1.7B-Base", 2048)]
)
def test_the_released_shapes_have_an_outline(name, width):
    decoder = prepare(name, Options(dtype="bfloat16"), random_weights=True, outline=True).plan.decoder
    assert (decoder.width, len(decoder.channels), decoder.channels[0].size) == (width, 16, 2049)

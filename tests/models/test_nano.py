"""Built MOSS-TTS-Nano bundles against what upstream's code computes."""

import pytest
import torch
from support import (
    GREEDY,
    NANO,
    NANO_CASES,
    NANO_DATA,
    TEXT,
    assert_replays_equal,
    assert_within,
    engine_of,
    job_of,
    name_of,
    settings_of,
    teacher_forced,
    tokenizer_of,
)

import framekiln
from framekiln.aot.eager import eager_executor
from framekiln.artifacts.bundle import Bundle
from framekiln.runtime.execution.weights import WeightReader

TOLERANCE = NANO_CASES["tolerance"]
GREEDY_CASES = {case["name"]: case for case in NANO_CASES["greedy"]}
# On teacher-forced logits, as a share of each step's norm. docs/verification.md states it.
BFLOAT16_BOUND = 0.02


def expected_codes(case):
    return NANO_DATA[case["expected"]][:, : case["settings"]["nq"]]


def forced_logits(model, case):
    """(hidden states, decision logits, code logits) from the model, and then from upstream."""
    rows, codes, decisions = (NANO_DATA[case[key]] for key in ("input", "codes", "text_logits"))
    draws = torch.zeros((len(decisions), 1 + codes.shape[1]), dtype=torch.int64)
    draws[: len(codes), 1:] = codes
    hidden, (decision, *audio) = teacher_forced(model, rows, draws)
    wanted_hidden = NANO_DATA[case["global_hidden"]][len(rows) - 1 :][: len(draws)]
    found = (hidden, decision, torch.stack(audio, dim=1)[: len(codes)])
    return found, (wanted_hidden, decisions, NANO_DATA[case["audio_logits"]])


@pytest.mark.parametrize("case", NANO_CASES["greedy"], ids=name_of)
def test_greedy(nano, case):
    output = nano.generate(NANO_DATA[case["input"]], **settings_of(case))
    assert torch.equal(output.codes, expected_codes(case))
    assert output.finish_reason == ("stop" if case["stops_by_itself"] else "length")


@pytest.mark.parametrize("case", NANO_CASES["batch"], ids=name_of)
def test_ragged_batch(nano, case):
    prompts = [
        rows[mask] for rows, mask in zip(NANO_DATA[case["input"]], NANO_DATA[case["attention_mask"]], strict=True)
    ]
    outputs = nano.generate_many(prompts, **settings_of(case))
    for output, wanted, frames in zip(outputs, NANO_DATA[case["expected"]], case["frames"], strict=True):
        assert torch.equal(output.codes, wanted[:frames])


def test_batch_mates_keep_their_own_settings(nano):
    items = [{"prompt": NANO_DATA[case["input"]], **settings_of(case)} for case in NANO_CASES["greedy"]]
    for output, case in zip(nano.generate_many(items), NANO_CASES["greedy"], strict=True):
        assert torch.equal(output.codes, expected_codes(case))


@pytest.mark.parametrize("case", NANO_CASES["teacher_forced"], ids=name_of)
def test_teacher_forced(nano, case):
    found, wanted = forced_logits(nano, case)
    for got, expected, bound in zip(found, wanted, ("hidden_abs", "logits_abs", "logits_abs"), strict=True):
        assert_within(got, expected, TOLERANCE[bound])


@pytest.mark.parametrize("case", NANO_CASES["teacher_forced"], ids=name_of)
def test_bfloat16_logits(built, device, case):
    bundle = built("bf16", NANO / "checkpoint-safetensors", device=device, codec="none", dtype="bfloat16", context=256)
    found, wanted = (
        torch.cat((decisions[: len(audio)], audio.flatten(1)), dim=1)
        for _, decisions, audio in forced_logits(framekiln.load(bundle), case)
    )
    error = ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()
    print(f"bfloat16 on {device}, {case['name']}: {error:.4f}")
    assert error <= BFLOAT16_BOUND


@pytest.mark.parametrize("case", NANO_CASES["prompts"], ids=name_of)
def test_prompt_rows(cpu_nano, case):
    voice = case["reference_codes"] and framekiln.Voice(NANO_DATA[case["reference_codes"]], case["prompt_text"])
    job = job_of(cpu_nano, case["text"], {"voice": voice, "n_vq": case["nq"]})
    assert torch.equal(job.next_request().rows, NANO_DATA[case["expected"]])


def test_tokenizer(cpu_nano):
    for case in NANO_CASES["tokenizer"]:
        assert tokenizer_of(cpu_nano).encode(case["text"]) == case["ids"]


@pytest.mark.parametrize("case", NANO_CASES["end_to_end"], ids=name_of)
def test_end_to_end(nano, case):
    settings = settings_of(case) | {
        "voice": case["reference_wav"] and NANO / case["reference_wav"],
        "transcript": case["prompt_text"],
        "max_text_tokens": case["max_text_tokens"],
    }
    codes = nano.generate(case["text"], **settings).codes
    assert torch.equal(codes, NANO_DATA[case["expected_codes"]][:, : settings["n_vq"]])
    audio = nano.speak(case["text"], **settings)
    assert audio.sample_rate == case["sample_rate"]
    assert_within(audio.waveform, NANO_DATA[case["expected_waveform"]], TOLERANCE["waveform_abs"])


def test_greedy_and_end_to_end_through_onnx(built, nano_options):
    options = nano_options | {"device": "cpu", "backend": "onnx", "batch": 1}
    model = framekiln.load(built("nano", NANO / "checkpoint", **options))
    for case in NANO_CASES["greedy"]:
        test_greedy(model, case)
    for case in NANO_CASES["end_to_end"]:
        test_end_to_end(model, case)


@pytest.mark.parametrize("name", ["reference", "reference_mono"])
def test_reference_codes(nano, name):
    assert torch.equal(nano.encode_voice(NANO / f"{name}.wav").codes, NANO_DATA[f"{name}.codes"])


@pytest.mark.parametrize("chunk", [1, 7, 4096])
def test_prefill_chunk_does_not_matter(built, nano_options, device, chunk):
    model = framekiln.load(
        built("nano", NANO / "checkpoint", device=device, **nano_options), slots=1, prefill_chunk=chunk
    )
    case = GREEDY_CASES["voice_clone"]
    assert torch.equal(model.generate(NANO_DATA[case["input"]], **settings_of(case)).codes, expected_codes(case))


def test_any_prompt_length_up_to_the_context(nano):
    rows, context = NANO_DATA["voice_clone.input"].repeat(3, 1), nano.manifest.plan.decoder.context
    assert len(nano.generate(rows[:1], min_frames=3, max_frames=3).codes) == 3
    # Going on from one's own output must give what generating straight through gave.
    whole = nano.generate(rows[: context - 5], min_frames=99, **GREEDY)
    assert (len(whole.codes), whole.finish_reason) == (6, "length")
    fed = torch.nn.functional.pad(whole.codes[:5], (1, 0), value=9)
    last = nano.generate(torch.cat((rows[: context - 5], fed)), min_frames=99, **GREEDY)
    assert torch.equal(last.codes, whole.codes[5:])
    with pytest.raises(framekiln.Error, match=f"{context + 1} rows.*--context"):
        nano.generate(rows[: context + 1])


def test_streamed_audio_is_the_one_shot_audio(nano):
    settings, spec = {"seed": 5, "min_frames": 45, "max_frames": 45}, nano.manifest.plan.codec
    assert settings["max_frames"] > 4 * spec.window
    pieces = list(nano.stream(TEXT, **settings))
    lengths = [piece.waveform.shape[1] // spec.hop for piece in pieces]
    if nano.device.type == "cpu":  # a GPU's follow the listener's lead
        assert lengths == [1, 2, 4, 8, 8, 8, 8, 6]
    assert (lengths[0], sum(lengths)) == (1, 45)
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    streamed = torch.cat([piece.waveform for piece in pieces], dim=1)
    assert torch.equal(streamed, nano.speak(TEXT, **settings).waveform)
    assert_within(streamed, nano.decode(nano.generate(TEXT, **settings).codes).waveform, TOLERANCE["waveform_abs"])


def test_sampled_frequencies(nano):
    """Seeds, settings and the compiled sampler together, against upstream's logits for the first code."""
    count, temperature, top_k = 600, 12.0, 6
    logits = NANO_DATA["plain_en.audio_logits"][0, 0]
    wanted = (logits / temperature).masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf).softmax(0)
    items = [{"prompt": NANO_DATA["plain_en.input"], "seed": seed} for seed in range(count)]
    outputs = nano.generate_many(items, temperature=temperature, top_k=top_k, top_p=1, min_frames=1, max_frames=1)
    found = torch.cat([output.codes[:, 0] for output in outputs]).bincount(minlength=len(logits)) / count
    assert wanted.max() < 0.8
    assert ((found - wanted).abs() <= 4 * (wanted * (1 - wanted) / count).sqrt()).all()


def test_a_seed_gives_the_same_codes_anywhere(built, nano_options, device, nano):
    bundle, cpu = Bundle.open(built("nano", NANO / "checkpoint", device=device, **nano_options)), torch.device("cpu")
    eager = framekiln.Model(bundle, eager_executor(bundle.manifest.plan, cpu, WeightReader(bundle, cpu)))
    settings = {"temperature": 2.0, "min_frames": 12, "max_frames": 12}
    alone = eager.generate(TEXT, seed=7, **settings).codes
    items = [{"prompt": "Bring bread.", "seed": 7}, {"prompt": TEXT, "seed": 8}, {"prompt": TEXT, "seed": 7}]
    _, other, same = nano.generate_many(items, **settings)
    assert torch.equal(same.codes, alone)
    assert not torch.equal(other.codes, alone)
    assert not torch.equal(nano.generate(TEXT, **settings).codes, nano.generate(TEXT, **settings).codes)


def test_settings_for_each_codebook(nano):
    case = GREEDY_CASES["plain_en"]
    settings = {"temperature": [0, 0, 0, 0, 0, 50], "top_k": 0, "top_p": 1, "min_frames": 1, "max_frames": 1}
    frames = torch.cat([nano.generate(NANO_DATA[case["input"]], seed=seed, **settings).codes for seed in range(8)])
    assert (frames[:, :5] == expected_codes(case)[0, :5]).all()
    assert len(frames[:, 5].unique()) > 3


@pytest.mark.gpu
def test_a_thousand_replays_equal_direct_calls(built, nano_options):
    assert_replays_equal(framekiln.load(built("nano", NANO / "checkpoint", device="cuda", **nano_options)))


@pytest.mark.gpu
def test_a_first_frame_from_prefill_is_the_one_that_a_whole_step_gives(built, nano_options):
    model = framekiln.load(built("nano", NANO / "checkpoint", device="cuda", **nano_options))
    prompts = [NANO_DATA["voice_clone.input"][-rows:] for rows in (1, 16, 17, 90)]
    skipping = [model.generate(prompt, seed=1, min_frames=3, max_frames=3).codes.tolist() for prompt in prompts]
    first_steps = engine_of(model)._first_steps
    assert first_steps
    first_steps.clear()
    assert [model.generate(prompt, seed=1, min_frames=3, max_frames=3).codes.tolist() for prompt in prompts] == skipping

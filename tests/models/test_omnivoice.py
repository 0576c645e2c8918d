"""OmniVoice against upstream's outputs: the eager programs, and a built bundle on each device."""

import copy
from dataclasses import replace

import pytest
import torch
from support import assert_within, engine_of, job_of, name_of
from support.omnivoice import CASES, CHECKPOINT, DATA, GREEDY, LONG, OPTIONS, eager, rows_settings, text_settings

import framekiln
from framekiln.artifacts.controls import STEP, Controls
from framekiln.runtime.families.omnivoice import finishing
from framekiln.runtime.masked.engine import MaskedEngine, Run


@pytest.fixture(scope="session", params=["eager", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request, built, tmp_path_factory):
    if request.param == "eager":
        return eager(tmp_path_factory.mktemp("eager"))
    return framekiln.load(built("omnivoice", CHECKPOINT, device=request.param, **OPTIONS))


@pytest.mark.parametrize("case", CASES["greedy"], ids=name_of)
def test_greedy_codes_from_rows(model, case):
    output = model.generate(DATA[case["input"]], **rows_settings(case))
    assert output.finish_reason == "stop"
    assert torch.equal(output.codes, DATA[case["expected"]])


@pytest.mark.parametrize("case", CASES["greedy"], ids=name_of)
def test_greedy_codes_from_text(model, case):
    assert torch.equal(model.generate(case["settings"]["text"], **text_settings(case)).codes, DATA[case["expected"]])


@pytest.mark.parametrize("names", [CASES["ragged_batch"]["cases"], list(GREEDY)], ids=["ragged", "all"])
def test_a_batch_gives_each_request_its_own_codes(model, names):
    items = [{"prompt": DATA[GREEDY[name]["input"]], **rows_settings(GREEDY[name])} for name in names]
    for name, output in zip(names, model.generate_many(items), strict=True):
        assert torch.equal(output.codes, DATA[GREEDY[name]["expected"]]), name


def run_of(model, case):
    return job_of(model, DATA[case["input"]], rows_settings(case)).next_run([])


def test_the_ragged_batch_shares_passes_and_fills_cells_at_upstreams_steps(model):
    cases = [GREEDY[name] for name in CASES["ragged_batch"]["cases"]]
    runs = [run_of(model, case) for case in cases]
    assert list(engine_of(model).batches(runs)) == [runs]
    for step in range(8):
        with model._executor.active():
            engine_of(model).advance(runs, 1)
        for case, run in zip(cases, runs, strict=True):
            assert torch.equal(run.codes != 64, DATA[case["settings"]["commit_step"]] <= step)


def test_long_text(model):
    long = CASES["long_text"]
    assert model.spoken_text(long["text"], **LONG) == long["chunks"]
    wanted = torch.cat([DATA[name] for name in long["expected"]])
    assert torch.equal(model.generate(long["text"], **LONG).codes, wanted)


def without_graphs(model, runner=lambda name, own: own):
    """The model's programs, called directly. `runner` may put something else in the place of one."""
    executor = copy.copy(model._executor)
    executor._runner = lambda name, *form: runner(name, model._executor._runner(name, *form))
    return MaskedEngine(executor, executor.graphs(False), 1, 1)


@pytest.mark.parametrize("case", CASES["noise_driven"], ids=name_of)
def test_recorded_noise(model, case):
    def recorded(inputs):
        counters, lanes = sorted(inputs, key=lambda tensor: -tensor.dim())
        name = "position_uniform" if len(lanes) == 8 else "class_uniform"
        uniform = DATA[case["settings"][name]][int(counters[0, 2]) // STEP]
        return [uniform.transpose(0, 1).flatten(1).contiguous().to(model.device)]

    engine, run = without_graphs(model, lambda name, own: recorded if name == "noise" else own), run_of(model, case)
    with model._executor.active():
        while not run.finish_reason:
            engine.advance([run])
    assert torch.equal(run.codes, DATA[case["expected"]])


@pytest.mark.parametrize("case", CASES["teacher_forced"], ids=lambda case: case["target"])
def test_logits(model, case):
    target = DATA[case["target"]]
    job = job_of(model, DATA[case["prompt"]], {"text_rows": case["text_rows"], "frames": len(target)})
    request = replace(job.next_run([]).request, codes=target)
    for name, guidance in (("cond_logits", 0), ("uncond_logits", -1)):
        with model._executor.active():
            values = without_graphs(model).advance([Run(replace(request, controls=Controls(guidance)))], 1)
        assert_within(values["logits"], DATA[case[name]], 2e-4)


def test_decoding(model):
    codes = DATA["auto.codes"]
    assert_within(model.decode(codes).waveform[0], DATA["codec.decoded"], 1e-4)
    assert_within(model.decode(codes[:1]).waveform[0], DATA["codec.decoded_one_frame"], 1e-4)
    assert model.decode(codes[:0]).waveform.shape == (1, 0)
    speech = finishing.joined([model.decode(part).waveform[0].numpy() for part in (codes[:6], codes[6:12])], 24000)
    finished = finishing.framed(speech * finishing.gain(speech, None), 24000)
    assert_within(torch.from_numpy(finished), DATA["codec.joined"], 1e-4)


def test_windows_join_without_a_seam(model):
    codes = torch.randint(64, (520, 8), generator=torch.Generator().manual_seed(0))
    whole = model.decode(codes).waveform[0].view(520, 960)
    for start in (200, 420):  # one window, which has a seam of the whole in its middle
        within = model.decode(codes[start : start + 100]).waveform[0].view(100, 960)
        assert_within(whole[start + 20 : start + 80], within[20:80], 1e-5)
    assert_within(whole[-20:], within[-20:], 1e-5)


def test_encoding(model):
    with model._executor.active(), model._codec.encoder() as encoder:
        assert_within(encoder.latents(DATA["codec.wave"]), DATA["codec.latent"], 1e-4)
    for preprocess in (True, False):
        voice = model.encode_voice((DATA["codec.wave"], 24000), preprocess=preprocess)
        assert torch.equal(voice.codes, DATA["codec.encoded"])


def test_sampled_codes_do_not_depend_on_the_bucket_or_the_company(model):
    text, own = GREEDY["auto"]["settings"]["text"], {"seed": 5, "steps": 4, "frames": 20, "class_temperature": 0.7}
    alone = model.generate(text, **own).codes
    for frames in (1, 45, 130):
        others = [{"prompt": "Other words.", "frames": frames, "steps": 3 + i} for i in range(2)]
        assert torch.equal(model.generate_many([*others, {"prompt": text, **own}])[2].codes, alone)
    assert not torch.equal(model.generate(text, **own | {"seed": 6}).codes, alone)
    first, second = model.generate(text, n=2, **own)
    assert torch.equal(first.codes, alone) and not torch.equal(second.codes, alone)

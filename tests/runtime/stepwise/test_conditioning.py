"""A request's speaker and vector, held to models that compute the same without any conditioning."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import NANO, TEXT, edited_checkpoint, job_of
from support.hybrid_models import eager
from support.qwen3_tts import DESIGN, ROOT
from support.server import serving
from support.speech import BUNDLE

import framekiln

# Each speaker's prefix is two prompt rows that the model could embed itself.
RECIPE = """
import torch
from framekiln.recipes.conditioning import with_conditioning
from framekiln.recipes.families import RECIPES


class Conditioner(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer("rows", rows)

    def forward(self, speaker, conditioning):
        return {"added": conditioning, "prefix": self.rows[speaker][0]}


def recipe(checkpoint, draft):
    plan = RECIPES[checkpoint.config["model_type"]](checkpoint, draft)
    embed = draft.routines["prefill"][0].weights
    ids = torch.tensor(PREFIXES) + draft.weight(embed["offsets"])
    given = {"size": plan.decoder.width, "speakers": ["Ann", "Ben"]}
    module = Conditioner(draft.weight(embed["table"])[ids].sum(2))
    return with_conditioning(draft, plan, module, **given)
"""
GREEDY = {"temperature": 0, "min_frames": 6, "max_frames": 6}
WIDTH = 48
BIAS = "talker.text_projection.linear_fc2.bias"
VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


def prefixes_for(plain):
    """[speakers, rows, columns]"""
    rows = job_of(plain, TEXT, {}).prompts[0][0]
    return torch.stack((rows[3:5], rows[6:8]))


def conditioned(checkpoint, folder, prefixes, **options):
    (folder / "recipe.py").write_text(RECIPE.replace("PREFIXES", str(prefixes.tolist())))
    return eager(checkpoint, folder, batches=(4,), slots=4, recipe=str(folder / "recipe.py"), context=256, **options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return eager(ROOT / DESIGN, tmp_path_factory.mktemp("plain"), codec="none")


@pytest.fixture(scope="module")
def model(plain, tmp_path_factory):
    return conditioned(ROOT / DESIGN, tmp_path_factory.mktemp("conditioned"), prefixes_for(plain), prefill_chunk=1 + 4)


def codes_of(model, prompt=TEXT, **settings):
    return model.generate(prompt, **GREEDY | settings).codes.tolist()


def with_rows(plain, speaker):
    return torch.cat((prefixes_for(plain)[speaker], job_of(plain, TEXT, {}).prompts[0][0]))


def test_a_prefix_goes_before_the_prompt(model, plain):
    assert codes_of(model) == codes_of(model, speaker="ann") == codes_of(plain, with_rows(plain, 0))
    assert codes_of(model, speaker="Ben") == codes_of(plain, with_rows(plain, 1)) != codes_of(model)
    assert codes_of(model, job_of(plain, TEXT, {}).prompts[0][0], speaker="Ben") == codes_of(model, speaker="Ben")


def test_a_vector_is_added_to_every_row(model, plain, tmp_path):
    """Every row of this model has a text id, so that is the same as moving the text's bias."""
    bias = load_file(ROOT / DESIGN / "model.safetensors")[BIAS].float() + VECTOR
    moved = edited_checkpoint(ROOT / DESIGN, tmp_path / "moved", tensors=lambda tensors: tensors.update({BIAS: bias}))
    wanted = codes_of(eager(moved, tmp_path, codec="none"), with_rows(plain, 1))
    assert codes_of(model, speaker="Ben", conditioning=VECTOR) == wanted != codes_of(model, speaker="Ben")


def test_requests_with_one_text_keep_their_own_conditions_in_a_batch(model):
    items = [{"speaker": "Ann"}, {"speaker": "Ben"}, {"conditioning": VECTOR}, {"speaker": "Ben"}, {}]
    before = model.metrics.reused_rows
    together = model.generate_many([{"prompt": TEXT, **item} for item in items], **GREEDY)
    assert model.metrics.reused_rows > before
    assert [output.codes.tolist() for output in together] == [codes_of(model, **item) for item in items]


def test_both_branches_of_guidance_are_conditioned(model, plain):
    neutral = job_of(plain, "Birds wait.", {}).prompts[0][0]
    wanted = codes_of(plain, with_rows(plain, 1), neutral=torch.cat((prefixes_for(plain)[1], neutral)), guidance=3)
    assert codes_of(model, speaker="Ben", neutral="Birds wait.", guidance=3) == wanted


def test_a_voices_kept_prefix_is_not_given_to_another_speaker(tmp_path):
    plain = eager(NANO / "checkpoint", tmp_path, codec="none")
    model = conditioned(NANO / "checkpoint", tmp_path, prefixes_for(plain), codec="none")
    codebooks = len(plain.manifest.plan.decoder.columns) - 1
    voice = framekiln.Voice(torch.arange(30 * codebooks).view(30, codebooks) % 16)
    rows = job_of(plain, TEXT, {"voice": voice}).prompts[0][0]
    for index, speaker in [*enumerate(["Ann", "Ben"])] * 2:
        wanted = codes_of(plain, torch.cat((prefixes_for(plain)[index], rows)), repetition_penalty=1)
        assert codes_of(model, voice=voice, speaker=speaker, repetition_penalty=1) == wanted
    assert model.metrics.reused_rows


@pytest.mark.parametrize(
    "form", [list, np.array, lambda v: torch.tensor([v]), json.dumps, lambda v: " ".join(map(str, v))]
)
def test_a_vector_may_have_any_usual_form(model, form):
    job = job_of(model, TEXT, {"conditioning": form(VECTOR.tolist())})
    assert torch.equal(job.condition.vector, VECTOR)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speaker": "Bem"}, "Unknown speaker 'Bem'.* Choose from: Ann, Ben"),
        ({"speaker": ["Ann"]}, "speaker must be text"),
        ({"conditioning": [1, 2]}, "has 2 numbers, and this bundle takes 48"),
        ({"conditioning": [float("nan")] * WIDTH}, "Each number of conditioning"),
        ({"conditioning": torch.zeros(2, WIDTH)}, "Each number of conditioning"),
        ({"conditioning": "style.npy"}, "style.npy"),
    ],
)
def test_a_bad_condition_is_refused(model, settings, message):
    with pytest.raises(framekiln.Error, match=message):
        model.generate(TEXT, **settings)


@pytest.mark.parametrize("name", ["speaker", "conditioning"])
def test_a_model_with_none_refuses_them(plain, name):
    with pytest.raises(framekiln.Error, match=f"Unknown setting for qwen3-tts: '{name}'"):
        plain.generate(TEXT, **{name: "0"})


def test_the_commands_and_files_of_requests_take_them(model, run, tmp_path, monkeypatch):
    monkeypatch.setattr("framekiln.cli.running.load_model", lambda *arguments, **options: model)
    options = ["--temperature", 0, "--min-frames", 6, "--max-frames", 6, "--normalize", "none"]
    wanted = codes_of(model, speaker="Ben", conditioning=VECTOR)
    typed = ",".join(map(str, VECTOR.tolist()))
    np.save(tmp_path / "style.npy", VECTOR.numpy())
    (tmp_path / "style.txt").write_text(typed.replace(",", "\r\n"), encoding="utf-8-sig")
    for vector in (typed, tmp_path / "style.npy", tmp_path / "style.txt"):
        printed = run("generate", BUNDLE, TEXT, "--speaker", "ben", f"--conditioning={vector}", "--json", *options)
        assert json.loads(printed.out)["codes"] == wanted
    (tmp_path / "in.csv").write_text(f'text,speaker,conditioning\n{TEXT},Ben,"{typed}"\n{TEXT},,\n')
    run("generate", BUNDLE, "-i", tmp_path / "in.csv", "-o", tmp_path / "out.jsonl", *options)
    lines = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda line: line["line"])
    assert [line["codes"] for line in lines] == [wanted, codes_of(model)]


def test_a_tables_speakers_are_passed_over_for_a_model_that_has_none(plain, run, tmp_path, monkeypatch):
    monkeypatch.setattr("framekiln.cli.running.load_model", lambda *arguments, **options: plain)
    (tmp_path / "in.csv").write_text(f"text,speaker\n{TEXT},p225\n")
    options = ["--temperature", 0, "--min-frames", 6, "--max-frames", 6, "--normalize", "none"]
    printed = run("generate", BUNDLE, "-i", tmp_path / "in.csv", "-o", tmp_path / "out.jsonl", *options)
    assert "'speaker' is no setting of this model" in printed.err
    assert json.loads((tmp_path / "out.jsonl").read_text())["codes"] == codes_of(plain)


def test_the_server_takes_them_and_offers_the_speakers_as_voices(model):
    request = {"input": TEXT, "response_format": "pcm", **GREEDY}
    with serving(model) as server:
        assert json.loads(server.ask(path="/v1/audio/voices")[1])["voices"] == ["Ann", "Ben"]
        heard = [server.ask(request | fields) for fields in ({"voice": "ben"}, {"speaker": "Ben"}, {"voice": "alloy"})]
        assert heard[0] == heard[1] != heard[2] == server.ask(request)
        status, content = server.ask(request | {"speaker": "Ben", "conditioning": VECTOR.tolist()})
        wanted = model.speak(TEXT, speaker="Ben", conditioning=VECTOR, **GREEDY).waveform[0]
        assert status == 200 and np.abs(np.frombuffer(content, "<i2") / 32768 - wanted.numpy()).max() < 1e-4
        for fields, message in (
            ({"speaker": "Cy"}, "Ann, Ben"),
            ({"conditioning": [0.123456789012345] * 4096}, "takes 48"),
        ):
            status, content = server.ask(request | fields)
            assert status == 400 and message in content.decode()

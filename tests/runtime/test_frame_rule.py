"""Frame rules other than MOSS's, and a prompt builder, both brought by another package."""

from pathlib import Path

import pytest
import torch
from msgspec import structs
from support import NANO, TEXT, edited_checkpoint, tokenizer_of, toy_speech
from support.hybrid_models import eager
from support.toy_speech import CODES, TEXT_PAD

import framekiln
from framekiln.artifacts.consistency import plan_faults
from framekiln.artifacts.manifest import Column, Stop

SEEDS = range(12)


@pytest.fixture
def checkpoint(install, tmp_path):
    points = {"framekiln.recipes": {"toy": "toy:recipe"}, "framekiln.prompts": {"toy": "toy:Prompts"}}
    install("toy", Path(toy_speech.__file__).read_text(), points)

    def write(rule, **fields):
        changes = {"model_type": "toy", "rule": rule, **fields}
        return edited_checkpoint(NANO / "checkpoint", tmp_path / rule, lambda config: config.update(changes))

    return write


@pytest.fixture
def toy(checkpoint, tmp_path):
    return lambda rule: eager(checkpoint(rule), tmp_path)


def codes_of(model, prompt=TEXT, **settings):
    return model.generate(prompt, **settings).codes


def assert_rows_fed_back(model, first_rows, column):
    """Each greedy frame is the first frame after a prompt that spells out the rows so far."""
    greedy = {"temperature": 0, "repetition_penalty": 1.0}
    codes = codes_of(model, min_frames=len(column), max_frames=len(column), **greedy)
    rows = torch.cat((first_rows, torch.cat((codes, torch.tensor(column)[:, None]), dim=1)))
    for frame, wanted in enumerate(codes):
        prompt = rows[: len(first_rows) + frame]
        assert codes_of(model, prompt, min_frames=1, max_frames=1, **greedy).tolist() == [wanted.tolist()]
    assert len(codes.unique(dim=0)) > 1


def test_a_tape_feeds_a_token_a_frame_and_then_pads(toy):
    model = toy("end-token")
    first, *rest = tokenizer_of(model).encode(TEXT)
    assert_rows_fed_back(model, torch.tensor([[CODES, CODES, CODES, first]]), [*rest, *[TEXT_PAD] * 4])


def test_a_constant_column_may_come_last(toy):
    model = toy("all-zero")
    rows = torch.tensor([[CODES, CODES, CODES, token] for token in tokenizer_of(model).encode(TEXT)])
    assert_rows_fed_back(model, rows, [TEXT_PAD] * 12)


def test_each_request_has_its_own_tape(toy):
    model = toy("end-token")
    texts = [TEXT, "Kiln lamps.", "Kiln fires bring old warm morning lamps."]
    settings = {"seed": 1, "min_frames": 20, "max_frames": 20}
    together = [output.codes.tolist() for output in model.generate_many(texts, **settings)]
    assert together == [codes_of(model, text, **settings).tolist() for text in texts]
    assert together[0] != together[1]


def test_an_end_token_stops_and_is_masked_until_min_frames(toy):
    model = toy("end-token")
    free = [model.generate(TEXT, seed=seed) for seed in SEEDS]
    assert {output.finish_reason for output in free} == {"stop"}
    assert min(len(output.codes) for output in free) < 10
    for seed in SEEDS:
        codes = codes_of(model, seed=seed, min_frames=10)
        assert codes.shape[1] == 3
        assert 10 <= len(codes) < 40
        assert codes.max() < CODES


def test_a_frame_of_zeros_stops_and_is_a_frame_until_min_frames(toy):
    model = toy("all-zero")
    stopped = 0
    for seed in SEEDS:
        whole = codes_of(model, seed=seed, min_frames=40)
        zeros = (whole[:, :2] == 0).all(1).nonzero().flatten().tolist()
        output = model.generate(TEXT, seed=seed)
        assert output.codes.tolist() == whole[: min(zeros, default=40)].tolist()
        assert output.finish_reason == ("stop" if zeros else "length")
        stopped += bool(zeros)
    assert stopped > 3


def test_codebooks_are_counted_from_channel_0(toy):
    model = toy("end-token")
    assert codes_of(model, n_vq=2, min_frames=3, max_frames=3, temperature=[1, 0]).shape == (3, 2)
    with pytest.raises(framekiln.Error, match="n_vq must be a whole number from 1 to 3"):
        model.generate(TEXT, n_vq=4)
    with pytest.raises(framekiln.Error, match="Unknown setting for toy: 'stop_top_k'"):
        model.generate(TEXT, stop_top_k=2)


def test_the_frame_sampler_follows_the_rule(toy):
    model = toy("all-zero")
    sampler = model.frame_sampler(seed=0)
    hidden = torch.randn((60, 2, model.manifest.plan.decoder.width), generator=torch.Generator().manual_seed(0))
    codes, stops = (torch.cat(part) for part in zip(*map(sampler, hidden), strict=True))
    assert codes.shape == (120, 3)
    assert stops.any()
    assert stops.tolist() == (codes[:, :2] == 0).all(1).tolist()


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"row": (Column("drawn", 0),)}, "for each column"),
        ({"row": (Column("drawn", 3),) * 4}, "drawn column 0 has no 3"),
        ({"row": (Column("constant", 0),) * 4}, "no codebook back"),
        ({"stop": Stop(CODES + 1)}, "never draw its stop"),
        ({"stop": Stop(0), "decides": True}, "continue at 0"),
    ],
)
def test_a_rule_that_cannot_run_is_named(toy, changes, fault):
    plan = toy("end-token").manifest.plan
    decoder = structs.replace(plan.decoder, frames=structs.replace(plan.decoder.frames, **changes))
    assert fault in "; ".join(plan_faults(structs.replace(plan, decoder=decoder)))


def test_an_unknown_prompt_builder_is_refused_before_compiling(checkpoint, tmp_path):
    with pytest.raises(
        framekiln.Error, match=r"has absent prompts, and the prompt builders here are csm, .*moss.*, toy"
    ):
        framekiln.build(checkpoint("all-zero", builder="absent"), tmp_path / "bundle", device="cpu")


@pytest.mark.compiles
def test_such_a_family_builds_and_verifies(checkpoint, tmp_path, device):
    folder = checkpoint("end-token")
    backend = "onnx" if device == "cpu" else None  # the quickest
    bundle = framekiln.build(folder, tmp_path / "bundle", device=device, dtype="float32", backend=backend)
    settings = {"seed": 3, "min_frames": 15}
    wanted = codes_of(eager(folder, tmp_path), **settings)
    assert codes_of(framekiln.load(bundle), **settings).tolist() == wanted.tolist()

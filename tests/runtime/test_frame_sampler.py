"""`--only frame` and `frame_sampler`, and int8."""

import pytest
import torch
from safetensors.torch import load_file
from support import GREEDY, LOCAL, NANO_DATA, TEXT, V15, documented, edited_checkpoint, teacher_forced

import framekiln

V15_DATA, LOCAL_DATA = (load_file(folder / "cases.safetensors") for folder in (V15, LOCAL))


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A fine-tune with a tensor of its own."""
    extra = {"speaker_embedding.weight": torch.ones(43, 64)}
    return edited_checkpoint(
        V15 / "checkpoint", tmp_path_factory.mktemp("tuned") / "model", tensors=lambda t: t.update(extra)
    )


@pytest.fixture(scope="session")
def bundle(built, tuned, device):
    return built("frame", tuned, device=device, dtype="float32", only="frame", context=24)


def test_the_documented_example(tuned, bundle):
    example = {}
    exec(documented("frame-sampler.md", "python"), example)
    for case in ("stop", "penalty"):
        wanted, penalty = V15_DATA[f"greedy.{case}"], 1.5 if case == "penalty" else 1
        arguments = (tuned, bundle, V15_DATA[f"prompt.{case}"], 0, 14)
        assert example["generate_codes"](*arguments, temperature=0, repetition_penalty=penalty) == wanted.tolist()


def test_unused_tensors_are_listed_here_and_refused_in_a_whole_build(tuned, bundle, tmp_path):
    unused = framekiln.inspect(bundle)["unused_tensors"]
    assert {"speaker_embedding.weight", "transformer.layers.0.mlp.up_proj.weight"} <= set(unused)
    assert not [name for name in unused if name.startswith(("local_", "audio_"))]
    with pytest.raises(framekiln.Error, match=r"speaker_embedding.*--only frame"):
        framekiln.build(tuned, tmp_path / "whole", codec="none")
    with pytest.raises(framekiln.Error, match="frame_sampler"):
        framekiln.load(bundle).generate(TEXT)


def test_batches_resets_and_guidance(bundle):
    model, hidden = framekiln.load(bundle), V15_DATA["teacher.plain.hidden"][-2:]
    sampler = model.frame_sampler(seed=4, temperature=9)
    first, second = sampler(hidden)[0], sampler(hidden)[0]
    assert not torch.equal(first, second)
    with pytest.raises(framekiln.Error, match="reset"):
        sampler(hidden[:1])
    sampler.reset()
    assert torch.equal(sampler(hidden[:1])[0], first[:1])

    alone = model.frame_sampler(**GREEDY)(hidden)[0]
    codes, stop = model.frame_sampler(guidance=0, **GREEDY)(hidden)  # all the way to the neutral row
    assert (codes.tolist(), stop.shape) == (alone[1:].tolist(), (1,))
    assert not torch.equal(alone[0], alone[1])


def test_what_a_frame_sampler_refuses(bundle):
    model = framekiln.load(bundle)
    sampler = model.frame_sampler()
    for hidden, message in (
        (torch.ones(1, 63), r"\[batch, 64\]"),
        (torch.ones(3, 64), "1 to 2"),
        (torch.full((1, 64), torch.nan), "NaN"),
    ):
        with pytest.raises(framekiln.Error, match=message):
            sampler(hidden)
    sampler.reset()
    for _ in range(24):
        sampler(torch.ones(1, 64))
    with pytest.raises(framekiln.Error, match="context"):
        sampler(torch.ones(1, 64))
    with pytest.raises(framekiln.Error, match="Unknown setting"):
        model.frame_sampler(max_frames=3)


def test_a_whole_bundle_has_one_too(nano):
    sampler, rows = nano.frame_sampler(**GREEDY), len(NANO_DATA["stops.input"])
    results = [sampler(hidden[None]) for hidden in NANO_DATA["stops.global_hidden"][rows - 1 :]]
    assert [bool(stop) for _, stop in results] == [False] * 15 + [True]
    assert torch.equal(torch.cat([codes for codes, _ in results[:-1]]), NANO_DATA["stops.codes"])


def test_int8(built, device):
    options = {"codec": "none", "dtype": "float32", "quantize": "int8", "context": 512}
    model = framekiln.load(built("int8", LOCAL / "checkpoint", device=device, **options))
    assert model._executor.weight("local.0.up").dtype == torch.int8
    found = {check.name: check for check in model.manifest.builds[0].verification}
    assert all(check.passed for check in found.values())
    assert 0 < found["int8 logits"].error < 0.1
    assert found["int8 distributions"].error > 0

    forced = torch.nn.functional.pad(LOCAL_DATA["teacher.plain.frames"], (1, 0))
    logits = torch.stack(teacher_forced(model, LOCAL_DATA["prompt.plain"], forced)[1][1:], dim=1)
    wanted = LOCAL_DATA["teacher.plain.audio_logits"][:, :, :64]
    assert (logits - wanted).norm() / wanted.norm() < 0.05

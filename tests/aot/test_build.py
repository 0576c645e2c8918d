"""Building, and what a build refuses."""

import shutil
from functools import partial

import msgspec
import pytest
import torch
from support import NANO, TEXT, contents, edited_checkpoint, keys_of

import framekiln
from framekiln.aot import assembly
from framekiln.aot.backends.pool import compile_all
from framekiln.aot.backends.worker import Job
from framekiln.aot.eager import eager_executor
from framekiln.kernels.ops import DEFINITIONS


@pytest.fixture
def rebuild(cpu_bundle, nano_options):
    """Builds from programs that are already in the store."""
    return lambda output, model=NANO / "checkpoint", **options: framekiln.build(
        model, output, **nano_options | {"device": "cpu", "batch": 1} | options
    )


def test_other_weights_reuse_the_programs(rebuild, cpu_bundle, cpu_nano, tmp_path):
    tuned = edited_checkpoint(
        NANO / "checkpoint-safetensors", tmp_path / "tuned", tensors=lambda t: t["transformer.ln_f.weight"].neg_()
    )
    lines = []
    model = framekiln.load(rebuild(tmp_path / "bundle", tuned, progress=lines.append))
    assert "Compiling 0 programs; 12 more are compiled already" in lines
    assert all(check.passed for check in model.manifest.builds[0].verification)
    assert keys_of(tmp_path / "bundle").items() < keys_of(cpu_bundle).items()
    settings = {"seed": 0, "min_frames": 4, "max_frames": 4}
    assert not torch.equal(model.generate(TEXT, **settings).codes, cpu_nano.generate(TEXT, **settings).codes)


def test_random_weights_never_stop(rebuild, tmp_path):
    model = framekiln.load(rebuild(tmp_path / "bundle", random_weights=True, codec="none"))
    output = model.generate(TEXT, stop_temperature=1000, max_frames=40)
    assert (output.codes.shape, output.finish_reason) == ((40, 6), "length")
    with pytest.raises(framekiln.Error, match="--codec none"):
        model.speak(TEXT)


def test_a_failed_check_leaves_the_old_bundle(rebuild, tmp_path, monkeypatch, always_checked):
    output = rebuild(tmp_path / "bundle", codec="none")
    before = contents(tmp_path)
    wrong = DEFINITIONS._replace(matvec=lambda *inputs, **options: 1.001 * DEFINITIONS.matvec(*inputs, **options))
    monkeypatch.setattr(assembly, "eager_executor", partial(eager_executor, ops=wrong))
    for path in (output, tmp_path / "other"):
        with pytest.raises(framekiln.Error, match=r"logits \(batch 1\).*No bundle was written"):
            rebuild(path)
    assert contents(tmp_path) == before
    assert list(tmp_path.iterdir()) == [output]
    monkeypatch.undo()
    assert framekiln.inspect(rebuild(output))["codec"]["sample_rate"] == 2400


def test_an_interrupted_build_leaves_nothing(rebuild, tmp_path):
    def interrupt(line):
        if line.startswith("Check"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rebuild(tmp_path / "a" / "bundle", progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_a_compiler_failure_is_reported(cpu_nano, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    program = msgspec.structs.replace(cpu_nano.manifest.plan.programs["embed"], kind="Absent")
    with pytest.raises(framekiln.Error, match="Compiling embed failed: KeyError: 'Absent'"):
        list(compile_all({tmp_path / "embed.pt2": Job(program, None, "inductor", "cpu")}))


def test_building_replaces_only_a_bundle(rebuild, cpu_bundle, tmp_path):
    shutil.copytree(cpu_bundle, tmp_path / "bundle")
    (tmp_path / "site").mkdir()
    for name in ("bundle/notes.txt", "site/manifest.json", "file"):
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    for output, message in (("bundle", "holds notes.txt"), ("site", "not a bundle"), ("file", "not a bundle")):
        with pytest.raises(framekiln.Error, match=message):
            rebuild(tmp_path / output)
    with pytest.raises(framekiln.Error, match="Cannot write"):
        rebuild(tmp_path / "file" / "bundle")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"device": "tpu"}, "Unknown device"),
        ({"backend": "tvm"}, "Unknown back end"),
        ({"batch": [1, 0]}, "batch size"),
        ({"context": 10**6}, "32768 positions"),
        ({"pin": {"topk": 3}}, "Did you mean 'top_k'"),
        ({"pin": {"top_p": 3}}, "top_p must be"),
    ],
)
def test_bad_options(rebuild, tmp_path, options, message):
    with pytest.raises(framekiln.Error, match=message):
        rebuild(tmp_path / "bundle", **options)
    assert not list(tmp_path.iterdir())


def test_an_unfit_machine(rebuild, tmp_path, monkeypatch, no_compiler):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(framekiln.Error, match="no GPU"):
        rebuild(tmp_path / "bundle", device="cuda")
    with pytest.raises(framekiln.Error, match=r"C\+\+ compiler"):
        rebuild(tmp_path / "bundle")
    assert not list(tmp_path.iterdir())

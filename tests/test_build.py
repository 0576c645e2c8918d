"""Building, keys, and what is refused before native code loads."""

import json
import shutil

import msgspec
import pytest
import torch
from support import NANO, TEXT, edited_bundle, edited_checkpoint

import framekiln
from framekiln.aot import verify as verifying
from framekiln.aot.eager import eager_executor
from framekiln.aot.pool import compile_all
from framekiln.aot.worker import Job
from framekiln.artifacts.keys import artifact_key, source_digest
from framekiln.artifacts.store import Store
from framekiln.kernels.ops import DEFINITIONS


@pytest.fixture
def rebuild(cpu_bundle, nano_options):
    """Builds from programs that are already in the store."""
    return lambda output, model=NANO / "checkpoint", **options: framekiln.build(
        model, output, **nano_options | {"device": "cpu", "batch": 1} | options
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_other_weights_reuse_the_programs(rebuild, cpu_nano, tmp_path):
    tuned = edited_checkpoint(
        NANO / "checkpoint-safetensors", tmp_path / "tuned", tensors=lambda t: t["transformer.ln_f.weight"].neg_()
    )
    lines = []
    model = framekiln.load(rebuild(tmp_path / "bundle", tuned, progress=lines.append))
    assert "Compiling 0 programs; 12 more are in the store" in lines
    assert all(check.passed for check in model.manifest.verification)
    assert {artifact.key for artifact in model.manifest.artifacts} < {item.key for item in cpu_nano.manifest.artifacts}
    settings = {"seed": 0, "min_frames": 4, "max_frames": 4}
    assert not torch.equal(model.generate(TEXT, **settings).codes, cpu_nano.generate(TEXT, **settings).codes)


def test_random_weights_never_stop(rebuild, tmp_path):
    model = framekiln.load(rebuild(tmp_path / "bundle", random_weights=True, codec="none"))
    output = model.generate(TEXT, stop_temperature=1000, max_frames=40)
    assert (output.codes.shape, output.finish_reason) == ((40, 6), "length")
    with pytest.raises(framekiln.Error, match="--codec none"):
        model.speak(TEXT)


def test_what_a_key_depends_on(cpu_nano):
    manifest, change = cpu_nano.manifest, msgspec.structs.replace
    program, target, tools = manifest.plan.programs["code.head"], manifest.target, {"c++": "12"}
    inputs = program.inputs
    keys = [
        artifact_key(program, 1, target, tools),
        artifact_key(program, 2, target, tools),
        artifact_key(program, 1, change(target, torch="9.9"), tools),
        artifact_key(program, 1, target, {"c++": "13"}),
        artifact_key(change(program, config=program.config | {"pinned": {"top_k": 5.0}}), 1, target, tools),
        artifact_key(
            change(program, inputs=inputs | {"head": change(inputs["head"], shape=(9, 64))}), 1, target, tools
        ),
        artifact_key(
            change(program, inputs=inputs | {"head": change(inputs["head"], dtype="float16")}), 1, target, tools
        ),
        artifact_key(change(program, inputs=dict(reversed(inputs.items()))), 1, target, tools),
    ]
    assert len(set(keys)) == len(keys)


def test_comments_are_no_part_of_a_source_digest(tmp_path):
    sources = [
        "def f(x):\n    return x + 1\n",
        'def f(x):\n    """Doc."""\n    return x+1  # one\n',
        "def f(x): return x + 2",
    ]
    for index, source in enumerate(sources):
        (tmp_path / f"{index}.py").write_text(source)
    plain, commented, changed = (source_digest([tmp_path / f"{index}.py"]) for index in range(3))
    assert plain == commented != changed


def test_the_store_passes_over_a_damaged_entry(tmp_path):
    store, file = Store(tmp_path / "store"), tmp_path / "program"
    file.write_bytes(b"code")
    store.put("key", file)
    assert store.get("key").read_bytes() == b"code"
    store.get("key").write_bytes(b"cod")
    assert store.get("key") is None


def test_a_failed_check_leaves_the_old_bundle(rebuild, tmp_path, monkeypatch):
    output = rebuild(tmp_path / "bundle", codec="none")
    before = contents(tmp_path)
    wrong = DEFINITIONS._replace(matvec=lambda *inputs, **options: 1.001 * DEFINITIONS.matvec(*inputs, **options))
    monkeypatch.setattr(verifying, "eager_executor", lambda *arguments: eager_executor(*arguments, wrong))
    for path in (output, tmp_path / "other"):
        with pytest.raises(framekiln.Error, match=r"logits, batch 1.*No bundle was written"):
            rebuild(path)
    assert contents(tmp_path) == before
    assert list(tmp_path.iterdir()) == [output]
    monkeypatch.undo()
    assert framekiln.inspect(rebuild(output))["codec"]["sample_rate"] == 2400


def without_top_p(logits, controls, *rest):
    return DEFINITIONS.sample(logits, controls.index_fill(1, torch.tensor([2]), 1.0), *rest)


def wider_window(*inputs, window=None, **options):
    return DEFINITIONS.attend(*inputs, window=None if window is None else window + 1, **options)


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        ({}, []),
        ({"sample": without_top_p}, ["sampler, batch 1"]),
        ({"attend": wider_window}, ["codec audio", "codec latents"]),
    ],
)
def test_verification_names_a_wrong_kernel(cpu_nano, fault, failed):
    executor = cpu_nano._executor
    faulty = eager_executor(executor.plan, executor.device, executor.weight, DEFINITIONS._replace(**fault))
    checks = verifying.compare_with_eager(faulty, [1])
    assert [check.name for check in checks if not check.passed] == failed


def test_an_interrupted_build_leaves_nothing(rebuild, tmp_path):
    def interrupt(line):
        if line.startswith("Checking"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rebuild(tmp_path / "a" / "bundle", progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_a_compiler_failure_is_reported(cpu_nano, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    program = msgspec.structs.replace(cpu_nano.manifest.plan.programs["embed"], kind="Absent")
    with pytest.raises(framekiln.Error, match="Compiling embed failed: KeyError: 'Absent'"):
        list(compile_all({"embed": Job(program, None, "cpu", str(tmp_path / "out.pt2"))}, "cpu"))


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


def test_an_unfit_machine(rebuild, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(framekiln.Error, match="no GPU"):
        rebuild(tmp_path / "bundle", device="cuda")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(framekiln.Error, match=r"C\+\+ compiler"):
        rebuild(tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format=99), "format 99"),
        (lambda m: m.pop("plan"), "damaged"),
        (lambda m: m["target"].update(torch="1.13.0"), "torch 1.13"),
        (lambda m: m["target"].update(machine="riscv64"), "riscv64"),
        (lambda m: m["target"]["cpu_features"].append("avx9000"), "avx9000"),
        (lambda m: m["artifacts"][0].update(file="../program.pt2"), "not a file of the bundle"),
    ],
)
def test_a_mismatch_is_refused_before_native_code_loads(cpu_bundle, tmp_path, monkeypatch, edit, message):
    monkeypatch.delattr(torch._C._aoti, "AOTIModelPackageLoader")
    with pytest.raises(framekiln.Error, match=message):
        framekiln.load(edited_bundle(cpu_bundle, tmp_path / "bundle", edit))


def test_every_file_is_checked(cpu_bundle, tmp_path):
    bundle = shutil.copytree(cpu_bundle, tmp_path / "bundle")
    for name in json.loads((bundle / "manifest.json").read_text())["files"]:
        path = bundle / name
        good = path.read_bytes()
        path.write_bytes(good[:-1])
        with pytest.raises(framekiln.Error, match=path.name):
            framekiln.load(bundle)
        path.write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        with pytest.raises(framekiln.Error, match=f"{path.name} does not match its checksum"):
            framekiln.verify(bundle)
        path.write_bytes(good)

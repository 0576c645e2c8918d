"""Reading bundles: the stored format, damage, and what is refused before native code loads."""

import json
import shutil
from contextlib import suppress
from functools import reduce
from operator import getitem

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DOCS, FIXTURES, TEXT, edited_bundle

import framekiln
from framekiln.artifacts import bundle as bundles
from framekiln.artifacts import manifest as records
from framekiln.artifacts import target
from framekiln.artifacts.bundle import Bundle, write_manifest
from framekiln.artifacts.keys import artifact_key, facts_of

STORED = FIXTURES / "bundle-format-1"


@pytest.fixture
def no_native_code(monkeypatch):
    monkeypatch.delattr(torch._C._aoti, "AOTIModelPackageLoader")


def places(value, place=()):
    """The keys and indices that lead to each value of a JSON document."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield (*place, key)
        yield from places(value[key], (*place, key))


def test_a_stored_version_1_manifest_opens_whole(run):
    document = json.loads((STORED / "manifest.json").read_text())
    bundle = Bundle.open(STORED)
    bundle.check_intact()
    del document["checksum"]
    read = json.loads(msgspec.json.encode(bundle.manifest))
    for spec in read["plan"]["state"].values():  # what format 2 adds, and what it keeps elsewhere
        del spec["kind"]
    for artifact in read["builds"][0]["artifacts"]:
        read["builds"][0]["toolchains"][artifact["backend"]]["sources"] = artifact.pop("sources")
    assert read == document
    (build,), plan = bundle.manifest.builds, bundle.manifest.plan
    assert (plan.family, build.batches, build.sampling[-1]) == ("moss-tts-nano", (1, 3), {})
    assert all(artifact_key(facts_of(plan, build, artifact)) == artifact.key for artifact in build.artifacts)
    assert "code.head (batch 3, temperature=0)" in run("inspect", STORED).out


def test_the_specification_names_every_field():
    page = (DOCS / "bundle-format.md").read_text()
    fields = {name for record in records.Record.__subclasses__() for name in record.__struct_fields__}
    assert not [name for name in sorted(fields) if f"`{name}`" not in page]


@pytest.mark.parametrize("damage", ["truncated", "emptied", "flipped early", "flipped late", "missing"])
def test_every_file_is_checked(cpu_bundle, tmp_path, damage):
    bundle = shutil.copytree(cpu_bundle, tmp_path / "bundle")
    for path in [path for path in bundle.rglob("*") if path.is_file()]:
        good = path.read_bytes()
        at = 40 if damage == "flipped early" else len(good) - 9
        flipped = good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
        path.write_bytes({"truncated": good[:-2], "emptied": b""}.get(damage, flipped))
        if damage == "missing":
            path.unlink()
        for read in [framekiln.verify] + [framekiln.load] * (path.name != bundles.GOLDEN):  # which no request needs
            with pytest.raises(framekiln.Error, match=path.name):
                read(bundle)
        path.write_bytes(good)


def test_of_large_weights_load_checks_the_header_and_verify_the_rest(text_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "_HASHED_AT_LOAD", 0)
    path = shutil.copytree(text_bundle, tmp_path / "bundle") / bundles.WEIGHTS
    good = path.read_bytes()
    path.write_bytes(good.replace(b"backbone.0.up", b"backbone.9.up").replace(b"backbone.1.up", b"backbone.0.up"))
    with pytest.raises(framekiln.Error, match="checksum"):
        framekiln.load(path.parent)
    path.write_bytes(good[:-4] + bytes(4))
    framekiln.load(path.parent)
    with pytest.raises(framekiln.Error, match="checksum"):
        framekiln.verify(path.parent)


def test_every_wrong_field_is_refused(cpu_bundle, tmp_path, no_native_code):
    """A place stands for the others that differ from it by list indices and by routine, state or file names."""
    bundle = shutil.copytree(cpu_bundle, tmp_path / "bundle")
    text = (bundle / "manifest.json").read_text()
    named = ("programs", "routines", "state", "files", "inputs", "weights")
    kinds = {
        tuple(
            key
            for before, key in zip(("", *place), place, strict=False)
            if isinstance(key, str) and before not in named
        ): place
        for place in places(json.loads(text))
    }
    assert len(kinds) > 80
    for *parents, last in kinds.values():
        for wrong in ("near", "foreign", "absent"):
            document = json.loads(text)
            holder = reduce(getitem, parents, document)
            value = holder[last]
            if wrong == "absent":
                del holder[last]
            elif wrong == "near" and isinstance(value, bool | int | float | str):
                holder[last] = not value if isinstance(value, bool) else value + type(value)(1)
            else:
                holder[last] = [None]
            (bundle / "manifest.json").write_text(json.dumps(document))
            with pytest.raises(framekiln.Error):
                framekiln.load(bundle)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.update(signature="x"),
        lambda m: m["plan"]["programs"]["embed"].update(streams=2),
        lambda m: m["plan"].update(quantize="fp8"),
    ],
)
def test_what_a_later_release_wrote_asks_for_an_upgrade(tmp_path, edit):
    document = json.loads((STORED / "manifest.json").read_text())
    edit(document)
    (tmp_path / "manifest.json").write_text(json.dumps(document))
    with pytest.raises(framekiln.Error, match="is damaged"):  # since the checksum no longer holds
        framekiln.inspect(tmp_path)
    del document["checksum"]
    write_manifest(tmp_path, document)
    with pytest.raises(framekiln.Error, match="Upgrade framekiln") as refusal:
        framekiln.inspect(tmp_path)
    assert "damaged" not in str(refusal.value)


def test_the_state_of_format_1_gets_its_kinds():
    state = Bundle.open(STORED).manifest.plan.state
    kinds = {(name.partition(".")[0], spec.kind) for name, spec in state.items()}
    assert kinds == {("backbone", "growing"), ("local", "growing"), ("codec", "ring")}


def test_text_that_is_not_unicode_is_refused(tmp_path):
    document = json.loads((STORED / "manifest.json").read_text())
    del document["checksum"]
    write_manifest(tmp_path, document | {"source": "\ud800"})
    with pytest.raises(framekiln.Error, match="is damaged"):
        framekiln.inspect(tmp_path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**65) | st.floats() | st.sampled_from(["", "batch", "../x", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.data(), JSON)
def test_any_value_in_any_place_is_read_or_refused(tmp_path_factory, data, value):
    """The checksum is made to hold, so that the reader's own checks are what answers."""
    document, folder = json.loads((STORED / "manifest.json").read_text()), tmp_path_factory.getbasetemp()
    del document["checksum"]
    part = data.draw(st.sampled_from([(), ("builds",), ("plan", "decoder"), ("plan", "programs"), ("plan", "codec")]))
    *parents, last = data.draw(st.sampled_from(list(places(reduce(getitem, part, document), part))))
    reduce(getitem, parents, document)[last] = value
    write_manifest(folder, document)
    with suppress(framekiln.Error):
        assert all(".." not in name.split("/") for name in framekiln.inspect(folder)["files"])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(0, 2**20), st.binary(max_size=3), st.integers(0, 3))
def test_any_change_of_bytes_is_refused_or_means_the_same(tmp_path_factory, at, inserted, removed):
    good, folder = (STORED / "manifest.json").read_bytes(), tmp_path_factory.getbasetemp()
    at %= len(good)
    (folder / "manifest.json").write_bytes(good[:at] + inserted + good[at + removed :])
    with suppress(framekiln.Error):
        assert framekiln.inspect(folder) == framekiln.inspect(STORED)


def test_a_manifest_saved_on_windows_still_holds(cpu_bundle, tmp_path):
    path = shutil.copytree(cpu_bundle, tmp_path / "bundle") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), encoding="utf-8-sig", newline="\r\n")
    assert len(framekiln.load(path.parent).generate(TEXT, min_frames=2, max_frames=2).codes) == 2


def built_for(**facts):
    return lambda manifest: manifest["builds"][0]["target"].update(facts)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format=99), "format 99.*Upgrade"),
        (lambda m: m.pop("plan"), "damaged"),
        (built_for(torch="1.13.0"), "torch 1.13.*framekiln build"),
        (built_for(machine="riscv64"), "riscv64"),
        (built_for(system="Plan9"), "Plan9"),
        (built_for(cpu_features=["avx9000"]), "avx9000"),
        (lambda m: m["builds"][0]["backends"].update(inductor="0.1"), "inductor 0.1"),
        (lambda m: m["builds"][0]["backends"].update(tvm="1"), "'tvm', which this framekiln lacks"),
        (lambda m: m["builds"][0]["artifacts"].pop(), "lacks the artifact"),
        (lambda m: m["builds"][0]["artifacts"][0].update(file="../program.pt2"), "not a file of the bundle"),
        (lambda m: m["files"].update({"../outside": m["files"]["weights.safetensors"]}), "not a file of the bundle"),
        (lambda m: m["plan"]["prompt"].update(tokenizer_file="/tokenizer.json"), "not a file of the bundle"),
    ],
)
def test_a_mismatch_is_refused_before_native_code_loads(text_bundle, tmp_path, no_native_code, edit, message):
    with pytest.raises(framekiln.Error, match=message):
        framekiln.load(edited_bundle(text_bundle, tmp_path / "bundle", edit))


@pytest.mark.parametrize(
    ("capability", "toolkit", "driver", "reason"),
    [
        ((9, 0), "13.0", (13, 1), None),
        ((8, 0), "13.0", (13, 1), "for the GPU architecture sm_90, and this machine has sm_80"),
        ((9, 0), "12.8", (13, 1), "for a torch with CUDA 13, and this machine has 12"),
        ((9, 0), "13.0", (12, 9), "for a driver of CUDA 13.0 or later, and this machine's stops at 12.9"),
    ],
)
def test_gpu_code_needs_its_architecture_and_driver_and_no_cpu_feature(
    monkeypatch, capability, toolkit, driver, reason
):
    def pretend(capability, toolkit):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.version, "cuda", toolkit)

    pretend((9, 0), "13.0")
    built = target.this_machine(torch.device("cuda", 0))
    pretend(capability, toolkit)
    monkeypatch.setattr(target, "_driver", lambda: driver)
    monkeypatch.setattr(target, "_cpu_features", lambda: ())
    assert target.misfit(built, torch.device("cuda", 3)) == reason


def test_programs_are_added_for_a_machine_that_has_none(text_bundle, tmp_path, run):
    foreign = edited_bundle(text_bundle, tmp_path / "bundle", built_for(machine="riscv64"))
    before = framekiln.inspect(foreign)
    command = run("generate", foreign, "Hello", status=2).err.partition("run on it: framekiln ")[2]
    run(*command.split())
    after = framekiln.inspect(foreign)
    assert (after["builds"][0], after["files"]) == (before["builds"][0], before["files"])
    assert (
        run("generate", foreign, "Hello", "--max-tokens", 9).out
        == run("generate", text_bundle, "Hello", "--max-tokens", 9).out
    )

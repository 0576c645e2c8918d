"""What goes into a key, and the store that keeps programs by it."""

import importlib
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import pytest
import torch
from support import CODEC, NANO, contents, edited_checkpoint, keys_of

import framekiln
from framekiln.aot.backends import compiling, sources
from framekiln.aot.matrix import dry_run
from framekiln.aot.order import Order
from framekiln.artifacts.keys import artifact_key
from framekiln.artifacts.store import Store
from framekiln.artifacts.target import this_machine
from framekiln.kernels.ops import Ops, cuda_ops

PLAIN = NANO / "checkpoint-safetensors"
BASE = {"codec": CODEC / "checkpoint", "device": "cpu", "context": 256}


def planned(model=PLAIN, **options):
    """The key of each program."""
    orders = [Order.check(model, "never-written", **BASE | options)]
    return {item.artifact.partition(" ")[0]: item.key for item in dry_run(orders)}


@pytest.fixture(scope="module")
def base():
    return planned()


def changed(base, keys):
    return {name for name in base if keys.get(name) != base[name]}


def label(value):
    return ",".join(sorted(value))


HEADS = {"decision.head", "code.head"}
BLOCKS = {"backbone.prefill", "backbone.step", "local.step", "local.table_step"}


@pytest.mark.parametrize(
    ("options", "programs"),
    [
        ({"batch": 2}, BLOCKS - {"backbone.prefill"} | HEADS),
        ({"context": 128}, {"backbone.prefill", "backbone.step"}),
        ({"dtype": "bfloat16"}, {"embed", "backbone.norm"} | BLOCKS | HEADS),
        ({"quantize": "int8"}, BLOCKS | {"code.head"}),
        ({"pin": {"top_k": 5}}, {"code.head"}),
        ({"pin": {"stop_top_p": 0.5}}, {"decision.head"}),
        ({"pin": {"temperature": 0}}, HEADS),
    ],
    ids=label,
)
def test_an_option_changes_the_keys_of_the_programs_that_it_reaches(base, options, programs):
    assert changed(base, planned(**options)) == programs


def test_a_pinned_value_counts():
    assert changed(planned(pin={"top_k": 5}), planned(pin={"top_k": 6})) == {"code.head"}


@pytest.mark.parametrize(
    ("config", "programs"),
    [
        ({"n_inner": 96}, BLOCKS),
        ({"layer_norm_epsilon": 1e-3}, {"backbone.norm"} | BLOCKS | HEADS),
        ({"activation_function": "silu"}, BLOCKS),
        ({"n_layer": 5, "rope_base": 123.0}, set()),  # layers share a program, and the frequencies are a weight
    ],
    ids=label,
)
def test_the_config_changes_keys(base, tmp_path, config, programs):
    model = edited_checkpoint(PLAIN, tmp_path / "model", lambda c: c["gpt2_config"].update(config))
    assert changed(base, planned(model, random_weights=True)) == programs  # its tensors no longer fit


@pytest.mark.parametrize(
    "fact",
    [
        {"torch": "9.9.0"},
        {"system": "Plan9"},
        {"machine": "riscv64"},
        {"cpu_features": ("sse",)},
        {"gpu_arch": "sm_90"},
        {"cuda": "13.0"},
    ],
    ids=label,
)
def test_the_target_changes_every_key(base, monkeypatch, fact):
    target = msgspec.structs.replace(this_machine(torch.device("cpu")), **fact)
    monkeypatch.setattr(compiling, "this_machine", lambda _: target)
    assert changed(base, planned()) == set(base)


def test_the_compiler_changes_every_key(base, tmp_path, monkeypatch):
    (tmp_path / "c++").write_text("#!/bin/sh\necho 'c++ 99.1'\n")
    (tmp_path / "c++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    assert changed(base, planned()) == set(base)


@pytest.fixture
def edit(monkeypatch, tmp_path):
    """`edit(module, change)` has keys read a changed copy of that module."""
    copies = {}
    source_file = sources.source_file
    monkeypatch.setattr(sources, "source_file", lambda module: copies.get(module) or source_file(module))

    def edit(module, change):
        original = source_file(f"framekiln.{module}").read_text()
        assert change(original) != original
        copies[f"framekiln.{module}"] = tmp_path / f"{module}.py"
        copies[f"framekiln.{module}"].write_text(change(original), newline="\r\n")

    return edit


@pytest.mark.parametrize(
    ("module", "old", "new", "programs"),
    [
        ("kernels.sampling.sampler", "MIN_TEMPERATURE = 1e-30", "MIN_TEMPERATURE = 1e-20", HEADS),
        ("kernels.cpu", "math.gcd(weight.shape[0], 4)", "1", BLOCKS - {"backbone.prefill"} | HEADS),
        ("kernels.recurrent.delta", "UNIT_EPS = ", "UNIT_EPS = 2 * ", set()),
        ("kernels.linear.matvec_triton", "tl.sum(", "tl.max(", set()),
        ("recipes.programs.transformer", ".float().sum(1)", ".float().mean(1)", {"embed", "codec.lookup"}),
        ("aot.backends.inductor", '"max_autotune": True', '"max_autotune": False', None),
    ],
)
def test_code_counts_for_the_programs_that_use_it_and_comments_do_not(base, edit, module, old, new, programs):
    edit(module, lambda source: "# A remark.\n\n" + source.replace('"""', '"""Reworded. ', 1))
    assert planned() == base
    edit(module, lambda source: source.replace(old, new))
    assert changed(base, planned()) == (set(base) if programs is None else programs)


def test_a_triton_helper_counts_for_the_operators_that_reach_it(edit):
    def digests():
        return {op: sources.source_digest([cuda_ops], set(Ops._fields) - {op}) for op in Ops._fields}

    before = digests()
    edit("kernels.linear.epilogue_triton", lambda source: source.replace("0.044715", "0.045"))
    assert changed(before, digests()) == {"matvec", "matmul_invariant", "matmul_rows", "matmul_packed"}


def test_a_digest_follows_imports_wherever_the_code_lies(tmp_path, monkeypatch):
    def digest(package, **files):
        (tmp_path / package).mkdir()
        for name, text in files.items():
            (tmp_path / package / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        return sources.source_digest([importlib.import_module(f"{package}.root").run])

    monkeypatch.syspath_prepend(tmp_path)
    run = "def run():\n    return gain()\n"
    gain = "STEP = 2\ndef gain():\n    return STEP\n"
    together = digest("together", root=gain + run)
    assert digest("apart", root="from .far import gain\n" + run, far=gain + "OTHER = 1\n") == together
    assert digest("edited", root="from .far import gain\n" + run, far=gain.replace("2", "3")) != together
    assert digest("rebound", root="from .far import gain\n" + run, far=gain + "STEP += 1\n") != together
    with pytest.raises(framekiln.Error, match="Import each name"):
        digest("starred", root="from .far import *\n" + run, far=gain)


def test_weights_paths_and_time_change_no_key(base, cpu_bundle, tmp_path, monkeypatch):
    model = edited_checkpoint(PLAIN, tmp_path / "other name", tensors=lambda t: t["transformer.ln_f.weight"].neg_())
    os.utime(model / "config.json", (0, 0))
    monkeypatch.chdir(tmp_path)
    later = time.time() + 10**8
    monkeypatch.setattr(time, "time", lambda: later)
    keys = keys_of(framekiln.build("other name", "elsewhere", **BASE))
    assert set(keys.values()) == set(base.values()) < set(keys_of(cpu_bundle).values())


def test_a_repeated_build_compiles_and_checks_nothing(text_checkpoint, text_bundle, tmp_path, monkeypatch):
    monkeypatch.delattr("framekiln.aot.backends.pool._Worker")
    monkeypatch.delattr(torch._C._aoti, "AOTIModelPackageLoader")
    assert contents(framekiln.build(text_checkpoint, tmp_path / "again", device="cpu")) == contents(text_bundle)


def test_other_weights_or_another_framekiln_are_checked_again(
    text_checkpoint, text_bundle, store, tmp_path, monkeypatch
):
    monkeypatch.setenv(
        "FRAMEKILN_CACHE", str(shutil.copytree(store, tmp_path / "store", ignore=shutil.ignore_patterns(".*")))
    )

    def checked(model):
        lines = []
        framekiln.build(model, tmp_path / "bundle", device="cpu", progress=lines.append)
        return lines[-1].startswith("Checking")

    tuned = edited_checkpoint(
        text_checkpoint, tmp_path / text_checkpoint.name, tensors=lambda t: t["model.norm.weight"].mul_(3)
    )
    assert [checked(model) for model in (text_checkpoint, tuned, tuned)] == [False, True, False]
    monkeypatch.setattr("framekiln.aot.checks.verdicts._own_code", lambda: "edited")
    assert checked(tuned)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The default store, with three programs that were last used 0, 10 and 40 days ago."""
    monkeypatch.setenv("FRAMEKILN_CACHE", str(tmp_path / "store"))
    store = Store.default()
    for days in (0, 10, 40):
        store.put(f"aged.{days}", {"batch": str(days)}, bytes([days]) * 1000)
        for file in (store.root / artifact_key({"batch": str(days)})).iterdir():
            os.utime(file, (time.time() - days * 86400,) * 2)
    return store


def test_the_store_passes_over_a_damaged_entry(scratch):
    key = artifact_key({"batch": "10"})
    assert scratch.get(key) == bytes([10]) * 1000
    assert scratch.entries()[0].key == key
    next((scratch.root / key).glob("?" * 64)).write_bytes(b"cod")
    assert scratch.get(key) is None
    scratch.put("again", {"batch": "10"}, b"code")
    assert scratch.get(key) == b"code"


def test_writers_readers_and_pruners_share_a_store(scratch):
    facts, versions = {"batch": "1"}, [bytes([n]) * 100_000 for n in range(4)]

    def work(n):
        taken = []
        for _ in range(25):
            if n == 0:
                scratch.remove(artifact_key(facts))
            else:
                with suppress(framekiln.Error):  # pruned under its hands, which a build reports and goes on from
                    scratch.put("shared", facts, versions[n])
            taken += filter(None, [scratch.get(artifact_key(facts))])
        return taken

    with ThreadPoolExecutor(4) as pool:
        taken = [content for own in pool.map(work, range(4)) for content in own]
    assert taken
    assert set(taken) <= set(versions)


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ((), ["aged.0", "aged.10"]),
        (("--older-than", 5), ["aged.0"]),
        (("--max-size", "1.5K"), ["aged.0"]),
        (("--all",), []),
        (("--all", "--dry-run"), ["aged.0", "aged.10", "aged.40"]),
    ],
)
def test_pruning(run, scratch, options, left):
    (scratch.root / "notes.txt").write_text("not the store's")
    assert "aged.40" in run("cache", "list").out
    run("cache", "prune", *options)
    assert [entry["about"]["program"] for entry in json.loads(run("cache", "list", "--json").out)["entries"]] == left
    assert (scratch.root / "notes.txt").exists()


def test_bad_limits_prune_nothing(run, scratch):
    assert "500M" in run("cache", "prune", "--max-size", "lots", status=2).err
    assert "--older-than" in run("cache", "prune", "--older-than", -1, status=2).err
    assert len(scratch.entries()) == 3

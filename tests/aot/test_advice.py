"""The commands that errors suggest, run with --dry-run."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
from msgspec import structs
from support import CODEC, NANO, omnivoice

import framekiln
from framekiln.aot.assembly import new_manifest
from framekiln.aot.backends.compiling import plan_build
from framekiln.aot.order import Order
from framekiln.artifacts.bundle import Bundle
from framekiln.recipes.families import prepare
from framekiln.runtime.execution import loader
from framekiln.runtime.execution.variants import Variants


def outlined(model, limit, **options):
    """The bundle that a build would make, without its files, of a model with `limit` positions."""
    order = Order.check(model, "unused", device="cpu", **options)
    prepared = prepare(order.model, order.options, random_weights=order.random_weights, outline=True)
    plan = structs.replace(prepared.plan, decoder=structs.replace(prepared.plan.decoder, most_context=limit))
    build = plan_build(plan, torch.device("cpu"), order.backend or "inductor", order.batches or [1], order.sampling)
    manifest = new_manifest(replace(prepared, plan=plan), [build], random_weights=order.random_weights)
    return Bundle(order.output, manifest, "unused", False, None), build


def suggested(error):
    return [shlex.split(command)[1:] for command in str(error).partition(", or run: ")[2].split(" && ")]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (NANO / "checkpoint", {"codec": CODEC / "checkpoint", "backend": "onnx", "batch": [1, 2]}),
        (NANO / "checkpoint", {"only": "frame", "dtype": "bfloat16", "quantize": "int8", "pin": [{"top_k": 3}, {}]}),
        (omnivoice.CHECKPOINT, {}),
    ],
    ids=["onnx", "options", "a codec within the model"],
)
def test_a_larger_context_keeps_every_other_option(run, tmp_path, monkeypatch, model, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "MODEL").symlink_to(model)
    if "codec" in options:
        (tmp_path / "CODEC").symlink_to(options["codec"])
    variants = Variants.of(*outlined(model, 256, context=64, **options))
    (command,) = suggested(variants.too_long("Shorten it", 100))
    _, wanted = outlined(model, 256, context=128, **options)
    planned = json.loads(run(*command, "--dry-run", "--json").out)
    assert {(item["artifact"], item["key"]) for item in planned} == {(item.name, item.key) for item in wanted.artifacts}


def test_advice_stays_within_what_can_be_built():
    pins = [{"top_k": 3}, {"top_k": 4}]
    variants = Variants.of(*outlined(NANO / "checkpoint", 200, context=64, codec="none", pin=pins))
    rebuild, addition = suggested(variants.too_long("Shorten it", 150))
    assert rebuild[-4:] == ["--pin", "top_k=3", "--context", "200"]
    assert addition == ["build", "NEW_BUNDLE", "-o", "NEW_BUNDLE", "--device", "cpu", "--pin", "top_k=4"]
    assert str(variants.too_long("Shorten it", 201)) == "Shorten it."
    assert "framekiln build" not in str(variants.too_few_rows("hidden has 513 rows", 513))
    unknown_limit = Variants.of(*outlined(NANO / "checkpoint", 0, context=64, codec="none"))
    assert str(unknown_limit.too_long("Shorten it", 65)) == "Shorten it."


def test_the_working_folder_is_extended_into_a_copy(run, cpu_bundle, monkeypatch):
    monkeypatch.chdir(cpu_bundle)
    bundle = Bundle.open(".")
    refusal = Variants.of(bundle, bundle.manifest.builds[0]).too_few_rows("hidden has 5 rows", 5)
    assert "batch 5" in run(*shlex.split(str(refusal).partition("run: framekiln ")[2]), "--dry-run").out


def test_a_missing_library_is_not_asked_for_again(monkeypatch):
    def missing():
        raise framekiln.Error("Install it.")

    bundle, _ = outlined(NANO / "checkpoint", 0, context=64, codec="none", backend="onnx")
    monkeypatch.setitem(loader.BACKENDS, "onnx", loader.BACKENDS["onnx"]._replace(version=missing))
    with pytest.raises(framekiln.Error, match=r"--device cpu --backend inductor$"):
        loader.choose_build(bundle, "cpu")


def test_a_long_prompt_is_offered_no_more_than_the_model_has(run, cpu_nano, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "MODEL").symlink_to(NANO / "checkpoint")
    (tmp_path / "CODEC").symlink_to(CODEC / "checkpoint")
    limit = json.loads((NANO / "checkpoint" / "config.json").read_text())["gpt2_config"]["n_positions"]
    rows = torch.zeros((limit + 1, 7), dtype=torch.int64)
    with pytest.raises(framekiln.Error, match=f"--context {limit}$") as refusal:
        cpu_nano.generate(rows[:limit])
    run(*suggested(refusal.value)[0], "--dry-run")
    with pytest.raises(framekiln.Error, match=r"voice clip\.$"):
        cpu_nano.generate(rows)

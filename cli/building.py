"""`framekiln build` and `framekiln rebind`."""

import shlex
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from ..artifacts.errors import Error
from ..artifacts.manifest import Build
from ..artifacts.paths import user_path
from .shared import (
    Adapters,
    AsJson,
    BundlePath,
    Device,
    Expect,
    Recipe,
    Weights,
    note,
    numbers,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from ..aot.matrix import Planned

_OUTPUT = typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")


def build(
    model: Annotated[
        str,
        typer.Argument(metavar="[MODEL]", help="A hub id, a checkpoint's folder, a bundle to add to, or a kiln file."),
    ] = "kiln.toml",
    output: Annotated[Path | None, _OUTPUT] = None,
    codec: Annotated[str | None, typer.Option(help="A hub id, a folder or `none`. Default: the model's own.")] = None,
    adapter: Adapters = None,
    weights: Weights = None,
    recipe: Recipe = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N, or several with commas. Default: a GPU if there is one.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="GPU", help="Build for a GPU that need not be here: sm_89 or L4, or several with commas."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32 (default on a CPU), bfloat16 (on a GPU) or float16 (on one without).")
    ] = None,
    state_dtype: Annotated[
        str | None, typer.Option(help="Of a recurrent model's state: float32 (default), bfloat16 or float16.")
    ] = None,
    codec_dtype: Annotated[
        str | None,
        typer.Option(help="auto (default on a GPU), float32 (on a CPU, or with that --dtype), float16 or bfloat16."),
    ] = None,
    backend: Annotated[
        str | None, typer.Option(help="inductor (default), tensorrt, onnx, or auto for the fastest.")
    ] = None,
    batch: Annotated[str | None, typer.Option(help="Batch sizes to compile. Default: 1, or the model's own.")] = None,
    context: Annotated[
        int | None, typer.Option(help="Rows of prompt and output together. Default: the family's.")
    ] = None,
    pin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Compile a sampling setting in. `none` adds a variant that takes any settings."
        ),
    ] = None,
    quantize: Annotated[str | None, typer.Option(metavar="int8", help="Store the model's matrices in 8 bits.")] = None,
    only: Annotated[
        str | None, typer.Option(metavar="frame", help="Just hidden state to codes, with no backbone.")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Build a released model's shape, with no download.")
    ] = False,
    expect: Expect = None,
    jobs: Annotated[int | None, typer.Option(help="Compilers at a time. Default: what the machine allows.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would compile and why, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compile a model into a bundle, and check it against the eager model. With no MODEL, build kiln.toml."""
    options: dict[str, Any] = {
        "codec": codec,
        "adapter": adapter or None,
        "weights": weights,
        "recipe": recipe,
        "device": device,
        "target": target or None,
        "dtype": dtype,
        "state_dtype": state_dtype,
        "codec_dtype": codec_dtype,
        "backend": backend,
        "batch": None if batch is None else numbers("--batch", batch),
        "context": context,
        "pin": _sampling(pin) if pin else None,
        "quantize": quantize,
        "only": only,
        "expect": expect,
        "random_weights": random_weights or None,
    }
    from_file = model.lower().endswith(".toml") and not user_path(model).is_dir()
    given = [name for name, value in (options | {"output": output}).items() if value is not None]
    if from_file and given:
        raise Error(f"--{given[0].replace('_', '-')} goes with a MODEL. Name one, or set it in the kiln file {model}.")
    if not from_file and output is None:
        raise Error(f"Say where to write the bundle: framekiln build {shlex.quote(model)} -o BUNDLE")

    from ..aot import build as building
    from ..aot import matrix
    from ..aot.kiln_file import read_kiln_file
    from ..aot.order import Order

    orders = read_kiln_file(model) if output is None else [Order.check(model, output, **options)]
    if dry_run:
        (print_json if as_json else _print_plan)(matrix.dry_run(orders, note))
        return
    started = time.monotonic()
    results = matrix.run_builds(orders, note, jobs) if from_file else [building.run_build(orders[0], note, jobs)]
    _print_result(dict(results), "Built", time.monotonic() - started, as_json)


def rebind(
    bundle: BundlePath,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder, of the bundle's shape.")],
    output: Annotated[Path, _OUTPUT],
    codec: Annotated[str | None, typer.Option(help="A hub id or a folder. Default: keep the bundle's.")] = None,
    adapter: Adapters = None,
    weights: Weights = None,
    recipe: Recipe = None,
    device: Device = None,
    expect: Expect = None,
    as_json: AsJson = False,
) -> None:
    """Put a fine-tune's weights under a bundle's compiled programs, and check the result. Needs no compiler."""
    from ..aot.rebind import rebind as rebind_bundle

    parts: dict[str, Any] = {"codec": codec, "adapter": adapter, "weights": weights, "recipe": recipe}
    started = time.monotonic()
    output = rebind_bundle(bundle, model, output, device=device, expect=expect, progress=note, **parts)
    _print_result({output: {}}, "Rebound", time.monotonic() - started, as_json)


def _print_result(bundles: Mapping[Path, Mapping[str, str]], verb: str, seconds: float, as_json: bool) -> None:
    """Each bundle comes with where its artifacts came from, by key. Those not named were in a bundle already."""
    from ..artifacts.bundle import Bundle

    builds = [
        _describe_build(output, build, origins)
        for output, origins in bundles.items()
        for build in Bundle.open(output).manifest.builds
    ]
    names = list(map(str, bundles))
    if as_json:
        counts = Counter(origin for origins in bundles.values() for origin in origins.values())
        totals = {"compiled": counts["compiled"], "store_hits": counts["store"]}
        print_json({"bundles": names, "seconds": seconds, **totals, "builds": builds})
        return
    unchecked = dict.fromkeys(build["target"] for build in builds if not build["checked"])
    if unchecked:
        print(f"{verb} {', '.join(names)} in {seconds:.0f} s.")
        print(f"The programs for {', '.join(unchecked)} are unchecked: the first load there checks them.")
    else:
        print(f"{verb} and verified {', '.join(names)} in {seconds:.0f} s.")


def _describe_build(output: Path, build: Build, origins: Mapping[str, str]) -> dict[str, Any]:
    programs = [
        {"name": item.name, "backend": item.backend, "key": item.key, "origin": origins.get(item.key, "bundle")}
        for item in build.artifacts
    ]
    return {
        "bundle": str(output),
        "target": build.target.gpu_arch or build.target.device,
        "checked": build.checked,
        "checks": [msgspec.structs.asdict(check) | {"passed": check.passed} for check in build.verification],
        "programs": programs,
    }


def _print_plan(planned: list["Planned"]) -> None:
    for output in dict.fromkeys(item.output for item in planned):
        print(output)
        rows = [
            (item.artifact, item.device, "compile" if item.compiles else "reuse", item.why)
            for item in planned
            if item.output == output
        ]
        print_table(("Program", "Device", "Action", "Why"), rows)
        print()
    print(f"Would compile {sum(item.compiles for item in planned)} of {len(planned)} programs.")


def _sampling(texts: list[str]) -> list[dict[str, float]]:
    pins = dict(_pin(text) for text in texts if text != "none")
    if len(pins) < len(set(texts) - {"none"}):
        raise Error("--pin names one setting twice. For several variants, list presets in a kiln file.")
    return [pins, {}] if "none" in texts else [pins]


def _pin(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip().replace("-", "_"), float(value)
    except ValueError:
        raise Error(f"--pin takes NAME=VALUE with one number, such as temperature=0, not {text!r}.") from None

"""`framekiln verify`, `inspect` and `bench`."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from ..artifacts.manifest import Check
from .shared import AsJson, BundlePath, Device, note, print_json

if TYPE_CHECKING:
    from ..aot.bench import Report


def verify(bundle: BundlePath, device: Device = None, as_json: AsJson = False) -> None:
    """Check a bundle's checksums, and its compiled programs against the eager ones. Exits with 1 if they differ."""
    from ..aot import verify as verifying

    checks = verifying.verify(bundle, device)
    if as_json:
        rows = [msgspec.structs.asdict(check) | {"passed": check.passed} for check in checks]
        print_json({"passed": all(check.passed for check in checks), "checks": rows})
    else:
        print("Every file matches its checksum.")
        _print_checks(checks)
    verifying.require_passed(checks, "Do not deploy this bundle.")


def inspect(bundle: BundlePath, as_json: AsJson = False) -> None:
    """Describe a bundle, without loading its code."""
    from ..artifacts import bundle as bundles

    found = bundles.inspect(bundle)
    if as_json:
        print_json(found)
        return
    target, codec = found["target"], found["codec"]
    facts = {
        "Model": f"{found['source']} ({found['family']}{', random weights' if found['random_weights'] else ''})",
        "Built by": f"framekiln {found['framekiln']}, format {found['format']}",
        "Runs on": f"{target.get('gpu_arch', 'cpu')}, {target['system']} {target['machine']}, torch {target['torch']}",
        "Weights": found["dtype"] + (f", layers in {found['quantize']}" if found["quantize"] else ""),
        "Shape": f"context {found['context']}, batch {', '.join(map(str, found['batches']))}",
        "Parts": "the frame part only" if found["only"] else "the whole model",
        "Codec": f"{codec['source']}, {codec['sample_rate']} Hz, {codec['channels']} ch" if codec else "none",
        "Defaults": _pairs(found["defaults"]),
        "Pinned": _pairs(found["pinned"]) or "nothing: every sampling setting is an input",
        "Size": f"{sum(file['size'] for file in found['files'].values()) / 1e6:.1f} MB",
    }
    for name, value in facts.items():
        print(f"{name:<9} {value}")
    rows = [
        (item["program"], str(item["batch"] or "any"), item["backend"], item["key"][:16]) for item in found["artifacts"]
    ]
    _print_table(("Program", "Batch", "Back end", "Key"), rows)
    _print_checks(msgspec.convert(found["verification"], list[Check]))
    if found["unused_tensors"]:
        print("\nTensors of the checkpoint that were left out:", *found["unused_tensors"], sep="\n  ")


def bench(
    bundle: BundlePath,
    steps: Annotated[int | None, typer.Option(help="Frames or tokens to generate. Default: 125.")] = None,
    rows: Annotated[int | None, typer.Option(help="Prompt rows before them. Default: 300.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to repeat each measurement.")] = 2.0,
    baselines: Annotated[bool, typer.Option(help="Also time the eager programs.")] = True,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Time a bundle beside the eager programs."""
    from ..aot import bench as benching

    report = benching.bench(bundle, device, steps=steps, rows=rows, seconds=seconds, baselines=baselines, progress=note)
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _print_report(report: "Report") -> None:
    timings, work = report.timings, report.workload
    unit = "frame" if "frame part" in timings[0].stages_ms else "token"
    first = "audio" if timings[0].real_time_factor else unit
    print(f"{report.family}, {report.dtype}, on {report.hardware}, torch {report.torch}")
    print(f"{work.steps} {unit}s after {work.rows} prompt rows, one request, default sampling")
    figures: list[tuple[str, str, list[Any]]] = [
        (f"ms a {unit}", ".3f", [timing.step_ms for timing in timings]),
        ("real-time factor", ".4f", [timing.real_time_factor for timing in timings]),
        (f"first {first}, ms", ".1f", [timing.first_output_ms for timing in timings]),
        *((f"  {name}, ms", ".3f", [timing.stages_ms[name] for timing in timings]) for name in timings[0].stages_ms),
        ("peak memory, MB", ".0f", [timing.peak_memory_mb for timing in timings]),
        ("  weights and caches, MB", ".0f", [timing.resident_mb for timing in timings]),
        ("share of bandwidth", ".1%", [timing.bandwidth_share for timing in timings]),
    ]
    rows = [(name, *(format(value, form) for value in values)) for name, form, values in figures if None not in values]
    _print_table(("", *(timing.mode for timing in timings)), rows)
    print(f"\nA {unit} reads {report.weights_mb_a_step:.0f} MB of weights.")
    print(f"Floors at the measured {report.bandwidth_gb_s:.0f} GB/s: {_times(report.floors_ms)}.")
    if report.batches_ms:
        print(f"The bundle's {unit} with more rows: {_times(report.batches_ms)}.")
    if report.cold_start_s is not None:
        print(f"Cold start to first {first}: {report.cold_start_s:.2f} s.")


def _times(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f} ms" for name, value in values.items())


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _print_checks(checks: Iterable[Check]) -> None:
    rows = [
        (
            f"{check.name}: {check.measure}",
            "not finite" if check.error is None else f"{check.error:.2g}",
            "" if check.bound is None else f"{check.bound:g}",
            "FAILED" if not check.passed else "recorded" if check.bound is None else "passed",
        )
        for check in checks
    ]
    _print_table(("Check", "Found", "Bound", "Result"), rows)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*row)
    print()
    Console(markup=False, highlight=False).print(table)

"""`framekiln verify`, `inspect` and `bench`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from ..artifacts.errors import Error
from ..artifacts.manifest import Build, Check, spell_pins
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
    from ..aot.bench.concurrency import Load
    from ..aot.bench.report import Report


def verify(
    bundle: BundlePath,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also compare with this checkpoint's eager model.")
    ] = None,
    codec: Annotated[str | None, typer.Option(help="That model's codec. Default: the bundle's own.")] = None,
    adapter: Adapters = None,
    weights: Weights = None,
    recipe: Recipe = None,
    record: Annotated[
        bool, typer.Option("--record", help="If programs that were unchecked pass, mark them as checked in the bundle.")
    ] = False,
    device: Device = None,
    expect: Expect = None,
    as_json: AsJson = False,
) -> None:
    """Check a bundle's checksums, and replay its golden inputs on this machine. Exits with 1 if the outputs differ."""
    from ..aot import verify as verifying

    parts: dict[str, Any] = {"codec": codec, "adapter": adapter, "weights": weights, "recipe": recipe}
    checks = verifying.verify(bundle, device, against=against, expect=expect, record=record, **parts)
    if as_json:
        print_json({"passed": all(check.passed for check in checks), "checks": as_records(checks)})
    else:
        print("Every file matches its checksum.")
        _print_checks(checks)
    verifying.require_passed(checks, "Do not deploy this bundle.")


def inspect(bundle: BundlePath, expect: Expect = None, as_json: AsJson = False) -> None:
    """Describe a bundle, without loading its code."""
    from ..artifacts import bundle as bundles
    from ..artifacts.target import describe

    found = bundles.inspect(bundle, expect=expect)
    if as_json:
        print_json(found)
        return
    codec = found["codec"]
    facts = {
        "Model": f"{found['source']} ({found['family']}{', random weights' if found['random_weights'] else ''})",
        **({"File": found["weights_file"]} if found["weights_file"] else {}),
        **({"Adapters": ", ".join(map(_adapter_facts, found["adapters"]))} if found["adapters"] else {}),
        "Digest": found["digest"],
        "Built by": f"framekiln {found['framekiln']}, format {found['format']}",
        "Weights": found["dtype"] + (f", layers in {found['quantize']}" if found["quantize"] else ""),
        **({"State": found["state_dtype"]} if found["state_dtype"] else {}),
        "Context": found["context"],
        "Parts": "the frame part only" if found["only"] else "the whole model",
        "Codec": _codec_facts(codec, found["codec_dtype"]) if codec else "none",
        **({"Speakers": ", ".join(found["speakers"])} if found["speakers"] else {}),
        **({"Conditioning": f"{found['conditioning_size']} numbers"} if found["conditioning_size"] else {}),
        "Defaults": _pairs(found["defaults"]),
        "Size": f"{sum(file['size'] for file in found['files'].values()) / 1e6:.1f} MB",
    }
    _print_facts(facts)
    for fields in found["builds"]:
        del fields["checked"]
        build = msgspec.convert(fields, Build)
        print()
        sampling = " | ".join(", ".join(spell_pins(pins)) or "any" for pins in build.sampling)
        _print_facts(
            {"Runs on": describe(build.target), "Batch": ", ".join(map(str, build.batches)), "Sampling": sampling}
        )
        _print_artifacts(build)
        if build.verification:
            _print_checks(build.verification)
        if not build.checked:
            print(
                "\nUnchecked: these programs have not run with these weights. "
                "The first load on their target checks them; so does `framekiln verify`."
            )
    if found["unused_tensors"]:
        print("\nTensors of the checkpoint that were left out:", *found["unused_tensors"], sep="\n  ")


def bench(
    bundle: BundlePath,
    steps: Annotated[
        int | None, typer.Option(help="Frames or tokens to generate. Default: 125; OmniVoice, 150.")
    ] = None,
    rows: Annotated[
        int | None, typer.Option(help="Prompt rows before them. Default: 300. For OmniVoice, frames of voice: 100.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to repeat each measurement.")] = 2.0,
    baselines: Annotated[bool, typer.Option(help="Also time the eager programs.")] = True,
    concurrency: Annotated[
        str | None, typer.Option(metavar="N[,N...]", help="Time a server with this many streams instead.")
    ] = None,
    paced: Annotated[
        bool, typer.Option("--paced", help="With --concurrency: clients ask again only when the audio has played.")
    ] = False,
    new_voices: Annotated[
        float, typer.Option(metavar="SHARE", help="With --concurrency: of the requests, those that bring a new clip.")
    ] = 0.0,
    hang_ups: Annotated[
        float, typer.Option(metavar="SHARE", help="With --concurrency: those that leave after their first audio.")
    ] = 0.0,
    websocket: Annotated[
        bool, typer.Option("--websocket", help="With --concurrency: speak Cartesia's protocol instead of HTTP.")
    ] = False,
    device: Device = None,
    expect: Expect = None,
    as_json: AsJson = False,
) -> None:
    """Time a bundle beside the eager programs."""
    from ..aot.bench import run as benching
    from ..aot.bench.concurrency import bench_concurrency

    clients: dict[str, Any] = {"paced": paced, "new_voices": new_voices, "hang_ups": hang_ups, "websocket": websocket}
    if concurrency is not None:
        counts: Any = numbers("--concurrency", concurrency)
        loads = bench_concurrency(bundle, counts, device, steps=steps, expect=expect, progress=note, **clients)
        (print_json if as_json else _print_loads)(loads)
        return
    stray = next((name.replace("_", "-") for name, value in clients.items() if value), None)
    if stray:
        raise Error(f"--{stray} is about the clients of --concurrency. Give both, or neither.")

    report = benching.bench(
        bundle, device, steps=steps, rows=rows, seconds=seconds, baselines=baselines, expect=expect, progress=note
    )
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _adapter_facts(adapter: dict[str, Any]) -> str:
    return f"{adapter['source']} at {adapter['weight']:g} (sha256 {adapter['sha256'][:12]})"


def _codec_facts(codec: dict[str, Any], dtype: str) -> str:
    facts = f"{codec['source']}, {codec['sample_rate']} Hz, {codec['channels']} ch, {dtype}"
    ratio = codec.get("half_precision_db")
    return facts if ratio is None else f"{facts} (half precision measured {ratio} dB)"


def _print_artifacts(build: Build) -> None:
    timed = sorted({name for times in build.timings.values() for name in times})
    rows = []
    for artifact in build.artifacts:
        times = build.timings.get(artifact.name, {})
        figures = [f"{times[name]:.3f}" if name in times else "" for name in timed]
        rows.append((artifact.name, artifact.backend, artifact.key[:16], *figures))
    print_table(("Program", "Back end", "Key", *(f"{name}, ms" for name in timed)), rows)


def _print_report(report: "Report") -> None:
    timings = report.timings
    work = report.workload
    masked: list[Any] = [timing for timing in timings if hasattr(timing, "idle_memory_mb")]
    unit = "step" if masked else "frame" if "frame part" in timings[0].stages_ms else "token"
    first = "audio" if timings[0].real_time_factor else unit
    print(f"{report.family}, {report.dtype}, on {report.hardware}, torch {report.torch}")
    print(f"{work.steps} {'frame' if masked else unit}s after {work.rows} prompt rows, one request, default sampling")
    figures: list[tuple[str, str, list[Any]]] = [
        (f"ms a {unit}", ".3f", [timing.step_ms for timing in timings]),
        ("tokens a second", ",.1f", [1e3 / timing.step_ms if unit == "token" else None for timing in timings]),
        ("real-time factor", ".4f", [timing.real_time_factor for timing in timings]),
        *(
            (f"  at batch {size}", ".4f", [timing.batch_real_time_factors[size] for timing in masked])
            for size in (masked[0].batch_real_time_factors if masked else ())
        ),
        (f"first {first}, ms", ".1f", [timing.first_output_ms for timing in timings]),
        *((f"  {name}, ms", ".3f", [timing.stages_ms[name] for timing in timings]) for name in timings[0].stages_ms),
        ("peak memory, MB", ".0f", [timing.peak_memory_mb for timing in timings]),
        ("  weights and caches, MB", ".0f", [timing.resident_mb for timing in timings]),
        ("memory between requests, MB", ".0f", [getattr(timing, "idle_memory_mb", None) for timing in timings]),
        ("share of bandwidth", ".1%", [timing.bandwidth_share for timing in timings]),
    ]
    rows = [(name, *(format(value, form) for value in values)) for name, form, values in figures if None not in values]
    print_table(("", *(timing.mode for timing in timings)), rows)
    print(f"\nA {unit} reads {report.weights_mb_a_step:.0f} MB of weights.")
    print(f"Floors at the measured {report.bandwidth_gb_s:.0f} GB/s: {_times(report.floors_ms)}.")
    if report.batches_ms:
        print(f"The bundle's {unit} with more rows: {_times(report.batches_ms)}.")
    for name, peak in report.batches_peak_mb.items():
        size = int(name.removeprefix("batch "))
        eager = report.eager_batches_ms.get(name)
        rate = 1e3 * size / report.batches_ms[name]
        line = f"At {name}: {rate:,.0f} {unit}s a second, and a peak of {peak:,.0f} MB."
        if len(timings) > 1:  # the baselines were timed
            line += f" Eager: {1e3 * size / eager:,.0f} a second." if eager else " Eager does not fit in memory."
        print(line)
    if report.new_voice_ms:
        print(f"Encoding a new 10 s voice: {_times(report.new_voice_ms)}.")
    if report.cold_start_s is not None:
        print(f"Cold start to first {first}: {report.cold_start_s:.2f} s.")


def _print_loads(loads: list["Load"]) -> None:
    forms = ("d", ".3f", ".1f", ".1f", "d", ".1f", "d", ".1f")
    names = ("Streams", "Real-time factor", "First audio, ms", "p95", "Underruns", "Audio, s/s", "Refused", "New voice")
    shown = len(names) if any(load.new_voice_ms for load in loads) else -1
    rows = [list(map(_figure, vars(load).values(), forms))[:shown] for load in loads]
    print_table(names[:shown], rows)


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _times(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f} ms" for name, value in values.items())


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _print_facts(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        print(f"{name:<9} {value}")


def as_records(checks: Iterable[Check]) -> list[dict[str, Any]]:
    return [msgspec.structs.asdict(check) | {"passed": check.passed} for check in checks]


def _print_checks(checks: Iterable[Check]) -> None:
    from ..aot.comparison.summary import CHECK_COLUMNS, check_rows

    print_table(CHECK_COLUMNS, check_rows(checks))

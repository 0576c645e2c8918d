"""A masked model timed beside its eager programs: whole requests, alone and in batches, and each stage of one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, check_count
from ...artifacts.manifest import Plan
from ...runtime.execution.executor import Executor
from ...runtime.execution.loader import choose_build, compiled_executor
from ...runtime.execution.variants import Variants
from ...runtime.execution.weights import WeightReader
from ...runtime.families.omnivoice.intake import OmniVoiceIntake
from ...runtime.masked.engine import MaskedEngine, Run
from ...runtime.masked.settings import MaskedSettings
from ...runtime.model import Model
from .. import machine
from ..backends.compiling import Progress
from ..eager import eager_executor
from ..order import Device
from .first_output import TEXT, sample_voice
from .report import MaskedTiming, Report, Timing, Workload
from .timing import cold_start, hardware, median_ms, weight_bytes

_SECONDS = 6  # of speech
_STEP_ROWS = 160  # of the prompt, where a step is timed without one: a text and four seconds of voice


def bench_masked(
    bundle: Bundle,
    device: Device | None,
    steps: int | None,
    rows: int | None,
    seconds: float,
    baselines: bool,
    report: Progress,
) -> Report:
    """`steps` counts frames, as for the other families, and `rows` the frames of the voice."""
    plan = bundle.manifest.plan
    build, place = choose_build(bundle, device)
    frames = _frames(plan, steps)
    voice = sample_voice(plan)
    assert voice is not None
    if rows is not None:
        count = check_count("rows", rows, 1, plan.decoder.context)
        voice = replace(voice, codes=voice.codes[torch.arange(count) % len(voice.codes)])
    settings = {"voice": voice, "frames": frames, "seed": 0, "chunk_threshold": 86400}
    report("Measuring memory bandwidth and a cold start")
    bandwidth = machine.bandwidth(place)
    cold = cold_start(bundle, place)
    modes = ["bundle", "low memory", "eager + graph", "eager"] if place.type == "cuda" else ["bundle", "eager"]
    timings: list[Timing] = []
    for mode in (mode for mode in modes if baselines or not mode.startswith("eager")):
        report(f"Timing: {mode}")
        machine.reset_peak_memory(place)
        if mode.startswith("eager"):
            executor = eager_executor(plan, place, WeightReader(bundle, place), variants=Variants.of(bundle, build))
        else:
            executor = compiled_executor(bundle, build, place)
        model = Model(bundle, executor, graphs=mode != "eager", low_memory=mode == "low memory")
        traffic = weight_bytes(executor, "masked.pass", "masked.fill")
        run = _only_run(bundle, model, executor.variants, settings)
        timing = _time_requests(mode, model, executor.variants, settings, seconds, run.remaining, traffic / bandwidth)
        del model  # before another engine takes its memory
        timing.stages_ms.update(_time_stages(executor, run, seconds, graphed=mode in ("bundle", "eager + graph")))
        timings.append(timing)
        if mode == "bundle":
            larger = step_times(executor, seconds)
        del executor
    return Report(
        family=plan.family,
        dtype=plan.dtype + (f" with {plan.quantize} weights" if plan.quantize else ""),
        hardware=hardware(place),
        torch=str(torch.__version__),
        workload=Workload(frames, run.prompt_rows, seconds),
        bandwidth_gb_s=bandwidth / 1e9,
        weights_mb_a_step=traffic / 1e6,
        floors_ms={"step": 1e3 * traffic / bandwidth},
        batches_ms={name: time for name, time in larger.items() if name != "batch 1"},
        cold_start_s=cold,
        timings=timings,
    )


def _frames(plan: Plan, frames: int | None) -> int:
    context = plan.decoder.context
    masked = plan.decoder.masked
    assert masked is not None
    usual = min(_SECONDS * masked.frame_rate, max(1, context // 4))
    return usual if frames is None else check_count("steps", frames, 1, context)


def _only_run(bundle: Bundle, model: Model, variants: Variants, settings: dict[str, Any]) -> Run:
    """The benchmark's request, as the engine gets it."""
    prompt = bundle.manifest.plan.prompt
    assert prompt is not None
    (job,) = OmniVoiceIntake(bundle, prompt, variants).jobs(TEXT, settings, model.encode_voice)
    if len(job.prompts) > 1:
        raise Error("The benchmark's request does not fit this bundle's context whole. Lower --steps or --rows.")
    return job.next_run([])


def _time_requests(
    mode: str, model: Model, variants: Variants, settings: dict[str, Any], seconds: float, steps: int, floor: float
) -> MaskedTiming:
    """Whole requests, which each take `steps` steps of at least `floor` seconds."""
    plan = model.manifest.plan
    median = partial(median_ms, device=model.device, seconds=seconds)
    assert plan.decoder.masked is not None
    audio_ms = 1e3 * settings["frames"] / plan.decoder.masked.frame_rate
    spent = model.metrics.stage_seconds

    def requests(count: int, _: None = None, **changes: Any) -> None:
        for _index, result in model.as_completed([TEXT] * count, audio=bool(plan.codec), **settings | changes):
            if isinstance(result, Error):
                raise result

    requests(1, steps=1)  # warm-up
    spent.clear()
    before = model.metrics.finished.total()
    whole = median(partial(requests, 1))
    repeats = model.metrics.finished.total() - before
    stages = {f"{name}, a request": 1e3 * time / repeats for name, time in spent.items()}
    factors = {size: median(partial(requests, size)) / audio_ms / size for size in variants.batches if size > 1}
    memory = machine.peak_memory(model.device) / 1e6, model.resident_bytes / 1e6
    idle = machine.held_memory(model.device) / 1e6
    step_ms = stages["steps, a request"] / steps
    real_time = whole / audio_ms if plan.codec else None
    return MaskedTiming(mode, step_ms, real_time, whole, stages, *memory, 1e3 * floor / step_ms, factors, idle)


def _time_stages(executor: Executor, run: Run, seconds: float, *, graphed: bool) -> dict[str, float]:
    """The ms of each half of a step."""
    batch = max(executor.variants.batches)
    times = {}
    with executor.active():
        engine = MaskedEngine(executor, executor.graphs(graphed), batch, batch)
        step = engine.load([run])
        for name, stage in (("backbone", step.backbone), ("heads and selection", step.fill)):
            repeated = partial(_repeat, stage, engine.burst)
            times[f"{name}, a step"] = median_ms(repeated, executor.device, seconds / 2) / engine.burst
    return times


def _repeat(stage: Callable[[], object], calls: int, _: None) -> None:
    for _call in range(calls):
        stage()


def step_times(executor: Executor, seconds: float) -> dict[str, float]:
    """The ms of a step with each batch full, packing and read-back included."""
    plan = executor.plan
    batches = executor.variants.batches
    generator = torch.Generator().manual_seed(0)
    rows = (min(_STEP_ROWS, plan.decoder.context // 2),)
    prompt = torch.stack([torch.randint(size, rows, generator=generator) for size in plan.decoder.columns], dim=1)
    request = MaskedSettings.check(plan, {"seed": 0}).request(prompt, _frames(plan, None))
    times = {}

    def advance(runs: list[Run]) -> None:
        for batch in engine.batches(runs):
            engine.advance(batch, steps)

    with executor.active():
        engine = MaskedEngine(executor, executor.graphs(), max(batches), max(batches))
        steps = min(len(request.quotas), engine.burst)
        for size in batches:
            fresh = partial(lambda count: [Run(request) for _ in range(count)], size)
            times[f"batch {size}"] = median_ms(advance, executor.device, seconds, fresh) / steps
    return times

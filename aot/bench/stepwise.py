"""A stepwise model timed beside its eager programs: a step, each stage of one, and whole requests."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count

import torch

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, check_count
from ...artifacts.manifest import Plan
from ...runtime.audio import Audio
from ...runtime.codecs.kinds import open_codec
from ...runtime.codecs.protocol import Span
from ...runtime.execution.executor import Executor
from ...runtime.execution.graphs import Graphs
from ...runtime.execution.loader import choose_build, compiled_executor
from ...runtime.execution.variants import Variants
from ...runtime.execution.weights import WeightReader
from ...runtime.model import Model
from ...runtime.scheduling.pacing import POLL
from ...runtime.scheduling.requests import not_finite
from ...runtime.stepwise.engine import Engine, Run
from ...runtime.stepwise.settings import Settings
from ...runtime.stepwise.slots import Request
from .. import machine
from ..backends.compiling import Progress
from ..eager import eager_executor
from ..order import Device
from .first_output import TEXT, first_output, sample_voice
from .report import Report, Timing, Workload
from .timing import cold_start, hardware, median_ms, weight_bytes

_EAGER_STEPS = 8  # with a full bucket, where one can take most of a second
_CLIP_SECONDS = 10
_VOICE_RUNS = {"first": 0.0, "later": 0.2}  # the seconds for which each is repeated


def bench_stepwise(
    bundle: Bundle,
    device: Device | None,
    steps: int | None,
    rows: int | None,
    seconds: float,
    baselines: bool,
    report: Progress,
) -> Report:
    plan = bundle.manifest.plan
    work = _workload(plan, steps, rows, seconds)
    build, place = choose_build(bundle, device)
    variants = Variants.of(bundle, build)
    batches = build.batches
    report("Measuring memory bandwidth and a cold start")
    bandwidth = machine.bandwidth(place)
    cold = cold_start(bundle, place) if plan.decoder.backbone else None
    modes = ["bundle", "eager + graph", "eager"] if place.type == "cuda" else ["bundle", "eager"]
    timings = []
    peaks = dict[str, float]()
    eager = dict[str, float]()
    new_voice = dict[str, float]()
    wider = sorted({*batches} - {1})
    for mode in modes if baselines else modes[:1]:
        report(f"Timing: {mode}")
        machine.reset_peak_memory(place)
        if mode == "bundle":
            executor = compiled_executor(bundle, build, place)
        else:
            executor = eager_executor(plan, place, WeightReader(bundle, place), variants=variants)
        model = Model(bundle, executor, slots=1, graphs=mode != "eager")
        real_time, first = _time_requests(model, work)
        memory = machine.peak_memory(place) / 1e6, model.resident_bytes / 1e6
        if mode == "bundle" and plan.codec and plan.codec.encodes and plan.prompt:
            new_voice = _time_new_voices(model)
        del model
        with executor.active():
            step, stages = _time_stages(executor, executor.graphs(mode != "eager"), batches[0], work)
            if mode == "bundle":
                guided = bool(plan.decoder.frames)
                larger = _time_batches(executor, wider, work, guided=guided, peaks=peaks)
                traffic = _weight_bytes(executor)
            elif mode == "eager":
                eager = _time_eager_batches(executor, wider, work)
        timings.append(Timing(mode, step, real_time, first, stages, *memory, traffic["step"] * 1e3 / step / bandwidth))
        del executor
    return Report(
        family=plan.family,
        dtype=plan.dtype + (f" with {plan.quantize} weights" if plan.quantize else ""),
        hardware=hardware(place),
        torch=str(torch.__version__),
        workload=work,
        bandwidth_gb_s=bandwidth / 1e9,
        weights_mb_a_step=traffic["step"] / 1e6,
        floors_ms={name: 1e3 * size / bandwidth for name, size in traffic.items()},
        batches_ms=larger,
        cold_start_s=cold,
        timings=timings,
        batches_peak_mb=peaks,
        eager_batches_ms=eager,
        new_voice_ms=new_voice,
    )


def _workload(plan: Plan, steps: int | None, rows: int | None, seconds: float) -> Workload:
    context = plan.decoder.context
    steps = min(125, max(1, context // 4)) if steps is None else check_count("steps", steps, 1, context)
    room = context - steps + 1
    return Workload(steps, min(300, room) if rows is None else check_count("rows", rows, 1, room), seconds)


def _weight_bytes(executor: Executor) -> dict[str, int]:
    """What a step reads, and what its draws do."""
    plan = executor.plan
    read = partial(weight_bytes, executor)
    draws = read(*(channel.routine for channel in plan.decoder.channels))
    return {"step": read("backbone") + draws, _draws_stage(plan): draws}


def _draws_stage(plan: Plan) -> str:
    return "frame part" if plan.decoder.frames else "head"


def _time_requests(model: Model, work: Workload) -> tuple[float | None, float | None]:
    """The real-time factor and the time to first output, through the public calls."""
    if not model.manifest.plan.decoder.backbone:
        return None, None
    first_output(model)  # warm-up
    first = median_ms(lambda _: first_output(model), model.device, work.seconds)
    if model.manifest.plan.codec is None:
        return None, first
    voice = sample_voice(model.manifest.plan)
    spoken = []

    def speak(_: None) -> None:
        with closing(model.stream(TEXT, voice, seed=0, min_frames=work.steps, max_frames=work.steps)) as pieces:
            spoken.append(sum(piece.seconds for piece in pieces if isinstance(piece, Audio)))

    return median_ms(speak, model.device, work.seconds) / 1e3 / spoken[0], first


def _time_new_voices(model: Model) -> dict[str, float]:
    """`encode_voice` of clips that the model has not heard, after `load_encoder`, as in a server."""
    spec = model.manifest.plan.codec
    assert spec is not None
    frames = min(_CLIP_SECONDS * spec.sample_rate // spec.hop, max(1, model.manifest.plan.decoder.context // 2))
    generator = torch.Generator().manual_seed(0)
    model.load_encoder()

    def clip() -> tuple[torch.Tensor, int]:
        return 0.1 * torch.randn((spec.channels, frames * spec.hop), generator=generator), spec.sample_rate

    return {name: median_ms(model.encode_voice, model.device, seconds, clip) for name, seconds in _VOICE_RUNS.items()}


def _request(executor: Executor, work: Workload, *, guided: bool = False) -> Request:
    generator = torch.Generator().manual_seed(0)
    columns = executor.plan.decoder.columns
    prompts = [
        torch.stack([torch.randint(size, (work.rows,), generator=generator) for size in columns], dim=1)
        for _ in range(2 if guided else 1)
    ]
    settings = Settings.check(executor.plan, {"seed": 0} | ({"guidance": 2} if guided else {}), None, executor.variants)
    return replace(settings, max_steps=work.steps, min_steps=work.steps, stop_ids=frozenset()).request(*prompts)


def _engine(executor: Executor, graphs: Graphs, batch: int) -> Engine:
    engine = Engine(
        executor,
        graphs,
        replace(executor.variants, batches=[batch]),
        batch,
        512 if executor.plan.decoder.backbone else None,
    )
    engine.slots.hidden.normal_()
    return engine


def _time_step(engine: Engine, requests: list[Request], work: Workload) -> float:
    """A whole step of these requests together, read-back included."""

    def admit() -> list[Run]:
        return engine.admit_all(count(), requests)

    def finish(runs: list[Run]) -> None:
        while not any(run.finish_reason for run in runs):
            engine.advance(runs, POLL)
        if runs[0].finish_reason != "length":
            raise not_finite()

    return median_ms(finish, engine.slots.hidden.device, work.seconds, admit) / work.steps


def step_times(executor: Executor, seconds: float) -> dict[str, float]:
    """The ms of a step with each bucket full, on the benchmark's own workload but for fewer steps."""
    work = _workload(executor.plan, min(32, executor.plan.decoder.context // 2), None, seconds)
    with executor.active():
        return _time_batches(executor, executor.variants.batches, work, guided=False)


def _time_batches(
    executor: Executor,
    batches: Iterable[int],
    work: Workload,
    *,
    guided: bool,
    graphed: bool = True,
    peaks: dict[str, float] | None = None,
) -> dict[str, float]:
    """`peaks` takes the MB of memory that each needs."""
    times: dict[str, float] = {}
    for batch in batches:
        machine.reset_peak_memory(executor.device)
        engine = _engine(executor, executor.graphs(graphed), batch)
        if guided and not times:
            times["guided"] = _time_step(engine, [_request(executor, work, guided=True)], work)
        times[f"batch {batch}"] = _time_step(engine, [_request(executor, work)] * batch, work)
        if peaks is not None:
            peaks[f"batch {batch}"] = machine.peak_memory(executor.device) / 1e6
        del engine  # before the next one takes its memory
    return times


def _time_eager_batches(executor: Executor, batches: Iterable[int], work: Workload) -> dict[str, float]:
    """The definitions copy state that the kernels update in place, so a bucket that the bundle runs may not fit."""
    work = replace(work, steps=min(work.steps, _EAGER_STEPS))
    times = dict[str, float]()
    try:
        for batch in batches:
            times |= _time_batches(executor, [batch], work, guided=False, graphed=False)
    except (torch.OutOfMemoryError, Error) as error:
        if not any(isinstance(cause, torch.OutOfMemoryError) for cause in (error, error.__cause__)):
            raise
    return times


def _time_stages(executor: Executor, graphs: Graphs, batch: int, work: Workload) -> tuple[float, dict[str, float]]:
    """The time of a whole step, and of each stage by itself."""
    plan = executor.plan
    generator = torch.Generator().manual_seed(0)
    median = partial(median_ms, device=executor.device, seconds=work.seconds / 2)
    engine = _engine(executor, graphs, batch)
    request = _request(executor, work)

    def each(stage: Callable[[], object]) -> float:
        replay = graphs.capture(stage)
        calls = 20 if graphs.enabled else 1
        return median(lambda _: [replay() for _ in range(calls)]) / calls

    whole = _time_step(engine, [request], work)
    prefill = median(lambda _: engine.admit([0], request))
    step = engine.step_for([engine.admit([0], request)])
    row, positions = engine.slots.gather(step.batch)
    controls = engine.slots.controls_at(step.batch, positions)
    hidden = partial(step.hidden, row, positions, work.rows)
    stages = {"prefill": prefill, "backbone": each(hidden)} if plan.decoder.backbone else {}
    stages[_draws_stage(plan)] = each(partial(step.draw, hidden(), controls, request.depth))
    spec = plan.codec
    if spec:
        codec = open_codec(executor, spec, batch, graphs)
        codes = torch.randint(spec.codebook_size, (spec.max_chunk, spec.codebooks), generator=generator)
        stages["codec, first frame"] = median(lambda _: codec.decode_many([Span(0, 0, codes[:1])]))
        stages["codec, a frame"] = median(lambda _: codec.decode_many([Span(0, 0, codes)])) / len(codes)
    return whole, stages

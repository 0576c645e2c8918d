"""A bundle timed beside its eager programs, in one run."""

import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, check_count
from ..artifacts.manifest import Plan
from ..runtime.codec import CodecRunner
from ..runtime.engine import Engine
from ..runtime.executor import Executor
from ..runtime.graphs import Graphs
from ..runtime.loader import compiled_executor, weight_reader
from ..runtime.loops import POLL
from ..runtime.model import Model
from ..runtime.settings import Settings
from . import machine
from .eager import eager_executor
from .first_output import TEXT, first_output, sample_voice
from .pool import module_command

_MOST_REPEATS = 50


@dataclass(frozen=True)
class Workload:
    steps: int  # frames or tokens generated
    rows: int  # prompt rows before them
    seconds: float  # how long each figure is repeated for


@dataclass(frozen=True)
class Timing:
    """One way of running the model. Times are medians, in ms; a step is a frame or a token."""

    mode: str
    step_ms: float
    real_time_factor: float | None  # a whole `speak`: prompt, frames and codec
    first_output_ms: float  # to the first audio for an encoded voice, or to the first token
    stages_ms: dict[str, float]
    peak_memory_mb: float
    bandwidth_share: float  # weight bytes a step over step time, as a share of the measured bandwidth


@dataclass(frozen=True)
class Report:
    family: str
    dtype: str
    hardware: str
    torch: str
    workload: Workload
    bandwidth_gb_s: float
    weights_mb_a_step: float
    cold_start_s: float  # in a new process, from after `import torch` and CUDA start-up to the first output
    timings: list[Timing]


def bench(
    bundle: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    steps: int | None = None,
    rows: int | None = None,
    seconds: float = 2.0,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Time one request with the default sampling and its stop suppressed: `steps` steps after `rows` prompt rows."""
    report, opened = progress or (lambda _: None), Bundle.open(bundle)
    plan = opened.manifest.plan
    work = _workload(plan, steps, rows, seconds)
    compiled = compiled_executor(opened, device)
    place, traffic = compiled.device, _weight_bytes(compiled)
    del compiled
    report("Measuring memory bandwidth and a cold start")
    bandwidth, cold = machine.bandwidth(place), _cold_start(opened.root, place)

    def eager() -> Executor:
        return eager_executor(plan, place, weight_reader(opened, place))

    modes: list[tuple[str, Callable[[], Executor], bool]] = [
        ("bundle", partial(compiled_executor, opened, place), True),
        ("eager", eager, False),
    ]
    if place.type == "cuda":
        modes.insert(1, ("eager + graph", eager, True))
    timings = []
    for mode, make, graphs in modes:
        report(f"Timing: {mode}")
        machine.reset_peak_memory(place)
        executor = make()
        real_time, first = _time_requests(Model(opened, executor, slots=1, graphs=graphs), work)
        peak = machine.peak_memory(place)
        with executor.active():
            step, stages = _time_stages(executor, Graphs(place, graphs), opened.manifest.batches[0], work)
        timings.append(Timing(mode, step, real_time, first, stages, peak / 1e6, traffic / (step / 1e3) / bandwidth))
        del executor
    hardware = f"{machine.describe(place)}, Python {platform.python_version()}"
    return Report(
        plan.family, plan.dtype, hardware, str(torch.__version__), work, bandwidth / 1e9, traffic / 1e6, cold, timings
    )


def _workload(plan: Plan, steps: int | None, rows: int | None, seconds: float) -> Workload:
    context = plan.decoder.context
    if not 0 <= seconds <= 3600:
        raise Error(f"seconds must be from 0 to 3600, not {seconds}.")
    steps = min(125, max(1, context // 4)) if steps is None else check_count("steps", steps, 1, context)
    room = context - steps + 1
    return Workload(steps, min(300, room) if rows is None else check_count("rows", rows, 1, room), seconds)


def _weight_bytes(executor: Executor) -> int:
    """What one step reads of the weights. Of a lookup table it reads next to nothing."""
    plan = executor.plan
    routines = ["backbone", *(channel.routine for channel in plan.decoder.channels)]
    return sum(
        executor.bound_weight(weight).nbytes
        for routine in routines
        for call in plan.routines[routine]
        for name, weight in call.weights.items()
        if name not in ("table", "feedback")
    )


def _cold_start(root: Path, device: torch.device) -> float:
    command, environment = module_command("first_output")
    done = subprocess.run([*command, str(root), str(device)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"The bundle did not run in a new process: {done.stderr.strip().rpartition(chr(10))[2]}")
    return float(done.stdout.split()[-1])


def _median_ms(
    run: Callable[[Any], object], device: torch.device, seconds: float, prepare: Callable[[], Any] = lambda: None
) -> float:
    """Time `run(prepare())` again and again for about `seconds`, and at least once."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (time.perf_counter() < deadline and len(times) < _MOST_REPEATS):
        prepared = prepare()
        machine.synchronize(device)
        started = time.perf_counter()
        run(prepared)
        machine.synchronize(device)
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def _time_requests(model: Model, work: Workload) -> tuple[float | None, float]:
    """The real-time factor and the time to first output, through the public calls."""
    first_output(model)  # warm-up
    first = _median_ms(lambda _: first_output(model), model.device, work.seconds)
    if model.manifest.plan.codec is None:
        return None, first
    voice, spoken = sample_voice(model), []

    def speak(_: None) -> None:
        with closing(model.stream(TEXT, voice, seed=0, min_frames=work.steps, max_frames=work.steps)) as pieces:
            spoken.append(sum(piece.seconds for piece in pieces))

    return _median_ms(speak, model.device, work.seconds) / 1e3 / spoken[0], first


def _time_stages(executor: Executor, graphs: Graphs, batch: int, work: Workload) -> tuple[float, dict[str, float]]:
    """The time of a whole step, read-back included, and of each stage by itself."""
    plan, decoder, device = executor.plan, executor.plan.decoder, executor.device
    median = partial(_median_ms, device=device, seconds=work.seconds)
    engine, generator = Engine(executor, graphs, [batch], 1, 512), torch.Generator().manual_seed(0)
    rows = torch.stack([torch.randint(size, (work.rows,), generator=generator) for size in decoder.columns], dim=1)
    settings = replace(Settings.check(plan, {"seed": 0}), max_steps=work.steps, min_steps=work.steps)
    request = replace(settings.request(rows), stop_ids=frozenset())

    def finish(run: Any) -> None:
        while run.finish_reason is None:
            engine.advance([run], POLL)

    def each(stage: Callable[[], object]) -> float:
        replay, calls = graphs.capture(stage), 20 if graphs.enabled else 1
        return median(lambda _: [replay() for _ in range(calls)], seconds=work.seconds / 2) / calls

    whole = median(finish, prepare=lambda: engine.admit(0, request)) / work.steps
    stages = {"prefill": median(lambda _: engine.admit(0, request), seconds=work.seconds / 2)}
    step = engine.steps[batch]
    row, positions, controls = engine.slots.gather(step.batch)
    backbone = partial(step.backbone, row, positions, work.rows)
    stages["backbone"] = each(backbone)
    stages["frame part" if decoder.frames else "head"] = each(partial(step.draw, backbone(), controls, request.depth))
    if spec := plan.codec:
        codec = CodecRunner(executor, spec, engine.state, graphs)
        codes = torch.randint(spec.codebook_size, (spec.max_chunk, spec.codebooks), generator=generator)
        stages["codec, first frame"] = median(lambda _: codec.decode(0, 0, codes[:1]), seconds=work.seconds / 2)
        stages["codec, a frame"] = median(lambda _: codec.decode(0, 0, codes), seconds=work.seconds / 2) / len(codes)
    return whole, stages

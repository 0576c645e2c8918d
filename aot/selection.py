"""`--backend auto`: of several builds for one device, the fastest form of each program, by measurement."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from ..artifacts.errors import Error
from ..artifacts.manifest import Build, Manifest
from ..runtime.execution.executor import Runner
from ..runtime.execution.graphs import Graphs
from ..runtime.execution.loader import load_programs
from .assembly import Assembly
from .backends.compiling import Progress, with_artifacts
from .bench.timing import median_ms
from .verify import require_passed

_CALLS = 48  # of each program: enough to pass through more weights than a processor's cache holds
_SECONDS = 0.3
Calls = dict[str, list[list[Tensor]]]


def fastest(
    assembly: Assembly, manifest: Manifest, candidates: Sequence[Build], device: torch.device, report: Progress
) -> Build:
    """Each candidate that passes its checks is timed on the same calls: the checks' first of each program."""
    bundle = assembly.bundle(structs.replace(manifest, builds=list(candidates)))
    calls = Calls()
    passed = []
    weight = None
    for build in candidates:
        try:
            programs = load_programs(bundle, build, device)
            recording = {name: partial(_record, calls.setdefault(name, []), run) for name, run in programs.items()}
            executor, checks = assembly.try_out(bundle, build, device, recording, weight, narrow=True)
            weight = executor.weight
            require_passed(checks, "Please report this.")
            passed.append((build, programs))
        except Error as error:
            if not passed and build is candidates[-1]:
                raise
            report(f"Passing over {' with '.join(build.backends)}. {error}")
    report("Timing each program")
    timings: dict[str, dict[str, float]] = {name: {} for name in calls}
    with executor.active():
        for build, programs in passed:
            for artifact in build.artifacts:
                graphs = Graphs(device, manifest.plan.programs[artifact.program].batched, build.overlapping)
                timings[artifact.name][artifact.backend] = _time(
                    programs[artifact.name], calls[artifact.name], graphs, device
                )
    return _best([build for build, _ in passed], timings)


def _record(calls: list[list[Tensor]], run: Runner, inputs: list[Tensor]) -> Sequence[Tensor]:
    if len(calls) < _CALLS and not (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        calls.append([tensor.clone() if tensor.dtype == torch.int64 else tensor for tensor in inputs])  # positions move
    return run(inputs)


def _time(run: Runner, calls: list[list[Tensor]], graphs: Graphs, device: torch.device) -> float:
    def repeat() -> None:
        for inputs in calls:
            run(inputs.copy())

    replay = graphs.capture(repeat)
    replay()
    return median_ms(lambda _: replay(), device, _SECONDS) / len(calls)


def _best(candidates: Sequence[Build], timings: Mapping[str, dict[str, float]]) -> Build:
    forms = {(artifact.name, artifact.backend): artifact for build in candidates for artifact in build.artifacts}
    chosen = [forms[name, min(times, key=times.__getitem__)] for name, times in timings.items()]
    return structs.replace(with_artifacts(candidates, chosen), timings=dict(timings))

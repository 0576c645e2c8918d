"""From a plan to its compiled programs: which artifacts a build has, and getting each from the store or a compiler."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from msgspec import structs

from ...artifacts.controls import check_pins
from ...artifacts.errors import Error
from ...artifacts.keys import Facts, artifact_key, facts_of, key_facts
from ...artifacts.manifest import Artifact, Build, Pins, Plan, Program
from ...artifacts.store import Store
from ...artifacts.target import ANY_CPU, gpu_target, this_machine
from ...kernels.ops import Ops
from ...recipes.programs import Definition, definition_of, trace
from ...runtime.execution import backends as running
from .pool import compile_all
from .registry import BACKENDS, DEFAULT, Backend, backend_for
from .sources import source_digest
from .worker import Job

Progress = Callable[[str], None]
Origins = dict[str, Literal["compiled", "store", "bundle"]]  # where each artifact came from, by its key


class Task(NamedTuple):
    """An artifact, with all that it takes to compile it."""

    artifact: Artifact
    facts: Facts
    job: Job


def plan_build(
    plan: Plan,
    device: torch.device,
    backend: str,
    batches: Iterable[int],
    sampling: Sequence[Pins],
    *,
    native: bool = False,
    target: str | None = None,
) -> Build:
    """The build that `backend` would make here. Nothing is compiled.

    It is for this machine if any of its programs is native code, or if `native` says so. With a `target`, it is
    for that GPU architecture instead.
    """
    batches = tuple(sorted(set(batches)))
    sampling = _variants(plan, sampling or [{}])
    forms = list(plan.forms(batches, sampling))
    names = [backend if BACKENDS[backend].takes(plan.programs[program]) else DEFAULT for program, _, _ in forms]
    backends = {name: backend_for(name, target) for name in names}
    if target:
        machine = gpu_target(target)
    else:
        machine = this_machine(device) if native or any(used.NATIVE for used in backends.values()) else ANY_CPU
    toolchains = {name: used.toolchain(device) for name, used in backends.items()}
    artifacts = []
    for name, (program, batch, pinned) in zip(names, forms, strict=True):
        sources = _sources(plan.programs[program], backends[name], device)
        toolchain = toolchains[name] | {"sources": sources}
        key = artifact_key(key_facts(plan.programs[program], batch, pinned, machine, toolchain))
        file = f"programs/{program}-{key[:16]}{backends[name].SUFFIX}"
        artifacts.append(Artifact(program, batch, name, key, file, pinned, sources=sources))
    versions = {name: running.BACKENDS[name].version() for name in backends}
    overlapping = tuple(kernel for used in backends.values() for kernel in used.overlapping(device))
    return Build(machine, batches, sampling, versions, toolchains, artifacts, overlapping)


def _sources(program: Program, backend: Backend, device: torch.device) -> str:
    """The digest of the program's definition, of the back end, and of its forms of the operators that are called."""
    # A definition's bases may lie in other packages than its own, and the digest follows each root's package.
    classes = [base for base in type(definition_of(program)).__mro__ if issubclass(base, Definition)]
    roots: list[Callable[..., object]] = [Program, *classes, *backend.sources(device)]
    return source_digest(roots, unused_ops=set(Ops._fields) - trace(program).ops)


def with_artifacts(builds: Sequence[Build], artifacts: list[Artifact]) -> Build:
    """One build from some artifacts of several that differ only in their back ends."""
    source = {name: build for build in builds for name in build.backends}
    used = dict.fromkeys(artifact.backend for artifact in artifacts)
    return structs.replace(
        builds[0],
        artifacts=artifacts,
        backends={name: source[name].backends[name] for name in used},
        toolchains={name: source[name].toolchains[name] for name in used},
        overlapping=tuple(dict.fromkeys(kernel for name in used for kernel in source[name].overlapping)),
    )


def _variants(plan: Plan, sampling: Sequence[Pins]) -> list[Pins]:
    """Each distinct set of pins, the most specialised first."""
    readable = {setting for program in plan.programs.values() for setting in program.pinnable}
    variants: list[Pins] = []
    for pins in sampling:
        read = {setting: value for setting, value in pins.items() if setting in readable}
        stray = [setting for setting in pins if setting not in check_pins(read)]
        if stray:  # which restores implied ones
            raise Error(f"This model has no use for {stray[0]}. Do not pin it.")
        if read not in variants:
            variants.append(read)
    return sorted(variants, key=lambda pins: -len(pins))


def tasks_of(plan: Plan, build: Build, device: torch.device, target: str | None = None) -> list[Task]:
    tasks = []
    for artifact in build.artifacts:
        program = plan.programs[artifact.program].pinned(artifact.pinned)
        job = Job(program, artifact.batch, artifact.backend, str(device), target)
        tasks.append(Task(artifact, facts_of(plan, build, artifact), job))
    return tasks


def obtain(tasks: Iterable[Task], root: Path, report: Progress, jobs: int | None = None) -> Origins:
    """Put each artifact's file under `root` if it is not there: from the store, or by compiling it into both."""
    store = Store.default()
    wanted = {root / task.artifact.file: task for task in tasks}
    (root / "programs").mkdir(exist_ok=True)
    origins: Origins = {}
    missing = {}
    for path, task in wanted.items():
        key = task.artifact.key
        if path.exists():
            origins[key] = "bundle"
        elif content := store.get(key):
            path.write_bytes(content)
            origins[key] = "store"
        else:
            missing[path] = task
            origins[key] = "compiled"
    report(f"Compiling {len(missing)} programs; {len(wanted) - len(missing)} more are compiled already")
    started = time.monotonic()
    with closing(compile_all({path: task.job for path, task in missing.items()}, jobs)) as finished:
        for count, path in enumerate(finished, start=1):
            artifact, facts, _ = missing[path]
            report(f"Compiled {count}/{len(missing)}: {artifact.name}, after {time.monotonic() - started:.0f} s")
            try:
                store.put(artifact.program, facts, path.read_bytes())
            except Error as error:
                report(f"Not kept for later builds. {error} FRAMEKILN_CACHE chooses the folder.")
    return origins

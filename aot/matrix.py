"""Several orders at once: what they would compile and why, and building them with all their compiles side by side."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error, check_count
from ..artifacts.keys import Facts, differences, facts_of
from ..artifacts.store import Store
from .backends.compiling import Origins, Progress, Task, obtain
from .backends.registry import AUTO
from .build import Built, check_machine, outline, run_build
from .kiln_file import read_kiln_file
from .order import Location, Order


@dataclass(frozen=True)
class Planned:
    """One artifact of a bundle that is yet to be built."""

    output: str
    artifact: str
    device: str
    key: str
    compiles: bool
    why: str


def build_all(file: Location = "kiln.toml", *, jobs: int | None = None, progress: Progress | None = None) -> list[Path]:
    """Build every bundle that a kiln file lists, and return their paths.

    Nothing is written unless the file and every config are sound. After that, a failure keeps the bundles before it.
    """
    return [built.output for built in run_builds(read_kiln_file(file), progress or (lambda _: None), jobs)]


def run_builds(orders: Sequence[Order], report: Progress, jobs: int | None = None) -> list[Built]:
    jobs = None if jobs is None else check_count("jobs", jobs, 1, 1024)
    early: Origins = {}
    if len(orders) > 1:
        store = Store.default()
        outlines = zip(orders, _outlines(orders, report), strict=True)
        tasks = {task.artifact.key: task for order, own in outlines for task in own if _can_share(order, task)}
        with tempfile.TemporaryDirectory(prefix="framekiln-") as scratch:
            early = obtain([task for key, task in tasks.items() if not store.has(key)], Path(scratch), report, jobs)
    results = []
    for count, order in enumerate(orders, start=1):  # one at a time, since each holds a model in memory
        report(f"Bundle {count}/{len(orders)}: {order.output}")
        output, origins = run_build(order, report, jobs)
        results.append(Built(output, {key: early.pop(key, origin) for key, origin in origins.items()}))
    return results


def _can_share(order: Order, task: Task) -> bool:
    """Whether it can compile with all the others, and not only in its own build.

    `auto` passes over a back end that fails, and a recipe's file is on the import path only during its own build.
    """
    in_recipe_file = order.options.recipe and ":" in task.job.program.kind
    return order.backend != AUTO and not in_recipe_file


def _outlines(orders: Sequence[Order], report: Progress) -> list[list[Task]]:
    """The tasks of each order. The machine is checked for all of them before the first config is downloaded."""
    for order in orders[1:]:
        check_machine(order)
    return [outline(order, partial(_about, report, order) if orders[1:] else report) for order in orders]


def _about(report: Progress, order: Order, line: str) -> None:
    report(f"{line} ({order.output})")


def dry_run(orders: Sequence[Order], report: Progress = lambda _: None) -> list[Planned]:
    store = Store.default()
    planned = []
    stored = [(entry.about.program, entry.about.facts) for entry in store.entries()]
    first: dict[str, Path] = {}
    for order, tasks in zip(orders, _outlines(orders, report), strict=True):
        held = _artifacts_of(order.model) if order.extends else {}
        known = [*held.values(), *_artifacts_of(order.output).values(), *stored]
        for task in tasks:
            key = task.artifact.key
            if key in held or store.has(key):
                compiles = False
                why = "in the bundle" if key in held else "in the store"
            elif key in first:
                compiles = False
                why = f"compiled for {first[key]}"
            else:
                compiles = True
                why = _why(task, known)
                first[key] = order.output
            device = task.job.target or task.job.device
            planned.append(Planned(str(order.output), task.artifact.name, device, key, compiles, why))
    return planned


def _artifacts_of(path: Location) -> dict[str, tuple[str, Facts]]:
    with suppress(Error):
        manifest = Bundle.open(Path(path)).manifest
        return {
            artifact.key: (artifact.program, facts_of(manifest.plan, build, artifact))
            for build in manifest.builds
            for artifact in build.artifacts
        }
    return {}


def _why(task: Task, known: list[tuple[str, Facts]]) -> str:
    """How it differs from the most similar program of its name that was compiled before."""
    changes = [differences(facts, task.facts) for program, facts in known if program == task.artifact.program]
    if not changes:
        return "new program"
    return f"changed: {'; '.join(nearest)}" if (nearest := min(changes, key=len)) else "no longer in the store"

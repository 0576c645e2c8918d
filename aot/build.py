"""The build: read a checkpoint or a bundle, compile what is missing, and write a checked bundle."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec import structs

from .. import __version__
from ..artifacts.atomic import new_folder
from ..artifacts.bundle import WEIGHTS, Bundle, check_replaceable
from ..artifacts.errors import Error, check_count
from ..artifacts.manifest import FORMAT, Build, Manifest, Pins, Plan, Target
from ..recipes.families import Prepared, prepare
from ..recipes.programs.traced import is_traced
from ..recipes.reading.unread import leaving_out
from ..runtime.execution.variants import MOST_STATE
from ..runtime.pipeline import check_prompts
from . import machine
from .assembly import Assembly, new_manifest
from .backends.compiling import Origins, Progress, Task, obtain, plan_build, tasks_of
from .backends.registry import AUTO, BACKENDS, DEFAULT, usable
from .backends.untuned import is_untuned
from .checks.verdicts import Verdict, recall, remember, verdict_facts
from .codec_dtype import measured, presumed
from .order import Adapters, Device, Location, Order
from .selection import fastest
from .targets.memory import describe_need
from .targets.places import Place, check_dtypes

Placed = dict[Place, list[Build]]  # more than one where they are to be measured against each other


class Built(NamedTuple):
    output: Path
    origins: Origins


def build(
    model: Location,
    output: Location,
    *,
    codec: Location | None = None,
    adapter: Adapters | None = None,
    weights: Location | None = None,
    recipe: Location | None = None,
    device: Device | Iterable[Device] | None = None,
    target: str | Iterable[str] | None = None,
    dtype: str | torch.dtype | None = None,
    state_dtype: str | torch.dtype | None = None,
    codec_dtype: str | torch.dtype | None = None,
    backend: str | None = None,
    batch: int | Iterable[int] | None = None,
    context: int | None = None,
    pin: Mapping[str, float] | Iterable[Mapping[str, float]] | None = None,
    quantize: str | None = None,
    only: str | None = None,
    random_weights: bool = False,
    expect: str | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Path:
    """Build `model`, a hub id or a folder, into the bundle `output`. On any failure `output` stays as it was.

    The device defaults to a GPU if there is one, and the dtype to bfloat16 on a GPU and float32 on a CPU. The codec's
    defaults to `auto` for a half-precision model on a GPU, and otherwise to float32. A list of `pin` dictionaries gives
    a sampling variant for each, and an empty one pins nothing. If `model` is a bundle, the output is that bundle with
    these devices, buckets and variants added. `jobs` is the number of compilers at a time. `progress` is called with a
    line of text at each step. `adapter` is one or several, each alone or in a pair with its weight.

    `target` names GPUs to build for without having them, such as `sm_89` or `L4`. Their programs are checked by the
    first `load` there. For a GPU that lacks bfloat16 the dtype defaults to float16. `expect` is the digest that a
    bundle must have to be added to.
    """
    dtypes = {"dtype": dtype, "state_dtype": state_dtype, "codec_dtype": codec_dtype}
    shape = {"batch": batch, "context": context, "pin": pin, "quantize": quantize, "only": only}
    parts = {"codec": codec, "adapter": adapter, "weights": weights, "recipe": recipe, "random_weights": random_weights}
    order = Order.check(
        model, output, device=device, target=target, backend=backend, expect=expect, **parts, **dtypes, **shape
    )
    return run_build(order, progress or _quiet, jobs).output


def _quiet(line: str) -> None:
    """A `Progress` that says nothing."""


def run_build(order: Order, report: Progress, jobs: int | None = None) -> Built:
    jobs = None if jobs is None else check_count("jobs", jobs, 1, 1024)
    check_replaceable(order.output)
    check_machine(order, report)
    return Built(order.output, (_extend if order.extends else _build)(order, report, jobs))


def check_machine(order: Order, report: Progress = _quiet) -> None:
    """Refuse an unfit machine or dtype before anything is downloaded. A bundle to add to says its own dtypes later."""
    options = order.options
    dtypes = {"--dtype": options.dtype, "--codec-dtype": order.codec_dtype, "--state-dtype": options.state_dtype}
    for place in [] if order.extends else order.places():
        check_dtypes(place, dtypes)
        backends = usable(order.backend or DEFAULT, place.device, options.dtype, options.quantize, place.target)
        for name, unfit in backends.items():
            if unfit:
                report(f"Not trying {name} on {place}. {unfit}")


def outline(order: Order, report: Progress = _quiet) -> list[Task]:
    """The artifacts that an order needs, found without reading weights or compiling."""
    check_replaceable(order.output)
    check_machine(order, report)
    if order.extends:
        bundle = Bundle.open(order.model, order.expect)
        bundle.check_intact()
        return _tasks(bundle.manifest.plan, _added_builds(order, bundle, report))
    prepared = _outline(order)
    report_reading(prepared, report)
    return _tasks(prepared.plan, _new_builds(order, prepared, report))


def _build(order: Order, report: Progress, jobs: int | None) -> Origins:
    report(f"Reading {order.model} with random weights" if order.random_weights else f"Reading {order.model}")
    if order.random_weights and any(Path(name or "-").is_dir() for name in (order.model, order.options.codec)):
        _outline(order)  # no file of weights bounds the sizes in such a config
    read = partial(prepare, order.model, random_weights=order.random_weights)
    prepared = read(order.options)
    _check_caches(prepared.plan)
    check_prompts(prepared.plan)
    report_reading(prepared, report)
    gpus = [place.device for place in order.places() if place.present and place.device.type == "cuda"]
    prepared = measured(prepared, order.codec_dtype, gpus[0] if gpus else torch.device("cpu"), report)
    placed = _new_builds(order, prepared, report)
    with new_folder(order.output, check_replaceable) as root:
        assembly = Assembly(root, report)
        assembly.add_files(prepared)
        with ThreadPoolExecutor(1) as writer:
            written = writer.submit(assembly.add_weights, prepared)
            origins = _obtain(prepared.plan, placed, root, report, jobs)
        written.result()
        candidates = [build for builds in placed.values() for build in builds]
        unchecked = assembly.bundle(new_manifest(prepared, candidates, random_weights=order.random_weights)).manifest
        facts = verdict_facts(unchecked)
        timed = len(candidates) > len(placed)
        if not timed and (verdict := recall(facts)):  # timings are taken afresh
            assembly.finish_as_before(unchecked, verdict)
            return origins
        exact = partial(read, replace(order.options, quantize=None, codec="none")) if order.options.quantize else None
        manifest = structs.replace(unchecked, builds=_chosen(assembly, unchecked, placed, report))
        manifest = assembly.finish(manifest, _devices(placed), exact)
        if not timed:
            added = {name: (root / name).read_bytes() for name in manifest.files.keys() - unchecked.files.keys()}
            remember(facts, Verdict(manifest.builds, added))
    return origins


def _extend(order: Order, report: Progress, jobs: int | None) -> Origins:
    """A plan describes its programs in full, so this needs no checkpoint."""
    report(f"Adding to {order.model}")
    bundle = Bundle.open(order.model, order.expect)
    bundle.check_intact()
    old = bundle.manifest
    placed = _added_builds(order, bundle, report)
    kept = [build for build in old.builds if all(build.target != builds[0].target for builds in placed.values())]
    recorded = {check.name: check for build in old.builds for check in build.verification if check.bound is None}
    with new_folder(order.output, check_replaceable) as root:
        assembly = Assembly(root, report)
        assembly.copy(bundle, old.files)
        origins = _obtain(old.plan, placed, root, report, jobs)
        builds = kept + _chosen(assembly, old, placed, report)
        manifest = structs.replace(old, format=FORMAT, framekiln=__version__, builds=builds)
        assembly.finish(manifest, _devices(placed, len(kept)), recorded=recorded.values())
    return origins


def _obtain(plan: Plan, placed: Placed, root: Path, report: Progress, jobs: int | None) -> Origins:
    """Of a place's candidates, any but the first that fails to compile is dropped from `placed`."""
    origins = obtain(_tasks(plan, {place: builds[:1] for place, builds in placed.items()}), root, report, jobs)
    for place, builds in placed.items():
        for other in builds[1:]:
            try:
                origins = obtain(tasks_of(plan, other, *place), root, report, jobs) | origins
            except Error as error:
                report(f"Passing over {' with '.join(other.backends)}. {error}")
                builds.remove(other)
    return origins


def _devices(placed: Placed, start: int = 0) -> dict[int, torch.device | None]:
    """Where each build can be checked, by its index in the manifest."""
    return {index: place.present for index, place in enumerate(placed, start)}


def _chosen(assembly: Assembly, manifest: Manifest, placed: Placed, report: Progress) -> list[Build]:
    return [
        fastest(assembly, manifest, builds, place.device, report) if builds[1:] else builds[0]
        for place, builds in placed.items()
    ]


def report_reading(prepared: Prepared, report: Progress) -> None:
    if prepared.plugin:
        report(f"Using the recipe {prepared.plugin}")
    for line in prepared.notes:
        report(line)
    if prepared.plan.unused:
        report(leaving_out(prepared.plan.unused))


def _outline(order: Order) -> Prepared:
    prepared = prepare(order.model, order.options, random_weights=order.random_weights, outline=True)
    prepared = presumed(prepared, order.codec_dtype)
    _check_caches(prepared.plan)
    check_prompts(prepared.plan)
    size = sum(weight.nbytes for weight in prepared.weights.values())
    if size > machine.memory():
        raise Error(
            f"The weights of {order.model} take {size / 1e9:,.1f} GB as {order.options.dtype}, and this machine has "
            f"{machine.memory() / 1e9:.1f} GB of memory. Check its config.json, or choose a smaller dtype."
        )
    return prepared


def _check_caches(plan: Plan) -> None:
    """Checking takes two slots at least, and kernels index a cache with 32 bits."""
    if any(math.prod(map(int, spec.shape[1:])) > MOST_STATE for spec in plan.state.values()):
        raise Error(f"A context of {plan.decoder.context} makes this model's caches too large. Choose a smaller one.")


def _new_builds(order: Order, prepared: Prepared, report: Progress) -> Placed:
    variants = (order.batches or prepared.batches, order.sampling)
    placed = {place: _candidates(prepared.plan, place, order.backend or DEFAULT, *variants) for place in order.places()}
    if order.backend in BACKENDS:
        for name, program in prepared.plan.programs.items():
            if is_traced(program) and not BACKENDS[order.backend].takes(program):
                report(f"The {order.backend} back end cannot take the module of {name}, so {DEFAULT} compiles it.")
    _report_memory(prepared.plan, placed, sum(weight.nbytes for weight in prepared.weights.values()), report)
    return placed


def _added_builds(order: Order, bundle: Bundle, report: Progress) -> Placed:
    """Each has the order's variants, and all that the bundle has for its kind of device; failing those, for any."""
    plan = bundle.manifest.plan
    builds = bundle.manifest.builds
    dtypes = {"--dtype": plan.dtype, "--state-dtype": plan.decoder.recurrent}
    dtypes["--codec-dtype"] = plan.codec.dtype if plan.codec else None
    placed = Placed()
    for place in order.places():
        check_dtypes(place, dtypes, of_bundle=True)
        same = [build for build in builds if build.target.device == place.device.type]
        batches = [size for build in same or builds for size in build.batches]
        sampling = [pins for build in same or builds for pins in build.sampling]
        backend = order.backend or (DEFAULT if place.target else _backend_of(same, place.machine))
        candidates = _candidates(plan, place, backend, (*batches, *order.batches), sampling + order.sampling)
        if not place.target or _improves(candidates[0], builds, report):
            placed[place] = candidates
    _report_memory(plan, placed, bundle.manifest.files[WEIGHTS].size, report)
    return placed


def _improves(untuned: Build, builds: list[Build], report: Progress) -> bool:
    """Whether it should replace the bundle's build for its target. A checked one stays if it lacks nothing."""
    old = next((build for build in builds if build.target == untuned.target and build.checked), None)
    if old is None:
        return True
    whole = old.batches == untuned.batches and all(pins in old.sampling for pins in untuned.sampling)
    if whole and (old.artifacts == untuned.artifacts or not is_untuned(old)):
        report(f"Keeping the bundle's checked programs for {old.target.gpu_arch}")
        return False
    if not is_untuned(old):
        report(f"warning: the programs that were tuned on {old.target.gpu_arch} give way to untuned ones.")
    return True


def _report_memory(plan: Plan, placed: Placed, weights: int, report: Progress) -> None:
    batches = [size for place, builds in placed.items() if place.device.type == "cuda" for size in builds[0].batches]
    if batches:
        report(describe_need(plan, weights, max(batches)))


def _backend_of(builds: list[Build], here: Target) -> str:
    """What this machine's build was made with, or else the newest."""
    if not builds:
        return DEFAULT
    near = max(reversed(builds), key=lambda build: build.target == here)
    return (
        AUTO if near.timings else next((name for name in near.backends if name in BACKENDS.keys() - {DEFAULT}), DEFAULT)
    )


def _candidates(plan: Plan, place: Place, backend: str, batches: Sequence[int], sampling: list[Pins]) -> list[Build]:
    if plan.decoder.recurrent and backend not in (DEFAULT, AUTO):
        raise Error(f"The {backend} back end cannot run the recurrent state of {plan.family}. Use --backend {DEFAULT}.")
    backend = DEFAULT if plan.decoder.recurrent else backend
    device, target = place
    names = [name for name, unfit in usable(backend, device, plan.dtype, plan.quantize, target).items() if not unfit]
    names = [name for name in names if any(map(BACKENDS[name].takes, plan.programs.values()))]
    if not names:
        raise Error(
            f"The {backend} back end takes none of the programs of {plan.family}. Build with --backend {DEFAULT}."
        )
    return [plan_build(plan, device, name, batches, sampling, native=len(names) > 1, target=target) for name in names]


def _tasks(plan: Plan, placed: Placed) -> list[Task]:
    return [task for place, builds in placed.items() for build in builds for task in tasks_of(plan, build, *place)]

"""A bundle's native code and weights, loaded with no compiler and no part of torch's compiler stack."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, MisfitError
from ...artifacts.manifest import Build, Pins, Plan, form_name
from ...artifacts.target import misfit, resolve_device, this_machine, vector_misfit
from ..first_check import require_checked
from .backends import BACKENDS
from .executor import Executor, Runner
from .graphs import buckets
from .variants import DEFAULT_BACKEND, Variants, extend_command
from .weights import WeightReader

_SHORTEST_SPAN = 256


def choose_build(bundle: Bundle, device: str | torch.device | None = None) -> tuple[Build, torch.device]:
    """The build to run here, and where, or a refusal. This comes before any native code loads.

    With no device named, a GPU comes first. Of several builds that fit, the one made for the most capable processor,
    and then the one added last.
    """
    builds = sorted(bundle.manifest.builds, key=lambda build: len(build.target.cpu_features))[::-1]
    kinds = {build.target.device for build in builds}
    usable = sorted(kinds - (set() if torch.cuda.is_available() else {"cuda"}), reverse=True) or ["cpu"]
    places = [resolve_device(name) for name in (usable if device is None else [device])]
    reasons = []
    for place in places:
        for build in [build for build in builds if build.target.device == place.type] or builds:
            reason = misfit(build.target, place) or _backend_misfit(build)
            if reason:
                reasons.append(reason)
                continue
            if place != places[0]:
                warnings.warn(f"Running on the CPU: the bundle's GPU code was built {reasons[0]}.", stacklevel=2)
            return build, place
    no_gpu = " (torch finds no GPU here)" if "cuda" in kinds and not torch.cuda.is_available() else ""
    command = extend_command(bundle, str(places[0]))
    if any(_lacks_library(build) for build in builds if build.target.device == places[0].type):
        command += f" --backend {DEFAULT_BACKEND}"  # or the build would ask for the same library
    architecture = this_machine(places[0]).gpu_arch
    elsewhere = f" (`--target {architecture}` can do it elsewhere)" if architecture else ""
    raise MisfitError(
        f"{bundle.name} was built {'; and '.join(dict.fromkeys(reasons))}{no_gpu}. "
        f"To add programs for this machine{elsewhere}, run on it: {command}"
    )


def _lacks_library(build: Build) -> bool:
    try:
        for name in build.backends.keys() & BACKENDS.keys():
            BACKENDS[name].version()
    except Error:
        return True
    return False


def _backend_misfit(build: Build) -> str | None:
    for name, wanted in build.backends.items():
        if name not in BACKENDS:
            return f"with the back end {name!r}, which this framekiln lacks"
        try:
            found = BACKENDS[name].version()
        except Error as error:
            return f"with a library that is missing here ({error})"
        if wanted != found:
            return f"for {name} {wanted}, and this machine has {found}"
    return vector_misfit(build.toolchains.get(DEFAULT_BACKEND, {}).get("vectors", ""))


def load_programs(bundle: Bundle, build: Build, device: torch.device) -> dict[str, Runner]:
    """Each artifact by its name. Every file is checked before the first one loads."""
    paths = {name: bundle.file(name) for name in sorted(build.files)}
    programs = bundle.manifest.plan.programs
    return {
        artifact.name: BACKENDS[artifact.backend].load(
            paths[artifact.file],
            programs[artifact.program],
            device,
            None if artifact.cache is None else paths[artifact.cache].read_bytes(),
        )
        for artifact in build.artifacts
    }


def compiled_executor(
    bundle: Bundle,
    build: Build,
    device: torch.device,
    programs: Mapping[str, Runner] | None = None,
    weight: Callable[[str], Tensor] | None = None,
    *,
    narrow: bool = False,
    checking: bool = False,
) -> Executor:
    """It loads its own `programs`, and reads each `weight` itself, unless it is given them.

    If `narrow`, it makes only the calls that every back end's programs take. An unchecked build must pass its first
    check, unless the caller is `checking` it.
    """
    if not checking:
        require_checked(bundle, build, device)
    plan = bundle.manifest.plan
    if weight is None:
        weight = WeightReader(bundle, device)
        weight.read_ahead(plan.weights_of(plan.routines.keys() - plan.encoder_routines))
    runners = programs or load_programs(bundle, build, device)

    def runner(name: str, batch: int, pins: Pins) -> Runner:
        return runners[form_name(name, *plan.programs[name].form(batch, pins))]

    ours = (artifact.program for artifact in build.artifacts if artifact.backend == DEFAULT_BACKEND)
    wide = set(ours) if device.type == "cuda" and not narrow else set()
    variants = Variants.of(bundle, build, str(device))
    return Executor(plan, device, weight, runner, variants, build.overlapping, wide=wide, spans=step_spans(plan, build))


def step_spans(plan: Plan, build: Build) -> list[int]:
    """A TensorRT engine reads as much of a cache as its shapes say, so it takes a graph for each doubling of that."""
    stepping = {call.program for call in plan.routines.get("backbone", ())}
    if not any(artifact.backend == "tensorrt" and artifact.program in stepping for artifact in build.artifacts):
        return []
    return buckets(plan.decoder.context, _SHORTEST_SPAN, 1)

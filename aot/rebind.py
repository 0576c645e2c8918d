"""Another checkpoint's weights under a bundle's compiled programs. This needs no compiler."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from ..artifacts.atomic import new_folder
from ..artifacts.bundle import Bundle, check_replaceable
from ..artifacts.errors import Error
from ..artifacts.paths import user_path
from ..artifacts.target import describe
from ..runtime.execution.loader import choose_build
from .assembly import Assembly, new_manifest
from .backends.compiling import Progress
from .build import report_reading
from .codec_dtype import measured
from .matching import read_like
from .order import Adapters, Device, Location


def rebind(
    bundle: Location,
    model: Location,
    output: Location,
    *,
    codec: Location | None = None,
    adapter: Adapters | None = None,
    weights: Location | None = None,
    recipe: Location | None = None,
    expect: str | None = None,
    device: Device | None = None,
    progress: Progress | None = None,
) -> Path:
    """Write `bundle` with the weights, tables and tokenizer of `model`, and check it. `output` may be `bundle` itself.

    The codec stays, unless `codec` names another of the same shape. `adapter` is one or several, each alone or in a
    pair with its weight; those that `bundle` held are not carried over. `expect` is the digest that `bundle` must have.
    """
    report = progress or (lambda _: None)
    opened = Bundle.open(bundle, expect)
    target = user_path(output)
    old = opened.manifest
    runnable = [choose_build(opened, device)]
    if device is None and runnable[0][1].type != "cpu":
        with suppress(Error):
            runnable.append(choose_build(opened, "cpu"))
    opened.check_intact()
    check_replaceable(target)
    report(f"Reading {model}")
    read = partial(read_like, opened, model, adapter=adapter, weights=weights, recipe=recipe)
    prepared = read(codec, convert=partial(measured, device=runnable[0][1], report=report))
    report_reading(prepared, report)
    kept = {merged.sha256 for merged in prepared.plan.adapters}
    dropped = [merged.source for merged in old.plan.adapters if merged.sha256 not in kept]
    if dropped:
        report(f"Not carrying over the adapters of {opened.name}: {', '.join(dropped)}")
    places = {old.builds.index(build): place for build, place in runnable}
    with new_folder(target, check_replaceable) as root:
        assembly = Assembly(root, report)
        assembly.add_files(prepared)
        assembly.copy(opened, old.program_files)
        if codec is None and old.plan.codec and prepared.plan.codec == old.plan.codec:
            assembly.keep_codec_of(opened)
        assembly.add_weights_and_golden(prepared, runnable[0][1])
        builds = [msgspec.structs.replace(build, verification=[]) for build in old.builds]
        exact = partial(read, exact=True) if old.plan.quantize else None
        assembly.finish(new_manifest(prepared, builds), places, exact)
    for index, build in enumerate(builds):
        if index not in places:
            report(f"Not checked here: the programs for {describe(build.target)}. Run `framekiln verify` there.")
    return target

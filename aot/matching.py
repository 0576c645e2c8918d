"""A checkpoint read as an existing bundle was, so that the bundle's programs can run it or be compared with it."""

import os
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch

from ..artifacts.bundle import Bundle
from ..artifacts.errors import Error
from ..artifacts.manifest import Check, Plan
from ..recipes.codecs.halving import can_halve
from ..recipes.codecs.speaker import with_speaker_encoder
from ..recipes.draft import Options
from ..recipes.families import Prepared, prepare
from ..runtime.execution.weights import WeightReader
from .checks.measures import BOUNDS, relative, worst
from .codec_dtype import presumed
from .order import Adapters, Location, check_option


def read_like(
    bundle: Bundle,
    model: Location,
    codec: Location | None = None,
    *,
    adapter: Adapters | None = None,
    weights: Location | None = None,
    recipe: Location | None = None,
    exact: bool = False,
    convert: Callable[[Prepared, str], Prepared] = presumed,
) -> Prepared:
    """Refuses a model that needs other programs. A fine-tune leaves the codec alone, so by default it is the bundle's.

    `exact` gives the model unquantised and with no codec, whatever programs that needs. `convert` gives another codec
    the dtype of the bundle's.
    """
    plan = bundle.manifest.plan
    options = Options(
        dtype=plan.dtype,
        context=plan.decoder.context,
        codec="none" if codec is None or exact else os.fspath(codec),
        quantize=None if exact else plan.quantize,
        only_frame=not plan.decoder.backbone,
        state_dtype=None if plan.decoder.recurrent == "float32" else plan.decoder.recurrent,
        quantize_heads=any("head_scale" in program.inputs for program in plan.programs.values()),
        adapters=check_option("adapter", adapter or ()),
        weights=None if weights is None else check_option("weights", weights),
        recipe=None if recipe is None else check_option("recipe", recipe),
        traced=tuple(plan.programs.values()),
        tabulate_qkv=any("projected" in program.inputs for program in plan.programs.values()),
    )
    prepared = prepare(os.fspath(model), options)
    if exact:
        return prepared
    if codec is None and plan.codec and prepared.plan.decoder.frames:
        prepared = _with_codec_of(bundle, prepared)
    elif plan.codec and can_halve(prepared.plan):
        prepared = convert(prepared, plan.codec.dtype)
    prepared = replace(prepared, plan=_no_wider_than(plan, prepared.plan))
    difference = _difference(plan, prepared.plan)
    if difference:
        raise Error(
            f"{model} does not fit the programs of {bundle.name}: {difference}. "
            "Only a model of the same shape does; make this one a bundle of its own with `framekiln build`."
        )
    return prepared


def compare_stored(bundle: Bundle, prepared: Prepared) -> list[Check]:
    """What outputs on a few prompts cannot show: that every row of every weight, and the prompts, are the model's."""
    ours = bundle.manifest.plan
    theirs = prepared.plan
    read = WeightReader(bundle, torch.device("cpu"))
    comparable = ours.routines == theirs.routines
    errors = [torch.tensor([0.0 if comparable else torch.inf])]
    for name, wanted in prepared.weights.items() if comparable else ():
        if not torch.equal(found := read(name), wanted):
            rows = zip(torch.atleast_2d(found).split(1024), torch.atleast_2d(wanted).split(1024), strict=True)
            errors += [relative(*pair) for pair in rows]
    differing = (ours.prompt != theirs.prompt) + (ours.decoder.speakers != theirs.decoder.speakers)
    differing += sum(
        name not in bundle.manifest.files or bundle.file(name).read_bytes() != content
        for name, content in prepared.files.items()
    )
    rounding = max(torch.finfo(getattr(torch, ours.dtype)).eps / 2, BOUNDS["float32"])  # of tables made elsewhere
    weights = worst("weights", errors, rounding)
    if not weights.passed and (ours.adapters, ours.weights_file) != (theirs.adapters, theirs.weights_file):
        weights = msgspec.structs.replace(weights, measure=f"{weights.measure} (the bundle has {_made_with(ours)})")
    return [weights, Check("prompt", "parts that differ", float(differing), 0.0)]


def _made_with(plan: Plan) -> str:
    options = [f"--weights {plan.weights_file}"] if plan.weights_file else []
    options += [f"--adapter {merged.source}:{merged.weight:g}" for merged in plan.adapters]
    return " ".join(options) or "no --adapter or --weights"


def _with_codec_of(bundle: Bundle, prepared: Prepared) -> Prepared:
    old = bundle.manifest.plan
    new = prepared.plan
    routines = {name: calls for name, calls in old.routines.items() if name.startswith("codec.")}
    calls = [call for routine in routines.values() for call in routine]
    names = old.weights_of(routines)
    names |= set(old.codec.encoder.weights.values()) if old.codec and old.codec.encoder else set()
    read = WeightReader(bundle, torch.device("cpu"), quick=False)
    plan = msgspec.structs.replace(
        new,
        codec=old.codec and with_speaker_encoder(old.codec, prepared.weights),
        routines=new.routines | routines,
        programs={call.program: old.programs[call.program] for call in calls} | new.programs,
        state=new.state | {name: old.state[name] for call in calls for name in call.state.values()},
    )
    return replace(prepared, plan=plan, weights=prepared.weights | {name: read(name) for name in names})


def _no_wider_than(old: Plan, new: Plan) -> Plan:
    """A bundle's program may lack a dimension that is for GPUs only, or have a smaller one, for the same weights."""
    kept = {
        name: old.programs[name]
        for name, theirs in new.programs.items()
        if name in old.programs
        and old.programs[name].narrowed().without_results() == theirs.narrowed().without_results()
    }
    return msgspec.structs.replace(new, programs=new.programs | kept)


def _difference(old: Plan, new: Plan) -> str | None:
    """The first way in which `new` needs code that `old` lacks. The number of layers is none: they share a program."""
    if old.family != new.family:
        return f"it is {new.family}, not {old.family}"
    if old.decoder.columns != new.decoder.columns:
        return "its vocabulary or its codebooks have other sizes"
    if old.codec and not new.codec:
        return "it has no codec"
    for name in old.programs | new.programs:
        ours = old.programs.get(name)
        theirs = new.programs.get(name)
        if ours is None or theirs is None:
            return f"it {'needs' if theirs else 'has no use for'} a program {name}"
        if "graph" in ours.config and "graph" not in theirs.config:
            return f"{name} was built from a recipe's own module, so give that recipe with --recipe"
        if ours.config.get("graph") != theirs.config.get("graph"):
            return f"the module of {name} computes something else"
        for key in ours.inputs | theirs.inputs:
            before = ours.inputs.get(key)
            if before != (after := theirs.inputs.get(key)):
                shapes = [list(spec.shape) if spec else "absent" for spec in (after, before)]
                return "the input {} of {} is {}, not {}".format(key, name, *shapes)
        if ours.kind != theirs.kind:
            return f"{name} is a {theirs.kind}, not a {ours.kind}"
        if ours.without_results() != theirs.without_results() or list(ours.inputs) != list(theirs.inputs):
            return f"{name} has the constants {theirs.config}, not {ours.config}"
    return None

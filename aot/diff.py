"""What changed between two bundles: in what they are, in their keys, their numerics, their speed and their capacity."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import structs

from ..artifacts.bundle import GOLDEN, Bundle
from ..artifacts.errors import Error, MisfitError, check_number
from ..artifacts.keys import Facts, differences, facts_of
from ..artifacts.manifest import Check, Plan
from ..runtime.execution.loader import choose_build, compiled_executor
from .bench.run import step_times
from .checks.golden import Golden
from .checks.measures import BOUNDS, Tensors, compare_codec, finding, worst
from .checks.stepwise import channels_of, check_quantisation, logit_bound, logit_errors
from .comparison.capacity import check_allowed, losses
from .comparison.cause import Evidence, find_cause
from .comparison.results import Cause, Difference, Side, Speed
from .comparison.summary import spell_figure
from .comparison.weights import compare_weights
from .order import Device, Location

_ROUNDS = 2


@dataclass
class _Measured:
    """The outputs of each side for the same inputs, or why there are none; and the second side's own checks."""

    outputs: list[Tensors]
    incomparable: str | None
    checks: list[Check] = field(default_factory=list)
    speed: list[Speed] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def diff(
    before: Location,
    after: Location,
    device: Device | None = None,
    *,
    tolerance: float | None = None,
    codec_tolerance: float | None = None,
    max_slowdown: float | None = None,
    allow_loss: str | Iterable[str] = (),
    strict: bool = False,
    seconds: float = 1.0,
    expect: str | None = None,
    expect_baseline: str | None = None,
) -> Difference:
    """Run both bundles on the same golden inputs and time them; if either cannot run here, compare what they recorded.

    `tolerance` bounds the logits' relative error, and `codec_tolerance` the codec's, by default as the coarser dtype's
    verification does. `max_slowdown` is in per cent. `allow_loss` names the kinds of capacity that `after` may lack.
    `seconds` is how long each timing repeats, and 0 times nothing. `expect` is the digest that `after` must have, and
    `expect_baseline` that of `before`.
    """
    limits = {"tolerance": tolerance, "codec_tolerance": codec_tolerance, "max_slowdown": max_slowdown}
    for name, value in (limits | {"seconds": seconds}).items():
        check_number(name, value or 0, 0, 3600)
    allowed = check_allowed(allow_loss)
    bundles = [Bundle.open(before, expect_baseline), Bundle.open(after, expect)]
    for bundle in bundles:
        bundle.check_files()
    old, new = bundles
    facts = _changed(_facts(old), _facts(new))
    keys = list(_key_changes(old, new))
    measured = _measure(bundles, device, seconds)
    numerics: list[Check] = []
    cause = None
    if not measured.incomparable:
        numerics, cause = _numerics(old, new, measured, tolerance, codec_tolerance)
    details = dict(_wrong_results(old, new, measured, numerics))
    if max_slowdown is not None:
        details |= _slowdowns(measured.speed, max_slowdown)
    notes = measured.notes + list(_cautions(old, new))
    lost = losses(old.manifest, new.manifest)
    for kind in dict.fromkeys(loss.kind for loss in lost):
        what = "; ".join(loss.what for loss in lost if loss.kind == kind)
        if kind in allowed:
            notes.append(f"Lost capacity ({kind}) is allowed: {what}.")
        else:
            details[f"lost capacity ({kind})"] = what
    if strict and (facts or keys):
        details["the bundles are not the same"] = f"changed facts and files: {len(facts)}, programs: {len(keys)}"
    sides = (Side(bundle.name, bundle.digest) for bundle in bundles)
    return Difference(facts, keys, numerics, measured.speed, notes, list(details), details, cause, lost, *sides)


def _wrong_results(old: Bundle, new: Bundle, measured: _Measured, numerics: list[Check]) -> Iterator[tuple[str, str]]:
    """Each regression in what the second bundle computes, with its figures."""
    for check in numerics:
        if check.bound is not None and not check.passed:
            yield f"{check.name} differ", spell_figure(check)
    for check in measured.checks:
        if not check.passed:
            yield f"{new.name} fails its check {check.name}", spell_figure(check)
    if measured.incomparable:
        yield "the outputs cannot be compared", measured.incomparable
        return
    changes = _changed(_prompts(old), _prompts(new))
    if changes:
        yield "the tokenizer or the prompt format changed", "; ".join(changes)
    if old.manifest.plan.codec and "codec audio" not in (check.name for check in numerics):
        reason = "B's takes other codes or clips" if new.manifest.plan.codec else "B has none"
        yield "the codecs cannot be compared", reason


def _slowdowns(speed: list[Speed], most: float) -> dict[str, str]:
    if not speed:
        raise Error("--max-slowdown needs timings: both bundles must run here, with a bucket in common.")
    found = {}
    for item in speed:
        if item.after_ms > item.before_ms * (1 + most / 100):
            failure = f"{item.name} is {item.after_ms / item.before_ms - 1:.0%} slower"
            found[failure] = f"{item.before_ms:.3f} ms became {item.after_ms:.3f} ms, bound {most:g}%"
    return found


def _cautions(old: Bundle, new: Bundle) -> Iterator[str]:
    ours = old.manifest.plan.codec
    theirs = new.manifest.plan.codec
    if ours and theirs and ours.fingerprint != theirs.fingerprint:
        yield "B has another codec, so it will refuse the voices that were saved with A."
    unchecked = [build.target.gpu_arch or "cpu" for build in new.manifest.builds if not build.checked]
    if unchecked:
        yield f"B's programs for {', '.join(unchecked)} are marked unchecked. Their first load there checks them."


def _facts(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    plan = bundle.manifest.plan
    programs = manifest.program_files
    return {
        "source": manifest.source,
        "family": plan.family,
        "random weights": manifest.random_weights,
        "weights file": plan.weights_file,
        "adapters": ", ".join(f"{item.source} at {item.weight:g}" for item in plan.adapters) or None,
        "dtype": plan.dtype,
        "quantize": plan.quantize,
        "state dtype": plan.decoder.recurrent,
        "context": plan.decoder.context,
        "speakers": ", ".join(plan.decoder.speakers) or None,
        "codec": plan.codec and plan.codec.source,
        "codec dtype": plan.codec and plan.codec.dtype,
        "prompt": plan.prompt,
        **{f"default {name}": value for name, value in plan.defaults.items()},
        **{name: file.sha256[:12] for name, file in manifest.files.items() if name not in (*programs, GOLDEN)},
    }


def _prompts(bundle: Bundle) -> dict[str, Any]:
    """What turns text into the rows that the golden inputs start from."""
    prompt = bundle.manifest.plan.prompt
    if prompt is None:
        return {}
    return structs.asdict(prompt) | {"the tokenizer's content": bundle.manifest.files.get(prompt.tokenizer_file or "")}


def _changed(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return differences(*({name: str(value) for name, value in facts.items()} for facts in (old, new)))


def _key_changes(before: Bundle, after: Bundle) -> Iterator[str]:
    old = _artifacts(before)
    new = _artifacts(after)
    for name in old | new:
        if name not in old or name not in new:
            yield f"{name}: {'added' if name in new else 'removed'}"
        elif changes := differences(old[name], new[name]):
            yield f"{name}: {'; '.join(changes)}"


def _artifacts(bundle: Bundle) -> dict[str, Facts]:
    found: dict[str, Facts] = {}
    for build in bundle.manifest.builds:
        for artifact in build.artifacts:
            name = f"{build.target.gpu_arch or 'cpu'} {artifact.name}"
            while name in found:  # programs for several processors
                name += "'"
            found[name] = facts_of(bundle.manifest.plan, build, artifact)
    return found


def _measure(bundles: list[Bundle], device: Device | None, seconds: float) -> _Measured:
    goldens = [Golden.read(bundle) for bundle in bundles]
    shapes = differences(*(_shape(bundle.manifest.plan) for bundle in bundles))
    measured = _Measured([{}, {}], f"the models differ in {'; '.join(shapes)}" if shapes else None)
    try:
        _run(bundles, goldens, device, seconds, measured)
    except MisfitError as error:
        measured.outputs = [golden.outputs for golden in goldens]
        alike = _equal(*(_decoder_part(golden.inputs) for golden in goldens))
        if not shapes and not (alike and _voices(bundles[0].manifest.plan) == _voices(bundles[1].manifest.plan)):
            measured.incomparable = "they cannot both run here, and were recorded on different inputs"
        if not _equal(*(golden.inputs for golden in goldens)):
            measured.outputs = [_decoder_part(outputs) for outputs in measured.outputs]
        with suppress(MisfitError):  # often only the baseline is out of date
            executor = compiled_executor(bundles[1], *choose_build(bundles[1], device), checking=True)
            measured.checks = goldens[1].replay(executor)
        ran = "Only B's own checks were run" if measured.checks else "Nothing was run"
        measured.notes.append(f"{ran}, so the numerics are those that the builds recorded. {error}")
    return measured


def _run(bundles: list[Bundle], goldens: list[Golden], device: Device | None, seconds: float, into: _Measured) -> None:
    """Each side's times and outputs, and the second's own checks, which reach its samplers and its other variants.

    One bundle is loaded at a time. They take turns, and each keeps its best time, so that drift hits both alike.
    """
    place = choose_build(bundles[0], device)[1]
    builds = [choose_build(bundle, place)[0] for bundle in bundles]
    plans = [bundle.manifest.plan for bundle in bundles]
    inputs = _common_inputs(plans, goldens)
    times: list[dict[str, float]] = [{}, {}]
    for side in [0, 1] * (_ROUNDS if seconds else 1):
        executor = compiled_executor(bundles[side], builds[side], place, checking=True)
        if not into.incomparable and not into.outputs[side]:
            into.outputs[side] = Golden.record(executor, _with_shared_speakers(inputs, plans, side)).outputs
        if side and not into.checks:
            into.checks = goldens[1].replay(executor)
        for name, time in (step_times(executor, seconds / _ROUNDS) if seconds else {}).items():
            times[side][name] = min(time, times[side].get(name, time))
        del executor
    into.speed = [Speed(name, times[0][name], times[1][name]) for name in times[0] if name in times[1]]


def _shape(plan: Plan) -> Facts:
    """What two models must share to take the same inputs and give logits for the same ids."""
    decoder = plan.decoder
    return {
        "vocabulary": str(list(decoder.columns)),
        "input": "prompts" if decoder.backbone else f"states of width {decoder.width}",
        "channels": str([channel.size for channel in decoder.channels]),
        "conditioning": f"of size {decoder.conditioning.size}" if decoder.conditioning else "none",
    }


def _common_inputs(plans: list[Plan], goldens: list[Golden]) -> Tensors:
    """Golden inputs that both can take: those of the smaller context, and the codec's if the two are of one size."""
    inputs = goldens[plans[1].decoder.context < plans[0].decoder.context].inputs
    old, new = (golden.inputs for golden in goldens)
    codec = {name: inputs[name] for name in old if name in new and name.startswith("codec.")}
    alike = all(old[name].shape == new[name].shape for name in codec)
    return _decoder_part(inputs) | (codec if alike else {})


def _voices(plan: Plan) -> tuple[str, ...]:
    """The speakers that golden inputs pick from, by their place."""
    return plan.decoder.speakers if plan.decoder.conditioned_by_speaker else ()


def _with_shared_speakers(inputs: Tensors, plans: list[Plan], side: int) -> Tensors:
    """A case's first number picks its speaker, in thousandths. Have it pick the same name on both sides."""
    voices = [_voices(plan) for plan in plans]
    shared = [name for name in voices[0] if name in voices[1]]
    if not shared:
        return inputs
    rows = inputs["conditioning"].clone()
    for row in rows:
        name = shared[int(1000 * row[0].abs()) % len(shared)]
        row[0] = (voices[side].index(name) + 0.5) / 1000
    return inputs | {"conditioning": rows}


def _decoder_part(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("codec.")}


def _equal(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def _numerics(
    before: Bundle, after: Bundle, measured: _Measured, tolerance: float | None, codec_tolerance: float | None
) -> tuple[list[Check], Cause | None]:
    """The worst step's logits are judged. The other figures of the decoder only say how large a change is."""
    plans = [bundle.manifest.plan for bundle in (before, after)]
    old, new = measured.outputs
    errors = logit_errors(channels_of(new), channels_of(old))
    logits = worst("logits", [errors], max(map(logit_bound, plans)) if tolerance is None else tolerance)
    mean = finding("mean logits", "relative error", errors.mean().item(), None)
    divergence = structs.replace(check_quantisation(new, old)[1], name="distributions")
    checks = [logits] if logits.error is None else [logits, mean, divergence]
    if "codec.audio" in old and "codec.audio" in new:
        dtypes = [plan.codec.dtype for plan in plans if plan.codec]
        for check in compare_codec(new, old, max(dtypes, key=BOUNDS.__getitem__)):
            checks.append(check if codec_tolerance is None else _with_tolerance(check, codec_tolerance))
    sound = all(check.passed for check in measured.checks)
    return checks, find_cause(Evidence(before, after, logits, mean.error, compare_weights(before, after), not sound))


def _with_tolerance(check: Check, tolerance: float) -> Check:
    """A share of codes always keeps its room for near ties."""
    floor = 0.0 if check.measure == "relative error" else check.bound or 0.0
    return structs.replace(check, bound=max(tolerance, floor))

"""What changed between two bundles: in what they are, in their keys, in their numerics and in their speed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..artifacts.bundle import GOLDEN, Bundle
from ..artifacts.errors import Error, MisfitError, check_number
from ..artifacts.keys import Facts, differences, facts_of
from ..artifacts.manifest import Check, Plan
from ..runtime.execution.loader import choose_build, compiled_executor
from .bench.run import step_times
from .checks.golden import Golden
from .checks.measures import BOUNDS, Tensors, compare_codec, worst
from .checks.stepwise import channels_of, logit_bound, logit_errors
from .order import Device, Location

_ROUNDS = 2


@dataclass(frozen=True)
class Speed:
    name: str
    before_ms: float
    after_ms: float


@dataclass(frozen=True)
class Difference:
    """`failures` says what makes the second bundle a regression. Keys alone do so only if the diff was strict."""

    facts: list[str]
    keys: list[str]
    numerics: list[Check]
    speed: list[Speed]
    notes: list[str]  # what could not be compared, and why
    failures: list[str]


def diff(
    before: Location,
    after: Location,
    device: Device | None = None,
    *,
    tolerance: float | None = None,
    max_slowdown: float | None = None,
    strict: bool = False,
    seconds: float = 1.0,
) -> Difference:
    """Run both bundles on the same golden inputs and time them; if either cannot run here, compare what they recorded.

    `tolerance` bounds the logits' relative error, by default as the coarser dtype's verification does. `max_slowdown`
    is in per cent. `seconds` is how long each timing repeats, and 0 times nothing.
    """
    limits = {"tolerance": tolerance, "max_slowdown": max_slowdown, "seconds": seconds}
    for name, value in limits.items():
        check_number(name, value or 0, 0, 3600)
    bundles = [Bundle.open(path) for path in (before, after)]
    for bundle in bundles:
        bundle.check_files()
    goldens = [Golden.read(bundle) for bundle in bundles]
    plans = [bundle.manifest.plan for bundle in bundles]
    facts = _changed(*map(_facts, bundles))
    keys = list(_key_changes(*bundles))
    notes = []
    speed = []
    inputs = _common_inputs(plans, goldens)
    verification = list[Check]()
    try:
        times, outputs, verification = _measure(bundles, device, inputs, goldens[1], seconds)
        speed = [Speed(name, times[0][name], times[1][name]) for name in times[0] if name in times[1]]
    except MisfitError as error:
        notes.append(f"Nothing was run, so the numerics are those that the builds recorded. {error}")
        outputs = [golden.outputs if _equal(*(golden.inputs for golden in goldens)) else {} for golden in goldens]
    numerics = _numerics(plans, outputs[0], outputs[1], tolerance) if all(outputs) else []
    failures = [f"{check.name} differ" for check in numerics if not check.passed]
    failures += [f"{after} fails its check {check.name}" for check in verification if not check.passed]
    if numerics and _prompts(bundles[0]) != _prompts(bundles[1]):
        failures.append("the tokenizer or the prompt format changed")
    if not numerics:
        failures.append("the outputs cannot be compared")
    elif plans[0].codec and "codec audio" not in (check.name for check in numerics):
        failures.append("the codecs cannot be compared")
    if max_slowdown is not None:
        if not speed:
            raise Error("--max-slowdown needs timings: both bundles must run here, with a bucket in common.")
        slower = (item for item in speed if item.after_ms > item.before_ms * (1 + max_slowdown / 100))
        failures += [f"{item.name} is {item.after_ms / item.before_ms - 1:.0%} slower" for item in slower]
    if strict and (facts or keys):
        failures.append("the bundles are not the same")
    return Difference(facts, keys, numerics, speed, notes, failures)


def _facts(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    plan = bundle.manifest.plan
    programs = manifest.program_files
    return {
        "source": manifest.source,
        "family": plan.family,
        "dtype": plan.dtype,
        "quantize": plan.quantize,
        "state dtype": plan.decoder.recurrent,
        "context": plan.decoder.context,
        "codec": plan.codec and plan.codec.source,
        "codec dtype": plan.codec and plan.codec.dtype,
        "prompt": plan.prompt,
        **{f"default {name}": value for name, value in plan.defaults.items()},
        **{name: file.sha256[:12] for name, file in manifest.files.items() if name not in (*programs, GOLDEN)},
    }


def _prompts(bundle: Bundle) -> object:
    """What turns text into the rows that the golden inputs start from."""
    prompt = bundle.manifest.plan.prompt
    return prompt, prompt and bundle.manifest.files.get(prompt.tokenizer_file or "")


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


def _common_inputs(plans: list[Plan], goldens: list[Golden]) -> Tensors | None:
    """Golden inputs that both can take: those of the smaller context, and the codec's if the two are of one size."""
    first, second = (
        (plan.decoder.columns, plan.decoder.backbone or plan.decoder.width, [c.size for c in plan.decoder.channels])
        for plan in plans
    )
    if first != second:
        return None
    inputs = goldens[plans[1].decoder.context < plans[0].decoder.context].inputs
    codecs = [
        {name: tensor for name, tensor in golden.inputs.items() if name.startswith("codec.")} for golden in goldens
    ]
    shapes = [{name: tensor.shape for name, tensor in codec.items()} for codec in codecs]
    return (
        inputs if shapes[0] == shapes[1] else {name: inputs[name] for name in inputs if not name.startswith("codec.")}
    )


def _measure(
    bundles: list[Bundle], device: Device | None, inputs: Tensors | None, golden: Golden, seconds: float
) -> tuple[list[dict[str, float]], list[Tensors], list[Check]]:
    """Each side's times and outputs, and the second's own checks, which reach its samplers and its other variants.

    One bundle is loaded at a time. They take turns, and each keeps its best time, so that drift hits both alike.
    """
    place = choose_build(bundles[0], device)[1]
    builds = [choose_build(bundle, place)[0] for bundle in bundles]
    times: list[dict[str, float]] = [{}, {}]
    outputs: list[Tensors] = [{}, {}]
    checks: list[Check] = []
    for side in [0, 1] * (_ROUNDS if seconds else 1):
        executor = compiled_executor(bundles[side], builds[side], place)
        if inputs and not outputs[side]:
            outputs[side] = Golden.record(executor, inputs).outputs
        if side and not checks:
            checks = golden.replay(executor)
        for name, time in (step_times(executor, seconds / _ROUNDS) if seconds else {}).items():
            times[side][name] = min(time, times[side].get(name, time))
        del executor
    return times, outputs, checks


def _equal(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def _numerics(plans: list[Plan], old: Tensors, new: Tensors, tolerance: float | None) -> list[Check]:
    bound = max(map(logit_bound, plans)) if tolerance is None else tolerance
    checks = [worst("logits", [logit_errors(channels_of(new), channels_of(old))], bound)]
    if "codec.audio" in old and "codec.audio" in new:
        dtypes = [plan.codec.dtype for plan in plans if plan.codec]
        checks += compare_codec(new, old, max(dtypes, key=BOUNDS.__getitem__))
    return checks

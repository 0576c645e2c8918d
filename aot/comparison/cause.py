"""Why two bundles' logits differ, and what to do about it."""

import math
import shlex
from dataclasses import dataclass

from ...artifacts.bundle import Bundle
from ...artifacts.keys import differences
from ...artifacts.manifest import Check, Plan
from ..checks.measures import BOUNDS
from ..checks.stepwise import logit_bound
from .results import Cause, CauseKind
from .weights import WeightChange

# On the mean relative error. The trained test voice gives 0.015 in int8, and 0.54 with noise that garbles 75% of words.
FAR = 0.4


@dataclass(frozen=True)
class Evidence:
    before: Bundle
    after: Bundle
    logits: Check  # the worst step's error, with the bound that it was held to
    mean_error: float | None
    weights: WeightChange | None
    fails_own_checks: bool


def find_cause(evidence: Evidence) -> Cause | None:
    before = evidence.before
    after = evidence.after
    if evidence.fails_own_checks or evidence.logits.error is None or evidence.mean_error is None:
        fault = (
            "B does not reproduce its own golden results"
            if evidence.fails_own_checks
            else "The logits of B or A are not finite"
        )
        explanation = f"A broken build. {fault}, and no tolerance excuses that."
        command = shlex.join(["framekiln", "verify", after.name])
        return Cause("broken", explanation, "Do not release B. Its checks are listed by", command)
    found = _explain(evidence, evidence.logits.error, evidence.mean_error)
    if found is None:
        return None
    kind, explanation = found
    if kind == "configuration":
        advice = "Compare the two configs and the changed keys. If they do not explain it, check A with"
        return Cause(kind, explanation, advice, shlex.join(["framekiln", "verify", before.name]))
    advice = ""
    if kind == "unrelated":
        advice = "Check that B was built from the right checkpoint. "
    elif not evidence.logits.passed:
        tolerance = _above(evidence.logits.error)
        advice = f"If that is meant, accept it with --tolerance {tolerance:g} (in pytest, --framekiln-tolerance). "
    if not all(bundle.manifest.plan.codec and bundle.manifest.plan.prompt for bundle in (before, after)):
        advice += "Logits cannot say whether B is worse. framekiln eval can, but only of speech with a codec."
        return Cause(kind, explanation, advice)
    command = shlex.join(["framekiln", "eval", after.name, "--baseline", before.name])
    return Cause(kind, explanation, f"{advice}Logits cannot say whether B speaks worse. For that, run", command)


def _explain(evidence: Evidence, worst_error: float, mean_error: float) -> tuple[CauseKind, str] | None:
    old = evidence.before.manifest.plan
    new = evidence.after.manifest.plan
    weights = evidence.weights
    constants = _changed_constants(old, new)
    if weights is not None and constants and worst_error > BOUNDS["float32"]:
        also = f" {_spell_change(weights)}." if weights.changed else ""
        return "configuration", f"The model's constants changed: {'; '.join(constants)}.{also}"
    if weights is None or weights.changed:
        change = _spell_change(weights)
        if old.quantize != new.quantize:
            change += f", beside the change from {_precision(old)} to {_precision(new)}"
        if mean_error >= FAR:
            return "unrelated", (
                f"Ruined weights, or another model. {change}, and the logits have little in common: their mean error "
                f"is {mean_error:.2g}, where a mild fine-tune's is below {FAR:g}."
            )
        return "fine-tune", (
            f"A fine-tune, by the look of it. {change}, and the logits stay close: their mean error is "
            f"{mean_error:.2g}, where that of ruined weights is above {FAR:g}."
        )
    if _precision(old) != _precision(new):
        kind: CauseKind = "precision" if old.quantize == new.quantize else "int8"
        outcome = "which is too much for this model" if mean_error >= FAR else "and the logits stay close"
        return kind, (
            f"Rounding. The weights are the same but for the change from {_precision(old)} to {_precision(new)}, "
            f"{outcome}: their mean error is {mean_error:.2g}."
        )
    if worst_error > max(logit_bound(old), logit_bound(new)):
        return "configuration", "The weights and constants are the same, so a program's code changed, or A is broken."
    return None


def _spell_change(weights: WeightChange | None) -> str:
    if weights is None:
        return "The layers or their sizes changed"
    most = f"most of all {weights.name} by {100 * weights.largest:.3g}%"
    return f"{weights.changed} of {weights.compared} tensors changed, {most}"


def _precision(plan: Plan) -> str:
    weights = f"{plan.quantize} with {plan.dtype}" if plan.quantize else plan.dtype
    return f"{weights} (state in {plan.decoder.recurrent})" if plan.decoder.recurrent else weights


def _changed_constants(old: Plan, new: Plan) -> list[str]:
    """Of the decoder's programs that both have, such as a norm's epsilon or the kind of RoPE."""
    found = []
    for name in old.programs.keys() & new.programs.keys():
        if not name.startswith("codec."):
            configs = (plan.programs[name].config for plan in (old, new))
            found += differences(*({key: str(value) for key, value in config.items()} for config in configs))
    return sorted(set(found))


def _above(error: float) -> float:
    """A round tolerance with a fifth to spare, since another machine's figure differs a little."""
    unit = 10 ** math.floor(math.log10(1.2 * error))
    return math.ceil(1.2 * error / unit) * unit

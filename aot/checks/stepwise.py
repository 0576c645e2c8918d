"""A decoder run on fixed cases, on the path that requests take, and what it gives compared with what it should.

A case is a random prompt and the codes that its first steps are forced to, so any two runs of it have comparable
logits. It then samples freely for a few steps, and the sampler's definition judges each draw.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...artifacts import controls as layout
from ...artifacts.manifest import Check, Pins, Plan, form_name
from ...kernels import cpu
from ...kernels.linear.matvec import matvec
from ...kernels.ops import DEFINITIONS
from ...kernels.sampling import sampler
from ...runtime.execution.executor import Executor
from ...runtime.execution.variants import Variants
from ...runtime.stepwise.conditions import Condition
from ...runtime.stepwise.engine import Engine
from ...runtime.stepwise.rule import StepRule
from ...runtime.stepwise.settings import Settings
from ...runtime.stepwise.slots import Request
from ..eager import eager_executor
from .measures import BOUNDS, Tensors, alike, finding, relative, thinned, worst

_FORCED = 4
_FREE = 3
_PREFILL_CHUNK = 256
_PROMPT_LENGTHS = (322, 1, 70, 2)  # two chunks of prefill, none, one, and a chunk of one row
_SAMPLING: tuple[dict[str, float], ...] = (
    {"temperature": 1.3, "top_k": 7, "top_p": 0.8, "repetition_penalty": 1.5, "presence_penalty": 0.7},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0.9, "top_k": 0, "top_p": 0.6},
    {},
)
_SLACK = 1e-4  # how far rounding may move a running mass
_ROUNDINGS = 3  # both sides round, and the worst of a few steps varies widely
_LOOSEST = 0.3  # however sensitive a model is; unrelated logits are 1.4 apart
_MOST_LOGITS = 2**22  # of a step; more are thinned before they are kept, and judged some rows at a time


class Observed(NamedTuple):
    cases: list[int]  # of each row; a large bucket holds each case several times
    logits: list[Tensor]  # [rows, steps, size] for each channel
    wrong_draws: int


def decoder_inputs(plan: Plan, steps: int = _FORCED + _FREE, seed: int = 0) -> Tensors:
    """Cases whose prompts leave room for `steps`. The first two share their codes, as guidance's branches must."""
    generator = torch.Generator().manual_seed(seed)
    decoder = plan.decoder
    inputs = {}
    shape = (len(_PROMPT_LENGTHS), min(_FORCED, decoder.context))
    for case, length in enumerate(_PROMPT_LENGTHS):
        if case == 0:  # its steps then pass the point where a fixed state first drops something
            length = max(length, decoder.window - 1)
        length = min(length, max(1, decoder.context - steps + 1))
        columns = [torch.randint(size, (length,), generator=generator) for size in decoder.columns]
        inputs[f"prompt.{case}"] = torch.stack(columns, dim=1)
    codes = torch.stack([torch.randint(channel.limit, shape, generator=generator) for channel in decoder.channels], 2)
    codes[1] = codes[0]
    codes[:, :, : StepRule(decoder).first_code] = 0
    hidden = {} if decoder.backbone else {"hidden": torch.randn((*shape, decoder.width), generator=generator)}
    if decoder.conditioning:
        inputs["conditioning"] = torch.randn((shape[0], decoder.conditioning.size + 1), generator=generator)
        inputs["conditioning"][1] = inputs["conditioning"][0]
    return inputs | {"codes": codes} | hidden


def observe(executor: Executor, inputs: Tensors, batch: int, pins: Pins, *, free: int = _FREE) -> Observed:
    """Run one variant with its bucket full, until each case has had a turn."""
    engine = _engine(executor, batch, pins)
    forced = inputs["codes"].shape[1]
    cases: list[int] = []
    parts = []
    wrong = 0
    for own, requests in _batches(executor.plan, engine.variants, inputs, forced + free):
        logits, count = _play(engine, own, requests, inputs, judge=True)
        # This cuts the free steps off, or makes up for those that a request with NaN in its logits never took.
        parts.append([F.pad(part, (0, 0, 0, forced - part.shape[1]), value=torch.nan) for part in logits])
        cases += own
        wrong += count
    return Observed(cases, [torch.cat(channel) for channel in zip(*parts, strict=True)], wrong)


def decoder_outputs(executor: Executor, inputs: Tensors, batch: int, pins: Pins) -> Tensors:
    """Each channel's logits [cases, steps, size].

    A recurrence amplifies rounding, by a factor that depends on its weights. So an eager model that has one, in half
    precision, also gives `rounding` [cases, steps]: how far its logits are from those of unrounded products.
    """

    def logits_of(executor: Executor) -> list[Tensor]:
        return [logits[: len(inputs["codes"])] for logits in observe(executor, inputs, batch, pins, free=0).logits]

    plan = executor.plan
    found = logits_of(executor)
    outputs = {f"logits.{channel}": logits for channel, logits in enumerate(found)}
    if plan.decoder.recurrent and plan.dtype != "float32" and not executor.compiled:
        exact = partial(matvec, product=cpu.many_rows)
        ops = DEFINITIONS._replace(matvec=exact, matmul=exact)
        outputs["rounding"] = logit_errors(
            found, logits_of(eager_executor(plan, executor.device, executor.weight, ops))
        )
    return outputs


def check_decoder(executor: Executor, inputs: Tensors, wanted: Tensors, batch: int, pins: Pins) -> list[Check]:
    found = observe(executor, inputs, batch, pins)
    errors = logit_errors(found.logits, [logits[found.cases] for logits in channels_of(wanted)])
    rounding = wanted["rounding"].nan_to_num(0.0, 0.0).max().item() if "rounding" in wanted else 0.0
    bound = max(logit_bound(executor.plan), min(_ROUNDINGS * rounding, _LOOSEST))
    return [
        worst(form_name("logits", batch, pins), [errors], bound),
        Check(form_name("sampler", batch, pins), "wrong draws", float(found.wrong_draws), 0.0),
    ]


def logit_bound(plan: Plan) -> float:
    return max(BOUNDS[plan.dtype], BOUNDS[plan.decoder.recurrent or plan.dtype])


def check_replay(executor: Executor, batch: int, pins: Pins, steps: int = 24) -> Check:
    """A graph, whose kernels overlap, must give the very bits that direct calls give. A race would show here."""
    replayed, direct = (
        _many_steps(_engine(executor, batch, pins, graphs=on), executor.plan, steps) for on in (True, False)
    )
    differing = int((replayed != direct).any(2).any(0).sum()) if replayed.shape == direct.shape else steps
    return Check(form_name("graph", batch, pins), f"replays of {steps} unlike direct calls", float(differing), 0.0)


def _many_steps(engine: Engine, plan: Plan, steps: int) -> Tensor:
    """The logits [rows, steps, all channels' ids] of as many requests, one after another, as the context calls for."""
    parts = []
    while steps > 0:
        inputs = decoder_inputs(plan, min(steps, 64), seed=steps)
        cases, requests = next(_batches(plan, engine.variants, inputs, steps))
        parts.append(torch.cat(_play(engine, cases, requests, inputs)[0], dim=2))
        steps -= parts[-1].shape[1]
    return torch.cat(parts, dim=1)


def check_quantisation(found: Tensors, exact: Tensors) -> list[Check]:
    """What int8 costs: a bundle's logits against those of the unquantised model. Recorded, not judged."""
    divergences = []
    for ours, theirs in zip(channels_of(found), channels_of(exact), strict=True):
        ours, theirs = (side.double().log_softmax(-1) for side in alike(ours, theirs))
        divergences.append((theirs.exp() * (theirs - ours)).sum(-1).flatten())
    return [
        worst("int8 logits", [logit_errors(channels_of(found), channels_of(exact))], None),
        finding("int8 distributions", "mean KL divergence, nats", torch.cat(divergences).mean().item(), None),
    ]


def channels_of(outputs: Tensors) -> list[Tensor]:
    return [outputs[f"logits.{channel}"] for channel in range(sum(name.startswith("logits.") for name in outputs))]


def logit_errors(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
    """One error for each step of each row, over all its channels."""
    pairs = (alike(ours, theirs) for ours, theirs in zip(found, wanted, strict=True))
    return relative(*(torch.cat(side, dim=2) for side in zip(*pairs, strict=True)))


def _engine(executor: Executor, batch: int, pins: Pins, *, graphs: bool = True) -> Engine:
    torch.cuda.empty_cache()  # the last engine's memory, which a capture could not reclaim
    chunk = _PREFILL_CHUNK if executor.plan.decoder.backbone else None
    return Engine(executor, executor.graphs(graphs and executor.compiled), Variants([batch], [pins]), batch + 1, chunk)


def _batches(plan: Plan, variants: Variants, inputs: Tensors, steps: int) -> Iterator[tuple[list[int], list[Request]]]:
    """Full batches of requests that never stop, with the case of each row, until each case has had a turn."""
    (rows,) = variants.batches
    (pins,) = variants.sampling
    count = len(inputs["codes"])
    taken = 0
    while taken < count:
        cases: list[int] = []
        requests = []
        while room := rows - len(cases):
            case = taken % count
            own = [0, 1] if plan.decoder.frames and case == 0 and room > 1 else [case]
            given = {"seed": taken, **_SAMPLING[case % len(_SAMPLING)], **pins} | ({"guidance": 2} if own[1:] else {})
            settings = Settings.check(plan, given, None, variants)
            settings = replace(settings, min_steps=0, max_steps=steps, stop_ids=frozenset())
            request = settings.request(
                *(inputs[f"prompt.{branch}"] for branch in own), condition=_condition(plan, inputs, case)
            )
            request.controls[:, layout.RANKED :] = taken // count % 2 == case % 2
            request.draws[: inputs["codes"].shape[1]] = layout.forced(inputs["codes"][case, : len(request.draws)])
            requests.append(request)
            cases += own
            taken += len(own)
        yield cases, requests


def _condition(plan: Plan, inputs: Tensors, case: int) -> Condition | None:
    """A case's row of `conditioning` is a number that picks its speaker, and then its vector."""
    if plan.decoder.conditioning is None:
        return None
    row = inputs["conditioning"][case]
    speakers = len(plan.decoder.speakers) if plan.decoder.conditioning.by_speaker else 1
    return Condition(row[1:], int(1000 * row[0].abs()) % speakers, start=max(0, case - 1))


def _play(
    engine: Engine, cases: list[int], requests: list[Request], inputs: Tensors, *, judge: bool = False
) -> tuple[list[Tensor], int]:
    """Each channel's logits, and the wrong draws. Slots are taken from the top, so that they differ from the rows."""
    runs = engine.admit_all(reversed(range(engine.state.slots)), requests)
    slots = [slot for run in runs for slot in run.slots]
    forced = inputs["codes"].shape[1]
    logits: list[list[Tensor]] = []
    wrong = 0
    while not any(run.finish_reason for run in runs):
        if "hidden" in inputs:
            engine.slots.hidden[slots] = inputs["hidden"][cases, len(logits) % forced].to(engine.slots.hidden.device)
        seen = engine.slots.seen[:, slots] if judge and len(logits) >= forced else None
        trace = engine.advance(runs, 1)
        logits.append([(thinned(part) if part.numel() > _MOST_LOGITS else part).cpu() for part in trace.logits])
        if seen is not None and any(run.finish_reason == "error" for run in runs):
            wrong += 1
        elif seen is not None:
            codes = torch.tensor([run.drawn[-1] for run in runs for _ in run.slots], device=seen.device).T
            for raw, controls, marks, drawn in zip(trace.logits, trace.controls, seen, codes, strict=True):
                rows = (sampler.guide(raw, controls, trace.pairs), controls, marks, drawn)
                parts = (part.split(max(1, _MOST_LOGITS // raw.shape[1])) for part in rows)
                wrong += sum(map(_wrong_draws, *parts))
    return [torch.stack(channel, dim=1) for channel in zip(*logits, strict=True)], wrong


def _wrong_draws(logits: Tensor, controls: Tensor, seen: Tensor, codes: Tensor) -> int:
    """Count the codes that the sampler's definition would not draw from these logits, even allowing for rounding."""
    rows = torch.arange(len(codes), device=codes.device)
    scores = sampler.penalise(logits, controls, seen[:, : logits.shape[1]], {})
    right = torch.zeros_like(codes, dtype=torch.bool)
    for nudge in (0.0, -_SLACK, _SLACK):
        nudged = controls.clone()
        nudged[:, layout.TOP_P] += nudge
        weights, ids = sampler.line_up(scores, nudged, {})
        weights = weights.double() / weights.double().sum(-1, keepdim=True)
        places = codes if ids is None else (ids == codes[:, None]).int().argmax(-1)
        own = weights[rows, places]
        upto = weights.cumsum(-1)[rows, places]
        draw = controls[:, layout.DRAW]
        right |= (own > 0) & (upto - own - _SLACK <= draw) & (draw < upto + _SLACK)
    return int((~torch.where(controls[:, layout.TEMPERATURE] == 0, codes == scores.argmax(-1), right)).sum())

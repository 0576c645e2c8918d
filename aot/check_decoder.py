"""A compiled decoder against the eager one, on the path that requests take."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from ..artifacts import controls as layout
from ..artifacts.manifest import Check, Plan
from ..kernels import sampling
from ..runtime.engine import Engine
from ..runtime.executor import Executor
from ..runtime.settings import Settings
from ..runtime.slots import Request
from .measures import BOUNDS, finding, relative, worst

_STEPS = 4
_PREFILL_CHUNK = 256
_PROMPT_LENGTHS = (322, 1, 70, 2)  # two chunks of prefill, none, one, and a chunk of one row
_SAMPLING: tuple[dict[str, float], ...] = (
    {"temperature": 1.3, "top_k": 7, "top_p": 0.8, "repetition_penalty": 1.5, "presence_penalty": 0.7},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0.9, "top_k": 0, "top_p": 0.6},
    {},
)
_SLACK = 1e-4  # how far rounding may move a running mass


class _Played(NamedTuple):
    """One batch of requests, run for a few steps."""

    forced: list[Request]  # the same requests, made to draw what they drew here
    logits: list[Tensor]  # [steps, rows, size] for each channel
    wrong_draws: int


def check_decoder(compiled: Executor, eager: Executor, batch: int) -> list[Check]:
    """The compiled side samples freely. The eager side is forced to the same codes, so their logits must agree."""
    fast, plain = _engine(compiled, batch, graphs=True), _engine(eager, batch)
    errors, wrong = [], 0
    for requests in _batches(compiled.plan, batch, _STEPS):
        found = _play(fast, requests, judge=True)
        wrong += found.wrong_draws
        errors.append(_logit_errors(found, _play(plain, found.forced)))
    return [
        worst(f"logits, batch {batch}", errors, BOUNDS[compiled.plan.dtype]),
        Check(f"sampler, batch {batch}", "wrong draws", wrong, 0),
    ]


def check_replay(compiled: Executor, batch: int, steps: int = 24) -> Check:
    """A graph, whose kernels overlap, must give the very bits that direct calls give. A race would show here."""
    engines, differing, left = [_engine(compiled, batch, graphs=graphs) for graphs in (True, False)], 0, steps
    while left > 0:
        requests = next(_batches(compiled.plan, batch, left, seed=left))
        replayed, direct = (torch.cat(_play(engine, requests).logits, dim=2) for engine in engines)
        differing += int((replayed != direct).flatten(1).any(1).sum())
        left -= len(direct)
    return Check(f"graph, batch {batch}", f"replays of {steps} unlike direct calls", differing, 0)


def check_quantisation(compiled: Executor, exact: Executor, batch: int) -> list[Check]:
    """What int8 costs: the bundle against the eager model with its weights unquantised. Recorded, not judged."""
    fast, plain = _engine(compiled, batch, graphs=True), _engine(exact, batch)
    errors, divergences = [], []
    for requests in _batches(compiled.plan, batch, 2 * _STEPS):
        found = _play(fast, requests)
        wanted = _play(plain, found.forced)
        errors.append(_logit_errors(found, wanted))
        for ours, theirs in zip(found.logits, wanted.logits, strict=True):
            ours, theirs = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
            divergences.append((theirs.exp() * (theirs - ours)).sum(-1).flatten())
    return [
        worst("int8 logits", errors, None),
        finding("int8 distributions", "mean KL divergence, nats", torch.cat(divergences).mean().item(), None),
    ]


def _engine(executor: Executor, batch: int, *, graphs: bool = False) -> Engine:
    chunk = _PREFILL_CHUNK if executor.plan.decoder.backbone else None
    return Engine(executor, executor.graphs(graphs), [batch], batch + 1, chunk)


def _batches(plan: Plan, rows: int, steps: int, seed: int = 0) -> Iterator[list[Request]]:
    """Full batches of seeded random prompts that never stop, until each length and kind of sampling has had a turn."""
    generator, decoder, numbers = torch.Generator().manual_seed(seed), plan.decoder, count()

    def prompt(number: int) -> Tensor:
        length = min(_PROMPT_LENGTHS[number % len(_PROMPT_LENGTHS)], max(1, decoder.context - min(steps, 64) + 1))
        return torch.stack([torch.randint(size, (length,), generator=generator) for size in decoder.columns], dim=1)

    number = -1
    while number < len(_PROMPT_LENGTHS) - 1:
        requests: list[Request] = []
        while room := rows - sum(len(request.branches) for request in requests):
            number = next(numbers)
            guided = decoder.frames is not None and room > 1 and number % 3 == 0
            given = {"seed": seed + number, **_SAMPLING[number % len(_SAMPLING)], **plan.pinned}
            settings = Settings.check(plan, given | ({"guidance": 2.0} if guided else {}))
            settings = replace(settings, min_steps=0, max_steps=steps, stop_ids=frozenset())
            requests.append(settings.request(prompt(number), prompt(number + 2) if guided else None))
        yield requests


def _play(engine: Engine, requests: list[Request], *, judge: bool = False) -> _Played:
    """Slots are taken from the top down, so that they differ from the rows of the batch."""
    free = list(range(len(engine.free)))
    runs = [engine.admit([free.pop() for _ in request.branches], request) for request in requests]
    slots, generator = [slot for run in runs for slot in run.slots], torch.Generator().manual_seed(0)
    logits, wrong = [], 0
    while not any(run.finish_reason for run in runs):
        engine.slots.hidden.copy_(torch.randn(engine.slots.hidden.shape, generator=generator))
        seen = engine.slots.seen[:, slots].cpu() if judge else None
        trace = engine.advance(runs, 1)
        logits.append([channel.cpu() for channel in trace.logits])
        if seen is not None and not any(run.finish_reason == "error" for run in runs):
            codes = torch.tensor([run.drawn[-1] for run in runs for _ in run.slots]).T
            for raw, controls, marks, drawn in zip(logits[-1], trace.controls.cpu(), seen, codes, strict=True):
                wrong += _wrong_draws(sampling.guide(raw, controls, trace.pairs.cpu()), controls, marks, drawn)
    filler = [0] * len(logits[0])  # in place of a step whose logits were not finite
    forced = [run.request.forcing(torch.tensor([*run.drawn, filler][: len(logits)])) for run in runs]
    return _Played(forced, [torch.stack(channel) for channel in zip(*logits, strict=True)], wrong)


def _logit_errors(found: _Played, wanted: _Played) -> Tensor:
    ours, theirs = (torch.cat(played.logits, dim=2) for played in (found, wanted))
    return relative(ours, theirs) if ours.shape == theirs.shape else torch.tensor([torch.nan])


def _wrong_draws(logits: Tensor, controls: Tensor, seen: Tensor, codes: Tensor) -> int:
    """Count the codes that the sampler's definition would not draw from these logits, even allowing for rounding."""
    rows = torch.arange(len(codes))
    scores = sampling.penalise(logits, controls, seen[:, : logits.shape[1]], {})
    right = torch.zeros_like(codes, dtype=torch.bool)
    for nudge in (0.0, -_SLACK, _SLACK):
        nudged = controls.clone()
        nudged[:, layout.TOP_P] += nudge
        weights = sampling.weigh(scores, nudged, {}).double()
        weights /= weights.sum(-1, keepdim=True)
        own, upto, draw = weights[rows, codes], weights.cumsum(-1)[rows, codes], controls[:, layout.DRAW]
        right |= (own > 0) & (upto - own - _SLACK <= draw) & (draw < upto + _SLACK)
    return int((~torch.where(controls[:, layout.TEMPERATURE] == 0, codes == scores.argmax(-1), right)).sum())

"""A masked model run on fixed cases, on the path that requests take.

A case is a random prompt and a block of frames that is partly filled, so any two runs of it have comparable logits.
The definitions then judge which cells its first step fills, and with what.
"""

from itertools import cycle, islice

import torch
from torch import Tensor

from ...artifacts.controls import Controls
from ...artifacts.manifest import Check, Pins, Plan, form_name
from ...kernels.sampling import unmasking
from ...runtime.execution.executor import Executor
from ...runtime.masked.engine import MaskedEngine, Request, Run, pack
from ...runtime.masked.settings import schedule
from .measures import BOUNDS, Tensors, worst
from .stepwise import channels_of, logit_errors

_FRAMES = 21
_STEPS = 10
_PROMPT_LENGTHS = (150, 1, 43, 70)
_CONTROLS = (Controls(0.5, 5, 5, 0), Controls(1, 0.5, 0, 0.8), Controls(0, 5, 1, 0), Controls(-1, 0, 0, 0))
_NEAR_TIES = 0.02


def decoder_inputs(plan: Plan) -> Tensors:
    generator = torch.Generator().manual_seed(0)
    decoder = plan.decoder
    inputs = {}
    assert decoder.masked is not None
    mask = decoder.masked.mask_id
    frames = min(_FRAMES, decoder.context // 2)
    for case, length in enumerate(_PROMPT_LENGTHS):
        rows = (min(length, decoder.context - frames),)
        inputs[f"prompt.{case}"] = torch.stack(
            [torch.randint(n, rows, generator=generator) for n in decoder.columns], 1
        )
    codes = torch.randint(4 * mask, (len(_PROMPT_LENGTHS), frames, len(decoder.columns) - 1), generator=generator)
    codes[:, 0, 0] = mask
    return inputs | {"codes": codes.clamp(max=mask)}


def decoder_outputs(executor: Executor, inputs: Tensors, batch: int, pins: Pins) -> Tensors:
    """Each codebook's guided logits [cases, frames, ids]."""
    logits = _observe(executor, inputs, batch)[0][: len(_CONTROLS)]
    return {f"logits.{codebook}": own for codebook, own in enumerate(logits.unbind(2))}


def check_decoder(executor: Executor, inputs: Tensors, wanted: Tensors, batch: int, pins: Pins) -> list[Check]:
    logits, wrong = _observe(executor, inputs, batch)
    cases = torch.arange(len(logits)) % len(_CONTROLS)
    errors = logit_errors(logits.unbind(2), [own[cases] for own in channels_of(wanted)])
    return [
        worst(form_name("logits", batch, pins), [errors], BOUNDS[executor.plan.dtype]),
        Check(form_name("sampler", batch, pins), "share of filled cells that differ", wrong, _NEAR_TIES),
    ]


def check_replay(executor: Executor, batch: int, pins: Pins) -> Check:
    """Requests together in the graphs' buckets must get the very codes that each gets alone, by direct calls."""
    inputs = decoder_inputs(executor.plan)
    together = _runs(executor.plan, inputs, batch)
    alone = _runs(executor.plan, inputs, batch)
    for runs, graphed in ((together, True), (alone, False)):
        engine = MaskedEngine(executor, executor.graphs(graphed), batch if graphed else 1, batch)
        while unfinished := [run for run in runs if not run.finish_reason]:
            engine.advance(next(engine.batches(unfinished)))
    differing = sum(not torch.equal(one.codes, other.codes) for one, other in zip(together, alone, strict=True))
    return Check(form_name("graph", batch, pins), "requests unlike direct calls alone", float(differing), 0.0)


def _runs(plan: Plan, inputs: Tensors, batch: int) -> list[Run]:
    """Every case, and again until they fill a batch."""
    assert plan.decoder.masked is not None
    runs: list[Run] = []
    for case, controls in islice(cycle(enumerate(_CONTROLS)), max(batch, len(_CONTROLS))):
        codes = inputs["codes"][case]
        quotas = schedule(int((codes == plan.decoder.masked.mask_id).sum()), _STEPS, 2.0)
        runs.append(Run(Request(inputs[f"prompt.{case}"], codes, quotas, controls, 0x9E3779B97F4A7C15 + len(runs))))
    return runs


def _observe(executor: Executor, inputs: Tensors, batch: int) -> tuple[Tensor, float]:
    """The first step's logits [runs, frames, codebooks, ids], and the share of its cells that were filled wrongly."""
    engine = MaskedEngine(executor, executor.graphs(False), batch, batch)
    parts = []
    wrong = filled = 0
    for runs in engine.batches(_runs(executor.plan, inputs, batch)):
        rows = sum(sum(run.request.lengths) for run in runs)
        _, cells = pack(executor.plan.decoder, runs, rows, sum(run.length for run in runs), rows)
        logits = engine.advance(runs, 1)["logits"].cpu()
        codebooks = logits.shape[1]
        uniform = unmasking.uniforms(cells.counters, torch.arange(codebooks + logits[0].numel()))
        quota = cells.quotas[:, 0]
        classes = uniform[:, codebooks:].view(logits.shape)
        wanted = unmasking.unmask(logits, cells.codes, cells.owners, quota, cells.controls, uniform[:, :codebooks])
        wanted = unmasking.redraw(logits, cells.codes, wanted, cells.controls, classes)
        wrong += int((torch.cat([run.codes for run in runs]) != wanted).sum())
        filled += int((wanted != cells.codes).sum())
        parts.append(logits.unflatten(0, (len(runs), -1)))
    return torch.cat(parts), wrong / max(1, filled)

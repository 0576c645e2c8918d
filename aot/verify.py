"""A bundle's compiled programs checked against their eager definitions, on the path that requests take."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from ..artifacts import controls as layout
from ..artifacts.bundle import Bundle
from ..artifacts.errors import VerificationError
from ..artifacts.manifest import Check, Codec, Plan
from ..kernels import sampling
from ..runtime.codec import CodecRunner
from ..runtime.engine import Engine
from ..runtime.executor import Executor, State
from ..runtime.graphs import Graphs
from ..runtime.loader import compiled_executor
from ..runtime.settings import Settings
from ..runtime.slots import Request
from .eager import eager_executor

# On |compiled - eager| / |eager|. In half precision the eager side rounds every product, and the compiled side fewer.
BOUNDS = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
_RELATIVE = "relative error"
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


def verify(bundle: str | os.PathLike[str], device: str | torch.device | None = None) -> list[Check]:
    """Check every file's checksum, then compare the programs with eager ones here. Each result has `.passed`."""
    opened = Bundle.open(bundle)
    for name in opened.manifest.files:
        opened.file(name)
    return compare_with_eager(opened, device)


def compare_with_eager(bundle: Bundle, device: str | torch.device | None) -> list[Check]:
    compiled = compiled_executor(bundle, device)
    return compare(compiled, eager_executor(compiled.plan, compiled.device, compiled.weight), bundle.manifest.batches)


def compare(compiled: Executor, eager: Executor, batches: Iterable[int]) -> list[Check]:
    with compiled.active():
        checks = [check for batch in batches for check in _check_decoder(compiled, eager, batch)]
        if codec := compiled.plan.codec:
            checks += _check_codec(compiled, eager, codec)
    return checks


def require_passed(checks: list[Check], outcome: str) -> None:
    if failed := [check for check in checks if not check.passed]:
        found = "; ".join(
            f"{check.name}: {check.measure} {'not finite' if check.error is None else f'{check.error:.3g}'}, "
            f"bound {check.bound:g}"
            for check in failed
        )
        raise VerificationError(
            f"The compiled programs disagree with the eager ones ({found}). {outcome} "
            "If the dtype is float16, try bfloat16 or float32; otherwise please report this."
        )


def _relative(found: Tensor, wanted: Tensor) -> Tensor:
    """One error for each row."""
    found, wanted = found.double().cpu(), wanted.double().cpu()
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)


def _worst(name: str, errors: list[Tensor], bound: float) -> Check:
    error = torch.cat([error.flatten() for error in errors]).max().item()
    return Check(name, _RELATIVE, error if math.isfinite(error) else None, bound)


def _requests(plan: Plan, count: int) -> Iterator[Request]:
    """Seeded random prompts of several lengths, with several kinds of sampling, which never stop."""
    generator = torch.Generator().manual_seed(0)
    for seed, length, sampled in zip(range(count), cycle(_PROMPT_LENGTHS), cycle(_SAMPLING)):
        length = max(1, min(length, plan.decoder.context - _STEPS + 1))
        rows = torch.stack(
            [torch.randint(size, (length,), generator=generator) for size in plan.decoder.columns], dim=1
        )
        settings = Settings.check(plan, {"seed": seed, **sampled, **plan.pinned})
        yield replace(replace(settings, min_steps=0, max_steps=_STEPS).request(rows), stop_ids=frozenset())


def _check_decoder(compiled: Executor, eager: Executor, batch: int) -> list[Check]:
    """The compiled side samples freely. The eager side is forced to the same codes, so their logits must agree."""
    plan, device = compiled.plan, compiled.device
    fast = Engine(compiled, Graphs(device), [batch], batch + 1, _PREFILL_CHUNK)
    plain = Engine(eager, Graphs(device, enabled=False), [batch], batch + 1, _PREFILL_CHUNK)
    requests = list(_requests(plan, math.ceil(len(_PROMPT_LENGTHS) / batch) * batch))
    slots = list(range(batch, 0, -1))
    errors, wrong = [], 0
    for first in range(0, len(requests), batch):
        runs = [fast.admit(slot, request) for slot, request in zip(slots, requests[first:], strict=False)]
        logits = []
        while not any(run.finish_reason for run in runs):
            seen = fast.slots.seen[:, slots].cpu()
            trace = fast.advance(runs, 1)
            if any(run.finish_reason == "error" for run in runs):
                return [Check(f"logits, batch {batch}", _RELATIVE, None, BOUNDS[plan.dtype])]
            logits.append(torch.cat(trace.logits, dim=1).cpu())
            codes = torch.tensor([run.drawn[-1] for run in runs]).T
            wrong += sum(map(_wrong_draws, trace.logits, trace.controls, seen, codes))
        forced = [run.request.forcing(torch.tensor(run.drawn)) for run in runs]
        runs = [plain.admit(slot, request) for slot, request in zip(slots, forced, strict=True)]
        errors += [_relative(found, torch.cat(plain.advance(runs, 1).logits, dim=1)) for found in logits]
    return [
        _worst(f"logits, batch {batch}", errors, BOUNDS[plan.dtype]),
        Check(f"sampler, batch {batch}", "wrong draws", wrong, 0),
    ]


def _wrong_draws(logits: Tensor, controls: Tensor, seen: Tensor, codes: Tensor) -> int:
    """Count the codes that the sampler's definition would not draw from these logits, even allowing for rounding."""
    logits, controls, rows = logits.cpu(), controls.cpu(), torch.arange(len(codes))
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


def _check_codec(compiled: Executor, eager: Executor, spec: Codec) -> list[Check]:
    """Decoding goes past every attention window, in pieces of all sizes on the compiled side."""
    plan, device, generator = compiled.plan, compiled.device, torch.Generator().manual_seed(0)
    fast = CodecRunner(compiled, spec, State(plan, 2, device), Graphs(device))
    plain = CodecRunner(eager, spec, State(plan, 2, device), Graphs(device, enabled=False))
    codes = torch.randint(spec.codebook_size, (spec.window + 2 * spec.max_chunk, spec.codebooks), generator=generator)
    uneven = 2 * spec.max_chunk - 1
    streamed = torch.cat([fast.decode(1, at, codes[at : at + uneven]) for at in range(0, len(codes), uneven)], dim=1)
    whole = plain.decode(0, 0, codes)
    audio = _relative(*(waveform.T.reshape(len(codes), -1) for waveform in (streamed, whole)))

    clip = 0.1 * torch.randn((spec.channels, uneven * spec.hop), generator=generator)
    found, x = (torch.cat(list(runner.latents(clip))) for runner in (fast, plain))
    latents, agreed = _relative(found, x), []
    for k in range(spec.codebooks):  # each round starts from the eager residual, so that a near tie costs one code
        got, wanted = (side.routine(f"codec.quantize.{k}", State(plan, 1, device))(x=x) for side in (compiled, eager))
        x = wanted["x"]
        agreed.append((got["code"] == wanted["code"]).cpu() & (_relative(got["x"], x) <= BOUNDS["float32"]))
    return [
        _worst("codec audio", [audio], BOUNDS["float32"]),
        _worst("codec latents", [latents], BOUNDS["float32"]),
        Check("codec codes", "share that differ", 1 - torch.cat(agreed).double().mean().item(), 0.02),
    ]

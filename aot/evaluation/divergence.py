"""How far one bundle's predictions are from another's, by teacher forcing.

The baseline speaks each text, and the bundle is made to draw the very same codes. Both then predict every code from
the same history, so the KL divergence between their distributions has no sampling noise.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ...artifacts.bundle import Bundle
from ...artifacts.manifest import Plan
from ...runtime.execution.executor import Executor
from ...runtime.execution.loader import choose_build, compiled_executor
from ...runtime.stepwise.engine import Engine
from ...runtime.stepwise.intake.prompts import Intake
from .recording import Divergence

_PREFILL_CHUNK = 256
_MOST_LOGITS = 2**27  # 512 MB of the baseline's are kept while the bundle runs; later texts are left out


class Steps(NamedTuple):
    """A decoder's run through the first chunk of a text, up to any step whose logits were not finite."""

    chunk: str
    codes: Tensor  # int64 [steps, channels]
    logits: list[Tensor]  # [steps, valid ids] for each channel
    finite: bool


def incomparable(baseline: Plan, bundle: Plan) -> str | None:
    """Why one cannot be forced through the other's codes, if that is so."""
    for plan in (baseline, bundle):
        if plan.decoder.masked:
            return f"{plan.family} fills in masked frames in an order of its own, so it has no next frame to predict."
    if [own.limit for own in baseline.decoder.channels] != [own.limit for own in bundle.decoder.channels]:
        return "The two bundles have different codebooks."
    if baseline.codec and bundle.codec and baseline.codec.fingerprint != bundle.codec.fingerprint:
        return "The two bundles have different codecs, so the same codes mean different sounds."
    return None


def teach(
    baseline: Bundle, device: torch.device, texts: Sequence[str], seed: int, settings: Mapping[str, object]
) -> list[Steps]:
    """The baseline's own utterances, as `speak` draws them. A voice in `settings` must be encoded already."""
    lessons = []
    kept = 0
    with _decoder(baseline, device) as decoder:
        for index, text in enumerate(texts):
            lessons.append(decoder.run(text, {**settings, "seed": seed + index}))
            kept += sum(logits.numel() for logits in lessons[-1].logits)
            if kept > _MOST_LOGITS:
                break
    return lessons


def follow(
    bundle: Bundle, device: torch.device, texts: Sequence[str], lessons: Sequence[Steps], settings: Mapping[str, object]
) -> Divergence:
    """Force the bundle through what `teach` gave."""
    utterances = []
    with _decoder(bundle, device) as decoder:
        for text, lesson in zip(texts, lessons, strict=False):
            if not len(lesson.codes):
                continue
            steps = decoder.run(text, settings, lesson.codes)
            if steps.chunk != lesson.chunk:
                return Divergence(reason="The two bundles cut the texts into different chunks.")
            if not steps.finite:
                return Divergence(reason="The bundle's logits are not finite on the baseline's utterances.")
            utterances.append(frame_divergences(lesson.logits, steps.logits))
    if not utterances:
        return Divergence(reason="The baseline's logits are not finite.")
    frames = torch.cat(utterances)
    return Divergence(frames.mean().item(), frames.max().item(), len(frames), len(utterances))


def frame_divergences(baseline: Sequence[Tensor], bundle: Sequence[Tensor]) -> Tensor:
    """Each frame's mean KL(baseline ‖ bundle), from each channel's logits. The bundle may have fewer steps."""
    channels = []
    for wanted, found in zip(baseline, bundle, strict=True):
        log_p = wanted[: len(found)].double().log_softmax(-1)
        log_q = found.double().log_softmax(-1)
        channels.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return torch.stack(channels).mean(0).clamp(min=0)


class _Decoder:
    """A bundle's frame loop, one step at a time, so that the logits can be read."""

    def __init__(self, bundle: Bundle, executor: Executor) -> None:
        plan = bundle.manifest.plan
        assert plan.prompt is not None
        self._limits = [channel.limit for channel in plan.decoder.channels]
        self._intake = Intake(bundle, plan.prompt, executor.variants)
        self._engine = Engine(executor, executor.graphs(False), executor.variants, 2, _PREFILL_CHUNK)

    def run(self, text: str, settings: Mapping[str, object], codes: Tensor | None = None) -> Steps:
        (job,) = self._intake.jobs(text, settings, _no_clips)
        request = job.next_request()
        if codes is not None:
            request = request.forcing(codes[: len(request.draws)])
        run = self._engine.admit(range(len(request.branches)), request)
        channels: list[list[Tensor]] = [[] for _ in self._limits]
        while run.finish_reason is None:
            trace = self._engine.advance([run], 1)
            for steps, logits, limit in zip(channels, trace.logits, self._limits, strict=True):
                steps.append(logits[0, :limit].to("cpu", copy=True))
        drawn = torch.tensor(run.drawn, dtype=torch.int64)
        kept = [torch.stack(steps)[: len(drawn)] for steps in channels]
        return Steps(job.texts[0], drawn, kept, run.finish_reason != "error")


@contextmanager
def _decoder(bundle: Bundle, device: torch.device) -> Iterator[_Decoder]:
    executor = compiled_executor(bundle, *choose_build(bundle, device))
    with executor.active():
        yield _Decoder(bundle, executor)


def _no_clips(clip: object) -> NoReturn:
    raise AssertionError("Teacher forcing loads no codec, and takes only encoded voices.")

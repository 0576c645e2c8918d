"""A step whose programs want few shapes reads its caches to the next of a few lengths."""

import torch
from support.speech import BUNDLE, frames, stored_nano

import framekiln
from framekiln.artifacts.bundle import Bundle
from framekiln.runtime.execution.loader import choose_build, compiled_executor
from framekiln.runtime.stepwise.step import Step


def test_a_span_is_rounded_up_and_changes_no_code(monkeypatch):
    def hidden(step, rows, positions, span):
        seen.append((int(positions.max()), span))
        return own(step, rows, positions, span)

    wanted = stored_nano().generate("Hello.", **frames(20))
    own = Step.hidden
    seen = []
    monkeypatch.setattr(Step, "hidden", hidden)
    bundle = Bundle.open(BUNDLE)
    executor = compiled_executor(bundle, *choose_build(bundle))
    executor.spans = range(8, bundle.manifest.plan.decoder.context + 1, 8)
    found = framekiln.Model(bundle, executor).generate("Hello.", **frames(20))
    assert torch.equal(found.codes, wanted.codes)
    assert len(seen) >= 20
    assert all(span == position // 8 * 8 + 8 for position, span in seen)

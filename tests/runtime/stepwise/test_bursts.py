"""A GPU is given a burst's steps at once, so a run that ends within it is stepped on beside the others."""

from types import SimpleNamespace

import pytest
import torch
from support import NANO, NANO_DATA, engine_of
from support.speech import eager, frames

from framekiln.runtime.execution.transfers import Stopwatch
from framekiln.runtime.stepwise.settings import Settings

ROWS = NANO_DATA["plain_en.input"]


def launch_as_on_a_gpu(engine, monkeypatch):
    monkeypatch.setattr(engine, "_device", SimpleNamespace(type="cuda"))
    monkeypatch.setattr("framekiln.runtime.stepwise.engine.Stopwatch", lambda _: Stopwatch(torch.device("cpu")))


@pytest.mark.parametrize(("prompt", "steps"), [(20, 7), (60, 5)], ids=["with room", "at the context's end"])
def test_a_run_at_its_limit_does_not_cut_the_burst_short(tmp_path, monkeypatch, prompt, steps):
    model = eager(NANO / "checkpoint", tmp_path, codec="none", context=64)
    engine = engine_of(model)
    short = Settings.check(model.manifest.plan, frames(3)).request(ROWS[:prompt])
    long = Settings.check(model.manifest.plan, frames(7)).request(ROWS[:12])
    with model._executor.active():
        alone = [engine.admit([0], short), engine.admit([1], long)]
        for run in alone:
            engine.advance([run], 8)
        together = engine.admit_all([1, 0], [short, long])
        launch_as_on_a_gpu(engine, monkeypatch)
        engine.advance(together, 8)
    assert together[0].finish_reason == "length"
    assert [run.drawn for run in together] == [alone[0].drawn, alone[1].drawn[:steps]]


def test_whole_results_give_their_slots_up_at_their_limits(tmp_path, monkeypatch):
    model = eager(NANO / "checkpoint", tmp_path, codec="none", context=256)
    launch_as_on_a_gpu(engine_of(model), monkeypatch)
    model.generate_many([{"prompt": ROWS, **frames(count)} for count in (4, 6, 2)])
    assert model.metrics.scheduled_steps == model.metrics.useful_steps == 12

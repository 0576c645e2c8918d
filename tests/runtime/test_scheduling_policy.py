"""Who gets a slot and a step, on a loop that only counts."""

import pytest
from support.fake_loop import FakeJob, FakeModel, interrupted

import framekiln


def test_first_come_first_served_and_a_free_slot_is_refilled():
    model = FakeModel(slots=2)
    _handles = [model.submit(name, steps) for name, steps in zip("abcd", (20, 4, 4, 6), strict=True)]
    assert model.run_all() == ["ab x4", "ac x4", "ad x6", "a x6"]
    assert (model.metrics.refills, model.metrics.finished, model.scheduler.free_slots) == (4, {"length": 4}, [0, 1])


def test_more_slots_than_a_batch_go_round_robin():
    model = FakeModel(slots=3, capacity=2)
    _handles = [model.submit(name, 16) for name in "abc"]
    assert model.run_all() == ["ab x8", "ca x8", "bc x8"]


def test_a_new_stream_goes_first():
    model = FakeModel(slots=3, capacity=1)
    _handles = [model.submit("a", 8), model.submit("b", 8), model.submit("s", 2, streamed=True)]
    assert model.run_all() == ["s x1", "s x1", "a x8", "b x8"]


def test_a_wide_request_is_not_overtaken():
    model = FakeModel(slots=2)
    _handles = [model.submit("a", 4), model.submit("w", 4, width=2), model.submit("b", 4)]
    assert model.run_all() == ["a x4", "w x4", "b x4"]


def test_a_long_text_takes_only_the_slots_that_nobody_wants():
    model = FakeModel(slots=3)
    _handles = [model.submit("a", 4, chunks=5), model.submit("b", 4)]
    assert model.run_all() == ["aba x4", "aaa x4"]


def test_chunks_wait_for_the_one_that_they_clone_and_a_streams_go_in_order():
    model = FakeModel(slots=3)
    model.submit("a", 4, chunks=3, clones_first=True).result()
    list(model.submit("s", 1, chunks=2, streamed=True))
    assert model.loop.log == ["a x4", "aa x4", "s x1", "s x1"]


def test_prefill_is_whole_unless_a_stream_runs():
    model = FakeModel()
    model.submit("a", 1, prefill=3).result()
    assert model.loop.log == ["prefill a"] * 3 + ["a x1"]
    stream = iter(model.submit("s", 9, streamed=True))
    next(stream)
    model.loop.log.clear()
    model.submit("b", 1, prefill=3).result()
    assert model.loop.log == ["prefill b", "s x1", "prefill b", "s x1", "prefill b", "sb x1"]


def test_few_are_seated_at_once_while_a_stream_runs():
    model = FakeModel(slots=9)
    stream = iter(model.submit("s", 9, streamed=True))
    next(stream)
    _handles = [model.submit(name, 1, prefill=2) for name in "abcdefgh"]
    model.driver.round()
    assert len(model.scheduler.free_slots) == 9 - 1 - 4


def test_an_unread_stream_pauses_and_gives_its_slot_up_at_the_end_of_a_chunk():
    model = FakeModel(slots=1)
    stream = model.submit("s", 40, chunks=2, streamed=True)
    assert model.run_all() == ["s x1"] * 31
    model.submit("a", 2).result()
    assert model.run_all()[31:] == ["s x1"] * 9 + ["a x2"]
    assert stream.result().waveform.tolist() == [list(range(80))]


def test_a_lent_slot_goes_to_no_request():
    model = FakeModel(slots=1)
    first = model.submit("a", 12)
    model.driver.round()
    second = model.submit("b", 1)

    def borrow(slot):
        model.driver.round()
        return slot, first.done, second.done

    assert model.driver.with_slot(borrow) == (0, True, False)
    assert second.result().finish_reason == "length"


def test_a_failed_round_ends_those_seated_and_not_those_waiting(monkeypatch):
    model = FakeModel(slots=1)
    seated = model.submit("a", 4)
    waiting = model.submit("b", 4)
    with monkeypatch.context() as patch:
        patch.setattr(model.loop, "launch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.driver.round()
    with pytest.raises(framekiln.Error, match="ZeroDivisionError"):
        seated.result()
    assert waiting.result().finish_reason == "length"


def test_a_request_that_cannot_start_fails_alone(monkeypatch):
    model = FakeModel()
    next_run = FakeJob.next_run
    monkeypatch.setattr(FakeJob, "next_run", lambda job, slots: 1 / 0 if job.name == "b" else next_run(job, slots))
    good = model.submit("a", 4)
    with pytest.raises(framekiln.Error, match="ZeroDivisionError"):
        model.submit("b", 4).result()
    assert good.result().finish_reason == "length"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # some fall as a generator closes
def test_an_interrupt_at_any_moment_loses_no_slot_and_keeps_no_lock():
    model = FakeModel(slots=3)

    def work():
        with model.submit("a", 1, chunks=2, prefill=2) as whole, model.submit("s", 9, streamed=True) as stream:
            model.submit("d", 9)  # dropped
            next(iter(stream))
            whole.result()
            model.driver.with_slot(lambda slot: None)

    moments = interrupted(work, None)
    for moment in range(moments):
        interrupted(work, moment)
        assert not model.driver._lock._lock._is_owned()
        assert model.submit("w", 2, width=3).result().waveform.tolist() == [[0, 1]]
        assert (model.scheduler.free_slots, model.scheduler.idle) == ([0, 1, 2], True)
    assert model.metrics.finished["error"] > 500, moments


def test_the_slot_of_a_request_that_cannot_start_goes_to_the_next_at_once():
    model = FakeModel(slots=1)
    broken = model.request("a", 1)
    broken.job.next_run = lambda slots: 1 / 0
    model.scheduler.submit(broken)
    sound = model.submit("b", 1)
    model.driver.round()
    assert (broken.finish_reason, sound.done) == ("error", True)
